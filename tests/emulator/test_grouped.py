"""The grouped product on the emulated GPU, for good offsets and for any others."""

import itertools
import math

import pytest
import torch

from qkernels.testing import cases
from qkernels.testing.cases import GroupedCase
from qkernels.testing.checks import check_grouped

from .products import grouped_linear
from .program import HOPPER, Fault, Gpu

pytestmark = pytest.mark.slow

# An empty output never reaches the backend.
GROUPED = [
    case
    for case in cases.GROUPED + cases.BAD_OFFSETS + cases.LARGE_GROUPED
    if all(case.mnk[:2]) and math.prod(case.mnk) < 5e6
]


def check(program, case, gpu=HOPPER):
    """The general kernel uses no tensor cores, so the CPU's tighter bound applies to it."""
    inputs = case.inputs()
    out, plan = grouped_linear(program, gpu, **inputs)
    check_grouped(out, **inputs, tensor_cores=plan.get("kernel", "grouped") != "grouped")  # A CPU names none.
    return plan


@pytest.mark.parametrize("case", GROUPED, ids=str)
def test_shared_cases(product_program, case):
    check(product_program, case)


@pytest.mark.parametrize(
    ("x", "w", "m", "kernel"),
    [
        ("float", "int4_zp", 9, ("gemm", "int4")),
        ("float", "int4_group", 90, ("gemm", "int4")),
        ("float", "nvfp4", 9, ("gemv", "decode")),
        ("float", "int8_group", 26, ("gemv", "decode")),
        ("float", "nvfp4", 90, ("gemm", "decode")),
        ("int8", "int8_tensor", 9, ("gemv", "int8")),
        ("int8", "int8", 290, ("gemm", "int8")),
        ("fp8_group", "fp8_block", 90, ("gemm", "e4m3_blocks")),
    ],
    ids=str,
)
@pytest.mark.parametrize("split", [False, True])
def test_every_product_kernel_serves_experts(product_program, x, w, m, kernel, split):
    """One expert has most rows, and so several tiles."""
    case = GroupedCase(x, w, (m, 35, 512), (0, 1, m - 3, m - 1), torch.bfloat16, "signed", bias=True)
    plan = check(product_program, case, Gpu(multiprocessors=64 if split else 1))
    assert (plan["kernel"], plan["math"], plan["splits"] > 1) == (*kernel, split)


@pytest.mark.parametrize("first", [-1, 0, 7, 8, 9, 17, 18])
@pytest.mark.parametrize("k", [24, 32], ids=["general", "listed"])
def test_offsets_on_both_sides_of_every_edge_of_a_tile(product_program, first, k):
    for second in (0, 8, 15, 16, 17, 18):
        check(product_program, GroupedCase("int8", "int8", (17, 3, k), (first, second), bias=True))


@pytest.mark.parametrize("fall", [0, 3])
@pytest.mark.parametrize("k", [16, 32], ids=["general", "listed"])
def test_more_experts_than_threads(product_program, fall, k):
    *ends, last = itertools.accumulate(index % 50 == 0 for index in range(270))
    check(product_program, GroupedCase("float", "nvfp4", (8, 2, k), (*map(int, ends), last - fall)))


@pytest.mark.parametrize("x", ["float", "int8"])
def test_several_steps_and_tiles_of_w(product_program, x):
    check(product_program, GroupedCase(x, "int8", (21, 70, 779), (9, 20), values="codes", bias=True))


def test_a_sum_past_the_integers_of_fp32_is_exact(product_program):
    check(product_program, GroupedCase("int8", "int8", (2, 1, 131_071), (1, 2), values="least"))


def test_inf_codes_count_as_the_largest_value(product_program):
    inputs = GroupedCase("float", "fp8_e5m2", (4, 3, 64), (2, 4)).inputs()
    inputs["x"].mul_(2.0**-20)
    inputs["w"].data[1, 2, 5] = math.inf
    check_grouped(grouped_linear(product_program, HOPPER, **inputs)[0], **inputs, tensor_cores=True)


def test_a_planted_trust_in_the_last_offset_is_caught(product_program):
    source, right = "csrc/cuda/gemm/offsets.cuh", "group <= problem.groups"
    users = ["csrc/cuda/gemm/group_tiles.cu"]
    bug = product_program.with_bug("offsets", source, right, right.replace("<=", "<"), users)
    with bug, pytest.raises(Fault, match="heap-buffer-overflow"):
        check(bug, GroupedCase("float", "int8", (9, 7, 128), (4, 10)))
