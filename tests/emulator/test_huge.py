"""Indices past 2^32. Only a grid's last blocks run, on arrays of which only the last rows exist."""

import dataclasses

import pytest
import torch

from qkernels import reference
from qkernels.testing.cases import FORMATS, CastCase, FusedCase, ProductCase
from qkernels.testing.checks import assert_same_bits, check_fused, check_product

from . import casts, products
from .program import Gpu, Tail, unwritten

pytestmark = pytest.mark.slow

# The streaming cast's grid is 3 blocks for each multiprocessor. With a whole number of rounds over rows of
# 4096 bf16, its last block has the last row.
GPU = Gpu(multiprocessors=1024, last_blocks=24)
ROWS = 3 * 2**20


def tail(tensor, rows=ROWS):
    """The last rows of an array with `rows` of them."""
    return Tail(tensor, (rows - len(tensor)) * tensor[0].numel())


def quantized_tail(q):
    parts = {"data": tail(q.data), "scale": tail(q.scale), "global_scale": q.global_scale}
    return casts.layout(q.format, (ROWS, q.shape[1])) | parts


def check_casts(program, format, cols, kernel):
    gpu = dataclasses.replace(GPU, last_blocks=2) if kernel == "stream" else GPU  # Its blocks run long.
    x = CastCase(format, (2, cols), torch.bfloat16).inputs()["x"]
    q, expected = casts.unwritten_like(x, FORMATS[format]), reference.quantize(x, FORMATS[format])
    assert program.run("cast", gpu, x=tail(x), q=quantized_tail(q))["kernel"] == kernel
    assert_same_bits(q, expected)

    faked, values = unwritten(x.shape, x.dtype), unwritten(x.shape, x.dtype)
    program.run("cast", gpu, x=tail(x), q=casts.layout(q.format, (ROWS, cols)), values=tail(faked))
    program.run("dequantize", GPU, q=quantized_tail(q), out=tail(values))
    assert_same_bits(faked, reference.dequantize(expected))
    assert_same_bits(values, faked, "dequantized")


@pytest.mark.parametrize(
    ("format", "cols", "kernel"),
    [("mxfp6", 4096, "stream"), ("int8", 4096, "team"), ("int4_rows", 4099, "general")],
)
def test_casts(cast_program, format, cols, kernel):
    check_casts(cast_program, format, cols, kernel)


def test_a_planted_32_bit_index_is_caught(cast_program):
    bug = cast_program.with_bug("narrow", "csrc/cuda/cast/dequantize.cu", "int64_t{blockIdx.x}", "blockIdx.x")
    with bug, pytest.raises(AssertionError, match="dequantized"):
        check_casts(bug, "int4_rows", 4099, "general")


@pytest.mark.parametrize("function", ["layer_norm", "glu"])
def test_fused_casts(cast_program, function):
    case = FusedCase(function, "mxfp8", (2, 4096), torch.bfloat16, residual=True)
    inputs = case.inputs()
    x = inputs.pop("gate" if function == "glu" else "x")
    q = casts.unwritten_like(x, inputs.pop("format"))
    inputs |= {name: tail(inputs[name]) for name in ("residual", "up") if name in inputs}
    cast_program.run("fused", GPU, function=function, x=tail(x), q=quantized_tail(q), **inputs)
    check_fused(q, function, case.inputs())


@pytest.fixture(scope="module")
def product_program():
    with products.build() as program:
        yield program


@pytest.mark.parametrize(("x", "w"), [("int8", "int8"), ("float", "mxfp4")])
@pytest.mark.parametrize("tall", ["x", "w"])
def test_products(product_program, x, w, tall):
    shape = (2, 8, 4096) if tall == "x" else (1, 2, 4096)
    inputs = ProductCase(x, w, shape, torch.bfloat16).inputs()
    out, operand = unwritten(shape[:2], torch.bfloat16), inputs[tall]
    arguments = {tall: tail(operand) if isinstance(operand, torch.Tensor) else quantized_tail(operand)}
    arguments |= {"m": ROWS, "out": tail(out)} if tall == "x" else {"m": 1, "out": tail(out[0])}
    product_program.run("product", Gpu(last_blocks=1), **inputs | arguments)
    check_product(out, **inputs, tensor_cores=True)
