"""int8 inputs times block-scaled weights, which a CPU sums in integers."""

import itertools
import math

import pytest
import torch

import qkernels as qk
from qkernels import Format, QTensor, reference
from qkernels.testing.cases import ProductCase
from qkernels.testing.checks import assert_same_bits, check_product

ROWS = [1, 2, 20]  # The gemv, and the gemm.


def from_codes(codes, format, scale=1.0, zero_point=None):
    blocks = format.scale_shape(*codes.shape)
    zero_points = None if zero_point is None else torch.full(blocks, zero_point, dtype=torch.int8)
    return QTensor.from_codes(codes, torch.full(blocks, scale), format, zero_point=zero_points)


@pytest.mark.parametrize("x_block", [16, 32, 48, 128, -1])
@pytest.mark.parametrize("element", ["int4", "int8", "e2m1"])
def test_any_pair_of_block_sizes(element, x_block, device):
    x, w, *_ = ProductCase("float", "float", (11, 37, 600)).inputs().values()
    x = reference.quantize(x, Format("int8", (1, x_block)))
    for block, zero_point in itertools.product([16, 32, 64, 96, 128, 256, -1], {False, element != "e2m1"}):
        weight = reference.quantize(w, Format(element, (1, block), zero_point=zero_point))
        for rows in (x[:1], x):
            out = qk.linear(rows.to(device), weight.to(device))
            check_product(out, rows, weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("block", [16, 32, 64, 128, -1])
@pytest.mark.parametrize(
    ("element", "codes", "values"),
    [("int4", (7, -8), (7, -8)), ("int8", (127, -128), (127, -128)), ("e2m1", (7, 15), (6, -6))],
)
def test_the_largest_codes_overflow_no_partial_sum(element, codes, values, block, m, device):
    dtype = torch.uint8 if element == "e2m1" else torch.int8
    w = from_codes(torch.tensor(codes, dtype=dtype)[:, None].repeat(1, 512), Format(element, (1, block)))
    for code in (127, -128):
        x = from_codes(torch.full((m, 512), code, dtype=torch.int8), qk.FORMATS["int8"])
        assert qk.linear(x, w).tolist() == [[512 * code * value for value in values]] * m


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("block", [32, 128, 256])
@pytest.mark.parametrize(("element", "zero_point"), [("int4", None), ("int4", -128), ("int8", 127)])
def test_a_stretch_is_summed_exactly(element, zero_point, block, m, device):
    # Each block's halves cancel, in an order that no sum of rounded products would survive.
    generator = torch.Generator().manual_seed(0)
    x_half = torch.randint(-127, 128, (m, 3, block // 2), generator=generator, dtype=torch.int8)
    w_half = torch.randint(-8, 8, (19, 3, block // 2), generator=generator, dtype=torch.int8)
    x = from_codes(torch.cat([x_half, -x_half.flip(2)], 2).flatten(1), qk.FORMATS["int8"], 0.1)
    format = Format(element, (1, block), zero_point=zero_point is not None)
    w = from_codes(torch.cat([w_half, w_half.flip(2)], 2).flatten(1), format, 1 / 3, zero_point)
    assert not qk.linear(x, w).any()


@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("w", ["int4_group", "int4_zp", "int8_group", "mxfp4", "nvfp4"])
def test_one_hot_rows_select_weights(w, m, device):
    weight = ProductCase("float", w, (m, 37, 330), values="signed").inputs()["w"]
    x = reference.quantize(torch.eye(330), "int8_group")
    out = torch.cat([qk.linear(x[i : i + m].to(device), weight.to(device)) for i in range(0, 330, m)])
    check_product(out, x, weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("element", ["int4", "int8", "e2m1"])
@pytest.mark.parametrize(
    ("x_size", "w_size"), [(-146, 100), (80, -139), (125, -120), (-100, 127), (-64, -62)]
)
def test_extreme_scales_with_an_ordinary_product(x_size, w_size, element, m, device):
    x, w, *_ = ProductCase("float", "float", (m, 40, 256)).inputs().values()
    x[:, 1:] *= torch.arange(1, 256) % 97 == 0  # Few terms, so that one which is wrong stands out.
    x_format, w_format = Format("int8", (1, 32)), Format(element, (1, 32))
    x = from_codes(reference.quantize(x, x_format).codes(), x_format, 2.0**x_size / 3)
    w = from_codes(reference.quantize(w, w_format).codes(), w_format, 2.0**w_size * 0.9)
    check_product(qk.linear(x, w), x, w)


@pytest.mark.parametrize("m", ROWS)
def test_a_nan_scale_changes_no_bit_of_other_outputs(m, device):
    inputs = ProductCase("int8_group", "int4_group", (m, 67, 80)).inputs(device)
    expected = qk.linear(**inputs)
    inputs["w"].scale[::3, 0] = math.nan
    inputs["x"].scale[1::5, 2] = math.nan
    expected[:, ::3] = expected[1::5] = math.nan
    assert_same_bits(qk.linear(**inputs), expected)
