"""Turning a quantized model back into a float one."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from qkernels.fusion import unfuse
from qkernels.model import layers, spared
from qkernels.nn import Embedding, Experts, GroupedLinear, Linear, adapters
from qkernels.nn.dequantized import float_form

Model = TypeVar("Model", bound=torch.nn.Module)

# What transformers puts on a model that it loaded quantized.
_MARKS = ("hf_quantizer", "quantization_method", "is_quantized")


def _unmark(module: Any) -> None:
    state = vars(module)
    if hasattr(type(module), "save_pretrained") and "config" in state:
        for name in _MARKS:
            state.pop(name, None)
        for config in (module.config, module.config.get_text_config(decoder=True)):
            for name in ("quantization_config", "_is_quantized"):
                vars(config).pop(name, None)
    for key, hook in list(module._forward_pre_hooks.items()):
        if hook is layers._in_fp32:
            del module._forward_pre_hooks[key]
    state.pop(adapters.UNMERGED, None)
    spared.remove_hooks(module)


def dequantize_model(model: Model) -> Model:
    """Replaces each quantized layer with a float one of its weight's values, in place, and returns the model.

    Smoothing, rotation and permutation are folded back, and inputs are no longer quantized. Layers that
    shared codes share a weight. A simulated layer keeps its float weight.
    """
    layers.check_model("dequantize_model", model)
    sites, sharers = list[tuple[tuple[str, ...], int]](), dict[int, int]()
    owned = {layer for m in model.modules() if isinstance(m, Experts) for layer in m.projections.values()}
    for module, names in layers.names_by_module(model).items():
        if isinstance(module, GroupedLinear) and module not in owned:
            raise ValueError(f"dequantize_model: {names[0]!r} is a GroupedLinear, which has no float form")
        if isinstance(module, (Linear, Embedding, Experts)):
            codes = module._buffers.get("weight_data")
            can_share = codes is not None and not getattr(module, "replaces_conv1d", False)
            first = sharers.setdefault(id(codes), len(sites)) if can_share else len(sites)
            sites.append((names, first))
    frozen = any(hasattr(module, "peft_config") for module in model.modules())  # Only adapters train.

    def build(index: int) -> torch.nn.Module:
        names, first = sites[index]
        layer: Any = model.get_submodule(names[0])
        weight = None if first == index else model.get_parameter(f"{sites[first][0][0]}.weight")
        module = float_form(layer, weight)
        if frozen:
            for parameter in set(module.parameters()) - set(layer.parameters()):
                parameter.requires_grad_(False)
        return module

    def finish() -> None:
        if sites:
            model.apply(_unmark).apply(unfuse)

    remedy = "to finish, call dequantize_model again"
    layers.replace_all(model, [names for names, _ in sites], build, remedy, "dequantiz", finish)
    return model
