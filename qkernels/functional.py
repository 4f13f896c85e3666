"""The public functions. They check types and convert conveniences; the operators check shapes and devices."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from qkernels import gradients, ops
from qkernels.formats import Format, as_format
from qkernels.qtensor import QTensor, check_float, check_float_dtype, wrap

gradients.register()

_FLOAT_MAX = torch.finfo(torch.float32).max


def _given_scale(op: str, scale: Tensor | float, format: Format, x: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        if format.scale != "e8m0":
            return _as_fp32(f"{op}: scale", scale)
        if scale.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise TypeError(
                f"{op}: scale is {scale.dtype}; e8m0 scales are torch.uint8 bytes, exponent + 127"
            )
        return scale.view(torch.uint8)
    if isinstance(scale, bool) or not isinstance(scale, (float, int)):
        if isinstance(scale, bool) or not isinstance(scale, Real):
            raise TypeError(f"{op}: scale is a {type(scale).__name__}; it must be a number or a Tensor")
        scale = float(scale)  # NumPy would compare in the scalar's own type, where the limits are 0 and Inf.
    if not 2.0**-149 <= scale <= _FLOAT_MAX:
        raise ValueError(f"{op}: scale is {scale}; it must be positive and finite in fp32")
    if format.scale != "e8m0":
        return torch.full((), float(scale), dtype=torch.float32, device=x.device)
    fraction, exponent = math.frexp(scale)
    if fraction != 0.5 or exponent < -126:
        raise ValueError(
            f"{op}: scale is {scale}; as a number, an e8m0 scale is a power of two from 2**-127 to 2**127. "
            "Pass bytes as a uint8 tensor"
        )
    return torch.full((), exponent + 126, dtype=torch.uint8, device=x.device)


def _as_fp32(name: str, tensor: Tensor) -> Tensor:
    check_float(name, tensor)
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def _needs_grad(x: Tensor, bias: Tensor | None = None) -> bool:
    if is_compiling():  # A traced graph may later be run on inputs that do need one.
        return True
    if forward_ad._current_level >= 0:
        _refuse_tangents(x, bias)
    wanted = x.requires_grad or (bias is not None and bias.requires_grad)
    # Under vmap, a tensor hides that it requires a gradient.
    return (wanted or torch._C._are_functorch_transforms_active()) and torch.is_grad_enabled()


def _refuse_tangents(*tensors: Tensor | None) -> None:
    # Torch drops a custom operator's tangents without a word, which would read as a derivative of zero.
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("qkernels has no forward-mode derivatives; use torch.autograd.grad")


def _quantized(parts: tuple[Tensor, Tensor, Tensor], format: Format, x: Tensor) -> QTensor:
    tail = tuple(x.shape[-1:]) if format.bits < 8 else None
    return wrap(parts[: len(format.parts)], format, x.dtype, tail)


def _check_writable(name: str, tensor: Tensor, x: Tensor) -> None:
    check_float(name, tensor)
    if (x.requires_grad or tensor.requires_grad) and torch.is_grad_enabled():
        raise ValueError(f"{name} is written in place, which has no gradient, but a tensor requires one")


def mark_written(tensor: Tensor) -> None:
    # The stable ABI does not, and autograd could not otherwise tell that a saved tensor has changed.
    if not is_compiling():
        torch.autograd.graph.increment_version(tensor)


def quantize(
    x: Tensor, format: Format | str, *, scale: Tensor | float | None = None, smooth: Tensor | None = None
) -> QTensor:
    """Quantizes an fp32, fp16 or bf16 tensor, seen as ``[rows, K]``.

    Args:
        x: the tensor, with any strides.
        format: a :class:`Format` or its name.
        scale: a static scale in place of each block's own: a number, or a tensor with one entry or one for
            each block. Tensors are bytes for ``e8m0``. For ``e4m3`` it is the one tensor scale.
        smooth: ``[K]`` factors that ``x`` is divided by first.
    """
    format = as_format(format)
    check_float("quantize: x", x)
    if scale is not None:
        scale = _given_scale("quantize", scale, format, x)
    if smooth is not None:
        smooth = _as_fp32("quantize: smooth", smooth)
    return _quantized(ops.call(ops.quantize, x, format.key, scale, smooth), format, x)


def fake_quantize(
    x: Tensor, format: Format | str, *, scale: Tensor | float | None = None, out: Tensor | None = None
) -> Tensor:
    """The bits of ``quantize(x, format, scale=scale).dequantize()``, without the codes being stored.

    The gradient is straight-through, and zero where a given scale saturated. ``out`` may be ``x`` itself.
    """
    format = as_format(format)
    check_float("fake_quantize: x", x)
    if scale is not None:
        scale = _given_scale("fake_quantize", scale, format, x)
    if out is None:
        op = ops.fake_quantize if _needs_grad(x) else ops.fake_quantize_no_grad
        result: Tensor = ops.call(op, x, format.key, scale)
        return result
    _check_writable("fake_quantize: out", out, x)
    ops.call(ops.fake_quantize_into, x, format.key, scale, out)
    mark_written(out)
    return out


def _check_product(x: Tensor | QTensor, w: QTensor, bias: Tensor | None, activation: str | None) -> None:
    if not isinstance(w, QTensor):
        raise TypeError(f"linear: w is a {type(w).__name__}; it must be a QTensor, from qkernels.quantize")
    if bias is not None:
        check_float("linear: bias", bias)
    if activation is not None and not isinstance(activation, str):
        raise TypeError(f"linear: activation is {activation!r}; it must be 'relu', 'gelu', 'silu' or None")
    # Only here is K known exactly: a packed row's bytes may end in padding.
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) != 2 or len(x_shape) == 0:
        raise ValueError(
            f"linear: x has shape {tuple(x_shape)} and w {tuple(w_shape)}; use [..., K] and [N, K]"
        )
    if x_shape[-1] != w_shape[1]:
        raise ValueError(f"linear: x has {x_shape[-1]} columns but w has {w_shape[1]}; they must match")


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
    _check_product(x, w, bias, activation)
    if out_dtype is None:
        out_dtype = x.dtype
    elif out_dtype is not torch.int32:
        check_float_dtype("linear: out_dtype", out_dtype)
    op = ops.quantized_mm if bias is not None and _needs_grad(bias) else ops.quantized_mm_no_grad
    result: Tensor = ops.call(
        op, x.data, w.data, ops.unless_fp32(out_dtype), bias, activation,
        w.format.key, w.scale, w.global_scale, x.format.key, x.scale, x.global_scale, w.shape[1],
    )  # fmt: skip
    return result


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
) -> Tensor:
    """The bits of ``linear(quantize(x, input_format, scale=scale, smooth=smooth), w, bias, ...)``.

    It is one operator call, and ``x`` gets a straight-through gradient. With no ``input_format``, ``x`` is
    smoothed but stays float.
    """
    check_float("linear: x", x)
    _check_product(x, w, bias, activation)
    if out_dtype is not None:
        check_float_dtype("linear: out_dtype", out_dtype)
    if smooth is not None:
        smooth = _as_fp32("linear: smooth", smooth)
    key = None
    if input_format is not None:
        input_format = as_format(input_format)
        key = input_format.key
        if scale is not None:
            scale = _given_scale("linear", scale, input_format, x)
    elif scale is not None:
        raise ValueError("linear: a scale is given, but no input_format for it to apply to")
    elif smooth is not None:
        if smooth.shape != x.shape[-1:]:
            raise ValueError(f"linear: smooth has shape {tuple(smooth.shape)}; it must be ({x.shape[-1]},)")
        x, smooth, out_dtype = x / smooth, None, out_dtype or x.dtype
    op = ops.linear if _needs_grad(x, bias) else ops.linear_no_grad
    result: Tensor = ops.call(
        op, x, w.data, out_dtype, bias, activation, w.format.key, w.scale, w.global_scale, key, scale, smooth
    )
    return result


def _norm_quantize(
    name: str,
    op: ops.Operator,
    x: Tensor,
    format: Format | str,
    scale: Tensor | float | None,
    residual: Tensor | None,
    eps: float,
    weight: Tensor | None,
    *bias: Tensor | None,
) -> QTensor:
    format = as_format(format)
    check_float(name, x, ": x")
    if not isinstance(eps, (float, int, Real, Tensor)):
        raise TypeError(f"{name}: eps is {eps!r}; it must be a number")
    if weight is not None:
        check_float(name, weight, ": weight")
    if bias and bias[0] is not None:
        check_float(name, bias[0], ": bias")
    if scale is not None:
        scale = _given_scale(name, scale, format, x)
    if residual is not None:
        _check_writable(f"{name}: residual", residual, x)
    parts = ops.call(op, x, format.key, scale, residual, eps, weight, *bias)
    if residual is not None:
        mark_written(residual)
    return _quantized(parts, format, x)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    format: Format | str,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
) -> QTensor:
    """Quantizes ``x * rsqrt(mean(x²) + eps) * weight``, taken over the last dimension, in one pass.

    ``residual`` is updated in place with ``residual + x``, and that sum is what gets normalised.
    """
    return _norm_quantize("rms_norm_quantize", ops.rms_norm_quantize, x, format, scale, residual, eps, weight)


def layer_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    format: Format | str,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
) -> QTensor:
    """Quantizes the layer norm of ``x`` over its last dimension, in one pass.

    ``residual`` is updated in place with ``residual + x``, and that sum is what gets normalised.
    """
    op = ops.layer_norm_quantize
    return _norm_quantize("layer_norm_quantize", op, x, format, scale, residual, eps, weight, bias)


def glu_quantize(
    gate: Tensor,
    up: Tensor,
    format: Format | str,
    *,
    activation: str = "silu",
    scale: Tensor | float | None = None,
) -> QTensor:
    """Quantizes ``activation(gate) * up`` in one pass. ``activation`` is ``silu``, ``gelu`` or ``relu``."""
    format = as_format(format)
    check_float("glu_quantize: gate", gate)
    check_float("glu_quantize: up", up)
    if not isinstance(activation, str):
        raise TypeError(f"glu_quantize: activation is {activation!r}; it must be 'relu', 'gelu' or 'silu'")
    if scale is not None:
        scale = _given_scale("glu_quantize", scale, format, gate)
    return _quantized(ops.call(ops.glu_quantize, gate, format.key, scale, up, activation), format, gate)
