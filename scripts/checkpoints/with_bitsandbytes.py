"""NF4 and LLM.int8 checkpoints, by bitsandbytes through transformers."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
from bitsandbytes import functional
from transformers import BitsAndBytesConfig


def write(name: str, folder: Path, model: dict[str, Any] | None = None, **options: Any) -> None:
    config, out = BitsAndBytesConfig(bnb_4bit_quant_type="nf4", **options), folder / "out"
    path = common.tiny(folder, **(model or {}))
    common.load(path, quantization_config=config, device_map="cpu").save_pretrained(out)
    weights = {}
    for prefix, tensors in common.layers(out, "SCB").items():
        weights[prefix] = functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    for prefix, tensors in common.layers(out, "weight.absmax").items():
        own = {name: tensor for name, tensor in tensors.items() if name.startswith("weight.")}
        state = functional.QuantState.from_dict(own, torch.device("cpu"))
        state.dtype = torch.float32
        weights[prefix] = functional.dequantize_4bit(tensors["weight"], state).reshape(state.shape)
    common.record(name, out, "bitsandbytes", weights)


CASES: dict[str, dict[str, Any]] = {
    "bnb-nf4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16", "model": {"kind": "qwen2"}},
    # The down projection's rows end inside blocks, and inside bytes.
    "bnb-nf4-double": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "model": {"inner": 291}},
    "bnb-int8-moe": {"load_in_8bit": True, "model": {"kind": "qwen3_moe", "inner": 32}},
}

if __name__ == "__main__":
    common.main({name: partial(write, **options) for name, options in CASES.items()})
