"""What CUTLASS's headers can check without a GPU: the emulator's layouts, and our kernels' arguments."""

import math

import pytest
import torch

import qkernels as qk
from qkernels.extension.kernels import find_cutlass
from qkernels.testing import checks
from qkernels.testing.cases import ProductCase

from .program import Gpu, Program, layout, unwritten

pytestmark = pytest.mark.slow

H100 = Gpu(multiprocessors=132)
OUT_DTYPES = {"int8": torch.bfloat16, "e4m3": torch.float32}  # The two kernels that problems/cutlass.cu has.


@pytest.fixture(scope="module")
def program():
    headers = find_cutlass()
    if headers is None:
        pytest.skip("needs `pip install --no-deps nvidia-cutlass==4.2.0.0`")
    sources = ["tests/emulator/problems/layouts.cu", "tests/emulator/problems/cutlass.cu"]
    # CUTLASS names device intrinsics in templates that are never instantiated here.
    flags = dict.fromkeys(sources, f"-isystem {headers} -O0 -g0 -fno-sanitize=all -fpermissive")
    with Program("cutlass", [*sources, "csrc/cuda/gemm/product_plan.cpp"], flags=flags) as built:
        yield built


def test_fragment_layouts_agree_with_cutlass(program):
    agreeing = program.run("layouts")
    for name, k in {"int8": 32, "e4m3": 32, "e5m2": 32, "bfloat": 16, "half": 16}.items():
        assert [agreeing[f"{name}.{matrix}"] for matrix in "abc"] == [16 * k, 8 * k, 16 * 8]
    assert agreeing["ldmatrix"] == 4 * 8 * 128


@pytest.mark.parametrize("shape", [(1, 32), (128, 128), (301, 608)])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_swizzled_scales_lie_where_cutlass_looks(program, format, shape):
    format = qk.FORMATS[format]
    found = program.run("swizzle", q=layout(format, shape))
    assert (found["same"], found["bytes"]) == (math.prod(shape) // format.block[1], found["their_bytes"])


def check(program, inputs, out_dtype=None):
    x, w = inputs["x"], inputs["w"]
    out = unwritten((x.shape[0], w.shape[0]), out_dtype or OUT_DTYPES[w.format.element])
    inputs = inputs | {"out_dtype": out.dtype}
    assert program.run("cutlass", H100, m=x.shape[0], out=out, **inputs)["workspace"] == 0
    checks.check_product(out, **inputs)  # The host adds in fp32, so the CPU's tighter bound applies.


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize(("x", "w"), [("", ""), ("_tensor", ""), ("", "_tensor"), ("_tensor", "_tensor")])
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_arguments_describe_the_product(program, format, x, w, activation):
    dtype = OUT_DTYPES[qk.FORMATS[format].element]
    case = ProductCase(format + x, format + w, (131, 24, 48), dtype, "codes", bool(activation), activation)
    check(program, case.inputs())


@pytest.mark.parametrize("bias", [False, True])
def test_one_kernel_writes_fp16_too(program, bias):
    check(
        program, ProductCase("int8", "int8", (131, 24, 48), torch.float16, bias=bias).inputs(), torch.float16
    )


def test_without_a_bias_zeros_keep_their_sign(program):
    inputs = ProductCase("int8", "int8", (130, 8, 16), values="codes").inputs()
    inputs["x"].scale.fill_(2.0**-100)
    inputs["w"].scale.fill_(2.0**-100)
    check(program, inputs)


@pytest.mark.parametrize(
    ("x_scale", "w_scale"), [(2.0**120, 2.0**-125), (2.0**-70, 1.1 * 2.0**-68), (1, math.nan)]
)
def test_extreme_scales(program, x_scale, w_scale):
    inputs = ProductCase("fp8", "fp8", (130, 8, 32)).inputs()
    inputs["x"].data.fill_(224)
    inputs["x"].scale[5], inputs["w"].scale[3] = x_scale, w_scale
    check(program, inputs)


@pytest.mark.parametrize(
    ("m", "n", "band"), [(4096, 4096, 8), (8192, 8192, 8), (1024, 11008, 2), (4097, 4096, 1), (129, 8, 1)]
)
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_schedule(program, format, m, n, band):
    x, w = (qk.reference.quantize(torch.ones(rows, 16), format) for rows in (m, n))
    out = unwritten((1,), OUT_DTYPES[x.format.element])
    schedule = program.run("cutlass", H100, m=m, x=x, w=w, out=out, arguments_only=True)
    tiles = 2 * math.ceil(m / 256) * math.ceil(n / 128)  # Padded to whole clusters, and no further.
    assert (schedule["band"], schedule["tiles"], schedule["blocks"]) == (band, tiles, min(tiles, 132))
    assert schedule["stages"] >= 5
    assert schedule.get("short_sum") == (128 if format == "fp8" else None)
