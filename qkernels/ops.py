"""The ``torch.ops.qkernels`` operators as Python sees them: handles to call, and their fake kernels.

csrc/ops defines the schemas and checks the arguments. Gradients are in :mod:`qkernels.gradients`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qkernels.extension import native
from qkernels.formats import FLOAT_DTYPES, Format

Operator = Callable[..., Any]

library = torch.library.Library("qkernels", "FRAGMENT")


def _unavailable(*args: Any) -> None:
    native.require()


def _outdated(name: str, *args: Any) -> None:
    raise ImportError(
        f"{native.require().__file__} lacks {name}: it is older than this package, so rebuild it"
    )


def _on_one_device(name: str, fake: Operator) -> Operator:
    def checked_fake(*args: Any, **kwargs: Any) -> Any:
        # One meta tensor sends the whole call here, and it must not return uninitialised real memory.
        devices = {str(arg.device) for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)}
        if len(devices) > 1:
            raise ValueError(
                f"{name}: tensors are on {' and '.join(sorted(devices))}; they must share a device"
            )
        return fake(*args, **kwargs)

    return checked_fake


def operator(name: str, fake: Operator | None, *, differentiable: bool = False) -> Operator:
    """The operator ``name`` or ``name.overload``, once ``fake`` is registered as its fake kernel.

    An operator on numbers alone has none. If the kernels failed to load, calling the result raises the
    ImportError that says why.
    """
    if native.module is None:
        return _unavailable
    base, _, overload = name.partition(".")
    packet = getattr(torch.ops.qkernels, base, None)
    if not hasattr(packet, overload or "default"):
        return functools.partial(_outdated, name)

    if fake is not None:
        torch.library.register_fake(f"qkernels::{name}", _on_one_device(name, fake), lib=library)
        if not differentiable:
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    setattr(native.module, base, packet)
    op: Operator = getattr(packet, overload or "default")
    return op


def call(op: Operator, *args: Any) -> Any:
    """Calls an operator, with the errors that users expect. The stable ABI cannot carry OutOfMemoryError."""
    try:
        # An overload's __call__ only forwards to `_op`, at a tenth of a small call's time. Tracing needs it.
        return (op if is_compiling() else getattr(op, "_op", op))(*args)
    except MemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    except NotImplementedError as error:
        for tensor in (arg for arg in args if isinstance(arg, Tensor)):
            if tensor.is_nested or tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
                found = f"{'nested' if tensor.is_nested else tensor.layout} on {tensor.device}"
                raise TypeError(f"{op}: a tensor is {found}; it must be dense, on cpu or cuda") from error
        raise


def unless_fp32(dtype: torch.dtype) -> torch.dtype | None:
    """The output dtype for codes, which is fp32 if left out. Passing any dtype costs 1 µs."""
    return None if dtype is torch.float32 else dtype


def _fake_quantize(x: Tensor, key: str, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    format = Format.from_key(key)
    cols = x.shape[-1] if x.dim() else 1
    shape = x.shape if format.bits == 8 else (*x.shape[:-1], format.row_bytes(cols))
    return (
        x.new_empty(shape, dtype=format.data_dtype),
        x.new_empty(format.scale_shape(math.prod(x.shape[:-1]), cols), dtype=format.scale_dtype),
        x.new_empty(() if format.scale == "e4m3" else (0,), dtype=torch.float32),
    )


def _fake_dequantize(
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None,
    format: str,
    cols: int,
    dtype: torch.dtype | None,
) -> Tensor:
    return data.new_empty((*data.shape[:-1], cols) if data.dim() else (), dtype=dtype or torch.float32)


def fake_like(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_linear(x: Tensor, w: Tensor, out_dtype: torch.dtype | None, *rest: Any) -> Tensor:
    # nn.Linear relies on the operator for these checks, on the meta device too.
    format = Format.from_key(rest[2])
    if x.dtype not in FLOAT_DTYPES:
        raise ValueError(f"linear: x is {x.dtype}; it must be torch.float32, torch.float16 or torch.bfloat16")
    if x.dim() == 0 or (format.bits == 8 and x.shape[-1] != w.shape[-1]):
        raise ValueError(
            f"linear: x has shape {tuple(x.shape)} and w {tuple(w.shape)}; use [..., K] and [N, K]"
        )
    return x.new_empty((*x.shape[:-1], w.shape[0]), dtype=out_dtype)


def _fake_quantized_mm(x: Tensor, w: Tensor, out_dtype: torch.dtype | None, *rest: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]), dtype=out_dtype or torch.float32)


quantize = operator("quantize", _fake_quantize)
rms_norm_quantize = operator("rms_norm_quantize", _fake_quantize)
layer_norm_quantize = operator("layer_norm_quantize", _fake_quantize)
glu_quantize = operator("glu_quantize", _fake_quantize)
dequantize = operator("dequantize", _fake_dequantize)
fake_quantize_into = operator("fake_quantize_into", lambda *args: None)

# A gradient written in Python costs 10 µs a call even when it is not needed, so each differentiable operator
# has a `no_grad` overload that runs the same kernel without one.
fake_quantize = operator("fake_quantize", fake_like, differentiable=True)
fake_quantize_no_grad = operator("fake_quantize.no_grad", fake_like)
linear = operator("linear", _fake_linear, differentiable=True)
linear_no_grad = operator("linear.no_grad", _fake_linear)
quantized_mm = operator("quantized_mm", _fake_quantized_mm, differentiable=True)
quantized_mm_no_grad = operator("quantized_mm.no_grad", _fake_quantized_mm)
