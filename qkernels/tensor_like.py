"""What lets a quantized value stand where torch expects a tensor, without being a tensor subclass.

A torch function, Tensor method or operator runs a kernel if ``KERNELS`` has one for it. Otherwise it gets the
values, with a warning, if it only reads them, and is refused if it would write.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable
from numbers import Number
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

# By the name of the torch function. One returns NotImplemented for arguments that it has no kernel for.
KERNELS: dict[str, Callable[..., Any]] = {}

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_WRITERS = ("__setitem__", "__idiv__", *(f"__i{name}__" for name in _ARITHMETIC))
_OPERATORS = (
    *(prefix + name for prefix in ("", "r", "i") for name in _ARITHMETIC),
    *("neg", "pos", "abs", "lt", "le", "gt", "ge", "float", "int", "array", "contains", "getitem", "setitem"),
)
# Not those that expose memory, which would be a temporary copy's.
_METHODS = [
    name
    for name in dir(Tensor)
    if callable(getattr(Tensor, name)) and not (name[0] == "_" or "data_ptr" in name or "storage" in name)
]
_VIEWS = ("T", "mT", "H", "mH", "real")
# Tensor attributes that need no values.
_METADATA = (
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_leaf", "is_floating_point", "is_complex"),
    *("layout", "get_device", "grad", "grad_fn", "ndimension", "nelement"),
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
)


class TensorLike:
    """A read-only tensor whose values are made on demand."""

    __slots__ = ()

    if TYPE_CHECKING:
        dtype: torch.dtype

        @property
        def shape(self) -> torch.Size: ...

        @property
        def device(self) -> torch.device: ...

    def _values(self) -> Tensor:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or one of its sizes."""
        shape = self.shape
        if dim is not None and not -len(shape) <= dim < len(shape):
            raise IndexError(f"size: dim is {dim}, but the shape is {tuple(shape)}")
        return shape if dim is None else shape[dim]

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Code that freezes a layer's weight may do so."""
        if requires_grad:
            _refuse("requires_grad_")
        return self

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a QTensor of shape () has no len()")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # `if layer.weight:` asks whether there is one.

    def __eq__(self, other: object) -> Any:
        return _compare("__eq__", self, other)

    def __ne__(self, other: object) -> Any:
        return _compare("__ne__", self, other)

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(name_of(func), func, args, kwargs or {})


def _compare(name: str, value: TensorLike, other: object) -> Any:
    # Among themselves they compare by identity, which `in` and dictionaries rely on.
    return call_method(name, value, other) if isinstance(other, (Tensor, Number)) else NotImplemented


def call_method(name: str, *args: Any, **kwargs: Any) -> Any:
    """A Tensor method, with a TensorLike as ``self``."""
    return dispatch(name, lambda values, *rest, **more: getattr(values, name)(*rest, **more), args, kwargs)


def _forwarded(name: str) -> Any:
    """The attribute that stands for Tensor's."""

    def of_stand_in(self: TensorLike) -> Any:
        return getattr(torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape), name)

    def of_values(self: TensorLike) -> Any:
        return dispatch(name, getattr, (self, name), {})

    def method(*args: Any, **kwargs: Any) -> Any:
        return call_method(name, *args, **kwargs)

    return property(of_stand_in) if name in _METADATA else property(of_values) if name in _VIEWS else method


# One by one, because a __getattr__ would slow every access to the class's own attributes.
for _name in (
    *_METHODS,
    *(f"__{name}__" for name in _OPERATORS),
    *_METADATA,
    *_VIEWS,
):
    if _name not in vars(TensorLike):
        setattr(TensorLike, _name, _forwarded(_name))


def _holds_one(value: Any) -> bool:
    return (
        any(_holds_one(item) for item in value)
        if isinstance(value, (list, tuple))
        else isinstance(value, TensorLike)
    )


def _with_values(value: Any) -> Any:
    if isinstance(value, TensorLike):
        return value._values()
    if not _holds_one(value):
        return value
    items = [_with_values(item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def written(name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a torch function writes to."""
    if name in _WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return [args[0]] if args else [kwargs.get(key) for key in ("self", "input", "tensor")]
    return [kwargs.get("out")]


def _writes(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    # With a max_norm, an embedding rescales its table.
    return _holds_one(written(name, args, kwargs)) or (
        name.startswith("embedding") and kwargs.get("max_norm") is not None
    )


def _while_tracing(function: Any) -> Any:
    """``torch.compiler.assume_constant_result``, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True
    return function


@_while_tracing
def name_of(func: Any) -> str:
    return str(func.__name__).partition(".")[0]  # Less an overload's name.


def warn_caller(message: str) -> None:
    """Warns at the first frame outside qkernels and torch."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("qkernels.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


@_while_tracing
def _warn(name: str) -> None:
    warn_caller(
        f"{name} has no quantized kernel, so it runs on a dequantized copy of the QTensor, and quantizes no "
        "input. Call dequantize() yourself to avoid this warning"
    )


def _refuse(what: str) -> NoReturn:
    raise TypeError(
        f"{what} would write to a QTensor, which is read-only; change dequantize() and quantize it"
    )


class _View(Tensor):
    """A view of a QTensor's values. They are a temporary copy, so a write to them would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name != "requires_grad_" and any(
            isinstance(target, cls) for target in written(name, args, kwargs)
        ):
            _refuse(name)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            return _guarded(result, args[0]) if args and isinstance(args[0], cls) else result

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _guarded(result: Any, values: Tensor) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_guarded(item, values) for item in result)
    return result.as_subclass(_View) if is_view_of(result, values) else result


def is_view_of(part: Any, whole: Tensor) -> bool:
    if type(part) is not Tensor or part is whole or is_compiling():
        return False
    # Not by part._base, which inference mode does not keep. A guarded base would have a base
    # in turn, and torch.compile follows them to the end.
    return torch._C._is_alias_of(part, whole) and part is not whole._base  # type: ignore[attr-defined]


def dispatch(name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if _writes(name, args, kwargs):
        _refuse(f"{name} with max_norm" if "max_norm" in kwargs else name)
    if name in KERNELS:
        result = KERNELS[name](*args, **kwargs)
        if result is not NotImplemented:
            return result
    is_own = bool(args) and isinstance(args[0], TensorLike)
    args, kwargs = _with_values(args), {key: _with_values(value) for key, value in kwargs.items()}
    _warn(name)
    result = func(*args, **kwargs)
    if name == "numpy":
        result.flags.writeable = False
    return _guarded(result, args[0]) if is_own and not is_compiling() else result
