"""Between values and codes: quantize, fake_quantize, embedding, and the rotation that may come first."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import Format, as_format
from qkernels.functional.arguments import (
    as_fp32,
    as_size,
    check_weight,
    check_writable,
    given,
    mark_written,
    needs_grad,
)
from qkernels.gradients import ScaleGradient
from qkernels.no_gradient import marked, marker, watched
from qkernels.qtensor import QTensor, check_float, check_float_dtype, wrap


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
    """Quantizes an fp32, fp16 or bf16 tensor, seen as ``[rows, K]``.

    Args:
        x: the tensor, with any strides.
        format: a :class:`Format` or its name.
        scale: a static scale in place of each block's own: a number, or a tensor with one entry or one for
            each block. Tensors are bytes for ``e8m0``. For ``e4m3`` it is the one tensor scale.
        smooth: ``[K]`` factors that ``x`` is divided by first.
        zero_point: goes with ``scale`` in a format that has zero points: an int, or an int8 tensor with one
            entry or one for each block.
        rotate: the size of a :func:`hadamard` rotation that follows ``smooth``, in fp32.
        batched: take ``[E, N, K]``, and quantize each matrix as if alone.
    """
    format = as_format(format)
    check_float("quantize: x", x)
    if scale is not None or zero_point is not None:
        scale, zero_point = given("quantize", scale, zero_point, format, x)
    if smooth is not None:
        smooth = as_fp32("quantize: smooth", smooth)
    if rotate is not None:
        rotate = as_size("quantize: rotate", rotate)
    if batched is not False and batched not in (True, False):
        raise TypeError(f"quantize: batched is {batched!r}; it must be True or False")
    parts = ops.call(ops.quantize, x, format.key, scale, zero_point, smooth, rotate, batched)
    zero = None if scale is None and smooth is None else marker("quantize", scale=scale, smooth=smooth)
    return wrap(tuple(parts), format, x.dtype, tuple(x.shape)[-1:] if format.bits < 8 else None, marker=zero)


def fake_quantize(
    x: Tensor,
    format: Format | str,
    *,
    scale: Tensor | float | None = None,
    out: Tensor | None = None,
    zero_point: Tensor | int | None = None,
) -> Tensor:
    """The bits of ``quantize(x, format, scale=scale, ...).dequantize()``, without the codes being stored.

    The gradient is straight-through, and zero where a given scale saturated. That scale gets a gradient too.
    ``out`` may be ``x`` itself.
    """
    format = as_format(format)
    check_float("fake_quantize: x", x)
    if scale is not None or zero_point is not None:
        scale, zero_point = given("fake_quantize", scale, zero_point, format, x)
    if out is None:
        op = ops.fake_quantize if needs_grad(x) else ops.fake_quantize_no_grad
        if not (isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled()):
            result: Tensor = ops.call(op, x, format.key, scale, zero_point)
            return result
        rounded = ops.call(op, x, format.key, scale.detach(), zero_point)
        result = rounded + ScaleGradient.apply(scale, x.detach(), format.key, zero_point)
        return result if x.requires_grad else watched(result)
    check_writable("fake_quantize: out", out, x)
    ops.call(ops.fake_quantize_into, x, format.key, scale, zero_point, out)
    mark_written(out)
    return marked(out, marker("fake_quantize with out", x=x, scale=scale))


def hadamard(x: Tensor, size: int) -> Tensor:
    """Multiplies each run of ``size`` columns by Sylvester's Hadamard matrix over ``sqrt(size)``.

    The rotation spreads an outlier over its run, and is its own inverse. ``size`` is a power of two up to 256
    that divides the last dimension. The work is in fp32, and the result has the dtype of ``x``.
    """
    check_float("hadamard: x", x)
    op = ops.hadamard if needs_grad(x) else ops.hadamard_no_grad
    result: Tensor = ops.call(op, x, as_size("hadamard: size", size))
    return result


def transformed(x: Tensor, smooth: Tensor | None, rotate: int | None) -> Tensor:
    """The fp32 values that :func:`quantize` rounds, given these options."""
    x = x.float() if smooth is None else x / smooth
    return x if rotate is None else hadamard(x, rotate)


def embedding(ids: Tensor, w: QTensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """``w.dequantize(out_dtype)[ids]``, reading only those rows.

    ``ids`` is int32 or int64, of any shape. One outside the table is an IndexError on the CPU. A GPU cannot
    check without waiting, so there its row is NaN.
    """
    check_weight("embedding", w)
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        found = ids.dtype if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
        raise TypeError(f"embedding: ids is {found}; it must be a torch.int32 or torch.int64 tensor")
    shape = w.shape
    if len(shape) != 2:
        raise ValueError(f"embedding: w has shape {tuple(shape)}; it must be a matrix, [N, K]")
    dtype = w.dtype if out_dtype is None else out_dtype
    check_float_dtype("embedding: out_dtype", dtype)
    result: Tensor = ops.call(
        ops.embedding, ids, w.parts, w.format.key, shape[1], ops.unless_fp32(dtype), parts=w.parts
    )
    return result if w._marker is None else marked(result, w._marker)
