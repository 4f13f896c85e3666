"""The cast kernels in the emulator, called like the public functions. Each also returns its plan."""

import math

import torch

from qkernels import QTensor
from qkernels.testing.cases import matrix_shape, place

from .program import Program, unwritten

SOURCES = [
    "csrc/cuda/cast*.cu",
    "csrc/cuda/cast/dequantize.cu",
    "csrc/cuda/cast/fused.cu",
    "tests/emulator/problems/casts.cu",
    "tests/emulator/problems/division.cu",
]


def build():
    return Program("casts", SOURCES)


def layout(format, shape):
    rows, cols = matrix_shape(shape)
    return {"format": format.key, "rows": rows, "cols": cols}


def given(scale, format):
    if scale is None:
        return {}
    if not isinstance(scale, torch.Tensor):
        e8m0 = format.scale == "e8m0"
        scale = (
            torch.tensor(round(math.log2(scale)) + 127, dtype=torch.uint8) if e8m0 else torch.tensor(scale)
        )
    return {"given": scale, "per_block": scale.numel() != 1}


def unwritten_like(x, format):
    rows, cols = matrix_shape(x.shape)
    data = unwritten((*x.shape[:-1], format.row_bytes(cols)), format.data_dtype)
    scale = unwritten(format.scale_shape(rows, cols), format.scale_dtype)
    overall = unwritten((), torch.float32) if format.scale == "e4m3" else None
    return QTensor(data, scale, format, shape=x.shape, dtype=x.dtype, global_scale=overall)


def quantize(program, gpu, x, format, scale=None, smooth=None):
    q = unwritten_like(x, format)
    return q, program.run("cast", gpu, x=x, q=q, smooth=smooth, **given(scale, format))


def fake_quantize(program, gpu, x, format, scale=None, in_place=False):
    out = x if in_place else unwritten(x.shape, x.dtype)
    target = {"in_place": True} if in_place else {"values": out}
    return out, program.run("cast", gpu, x=x, q=layout(format, x.shape), **target, **given(scale, format))


def dequantize(program, gpu, q, dtype, offset=0):
    out = place(unwritten(q.shape, dtype), "cpu", offset)
    return out, program.run("dequantize", gpu, q=q, out=out)


def fused(program, gpu, function, format, scale=None, x=None, gate=None, **arguments):
    x = gate if x is None else x
    q = unwritten_like(x, format)
    return q, program.run("fused", gpu, function=function, x=x, q=q, **given(scale, format), **arguments)
