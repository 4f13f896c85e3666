"""Static inputs, whose one scale and zero point are fixed by calibration rather than found on each call."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels.formats import WHOLE_AXIS, Format
from qkernels.functional import quantize
from qkernels.qtensor import QTensor


def has_tensor_scale(format: Format | None) -> bool:
    """Whether one scale covers the whole tensor, so that calibration can fix it."""
    return format is not None and (format.scale == "e4m3" or format.block == (WHOLE_AXIS, WHOLE_AXIS))


def check_static(input: Format | None) -> None:
    if not has_tensor_scale(input):
        raise ValueError(
            f"a static scale needs an input format with one scale for the whole tensor, but input is "
            f"{input}; use int8_tensor, fp8_tensor or nvfp4"
        )


def tensor_scale(q: QTensor) -> Tensor:
    """The one scale of a tensor whose format has one, as ``quantize`` takes it back."""
    scale = (q.scale if q.global_scale is None else q.global_scale).reshape(())
    return scale.to(torch.float32 if scale.is_floating_point() else scale.dtype, copy=True)


def tensor_zero_point(q: QTensor) -> Tensor | None:
    """The zero point that goes with :func:`tensor_scale`, if the format has one."""
    return None if q.zero_point is None else q.zero_point.reshape(()).clone()


def fixed_input(
    op: str,
    format: Format | None,
    scale: Tensor | float | None,
    zero_point: Tensor | int | None,
    device: torch.device,
) -> tuple[Tensor, Tensor | None]:
    """A given scale and zero point, checked and copied to be a layer's buffers."""
    check_static(format)
    assert format is not None
    if isinstance(scale, Tensor):
        scale = scale.detach().to(device)
    if isinstance(zero_point, Tensor):
        zero_point = zero_point.to(device)
    probe = quantize(
        torch.zeros(1, 1, dtype=torch.float32, device=device), format, scale=scale, zero_point=zero_point
    )
    if device.type != "meta" and bool(probe.dequantize().isnan()):
        raise ValueError(f"{op}: input_scale is {scale}; it must be positive and finite in {format.scale}")
    return tensor_scale(probe), tensor_zero_point(probe)
