"""An argument that requires a gradient gets one, or the backward pass raises. Inference is not disturbed."""

import copy
import io

import numpy as np
import pytest
import torch

import qkernels as qk
from qkernels.testing.checks import assert_same_bits

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
W = qk.quantize(X.repeat(8, 1), "int8")

CASTS = {
    "quantize: scale": lambda t: qk.quantize(X, "int8", scale=t[0] / 16),
    "quantize: smooth": lambda t: qk.quantize(X, "mxfp4", smooth=t),
    "rms_norm_quantize: weight": lambda t: qk.rms_norm_quantize(X, t, "mxfp8"),
    "rms_norm_quantize: x": lambda t: qk.rms_norm_quantize(X * t, None, "int8"),
    "rms_norm_quantize: scale": lambda t: qk.rms_norm_quantize(X, None, "int8", scale=t[0] / 16),
    "layer_norm_quantize: bias": lambda t: qk.layer_norm_quantize(X, None, t, "int8"),
    "glu_quantize: up": lambda t: qk.glu_quantize(X, X * t, "int8"),
}
USES = {
    "dequantize": lambda q: q.dequantize(),
    "input": lambda q: qk.linear(q, W),
    "weight": lambda q: qk.linear(X, q),
    "table": lambda q: qk.embedding(torch.tensor([1]), q),
    "experts": lambda q: qk.grouped_linear(
        q, qk.quantize(X[None], "int8", batched=True), torch.tensor([4], dtype=torch.int32)
    ),
    "moved": lambda q: qk.cat([q.detach()[:1], q[1:]]).to("cpu").dequantize(),
}
CALLS = [
    *(
        pytest.param(n, lambda t, c=c, u=u: u(c(t)), id=f"{n}, {m}")
        for n, c in CASTS.items()
        for m, u in USES.items()
    ),
    ("linear: smooth", lambda t: qk.functional.quantized_linear(X, W, None, "int8", smooth=t)),
    ("linear: scale", lambda t: qk.functional.quantized_linear(X, W, None, "int8", scale=t[0])),
    ("with out: scale", lambda t: qk.fake_quantize(X, "int8", scale=t[0], out=torch.empty_like(X))),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_the_backward_pass_names_what_gets_no_gradient(name, call):
    trainable = torch.ones(32, requires_grad=True)
    out = call(trainable)
    assert_same_bits(out.detach(), call(torch.ones(32)))
    with pytest.raises(RuntimeError, match=f"{name} requires a gradient"):
        (out.sum() + trainable.sum()).backward()


def test_gradients_that_do_not_pass_the_cut_still_work():
    weight, bias = torch.ones(32, requires_grad=True), torch.zeros(32, requires_grad=True)
    q = qk.rms_norm_quantize(X, weight, "int8")
    assert torch.autograd.grad(qk.linear(q, W, bias).sum(), bias)[0].eq(4).all()
    qk.linear(q.detach(), W, bias).sum().backward()
    assert bias.grad.eq(4).all()


@pytest.mark.filterwarnings("error")
def test_inference_without_no_grad_runs_as_with_it():
    def decoder(weight):
        x, residual = X, torch.zeros_like(X)
        for _ in range(3):
            x = qk.linear(qk.rms_norm_quantize(x, weight, "int8", residual=residual), W).tanh()
        return torch.add(x, 1, out=torch.empty_like(x)) + x, residual

    expected, expected_residual = decoder(torch.ones(32))
    out, residual = decoder(torch.nn.Parameter(torch.ones(32)))
    file = io.BytesIO()
    torch.save(out, file)
    for same in (out, copy.deepcopy(out), torch.load(io.BytesIO(file.getvalue()))):
        assert np.array_equal(same.numpy(), expected) and np.array_equal(np.asarray(same), expected)
    assert np.array_equal(residual.numpy(), expected_residual)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        out.sum().backward()


def test_compiled_code_raises_only_in_the_backward_pass():
    def call(weight):
        return qk.linear(qk.rms_norm_quantize(X, weight, "int8"), W)

    out = torch.compile(call, backend="aot_eager", fullgraph=True)(torch.ones(32, requires_grad=True))
    assert_same_bits(out.detach(), call(torch.ones(32)))
    with pytest.raises(RuntimeError, match="weight requires a gradient"):
        out.sum().backward()


@pytest.mark.parametrize("shape", [(), (4, 1), (4, 2)])
@pytest.mark.parametrize("zero", [None, 3])
def test_a_given_scale_has_the_gradient_of_its_formula(shape, zero):
    format = qk.Format("int4", (1, 16 if shape == (4, 2) else -1), zero_point=zero is not None)
    x = X.clone().requires_grad_()
    scale = (0.15 + 0.1 * torch.rand(shape, generator=torch.Generator().manual_seed(1))).requires_grad_()
    each = scale.repeat_interleave(32 // shape[1], 1) if shape else scale
    steps = (x / each + (zero or 0)).clamp(-8, 7)
    formula = (steps + (steps.round() - steps).detach() - (zero or 0)) * each
    out = qk.fake_quantize(x, format, scale=scale, zero_point=zero)
    assert_same_bits(out.detach(), qk.fake_quantize(X, format, scale=scale.detach(), zero_point=zero))
    actual, expected = (torch.autograd.grad((y * X.flip(0)).sum(), (x, scale)) for y in (out, formula))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
