"""Products against the reference: bit for bit for int8 x int8, otherwise within a bound from the inputs."""

import itertools
import math

import pytest
import torch

import qkernels as qk
from qkernels import QTensor, reference
from qkernels.testing import cases
from qkernels.testing.cases import DTYPES, LARGE_PRODUCTS, PRODUCTS, CastCase, ProductCase, on_threads, place
from qkernels.testing.checks import assert_same_bits, check_grouped, check_product


def check_linear(case, device):
    check_product(
        on_threads(qk.linear)(**case.inputs(device)), **case.inputs(), tensor_cores=device == "cuda"
    )


@pytest.mark.parametrize("case", PRODUCTS + LARGE_PRODUCTS, ids=str)
def test_products(case, device):
    check_linear(case, device)


@pytest.mark.parametrize("case", cases.GROUPED + cases.LARGE_GROUPED, ids=str)
def test_grouped_products(case, device):
    out = on_threads(qk.grouped_linear)(**case.inputs(device))
    check_grouped(out, **case.inputs(), tensor_cores=device == "cuda")


@pytest.mark.parametrize("case", cases.BAD_OFFSETS, ids=str)
def test_bad_offsets(case, device):
    if device == "cuda":
        check_grouped(qk.grouped_linear(**case.inputs(device)), **case.inputs())
    else:
        with pytest.raises(ValueError, match="offsets"):
            qk.grouped_linear(**case.inputs())


@pytest.mark.slow
@pytest.mark.parametrize("x", qk.FORMATS)
def test_every_pair_of_formats(x, device):
    for w in qk.FORMATS:
        for m in (2, 40):
            check_linear(ProductCase(x, w, (m, 19, 200)), device)


@pytest.mark.parametrize("w", qk.FORMATS)
@pytest.mark.parametrize("m", [1, 5, 70])
def test_one_hot_rows_select_weights(w, m, device):
    # The bound grows with the whole sum, so it could hide one misplaced weight. One term cannot hide.
    weight = ProductCase("float", w, (m, 37, 330), values="signed").inputs()["w"]
    x = torch.eye(330)
    out = torch.cat([qk.linear(rows.to(device), weight.to(device)) for rows in x.split(m)])
    check_product(out, x, weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("block", [4, 8, 16, 24, 32, 48, 64, 96, 192, 256])
@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_few_rows_with_any_block_size(element, block, device):
    # Kernels differ in how many columns they take to share a scale.
    inputs = ProductCase("float", "float", (3, 37, 600)).inputs()
    formats = [qk.Format(element, (1, block))]
    if element.startswith("int"):
        formats.append(qk.Format(element, (1, block), "fp16", zero_point=True))
    weights = [reference.quantize(inputs["w"], format) for format in formats]
    for weight, x in itertools.product(weights, (inputs["x"][:1], inputs["x"][:2], inputs["x"])):
        check_product(qk.linear(x.to(device), weight.to(device)), x, weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("magnitude", [2.0**-60, 2.0**50])
@pytest.mark.parametrize("w", ["int8", "fp8", "int4", "nf4", "mxfp8_e5m2", "mxfp4", "nvfp4"])
def test_operands_outside_the_range_of_float16(w, magnitude, device):
    inputs = ProductCase("float", "float", (20, 9, 128)).inputs()
    weight = reference.quantize(inputs["w"] * magnitude, w)
    for x in (inputs["x"][:1] * magnitude, inputs["x"] / magnitude):
        out = qk.linear(x.to(device), weight.to(device))
        check_product(out, x, weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("m", [1, 3, 20])
@pytest.mark.parametrize("w", ["int8", "fp8_group", "fp8_e5m2", "nf4", "mxfp8", "mxfp6", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("x_size", "w_size"), [(-146, 100), (80, -139), (120, -120), (-100, 125)])
def test_extreme_operands_with_an_ordinary_product(x_size, w_size, w, m, device):
    # Kernels may apply a scale to a sum of codes, which must not change what underflows, rounds or saturates.
    if device == "cuda":
        pytest.skip("CUDA has an exception for subnormal operands (docs/cuda.md)")
    inputs = ProductCase("float", w, (m, 40, 256), values="codes").inputs()
    x, codes = inputs["x"] * 2.0**x_size, inputs["w"]
    scale, global_scale = codes.scale, None
    if codes.format.scale == "e8m0":
        scale = torch.full_like(scale, max(0, w_size + 127))
    elif codes.format.scale == "e4m3":
        global_scale = torch.tensor(2.0**w_size / 3)
    else:
        scale = torch.full_like(scale, 2.0**w_size / 3)
    weight = QTensor(codes.data, scale, w, global_scale=global_scale)
    x[:, 1:] *= torch.arange(1, 256) % 97 == 0  # Few terms, so that one which is wrong stands out.
    check_product(qk.linear(x, weight), x, weight)


@pytest.mark.parametrize("m", [1, 3, 20])
@pytest.mark.parametrize("w", ["int4_zp", "int8_rows_zp", "int3_1x128_fp16_zp"])
def test_codes_at_their_zero_point_add_nothing(w, m, device):
    # Subtracting zero point times sum(x) afterwards would leave the rounding errors of two large sums.
    x, weight, *_ = ProductCase("float", w, (m, 19, 512)).inputs().values()
    codes = torch.full(weight.shape, 3, dtype=torch.int8)
    codes[:, 77] = 2
    zero_point = torch.full_like(weight.zero_point, 3)
    weight = QTensor.from_codes(codes, weight.scale, weight.format, zero_point=zero_point)
    x[:, 77] *= 2.0**-20
    check_product(qk.linear(x.to(device), weight.to(device)), x, weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("w", ["fp8", "mxfp8", "nf4", "nvfp4"])
def test_a_nan_weight_row_spoils_no_other(w, device):
    # K ends inside a vector, so that kernels read on into the next row.
    inputs = ProductCase("float", "float", (2, 70, 80)).inputs()
    inputs["w"][1::2, 0] = math.nan
    weight = reference.quantize(inputs["w"], w, scale=2.0**-4)
    out = qk.linear(inputs["x"].to(device), weight.to(device))
    assert out[:, ::2].isfinite().all() and out[:, 1::2].isnan().all()
    check_product(out, inputs["x"], weight, tensor_cores=device == "cuda")


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("m", [1, 2, 4])
def test_a_nan_code_changes_no_bit_of_other_outputs(m, code, device):
    inputs = ProductCase("float", "fp8", (m, 203, 203)).inputs(device)
    expected = qk.linear(**inputs)
    for row in range(0, 203, 3):
        inputs["w"].data.view(torch.uint8)[row, 202 - row % 128] = code  # Past what the row before may read.
    expected[:, ::3] = math.nan
    assert_same_bits(qk.linear(**inputs), expected)


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (2, 0, 40)])
@pytest.mark.parametrize("format", [None, "int8", "mxfp4"])
def test_leading_dimensions_are_kept(shape, format, device):
    x = CastCase("int8", shape).inputs()["x"]
    x = reference.quantize(x, format) if format else x
    w = reference.quantize(CastCase("int8", (7, 40)).inputs()["x"], "int8")
    check_product(qk.linear(place(x, device), w.to(device)), x, w, tensor_cores=device == "cuda")


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_activations_over_their_whole_range(activation, device):
    sizes = torch.cat([torch.linspace(0, 12, 200), torch.tensor([1e-30, 50, 88, 89, 104, 1e4, 1e13, 1e30])])
    bias = torch.cat([sizes, -sizes, torch.tensor([math.nan])])
    x, w = (reference.quantize(torch.zeros(rows, 8), "int8") for rows in (2, len(bias)))
    out = qk.linear(x.to(device), w.to(device), bias.to(device), activation=activation)
    check_product(out, x, w, bias, activation)


def test_outputs_overflow_to_inf(device):
    q = QTensor(torch.tensor([[100], [-100]], dtype=torch.int8), torch.full((2, 1), 3.0), "int8").to(device)
    assert qk.linear(q, q, out_dtype=torch.float16).tolist() == [[math.inf, -math.inf], [-math.inf, math.inf]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["int8", "int8_tensor", "fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("m", [1, 50])
def test_quantized_linear_is_quantize_then_linear(m, format, dtype, device):
    product = ProductCase("float", format, (m, 21, 100), dtype, bias=True).inputs(device)
    for scale in (None, "one"):
        cast = CastCase(format, (m, 100), dtype, scale=scale, smooth=True).inputs(device)
        out = qk.functional.quantized_linear(
            cast["x"], product["w"], product["bias"], format, scale=cast["scale"], smooth=cast["smooth"]
        )
        assert_same_bits(out, qk.linear(qk.quantize(**cast), product["w"], product["bias"]))


@pytest.mark.parametrize("m", [1, 33, 300])
def test_thread_count_changes_no_bit_of_an_int8_product(m):
    inputs = ProductCase("int8", "int8", (m, 515, 1100), values="codes", bias=True).inputs()
    expected = reference.linear(**inputs)
    for threads in (1, 2, 5, 16):
        assert_same_bits(on_threads(qk.linear, threads)(**inputs), expected)


@pytest.mark.parametrize(
    ("x", "w"), [("float", "fp8"), ("float", "nvfp4"), ("float", "int4_zp"), ("int8_group", "int4_zp")]
)
@pytest.mark.parametrize("m", [1, 5, 40])
def test_a_float_product_has_the_same_bits_however_threads_share_it(m, x, w):
    inputs = ProductCase(x, w, (m, 2051, 1100), values="codes", bias=True).inputs()
    expected = on_threads(qk.linear, 1)(**inputs)
    for threads in (2, 2, 5, 16):
        assert_same_bits(on_threads(qk.linear, threads)(**inputs), expected)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("block", [(1, 32), (1, 64), (1, 96), (1, 128), (1, 192), (1, -1), (3, 128)])
def test_one_row_times_4_bit_integers_cancels_nothing(block, zero_point, device):
    """Each kind of block has its own loop. A weight of zero meets a huge x, and must add exactly nothing."""
    format, generator = (
        qk.Format("int4", block, "fp16", zero_point=zero_point),
        torch.Generator().manual_seed(0),
    )
    for k in (64, 70, 134, 384, 576):
        blocks = format.scale_shape(41, k)
        codes = torch.randint(-8, 8, (41, k), generator=generator, dtype=torch.int8)
        zeros = torch.randint(-8, 8, blocks, generator=generator, dtype=torch.int8) * zero_point
        width = k if block[1] == -1 else block[1]
        codes[:, ::3] = zeros[torch.arange(41) // block[0]][:, torch.arange(0, k, 3) // width]
        scale = torch.randn(blocks, generator=generator).half()
        w = qk.QTensor.from_codes(codes, scale, format, zero_point=zeros if zero_point else None)
        x = torch.randn(1, k, generator=generator)
        x[:, ::3] *= 1e8
        check_product(qk.linear(x.to(device), w.to(device)), x, w, tensor_cores=device == "cuda")
