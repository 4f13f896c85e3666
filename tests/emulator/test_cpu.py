"""The CPU kernels outside torch: x86's under ASan and UBSan, and AArch64's cross-compiled under qemu.

They use the emulator's protocol, which gives every buffer its exact size and poisons the scratch.
"""

import dataclasses
import itertools
import math

import pytest
import torch

import qkernels as qk
from qkernels import ops
from qkernels.testing import cases, checks

from . import (
    test_attention,
    test_casts,
    test_dequantize,
    test_fused,
    test_grouped,
    test_products,
    test_rotation,
)
from .program import SANITIZERS, Fault, Gpu, Program, Toolchain, layout, unwritten
from .test_compat import test_block_cast, test_fake_cast, test_nibbles, test_row_cast, test_tensor_cast

__all__ = ["test_block_cast", "test_fake_cast", "test_nibbles", "test_row_cast", "test_tensor_cast"]

pytestmark = pytest.mark.slow

RUNTIME = ("tests/emulator/runtime/request.cpp", "tests/emulator/problems/cpu.cpp")
SOURCES = [
    "csrc/cpu/runtime/dispatch.cpp",
    "csrc/cpu/targets/*.cpp",
    "csrc/compat/targets/*.cpp",
    "tests/emulator/problems/attention.cu",
    "tests/emulator/problems/compat.cu",
]
COMMON = "-DQK_REQUESTS_ON_CPU -Wno-psabi -fno-math-errno"
# Checks as calls, not inline, which keeps the unrolled kernels quick to compile.
AS_CALLS = "--param asan-instrumentation-with-call-threshold=0"
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
SANITIZED = Toolchain("sanitized", "g++", f"-O1 {COMMON} {SANITIZERS} {AS_CALLS}", RUNTIME)
AARCH64 = Toolchain(
    "aarch64", "aarch64-linux-gnu-g++", f"-O3 {COMMON} -fsanitize=address {AS_CALLS}", RUNTIME, QEMU
)


def sanitized(isa):
    if isa not in qk.info()["cpu_isas"]:
        pytest.skip(f"this processor lacks {isa}")
    toolchain = dataclasses.replace(SANITIZED, launcher=("env", f"QKERNELS_CPU_ISA={isa}"))
    return Program("cpu", SOURCES, toolchain=toolchain)


def on_arm(processor):
    toolchain = dataclasses.replace(AARCH64, launcher=(*AARCH64.launcher, "-cpu", processor))
    return Program("cpu-aarch64", SOURCES, toolchain=toolchain)


@pytest.fixture(scope="module", params=["scalar", "avx2", "avx512", "neon"])
def program(request):
    with on_arm("max,sve=off") if request.param == "neon" else sanitized(request.param) as built:
        assert built.run("isa")["isa"] == request.param
        yield built


def with_workers(cases):
    """Each case with a `Gpu` whose multiprocessors stand for threads."""
    workers = itertools.cycle([1, 2, 3, 7])
    return [pytest.param(case, Gpu(multiprocessors=next(workers)), id=str(case)) for case in cases]


@pytest.mark.parametrize(
    ("case", "workers"),
    with_workers(cases.CASTS + cases.ROTATED_CASTS + (cases.LARGE_CASTS + cases.LARGE_ROTATED_CASTS)[::3]),
)
def test_cast(program, case, workers):
    test_casts.check_cast(program, case, workers)


@pytest.mark.parametrize(
    ("case", "workers"), with_workers(c for c in cases.PRODUCTS + cases.LARGE_PRODUCTS[::3] if all(c.mnk[:2]))
)
def test_product(program, case, workers):
    if program.toolchain.name == "aarch64" and math.prod(case.mnk) > 4e6:
        pytest.skip("minutes under qemu")
    inputs = case.inputs()
    checks.check_product(test_products.linear(program, workers, **inputs)[0], **inputs)


@pytest.mark.parametrize(
    ("case", "workers"), with_workers(c for c in cases.FUSED + cases.LARGE_FUSED[::3] if all(c.shape))
)
def test_fused_cast(program, case, workers):
    test_fused.check(program, case, workers)


@pytest.mark.parametrize(("case", "workers"), with_workers(test_rotation.HADAMARDS))
def test_hadamard(program, case, workers):
    test_rotation.check_hadamard(program, case, workers)


@pytest.mark.parametrize(("case", "workers"), with_workers(cases.STORED))
def test_stored(program, case, workers):
    test_dequantize.check_stored(program, case, workers)


@pytest.mark.parametrize(("case", "workers"), with_workers(test_dequantize.EMBEDDINGS))
def test_embedding(program, case, workers):
    test_dequantize.check_embedding(program, case, workers)


@pytest.mark.parametrize(("case", "workers"), with_workers(test_grouped.GROUPED))
def test_grouped_product(program, case, workers):
    test_grouped.check(program, case, workers)


@pytest.mark.parametrize("format", ["int4_zp", "fp8_e5m2", "mxfp4"])
def test_a_bf16_product_flushes_no_input(program, format):
    inputs = cases.ProductCase(
        "float", format, (20, 9, 200), torch.bfloat16, out_dtype=torch.float32
    ).inputs()
    inputs["w"] = qk.quantize(inputs["w"].dequantize(torch.float32) * 2.0**12, format)
    inputs["x"][::3] *= 2.0**-126
    checks.check_product(test_products.linear(program, Gpu(), **inputs)[0], **inputs)


def test_an_arm_without_bf16_multiplies_in_fp32():
    with on_arm("neoverse-n1") as program:
        test_product(program, cases.ProductCase("float", "int4_zp", (20, 9, 67), torch.bfloat16), Gpu())


@pytest.mark.parametrize(("case", "workers"), with_workers(test_attention.CASES))
def test_attention_over_tensors(program, case, workers):
    test_attention.check(program, case, workers)


def test_attention_over_pages(program):
    for case, sizes, start in test_attention.PAGED:
        test_attention.check(program, case, Gpu(), sizes, start)
    for sizes in test_attention.COPIES:
        test_attention.check_copy(program, Gpu(), *sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["int4_zp", "int4_group", "nvfp4", "mxfp6", "nf4", "fp8_block", "int8"])
def test_rounding(program, format, dtype):
    """Against the operators, which tests/test_rounding.py checks."""
    format, generator = qk.FORMATS[format], torch.Generator().manual_seed(0)
    w, importance = torch.randn(5, 131, generator=generator).to(dtype), torch.rand(131, generator=generator)
    q, expected = layout(format, w.shape), ops.search_scales(w, format.key, importance, 0.25)
    names = ("stored", "multiplier", "zero_point")
    found = {name: unwritten(t.shape, t.dtype) for name, t in zip(names, expected, strict=True)}
    program.run("search", Gpu(), w=w, q=q, importance=importance, global_scale=0.25, **found)
    assert all(map(torch.equal, found.values(), expected))

    # Powers of two keep every sum exact, with or without a fused multiply-add.
    w, out = (w.float() * 16).round() / 16, unwritten(w.shape, torch.float32)
    inputs = {"target": w, "base": w + 0.25, "coupling": torch.full((5, 5), 0.5)}
    grid = {
        "multiplier": torch.full_like(w, 0.5),
        "zero_point": torch.ones_like(w) if format.zero_point else None,
    }
    program.run("columns", Gpu(), q=q, out=out, **inputs, **grid)
    assert torch.equal(out, ops.round_columns(*inputs.values(), format.key, *grid.values()))


def test_an_arm_without_the_dot_product_takes_the_portable_path():
    with on_arm("cortex-a53") as program:
        assert program.run("isa")["isa"] == "scalar"
        test_product(program, cases.ProductCase("int8", "int8", (20, 9, 67), values="codes"), Gpu())
        test_cast(program, cases.CastCase("mxfp4", (3, 67)), Gpu())


def test_a_planted_overrun_of_scratch_is_caught():
    right, wrong = "4 * cols : cols + kPackedAtOnce", "4 * cols : cols - kLanes"
    bug = sanitized("scalar").with_bug(
        "overrun", "csrc/cpu/cast/caster.h", right, wrong, ["csrc/cpu/targets/cast_scalar.cpp"]
    )
    with bug, pytest.raises(Fault, match="use-after-poison"):
        test_cast(bug, cases.CastCase("mxfp4", (1, 68)), Gpu())
