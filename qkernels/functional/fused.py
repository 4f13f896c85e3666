"""Norms and gated activations that quantize their result without storing it."""

from __future__ import annotations

from numbers import Real

from torch import Tensor

from qkernels import ops
from qkernels.formats import Format, as_format
from qkernels.functional.arguments import check_writable, given, mark_written
from qkernels.no_gradient import marker
from qkernels.qtensor import QTensor, check_float, wrap


def _quantized(x: Tensor, parts: tuple[Tensor, ...], format: Format, zero: Tensor | None) -> QTensor:
    """An operator that may write to an argument pads the parts it returns to three."""
    tail = (x.shape[-1],) if format.bits < 8 else None
    return wrap(parts[: len(format.parts)], format, x.dtype, tail, marker=zero)


def _norm_quantize(
    name: str,
    op: ops.Operator,
    x: Tensor,
    format: Format | str,
    scale: Tensor | float | None,
    zero_point: Tensor | int | None,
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
    if scale is not None or zero_point is not None:
        scale, zero_point = given(name, scale, zero_point, format, x)
    if residual is not None:
        check_writable(f"{name}: residual", residual, x)
    zero = marker(name, x=x, weight=weight, bias=bias[0] if bias else None, residual=residual, scale=scale)
    parts = ops.call(op, x, format.key, scale, zero_point, residual, eps, weight, *bias)
    if residual is not None:
        mark_written(residual)
    return _quantized(x, parts, format, zero)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    format: Format | str,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QTensor:
    """Quantizes ``x * rsqrt(mean(x²) + eps) * weight``, taken over the last dimension, in one pass.

    ``residual`` is updated in place with ``residual + x``, and that sum is what gets normalised.
    """
    return _norm_quantize(
        "rms_norm_quantize", ops.rms_norm_quantize, x, format, scale, zero_point, residual, eps, weight
    )


def layer_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    format: Format | str,
    *,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QTensor:
    """Quantizes the layer norm of ``x`` over its last dimension, in one pass.

    ``residual`` is updated in place with ``residual + x``, and that sum is what gets normalised.
    """
    op = ops.layer_norm_quantize
    return _norm_quantize(
        "layer_norm_quantize", op, x, format, scale, zero_point, residual, eps, weight, bias
    )


def glu_quantize(
    gate: Tensor,
    up: Tensor,
    format: Format | str,
    *,
    activation: str = "silu",
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QTensor:
    """Quantizes ``activation(gate) * up`` in one pass. ``activation`` is ``silu``, ``gelu`` or ``relu``."""
    format = as_format(format)
    check_float("glu_quantize: gate", gate)
    check_float("glu_quantize: up", up)
    if not isinstance(activation, str):
        raise TypeError(f"glu_quantize: activation is {activation!r}; it must be 'relu', 'gelu' or 'silu'")
    if scale is not None or zero_point is not None:
        scale, zero_point = given("glu_quantize", scale, zero_point, format, gate)
    parts = ops.call(ops.glu_quantize, gate, format.key, scale, zero_point, up, activation)
    return _quantized(gate, parts, format, marker("glu_quantize", gate=gate, up=up, scale=scale))
