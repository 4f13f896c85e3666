"""Checks and conversions that the functions share."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from qkernels.formats import Format, check_rotation, is_integer
from qkernels.no_gradient import Watched
from qkernels.qtensor import QTensor, check_float

_FLOAT_MAX = torch.finfo(torch.float32).max


def _given_scale(op: str, scale: Tensor | float, format: Format, x: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        if format.scale != "e8m0":
            return as_fp32(f"{op}: scale", scale)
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


def _given_zero_point(op: str, zero_point: Tensor | int, format: Format, x: Tensor) -> Tensor:
    if not format.zero_point:
        raise ValueError(f"{op}: a zero_point is given, but {format} has none")
    if isinstance(zero_point, Tensor) and zero_point.dtype is torch.int8:
        return zero_point
    if not is_integer(zero_point):
        found = zero_point.dtype if isinstance(zero_point, Tensor) else f"a {type(zero_point).__name__}"
        raise TypeError(f"{op}: zero_point is {found}; it must be an int or a torch.int8 tensor")
    least, most = format.code_range
    if not least <= zero_point <= most:
        raise ValueError(
            f"{op}: zero_point is {zero_point}; for {format.element} it must be from {least} to {most}"
        )
    return torch.full((), int(zero_point), dtype=torch.int8, device=x.device)


def given(
    op: str, scale: Tensor | float | None, zero_point: Tensor | int | None, format: Format, x: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """A given scale and zero point, as the operators take them."""
    return (
        None if scale is None else _given_scale(op, scale, format, x),
        None if zero_point is None else _given_zero_point(op, zero_point, format, x),
    )


def as_size(name: str, size: Any) -> int:
    """The size of a Hadamard matrix. The operator checks its value."""
    if not is_integer(size) and not isinstance(size, torch.SymInt):
        raise TypeError(f"{name} is {size!r}; it must be an int")
    if not -(2**63) <= size < 2**63:
        check_rotation(name, size, 0)
    return int(size)


def autocast_dtype(x: Any) -> torch.dtype | None:
    """What ``F.linear`` would give under autocast, if that is on."""
    device = "cuda" if getattr(x, "is_cuda", False) else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def as_fp32(name: str, tensor: Tensor) -> Tensor:
    check_float(name, tensor)
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def needs_grad(x: Tensor, bias: Tensor | None = None) -> bool:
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


def check_weight(op: str, w: QTensor) -> None:
    if not isinstance(w, QTensor):
        raise TypeError(f"{op}: w is a {type(w).__name__}; it must be a QTensor, from qkernels.quantize")


def check_writable(name: str, tensor: Tensor, x: Tensor) -> None:
    check_float(name, tensor)
    if (x.requires_grad or tensor.requires_grad) and torch.is_grad_enabled():
        if all(type(t) is Watched or not t.requires_grad for t in (x, tensor)):
            return  # The caller marks its result.
        raise ValueError(f"{name} is written in place, which has no gradient, but a tensor requires one")


def mark_written(tensor: Tensor) -> None:
    # The stable ABI does not, and autograd could not otherwise tell that a saved tensor has changed.
    if not is_compiling():
        torch.autograd.graph.increment_version(tensor)
