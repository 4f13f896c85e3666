"""Quantize, fake-quantize and dequantize, in turn, on the emulated GPU give the reference's bits."""

import dataclasses
import itertools

import pytest
import torch

from qkernels import FORMATS, reference
from qkernels.testing import cases
from qkernels.testing.cases import DTYPES, CastCase
from qkernels.testing.checks import assert_same_bits

from . import casts
from .program import AMPERE, HOPPER, Fault, Gpu, unwritten

pytestmark = pytest.mark.slow

# Most shared cases with odd values also have odd shapes, which go to the general kernels. These take the same
# values through the fast ones. The shapes leave a warp, a team and a tile partly empty.
FAST_SHAPES = {
    ("flat", "lanes"): {
        (5, 384): [
            "fp8_group",
            "int4",
            "nf4",
            "mxfp8",
            "mxfp8_e5m2",
            "mxfp6",
            "mxfp6_e2m3",
            "mxfp4",
            "mxint8",
        ],
        (3, 384): [
            "int8_group",
            "int4_group",
            "int4_zp",
            "int2_1x64_fp16",
            "int3_1x128_fp16_zp",
            "e4m3_1x128_bf16",
        ],
        (7, 80): ["nvfp4", "e4m3_1x16_e4m3"],
    },
    ("flat", "tensor"): {
        (67, 272): [
            "int8_tensor",
            "fp8_tensor",
            "nf4_tensor",
            "e3m2_tensor_e8m0",
            "int7_tensor_fp16",
            "int8_tensor_fp16_zp",
        ]
    },
    ("tiled", "team"): {
        (3, 1104): [
            "int8",
            "fp8",
            "fp8_e5m2",
            "int4_rows",
            "int8_rows_e8m0",
            "int6_rows_bf16",
            "int8_rows_zp",
        ],
        (7, 176): ["int4_zp", "int5_4x32_fp16_zp"],
        (5, 176): ["int4", "mxfp6", "int4_2x32_e4m3", "e4m3_2rows", "e4m3_32x32_ceil", "e5m2_tensor_e4m3"],
        (131, 160): ["fp8_block"],
    },
}
VARIANTS = [{"values": values} for values in cases.VALUES] + [
    {"values": "ties", "scale": "number"},
    {"values": "nan", "scale": "one"},
    {"values": "nan", "scale": "each"},
    {"values": "inf", "scale": "each"},
    {"values": "bits", "scale": "broken"},
    {"values": "huge", "scale": "one"},
    {"values": "one_signed"},
    {"smooth": True},
]


def fast_cases():
    dtypes = itertools.cycle(DTYPES)
    for path, shapes in FAST_SHAPES.items():
        for shape, formats in shapes.items():
            for format, variant in itertools.product(formats, VARIANTS):
                case = CastCase(format, shape, next(dtypes), **variant)
                yield pytest.param(case, path, id=str(case))


def check_cast(program, case, gpu=HOPPER):
    """Checks all three operations, and returns the plan of the first."""
    inputs = case.inputs()
    expected = reference.quantize(**inputs)
    gpus = [gpu, AMPERE] if inputs["format"].element in ("e4m3", "e5m2") else [gpu]  # It has no FP8 hardware.
    for card in gpus:
        q, plan = casts.quantize(program, card, **inputs)
        assert_same_bits(q, expected)
    if case.fakes:
        faked = reference.fake_quantize(**inputs)
        for card in gpus:
            assert_same_bits(casts.fake_quantize(program, card, **inputs)[0], faked)
    if q.data.numel():
        out, _ = casts.dequantize(program, gpu, cases.place(q, "cpu", case.offset), q.dtype, case.offset)
        assert_same_bits(out, reference.dequantize(expected))
    return plan


@pytest.mark.parametrize("case", cases.CASTS + cases.LARGE_CASTS, ids=str)
def test_shared_cases(cast_program, case):
    check_cast(cast_program, case)


@pytest.mark.parametrize(("case", "path"), list(fast_cases()))
def test_fast_kernels(cast_program, case, path):
    plan = check_cast(cast_program, case, Gpu(multiprocessors=1, seed=len(str(case))))
    assert (plan["kernel"], plan["scope"]) == path


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize(
    "case",
    [
        CastCase("int8", (3, 40_000), torch.bfloat16, smooth=True),
        CastCase("fp8", (2, 20_008), values="nan", scale="each"),
        CastCase("int8", (700, 64), torch.float16),
        CastCase("int8_tensor", (40, 2080), scale="one"),
        CastCase("int8_tensor", (40, 2080), torch.float16, "nan", scale="one", smooth=True),
        CastCase("e5m2_tensor_e4m3", (40, 2080), torch.bfloat16),
        CastCase("e5m2_tensor_e4m3", (40, 2080), torch.bfloat16, "nan", scale="one"),
        CastCase("nvfp4", (90, 1040), torch.bfloat16, smooth=True),
        CastCase("int8_tensor_fp16_zp", (40, 2080), torch.bfloat16, "one_signed"),
        CastCase("int8_tensor_fp16_zp", (40, 2080), values="nan", scale="one"),
        CastCase("int8_rows_zp", (3, 40_000), torch.float16),
        CastCase("e4m3_1x256", (50, 1280)),
    ],
    ids=str,
)
def test_many_rounds_and_many_blocks(cast_program, case, multiprocessors):
    check_cast(cast_program, case, Gpu(multiprocessors=multiprocessors))


@pytest.mark.parametrize("shape", [(70, 640), (2, 40_000), (9, 67)], ids=str)
@pytest.mark.parametrize("format", ["int8", "fp8_tensor", "fp8_block", "mxfp4", "nvfp4", "int4_zp"])
def test_fake_quantize_in_place(cast_program, format, shape):
    inputs = CastCase(format, shape, torch.bfloat16).inputs()
    expected = reference.fake_quantize(**inputs)
    assert_same_bits(casts.fake_quantize(cast_program, HOPPER, **inputs, in_place=True)[0], expected)


@pytest.mark.parametrize("gpu", [AMPERE, HOPPER], ids=str)
@pytest.mark.parametrize("name", ["int8", "int4", "nf4", "fp8", "fp8_e5m2", "mxfp6", "mxfp6_e2m3", "mxfp4"])
def test_every_fp16_value(cast_program, name, gpu):
    """They include every tie of every float element, and its neighbours."""
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.float16).nan_to_num(0).view(-1, 512)
    format = dataclasses.replace(FORMATS[name], block=(1, -1), scale="fp32")
    q, _ = casts.quantize(cast_program, gpu, x, format, scale=1.0)
    assert_same_bits(q, reference.quantize(x, format, scale=1.0))


def test_nf4_on_both_sides_of_every_bound(cast_program):
    format = dataclasses.replace(FORMATS["nf4"], block=(1, -1))
    entries = reference.fake_quantize(torch.linspace(-1, 1, 99), format).unique()
    bounds = ((entries[1:] + entries[:-1]) / 2).view(torch.int32)
    x = (bounds[:, None] + torch.arange(-4, 4, dtype=torch.int32)).view(torch.float32)
    expected = reference.quantize(x, format, scale=1.0)
    assert reference.dequantize(expected).diff().count_nonzero(1).tolist() == [1] * 15
    assert_same_bits(casts.quantize(cast_program, HOPPER, x, format, scale=1.0)[0], expected)


def test_float_division_is_correctly_rounded_for_every_hard_pair(cast_program):
    result = cast_program.run("divide_floats")
    assert result["wrong"] == 0
    assert result["wrong_by_reciprocal"] > result["tried"] / 4 > 2**23  # So the pairs are indeed hard.


def test_integer_division_is_exact_up_to_63_bits(cast_program):
    top = 2**63 - 1
    divisors = {2**bits + step for bits in range(63) for step in (-1, 0, 1)} - {0} | {
        7,
        641,
        50257,
        10**18,
        top,
    }
    pairs = [
        (dividend, divisor)
        for divisor in divisors
        for multiple in (divisor, 2**32 // divisor * divisor, top // divisor * divisor)
        for dividend in (0, max(multiple - 1, 0), multiple, top)
    ]
    dividends, divisors = torch.tensor(pairs).T.contiguous()
    out = unwritten(dividends.shape, torch.int64)
    cast_program.run("divide_integers", dividends=dividends, divisors=divisors, out=out, count=len(pairs))
    assert torch.equal(out, dividends // divisors)


@pytest.mark.parametrize(
    ("name", "file", "right", "wrong", "case", "failure"),
    [
        (
            "no-barrier",
            "common/reduce.cuh",
            "__syncthreads();  // Every slot is written.",
            "",
            CastCase("int8_tensor", (67, 272)),
            (AssertionError, "scale"),
        ),
        (
            "long-tail",
            "cast/dequantize.cu",
            "index_of(turn) < vectors",
            "index_of(turn) <= vectors",
            CastCase("int8", (3, 1104)),
            (Fault, "heap-buffer-overflow"),
        ),
        (
            "short-tail",
            "cast/cast_general.cu",
            "packed_bytes(count, bits)",
            "packed_bytes(count - 1, bits)",
            CastCase("mxfp4", (5, 67)),
            (AssertionError, "data"),
        ),
    ],
    ids=["no-barrier", "long-tail", "short-tail"],
)
def test_planted_bug_is_caught(cast_program, name, file, right, wrong, case, failure):
    check_cast(cast_program, case)
    rebuilt = ["csrc/cuda/cast/tensor_maxima.cu"] if file.endswith(".cuh") else None
    with (
        cast_program.with_bug(name, f"csrc/cuda/{file}", right, wrong, rebuilt) as broken,
        pytest.raises(failure[0], match=failure[1]),
    ):
        check_cast(broken, case)
