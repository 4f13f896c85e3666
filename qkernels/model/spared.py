"""Opening a state_dict from an earlier release, which chose other layers to quantize."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from qkernels.formats import Format
from qkernels.model import layers
from qkernels.nn import Experts, Linear, is_linear
from qkernels.nn.dequantized import float_form


@dataclass(frozen=True)
class QuantizeIfSaved:
    """A hook for ``load_state_dict``. Pickled models name it."""

    sites: tuple[tuple[str, ...], ...]
    weight: Format
    input: Format | None
    simulate: bool

    def __call__(self, model: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        for names in self.sites:
            module, start = modules.get(names[0]), f"{prefix}{names[0]}."
            if module is None or not is_linear(module) or isinstance(module, Linear):
                continue
            given = {
                name: state_dict.get(start + name) for name in ("smooth", "input_scale", "input_zero_point")
            }
            if f"{start}weight_data" in state_dict or (
                self.simulate and any(v is not None for v in given.values())
            ):
                layer = Linear.from_float(module, self.weight, self.input, simulate=self.simulate, **given)
                layers.replace(model, names, layer)
                layers.adapt(model)


def float_experts_if_saved(
    model: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """A hook for ``load_state_dict``, since experts used to stay float. Pickled models name it."""
    for module, names in layers.names_by_module(model).items():
        if (
            isinstance(module, Experts)
            and getattr(state_dict.get(f"{prefix}{names[0]}.down_proj"), "ndim", 0) == 3
        ):
            layers.replace(model, names, float_form(module))


def remove_hooks(model: torch.nn.Module) -> None:
    for key, wrapped in list(model._load_state_dict_pre_hooks.items()):
        hook = getattr(wrapped, "hook", None)
        if hook is float_experts_if_saved or isinstance(hook, QuantizeIfSaved):
            del model._load_state_dict_pre_hooks[key]
