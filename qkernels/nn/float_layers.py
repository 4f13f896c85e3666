"""The float linear layers that can be quantized: torch's, and GPT-2's ``Conv1D``."""

from __future__ import annotations

import sys
from typing import Any

import torch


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
