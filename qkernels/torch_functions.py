"""The torch functions that run a kernel on a QTensor: ``F.linear``, ``F.embedding`` and ``x @ q.T``."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from qkernels.functional import embedding, linear, quantized_linear
from qkernels.functional.arguments import autocast_dtype
from qkernels.layer_input import permuted
from qkernels.qtensor import QTensor, Transposed
from qkernels.tensor_like import KERNELS, TensorLike


def _linear(input: Any, weight: Any, bias: Any = None, *, out: Any = None) -> Any:
    if not isinstance(weight, QTensor) or weight.ndim == 1 or out is not None:
        return NotImplemented
    if isinstance(bias, TensorLike) or isinstance(input, Transposed):
        return NotImplemented
    cast, dtype = weight._layer_input(), autocast_dtype(input)
    if isinstance(input, QTensor):
        if cast is None and input._input is None:
            return linear(input, weight, bias, out_dtype=dtype)
        input = input._values()
    if cast is None:
        return linear(input, weight, bias, out_dtype=dtype)
    return quantized_linear(
        permuted(input, cast.permutation),
        weight,
        bias,
        cast.format,
        scale=cast.scale,
        zero_point=cast.zero_point,
        smooth=cast.smooth,
        rotate=cast.rotate,
        out_dtype=dtype,
    )


def _matmul(input: Any, other: Any = None, *rest: Any, **options: Any) -> Any:
    if not isinstance(other, Transposed) or rest or any(value is not None for value in options.values()):
        return NotImplemented
    return _linear(input, other.T) if isinstance(input, (Tensor, QTensor)) else NotImplemented


def _mm(input: Any, *rest: Any, **options: Any) -> Any:
    return _matmul(input, *rest, **options) if input.ndim == 2 else NotImplemented


def _embedding(input: Any, weight: Any, padding_idx: int | None = None, *rest: Any, **options: Any) -> Any:
    # Of the options, max_norm is refused as a write, and the others only shape the table's gradient.
    if not isinstance(weight, QTensor):  # torch.embedding has the same name, and takes the table first.
        return NotImplemented
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"embedding: padding_idx is {padding_idx}, but the table has {len(weight)} rows")
    return weight._as_layer_sees(lambda dtype: embedding(input, weight, out_dtype=dtype))


KERNELS.update(
    linear=_linear, matmul=_matmul, linalg_matmul=_matmul, __matmul__=_matmul, mm=_mm, embedding=_embedding
)
