import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import qkernels as qk

from .tiny import mlp, randn, relative_error, run, transformer

WIDE = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 1}
EXPORTS = {
    "w8a8": {"weight": "int8", "input": "int8"},
    "w8a8 static": {"weight": "int8", "input": "int8_tensor", "static": True},
    "w8a8 with head": {"weight": "int8", "input": "int8", "skip": ()},
    "w8": {"weight": "int8"},
    "w8 tensor": {"weight": "int8_tensor"},
    "w8 zero points": {"weight": "int8:1:64:fp16:floor:zp"},
    "w4": {"weight": "int4"},
    "w4 groups": {"weight": "int4_group"},
    "w4 zero points": {"weight": "int4_zp", "simulate": True},
    "mxfp8": {"weight": "mxfp8"},
    "fp8": {"weight": "fp8", "input": "fp8"},
    "fp8 static": {"weight": "fp8_tensor", "input": "fp8_tensor", "static": True},
    "fp8 block": {"weight": "fp8_block", "input": "fp8_group"},
    "fp8 weights": {"weight": "fp8"},
    "mxfp4": {"weight": "mxfp4", "input": qk.Format("e2m1", (1, 32), "e8m0", "even")},
    "mxfp4 floor": {"weight": "mxfp4", "input": "mxfp4"},
    "mxfp4 weights": {"weight": "mxfp4", "simulate": True},
    "nvfp4": {"weight": "nvfp4", "input": "nvfp4", "static": True},
    "nvfp4 weights": {"weight": "nvfp4"},
}


def read_back(model, directory, dtype):
    pytest.importorskip("compressed_tensors")
    loaded, notes = type(model).from_pretrained(directory, dtype=dtype, output_loading_info=True)
    assert not any(notes.values()), notes
    return loaded


@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_reads_the_export(name, tmp_path):
    recipe = EXPORTS[name]
    # compressed-tensors unpacks 4-bit weights to bf16, and cannot run them in an fp32 model.
    dtype = torch.bfloat16 if "fp4" in name or "mx" in name else torch.float32
    model = transformer("llama", **WIDE).to(dtype)
    original = run(model)
    report = qk.quantize_model(model, **recipe, calibrate=run)
    qk.export_compressed_tensors(model, tmp_path, vllm="nvfp4" not in name)  # Which would round it again.
    loaded = read_back(model, tmp_path, dtype)

    logits = run(loaded)  # The first call decompresses.
    assert relative_error(logits, original) < 1.3 * relative_error(run(model), original)
    for entry in report.layers:
        ours, theirs = model.get_submodule(entry.name).frozen(), loaded.get_submodule(entry.name)
        expected = ours.weight.dequantize(torch.float32)
        torch.testing.assert_close(theirs.weight.float(), expected, atol=0, rtol=2 * torch.finfo(dtype).eps)
        # Its own rule for a dynamic scale differs from ours for int8 (amax / 127.5) and for the floor rule.
        tolerance = (
            0.2
            if name == "mxfp4 floor"
            else 0.05
            if dtype == torch.bfloat16
            else 0.012
            if "w8a8" in name
            else 1e-3
        )
        x = (0.01 * randn(1, 5, ours.in_features)).to(dtype)
        assert relative_error(theirs(x), ours(x)) < tolerance


@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_other_architectures_and_mixed_formats(kind, tmp_path):
    model = transformer(kind)
    first = qk.quantize_model(model, "int8", "int8", skip=["0"])
    second = qk.quantize_model(model, "fp8")
    assert first.layers and second.layers
    qk.export_compressed_tensors(model, tmp_path)
    assert relative_error(run(read_back(model, tmp_path, torch.float32)), run(model)) < 0.03


def test_nvfp4_scale_convention_and_nibble_order(tmp_path):
    model = nn.Sequential(nn.Linear(32, 1, bias=False))
    model[0].weight.data.zero_()[0, :2] = torch.tensor([1344.0, -224.0])
    qk.quantize_model(model, "nvfp4")
    qk.export_compressed_tensors(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert model[0].weight.global_scale.item() == 0.5 and tensors["0.weight_global_scale"].tolist() == [2]
    assert tensors["0.weight_scale"].float().tolist() == [[448, 2**-9]]
    assert tensors["0.weight_packed"][0, 0].item() == 0xA7  # 6 in the low nibble, -1 in the high one.


@pytest.mark.parametrize("simulate", [False, True])
def test_fused_nvfp4_layers_can_share_a_scale(simulate, tmp_path, recwarn):
    model = transformer("llama").bfloat16()
    original = run(model)
    qk.quantize_model(model, "nvfp4", simulate=simulate)
    qk.export_compressed_tensors(model, tmp_path / "asked", share_scales=True)
    assert not [warning for warning in recwarn if "fuses" in str(warning.message)]
    qk.export_compressed_tensors(model, tmp_path)
    assert len([warning for warning in recwarn if "rounded again" in str(warning.message)]) == (not simulate)
    assert (tmp_path / "model.safetensors").read_bytes() == (
        tmp_path / "asked/model.safetensors"
    ).read_bytes()
    tensors = load_file(tmp_path / "model.safetensors")
    assert len({tensors[f"model.layers.1.self_attn.{n}_proj.weight_global_scale"].item() for n in "qkv"}) == 1
    shared = run(read_back(model, tmp_path, torch.bfloat16))
    assert relative_error(shared, original) < 1.2 * relative_error(run(model), original)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"weight": "int8", "input": "int8", "smooth": 0.5}, "'0'.*smooth"),
        ({"weight": "nf4"}, "'0'.*nf4"),
        ({"weight": "int8", "input": "fp8"}, "int8 weights with fp8 inputs"),
        ({"weight": "fp8", "input": "fp8_block"}, "fp8_block inputs"),
        ({"weight": "nvfp4", "input": "nvfp4"}, "static=True"),
        ({"weight": "mxfp4"}, "'2'.*33 inputs"),
        ({"weight": "int8:1:-1:fp32:floor:zp", "input": "int8"}, "'0'.*weights with int8 inputs"),
        ({"weight": "int7:1:-1:fp32:floor"}, "'0'.*no int7.* weights"),
        ({"weight": "int4_group", "input": "int8"}, "int4_group weights with int8 inputs"),
        ({"weight": "int4_zp", "simulate": True}, "'0'.*64 inputs"),
    ],
)
def test_what_the_layout_cannot_express_is_refused_by_name(recipe, message, tmp_path):
    model = mlp(width=64)
    qk.quantize_model(model, **recipe, calibrate=lambda model: model(randn(3, 64)))
    with pytest.raises(ValueError, match=message):
        qk.export_compressed_tensors(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_permuted_layer_is_refused(tmp_path):
    weight = qk.quantize(randn(8, 64), "int8")
    model = nn.Sequential(qk.nn.Linear.from_quantized(weight, permutation=torch.arange(64).flip(0)))
    with pytest.raises(ValueError, match=r"'0'.*activation order"):
        qk.export_compressed_tensors(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_compressed_tensors_runs_a_rotation_as_the_layer_does(tmp_path):
    transform = pytest.importorskip("compressed_tensors.transform")
    model = nn.Sequential(nn.Linear(64, 8, bias=False))
    rotated = nn.Sequential(qk.nn.Linear.from_float(model[0], "int8", rotate=32))
    with pytest.warns(UserWarning, match="transformers ignores rotations"):
        qk.export_compressed_tensors(rotated, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["transform_config"]
    transform.apply_transform_config(model, transform.TransformConfig.model_validate(config))
    assert relative_error(model[0].weight, rotated[0].weight.dequantize()) < 0.01
    assert relative_error(model(randn(3, 64)), rotated(randn(3, 64))) < 0.01
    stored = load_file(tmp_path / "model.safetensors")["0.hadamard32_input.weight"]
    assert torch.equal(stored, model[0].hadamard32_input.weight)


def test_conv1d_and_float_models_are_refused(tmp_path):
    model = transformer("gpt2")
    with pytest.raises(ValueError, match="no quantized layer"):
        qk.export_compressed_tensors(model, tmp_path)
    qk.quantize_model(model, "int8")
    with pytest.raises(ValueError, match=r"c_attn.*Conv1D"):
        qk.export_compressed_tensors(model, tmp_path)


def test_the_float_models_folder_is_not_overwritten(tmp_path):
    model = transformer("llama")
    model.save_pretrained(tmp_path)
    qk.quantize_model(model, "int8")
    with pytest.raises(FileExistsError, match="another model"):
        qk.export_compressed_tensors(model, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", {"weight": "int4_zp"}),
        ("llama", {"weight": "mxfp8", "input": "mxfp8"}),
        ("llama", {"weight": "int8", "input": "int8_tensor", "static": True, "smooth": 0.5, "fold": True}),
        ("mixtral", {"weight": "int4_zp"}),
        ("mixtral", {"weight": "int8", "input": "int8"}),
        ("mixtral", {"weight": "int8", "skip": ["lm_head", "experts"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stay float", "ignore:.*ignores rotations")
def test_an_export_opens_here_again_and_exports_the_same(kind, recipe, tmp_path):
    model = transformer(kind, **WIDE)
    attention = model.model.layers[0].self_attn
    attention.o_proj = qk.nn.Linear.from_float(attention.o_proj, "int4_group", rotate=32)
    qk.quantize_model(model, **recipe, calibrate=run)
    qk.export_compressed_tensors(model, tmp_path / "first")
    loaded = qk.from_pretrained(tmp_path / "first")
    # The layout does not say by which rule an MX input is scaled.
    assert relative_error(run(loaded), run(model)) < (0.05 if "mxfp8" in recipe.values() else 1e-6)
    qk.export_compressed_tensors(loaded, tmp_path / "second")
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second"))
    assert first == second
