"""Attention."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qkernels.qtensor import QTensor
from qkernels.reference.casts import dequantize


def attention(
    q: Tensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """What :func:`qkernels.attention` gives, computed in fp64."""
    group = q.shape[-3] // max(1, k.shape[-3])
    keys, values = (
        (dequantize(x, torch.float32) if isinstance(x, QTensor) else x).double().repeat_interleave(group, -3)
        for x in (k, v)
    )
    scores = q.double() @ keys.mT * (1 / math.sqrt(max(1, q.shape[-1])) if scale is None else scale)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask)
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.where(seen.tril(scores.shape[-1] - scores.shape[-2]), -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return (scores.softmax(-1).masked_fill(sees_nothing, 0) @ values).to(q.dtype)
