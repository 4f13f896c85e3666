"""compressed-tensors checkpoints, by llm-compressor."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier
from torch import Tensor


def group(preset: str, targets: str = "Linear", inputs: Any = None, **weights: Any) -> QuantizationScheme:
    """A preset, with groups of 32 where it has groups that a tiny model cannot fill."""
    scheme = preset_name_to_scheme(preset, [targets]).model_dump()
    if scheme["weights"]["group_size"] == 128:
        scheme["weights"]["group_size"] = 32
    scheme["weights"] |= weights
    if inputs:
        scheme["input_activations"] = inputs
    return QuantizationScheme(**scheme)


def dequantized(tensors: common.Tensors, scheme: QuantizationScheme) -> Tensor:
    scale = tensors["weight_scale"]
    if scheme.weights.type == "float" and (scheme.weights.num_bits == 4 or scale.dtype == torch.uint8):
        # Their compressors give only bfloat16, so these are the same steps in float32.
        if (packed := tensors.get("weight_packed")) is None:
            codes = tensors["weight"].float()
        else:
            codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
        return dequantize(codes, scale, args=scheme.weights, global_scale=tensors.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    return compressor.decompress({**tensors, "weight_scale": scale.float()}, scheme)["weight"]


def write(
    name: str,
    folder: Path,
    groups: list[QuantizationScheme],
    ignore: tuple[str, ...] = ("lm_head", "re:.*mlp.gate$"),
    rotate: int | None = None,
    shard: str = "1GB",
    kv_cache: Any = None,
    **model_options: Any,
) -> None:
    path, out = common.tiny(folder, **model_options), folder / "out"
    model, ids = common.load(path), common.samples()
    named = {f"group_{n}": scheme for n, scheme in enumerate(groups)}
    recipe = [QuantizationModifier(config_groups=named, ignore=list(ignore), kv_cache_scheme=kv_cache)]
    if rotate:
        rotation = {"transform_type": "hadamard", "transform_block_size": rotate}
        recipe.insert(0, QuIPModifier(rotations=["v"], ignore=list(ignore), **rotation))
    data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    oneshot(model=model, recipe=recipe, dataset=data, pipeline="basic", num_calibration_samples=len(ids))
    model.save_pretrained(out, save_compressed=True, max_shard_size=shard)
    assert "quantization_config" in json.loads((out / "config.json").read_text())

    weights, inputs = {}, {}
    for prefix, tensors in common.layers(out, "weight_scale").items():
        in_memory = prefix.replace("block_sparse_moe", "mlp")
        for old, new in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            in_memory = in_memory.replace(old, new)
        module = model.get_submodule(in_memory)
        scheme = module.quantization_scheme
        weights[prefix] = dequantized(tensors, scheme)
        if rotate:  # The layer is (x @ H) @ W.T, and H is symmetric.
            weights[prefix] = module.v_input(weights[prefix]).detach()
        elif scheme.input_activations:
            x = common.probe(weights[prefix].shape[1])
            inputs[prefix] = forward_quantize(module.float(), x[None], "input", scheme.input_activations)[0]
    common.record(name, out, "llmcompressor", weights, inputs)


MOE = {"kind": "qwen3_moe", "inner": 32}
STATIC_INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False}
FP8_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor"}
MIXED = [
    group("W8A16"),
    group("W3A16", "re:.*self_attn", symmetric=False),
    group("W4A8", "model.layers.0.self_attn.o_proj"),
    group("W8A8", "re:.*down_proj", STATIC_INT8, symmetric=False),
    QuantizationScheme(targets=["re:.*gate_proj"], weights={**FP8_TENSOR, "strategy": "channel"}),
    group("W4A16", "Embedding"),
]
CASES = {
    "ct-w4a16-sharded": {"groups": [group("W4A16")], "shard": "12KB", "tie_word_embeddings": True},
    "ct-w4a16-asymmetric-mixtral": {"groups": [group("W4A16_ASYM")], "kind": "mixtral", "inner": 32},
    "ct-w4a16-hadamard": {"groups": [group("W4A16")], "rotate": 32},
    "ct-w8a8-moe": {"groups": [group("W8A8")], **MOE},
    "ct-fp8-dynamic": {"groups": [group("FP8_DYNAMIC")], "kind": "qwen2"},
    "ct-fp8-static-moe": {"groups": [group("FP8")], **MOE},
    "ct-fp8-kv-cache": {"groups": [group("FP8")], "kv_cache": FP8_TENSOR},
    "ct-fp8-block": {"groups": [group("FP8_BLOCK")], "hidden": 128, "inner": 256},
    "ct-nvfp4-moe": {"groups": [group("NVFP4")], **MOE},
    "ct-mxfp4": {"groups": [group("MXFP4")]},
    "ct-mxfp8": {"groups": [group("MXFP8")]},
    "ct-mixed": {"groups": MIXED, "ignore": ()},
}

if __name__ == "__main__":
    common.main({name: partial(write, **options) for name, options in CASES.items()})
