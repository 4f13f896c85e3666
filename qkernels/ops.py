"""The ``torch.ops.qkernels`` operators as Python sees them: handles to call, and their registration.

csrc/ops defines the schemas and checks the arguments. A quantized operand is a list of its parts, beside its
format's key. See also :mod:`qkernels.fakes`, :mod:`qkernels.gradients` and :mod:`qkernels.released`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_call_boxed, _has_torch_function
from torch._ops import OpOverload
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from qkernels import fakes
from qkernels.extension import native

Operator = Callable[..., Any]

library = torch.library.Library("qkernels", "FRAGMENT")


def _unavailable(*args: Any) -> None:
    native.require()


def _outdated(name: str, *args: Any) -> None:
    raise ImportError(
        f"{native.require().__file__} lacks {name}: it is older than this package, so rebuild it"
    )


def _tensors(*args: Any) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, (list, tuple)):
            yield from _tensors(*arg)
        elif isinstance(arg, Tensor):
            yield arg


def _checked(name: str, schema: Any, fake: Operator) -> Operator:
    """Adds the checks that every fake kernel needs."""

    def checked_fake(*args: Any, **kwargs: Any) -> Any:
        for parameter, arg in zip(schema.arguments, args, strict=False):
            # Torch lets None through for a required tensor.
            is_absent = arg is None and isinstance(parameter.type, torch.TensorType)
            if is_absent or (isinstance(arg, list) and any(item is None for item in arg)):
                raise ValueError(f"{name}: {parameter.name} is or holds None; it needs a tensor")
        # One meta tensor sends the whole call here, and it must not return uninitialised real memory.
        devices = {str(tensor.device) for tensor in _tensors(*args, *kwargs.values())}
        if len(devices) > 1:
            raise ValueError(
                f"{name}: tensors are on {' and '.join(sorted(devices))}; they must share a device"
            )
        return fake(*args, **kwargs)

    return checked_fake


def _loop(op: Operator, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """torch.vmap as a loop, which torch itself provides only for operators without lists."""

    def entry(arg: Any, dim: Any, index: int) -> Any:
        if isinstance(arg, list):
            return [entry(item, item_dim, index) for item, item_dim in zip(arg, dim, strict=True)]
        return arg if dim is None else arg.select(dim, index)

    results = [op(*entry(list(args), in_dims, index)) for index in range(info.batch_size)]
    stacked = pytree.tree_map(lambda *same: torch.stack(same), *results)
    return stacked, pytree.tree_map(lambda _: 0, stacked)


def operator(name: str, fake: Operator | None, *, differentiable: bool = False) -> Operator:
    """The operator ``name`` or ``name.overload``, once ``fake`` is registered as its fake kernel.

    One on numbers alone, or never traced, has none. If the kernels failed to load, calling the result
    raises the ImportError that says why.
    """
    if native.module is None:
        return _unavailable
    base, _, overload = name.partition(".")
    packet = getattr(torch.ops.qkernels, base, None)
    if not hasattr(packet, overload or "default"):
        return functools.partial(_outdated, name)

    op = getattr(packet, overload or "default")
    if fake is not None:
        torch.library.register_fake(f"qkernels::{name}", _checked(name, op._schema, fake), lib=library)
        if not differentiable:
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    setattr(native.module, base, packet)
    if "Tensor[]" in str(op._schema):
        torch.library.register_vmap(f"qkernels::{name}", functools.partial(_loop, op), lib=library)
    return op


def python_operator(schema: str, kernel: Operator, fake: Operator) -> Operator:
    """A differentiable operator whose kernel is in Python, for work that torch.compile must not trace."""
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    return operator(name, fake, differentiable=True)


def call(op: Any, *args: Any, parts: tuple[Tensor, ...] = ()) -> Any:
    """Calls an operator, with the errors that users expect. The stable ABI cannot carry OutOfMemoryError.

    ``parts`` repeats the tensors that are inside lists.
    """
    try:
        if is_dynamo_compiling() or type(op) is not OpOverload or _has_torch_function(args + parts):
            return op(*args)
        # What `op` comes to if nothing overrides it. Its own search is a sixth of a small call's time.
        return _dispatch_call_boxed(op._handle, *args)
    except MemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    except NotImplementedError as error:
        for tensor in _tensors(*args):
            if tensor.is_nested or tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
                found = f"{'nested' if tensor.is_nested else tensor.layout} on {tensor.device}"
                raise TypeError(f"{op}: a tensor is {found}; it must be dense, on cpu or cuda") from error
        raise


def unless_fp32(dtype: torch.dtype) -> torch.dtype | None:
    """The output dtype for codes, which is fp32 if left out. Passing any dtype costs 1 µs."""
    return None if dtype is torch.float32 else dtype


def fake_like(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _with_and_without_gradient(name: str, fake: Operator) -> tuple[Operator, Operator]:
    """A gradient written in Python costs microseconds even when unneeded, so a second overload has none."""
    return operator(name, fake, differentiable=True), operator(f"{name}.no_grad", fake)


quantize = operator("quantize_v2", fakes.quantize)
dequantize = operator("dequantize_v2", fakes.dequantize)
embedding = operator("embedding", fakes.embedding)
fake_quantize_into = operator("fake_quantize_into_v2", fakes.fake_quantize_into)
rms_norm_quantize = operator("rms_norm_quantize_v2", fakes.norm_quantize)
layer_norm_quantize = operator("layer_norm_quantize_v2", fakes.norm_quantize)
glu_quantize = operator("glu_quantize_v2", fakes.glu_quantize)
fake_quantize, fake_quantize_no_grad = _with_and_without_gradient("fake_quantize_v2", fakes.fake_quantize)
hadamard, hadamard_no_grad = _with_and_without_gradient("hadamard", fakes.hadamard)
linear, linear_no_grad = _with_and_without_gradient("linear_v2", fakes.linear)
quantized_mm, quantized_mm_no_grad = _with_and_without_gradient("quantized_mm_v2", fakes.quantized_mm)
grouped_linear, grouped_linear_no_grad = _with_and_without_gradient("grouped_linear", fakes.grouped_linear)
attention, attention_no_grad = _with_and_without_gradient("attention", fakes.attention)
# qk.fuse and the quantized cache step aside while a model is traced, so these need no fake kernels.
cache_write = operator("cache_write", None)
cache_read = operator("cache_read", None)
cache_attention = operator("cache_attention", None)
before_attention = operator("before_attention", None)
after_attention = operator("after_attention", None)
decode_step = operator("decode_step", None)
linear_swizzled = operator("_linear_swizzled", None)  # Likewise.
search_scales = operator("_search_scales", None)
round_columns = operator("_round_columns", None)
