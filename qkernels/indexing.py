"""Selecting from and joining quantized tensors along their first dimension, on their parts alone.

Codes and scales are kept as they are, so nothing is rounded again, and only whole blocks can be moved. A
scale for the whole of that dimension is the exception: any selection shares it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import WHOLE_AXIS, Format
from qkernels.parts import BLOCK_PARTS, Parts, as_bytes, as_dtype, holds, is_batched, pack, unpack

Index = int | slice | Tensor


def first_dimension_index(index: Any, ndim: int) -> Index | None:
    """``index`` as an integer, a slice or a tensor, or None if it selects along another dimension."""
    if isinstance(index, tuple):
        rest = index[1:]
        ellipses = sum(item is ... for item in rest)
        whole = sum(isinstance(item, slice) and item == slice(None) for item in rest)
        if not index or index[0] is ... or ellipses + whole != len(rest) or whole >= ndim:
            return None
        index = index[0]
    if index is ...:
        return slice(None)
    if index is None or isinstance(index, bool):
        return None
    if isinstance(index, (int, slice, torch.SymInt)):
        return index  # type: ignore[return-value]
    if not isinstance(index, Tensor):
        if isinstance(index, (list, range)):
            index = torch.tensor(index) if len(index) else torch.empty(0, dtype=torch.int64)
        elif getattr(index, "ndim", 0) > 0:  # A NumPy array.
            index = torch.tensor(index.copy())
        else:
            return operator.index(index)
    if index.dtype not in (torch.int64, torch.int32, torch.bool):
        raise IndexError(
            f"QTensor: an index is {index.dtype}; it must be torch.int64, torch.int32 or torch.bool"
        )
    return None if index.dtype == torch.bool and index.dim() != 1 else index


def _first_axis(format: Format, shape: Sequence[int]) -> tuple[int, int, int]:
    """The axis of the matrix that the first dimension runs along, its block size, and its steps per entry."""
    if len(shape) == 1:
        return 1, format.block[1], 1
    return 0, format.block[0], math.prod(shape[1:-1])


def _take(part: Tensor, index: Any) -> Tensor:
    return as_dtype(as_bytes(part)[index], part.dtype)


def _whole_blocks(index: Index, format: Format, shape: Sequence[int]) -> slice:
    """The blocks that ``index`` selects, where a block spans several entries."""
    axis, block, stride = _first_axis(format, shape)
    if isinstance(index, Tensor):
        if index.numel() == 0:
            return slice(0, 0)
    else:
        chosen = range(shape[0])[index]
        chosen = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        if len(chosen) == 0:
            return slice(0, 0)
        start, stop = chosen[0] * stride, (chosen[-1] + 1) * stride
        is_run = len(chosen) == 1 or chosen.step == 1
        if is_run and start % block == 0 and (stop % block == 0 or stop == shape[0] * stride):
            return slice(start // block, (stop + block - 1) // block)
    what = "a tensor of indices" if isinstance(index, Tensor) else f"the index {index}"
    raise ValueError(
        f"QTensor: {what} cuts a block: "
        f"{format} of shape {tuple(shape)} has blocks of {block} {'columns' if axis else 'rows'}. "
        "Slice at their edges, or dequantize() first"
    )


def select(parts: Parts, format: Format, shape: Sequence[int], index: Index) -> tuple[Parts, tuple[int, ...]]:
    """The parts and shape of ``q[index]``. They are views where torch's own indexing gives views."""
    if len(shape) == 0:
        raise IndexError("QTensor: a tensor of shape () cannot be indexed")
    if is_batched(parts) and isinstance(index, Tensor) and index.dim() > 1:
        raise ValueError(
            f"QTensor: the indices have shape {tuple(index.shape)}; a batched tensor takes a flat list"
        )
    if len(shape) == 1 and format.bits < 8:
        codes = unpack(parts[0], format, shape)[index]
        data, new_shape = pack(codes, format), tuple(codes.shape)
    else:
        data = _take(parts[0], index)
        new_shape = tuple(data.shape) if len(shape) == 1 else (*data.shape[:-1], shape[-1])
    if is_batched(parts):
        return (data, *(_take(part, index) for part in parts[1:])), new_shape
    if len(shape) == 1 and len(new_shape) > 1:
        raise ValueError(f"QTensor: the indices have shape {new_shape}; a single row takes a flat list")

    axis, block, stride = _first_axis(format, shape)

    def blocks_of(part: Tensor) -> Tensor:
        part = part.transpose(0, axis)
        if stride % block:
            part = part[_whole_blocks(index, format, shape)]
        else:
            part = _take(part.unflatten(0, (shape[0], stride // block)), index).flatten(0, -2)
        return part.transpose(0, axis)

    rest = [
        blocks_of(part) if name in BLOCK_PARTS and block != WHOLE_AXIS else part
        for name, part in zip(format.parts[1:], parts[1:], strict=True)
    ]
    return (data, *rest), new_shape


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return as_dtype(torch.cat([as_bytes(part) for part in parts], dim), parts[0].dtype)


def _shared(name: str, parts: Sequence[Tensor]) -> Tensor:
    """The part that covers the whole of the first dimension, which must be the same in every tensor."""
    first = as_bytes(parts[0])
    message = f"cat: the tensors differ in {name}, which all their rows must share; quantize them together"
    for part in parts[1:]:
        if part is not parts[0]:
            other = as_bytes(part).reshape(first.shape)
            if not holds(((first == other) | (first.isnan() & other.isnan())).all(), message):
                raise ValueError(message)
    return parts[0].clone()


def join(
    tensors: Sequence[Parts], format: Format, shapes: Sequence[Sequence[int]]
) -> tuple[Parts, tuple[int, ...]]:
    """The parts and shape of tensors joined end to end. They must agree in all but their first size."""
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    if is_batched(tensors[0]):
        return tuple(_cat(same) for same in zip(*tensors, strict=True)), shape

    # An empty tensor has no say in a shared scale, nor does it end the tensor before it.
    kept = [index for index in range(len(shapes)) if shapes[index][0] > 0] or [0]
    tensors, shapes = [tensors[index] for index in kept], [shapes[index] for index in kept]
    axis, block, stride = _first_axis(format, shape)
    for other in shapes[:-1]:
        if block != WHOLE_AXIS and other[0] * stride % block:
            raise ValueError(
                f"cat: a tensor of shape {tuple(other)} ends inside a block, and only the last may: "
                f"{format} has blocks of {block} {'columns' if axis else 'rows'}"
            )
    data, *others = zip(*tensors, strict=True)
    rest = [
        _cat(same, axis) if name in BLOCK_PARTS and block != WHOLE_AXIS else _shared(name, same)
        for name, same in zip(format.parts[1:], others, strict=True)
    ]
    if axis and format.bits < 8:
        codes = [unpack(part, format, other) for part, other in zip(data, shapes, strict=True)]
        return (pack(torch.cat(codes), format), *rest), shape
    return (_cat(data), *rest), shape
