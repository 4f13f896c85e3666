"""The norms and the gated activation in fp64, then a cast."""

from __future__ import annotations

from torch import Tensor

from qkernels.formats import Format
from qkernels.qtensor import QTensor
from qkernels.reference.casts import quantize
from qkernels.reference.products import ACTIVATIONS


def _quantize_result(
    values: Tensor,
    x: Tensor,
    format: Format | str,
    scale: Tensor | float | None,
    zero_point: Tensor | int | None,
) -> QTensor:
    q = quantize(values.float(), format, scale=scale, zero_point=zero_point)
    q.dtype = x.dtype
    return q


def _normalized(
    x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None, center: bool
) -> Tensor:
    values = (x if residual is None else residual.add_(x)).double()
    if center:
        values = values - values.mean(-1, keepdim=True)
    values = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    return values if weight is None else values * weight.double()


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
    """What :func:`qkernels.rms_norm_quantize` gives, to within one code."""
    return _quantize_result(_normalized(x, weight, eps, residual, center=False), x, format, scale, zero_point)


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
    """What :func:`qkernels.layer_norm_quantize` gives, to within one code."""
    values = _normalized(x, weight, eps, residual, center=True)
    return _quantize_result(values if bias is None else values + bias.double(), x, format, scale, zero_point)


def glu_quantize(
    gate: Tensor,
    up: Tensor,
    format: Format | str,
    *,
    activation: str = "silu",
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QTensor:
    """What :func:`qkernels.glu_quantize` gives, to within one code."""
    return _quantize_result(
        ACTIVATIONS[activation](gate.double()) * up.double(), gate, format, scale, zero_point
    )
