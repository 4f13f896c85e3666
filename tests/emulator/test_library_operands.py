"""What is prepared for the libraries' kernels and done after them, on values that a trial does not have."""

import math

import pytest
import torch

import qkernels as qk
from qkernels.testing import cases, checks
from qkernels.testing.cases import GroupedCase, ProductCase

from .products import grouped_linear, linear
from .program import HOPPER, Gpu, unwritten

pytestmark = pytest.mark.slow

F32, F16, BF16 = cases.DTYPES
BLACKWELL = Gpu(100, 100)


def check(program, gpu, inputs, **options):
    out, plan = linear(program, gpu, **inputs, library="trusted", **options)
    checks.check_product(out, **inputs, tensor_cores=True)
    return plan


# ---- cuBLAS

WEIGHTS = [*qk.FORMATS, "int8_rows_zp", "int3_1x128_fp16_zp", "int4_1x7"]


@pytest.mark.parametrize("w", WEIGHTS)
def test_cublas_writes_a_bf16_output_itself(product_program, w):
    inputs = ProductCase("float", w, (257, 8, 160), BF16, "signed", bias="int" in w).inputs()
    plan = check(product_program, HOPPER, inputs)
    assert (plan["library"], plan["x"], plan["leaves_sums"]) == ("cublas_bfloat", "none", 0)


@pytest.mark.parametrize(
    ("x", "w", "dtype", "expected"),
    [
        ("float", "int4_zp", F16, "half none dequantized"),
        ("float", "int8_rows_zp", F16, "half none half"),
        ("float", "fp8", F16, "half none half"),
        ("float", "nvfp4", F16, "half none half"),
        ("float", "mxfp4", F16, "bfloat bfloat_pair dequantized"),
        ("float", "nf4", F32, "bfloat bfloat_pair dequantized"),
        ("float", "fp8_block", BF16, "bfloat none dequantized"),
        ("nvfp4", "nvfp4", BF16, "bfloat bfloat dequantized"),
        ("int8_group", "int4_group", F16, "bfloat bfloat_pair dequantized"),
    ],
    ids=str,
)
def test_cublas_leaves_sums_to_be_finished(product_program, x, w, dtype, expected):
    inputs = ProductCase(x, w, (257, 37, 1032), dtype, "signed", bias=True, activation="silu").inputs()
    plan = check(product_program, HOPPER, inputs)
    assert (plan["kernel"], plan["leaves_sums"]) == ("cublas", 1)
    assert f"{plan['math']} {plan['x']} {plan['w']}" == expected


def test_a_bias_fills_rows_wider_than_a_block(product_program):
    inputs = ProductCase("float", "int8_group", (259, 2056, 8), F16, bias=True).inputs()
    assert check(product_program, HOPPER, inputs)["library"] == "cublas_half"


def test_cublas_may_not_round_partial_sums(product_program):
    """Each stretch of 128 terms after the first is less than half a bf16 step of the running sum."""
    x = torch.full((257, 1024), 0.99 * 2.0**-8, dtype=BF16)
    x[:, :128] = 1
    inputs = {"x": x, "w": qk.QTensor(torch.ones(8, 1024, dtype=torch.int8), torch.ones(8, 1), "int8")}
    assert check(product_program, HOPPER, inputs)["leaves_sums"] == 0
    bug = "csrc/cuda/gemm/cublas.cu", "cublas::kNoReducedPrecisionReduction", "cublas::kDefaultMath"
    with product_program.with_bug("reduction", *bug) as broken, pytest.raises(AssertionError, match="wrong"):
        check(broken, HOPPER, inputs)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("scale", [30000, -30000, 2.0**-24])
def test_weights_at_the_ends_of_fp16s_range(product_program, scale, activation):
    """Only the last block counts, so no other can hide its error."""
    inputs = ProductCase("float", "int4_group", (257, 24, 1088), F16, activation=activation).inputs()
    inputs["x"].mul_(2.0**-10 if abs(scale) > 1 else 2.0**10)[:, :-32] = 0
    inputs["w"].scale[19, -1] = scale
    assert check(product_program, HOPPER, inputs)["library"] == "cublas_half"


@pytest.mark.parametrize(("dtype", "out"), [(BF16, BF16), (BF16, F32), (F16, F32)], ids=str)
def test_nan_and_inf_codes_in_a_decoded_weight(product_program, dtype, out):
    inputs = ProductCase("float", "fp8_e5m2", (257, 8, 1024), dtype, out_dtype=out).inputs()
    inputs["x"].mul_(2.0**-8)
    inputs["w"].data[1, 5], inputs["w"].data[2, 159] = -math.inf, math.nan
    assert check(product_program, HOPPER, inputs)["kernel"] == "cublas"


# ---- CUTLASS


@pytest.mark.parametrize("side", ["x", "w"])
def test_a_negative_nvfp4_scale_is_redone(product_program, side):
    """The tensor cores, like the stand-in, would drop its sign. It lies in the last of four pieces."""
    inputs = ProductCase("nvfp4", "nvfp4", (130, 136, 544), BF16, bias=True, activation="relu").inputs()
    inputs[side].scale.view(torch.uint8)[-1, -1] |= 0x80
    assert check(product_program, BLACKWELL, inputs)["library"] == "nvfp4"


@pytest.mark.parametrize(
    ("format", "values"), [("nvfp4", "signed"), ("nvfp4", "normal"), ("mxfp4", "normal")]
)
def test_scales_that_a_caller_keeps_are_swizzled_once(product_program, format, values):
    first, later = (ProductCase(format, format, (m, 136, 96), BF16, values).inputs() for m in (70, 131))
    first["w"] = later["w"]
    later["x"].scale.view(torch.uint8).bitwise_and_(0x7F)  # So only w can ask for a product to be redone.
    size = check(product_program, BLACKWELL, first)["swizzled_bytes"]
    kept = unwritten((size,), torch.uint8)
    check(product_program, BLACKWELL, first, to_swizzle=kept)
    check(product_program, BLACKWELL, later, swizzled=kept)
    with pytest.raises(AssertionError, match="wrong"):  # They are what the product reads.
        check(product_program, BLACKWELL, later, swizzled=torch.zeros_like(kept))


@pytest.mark.parametrize(("gpu", "m"), [(BLACKWELL, 64), (HOPPER, 70)], ids=str)
def test_other_kernels_want_no_swizzled_scales(product_program, gpu, m):
    assert (
        check(product_program, gpu, ProductCase("mxfp4", "mxfp4", (m, 8, 32), BF16).inputs())[
            "swizzled_bytes"
        ]
        == 0
    )


@pytest.mark.parametrize("ends", [(0, 0, 0), (70, 60, 97), (1, 2, 101)])
def test_cutlass_gets_no_rows_from_empty_or_bad_offsets(product_program, ends):
    inputs = GroupedCase("int8", "int8", (100, 8, 32), ends, BF16).inputs()
    out, plan = grouped_linear(product_program, HOPPER, **inputs, library="trusted")
    checks.check_grouped(out, **inputs, tensor_cores=True)
    assert plan["library"] == "grouped_int8"
