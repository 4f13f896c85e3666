"""Builds the product kernels for the emulator, and calls them as qk.linear would."""

import math

from .program import Program, unwritten

SOURCES = [
    "csrc/cuda/gemm/product.cu",
    "csrc/cuda/gemm/product_plan.cpp",
    "csrc/cuda/product_st*.cu",
    "csrc/cuda/product_tiled*.cu",
    "tests/emulator/problems/product.cu",
]


def build():
    return Program("products", SOURCES)


def linear(program, gpu, x, w, bias=None, activation=None, out_dtype=None):
    """The result, and the plan that gave it."""
    out = unwritten((*x.shape[:-1], w.shape[0]), out_dtype or x.dtype)
    m = math.prod(x.shape[:-1])
    return out, program.run("product", gpu, m=m, x=x, w=w, bias=bias, activation=activation, out=out)
