"""Fake kernels: each operator's output shapes and dtypes, for tracing and for the meta device.

They refuse what csrc/ops refuses, as far as dtypes and plain sizes tell. A symbolic size is left to the real
operator, since comparing it would tie the traced graph to its present value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import ACTIVATIONS, FLOAT_DTYPES, Format, check_choice, check_rotation
from qkernels.parts import is_batched, matrix_shape, part_layouts, shares_no_scale


def _is_plain(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _expect(
    name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None = None
) -> None:
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if shape is not None and (
        tensor.dim() != len(shape)
        or any(_is_plain(a, b) and a != b for a, b in zip(tensor.shape, shape, strict=True))
    ):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def _output(op: str, like: Tensor, shape: Sequence[int], dtype: torch.dtype, *others: torch.dtype) -> Tensor:
    if dtype not in (*FLOAT_DTYPES, *others):
        raise ValueError(f"{op}: the output dtype is {dtype}; it must be float32, float16 or bfloat16")
    return like.new_empty(shape, dtype=dtype)


def _check_operand(name: str, parts: Sequence[Tensor], key: str, cols: int, dim: int | None = None) -> Format:
    format = Format.from_key(key)
    if len(parts) < len(format.parts):
        raise ValueError(
            f"{name}.{format.parts[len(parts)]} is missing from the parts, and the format needs it"
        )
    if len(parts) > len(format.parts):
        raise ValueError(f"{name} has {len(parts)} parts, but its format has only {', '.join(format.parts)}")
    data = parts[0]
    if dim is not None and data.dim() != dim:
        raise ValueError(f"{name} has shape {tuple(data.shape)}; use {'[N, K]' if dim == 2 else '[E, N, K]'}")
    shape = (*data.shape[:-1], cols) if data.dim() else ()
    layouts = part_layouts(format, shape, data.dim() == 3 and is_batched(parts))
    for part, (part_name, (needed, dtype)) in zip(parts, layouts.items(), strict=True):
        dtypes = (dtype, torch.uint8) if dtype.is_floating_point and dtype.itemsize == 1 else (dtype,)
        _expect(f"{name}.{part_name}", part, dtypes, needed or (1,) * part.dim())
    return format


def _spans_matrices(parts: Sequence[Tensor], format: Format) -> bool:
    return _is_plain(*parts[0].shape[:2]) and not shares_no_scale(format, parts[0].shape)


def _check_cast(
    op: str,
    x: Tensor,
    key: str,
    scale: Tensor | None,
    zero_point: Tensor | None,
    smooth: Tensor | None = None,
    rotate: int | None = None,
    batched: bool = False,
) -> Format:
    format, cols = Format.from_key(key), matrix_shape(x.shape)[1]
    _expect(f"{op}: x", x, FLOAT_DTYPES)
    if batched and x.dim() != 3:
        raise ValueError(f"{op}: x has shape {tuple(x.shape)}; a batched tensor is [E, N, K]")
    if zero_point is not None and not format.zero_point:
        raise ValueError(f"{op}: a zero_point is given, but the format has none")
    if format.zero_point and (scale is None) != (zero_point is None):
        raise ValueError(f"{op}: this format needs both a scale and a zero_point, or neither")
    _expect(f"{op}: scale", scale, [torch.uint8 if format.scale == "e8m0" else torch.float32])
    _expect(f"{op}: zero_point", zero_point, [torch.int8])
    layouts = part_layouts(format, x.shape, batched)
    entries = layouts.get("global_scale", layouts["scale"])[0]
    for name, given in (("scale", scale), ("zero_point", zero_point)):
        if (
            given is not None
            and _is_plain(*given.shape, *entries)
            and given.numel() not in (1, math.prod(entries))
        ):
            raise ValueError(f"{op}: {name} has shape {tuple(given.shape)}; it needs one entry, or {entries}")
    _expect(f"{op}: smooth", smooth, [torch.float32], (cols,))
    if rotate is not None:
        check_rotation(f"{op}: rotate", rotate, cols if _is_plain(cols) else 0)
    return format


def _empty_parts(x: Tensor, format: Format, batched: bool = False) -> list[Tensor]:
    return [
        x.new_empty(shape, dtype=dtype) for shape, dtype in part_layouts(format, x.shape, batched).values()
    ]


def as_tuple(parts: list[Tensor]) -> tuple[Tensor, ...]:
    """Three tensors, as csrc/ops/operand.h explains."""
    return (*parts, parts[0].new_empty(0, dtype=torch.float32))[:3]


def quantize(x: Tensor, key: str, *rest: Any) -> list[Tensor]:
    return _empty_parts(x, _check_cast("quantize", x, key, *rest), rest[-1])


def fake_quantize(x: Tensor, *cast: Any) -> Tensor:
    _check_cast("fake_quantize", x, *cast)
    return x.new_empty(x.shape)


def fake_quantize_into(x: Tensor, *rest: Any) -> None:
    _check_cast("fake_quantize", x, *rest[:-1])
    _expect("fake_quantize: out", rest[-1], [x.dtype], x.shape)


def hadamard(x: Tensor, size: int) -> Tensor:
    cols = matrix_shape(x.shape)[1]
    _expect("hadamard: x", x, FLOAT_DTYPES)
    check_rotation("hadamard: size", size, cols if _is_plain(cols) else 0)
    return x.new_empty(x.shape)


def _fused(op: str, x: Tensor, *cast: Any) -> tuple[Tensor, ...]:
    if x.dim() == 0:
        raise ValueError(f"{op}: x has shape (); it needs at least one dimension")
    return as_tuple(_empty_parts(x, _check_cast(op, x, *cast)))


def norm_quantize(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    key, scale, zero_point, residual, _, *vectors = rest
    op = "rms_norm_quantize" if len(vectors) == 1 else "layer_norm_quantize"
    _expect(f"{op}: residual", residual, [x.dtype], x.shape)
    for name, vector in zip(("weight", "bias"), vectors, strict=False):
        _expect(f"{op}: {name}", vector, FLOAT_DTYPES, x.shape[-1:])
    return _fused(op, x, key, scale, zero_point)


def glu_quantize(gate: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *cast, up, activation = rest
    _expect("glu_quantize: up", up, [gate.dtype], gate.shape)
    check_choice("glu_quantize: activation", activation, ACTIVATIONS)
    return _fused("glu_quantize", gate, *cast)


def dequantize(q: list[Tensor], key: str, cols: int, dtype: torch.dtype | None) -> Tensor:
    _check_operand("dequantize: q", q, key, cols)
    return _output("dequantize", q[0], (*q[0].shape[:-1], cols) if q[0].dim() else (), dtype or torch.float32)


def embedding(ids: Tensor, w: list[Tensor], key: str, cols: int, dtype: torch.dtype | None) -> Tensor:
    _expect("embedding: ids", ids, [torch.int32, torch.int64])
    _check_operand("embedding: w", w, key, cols, dim=2)
    return _output("embedding", ids, (*ids.shape, cols), dtype or torch.float32)


def _product(op: str, x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None) -> tuple[int, ...]:
    """The output's shape."""
    if x.dim() == 0:
        raise ValueError(f"{op}: x has shape (); use [..., K]")
    _expect(f"{op}: bias", bias, FLOAT_DTYPES, w.shape[:-1])
    if activation is not None:
        check_choice(f"{op}: activation", activation, ACTIVATIONS)
    return (*x.shape[:-1], w.shape[-2])


def _check_quantized_x(op: str, x: list[Tensor], key: str, k: int) -> None:
    format = _check_operand(f"{op}: x", x, key, k)
    if is_batched(x) and _spans_matrices(x, format):
        raise ValueError(f"{op}: x is batched, with scales that one matrix cannot hold")


def linear(x: Tensor, w: list[Tensor], w_key: str, *rest: Any) -> Tensor:
    bias, activation, out_dtype, x_key, *cast = rest
    _expect("linear: x", x, FLOAT_DTYPES)
    _check_operand("linear: w", w, w_key, matrix_shape(x.shape)[1], dim=2)
    if x_key is not None:
        _check_cast("linear", x, x_key, *cast)
    elif any(argument is not None for argument in cast[:2]):
        raise ValueError("linear: x_scale and x_zero_point need an x_format to apply to")
    return _output(
        "linear", x, _product("linear", x, w[0], bias, activation), out_dtype or x.dtype, torch.int32
    )


def quantized_mm(x: list[Tensor], w: list[Tensor], w_key: str, *rest: Any) -> Tensor:
    bias, activation, out_dtype, x_key, k = rest
    _check_quantized_x("linear", x, x_key, k)
    _check_operand("linear: w", w, w_key, k, dim=2)
    shape = _product("linear", x[0], w[0], bias, activation)
    return _output("linear", x[0], shape, out_dtype or torch.float32, torch.int32)


def grouped_linear(x: list[Tensor], w: list[Tensor], w_key: str, *rest: Any) -> Tensor:
    op = "grouped_linear"
    bias, activation, out_dtype, x_key, k, offsets = rest
    format = _check_operand(f"{op}: w", w, w_key, k, dim=3)
    if not is_batched(w) and _spans_matrices(w, format):
        raise ValueError(f"{op}: w has scales that span its matrices; quantize it with batched=True")
    if x_key is not None:
        _check_quantized_x(op, x, x_key, k)
    elif len(x) != 1:
        raise ValueError(f"{op}: x has {len(x)} parts, but no x_format; a float x is one tensor")
    if x[0].dim() != 2:
        raise ValueError(f"{op}: x has shape {tuple(x[0].shape)}; use [M, K]")
    if x_key is None:
        _expect(f"{op}: x", x[0], FLOAT_DTYPES, (x[0].shape[0], k))
    _expect(f"{op}: offsets", offsets, [torch.int32], w[0].shape[:1])
    dtype = out_dtype or (x[0].dtype if x_key is None else torch.float32)
    return _output(op, x[0], _product(op, x[0], w[0], bias, activation), dtype)


def _differ(a: Any, b: Any) -> bool:
    return _is_plain(a, b) and a != b


def _check_tokens(name: str, parts: list[Tensor], key: str | None, shape: Sequence[int]) -> None:
    """Keys or values. A batch of one serves any."""
    if not parts or parts[0].dim() != 4:
        raise ValueError(f"{name} must be [batch, heads, tokens, columns]")
    data = parts[0]
    batch = shape[0] if _differ(data.shape[0], 1) else data.shape[0]
    if key is not None:
        _check_operand(name, parts, key, shape[3])
        _expect(name, data, [data.dtype], (batch, *shape[1:3], data.shape[3]))
    elif len(parts) != 1:
        raise ValueError(f"{name} has {len(parts)} parts, but no format; floats are one tensor")
    else:
        _expect(name, data, FLOAT_DTYPES, (batch, *shape[1:]))


def attention(q: Tensor, k: list[Tensor], k_key: str | None, *rest: Any) -> Tensor:
    v, v_key, value_dim, mask, _, scale = rest
    _expect("attention: q", q, FLOAT_DTYPES)
    if q.dim() != 4 or not k or k[0].dim() != 4:
        raise ValueError("attention: q and k must be [batch, heads, tokens, columns]")
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k[0].shape
    _check_tokens("attention: k", k, k_key, (batch, kv_heads, keys, dim))
    _check_tokens("attention: v", v, v_key, (batch, kv_heads, keys, value_dim))
    if _is_plain(heads, kv_heads) and (heads % kv_heads if kv_heads else heads):
        raise ValueError(f"attention: q has {heads} heads and k has {kv_heads}; k's must divide q's")
    if mask is not None:
        needed = [
            full if _differ(size, 1) else size for size, full in zip(mask.shape, q.shape[:3], strict=False)
        ]
        _expect("attention: mask", mask, (torch.bool, *FLOAT_DTYPES), (*needed, keys))
    if isinstance(scale, float) and not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"attention: scale is {scale}; it must be finite in fp32")
    return q.new_empty(batch, queries, heads, value_dim)
