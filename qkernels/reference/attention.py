"""Attention."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qkernels.qtensor import QTensor
from qkernels.reference.casts import dequantize


def per_head(x: Tensor | QTensor, q: Tensor) -> Tensor:
    """Keys or values in fp64, with each head repeated for the heads of q that it serves."""
    values = (dequantize(x, torch.float32) if isinstance(x, QTensor) else x).double()
    if min(q.dim(), values.dim()) < 3 or not 0 < values.shape[-3] < q.shape[-3]:
        return values
    return values.repeat_interleave(q.shape[-3] // values.shape[-3], -3)


def scale_of(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(1, q.shape[-1])) if scale is None else scale


def weights(q: Tensor, k: Tensor | QTensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    """The softmax, in fp64."""
    scores = q.double() @ per_head(k, q).mT * scale_of(q, scale)
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask)
    if causal:
        seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores = scores.where(seen.tril(scores.shape[-1] - scores.shape[-2]), -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)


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
    return (weights(q, k, mask, causal, scale) @ per_head(v, q)).to(q.dtype)
