"""What takes the place of a module's ``forward``: when it steps aside, and how it follows changes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from qkernels.fusion.plan import Unfusable

TRIAL_TOKENS = 7
_TOLERANCE = 0.02  # Relative. bf16 attention differs from torch's by a quarter of that.


class Mismatch(Unfusable):
    """The trial failed."""


def check_trial(name: str, got: Tensor, wanted: Tensor) -> None:
    """Compares them token by token. The median passes over a token with a flipped code."""
    got, wanted = (tensor.float().reshape(TRIAL_TOKENS, -1) for tensor in (got, wanted))
    if not ((got - wanted).norm(dim=1) - _TOLERANCE * wanted.norm(dim=1)).median() <= 0:
        raise Mismatch(f"its {name} would change")


class FusedForward:
    """A subclass makes a plan with a ``watch``, and runs it on the ``keywords`` that it understands."""

    keywords: frozenset[str]

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module.__dict__.get("forward", self), FusedForward):
            raise Unfusable("it has been given another forward")
        self.module: Any = module
        # It depends on transformers' version.
        self.cache_keyword = "cache" if "cache" in self.__signature__.parameters else "past_key_values"
        self._plan, self._calls_without_plan = self._tried_plan(), 0

    def plan_and_try(self) -> Any:
        """A plan that has given what the module's own code gives."""
        raise NotImplementedError

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        raise NotImplementedError

    def run(self, plan: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, or None with nothing changed if the kernels refuse."""
        raise NotImplementedError

    def own_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __getstate__(self) -> dict[str, Any]:
        """A plan points into the modules' dicts, so a copy makes its own."""
        return {**self.__dict__, "_plan": None, "_calls_without_plan": 0}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            not (is_compiling() or is_grad_enabled() or _is_any_autocast_enabled())
            and not (_is_torch_function_mode_enabled() or forward_ad._current_level >= 0)
            and not (_global_forward_hooks or _global_forward_pre_hooks)
            and self.keywords.issuperset(kwargs)
            and self.takes(args, kwargs)
            and (plan := self.current_plan()) is not None
            and not plan.watch.has_hooks()
        ):
            try:
                result = self.run(plan, args, kwargs)
            except MemoryError as error:  # As in ops.call.
                raise torch.OutOfMemoryError(str(error)) from None
            if result is not None:
                return result
        return self.own_forward(*args, **kwargs)

    def current_plan(self) -> Any:
        """None while the module cannot be fused, as from when an adapter is added until it is merged."""
        if self._plan is not None and self._plan.watch.is_current():
            return self._plan
        calls = self._calls_without_plan = 1 if self._plan is not None else self._calls_without_plan + 1
        self._plan = None
        if calls <= 2 or calls % 64 == 0:  # Even a plan that fails takes time to make.
            try:
                self._plan = self._tried_plan()
            except Mismatch:
                self.module.__dict__.pop("forward", None)
            except Unfusable:
                pass
        return self._plan

    def _tried_plan(self) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self.plan_and_try()
