"""GroupedLinear against a Linear for each expert, and Experts against transformers' own."""

import pickle

import pytest
import torch

import qkernels as qk
from qkernels.nn.float_layers import expert_matrices

from .tiny import randn, relative_error, transformer

ENDS = [3, 3, 7]
ORDERS = torch.stack([randn(32, seed=seed).argsort() for seed in range(3)])
SCALES = torch.tensor([0.02, 0.5, 0.04])
OPTIONS = {
    "float": {},
    "dynamic": {"input": "int8"},
    "static": {"input": "fp8_tensor", "input_scale": SCALES},
    "one scale": {"input": "int8_tensor", "input_scale": 0.03},
    "zero point": {"input": "int8:-1:-1:fp32:floor:zp", "input_scale": SCALES, "input_zero_point": 5},
    "nvfp4": {"input": "nvfp4", "input_scale": SCALES / 16},
    "transformed": {"permutation": ORDERS, "smooth": randn(3, 32).exp(), "rotate": 8},
    "all": {"input": "mxfp8", "permutation": ORDERS, "smooth": randn(3, 32).exp(), "rotate": 8},
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_expert_acts_as_a_linear_layer(options, gradients):
    weight, bias = qk.quantize(randn(3, 8, 32), "int4_group", batched=True), randn(3, 8)
    layer = qk.nn.GroupedLinear.from_quantized(weight, bias, **options)
    x = randn(9, 32, seed=2).requires_grad_(gradients)
    rows = []
    with torch.set_grad_enabled(gradients):
        for e, part in enumerate(x.tensor_split(ENDS)[:3]):
            own = {name: v[e] if isinstance(v, torch.Tensor) else v for name, v in options.items()}
            rows.append(qk.nn.Linear.from_quantized(weight[e], bias[e], **own)(part))
        actual, expected = layer(x, torch.tensor(ENDS).int()), torch.cat([*rows, torch.zeros(2, 8)])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if gradients:
        grads = (torch.autograd.grad(y.sum(), x) for y in (actual, expected))
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_bad_projections_are_refused():
    weight = qk.quantize(randn(3, 8, 32), "int8", batched=True)
    with pytest.raises(ValueError, match=r"input_scale has shape \(2,\)"):
        qk.nn.GroupedLinear.from_quantized(weight, None, "int8_tensor", input_scale=SCALES[:2])
    layer = qk.nn.GroupedLinear.from_quantized(weight)
    with pytest.raises(ValueError, match=r"must be \[M, 32\]"):
        layer(randn(4, 31), torch.tensor(ENDS).int())
    with pytest.raises(ValueError, match=r"gate_up_proj has shape \(3, 8, 32\)"):
        qk.nn.Experts.from_quantized(experts_of("mixtral"), gate_up_proj=layer, down_proj=layer)


def experts_of(kind):
    module = next(m for name, m in transformer(kind).named_modules() if name.endswith(".experts"))
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = randn(*parameter.shape, seed=seed) / 4
    return module


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4"])
@torch.no_grad()
def test_experts_give_the_float_modules_result_for_their_weights(kind, count):
    module = experts_of(kind)
    layer = qk.nn.Experts.from_float(module, "int4_group")
    for name, (weight, _) in expert_matrices(module).items():
        weight.copy_(layer.projections[name].weight.dequantize())
    weights, index = randn(count, 4).softmax(1).topk(2)
    inputs = (randn(4 * count, 64),) if kind == "llama4" else (randn(count, 64), index, weights)

    weight, bias = expert_matrices(module)["gate_up_proj"]
    halves = (slice(0, None, 2), slice(1, None, 2)) if kind == "gpt_oss" else (slice(128), slice(128, None))
    whole = layer.gate_up_proj.weight
    gate, up = (
        qk.nn.GroupedLinear.from_quantized(
            qk.QTensor.from_codes(whole.codes()[:, rows], whole.scale[:, rows], whole.format),
            None if bias is None else bias[:, rows],
        )
        for rows in halves
    )
    split = qk.nn.Experts.from_quantized(module, gate_proj=gate, up_proj=up, down_proj=layer.down_proj)
    for other in (layer, split, pickle.loads(pickle.dumps(layer))):
        assert relative_error(other(*inputs), module(*inputs)) < 1e-5
    assert all(name.split(".")[0] in split.projections for name in split.state_dict())


def test_experts_compile_pass_gradients_and_skip_the_index_past_the_last():
    layer, x = qk.nn.Experts.from_float(experts_of("gpt_oss"), "int8"), randn(2, 64).requires_grad_()
    index, weights = torch.tensor([[4, 4], [1, 0]]), torch.ones(2, 2)
    y = layer(x, index, weights)
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x, index, weights), y)
    y.sum().backward()
    assert not y[0].any() and not x.grad[0].any() and x.grad[1].all()
