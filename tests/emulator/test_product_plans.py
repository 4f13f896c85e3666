"""Which kernel a product gets on real cards, and what is staged for it."""

import pytest
import torch

import qkernels as qk
from qkernels.testing import cases

from .products import build
from .program import Gpu

pytestmark = pytest.mark.slow

A100, L40, H100 = Gpu(80, 80, 108), Gpu(89, 89, 142), Gpu(90, 90, 132)
F32, F16, BF16 = cases.DTYPES


@pytest.fixture(scope="module")
def plan():
    def stand_in(dtype, offset=0):
        return cases.place(torch.zeros(1, dtype=dtype), "cpu", offset)

    def operand(kind, rows, cols, offset):
        if isinstance(kind, torch.dtype):
            return stand_in(kind, offset)
        data, scale = stand_in(torch.uint8, offset), stand_in(torch.uint8)
        return {"format": cases.FORMATS[kind].key, "rows": rows, "cols": cols, "data": data, "scale": scale}

    def plan(x, w, m, n=8192, k=8192, gpu=H100, out=BF16, bias=None, offset=0, out_offset=0, cutlass=None):
        """As "kernel math x-staging w-staging", then "large" for the larger tile."""
        chosen = program.run(
            "plan",
            gpu,
            m=m,
            x=operand(x, m, k, offset),
            w=operand(w, n, k, offset),
            bias=bias and stand_in(bias),
            out=stand_in(out, out_offset),
            cutlass=gpu == H100 if cutlass is None else cutlass,
        )
        return " ".join(chosen[part] for part in ("kernel", "math", "x", "w")) + " large" * chosen["large"]

    with build() as program:
        yield plan


@pytest.mark.parametrize("gpu", [A100, L40, H100], ids=str)
@pytest.mark.parametrize("w", qk.FORMATS)
def test_every_named_weight_is_read_in_place(plan, w, gpu):
    assert plan(BF16, w, 1, gpu=gpu) == "stream decode none none"
    assert plan(BF16, w, 16, gpu=gpu) == "stream decode none none large"
    assert plan(BF16, w, 4096, gpu=gpu) == "tiled decode none none" + " large" * ("mxfp6" not in w)


@pytest.mark.parametrize(
    ("x", "w", "m", "changes", "expected"),
    [
        # Float x
        (F16, "int4", 8, {}, "stream decode none none"),
        (F16, "int4", 32, {}, "stream decode none none large"),
        (F16, "int4", 33, {}, "tiled decode bfloat_pair none"),
        (F16, "mxfp6", 4, {}, "stream decode bfloat_pair none"),
        (F32, "int8", 5, {}, "stream decode bfloat_pair none large"),
        # Between streaming and tiles, it depends on whether tiles would fill the card.
        (BF16, "int8", 64, {"n": 4096}, "stream decode none none large"),
        (BF16, "int8", 64, {"n": 16384}, "tiled decode none none"),
        (BF16, "int8", 129, {"n": 128}, "tiled decode none none"),
        # Both quantized
        ("int8", "int8", 1, {}, "stream int8 none none"),
        ("int8", "int8", 64, {}, "tiled int8 none none"),
        ("int8", "int8", 4096, {"gpu": A100}, "tiled int8 none none large"),
        ("fp8", "fp8", 8, {"gpu": L40}, "stream e4m3 none none"),
        ("fp8", "fp8", 4096, {"gpu": L40}, "tiled e4m3 none none large"),
        ("fp8", "fp8", 4096, {"gpu": A100}, "tiled decode bfloat none large"),
        ("fp8", "fp8", 4096, {"gpu": Gpu(89, 80, 142)}, "tiled decode bfloat none large"),
        ("fp8_e5m2", "fp8_e5m2", 4096, {}, "tiled e5m2 none none large"),
        ("fp8_e5m2", "fp8", 4096, {}, "tiled decode bfloat none large"),
        ("fp8_group", "fp8_block", 4096, {}, "tiled e4m3_blocks none none large"),
        ("fp8_group", "fp8_block", 16, {}, "stream decode bfloat_pair none large"),
        ("mxfp8", "mxfp4", 4096, {}, "tiled decode bfloat none large"),
        ("nvfp4", "nvfp4", 1, {}, "stream decode bfloat none"),
        ("nf4", "int4", 1, {}, "stream decode bfloat_pair none"),
        # Ragged rows, odd addresses and odd blocks
        ("int8", "int8", 1, {"k": 8191}, "stream int8 copy copy"),
        (BF16, "int4", 1, {"k": 8191}, "stream decode bfloat none"),
        (BF16, "int4", 1, {"k": 8176}, "stream decode bfloat copy"),
        (BF16, "int8", 1, {"offset": 1}, "stream decode bfloat copy"),
        (BF16, "nvfp4", 1, {"k": 8176}, "stream bfloat none bfloat"),
        (BF16, "int8_3x5", 4096, {}, "tiled bfloat none bfloat large"),
        (BF16, "int8", 1, {"k": 2**24 - 16}, "stream decode none none"),
        (BF16, "int8", 1, {"k": 2**24}, "stream bfloat none bfloat"),
    ],
    ids=str,
)
def test_choice(plan, x, w, m, changes, expected):
    assert plan(x, w, m, **changes) == expected


@pytest.mark.parametrize("format", ["int8", "int8_tensor", "fp8", "fp8_tensor"])
@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, "cutlass"),
        ({"m": 65}, "cutlass"),
        ({"out": F32, "bias": F32, "n": 8196}, "cutlass"),
        ({"out": F16, "k": 8191, "offset": 1}, "cutlass"),
        ({"cutlass": False}, "tiled"),
        ({"m": 64}, "tiled"),
        ({"m": 2**30}, "tiled"),
        ({"k": 0}, "tiled"),
        ({"n": 8196}, "tiled"),
        ({"out_offset": 4}, "tiled"),
        ({"bias": F32}, "tiled"),
        ({"out": torch.int32}, "tiled"),
    ],
    ids=str,
)
def test_cutlass_gets_only_what_it_can_do(plan, format, changes, kernel):
    assert plan(format, format, **{"m": 4096} | changes).split()[0] == kernel


@pytest.mark.parametrize(("x", "w"), [("int8_rows_e8m0", "int8"), ("fp8", "e4m3_2rows")])
def test_cutlass_cannot_broadcast_other_scales(plan, x, w):
    assert plan(x, w, 4096).startswith("tiled")
