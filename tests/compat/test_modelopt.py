"""The three extensions against ModelOpt's formulas, bit for bit."""

import math

import pytest
import torch

from qkernels.compat import modelopt
from qkernels.extension import native
from qkernels.testing.cases import on_threads
from qkernels.testing.checks import assert_same_bits

from . import formulas
from .kernel_cases import BLOCKS, FAKE, NIBBLES, BlockCase, FakeCase, NibbleCase

ext, fp8, mx = modelopt.cuda_ext, modelopt.cuda_ext_fp8, modelopt.cuda_ext_mx
Types = mx.Types
X, ONE = torch.ones(4, 8), torch.tensor(1.0)


def fake(case, inputs):
    if case.kind == "e4m3":
        return (fp8.fake_e4m3fy if case.axis is None else fp8.fake_e4m3fy_with_axis)(**inputs)
    return (ext.fake_tensor_quant if case.axis is None else ext.fake_tensor_quant_with_axis)(**inputs)


def convert(case, inputs):
    types = {"format": Types[case.type], "scale_format": Types[case.scale_type]}
    return mx.fused_amax_convert(block_size=case.block, **types, **inputs)


WIDE_FAKE = [FakeCase(kind, (5, 9), torch.float64, axis=axis) for kind in (8, "e4m3") for axis in (None, 1)]
EMPTY_FAKE = [
    FakeCase(8, (0, 3)),
    FakeCase(8, (3, 0), axis=0),
    FakeCase("e4m3", (3, 0), axis=1),
    FakeCase(8, ()),
]


@pytest.mark.parametrize("case", FAKE + WIDE_FAKE + EMPTY_FAKE, ids=str)
def test_fake_quantization(case, device):
    inputs, expected = case.inputs(device), case.expected()
    assert_same_bits(on_threads(fake)(case, inputs), expected)
    if case.kind != "e4m3" and case.axis is None:
        assert ext.fake_tensor_quant_(**inputs) is None
        assert_same_bits(inputs["inputs"], expected, "in place")


MORE_NIBBLES = [NibbleCase(kind, blocks, 16, torch.float64) for kind in ("INT4", "NF4") for blocks in (0, 50)]


@pytest.mark.parametrize("case", [*NIBBLES, *MORE_NIBBLES, NibbleCase("INT4", 0, 8)], ids=str)
def test_nibbles(case, device):
    x, scales, data = case.inputs(device).values()
    assert_same_bits(on_threads(getattr(ext, f"{case.kind}_quantize"))(x, scales, case.block), data)
    assert_same_bits(
        on_threads(getattr(ext, f"{case.kind}_dequantize"))(data, scales, case.block), case.expected_values()
    )


EMPTY_BLOCKS = [BlockCase("E2M1", "E8M0", 32, shape) for shape in [(0, 32), (3, 0)]]


@pytest.mark.parametrize("case", BLOCKS + EMPTY_BLOCKS, ids=str)
def test_blocks(case, device):
    assert_same_bits(on_threads(convert)(case, case.inputs(device)), case.expected())


@pytest.mark.parametrize("name", formulas.MAGNITUDES)
def test_every_value_and_tie_of_a_type(name, device):
    values = torch.tensor(formulas.MAGNITUDES[name], dtype=torch.float32)
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[:1]), ties.nextafter(values[-1:])])
    x = torch.cat([x, -x])
    blocks = torch.stack([x, values[-1].expand_as(x)], -1).to(device)  # The largest value makes the scale 1.
    assert_same_bits(
        mx.fused_amax_convert(blocks, 8, Types[name], Types.E8M0)[:, 0], formulas.nearest(x, name)
    )
    x = torch.cat([x, torch.tensor([1e30, -math.inf, math.nan])])
    rounded = torch.tensor([mx.convert_to_exmy(value, Types[name]) for value in x.tolist()])
    assert_same_bits(rounded, formulas.nearest(x, name))


def test_values_written_out(device):
    def tensor(*values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=device)

    assert [member.name for member in Types] == [*formulas.MAGNITUDES, "E8M0"]
    assert [member.value for member in Types] == list(range(10))
    assert mx.convert_to_exmy(3.0, Types.E8M0) == 0
    assert [mx.convert_to_exmy(0.125, Types.E3M0), mx.convert_to_exmy(0.25, Types.E2M1)] == [0.25, 0]
    # The scale rounds up, where the OCP rule would give 6 and 0.5. Inf survives, and its neighbours do not.
    assert mx.fused_amax_convert(tensor(7, 0.5), 32, Types.E2M1, Types.E8M0).tolist() == [8, 0]
    out = mx.fused_amax_convert(tensor(-math.inf, 100, dtype=torch.float16), 32, Types.E2M1, Types.E8M0)
    assert out.tolist() == [-math.inf, 0]
    # A scale that rounds to zero gives zeros, not NaN.
    assert mx.fused_amax_convert(tensor(1e-3, 0), 16, Types.E4M3, Types.E4M3).tolist() == [0, 0]
    assert ext.fake_tensor_quant(tensor(-9, 2.5, 9), tensor(7), 4, narrow_range=False).tolist() == [-8, 2, 7]
    assert ext.INT4_quantize(tensor(-9, 7, 0.5, -1.5), tensor(1), 4).tolist() == [0x0F, 0x97]
    assert ext.NF4_quantize(tensor(math.inf, -2, 0, math.nan), tensor(2), 4).tolist() == [0xF0, 0x70]


def test_the_older_fp8_functions(device):
    x = torch.cat([torch.linspace(-500, 500, 57), torch.tensor([math.nan, math.inf, 1e-3])]).view(3, 2, 10)
    assert_same_bits(fp8.fake_e4m3fy(x.to(device)), formulas.nearest(x, "E4M3"))
    amax = torch.tensor([300.0, 2**-30, 17])
    for runs in (amax, amax[:1], amax.repeat(4)):
        expected = formulas.fake_e4m3(x.view(len(runs), -1), runs, 0, -1, zero_threshold=20).view(x.shape)
        assert_same_bits(fp8.fused_fake_e4m3fy(x.to(device), runs.to(device), 20), expected)


def test_strides_are_honoured(device):
    def strided(value):
        return torch.stack([value, value], -1)[..., 0] if isinstance(value, torch.Tensor) else value

    case = FakeCase(8, (5, 12), axis=1)
    assert_same_bits(fake(case, {k: strided(v) for k, v in case.inputs(device).items()}), case.expected())
    case = BlockCase("E2M1", "E4M3", 16, (5, 40), overall="rows")
    assert_same_bits(convert(case, {k: strided(v) for k, v in case.inputs(device).items()}), case.expected())
    case = NibbleCase("INT4", 6, 8)
    x, scales, data = map(strided, case.inputs(device).values())
    assert_same_bits(ext.INT4_quantize(x, scales, 8), data)
    assert_same_bits(ext.INT4_dequantize(data, scales, 8), case.expected_values())
    case = FakeCase(8, (5, 12))
    x = strided(case.inputs(device)["inputs"])
    ext.fake_tensor_quant_(x, case.inputs(device)["amax"])
    assert_same_bits(x, case.expected())


def test_in_place_on_a_parameter_with_an_amax_inside_it(device):
    weight = torch.nn.Parameter(torch.linspace(1.1, -1, 50_000, device=device))
    expected = formulas.fake_int(weight.detach().cpu(), weight[0].detach().cpu(), num_bits=3)
    ext.fake_tensor_quant_(weight, weight[0], 3)
    assert_same_bits(weight, expected)
    assert weight._version > 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ext.fake_tensor_quant(X.int(), ONE), TypeError, "inputs is torch.int32"),
        (lambda: ext.fake_tensor_quant(X, 1.0), TypeError, "amax is a float"),
        (lambda: ext.fake_tensor_quant(X, torch.ones(4)), ValueError, r"amax has shape \(4,\)"),
        (lambda: ext.fake_tensor_quant(X, -ONE), ValueError, "amax holds a negative"),
        (lambda: ext.fake_tensor_quant(-X.half(), ONE, unsigned=True), ValueError, "inputs holds a negative"),
        (lambda: ext.fake_tensor_quant(X, ONE, 1), ValueError, "num_bits is 1"),
        (lambda: ext.fake_tensor_quant(X, ONE, 33), ValueError, "num_bits is 33"),
        (lambda: ext.fake_tensor_quant(X, ONE.to("meta")), ValueError, "cpu and meta"),
        (lambda: ext.fake_tensor_quant_with_axis(X, torch.ones(4), 1), ValueError, r"\(4,\).* 8"),
        (lambda: ext.fake_tensor_quant_with_axis(X, torch.ones(4), -3), ValueError, "axis is -3"),
        (lambda: fp8.fake_e4m3fy(X, torch.ones(4)), ValueError, r"amax has shape \(4,\)"),
        (lambda: fp8.fake_e4m3fy_with_axis(X, ONE, 2), ValueError, "axis is 2"),
        (lambda: fp8.fused_fake_e4m3fy(X, torch.ones(3), 0.0), ValueError, r"\(3,\).* 32"),
        (lambda: ext.INT4_quantize(X, torch.ones(4).half(), 8), TypeError, "scales is torch.float16"),
        (lambda: ext.INT4_quantize(X, torch.ones(3), 8), ValueError, r"scales has shape \(3,\).* 4"),
        (lambda: ext.INT4_quantize(X.double(), torch.ones(3).double(), 8), ValueError, "scales has shape"),
        (lambda: ext.NF4_quantize(X, torch.ones(32), 1), ValueError, "block_size is 1"),
        (lambda: ext.NF4_quantize(X, torch.ones(5), 6), ValueError, "block_size is 6.* 32"),
        (lambda: ext.NF4_dequantize(X, torch.ones(8), 8), TypeError, "torch.float32"),
        (lambda: ext.INT4_dequantize(X.byte(), torch.ones(4), 0), ValueError, "block_size is 0"),
        (lambda: mx.fused_amax_convert(X, 64, Types.E2M1, Types.E8M0), ValueError, "block_size is 64"),
        (lambda: mx.fused_amax_convert(X.double(), 8, Types.E2M1, Types.E8M0), TypeError, "float64"),
        (lambda: mx.fused_amax_convert(X, 8, "E2M1", Types.E8M0), TypeError, "format is 'E2M1'"),
        (lambda: mx.fused_amax_convert(X, 8, Types.E8M0, Types.E8M0), ValueError, "format is E8M0"),
        (lambda: mx.fused_amax_convert(X, 8, Types.E2M1, 10), ValueError, "scale_format is 10"),
        (lambda: mx.fused_amax_convert(X, 8, Types.E2M1, Types.E4M3, X[0]), ValueError, r"\(8,\).* 4"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


GETTERS = [modelopt.get_cuda_ext, modelopt.get_cuda_ext_fp8, modelopt.get_cuda_ext_mx]


def test_getters(capsys):
    assert (
        [getter() for getter in GETTERS]
        == [getter(raise_if_failed=True) for getter in GETTERS]
        == [ext, fp8, mx]
    )
    assert not hasattr(modelopt, "cuda_ext_ggml")
    modelopt.precompile()
    assert capsys.readouterr().out.splitlines() == [repr(ext), repr(fp8), repr(mx)]


@pytest.mark.parametrize("getter", GETTERS)
def test_getters_when_the_kernels_failed_to_load(getter, monkeypatch):
    monkeypatch.setattr(native, "module", None)
    monkeypatch.setattr(native, "_error", "the cause")
    with pytest.warns(UserWarning, match="the cause"):
        assert getter() is None
    with pytest.raises(ImportError, match="the cause"):
        getter(raise_if_failed=True)
    with pytest.raises(ImportError, match="the cause"):
        modelopt.install()
