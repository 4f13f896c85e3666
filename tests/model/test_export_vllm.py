"""What the export does for vLLM's sake. `make vllm-check` tries it in vLLM itself."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import qkernels as qk

from .test_export import WIDE, read_back
from .tiny import relative_error, run, snapshot, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")


def exported(model, folder):
    qk.export_compressed_tensors(model, folder)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def covers(entries, name):
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


def recipes(*steps):
    return lambda model: [qk.quantize_model(model, **step, calibrate=run) for step in steps]


def rotations(**sizes):
    def quantize(model):
        attention = model.model.layers[0].self_attn
        for name, size in sizes.items():
            setattr(attention, name, qk.nn.Linear.from_float(getattr(attention, name), "int8", rotate=size))

    return quantize


@pytest.mark.parametrize(
    ("kind", "changes", "quantize", "message"),
    [
        (
            "llama",
            {},
            recipes({"weight": "int8", "skip": "k_proj"}, {"weight": "fp8"}),
            "k_proj.*formats differ",
        ),
        ("llama", {}, recipes({"weight": "int8", "skip": "up_proj"}), "up_proj; quantize all of them"),
        ("bert", {}, recipes({"weight": "int8", "skip": ["lm_head", "key"]}), "key.*quantize all of them"),
        ("llama", WIDE, recipes({"weight": "fp8_group"}), "no scheme for fp8_group"),
        ("llama", {}, recipes({"weight": "int8", "input": "int8_tensor"}), "unless static=True"),
        (
            "llama",
            WIDE,
            recipes({"weight": "fp8_block", "input": "fp8_tensor", "static": True}),
            "static input",
        ),
        ("llama", {}, recipes({"weight": "fp8_block"}), "q_proj must be a multiple of 128"),
        ("llama", {}, recipes({"weight": "int4:1:16:fp16:floor"}), "not 16"),
        ("llama", {"attention_bias": True}, rotations(o_proj=32), "o_proj.*bias"),
        ("llama", {}, rotations(q_proj=32, k_proj=32, v_proj=16), "rotations differ"),
        ("gemma", {}, recipes({"weight": "int8", "skip": ()}), "lm_head.*ties"),
        ("mixtral", {}, recipes({"weight": "fp8"}), "no scheme for experts"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ignores rotations")
def test_what_vllm_would_misread_is_refused_but_written_for_others(
    kind, changes, quantize, message, tmp_path
):
    model = transformer(kind, **changes)
    quantize(model)
    with pytest.raises(ValueError, match=f"{message}.*vllm=False"):
        qk.export_compressed_tensors(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    qk.export_compressed_tensors(model, tmp_path / "out", vllm=False)
    assert (tmp_path / "out/model.safetensors").exists()


def test_float_experts_and_routers_are_ignored_under_their_names_on_disk(tmp_path):
    model = transformer("mixtral")
    model.save_pretrained(tmp_path / "float")
    qk.quantize_model(model, "int8", skip=["lm_head", "experts"])
    config, tensors = exported(model, tmp_path / "out")
    floats = {name for name in load_file(tmp_path / "float/model.safetensors") if "self_attn" not in name}
    assert floats == {name for name in tensors if "self_attn" not in name}
    ignore = config["quantization_config"]["ignore"]
    assert all(covers(ignore, name.removesuffix(".weight")) for name in floats if "block_sparse_moe" in name)
    assert not covers(ignore, "model.layers.0.self_attn.q_proj")
    assert relative_error(run(read_back(model, tmp_path / "out", torch.float32)), run(model)) < 1e-5


@pytest.mark.parametrize("formats", [("int4_group",), ("fp8", "fp8")])
def test_each_expert_is_written_as_its_own_layers(formats, tmp_path):
    model = transformer("mixtral")
    qk.quantize_model(model, *formats)
    before = snapshot(model)
    _, tensors = exported(model, tmp_path)
    assert snapshot(model) == before
    experts = model.model.layers[1].mlp.experts
    gate, up = experts.gate_up_proj.weight.scale[3].chunk(2)
    for name, scale in {"w1": gate, "w3": up, "w2": experts.down_proj.weight.scale[3]}.items():
        assert torch.equal(tensors[f"model.layers.1.block_sparse_moe.experts.3.{name}.weight_scale"], scale)
    loaded = read_back(model, tmp_path, torch.bfloat16)
    run(loaded)
    theirs = loaded.model.layers[1].mlp.experts
    assert relative_error(theirs.gate_up_proj, experts.gate_up_proj.weight.dequantize()) < 0.01


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4"])
def test_experts_that_are_stored_in_one_tensor_are_refused(kind, tmp_path):
    model = transformer(kind)
    qk.quantize_model(model, "int8")
    with pytest.raises(ValueError, match=r"experts'.*in one tensor"):
        qk.export_compressed_tensors(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_fused_fp8_tensor_weights_keep_their_own_scales(tmp_path):
    model = transformer("llama")
    qk.quantize_model(model, "fp8_tensor", "fp8", skip=())
    config, tensors = exported(model, tmp_path)
    group = config["quantization_config"]["config_groups"]["group_0"]
    assert group["weights"]["strategy"] == "channel" and group["targets"] == ["Linear", "lm_head"]
    assert config["tie_word_embeddings"] is False
    weight = model.model.layers[0].self_attn.k_proj.weight
    assert torch.equal(tensors["model.layers.0.self_attn.k_proj.weight_scale"], weight.scale.expand(32, 1))


@pytest.mark.parametrize("input", [None, "int8"])
def test_an_embedding_is_written_as_its_values(input, tmp_path):
    model = transformer("llama")
    qk.quantize_model(model, "int8", input, embedding="int8")
    with pytest.warns(UserWarning, match="embed_tokens.*as floats"):
        config, tensors = exported(model, tmp_path)
    assert torch.equal(tensors["model.embed_tokens.weight"], model.model.embed_tokens.weight.dequantize())
    assert config["tie_word_embeddings"] == (input is None) == ("lm_head.weight" not in tensors)
    assert relative_error(run(read_back(model, tmp_path, torch.float32)), run(model)) < (
        0.02 if input else 1e-5
    )


def test_a_quantized_router_is_written_as_its_values(tmp_path):
    hf = pytest.importorskip("transformers")
    sizes = dict.fromkeys(["hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 64)
    config = hf.Qwen2MoeConfig(**sizes, vocab_size=256, num_hidden_layers=1, num_experts=4)
    model = hf.Qwen2MoeForCausalLM(config)
    qk.quantize_model(model, "int8")
    name = "model.layers.0.mlp.shared_expert_gate"
    gate = qk.nn.Linear.from_float(torch.nn.Linear(64, 1, bias=False), "int8")
    model.set_submodule(name, gate)
    with pytest.warns(UserWarning, match="shared_expert_gate.*as floats"):
        config, tensors = exported(model, tmp_path)
    assert torch.equal(tensors[f"{name}.weight"], gate.weight.dequantize())
    assert name in config["quantization_config"]["ignore"]
