"""The float layers that can be quantized: ``Linear``, GPT-2's ``Conv1D`` and transformers' experts."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch

EXPERT_PARAMETERS = tuple(
    name + suffix for name in ("gate_up_proj", "up_proj", "down_proj") for suffix in ("", "_bias")
)


def conv1d_class() -> type[torch.nn.Module] | None:
    """GPT-2's linear layer, whose weight is ``[in, out]``. None can exist until transformers defines it."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_conv1d(module: torch.nn.Module) -> bool:
    cls = conv1d_class()
    return cls is not None and isinstance(module, cls)


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def weight_matrix(module: Any) -> Any:
    """A linear layer's weight as ``[out, in]``, without a copy."""
    return module.weight.t() if is_conv1d(module) else module.weight


def is_experts(module: torch.nn.Module) -> bool:
    """Whether transformers runs this module's 3-D weights by its common experts code, or it is Llama 4's."""
    # The class of a scripted module has no forward to look at.
    if isinstance(module, torch.jit.ScriptModule):
        return False
    home = getattr(type(module).forward, "__globals__", {}).get("__name__")
    known = home == "transformers.integrations.moe" or type(module).__name__ == "Llama4TextExperts"
    return known and isinstance(getattr(module, "down_proj", None), torch.Tensor)


class ExpertLayout(NamedTuple):
    """How float experts are stored and run. Pickles hold the fields in this order.

    Attributes:
        shapes: each weight's ``[E, out, in]``, by its name.
        transposed: whether the weights are stored as ``[E, in, out]``.
        interleaved: whether the gate's and the up projection's rows alternate, rather than follow each other.
        normed: whether a norm follows each expert.
        routed: whether ``forward`` takes the router's choices. Llama 4 runs every expert on every token.
    """

    shapes: dict[str, tuple[int, ...]]
    transposed: bool
    interleaved: bool
    normed: bool
    routed: bool


def expert_matrices(module: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """Each weight of float experts as ``[E, out, in]``, without a copy, and its bias."""
    found = {}
    for name in ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"):
        weight = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if getattr(module, "has_bias", False) else None
        found[name] = (weight.mT if getattr(module, "is_transposed", True) else weight, bias)
    return found


def expert_layout(module: Any) -> ExpertLayout:
    return ExpertLayout(
        shapes={name: tuple(weight.shape) for name, (weight, _) in expert_matrices(module).items()},
        transposed=getattr(module, "is_transposed", True),  # Only Llama 4's do not say.
        interleaved=not getattr(module, "is_concatenated", True),
        normed=getattr(module, "has_post_expert_norm", False),
        routed=hasattr(module, "is_transposed"),
    )
