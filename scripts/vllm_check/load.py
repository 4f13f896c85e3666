"""Opens each folder with vLLM's own loader and model classes, and stores what came of it in ``vllm.pt``."""

from __future__ import annotations

import gc
import sys
import traceback
from pathlib import Path
from typing import Any

import stand_ins
import torch


def run(folder: Path) -> dict[str, Any]:
    from vllm.config import DeviceConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    model_config = ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float32", enforce_eager=True)
    config = VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        load_config=LoadConfig(use_tqdm_on_load=False),
    )
    tokens = torch.load(folder / "tokens.pt")
    with set_current_vllm_config(config), torch.no_grad():
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            logits = model.compute_logits(model(tokens, torch.arange(len(tokens))))
    methods = [getattr(module, "scheme", getattr(module, "quant_method", None)) for module in model.modules()]
    names = {type(method).__name__ for method in methods}
    scales = [
        parameter.flatten()
        for name, parameter in model.named_parameters()
        if name.endswith((".input_scale", ".input_global_scale_inv"))
    ]
    return {
        "logits": logits,
        "schemes": sorted(
            n.removeprefix("CompressedTensors") for n in names if n.startswith(("Compressed", "Packed"))
        ),
        "input_scales": torch.cat([torch.empty(0), *scales]),
    }


def main() -> None:
    stand_ins.install()
    gc.freeze()  # The loader collects twice for each model, which would take most of the time.
    # A parameter that the loader leaves unfilled is then NaN or the largest integer, and not chance.
    torch.use_deterministic_algorithms(True)
    for folder in map(Path, sys.argv[1:]):
        try:
            result = run(folder)
        except Exception:
            result = {"error": traceback.format_exc()}
        torch.save(result, folder / "vllm.pt")
    gc.unfreeze()


if __name__ == "__main__":
    main()
