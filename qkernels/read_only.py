"""The codes behind ``layer.weight.data``, which code written for float layers takes for the weight."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from qkernels.tensor_like import written


def refuse_write(what: str) -> NoReturn:
    raise TypeError(
        f"{what} would write to a quantized layer's weight, which is read-only. Change the float weight, "
        "or merge adapters into it, and then quantize; the codes themselves are the buffer weight_data"
    )


class ReadOnly(Tensor):
    """A view that refuses writes. Whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if any(isinstance(target, cls) for target in written(name, args, kwargs)):
            refuse_write(name)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        return result.as_subclass(cls) if name == "__getitem__" and _shares(result, args[0]) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _shares(part: Tensor, whole: Tensor) -> bool:
    return isinstance(whole, ReadOnly) and part._is_view()
