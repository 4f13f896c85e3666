"""Opening a state_dict from an earlier release, which chose other layers to quantize."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from qkernels.formats import Format
from qkernels.model import layers
from qkernels.nn import Experts, Linear, inheritance, is_experts, is_linear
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


@dataclass(frozen=True)
class FloatIfSaved:
    """A hook for ``load_state_dict``, for layers that used to stay float. Pickled models name it."""

    sites: tuple[tuple[str, ...], ...]

    def __call__(self, model: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        for names in self.sites:
            module: Any = modules.get(names[0])
            is_real = isinstance(module, (Experts, Linear)) and not getattr(module, "simulate", False)
            weight = "down_proj" if isinstance(module, Experts) else "weight"
            if is_real and getattr(state_dict.get(f"{prefix}{names[0]}.{weight}"), "ndim", 0) > 1:
                layers.replace(model, names, float_form(module))


def used_to_stay_float(module: torch.nn.Module) -> bool:
    return is_experts(module) or inheritance.spells_out_product(module)


def remove_hooks(model: torch.nn.Module) -> None:
    for key, wrapped in list(model._load_state_dict_pre_hooks.items()):
        hook = getattr(wrapped, "hook", None)
        if isinstance(hook, (FloatIfSaved, QuantizeIfSaved)):
            del model._load_state_dict_pre_hooks[key]
