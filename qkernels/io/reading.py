"""Reading a safetensors file once, from start to end, while hashing it.

safetensors' own reader maps the file. That holds it in memory beside the tensors, kills the process if the
file is cut meanwhile, and cannot tell whether the bytes that it gave are the bytes that were hashed.
"""

from __future__ import annotations

import hashlib
import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from qkernels.io.files import DTYPES
from qkernels.model.layers import progress

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_CHUNK_BYTES = 2**20


class Entry(NamedTuple):
    """A tensor's type, and where its bytes lie after the header."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int


def _entry(name: str, record: Any) -> Entry:
    try:
        dtype, shape, (start, end) = DTYPES[record["dtype"]], tuple(record["shape"]), record["data_offsets"]
        if all(type(number) is int and number >= 0 for number in (*shape, start, end)):
            if dtype is torch.float4_e2m1fn_x2:  # The file counts values, and torch counts pairs.
                shape = (*shape[:-1], shape[-1] // 2)
            if end - start == math.prod(shape) * dtype.itemsize:
                return Entry(dtype, shape, start, end)
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError(f"the entry of {reprlib.repr(name)} is {reprlib.repr(record)}")


class Reader:
    """An open file of ``size`` bytes, whose header has been read and checked."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._digest = file, hashlib.sha256()
        length = int.from_bytes(self._read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise self._damaged(f"its header claims {length} bytes")
        text = self._read(length)
        try:
            header = json.loads(text)
            if not isinstance(header, dict) or not isinstance(header.get("__metadata__"), dict):
                raise ValueError("its header has no metadata")
            self.metadata: dict[str, Any] = header.pop("__metadata__")
            entries = {name: _entry(name, record) for name, record in header.items()}
        except (ValueError, RecursionError) as error:
            raise self._damaged(str(error)) from None
        self.entries = dict(sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)))
        starts = [*(entry.start for entry in self.entries.values()), size - 8 - length]
        if starts != [0, *(entry.end for entry in self.entries.values())]:
            raise self._damaged("its tensors overlap or leave gaps")

    def _damaged(self, problem: str) -> ValueError:
        return ValueError(f"load: {self._file.name} is damaged: {problem}")

    def _read(self, count: int) -> bytearray:
        data = bytearray(self._file.read(count))
        if len(data) != count:
            raise self._damaged("it is cut short")
        self._digest.update(data)
        return data

    def tensors(self, devices: Mapping[str, torch.device], sha256: str) -> dict[str, Tensor]:
        """The tensors that ``devices`` names, each on its device, if the whole file has this hash."""
        tensors = {}
        for name, (dtype, shape, start, end) in progress(self.entries.items(), "Loading", unit="tensor"):
            if name in devices:
                tensors[name] = torch.empty(shape, dtype=dtype, device=devices[name])
            for offset in range(0, end - start, _CHUNK_BYTES):
                chunk = torch.frombuffer(
                    self._read(min(_CHUNK_BYTES, end - start - offset)), dtype=torch.uint8
                )
                if name in devices:
                    tensors[name].view(-1).view(torch.uint8)[offset : offset + len(chunk)].copy_(chunk)
        if self._digest.hexdigest() != sha256:
            raise self._damaged("its SHA-256 is not the one in its description")
        return tensors
