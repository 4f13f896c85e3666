"""Formats: an element type, a block of elements that share a scale, and how that scale is stored."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # Stored pytrees index this order.
WHOLE_AXIS = -1
MAX_BLOCK = 2**62
LARGEST_ROTATION = 256
ACTIVATIONS = ("relu", "gelu", "silu")


class Element(NamedTuple):
    """What the Python side needs to know of an element type. The codecs are in csrc/formats/element.h."""

    kind: str
    bits: int
    max: float
    storage: torch.dtype


ELEMENTS = {
    "int8": Element("integer", 8, 127.0, torch.int8),
    **{
        f"int{bits}": Element("integer", bits, 2.0 ** (bits - 1) - 1, torch.uint8) for bits in range(7, 1, -1)
    },
    "nf4": Element("codebook", 4, 1.0, torch.uint8),
    "e4m3": Element("floating", 8, 448.0, torch.float8_e4m3fn),
    "e5m2": Element("floating", 8, 57344.0, torch.float8_e5m2),
    "e3m2": Element("floating", 6, 28.0, torch.uint8),
    "e2m3": Element("floating", 6, 7.5, torch.uint8),
    "e2m1": Element("floating", 4, 6.0, torch.uint8),
}


class Scale(NamedTuple):
    """A type of scale. csrc/formats/format.h has the same rows, and says what the kinds mean."""

    kind: str
    storage: torch.dtype


SCALES = {
    "fp32": Scale("ratio", torch.float32),
    "fp16": Scale("ratio", torch.float16),
    "bf16": Scale("ratio", torch.bfloat16),
    "e8m0": Scale("power_of_two", torch.uint8),
    "e4m3": Scale("two_level", torch.float8_e4m3fn),
}
SCALE_DTYPES = {name: scale.storage for name, scale in SCALES.items()}
SCALE_RULES = ("floor", "rceil", "even", "ceil")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def check_rotation(name: str, size: int, cols: int) -> None:
    """Whether rows of ``cols`` values can be rotated by a Hadamard matrix of this size."""
    if not 1 <= size <= LARGEST_ROTATION or size & (size - 1):
        raise ValueError(f"{name} is {size}; it must be a power of two from 1 to {LARGEST_ROTATION}")
    if cols % size:
        raise ValueError(f"{name} is {size}; it must divide the {cols} columns")


def _is_block_size(size: Any) -> bool:
    return is_integer(size) and (size == WHOLE_AXIS or 0 < size <= MAX_BLOCK)


@dataclass(frozen=True)
class Format:
    """How a tensor, seen as ``[rows, K]``, is quantized.

    Args:
        element: ``int2`` to ``int8``, ``nf4``, ``e4m3``, ``e5m2``, ``e3m2``, ``e2m3`` or ``e2m1``.
        block: the rows and columns that share a scale; -1 is the whole axis.
        scale: ``fp32``, ``fp16``, ``bf16``, ``e8m0``, or ``e4m3``, which adds one fp32 scale for the tensor.
        scale_rule: how an ``e8m0`` scale is chosen: ``floor`` (OCP), ``rceil``, ``even`` or ``ceil``.
        zero_point: whether each block also has an integer ``z``, so that a value is ``(code - z) × scale``.

    Attributes:
        key: the format as the operators take it, such as ``e2m1:1:32:e8m0:floor``. It ends in ``:zp`` if
            there are zero points.
        parts: the names of the tensors that a :class:`QTensor` of this format has, in the operators' order.
    """

    element: str
    block: tuple[int, int] = (1, WHOLE_AXIS)
    scale: str = "fp32"
    scale_rule: str = "floor"
    zero_point: bool = False
    if TYPE_CHECKING:  # Not real fields, so that asdict() gives just the constructor's arguments.
        key: str = field(init=False)
        parts: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        check_choice("Format: element", self.element, ELEMENTS)
        check_choice("Format: scale", self.scale, SCALE_DTYPES)
        check_choice("Format: scale_rule", self.scale_rule, SCALE_RULES)
        block = self.block
        if not (isinstance(block, (tuple, list)) and len(block) == 2 and all(map(_is_block_size, block))):
            raise ValueError(f"Format: block is {block!r}; it must be two integers, each positive or -1")
        block = (int(block[0]), int(block[1]))
        object.__setattr__(self, "block", block)

        element = ELEMENTS[self.element]
        if self.scale == "e8m0" and element.kind != "floating" and self.element != "int8":
            raise ValueError(
                f"Format: an e8m0 scale has no meaning for {self.element}; use fp32, fp16, bf16 or e4m3"
            )
        if self.scale != "e8m0" and self.scale_rule != "floor":
            raise ValueError(f"Format: scale_rule {self.scale_rule!r} needs an e8m0 scale, not {self.scale}")
        if self.scale_rule == "even" and element.kind != "floating":
            raise ValueError(f"Format: scale_rule 'even' rounds to a mantissa, and {self.element} has none")
        self._check_zero_point()
        key = f"{self.element}:{block[0]}:{block[1]}:{self.scale}:{self.scale_rule}"
        object.__setattr__(self, "key", f"{key}:zp" if self.zero_point else key)
        optional = {"global_scale": SCALES[self.scale].kind == "two_level", "zero_point": self.zero_point}
        object.__setattr__(self, "parts", ("data", "scale", *(name for name in optional if optional[name])))

    def _check_zero_point(self) -> None:
        if not isinstance(self.zero_point, bool):
            raise ValueError(f"Format: zero_point is {self.zero_point!r}; it must be True or False")
        if self.zero_point and ELEMENTS[self.element].kind != "integer":
            raise ValueError(f"Format: a zero point needs an integer element, not {self.element}")
        if self.zero_point and SCALES[self.scale].kind != "ratio":
            raise ValueError(f"Format: a zero point needs an fp32, fp16 or bf16 scale, not {self.scale}")

    @classmethod
    def from_key(cls, key: str) -> Format:
        try:
            element, rows, cols, scale, rule = key.removesuffix(":zp").split(":")
            block = (int(rows), int(cols))
        except ValueError:
            raise ValueError(f"{key!r} is not a format key such as 'e2m1:1:32:e8m0:floor'") from None
        return cls(element, block, scale, rule, key.endswith(":zp"))

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element].bits

    @property
    def data_dtype(self) -> torch.dtype:
        return ELEMENTS[self.element].storage

    @property
    def scale_dtype(self) -> torch.dtype:
        return SCALE_DTYPES[self.scale]

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and greatest unpacked code: an integer's value, or else a bit pattern."""
        least = -(2 ** (self.bits - 1)) if ELEMENTS[self.element].kind == "integer" else 0
        return least, least + 2**self.bits - 1

    def row_bytes(self, cols: int) -> int:
        """The bytes in a packed row of ``cols`` elements."""
        codes = 8 // math.gcd(self.bits, 8)  # The fewest that fill whole bytes.
        return (cols + codes - 1) // codes * (codes * self.bits // 8)

    def scale_shape(self, rows: int, cols: int) -> tuple[int, int]:
        """The row blocks and column blocks of a ``[rows, cols]`` matrix."""
        block_rows, block_cols = self.block
        return (
            1 if block_rows == WHOLE_AXIS else (rows + block_rows - 1) // block_rows,
            1 if block_cols == WHOLE_AXIS else (cols + block_cols - 1) // block_cols,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Format, (self.element, self.block, self.scale, self.scale_rule, self.zero_point)

    def __str__(self) -> str:
        return next((name for name, format in FORMATS.items() if format == self), repr(self))


FORMATS = {
    "int8": Format("int8"),
    "fp8": Format("e4m3"),
    "fp8_e5m2": Format("e5m2"),
    "int8_tensor": Format("int8", (-1, -1)),
    "fp8_tensor": Format("e4m3", (-1, -1)),
    "fp8_group": Format("e4m3", (1, 128)),
    "fp8_block": Format("e4m3", (128, 128)),
    "int4": Format("int4", (1, 128)),
    "nf4": Format("nf4", (1, 64)),
    "mxfp8": Format("e4m3", (1, 32), "e8m0"),
    "mxfp8_e5m2": Format("e5m2", (1, 32), "e8m0"),
    "mxfp6": Format("e3m2", (1, 32), "e8m0"),
    "mxfp6_e2m3": Format("e2m3", (1, 32), "e8m0"),
    "mxfp4": Format("e2m1", (1, 32), "e8m0"),
    "mxint8": Format("int8", (1, 32), "e8m0"),
    "nvfp4": Format("e2m1", (1, 16), "e4m3"),
    "int8_group": Format("int8", (1, 32), "fp16"),
    "int4_group": Format("int4", (1, 32), "fp16"),
    "int4_zp": Format("int4", (1, 128), "fp16", zero_point=True),
}


def as_format(format: Format | str) -> Format:
    """The format with this name or key, or the format itself."""
    if isinstance(format, str):
        if format not in FORMATS:
            if ":" in format:
                return Format.from_key(format)
            check_choice("format", format, FORMATS)
        return FORMATS[format]
    if not isinstance(format, Format):
        raise TypeError(f"format is {format!r}; it must be a Format or a name in qkernels.FORMATS")
    return format
