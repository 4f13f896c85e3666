"""What all cases are made of: seeded values, given scales, and their placement on a device."""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor
from torch.utils import _pytree as pytree

from qkernels import reference
from qkernels.formats import ELEMENTS, FLOAT_DTYPES, Format
from qkernels.qtensor import QTensor, matrix_shape

Shape = tuple[int, ...]
Inputs = dict[str, Any]
T = TypeVar("T")

DTYPES = FLOAT_DTYPES
INTEGERS_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

VALUES = ("normal", "ties", "zeros", "subnormal", "huge", "finite_bits", "bits", "nan", "inf")
SCALES = ("number", "one", "each", "broken")


def random_bits(shape: Shape, dtype: torch.dtype, generator: Generator) -> Tensor:
    size = torch.empty(0, dtype=dtype).element_size()
    count = math.prod(shape)
    data = torch.randint(0, 256, (max(count, 1) * size,), dtype=torch.uint8, generator=generator)
    return data.view(dtype)[:count].view(shape)


def sample(shape: Shape, dtype: torch.dtype, values: str, generator: Generator) -> Tensor:
    """A tensor of one of the kinds in VALUES, or "one_signed" or "graded", whose rows differ."""
    count, limits = math.prod(shape), torch.finfo(dtype)
    if values in ("bits", "finite_bits"):
        x = random_bits(shape, dtype, generator)
        return x if values == "bits" else x.nan_to_num()
    x = torch.randn(count, generator=generator)
    chance = torch.rand(count, generator=generator)
    if values == "ties":
        # Few mantissa bits: under a power-of-two scale many fall halfway between two elements.
        x = (x * 8).round() * 2.0 ** (chance * 8 - 5).floor()
    elif values == "zeros":
        x = x * (torch.arange(count) > 0.8 * count)  # Of both signs.
    elif values == "subnormal":
        x = x * limits.tiny * 2.0 ** -(torch.arange(count) // 29 % 24)
    elif values == "huge":
        x = (x * (limits.max / 2)).clamp(-limits.max, limits.max)
    elif values == "one_signed":
        # Every third pair of rows is also far from zero.
        pair = torch.arange(count) // max(2 * shape[-1], 1)
        x = (x.abs() + 20 * (pair % 3 == 2)) * (1 - 2 * (pair % 2))
    elif values == "graded":
        # From rows whose scale is far below float16's range to rows whose scale is far above it.
        x = x * 2.0 ** torch.linspace(-30, 32, count // shape[-1]).repeat_interleave(shape[-1])
    else:
        # Neighbouring blocks differ in size, so that taking another's scale shows.
        x = x * 1.7 ** (torch.arange(count) // 13 * 5 % 7 - 3)
    if values in ("nan", "inf") and count:
        x[count // 3] = float(values)
        x[-1] = -float(values)
    return x.to(dtype).view(shape)


def stored(
    format: Format, shape: Shape, dtype: torch.dtype, values: str, generator: Generator, batched: bool = False
) -> QTensor:
    """A quantized tensor. Beyond what a cast makes, `values` may be:

    - "codes": every finite code is as likely as any other;
    - "least": every int8 code is -128;
    - "signed": such codes, scales of both signs and zero, and zero points from all of int8;
    - "bits": any bytes at all;
    - "nan": a cast of values whose last is NaN.
    """
    q = reference.quantize(operand_values(shape, dtype, values, generator), format, batched=batched)
    if values == "least":
        q.data.fill_(-128)
    if values in ("codes", "signed", "bits"):
        codes = random_bits(q.data.shape, q.data.dtype, generator)
        finite = codes.is_floating_point() and values != "bits"
        q.data.copy_(codes.float().nan_to_num(0, 0, 0) if finite else codes)
    if values == "signed" and q.scale.is_floating_point():
        signs = torch.tensor([-1.0, 1.0, 0.0, -1.0, 1.0, -1.0, -0.0])
        q.scale.copy_(q.scale.float() * signs[torch.arange(q.scale.numel()) % 7].view(q.scale.shape))
    if values == "bits":
        q.scale.copy_(random_bits(q.scale.shape, q.scale.dtype, generator))
    if values in ("signed", "bits") and q.zero_point is not None:
        q.zero_point.copy_(_any_zero_points(q.zero_point.shape, generator))
    return q


def operand_values(shape: Shape, dtype: torch.dtype, values: str, generator: Generator) -> Tensor:
    x = (sample(shape, torch.float32, "normal", generator) / 4).to(dtype)
    if values == "nan":
        x.view(-1)[-1] = math.nan
    return x


def _any_zero_points(shape: Shape, generator: Generator) -> Tensor:
    zero_points = random_bits(shape, torch.int8, generator)
    _overwrite(zero_points.view(-1), [-128, 127])
    return zero_points


def _overwrite(entries: Tensor, values: list[Any]) -> None:
    entries[: len(values)] = torch.tensor(values[: len(entries)], dtype=entries.dtype)


def place(value: Any, device: str, offset: int = 0) -> Any:
    """A contiguous copy of a tensor or QTensor on `device`, `offset` elements past an aligned address."""

    def moved(tensor: Tensor) -> Tensor:
        buffer = torch.empty(tensor.numel() + offset, dtype=tensor.dtype, device=device)
        return buffer[offset:].view(tensor.shape).copy_(tensor)

    return pytree.tree_map_only(Tensor, moved, value)


def on_threads(function: Callable[..., T], count: int = 3) -> Callable[..., T]:
    """`function` on that many of torch's threads. Only kernels need them; the reference would crawl."""

    def call(*arguments: Any, **keywords: Any) -> T:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            return function(*arguments, **keywords)
        finally:
            torch.set_num_threads(before)

    return call


# Beside the ties and ends of float16, then of bfloat16.
_EDGE_SCALES = [
    65519.996,
    65520,
    2.0**-25,
    1.5 * 2.0**-24,
    2.0**-14 - 2.0**-25,
    1 + 2.0**-11,
    1 + 3 * 2.0**-11,
]
_EDGE_SCALES += [3.3961773e38, 3.3961775e38, 2.0**-134, 1.5 * 2.0**-133, 1 + 2.0**-8, 1 + 3 * 2.0**-8]


def _given_scale(kind: str, format: Format, blocks: Shape, generator: Generator) -> Tensor | float:
    typical = 4 / (2 if (format.element, format.scale) == ("int8", "e8m0") else ELEMENTS[format.element].max)
    if format.scale == "e4m3":
        typical /= 448
    if kind == "number":
        return 2.0 ** round(math.log2(typical))
    one = kind in ("one", "each_zero_point") or format.scale == "e4m3"
    scale = typical * 4 ** (2 * torch.rand((1,) if one else blocks, generator=generator) - 1)
    broken = [0.0, math.nan, -1.0, math.inf, 1e-45, 3e38]
    if format.scale == "e8m0":
        scale, broken = (scale.log2() + 127).to(torch.uint8), [255, 0, 254]
    if kind == "broken":
        _overwrite(scale.view(-1)[::2], broken)
    elif kind == "edges":
        _overwrite(scale.view(-1), _EDGE_SCALES)
    return scale


def _given_zero_point(kind: str, format: Format, blocks: Shape, generator: Generator) -> Tensor | int:
    if kind == "broken":
        return _any_zero_points(blocks, generator)
    half = 2 ** (format.bits - 1)
    if kind in ("number", "each_scale"):
        return int(torch.randint(-half, half, (), generator=generator))
    return torch.randint(-half, half, (1,) if kind == "one" else blocks, generator=generator).to(torch.int8)


def given_parts(
    kind: str | None, format: Format, shape: Shape, generator: Generator, batched: bool = False
) -> Inputs:
    """The `scale` argument and, where it needs one, `zero_point`. They saturate some "normal" values.

    `kind` is None or in SCALES; "edges", which are hard to round to 16 bits; or "each_scale" or
    "each_zero_point", where the other part is one for all blocks.
    """
    if kind is None:
        return {"scale": None}
    blocks = (
        (shape[0], *format.scale_shape(*shape[1:])) if batched else format.scale_shape(*matrix_shape(shape))
    )
    parts: Inputs = {"scale": _given_scale(kind, format, blocks, generator)}
    if format.zero_point:
        parts["zero_point"] = _given_zero_point(kind, format, blocks, generator)
    return parts


@dataclasses.dataclass(frozen=True)
class Case:
    """`offset` is how many elements each tensor lies past an aligned address."""

    offset: int = dataclasses.field(default=0, kw_only=True)

    def draw(self, generator: Generator) -> Inputs:
        raise NotImplementedError

    def __str__(self) -> str:
        parts = []
        for field in sorted(dataclasses.fields(self), key=lambda field: field.name == "offset"):
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if isinstance(value, tuple):
                parts.append("x".join(map(str, value)))
            elif isinstance(value, bool):
                parts.append(field.name)
            elif field.default is dataclasses.MISSING or field.name in ("dtype", "values", "activation"):
                parts.append(str(value))
            else:
                parts.append(f"{field.name}={value}")
        return "-".join(parts).replace("torch.", "")

    def inputs(self, device: str = "cpu") -> Inputs:
        return {name: place(value, device, self.offset) for name, value in _drawn(self).items()}


@functools.lru_cache(maxsize=1)
def _drawn(case: Case) -> Inputs:
    return case.draw(torch.Generator().manual_seed(zlib.crc32(str(case).encode())))


def unique(cases: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(cases))
