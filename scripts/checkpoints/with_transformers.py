"""FP8 checkpoints by transformers' own conversion, which its loader runs only on a GPU."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import common
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize


def write(name: str, folder: Path, model: dict[str, Any] | None = None, **options: Any) -> None:
    out, settings = Path(common.tiny(folder, **(model or {}))), FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=settings)
    tensors, weights = common.stored(out), {}
    for key in [
        key for key in tensors if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        tensors |= Fp8Quantize(quantizer).convert({key: tensors[key]})
        parts = tensors[key], tensors[f"{key}_scale_inv"]
        weights[key.removesuffix(".weight")] = Fp8Dequantize(quantizer)._dequantize_one(*parts, torch.float32)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = json.loads((out / "config.json").read_text()) | {"quantization_config": settings.to_dict()}
    (out / "config.json").write_text(json.dumps(config, indent=2))
    common.record(name, out, "transformers", weights)


MOE = {"kind": "mixtral", "inner": 32}
CASES: dict[str, dict[str, Any]] = {
    "fp8-ue8m0-mixtral": {"weight_block_size": (32, 32), "scale_fmt": "ue8m0", "model": MOE},
    "fp8-per-tensor": {"weight_block_size": None},
    "fp8-mx": {"quant_method": "mxfp8", "weight_block_size": (1, 32), "scale_fmt": "ue8m0"},
}

if __name__ == "__main__":
    common.main({name: partial(write, **options) for name, options in CASES.items()})
