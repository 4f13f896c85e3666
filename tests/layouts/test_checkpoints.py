"""Every layout, on files from its own writer and against that writer's own dequantization."""

import pytest
import torch

import qkernels as qk
from qkernels.io.foreign import is_foreign
from tests.layouts import checkpoints
from tests.layouts.checkpoints import NAMES, ROOT

pytest.importorskip("transformers")

# The format of the down projection's input, where the checkpoint asks for one.
INPUTS = {
    "ct-fp8-block": "fp8_group",
    "ct-fp8-dynamic": "fp8",
    "ct-fp8-static-moe": "fp8_tensor",
    "ct-mixed": qk.Format("int8", (-1, -1), zero_point=True),
    "ct-mxfp4": qk.Format("e2m1", (1, 32), "e8m0", "even"),
    "ct-mxfp8": qk.Format("e4m3", (1, 32), "e8m0", "rceil"),
    "ct-nvfp4-moe": "nvfp4",
    "ct-w8a8-moe": "int8",
    "fp8-block": "fp8_group",
    "fp8-mx": qk.Format("e4m3", (1, 32), "e8m0", "rceil"),
    "fp8-per-tensor": "fp8",
    "fp8-ue8m0-mixtral": qk.Format("e4m3", (1, 32), "e8m0", "rceil"),
    "modelopt-fp8-moe": "fp8_tensor",
    "modelopt-fp8-per-channel": "fp8",
    "modelopt-nvfp4-moe": "nvfp4",
}


def as_asked(name, **options):
    """With the checkpoint's own inputs."""
    return qk.from_pretrained(
        ROOT / name, **({"input": "fp8_tensor"} if "kv-cache" in name else {}), **options
    )


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_logits_are_the_writers(name):
    assert is_foreign(ROOT / name)
    checkpoints.assert_as_written(qk.from_pretrained(ROOT / name, input=None, dtype=torch.float32), name)


@pytest.mark.parametrize("name", NAMES)
def test_inputs_are_rounded_as_the_checkpoint_asks(name):
    model, record = as_asked(name, dtype=torch.float32), checkpoints.expected(name)
    quantized = [module for module in model.modules() if hasattr(module, "input_format")]
    down = dict(model.named_modules()).get("model.layers.0.mlp.down_proj", quantized[-1])
    wanted = INPUTS.get(name, "fp8_tensor" if "kv-cache" in name else None)
    assert down.input_format == qk.FORMATS.get(wanted, wanted)
    for prefix, rounded in record["products of rounded inputs"].items():
        found = checkpoints.product(model, prefix, record["probes"][record["columns"][prefix]])
        # compressed-tensors finds an int8 scale as amax / 127.5, and qkernels as amax / 127.
        own_scale = name == "ct-w8a8-moe" or (name == "ct-mixed" and prefix.endswith("o_proj"))
        atol = 0.02 if own_scale else 2e-5
        torch.testing.assert_close(found, rounded, rtol=0, atol=atol, msg=lambda m, p=prefix: f"{p}: {m}")


@pytest.mark.parametrize("name", NAMES)
def test_the_model_generates_in_its_own_dtype(name):
    model = as_asked(name)
    assert model.dtype in (torch.bfloat16, torch.float16) and not model.training
    assert not any(t.is_meta or t.float().isnan().any() for t in (*model.parameters(), *model.buffers()))
    assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize("name", ["ct-mxfp4", "ct-mxfp8"])
def test_mx_inputs_get_the_scales_that_compressed_tensors_finds(name):
    utils = pytest.importorskip("compressed_tensors.quantization.utils.mxfp_utils")
    format = as_asked(name).model.layers[0].mlp.down_proj.input_format
    x = torch.randn(200, 32, generator=torch.manual_seed(0))
    wanted = utils.generate_mx_scales(x.abs().amax(1, keepdim=True), format.bits)
    assert torch.equal(qk.quantize(x, format).scale, wanted.to(torch.uint8))


@pytest.mark.parametrize("name", ["gptq-4-act-order", "ct-w4a16-hadamard", "bnb-nf4"])
def test_an_adapter_trains_on_the_model(name):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(as_asked(name), peft.LoraConfig(target_modules="all-linear"))
    ids = torch.arange(5, 12)[None]
    model(ids, labels=ids).loss.backward()
    gradients = [parameter.grad for key, parameter in model.named_parameters() if "lora_B" in key]
    assert len(gradients) == 7 and all(gradient.abs().sum() > 0 for gradient in gradients)


def _save_pretrained(model, folder):
    model.save_pretrained(folder)


@pytest.mark.parametrize("save", [qk.save, _save_pretrained])
@pytest.mark.parametrize("name", NAMES)
def test_the_model_is_saved_and_opened_again(name, save, tmp_path):
    model = as_asked(name)
    save(model, tmp_path)
    assert not is_foreign(tmp_path)
    assert torch.equal(checkpoints.logits(qk.from_pretrained(tmp_path)), checkpoints.logits(model))


@pytest.mark.parametrize("name", NAMES)
def test_dequantizing_gives_the_writers_float_model(name):
    model = qk.dequantize_model(qk.from_pretrained(ROOT / name, input=None, dtype=torch.float32))
    torch.testing.assert_close(
        checkpoints.logits(model), checkpoints.expected(name)["logits"], rtol=0, atol=1e-4
    )
