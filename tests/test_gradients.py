import pytest
import torch

import qkernels as qk
from qkernels import reference
from qkernels.testing.cases import DTYPES, FORMATS, CastCase, ProductCase
from qkernels.testing.checks import ACTIVATIONS, assert_same_bits


def gradients(out, *inputs):
    upstream = torch.linspace(-1, 2, out.numel()).view(out.shape).bfloat16().to(out)
    return [gradient.cpu() for gradient in torch.autograd.grad(out, inputs, upstream)]


@pytest.mark.parametrize("name", FORMATS)
def test_fake_quantize_is_straight_through(name, device):
    x = CastCase(name, (2, 3, 50), torch.bfloat16).inputs(device)["x"].requires_grad_()
    assert_same_bits(gradients(qk.fake_quantize(x, FORMATS[name]), x)[0], gradients(x * 1, x)[0])


@pytest.mark.parametrize(
    ("name", "scale", "values", "expected"),
    [
        ("int8", 1.0, [1, 200], [1, 0]),
        ("int8", 1.0, [127, -128, -130, float("inf")], [1, 1, 0, 0]),
        ("fp8_tensor", 0.5, [224, -224, 250, -250], [1, 1, 0, 0]),
        ("nf4", 2.0, [2, -2, 3], [1, 1, 0]),
        ("mxfp4", 4.0, [24, -24, 32], [1, 1, 0]),
        ("mxint8", 1.0, [1.9, -2, 2.1], [1, 1, 0]),
        ("nvfp4", 1.0, [2688, 1, -4000], [1, 1, 0]),
    ],
)
def test_a_saturated_value_has_no_gradient(name, scale, values, expected, device):
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    qk.fake_quantize(x, name, scale=scale).sum().backward()
    assert x.grad.tolist() == expected


def test_each_block_saturates_at_its_own_scale(device):
    x = torch.full((3, 5), 200.0, device=device, requires_grad=True)
    scale = torch.tensor([[1.0, 2.0], [2.0, 1.0]], device=device)
    qk.fake_quantize(x, qk.Format("int8", (2, 3)), scale=scale).sum().backward()
    assert x.grad.tolist() == [[0, 0, 0, 1, 1], [0, 0, 0, 1, 1], [1, 1, 1, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_linear_gives_x_and_bias_the_gradients_of_its_formula(format, activation, dtype, device):
    inputs = ProductCase("float", format, (6, 9, 41), dtype, bias=True).inputs(device)
    x, w, bias = inputs["x"].view(2, 3, 41).requires_grad_(), inputs["w"], inputs["bias"].requires_grad_()
    product = x.float() @ reference.dequantize(w, torch.float32).T + bias
    # At the kernel's own values, or its rounding could put one on the other side of relu's corner.
    error = (qk.linear(x, w, bias, out_dtype=torch.float32) - product).detach()
    formula = ACTIVATIONS[activation](product + error)
    actual = gradients(qk.linear(x, w, bias, activation=activation), x, bias)
    tolerance = 1e-4 if (dtype, device) == (torch.float32, "cpu") else 0.05
    torch.testing.assert_close(actual, gradients(formula, x, bias), rtol=tolerance, atol=tolerance)


def test_a_quantized_x_still_gives_the_bias_a_gradient(device):
    inputs = ProductCase("int8", "int8", (6, 9, 40), bias=True, activation="relu").inputs(device)
    out = qk.linear(**{**inputs, "bias": inputs["bias"].requires_grad_()})
    out.sum().backward()
    assert_same_bits(inputs["bias"].grad, (out > 0).sum(0).float())


def test_quantized_linear_passes_gradients_through_smoothing_and_rounding(device):
    w = qk.quantize(torch.tensor([[127.0, 2, 3]], device=device), "int8")
    x = torch.tensor([[1.0, 400, 400]], device=device, requires_grad=True)
    smooth = torch.tensor([1.0, 4, 2], device=device)
    for scale, expected in [(None, [127, 0.5, 1.5]), (1.0, [127, 0.5, 0])]:
        out = qk.functional.quantized_linear(x, w, None, "int8", scale=scale, smooth=smooth)
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [expected]


def test_codes_and_scales_are_outside_the_graph():
    q = qk.quantize(torch.ones(2, 32, requires_grad=True), "fp8")
    assert not (q.data.requires_grad or q.scale.requires_grad or q.dequantize().requires_grad)


@pytest.mark.parametrize(
    "write",
    [
        lambda target: qk.fake_quantize(target, "int8", out=target),
        lambda target: qk.rms_norm_quantize(torch.ones(4), torch.ones(4), "int8", residual=target),
    ],
)
def test_autograd_notices_a_write_in_place(write):
    saved = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


FUNCTIONS = [
    lambda x: qk.fake_quantize(x, "int8"),
    lambda x: qk.linear(x, qk.quantize(torch.eye(4), "int8"), activation="silu"),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_vmap_keeps_the_gradient(function):
    x = torch.linspace(-2, 2, 12).view(3, 4).requires_grad_()
    torch.testing.assert_close(gradients(torch.vmap(function)(x), x), gradients(function(x), x))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_forward_mode_is_refused_rather_than_zero(function):
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (torch.ones(4),), (torch.ones(4),))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_second_derivatives(activation):
    x, w = torch.linspace(-2, 2, 8).view(2, 4).requires_grad_(), qk.quantize(torch.ones(3, 4).triu(), "int8")

    def second(out):
        return gradients(torch.autograd.grad(out.square().sum(), x, create_graph=True)[0], x)

    expected = second(ACTIVATIONS[activation](x @ w.dequantize().T))
    torch.testing.assert_close(second(qk.linear(x, w, activation=activation)), expected, rtol=1e-4, atol=1e-4)
