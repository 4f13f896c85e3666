"""Zero points, 16-bit scales, rotations and batches, on values worked out by hand or by outside rules.

Each test runs the reference and the kernels, so that neither is only ever compared with the other.
"""

import math
import struct
from fractions import Fraction

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch

import qkernels as qk
from qkernels import Format, QTensor, reference
from qkernels.testing.checks import assert_same_bits

pytestmark = pytest.mark.parametrize("library", [reference, qk], ids=["reference", "kernels"])

NAN, INF = math.nan, math.inf


def values(library, q):
    return reference.dequantize(q) if library is reference else q.dequantize()


def int8(rows):
    return torch.tensor(rows, dtype=torch.int8)


@pytest.mark.parametrize(
    ("bits", "codes", "data"),
    [
        (2, [1, -2, -1, 0, 1], [0b00_11_10_01, 0b01]),
        (3, [1, 2, 3, -4, -3, -2, -1, 0], [0b11_010_001, 0b0_101_100_0, 0b000_111_11]),
        (5, [-1, 2], [0b010_11111, 0, 0, 0, 0]),
        (6, [-32, 1, 31], [0b01_100000, 0b1111_0000, 0b01]),
        (7, [63, -63], [0b1_0111111, 0b100000, 0, 0, 0, 0, 0]),
    ],
)
def test_a_row_is_a_little_endian_bit_stream(library, bits, codes, data):
    q = library.quantize(torch.tensor([codes]).float(), Format(f"int{bits}"), scale=1.0)
    assert q.data.tolist() == [data] and values(library, q).tolist() == [codes]


@pytest.mark.parametrize(
    ("row", "scale", "zero_point", "codes"),
    [
        ([-1.5, 0, 2, 6], 0.5, -5, [-8, -5, -1, 7]),
        ([30, 20, 3, 5], 2, -8, [7, 2, -6, -6]),  # The range always reaches zero, and ties go to even.
        ([-30, -20, -3, -1], 2, 7, [-8, -3, 5, 7]),
        ([-2.5, 12.5, 0.5, 1.5], 1, -6, [-8, 6, -6, -4]),
        ([-3.5, 11.5, 0, 0], 1, -4, [-8, 7, -4, -4]),  # Both ends round outwards, so one saturates.
        ([-1.5, 13.5, 0.5, 1.5], 1, -6, [-8, 7, -6, -4]),
        ([-3, 12, 0.5, 1.5], 1, -5, [-8, 7, -5, -3]),  # Rounding comes before an odd zero point is added.
        ([0, -0.0, 0, 0], 1, -8, [-8, -8, -8, -8]),
        ([1, NAN, -1, 0], NAN, 0, [0, 0, 0, 0]),
        ([1, -INF, -1, 0], NAN, 0, [0, 0, 0, 0]),
        ([15 * 65520, 0, 0, 0], NAN, 0, [0, 0, 0, 0]),
        ([15 * 2.0**-26, 0, 2.0**-24, 0], 2.0**-24, -8, [-4, -8, -7, -8]),
    ],
)
def test_int4_with_a_zero_point(library, row, scale, zero_point, codes):
    x = torch.tensor([row], dtype=torch.float32)
    q = library.quantize(x, "int4_zp")
    assert_same_bits(q.scale, torch.tensor([[scale]], dtype=torch.float16))
    assert (q.zero_point.tolist(), q.codes().tolist()) == ([[zero_point]], [codes])
    expected = torch.tensor([[float(code - zero_point) * scale for code in codes]])
    assert_same_bits(values(library, q), expected)
    assert_same_bits(library.fake_quantize(x, "int4_zp"), expected)


def test_a_range_wider_than_fp32_has_a_scale(library):
    q = library.quantize(torch.tensor([[-1.0, 2.0]]) * 1.5 * 2.0**126, Format("int2", zero_point=True))
    assert (q.scale.item(), q.zero_point.item(), q.codes().tolist()) == (1.5 * 2.0**126, -1, [[-2, 1]])


def test_a_given_zero_point(library):
    x, given = torch.tensor([[-INF, -1, 0, 0.75, 9], [1, NAN, 0, 0, 0]]), {"scale": 0.5, "zero_point": 3}
    q = library.quantize(x, "int4_zp", **given)
    assert q.codes().tolist() == [[-8, 1, 3, 5, 7], [0] * 5] and q.zero_point.tolist() == [[3], [3]]
    assert_same_bits(q.scale, torch.tensor([[0.5], [NAN]]).half())
    expected = torch.tensor([[-5.5, -1, 0, 1, 2], [1, NAN, 0, 0, 0]])
    assert_same_bits(library.fake_quantize(x, "int4_zp", **given), expected)


@pytest.mark.parametrize("bits", range(2, 9))
def test_zero_points_follow_exact_arithmetic(library, bits):
    def fp32(value):  # fp64 has over twice the digits, so passing through it changes no quotient.
        return Fraction(float(np.float32(float(value))))

    x = torch.randn(9, 12, generator=torch.Generator().manual_seed(bits)) + torch.arange(-4, 5)[:, None] / 2
    q = library.quantize(x, Format(f"int{bits}", scale="fp16", zero_point=True))
    least, most = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    for index, row in enumerate(x.tolist()):
        low, high = Fraction(min(*row, 0)), Fraction(max(*row, 0))
        scale = Fraction(float(np.float16(float(fp32(fp32(high / 2 - low / 2) / Fraction(most - least, 2))))))
        zero = min(max(least - round(fp32(low / scale)), least), most)
        codes = [min(max(round(fp32(Fraction(v) / scale)) + zero, least), most) for v in row]
        assert (q.scale[index].item(), q.zero_point[index].item()) == (scale, zero)
        assert q.codes()[index].tolist() == codes


@pytest.mark.parametrize(("type", "name"), [("fp16", "binary16"), ("bf16", "bfloat16")])
def test_16_bit_scales_round_as_in_gfloat(library, type, name):
    info = getattr(gfloat.formats, f"format_info_{name}")
    finite = gfloat.decode_ndarray(info, np.arange(2**15))
    finite = finite[np.isfinite(finite)]
    ties = ((finite + np.append(finite[1:], 2 * finite[-1] - finite[-2])) / 2).astype(np.float32)
    given = np.concatenate([(ties.view(np.int32) + ulps).view(np.float32) for ulps in (-1, 0, 1)])
    rounded = gfloat.round_ndarray(info, given.astype(np.float64))
    expected = np.where(np.isinf(rounded), np.nan, np.maximum(rounded, info.smallest_subnormal))
    scale = torch.from_numpy(given)[None]
    q = library.quantize(torch.zeros_like(scale), Format("int8", (1, 1), type), scale=scale)
    assert_same_bits(q.scale.double(), torch.from_numpy(expected)[None])


def test_codes_are_made_with_the_rounded_scale(library):
    # The scale is 1 + 2^-9 in fp32, under which the second value is 100.3. In bf16 it is 1.
    q = library.quantize(torch.tensor([[127 * (1 + 2.0**-9), 100.51]]), Format("int8", scale="bf16"))
    assert q.scale.item() == 1 and q.data.tolist() == [[127, 101]]


@pytest.mark.parametrize("d", [0.37, -0.37, 0.0, 6e-8])
def test_gguf_blocks_keep_their_values(library, d):
    # Q8_0 is d × q. Q4_0 is d × (nibble − 8), with elements 0 to 15 in the low nibbles and the rest above.
    (d,) = struct.unpack("<e", struct.pack("<e", d))
    scale, payload = torch.tensor([[d]]).half(), bytes((73 * index + 128) % 256 for index in range(32))
    nibbles = [byte & 15 for byte in payload[:16]] + [byte >> 4 for byte in payload[:16]]
    blocks = {"int8_group": struct.unpack("32b", payload), "int4_group": [nibble - 8 for nibble in nibbles]}
    for name, codes in blocks.items():
        q, expected = QTensor.from_codes(int8([codes]), scale, name), [d * code for code in codes]
        assert_same_bits(values(library, q), torch.tensor([expected]))
        assert library.linear(torch.eye(32), q)[:, 0].tolist() == expected


@pytest.mark.parametrize("size", [2**power for power in range(9)])
def test_hadamard_is_sylvesters_matrix(library, size):
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # Small integers, so that every sum is exact in any order.
    x = torch.cat([torch.eye(2 * size), (torch.arange(2.0 * size) ** 2 % 23)[None]])
    sums = (x.numpy() @ np.kron(np.eye(2), matrix)).astype(np.float32)
    assert library.hadamard(x, size).tolist() == (sums * np.float32(size**-0.5)).tolist()


def test_butterflies_start_with_neighbours(library):
    # (2^24 + 1) + (-2^24 + 1) loses the first 1. With the wide stride first it would lose neither.
    assert library.hadamard(torch.tensor([2.0**24, 1, -(2.0**24), 1]), 4)[0] == 0.5


def test_a_rotation_follows_smoothing_and_stays_in_fp32(library):
    x, smooth = torch.tensor([[512, 3, 0, 0]], dtype=torch.bfloat16), torch.tensor([2.0, 3, 1, 1])
    q = library.quantize(x, "int8", smooth=smooth, rotate=4)
    assert q.scale.item() == np.float32(128.5) / np.float32(127) and q.data.tolist() == [[127, 126] * 2]


def test_each_matrix_of_a_batch_has_its_own_scales(library):
    x = torch.tensor([[[127.0], [1]], [[508], [-12]]])
    q = library.quantize(x, "int8_tensor", batched=True)
    assert q.scale.tolist() == [[[1]], [[4]]] and q.data.tolist() == [[[127], [1]], [[127], [-3]]]
    assert torch.equal(values(library, q), x)
    x = torch.tensor([2688.0, 1344]).view(2, 1, 1)
    assert library.quantize(x, "nvfp4", batched=True).global_scale.tolist() == [1, 0.5]


def test_embedding(library):
    parts = {"scale": torch.tensor([[0.5], [-2]]), "zero_point": int8([[1], [-100]])}
    w = QTensor.from_codes(int8([[1, 3], [0, -4], [2, -1]]), format="int3:2:-1:fp32:floor:zp", **parts)
    rows = library.embedding(torch.tensor([[2, 1], [0, 2]]), w)
    assert rows.tolist() == [[[-204, -198], [-0.5, -2.5]], [[0, 1], [-204, -198]]]


def test_zero_points_count_in_an_int8_product(library):
    q = QTensor(
        int8([[127, -128]]), torch.ones(1, 1), Format("int8", zero_point=True), zero_point=int8([[-128]])
    )
    assert library.linear(q, q).item() == 255**2


def test_grouped_linear(library):
    codes, scale = int8([[[1, 2]], [[9, 9]], [[3, -1]]]), torch.tensor([1, 1, 0.5]).view(3, 1, 1)
    x, bias = torch.tensor([[1.0, 1], [2, 0], [4, 2], [7, 7]]), torch.tensor([[10.0], [20], [30]])
    offsets = torch.tensor([1, 1, 3], dtype=torch.int32)
    out = library.grouped_linear(x, QTensor.from_codes(codes, scale, "int8"), offsets, bias)
    assert out.tolist() == [[13], [33], [35], [0]]
