"""Fake kernels and gradients for the operators of version 0.1, which stored programs call.

Like csrc/ops/released.cpp, each one passes its arguments on to those of its ``_v2`` form.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qkernels import fakes, gradients, ops
from qkernels.formats import Format
from qkernels.gradients import Arguments


def _carried(key: str) -> Format:
    format = Format.from_key(key)
    if format.zero_point:
        raise ValueError(f"'{key}' has a zero_point, which this operator cannot carry; call its _v2 form")
    return format


def _parts(key: str, data: Tensor, scale: Tensor, global_scale: Tensor | None) -> list[Tensor]:
    has_global_scale = "global_scale" in _carried(key).parts and global_scale is not None
    return [data, scale, global_scale] if has_global_scale else [data, scale]  # type: ignore[list-item]


def _cast(x: Tensor, key: str, scale: Tensor | None, *rest: Any) -> Arguments:
    return x, key, scale, None, *rest


def _cast_to_parts(x: Tensor, key: str, *rest: Any) -> Arguments:
    return _cast(x, _carried(key).key, *rest)


def _dequantize(data: Tensor, scale: Tensor, global_scale: Tensor | None, key: str, *rest: Any) -> Arguments:
    return _parts(key, data, scale, global_scale), key, *rest


def _weight_and_epilogue(w: Tensor, *rest: Any) -> Arguments:
    out_dtype, bias, activation, key, scale, global_scale = rest
    return _parts(key, w, scale, global_scale), key, bias, activation, out_dtype


def _linear(x: Tensor, *rest: Any) -> Arguments:
    *shared, x_key, x_scale, smooth = rest
    return x, *_weight_and_epilogue(*shared), x_key, x_scale, None, smooth, None


def _quantized_mm(x: Tensor, *rest: Any) -> Arguments:
    *shared, x_key, x_scale, x_global_scale, k = rest
    return _parts(x_key, x, x_scale, x_global_scale), *_weight_and_epilogue(*shared), x_key, k


def _fake_quantize_to_tuple(*arguments: Any) -> tuple[Tensor, ...]:
    return fakes.as_tuple(fakes.quantize(*arguments, None, False))


def _register(
    name: str, adapt: Callable[..., Arguments], fake: ops.Operator, rule: gradients.Rule | None = None
) -> None:
    def adapted_fake(*arguments: Any) -> Any:
        return fake(*adapt(*arguments))

    op = ops.operator(name, adapted_fake, differentiable=rule is not None)
    if rule is not None:
        gradients.register(op, rule, adapt)
        ops.operator(f"{name}.no_grad", adapted_fake)


_register("quantize", _cast_to_parts, _fake_quantize_to_tuple)
_register("dequantize", _dequantize, fakes.dequantize)
_register("fake_quantize", _cast, fakes.fake_quantize, gradients.FAKE_QUANTIZE)
_register("fake_quantize_into", _cast, fakes.fake_quantize_into)
_register("rms_norm_quantize", _cast_to_parts, fakes.norm_quantize)
_register("layer_norm_quantize", _cast_to_parts, fakes.norm_quantize)
_register("glu_quantize", _cast_to_parts, fakes.glu_quantize)
_register("linear", _linear, fakes.linear, gradients.LINEAR)
_register("quantized_mm", _quantized_mm, fakes.quantized_mm, gradients.QUANTIZED_MM)
