"""The ``forward`` of a fused block."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _dispatch_call_boxed, _has_torch_function_unary, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from qkernels import ops
from qkernels.fusion.cache import commit, make_room
from qkernels.fusion.plan import Plan, Unfusable

# As in ops.call.
_BEFORE: Any = getattr(ops.before_attention, "_handle", None)
_ATTENTION: Any = getattr(ops.attention, "_handle", None)
_AFTER: Any = getattr(ops.after_attention, "_handle", None)
_USUAL_KEYWORDS = {
    "attention_mask",
    "position_embeddings",
    "position_ids",
    "output_hidden_states",
    "return_dict",
}
_USUAL_KEYWORDS |= {"cache", "past_key_values", "cache_position", "use_cache"}
_TRIAL_TOKENS = 7
_TOLERANCE = 0.02  # Relative. bf16 attention differs from torch's by a quarter of that.


class FusedForward:
    """Takes the place of one block's ``forward``, and falls back on it."""

    def __init__(self, block: torch.nn.Module) -> None:
        from transformers import DynamicCache, DynamicLayer

        if not isinstance(block.__dict__.get("forward", self), FusedForward):
            raise Unfusable("it has been given another forward")
        self.block = block
        self._appendable = DynamicCache, DynamicLayer
        self._plan: Plan | None = _tried_plan(block)

    def __getstate__(self) -> dict[str, Any]:
        """A plan points into the modules' dicts, so a copy makes its own."""
        return {**self.__dict__, "_plan": None}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.block).forward.__get__(self.block))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            not is_compiling()
            and len(args) == 1
            and type(x := args[0]) is Tensor
            and not (is_grad_enabled() or _is_any_autocast_enabled() or _has_torch_function_unary(x))
            and not (_global_forward_hooks or _global_forward_pre_hooks or forward_ad._current_level >= 0)
            and _USUAL_KEYWORDS.issuperset(kwargs)
        ):
            plan = self._plan
            if plan is None or not plan.is_current():
                plan = self._plan = self._new_plan()
            if plan is not None and not plan.has_hooks() and _is_plain_attention(plan):
                try:
                    result = self._run(plan, x, kwargs)
                except MemoryError as error:  # As in ops.call.
                    raise torch.OutOfMemoryError(str(error)) from None
                if result is not None:
                    return result
        return type(self.block).forward(self.block, *args, **kwargs)

    def _new_plan(self) -> Plan | None:
        """For a block that has changed since it was fused, as when an adapter is added or merged."""
        try:
            return _tried_plan(self.block)
        except _Mismatch:
            del self.block.forward  # Or every call would try it again.
        except Unfusable:
            pass
        return None

    def _run(self, plan: Plan, x: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
        """None if the kernels do not take the arguments. The cache is then as it was."""
        norms, mask, angles = plan.norms(), kwargs.get("attention_mask"), kwargs.get("position_embeddings")
        if angles is None or not x.is_cpu or x.dtype is not norms[1].dtype:
            return None
        if mask is not None and not _is_plain_mask(mask, x):
            return None
        cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
        layer = None
        if type(cache) is self._appendable[0] and not cache.offloading and plan.index < len(cache.layers):
            layer = cache.layers[plan.index]
        appends = type(layer) is self._appendable[1]
        try:
            batch, tokens, _ = x.shape
            if appends:
                k, v, held = make_room(layer, x, plan.kv_heads, plan.head_dim)
            else:
                k, v, held = *(x.new_empty(batch, plan.kv_heads, tokens, plan.head_dim) for _ in "kv"), 0
            q = _before(plan, x, norms, angles, k, v, held)
        except (ValueError, NotImplementedError):
            return None
        keys = held + tokens
        if appends:
            commit(layer, k, v, keys)
        elif cache is not None:
            # Early releases of transformers 5 tell a static cache where to write.
            where = [{"cache_position": kwargs["cache_position"]}] if "cache_position" in kwargs else []
            k, v = cache.update(k, v, plan.index, *where)
            keys = k.shape[2]
        if type(k) is not Tensor:  # A quantized cache, which knows how it is to be read.
            from transformers.integrations.sdpa_attention import sdpa_attention_forward

            attended = sdpa_attention_forward(plan.attention, q, k, v, mask, scaling=plan.scale)[0]
        else:
            attended = _attend(plan, q, k, v, tokens if mask is None and tokens > 1 else keys, mask)
        return _after(plan, x, norms, attended)


class _Mismatch(Unfusable):
    pass


def _is_plain_attention(plan: Plan) -> bool:
    attention = plan.attention
    drops = attention.training and attention.attention_dropout
    # The config's attributes take microseconds to read.
    implementation = object.__getattribute__(plan.config, "__dict__").get("_attn_implementation_internal")
    return implementation == "sdpa" and attention.is_causal and not drops


def _is_plain_mask(mask: Any, x: Tensor) -> bool:
    return (
        type(mask) is Tensor and mask.dim() == 4 and mask.dtype in (torch.bool, x.dtype) and mask.shape[3] > 1
    )


def _before(plan: Plan, x: Tensor, norms: list[Any], angles: Any, k: Tensor, v: Tensor, held: int) -> Tensor:
    layers = plan.before
    return _dispatch_call_boxed(
        _BEFORE, x, norms[0], norms[2], norms[3], plan.eps, layers.tensors(), layers.formats, layers.options,
        *angles, k, v, held,
    )  # fmt: skip


def _attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor, keys: int, mask: Tensor | None) -> Tensor:
    """As in transformers, attention without a mask is causal."""
    return _dispatch_call_boxed(
        _ATTENTION, q, [k], None, [v], None, plan.head_dim, 0, keys, mask, mask is None, plan.scale
    )


def _after(plan: Plan, x: Tensor, norms: list[Any], attended: Tensor) -> Tensor:
    layers = plan.after
    return _dispatch_call_boxed(
        _AFTER, x, attended, norms[1], plan.eps, layers.tensors(), layers.formats, layers.options,
        plan.activation,
    )  # fmt: skip


class _Recorder:
    """Stands in for a cache, and for a hook on the output projection."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = keys, values
        return keys, values

    def __call__(self, module: torch.nn.Module, args: tuple[Tensor]) -> None:
        self.attended = args[0]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _tried_plan(block: Any) -> Plan:
    """The block's plan, once each step has given what the block's own code gives.

    Each step starts from the block's own result for the last. Otherwise one differing bit could flip an
    input's code, and the difference would grow from layer to layer.
    """
    plan = Plan(block)
    if plan.has_hooks():
        raise Unfusable("a module in it has a hook")
    if not _is_plain_attention(plan):
        raise Unfusable("its attention is not causal sdpa without dropout")
    norms, generator = plan.norms(), torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(1, _TRIAL_TOKENS, *shape, generator=generator, device="cpu")

    dtype = norms[0].dtype
    x, turns = (0.05 * random(len(norms[0]))).to(dtype), random(plan.head_dim // 2).repeat(1, 1, 2)
    angles = turns.cos().to(dtype), turns.sin().to(dtype)
    own = _Recorder()
    keyword = "cache" if "cache" in inspect.signature(type(block).forward).parameters else "past_key_values"
    with plan.attention.o_proj.register_forward_pre_hook(own):
        expected = type(block).forward(block, x, position_embeddings=angles, **{keyword: own})
    k, v = torch.empty_like(own.keys.contiguous()), torch.empty_like(own.values.contiguous())
    try:
        q = _before(plan, x, norms, angles, k, v, 0)
        attended = _attend(plan, q, own.keys, own.values, _TRIAL_TOKENS, None)
        out = _after(plan, x, norms, own.attended.view_as(attended))
    except ValueError as error:
        raise _Mismatch(f"the kernels refuse it ({error})") from None
    steps = {
        "keys": (k.transpose(1, 2), own.keys.transpose(1, 2)),
        "values": (v.transpose(1, 2), own.values.transpose(1, 2)),
        "attention": (attended, own.attended),
        "output": (out - x, expected - x),
    }
    for name, pair in steps.items():
        got, wanted = (tensor.float().reshape(_TRIAL_TOKENS, -1) for tensor in pair)
        # The median passes over a token with a flipped code.
        if not ((got - wanted).norm(dim=1) - _TOLERANCE * wanted.norm(dim=1)).median() <= 0:
            raise _Mismatch(f"its {name} would change")
    return plan
