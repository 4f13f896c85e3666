"""The fused norms and gated units on the emulated GPU."""

import itertools

import pytest
import torch

from qkernels.testing import cases
from qkernels.testing.cases import DTYPES, FusedCase
from qkernels.testing.checks import assert_same_bits, check_fused

from . import casts
from .program import ADA, AMPERE, HOPPER, Gpu

pytestmark = pytest.mark.slow

FUNCTIONS = ("rms_norm", "layer_norm", "glu")
PATHS = [
    ("int8", None, "one_pass", "team"),
    ("fp8", "each", "one_pass", "team"),
    ("fp8_group", None, "one_pass", "lanes"),
    ("nf4", None, "one_pass", "lanes"),
    ("mxfp6", None, "one_pass", "lanes"),
    ("nvfp4", "one", "one_pass", "lanes"),
    ("int8_tensor", "one", "one_pass", "tensor"),
    ("fp8_tensor", "one", "one_pass", "tensor"),
    ("int4_zp", None, "one_pass", "lanes"),
    ("int3_1x32_bf16", "each", "one_pass", "lanes"),
    ("int8_rows_zp", None, "one_pass", "team"),
    ("int8_tensor_fp16_zp", "one", "one_pass", "tensor"),
    ("int8_tensor_fp16_zp", None, "staged", "team"),
    ("nvfp4", None, "staged", "team"),
    ("fp8_block", None, "staged", "team"),
]


def check(program, case, gpu=HOPPER, **changes):
    inputs, untouched = case.inputs() | changes, case.inputs() | changes
    q, plan = casts.fused(program, gpu, case.function, **inputs)
    check_fused(q, case.function, untouched)
    if case.residual:
        assert_same_bits(inputs["residual"], untouched["residual"] + untouched["x"], "residual")
    return plan


def path_cases():
    dtypes, gpus = itertools.cycle(DTYPES), itertools.cycle([AMPERE, HOPPER])
    for (format, scale, *path), function in itertools.product(PATHS, FUNCTIONS):
        for values in ("normal", "nan", "shifted", "zeros"):
            residual = function != "glu" and values in ("normal", "nan")
            # 1104 columns leave the last warp and the last group short.
            case = FusedCase(function, format, (3, 1104), next(dtypes), values, scale, residual)
            yield pytest.param(case, next(gpus), path, id=str(case))


# An empty input never reaches the backend.
@pytest.mark.parametrize(
    "case", [case for case in cases.FUSED + cases.LARGE_FUSED if all(case.shape)], ids=str
)
def test_shared_cases(cast_program, case):
    check(cast_program, case)


@pytest.mark.parametrize(("case", "gpu", "path"), list(path_cases()))
def test_fast_kernels(cast_program, case, gpu, path):
    plan = check(cast_program, case, gpu)
    assert [plan["kernel"], plan["scope"]] == path


@pytest.mark.parametrize(("gpu", "kernel"), [(HOPPER, "one_pass"), (ADA, "staged")], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_row_that_fits_only_a_large_shared_memory(cast_program, function, gpu, kernel):
    assert (
        check(cast_program, FusedCase(function, "int8", (2, 28_672), torch.bfloat16), gpu)["kernel"] == kernel
    )


@pytest.mark.parametrize("values", ["normal", "nan"])
def test_a_block_takes_several_rows(cast_program, values):
    case = FusedCase("layer_norm", "int8_tensor", (70, 2048), values=values, scale="one", residual=True)
    plan = check(cast_program, case, Gpu(multiprocessors=1))
    assert plan["blocks"] < 70 and plan["threads"] > 32


@pytest.mark.parametrize("cols", [256, 67])
@pytest.mark.parametrize(("dtype", "other"), list(itertools.permutations(DTYPES, 2)), ids=str)
def test_parameters_of_another_dtype(cast_program, dtype, other, cols):
    drawn = FusedCase("layer_norm", "fp8", (3, cols), other).inputs()
    case = FusedCase("layer_norm", "fp8", (3, cols), dtype)
    check(cast_program, case, weight=drawn["weight"], bias=drawn["bias"])


@pytest.mark.parametrize("cols", [256, 67])
def test_parameters_are_optional(cast_program, cols):
    inputs = FusedCase("layer_norm", "int8", (3, cols)).inputs()
    q, _ = casts.fused(cast_program, HOPPER, "layer_norm", **inputs | {"weight": None, "bias": None})
    check_fused(q, "layer_norm", inputs | {"weight": torch.ones(cols), "bias": torch.zeros(cols)})
