"""Indices past 2^32. Only a grid's last blocks run, on arrays of which only the last rows exist."""

import dataclasses

import pytest
import torch

from qkernels import reference
from qkernels.testing.cases import FORMATS, CastCase, FusedCase, ProductCase
from qkernels.testing.checks import assert_same_bits, check_fused, check_product

from . import casts
from .program import Gpu, Tail, layout, unwritten

pytestmark = pytest.mark.slow

# The flat cast's grid is 3 blocks for each multiprocessor. With a whole number of rounds over rows of
# 4096 bf16, its last block has the last row.
GPU = Gpu(multiprocessors=1024, last_blocks=24)
ROWS = 3 * 2**20


def tail(tensor, rows=ROWS):
    """The last rows of an array with `rows` of them."""
    return Tail(tensor, (rows - len(tensor)) * tensor[0].numel())


def quantized_tail(q):
    parts = {name: tail(part) if part.ndim else part for name, part in q.named_parts().items()}
    return layout(q.format, (ROWS, q.shape[1])) | parts


def check_casts(program, format, cols, kernel):
    gpu = dataclasses.replace(GPU, last_blocks=2) if kernel == "flat" else GPU  # Its blocks run long.
    x = CastCase(format, (2, cols), torch.bfloat16).inputs()["x"]
    q, expected = casts.unwritten_like(x, FORMATS[format]), reference.quantize(x, FORMATS[format])
    assert program.run("cast", gpu, x=tail(x), q=quantized_tail(q))["kernel"] == kernel
    assert_same_bits(q, expected)

    faked, values = unwritten(x.shape, x.dtype), unwritten(x.shape, x.dtype)
    program.run("cast", gpu, x=tail(x), q=layout(q.format, (ROWS, cols)), values=tail(faked))
    program.run("dequantize", GPU, q=quantized_tail(q), out=tail(values))
    assert_same_bits(faked, reference.dequantize(expected))
    assert_same_bits(values, faked, "dequantized")


@pytest.mark.parametrize(
    ("format", "cols", "kernel"),
    [
        ("mxfp6", 4096, "flat"),
        ("int4_zp", 4096, "flat"),
        ("int8", 4096, "tiled"),
        ("int4_rows", 4099, "general"),
    ],
)
def test_casts(cast_program, format, cols, kernel):
    check_casts(cast_program, format, cols, kernel)


@pytest.mark.parametrize("offset", [0, 1], ids=["chunks", "general"])
def test_hadamard(cast_program, offset):
    x = CastCase("int8", (1, 4096 - 8 * offset), torch.bfloat16).inputs()["x"]
    out, rows = unwritten(x.shape, x.dtype), ROWS + offset  # An odd number of half chunks is general.
    gpu = dataclasses.replace(GPU, last_blocks=17)
    plan = cast_program.run(
        "hadamard", gpu, x=tail(x, rows), count=rows * x.numel(), size=8, out=tail(out, rows)
    )
    assert plan["kernel"] == ("general" if offset else "chunks")
    assert_same_bits(out, reference.hadamard(x, 8))


@pytest.mark.parametrize("cols", [4096, 4099])
def test_embedding(cast_program, cols):
    q = reference.quantize(CastCase("int4_zp", (2, cols)).inputs()["x"], "int4_zp")
    ids, out = torch.tensor([ROWS - 1, ROWS - 2], dtype=torch.int32), unwritten((2, cols), torch.float32)
    cast_program.run("embedding", GPU, q=quantized_tail(q), ids=ids, count=2, out=out)
    assert_same_bits(out, reference.dequantize(q).flip(0))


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


@pytest.mark.parametrize(("x", "w"), [("int8", "int8"), ("float", "mxfp4"), ("float", "int4_zp")])
@pytest.mark.parametrize("tall", ["x", "w"])
def test_products(product_program, x, w, tall):
    shape = (2, 8, 4096) if tall == "x" else (1, 2, 4096)
    inputs = ProductCase(x, w, shape, torch.bfloat16).inputs()
    out, operand = unwritten(shape[:2], torch.bfloat16), inputs[tall]
    arguments = {tall: tail(operand) if isinstance(operand, torch.Tensor) else quantized_tail(operand)}
    arguments |= {"m": ROWS, "out": tail(out)} if tall == "x" else {"m": 1, "out": tail(out[0])}
    product_program.run("product", Gpu(last_blocks=1), **inputs | arguments)
    check_product(out, **inputs, tensor_cores=True)


def test_grouped_product(product_program):
    inputs = ProductCase("float", "int4_zp", (2, 8, 4096), torch.bfloat16).inputs()
    out, offsets = unwritten((2, 8), torch.bfloat16), torch.tensor([ROWS], dtype=torch.int32)
    arguments = {"x": tail(inputs["x"]), "w": inputs["w"], "out": tail(out), "offsets": offsets}
    product_program.run("grouped", Gpu(last_blocks=3), m=ROWS, groups=1, **arguments)
    check_product(out, **inputs, tensor_cores=True)
