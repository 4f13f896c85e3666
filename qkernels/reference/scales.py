"""Blocks, and the scale and zero point that each one gets."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from qkernels.formats import Format
from qkernels.reference.elements import NAN_CODE, element_values, encode, largest, mantissa_bits

_FLOAT_MAX = torch.finfo(torch.float32).max
# The scales that are stored as plain floats, and the least positive number of each.
LEAST_SCALES = {"fp32": 2.0**-149, "fp16": 2.0**-24, "bf16": 2.0**-133}


class Blocks:
    """Which block each element of a ``[rows, cols]`` matrix is in."""

    def __init__(self, format: Format, rows: int, cols: int, device: torch.device) -> None:
        def axis(length: int, size: int) -> tuple[Tensor, int]:
            positions = torch.arange(length, device=device)
            return (positions * 0, 1) if size == -1 else (positions // size, -(-length // size))

        (row, row_blocks), (col, col_blocks) = axis(rows, format.block[0]), axis(cols, format.block[1])
        self.shape = (row_blocks, col_blocks)
        self.index = row[:, None] * col_blocks + col

    def max(self, values: Tensor) -> Tensor:
        """The largest of each block's values, which are not negative and not NaN."""
        maxima = values.new_zeros(math.prod(self.shape))
        return maxima.scatter_reduce(0, self.index.flatten(), values.flatten(), "amax").view(self.shape)

    def any(self, mask: Tensor) -> Tensor:
        return self.max(mask.float()) > 0

    def above_zero(self, x: Tensor) -> Tensor:
        """How far each block reaches above zero, leaving out NaNs."""
        return self.max(torch.where(x > 0, x, 0.0))

    def fill(self, given: Tensor) -> Tensor:
        """An entry for each block, from one for all or one for each."""
        return given.flatten().expand(math.prod(self.shape)).reshape(self.shape).clone()

    def spread(self, per_block: Tensor) -> Tensor:
        return per_block.flatten()[self.index]


def divide(a: Tensor, b: Tensor | float) -> Tensor:
    # With a scalar on the right, CUDA multiplies by the reciprocal, which rounds twice.
    return a / (torch.ones_like(a) * b)


def _code_unit(format: Format) -> float:
    return 1 / 64 if format.element == "int8" and format.scale == "e8m0" else 1.0


def _e8m0_bytes(amax: Tensor, format: Format) -> Tensor:
    fraction, exponent = torch.frexp(amax.double())
    top_fraction, top_exponent = math.frexp(largest(format.element) * _code_unit(format))
    if format.scale_rule == "rceil":
        exponent = exponent + (fraction > top_fraction)
    elif format.scale_rule == "ceil":
        exponent = exponent + (fraction > 0.5)
    elif format.scale_rule == "even":
        exponent = exponent + (fraction >= 1 - 2.0 ** -(mantissa_bits(format.element) + 2))
    return torch.where(amax == 0, 0, (exponent - top_exponent).clamp(-127, 127) + 127).to(torch.uint8)


def given_scale(scale: Tensor | float, format: Format, device: torch.device) -> Tensor:
    if not isinstance(scale, Tensor):
        if not 0 < scale < math.inf or (format.scale == "e8m0" and math.frexp(scale)[0] != 0.5):
            raise ValueError(f"scale is {scale}; it must be positive and finite, and for e8m0 a power of two")
        if format.scale == "e8m0":
            scale = torch.tensor(math.frexp(scale)[1] + 126, dtype=torch.uint8)
        else:
            scale = torch.tensor(float(scale), dtype=torch.float32)
    scale = scale.detach().to(device).flatten()
    if format.scale == "e8m0":
        return scale.view(torch.uint8)
    return torch.where((scale > 0) & scale.isfinite(), scale.float(), math.nan)


def nan_scales(scales: Tensor, mask: Tensor, format: Format) -> Tensor:
    return scales.masked_fill(mask, {"e8m0": 0xFF, "e4m3": NAN_CODE}.get(format.scale, math.nan))


def _rounded(scales: Tensor, format: Format) -> Tensor:
    rounded = scales.to(format.scale_dtype).float()
    rounded = rounded.masked_fill(rounded == 0, LEAST_SCALES[format.scale])
    return rounded.masked_fill(rounded.isinf(), math.nan).to(format.scale_dtype)


def block_scales(
    x: Tensor, blocks: Blocks, format: Format, given: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The block scales, as floats or bytes, and the tensor's scale."""
    if given is not None and format.scale != "e4m3":
        return blocks.fill(given if format.scale == "e8m0" else _rounded(given, format)), None
    amax = blocks.above_zero(x.abs())
    broken = blocks.any(~x.isfinite())
    if format.zero_point:
        high, low = blocks.above_zero(x), -blocks.above_zero(-x)
        ratio = divide(high / 2 - low / 2, (2**format.bits - 1) / 2)
    else:
        ratio = divide(amax, largest(format.element))
    if format.scale in LEAST_SCALES:
        return nan_scales(_rounded(ratio.masked_fill(ratio == 0, 1), format), broken, format), None
    if format.scale == "e8m0":
        return nan_scales(_e8m0_bytes(amax, format), broken, format), None
    if given is None:
        top = F.pad(amax.flatten(), (0, 1)).max()
        given = (
            divide(top, 448 * largest(format.element))
            .clamp(min=2.0**-117)
            .masked_fill(broken.any(), math.nan)
        )
    global_scale = given.reshape(())
    scales = encode(divide(ratio, global_scale).clamp(2.0**-9, 448), "e4m3").to(torch.uint8)
    return nan_scales(scales, global_scale.isnan(), format), global_scale


def zero_points(x: Tensor, blocks: Blocks, scales: Tensor, format: Format) -> Tensor:
    """The code that stands for zero in each block, or 0 under a NaN scale."""
    least, low = -(2 ** (format.bits - 1)), -blocks.above_zero(-x)
    return (least - (low / scales.float()).round()).clamp(least, -least - 1).nan_to_num(0.0).to(torch.int8)


def multipliers(scales: Tensor, global_scale: Tensor | None, format: Format) -> Tensor:
    if format.scale in LEAST_SCALES:
        return scales.float()
    index = scales.view(torch.uint8).long()
    if global_scale is not None:
        return (element_values("e4m3", index.device)[index] * global_scale.reshape(())).clamp(
            -_FLOAT_MAX, _FLOAT_MAX
        )
    powers = [2.0 ** (byte - 127) * _code_unit(format) for byte in range(255)]
    return torch.tensor([*powers, math.nan], dtype=torch.float32, device=index.device)[index]
