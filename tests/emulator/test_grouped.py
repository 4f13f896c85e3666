"""The grouped product on the emulated GPU, for good offsets and for any others."""

import itertools
import math

import pytest

from qkernels.testing import cases
from qkernels.testing.cases import GroupedCase
from qkernels.testing.checks import check_grouped

from .products import grouped_linear
from .program import HOPPER, Fault

pytestmark = pytest.mark.slow

# An empty output never reaches the backend.
GROUPED = [
    case
    for case in cases.GROUPED + cases.BAD_OFFSETS + cases.LARGE_GROUPED
    if all(case.mnk[:2]) and math.prod(case.mnk) < 5e6
]


def check(program, case, gpu=HOPPER):
    """The kernel uses no tensor cores, so the CPU's tighter bound applies."""
    inputs = case.inputs()
    out, replies = grouped_linear(program, gpu, **inputs)
    check_grouped(out, **inputs)
    return replies


@pytest.mark.parametrize("case", GROUPED, ids=str)
def test_shared_cases(product_program, case):
    assert check(product_program, case)["launches"] == 1


@pytest.mark.parametrize("first", [-1, 0, 7, 8, 9, 17, 18])
def test_offsets_on_both_sides_of_every_edge_of_a_tile(product_program, first):
    for second in (0, 8, 15, 16, 17, 18):
        check(product_program, GroupedCase("int8", "int8", (17, 3, 24), (first, second), bias=True))


@pytest.mark.parametrize("fall", [0, 3])
def test_more_experts_than_threads(product_program, fall):
    *ends, last = itertools.accumulate(index % 50 == 0 for index in range(270))
    check(product_program, GroupedCase("float", "nvfp4", (8, 2, 16), (*map(int, ends), last - fall)))


@pytest.mark.parametrize("x", ["float", "int8"])
def test_several_steps_and_tiles_of_w(product_program, x):
    check(product_program, GroupedCase(x, "int8", (21, 70, 779), (9, 20), values="codes", bias=True))


def test_a_sum_past_the_integers_of_fp32_is_exact(product_program):
    check(product_program, GroupedCase("int8", "int8", (2, 1, 131_071), (1, 2), values="least"))


def test_inf_codes_count_as_the_largest_value(product_program):
    inputs = GroupedCase("float", "fp8_e5m2", (4, 3, 64), (2, 4)).inputs()
    inputs["x"].mul_(2.0**-20)
    inputs["w"].data[1, 2, 5] = math.inf
    check_grouped(grouped_linear(product_program, HOPPER, **inputs)[0], **inputs)


def test_a_planted_trust_in_the_last_offset_is_caught(product_program):
    source = "csrc/cuda/gemm/gemm_grouped.cu"
    bug = product_program.with_bug("offsets", source, "group <= problem.groups", "group < problem.groups")
    with bug, pytest.raises(Fault, match="heap-buffer-overflow"):
        check(bug, GroupedCase("float", "int8", (9, 7, 128), (4, 10)))
