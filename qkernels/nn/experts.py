"""The quantized experts of a mixture, in the place of transformers' module of 3-D weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qkernels.formats import Format
from qkernels.functional import quantize
from qkernels.nn import inheritance, stored
from qkernels.nn.float_layers import EXPERT_PARAMETERS, expert_layout, expert_matrices, is_experts
from qkernels.nn.grouped_linear import GroupedLinear

_SPLIT = ("gate_proj", "up_proj", "down_proj")
# Called through the float class. Bound to the layer they would be a cycle, and keep its memory after `del`.
_METHODS = ("_apply_gate", "_apply_post_expert_norm")


class Experts(torch.nn.Module):
    """Sends each token through its chosen experts, and sums their weighted results. It never synchronises.

    Its projections are :class:`GroupedLinear` layers with the names of the float weights. The activation, the
    gating and any norm are those of the float module.
    """

    down_proj: GroupedLinear
    num_experts: int

    def __init__(self, module: Any, **projections: GroupedLinear) -> None:
        super().__init__()
        if not is_experts(module) and not isinstance(module, Experts):
            raise TypeError(f"Experts: module is a {type(module).__name__}; it must be transformers' experts")
        again = isinstance(module, Experts)
        self._float_class: Any = module._float_class if again else type(module)
        self._layout: Any = module._layout if again else expert_layout(module)
        _check_projections(self._layout.shapes, projections)
        for name in ("gate_up_proj", *_SPLIT):
            if name in projections:
                setattr(self, name, projections[name])
        self.training, self.num_experts = module.training, self.down_proj.num_experts
        inheritance.take_extras(self, module, without=(*EXPERT_PARAMETERS, *_SPLIT, *_METHODS))
        inheritance.take_hooks(self, module)

    @classmethod
    def from_quantized(cls, module: torch.nn.Module, **projections: GroupedLinear) -> Experts:
        """Experts that act as ``module`` does, with these weights and biases. ``module`` may be on meta.

        Args:
            projections: ``down_proj``, and either ``gate_up_proj`` with its rows in the module's order, or
                ``gate_proj`` and ``up_proj``. Experts without a gate have only ``up_proj``.
        """
        return cls(module, **projections)

    @classmethod
    @torch.inference_mode(False)
    def from_float(
        cls, module: torch.nn.Module, weight: Format | str, input: Format | str | None = None
    ) -> Experts:
        """The quantized form of transformers' experts. Each expert's matrices are quantized as if alone."""
        if not is_experts(module):
            raise TypeError(
                f"from_float: module is a {type(module).__name__}; it must be transformers' experts"
            )
        projections = {
            name: GroupedLinear.from_quantized(quantize(matrices.detach(), weight, batched=True), bias, input)
            for name, (matrices, bias) in expert_matrices(module).items()
        }
        return cls(module, **projections)

    @property
    def projections(self) -> dict[str, GroupedLinear]:
        return {name: layer for name, layer in self._modules.items() if isinstance(layer, GroupedLinear)}

    @property
    def nbytes(self) -> int:
        """The bytes in the experts' weights, scales and biases."""
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def _join(self, gate: Tensor, up: Tensor, dim: int) -> Tensor:
        """The gate's and the up projection's rows or outputs, in the order of the float module's."""
        if self._layout.interleaved:
            return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1)
        return torch.cat([gate, up], dim)

    def _run(self, x: Tensor, offsets: Tensor) -> Tensor:
        layers: dict[str, Any] = self._modules
        if "gate_up_proj" in layers:
            x = layers["gate_up_proj"](x, offsets)
        elif "gate_proj" in layers:
            x = self._join(layers["gate_proj"](x, offsets), layers["up_proj"](x, offsets), 1)
        else:
            return layers["down_proj"](self.act_fn(layers["up_proj"](x, offsets)), offsets)  # type: ignore[operator]
        return layers["down_proj"](getattr(self._float_class, "_apply_gate", _glu)(self, x), offsets)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """From ``[T, H]``, and each token's ``[T, k]`` experts and weights. The index ``E`` chooses none.

        Llama 4 passes only ``hidden_states``, with an equal run of rows for each expert.
        """
        count, device = self.num_experts, hidden_states.device
        if top_k_index is None or top_k_weights is None:
            if self._layout.routed:
                raise TypeError("Experts: these experts need top_k_index and top_k_weights")
            x = hidden_states.flatten(0, -2)
            return self._run(
                x, torch.arange(1, count + 1, dtype=torch.int32, device=device) * (len(x) // count)
            )
        tokens, k = top_k_index.shape
        experts, order = top_k_index.flatten().sort()
        offsets = torch.searchsorted(experts, torch.arange(count, device=device), right=True, out_int32=True)
        y = self._run(hidden_states.expand(k, -1) if tokens == 1 else hidden_states[order // k], offsets)
        if self._layout.normed:
            y = self._float_class._apply_post_expert_norm(self, y, experts.clamp(max=count - 1))
        # Not index_add_, whose order of additions varies on a GPU.
        y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, (tokens, k))
        return (y * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name in EXPERT_PARAMETERS:
            stored.drop_placeholder(state_dict, prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _glu(experts: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    result: Tensor = experts.act_fn(gate) * up
    return result


def _check_projections(shapes: dict[str, tuple[int, ...]], projections: dict[str, Any]) -> None:
    if "gate_up_proj" in shapes and "gate_proj" in projections:
        experts, rows, cols = shapes["gate_up_proj"]
        shapes = {**dict.fromkeys(_SPLIT, (experts, rows // 2, cols)), "down_proj": shapes["down_proj"]}
    if projections.keys() != shapes.keys():
        raise ValueError(f"Experts: the projections are {sorted(projections)}; they must be {sorted(shapes)}")
    for name, layer in projections.items():
        if not isinstance(layer, GroupedLinear):
            raise TypeError(f"Experts: {name} is a {type(layer).__name__}; it must be a GroupedLinear")
        if layer.weight.shape != shapes[name]:
            raise ValueError(
                f"Experts: {name} has shape {tuple(layer.weight.shape)}, but the module needs {shapes[name]}"
            )
