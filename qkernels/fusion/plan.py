"""Reads a decoder block into the arguments of the two operators that stand on each side of its attention."""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from qkernels.nn import Linear

# A trial on a few tokens cannot see a clamp, or a scaling of late positions. So only blocks whose code is
# known to have none are tried.
ARCHITECTURES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_BLOCKS = {f"transformers.models.{n.lower()}.modeling_{n.lower()}.{n}DecoderLayer" for n in ARCHITECTURES}
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu", "ReLU": "relu"}
# A layer's optional tensors, in the order of their bits in csrc/ops/projections.h.
_EXTRAS = ("bias", "input_scale", "input_zero_point", "smooth")


class Unfusable(Exception):
    """Says why."""


def _class_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def is_known_block(module: Module) -> bool:
    return _class_of(module) in _BLOCKS


class _Lookups:
    """Entries of modules' own dicts, fetched together in one loop in C."""

    def __init__(self) -> None:
        self.dicts: list[dict[str, Any]] = []
        self.keys: list[str] = []

    def add(self, module: Module, name: str) -> None:
        owners = (module._parameters, module._buffers, module._modules)
        self.dicts.append(next((owner for owner in owners if name in owner), module.__dict__))  # type: ignore[arg-type]
        self.keys.append(name)

    def fetch(self) -> list[Any]:
        return list(map(dict.get, self.dicts, self.keys))


class Projections:
    """Linear layers as the operators take them. It holds none of their tensors, which may be replaced."""

    def __init__(self) -> None:
        self._tensors = _Lookups()
        self.formats: list[str] = []
        self.options: list[int] = []

    def add(self, layer: Linear, settings: _Lookups) -> None:
        extras = [name for name in _EXTRAS if getattr(layer, name) is not None]
        for name in (*layer._weight_buffers, *extras):
            self._tensors.add(layer, name)
        for name in ("weight_format", "input_format", "rotate", "permutation", *{*_EXTRAS} - {*extras}):
            settings.add(layer, name)
        self.formats += [layer.weight_format.key, layer.input_format.key if layer.input_format else ""]
        self.options += [sum(1 << _EXTRAS.index(name) for name in extras), layer.rotate or 1]

    def tensors(self) -> list[Tensor]:
        return list(map(getitem, self._tensors.dicts, self._tensors.keys))


class Plan:
    """What a block is made of, and a quick way to tell that it still is."""

    def __init__(self, block: Any) -> None:
        self._family = _class_of(block).removesuffix("DecoderLayer")
        self._settings, self._norms = _Lookups(), _Lookups()
        self._hooks: list[dict[int, Any]] = []
        self.attention = attention = self._take(block, "self_attn", "Attention")
        self.config, self.index = attention.config, attention.layer_idx
        self.head_dim, self.scale = attention.head_dim, float(attention.scaling)
        for name in ("head_dim", "scaling", "layer_idx", "config"):
            self._settings.add(attention, name)
        self.before, self.after = Projections(), Projections()
        for name in ("q_proj", "k_proj", "v_proj"):
            self.before.add(self._take_linear(attention, name), self._settings)
        self.after.add(self._take_linear(attention, "o_proj"), self._settings)
        mlp = self._take(block, "mlp", "MLP")
        for name in ("gate_proj", "up_proj", "down_proj"):
            self.after.add(self._take_linear(mlp, name), self._settings)
        self.kv_heads = attention.k_proj.out_features // self.head_dim
        kind = type(self._take(mlp, "act_fn")).__name__
        if kind not in _ACTIVATIONS:
            raise Unfusable(f"its activation is a {kind}")
        self.activation = _ACTIVATIONS[kind]
        self.eps = self._take_norms(block, attention)
        self._expected = self._settings.fetch()

    def _take(self, parent: Module, name: str, kind: str | None = None) -> Any:
        """A child that the kernels stand in for. With a `kind`, it must be that class of the block's own."""
        child = parent._modules.get(name)
        if child is None or (kind and _class_of(child) != self._family + kind):
            raise Unfusable(f"its {name} is a {_class_of(child)}")
        if "forward" in child.__dict__:
            raise Unfusable(f"its {name} has been given another forward")
        self._settings.add(parent, name)
        self._settings.add(child, "forward")
        self._hooks += [child._forward_hooks, child._forward_pre_hooks]
        return child

    def _take_linear(self, parent: Module, name: str) -> Linear:
        layer = parent._modules.get(name)
        if type(layer) is torch.nn.Linear or (type(layer) is Linear and layer.simulate):
            raise Unfusable(f"its {name} has a float weight")
        if type(layer) is not Linear:
            raise Unfusable(f"its {name} is a {_class_of(layer)}")
        if layer.permutation is not None:
            raise Unfusable(f"its {name} permutes its input")
        if not layer.weight_data.is_cpu:
            raise Unfusable(f"it is on {layer.weight_data.device}, and only the CPU has the fused kernels")
        return self._take(parent, name)

    def _take_norms(self, block: Module, attention: Module) -> float:
        """Returns their epsilon."""
        places = [(block, "input_layernorm"), (block, "post_attention_layernorm")]
        epsilons = set()
        for parent, name in [*places, (attention, "q_norm"), (attention, "k_norm")]:
            if parent is attention and name not in attention._modules:
                self._norms.add(attention, name)  # It gives None.
                continue
            norm = self._take(parent, name, "RMSNorm")
            self._norms.add(norm, "weight")
            self._settings.add(norm, "variance_epsilon")
            epsilons.add(norm.variance_epsilon)
        if len(epsilons) > 1:
            raise Unfusable("its norms have different epsilons")
        return float(epsilons.pop())

    def norms(self) -> list[Any]:
        """The weights of the block's two norms, then those of q's and k's or None."""
        return self._norms.fetch()

    def is_current(self) -> bool:
        return self._settings.fetch() == self._expected

    def has_hooks(self) -> bool:
        # transformers leaves its own behind once hidden states have been asked for. Under sdpa, those on an
        # attention module record nothing.
        return any(self._hooks) and any(
            getattr(hook, "__name__", None) != "output_capturing_hook"
            for hooks in self._hooks
            for hook in hooks.values()
        )
