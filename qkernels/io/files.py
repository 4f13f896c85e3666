"""What checkpoints and exports share: listing a model's tensors, and writing files whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qkernels.model.layers import is_sharded


class Slot(NamedTuple):
    """A place where a module holds a parameter or a buffer."""

    module: torch.nn.Module
    attribute: str
    tensor: Tensor

    @property
    def persistent(self) -> bool:
        return self.attribute not in self.module._non_persistent_buffers_set


def slots(prefix: str, module: torch.nn.Module) -> dict[str, Slot]:
    """The module's own tensors, by their names in the model."""
    return {
        f"{prefix}.{attribute}" if prefix else attribute: Slot(module, attribute, tensor)
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    from safetensors.torch import save_file

    plain, storages = {}, set()
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            raise ValueError(
                f"{name!r} is sharded; load the full state into an unsharded model, and write that"
            )
        if tensor.is_meta or tensor.layout != torch.strided or type(tensor.detach()) is not Tensor:
            kind = "on the meta device" if tensor.is_meta else "not a plain dense tensor"
            raise ValueError(f"{name!r} is {kind}, so it cannot be written")
        tensor = tensor.detach().contiguous()
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        plain[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory.
        storages.add(storage)
    save_file(plain, path, metadata)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(directory: Path, last: str) -> Iterator[Path]:
    """A folder to write in. If the block ends well, its files move into ``directory``, with ``last`` last."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".qkernels-", dir=directory) as name:
        staging = Path(name)
        yield staging
        files = sorted(staging.iterdir(), key=lambda file: file.name == last)
        for file in files:
            file.chmod(files[-1].stat().st_mode)  # safetensors makes its file private, whatever the umask.
            _sync(file)
        for file in files:
            os.replace(file, directory / file.name)
            _sync(directory)
