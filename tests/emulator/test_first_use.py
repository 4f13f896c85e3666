"""The check of the first use of a library's kernel, with faults planted in the loop that stands in for it."""

import dataclasses
import itertools
import re

import pytest
import torch

from qkernels.testing import checks
from qkernels.testing.cases import GroupedCase, ProductCase

from .products import grouped_linear, linear
from .program import ROOT, Gpu

pytestmark = pytest.mark.slow

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SERIALS = itertools.count(1)

# For each kernel, a card that has it and a product that reaches it.
REACHING = {
    "int8": (90, ProductCase("int8", "int8_tensor", (130, 24, 75), BF16)),
    "e4m3": (120, ProductCase("fp8_tensor", "fp8", (130, 24, 80), F16)),
    "int8_to_fp32": (90, ProductCase("int8", "int8", (70, 24, 80), F32)),
    "e4m3_to_fp32": (90, ProductCase("fp8", "fp8", (70, 24, 80), F32)),
    "int8_few_rows": (90, ProductCase("int8", "int8", (17, 72, 80), BF16)),
    "e4m3_few_rows": (90, ProductCase("fp8", "fp8", (70, 24, 80), F16)),
    "e4m3_blocks": (90, ProductCase("fp8_group", "fp8_block", (67, 136, 1170), BF16)),
    "grouped_int8": (90, GroupedCase("int8", "int8", (100, 8, 80), (0, 70, 97), BF16)),
    "grouped_e4m3": (90, GroupedCase("fp8", "fp8_tensor", (100, 8, 80), (5, 5, 100), F16)),
    "grouped_e4m3_blocks": (90, GroupedCase("fp8_group", "fp8_block", (100, 136, 272), (1, 70, 97), BF16)),
    "nvfp4": (100, ProductCase("nvfp4", "nvfp4", (130, 264, 608), BF16)),
    "mxfp4": (120, ProductCase("mxfp4", "mxfp4", (260, 24, 1056), BF16)),
    "mxfp8": (100, ProductCase("mxfp8", "mxfp8", (70, 24, 128), F16)),
    "cublas_bfloat": (80, ProductCase("float", "nf4", (513, 24, 136), BF16)),
    "cublas_half": (100, ProductCase("float", "int4_zp", (257, 24, 264), F16)),
}


def new_card(capability):
    return Gpu(capability, capability, serial=next(SERIALS))


def run(program, gpu, inputs, library="checked", **options):
    """Whichever kernel did it, the result must be right."""
    grouped = "offsets" in inputs
    out, plan = (grouped_linear if grouped else linear)(program, gpu, **inputs, library=library, **options)
    (checks.check_grouped if grouped else checks.check_product)(out, **inputs, tensor_cores=True)
    return plan


def verdicts(plan):
    lines = [line.split("\t") for line in plan["checked"].splitlines()]
    return {kernel: verdict for device, kernel, verdict in lines if int(device) == plan["device"]}


def with_bias(case):
    return dataclasses.replace(case, bias=True).inputs()


@pytest.mark.parametrize("kernel", REACHING)
def test_a_right_kernel_is_checked_once_and_then_used(product_program, kernel):
    capability, case = REACHING[kernel]
    gpu = new_card(capability)
    first, second = (run(product_program, gpu, with_bias(case)) for _ in range(2))
    assert (first["library"], first["warnings"], verdicts(first)) == (kernel, 0, {kernel: "passed"})
    assert first["allocations"] > 0 and (second["library"], second["allocations"]) == (kernel, 0)


@pytest.mark.parametrize(
    ("kernel", "planted", "cause"),
    [
        ("int8_few_rows", "wrong", r"1 of \d+ results were wrong"),
        ("int8_few_rows", "unwritten", "264 of"),
        ("int8_few_rows", "refused", "invalid argument"),
        ("cublas_half", "wrong", r"1 of \d+ results were wrong"),
        ("cublas_half", "refused", "cublasGemmEx failed with status 13"),
    ],
)
def test_a_faulty_kernel_is_switched_off_with_one_warning(product_program, kernel, planted, cause):
    gpu, inputs = new_card(90), REACHING[kernel][1].inputs()
    with pytest.raises((AssertionError, RuntimeError)):  # Unchecked, the fault would reach the user.
        run(product_program, gpu, inputs, "trusted", planted=planted)
    first, second = (run(product_program, gpu, inputs, planted=planted) for _ in range(2))
    assert (first["kernel"], first["warnings"]) == ("gemm", 1)
    assert re.search(f"{kernel}.*cuda:{first['device']}.*{cause}.*switched off", first["warning"])
    assert re.match(f"switched off: .*{cause}", verdicts(second)[kernel])
    assert (second["kernel"], second["warnings"], second["allocations"]) == ("gemm", 0, 0)


def test_a_verdict_is_for_one_kernel_on_one_card(product_program):
    inputs, gpu = REACHING["int8_few_rows"][1].inputs(), new_card(90)
    assert run(product_program, gpu, inputs, planted="refused")["kernel"] == "gemm"
    assert run(product_program, gpu, REACHING["e4m3_few_rows"][1].inputs())["kernel"] == "cutlass"
    assert run(product_program, new_card(90), inputs)["kernel"] == "cutlass"


def test_a_capture_uses_only_what_has_been_checked(product_program):
    """Waiting during a capture is a fault in the emulator. This is also the card's first call of all."""
    inputs, gpu = REACHING["int8_few_rows"][1].inputs(), new_card(90)
    capturing = dataclasses.replace(gpu, capturing=True)
    before = run(product_program, capturing, inputs, planted="wrong")
    assert (before["kernel"], before["allocations"], verdicts(before)) == ("gemm", 0, {})
    assert run(product_program, gpu, inputs)["kernel"] == "cutlass"
    assert run(product_program, capturing, inputs)["kernel"] == "cutlass"


def test_the_stand_in_has_the_real_kernels():
    def named(text):
        return set(re.findall(r"Library::(\w+)", text))

    files = (ROOT / "csrc/cuda/cutlass").glob("*.cu")
    real = {re.search(r"_sm(\d+)a", file.name)[1]: named(file.read_text()) for file in files}
    offers = re.findall(
        r"offer\((\d+),\s*\{(.*?)\}", (ROOT / "tests/emulator/problems/stand_in.cu").read_text(), re.S
    )
    assert {capability: named(text) for capability, text in offers} == real
    assert set.union(*real.values()) == {kernel for kernel in REACHING if "cublas" not in kernel}
