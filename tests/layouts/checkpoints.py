"""Tiny checkpoints that other tools wrote, with those tools' own dequantization. See `make checkpoints`."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent / "written"
NAMES = sorted(folder.name for folder in ROOT.iterdir())


def expected(name):
    return torch.load(ROOT / name / "expected.pt")


def tensors(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def edited(name, destination, settings=None, weights=None, config=None):
    """A copy whose quantization_config, tensors and config have each been given to a function to change."""
    folder = shutil.copytree(ROOT / name, destination / name)
    whole = json.loads((folder / "config.json").read_text())
    if settings:
        settings(whole["quantization_config"])
    if config:
        config(whole)
    (folder / "config.json").write_text(json.dumps(whole))
    if weights:
        state = tensors(folder)
        weights(state)
        for file in folder.glob("*.safetensors*"):
            file.unlink()
        save_file({key: t.contiguous() for key, t in state.items()}, folder / "model.safetensors")
    return folder


def product(model, prefix, x):
    """``x`` times the layer that is stored as ``prefix``, without its bias."""
    expert = re.fullmatch(r"(.*\.experts)(?:\.(\d+))?\.(\w+)", prefix)
    roles = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    if expert is None:
        layer = model.get_submodule(prefix)
        if isinstance(layer, torch.nn.Embedding):
            return x @ layer(torch.arange(layer.num_embeddings)).T
        return layer(x) - (0 if layer.bias is None else layer.bias)
    layer = model.get_submodule(
        f"{expert[1].replace('block_sparse_moe', 'mlp')}.{roles.get(expert[3], expert[3])}"
    )
    count = layer.num_experts
    y = layer(x.repeat(count, 1), torch.arange(1, count + 1, dtype=torch.int32) * len(x))
    y = y.view(count, len(x), -1) - (0 if layer.bias is None else layer.bias[:, None])
    return y if expert[2] is None else y[int(expert[2])]


@torch.no_grad()
def logits(model):
    return model(torch.arange(5, 61, 7)[None]).logits


def assert_as_written(model, name):
    """For a float32 model with float inputs. One wrong 8-bit code moves a product by some 1e-3."""
    record = expected(name)
    for prefix, wanted in record["products"].items():
        found = product(model, prefix, record["probes"][record["columns"][prefix]])
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-5, msg=lambda m, p=prefix: f"{p}: {m}")
    torch.testing.assert_close(logits(model), record["logits"], rtol=0, atol=1e-4)
