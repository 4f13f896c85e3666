"""qk.reference, which the kernels are held to, against gfloat and against exact rational arithmetic."""

import math
from fractions import Fraction

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch

import qkernels as qk
from qkernels import Format, QTensor, reference
from qkernels.testing.cases import random_bits
from qkernels.testing.checks import assert_same_bits

GFLOAT = {
    name: getattr(gfloat.formats, f"format_info_ocp_{name}")
    for name in ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
}
NF4 = [-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
NF4 += [-0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725]
NF4 += [
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1,
]


def every_value(element):
    """The value of each code."""
    if element in GFLOAT:
        return gfloat.decode_ndarray(GFLOAT[element], np.arange(2 ** GFLOAT[element].k)).tolist()
    if element == "nf4":
        return NF4
    half = 2 ** (Format(element).bits - 1)
    return [*range(half), *range(-half, 0)]


def pack(codes, bits):
    """A row is one little-endian integer, its first code lowest."""
    group = math.lcm(bits, 8) // bits
    size = math.ceil(len(codes) / group) * group * bits // 8
    whole = sum(int(code) << (bits * i) for i, code in enumerate(codes))
    return torch.tensor([list(whole.to_bytes(size, "little"))], dtype=torch.uint8)


def probes(element):
    """Every finite value, every tie, the fp32 on either side of each, and values past both ends."""
    values = torch.tensor(every_value(element), dtype=torch.float64)
    values = values[values.isfinite()].unique()
    beyond = torch.cat([values[[0, -1]] * factor for factor in (1.03, 1.07, 1.25, 2, 1e20)])
    x = torch.cat([values, (values[1:] + values[:-1]) / 2, beyond, torch.tensor([-0.0, 1e-45])]).float()
    return torch.cat([x, x.nextafter(torch.tensor(math.inf)), x.nextafter(torch.tensor(-math.inf))])


def nearest_codes(x, element):
    if element in GFLOAT:
        rounded = gfloat.round_ndarray(GFLOAT[element], x.double().numpy(), sat=True)
        return gfloat.encode_ndarray(GFLOAT[element], rounded).tolist()
    if element == "nf4":  # min() takes the first, and so the lower, of a tie.
        return [min(range(16), key=lambda code: abs(Fraction(NF4[code]) - Fraction(v))) for v in x.tolist()]
    half = 2 ** (Format(element).bits - 1)
    return [min(max(round(v), -half), half - 1) % (2 * half) for v in x.tolist()]


@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_every_code_decodes(element):
    format, values = Format(element), every_value(element)
    data = pack(range(len(values)), format.bits).view(format.data_dtype)
    q = QTensor(data, torch.ones(1, 1), format)
    limit = torch.finfo(torch.float32).max
    expected = torch.tensor([values], dtype=torch.float32).clamp(-limit, limit)
    assert_same_bits(reference.dequantize(q), expected)
    assert_same_bits(q.dequantize(), expected)


@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
def test_every_value_and_tie_encodes(element):
    format, x = Format(element), probes(element)
    codes = nearest_codes(x, element)
    values = torch.tensor(every_value(element), dtype=torch.float32)[codes]
    for implementation in (reference, qk):
        data = implementation.quantize(x[None], format, scale=1.0).data
        assert_same_bits(data.view(torch.uint8), pack(codes, format.bits))
        assert_same_bits(implementation.fake_quantize(x, format, scale=1.0), values)


def floor_log2(value):
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    return exponent if Fraction(2) ** exponent <= value else exponent - 1


def ceil_log2(value):
    return -floor_log2(1 / value)


def exact_exponent(amax, element, rule):
    largest = Fraction(127, 64) if element == "int8" else Fraction(GFLOAT[element].max)
    if rule == "rceil":
        return ceil_log2(amax / largest)
    if rule == "even":
        step = Fraction(2) ** (floor_log2(amax) - GFLOAT[element].tSignificandBits)
        amax = math.floor(amax / step + Fraction(1, 2)) * step
    return (ceil_log2 if rule == "ceil" else floor_log2)(amax) - floor_log2(largest)


E8M0_FORMATS = [
    Format(element, (1, 1), "e8m0", rule)
    for element in [*GFLOAT, "int8"]
    for rule in qk.formats.SCALE_RULES
    if (element, rule) != ("int8", "even")
]


@pytest.mark.parametrize("format", E8M0_FORMATS, ids=lambda format: f"{format.element}-{format.scale_rule}")
def test_e8m0_rules_are_exact(format):
    # Every mantissa at which some rule steps, and its neighbours, in the binades where clamps begin.
    mantissas = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375, 127 / 64], dtype=torch.float64)
    exponents = [-149, -140, *range(-129, -117), -113, -112, -111, -1, 0, 1, 9, 126, 127]
    amax = torch.cat([mantissas * 2.0**exponent for exponent in exponents]).float()
    amax = torch.cat([amax, amax.nextafter(torch.tensor(0.0)), amax.nextafter(torch.tensor(math.inf))])
    amax = torch.cat([amax, torch.tensor([torch.finfo(torch.float32).max])])
    expected = [
        min(max(exact_exponent(Fraction(a), format.element, format.scale_rule), -127), 127) + 127 if a else 0
        for a in amax.tolist()
    ]
    assert reference.quantize(-amax, format).scale[0].tolist() == expected
    assert qk.quantize(-amax, format).scale[0].tolist() == expected


@pytest.mark.parametrize("name", [name for name in qk.FORMATS if name.startswith("mx")])
def test_mx_blocks_match_gfloat(name):
    format = qk.FORMATS[name]
    suffix = "int8" if format.element == "int8" else f"fp{format.bits}_{format.element}"
    info = getattr(gfloat.formats, f"format_info_mx{suffix}")
    x = torch.randn(12, 32, generator=torch.Generator().manual_seed(0)) * 7.0 ** torch.arange(-6, 6)[:, None]
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()]
    assert torch.equal(reference.fake_quantize(x, format).double(), torch.from_numpy(np.stack(expected)))


def test_nvfp4_follows_its_formula():
    x = torch.randn(6, 16, generator=torch.Generator().manual_seed(0)) * 30.0 ** torch.arange(-3, 3)[:, None]

    def rounded(values, element):
        return gfloat.round_ndarray(GFLOAT[element], values.astype(np.float64), sat=True).astype(np.float32)

    amax = np.abs(x.numpy()).max(1, keepdims=True)
    overall = amax.max() / np.float32(448 * 6)
    blocks = rounded(np.clip(amax / np.float32(6) / overall, 2.0**-9, 448), "e4m3")
    q = reference.quantize(x, "nvfp4")
    assert q.global_scale.item() == overall
    assert_same_bits(q.scale.float(), torch.from_numpy(blocks))
    values = rounded(x.numpy() / (blocks * overall), "e2m1") * (blocks * overall)
    assert_same_bits(reference.dequantize(q), torch.from_numpy(values))


@pytest.mark.parametrize("block", [(1, -1), (-1, -1), (-1, 2), (2, 3), (1, 4), (9, 9)])
def test_each_block_is_quantized_on_its_own(block):
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    height, width = (size if size > 0 else whole for size, whole in zip(block, x.shape, strict=True))
    q = reference.quantize(x, Format("int8", block))
    assert q.scale.shape == (math.ceil(5 / height), math.ceil(7 / width))
    for i, j in np.ndindex(*q.scale.shape):
        where = slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
        scale = np.abs(x[where].numpy()).max() / np.float32(127)
        assert q.scale[i, j].item() == scale
        assert q.data[where].tolist() == np.rint(x[where].numpy() / scale).tolist()


def test_int8_product_is_an_integer_sum_then_one_scale():
    generator = torch.Generator().manual_seed(0)
    x, w = (
        QTensor(random_bits((n, 4000), torch.int8, generator), torch.rand(n, 1, generator=generator), "int8")
        for n in (9, 11)
    )
    bias = torch.randn(11, generator=generator)
    sums = x.data.numpy().astype(np.int64) @ w.data.numpy().astype(np.int64).T
    expected = sums.astype(np.float32) * (x.scale.numpy() * w.scale.numpy().T) + bias.numpy()
    assert_same_bits(reference.linear(x, w, bias), torch.from_numpy(expected))
