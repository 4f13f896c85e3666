"""Keeping the floats that have been quantized out of the process's memory.

transformers maps a checkpoint, and every page that is touched stays until the file's last tensor is freed. So
a model that keeps even one float norm would hold the whole float checkpoint. Here it reads the file instead.
"""

from __future__ import annotations

import copy
import ctypes
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers import modeling_utils

_safe_open = modeling_utils.safe_open
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_freed() -> None:
    """glibc would keep freed tensors of up to 32 MiB for reuse, and the codes between them prevent that."""
    if _malloc_trim is not None:
        _malloc_trim(0)


class _Release:
    def convert(self, tensors: Any, **options: Any) -> Any:
        release_freed()
        return tensors


def releasing(conversion: Any) -> Any:
    """One of transformers' conversions, such as joining experts, that releases memory between its steps."""
    if not hasattr(conversion, "operations"):
        return conversion
    conversion = copy.deepcopy(conversion)
    conversion.operations = [step for operation in conversion.operations for step in (_Release(), operation)]
    return conversion


class Unmapped(str):
    """The path of a file to be read. Any other path is opened as before."""


class _Slice:
    """safetensors' own makes a second copy of what it reads."""

    def __init__(self, file: Any, name: str) -> None:
        self.file, self.name = file, name

    def __getitem__(self, index: Any) -> Tensor:
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor if index is ... else tensor[index]


class _File:
    def __init__(self, path: str) -> None:
        try:
            self.file = _safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        self.keys = self.file.keys

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self.file, name)

    def __exit__(self, *error: Any) -> None:
        self.file.__exit__(*error)


def _open(path: Any, *args: Any, **options: Any) -> Any:
    return _File(path) if isinstance(path, Unmapped) else _safe_open(path, *args, **options)


modeling_utils.safe_open = _open  # No option and no hook of a quantizer chooses how a file is opened.
