"""Matrix products."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import Format, as_format, check_rotation
from qkernels.functional.arguments import (
    as_fp32,
    as_size,
    check_weight,
    given,
    needs_grad,
)
from qkernels.functional.casts import transformed
from qkernels.no_gradient import marked, marker
from qkernels.qtensor import QTensor, check_float, check_float_dtype


def _check_product(
    op: str, x: Tensor | QTensor, w: QTensor, bias: Tensor | None, activation: str | None, w_dim: int = 2
) -> int:
    """Returns K, which only the caller knows exactly: a packed row's bytes may end in padding."""
    if not isinstance(w, QTensor):
        check_weight(op, w)
    if bias is not None:
        check_float(op, bias, ": bias")
    if activation is not None and not isinstance(activation, str):
        raise TypeError(f"{op}: activation is {activation!r}; it must be 'relu', 'gelu', 'silu' or None")
    x_shape, data_shape, tail = x.shape, w.parts[0].shape, w._tail
    if len(data_shape) != w_dim or len(x_shape) == 0 or (w_dim == 3 and len(x_shape) != 2):
        shapes = "[..., K] and [N, K]" if w_dim == 2 else "[M, K] and a batched [E, N, K]"
        raise ValueError(f"{op}: x has shape {tuple(x_shape)} and w {tuple(w.shape)}; use {shapes}")
    k = data_shape[-1] if tail is None else tail[0]
    if x_shape[-1] != k:
        raise ValueError(f"{op}: x has {x_shape[-1]} columns but w has {k}; they must match")
    return k


def linear(
    x: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``activation(x @ w.T + bias)`` in one kernel, for any pair of formats.

    Args:
        x: ``[..., K]``, float or quantized. A float ``x`` is not quantized, and it gets a gradient.
        w: ``[N, K]``.
        bias: ``[N]``.
        activation: ``relu``, ``gelu`` (the tanh form) or ``silu``.
        out_dtype: by default, the dtype of ``x``. int8 × int8 with scales per row or tensor may also give
            ``torch.int32``, rounded to even.
    """
    if not isinstance(x, QTensor):
        return quantized_linear(x, w, bias, None, activation=activation, out_dtype=out_dtype)
    k = _check_product("linear", x, w, bias, activation)
    if out_dtype is None:
        out_dtype = x.dtype
    elif out_dtype is not torch.int32:
        check_float_dtype("linear: out_dtype", out_dtype)
    op = ops.quantized_mm if bias is not None and needs_grad(bias) else ops.quantized_mm_no_grad
    dtype = ops.unless_fp32(out_dtype)
    result: Tensor = ops.call(
        op, x.parts, w.parts, w.format.key, bias, activation, dtype, x.format.key, k, parts=x.parts + w.parts
    )
    return result if x._marker is None and w._marker is None else marked(result, x._marker, w._marker)


def quantized_linear(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None,
    input_format: Format | str | None,
    *,
    scale: Tensor | float | None = None,
    smooth: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    zero_point: Tensor | int | None = None,
    rotate: int | None = None,
) -> Tensor:
    """The bits of ``linear(quantize(x, input_format, ...), w, bias, ...)``, with those functions' options.

    It is one operator call, and ``x`` gets a straight-through gradient. With no ``input_format``, ``x`` is
    smoothed and rotated beforehand, in fp32, and stays float.
    """
    check_float("linear: x", x)
    k = _check_product("linear", x, w, bias, activation)
    if out_dtype is not None:
        check_float_dtype("linear: out_dtype", out_dtype)
    if smooth is not None:
        smooth = as_fp32("linear: smooth", smooth)
    if rotate is not None:
        rotate = as_size("linear: rotate", rotate)
    key = zero = None
    if input_format is not None:
        input_format = as_format(input_format)
        key = input_format.key
        if smooth is not None or scale is not None:
            zero = marker("linear", scale=scale, smooth=smooth)
        if scale is not None or zero_point is not None:
            scale, zero_point = given("linear", scale, zero_point, input_format, x)
    elif scale is not None or zero_point is not None:
        name = "zero_point" if scale is None else "scale"
        raise ValueError(f"linear: a {name} is given, but no input_format for it to apply to")
    elif smooth is not None or rotate is not None:
        if smooth is not None and smooth.shape != (k,):
            raise ValueError(f"linear: smooth has shape {tuple(smooth.shape)}; it must be ({k},)")
        if rotate is not None:
            check_rotation("linear: rotate", rotate, k)
        x, smooth, rotate, out_dtype = transformed(x, smooth, rotate), None, None, out_dtype or x.dtype
    op = ops.linear if needs_grad(x, bias) else ops.linear_no_grad
    result: Tensor = ops.call(
        op,
        x,
        w.parts,
        w.format.key,
        bias,
        activation,
        out_dtype,
        key,
        scale,
        zero_point,
        smooth,
        rotate,
        parts=w.parts,
    )
    return result if zero is None and w._marker is None else marked(result, zero, w._marker)


def grouped_linear(
    x: Tensor | QTensor,
    w: QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """:func:`linear` for a mixture of experts: each run of rows of ``x`` is multiplied by its own matrix.

    Args:
        x: ``[M, K]``, float or quantized, sorted by expert. A float ``x`` gets a gradient.
        w: ``[E, N, K]``, batched.
        offsets: ``[E]`` int32 on the device of ``x``: the end of each expert's rows. An expert may have none,
            and rows past the last offset give zeros. Offsets that are negative, fall or pass M are a
            ValueError on the CPU. A GPU cannot check without waiting, so there the whole output is NaN.
        bias: ``[E, N]``.
        activation: ``relu``, ``gelu`` (the tanh form) or ``silu``.
        out_dtype: by default, the dtype of ``x``.
    """
    if not isinstance(x, QTensor):
        check_float("grouped_linear: x", x)
    k = _check_product("grouped_linear", x, w, bias, activation, w_dim=3)
    if not isinstance(offsets, Tensor) or offsets.dtype is not torch.int32:
        found = offsets.dtype if isinstance(offsets, Tensor) else f"a {type(offsets).__name__}"
        raise TypeError(f"grouped_linear: offsets is {found}; it must be a torch.int32 tensor")
    dtype = x.dtype if out_dtype is None else out_dtype
    check_float_dtype("grouped_linear: out_dtype", dtype)
    parts, key = (x.parts, x.format.key) if isinstance(x, QTensor) else ((x,), None)
    op = ops.grouped_linear if needs_grad(parts[0], bias) else ops.grouped_linear_no_grad
    result: Tensor = ops.call(
        op, parts, w.parts, w.format.key, bias, activation, dtype, key, k, offsets, parts=parts + w.parts
    )
    return marked(result, x._marker if isinstance(x, QTensor) else None, w._marker)
