"""Element types as lists of values, and rows of codes as streams of bits."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# Exponent bits, mantissa bits, and what the highest codes mean in place of numbers.
_FLOATS = {
    "e4m3": (4, 3, [math.nan]),
    "e5m2": (5, 2, [math.inf, math.nan, math.nan, math.nan]),
    "e3m2": (3, 2, []),
    "e2m3": (2, 3, []),
    "e2m1": (2, 1, []),
}
_INTEGERS = {f"int{bits}": bits for bits in range(2, 9)}
# From QLoRA (Dettmers et al., 2023).
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
NAN_CODE = 0x7F


def _values(element: str) -> list[float]:
    if element == "nf4":
        return _NF4
    if element in _INTEGERS:
        half = 2 ** (_INTEGERS[element] - 1)
        return [float(value) for value in (*range(half), *range(-half, 0))]
    exponent_bits, mantissa_bits, special = _FLOATS[element]
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        ((exponent > 0) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    magnitudes[len(magnitudes) - len(special) :] = special
    return magnitudes + [-magnitude for magnitude in magnitudes]


def element_values(element: str, device: torch.device | None = None) -> Tensor:
    """The fp32 value of each code of an element type."""
    return torch.tensor(_values(element), dtype=torch.float32, device=device)


def largest(element: str) -> float:
    return max(filter(math.isfinite, _values(element)))


def mantissa_bits(element: str) -> int:
    return _FLOATS[element][1]


def has_nan_code(element: str) -> bool:
    return any(map(math.isnan, _values(element)))


def encode(v: Tensor, element: str) -> Tensor:
    """The nearest element's code. NaN gives code 0."""
    nan = v.isnan()
    v = v.nan_to_num(0.0).contiguous()
    if element in _INTEGERS:
        half = 2 ** (_INTEGERS[element] - 1)
        return v.round().clamp(-half, half - 1).long() % (2 * half)
    values = element_values(element, v.device).double()
    if element == "nf4":
        return torch.bucketize(v.double(), (values[:-1] + values[1:]) / 2).masked_fill(nan, 0)
    sign = len(values) // 2
    magnitudes = values[:sign][values[:sign].isfinite()]
    middles = ((magnitudes[:-1] + magnitudes[1:]) / 2).float()
    below, above = (torch.bucketize(v.abs(), middles, right=right) for right in (False, True))
    return torch.where(below % 2 == 0, below, above) + sign * v.signbit()


def pack(codes: Tensor, bits: int) -> Tensor:
    """Rows of bytes from rows of codes. Both put their lowest bit first."""
    codes = F.pad(codes, (0, -codes.shape[1] % (math.lcm(bits, 8) // bits)))
    return _regroup(codes.to(torch.uint8), bits, 8)


def unpack(data: Tensor, bits: int, cols: int) -> Tensor:
    return _regroup(data, 8, bits)[:, :cols].long()


def _regroup(words: Tensor, width: int, new_width: int) -> Tensor:
    if width == new_width:
        return words
    places = torch.arange(8, dtype=torch.uint8, device=words.device)
    stream = (words[:, :, None] >> places[:width]) & 1
    stream = stream.reshape(len(words), words.shape[1] * width // new_width, new_width)
    return (stream << places[:new_width]).sum(2, dtype=torch.uint8)
