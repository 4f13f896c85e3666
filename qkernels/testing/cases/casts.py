"""Cases for the casts in both directions, and for Hadamard rotations."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Generator

from qkernels.testing.cases.formats import FORMATS
from qkernels.testing.cases.inputs import (
    DTYPES,
    SCALES,
    VALUES,
    Case,
    Inputs,
    Shape,
    given_parts,
    sample,
    stored,
    unique,
)

SIZES = [2**power for power in range(9)]  # Of rotations.


@dataclasses.dataclass(frozen=True)
class CastCase(Case):
    """Arguments of quantize; if `fakes`, also of fake_quantize."""

    format: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    scale: str | None = None
    smooth: bool = False
    rotate: int | None = None
    batched: bool = False

    @property
    def fakes(self) -> bool:
        return not (self.smooth or self.rotate or self.batched)

    def draw(self, generator: Generator) -> Inputs:
        format = FORMATS[self.format]
        inputs: Inputs = {"x": sample(self.shape, self.dtype, self.values, generator), "format": format}
        inputs |= given_parts(self.scale, format, self.shape, generator, self.batched)
        if self.smooth:
            inputs["smooth"] = 0.1 + 3 * torch.rand(self.shape[-1], generator=generator)
        return inputs | {name: getattr(self, name) for name in ("rotate", "batched") if getattr(self, name)}


@dataclasses.dataclass(frozen=True)
class HadamardCase(Case):
    """Arguments of hadamard."""

    size: int
    shape: Shape
    dtype: torch.dtype = torch.float32
    values: str = "normal"

    def draw(self, generator: Generator) -> Inputs:
        return {"x": sample(self.shape, self.dtype, self.values, generator), "size": self.size}


@dataclasses.dataclass(frozen=True)
class StoredCase(Case):
    """Arguments of dequantize that no cast would make. `values` is a kind that `stored` takes."""

    format: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    values: str = "signed"

    def draw(self, generator: Generator) -> Inputs:
        q = stored(FORMATS[self.format], self.shape, torch.float32, self.values, generator)
        return {"q": q, "dtype": self.dtype}


@dataclasses.dataclass(frozen=True)
class EmbeddingCase(Case):
    """Arguments of embedding: a table of `shape`, and ids of the shape `ids`. `bad` puts some outside it."""

    format: str
    shape: Shape
    ids: Shape
    dtype: torch.dtype = torch.float32
    values: str = "codes"
    int32: bool = False
    bad: bool = False
    out_dtype: torch.dtype | None = None

    def draw(self, generator: Generator) -> Inputs:
        rows, dtype = self.shape[0], torch.int32 if self.int32 else torch.int64
        ids = torch.randint(max(rows, 1), self.ids, generator=generator, dtype=dtype)
        ids.view(-1)[-1:] = rows - 1
        if self.bad:
            limits = torch.iinfo(dtype)
            # The last would be row 0 if it were cut to 32 bits.
            outside = [-1, rows, limits.min, limits.max, rows + 1 if self.int32 else 2**32]
            ids.view(-1)[:10:2] = torch.tensor(outside)
        w = stored(FORMATS[self.format], self.shape, self.dtype, self.values, generator)
        return {"ids": ids, "w": w, "out_dtype": self.out_dtype}


@dataclasses.dataclass(frozen=True)
class AdapterCase(Case):
    """Values and each row's largest magnitude, for a function of :mod:`qkernels.compat`."""

    function: str
    shape: Shape
    dtype: torch.dtype = torch.float32

    def draw(self, generator: Generator) -> Inputs:
        x = sample(self.shape, self.dtype, "normal", generator)
        return {"x": x, "amax": x.abs().amax(1)}


def _casts() -> Iterator[CastCase]:
    # Cycles of coprime lengths: across the formats, every dtype meets every shape and kind of value.
    dtypes = itertools.cycle(DTYPES)
    shapes = itertools.cycle([(3, 256), (5, 67), (2, 3, 96), (7, 130), (4, 33)])
    for name in FORMATS:
        yield from (CastCase(name, (4, 384), dtype) for dtype in DTYPES)
        for shape in [(1, 1), (37,), (3, 31), (2, 2, 129), (131, 9), (0, 64), (3, 0), (2, 0, 5)]:
            yield CastCase(name, shape, next(dtypes))
        for values in VALUES[1:]:
            yield CastCase(name, next(shapes), next(dtypes), values)
        yield CastCase(name, (3, 160), torch.float32, "subnormal")
        for scale in SCALES:
            yield CastCase(name, next(shapes), next(dtypes), scale=scale)
        for values, scale in [("ties", "number"), ("nan", "one"), ("inf", "each"), ("bits", "broken")]:
            yield CastCase(name, next(shapes), next(dtypes), values, scale)
        yield CastCase(name, (0, 32), scale="one")
        yield CastCase(name, next(shapes), next(dtypes), smooth=True)
        yield CastCase(name, (2, 256), next(dtypes), "huge", scale="one", smooth=True, offset=3)
        yield CastCase(name, (3, 128), next(dtypes), offset=1)
    for name, format in FORMATS.items():
        if format.scale in ("fp16", "bf16"):
            yield CastCase(name, (63, 96), values="graded")
            yield CastCase(name, (14, 256), values="graded", scale="edges")
        if format.zero_point:
            yield from (CastCase(name, shape, next(dtypes), "one_signed") for shape in [(12, 256), (2, 67)])
            for scale in ("each_scale", "each_zero_point"):
                yield CastCase(name, next(shapes), next(dtypes), "ties", scale)
            yield CastCase(name, (6, 256), next(dtypes), "nan", "each")


def _large_casts() -> Iterator[CastCase]:
    dtypes = itertools.cycle(DTYPES)
    for name in FORMATS:
        yield CastCase(name, (2, 70_003), next(dtypes))
        yield CastCase(name, (261, 640), next(dtypes), "nan" if name in ("int8", "fp8_block") else "normal")
    names = ["int8", "fp8_tensor", "fp8_block", "int4", "mxfp6", "nvfp4", "int8_columns", "int4_1x7"]
    for name in [*names, "int4_zp", "int8_rows_zp", "int8_tensor_fp16_zp", "int3_1x32_bf16"]:
        yield CastCase(name, (1, 131_072), next(dtypes), smooth=True)
        yield CastCase(name, (3, 70_001), next(dtypes), "nan", scale="each")
        yield CastCase(name, (9, 8200), next(dtypes), "inf", offset=1)
        yield CastCase(name, (65_537, 2), next(dtypes))


def _rotated_casts() -> Iterator[CastCase]:
    dtypes, sizes = itertools.cycle(DTYPES), itertools.cycle([32, 2, 128, 8, 256, 16, 4, 64])
    for name in FORMATS:
        size = next(sizes)
        yield CastCase(name, (5, 512), next(dtypes), rotate=32)
        yield CastCase(name, (3, 3 * size), next(dtypes), smooth=True, rotate=size)
    # Blocks that are larger than the rotation, smaller than it, and out of step with it.
    for name, size in itertools.product(["int8", "int4_zp", "nvfp4", "int4_1x7"], SIZES):
        yield CastCase(name, (2, 2, 5 * size), next(dtypes), rotate=size)
    for name in ("int8", "fp8_tensor", "fp8_block", "mxfp4", "nvfp4", "int4_zp", "int7_3x5_bf16_zp"):
        for values in ("nan", "inf", "huge", "subnormal", "zeros"):
            yield CastCase(name, (3, 256), next(dtypes), values, rotate=next(sizes))
        for values, scale in [("normal", "one"), ("nan", "each")]:
            yield CastCase(name, (3, 256), next(dtypes), values, scale, rotate=next(sizes))
        yield CastCase(name, (3, 256), next(dtypes), rotate=next(sizes), offset=1)
        yield from (CastCase(name, shape, rotate=32) for shape in [(0, 64), (3, 0)])


def _large_rotated_casts() -> Iterator[CastCase]:
    dtypes = itertools.cycle(DTYPES)
    for name in ("int8", "fp8_tensor", "fp8_block", "nvfp4", "int4_zp", "int4_1x7", "int8_columns"):
        yield CastCase(name, (2, 70_144), next(dtypes), smooth=True, rotate=256)
        yield CastCase(name, (261, 672), next(dtypes), rotate=32)


def _batched_casts() -> Iterator[CastCase]:
    dtypes = itertools.cycle(DTYPES)
    yield from (CastCase(name, (3, 5, 67), next(dtypes), batched=True) for name in FORMATS)
    for name in ("int8", "fp8_tensor", "int4_zp", "nvfp4", "mxfp4", "e4m3_2rows", "int5_4x32_fp16_zp"):
        for shape in [(1, 4, 128), (2, 8, 64), (0, 4, 32), (2, 0, 32), (2, 3, 0)]:
            yield CastCase(name, shape, next(dtypes), batched=True)
        yield CastCase(name, (3, 4, 64), next(dtypes), "nan", batched=True)
        for scale in ("number", "each"):
            yield CastCase(name, (3, 5, 160), next(dtypes), scale=scale, batched=True)
        yield CastCase(name, (2, 3, 96), next(dtypes), smooth=True, rotate=32, batched=True)


def _hadamards() -> Iterator[HadamardCase]:
    dtypes, kinds = itertools.cycle(DTYPES), itertools.cycle(VALUES[1:])
    for size in SIZES:
        yield from (HadamardCase(size, (3, 512), dtype) for dtype in DTYPES)
        for shape in [(size,), (2, 3, 7 * size), (0, size), (2, 0)]:
            yield HadamardCase(size, shape, next(dtypes))
        yield from (HadamardCase(size, (5, 3 * size), next(dtypes), next(kinds)) for _ in range(4))
        yield HadamardCase(size, (3, 256), next(dtypes), offset=1)


def _stored() -> Iterator[StoredCase]:
    dtypes = itertools.cycle(DTYPES)
    for name in FORMATS:
        yield StoredCase(name, (9, 384), next(dtypes))
        yield StoredCase(name, (7, 67), next(dtypes), offset=1)
        yield from (StoredCase(name, shape, next(dtypes), "bits") for shape in [(33, 197), (17, 256)])


def _embeddings() -> Iterator[EmbeddingCase]:
    dtypes = itertools.cycle(DTYPES)
    for name in FORMATS:
        yield EmbeddingCase(name, (11, 256), (2, 7), next(dtypes))
        yield EmbeddingCase(name, (135, 67), (9,), next(dtypes), "signed", int32=True, offset=1)
    for name in ("int8", "int4_zp", "nvfp4", "fp8_block"):
        for shape, ids in [((5, 32), ()), ((5, 32), (0,)), ((0, 32), (2, 0)), ((5, 0), (3,)), ((1, 1), (4,))]:
            yield EmbeddingCase(name, shape, ids, next(dtypes))
        yield from (EmbeddingCase(name, (6, 130), (8,), values="nan", out_dtype=dtype) for dtype in DTYPES)
        yield EmbeddingCase(name, (300, 1056), (3, 67), next(dtypes))


CASTS, LARGE_CASTS = unique(_casts()), unique(_large_casts())
ROTATED_CASTS, LARGE_ROTATED_CASTS = unique(_rotated_casts()), unique(_large_rotated_casts())
BATCHED_CASTS = unique(_batched_casts())
HADAMARDS = unique(_hadamards())
LARGE_HADAMARDS = [
    HadamardCase(size, (67, 4099 // size * size), dtype)
    for size, dtype in zip(SIZES, DTYPES * 3, strict=True)
]
STORED, EMBEDDINGS = unique(_stored()), unique(_embeddings())
BAD_IDS = [
    EmbeddingCase(name, (rows, 130), (12,), dtype, int32=int32, bad=True)
    for name, dtype in zip(("int8", "int4_zp", "fp8_block"), DTYPES, strict=True)
    for rows, int32 in [(7, False), (7, True), (0, False)]
]
