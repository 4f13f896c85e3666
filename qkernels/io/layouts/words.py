"""Integer codes as most tools pack them: offset binary, in a little-endian stream of int32 words."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from qkernels.formats import Format
from qkernels.parts import pack, unpack


def word_count(codes: int, bits: int) -> int:
    return (codes * bits + 31) // 32


def _resized(data: Tensor, count: int) -> Tensor:
    """Rows of ``count`` bytes, in new memory whose strides allow a view as words."""
    data = pad(data, (0, count - data.shape[-1]))
    return data.flatten().view(data.shape)


def to_words(codes: Tensor, bits: int) -> Tensor:
    """Packs the last dimension of ``int8`` codes. A field holds its code plus ``2^(bits - 1)``."""
    data = pack(codes ^ -(2 ** (bits - 1)), Format(f"int{bits}")).view(torch.uint8)
    return _resized(data, 4 * word_count(codes.shape[-1], bits)).view(torch.int32)


def from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Undoes :func:`to_words`, for rows of ``count`` codes."""
    format = Format(f"int{bits}")
    data = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    data = _resized(data, format.row_bytes(count)).view(format.data_dtype)
    return unpack(data, format, (*words.shape[:-1], count)) ^ -(2 ** (bits - 1))
