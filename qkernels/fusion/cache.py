"""Appends to a layer of transformers' DynamicCache without copying what it holds.

The layer's keys and values become the filled parts of larger buffers. The keys carry a note of those buffers,
which is taken by whoever appends first. So a copy of the cache, or one that was cropped or reordered, moves
to buffers of its own, and no tensor that anyone holds ever changes.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

_NOTE = "_qkernels_buffers"


def make_room(layer: Any, x: Tensor, heads: int, dim: int) -> tuple[Tensor, Tensor, int]:
    """Buffers that hold the layer's keys and values and have room for x's, and how many tokens they hold."""
    keys = layer.keys
    batch, tokens, _ = x.shape
    note = None if keys is None else keys.__dict__.pop(_NOTE, None)
    if note is not None:
        key_buffer, value_buffer, values, held, room = note
        if values is layer.values and tokens <= room:
            return key_buffer, value_buffer, held
    held = layer.get_seq_length()
    size = (held + tokens) * 9 // 8 + 64
    buffers = [x.new_empty(batch, heads, size, dim) for _ in range(2)]
    for buffer, old in zip(buffers, (keys, layer.values) if held else (), strict=False):
        if old.shape != (batch, heads, held, dim) or old.dtype != x.dtype:
            raise ValueError("the cache is from another batch or model")
        buffer[:, :, :held] = old
    return buffers[0], buffers[1], held


def commit(layer: Any, key_buffer: Tensor, value_buffer: Tensor, length: int) -> None:
    """Makes the buffers' first tokens the layer's keys and values."""
    if not layer.is_initialized:
        layer.lazy_initialization(key_buffer, value_buffer)
    layer.keys = keys = key_buffer.narrow(2, 0, length)
    layer.values = values = value_buffer.narrow(2, 0, length)
    keys.__dict__[_NOTE] = key_buffer, value_buffer, values, length, key_buffer.shape[2] - length
