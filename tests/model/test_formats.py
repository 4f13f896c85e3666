"""quantize_model with zero points, narrow integers and 16-bit scales."""

import pytest
import torch

import qkernels as qk

from .tiny import mlp, randn, relative_error, snapshot

ASYMMETRIC = qk.Format("int8", (-1, -1), zero_point=True)


@pytest.mark.parametrize(
    ("weight", "row_bytes"),
    [("int4_zp", 128 + 2 * 3), ("int4_group", 128 + 8 * 2), ("int3:1:64:bf16:floor:zp", 96 + 4 * 3)],
)
def test_the_report_counts_every_part(weight, row_bytes):
    report = qk.quantize_model(mlp(width=256, hidden=10)[:1], weight)
    assert report.bytes == 10 * (row_bytes + 4) and weight in repr(report)


@pytest.mark.parametrize("smooth", [None, 0.5])
def test_a_static_zero_point_fits_the_range_of_all_batches(smooth):
    model, batches = mlp(), [randn(9, 40).abs() * 3, randn(9, 40, seed=2) / 2]
    qk.quantize_model(
        model, "int8", ASYMMETRIC, static=True, smooth=smooth, calibrate=lambda m: [m(x) for x in batches]
    )
    expected = qk.reference.quantize(torch.cat(batches), ASYMMETRIC, smooth=model[0].smooth)
    assert model[0].input_scale == expected.scale and model[0].input_zero_point == expected.zero_point
    assert model[2].input_zero_point == -128  # It follows a ReLU.


def test_a_zero_point_halves_the_error_of_inputs_of_one_sign():
    x, errors = randn(64, 40).abs(), []
    for input in ("int4:-1:-1:fp32:floor", "int4:-1:-1:fp32:floor:zp"):
        model = mlp()[:1]
        qk.quantize_model(model, "int8", input, static=True, calibrate=lambda model: model(x))
        errors.append(relative_error(model(x), mlp()[0](x)))
    assert errors[1] < 0.55 * errors[0]


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("recipe", "weight_size", "input_size"),
    [
        ({"weight": "int4_zp"}, 1e8, 1),
        ({"weight": "int4_group", "smooth": 1.0}, 1, 1e8),
        ({"weight": "int8", "input": "int4_group"}, 1, 1e8),
        ({"weight": "int8", "input": "int4:-1:-1:fp16:floor", "static": True}, 1, 1e8),
    ],
)
def test_scales_that_overflow_are_refused(recipe, weight_size, input_size, simulate):
    model = mlp()
    model[0].weight.data *= weight_size
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"'0'.*too large for 16-bit scales"):
        qk.quantize_model(
            model, **recipe, simulate=simulate, calibrate=lambda m: m(randn(9, 40) * input_size)
        )
    assert snapshot(model) == before


def test_the_search_passes_over_alphas_that_overflow():
    model, x = mlp()[:1], randn(9, 40) * 1e8
    report = qk.quantize_model(model, "int8_group", "int8_group", smooth="auto", calibrate=lambda m: m(x))
    assert report.layers[0].alpha is not None and relative_error(model(x), mlp()[0](x)) < 0.02
