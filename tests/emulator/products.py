"""Builds the product kernels for the emulator, and calls them like the public functions."""

import math

from .program import Program, unwritten

KERNELS = ["gemm", "gemm_decode", "gemm_grouped", "gemv", "pack", "product"]
SOURCES = [
    *(f"csrc/cuda/gemm/{name}.cu" for name in KERNELS),
    "csrc/cuda/gemm/product_plan.cpp",
    "tests/emulator/problems/product.cu",
]


def build():
    return Program("products", SOURCES)


def linear(program, gpu, x, w, bias=None, activation=None, out_dtype=None):
    """The result, and the plan that gave it."""
    out = unwritten((*x.shape[:-1], w.shape[0]), out_dtype or x.dtype)
    m = math.prod(x.shape[:-1])
    return out, program.run("product", gpu, m=m, x=x, w=w, bias=bias, activation=activation, out=out)


def grouped_linear(program, gpu, x, w, offsets, out_dtype=None, **arguments):
    out = unwritten((x.shape[0], w.shape[1]), out_dtype or x.dtype)
    sizes = {"m": x.shape[0], "groups": len(offsets)}
    return out, program.run("grouped", gpu, x=x, w=w, offsets=offsets, out=out, **sizes, **arguments)
