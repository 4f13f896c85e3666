"""What only older compressed-tensors writes: ``weight_g_idx``, and words with unused bits."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import common
import torch
from compressed_tensors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file


def write(name: str, folder: Path, **options: Any) -> None:
    out, compressor = Path(common.tiny(folder)), PackedQuantizationCompressor()
    arguments = QuantizationArgs(strategy="group", group_size=32, actorder="group", **options)
    tensors, weights = common.stored(out), {}
    for prefix in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors.pop(f"{prefix}.weight")
        order = torch.randperm(weight.shape[1])
        groups = (order.argsort() // 32).int()
        scale, zero_point = calculate_qparams(
            *weight[:, order].unflatten(1, (-1, 32)).aminmax(dim=2), arguments
        )
        parts = compressor.compress_weight(weight, scale, arguments, zero_point, groups)
        parts |= {"weight_scale": scale, "weight_g_idx": groups}
        tensors |= {f"{prefix}.{key}": part for key, part in parts.items()}
        weights[prefix] = compressor.decompress_weight({**parts, "weight_scale": scale.float()}, arguments)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    settings = QuantizationConfig(
        config_groups={"group_0": QuantizationScheme(targets=["Linear"], weights=arguments)},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head"],
    )
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] = json.loads(settings.model_dump_json())
    (out / "config.json").write_text(json.dumps(config, indent=2))
    common.record(name, out, "compressed-tensors", weights)


CASES = {"ct-old-act-order": {"num_bits": 4}, "ct-old-3-asymmetric": {"num_bits": 3, "symmetric": False}}

if __name__ == "__main__":
    common.main({name: partial(write, **options) for name, options in CASES.items()})
