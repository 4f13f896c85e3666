"""A step of generation as one operator call for all of a model's blocks.

Any other call runs the model's own ``forward``, and so its fused blocks one by one.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_call_boxed

from qkernels import ops
from qkernels.fusion.block import SHARED_KEYWORDS, FusedBlock, cache_in
from qkernels.fusion.cache import float_room, paged_room
from qkernels.fusion.forward import TRIAL_TOKENS, FusedForward, Mismatch, check_trial
from qkernels.fusion.plan import Projections, Unfusable, take_norms
from qkernels.fusion.watch import Lookups, Watch

_STEP: Any = getattr(ops.decode_step, "_handle", None)  # As in ops.call.


class StepPlan:
    """The plans of a model's blocks, end to end."""

    def __init__(self, model: Any) -> None:
        from transformers import DynamicCache, DynamicLayer
        from transformers.modeling_outputs import BaseModelOutputWithPast

        self.cache_type, self.output_type = DynamicCache, BaseModelOutputWithPast
        self.watch, self.norms = watch, norms = Watch(), Lookups()
        config, plans = model.config, []
        recorded = config.output_hidden_states or config.output_attentions
        if recorded or not config.return_dict or not getattr(config, "is_causal", True):
            raise Unfusable("its config asks for other outputs")
        watch.add(config, "output_hidden_states", "_output_attentions", "return_dict", "is_causal")
        watch.add(config, "num_hidden_layers", "sliding_window")
        watch.add(model, "config", "layers")
        watch.add(model.layers, *map(str, range(len(model.layers) + 1)))
        for block in model.layers:
            forward = block.__dict__.get("forward")
            if not isinstance(forward, FusedBlock) or (plan := forward.current_plan()) is None:
                raise Unfusable("a block is not fused")
            watch.add(block, "forward")
            watch.add_hooks(block)
            watch.extend(plan.watch)
            norms.extend(plan.norms)
            plans.append(plan)
        self.eps = take_norms(watch, [(model, "norm")], norms)
        settings = {(plan.eps, plan.activation, plan.scale) for plan in plans}
        in_order = [plan.index for plan in plans] == list(range(config.num_hidden_layers))
        if len(settings) != 1 or plans[0].eps != self.eps or not in_order:
            raise Unfusable("its blocks differ")
        _, self.activation, self.scale = settings.pop()
        self.layers = Projections(layer for plan in plans for layer in plan.layers)
        self.cache_layers = [DynamicLayer] * len(plans)
        # A cache made without the config keeps the tokens that have left a window.
        self.window = getattr(config, "sliding_window", None)


class FusedStep(FusedForward):
    keywords = SHARED_KEYWORDS | {"input_ids", "inputs_embeds"}

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        ids = kwargs.get("input_ids")
        return (
            not args
            and type(ids) is Tensor
            and ids.dim() == 2
            and ids.shape[1] == 1
            and kwargs.get("inputs_embeds") is None
            and cache_in(kwargs) is not None
            and kwargs.get("return_dict", True) is True
        )

    def run(self, plan: StepPlan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.module
        cache, mask, use_cache = cache_in(kwargs), kwargs.get("attention_mask"), kwargs.get("use_cache")
        if not isinstance(cache, plan.cache_type) or cache.offloading:
            return None
        if not (model.config.use_cache if use_cache is None else use_cache) or not (
            mask is None or type(mask) is Tensor
        ):
            return None
        room = None
        if type(cache) is plan.cache_type and list(map(type, cache.layers)) == plan.cache_layers:
            room = float_room(cache.layers)
        elif type(cache).update is plan.cache_type.update and len(cache.layers) == len(plan.cache_layers):
            room = paged_room(cache.layers)
        if room is None:
            return None
        held = room.held
        if plan.window is not None and held >= plan.window:
            return None
        positions, modules = kwargs.get("position_ids"), model._modules
        x = modules["embed_tokens"](kwargs["input_ids"])
        angles = modules["rotary_emb"](
            x, x.new_full((1, 1), held, dtype=torch.long) if positions is None else positions
        )
        try:
            out = _dispatch_call_boxed(
                _STEP, x, plan.norms.fetch(), plan.eps, *plan.layers.arguments(), *angles,
                plan.activation, plan.scale, room.tensors, room.format, held,
                None if mask is None else mask.bool(),
            )  # fmt: skip
        except (ValueError, NotImplementedError):
            return None
        room.commit()
        return plan.output_type(last_hidden_state=out, **{self.cache_keyword: cache})

    def plan_and_try(self) -> StepPlan:
        """The trial is a batch of second tokens, beside the model's own ``forward`` over its fused blocks."""
        plan = StepPlan(self.module)
        outer = Watch()
        for name in ("embed_tokens", "rotary_emb"):
            outer.add_hooks(self.module.get_submodule(name))
        if plan.watch.has_hooks() or outer.has_hooks():
            raise Unfusable("a module in it has a hook")
        ids = torch.arange(2 * TRIAL_TOKENS, device="cpu").view(2, -1, 1) % self.module.config.vocab_size
        first = plan.cache_type()
        self.own_forward(input_ids=ids[0], use_cache=True, **{self.cache_keyword: first})
        caches = first, copy.deepcopy(first)
        own, ours = ({"input_ids": ids[1], "use_cache": True, self.cache_keyword: cache} for cache in caches)
        if (out := self.run(plan, (), ours)) is None:
            raise Mismatch("the kernels refuse it")
        check_trial("output", out.last_hidden_state, self.own_forward(**own).last_hidden_state)
        return plan
