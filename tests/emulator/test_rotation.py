"""Hadamard rotations on the emulated GPU, alone and inside a cast, give the reference's bits."""

import itertools

import pytest
import torch

from qkernels import reference
from qkernels.testing import cases
from qkernels.testing.cases import DTYPES, CastCase, HadamardCase
from qkernels.testing.checks import assert_same_bits

from . import casts
from .program import HOPPER, Gpu
from .test_casts import check_cast

pytestmark = pytest.mark.slow

# An empty input never reaches the backend.
HADAMARDS = [case for case in cases.HADAMARDS + cases.LARGE_HADAMARDS if all(case.shape)]


def check_hadamard(program, case, gpu=HOPPER):
    inputs = case.inputs()
    out, plan = casts.hadamard(program, gpu, **inputs)
    assert_same_bits(out, reference.hadamard(**inputs))
    return plan


@pytest.mark.parametrize("case", HADAMARDS, ids=str)
def test_hadamard(cast_program, case):
    plan = check_hadamard(cast_program, case)
    if case.shape[-1] % 16 == 0:
        assert plan["kernel"] == ("general" if case.offset else "chunks")


@pytest.mark.parametrize("case", cases.ROTATED_CASTS + cases.LARGE_ROTATED_CASTS, ids=str)
def test_shared_cases(cast_program, case):
    check_cast(cast_program, case)


def fast_cases():
    """The shapes leave a warp, a team and a tile partly empty, and lanes there must still shuffle."""
    dtypes = itertools.cycle(DTYPES)
    for path, rows, formats in [
        (("flat", "lanes"), 3, ["mxfp4", "nvfp4", "int4_zp", "int3_1x32_bf16"]),
        (("flat", "tensor"), 23, ["fp8_tensor", "int8_tensor_fp16_zp"]),
        (("tiled", "team"), 3, ["int8", "int8_rows_zp", "e4m3_2rows"]),
    ]:
        for format, size, smooth in itertools.product(formats, [4, 16, 32, 256], [False, True]):
            case = CastCase(format, (rows, 768), next(dtypes), smooth=smooth, rotate=size)
            yield pytest.param(case, path, id=str(case))
    for case in [
        CastCase("fp8_block", (131, 192), torch.bfloat16, rotate=64),
        CastCase("int4_zp", (5, 160), rotate=32),
        CastCase("int8", (70, 512), rotate=256),  # It takes a larger team than it would.
    ]:
        yield pytest.param(case, ("tiled", "team"), id=str(case))


@pytest.mark.parametrize(("case", "path"), list(fast_cases()))
def test_fast_kernels_rotate_for_themselves(cast_program, case, path):
    plan = check_cast(cast_program, case, Gpu(multiprocessors=1, seed=len(str(case))))
    assert (plan["kernel"], plan["scope"]) == path


def test_a_planted_butterfly_of_the_wrong_sign_is_caught(cast_program):
    source = "csrc/cuda/cast/hadamard.cu"
    bug = cast_program.with_bug("butterfly", source, "other - value", "value - other")
    with bug, pytest.raises(AssertionError, match="wrong, first"):
        check_hadamard(bug, HadamardCase(32, (3, 64), offset=1))
