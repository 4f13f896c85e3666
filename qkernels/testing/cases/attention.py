"""Cases for attention."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from qkernels.qtensor import QTensor
from qkernels.testing.cases.formats import FORMATS
from qkernels.testing.cases.inputs import DTYPES, Case, Inputs, Shape, sample, stored, unique

MASKS = (None, "bool", "float", "padding", "least")


@dataclasses.dataclass(frozen=True)
class AttentionCase(Case):
    """Arguments of ``qk.attention``. `k` and `v` are formats, or "float".

    `sizes` are the batch, heads, heads of keys, queries and keys, and `dims` the columns of k and v. `values`
    is as in :func:`stored`, or "steep" for scores that differ by hundreds.
    """

    k: str
    v: str
    sizes: Shape
    dims: Shape
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    mask: str | None = None
    causal: bool = False

    def draw(self, generator: Generator) -> Inputs:
        batch, heads, kv_heads, queries, keys = self.sizes

        def tokens(format: str, cols: int) -> Tensor | QTensor:
            shape = batch, kv_heads, keys, cols
            if format == "float":
                return sample(shape, self.dtype, "normal", generator) / 4
            return stored(FORMATS[format], shape, self.dtype, self.values, generator)

        return {
            "q": sample((batch, heads, queries, self.dims[0]), self.dtype, "normal", generator),
            "k": tokens(self.k, self.dims[0]),
            "v": tokens(self.v, self.dims[1]),
            "mask": self._mask(generator),
            "causal": self.causal,
            "scale": -9.0 if self.values == "steep" else None,
        }

    def _mask(self, generator: Generator) -> Tensor | None:
        batch, heads, _, queries, keys = self.sizes
        if self.mask is None:
            return None
        if self.mask == "padding":  # It hides whole tiles of keys, and from the last entry all of them.
            return torch.arange(keys) >= keys * torch.linspace(0.6, 1, batch).view(-1, 1, 1, 1)
        if self.mask == "float":
            added = torch.randn(1, heads, 1, keys, generator=generator)
            return added.masked_fill(added < -1, -math.inf).to(self.dtype)
        seen = torch.rand(batch, 1, queries, keys, generator=generator) < 0.6
        if self.mask == "bool":
            return seen
        return torch.zeros(seen.shape, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)


def _attention() -> Iterator[AttentionCase]:
    dtypes, masks = itertools.cycle(DTYPES), itertools.cycle(MASKS)
    causal = itertools.cycle([False, False, True, False, True, False, True])

    def case(
        k: str, v: str, sizes: Shape, dims: Shape, values: str = "normal", offset: int = 0
    ) -> AttentionCase:
        return AttentionCase(
            k, v, sizes, dims, next(dtypes), values, next(masks), next(causal), offset=offset
        )

    few, many = (2, 4, 2, 1, 37), (1, 2, 1, 11, 21)
    dims = itertools.cycle([(64, 64), (20, 37), (32, 128)])
    for name, sizes in zip(FORMATS, itertools.cycle([few, few, many, few]), strict=False):
        yield case(name, name, sizes, next(dims))
    for name in ("float", "int8", "fp8", "int4_group", "int4_zp"):
        # Each size of a group of queries, and both sides of every kernel's run of keys.
        for heads, queries, keys in [
            (1, 1, 128),
            (2, 1, 129),
            (3, 1, 300),
            (7, 1, 17),
            (4, 4, 65),
            (1, 17, 130),
        ]:
            yield case(name, name, (2, heads, 1, queries, keys), (64, 64))
        yield case(name, name, (1, 6, 2, 33, 9), (96, 32))
        for sizes in (few, many):
            yield case(name, name, sizes, (128, 128), offset=1)
            yield case(name, name, (*sizes[:4], 150), (32, 32), "steep")
            for values in ("signed", "nan") if name != "float" else ():
                yield AttentionCase(name, name, sizes, (64, 64), next(dtypes), values)
    for k, v in [("int8", "int4_group"), ("float", "fp8"), ("nf4", "float")]:
        yield from (case(k, v, sizes, (64, 48)) for sizes in (few, many))
    for name in ("float", "int8"):
        yield case(name, name, (1, 2, 1, 1, 5), (264, 300))
        for sizes, dim in [(few, (0, 8)), (many, (0, 8)), (few, (8, 0)), (few, (1, 1))]:
            yield case(name, name, sizes, dim)
        for sizes in [(2, 2, 1, 1, 0), (1, 2, 1, 20, 0), (0, 2, 1, 1, 3), (1, 2, 1, 0, 3), (1, 1, 1, 1, 1)]:
            yield case(name, name, sizes, (16, 16))


ATTENTION = unique(_attention())
LARGE_ATTENTION = [
    AttentionCase("int8", "int8", (1, 8, 2, 1, 1100), (128, 128), torch.bfloat16),
    AttentionCase("int4_group", "int4_group", (2, 3, 1, 2, 700), (64, 64), mask="padding", causal=True),
    AttentionCase("fp8", "fp8", (1, 3, 1, 110, 200), (32, 32), torch.float16, causal=True),
    AttentionCase("float", "float", (2, 2, 2, 100, 140), (16, 24), mask="bool"),
]
