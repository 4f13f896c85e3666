"""From values to codes, and back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import Format, as_format
from qkernels.qtensor import QTensor, check_float, matrix_shape
from qkernels.reference.elements import NAN_CODE, element_values, encode, has_nan_code, pack, unpack
from qkernels.reference.scales import Blocks, block_scales, given_scale, multipliers, nan_scales, zero_points


def hadamard(x: Tensor, size: int) -> Tensor:
    """What :func:`qkernels.hadamard` gives."""
    if size not in [2**power for power in range(9)] or matrix_shape(x.shape)[1] % size:
        raise ValueError(f"hadamard: size is {size}; it must be a power of two up to 256 that divides K")
    runs = x.detach().float().reshape(x.numel() // size, size)
    columns = torch.arange(size, device=x.device)
    for stride in (2**power for power in range(size.bit_length() - 1)):
        partners = runs[:, columns ^ stride]
        runs = torch.where(columns & stride == 0, runs + partners, partners - runs)
    return (runs * torch.full_like(runs, 1 / math.sqrt(size))).to(x.dtype).reshape(x.shape)


def _values(codes: Tensor, zeros: Tensor | int, scales: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    steps = element_values(format.element, codes.device)[codes] - zeros
    return (steps * scales).clamp(-limit, limit).to(dtype)


class _Cast:
    """The steps that ``quantize`` and ``fake_quantize`` share. NaNs in ``x`` are still to be dealt with."""

    def __init__(
        self,
        x: Tensor,
        format: Format,
        scale: Tensor | float | None,
        zero_point: Tensor | int | None,
        smooth: Tensor | None = None,
        rotate: int | None = None,
    ) -> None:
        check_float("x", x)
        if (zero_point is not None) != (format.zero_point and scale is not None):
            raise ValueError("a zero_point is given with a scale, exactly when the format has zero points")
        x = x.detach().float().reshape(matrix_shape(x.shape))
        if smooth is not None:
            x = x / smooth.detach().float().reshape(1, -1).expand_as(x)
        if rotate is not None:
            x = hadamard(x, rotate)
        self.nan = x.isnan()
        self.blocks = Blocks(format, x.shape[0], x.shape[1], x.device)
        given = None if scale is None else given_scale(scale, format, x.device)
        self.scales, self.global_scale = block_scales(x, self.blocks, format, given)
        self.multipliers = self.blocks.spread(multipliers(self.scales, self.global_scale, format))
        steps = x / self.multipliers.clamp(min=2.0**-149)

        self.zero_point: Tensor | None = None
        if zero_point is not None:
            self.zero_point = self.blocks.fill(torch.as_tensor(zero_point, dtype=torch.int8, device=x.device))
        elif format.zero_point:
            self.zero_point = zero_points(x, self.blocks, self.scales, format)
        self.zeros = 0 if self.zero_point is None else self.blocks.spread(self.zero_point)
        self.codes = encode(steps.round() + self.zeros if format.zero_point else steps, format.element)


def quantize(
    x: Tensor,
    format: Format | str,
    *,
    scale: Tensor | float | None = None,
    smooth: Tensor | None = None,
    zero_point: Tensor | int | None = None,
    rotate: int | None = None,
    batched: bool = False,
) -> QTensor:
    """What :func:`qkernels.quantize` gives."""
    format = as_format(format)
    if batched:
        return _quantize_each(x, format, {"scale": scale, "zero_point": zero_point}, smooth, rotate)
    cast = _Cast(x, format, scale, zero_point, smooth, rotate)
    codes, scales, dead = cast.codes, cast.scales, cast.multipliers.isnan()
    if has_nan_code(format.element):
        codes = codes.masked_fill(cast.nan, NAN_CODE)
    else:
        holds_nan = cast.blocks.any(cast.nan)
        scales, dead = nan_scales(scales, holds_nan, format), dead | cast.blocks.spread(holds_nan)
    data = pack(codes.masked_fill(dead, 0), format.bits)
    data = data.reshape(x.shape if format.bits == 8 else (*x.shape[:-1], data.shape[1]))
    return QTensor(
        data.view(format.data_dtype),
        scales.view(format.scale_dtype),
        format,
        shape=x.shape,
        dtype=x.dtype,
        global_scale=cast.global_scale,
        zero_point=cast.zero_point,
    )


def _quantize_each(
    x: Tensor, format: Format, given: dict[str, Any], smooth: Tensor | None, rotate: int | None
) -> QTensor:
    def share(value: Any, index: int) -> Any:
        several = isinstance(value, Tensor) and value.numel() != 1
        return value.reshape(len(x), value.numel() // len(x))[index] if several else value

    # A first matrix, which is dropped again, gives the parts of an empty batch their shapes.
    each = [quantize(x.new_zeros(x.shape[1:]), format)]
    for index, matrix in enumerate(x):
        shares = {name: share(value, index) for name, value in given.items()}
        each.append(quantize(matrix, format, smooth=smooth, rotate=rotate, **shares))
    parts: dict[str, Any] = {
        name: torch.stack([getattr(q, name) for q in each])[1:].clone() for name in format.parts
    }
    return QTensor(**parts, format=format, shape=x.shape, dtype=x.dtype, batched=True)


def matrices(q: QTensor) -> list[QTensor]:
    """The matrices of a batch."""

    def matrix(index: int) -> QTensor:
        parts = {name: getattr(q, name)[index] for name in q.format.parts}
        return QTensor(**parts, format=q.format, shape=q.shape[1:], dtype=q.dtype)

    return list(map(matrix, range(q.shape[0])))


def dequantize(q: QTensor, dtype: torch.dtype | None = None) -> Tensor:
    """What :meth:`QTensor.dequantize` gives."""
    dtype = dtype or q.dtype
    if q.batched:
        values = torch.empty(q.shape, dtype=dtype, device=q.device)
        for index, matrix in enumerate(matrices(q)):
            values[index] = dequantize(matrix, dtype)
        return values
    rows, cols = matrix_shape(q.shape)
    codes = unpack(q.data.view(torch.uint8).reshape(rows, q.format.row_bytes(cols)), q.format.bits, cols)
    blocks = Blocks(q.format, rows, cols, q.device)
    zeros = 0 if q.zero_point is None else blocks.spread(q.zero_point)
    scales = blocks.spread(multipliers(q.scale, q.global_scale, q.format))
    return _values(codes, zeros, scales, q.format, dtype).reshape(q.shape)


def fake_quantize(
    x: Tensor,
    format: Format | str,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> Tensor:
    """What :func:`qkernels.fake_quantize` gives, without a gradient."""
    format = as_format(format)
    cast = _Cast(x, format, scale, zero_point)
    values = _values(cast.codes, cast.zeros, cast.multipliers, format, x.dtype)
    return values.masked_fill(cast.nan, math.nan).reshape(x.shape)


def embedding(ids: Tensor, w: QTensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """What :func:`qkernels.embedding` gives. An id outside the table gives a row of NaN, as on a GPU."""
    table = dequantize(w, out_dtype)
    padded = torch.cat([table, table.new_full((1, table.shape[1]), math.nan)])
    return padded[torch.where((ids >= 0) & (ids < len(table)), ids.long(), len(table)).flatten()].reshape(
        *ids.shape, table.shape[1]
    )
