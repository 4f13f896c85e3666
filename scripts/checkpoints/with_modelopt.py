"""FP8 and NVFP4 checkpoints by ModelOpt, and gpt-oss' MXFP4 from its quantizer."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import common
import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import save_file
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def dequantized(tensors: common.Tensors) -> Tensor:
    codes, scale = tensors["weight"], tensors["weight_scale"]
    if codes.dtype == torch.uint8:
        weight = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return weight.dequantize(scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16})
    weight = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() == 4:
        return weight.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return weight.dequantize(scale=scale.reshape(-1, 1))


def rounded_input(tensors: common.Tensors, cols: int) -> Tensor:
    x, scale = common.probe(cols), tensors["input_scale"]
    if tensors["weight"].dtype == torch.uint8:
        q, scales, _ = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=scale)
        x = q.dequantize(scale=scales, double_scale=scale, block_sizes={-1: 16})
    else:
        x = FP8QTensor.quantize(x, scale)[0].dequantize(scale=scale)
    return x


def write(name: str, folder: Path, recipe: Any, **options: Any) -> None:
    model, out = common.load(common.tiny(folder, **options)), folder / "out"
    export_hf_checkpoint(mtq.quantize(model, recipe, lambda m: m(common.samples())), export_dir=out)
    weights, inputs = {}, {}
    for prefix, tensors in common.layers(out, "weight_scale").items():
        weights[prefix] = dequantized(tensors)
        if "input_scale" in tensors:
            inputs[prefix] = rounded_input(tensors, weights[prefix].shape[1])
    common.record(name, out, "nvidia-modelopt", weights, inputs)


def write_gpt_oss(name: str, folder: Path) -> None:
    """transformers writes this layout only on a GPU. Its reader, used here, runs anywhere."""
    out = Path(common.tiny(folder, "gpt_oss", inner=96))
    tensors, weights = common.stored(out), {}
    for prefix in [n for n in tensors if n.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        matrices = tensors.pop(prefix).mT.contiguous()
        q, scales = MXFP4QTensor.quantize(matrices, 32)
        blocks = tensors[f"{prefix}_blocks"] = q._quantized_data.view(*matrices.shape[:2], -1, 16)
        scales = tensors[f"{prefix}_scales"] = scales.view(blocks.shape[:3])
        weights[prefix] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = json.loads((out / "config.json").read_text())
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    (out / "config.json").write_text(json.dumps(config, indent=2))
    common.record(name, out, "transformers", weights)


MOE = {"kind": "qwen3_moe", "inner": 32}
CASES: dict[str, dict[str, Any]] = {
    "modelopt-fp8-moe": {"recipe": mtq.FP8_DEFAULT_CFG, **MOE},
    "modelopt-fp8-per-channel": {"recipe": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG},
    "modelopt-fp8-block": {
        "recipe": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
        **{"hidden": 128, "inner": 256, "num_key_value_heads": 4},
    },
    "modelopt-nvfp4-moe": {"recipe": mtq.NVFP4_DEFAULT_CFG, **MOE},
    "modelopt-nvfp4-weights": {"recipe": mtq.W4A16_NVFP4_CFG},
}

if __name__ == "__main__":
    common.main({**{name: partial(write, **o) for name, o in CASES.items()}, "gpt-oss": write_gpt_oss})
