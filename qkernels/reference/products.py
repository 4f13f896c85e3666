"""Matrix products."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from qkernels.qtensor import QTensor, matrix_shape
from qkernels.reference.casts import dequantize, matrices
from qkernels.reference.scales import Blocks, multipliers

ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: torch.where(y < 0, 0.0, y),
    "gelu": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
}


def is_exact_int8(*operands: Tensor | QTensor) -> bool:
    """Whether each row of each operand is int8 codes times one scale."""
    return all(
        isinstance(q, QTensor)
        and q.format.element == "int8"
        and q.scale.shape[-1] == 1
        and not q.format.zero_point
        for q in operands
    )


def _row_multipliers(q: QTensor) -> Tensor:
    if q.batched:
        none = torch.empty(0, 1, device=q.device)
        return torch.cat([none, *map(_row_multipliers, matrices(q))])
    rows = matrix_shape(q.shape)[0]
    return Blocks(q.format, rows, 1, q.device).spread(multipliers(q.scale, q.global_scale, q.format))


def linear(
    x: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """What :func:`qkernels.linear` gives: its bits for int8 × int8, and otherwise the fp64 product."""
    rows, k = matrix_shape(x.shape)
    if isinstance(x, QTensor) and is_exact_int8(x, w):
        if k >= 2**17:
            raise ValueError(f"linear: K is {k}; an int32 sum of int8 products needs K below {2**17}")
        # fp64 holds these sums exactly, and adding 0 clears the sign that an integer zero does not have.
        sums = x.data.reshape(rows, k).double() @ w.data.double().T + 0.0
        y = sums.float() * (_row_multipliers(x) * _row_multipliers(w).T)
    else:
        values = dequantize(x, torch.float32) if isinstance(x, QTensor) else x
        y = values.reshape(rows, k).double() @ dequantize(w, torch.float32).double().T
    if bias is not None:
        y = y + bias.to(y.dtype)
    y = ACTIVATIONS[activation](y)
    if out_dtype == torch.int32:
        y = y.double().nan_to_num(0.0).round().clamp(-(2**31), 2**31 - 1)
    return y.to(out_dtype or x.dtype).reshape(*x.shape[:-1], w.shape[0])


def group_rows(offsets: Tensor, rows: int) -> list[slice] | None:
    """Each expert's rows, or None if the offsets are negative, fall, or pass ``rows``."""
    edges = [0, *offsets.tolist(), rows]
    return list(map(slice, edges[:-2], edges[1:-1])) if edges == sorted(edges) else None


def grouped_linear(
    x: Tensor | QTensor,
    w: QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """What :func:`qkernels.grouped_linear` gives. Bad offsets make it all NaN, as on a GPU."""
    y = torch.zeros(x.shape[0], w.shape[1], dtype=out_dtype or x.dtype, device=w.device)
    groups = group_rows(offsets, len(y))
    if groups is None:
        return y.fill_(math.nan)
    for index, (rows, expert) in enumerate(zip(groups, matrices(w), strict=True)):
        own_bias = None if bias is None else bias[index]
        y[rows] = linear(x, expert, own_bias, activation=activation, out_dtype=out_dtype)[rows]
    return y
