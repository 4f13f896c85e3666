"""transformers' from_pretrained and save_pretrained, and qk.from_pretrained."""

import inspect
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import qkernels as qk
from qkernels.cli import main

from .tiny import RECIPES, relative_error, run, tokens, transformer

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")
KINDS = ["gemma3", "gpt2", "bert", "mixtral", "gpt_oss", "llama4"]
WHOLE = {"weight": "int4_group", "input": "int8", "embedding": "int8"}


def assert_same_model(actual, expected):
    assert repr(actual) == repr(expected) and torch.equal(run(actual), run(expected))
    assert qk.model.language.model_bytes(actual) == qk.model.language.model_bytes(expected)


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


@pytest.fixture
def saved(tmp_path):
    model = transformer("llama")
    qk.quantize_model(model, **WHOLE)
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *((kind, WHOLE) for kind in KINDS),
        ("llama", {"weight": "nvfp4", "skip": ()}),
        ("bert", {"weight": "fp8", "skip": "attention"}),
    ],
)
def test_quantizing_while_loading_gives_quantize_models_result_which_saves_and_reopens(
    kind, recipe, tmp_path
):
    cls = type(transformer(kind))
    transformer(kind).save_pretrained(tmp_path / "float")
    expected = cls.from_pretrained(tmp_path / "float", dtype=torch.bfloat16)
    qk.quantize_model(expected, **recipe)
    config = qk.hf.QKernelsConfig(**recipe)
    model = cls.from_pretrained(tmp_path / "float", dtype=torch.bfloat16, quantization_config=config)
    assert_same_model(model, expected)

    for name, source, shard in (("loaded", model, "1GB"), ("converted", expected, "20KB")):
        source.save_pretrained(tmp_path / name, max_shard_size=shard)
        opened, info = cls.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(info.values())
        opened.tie_weights()
        assert_same_model(opened, expected)
    assert len(list((tmp_path / "converted").glob("*.safetensors"))) > 2
    assert not hasattr(expected.config, "quantization_config")

    opened = pickle.loads(pickle.dumps(opened)).dequantize()
    opened.save_pretrained(tmp_path / "float again")
    assert torch.equal(run(cls.from_pretrained(tmp_path / "float again")), run(opened))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("recipe", ["nvfp4", "simulated", "zero points"])
def test_a_calibrated_model_reopens(kind, recipe, tmp_path):
    model = transformer(kind)
    qk.quantize_model(model, **RECIPES[recipe], calibrate=run, skip=())
    model.save_pretrained(tmp_path)
    assert_same_model(qk.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("kind", "simulate"),
    [*((kind, False) for kind in ("llama", "gpt2", "mixtral", "gpt_oss")), ("llama", True), ("gpt2", True)],
)
def test_without_the_import_transformers_raises(kind, simulate, tmp_path, monkeypatch):
    model, skip = transformer(kind), ("lm_head", "self_attn") if kind in KINDS[3:] else ()
    qk.quantize_model(model, "int8", simulate=simulate, skip=skip)
    model.save_pretrained(tmp_path)
    monkeypatch.delitem(hf.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "qkernels", raising=False)
    with pytest.raises(RuntimeError, match="mismatch|conversion"):  # noqa: RUF043
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_simulated_model_resumes_from_its_file_as_in_trainer(kind, tmp_path):
    model, resumed = transformer(kind), transformer(kind, seed=1)
    for each in (model, resumed):
        qk.quantize_model(each, "int4", simulate=True, skip=())
    model.save_pretrained(tmp_path)
    resumed.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert_same_model(resumed, model)


@pytest.mark.parametrize("subfolder", ["", "small"])
@pytest.mark.parametrize("write", [qk.save, qk.export_compressed_tensors, None])
def test_a_name_on_the_hub_opens_from_its_cache(write, subfolder, tmp_path):
    model, commit, repository = transformer("llama"), "a" * 40, tmp_path / "models--someone--tiny"
    qk.quantize_model(model, "int8", "int8")
    (write or type(model).save_pretrained)(model, repository / "files")
    snapshot = repository / "snapshots" / commit / subfolder
    snapshot.mkdir(parents=True)
    for file in (repository / "files").iterdir():  # As in a real cache, they are links.
        (snapshot / file.name).symlink_to(file)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True, "subfolder": subfolder}
    opened = qk.from_pretrained("someone/tiny", revision="v1", **options)
    assert relative_error(run(opened), run(model)) < 1e-5
    with pytest.raises(FileNotFoundError, match="revision"):
        qk.from_pretrained("someone/tiny", revision="v2", **options)


@pytest.mark.parametrize("device_map", ["auto", "split"])
def test_a_device_map(device_map, saved, tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    is_split = device_map == "split"
    if is_split:  # Two names for the CPU, and the hooks that accelerate would put in for two GPUs.
        device_map = {"": "cpu", "model.layers.1": torch.device("cpu")}
        monkeypatch.setattr(
            "transformers.modeling_utils.accelerate_dispatch",
            lambda model, *rest: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
        )
    transformer("llama").save_pretrained(tmp_path / "float")
    load, config = type(saved).from_pretrained, qk.hf.QKernelsConfig(**WHOLE)
    for folder, options in ((tmp_path / "float", {"quantization_config": config}), (tmp_path, {})):
        model = load(folder, device_map=device_map, **options)
        assert_same_model(model, saved)
        assert hasattr(model.lm_head, "_hf_hook") == is_split


def test_a_device_map_goes_by_the_quantized_size_and_cannot_offload(saved, tmp_path):
    pytest.importorskip("accelerate")
    size = qk.model.language.model_bytes(saved)
    transformer("llama").save_pretrained(tmp_path / "float")
    options = {"quantization_config": qk.hf.QKernelsConfig(**WHOLE), "device_map": "auto"}
    type(saved).from_pretrained(tmp_path / "float", max_memory={"cpu": 2 * size}, **options)
    with pytest.raises(ValueError, match="cannot be offloaded"):
        type(saved).from_pretrained(tmp_path / "float", max_memory={"cpu": size // 2}, **options)


def test_a_model_may_lose_or_gain_a_head_and_a_new_one_stays_float(saved, tmp_path):
    expected = saved.model(tokens()).last_hidden_state
    transformer("llama").save_pretrained(tmp_path / "float")
    config = qk.hf.QKernelsConfig(**WHOLE)
    base = hf.AutoModel.from_pretrained(tmp_path)
    base.save_pretrained(tmp_path / "base")
    assert torch.equal(base(tokens()).last_hidden_state, expected)
    for folder, options in ((".", {}), ("base", {}), ("float", {"quantization_config": config})):
        model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / folder, **options)
        assert type(model.score) is torch.nn.Linear and model.score.weight.any()
        assert torch.equal(model.model(tokens()).last_hidden_state, expected)
    saved.lm_head.input_format = None
    assert_same_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), saved)


@pytest.mark.parametrize("same", [True, False])
def test_a_file_that_holds_both_of_a_tie(same, tmp_path):
    model = transformer("llama", tie_word_embeddings=False)
    if same:
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    model.save_pretrained(tmp_path)
    config = qk.hf.QKernelsConfig("int8", embedding="int8")
    loaded = type(model).from_pretrained(tmp_path, tie_word_embeddings=True, quantization_config=config)
    assert (loaded.lm_head.weight_data is loaded.model.embed_tokens.weight_data) == same
    assert relative_error(run(loaded), run(model)) < 0.03


def test_a_bad_float_weight_is_an_error(tmp_path):
    model, config = transformer("llama"), qk.hf.QKernelsConfig("int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path, intermediate_size=96, quantization_config=config)
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.*NaN or Inf"):
        type(model).from_pretrained(tmp_path, quantization_config=config)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.layers.1.mlp.up_proj.weight_scale", None),
        ("model.layers.1.mlp.up_proj.weight_scale", lambda scale: scale.float()),
        ("model.embed_tokens.weight_data", lambda codes: codes[1:]),
        ("model.norm.weight", None),
        ("model.norm.weight", lambda gain: gain[1:]),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(name, change, saved, tmp_path):
    tensors = load_file(tmp_path / "model.safetensors")
    tensor = tensors.pop(name)
    save_file(tensors | ({name: change(tensor)} if change else {}), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name):
        qk.from_pretrained(tmp_path)


@pytest.mark.parametrize(("change", "message"), [({"version": 4}, "upgrade"), ({"layers": [1]}, "damaged")])
def test_a_bad_config_is_refused(change, message, saved, tmp_path):
    edit(tmp_path / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(ValueError, match=message):
        qk.from_pretrained(tmp_path)


def test_a_file_that_was_cut_short_is_named(saved, tmp_path):
    os.truncate(tmp_path / "model.safetensors", 9000)
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        qk.from_pretrained(tmp_path)


def test_what_needs_a_newer_transformers_says_so(tmp_path, monkeypatch):
    model = transformer("llama")
    qk.quantize_model(model, "int8")
    qk.export_compressed_tensors(model, tmp_path)
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.21 or later, and this is 5\.3\.0"):
        qk.from_pretrained(tmp_path)


def test_the_command_line_needs_no_newer_transformers(tmp_path, monkeypatch, capsys):
    transformer("llama").save_pretrained(tmp_path / "float")
    monkeypatch.setattr("transformers.__version__", "5.0.0")
    assert (
        main(["quantize", str(tmp_path / "float"), "--weight", "int8", "--out", str(tmp_path / "out")]) == 0
    )
    assert "Loading the whole model" in capsys.readouterr().out


@pytest.mark.parametrize("part", ["one layer", "a block", "all but the head"])
def test_a_model_saves_whichever_part_was_quantized(part, tmp_path, monkeypatch):
    save = inspect.unwrap(hf.PreTrainedModel.save_pretrained)  # As in a new process.
    monkeypatch.setattr(hf.PreTrainedModel, "save_pretrained", save)
    model = transformer("llama")
    if part == "one layer":
        mlp = model.model.layers[0].mlp
        mlp.up_proj = qk.nn.Linear.from_float(mlp.up_proj, "nf4")
    else:
        qk.quantize_model(model.model.layers[1] if part == "a block" else model.model, **WHOLE)
    model.save_pretrained(tmp_path)
    assert_same_model(qk.from_pretrained(tmp_path), model)


def test_a_given_state_dict_is_what_is_saved(saved, tmp_path):
    model = qk.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path, True, model.state_dict() | {"model.norm.weight": torch.zeros(64)})
    assert not run(qk.from_pretrained(tmp_path)).any()


@pytest.mark.parametrize("write", [qk.save, lambda model, folder: model.save_pretrained(folder)])
def test_from_pretrained_takes_a_dtype_and_an_input(write, tmp_path):
    model, plain = transformer("mixtral"), transformer("mixtral")
    model.generation_config.max_new_tokens = 3
    qk.quantize_model(model, "int8", "int8_tensor", static=True, calibrate=run)
    qk.quantize_model(plain, "int8")
    write(model, tmp_path)
    assert_same_model(qk.from_pretrained(tmp_path, input="int8_tensor"), model)
    assert_same_model(qk.from_pretrained(tmp_path, input=None, device="cpu"), plain)
    half = qk.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert run(half).dtype == torch.bfloat16 and half.model.rotary_emb.inv_freq.dtype == torch.float32
    assert half.generate(tokens(1), min_new_tokens=3).shape == (1, 19)


@pytest.mark.filterwarnings("ignore:.*no quantized kernel")
@pytest.mark.parametrize(
    "kind",
    ["rwkv", "mamba2", "falcon_mamba"],
    ids=["writes to weights", "has Inf in its config", "asks whether it is quantized"],
)
def test_an_odd_model_reopens(kind, tmp_path):
    model = transformer(kind)
    qk.quantize_model(model, "int8", "int8")
    model.save_pretrained(tmp_path / "theirs")
    qk.save(model, tmp_path / "ours")
    for folder in tmp_path.iterdir():
        assert_same_model(qk.from_pretrained(folder), model)


def test_from_pretrained_opens_a_checkpoint_of_version_0_1_beside_its_config(tmp_path):
    model = transformer("llama", architectures=["LlamaForCausalLM"])
    qk.quantize_model(model, "int8")
    qk.save(model, tmp_path)
    edit(tmp_path / "qkernels.json", lambda record: record.pop("transformers"))
    with pytest.raises(ValueError, match="names no architecture"):
        qk.from_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert_same_model(qk.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_from_pretrained_opens_an_export_which_then_saves_both_ways(kind, tmp_path):
    model = transformer(kind)
    qk.quantize_model(model, "int8", "int8")
    qk.export_compressed_tensors(model, tmp_path / "export")
    opened = qk.from_pretrained(tmp_path / "export")
    assert relative_error(run(opened), run(model)) < 1e-5
    opened.save_pretrained(tmp_path / "theirs")
    qk.save(opened, tmp_path / "ours")
    for folder in ("theirs", "ours"):
        assert_same_model(qk.from_pretrained(tmp_path / folder), opened)
    assert relative_error(run(qk.dequantize_model(opened)), run(model)) < 0.05


def test_from_pretrained_opens_what_the_command_line_wrote(tmp_path):
    model = transformer("gpt_oss")
    model.save_pretrained(tmp_path / "float")
    qk.quantize_model(model, "int4_zp")
    main(["quantize", str(tmp_path / "float"), "--weight", "int4_zp", "--out", str(tmp_path / "out")])
    assert_same_model(qk.from_pretrained(tmp_path / "out"), model)


def test_from_pretrained_says_what_a_folder_is_not(saved, tmp_path):
    transformer("llama").save_pretrained(tmp_path / "float")
    qk.save(saved, tmp_path)
    for folder, error, message in (
        ("float", ValueError, "is not quantized"),
        (".", ValueError, "two quantized models"),
        ("absent", FileNotFoundError, "not a folder"),
    ):
        with pytest.raises(error, match=message):
            qk.from_pretrained(tmp_path / folder)


MEMORY = """
import resource, sys
import torch, qkernels as qk
assert "transformers" not in sys.modules
import transformers

def load(folder):
    config = qk.hf.QKernelsConfig("int4_group", embedding="int4_group")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)

load(sys.argv[1])  # For the imports.
before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
model = load(sys.argv[2])
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before, qk.model.language.model_bytes(model))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("llama", {"vocab_size": 16384, "num_hidden_layers": 16}), ("gpt_oss", {"num_local_experts": 8})],
)
def test_loading_never_holds_the_float_model(kind, sizes, tmp_path):
    model = transformer(
        kind, **{"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6, **sizes}
    )
    model.save_pretrained(tmp_path / "large")
    transformer(kind).save_pretrained(tmp_path / "small")
    command = [sys.executable, "-c", MEMORY, tmp_path / "small", tmp_path / "large"]
    growth, size = map(int, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split())
    assert size < growth <= size + 2 * max(parameter.nbytes for parameter in model.parameters())
