"""The real nvidia-modelopt on these kernels, against torchao and against its own Python fallbacks."""

import copy
import re
import sys
from pathlib import Path

import pytest
import torch

from qkernels.compat import modelopt
from qkernels.testing.checks import assert_same_bits


def test_install_without_modelopt(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelopt.torch.quantization", None)
    with pytest.raises(ImportError, match="pip install nvidia-modelopt"):
        modelopt.install()


@pytest.fixture
def mtq(monkeypatch):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    monkeypatch.setattr(
        mtq.extensions, "load_cpp_extension", lambda **kwargs: pytest.fail("ModelOpt compiled")
    )
    modelopt.install()
    return mtq


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "element"),
    [("MXFP4", torch.float4_e2m1fn_x2), ("MXFP6", "fp6_e3m2"), ("MXFP8", torch.float8_e4m3fn)],
)
def test_modelopt_quantizes_a_model_as_torchao_casts(name, element, dtype, mtq):
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

    def cast(x):
        q = mx_tensor.MXTensor.to_mx(x, element, 32, mx_tensor.ScaleCalculationMode.RCEIL)
        return q.dequantize(dtype)

    torch.manual_seed(0)
    original = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)).to(
        dtype
    )
    x = torch.randn(24, 128).to(dtype)
    model = mtq.quantize(copy.deepcopy(original), getattr(mtq, f"{name}_DEFAULT_CFG"), lambda model: model(x))
    with torch.no_grad():
        expected = x
        for layer, quantized in zip(original, model, strict=True):
            if isinstance(layer, torch.nn.Linear):
                assert_same_bits(quantized.weight_quantizer(quantized.weight), cast(layer.weight.detach()))
                assert_same_bits(quantized.input_quantizer(expected), cast(expected))
                expected = torch.nn.functional.linear(cast(expected), cast(layer.weight.detach()), layer.bias)
            else:
                expected = layer(expected)
        assert_same_bits(model(x), expected)
        assert not torch.equal(expected, original(x))


@pytest.mark.slow
def test_the_other_extensions_agree_with_modelopts_fallbacks(mtq):
    callers = mtq.tensor_quant
    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    # The fallbacks take a reciprocal first, which is exact for a power of two.
    amax = 2.0 ** torch.arange(-8, 8)[:, None]
    for bits in (4, 8):
        assert torch.equal(callers.fake_quant_impl(x, amax, bits), callers._tensor_quant(x, amax, bits))
    fp8 = mtq.extensions.get_cuda_ext_fp8()
    for size in (1.0, 2.0**-40):
        assert_same_bits(
            fp8.fake_e4m3fy_with_axis(x * size, amax * size, 0), callers.fp8_eager(x * size, amax * size)
        )
    packed, scales = mtq.qtensor.INT4QTensor.quantize(x, 32)
    ext = mtq.extensions.get_cuda_ext()
    assert_same_bits(ext.INT4_quantize(x, scales, 32), packed._quantized_data.flatten())
    expected = packed.dequantize(scale=scales, block_sizes={-1: 32})
    assert_same_bits(ext.INT4_dequantize(packed._quantized_data, scales, 32), expected.flatten())


@pytest.mark.slow
def test_the_migration_examples_run(mtq):
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    for example in examples:
        exec(example, {})
