"""QTensor: codes, their scales and their format, kept in one value so that they cannot disagree."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from qkernels import ops
from qkernels.formats import ELEMENTS, FLOAT_DTYPES, Format, as_format
from qkernels.parts import (
    BLOCK_PARTS,
    Parts,
    as_bytes,
    as_dtype,
    code_dtype,
    is_batched,
    matrix_shape,
    pack,
    part_layouts,
    shares_no_scale,
    unpack,
)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {dtype!r}; it must be torch.float32, torch.float16 or torch.bfloat16")


def check_float(name: str, tensor: Tensor, suffix: str = "") -> None:
    """``suffix`` completes ``name``. Joining them only for an error keeps a small call quick."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}{suffix} is a {type(tensor).__name__}; it must be a Tensor")
    if tensor.dtype not in FLOAT_DTYPES:
        check_float_dtype(name + suffix, tensor.dtype)


def _part(name: str) -> Any:
    """The attribute for one part, which is None in a format without it."""

    def get(q: QTensor) -> Tensor | None:
        names = q.format.parts
        return q.parts[names.index(name)] if name in names else None

    def set(q: QTensor, tensor: Tensor) -> None:
        if name not in q.format.parts and tensor is not None:
            raise ValueError(f"QTensor: {q.format} has no {name}")
        q.parts = tuple(tensor if other == name else part for other, part in q.named_parts().items())

    return property(get, set)


class QTensor:
    """A quantized tensor: ``x ≈ (code − zero point) × scale``. It is a pytree value, not a tensor subclass.

    Args:
        data: ``int8``, ``float8_e4m3fn`` or ``float8_e5m2`` for 8-bit elements, else packed ``uint8``, with
            the tensor's leading dimensions.
        scale: ``[row blocks, column blocks]``, in ``format.scale_dtype``. It may be zero or negative.
        format: a :class:`Format` or its name.
        shape: the tensor's shape. By default, packed rows are taken to have no padding.
        dtype: what :meth:`dequantize` and products give by default.
        global_scale: the one ``float32`` above ``e4m3`` scales.
        zero_point: ``int8``, shaped like ``scale``.
        batched: whether this is ``[E, N, K]`` with each matrix scaled alone, so that the parts after ``data``
            have a first dimension of ``E``. By default, only where they can mean nothing else.

    Attributes:
        parts: the tensors that ``format.parts`` names.
    """

    # `_tail` is the shape's last dimension, as shape[-1:], where packing hides it, and otherwise None. Taking
    # the rest from `data` lets a compiled function serve any batch size.
    __slots__ = ("_tail", "dtype", "format", "parts")

    parts: Parts
    format: Format
    dtype: torch.dtype
    _tail: tuple[int, ...] | None

    data: Tensor = _part("data")
    scale: Tensor = _part("scale")
    global_scale: Tensor | None = _part("global_scale")
    zero_point: Tensor | None = _part("zero_point")

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: Format | str,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        global_scale: Tensor | None = None,
        zero_point: Tensor | None = None,
        batched: bool | None = None,
    ) -> None:
        format = as_format(format)
        check_float_dtype("QTensor: dtype", dtype)
        if format.scale == "e8m0" and isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
            scale = scale.view(torch.uint8)
        given = {"data": data, "scale": scale, "global_scale": global_scale, "zero_point": zero_point}
        parts = _typed_parts(given, format)
        packed = format.bits < 8
        if shape is None:
            shape = data.shape
            if packed:
                shape = (*shape[:-1], matrix_shape(shape)[1] * 8 // format.bits)
        # NumPy's integers would break torch.compile and torch.export.
        sizes: list[Any] = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in shape]
        shape = tuple(sizes)
        if batched is None:
            batched = _has_batch_shapes(given, format, shape) and not shares_no_scale(format, shape)
        elif batched and len(shape) != 3:
            raise ValueError(f"QTensor: the shape is {shape}, but a batched tensor is [E, N, K]")
        self.parts = _shaped_parts(parts, format, shape, batched)
        self.format, self.dtype, self._tail = format, dtype, shape[-1:] if packed else None

    @staticmethod
    def from_codes(
        codes: Tensor,
        scale: Tensor,
        format: Format | str,
        *,
        zero_point: Tensor | None = None,
        global_scale: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> QTensor:
        """Packs one code for each element, as :meth:`codes` gives them. Nothing is rounded.

        ``[E, N, K]`` codes with an ``[E, row blocks, column blocks]`` scale make a batched tensor.
        """
        format = as_format(format)
        _check_dtype("from_codes: codes", codes, code_dtype(format), format)
        if format.bits < 8 and codes.numel() > 0:
            lowest = -(2 ** (format.bits - 1)) if ELEMENTS[format.element].kind == "integer" else 0
            highest = lowest + 2**format.bits - 1
            least, most = codes.min(), codes.max()
            allowed = f"those of {format.element} are from {lowest} to {highest}"
            if not holds((least >= lowest) & (most <= highest), f"from_codes: bad codes; {allowed}"):
                raise ValueError(f"from_codes: the codes are from {int(least)} to {int(most)}; {allowed}")
        rest: dict[str, Any] = {"scale": scale, "global_scale": global_scale, "zero_point": zero_point}
        batched = _has_batch_shapes(rest, format, codes.shape)
        data = pack(codes, format)
        return QTensor(data, format=format, shape=codes.shape, dtype=dtype, batched=batched, **rest)

    def codes(self) -> Tensor:
        """One code for each element: ``int8`` integers, or ``uint8`` bit patterns or table indices."""
        return unpack(self.data, self.format, self.shape)

    def named_parts(self) -> dict[str, Tensor]:
        """The parts, by the names that the constructor takes."""
        return dict(zip(self.format.parts, self.parts, strict=True))

    @property
    def shape(self) -> torch.Size:
        shape = self.parts[0].shape
        return shape if self._tail is None else torch.Size((*shape[:-1], *self._tail))

    @property
    def batched(self) -> bool:
        """Whether this is ``[E, N, K]`` with each matrix scaled alone."""
        return is_batched(self.parts)

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def nbytes(self) -> int:
        """The bytes in the codes, scales and zero points."""
        return sum(part.numel() * part.element_size() for part in self.parts)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, saturated to the finite range of ``dtype``."""
        dtype = self.dtype if dtype is None else dtype
        check_float_dtype("dequantize: dtype", dtype)
        shape = self.shape
        cols = shape[-1] if len(shape) else 1
        values = ops.call(
            ops.dequantize,
            self.data,
            self.scale,
            self.global_scale,
            self.format.key,
            cols,
            ops.unless_fp32(dtype),
        )
        return values if len(shape) else values.reshape(())

    def to(self, device: torch.device | str | int) -> QTensor:
        """This tensor on another device."""
        if isinstance(device, (torch.dtype, Tensor)):
            raise TypeError(f"QTensor.to takes a device, not {device}; dequantize(dtype) gives floats")
        return wrap(tuple(part.to(device) for part in self.parts), self.format, self.dtype, self._tail)

    def __getstate__(self) -> dict[str, Any]:
        # The constructor's arguments, which outlast private names. Plain pickle cannot load a float8 tensor.
        state: dict[str, Any] = {name: as_bytes(part) for name, part in self.named_parts().items()}
        if self.batched:
            state["batched"] = True
        return {**state, "format": self.format, "shape": tuple(self.shape), "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, format = dict(state), as_format(state["format"])
        for name, dtype in (("data", format.data_dtype), ("scale", format.scale_dtype)):
            state[name] = as_dtype(state[name], dtype)
        QTensor.__init__(self, **state)

    def __repr__(self) -> str:
        shape = f"{tuple(self.shape)}, batched=True" if self.batched else tuple(self.shape)
        return f"QTensor({self.format}, shape={shape}, dtype={self.dtype}, device={self.device})"


def wrap(parts: Parts, format: Format, dtype: torch.dtype, tail: tuple[int, ...] | None) -> QTensor:
    """A QTensor of parts known to agree. The constructor's checks cost more than a small kernel does."""
    q = object.__new__(QTensor)
    q.parts = parts
    q.format = format
    q.dtype = dtype
    q._tail = tail
    return q


def holds(condition: Tensor, message: str) -> bool:
    """The value of a check on tensors' contents. A traced graph has none yet, so it asserts when it runs."""
    if is_compiling() or condition.is_meta:
        torch._assert_async(condition, message)
        return True
    return bool(condition)


def _check_dtype(name: str, tensor: object, dtype: torch.dtype, format: Format) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        found = tensor.dtype if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise TypeError(f"{name} is {found}; {format} stores it as {dtype}")


def _typed_parts(given: dict[str, Any], format: Format) -> dict[str, Tensor]:
    """The parts that the format has, which must be all of those given, in their dtypes and on one device."""
    layouts = part_layouts(format, ())
    for name, part in given.items():
        if name not in ("data", "scale") and (part is None) == (name in layouts):
            raise ValueError(f"QTensor: {format} {'needs a' if part is None else 'has no'} {name}")
        if name in layouts:
            _check_dtype(f"QTensor: {name}", part, layouts[name][1], format)
            if part.device != given["data"].device:
                raise ValueError(f"QTensor: data is on {given['data'].device} but {name} is on {part.device}")
    return {name: given[name] for name in layouts}


def _has_batch_shapes(given: dict[str, Any], format: Format, shape: Sequence[int]) -> bool:
    scale, global_scale = given["scale"], given["global_scale"]
    return (
        len(shape) == 3
        and isinstance(scale, Tensor)
        and tuple(scale.shape) == part_layouts(format, shape, True)["scale"][0]
        and (not isinstance(global_scale, Tensor) or global_scale.numel() == shape[0])
    )


def _shaped_parts(parts: dict[str, Tensor], format: Format, shape: tuple[int, ...], batched: bool) -> Parts:
    """The parts in the shapes that the operators take, where reshaping them cannot change their meaning."""
    cols, shaped = matrix_shape(shape)[1], []
    for name, (needed, _) in part_layouts(format, shape, batched).items():
        part = parts[name]
        if tuple(part.shape) != needed or cols < 0:
            fits = name != "data" and part.numel() == math.prod(needed)
            if name in BLOCK_PARTS and part.dim() > 1:  # [1, K] would read as a scale for each column.
                fits = fits and (part.shape[-1] == needed[-1] or (needed[-1] == 1 and part.shape[-1] != cols))
            if not fits:
                raise ValueError(
                    f"QTensor: {name} has shape {tuple(part.shape)}, "
                    f"but {format} of shape {shape} needs {needed or 'one value'}"
                )
            if needed:  # One value may keep any shape.
                part = part.reshape(needed)
        shaped.append(part)
    return tuple(shaped)


# The pytree context is plain lists, strings and numbers because torch.export stores it as JSON.
def _flatten(q: QTensor) -> tuple[list[Any], list[Any]]:
    tail = None if q._tail is None else list(q._tail)
    return list(q.parts), [q.format.key, FLOAT_DTYPES.index(q.dtype), tail]


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], list[Any]]:
    return [(pytree.GetAttrKey(name), part) for name, part in q.named_parts().items()], _flatten(q)[1]


def _unflatten(parts: Iterable[Any], context: list[Any]) -> QTensor:
    key, dtype, tail = context
    return wrap(
        tuple(parts), Format.from_key(key), FLOAT_DTYPES[dtype], None if tail is None else tuple(tail)
    )


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="qkernels.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)

# Both are rebuilt through their constructors' checks, so torch.load may take them from any file.
torch.serialization.add_safe_globals([Format, QTensor])
