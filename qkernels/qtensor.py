"""QTensor: codes, their scales and their format, kept in one value so that they cannot disagree."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qkernels import indexing, ops
from qkernels.formats import FLOAT_DTYPES, Format, as_format
from qkernels.layer_input import LOST, LayerInput
from qkernels.no_gradient import marked
from qkernels.parts import (
    Parts,
    as_bytes,
    as_dtype,
    check_dtype,
    code_dtype,
    has_batch_shapes,
    holds,
    is_batched,
    matrix_shape,
    pack,
    shaped_parts,
    shares_no_scale,
    typed_parts,
    unpack,
)
from qkernels.read_only import ReadOnly, refuse_write
from qkernels.tensor_like import TensorLike, call_method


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
        if name == "data" and q._of_layer and not torch.compiler.is_compiling():
            return q.parts[0].as_subclass(ReadOnly) if type(q.parts[0]) is Tensor else q.parts[0]
        names = q.format.parts
        return q.parts[names.index(name)] if name in names else None

    def set(q: QTensor, tensor: Tensor) -> None:
        if q._of_layer:  # The layer would never see it.
            refuse_write(f"setting .{name}")
        if name not in q.format.parts and tensor is not None:
            raise ValueError(f"QTensor: {q.format} has no {name}")
        q.parts = tuple(tensor if other == name else part for other, part in q.named_parts().items())

    return property(get, set)


class QTensor(TensorLike):
    """A quantized tensor: ``x ≈ (code − zero point) × scale``. It is a pytree value, not a tensor subclass.

    ``F.linear``, ``F.embedding`` and ``x @ q.T`` run the kernels on it. Any other torch function gets its
    values, with a warning, and none may write to it.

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
    __slots__ = ("_input", "_marker", "_of_layer", "_tail", "dtype", "format", "parts")

    parts: Parts
    format: Format
    dtype: torch.dtype
    _tail: tuple[int, ...] | None
    _input: LayerInput | None
    _marker: Tensor | None  # From no_gradient.marker, for the floats that are made of this tensor.
    _of_layer: bool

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
        parts = typed_parts(given, format)
        packed = format.bits < 8
        if shape is None:
            shape = data.shape
            if packed:
                shape = (*shape[:-1], matrix_shape(shape)[1] * 8 // format.bits)
        # NumPy's integers would break torch.compile and torch.export.
        sizes: list[Any] = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in shape]
        shape = tuple(sizes)
        if batched is None:
            batched = has_batch_shapes(given, format, shape) and not shares_no_scale(format, shape)
        elif batched and len(shape) != 3:
            raise ValueError(f"QTensor: the shape is {shape}, but a batched tensor is [E, N, K]")
        self.parts = shaped_parts(parts, format, shape, batched)
        self.format, self.dtype, self._tail = format, dtype, shape[-1:] if packed else None
        self._input, self._marker, self._of_layer = None, None, False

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
        check_dtype("from_codes: codes", codes, code_dtype(format), format)
        if format.bits < 8 and codes.numel() > 0:
            lowest, highest = format.code_range
            least, most = codes.min(), codes.max()
            allowed = f"those of {format.element} are from {lowest} to {highest}"
            if not holds((least >= lowest) & (most <= highest), f"from_codes: bad codes; {allowed}"):
                raise ValueError(f"from_codes: the codes are from {int(least)} to {int(most)}; {allowed}")
        rest: dict[str, Any] = {"scale": scale, "global_scale": global_scale, "zero_point": zero_point}
        batched = has_batch_shapes(rest, format, codes.shape)
        data = pack(codes, format)
        return QTensor(data, format=format, shape=codes.shape, dtype=dtype, batched=batched, **rest)

    def codes(self) -> Tensor:
        """One code for each element: ``int8`` integers, or ``uint8`` bit patterns or table indices."""
        return unpack(self.parts[0], self.format, self.shape)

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
        if dtype is None:
            dtype = self.dtype
        else:
            check_float_dtype("dequantize: dtype", dtype)
        parts = self.parts
        shape = parts[0].shape if self._tail is None else self._tail
        cols = shape[-1] if shape else 1
        values: Tensor = ops.call(
            ops.dequantize, parts, self.format.key, cols, ops.unless_fp32(dtype), parts=parts
        )
        if self._marker is not None:
            values = marked(values, self._marker)
        return values if shape else values.reshape(())

    def to(self, device: Any = None, dtype: torch.dtype | None = None, *, non_blocking: bool = False) -> Any:
        """This tensor on another device. A layer's weight also takes a dtype, and then gives its values."""
        if dtype is not None or isinstance(device, (torch.dtype, Tensor)):
            if not self._of_layer:
                raise TypeError(
                    f"QTensor.to takes a device, not {dtype or device}; dequantize(dtype) gives floats"
                )
            return call_method("to", self, *(given for given in (device, dtype) if given is not None))
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def cpu(self) -> QTensor:
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> QTensor:
        return self._map(lambda tensor: tensor.cuda(device))

    def pin_memory(self) -> QTensor:
        return self._map(lambda tensor: tensor.pin_memory())

    def detach(self) -> QTensor:
        return self if self._marker is None else wrap(self.parts, self.format, self.dtype, self._tail)

    def _map(self, function: Callable[[Tensor], Tensor]) -> QTensor:
        cast = None if self._input is None else self._input.map(function)
        parts = tuple(function(part) for part in self.parts)
        return wrap(parts, self.format, self.dtype, self._tail, cast, self._of_layer, self._marker)

    def _with_parts(self, parts: Parts, shape: tuple[int, ...]) -> QTensor:
        """The result of selecting from this tensor, or of joining others to it."""
        # The columns of a single row would no longer line up with a layer's smoothing or rotation.
        cast = LOST if self._input is not None and self.ndim == 1 else self._input
        tail = None if self._tail is None else shape[-1:]
        return wrap(parts, self.format, self.dtype, tail, cast, marker=self._marker)

    def __getitem__(self, index: Any) -> Any:
        """Selects along the first dimension, without rounding again. Any other index gets the values."""
        first = indexing.first_dimension_index(index, self.ndim)
        if first is None:
            return call_method("__getitem__", self, index)
        return self._with_parts(*indexing.select(self.parts, self.format, self.shape, first))

    def __iter__(self) -> Iterable[QTensor]:
        return (self[index] for index in range(len(self)))

    @property
    def T(self) -> Any:
        """The transpose of a matrix, for ``x @ q.T``."""
        return Transposed(self) if self.ndim == 2 else super().T  # type: ignore[misc]

    @property
    def mT(self) -> Any:
        return Transposed(self) if self.ndim == 2 else super().mT  # type: ignore[misc]

    def t(self) -> Any:
        return Transposed(self) if self.ndim == 2 else call_method("t", self)

    def _layer_input(self) -> LayerInput | None:
        if self._input is not None:
            self._input.check_known()
        return self._input

    def _as_layer_sees(self, rows: Callable[[torch.dtype], Tensor]) -> Tensor:
        """Some dequantized rows, with a layer's rotation and smoothing undone."""
        cast = self._layer_input()
        return rows(self.dtype) if cast is None else cast.undo(rows(torch.float32)).to(self.dtype)

    def _values(self) -> Tensor:
        return self._as_layer_sees(self.dequantize)

    def __getstate__(self) -> dict[str, Any]:
        # The constructor's arguments, which outlast private names. Plain pickle cannot load a float8 tensor.
        state: dict[str, Any] = {name: as_bytes(part) for name, part in self.named_parts().items()}
        if self.batched:
            state["batched"] = True
        if self._input is not None:
            state["layer_input"] = tuple(self._input)
        return {**state, "format": self.format, "shape": tuple(self.shape), "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, format = dict(state), as_format(state["format"])
        for name, dtype in (("data", format.data_dtype), ("scale", format.scale_dtype)):
            state[name] = as_dtype(state[name], dtype)
        cast = state.pop("layer_input", None)
        QTensor.__init__(self, **state)
        self._input = None if cast is None else LayerInput(*cast)

    def __repr__(self) -> str:
        shape = f"{tuple(self.shape)}, batched=True" if self.batched else tuple(self.shape)
        return f"QTensor({self.format}, shape={shape}, dtype={self.dtype}, device={self.device})"


class Transposed(TensorLike):
    """``q.T``, which waits to see whether it is multiplied."""

    __slots__ = ("T", "dtype")

    def __init__(self, q: QTensor) -> None:
        self.T, self.dtype = q, q.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.T.shape[::-1])

    @property
    def device(self) -> torch.device:
        return self.T.device

    def t(self) -> QTensor:
        return self.T

    def _values(self) -> Tensor:
        return self.T._values().T

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def wrap(
    parts: Parts,
    format: Format,
    dtype: torch.dtype,
    tail: tuple[int, ...] | None,
    input: LayerInput | None = None,
    of_layer: bool = False,
    marker: Tensor | None = None,
) -> QTensor:
    """A QTensor of parts known to agree. The constructor's checks cost more than a small kernel does."""
    q = object.__new__(QTensor)
    q.parts = parts
    q.format = format
    q.dtype = dtype
    q._tail = tail
    q._input = input
    q._of_layer = of_layer
    q._marker = marker
    return q


class _LayerContext(list[Any]):
    """The pytree context of a layer's weight. It equals a plain list, as stored programs expect."""


# The pytree context is plain lists, strings and numbers because torch.export stores it as JSON.
def _flatten(q: QTensor) -> tuple[list[Any], list[Any]]:
    tail = None if q._tail is None else list(q._tail)
    context = [q.format.key, FLOAT_DTYPES.index(q.dtype), tail]
    return list(q.parts), context if q._input is None else _LayerContext(context)


def _flatten_with_keys(q: QTensor) -> tuple[list[tuple[Any, Any]], list[Any]]:
    return [(pytree.GetAttrKey(name), part) for name, part in q.named_parts().items()], _flatten(q)[1]


def _unflatten(parts: Iterable[Any], context: list[Any]) -> QTensor:
    key, dtype, tail = context
    tail = None if tail is None else tuple(tail)
    cast = LOST if isinstance(context, _LayerContext) else None
    return wrap(tuple(parts), Format.from_key(key), FLOAT_DTYPES[dtype], tail, cast)


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="qkernels.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)

# Both are rebuilt through their constructors' checks, so torch.load may take them from any file.
torch.serialization.add_safe_globals([Format, QTensor])
