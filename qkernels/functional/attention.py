"""Attention over keys and values that may be quantized."""

from __future__ import annotations

import math

from torch import Tensor

from qkernels import ops
from qkernels.qtensor import QTensor, check_float


def _parts(x: Tensor | QTensor) -> tuple[tuple[Tensor, ...], str | None]:
    return (x.parts, x.format.key) if isinstance(x, QTensor) else ((x,), None)


def attention(
    q: Tensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """``softmax(scale * q @ k.T + mask) @ v``, reading quantized keys and values where they lie."""
    check_float("attention: q", q)
    (k_parts, k_key), (v_parts, v_key) = _parts(k), _parts(v)
    keys = k.shape[2]
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, keys)
    scale = 1 / math.sqrt(max(1, q.shape[-1])) if scale is None else scale
    arguments = q, k_parts, k_key, v_parts, v_key, v.shape[-1], 0, keys, mask, causal, scale
    result: Tensor = ops.call(ops.attention, *arguments, parts=k_parts + v_parts)
    return result.transpose(1, 2)
