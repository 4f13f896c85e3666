"""The codes behind ``layer.weight.data``, which code written for float layers takes for the weight."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from qkernels.tensor_like import is_view_of, name_of, written

_HARMLESS = ("requires_grad_", "share_memory_", "detach_")  # In place, but they change no value.


def refuse_write(what: str) -> NoReturn:
    raise TypeError(
        f"{what} would write to a quantized layer's weight, which is read-only. Change the float weight "
        "and then quantize, or use dequantize_model; the codes themselves are the buffer weight_data"
    )


class ReadOnly(Tensor):
    """A view that takes other codes, but no other write. What is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name not in _HARMLESS and any(isinstance(target, cls) for target in written(name, args, kwargs)):
            with torch._C.DisableTorchFunctionSubclass():
                if not _stores_codes(name, args):
                    refuse_write(name)
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("copy_", "__setitem__"):
                _check_destination(name, args[0], args[1] if name == "copy_" and len(args) > 1 else args[-1])
            result = func(*args, **kwargs)
            # Parameter() needs detach to keep the type.
            is_view = name == "detach" or (bool(args) and name != "as_subclass" and _shares(result, args[0]))
        return result.as_subclass(cls) if is_view else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        codes = self.clone()
        return torch.nn.Parameter(codes, False) if isinstance(self, torch.nn.Parameter) else codes

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def _stores_codes(name: str, args: Any) -> bool:
    """Whether a write just puts codes in place, rather than floats or the result of arithmetic."""
    if name not in ("copy_", "__setitem__", "fill_") or len(args) < 2:
        return name == "zero_"
    values = args[1] if name == "copy_" else args[-1]
    if isinstance(values, Tensor):
        return values.dtype == args[0].dtype or not values.is_floating_point()
    return isinstance(values, int)


def _check_destination(name: str, target: Tensor, values: Any) -> None:
    """Resizing a head copies its weight like this, and would take the codes for values."""
    if isinstance(values, ReadOnly) and target.is_floating_point() and target.dtype != values.dtype:
        raise TypeError(
            f"{name} would store a quantized layer's codes in a {target.dtype} tensor, as if they were its "
            "weight. Use weight.dequantize(), or do this before quantizing"
        )


def _shares(part: Any, whole: Any) -> bool:
    """Whether ``part`` is a view of those codes. One of another dtype is no longer taken for the weight."""
    return isinstance(whole, ReadOnly) and is_view_of(part, whole) and part.dtype == whole.dtype
