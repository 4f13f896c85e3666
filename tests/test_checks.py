"""checks.py rejects the smallest mistakes that it is there to catch."""

import math

import pytest
import torch

from qkernels import reference
from qkernels.testing.cases import FusedCase, ProductCase
from qkernels.testing.checks import assert_same_bits, check_fused, check_product


@pytest.mark.parametrize("wrong", [[-0.0, math.nan], [1e-45, math.nan], [0, math.inf], [math.nan, math.nan]])
def test_bits(wrong):
    right = torch.tensor([0, math.nan])
    assert_same_bits(torch.tensor([0, -math.nan]), right)
    with pytest.raises(AssertionError, match="1 of 2 wrong"):
        assert_same_bits(torch.tensor(wrong), right)


def test_an_int8_product_scaled_in_two_steps():
    x, w, *_ = ProductCase("int8", "int8", (8, 8, 64)).inputs().values()
    check_product(reference.linear(x, w), x, w)
    with pytest.raises(AssertionError, match="wrong"):
        check_product((x.data.float() @ w.data.float().T) * x.scale * w.scale.T, x, w)


@pytest.mark.parametrize("mistake", [lambda x: x.half().float(), lambda x: x * (torch.arange(200) < 199)])
def test_a_product_that_narrows_x_or_drops_a_term(mistake):
    x, w, *_ = ProductCase("float", "mxfp4", (8, 8, 200)).inputs().values()
    check_product(reference.linear(x, w), x, w)
    with pytest.raises(AssertionError, match="wrong"):
        check_product(reference.linear(mistake(x), w), x, w)


@pytest.mark.parametrize("format", ["int8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("part", ["data", "scale"])
@pytest.mark.parametrize("function", ["rms_norm", "layer_norm", "glu"])
def test_one_code_or_scale_of_a_fused_cast(function, part, format):
    case = FusedCase(function, format, (5, 100), torch.bfloat16, residual=True)
    q = getattr(reference, f"{function}_quantize")(**case.inputs())
    check_fused(q, function, case.inputs())
    stored = getattr(q, part)
    if stored.dtype is torch.float32:
        stored[2, 0] *= 1.0005
    else:
        stored.view(torch.uint8)[2, 1] ^= 1
    with pytest.raises(AssertionError, match=r"1 of \d+ wrong"):
        check_fused(q, function, case.inputs())
