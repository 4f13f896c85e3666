"""The real product kernels and launchers, emulated, against the reference."""

import dataclasses
import itertools
import math

import pytest
import torch

import qkernels as qk
from qkernels.testing import cases, checks
from qkernels.testing.cases import ProductCase

from .products import linear
from .program import ADA, AMPERE, HOPPER, Gpu

pytestmark = pytest.mark.slow

F32, F16, BF16 = cases.DTYPES


@pytest.fixture(scope="module")
def program(product_program):
    return product_program


def check(program, gpu, inputs):
    out, plan = linear(program, gpu, **inputs)
    checks.check_product(out, **inputs, tensor_cores=True)
    return plan


def on_gpus(products):
    """Only FP8 operands make the architecture matter. The rest take turns."""
    turns = itertools.cycle([AMPERE, ADA, HOPPER])
    for case in products:
        both_fp8 = "fp8" in case.x and "fp8" in case.w
        for gpu in [AMPERE, ADA, HOPPER] if both_fp8 else [next(turns)]:
            yield pytest.param(case, gpu, id=f"{case}-{gpu}")


@pytest.mark.parametrize(
    ("case", "gpu"), list(on_gpus(case for case in cases.PRODUCTS if 0 not in case.mnk[:2]))
)
def test_shared_cases(program, case, gpu):
    check(program, gpu, case.inputs())


@pytest.mark.parametrize(
    "case", [case for case in cases.LARGE_PRODUCTS if math.prod(case.mnk) < 5e6], ids=str
)
def test_larger_shared_cases(program, case):
    check(program, HOPPER, case.inputs())


# ---- Every compiled kernel, on shapes with ragged edges that wrap its pipeline

DECODED = ["nf4", "nvfp4", "mxfp4", "int8", "mxfp8", "fp8_block", "mxfp6", "int8_group", "nf4_2x32_fp16"]
HEAVY = ["mxfp6", "nf4_2x32_fp16"]  # Their decoders leave no registers for fp16 x or the large tile.
DIRECT = {"int8": "int8", "fp8": "e4m3", "fp8_e5m2": "e5m2"}
INT4 = ["int4", "int4_zp", "int4_group", "int4_1x32_bf16_zp", "int4_rows", "int4_2x64_zp"]
ONE_MULTIPROCESSOR = Gpu(89, 89, multiprocessors=1)  # Any grid fills it, so tiles are as large as m allows.


def kernels():
    for rows, m in [(8, 7), (16, 13)]:
        for w, dtype in itertools.product(DECODED, [BF16, F16]):
            if dtype == BF16 or w not in HEAVY:
                yield ProductCase("float", w, (m, 70, 1184), dtype), ("gemv", "decode", rows)
        for format, name in DIRECT.items():
            yield ProductCase(format, format, (m, 70, 1104)), ("gemv", name, rows)
        yield ProductCase("float", "int4_1x7", (m, 70, 300), BF16), ("gemv", "bfloat", rows)
    for rows, m in [(64, 59), (128, 131)]:
        for w in DECODED:
            case = ProductCase("float", w, (m, 10 + 2 * rows, 288), BF16)
            yield case, ("gemm", "decode", 64 if w in HEAVY else rows)
        for format, name in DIRECT.items():
            yield ProductCase(format, format, (m, 135, 592)), ("gemm", name, rows)
        yield ProductCase("fp8_group", "fp8_block", (m, 135, 592)), ("gemm", "e4m3_blocks", rows)
        yield ProductCase("float", "int8_3x5", (m, 135, 200), BF16), ("gemm", "bfloat", rows)
    formats = itertools.cycle(INT4[2:])
    for (rows, m), dtype in itertools.product([(8, 7), (16, 13), (32, 27), (64, 70)], [BF16, F16]):
        for w in ("int4_zp", next(formats), next(formats)):
            yield ProductCase("float", w, (m, 134, 672), dtype), ("gemm", "int4", rows)
    # Two packed rows for each of x, one block scale against a row's, and more than one band of tiles.
    yield ProductCase("float", "nf4", (7, 40, 256), F32), ("gemv", "decode", 16)
    yield ProductCase("float", "int4", (13, 40, 256), F32), ("gemm", "int4", 32)
    yield ProductCase("float", "nvfp4", (75, 40, 160), F16), ("gemm", "decode", 128)
    yield ProductCase("fp8", "e4m3_1x256", (40, 70, 400)), ("gemm", "e4m3_blocks", 64)
    yield ProductCase("fp8", "e4m3_1x256", (70, 70, 400)), ("gemm", "e4m3_blocks", 128)
    yield ProductCase("int8", "int8", (1100, 130, 16)), ("gemm", "int8", 128)


@pytest.mark.parametrize(("case", "kernel"), list(kernels()), ids=str)
def test_every_kernel(program, case, kernel):
    inputs = dataclasses.replace(case, values="codes", bias=True, out_dtype=F32).inputs()
    plan = check(program, ONE_MULTIPROCESSOR, inputs)
    assert (plan["kernel"], plan["math"], plan["rows"]) == kernel


@pytest.mark.parametrize(("m", "dtype"), [(7, BF16), (7, F16), (13, BF16), (13, F16)], ids=str)
@pytest.mark.parametrize("scale", ["fp16", "bf16", "fp32"])
def test_4_bit_blocks_of_32_and_64(program, scale, m, dtype):
    """Aligned fours of blocks of 32 are read as one vector. Rows end within a turn of the ring."""
    generator = torch.Generator().manual_seed(0)
    whole, split = ONE_MULTIPROCESSOR, Gpu(89, 89, 4)
    for block, k, zero_point, unaligned, gpu in [
        (32, 640, False, None, whole),
        (32, 767, True, None, split),
        (32, 128, True, "scale", whole),
        (32, 128, True, "zero_point", whole),
        (64, 544, scale != "bf16", None, split),
    ]:
        format = qk.Format("int4", (1, block), scale, zero_point=zero_point)
        w = qk.reference.quantize(torch.randn(130, k, generator=generator), format)
        parts = {name: cases.place(t, "cpu", int(name == unaligned)) for name, t in w.named_parts().items()}
        w = qk.QTensor(format=format, shape=w.shape, **parts)
        x = torch.randn(m, k, generator=generator).to(dtype)
        plan = check(program, gpu, {"x": x, "w": w, "out_dtype": F32})
        assert plan["math"] == "int4" and (plan["splits"] > 1) == (gpu == split)


@pytest.mark.parametrize("m", [7, 13])
@pytest.mark.parametrize(("x", "w"), [("float", "nf4"), ("float", "int8"), ("int8", "int8")])
def test_gemv_on_blackwell(program, x, w, m):
    """There a column's scale and bias wait in shared memory, beside the tables and the partial sums."""
    inputs = ProductCase(x, w, (m, 70, 288), BF16, bias=True, out_dtype=F32).inputs()
    assert check(program, Gpu(120, 120), inputs)["kernel"] == "gemv"


@pytest.mark.parametrize("m", [3, 12, 40])
@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [("float", w, BF16) for w in ("int4_zp", "int4_2x64_zp", "int4_rows", "nvfp4", "int8_group", "int8_3x5")]
    + [("float", "int4", F32), ("float", "nf4", F16), ("int8", "int8", F16), ("fp8", "fp8", F32)]
    + [("fp8_group", "fp8_block", BF16)],
    ids=str,
)
def test_k_split_among_blocks(program, x, w, dtype, m):
    """The last stretch is short, and the order in which blocks run changes no bit."""
    inputs = ProductCase(x, w, (m, 37, 864), dtype, "signed", bias=True, activation="relu").inputs()
    (out, plan), (again, _) = (linear(program, Gpu(89, 89, 16, seed), **inputs) for seed in (1, 2))
    assert plan["splits"] > 1
    checks.check_product(out, **inputs, tensor_cores=True)
    checks.assert_same_bits(again, out)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_4_bit_code_is_exact_under_every_zero_point(program, dtype):
    codes, zero_points = torch.arange(32) % 16 - 8, torch.arange(-128, 128)[:, None]
    scales = torch.rand(256, 1, generator=torch.Generator().manual_seed(0))
    format = qk.Format("int4", zero_point=True)
    w = qk.QTensor.from_codes(codes.expand(256, 32).char(), scales, format, zero_point=zero_points.char())
    out, plan = linear(program, HOPPER, torch.eye(32, dtype=dtype), w, out_dtype=F32)
    assert (plan["math"], plan["x"]) == ("int4", "none")
    assert torch.equal(out, ((codes - zero_points) * scales).T)


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("w", qk.FORMATS)
def test_each_weight_alone(program, w, m):
    """A sum's bound could hide one wrong term. With one term, the error is that of one rounding to bf16."""
    weights = ProductCase("float", w, (1, 20, 288), values="codes").inputs()["w"]
    expected = qk.reference.dequantize(weights, F32).T
    for columns in torch.randperm(288, generator=torch.Generator().manual_seed(m))[:120].view(-1, m)[:8]:
        out, _ = linear(program, HOPPER, torch.eye(288, dtype=BF16)[columns], weights, out_dtype=F32)
        rounds = weights.format.scale in ("fp32", "fp16") and weights.scale.shape[1] > 1 and "int4" not in w
        tolerance = 2**-7 if w == "nf4" else 2**-8 + 2**-13 if rounds else 2**-23
        torch.testing.assert_close(out, expected[columns], rtol=tolerance, atol=0)


@pytest.mark.parametrize("m", [3, 40])
@pytest.mark.parametrize("w", ["int4_zp", "int4_1x32_bf16_zp", "int8_rows_zp", "int8_tensor_fp16_zp"])
def test_a_code_equal_to_its_zero_point_is_exactly_zero(program, w, m):
    """The bound is then 0, which a kernel that scaled the two apart would miss."""
    inputs = ProductCase("float", w, (m, 40, 256), BF16).inputs()
    inputs["w"].zero_point.fill_(7)
    inputs["w"].data.fill_(7 if inputs["w"].format.bits == 8 else 0x77)
    out, plan = linear(program, HOPPER, **inputs)
    assert plan["math"] in ("decode", "int4") and not out.any()


# ---- The ends of the arithmetic

ROWS = [5, 40]  # One for each kernel.


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize(("dtype", "bits"), [(F32, 15), (F16, 23)], ids=str)
def test_float_x_is_not_rounded_to_bf16(program, dtype, bits, m):
    x = cases.sample((m, 64), dtype, "normal", torch.Generator().manual_seed(0))
    identity = qk.QTensor(torch.eye(64, dtype=torch.int8), torch.ones(64, 1), "int8")
    out, _ = linear(program, HOPPER, x, identity, out_dtype=F32)
    torch.testing.assert_close(out, x.float(), rtol=2.0**-bits, atol=0)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize(("x_power", "w_power"), [(122, -132), (-134, 122), (-55, -55), (58, 58), (-20, 115)])
@pytest.mark.parametrize(
    ("x", "w"),
    [
        (dtype, w)
        for dtype in (F32, BF16)
        for w in ("fp8", "int4", "mxfp8", "nvfp4", "int4_1x7", "int4_1x32_bf16_zp", "int8_rows_zp")
    ]
    + [
        ("fp8", "fp8"),
        ("fp8_e5m2", "fp8_e5m2"),
        ("fp8_group", "fp8_block"),
        ("mxint8", "nf4"),
        ("nvfp4", "int8"),
    ],
    ids=str,
)
def test_tiny_and_huge_operands(program, x, w, x_power, w_power, m):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        (torch.randn(rows, 160, generator=generator).double() * 2.0**power).float()
        for rows, power in [(m, x_power), (3, w_power)]
    )
    a = qk.reference.quantize(a, x) if isinstance(x, str) else a.to(x)
    check(program, ADA, {"x": a, "w": qk.reference.quantize(b, cases.FORMATS[w]), "out_dtype": F32})


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize(
    "w", ["int4", "nf4", "mxfp8_e5m2", "mxint8", "mxfp6", "e4m3_1x256", "int4_1x32_bf16_zp"]
)
def test_blocks_of_one_row_span_the_whole_range(program, w, m):
    """Each row of x meets one block only, so no larger one can hide its error."""
    generator = torch.Generator().manual_seed(0)
    powers = torch.tensor([-125, 0, 120]).repeat_interleave(256)
    weights = qk.reference.quantize(torch.randn(3, 768, generator=generator) * 2.0**powers, cases.FORMATS[w])
    x = torch.randn(m, 768, generator=generator) * 2.0 ** (-powers // 2)
    x *= torch.arange(768) // 256 == torch.arange(m)[:, None] % 3
    check(program, HOPPER, {"x": x.bfloat16(), "w": weights, "out_dtype": F32})


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_largest_and_infinite_x(program, dtype, m):
    x = torch.full((m, 128), torch.finfo(dtype).max, dtype=dtype)
    x[1, 7], x[2, 9] = math.inf, -math.inf
    w = qk.reference.quantize(torch.full((3, 128), 2.0**-10), "fp8")
    out, _ = linear(program, HOPPER, x, w, out_dtype=F32)
    torch.testing.assert_close(out, qk.reference.linear(x, w, out_dtype=F32), rtol=2**-15, atol=0)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("gpu", [AMPERE, ADA], ids=str)
@pytest.mark.parametrize(("x", "w"), [("float", "fp8_e5m2"), ("fp8_e5m2", "fp8_e5m2"), ("fp8_e5m2", "int4")])
def test_nan_and_inf_codes(program, x, w, gpu, m):
    """An Inf code dequantizes to the largest fp32, so its products can be finite."""
    inputs = ProductCase(x, w, (m, 6, 160)).inputs()
    poisoned, other = (inputs["w"], inputs["x"]) if w == "fp8_e5m2" else (inputs["x"], inputs["w"])
    (other if x == "float" else other.scale).mul_(2.0**-20)
    poisoned.data[1, 5], poisoned.data[2, 159], poisoned.data[4, 0] = math.inf, math.nan, -math.inf
    check(program, gpu, inputs)


def fp8_error(program, gpu, x, w):
    """Checks the bound, and returns the error as a share of the sum of the terms' magnitudes."""
    x, w = (qk.reference.quantize(v, "fp8", scale=1.0) for v in (x, w))
    out, plan = linear(program, gpu, x, w)
    assert plan["math"] == "e4m3"
    checks.check_product(out, x, w, tensor_cores=True)
    return 1 - (out / qk.reference.linear(x, w)).min().item()


@pytest.mark.parametrize("gpu", [ADA, HOPPER], ids=str)
def test_fp8_sums_come_close_to_their_bound(program, gpu):
    """One large term, then 127 that are just too small to count beside it."""
    x, w = torch.full((40, 512), 2.75), torch.full((3, 512), 2.75)
    x[:, ::128] = w[:, ::128] = 256
    assert 0.9 * 2**-6 < fp8_error(program, gpu, x, w) < 2**-6


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("gpu", [ADA, HOPPER, Gpu(120, 120)], ids=str)
def test_fp8_tensor_cores_align_a_subnormal_as_a_normal(program, gpu, m):
    """So a bound must count subnormal codes as larger than they are."""
    x, w = torch.full((m, 128), 1.875 * 2**-6), torch.full((3, 128), 2.0**-6)
    x[:, ::32], w[:, ::32] = 2**-9, 256
    error = fp8_error(program, gpu, x, w) * 2**7
    assert error == 0 if gpu.arch == 120 else error > 1
    if (gpu, m) == (
        HOPPER,
        40,
    ):  # Terms are in the order of k, as in wgmma. MMA-Sim's rule gives this figure.
        assert error == pytest.approx(3.5, abs=0.05)


@pytest.mark.parametrize("m", [2, 33])
def test_longest_exact_sum(program, m):
    inputs = ProductCase("int8", "int8", (m, 1, 131_071), values="least").inputs()
    check(program, Gpu(multiprocessors=1), inputs)


@pytest.mark.parametrize("m", ROWS)
def test_int32_output_rounds_and_saturates(program, m):
    inputs = ProductCase(
        "int8", "int8", (m, 9, 100), values="codes", bias=True, out_dtype=torch.int32
    ).inputs()
    inputs["x"].scale.fill_(1)
    inputs["w"].scale[:4, 0] = torch.tensor([1.0, 0.5, 1e9, math.nan])
    inputs["bias"][:2] = 0
    check(program, AMPERE, inputs)


# ---- Planted bugs

GEMM = "csrc/cuda/gemm/gemm.cu"
BUGS = {
    "fragment": (GEMM, "swizzled(row, i % 2 * 2 + lane / 16)", "swizzled(row, i % 2 + lane / 16 * 2)"),
    "barrier": (GEMM, "__syncthreads();  // This step has arrived", "// This step has arrived"),
    "wait": (GEMM, "ptx::wait_copies<kStages - 2>();", ""),
    "short_wait": (GEMM, "wait_copies<kStages - 2>", "wait_copies<kStages - 1>"),
    "tail": (GEMM, "chunk < chunks);", "chunk <= chunks);"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_caught(program, bug):
    inputs = ProductCase("int8", "int8", (40, 70, 592)).inputs()
    assert check(program, ONE_MULTIPROCESSOR, inputs)["kernel"] == "gemm"
    with program.with_bug(bug, *BUGS[bug]) as broken, pytest.raises(AssertionError, match="wrong, first"):
        check(broken, ONE_MULTIPROCESSOR, inputs)
