"""GPTQ checkpoints, by gptqmodel."""

from __future__ import annotations

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import common
import torch

# It would build a C++ extension, and import torchvision for one model, which fails beside CPU-only torch.
os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"
sys.modules["gptqmodel.models.definitions.internvl_chat"] = MagicMock()

import gptqmodel  # noqa: E402
from gptqmodel.nn_modules.qlinear import PackableQuantLinear  # noqa: E402

gptqmodel._default_cpu_workers = lambda: 2  # Its own count is 0 on two cores.


def write(name: str, folder: Path, model: dict[str, Any] | None = None, **options: Any) -> None:
    path, out = common.tiny(folder, **(model or {})), folder / "out"
    if (
        options.get("sym") is False
    ):  # Rows with no negative weight have a zero point of 0, which v1 cannot hold.
        source = common.load(path)
        source.model.layers[0].self_attn.q_proj.weight.data[::5].abs_()
        source.save_pretrained(path)
    settings = {"group_size": 32, "desc_act": False, "act_group_aware": False, **options}
    tool = gptqmodel.GPTQModel.load(
        path, gptqmodel.QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    )
    tool.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in common.samples()])
    tool.save(str(out))
    weights = {}
    for prefix, layer in gptqmodel.GPTQModel.load(
        str(out), device="cpu", backend="torch"
    ).model.named_modules():
        if isinstance(layer, PackableQuantLinear):
            # It loads scales in the model's dtype, which would round them.
            layer.scales = common.stored(out)[f"{prefix}.scales"].float()
            weights[prefix] = PackableQuantLinear.dequantize_weight(layer).T
    common.record(name, out, "gptqmodel", weights)


CASES: dict[str, dict[str, Any]] = {
    "gptq-2": {"bits": 2, "sym": False},
    "gptq-3": {"bits": 3, "sym": False},
    "gptq-4-act-order": {"bits": 4, "sym": False, "desc_act": True, "model": {"kind": "qwen2"}},
    "gptq-8-per-channel": {"bits": 8, "sym": False, "group_size": -1},
    "gptq-v2-dynamic": {
        "bits": 4,
        "sym": False,
        "format": "gptq_v2",
        "dynamic": {r".*\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.o_proj": {}},
    },
    "gptq-v2-act-order-moe": {
        "bits": 4,
        "desc_act": True,
        "format": "gptq_v2",
        "model": {"kind": "qwen3_moe", "inner": 64},
    },
}

if __name__ == "__main__":
    common.main({name: partial(write, **options) for name, options in CASES.items()})
