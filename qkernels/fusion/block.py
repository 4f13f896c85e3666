"""A decoder block as three operator calls, for any number of tokens and any cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_call_boxed

from qkernels import ops
from qkernels.cache import CachedTokens
from qkernels.fusion.forward import TRIAL_TOKENS, FusedForward, Mismatch, check_trial
from qkernels.fusion.plan import BlockPlan, Unfusable

# As in ops.call.
_BEFORE: Any = getattr(ops.before_attention, "_handle", None)
_ATTENTION: Any = getattr(ops.attention_no_grad, "_handle", None)
_AFTER: Any = getattr(ops.after_attention, "_handle", None)

# A model hands these on to its blocks.
SHARED_KEYWORDS = frozenset(
    {
        "attention_mask",
        "position_ids",
        "cache",
        "past_key_values",
        "cache_position",
        "use_cache",
        "return_dict",
    }
)


def cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


class FusedBlock(FusedForward):
    keywords = SHARED_KEYWORDS | {"position_embeddings", "output_hidden_states"}

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if len(args) != 1 or type(x := args[0]) is not Tensor or kwargs.get("position_embeddings") is None:
            return False
        mask = kwargs.get("attention_mask")
        return mask is None or (
            type(mask) is Tensor
            and mask.dim() == 4
            and mask.dtype in (torch.bool, x.dtype)
            and mask.shape[3] > 1
        )

    def run(self, plan: BlockPlan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        (x,), norms, mask, cache = args, plan.norms.fetch(), kwargs.get("attention_mask"), cache_in(kwargs)
        if x.dtype is not norms[-1].dtype:
            return None
        try:
            q, k, v = _before(plan, x, norms, kwargs["position_embeddings"])
        except (ValueError, NotImplementedError):
            return None
        if cache is not None:
            # Early releases of transformers 5 tell a static cache where to write.
            where = [{"cache_position": kwargs["cache_position"]}] if "cache_position" in kwargs else []
            k, v = cache.update(k, v, plan.index, *where)
        return _after(plan, x, norms, _attend(plan, q, k, v, mask))

    def plan_and_try(self) -> BlockPlan:
        """Each step of the trial starts from the block's own result for the last.

        Otherwise one differing bit could flip an input's code, and the difference would grow at each layer.
        """
        plan = BlockPlan(self.module)
        if plan.watch.has_hooks():
            raise Unfusable("a module in it has a hook")
        norms, generator = plan.norms.fetch(), torch.Generator().manual_seed(0)

        def random(cols: int) -> Tensor:
            return torch.randn(1, TRIAL_TOKENS, cols, generator=generator, device="cpu")

        dtype, turns = norms[0].dtype, random(plan.head_dim // 2).repeat(1, 1, 2)
        x, angles = (0.05 * random(len(norms[0]))).to(dtype), (turns.cos().to(dtype), turns.sin().to(dtype))
        own = _Recorder()
        with plan.attention.o_proj.register_forward_pre_hook(own):
            expected = self.own_forward(x, position_embeddings=angles, **{self.cache_keyword: own})
        try:
            q, k, v = _before(plan, x, norms, angles)
            attended = _attend(plan, q, own.keys, own.values, None)
            out = _after(plan, x, norms, own.attended.view_as(attended))
        except ValueError as error:
            raise Mismatch(f"the kernels refuse it ({error})") from None
        check_trial("keys", k.transpose(1, 2), own.keys.transpose(1, 2))
        check_trial("values", v.transpose(1, 2), own.values.transpose(1, 2))
        check_trial("attention", attended, own.attended)
        check_trial("output", out - x, expected - x)
        return plan


def _before(plan: BlockPlan, x: Tensor, norms: list[Tensor], angles: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _dispatch_call_boxed(_BEFORE, x, norms[:-1], plan.eps, *plan.before.arguments(), *angles)


def _attend(plan: BlockPlan, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """As in transformers, several queries without a mask are causal, and the first in their cache."""
    if mask is None and 1 < q.shape[2] < k.shape[2]:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if type(k) is type(v) is CachedTokens and k.belong_with(v):
        return k.attend(q, mask, mask is None, plan.scale)
    return _dispatch_call_boxed(
        _ATTENTION, q, [k], None, [v], None, plan.head_dim, mask, mask is None, plan.scale
    )


def _after(plan: BlockPlan, x: Tensor, norms: list[Tensor], attended: Tensor) -> Tensor:
    return _dispatch_call_boxed(
        _AFTER, x, attended, norms[-1], plan.eps, *plan.after.arguments(), plan.activation
    )


class _Recorder:
    """Stands in for a cache, and for a hook on the output projection."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values
        return keys, values

    def __call__(self, module: torch.nn.Module, args: tuple[Tensor]) -> None:
        self.attended = args[0]
