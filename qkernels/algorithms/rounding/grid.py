"""The values that a weight may take: each block's scale and zero point, searched for by the CPU kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import WHOLE_AXIS, Format
from qkernels.functional import quantize
from qkernels.qtensor import QTensor

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def global_scale(format: Format, weight: Tensor, peak: Tensor | None) -> Tensor | None:
    """The tensor scale above e4m3 ones, for the largest magnitude ``peak`` or else the weight's own."""
    if "global_scale" not in format.parts:
        return None
    return quantize((weight.abs().amax() if peak is None else peak).reshape(1, 1), format).global_scale


def block_of(size: int, count: int, device: torch.device) -> Tensor:
    """The block that each of an axis's ``count`` entries is in."""
    return torch.arange(count, device=device) // (count if size == WHOLE_AXIS else size)


class Grid(NamedTuple):
    """``scale`` is as it is stored, and ``multiplier`` is the fp32 that it stands for."""

    format: Format
    scale: Tensor
    multiplier: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None

    @classmethod
    def search(cls, weight: Tensor, format: Format, importance: Tensor | None, peak: Tensor | None) -> Grid:
        """The grid with the least squared error, weighted by each column's ``importance``."""
        if importance is None:
            importance = weight.new_ones(weight.shape[1], dtype=torch.float32)
        else:  # A dead channel may come alive on other data.
            importance = (importance / importance.amax()).nan_to_num(1).float()
            importance = importance + (0.01 * importance.median()).clamp(min=1e-12)
        above = global_scale(format, weight, peak)
        arguments = weight.cpu(), format.key, importance.cpu(), 1.0 if above is None else float(above)
        stored, multiplier, zeros = (t.to(weight.device) for t in ops.call(ops.search_scales, *arguments))
        scale = stored.to(_SAME_SIZE[format.scale_dtype.itemsize]).view(format.scale_dtype)
        return cls(format, scale, multiplier, zeros if format.zero_point else None, above)

    def encode(self, values: Tensor) -> QTensor:
        """Rounds to nearest. The cast takes only positive fp32 scales, which give the same codes."""
        format, (rows, cols) = self.format, values.shape
        if bool((self.multiplier < 0).any()):
            signs = self.multiplier.sign().to(values.dtype)[block_of(format.block[0], rows, values.device)]
            width = cols if format.block[1] == WHOLE_AXIS else min(format.block[1], cols)
            values = values * signs[:, :, None].expand(-1, -1, width).flatten(1)[:, :cols]
        plain = replace(format, scale="fp32", scale_rule="floor")
        data = quantize(values, plain, scale=self.multiplier.abs(), zero_point=self.zero_point).data
        optional = {"global_scale": self.global_scale, "zero_point": self.zero_point}
        return QTensor(data, self.scale, format, shape=values.shape, dtype=values.dtype, **optional)  # type: ignore[arg-type]
