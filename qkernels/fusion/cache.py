"""Appends to transformers' DynamicCache without copying what it holds.

The layers' keys and values become the filled parts of one larger buffer. The first keys carry a note of that
buffer, which is taken by whoever appends first. So a copy of the cache, or one that was cropped or reordered,
moves to a buffer of its own, and no tensor that anyone holds ever changes.
"""

from __future__ import annotations

from operator import attrgetter, is_
from typing import Any

from torch import Tensor

_NOTE = "_qkernels_buffer"
_KEYS, _VALUES = attrgetter("keys"), attrgetter("values")


def with_room(layers: list[Any]) -> tuple[Tensor, int] | None:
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


def commit(layers: list[Any], buffer: Tensor, length: int) -> None:
    """Makes the buffer's first tokens the layers' keys and values."""
    filled = buffer.narrow(3, 0, length).unbind()
    keys, values = filled[::2], filled[1::2]
    for layer, own_keys, own_values in zip(layers, keys, values, strict=True):
        layer.keys, layer.values = own_keys, own_values
    keys[0].__dict__[_NOTE] = buffer, keys[1:], values
