"""What checkpoints and exports share: listing a model's tensors, and writing files whole or not at all."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.model.layers import is_sharded
from qkernels.qtensor import QTensor

LOCK = ".qkernels.lock"
# By their names in a safetensors header.
DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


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


def _holds_qtensor(value: Any, seen: set[int]) -> bool:
    if not isinstance(value, (list, tuple, set, dict)) or id(value) in seen:
        return isinstance(value, QTensor)
    seen.add(id(value))
    return any(_holds_qtensor(item, seen) for item in (value.values() if isinstance(value, dict) else value))


def check_no_bare_qtensor(function: str, model: torch.nn.Module) -> None:
    for prefix, module in model.named_modules():
        for attribute, value in vars(module).items():
            if _holds_qtensor(value, set()):
                raise ValueError(
                    f"{function}: {attribute!r} of module {prefix!r} holds a QTensor, which is neither a "
                    "parameter nor a buffer and would be left out; keep it in a layer, with "
                    "qkernels.nn.Linear.from_quantized, or register its parts as buffers"
                )


def _obstacle(tensor: Tensor) -> str | None:
    if is_sharded(tensor):
        return "sharded; load the full state into an unsharded model, and write that"
    if torch.nn.parameter.is_lazy(tensor):
        return "not initialised; run the model once first"
    if tensor.is_meta:
        return "on the meta device, so it cannot be written"
    if tensor.layout != torch.strided or tensor.is_nested or type(tensor.detach()) is not Tensor:
        return "not a plain dense tensor, so it cannot be written"
    return None if tensor.dtype in DTYPES.values() else f"{tensor.dtype}, which safetensors cannot hold"


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    plain, storages = {}, set()
    for name, tensor in tensors.items():
        if obstacle := _obstacle(tensor):
            raise ValueError(f"{name!r} is {obstacle}")
        # safetensors writes the memory as it is, which a lazy conjugate or negation has not changed.
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        plain[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory.
        storages.add(storage)
    try:
        save_file(plain, path, metadata)
    except SafetensorError as error:
        number = re.search(r"(?:os error|Os \{ code:) (\d+)", str(error))  # It has the errno only as text.
        if number is None:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Makes the folder, and keeps other writers out of it. Readers take no lock: they may not write there."""
    from filelock import FileLock

    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / LOCK):
        try:
            yield
        finally:
            # Safe only while it is held: a waiter that then gets the deleted file starts again.
            (directory / LOCK).unlink(missing_ok=True)


@contextmanager
def staged(directory: Path, last: str) -> Iterator[Path]:
    """A folder to write in. If the block ends well, its files move into ``directory``, with ``last`` last."""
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
