"""Builds the product kernels for the emulator, and calls them like the public functions."""

import math

from .program import Program, unwritten

SOURCES = [
    "csrc/cuda/cast/cast_plan.cu",
    "csrc/cuda/cast/dequantize.cu",
    "csrc/cuda/gemm/*.cu",
    "csrc/cuda/gemm/product_plan.cpp",
    "tests/emulator/problems/product.cu",
    "tests/emulator/problems/stand_in*.cu",
]


def build():
    return Program("products", SOURCES)


def linear(program, gpu, x, w, bias=None, activation=None, out_dtype=None, **options):
    """The result, and the plan that gave it."""
    out = unwritten((*x.shape[:-1], w.shape[0]), out_dtype or x.dtype)
    arguments = {"m": math.prod(x.shape[:-1]), "bias": bias, "activation": activation, **options}
    return out, program.run("product", gpu, x=x, w=w, out=out, **arguments)


def grouped_linear(program, gpu, x, w, offsets, out_dtype=None, **arguments):
    out = unwritten((x.shape[0], w.shape[1]), out_dtype or x.dtype)
    sizes = {"m": x.shape[0], "groups": len(offsets)}
    return out, program.run("grouped", gpu, x=x, w=w, offsets=offsets, out=out, **sizes, **arguments)
