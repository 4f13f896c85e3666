"""Which kernel a product gets on real cards, and what is packed for it."""

import itertools

import pytest
import torch

import qkernels as qk
from qkernels.testing import cases

from .program import Gpu, layout

pytestmark = pytest.mark.slow

A100, L40, H100 = Gpu(80, 80, 108), Gpu(89, 89, 142), Gpu(90, 90, 132)
B200, RTX_5090 = Gpu(100, 100, 148), Gpu(120, 89, 170)
LLAMA_8B = [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
F32, F16, BF16 = cases.DTYPES


@pytest.fixture(scope="module")
def chosen(product_program):
    def stand_in(dtype, offset=0):
        return cases.place(torch.zeros(1, dtype=dtype), "cpu", offset)

    def operand(kind, rows, cols, offset):
        if isinstance(kind, torch.dtype):
            return stand_in(kind, offset)
        data, scale = stand_in(torch.uint8, offset), stand_in(torch.uint8)
        return layout(cases.FORMATS.get(kind, kind), (rows, cols)) | {"data": data, "scale": scale}

    def chosen(x, w, m, n=8192, k=8192, gpu=H100, out=BF16, bias=None, offset=0, out_offset=0, **more):
        groups = more.get("groups")
        return product_program.run(
            "grouped" if groups else "product",
            gpu,
            m=m,
            x=operand(x, m, k, offset),
            w=operand(w, n, k, offset),
            bias=bias and stand_in(bias),
            out=stand_in(out, out_offset),
            groups=groups,
            library="trusted" if more.get("library") else None,
            activation=more.get("activation"),
            plan_only=True,
        )

    return chosen


@pytest.fixture(scope="module")
def plan(chosen):
    def plan(*arguments, **options):
        """As "kernel math x-packing w-packing", then the tile's rows of x."""
        replies = chosen(*arguments, **options)
        return " ".join(
            str(replies[part]) for part in ("kernel", "math", "x", "w", "rows") if part in replies
        )

    return plan


@pytest.mark.parametrize("gpu", [A100, L40, H100], ids=str)
@pytest.mark.parametrize("w", qk.FORMATS)
def test_every_named_weight_is_read_in_place(plan, w, gpu):
    few, many = ("gemm int4",) * 2 if "int4" in w else ("gemv decode", "gemm decode")
    assert plan(BF16, w, 1, gpu=gpu) == f"{few} none none 8"
    assert plan(BF16, w, 16, gpu=gpu) == f"{few} none none 16"
    assert plan(BF16, w, 4096, gpu=gpu) == f"{many} none none {64 if 'mxfp6' in w or 'int4' in w else 128}"


@pytest.mark.parametrize(
    ("x", "w"),
    [(BF16, w) for w in ("int4", "int4_group", "nf4", "mxfp4", "int8")]
    + [(F16, "int4_zp"), (F16, "nvfp4"), ("int8", "int8"), ("fp8", "fp8"), ("fp8_group", "fp8_block")],
    ids=str,
)
def test_an_8b_llama_fills_an_h100_and_reads_its_weights_once(chosen, x, w):
    for (n, k), m in itertools.product(LLAMA_8B, [1, 8, 9, 16, 17, 32, 33, 64]):
        replies = chosen(x, w, m, n, k)
        assert replies["x_tiles"] == 1 and replies["blocks"] >= 0.8 * H100.multiprocessors, (n, k, m, replies)


@pytest.mark.parametrize(
    ("x", "w", "m", "changes", "expected"),
    [
        # Float x
        (F16, "int4", 8, {}, "gemm int4 none none 8"),
        (F16, "int4_zp", 32, {}, "gemm int4 none none 32"),
        (F16, "int4", 4096, {}, "gemm int4 none none 64"),
        (F32, "int4", 5, {}, "gemm int4 bfloat_pair none 16"),
        (F16, "nf4", 16, {}, "gemv decode none none 16"),
        (F16, "nf4", 17, {}, "gemm decode bfloat_pair none 64"),
        (F16, "mxfp6", 4, {}, "gemv decode bfloat_pair none 8"),
        (F32, "int8", 5, {}, "gemv decode bfloat_pair none 16"),
        (BF16, "int8", 129, {"n": 128}, "gemm decode none none 64"),
        (BF16, qk.Format("int4", (1, 96)), 1, {}, "gemv decode none none 8"),
        # Both quantized
        ("int8", "int8", 1, {}, "gemv int8 none none 8"),
        ("int8", "int8", 64, {}, "gemm int8 none none 64"),
        ("int8", "int8", 4096, {"gpu": A100}, "gemm int8 none none 128"),
        ("fp8", "fp8", 8, {"gpu": L40}, "gemv e4m3 none none 8"),
        ("fp8", "fp8", 4096, {"gpu": L40}, "gemm e4m3 none none 128"),
        ("fp8", "fp8", 4096, {"gpu": A100}, "gemm decode bfloat none 128"),
        ("fp8", "fp8", 4096, {"gpu": Gpu(89, 80, 142)}, "gemm decode bfloat none 128"),
        ("fp8_e5m2", "fp8_e5m2", 4096, {}, "gemm e5m2 none none 128"),
        ("fp8_e5m2", "fp8", 4096, {}, "gemm decode bfloat none 128"),
        ("fp8_group", "fp8_block", 4096, {}, "gemm e4m3_blocks none none 128"),
        ("fp8_group", "fp8_block", 8, {}, "gemv decode bfloat_pair none 16"),
        ("fp8", qk.Format("e4m3", (1, 64)), 4096, {}, "gemm decode bfloat none 128"),
        ("mxfp8", "mxfp4", 4096, {}, "gemm decode bfloat none 128"),
        ("nvfp4", "nvfp4", 1, {}, "gemv decode bfloat none 8"),
        ("nf4", "int4", 1, {}, "gemm int4 bfloat_pair none 8"),
        # Zero points keep int8 rows out of the exact product.
        ("int8_rows_zp", "int8", 4096, {}, "gemm decode bfloat none 128"),
        ("int8", "int8_rows_zp", 4096, {}, "gemm decode bfloat none 128"),
        ("e4m3_1x128_bf16", "fp8_block", 4096, {}, "gemm decode bfloat_pair none 128"),
        ("fp8_group", "e4m3_1x128_bf16", 4096, {}, "gemm decode bfloat_pair none 128"),
        # Widths and scales that have no decoder
        (BF16, "int3_1x32_bf16", 1, {}, "gemv bfloat none bfloat 8"),
        (BF16, "int7_tensor_fp16", 1, {}, "gemv bfloat none bfloat 8"),
        (BF16, "int6_rows_bf16", 1, {}, "gemv decode none none 8"),
        (BF16, qk.Format("int6", zero_point=True), 1, {}, "gemv bfloat none bfloat 8"),
        (BF16, qk.Format("int4", (1, 16), "fp16"), 1, {}, "gemv bfloat none bfloat 8"),
        # Under e4m3 scales, four bits of magnitude are the most that bf16 holds.
        ("int5_1x11_e4m3", "int8", 1, {}, "gemv decode bfloat none 8"),
        (qk.Format("int6", (1, 16), "e4m3"), "int8", 1, {}, "gemv decode bfloat_pair none 8"),
        # Ragged rows, odd addresses and odd blocks
        ("int8", "int8", 1, {"k": 8191}, "gemv int8 copy copy 8"),
        (BF16, "int4", 1, {"k": 8191}, "gemm int4 bfloat none 8"),
        (BF16, "int4", 1, {"k": 8176}, "gemm int4 bfloat copy 8"),
        (BF16, "int8", 1, {"offset": 1}, "gemv decode bfloat copy 8"),
        (BF16, "nvfp4", 1, {"k": 8176}, "gemv bfloat none bfloat 8"),
        (BF16, "int8_3x5", 4096, {}, "gemm bfloat none bfloat 128"),
        (BF16, "int8", 1, {"k": 2**24 - 16}, "gemv decode none none 8"),
        (BF16, "int8", 1, {"k": 2**24}, "gemv bfloat none bfloat 8"),
        # Experts
        (BF16, "int4_zp", 8, {"groups": 128}, "gemm int4 none none 8"),
        (BF16, "mxfp4", 128, {"groups": 32}, "gemv decode none none 8"),
        (BF16, "mxfp4", 4096, {"groups": 32}, "gemm decode none none 128"),
        (BF16, "int3_1x32_bf16", 8, {"groups": 8}, "grouped bfloat none bfloat"),
    ],
    ids=str,
)
def test_choice(plan, x, w, m, changes, expected):
    assert plan(x, w, m, **changes) == expected


@pytest.mark.parametrize(
    ("x", "w", "m", "changes", "kernel"),
    [
        ("fp8", "fp8", 16, {}, None),
        ("fp8", "fp8", 17, {}, "e4m3_few_rows"),
        ("fp8", "fp8", 64, {"n": 1024}, None),
        ("int8", "int8", 128, {}, "int8_few_rows"),
        ("int8", "int8", 128, {"n": 28672}, "int8"),
        ("fp8_group", "fp8_block", 65, {}, "e4m3_blocks"),
        ("fp8_group", "fp8_group", 4096, {}, None),
        ("fp8", "fp8", 256, {"groups": 8}, None),
        ("fp8", "fp8", 257, {"groups": 8}, "grouped_e4m3"),
        ("fp8_group", "fp8_block", 4096, {"groups": 8}, "grouped_e4m3_blocks"),
        ("int8", "int8", 4096, {"gpu": B200}, "int8"),
        ("int8", "int8", 4096, {"gpu": RTX_5090}, None),
        ("int8", "int8", 4096, {"gpu": Gpu(103, 100, 148)}, None),
        ("nvfp4", "nvfp4", 4096, {"gpu": B200}, "nvfp4"),
        ("mxfp4", "mxfp4", 65, {"gpu": RTX_5090}, "mxfp4"),
        ("mxfp8", "mxfp8", 4096, {"gpu": RTX_5090, "k": 8176}, "cublas_bfloat"),
        # The epilogue broadcasts only fp32 scales for single rows or the tensor, and int8 must stay exact.
        ("fp8", "e4m3_2rows", 200, {}, None),
        ("int8_rows_e8m0", "int8", 4096, {}, None),
        ("int8", "int8_rows_fp16", 4096, {}, None),
    ],
    ids=str,
)
def test_choice_among_cutlass_kernels(chosen, x, w, m, changes, kernel):
    assert chosen(x, w, m, library=True, **changes).get("library") == kernel


@pytest.mark.parametrize("gpu", [A100, L40, H100, B200, RTX_5090, Gpu(121, 120, 48)], ids=str)
@pytest.mark.parametrize(("x", "w"), [(BF16, w) for w in qk.FORMATS] + [(F16, "int4_zp")], ids=str)
def test_cublas_alone_multiplies_a_long_prompt(chosen, x, w, gpu):
    for n, k in [*LLAMA_8B, (28672, 8192), (8192, 28672)]:
        replies = chosen(x, w, 4096, n, k, gpu, out=x, library=True)
        assert (replies["kernel"], replies["x"], replies["leaves_sums"]) == ("cublas", "none", 0)


@pytest.mark.parametrize(
    ("x", "w", "changes", "expected"),
    [
        (BF16, "int4", {"m": 256}, None),
        (BF16, "int4", {"m": 257}, "output"),
        (BF16, "int4", {"m": 512, "gpu": L40}, None),
        (BF16, "int4", {"m": 513, "gpu": L40}, "output"),
        (BF16, "int4", {"bias": BF16}, "output"),
        (BF16, "int4", {"bias": F32}, "sums"),
        (BF16, "int4", {"out": F32}, "sums"),
        (BF16, "int4", {"n": 8196}, "sums"),
        (BF16, "int4", {"offset": 1}, "sums"),
        (BF16, "int4", {"activation": "gelu"}, "sums"),
        (BF16, "int4", {"activation": "gelu", "k": 768}, None),
        (BF16, "int4", {"activation": "gelu", "m": 16385}, None),
        (BF16, "int4", {"n": 128256}, None),
        (BF16, "int4", {"k": 8196}, None),
        (BF16, "int4", {"groups": 2}, None),
        (F16, "int8", {"out": F16}, "sums"),
        (F16, "int4", {"out": F16}, None),
        (F32, "int4", {"out": F32}, "sums"),
        ("mxfp8", "mxfp4", {}, "sums"),
        ("fp8", "fp8", {"gpu": A100}, "sums"),
        ("fp8", "fp8", {"gpu": L40}, None),
        ("int8", "int8", {"gpu": A100}, None),
    ],
    ids=str,
)
def test_what_cublas_writes(chosen, x, w, changes, expected):
    replies = chosen(x, w, **{"m": 4096, "library": True} | changes)
    assert (("output", "sums")[replies["leaves_sums"]] if replies["kernel"] == "cublas" else None) == expected


@pytest.mark.parametrize("format", ["int8", "int8_tensor", "fp8", "fp8_tensor"])
@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, "cutlass"),
        ({"m": 65}, "cutlass"),
        ({"out": F32, "bias": F32, "n": 8196}, "cutlass"),
        ({"out": F16, "k": 8191, "offset": 1}, "cutlass"),
        ({"library": False}, "gemm"),
        ({"m": 16}, "gemv"),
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
    assert plan(format, format, **{"m": 4096, "library": True} | changes).split()[0] == kernel
