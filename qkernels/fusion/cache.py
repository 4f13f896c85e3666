"""Where a fused step puts its token: in a quantized cache's pages, or in transformers' DynamicCache.

A DynamicCache is appended to without copying what it holds. The layers' keys and values become the filled
parts of one larger buffer. The first keys carry a note of that buffer, which is taken by whoever appends
first. So a copy of the cache, or one that was cropped or reordered, moves to a buffer of its own, and no
tensor that anyone holds ever changes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor

from qkernels.cache import PagedLayer

_NOTE = "_qkernels_buffer"
_KEYS, _VALUES = attrgetter("keys"), attrgetter("values")
_KIND = attrgetter("length", "window", "format", "dims")


class Room(NamedTuple):
    """A cache as the step's operator takes it, and what to call once that has written the token."""

    tensors: list[Tensor]
    format: str | None
    held: int
    commit: Callable[[], None]


def float_room(layers: list[Any]) -> Room | None:
    if (found := _with_room(layers)) is None:
        return None
    buffer, held = found
    return Room([buffer], None, held, partial(_commit, layers, buffer, held + 1))


def paged_room(layers: list[Any]) -> Room | None:
    """None unless all the layers are alike, and still see their first token."""
    first, pages = layers[0], []
    if not isinstance(first, PagedLayer) or not first.length or first.first_seen():
        return None
    kind, count = (type(first), _KIND(first)), len(first.pages) + (first.length == first.limit)
    for layer in layers:
        if type(layer) is not kind[0] or _KIND(layer) != kind[1]:
            return None
        layer.reserve(1)
        if len(layer.pages) != count:
            return None
        pages += layer.pages
    return Room(pages, first.format.key, first.length, partial(_advance, layers))


def _advance(layers: list[PagedLayer]) -> None:
    for layer in layers:
        layer.advance(1)


def _with_room(layers: list[Any]) -> tuple[Tensor, int] | None:
    """A buffer of each layer's keys and then its values, with room for a token, and how many it holds.

    None unless they all have one shape and dtype.
    """
    keys, values = list(map(_KEYS, layers)), list(map(_VALUES, layers))
    first = keys[0]
    if type(first) is not Tensor or first.dim() != 4:
        return None
    batch, heads, held, dim = first.shape
    buffer, later_keys, all_values = first.__dict__.pop(_NOTE, (None, (), ()))
    if (
        len(all_values) == len(values)
        and held < buffer.shape[3]
        and all(map(is_, keys[1:] + values, later_keys + all_values))
    ):
        return buffer, held
    kind = Tensor, first.shape, first.dtype, first.device
    if any(t is None or (type(t), t.shape, t.dtype, t.device) != kind for t in keys + values):
        return None
    buffer = first.new_empty(2 * len(layers), batch, heads, held * 9 // 8 + 64, dim)
    for filled, old in zip(
        buffer[:, :, :, :held], (t for pair in zip(keys, values, strict=True) for t in pair), strict=True
    ):
        filled.copy_(old)
    return buffer, held


def _commit(layers: list[Any], buffer: Tensor, length: int) -> None:
    """Makes the buffer's first tokens the layers' keys and values."""
    filled = buffer.narrow(3, 0, length).unbind()
    keys, values = filled[::2], filled[1::2]
    for layer, own_keys, own_values in zip(layers, keys, values, strict=True):
        layer.keys, layer.values = own_keys, own_values
    keys[0].__dict__[_NOTE] = buffer, keys[1:], values
