"""Arguments that require a gradient which no kernel gives: the call works, and its backward pass raises.

The call itself cannot raise, because inference that forgets ``no_grad`` looks just like training until then.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from qkernels import ops


def _raise(grad: Tensor, what: str) -> Tensor:
    raise RuntimeError(
        f"{what} requires a gradient, but gets none through that call. To train it, use torch's own "
        "functions and then fake_quantize; otherwise detach it"
    )


# An operator, so that a compiler can trace the backward pass without running into the error.
_refuse = ops.python_operator("_no_gradient(Tensor grad, str what) -> Tensor", _raise, ops.fake_like)


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(tensor: Tensor, what: str) -> Tensor:
        return tensor.new_full((), -0.0, dtype=torch.float32)  # Adding it changes no bit, not even of -0.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.shape, ctx.dtype, ctx.what = inputs[0].shape, inputs[0].dtype, inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _refuse(grad, ctx.what).to(ctx.dtype).expand(ctx.shape), None


class Watched(Tensor):
    """A result that requires a gradient only for a scale's or a fused kernel's sake, or one made from it.

    In version 0.1 it required none, so it still allows what torch refuses to other tensors that do.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__) or kwargs.get("out") is not None:
                args, kwargs = pytree.tree_map_only(Watched, Tensor.detach, (args, kwargs))
            result = func(*args, **kwargs)
            if func in torch.overrides.get_default_nowrap_functions():
                return result
            return pytree.tree_map_only(Tensor, watched, result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def watched(result: Tensor) -> Tensor:
    if is_compiling() or type(result) is not Tensor or result.grad_fn is None:
        return result
    return result.as_subclass(Watched)


def marker(op: str, **arguments: Any) -> Tensor | None:
    """A zero that raises when a gradient reaches it, or None if no argument requires one."""
    if not torch.is_grad_enabled():
        return None
    zero = None
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            zero = joined(zero, _Marker.apply(tensor, f"{op}: {name}"))
    return zero


def joined(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def marked(result: Tensor, *markers: Tensor | None) -> Tensor:
    """The bits of ``result``, with a backward pass that reaches these markers."""
    for zero in markers:
        if zero is not None and torch.is_grad_enabled() and result.is_floating_point():
            total = result + zero.to(result.device, result.dtype)
            result = total if result.requires_grad else watched(total)
    return result
