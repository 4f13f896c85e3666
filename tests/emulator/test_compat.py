"""The ModelOpt and TensorRT-LLM kernels, on the cases that the CPU runs."""

import math

import pytest
import torch
from compat import formulas
from compat.kernel_cases import BLOCKS, FAKE, NIBBLES, ROWS, FakeCase

from qkernels.testing.cases import DTYPES, VALUES, CastCase, matrix_shape
from qkernels.testing.checks import assert_same_bits

from .program import Program, unwritten

pytestmark = pytest.mark.slow

TYPES = [*formulas.MAGNITUDES, "E8M0"]


@pytest.fixture(scope="module")
def program():
    sources = ["csrc/compat/*/*_cuda.cu", "tests/emulator/problems/compat.cu"]
    with Program("compat", sources) as built:
        yield built


def fake_cast(program, case, x, amax, out):
    run = x.numel() if case.axis is None else math.prod(x.shape[case.axis :][1:])
    sizes = {"count": x.numel(), "amax_count": amax.numel(), "run": run}
    if case.kind != "e4m3":
        high = torch.tensor(2.0 ** (case.kind - 1 + case.unsigned) - 1)
        sizes.update(high=high.item(), low=-(high + case.wide).item(), unsigned=case.unsigned)
    program.run("fake_cast", x=x, amax=amax, out=out, **sizes)
    return x if out is None else out


@pytest.mark.parametrize("case", FAKE, ids=str)
def test_fake_cast(case, program):
    x, amax, *_ = case.inputs().values()
    out = None if case.offset else unwritten(x.shape, x.dtype)
    assert_same_bits(fake_cast(program, case, x, amax, out), case.expected())


def test_what_a_gpu_cannot_refuse_is_nan(program):
    case, x = FakeCase(8, (2, 2), axis=0, unsigned=True), torch.tensor([[-1.0, 2], [1, 2]])
    out = fake_cast(program, case, x, torch.tensor([255.0, -255]), None)
    assert_same_bits(out, torch.tensor([[math.nan, 2], [math.nan, math.nan]]))


@pytest.mark.parametrize("case", NIBBLES, ids=str)
def test_nibbles(case, program):
    x, scales, data = case.inputs().values()
    expected = case.expected_values()
    shared = {"kind": case.kind, "count": x.numel(), "block": case.block, "scales": scales.float()}
    packed, out = unwritten(data.shape, data.dtype), unwritten(expected.shape, expected.dtype)
    program.run("pack", x=x, data=packed, **shared)
    assert_same_bits(packed, data)
    program.run("unpack", data=data, out=out, **shared)
    assert_same_bits(out, expected)


@pytest.mark.parametrize("case", BLOCKS, ids=str)
def test_block_cast(case, program):
    x, overall = case.inputs().values()
    (rows, cols), out = matrix_shape(x.shape), unwritten(x.shape, x.dtype)
    types = {"type": TYPES.index(case.type), "scale_type": TYPES.index(case.scale_type)}
    overall = {"global_amax": None if overall is None else overall.float(), "per_row": case.overall == "rows"}
    program.run("block_cast", x=x, out=out, rows=rows, cols=cols, block=case.block, **types, **overall)
    assert_same_bits(out, case.expected())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("values", VALUES)
def test_tensor_cast(values, dtype, program):
    x = CastCase("int8", (2301,), dtype, values, offset=int(values == "ties")).inputs()["x"]
    codes, scale = unwritten(x.shape, torch.int8), torch.tensor(2.0 if values == "ties" else 37.3)
    program.run("tensor_cast", x=x, count=x.numel(), scale=scale, codes=codes)
    assert_same_bits(codes, formulas.q8(x.float() * scale))


@pytest.mark.parametrize("case", ROWS, ids=str)
def test_row_cast(case, program):
    (rows, cols), per_row = matrix_shape(case.shape), (*case.shape[:-1], 1)
    outputs = {
        "codes": unwritten(case.shape, torch.int8),
        "scales": None if case.static else unwritten(per_row, torch.float32),
        "sums": unwritten(per_row, torch.float32) if case.sums else None,
    }
    program.run("row_cast", function=case.function, rows=rows, cols=cols, **case.inputs(), **outputs)
    case.check(**outputs)
