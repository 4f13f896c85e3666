"""The tensors that hold a quantized value: their shapes and dtypes, and the packing of codes into bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from qkernels.formats import ELEMENTS, WHOLE_AXIS, Format

# In the order of `Format.parts`. The codes always come first, and the scales second.
Parts = tuple[Tensor, ...]

PART_NAMES = ("data", "scale", "global_scale", "zero_point")
BLOCK_PARTS = ("scale", "zero_point")  # Those with an entry for each block.


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A tensor's shape seen as ``[rows, K]``."""
    return math.prod(shape[:-1]), shape[-1] if len(shape) else 1


def part_layouts(
    format: Format, shape: Sequence[int], batched: bool = False
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each part of a quantized tensor."""
    batch = tuple(shape[:1]) if batched else ()
    rows, cols = matrix_shape(shape[len(batch) :])
    blocks = (*batch, *format.scale_shape(rows, cols))
    layouts = {
        "data": ((*shape[:-1], format.row_bytes(cols)) if format.bits < 8 else (*shape,), format.data_dtype),
        "scale": (blocks, format.scale_dtype),
        "global_scale": (batch, torch.float32),
        "zero_point": (blocks, torch.int8),
    }
    return {name: layouts[name] for name in format.parts}


def is_batched(parts: Sequence[Tensor]) -> bool:
    return parts[1].dim() == 3


def shares_no_scale(format: Format, shape: Sequence[int]) -> bool:
    """Whether no scale of an ``[E, N, K]`` tensor spans two matrices, so that batching changes no bit."""
    block_rows = format.block[0]
    has_own_blocks = block_rows != WHOLE_AXIS and shape[1] % block_rows == 0
    return (has_own_blocks and "global_scale" not in format.parts) or shape[0] == 1


def check_dtype(name: str, tensor: object, dtype: torch.dtype, format: Format) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        found = tensor.dtype if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise TypeError(f"{name} is {found}; {format} stores it as {dtype}")


def typed_parts(given: dict[str, Any], format: Format) -> dict[str, Tensor]:
    """The parts that the format has, which must be all of those given, in their dtypes and on one device."""
    layouts = part_layouts(format, ())
    for name, part in given.items():
        if name not in ("data", "scale") and (part is None) == (name in layouts):
            raise ValueError(f"QTensor: {format} {'needs a' if part is None else 'has no'} {name}")
        if name in layouts:
            check_dtype(f"QTensor: {name}", part, layouts[name][1], format)
            if part.device != given["data"].device:
                raise ValueError(f"QTensor: data is on {given['data'].device} but {name} is on {part.device}")
    return {name: given[name] for name in layouts}


def has_batch_shapes(given: dict[str, Any], format: Format, shape: Sequence[int]) -> bool:
    scale, global_scale = given["scale"], given["global_scale"]
    return (
        len(shape) == 3
        and isinstance(scale, Tensor)
        and tuple(scale.shape) == part_layouts(format, shape, True)["scale"][0]
        and (not isinstance(global_scale, Tensor) or global_scale.numel() == shape[0])
    )


def shaped_parts(parts: dict[str, Tensor], format: Format, shape: tuple[int, ...], batched: bool) -> Parts:
    """The parts in the shapes that the operators take, where reshaping them cannot change their meaning."""
    cols, shaped = matrix_shape(shape)[1], []
    for name, (needed, _) in part_layouts(format, shape, batched).items():
        part = parts[name]
        if tuple(part.shape) != needed or cols < 0:
            fits = name != "data" and part.numel() == math.prod(needed)
            if name in BLOCK_PARTS and part.dim() > 1:  # [1, K] would read as a scale for each column.
                fits = fits and (part.shape[-1] == needed[-1] or (needed[-1] == 1 and part.shape[-1] != cols))
                fits = fits and (not batched or part.shape[0] in (needed[0], needed[0] * needed[1]))
            if not fits:
                raise ValueError(
                    f"QTensor: {name} has shape {tuple(part.shape)}, "
                    f"but {format} of shape {shape} needs {needed or 'one value'}"
                )
            if needed:  # One value may keep any shape.
                part = part.reshape(needed)
        shaped.append(part)
    return tuple(shaped)


def holds(condition: Tensor, message: str) -> bool:
    """The value of a check on tensors' contents. A traced graph has none yet, so it asserts when it runs."""
    if is_compiling() or condition.is_meta:
        torch._assert_async(condition, message)
        return True
    return bool(condition)


def as_bytes(tensor: Tensor) -> Tensor:
    """float8 as uint8, since much of torch lacks it."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes :func:`as_bytes`."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def code_dtype(format: Format) -> torch.dtype:
    return torch.int8 if ELEMENTS[format.element].kind == "integer" else torch.uint8


def _regroup(fields: Tensor, width: int, new_width: int) -> Tensor:
    """Reads rows of ``width``-bit fields as little-endian streams, and cuts them every ``new_width`` bits.

    A field is the low bits of a uint8. It must have none above them, though those returned may.
    """
    group = math.lcm(width, new_width)
    count = group // width
    if fields.shape[-1] % count:
        fields = pad(fields, (0, -fields.shape[-1] % count))
    old = fields.unflatten(-1, (fields.shape[-1] // count, count))
    new = []
    for start in range(0, group, new_width):
        field = old[..., start // width] >> start % width
        for index in range(start // width + 1, (start + new_width - 1) // width + 1):
            field = field | (old[..., index] << (index * width - start))
        new.append(field)
    return torch.stack(new, -1).flatten(-2)


def pack(codes: Tensor, format: Format) -> Tensor:
    """The ``data`` that holds one code for each element. The codes must be in the element's range."""
    if format.bits == 8:
        return as_dtype(codes.clone(memory_format=torch.contiguous_format), format.data_dtype)
    return _regroup(as_dtype(torch.atleast_1d(codes), torch.uint8) & (2**format.bits - 1), format.bits, 8)


def unpack(data: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """The codes of a tensor of this shape, as a new tensor."""
    if format.bits == 8:
        return as_bytes(data).clone(memory_format=torch.contiguous_format)
    spare = 8 - format.bits
    codes = _regroup(data, 8, format.bits)[..., : matrix_shape(shape)[1]] << spare
    # Shifting back fills the spare bits with zeros, or with the sign of an integer.
    return as_dtype(codes, code_dtype(format)).bitwise_right_shift_(spare).reshape(shape)
