"""qkernels.testing.checks rejects the smallest mistakes that it is there to catch."""

import math

import pytest
import torch

from qkernels import reference
from qkernels.testing.cases import FusedCase, GroupedCase, ProductCase
from qkernels.testing.checks import assert_same_bits, check_fused, check_grouped, check_product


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


@pytest.mark.parametrize("scale", [None, "each"])
def test_a_fused_cast_with_a_wrong_zero_point_and_codes_to_suit(scale):
    inputs = FusedCase("rms_norm", "int4_zp", (5, 100), scale=scale).inputs()
    q = reference.rms_norm_quantize(**inputs)
    check_fused(q, "rms_norm", inputs)
    q.zero_point[2, 0] ^= 1
    wrong = reference.rms_norm_quantize(**{**inputs, "scale": q.scale.float(), "zero_point": q.zero_point})
    with pytest.raises(AssertionError, match="zero_point: 1 of 5 wrong"):
        check_fused(wrong, "rms_norm", inputs)


@pytest.mark.parametrize("side", ["x", "w"])
@pytest.mark.parametrize("mistake", [lambda q: q.zero_point.zero_(), lambda q: q.scale.abs_()])
def test_a_product_that_drops_a_zero_point_or_a_scales_sign(side, mistake):
    case = ProductCase("int8_rows_zp", "int8_rows_zp", (8, 8, 64), values="signed")
    inputs = case.inputs()
    mistake(inputs[side])
    with pytest.raises(AssertionError, match="wrong"):
        check_product(reference.linear(**inputs), **case.inputs(), tensor_cores=True)


@pytest.mark.parametrize("x", ["float", "int8"])
@pytest.mark.parametrize("ends", [(3, 3, 7), (2, 3, 7), (2, 2, 6), (2, 2, 8), (2, 1, 7)])
def test_a_grouped_product_with_one_row_misplaced(x, ends):
    inputs = GroupedCase(x, "int8", (9, 5, 64), (2, 2, 7), bias=True).inputs()
    other = {**inputs, "offsets": torch.tensor(ends, dtype=torch.int32)}
    for right, wrong in ((inputs, other), (other, inputs)):
        check_grouped(reference.grouped_linear(**right), **right)
        with pytest.raises(AssertionError, match="wrong"):
            check_grouped(reference.grouped_linear(**wrong), **right)
