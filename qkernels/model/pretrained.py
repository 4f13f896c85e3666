"""Keeping transformers from opening a quantized model's ``save_pretrained`` folder with random layers."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from qkernels.nn import Linear, stored


def _has_codes(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, Linear) and not layer.simulate for layer in model.modules())


def _guarded(save: Any) -> Any:
    """``from_pretrained`` only logs a missing weight, but raises for a misshapen one."""

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        # With adapters loaded, only they are saved.
        if _has_codes(model) and not getattr(model, "_hf_peft_config_loaded", False):
            warnings.warn(
                "save_pretrained: from_pretrained cannot open quantized layers; use qkernels.save, or "
                "qkernels.export_compressed_tensors",
                stacklevel=2,
            )
            if len(args) < 3:  # The third is the state dict.
                state = dict(options.get("state_dict") or model.state_dict())
                for name in [name for name in state if name.endswith(".weight_data")]:
                    state[name.removesuffix("_data")] = torch.zeros(stored.PLACEHOLDER_SHAPE, device="cpu")
                options["state_dict"] = state
        return save(model, *args, **options)

    vars(save_pretrained)["guarded"] = True
    return save_pretrained


def guard_save_pretrained(model: torch.nn.Module) -> None:
    """Wraps the class's method: one on the model would be a cycle, and keep its memory after ``del``."""
    for module in model.modules():
        cls: Any = type(module)
        is_transformer = hasattr(cls, "tie_weights") and hasattr(cls, "save_pretrained")
        if is_transformer and not hasattr(cls.save_pretrained, "guarded") and _has_codes(module):
            cls.save_pretrained = _guarded(cls.save_pretrained)
