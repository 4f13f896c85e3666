"""The hooks that transformers' ``from_pretrained`` calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qkernels.hf.config import METHOD
from qkernels.hf.loading import Reading, Rounding
from qkernels.model import layers
from qkernels.model.dequantize import dequantize_model

# isort: split
from transformers.quantizers import HfQuantizer, register_quantizer

from qkernels.hf.memory import Unmapped, release_freed, releasing


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Pickled models name it."""

    pre_quantized: bool
    is_trainable = is_compileable = True
    is_qat_trainable = False

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.saved = hasattr(quantization_config, "layers")
        if self.pre_quantized and not self.saved:
            raise ValueError(
                "this folder's config is a quantized model's, but save_pretrained did not write it; "
                "if qkernels.save wrote the weights, open it with qkernels.from_pretrained"
            )
        # Only then does transformers hand each weight to `convert`, which saved placeholders need too.
        self.pre_quantized = False
        self.loader: Any = None

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"device_map spreads the model over {', '.join(sorted(places))}, but quantized layers cannot "
                "be offloaded; put it all on the CPU, or all on GPUs"
            )

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        paths = options.get("checkpoint_files") or []
        paths[:] = map(Unmapped, paths)
        config = self.quantization_config
        self.loader = Reading(model, config, paths) if self.saved else Rounding(model, config)

    def update_parallel_plan(self, model: Any, plan: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("quantized layers cannot be sharded; load without distributed_config or tp_plan")

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **options: Any) -> list[Any]:
        # A saved model has its tensors as they are in memory.
        return [] if self.saved else list(map(releasing, conversions))

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self.loader is not None and param_name in self.loader.wanted

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self.loader is not None and param_name in self.loader.sizes:
            return float(self.loader.sizes[param_name] / param.numel())
        return param.element_size()

    def get_quantize_ops(self) -> Quantizer:
        return self

    def convert(self, tensors: dict[str, Any], model: Any, **options: Any) -> dict[str, Any]:
        """One step of loading, which may give several parameters."""
        release_freed()
        for name in tensors.keys() & self.loader.wanted:
            tensor = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            tensors[name] = self.loader.take(model, name, tensor)
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        loader, self.loader = self.loader, None
        with torch.inference_mode(False):
            for names, layer in loader.finish(model):
                layers.replace(model, names, layer)
                self.is_qat_trainable |= getattr(layer, "simulate", False)
        layers.adapt(model)
        vars(model).pop("_weight_conversions", None)  # Once dequantized, it saves in its usual layout.
        for module in model.modules():  # Some models would run other code for it than after quantize_model.
            if hasattr(vars(module).get("config"), "_is_quantized"):
                del module.config._is_quantized
        return model

    def is_serializable(self, *args: Any, **options: Any) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_model(model)
        return model if dtype in (None, model.dtype) else model.to(dtype)
