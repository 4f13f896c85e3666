"""Keeping each finished block in the output folder: to resume from, and to leave memory to the next."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch.nn import Module, ModuleList

from qkernels.algorithms.job import Made, Outcome, Store, ready
from qkernels.io import checkpoint, description
from qkernels.model import ranks
from qkernels.nn import stored

FOLDER = ".qkernels-unfinished"
_OUTCOMES = "outcomes.pt"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:16]


def _map_from_file(layers: Module, folder: Path) -> None:
    """Swaps the codes for views of their file, which the system can page out. Those on a GPU run there."""
    from safetensors import safe_open

    with safe_open(folder / description.read(folder / description.FILE)[0].file, "pt") as file:
        for prefix, module in layers.named_modules():
            for name in stored.buffer_names():
                if (buffer := module._buffers.get(name)) is not None and buffer.is_cpu:
                    module._buffers[name] = file.get_tensor(f"{prefix}.{name}")


class Resumable(Store):
    """Under ``torchrun`` the first process writes, and a block counts as done if every process finds it.

    Args:
        weights: has the ``loaded`` and ``running`` of a store.
        settings: all that the result depends on. Work that was done with others is thrown away once
            there is some to replace it, so that a command that is refused costs none.
    """

    def __init__(self, model: Module, weights: Any, out: Path, settings: object, writes: bool) -> None:
        self.model, self.weights, self.writes = model, weights, writes
        self.folder = out / FOLDER / _digest(settings)
        if writes and self.folder.is_dir():
            print(f"Resuming from {self.folder.parent}")

    def loaded(self, names: Sequence[str]) -> AbstractContextManager[None]:
        return self.weights.loaded(names)  # type: ignore[no-any-return]

    def running(self) -> AbstractContextManager[None]:
        return self.weights.running()  # type: ignore[no-any-return]

    def _read(self, names: list[str]) -> dict[str, Made] | None:
        folder = self.folder / _digest(names)
        try:
            layers = checkpoint.load(ModuleList(map(self.model.get_submodule, names)).eval(), folder)
            outcomes = [Outcome(*fields) for fields in torch.load(folder / _OUTCOMES, weights_only=True)]
        except (OSError, ValueError, RuntimeError, EOFError, UnpicklingError):  # Unfinished, or damaged.
            return None
        _map_from_file(layers, folder)
        return dict(zip(names, map(ready, layers, outcomes), strict=True))

    def saved(self, names: Sequence[str]) -> dict[str, Made] | None:
        made = self._read(sorted(names))
        return None if ranks.anywhere(made is None) else made

    def keep(self, made: dict[str, Made]) -> dict[str, Made]:
        names = sorted(made)
        folder, layers = self.folder / _digest(names), ModuleList(made[name].build() for name in names)
        if self.writes:
            if self.folder.parent.is_dir() and not self.folder.is_dir():
                print(f"Starting again: {self.folder.parent} is from another model, text or options")
                self.remove()
            folder.mkdir(parents=True, exist_ok=True)
            torch.save([tuple(made[name].outcome) for name in names], folder / _OUTCOMES)
            checkpoint.save(layers, folder)
            _map_from_file(layers, folder)
        return {name: ready(layer, made[name].outcome) for name, layer in zip(names, layers, strict=True)}

    def remove(self) -> None:
        shutil.rmtree(self.folder.parent, ignore_errors=True)
