"""The activation kernels against TensorRT-LLM's formulas."""

import math

import numpy as np
import pytest
import torch

from qkernels.compat import trtllm
from qkernels.testing.cases import DTYPES, VALUES, CastCase, on_threads
from qkernels.testing.checks import assert_same_bits

from . import formulas
from .kernel_cases import ROWS, RowCase

X = torch.ones(4, 8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_quantize_tensor(dtype, device):
    cases = [CastCase("int8", (7, 43), dtype, values) for values in VALUES]
    cases += [CastCase("int8", shape, dtype, offset=1) for shape in [(), (0, 3), (50_001,)]]
    for case in cases:
        for scale in (torch.tensor([37.3], device=device), 2.0):
            out = on_threads(trtllm.quantize_tensor)(case.inputs(device)["x"], scale)
            assert_same_bits(out, formulas.q8(case.inputs()["x"].float() * float(scale)), str(case))


@pytest.mark.parametrize("case", [*ROWS, RowCase("per_token", (0, 8)), RowCase("rms_norm", (0, 8))], ids=str)
def test_rows(case, device):
    inputs = case.inputs(device)
    x, scale, clamp_val = (inputs.pop(name) for name in ("x", "scale", "clamp_val"))
    if case.function != "layer_norm":
        inputs.update(clamp_val=clamp_val, sum_per_token=case.sums)
    if case.function == "per_token":
        results = on_threads(trtllm.quantize_per_token)(x, **inputs)
    else:
        function = on_threads(getattr(trtllm, f"smooth_quant_{case.function}"))
        results = function(x, x.shape[-1], scale=scale, dynamic_act_scaling=not case.static, **inputs)
    results = [results] if case.static and not case.sums else list(results)
    codes, scales, sums = (
        results.pop(0),
        None if case.static else results.pop(0),
        results.pop() if case.sums else None,
    )
    assert results == []
    case.check(codes, scales, sums)


def test_values_written_out(device):
    x = torch.tensor([[0.5, 1.5, -2.5, 127], [0, 0, 0, 0], [math.nan, 1, 2, 3]], device=device)
    assert trtllm.quantize_tensor(x, 2).tolist() == [[1, 3, -5, 127], [0, 0, 0, 0], [0, 2, 4, 6]]
    codes, scales, sums = trtllm.quantize_per_token(x, (-300, 300), "float16", True, torch.bfloat16)
    assert codes.tolist() == [[0, 2, -2, 127], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert_same_bits(scales, torch.tensor([[1], [1e-6 / 127], [math.nan]], dtype=torch.float16))
    assert_same_bits(sums, torch.tensor([[126.5], [0], [math.nan]], dtype=torch.bfloat16))


def test_the_norm_is_rounded_to_the_dtype_before_it_is_quantized(device):
    x = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    bias = torch.full((8,), 0.0035, device=device)  # Under half a step of bfloat16 at 1.
    assert (trtllm.smooth_quant_rms_norm(x, 8, bias=bias, scale=100.4, eps=0.0) == 100).all()
    assert (trtllm.smooth_quant_rms_norm(x.float(), 8, bias=bias, scale=100.4, eps=0.0) == 101).all()


@pytest.mark.parametrize("use_diff_of_squares", [False, True])
def test_a_large_mean_does_not_cancel_the_variance(use_diff_of_squares, device):
    x = torch.tensor([[8191.0, 8193] * 16], device=device)
    out = trtllm.smooth_quant_layer_norm(x, 32, scale=50, use_diff_of_squares=use_diff_of_squares)
    assert out.tolist() == [[-50, 50] * 16]


def test_several_normalized_dimensions_and_strides(device):
    inputs = RowCase("layer_norm", (5, 24)).inputs(device)
    x, weight = inputs["x"], inputs["weight"]
    expected = trtllm.smooth_quant_layer_norm(x, [24], weight, dynamic_act_scaling=True)
    strided = x.t().contiguous().t().view(5, 4, 6)
    # TensorRT-LLM's models pass a scale even when it goes unused.
    codes, scales = trtllm.smooth_quant_layer_norm(
        strided, (4, 6), weight.view(4, 6), None, 1.0, 1e-5, True, True
    )
    assert_same_bits(codes, expected[0].view(5, 4, 6))
    assert_same_bits(scales, expected[1].view(5, 1, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: trtllm.quantize_tensor(X.double(), 1.0), TypeError, "x is torch.float64"),
        (lambda: trtllm.quantize_tensor(X, None), TypeError, "scale is a NoneType"),
        (lambda: trtllm.quantize_tensor(X, X[0]), ValueError, r"scale has shape \(8,\)"),
        (lambda: trtllm.quantize_per_token(X[0, 0]), ValueError, r"shape \(\)"),
        (lambda: trtllm.quantize_per_token(X, X[0]), ValueError, r"clamp_val has shape \(8,\)"),
        (lambda: trtllm.quantize_per_token(X, scale_dtype="int8"), ValueError, "scale_dtype is 'int8'"),
        (lambda: trtllm.smooth_quant_rms_norm(X, 4, scale=1.0), ValueError, r"normalized_shape is \(4,\)"),
        (lambda: trtllm.smooth_quant_rms_norm(X, 8), ValueError, "scale is None"),
        (lambda: trtllm.smooth_quant_rms_norm(X, 8, scale=1.0, eps=-1), ValueError, "eps is -1"),
        (
            lambda: trtllm.smooth_quant_layer_norm(X, 8, X[:, 0], scale=1.0),
            ValueError,
            r"weight has shape \(4,\)",
        ),
        (lambda: trtllm.smooth_quant_layer_norm(X, 8, None, X.int(), 1.0), TypeError, "bias is torch.int32"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_numpy_scalars_are_numbers():
    x = torch.tensor([[1.0, -1.0]])
    assert trtllm.smooth_quant_rms_norm(x, np.int64(2), scale=np.float32(8)).tolist() == [[8, -8]]
