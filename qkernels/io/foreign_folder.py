"""The files of another tool's checkpoint: its quantization settings, and its tensors in one file or many."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.io.files import DTYPES

_WEIGHTS = "model.safetensors"
# Files that some tools keep their settings in, and the quant_method that each implies.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
CONFIG_KEYS = ("quantization_config", "compression_config")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value


def quantization_config(folder: Path) -> dict[str, Any] | None:
    """The settings from ``config.json`` and from any file beside it, or None for a float model."""
    config = read_json(folder / "config.json")
    owners = (config, config.get("text_config") or {})
    found = next((owner[key] for owner in owners for key in CONFIG_KEYS if owner.get(key)), None)
    if found is not None and not isinstance(found, dict):
        raise ValueError(f"the quantization_config in {folder / 'config.json'} is not a JSON object")
    settings = dict(found or {})
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # transformers goes by these alone.
        settings["quant_method"] = "bitsandbytes"
    elif "quant_algo" in settings:
        settings.setdefault("quant_method", "modelopt")
    for name, method in _SIDE_FILES.items():
        if (folder / name).is_file() and settings.get("quant_method", method) == method:
            side = read_json(folder / name)
            return {"quant_method": method, **side.get("quantization", side), **settings}
    return settings or None


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def _weight_files(folder: Path) -> list[Path]:
    index = folder / f"{_WEIGHTS}.index.json"
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    if index.is_file():
        names = set((read_json(index).get("weight_map") or {}).values())
        if not names or any(not isinstance(name, str) or Path(name).name != name for name in names):
            raise ValueError(f"the weight_map of {index} must name files in the same folder")
        return [folder / name for name in sorted(names)]
    found = sorted(folder.glob("*.safetensors"))  # AutoGPTQ names its one file after its settings.
    if len(found) != 1:
        others = [file.name for file in (*found, *folder.glob("*.bin"), *folder.glob("*.pt"))]
        hint = (
            f"; it has {', '.join(others)}, but only one safetensors file or an index is read"
            if others
            else ""
        )
        raise FileNotFoundError(f"{folder} has neither {_WEIGHTS} nor {index.name}{hint}")
    return found


class Tensors(ExitStack):
    """The tensors of a folder, each read when it is asked for.

    Attributes:
        slices: for each tensor, the handle that reads it, as transformers takes them.
    """

    def __init__(self, folder: Path) -> None:
        from safetensors import SafetensorError, safe_open

        super().__init__()
        self._files: dict[str, Any] = {}
        with ExitStack() as opened:
            for path in _weight_files(folder):
                try:
                    # Not mapped: the model would then change, or crash, if the file were written again.
                    file = opened.enter_context(safe_open(path, "pt", backend="pread"))
                except SafetensorError as error:
                    raise ValueError(f"{path} is damaged: {error}") from None
                self._files |= dict.fromkeys(file.keys(), file)
            self.push(opened.pop_all())
        self.slices = {name: file.get_slice(name) for name, file in self._files.items()}
        self.headers = {
            name: Header(tuple(handle.get_shape()), DTYPES[handle.get_dtype()])
            for name, handle in self.slices.items()
        }

    def load(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor
