"""QTensor: codes, their scales and their format, kept in one value so that they cannot disagree."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qkernels import ops
from qkernels.formats import FLOAT_DTYPES, Format, as_format


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {dtype!r}; it must be torch.float32, torch.float16 or torch.bfloat16")


def check_float(name: str, tensor: Tensor, suffix: str = "") -> None:
    """``suffix`` completes ``name``. Joining them only for an error keeps a small call quick."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}{suffix} is a {type(tensor).__name__}; it must be a Tensor")
    if tensor.dtype not in FLOAT_DTYPES:
        check_float_dtype(name + suffix, tensor.dtype)


def _check_stored(name: str, tensor: object, dtype: torch.dtype, format: Format) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        found = tensor.dtype if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise TypeError(f"QTensor: {name} is {found}; {format} stores it as {dtype}")


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A tensor's shape seen as ``[rows, K]``."""
    return math.prod(shape[:-1]), shape[-1] if len(shape) else 1


class QTensor:
    """A quantized tensor: ``x ≈ code × scale``. It is a pytree value, not a tensor subclass.

    Args:
        data: ``int8``, ``float8_e4m3fn`` or ``float8_e5m2`` for 8-bit elements, else packed ``uint8``, with
            the tensor's leading dimensions.
        scale: ``[row blocks, column blocks]``, as ``float32``, ``uint8`` (e8m0) or ``float8_e4m3fn``.
        format: a :class:`Format` or its name.
        shape: the tensor's shape. By default, packed rows are taken to have no padding.
        dtype: what :meth:`dequantize` and products give by default.
        global_scale: the one ``float32`` above ``e4m3`` scales.
    """

    # `_tail` is the shape's last dimension, as shape[-1:], where packing hides it, and otherwise None. Taking
    # the rest from `data` lets a compiled function serve any batch size.
    __slots__ = ("_tail", "data", "dtype", "format", "global_scale", "scale")

    data: Tensor
    scale: Tensor
    global_scale: Tensor | None
    format: Format
    dtype: torch.dtype
    _tail: tuple[int, ...] | None

    def __init__(
        self,
        data: Tensor,
        scale: Tensor,
        format: Format | str,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        global_scale: Tensor | None = None,
    ) -> None:
        format = as_format(format)
        check_float_dtype("QTensor: dtype", dtype)
        _check_stored("data", data, format.data_dtype, format)
        if format.scale == "e8m0" and isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
            scale = scale.view(torch.uint8)
        _check_stored("scale", scale, format.scale_dtype, format)
        packed = format.bits < 8
        if shape is None:
            shape = (
                data.shape
                if not packed
                else (*data.shape[:-1], matrix_shape(data.shape)[1] * 8 // format.bits)
            )
        # NumPy's integers would break torch.compile and torch.export.
        sizes: list[Any] = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in shape]
        shape = tuple(sizes)
        rows, cols = matrix_shape(shape)
        stored = (*shape[:-1], format.row_bytes(cols)) if packed else shape
        if cols < 0 or tuple(data.shape) != stored:
            raise ValueError(
                f"QTensor: data has shape {tuple(data.shape)}, but {format} of shape {shape} needs {stored}"
            )

        blocks = format.scale_shape(rows, cols)
        if tuple(scale.shape) != blocks:
            # Only where flattening cannot mix up rows and columns: [1, K] reads as a scale for each column.
            width = scale.shape[-1] if scale.dim() > 1 else blocks[1]
            unambiguous = width == blocks[1] or (blocks[1] == 1 and width != cols)
            if scale.numel() != blocks[0] * blocks[1] or not unambiguous:
                raise ValueError(
                    f"QTensor: scale has shape {tuple(scale.shape)}, "
                    f"but {format} of shape {shape} needs {blocks}"
                )
            scale = scale.reshape(blocks)

        if (global_scale is None) == (format.scale == "e4m3"):
            problem = "needs a" if global_scale is None else "has no"
            raise ValueError(f"QTensor: {format} {problem} global_scale")
        if global_scale is not None:
            _check_stored("global_scale", global_scale, torch.float32, format)
            if global_scale.numel() != 1:
                raise ValueError(
                    f"QTensor: global_scale has shape {tuple(global_scale.shape)}; it is one value"
                )
        for name, tensor in (("scale", scale), ("global_scale", global_scale)):
            if tensor is not None and tensor.device != data.device:
                raise ValueError(f"QTensor: data is on {data.device} but {name} is on {tensor.device}")

        self.data, self.scale, self.global_scale = data, scale, global_scale
        self.format, self.dtype, self._tail = format, dtype, shape[-1:] if packed else None

    @property
    def shape(self) -> torch.Size:
        shape = self.data.shape
        return shape if self._tail is None else torch.Size((*shape[:-1], *self._tail))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes in the codes and all scales."""
        return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(self).values())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, ``code × scale``, saturated to the finite range of ``dtype``."""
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
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        return wrap(
            self.data.to(device), self.scale.to(device), global_scale, self.format, self.dtype, self._tail
        )

    def __getstate__(self) -> dict[str, Any]:
        # The constructor's arguments, which outlast private names. Plain pickle cannot load a float8 tensor.
        tensors = {
            name: tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            for name, tensor in _tensors(self).items()
        }
        return {**tensors, "format": self.format, "shape": tuple(self.shape), "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, format = dict(state), as_format(state["format"])
        for name, dtype in (("data", format.data_dtype), ("scale", format.scale_dtype)):
            if state[name].dtype != dtype:
                state[name] = state[name].view(dtype)
        QTensor.__init__(self, **state)

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def wrap(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    format: Format,
    dtype: torch.dtype,
    tail: tuple[int, ...] | None,
) -> QTensor:
    """A QTensor of parts known to agree. The constructor's checks cost more than a small kernel does."""
    q = object.__new__(QTensor)
    q.data, q.scale, q.global_scale = data, scale, global_scale
    q.format, q.dtype, q._tail = format, dtype, tail
    return q


def _tensors(q: QTensor) -> dict[str, Tensor]:
    tensors = {"data": q.data, "scale": q.scale}
    if q.global_scale is not None:
        tensors["global_scale"] = q.global_scale
    return tensors


# The pytree context is plain lists, strings and numbers because torch.export stores it as JSON.
def _flatten(q: QTensor) -> tuple[list[Any], list[Any]]:
    tail = None if q._tail is None else list(q._tail)
    return list(_tensors(q).values()), [q.format.key, FLOAT_DTYPES.index(q.dtype), tail]


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], list[Any]]:
    return [(pytree.GetAttrKey(name), tensor) for name, tensor in _tensors(q).items()], _flatten(q)[1]


def _unflatten(tensors: Iterable[Any], context: list[Any]) -> QTensor:
    data, scale, *rest = tensors
    key, dtype, tail = context
    tail = None if tail is None else tuple(tail)
    return wrap(data, scale, rest[0] if rest else None, Format.from_key(key), FLOAT_DTYPES[dtype], tail)


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="qkernels.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)

# Both are rebuilt through their constructors' checks, so torch.load may take them from any file.
torch.serialization.add_safe_globals([Format, QTensor])
