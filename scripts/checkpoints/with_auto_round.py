"""GPTQ, AWQ and block FP8 checkpoints, by auto-round."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.finegrained_fp8 import Fp8Dequantize


def from_gptq(tensors: common.Tensors, packing: str) -> Tensor:
    groups, rows = tensors["scales"].shape
    bits = 32 * tensors["qzeros"].shape[1] // rows
    cols = 32 * len(tensors["qweight"]) // bits
    kind = qlinear_torch_zp if "auto_gptq" in packing else qlinear_torch
    layer = kind.QuantLinear(bits, cols // groups, cols, rows, False)
    layer.qweight, layer.qzeros, layer.scales = (
        tensors["qweight"],
        tensors["qzeros"],
        tensors["scales"].float(),
    )
    return layer(torch.eye(cols)).T


def from_fp8(codes: Tensor, scale: Tensor) -> Tensor:
    """auto-round's own reader gives only bfloat16, and transformers' needs whole blocks."""
    rows, cols = codes.shape
    whole = pad(codes.float(), (0, -cols % 128, 0, -rows % 128))
    return Fp8Dequantize(None)._dequantize_one(whole, scale, torch.float32)[:rows, :cols]


def write(name: str, folder: Path, format: str, model: dict[str, Any] | None = None, **options: Any) -> None:
    path = common.tiny(folder, **(model or {}))
    options = options if "scheme" in options else {"group_size": 32, **options}
    tool = AutoRound(path, iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    tool.quantize_and_save(str(folder / "out"), format=format)
    out = next((folder / "out").rglob("config.json")).parent
    packing = json.loads((out / "config.json").read_text())["quantization_config"].get(
        "packing_format", format
    )
    weights = {}
    for prefix, t in common.layers(out, "weight_scale_inv" if format == "fp8" else "qweight").items():
        if format == "fp8":
            weights[prefix] = from_fp8(t["weight"], t["weight_scale_inv"])
        elif "awq" in packing:
            weights[prefix] = dequantize_gemm(t["qweight"], t["qzeros"], t["scales"].float(), 4, 32).T
        else:
            weights[prefix] = from_gptq(t, packing)
    common.record(name, out, "auto-round", weights)


MOE = {"kind": "qwen3_moe", "inner": 32}
EACH_WIDTH = {
    "model.layers.0.self_attn.q_proj": {"bits": 2},
    "model.layers.0.mlp.up_proj": {"bits": 8},
    "model.layers.0.mlp.down_proj": {"group_size": 64},
    "model.layers.0.self_attn.v_proj": {"bits": 16},
}
CASES: dict[str, dict[str, Any]] = {
    "gptq-4-symmetric-moe": {"format": "auto_gptq", "bits": 4, "sym": True, "model": MOE},
    "awq": {"format": "auto_awq", "bits": 4, "sym": False, "model": {"kind": "qwen2"}},
    "awq-moe": {"format": "auto_awq", "bits": 4, "sym": False, "model": MOE},
    "auto-round-gptq-mixed": {"format": "auto_round", "bits": 4, "sym": True, "layer_config": EACH_WIDTH},
    "auto-round-awq": {"format": "auto_round:auto_awq", "bits": 4, "sym": False},
    "auto-round-2-asymmetric": {"format": "auto_round", "bits": 2, "sym": False},
    "fp8-block": {"format": "fp8", "scheme": "FP8_BLOCK", "model": {"hidden": 128, "inner": 160}},
}

if __name__ == "__main__":
    common.main({name: partial(write, **options) for name, options in CASES.items()})
