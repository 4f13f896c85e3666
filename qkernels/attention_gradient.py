"""The gradient of attention, for q, a float mask, and keys and values that are floats.

The backward pass works out the softmax again, in fp32, and holds every score while it does.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qkernels import ops


def _floats(parts: list[Tensor], key: str | None, cols: int) -> Tensor:
    """With an axis for the heads of a group."""
    values: Tensor = parts[0].float() if key is None else ops.dequantize(parts, key, cols, None)
    return values[:, :, None]


def _weights(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        queries, keys = (torch.arange(-size, 0, device=scores.device) for size in scores.shape[-2:])
        scores = scores.where(keys <= queries[:, None], -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, arguments: Any) -> Tensor:
        _, k_parts, k_key, v_parts, v_key, value_dim, _, causal, scale = arguments
        ctx.constants = len(k_parts), k_key, v_key, value_dim, causal, scale
        ctx.save_for_backward(q, mask, *k_parts, *v_parts)
        return _below_autograd(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        count, k_key, v_key, value_dim, causal, scale = ctx.constants
        q, mask, *parts = ctx.saved_tensors
        k, v = _floats(parts[:count], k_key, q.shape[3]), _floats(parts[count:], v_key, value_dim)
        groups = k.shape[1], q.shape[1] // max(1, k.shape[1])
        queries, grad = q.float().unflatten(1, groups), grad.transpose(1, 2).float().unflatten(1, groups)
        with torch.autocast(q.device.type, enabled=False):
            weights = _weights((queries @ k.mT * scale).flatten(1, 2), mask, causal).unflatten(1, groups)
            of_weights = grad @ v.mT
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
            gradients = (
                lambda: (of_scores @ k * scale).flatten(1, 2),
                lambda: (of_scores.mT @ queries * scale).sum(2),
                lambda: (weights.mT @ grad).sum(2),
                lambda: of_scores.flatten(1, 2),
            )
            inputs = q, parts[0], parts[count], mask
            wanted = ctx.needs_input_grad[:4]
            return *(
                gradient().sum_to_size(x.shape).to(x.dtype) if needed else None
                for gradient, x, needed in zip(gradients, inputs, wanted, strict=True)
            ), None


def _below_autograd(*arguments: Any) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        result: Tensor = ops.attention(*arguments)
    return result


def _kernel(*arguments: Any) -> Any:
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
        return _below_autograd(*arguments)
    q, k, k_key, v, v_key, _, mask, *_ = arguments
    # Codes have no gradient, though float8 ones could ask for it.
    keys, values = (x[0] if x and key is None else None for x, key in ((k, k_key), (v, v_key)))
    return _Attention.apply(q, keys, values, mask, arguments)


if isinstance(ops.attention, torch._ops.OpOverload):  # Otherwise the kernels failed to load.
    ops.library.impl(ops.attention, _kernel, "Autograd")
