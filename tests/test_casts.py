"""The casts in both directions, and rotations, against the reference, bit for bit."""

import functools

import pytest
import torch

import qkernels as qk
from qkernels import Format, reference
from qkernels.testing import cases
from qkernels.testing.cases import DTYPES, VALUES, CastCase, on_threads, place
from qkernels.testing.checks import assert_same_bits


@functools.lru_cache(maxsize=1)
def results_of(case):
    q = reference.quantize(**case.inputs())
    values = reference.dequantize(q)
    # Only under a given scale may fake_quantize differ from the other two together.
    return (
        q,
        values,
        values if case.scale is None or not case.fakes else reference.fake_quantize(**case.inputs()),
    )


CASTS = (
    cases.CASTS + cases.LARGE_CASTS + cases.ROTATED_CASTS + cases.LARGE_ROTATED_CASTS + cases.BATCHED_CASTS
)


@pytest.mark.parametrize("case", CASTS, ids=str)
def test_casts(case, device):
    inputs, (q, values, faked) = case.inputs(device), results_of(case)
    assert_same_bits(on_threads(qk.quantize)(**inputs), q)
    assert_same_bits(on_threads(place(q, device, case.offset).dequantize)(), values)
    assert_same_bits(inputs["x"], case.inputs()["x"], "the input")
    if case.fakes:
        assert_same_bits(on_threads(qk.fake_quantize)(**inputs), faked)
        assert on_threads(qk.fake_quantize)(**inputs, out=inputs["x"]) is inputs["x"]
        assert_same_bits(inputs["x"], faked, "in place")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_every_16_bit_input(element, dtype, device):
    x = torch.arange(2**16).to(torch.int16).view(dtype).view(-1, 32)
    format = Format(element, (1, 32))
    assert_same_bits(qk.quantize(x.to(device), format, scale=1.0), reference.quantize(x, format, scale=1.0))
    assert_same_bits(qk.fake_quantize(x.to(device), format), reference.fake_quantize(x, format))


@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_division_is_correctly_rounded_near_ties(element, device):
    # Multiplying by a reciprocal is wrong only where the quotient is within an ulp or two of a tie.
    values = reference.element_values(element)
    values = values[values.isfinite()].unique()
    exponents = torch.tensor([-140, -126, -120, -100, -3, 0, 60, 100]).repeat(12)[:, None]
    scale = (1 + torch.rand(96, 1, generator=torch.Generator().manual_seed(0))) * 2.0 ** exponents.double()
    scale = scale.float()
    near = ((values[1:] + values[:-1]) / 2 * scale).view(torch.int32)
    x = torch.cat([near + ulps for ulps in range(-2, 3)], 1).view(torch.float32).nan_to_num()
    x[:, 0] = values[-1] * scale[:, 0]
    for given in (scale, None):
        expected = reference.quantize(x, Format(element), scale=given)
        assert_same_bits(qk.quantize(x.to(device), Format(element), scale=place(given, device)), expected)


@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_ties_under_a_scale_found_from_the_values(element, device):
    # The CPU corrects a product with the reciprocal here, for scales from 2^-60 to 2^60.
    values = reference.element_values(element)
    values = values[values.isfinite()].unique()
    ties = (values[1:] + values[:-1]) / 2
    exponents = torch.tensor([-120, -105, -61, -60, 0, 3, 59, 60]).repeat(64)[:, None]
    amax = (1 + torch.rand(512, 1, generator=torch.Generator().manual_seed(0))) * 2.0**exponents * values[-1]
    near = (ties[ties.abs() < values[-1]] * (amax / values[-1])).view(torch.int32)
    near = torch.cat([near + ulps for ulps in range(-2, 3)], 1).view(torch.float32)
    x = torch.cat([amax, amax * 0, amax * -0.0, amax * -(2.0**-80), near], 1)
    x = torch.nn.functional.pad(x, (0, -x.shape[1] % 64))
    assert_same_bits(qk.quantize(x.to(device), Format(element)), reference.quantize(x, Format(element)))


@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_values_that_round_to_a_tie_of_bfloat16(element, device):
    # A code that is a power of two keeps its scale's mantissa, here on each tie and on either side of it.
    ties = 0x3F808000 + (torch.arange(128, dtype=torch.int32) << 16)
    scale = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)[:, None]
    x = (torch.tensor([1.0, -1.0, 2.0, -4.0]).repeat(16) * scale).bfloat16()
    actual = qk.fake_quantize(x.to(device), Format(element), scale=scale.to(device))
    assert_same_bits(actual, reference.fake_quantize(x, Format(element), scale=scale))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [4, 8, 16, 24, 32, 48, 64, 576, 768, 1536])
def test_neighbouring_vectors_keep_their_own_scales(block, dtype, device):
    x = CastCase("int8", (2, 4608), dtype).inputs()["x"]
    for format in (Format(element, (1, block)) for element in ("int8", "e4m3", "nf4")):
        # Given scales cut a row into spans that start inside a block.
        for scale in (None, reference.quantize(x, format).scale):
            for function in ("quantize", "fake_quantize"):
                actual = getattr(qk, function)(x.to(device), format, scale=place(scale, device))
                assert_same_bits(actual, getattr(reference, function)(x, format, scale=scale))


def test_a_lone_value_near_each_bound_of_nf4(device):
    # AVX2 searches 32 values at once in steps of 2^-15, and again in fp32 if any is on a bound's step.
    values = reference.element_values("nf4")
    near = ((values[1:] + values[:-1]) / 2)[:, None] + torch.arange(-9, 10) * 2.0**-17
    x = near.reshape(-1, 1, 1).float() * torch.eye(32)
    assert_same_bits(qk.quantize(x.to(device), "nf4", scale=1.0), reference.quantize(x, "nf4", scale=1.0))


@pytest.mark.slow
def test_every_fp32_input_near_the_range_of_nf4(device):
    # Codes rise with the input, so if each step is in its place then all between are right.
    for sign in (1, -1):
        for exponent in range(-6, 2):
            x = sign * 2.0**exponent * (1 + torch.arange(2**23) * 2.0**-23)
            y = qk.fake_quantize(x.to(device), "nf4", scale=1.0).cpu()
            steps = y.diff().nonzero()[:, 0]
            edges = torch.cat([steps, steps + 1, torch.tensor([0, -1])])
            assert_same_bits(y[edges], reference.fake_quantize(x[edges], "nf4", scale=1.0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", qk.FORMATS)
def test_rows_of_many_whole_vectors(name, dtype, device):
    # The CPU has loops of their own for these, and leaves them for one odd block.
    for values in VALUES:
        x = CastCase(name, (2, 2192), dtype, values).inputs()["x"]
        for scale in (None, 2.0**-55, 0.25, 2.0**55):
            given = {"scale": scale, "zero_point": -3 if scale and qk.FORMATS[name].zero_point else None}
            for function in ("quantize", "fake_quantize"):
                actual = getattr(qk, function)(x.to(device), name, **given)
                assert_same_bits(actual, getattr(reference, function)(x, name, **given), f"{values}, {scale}")


@pytest.mark.parametrize("case", cases.STORED, ids=str)
def test_any_stored_bytes_dequantize(case, device):
    q = case.inputs()["q"]
    for dtype in DTYPES:
        assert_same_bits(case.inputs(device)["q"].dequantize(dtype), reference.dequantize(q, dtype))


@pytest.mark.parametrize("case", cases.HADAMARDS + cases.LARGE_HADAMARDS, ids=str)
def test_hadamard(case, device):
    inputs = case.inputs(device)
    assert_same_bits(on_threads(qk.hadamard)(**inputs), reference.hadamard(**case.inputs()))
    assert_same_bits(inputs["x"], case.inputs()["x"], "the input")


@pytest.mark.parametrize("case", cases.EMBEDDINGS, ids=str)
def test_embedding(case, device):
    assert_same_bits(on_threads(qk.embedding)(**case.inputs(device)), reference.embedding(**case.inputs()))


@pytest.mark.parametrize("case", cases.BAD_IDS, ids=str)
def test_ids_outside_the_table(case, device):
    if device == "cuda":
        assert_same_bits(qk.embedding(**case.inputs(device)), reference.embedding(**case.inputs()))
    else:
        with pytest.raises(IndexError, match="embedding"):
            qk.embedding(**case.inputs())


@pytest.mark.parametrize("type", ["fp16", "bf16"])
def test_every_tie_of_a_16_bit_scale(type, device):
    format = Format("int8", (1, 1), type)
    lower = torch.arange(2**15).to(torch.int16).view(format.scale_dtype).double()
    ties = ((lower[:-1] + lower[1:]) / 2).float()
    scale = (ties[ties.isfinite()].view(torch.int32) + torch.tensor([[-1], [0], [1]]).int()).view(
        torch.float32
    )
    for x, given in ((torch.ones_like(scale), scale), (scale * 127, None)):
        actual = qk.quantize(x.to(device), format, scale=place(given, device))
        assert_same_bits(actual, reference.quantize(x, format, scale=given))


@pytest.mark.parametrize("cols", [1, 15, 33, 127])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_out_is_all_that_is_written(dtype, cols, device):
    for name in qk.FORMATS:
        x = CastCase(name, (3, cols), dtype).inputs()["x"]
        guarded = torch.full((x.numel() + 130,), 7.0, dtype=dtype, device=device)
        qk.fake_quantize(x.to(device), name, out=guarded[65:-65].view(x.shape))
        expected = torch.nn.functional.pad(reference.fake_quantize(x, name).flatten(), (65, 65), value=7.0)
        assert_same_bits(guarded, expected, name)


@pytest.mark.parametrize("name", qk.FORMATS)
def test_a_scalar_is_one_block(name, device):
    x = torch.tensor(-1.3)
    q = qk.quantize(x.to(device), name)
    assert q.shape == ()
    assert_same_bits(q.dequantize(), reference.fake_quantize(x.view(1), name).view(()))
    assert_same_bits(qk.fake_quantize(x.to(device), name), q.dequantize())


@pytest.mark.parametrize(
    "name",
    [
        "int8_tensor",
        "fp8_block",
        "nvfp4",
        "int8_columns",
        "int4_1x7",
        "int8_tensor_fp16_zp",
        "int7_3x5_bf16_zp",
    ],
)
def test_thread_count_changes_no_bit(name):
    inputs = CastCase(name, (517, 515)).inputs()
    expected = reference.quantize(**inputs)
    for threads in (1, 2, 5, 16):
        assert_same_bits(on_threads(qk.quantize, threads)(**inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("format", "offset"), [("int8", 0), ("mxfp4", 0), ("fp8", 1)])
def test_an_output_too_large_for_the_cache(format, offset, dtype, device, set_threads):
    """The CPU writes these with another kind of store, if they are aligned."""
    set_threads(2)
    rows = torch.randn(4, 16384 // dtype.itemsize, generator=torch.Generator().manual_seed(0)).to(dtype)
    x = rows.repeat(512, 1).to(device)
    out = qk.fake_quantize(x, format, out=place(torch.zeros_like(x), device, offset))
    assert_same_bits(out, qk.reference.fake_quantize(rows, format).repeat(512, 1))
