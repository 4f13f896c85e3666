"""Reads a decoder block into the arguments of the operators in csrc/ops/decoder.cpp."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from qkernels.fusion.watch import Lookups, Watch
from qkernels.nn import Linear

# A trial on a few tokens cannot see a clamp, or a scaling of late positions. So only models whose code is
# known to have none are tried.
ARCHITECTURES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_FAMILIES = [f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}" for name in ARCHITECTURES]
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu", "ReLU": "relu"}
# A layer's optional tensors, in the order of their bits in csrc/ops/projections.h.
_EXTRAS = ("bias", "input_scale", "input_zero_point", "smooth")


class Unfusable(Exception):
    """Says why."""


def _class_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def is_known(module: Module | None, kind: str) -> bool:
    """Whether it is a known architecture's own class of that kind, such as its ``DecoderLayer``."""
    name = _class_of(module)
    return name.endswith(kind) and name.removesuffix(kind) in _FAMILIES


def take(watch: Watch, parent: Module, name: str, kind: str | None = None) -> Any:
    """Watches and returns a submodule that the kernels stand in for."""
    child = parent._modules.get(name)
    if child is None or (kind and not is_known(child, kind)):
        raise Unfusable(f"its {name} is a {_class_of(child)}")
    if "forward" in child.__dict__:
        raise Unfusable(f"its {name} has been given another forward")
    watch.add(parent, name)
    watch.add(child, "forward")
    watch.add_hooks(child)
    return child


def _take_linear(watch: Watch, parent: Module, name: str) -> Linear:
    layer = parent._modules.get(name)
    if type(layer) is torch.nn.Linear or (type(layer) is Linear and layer.simulate):
        raise Unfusable(f"its {name} has a float weight")
    if type(layer) is not Linear:
        raise Unfusable(f"its {name} is a {_class_of(layer)}")
    if layer.permutation is not None:
        raise Unfusable(f"its {name} permutes its input")
    if not layer.weight_data.is_cpu:
        raise Unfusable(f"it is on {layer.weight_data.device}, and only the CPU has the fused kernels")
    absent = [extra for extra in _EXTRAS if getattr(layer, extra) is None]
    watch.add(layer, "weight_format", "input_format", "rotate", "permutation", *absent)
    return take(watch, parent, name)


class Projections:
    """Linear layers as the operators take them. Their tensors are read anew for each call."""

    def __init__(self, layers: Iterable[Linear]) -> None:
        self._tensors = Lookups()
        places: dict[str, int] = {}
        options = []
        for layer in layers:
            extras = [name for name in _EXTRAS if getattr(layer, name) is not None]
            for name in (*layer._weight_buffers, *extras):
                self._tensors.add(layer, name)
            weight, input = (
                -1 if format is None else places.setdefault(format.key, len(places))
                for format in (layer.weight_format, layer.input_format)
            )
            options.append(
                [weight, input, sum(1 << _EXTRAS.index(name) for name in extras), layer.rotate or 1]
            )
        self._formats, self._options = list(places), torch.tensor(options, device="cpu")

    def arguments(self) -> tuple[Any, ...]:
        return self._tensors.fetch(), self._formats, self._options


class BlockPlan:
    """What a block is made of."""

    def __init__(self, block: Module) -> None:
        self.watch = watch = Watch()
        self.attention = attention = take(watch, block, "self_attn", "Attention")
        mlp = take(watch, block, "mlp", "MLP")
        self.layers = [_take_linear(watch, attention, f"{name}_proj") for name in "qkvo"]
        self.layers += [_take_linear(watch, mlp, f"{name}_proj") for name in ("gate", "up", "down")]
        self.before, self.after = Projections(self.layers[:3]), Projections(self.layers[3:])

        watch.add(attention, "head_dim", "scaling", "layer_idx", "config", "is_causal", "attention_dropout")
        watch.add(attention.config, "_attn_implementation_internal")
        if attention.attention_dropout:
            watch.add(attention, "training")
        drops = attention.training and attention.attention_dropout
        if attention.config._attn_implementation != "sdpa" or not attention.is_causal or drops:
            raise Unfusable("its attention is not causal sdpa without dropout")
        self.index, self.head_dim, self.scale = (
            attention.layer_idx,
            attention.head_dim,
            float(attention.scaling),
        )

        kind = type(take(watch, mlp, "act_fn")).__name__
        if kind not in _ACTIVATIONS:
            raise Unfusable(f"its activation is a {kind}")
        self.activation = _ACTIVATIONS[kind]

        self.norms = Lookups()  # Their weights, in the order of their use.
        of_heads = [(attention, name) for name in ("q_norm", "k_norm") if "q_norm" in attention._modules]
        places = [(block, "input_layernorm"), *of_heads, (block, "post_attention_layernorm")]
        self.eps = take_norms(watch, places, self.norms)


def take_norms(watch: Watch, places: list[tuple[Module, str]], weights: Lookups) -> float:
    """Adds the norms' weights, and returns the epsilon that they share."""
    epsilons = set()
    for parent, name in places:
        norm = take(watch, parent, name, "RMSNorm")
        weights.add(norm, "weight")
        watch.add(norm, "variance_epsilon")
        epsilons.add(float(norm.variance_epsilon))
    if len(epsilons) > 1:
        raise Unfusable("its norms have different epsilons")
    return epsilons.pop()
