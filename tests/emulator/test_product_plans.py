"""Which kernel a product gets on real cards, and what is packed for it."""

import pytest
import torch

import qkernels as qk
from qkernels.testing import cases

from .program import Gpu, layout

pytestmark = pytest.mark.slow

A100, L40, H100 = Gpu(80, 80, 108), Gpu(89, 89, 142), Gpu(90, 90, 132)
F32, F16, BF16 = cases.DTYPES


@pytest.fixture(scope="module")
def plan(product_program):
    def stand_in(dtype, offset=0):
        return cases.place(torch.zeros(1, dtype=dtype), "cpu", offset)

    def operand(kind, rows, cols, offset):
        if isinstance(kind, torch.dtype):
            return stand_in(kind, offset)
        data, scale = stand_in(torch.uint8, offset), stand_in(torch.uint8)
        return layout(cases.FORMATS.get(kind, kind), (rows, cols)) | {"data": data, "scale": scale}

    def plan(x, w, m, n=8192, k=8192, gpu=H100, out=BF16, bias=None, offset=0, out_offset=0, cutlass=None):
        """As "kernel math x-packing w-packing", then "large" for the larger tile."""
        chosen = product_program.run(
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

    return plan


@pytest.mark.parametrize("gpu", [A100, L40, H100], ids=str)
@pytest.mark.parametrize("w", qk.FORMATS)
def test_every_named_weight_is_read_in_place(plan, w, gpu):
    assert plan(BF16, w, 1, gpu=gpu) == "gemv decode none none"
    assert plan(BF16, w, 16, gpu=gpu) == "gemv decode none none large"
    assert plan(BF16, w, 4096, gpu=gpu) == "gemm decode none none" + " large" * ("mxfp6" not in w)


@pytest.mark.parametrize(
    ("x", "w", "m", "changes", "expected"),
    [
        # Float x
        (F16, "int4", 8, {}, "gemv decode none none"),
        (F16, "int4", 32, {}, "gemv decode none none large"),
        (F16, "int4", 33, {}, "gemm decode bfloat_pair none"),
        (F16, "mxfp6", 4, {}, "gemv decode bfloat_pair none"),
        (F32, "int8", 5, {}, "gemv decode bfloat_pair none large"),
        # Between gemv and gemm, it depends on whether tiles would fill the card.
        (BF16, "int8", 64, {"n": 4096}, "gemv decode none none large"),
        (BF16, "int8", 64, {"n": 16384}, "gemm decode none none"),
        (BF16, "int8", 129, {"n": 128}, "gemm decode none none"),
        # Both quantized
        ("int8", "int8", 1, {}, "gemv int8 none none"),
        ("int8", "int8", 64, {}, "gemm int8 none none"),
        ("int8", "int8", 4096, {"gpu": A100}, "gemm int8 none none large"),
        ("fp8", "fp8", 8, {"gpu": L40}, "gemv e4m3 none none"),
        ("fp8", "fp8", 4096, {"gpu": L40}, "gemm e4m3 none none large"),
        ("fp8", "fp8", 4096, {"gpu": A100}, "gemm decode bfloat none large"),
        ("fp8", "fp8", 4096, {"gpu": Gpu(89, 80, 142)}, "gemm decode bfloat none large"),
        ("fp8_e5m2", "fp8_e5m2", 4096, {}, "gemm e5m2 none none large"),
        ("fp8_e5m2", "fp8", 4096, {}, "gemm decode bfloat none large"),
        ("fp8_group", "fp8_block", 4096, {}, "gemm e4m3_blocks none none large"),
        ("fp8_group", "fp8_block", 16, {}, "gemv decode bfloat_pair none large"),
        ("mxfp8", "mxfp4", 4096, {}, "gemm decode bfloat none large"),
        ("nvfp4", "nvfp4", 1, {}, "gemv decode bfloat none"),
        ("nf4", "int4", 1, {}, "gemv decode bfloat_pair none"),
        # Zero points keep int8 rows out of the exact product, and so out of CUTLASS.
        ("int8_rows_zp", "int8", 4096, {}, "gemm decode bfloat none large"),
        ("int8", "int8_rows_zp", 4096, {}, "gemm decode bfloat none large"),
        ("int8_group", "int4_zp", 1, {}, "gemv decode bfloat_pair none"),
        ("e4m3_1x128_bf16", "fp8_block", 4096, {}, "gemm decode bfloat_pair none large"),
        ("fp8_group", "e4m3_1x128_bf16", 4096, {}, "gemm decode bfloat_pair none large"),
        # Widths and scales that have no decoder
        (BF16, "int3_1x32_bf16", 1, {}, "gemv bfloat none bfloat"),
        (BF16, "int7_tensor_fp16", 1, {}, "gemv bfloat none bfloat"),
        (BF16, "int6_rows_bf16", 1, {}, "gemv decode none none"),
        (BF16, qk.Format("int6", zero_point=True), 1, {}, "gemv bfloat none bfloat"),
        (BF16, qk.Format("int4", (1, 16), "fp16"), 1, {}, "gemv bfloat none bfloat"),
        # Under e4m3 scales, four bits of magnitude are the most that bf16 holds.
        ("int5_1x11_e4m3", "int8", 1, {}, "gemv decode bfloat none"),
        (qk.Format("int6", (1, 16), "e4m3"), "int8", 1, {}, "gemv decode bfloat_pair none"),
        # Ragged rows, odd addresses and odd blocks
        ("int8", "int8", 1, {"k": 8191}, "gemv int8 copy copy"),
        (BF16, "int4", 1, {"k": 8191}, "gemv decode bfloat none"),
        (BF16, "int4", 1, {"k": 8176}, "gemv decode bfloat copy"),
        (BF16, "int8", 1, {"offset": 1}, "gemv decode bfloat copy"),
        (BF16, "nvfp4", 1, {"k": 8176}, "gemv bfloat none bfloat"),
        (BF16, "int8_3x5", 4096, {}, "gemm bfloat none bfloat large"),
        (BF16, "int8", 1, {"k": 2**24 - 16}, "gemv decode none none"),
        (BF16, "int8", 1, {"k": 2**24}, "gemv bfloat none bfloat"),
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
        ({"cutlass": False}, "gemm"),
        ({"m": 64}, "gemm"),
        ({"m": 2**30}, "gemm"),
        ({"k": 0}, "gemm"),
        ({"n": 8196}, "gemm"),
        ({"out_offset": 4}, "gemm"),
        ({"bias": F32}, "gemm"),
        ({"out": torch.int32}, "gemm"),
    ],
    ids=str,
)
def test_cutlass_gets_only_what_it_can_do(plan, format, changes, kernel):
    assert plan(format, format, **{"m": 4096} | changes).split()[0] == kernel


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ("int8_rows_e8m0", "int8"),
        ("fp8", "e4m3_2rows"),
        ("int8", "int8_rows_fp16"),
        ("int8_rows_fp16", "int8"),
    ],
)
def test_cutlass_cannot_broadcast_other_scales(plan, x, w):
    assert plan(x, w, 4096).startswith("gemm")
