"""ModelOpt's ``cuda_ext_mx``: fake quantization of small blocks, for the MX formats and NVFP4."""

from __future__ import annotations

from enum import IntEnum

from torch import Tensor

from qkernels import ops
from qkernels.compat._arguments import check_tensor
from qkernels.compat.modelopt import _ops
from qkernels.qtensor import FLOAT_DTYPES

__all__ = ["Types", "convert_to_exmy", "fused_amax_convert"]


class Types(IntEnum):
    """Element and scale types. csrc/compat/modelopt/problems.h has them in the same order."""

    E4M3 = 0
    E5M2 = 1
    INT8 = 2
    E0M3 = 3
    E1M2 = 4
    E3M0 = 5
    E2M1 = 6
    E3M2 = 7
    E2M3 = 8
    E8M0 = 9


def _number(name: str, type: Types) -> int:
    if not isinstance(type, int):
        raise TypeError(f"{name} is {type!r}; it must be a member of Types")
    return int(type)


def convert_to_exmy(x: float, format: Types) -> float:
    """The value of a type nearest to ``x``, saturating. ``E8M0`` gives 0."""
    value: float = _ops.round_number(float(x), _number("convert_to_exmy: format", format))
    return value


def fused_amax_convert(
    inputs: Tensor, block_size: int, format: Types, scale_format: Types, global_amax: Tensor | None = None
) -> Tensor:
    """Fake-quantizes blocks of 8, 16 or 32 along the last dimension, each by its own largest magnitude.

    An ``E8M0`` scale is the least power of two that avoids saturation, where the OCP rule rounds down. Other
    scales are relative to ``global_amax`` if it is given: one value, or one for each row.
    """
    check_tensor("fused_amax_convert: inputs", inputs, FLOAT_DTYPES)
    types = (
        _number("fused_amax_convert: format", format),
        _number("fused_amax_convert: scale_format", scale_format),
    )
    if global_amax is not None:
        global_amax = _ops.as_amax("fused_amax_convert: global_amax", global_amax)
    result: Tensor = ops.call(_ops.block_cast, inputs, block_size, *types, global_amax)
    return result
