"""Which kernel a cast gets on an H100, at sizes far too large to emulate."""

import pytest
import torch

from qkernels import FORMATS, Format
from qkernels.testing.cases import DTYPES

from .program import Gpu, layout

pytestmark = pytest.mark.slow

H100 = Gpu(multiprocessors=132)
TWO_PASSES = {"int8_tensor", "fp8_tensor", "nvfp4"}


def plan(program, format, shape, dtype=torch.bfloat16, offset=0, problem="cast", **arguments):
    x = torch.zeros(8, dtype=dtype)[offset:]
    q = layout(FORMATS.get(format, format), shape)
    return program.run(problem, H100, plan_only=True, x=x, q=q, **arguments)


@pytest.mark.parametrize("shape", [(4096, 4096), (8192, 14336), (512, 576), (2**21, 2**12)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_model_shapes_get_a_fast_kernel_and_one_pass_where_the_scale_allows(cast_program, format, shape):
    for dtype in DTYPES:
        chosen = plan(cast_program, format, shape, dtype)
        assert chosen["kernel"] != "general"
        assert (chosen["maxima_before"] > 0) == (format in TWO_PASSES)
        assert chosen["scratch_bytes"] <= 4096


@pytest.mark.parametrize("format", sorted(TWO_PASSES))
def test_a_given_scale_saves_the_first_pass(cast_program, format):
    chosen = plan(cast_program, format, (4096, 4096), given=torch.ones(1))
    assert (chosen["kernel"], chosen["maxima_before"]) == ("flat", 0)
    assert chosen["check_after"] == (format == "int8_tensor")  # The others can mark a NaN where it is.


@pytest.mark.parametrize("size", [2, 32, 128, 256])
@pytest.mark.parametrize("format", FORMATS)
def test_a_rotation_needs_no_pass_of_its_own_unless_it_is_wider_than_a_tile(cast_program, format, size):
    for dtype in DTYPES:
        plain, rotated = (plan(cast_program, format, (4096, 4096), dtype, rotate=by) for by in (1, size))
        assert rotated["kernel"] == ("staged" if (format, size) == ("fp8_block", 256) else plain["kernel"])


def test_a_small_tensor_takes_one_launch(cast_program):
    chosen = plan(cast_program, "int8_tensor", (1, 4096))
    assert (chosen["kernel"], chosen["blocks"], chosen["maxima_before"]) == ("tiled", 1, 0)


def test_few_rows_get_larger_teams(cast_program):
    assert [plan(cast_program, "int8", (rows, 4096))["team"] for rows in (1, 4096)] == [256, 64]


@pytest.mark.parametrize(
    ("format", "shape", "offset"),
    [
        ("int8", (64, 4096), 1),
        ("int8", (64, 50257), 0),
        ("int8", (0, 64), 0),
        ("int8", (4, 2**22), 0),
        ("int8", (200, 2**35), 0),
        (Format("int8", (1, 24)), (64, 96), 0),
        (Format("int8", (-1, 1)), (64, 64), 0),
    ],
    ids=str,
)
def test_the_rest_is_general(cast_program, format, shape, offset):
    assert plan(cast_program, format, shape, offset=offset)["kernel"] == "general"


@pytest.mark.parametrize("format", FORMATS)
def test_fused_casts_take_one_pass_where_rows_are_independent(cast_program, format):
    chosen = plan(cast_program, format, (4096, 14336), problem="fused", function="glu")
    if format in {*TWO_PASSES, "fp8_block"}:
        assert (chosen["kernel"], chosen["scratch_bytes"]) == ("staged", 4096 * 14336 * 4)
    else:
        assert (chosen["kernel"], chosen["scratch_bytes"]) == ("one_pass", 0)
