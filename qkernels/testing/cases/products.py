"""Cases for the matrix products."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from qkernels.qtensor import QTensor
from qkernels.testing.cases.formats import FORMATS, NAMED, OPERAND_FORMATS
from qkernels.testing.cases.inputs import (
    DTYPES,
    Case,
    Inputs,
    Shape,
    operand_values,
    sample,
    stored,
    unique,
)


def _operand(
    format: str, shape: Shape, dtype: torch.dtype, values: str, generator: Generator
) -> Tensor | QTensor:
    if format == "float":
        return operand_values(shape, dtype, values, generator)
    return stored(OPERAND_FORMATS[format], shape, dtype, values, generator)


@dataclasses.dataclass(frozen=True)
class ProductCase(Case):
    """Arguments of linear. `x` is a format, or "float". `values` is a kind that `stored` takes."""

    x: str
    w: str
    mnk: Shape
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    bias: bool = False
    activation: str | None = None
    out_dtype: torch.dtype | None = None

    def draw(self, generator: Generator) -> Inputs:
        m, n, k = self.mnk
        return {
            "x": _operand(self.x, (m, k), self.dtype, self.values, generator),
            "w": _operand(self.w, (n, k), self.dtype, self.values, generator),
            "bias": sample((n,), self.dtype, "normal", generator) if self.bias else None,
            "activation": self.activation,
            "out_dtype": self.out_dtype,
        }


@dataclasses.dataclass(frozen=True)
class GroupedCase(Case):
    """Arguments of grouped_linear. `ends` are its offsets, one for each expert."""

    x: str
    w: str
    mnk: Shape
    ends: Shape
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    bias: bool = False
    activation: str | None = None
    out_dtype: torch.dtype | None = None

    def draw(self, generator: Generator) -> Inputs:
        (m, n, k), experts = self.mnk, len(self.ends)
        return {
            "x": _operand(self.x, (m, k), self.dtype, self.values, generator),
            "w": stored(FORMATS[self.w], (experts, n, k), self.dtype, self.values, generator, batched=True),
            "offsets": torch.tensor(self.ends, dtype=torch.int32),
            "bias": sample((experts, n), self.dtype, "normal", generator) if self.bias else None,
            "activation": self.activation,
            "out_dtype": self.out_dtype,
        }


def _products() -> Iterator[ProductCase]:
    dtypes = itertools.cycle(DTYPES)
    activations = itertools.cycle([None, "relu", "gelu", "silu"])
    shapes = itertools.cycle([(1, 9, 256), (3, 17, 67), (17, 33, 160), (8, 16, 128), (35, 5, 130)])

    def varied(x: str, w: str, mnk: Shape, values: str = "normal", **more: Any) -> ProductCase:
        return ProductCase(x, w, mnk, next(dtypes), values, True, next(activations), **more)

    for w in FORMATS:
        yield ProductCase("float", w, (1, 24, 384), next(dtypes), "codes")
        yield varied("float", w, (19, 21, 139))
        yield varied("float", w, next(shapes), offset=1)
        yield ProductCase(w, w, next(shapes))
    for x, w in zip(FORMATS, [*list(FORMATS)[7:], *list(FORMATS)[:7]], strict=True):
        yield varied(x, w, next(shapes))
    pairs = [("int8", "int8"), ("int8_tensor", "int8"), ("int8", "int8_tensor"), ("fp8", "fp8")]
    pairs += [
        ("fp8_tensor", "fp8_tensor"),
        ("fp8_e5m2", "fp8"),
        ("fp8_group", "fp8_block"),
        ("float", "int4"),
    ]
    for x, w in [
        *pairs,
        ("float", "int8"),
        ("float", "mxfp4"),
        ("float", "int4_zp"),
        ("int8_group", "int4_group"),
    ]:
        for mnk in [(1, 5, 3), (1, 1, 1), (2, 48, 64), (16, 32, 256), (33, 65, 200), (0, 5, 32), (3, 0, 32)]:
            yield ProductCase(x, w, mnk, next(dtypes), "codes")
        yield varied(x, w, (3, 5, 0))
        yield varied(x, w, (20, 24, 128), offset=1)
        yield from (varied(x, w, next(shapes), "nan") for _ in range(2))
        yield from (varied(x, w, next(shapes), out_dtype=dtype) for dtype in DTYPES)
    yield ProductCase("int8", "int8", (2, 3, 1000), values="least")
    yield ProductCase("int8", "int8", (18, 20, 512), values="least")
    yield ProductCase("int8_rows_e8m0", "int8", (5, 7, 96), values="codes")
    for name in FORMATS:
        yield ProductCase("float", name, (1, 24, 384), next(dtypes), "signed")
        yield varied("float", name, next(shapes), "signed")
        yield varied(name, "int8", next(shapes), "signed", out_dtype=torch.float32)
    # A zero point on either side, or both, must keep int8 rows out of the exact product.
    signed = [
        ("int8", "int8_rows_zp"),
        ("int8_rows_zp", "int8_rows_zp"),
        ("int8_rows_fp16", "int8_rows_fp16"),
    ]
    signed += [("int8", "int4_zp"), ("int4_zp", "int4_zp"), ("float", "int4_zp"), ("float", "int4_group")]
    for (x, w), m in itertools.product([*signed, *pairs], (1, 4, 40)):
        yield varied(x, w, (m, 32, 256), "signed", out_dtype=torch.float32)


def _block_products() -> Iterator[ProductCase]:
    """int8 inputs times block-scaled weights: each kind of code, under each length of stretch."""
    dtypes = itertools.cycle(DTYPES)
    weights = ["int4_group", "int4_zp", "int4_1x32_bf16_zp", "int4_rows", "int4_2x32_e4m3", "mxfp4", "nvfp4"]
    weights += ["int8_group", "mxint8", "int8_rows_zp", "int8_1x64"]
    for x, w in itertools.product(("int8", "int8_group"), weights):
        for mnk, values in [
            ((1, 19, 576), "signed"),
            ((2, 35, 75), "codes"),
            ((19, 21, 331), "signed"),
            ((1, 8, 256), "least"),
            ((9, 8, 256), "least"),
        ]:
            yield ProductCase(x, w, mnk, next(dtypes), values, bias=True, out_dtype=torch.float32)
    for x, w in itertools.product(("int8_tensor", "int8_1x64"), ("int4_zp", "mxfp4", "int8")):
        for m in (1, 50):
            yield ProductCase(x, w, (m, 17, 200), next(dtypes), "nan", offset=1)


def _bfloat_products() -> Iterator[ProductCase]:
    """Some processors multiply a bf16 x by the codes as they are. An fp32 output shows any rounding."""
    weights = ["int4_group", "int4_zp", "int4_rows", "int8", "int8_rows_zp", "mxint8", "mxfp4", "nvfp4"]
    for w in [*weights, "fp8", "fp8_block", "mxfp8_e5m2"]:
        for mnk, values in [((13, 21, 331), "signed"), ((50, 9, 256), "codes"), ((17, 8, 75), "nan")]:
            yield ProductCase("float", w, mnk, torch.bfloat16, values, bias=True, out_dtype=torch.float32)


def _large_products() -> Iterator[ProductCase]:
    dtypes = itertools.cycle(DTYPES)
    for m in (1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 31, 32, 33, 64, 97, 129, 257, 600):
        yield ProductCase("int8", "int8", (m, 131, 1091), next(dtypes), "codes", bias=True)
        yield ProductCase("float", "mxfp4" if m % 2 else "fp8", (m, 67, 1056), next(dtypes), bias=True)
    for w in NAMED:
        yield ProductCase("float", w, (1, 301, 2304), next(dtypes), "codes")
        yield ProductCase("float", w, (4, 130, 1153), next(dtypes))
        yield ProductCase(w, w, (70, 150, 1280), next(dtypes), bias=True)
    yield ProductCase("int8", "int8", (256, 512, 4224), values="codes")
    yield ProductCase("fp8", "fp8", (256, 384, 1024), torch.bfloat16, bias=True, activation="gelu")
    yield ProductCase("int8", "int8", (1, 3, 131_071), values="least")
    yield ProductCase("int8", "int8", (17, 3, 131_071), values="codes")
    yield ProductCase("float", "nf4", (2, 3, 70_003))
    for w in ("int4_zp", "int4_group", "int8_group", "int3_1x128_fp16_zp", "int8_rows_zp"):
        for mnk in [(1, 301, 2304), (11, 130, 1152), (70, 150, 1280)]:
            yield ProductCase("float", w, mnk, next(dtypes), "signed")
    yield ProductCase("int8_rows_zp", "int8_rows_zp", (2, 3, 131_072), values="signed")
    for x, w in [
        ("int8_group", "int4_group"),
        ("int8", "int4_zp"),
        ("int8", "nvfp4"),
        ("int8", "int8_group"),
    ]:
        for mnk in [(1, 301, 2304), (3, 130, 1160), (530, 150, 1280)]:
            yield ProductCase(x, w, mnk, next(dtypes), "signed", bias=True)
    yield from (ProductCase("int8", "int8_rows_zp", (m, 3, 65_536), values="least") for m in (1, 9))


def _grouped() -> Iterator[GroupedCase]:
    dtypes = itertools.cycle(DTYPES)
    activations = itertools.cycle([None, "relu", "gelu", "silu"])
    for name in FORMATS:
        # Empty experts come first and between, rows are left over, and experts start inside x's blocks.
        yield GroupedCase("float", name, (23, 9, 139), (0, 1, 1, 20), next(dtypes), "signed", bias=True)
        yield GroupedCase(name, name, (21, 17, 128), (3, 5, 21), next(dtypes))
    pairs = [("float", "int4_zp"), ("float", "nvfp4"), ("int8", "int8"), ("int8_tensor", "int8_tensor")]
    for x, w in [*pairs, ("fp8", "fp8"), ("fp8_group", "fp8_block"), ("int5_4x32_fp16_zp", "int4_group")]:
        for mnk, ends in [
            ((5, 8, 64), (5,)),
            ((4, 24, 256), (1, 2, 3, 4, 4)),
            ((70, 33, 160), (37, 37, 50, 69)),
            ((3, 5, 32), (0, 0)),
            ((3, 5, 32), ()),
            ((0, 5, 32), (0, 0)),
            ((3, 0, 32), (1, 3)),
            ((3, 5, 0), (1, 2)),
        ]:
            yield GroupedCase(x, w, mnk, ends, next(dtypes), "codes", True, next(activations))
        yield GroupedCase(x, w, (9, 7, 96), (4, 8), next(dtypes), "nan")
        yield GroupedCase(x, w, (9, 7, 96), (2, 9), next(dtypes), out_dtype=torch.float32, offset=1)


def _large_grouped() -> Iterator[GroupedCase]:
    dtypes = itertools.cycle(DTYPES)
    many = tuple(itertools.accumulate(index * 7 % 4 for index in range(40)))
    for x, w in [("float", "int4_zp"), ("float", "mxfp4"), ("int8", "int8"), ("fp8_block", "fp8_block")]:
        yield GroupedCase(x, w, (300, 150, 640), (1, 141, 141, 290), next(dtypes), bias=True)
        yield GroupedCase(x, w, (64, 20, 256), many, next(dtypes), "codes")


def _gpu_products() -> Iterator[ProductCase]:
    for name, dtype in itertools.product(("int8", "int8_tensor", "fp8", "fp8_tensor"), DTYPES):
        yield ProductCase(name, name, (150, 136, 640), dtype, bias=True)
    for w, m in itertools.product(("nf4_2x32_fp16", "int4_2x64_zp"), (5, 13, 70)):
        yield ProductCase("float", w, (m, 136, 672), torch.bfloat16)
    # With the first, every library kernel that a card has, for both 16-bit outputs.
    for dtype in (torch.bfloat16, torch.float16):
        for name, mnk in itertools.product(("int8", "fp8"), [(70, 136, 640), (17, 4104, 256)]):
            yield ProductCase(name, name, mnk, dtype, bias=True, activation="silu")
        for x, w in [("fp8_group", "fp8_block"), *((name, name) for name in ("nvfp4", "mxfp4", "mxfp8"))]:
            yield from (ProductCase(x, w, (259, 136, 672), dtype, values) for values in ("normal", "signed"))
        yield ProductCase("float", "int4_zp", (515, 136, 672), dtype, "signed", bias=True)
    for w, dtype in itertools.product(("int8", "nf4"), DTYPES):  # cuBLAS leaves these as sums.
        yield ProductCase("float", w, (515, 37, 1032), dtype, bias=True, activation="silu")
    dtypes = itertools.cycle(DTYPES)
    pairs = [
        (name, name) for name in ("int8", "int8_tensor", "fp8", "fp8_tensor", "fp8_e5m2", "mxfp8", "nvfp4")
    ]
    for x, w in [*pairs, ("fp8_group", "fp8_block")]:
        # Enough tiles to fill a large GPU. The odd width keeps CUTLASS from taking the second.
        for mnk in [(1300, 2560, 384), (1300, 2305, 128)]:
            yield ProductCase(x, w, mnk, next(dtypes), bias=True)
    for w in [*NAMED, "int4_1x7"]:
        yield ProductCase("float", w, (1300, 2560, 384), next(dtypes), bias=True)


GPU_PRODUCTS = unique(_gpu_products())  # Only worth their time on real hardware.
GPU_GROUPED = [
    GroupedCase(x, w, (700, 136, 640), ends, dtype, bias=True)
    for x, w in [("int8", "int8"), ("fp8", "fp8_tensor"), ("fp8_group", "fp8_block"), ("float", "int4_zp")]
    for dtype, ends in [(torch.bfloat16, (0, 1, 300, 300, 690)), (torch.float16, (0, 0))]
]
PRODUCTS, LARGE_PRODUCTS = (
    unique([*_products(), *_block_products(), *_bfloat_products()]),
    unique(_large_products()),
)
GROUPED, LARGE_GROUPED = unique(_grouped()), unique(_large_grouped())
BAD_OFFSETS = [
    GroupedCase(x, w, (9, 7, 128), ends, bias=True, activation="relu")
    for x, w in [("float", "int4_zp"), ("int8", "int8")]
    for ends in [(-1, 4), (5, 3, 9), (4, 10), (2, 2**31 - 1), (-(2**31), 9)]
]
