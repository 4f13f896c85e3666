"""Attention on the emulated GPU, over one tensor of keys and over a cache's pages."""

import itertools

import pytest
import torch

from qkernels import QTensor
from qkernels.reference.attention import scale_of
from qkernels.testing import cases
from qkernels.testing.cases import AttentionCase
from qkernels.testing.checks import assert_same_bits, check_attention

from .program import HOPPER, Gpu, Program, layout, unwritten

pytestmark = pytest.mark.slow

KERNEL = "csrc/cuda/attention/attention.cu"
# An empty output never reaches the backend.
CASES = [case for case in cases.ATTENTION + cases.LARGE_ATTENTION if all(case.sizes[:4]) and case.dims[1]]
# Each with its pages' sizes and the first key's place. The last has more pages than one launch takes.
PAGED = [
    (AttentionCase("int8", "int8", (2, 6, 2, 1, 200), (64, 32), mask="padding"), [16, 160, 32, 48], 21),
    (AttentionCase("int4_zp", "int4_zp", (2, 2, 2, 20, 70), (32, 32), causal=True), [32, 16, 32], 3),
    (AttentionCase("mxfp6", "mxfp6", (1, 2, 2, 2, 40), (20, 37), torch.bfloat16), [16, 32], 0),
    (AttentionCase("fp8", "fp8", (1, 4, 2, 2, 380), (16, 16), mask="bool", causal=True), [16] * 25, 7),
]
COPIES = [(3, 24, 40, 24), (5, 7, 7, 9), (70, 16, 16, 18)]


@pytest.fixture(scope="module")
def program():
    with Program("attention", ["csrc/cuda/attention/*.cu", "tests/emulator/problems/attention.cu"]) as built:
        yield built


def strides(shape, unit=1):
    """Those of a contiguous tensor, and 0 along an axis of one."""
    steps = shape[1] * shape[2] * unit, shape[2] * unit, unit
    return {name: step * (size > 1) for name, step, size in zip(("batch", "head", "token"), steps, shape)}  # noqa: B905


def whole(x):
    unit = 1 if isinstance(x, QTensor) else x.shape[3]
    return {"0": {"held": x, "tokens": x.shape[2], "strides": strides(x.shape, unit), "head_bytes": 0}}


def in_pages(x, sizes, start):
    """As in a cache, each head has the same number of bytes in every part. Unused ones are NaN."""
    heads, keys, pages = x.shape[0] * x.shape[1], x.shape[2], {}
    for index, (tokens, end) in enumerate(zip(sizes, itertools.accumulate(sizes), strict=True)):
        held, head_bytes = layout(x.format, (tokens, x.shape[3])), tokens * (x.data.shape[3] + 8)
        for name, part in x.named_parts().items():
            rows = part.view(torch.uint8).view(heads, keys, -1)
            rows = torch.nn.functional.pad(rows, (0, 0, start, sum(sizes) - start - keys), value=0xFF)
            own = rows[:, end - tokens : end].flatten(1)
            held[name] = torch.nn.functional.pad(own, (0, head_bytes - own.shape[1]), value=0xFF).contiguous()
        page = {"held": held, "tokens": tokens, "strides": strides((1, 1, tokens)), "head_bytes": head_bytes}
        pages[str(index)] = page
    return pages


def check(program, case, gpu=HOPPER, sizes=None, start=0):
    inputs = case.inputs()
    q, mask = inputs["q"], inputs["mask"]
    shape = dict(zip(("batch", "heads", "kv_heads", "queries", "keys"), case.sizes, strict=True))
    k, v = (whole(inputs[name]) if sizes is None else in_pages(inputs[name], sizes, start) for name in "kv")
    out = unwritten((q.shape[0], q.shape[2], q.shape[1], case.dims[1]), q.dtype)
    replies = program.run(
        "attention", gpu, **shape, dim=case.dims[0], value_dim=case.dims[1], q=q, k=k, v=v, out=out,
        q_strides=strides(q.shape, q.shape[3]), pages=len(k), start=start, causal=case.causal, mask=mask,
        mask_strides=None if mask is None else strides(mask.shape, mask.shape[3]),
        scale=scale_of(q, inputs["scale"]),
    )  # fmt: skip
    check_attention(out.transpose(1, 2), **inputs)
    return out, replies


def check_copy(program, gpu, rows, size, from_step, to_step):
    source = (torch.arange(rows * from_step) % 251).to(torch.uint8).view(rows, from_step)
    out, expected = (unwritten((rows, to_step), torch.uint8) for _ in range(2))
    expected[:, :size] = source[:, :size]
    steps = {"from_step": from_step, "to_step": to_step}
    program.run("copy_rows", gpu, rows=rows, bytes=size, source=source, out=out, **steps)
    assert_same_bits(out, expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_shared_cases(program, case):
    check(program, case)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize(("case", "sizes", "start"), PAGED, ids=str)
def test_pages(program, case, sizes, start, multiprocessors):
    _, replies = check(program, case, Gpu(multiprocessors=multiprocessors), sizes, start)
    assert replies["launches"] == (3 if len(sizes) > 20 else 2)


def test_keys_are_split_to_fill_the_card_and_merged_in_one_order(program):
    case = cases.LARGE_ATTENTION[0]
    (first, replies), (second, _) = (check(program, case, Gpu(multiprocessors=132, seed=n)) for n in (1, 2))
    assert replies["scratch_bytes"] == 9 * 8 * (2 + 128) * 4  # Nine splits, for eight queries.
    assert_same_bits(first, second)


@pytest.mark.parametrize("sizes", COPIES, ids=str)
def test_copy_rows(program, sizes):
    check_copy(program, HOPPER, *sizes)


def test_a_planted_missing_barrier_is_caught(program):
    bug = program.with_bug("barrier", KERNEL, "__syncthreads();  // The terms are read.", "")
    with bug, pytest.raises(AssertionError, match="wrong"):
        check(bug, cases.LARGE_ATTENTION[0])
