"""Attention over keys and values that may be quantized."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from qkernels import attention_gradient as attention_gradient
from qkernels import ops
from qkernels.formats import FLOAT_DTYPES
from qkernels.functional.arguments import needs_grad
from qkernels.no_gradient import marked
from qkernels.parts import Parts, shares_no_scale
from qkernels.qtensor import QTensor, check_float

Shape = tuple[int, ...]


def _padded(shape: Sequence[int], rank: int) -> Shape:
    return (*(1,) * (rank - len(shape)), *shape)


def _fits(shape: Sequence[int], full: Sequence[int]) -> bool:
    return all(size == 1 or size == other for size, other in zip(shape, full, strict=True))


def _scores_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    """``[..., heads, queries, keys]``, for operands of one rank."""
    if q[-1] != k[-1]:
        raise ValueError(f"attention: q has {q[-1]} columns but k has {k[-1]}; they must match")
    if k[-2] != v[-2]:
        raise ValueError(f"attention: k has {k[-2]} tokens but v has {v[-2]}; they must match")
    batch = q[:-3]
    if not batch == k[:-3] == v[:-3]:
        batch = tuple(a if a != 1 else b if b != 1 else c for a, b, c in zip(batch, k, v, strict=False))
        if not (_fits(k[:-3], batch) and _fits(v[:-3], batch)):
            raise ValueError(
                f"attention: the batches {q[:-3]}, {k[:-3]} and {v[:-3]} of q, k and v do not broadcast"
            )
    heads = q[-3] if q[-3] != 1 else k[-3] if k[-3] != 1 else v[-3]
    for name, own in (("k", k[-3]), ("v", v[-3])):
        if (heads % own if own else heads) != 0:
            raise ValueError(f"attention: q has {q[-3]} heads and {name} has {own}; {name}'s must divide q's")
    return (*batch, heads, q[-2], k[-2])


def _as_batch(x: Tensor, batch: Shape, last: Shape) -> Tensor:
    """Four dimensions, of which the first is 1 or the whole batch."""
    if x.dim() == 4 and len(batch) == 1:
        return x
    if all(size == 1 for size in x.shape[:-3]):
        return x.reshape(1, *last)
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _operand(x: Tensor | QTensor, shape: Shape, batch: Shape, heads: int) -> tuple[Parts, str | None]:
    """Its parts and format, with that many heads."""
    if isinstance(x, QTensor):
        data, *rest = x.parts
        is_whole = shape[:-3] == batch or all(size == 1 for size in shape[:-3])
        if is_whole and shape[-3] == heads and (not x.batched or shares_no_scale(x.format, shape[-3:])):
            if x.batched:
                rest = [part.flatten(0, 1) if part.dim() == 3 else part for part in rest]
            return (_as_batch(data, batch, (*shape[-3:-1], data.shape[-1])), *rest), x.format.key
        x = x.detach().dequantize(torch.float32)  # The kernels cannot find its scales.
    x = _as_batch(x, batch, shape[-3:])
    return (x if shape[-3] == heads else x.repeat_interleave(heads // shape[-3], 1),), None


def _mask(mask: Tensor, scores: Shape) -> Tensor:
    if not isinstance(mask, Tensor) or (mask.dtype is not torch.bool and mask.dtype not in FLOAT_DTYPES):
        found = mask.dtype if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise TypeError(
            f"attention: mask is {found}; it must be a tensor of bool, float32, float16 or bfloat16"
        )
    shape = _padded(mask.shape, len(scores))
    if len(shape) > len(scores) or not _fits(shape, scores):
        raise ValueError(f"attention: mask has shape {tuple(mask.shape)}; it must broadcast to {scores}")
    mask = _as_batch(mask, scores[:-3], shape[-3:])
    return mask if shape[-1] == scores[-1] else mask.expand(-1, -1, -1, scores[-1])


def attention(
    q: Tensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """``softmax(scale * q @ k.T + mask) @ v`` in fp32, reading quantized keys and values where they lie.

    The result has q's dtype. A query that sees no key gives zeros. Every float tensor gets a gradient.

    Args:
        q: ``[..., heads, queries, dim]``. The dimensions before the heads broadcast.
        k: ``[..., kv_heads, keys, dim]``. Each head serves ``heads / kv_heads`` consecutive heads of ``q``.
        v: ``[..., kv_heads, keys, value_dim]``, in any format or none.
        mask: broadcasts to ``[..., heads, queries, keys]``. Floats are added to the scores, and False keeps a
            key from a query.
        causal: the last query sees every key, and each earlier one a key fewer. It may be given with a mask.
        scale: by default, ``1 / sqrt(dim)``.
    """
    check_float("attention: q", q)
    for name, x in (("k", k), ("v", v)):
        if not isinstance(x, QTensor):
            check_float("attention: ", x, name)
    if not isinstance(causal, bool):
        raise TypeError(f"attention: causal is a {type(causal).__name__}; it must be True or False")
    if scale is not None and (
        isinstance(scale, bool) or not isinstance(scale, (float, Real, torch.SymFloat))
    ):
        raise TypeError(f"attention: scale is a {type(scale).__name__}; it must be a number")
    shapes = q.shape, k.shape, v.shape
    ranks = [len(shape) for shape in shapes]
    if min(ranks) < 2:
        found = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"attention: q, k and v have shapes {found}; each must be [..., tokens, columns]")
    rank = max(ranks)
    q_shape, k_shape, v_shape = (_padded(shape, max(rank, 4)) for shape in shapes)
    scores = _scores_shape(q_shape, k_shape, v_shape)
    batch, (heads, queries, _), dim, value_dim = scores[:-3], scores[-3:], q_shape[-1], v_shape[-1]
    if mask is not None:
        mask = _mask(mask, scores)
    q = _as_batch(q, batch, q_shape[-3:])
    if q_shape[:-2] != scores[:-2]:
        q = q.expand(math.prod(batch), heads, -1, -1)
    kv_heads = k_shape[-3] if k_shape[-3] == v_shape[-3] else heads
    k_parts, k_key = _operand(k, k_shape, batch, kv_heads)
    v_parts, v_key = _operand(v, v_shape, batch, kv_heads)
    scale = 1 / math.sqrt(max(1, dim)) if scale is None else float(scale)

    op = ops.attention if needs_grad(q, mask) | needs_grad(k_parts[0], v_parts[0]) else ops.attention_no_grad
    arguments = q, k_parts, k_key, v_parts, v_key, value_dim, mask, causal, scale
    out: Tensor = ops.call(op, *arguments, parts=k_parts + v_parts).transpose(1, 2)
    if rank != 4:
        out = out.reshape((*batch, heads, queries, value_dim)[-rank:])
    return marked(out, *(x._marker for x in (k, v) if isinstance(x, QTensor)))
