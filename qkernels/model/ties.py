"""Telling transformers which of a quantized model's tensors are tied."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from qkernels.nn import QuantizedLayer


def _real_layer(model: Any, name: str) -> QuantizedLayer | None:
    """The layer whose codes stand for the parameter ``name``, if there is one."""
    owner, _, attribute = name.rpartition(".")
    with suppress(AttributeError):
        layer = model.get_submodule(owner)
        if attribute == "weight" and isinstance(layer, QuantizedLayer) and not layer.simulate:
            return layer
    return None


def _came_apart(model: Any, target: str, source: str) -> bool:
    """Whether two float weights differ, as they do once dequantized from codes of their own."""
    with suppress(AttributeError):
        return model.get_parameter(target) is not model.get_parameter(source)
    return False


def retie(model: Any) -> None:
    """Rewrites the names that ``tie_weights`` and ``save_pretrained`` go by, since those must name tensors.

    Shared codes are tied part by part. A weight that was quantized apart from its partner is no longer tied.
    """
    for prefix, module in model.named_modules():
        declared, ties = vars(module).get("all_tied_weights_keys") or {}, {}
        for target, source in declared.items():
            first, second = _real_layer(module, target), _real_layer(module, source)
            if first is None and second is None:
                if "_tied_weights_keys" not in vars(module) or not _came_apart(module, target, source):
                    ties[target] = source
            elif first is not None and second is not None and first.weight_data is second.weight_data:
                parts = {f"{target}_{part}": f"{source}_{part}" for part in first.weight_format.parts}
                ties |= parts
                for layer in (first, second):  # By target, so that doing this again adds nothing.
                    layer._ties = {**layer._ties, (prefix, target): (ties, tuple(parts))}
        if ties != declared or (declared and "_tied_weights_keys" in vars(module)):
            module._tied_weights_keys = ties
