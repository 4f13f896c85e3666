"""Opening a state_dict from version 0.1, which quantized some layers that are now left float."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from qkernels.formats import Format
from qkernels.model import layers
from qkernels.nn import Linear, is_linear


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
