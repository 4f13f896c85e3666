import pytest
import torch

from qkernels.compat.trtllm import smooth_quant_gemm
from qkernels.testing.cases import random_bits
from qkernels.testing.checks import assert_same_bits


def operands(shape, n, per_token, per_channel):
    generator = torch.Generator().manual_seed(0)
    x, w = random_bits(shape, torch.int8, generator), random_bits((n, shape[-1]), torch.int8, generator)
    scales_a = torch.randint(1, 10, (shape[:-1].numel() if per_token else 1, 1), generator=generator) * 1e-2
    scales_b = torch.randint(1, 10, (1, n if per_channel else 1), generator=generator) * 1e-2
    return x, w, scales_a, scales_b


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize(("shape", "n"), [((2, 16, 768), 96), ((1, 35), 7), ((0, 8), 3)])
def test_bits(shape, n, per_token, per_channel, dtype, device):
    x, w, scales_a, scales_b = inputs = operands(torch.Size(shape), n, per_token, per_channel)
    expected = (x.flatten(0, -2).long() @ w.long().T).float() * (scales_a * scales_b)
    expected = (expected.round() if dtype == "int32" else expected).to(getattr(torch, dtype))
    out = smooth_quant_gemm(*(tensor.to(device) for tensor in inputs), per_token, per_channel, dtype)
    assert_same_bits(out, expected.view(*shape[:-1], n))


def test_int32_rounds_ties_to_even_and_saturates(device):
    x = torch.tensor([[1], [3], [-5], [1], [-1], [1]], dtype=torch.int8, device=device)
    scales = torch.tensor([0.5, 0.5, 0.5, 1e20, 1e20, float("nan")], device=device)
    out = smooth_quant_gemm(x, x[:1], scales, torch.ones(1, 1, device=device), True, False, torch.int32)
    assert out.flatten().tolist() == [0, 2, -2, 2**31 - 1, -(2**31), 0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.ones(4, 8)}, TypeError, "input is torch.float32"),
        ({"weights": torch.ones(3, 9, dtype=torch.int8)}, ValueError, "8 columns .* 9"),
        ({"scales_a": torch.ones(3, 1)}, ValueError, r"scales_a has shape \(3, 1\).* 4"),
        ({"scales_b": 1.0}, TypeError, "scales_b is a float"),
        ({"per_channel_scaling": False}, ValueError, "per_channel_scaling=False"),
        ({"dtype": "int8"}, ValueError, "dtype is 'int8'"),
    ],
)
def test_errors(change, error, message):
    names = ("input", "weights", "scales_a", "scales_b")
    arguments = dict(zip(names, operands(torch.Size((4, 8)), 3, True, True), strict=True))
    arguments.update(per_token_scaling=True, per_channel_scaling=True, dtype="float16")
    with pytest.raises(error, match=message):
        smooth_quant_gemm(**{**arguments, **change})


def test_compiles_to_one_graph():
    arguments = (*operands(torch.Size((4, 8)), 3, True, True), True, True, "int32")
    compiled = torch.compile(smooth_quant_gemm, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), smooth_quant_gemm(*arguments))
