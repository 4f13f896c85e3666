import itertools

import pytest
import torch

from qkernels.compat.paddle import check_fp8_support, fp8_fp8_half_gemm_fused
from qkernels.extension import native
from qkernels.testing.checks import ACTIVATIONS, assert_between, assert_same_bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def fp8(*shape, dtype=E4M3):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(out, x, y, bias=0.0, scale=1.0, act=None):
    exact = ACTIVATIONS[act](scale * (x.double() @ y.double()) + bias)
    c = (x.shape[-1] + 16) * 2.0**-23 + 2.0**-7 * out.is_cuda
    slack = 1.13 * c * (abs(scale) * (x.double().abs() @ y.double().abs()) + abs(bias))
    assert out.shape == exact.shape
    assert_between(out.cpu(), (exact - slack).to(out.dtype), (exact + slack).to(out.dtype))


@pytest.mark.parametrize(("transpose_x", "transpose_y"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(("batch", "m", "n", "k"), [((), 32, 32, 32), ((), 5, 7, 19), ((2, 3), 4, 9, 48)])
def test_transposes_and_batches(batch, m, n, k, transpose_x, transpose_y, device):
    x, y = fp8(*batch, m, k), fp8(*batch, k, n + 1)[..., 1:]
    stored_x = x.mT.contiguous() if transpose_x else x
    stored_y = y.mT.contiguous() if transpose_y else y
    out = fp8_fp8_half_gemm_fused(stored_x.to(device), stored_y.to(device), transpose_x, transpose_y)
    assert out.dtype == torch.float16
    check(out, x, y)


@pytest.mark.parametrize("dtypes", list(itertools.product([E4M3, E5M2], repeat=2)), ids=str)
@pytest.mark.parametrize(("act", "scale"), [("identity", 0.3), ("relu", -2), ("gelu", 0.125), ("relu", 0.0)])
@pytest.mark.parametrize("output", ["float16", "bfloat16"])
def test_epilogue(output, act, scale, dtypes, device):
    x, y = fp8(2, 18, 64, dtype=dtypes[0]), fp8(2, 64, 24, dtype=dtypes[1])
    bias = torch.linspace(-3, 3, 24).to(getattr(torch, output))
    out = fp8_fp8_half_gemm_fused(
        x.to(device),
        y.to(device),
        bias=bias.to(device),
        scale=scale,
        output_dtype=output,
        act=act,
        name="node",
    )
    assert out.dtype == bias.dtype
    check(out, x, y, bias.double(), scale, None if act == "identity" else act)


@pytest.mark.parametrize(("x", "y"), [((0, 2, 16), (0, 16, 3)), ((0, 16), (16, 3)), ((2, 3, 0), (2, 0, 4))])
def test_empty(x, y, device):
    out = fp8_fp8_half_gemm_fused(fp8(*x).to(device), fp8(*y).to(device))
    assert_same_bits(out, torch.zeros(*x[:-1], y[-1], dtype=torch.float16))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(4, 16)}, TypeError, "x is torch.float32"),
        ({"y": fp8(1, 16, 8)}, ValueError, r"\(4, 16\) and y \(1, 16, 8\)"),
        ({"x": fp8(2, 4, 16), "y": fp8(1, 16, 8)}, ValueError, "same leading dimensions"),
        ({"x": fp8(16), "y": fp8(16)}, ValueError, "must be matrices"),
        ({"transpose_y": True}, ValueError, "K is 16 in x but 8 in y"),
        ({"bias": torch.ones(4)}, ValueError, r"bias has shape \(4,\)"),
        ({"act": "silu"}, ValueError, "act is 'silu'"),
        ({"output_dtype": "float32"}, ValueError, "output_dtype is 'float32'"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        fp8_fp8_half_gemm_fused(**{"x": fp8(4, 16), "y": fp8(16, 8), **change})


def test_compiles_to_one_graph():
    arguments = (fp8(2, 4, 16), fp8(2, 8, 16), False, True, torch.ones(8).half(), 0.5)
    compiled = torch.compile(fp8_fp8_half_gemm_fused, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), fp8_fp8_half_gemm_fused(*arguments))


def test_support(device):
    assert check_fp8_support() is True
    assert check_fp8_support(device) is True
    assert check_fp8_support("meta") is False
    assert check_fp8_support(torch.cuda.device_count()) is False


@pytest.mark.parametrize(("built", "runs"), [([], False), (["sm_90a"], False), (["sm_80"], True)])
def test_support_is_what_this_build_can_run(built, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(native, "info", lambda: {"cuda_archs": built})
    assert check_fp8_support("cuda") is runs
