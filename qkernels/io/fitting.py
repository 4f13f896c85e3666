"""Matching the layers that a checkpoint describes to a model's modules."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from qkernels.io.description import LayerSpec
from qkernels.model import layers
from qkernels.nn import Experts, GroupedLinear, is_experts, is_linear, weight_matrix
from qkernels.nn.dequantized import float_form


def misfit(problem: str) -> ValueError:
    return ValueError(f"load: the checkpoint does not fit this model: {problem}")


def device_of(name: str, module: Any) -> torch.device:
    """That of a layer's weight, be it float or quantized."""
    weight: Any = module.down_proj if is_experts(module) or isinstance(module, Experts) else module
    weight = weight.weight if isinstance(weight, Module) else weight
    if layers.is_sharded(weight):
        raise ValueError(f"load: layer {name!r} is sharded; load first, then shard")
    device: torch.device = weight.device
    return device


def _layer(name: str, module: Any, spec: LayerSpec) -> Module:
    if spec.table:
        kind, fits = "embedding", isinstance(module, torch.nn.Embedding)
    elif spec.experts is not None:
        kind, fits = "experts for", isinstance(module, GroupedLinear)
    else:
        kind, fits = "linear layer", is_linear(module)
    if not fits:
        raise misfit(f"the model has no {kind} {name!r}")
    found = (*weight_matrix(module).shape, getattr(module, "bias", None) is not None)
    if found != (saved := (*spec.shape, spec.bias)):
        raise misfit(f"layer {name!r} has (outputs, inputs, bias) = {found}, but was saved with {saved}")
    with layers.naming(name):
        layer = spec.meta_layer()
        layer.stand_in_for(module)
    for attribute, parameter in layer.named_parameters(recurse=False):
        parameter.requires_grad_(getattr(getattr(module, attribute), "requires_grad", True))
    return layer


def _experts(name: str, module: Any, specs: dict[str, LayerSpec]) -> Module:
    for child, spec in specs.items():
        if spec.experts is None or spec.bias != getattr(module, "has_bias", False):
            raise misfit(f"the experts {name!r} have no {child!r} like the one that was saved")
    with layers.naming(name):
        projections: Any = {child: spec.meta_layer() for child, spec in specs.items()}
    try:
        return Experts(module, **projections)
    except ValueError as error:
        raise misfit(f"in {name!r}, {error}") from None


def by_module(model: Module, specs: dict[str, LayerSpec]) -> dict[str, Any]:
    """``specs``, with those of the same experts gathered in a dict under the experts' name."""
    experts = {
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if is_experts(module) or isinstance(module, Experts)
    }
    gathered: dict[str, Any] = {}
    for name, spec in specs.items():
        parent, _, child = name.rpartition(".")
        if name in experts:
            raise misfit(f"the model has experts at {name!r}, and not one layer")
        if parent in experts and child.endswith("_proj"):
            gathered.setdefault(parent, {})[child] = spec
        else:
            gathered[name] = spec
    return gathered


def new_layers(model: Module, specs: dict[str, LayerSpec]) -> dict[Module, Module]:
    """For each of the model's layers that the checkpoint quantizes, its replacement on the meta device."""
    modules = dict(model.named_modules(remove_duplicate=False))
    gathered, new, made_from = by_module(model, specs), {}, {}
    for name, spec in gathered.items():
        module: Any = modules.get(name)
        new[module] = _experts(name, module, spec) if isinstance(spec, dict) else _layer(name, module, spec)
        made_from[module] = spec
    for name, module in modules.items():
        if module in made_from and gathered.get(name) != made_from[module]:
            raise misfit(f"the model uses layer {name!r} twice, but it was saved as two different layers")
        if isinstance(module, Experts) and module not in new:  # Earlier releases left experts float.
            new[module] = float_form(module)
    return new
