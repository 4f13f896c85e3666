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


@pytest.mark.parametrize(
    ("format", "scale", "zero_point", "values", "expected"),
    [
        ("int4_zp", 1.0, -8, [0, 15, -0.5, 15.5], [1, 1, 0, 0]),
        ("int4_zp", 0.5, 3, [-5.5, 2, -6, 2.5], [1, 1, 0, 0]),
        # The scales that are stored are 1, 1 + 2^-7 and 2^-24.
        (qk.Format("int2", scale="bf16"), 1.003, None, [1, 1.002], [1, 0]),
        (qk.Format("int2", scale="bf16"), 1.005, None, [1.007, 1.008], [1, 0]),
        ("int8_group", 1e-10, None, [7e-6, 8e-6], [1, 0]),
    ],
)
def test_saturation_is_by_the_stored_scale_and_zero_point(
    format, scale, zero_point, values, expected, device
):
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    qk.fake_quantize(x, format, scale=scale, zero_point=zero_point).sum().backward()
    assert x.grad.tolist() == expected


def test_each_block_saturates_at_its_own_zero_point(device):
    x = torch.full((2, 3), 10.0, device=device, requires_grad=True)
    format, zero_point = qk.Format("int4", (1, 2), zero_point=True), torch.tensor([[-3, 0], [0, -8]]).char()
    qk.fake_quantize(x, format, scale=1.0, zero_point=zero_point.to(device)).sum().backward()
    assert x.grad.tolist() == [[1, 1, 0], [0, 0, 1]]


def sylvester(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return matrix / size**0.5


def test_hadamard_has_the_gradient_of_its_matrix(device):
    x = torch.linspace(-2, 2, 48, device=device).view(3, 16).requires_grad_()
    formula = x @ torch.block_diag(*[sylvester(8)] * 2).to(device)
    torch.testing.assert_close(gradients(qk.hadamard(x, 8), x), gradients(formula, x))


@pytest.mark.parametrize("given", [None, {}, {"scale": 0.2, "zero_point": 3}], ids=str)
def test_quantized_linear_passes_gradients_through_rotation(given):
    x = torch.randn(5, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    w, smooth = qk.quantize(x.detach()[:3], "int4_zp"), torch.linspace(0.5, 2, 16)
    rotated = (x / smooth) @ sylvester(16)
    formula = (rotated if given is None else qk.fake_quantize(rotated, "int4_zp", **given)) @ w.dequantize().T
    format = None if given is None else "int4_zp"
    out = qk.functional.quantized_linear(x, w, None, format, smooth=smooth, rotate=16, **given or {})
    torch.testing.assert_close((out, gradients(out, x)), (formula, gradients(formula, x)))


def grouped_formula(x, w, bias, activation):
    """For the offsets 2, 2 and 6, of 7 rows."""
    experts, values = torch.tensor([0, 0, 2, 2, 2, 2], device=x.device), w.dequantize()
    y = ACTIVATIONS[activation](torch.einsum("mk,mnk->mn", x[:6], values[experts]) + bias[experts])
    return torch.nn.functional.pad(y, (0, 0, 0, 1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("format", "batched"), [("int4_zp", True), ("int4_zp", False), ("nvfp4", True)])
def test_grouped_linear_has_the_gradients_of_its_formula(format, batched, activation, device):
    generator = torch.Generator().manual_seed(0)
    x, w, bias = (
        torch.randn(shape, generator=generator).to(device) for shape in [(7, 19), (3, 5, 19), (3, 5)]
    )
    x, w, bias = x.requires_grad_(), qk.quantize(w, format, batched=batched), bias.requires_grad_()
    offsets, tolerance = torch.tensor([2, 2, 6], device=device).int(), 1e-4 if device == "cpu" else 0.1

    def first_and_second(out):
        first = torch.autograd.grad(out.square().sum() / 100, (x, bias), create_graph=True)
        return first, gradients(first[0], x, bias)

    actual = first_and_second(qk.grouped_linear(x, w, offsets, bias, activation=activation))
    expected = first_and_second(grouped_formula(x, w, bias, activation))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)

    q = qk.quantize(x, "int8")
    actual = gradients(qk.grouped_linear(q, w, offsets, bias, activation=activation), bias)
    expected = gradients(grouped_formula(q.dequantize(), w, bias, activation), bias)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("m", "shape"), [(0, (2, 3, 4)), (2, (0, 3, 4)), (2, (2, 0, 4)), (2, (2, 3, 0))])
def test_an_empty_grouped_product_has_gradients(m, shape):
    x, bias = torch.ones(m, shape[2], requires_grad=True), torch.ones(shape[:2], requires_grad=True)
    w, offsets = qk.quantize(torch.ones(shape), "int4", batched=True), torch.full(shape[:1], m).int()
    qk.grouped_linear(x, w, offsets, bias).sum().backward()
    assert x.grad.shape == x.shape and not x.grad.any()
    assert bias.grad.sum() == m * bias[:1].numel()


def test_autograd_notices_a_weight_that_changed():
    w = qk.quantize(torch.ones(2, 4), "int4_zp")
    out = qk.linear(torch.ones(4, requires_grad=True), w)
    w.zero_point.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
