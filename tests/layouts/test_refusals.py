"""Settings that would change the result, and damaged files: each is an error that names its cause."""

import re

import pytest
import torch

import qkernels as qk
from qkernels.io.foreign_folder import Tensors
from tests.layouts import checkpoints
from tests.layouts.checkpoints import NAMES, ROOT, edited

pytest.importorskip("transformers")

DOWN = "model.layers.0.mlp.down_proj"
GROUP, ROTATION = "config_groups.group_0", "transform_config.config_groups.v"
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}

REFUSED = [
    ("awq", "quant_method", "hqq"),
    ("awq", "quant_method", None),
    ("awq", "version", "gemv"),
    ("awq", "version", "gemv_fast"),
    ("awq", "backend", "llm-awq"),
    ("awq", "bits", 8),
    ("gptq-2", "checkpoint_format", "marlin"),
    ("gptq-2", "checkpoint_format", "bitblas"),
    ("gptq-2", "format", "gptq_p"),
    ("gptq-2", "format", "gptq_v2"),  # It contradicts checkpoint_format.
    ("gptq-2", "is_marlin_format", True),
    ("gptq-2", "pack_dtype", "int16"),
    ("gptq-2", "bits", 5),
    ("gptq-2", "group_size", 0),
    ("gptq-2", "rotation", "hadamard"),
    ("gptq-2", "adapter", {"name": "lora", "rank": 4}),
    ("auto-round-awq", "packing_format", "auto_round:llm_compressor"),
    ("auto-round-awq", "data_type", "mx_fp"),
    ("auto-round-awq", "act_bits", 8),
    ("auto-round-awq", "rotation_config", {"block_size": 32}),
    ("bnb-nf4", "bnb_4bit_quant_type", "fp4"),
    ("bnb-int8-moe", "llm_int8_has_fp16_weight", True),
    ("fp8-block", "fmt", "e5m2"),
    ("fp8-block", "expert_dtype", "fp4"),
    ("fp8-block", "activation_scheme", "other"),
    ("fp8-block", "weight_block_size", [128]),
    ("modelopt-fp8-moe", "quant_algo", "W4A16_AWQ"),
    ("modelopt-fp8-moe", "kv_cache_quant_algo", "FP8"),
    ("modelopt-nvfp4-moe", "quant_algo", "NVFP4_SVD"),
    ("modelopt-nvfp4-moe", "group_size", 32),
    ("ct-fp8-dynamic", "quantization_status", "calibration"),
    ("ct-fp8-dynamic", "sparsity_config", {"format": "sparse-24-bitmask"}),
    ("ct-fp8-dynamic", "kv_cache_scheme", FP8),
    ("ct-fp8-dynamic", f"{GROUP}.format", "marlin-24"),
    ("ct-fp8-dynamic", f"{GROUP}.format", "pack-quantized"),
    ("ct-fp8-dynamic", f"{GROUP}.output_activations", FP8),
    ("ct-fp8-dynamic", f"{GROUP}.something_new", 1),
    ("ct-fp8-dynamic", f"{GROUP}.targets", ["re:.*self_attn"]),
    ("ct-fp8-dynamic", f"{GROUP}.weights.sub_block_structure", [1, 8]),
    ("ct-fp8-dynamic", f"{GROUP}.weights.num_bits", 6),
    ("ct-fp8-dynamic", f"{GROUP}.weights.symmetric", False),
    ("ct-fp8-dynamic", f"{GROUP}.input_activations.strategy", "attn_head"),
    ("ct-w4a16-hadamard", f"{ROTATION}.type", "random-hadamard"),
    ("ct-w4a16-hadamard", f"{ROTATION}.randomize", True),
    ("ct-w4a16-hadamard", f"{ROTATION}.head_dim", 48),
    *(("ct-w4a16-hadamard", f"{ROTATION}.apply.0.location", at) for at in ("output", "q_attn", "k_cache")),
]


def setter(path, value):
    def change(settings):
        *parents, key = path.split(".")
        for parent in parents:
            settings = settings[int(parent) if parent.isdigit() else parent]
        settings[key] = value

    return change


@pytest.fixture
def unread(monkeypatch):
    import transformers

    def fail(*args, **options):
        pytest.fail("a tensor was read")

    monkeypatch.setattr(Tensors, "load", fail)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", fail)


@pytest.mark.parametrize(("name", "path", "value"), REFUSED, ids=str)
def test_a_setting_is_refused_by_name_before_weights_are_read(name, path, value, tmp_path, unread):
    folder = edited(name, tmp_path, setter(path, value))
    with pytest.raises(ValueError) as error:
        qk.from_pretrained(folder)
    assert path.rpartition(".")[2] in str(error.value).replace(str(folder), "")


@pytest.mark.parametrize(
    ("path", "value"), [("config_groups", [1]), (f"{GROUP}.targets", ["re:("]), (f"{GROUP}.weights", 8)]
)
def test_a_malformed_setting_is_a_value_error(path, value, tmp_path, unread):
    with pytest.raises(ValueError, match="quantization_config has the wrong form"):
        qk.from_pretrained(edited("ct-fp8-dynamic", tmp_path, setter(path, value)))


def test_the_rotation_of_a_float_layer_is_refused(tmp_path, unread):
    with pytest.raises(ValueError, match="transform_config rotates the input of lm_head"):
        qk.from_pretrained(edited("ct-w4a16-hadamard", tmp_path, setter(f"{ROTATION}.apply.0.ignore", [])))


def test_a_quantized_cache_is_left_float_only_when_asked():
    with pytest.raises(ValueError, match=r"kv_cache_scheme is .* pass input=None"):
        qk.from_pretrained(ROOT / "ct-fp8-kv-cache")
    layer = qk.from_pretrained(ROOT / "ct-fp8-kv-cache", input="fp8_tensor").get_submodule(DOWN)
    assert layer.input_scale == checkpoints.tensors(ROOT / "ct-fp8-kv-cache")[f"{DOWN}.input_scale"]


def one_layers_tensors(name):
    """Those of one quantized layer that cannot be done without."""
    prefix = max(checkpoints.expected(name)["products"])
    optional = ("g_idx", "weight_shape", "weight_format", "_input.weight")
    needs_order = "act-order" in name
    return [
        key
        for key in checkpoints.tensors(ROOT / name)
        if key.startswith(prefix) and (not key.endswith(optional) or (needs_order and key.endswith("g_idx")))
    ]


@pytest.mark.parametrize("name", [name for name in NAMES if "kv-cache" not in name])
@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_a_missing_or_misshapen_tensor_is_named(name, damage, tmp_path):
    def change(tensors):
        tensor = torch.atleast_1d(tensors.pop(key))
        if damage == "misshapen":
            tensors[key] = torch.cat([tensor, tensor, tensor])

    keys = one_layers_tensors(name)
    assert len(keys) >= 2
    for index, key in enumerate(keys):
        with pytest.raises(
            ValueError,
            match=rf"tensor {re.escape(key.replace('block_sparse_moe', '@'))}\b".replace("@", r"\w+"),
        ):
            qk.from_pretrained(edited(name, tmp_path / str(index), weights=change))


def without(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


def changed(key, function):
    return lambda tensors: tensors.update({key: function(tensors.get(key))})


EXPERT = "model.layers.0.mlp.experts.1.up_proj"
MATRIX = next(key for key in checkpoints.tensors(ROOT / "ct-w4a16-hadamard") if "v_input" in key)
DAMAGED = [
    ("awq", without("model.norm"), "model.norm.weight is missing"),
    ("awq", without("lm_head"), "lm_head.weight is missing"),
    ("awq", without(DOWN), f"{DOWN}.weight is missing"),
    ("awq-moe", without(EXPERT), f"{EXPERT}.qweight is missing"),
    ("bnb-int8-moe", without(EXPERT), f"{EXPERT}.weight is missing"),
    ("awq", changed("model.norm.weight", lambda t: t[:5]), r"model.norm.weight has shape \(5,\)"),
    ("awq", changed("model.norm.weight", lambda t: t.to(torch.int8)), "model.norm"),
    ("awq", changed(f"{DOWN}.qweight", lambda t: t.long()), "qweight is torch.int64"),
    ("awq", changed(f"{DOWN}.bias", lambda _: torch.ones(64)), "down_proj.bias has no use"),
    ("awq", changed(f"{DOWN}.lora_A.weight", lambda _: torch.ones(4, 128)), "lora_A.weight has no use"),
    ("awq", changed("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(128)), "act_fn is quantized"),
    (
        "gptq-2",
        changed(f"{DOWN}.g_idx", lambda t: t // 2),
        "g_idx does not put the 128 columns in groups of 32",
    ),
    ("bnb-nf4", changed(f"{DOWN}.weight.quant_map", lambda t: t.flip(0)), "is not NF4's table"),
    ("bnb-int8-moe", changed("model.layers.0.self_attn.q_proj.weight_format", lambda t: t + 2), "tiled"),
    ("ct-w4a16-hadamard", changed(MATRIX, lambda t: t.flip(0)), "is not Sylvester's"),
    ("ct-w4a16-sharded", changed(f"{DOWN}.weight_shape", lambda t: t - 1), "weight_shape does not fit"),
    ("ct-w4a16-sharded", changed(f"{DOWN}.weight_zero_point", lambda _: torch.ones(64, 4)), "zero_point"),
    ("ct-fp8-dynamic", changed(f"{DOWN}.weight", lambda t: t.float()), "down_proj.weight is float"),
    ("ct-fp8-static-moe", changed(f"{EXPERT}.input_scale", torch.zeros_like), "input_scale"),
    ("ct-w8a8-moe", changed(f"{EXPERT}.weight_scale", lambda t: t.half()), f"{EXPERT} is not quantized as"),
]


@pytest.mark.parametrize(("name", "change", "message"), DAMAGED, ids=[case[2] for case in DAMAGED])
def test_a_tensor_that_does_not_fit_is_named(name, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        qk.from_pretrained(edited(name, tmp_path, weights=change))


def test_a_config_with_fewer_layers_than_the_files_is_an_error(tmp_path):
    def second_layer(tensors):
        tensors |= {k.replace("layers.0", "layers.1"): t.clone() for k, t in tensors.items() if "layers" in k}

    with pytest.raises(ValueError, match=r"model.layers.1.\S+ is quantized"):
        qk.from_pretrained(edited("gptq-2", tmp_path, weights=second_layer))


def test_an_unknown_architecture_is_named(tmp_path):
    with pytest.raises(ValueError, match="HomeMade"):
        qk.from_pretrained(edited("awq", tmp_path, config=setter("architectures", ["HomeMade"])))


def test_a_missing_or_cut_shard_is_named(tmp_path):
    folder = edited("ct-w4a16-sharded", tmp_path)
    shard = max(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        qk.from_pretrained(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        qk.from_pretrained(folder)


def test_pickled_weights_are_refused(tmp_path):
    folder = edited("awq", tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin"):
        qk.from_pretrained(folder)
