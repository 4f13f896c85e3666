"""Dequantize and embedding on the emulated GPU give the reference's bits, whatever is stored or asked for."""

import itertools

import pytest

from qkernels import FORMATS, reference
from qkernels.testing import cases
from qkernels.testing.cases import DTYPES, EmbeddingCase, StoredCase
from qkernels.testing.checks import assert_same_bits

from . import casts
from .program import HOPPER, Fault

pytestmark = pytest.mark.slow

# An empty output never reaches the backend.
EMBEDDINGS = [case for case in cases.EMBEDDINGS + cases.BAD_IDS if case.shape[1] and all(case.ids)]
OTHER_WIDTHS = ["int2_1x64_fp16", "int3_1x32_bf16", "int5_4x32_fp16_zp", "int6_rows_bf16", "int7_tensor_fp16"]


def check_stored(program, case, gpu=HOPPER):
    inputs = case.inputs()
    out, plan = casts.dequantize(program, gpu, **inputs)
    assert_same_bits(out, reference.dequantize(**inputs))
    return plan


def check_embedding(program, case, gpu=HOPPER):
    inputs = case.inputs()
    out, plan = casts.embedding(program, gpu, **inputs)
    assert_same_bits(out, reference.embedding(**inputs))
    return plan


@pytest.mark.parametrize("case", cases.STORED, ids=str)
def test_shared_cases(cast_program, case):
    check_stored(cast_program, case)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("cols", "kernel"), [(384, "vectors"), (381, "general")])
@pytest.mark.parametrize("name", [*FORMATS, *OTHER_WIDTHS])
def test_any_bits(cast_program, name, cols, kernel, dtype):
    assert check_stored(cast_program, StoredCase(name, (25, cols), dtype, "bits"))["kernel"] == kernel


def test_rows_of_odd_width_that_end_inside_a_byte_are_not_read_as_vectors(cast_program):
    assert check_stored(cast_program, StoredCase("int7_tensor_fp16", (5, 12)))["kernel"] == "general"


@pytest.mark.parametrize("case", EMBEDDINGS, ids=str)
def test_embedding(cast_program, case):
    check_embedding(cast_program, case)


@pytest.mark.parametrize(("rows", "int32"), list(itertools.product([7, 0], [False, True])))
@pytest.mark.parametrize("name", ["int8", "int4_zp", "nvfp4", "int3_1x32_bf16"])
def test_ids_outside_a_table_of_whole_vectors(cast_program, name, rows, int32):
    plan = check_embedding(cast_program, EmbeddingCase(name, (rows, 128), (12,), int32=int32, bad=True))
    assert plan["kernel"] == ("vectors" if rows else "general")


def test_a_planted_id_past_the_table_is_caught(cast_program):
    source = "csrc/cuda/cast/dequantize.cu"
    bug = cast_program.with_bug("last-id", source, "id < problem.q", "id <= problem.q")
    with bug, pytest.raises(Fault, match="heap-buffer-overflow"):
        check_embedding(bug, EmbeddingCase("int8", (7, 128), (12,), bad=True))
