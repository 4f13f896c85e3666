"""The fused norms and GLU against fp64 arithmetic."""

import pytest
import torch

import qkernels as qk
from qkernels.testing.cases import FUSED, LARGE_FUSED, FusedCase, on_threads
from qkernels.testing.checks import assert_same_bits, check_fused


@pytest.mark.parametrize("case", FUSED + LARGE_FUSED, ids=str)
def test_fused(case, device):
    inputs, original = case.inputs(device), case.inputs()
    check_fused(on_threads(getattr(qk, f"{case.function}_quantize"))(**inputs), case.function, original)
    if case.residual:
        original["residual"] += original["x"]
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            assert_same_bits(value, original[name], name)


def test_a_strided_residual_is_updated(device):
    case = FusedCase("rms_norm", "int8", (6, 40), residual=True)
    inputs, original = case.inputs(device), case.inputs()
    inputs["residual"] = inputs["residual"].t().contiguous().t()
    check_fused(qk.rms_norm_quantize(**inputs), "rms_norm", original)
    assert_same_bits(inputs["residual"], original["x"] + original["residual"])


def test_x_may_be_its_own_residual(device):
    case = FusedCase("layer_norm", "fp8_tensor", (6, 40))
    inputs, original = case.inputs(device), case.inputs()
    q = qk.layer_norm_quantize(**{**inputs, "residual": inputs["x"]})
    check_fused(q, "layer_norm", {**original, "residual": original["x"]})
    assert_same_bits(inputs["x"], original["x"] * 2)


def test_gate_and_up_may_be_halves_of_one_projection(device):
    inputs = FusedCase("glu", "fp8_group", (6, 200)).inputs(device)
    gate, up = torch.cat([inputs["gate"], inputs["up"]], -1).chunk(2, -1)
    assert_same_bits(qk.glu_quantize(gate, up, "fp8_group"), qk.glu_quantize(**inputs))


@pytest.mark.parametrize("size", [2e19, 3e38, 1e-25, 1e-44])
def test_a_norm_does_not_depend_on_the_size_of_its_row(size, device):
    x = torch.tensor([[size, -size]], device=device)
    for q in (
        qk.rms_norm_quantize(x, None, "int8", eps=0),
        qk.layer_norm_quantize(x, None, None, "int8", eps=0),
    ):
        torch.testing.assert_close(q.dequantize().cpu(), torch.tensor([[1.0, -1.0]]))
