"""nn.Linear with zero points, 16-bit scales, any integer width and rotation, and from a QTensor."""

import copy
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels import Format
from qkernels.nn import Linear
from qkernels.testing.checks import assert_same_bits

from .tiny import mlp, randn, relative_error

STATIC = Format("int8", (-1, -1), "bf16", zero_point=True)
SMOOTH = randn(40).abs() + 0.5
OPTIONS = {
    "int4_zp": {"weight": "int4_zp"},
    "rotated": {"weight": Format("int5", (1, 8), "bf16"), "rotate": 8, "smooth": SMOOTH},
    "groups": {"weight": "int4_group", "input": "int8_group", "rotate": 4},
    "static": {
        "weight": "int4_zp",
        "input": STATIC,
        "rotate": 8,
        "smooth": SMOOTH,
        "input_scale": 0.03,
        "input_zero_point": -5,
    },
}

each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def empty_like(layer, **changes):
    options = {"weight": layer.weight_format, "input": layer.input_format, "rotate": layer.rotate}
    flags = {"smooth": layer.smooth is not None, "static": layer.input_scale is not None}
    return Linear(40, 33, **{**options, **flags, **changes})


def test_the_input_and_weight_are_smoothed_then_rotated(device):
    source, x, options = mlp()[0], randn(5, 40).to(device), OPTIONS["static"]
    layer = Linear.from_float(source, **options).to(device)
    weight = qk.reference.quantize(source.weight.detach(), "int4_zp", smooth=SMOOTH.reciprocal(), rotate=8)
    assert_same_bits(layer.weight, weight)
    q = qk.quantize(x, STATIC, smooth=SMOOTH.to(device), rotate=8, scale=0.03, zero_point=-5)
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            assert_same_bits(layer(x), qk.linear(q, weight.to(device), layer.bias))


@each_option
def test_real_simulated_and_float_layers_agree(options):
    source, x = mlp()[0], randn(5, 40).requires_grad_()
    real, simulated = (Linear.from_float(source, **options, simulate=simulate) for simulate in (False, True))
    assert relative_error(real(x), source(x)) < 0.15
    results = [(layer(x), torch.autograd.grad(layer(x).sum(), x)) for layer in (real, simulated)]
    torch.testing.assert_close(*results)
    with torch.no_grad():
        assert_same_bits(simulated.frozen()(x), results[0][0])
    assert (
        relative_error(*(torch.autograd.grad(m(x).sum(), source.weight)[0] for m in (simulated, source)))
        < 0.05
    )


@pytest.mark.parametrize("name", ["int4_zp", "groups", "static"])
def test_forward_is_one_operator_call(name):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func.namespace)
            return func(*args, **(kwargs or {}))

    layer, x, calls = Linear.from_float(mlp()[0], **OPTIONS[name]), randn(1, 40), []
    with Record():
        layer(x)
    assert calls == ["qkernels"]


@each_option
def test_casting_leaves_16_bit_scales_alone(options):
    layer = Linear.from_float(mlp()[0], **options)
    before = copy.deepcopy(dict(layer.named_buffers()))
    for cast in (layer.half, layer.bfloat16, layer.float, lambda: layer.to("cpu", torch.float16)):
        for name, buffer in cast().named_buffers():
            assert_same_bits(buffer, before[name], name)


@each_option
def test_a_state_dict_or_a_pickle_restores_it(options):
    layer, x, stored = Linear.from_float(mlp()[0], **options), randn(5, 40), io.BytesIO()
    torch.save(layer.state_dict(), stored)
    fresh = empty_like(layer)
    fresh.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    for other in (fresh, copy.deepcopy(layer)):
        assert repr(other) == repr(layer)
        assert_same_bits(other(x), layer(x))


def test_the_state_dict_has_the_formats_parts_and_no_others():
    assert list(Linear(4, 4, weight="int4").state_dict()) == ["bias", "weight_data", "weight_scale"]
    keys = set(Linear(4, 4, False, weight="int4_zp", input=STATIC, static=True, rotate=2).state_dict())
    assert keys == {"weight_data", "weight_scale", "weight_zero_point", "input_scale", "input_zero_point"}


@pytest.mark.parametrize(
    ("stored", "loading", "message"),
    [
        ({"weight": Format("int3")}, {"weight": Format("int6")}, "holds int3.*int6"),
        (
            {"weight": Format("int4", scale="bf16")},
            {"weight": Format("int4", scale="fp16")},
            "bfloat16.*float16",
        ),
        ({"weight": "int4_zp"}, {"weight": "int4_group"}, "weight_zero_point is given"),
        ({"weight": "int4_group"}, {"weight": "int4_zp"}, "weight_zero_point is missing"),
        ({"rotate": 4}, {}, "rotate=4.*rotate=None"),
        ({}, {"rotate": 2}, "rotate=None.*rotate=2"),
    ],
)
def test_codes_that_would_mean_something_else_are_refused(stored, loading, message):
    # With four columns, every one of these pairs has tensors of the same shapes.
    source, layer = (
        Linear.from_float(torch.nn.Linear(4, 2), **{"weight": "int8", **stored}),
        Linear(4, 2, **loading),
    )
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(source.state_dict(), strict=False)
    assert not (layer.weight_data.any() or layer.bias.any())


@each_option
def test_compiles_and_exports(options):
    torch.compiler.reset()
    layer, stored = Linear.from_float(mlp()[0], **options), io.BytesIO()
    program = torch.export.export(layer, (randn(3, 40),), dynamic_shapes=[{0: torch.export.Dim("m")}])
    torch.export.save(program, stored)
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()
    for traced in (loaded, torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)):
        assert_same_bits(traced(randn(17, 40)), layer(randn(17, 40)))


@each_option
def test_from_quantized_shares_the_weight_and_the_bias(options):
    source, x = Linear.from_float(mlp()[0], **options), randn(5, 40)
    rest = {name: value for name, value in options.items() if name != "weight"}
    layer = Linear.from_quantized(source.weight, source.bias, **rest)
    assert layer.bias is source.bias and layer.weight_data.data_ptr() == source.weight_data.data_ptr()
    assert repr(layer) == repr(source)
    assert_same_bits(layer(x), source(x))


def test_from_quantized_takes_one_expert_made_in_inference_mode():
    with torch.inference_mode():
        weight, bias = qk.quantize(randn(2, 3, 39).half(), "nvfp4", batched=True)[1], randn(3)
        layer = Linear.from_quantized(weight, bias)
    x = randn(5, 39).requires_grad_()
    layer(x).sum().backward()
    assert_same_bits(layer.weight, weight)
    assert layer.bias.grad.tolist() == [5, 5, 5]


W = qk.quantize(randn(3, 40), "int8")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Linear(40, 3, rotate=16), ValueError, "rotate is 16.*40 columns"),
        (lambda: Linear(40, 3, rotate=5), ValueError, "rotate is 5.*power of two"),
        (lambda: Linear(40, 3, rotate=True), TypeError, "rotate is True"),
        (lambda: Linear.from_quantized(randn(3, 40)), TypeError, "weight is a Tensor"),
        (lambda: Linear.from_quantized(W[0]), ValueError, r"shape \(40,\)"),
        (lambda: Linear.from_quantized(W, randn(4)), ValueError, r"bias has shape \(4,\)"),
        (lambda: Linear.from_quantized(W, randn(3).to("meta")), ValueError, "on meta"),
        (lambda: Linear.from_quantized(W, None, STATIC, input_scale=1.0), ValueError, "without a zero_point"),
        (lambda: Linear.from_quantized(W, None, STATIC, input_zero_point=0), ValueError, "without a scale"),
        (lambda: Linear.from_quantized(W, input_zero_point=0), ValueError, "input is None"),
        (
            lambda: Linear.from_quantized(W, None, Format("int8", (-1, -1), "fp16"), input_scale=1e6),
            ValueError,
            "finite in fp16",
        ),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call()
