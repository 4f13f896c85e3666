"""The export's ``quantization_config``: which layers have which scheme, which stay float, which rotate."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import FORMATS
from qkernels.functional import hadamard
from qkernels.io.export.matrices import Contents, Matrix
from qkernels.io.export.schemes import scheme
from qkernels.model import layers

# vLLM has its own name for the module around the experts, which need not be the checkpoint's.
_ANY_EXPERTS = r".*\.experts(\..*)?$"


def _within(module: str) -> str:
    return rf"re:{re.escape(module)}(\..*)?$"


def _targets(matrices: list[Matrix]) -> list[str]:
    """vLLM matches names on disk, and transformers those in memory, so both are given."""
    targets = []
    for matrix in matrices:
        if matrix.expert is None:
            targets += [matrix.name, matrix.owner]
        else:
            targets += [_within(matrix.name.rsplit(".", 2)[0]), _within(matrix.owner)]
    return list(dict.fromkeys(targets))


def _ignored(contents: Contents) -> list[str]:
    """All that the target ``Linear`` would cover in some reader, and is float. In vLLM, experts too."""
    owners = {matrix.owner for matrix in contents.matrices}
    blocks = {name.rpartition(".")[0] for name in contents.experts}
    floats = {
        name: module
        for name, module in contents.modules.items()
        if name not in owners
        and (
            isinstance(module, torch.nn.Linear)
            or (
                name.rpartition(".")[0] in blocks and module._parameters.get("weight") is not None
            )  # A router.
        )
    }
    ignored = [*floats, *contents.names_on_disk(floats).values()]
    experts = [name for name in contents.experts if name not in owners]
    for name in experts:
        down = contents.modules[name].down_proj
        key = next(iter(contents.on_disk({f"{name}.down_proj": torch.empty_like(down, device="meta")})))
        ignored += [_within(name), _within(re.sub(r"(\.\d+)?\.[^.]+$", "", key.removesuffix(".weight")))]
    if experts and not any(re.match(_ANY_EXPERTS, matrix.name) for matrix in contents.matrices):
        ignored.append(f"re:{_ANY_EXPERTS}")
    return list(dict.fromkeys(ignored))


def _rotated(matrices: list[Matrix]) -> dict[int, list[Matrix]]:
    by_size = defaultdict(list)
    for matrix in matrices:
        if matrix.layer.rotate is not None:
            if matrix.expert is not None:
                raise ValueError(f"layer {matrix.owner!r}: compressed-tensors export has no rotated experts")
            by_size[matrix.layer.rotate].append(matrix)
    return by_size


def rotation_tensors(matrices: list[Matrix]) -> dict[str, Tensor]:
    """The layout stores each ±1 matrix once, under the first layer that uses it."""
    return {
        f"{group[0].name}.hadamard{size}_input.weight": hadamard(torch.eye(size, device="cpu"), size).sign()
        for size, group in _rotated(matrices).items()
    }


def _rotation(size: int, targets: list[str]) -> dict[str, Any]:
    online = {"targets": targets, "location": "input", "inverse": False, "ignore": []}
    folded = {**online, "location": "weight_input", "inverse": True}
    return {"type": "hadamard", "head_dim": size, "randomize": False, "apply": [online, folded]}


def quantization_config(contents: Contents) -> dict[str, Any]:
    by_scheme = defaultdict(list)
    for matrix in contents.matrices:
        by_scheme[json.dumps(matrix.scheme())].append(matrix)
    groups = [{"targets": _targets(matrices), **json.loads(key)} for key, matrices in by_scheme.items()]
    if len(groups) == 1:  # To vLLM a head is not a Linear.
        heads = [m for m in contents.matrices if m.name.rpartition(".")[2] in (layers.HEAD, "embed_out")]
        groups[0]["targets"] = ["Linear", *_targets(heads)]
    storages = {group["format"] for group in groups}
    if contents.experts and all(matrix.expert is None for matrix in contents.matrices):
        # transformers unpacks experts by the first group that mentions them, even if they are ignored. Only
        # FP8's unpacking lets floats through. This group matches no layer.
        groups.append({"targets": ["re:no experts$"], **scheme(FORMATS["fp8"], None, False, False, 0)})
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": _ignored(contents),
    }
    if rotated := _rotated(contents.matrices):
        rotations = {f"hadamard{size}": _rotation(size, _targets(group)) for size, group in rotated.items()}
        config["transform_config"] = {"config_groups": rotations}
    return config
