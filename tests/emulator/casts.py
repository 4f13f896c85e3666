"""The cast kernels in the emulator, called like the public functions. Each also returns its plan."""

import math

import torch

from qkernels import QTensor
from qkernels.testing.cases import matrix_shape, place

from .program import Program, layout, unwritten

SOURCES = ["csrc/cuda/cast/*.cu", "tests/emulator/problems/casts.cu", "tests/emulator/problems/division.cu"]


def build():
    return Program("casts", SOURCES)


def given(format, scale, zero_point):
    if scale is None:
        return {}
    if not isinstance(scale, torch.Tensor):
        e8m0 = format.scale == "e8m0"
        scale = (
            torch.tensor(round(math.log2(scale)) + 127, dtype=torch.uint8) if e8m0 else torch.tensor(scale)
        )
    parts = {"given": scale, "per_block": scale.numel() != 1 or None}
    if zero_point is None:
        return parts
    zero_point = torch.as_tensor(zero_point, dtype=torch.int8)
    return parts | {"given_zero_point": zero_point, "zero_point_per_block": zero_point.numel() != 1 or None}


def unwritten_like(x, format):
    rows, cols = matrix_shape(x.shape)
    data = unwritten((*x.shape[:-1], format.row_bytes(cols)), format.data_dtype)
    scale = unwritten(format.scale_shape(rows, cols), format.scale_dtype)
    overall = unwritten((), torch.float32) if format.scale == "e4m3" else None
    zeros = unwritten(scale.shape, torch.int8) if format.zero_point else None
    return QTensor(data, scale, format, shape=x.shape, dtype=x.dtype, global_scale=overall, zero_point=zeros)


def quantize(program, gpu, x, format, scale=None, zero_point=None, **transforms):
    q = unwritten_like(x, format)
    return q, program.run("cast", gpu, x=x, q=q, **transforms, **given(format, scale, zero_point))


def fake_quantize(program, gpu, x, format, scale=None, zero_point=None, in_place=False):
    out = x if in_place else unwritten(x.shape, x.dtype)
    target = {"in_place": True} if in_place else {"values": out}
    return out, program.run(
        "cast", gpu, x=x, q=layout(format, x.shape), **target, **given(format, scale, zero_point)
    )


def dequantize(program, gpu, q, dtype, offset=0):
    out = place(unwritten(q.shape, dtype), "cpu", offset)
    return out, program.run("dequantize", gpu, q=q, out=out)


def embedding(program, gpu, ids, w, out_dtype=None):
    out = unwritten((*ids.shape, w.shape[1]), out_dtype or w.dtype)
    return out, program.run("embedding", gpu, q=w, ids=ids, count=ids.numel(), out=out)


def hadamard(program, gpu, x, size):
    out = unwritten(x.shape, x.dtype)
    return out, program.run("hadamard", gpu, x=x, count=x.numel(), size=size, out=out)


def fused(program, gpu, function, format, scale=None, zero_point=None, x=None, gate=None, **arguments):
    x = gate if x is None else x
    q = unwritten_like(x, format)
    return q, program.run(
        "fused", gpu, function=function, x=x, q=q, **given(format, scale, zero_point), **arguments
    )
