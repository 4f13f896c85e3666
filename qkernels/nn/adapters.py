"""Merging PEFT's adapters into a quantized layer, and taking them out again.

PEFT merges by writing to ``base_layer.weight``, and has no public way to name another method. So a wrapper's
own ``merge`` runs on a float copy of the layer, which is then quantized again.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qkernels.functional import quantize
from qkernels.layer_input import permuted
from qkernels.nn import inheritance, stored
from qkernels.nn.dequantized import float_form, weight_values
from qkernels.nn.embedding import Embedding
from qkernels.nn.experts import Experts
from qkernels.nn.layer import AFTER_UNPICKLING, check_rounded
from qkernels.nn.linear import Linear
from qkernels.qtensor import QTensor
from qkernels.tensor_like import warn_caller

UNMERGED = "_qkernels_unmerged"  # On a wrapper whose adapters are merged: its weight from before.


@dataclass
class Unmerged:
    """A holder, since ``save`` refuses a module that has a bare QTensor. Pickles name it."""

    weight: QTensor


def _quantized_base(wrapper: Any) -> Any:
    layer = wrapper.get_base_layer()
    return layer if isinstance(layer, (Linear, Embedding)) and not layer.simulate else None


@contextmanager
def _on_floats(wrapper: Any, layer: Any) -> Iterator[Any]:
    """Puts an fp32 copy of ``layer`` in its place. The two share a bias."""
    holder = next(module for module in wrapper.modules() if module._modules.get("base_layer") is layer)
    copy: Any = float_form(layer, torch.nn.Parameter(weight_values(layer, torch.float32), False))
    # PEFT knows a Conv1D's layout only if it wrapped the layer before that was quantized.
    transposed = bool(getattr(wrapper, "fan_in_fan_out", False)) and isinstance(layer, Linear)
    if transposed != getattr(layer, "replaces_conv1d", False):
        copy.weight.data = copy.weight.data.t()
    holder._modules["base_layer"] = copy
    try:
        yield lambda: copy.weight.detach().t() if transposed else copy.weight.detach()
    finally:
        holder._modules["base_layer"] = layer


def _store(layer: Any, values: Tensor) -> None:
    smooth, before = layer._buffers.get("smooth"), weight_values(layer, torch.float32)
    matrix = permuted(values, layer._buffers.get("permutation"))
    divisor = None if smooth is None else smooth.reciprocal()
    rounded = quantize(matrix, layer.weight_format, smooth=divisor, rotate=layer.rotate)
    check_rounded(values, rounded)
    stored.set_weight(layer, rounded)
    layer._untie()
    change = (values - before).norm()
    if change > 0 and (weight_values(layer, torch.float32) - values).norm() > change / 2:
        warn_caller(
            f"merging an adapter into {layer.weight_format} codes rounded much of it away; to keep it whole, "
            "leave it unmerged, or call qkernels.dequantize_model before merging"
        )


def _merging(merge: Any) -> Any:
    @functools.wraps(merge)
    def on_codes(wrapper: Any, *args: Any, **options: Any) -> None:
        if (layer := _quantized_base(wrapper)) is None:
            return merge(wrapper, *args, **options)
        merged = list(wrapper.merged_adapters)
        weight, bias = layer._stored_weight(), layer._parameters.get("bias")
        old_bias = None if bias is None else bias.detach().clone()
        try:
            with _on_floats(wrapper, layer) as values:
                merge(wrapper, *args, **options)
            if wrapper.merged_adapters != merged:
                _store(layer, values())
        except BaseException:
            wrapper.merged_adapters[:] = merged
            stored.set_weight(layer, weight)
            if bias is not None:
                bias.data = old_bias
            raise
        if wrapper.merged_adapters and not merged:
            vars(wrapper)[UNMERGED] = Unmerged(weight)

    return on_codes


def _unmerging(unmerge: Any) -> Any:
    @functools.wraps(unmerge)
    def on_codes(wrapper: Any, *args: Any, **options: Any) -> None:
        if (layer := _quantized_base(wrapper)) is None or not wrapper.merged_adapters:
            unmerge(wrapper, *args, **options)
        else:
            with _on_floats(wrapper, layer) as values:
                unmerge(wrapper, *args, **options)
            if UNMERGED not in vars(wrapper):  # It was merged before it was quantized.
                _store(layer, values())
            else:  # Subtracting the adapter would round a second time.
                stored.set_weight(layer, vars(wrapper)[UNMERGED].weight.to(layer.weight.device))
        vars(wrapper).pop(UNMERGED, None)

    return on_codes


def _wrap(cls: Any) -> None:
    if not hasattr(cls.merge, UNMERGED):
        cls.merge, cls.unmerge = _merging(cls.merge), _unmerging(cls.unmerge)
        setattr(cls.merge, UNMERGED, True)


def _wrap_all() -> None:
    """Unpickling puts a layer in its wrapper unnoticed, but has imported the wrapper's class by then."""
    base = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None)
    classes = base.__subclasses__() if base else []
    for cls in classes:
        classes += cls.__subclasses__()
        if issubclass(cls, Module):
            _wrap(cls)


def _trainable(module: Module) -> Module:
    """``module``, with float layers in the place of its real ones."""
    if isinstance(module, (Linear, Embedding, Experts)) and not getattr(module, "simulate", False):
        plain = float_form(module)
        inheritance.take_hooks(plain, module)
        return plain
    for name, child in module.named_children():
        module._modules[name] = _trainable(child)
    return module


def _notice_wrapper(parent: Module, name: str, child: Module | None) -> Module | None:
    if name == "base_layer" and child is not None and hasattr(type(parent), "unmerge"):
        if any(isinstance(module, (Linear, Embedding)) for module in child.modules()):
            _wrap(type(parent))
    elif name == "original_module" and child is not None and name not in parent._modules:
        # PEFT trains a copy of each of its modules_to_save, and codes would not train.
        return _trainable(child) if type(parent).__module__.startswith("peft.") else None
    return None


# PEFT may be imported and used at any time after a model is quantized, and tells no one.
torch.nn.modules.module.register_module_module_registration_hook(_notice_wrapper)  # type: ignore[arg-type]
AFTER_UNPICKLING.append(_wrap_all)
