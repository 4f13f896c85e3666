"""Inputs that quantization libraries are known to get wrong, with the right values written out."""

import math

import pytest
import torch

import qkernels as qk
from qkernels import Format, QTensor, reference
from qkernels.testing.cases import DTYPES, FORMATS, CastCase, ProductCase
from qkernels.testing.checks import assert_same_bits, check_product

FLOAT_MAX = torch.finfo(torch.float32).max


@pytest.fixture
def tensor(device):
    return lambda values, dtype=torch.float32: torch.tensor(values, dtype=dtype, device=device)


def codes(q):
    return q.data.float().tolist()


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zero(name, tensor):
    for x in (tensor([[0, 0], [1, -2]]), tensor([[0, 0]])):
        q = qk.quantize(x, FORMATS[name])
        assert q.dequantize()[0].tolist() == [0, 0]
        assert q.data.float().isfinite().all() and q.scale.float().isfinite().all()


def test_tiny_rows_are_not_erased(tensor):
    assert codes(qk.quantize(tensor([2**-20, 0], torch.float16), "fp8")) == [448, 0]
    assert codes(qk.quantize(tensor([1e-9, 0]), "int8")) == [127, 0]
    assert codes(qk.quantize(tensor([1e-38, 0]), "fp8")) == [448, 0]
    assert qk.fake_quantize(tensor([1e-38, 0]), "fp8").tolist() == pytest.approx([1e-38, 0], rel=1e-3, abs=0)


@pytest.mark.parametrize("name", qk.FORMATS)
def test_the_largest_input_stays_finite_unless_its_scale_overflows(name, tensor):
    for dtype in DTYPES:
        largest = torch.finfo(dtype).max
        result = qk.fake_quantize(tensor([largest], dtype), name).item()
        if qk.FORMATS[name].scale == "fp16" and dtype != torch.float16:
            assert math.isnan(result)
        else:
            assert 0.74 * largest <= result <= largest


def test_the_largest_input_survives_int8(tensor):
    assert qk.fake_quantize(tensor([65504], torch.float16), "int8").item() == 65504
    assert qk.quantize(tensor([FLOAT_MAX]), "int8").dequantize().item() == FLOAT_MAX


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("fp8", 465, 448), ("fp8_e5m2", 61440, 57344), ("int8", 1e20, 127), ("int8", -math.inf, -128)],
)
def test_casts_saturate(name, value, expected, tensor):
    assert codes(qk.quantize(tensor([value]), name, scale=1.0)) == [expected]


@pytest.mark.parametrize("broken", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_spoil_their_own_block(broken, tensor):
    x = tensor([[broken, 1], [1, -2]])
    for name in ("int8", "fp8", "nf4", "mxfp4", "mxfp8_e5m2"):
        q = qk.quantize(x, name)
        assert q.dequantize()[0].isnan().all() and not q.data[0].view(torch.uint8).any()
        assert_same_bits(q.dequantize()[1], qk.fake_quantize(x[1], name))
    assert qk.quantize(x, "mxfp8").scale[0].item() == 255
    for name in ("int8_tensor", "nvfp4"):
        assert qk.fake_quantize(x, name).isnan().all()


def test_a_given_scale_never_hides_nan(tensor):
    x = tensor([[math.nan, 1], [2, 3]])
    in_place, whole_block = x, tensor([[math.nan, math.nan], [2, 3]])
    for name, stored in [
        ("fp8", in_place),
        ("mxfp8", in_place),
        ("int8", whole_block),
        ("mxfp4", whole_block),
    ]:
        assert_same_bits(qk.fake_quantize(x, name, scale=1.0), in_place)
        assert_same_bits(qk.quantize(x, name, scale=1.0).dequantize(), stored)


@pytest.mark.parametrize("entry", [0, -1, math.inf, math.nan])
def test_a_meaningless_scale_entry_makes_its_block_nan(entry, tensor):
    out = qk.fake_quantize(tensor([[1, 2], [3, 4]]), "int8", scale=tensor([entry, 1]))
    assert_same_bits(out, tensor([[math.nan, math.nan], [3, 4]]))


def test_ties_go_to_even(tensor):
    assert codes(qk.quantize(tensor([0.49999997, 0.5, 1.5, -2.5]), "int8", scale=1.0)) == [0, 0, 2, -2]
    assert qk.fake_quantize(tensor([0.25, 0.75, 2.5, 5]), Format("e2m1"), scale=1.0).tolist() == [0, 1, 2, 4]


def test_only_float_elements_keep_the_sign_of_zero(tensor):
    x = tensor([-0.0, -1e-9, 1])
    for name, signed in [("fp8", True), ("mxfp4", True), ("int8", False), ("int4", False), ("nf4", False)]:
        assert qk.fake_quantize(x, name).signbit().tolist() == [signed, signed, False]


def test_rounding_happens_once(tensor):
    assert codes(qk.quantize(tensor([1.0625 + 2**-20]), "fp8", scale=1.0)) == [1.125]
    with pytest.raises(TypeError, match="float64"):
        qk.quantize(tensor([1.0], torch.float64), "fp8")


def test_e8m0_byte_zero_is_a_scale(tensor):
    x = tensor([2**-120, 2**-127])
    q = qk.quantize(x, "mxfp8")
    assert (q.scale.item(), codes(q)) == (0, [128, 1])
    assert_same_bits(q.dequantize(), x)


def test_exponents_do_not_come_from_a_rounded_logarithm(tensor):
    q = qk.quantize(tensor([7.9999995]), "mxfp4")
    assert (q.scale.item(), q.dequantize().item()) == (127, 6)


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [("floor", [0, 0, 0, 0]), ("even", [0, 0, 0, 1]), ("rceil", [0, 0, 1, 1]), ("ceil", [0, 1, 1, 1])],
)
def test_where_the_e8m0_rules_part(rule, exponents, tensor):
    q = qk.quantize(tensor([4, 5, 6.5, 7]), Format("e2m1", (1, 1), "e8m0", rule))
    assert (q.scale[0].int() - 127).tolist() == exponents


def test_nvfp4_block_scales_may_be_subnormal(tensor):
    x = tensor([[2688], [6 * 2**-9]])
    q = qk.quantize(x, "nvfp4")
    assert q.scale.float().tolist() == [[448], [2**-9]]
    assert_same_bits(q.dequantize(), x)


def test_stored_layouts(tensor):
    q = qk.quantize(tensor([[1344, -112, 224]]), "nvfp4")
    assert (q.global_scale.item(), q.scale.float().item()) == (0.5, 448)  # Both multiply.
    assert q.data.tolist() == [[0x97, 0x02]]  # The even element is low.
    assert qk.quantize(tensor([-1, 7, -8]), "int4", scale=1.0).data.tolist() == [0x7F, 0x08]
    assert qk.quantize(tensor([-1, 0, 1]), "nf4").data.tolist() == [0x70, 0x0F]
    six = qk.quantize(tensor([0.125, 0.25, 0.375, -7.5, 1]), "mxfp6_e2m3").data
    assert six.tolist() == [0b10_000001, 0b0011_0000, 0b111111_00, 0b001000, 0, 0]
    assert codes(qk.quantize(tensor([1, -0.5]), "mxint8")) == [64, -32]


def test_the_epilogue_scales_in_fp32(tensor):
    x, w = (qk.quantize(tensor([[value] * 64], torch.float16), "int8") for value in (16, 2**-6))
    assert_same_bits(qk.linear(x, w), tensor([[16]], torch.float16))


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize(("a", "b", "k"), [(127, 127, 32), (-128, 127, 64), (-128, -128, 131_071)])
def test_int8_sums_never_saturate(a, b, k, m, device):
    def filled(rows, code):
        return QTensor(torch.full((rows, k), code, dtype=torch.int8), torch.ones(rows, 1), "int8").to(device)

    assert (qk.linear(filled(m, a), filled(3, b)) == a * b * k).all()


def test_an_int8_sum_that_could_wrap_is_refused(device):
    q = QTensor(torch.full((1, 131_072), -128, dtype=torch.int8), torch.ones(1, 1), "int8").to(device)
    with pytest.raises(ValueError, match="131072"):
        qk.linear(q, q)


@pytest.mark.parametrize("name", ["int8", "fp8", "mxfp4", "nvfp4"])
def test_empty_products(name, device, tensor):
    def ones(*shape):
        return qk.quantize(torch.ones(shape, device=device), name)

    assert qk.linear(ones(0, 8), ones(5, 8)).shape == (0, 5)
    assert qk.linear(ones(2, 0), ones(3, 0), tensor([1, 2, 3])).tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_odd_sizes(name, device):
    x, w = (qk.quantize(torch.ones(rows, 3, device=device), name) for rows in (1, 5))
    assert qk.linear(x, w)[0].tolist() == pytest.approx([3] * 5, rel=1e-6)


def test_a_tail_has_its_own_scale(tensor):
    x = tensor([[4] * 32 + [2**-10], [2**20] * 32 + [1]])
    q = qk.quantize(x, "mxfp4")
    assert q.scale.tolist() == [[127, 115], [145, 125]] and q.data.shape == (2, 17)
    assert_same_bits(q.dequantize(), x)


def views(x):
    """Tensors equal to x that are laid out otherwise."""
    yield x.mT.contiguous().mT if x.dim() > 1 else x
    yield torch.stack([x, x], -1)[..., 0]
    yield torch.cat([x, x], -1)[..., : x.shape[-1]]
    yield torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
    if x.dtype in DTYPES:
        yield torch._neg_view(-x)


@pytest.mark.parametrize("name", ["int8", "fp8_block", "nf4", "mxfp6", "nvfp4"])
def test_strides_and_offsets_of_casts(name, device):
    inputs = CastCase(name, (5, 70), torch.float16, scale="each", smooth=True).inputs(device)
    expected = qk.quantize(**inputs)
    for argument in ("x", "scale", "smooth"):
        for view in views(inputs[argument]):
            assert_same_bits(qk.quantize(**{**inputs, argument: view}), expected)
    x = inputs["x"]
    for view in (x[:1].expand(5, 70), x[:, :1].expand(5, 70)):
        assert_same_bits(qk.fake_quantize(view, name), reference.fake_quantize(view.cpu(), name))
    for out in list(views(torch.zeros_like(x)))[:4]:
        qk.fake_quantize(x, name, out=out)
        assert_same_bits(out, reference.fake_quantize(x.cpu(), name))


@pytest.mark.parametrize(("x", "w"), [("int8", "int8"), ("float", "mxfp4"), ("fp8_group", "nvfp4")])
def test_strides_and_offsets_of_products(x, w, device):
    def variants(value):
        if not isinstance(value, QTensor):
            return views(value)
        more = {"shape": value.shape, "global_scale": value.global_scale}
        pairs = zip(views(value.data), views(value.scale), strict=False)
        return (QTensor(data, scale, value.format, **more) for data, scale in pairs)

    case = ProductCase(x, w, (5, 6, 160), bias=True)
    inputs = case.inputs(device)
    expected = qk.linear(**inputs)
    for argument in ("x", "w", "bias"):
        for variant in variants(inputs[argument]):
            out = qk.linear(**{**inputs, argument: variant})
            if device == "cpu":
                assert_same_bits(out, expected)
            else:  # Alignment may choose another kernel, which sums floats in another order.
                check_product(out, **case.inputs(), tensor_cores=True)


def test_scales_factors_and_bias_may_be_expanded(tensor):
    x, half = tensor([[1, 2], [3, -4], [5, 6]]), tensor([0.5])
    q = qk.quantize(x, "int8", scale=half.expand(3, 1), smooth=half.expand(2))
    assert codes(q) == [[4, 8], [12, -16], [20, 24]]
    w = QTensor(q.data, half.expand(3, 1), "int8")
    assert w.dequantize().tolist() == [[2, 4], [6, -8], [10, 12]]
    for operand in (w, w.dequantize()):
        assert qk.linear(operand, w, half.expand(3))[0].tolist() == [20.5, -19.5, 68.5]


@pytest.mark.parametrize("quantize", [qk.quantize, reference.quantize])
def test_a_given_number_is_fp32_whatever_torchs_default_dtype(quantize):
    x = torch.ones(1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert quantize(x, "int8", scale=1 + 2**-20).scale.item() == 1 + 2**-20
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("shift", [-3, 3])
def test_out_may_overlap_the_input(shift, device):
    buffer = CastCase("mxfp8", (4000,)).inputs(device)["x"]
    x, out = buffer[3:-3], buffer.as_strided((3994,), (1,), 3 + shift)
    expected = reference.fake_quantize(x.cpu(), "mxfp8")
    assert_same_bits(qk.fake_quantize(x, "mxfp8", out=out), expected)


def test_many_rows(device):
    x = torch.arange(1, 65_538.0, device=device)[:, None].expand(-1, 4).contiguous()
    q = qk.quantize(x, "int8")
    assert (q.data == 127).all()
    out = qk.linear(q, qk.quantize(torch.ones(2, 4, device=device), "int8"))
    torch.testing.assert_close(out, 4 * x[:, :2])


@pytest.mark.slow
def test_the_last_block_past_two_to_the_31(tmp_path):
    # A sparse file stands in for 4 GiB of zeros, so that only the 1 GiB of codes needs real memory.
    count = 2**31 + 32
    with open(tmp_path / "zeros", "wb") as file:
        file.truncate(2 * count)
    x = torch.from_file(str(tmp_path / "zeros"), shared=False, size=count, dtype=torch.bfloat16)
    x[-32:] = torch.arange(32)
    q, last = qk.quantize(x, "mxfp4"), reference.quantize(x[-32:], "mxfp4")
    assert_same_bits(q.data[-16:], last.data)
    assert q.scale[0, -2:].tolist() == [0, last.scale.item()]
    assert q.data[:16].tolist() == [0] * 16
