"""``bits``: a format for each layer, within a mean size."""

import copy

import pytest
import torch

import qkernels as qk

from .tiny import mlp, randn, relative_error, run, snapshot, tokens, transformer

FORMATS = [f"int{bits}:1:64:fp16:floor:zp" for bits in (3, 4, 8)]


class Branches(torch.nn.Module):
    """Four like layers, of which one matters far more. Neither its weight nor its input says so."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64) for name in "abcd"})

    def forward(self, x):
        return sum(layer(x.clone()) * (30 if name == "c" else 1) for name, layer in self.branches.items())


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_the_bits_go_where_the_output_needs_them(rounding):
    x, model, single = randn(256, 64), Branches(), Branches()
    options = {"rounding": rounding, "calibrate": lambda model: model(x)}
    report = qk.quantize_model(model, FORMATS, bits=4.7, **options)
    assert [layer.weight.element for layer in report.layers] == ["int3", "int3", "int8", "int3"]
    qk.quantize_model(single, FORMATS[1], **options)
    assert relative_error(model(x), Branches()(x)) < relative_error(single(x), Branches()(x)) / 3
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("calibrate", [None, lambda model: model(tokens(4))], ids=["no data", "data"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_report_counts_what_is_stored_and_more_bits_help(kind, calibrate):
    original, errors = transformer(kind), []
    for bits in (3.375, 4.0, 9):
        model = copy.deepcopy(original)
        report = qk.quantize_model(model, FORMATS, bits=bits, calibrate=calibrate)
        weights = [m.weight for m in model.modules() if isinstance(m, (qk.nn.Linear, qk.nn.GroupedLinear))]
        stored = 8 * sum(w.nbytes for w in weights) / sum(w.shape.numel() for w in weights)
        assert report.bits == pytest.approx(stored) and min(bits, 8.375) - 0.3 < report.bits <= bits
        errors.append(relative_error(run(model), run(original)))
    assert errors == sorted(errors, reverse=True)


def test_inference_mode_changes_nothing():
    model = Branches()
    with torch.inference_mode():
        report = qk.quantize_model(model, FORMATS, bits=4.7, calibrate=lambda model: model(randn(256, 64)))
    assert [layer.weight.element for layer in report.layers] == ["int3", "int3", "int8", "int3"]


@pytest.mark.parametrize("cause", ["inplace operation", "Inference tensors"])
def test_without_a_backward_pass_the_weights_decide(cause):
    with torch.inference_mode(cause == "Inference tensors"):
        model = mlp(width=64, hidden=64)
    if cause == "inplace operation":
        model[1].register_forward_hook(lambda module, args, output: output.mul_(2))
    with pytest.warns(UserWarning, match=f"no gradients.*{cause}"):
        report = qk.quantize_model(model, FORMATS, bits=4, calibrate=lambda model: model(randn(8, 64)))
    expected = qk.quantize_model(mlp(width=64, hidden=64), FORMATS, bits=4)
    assert [layer.weight for layer in report.layers] == [layer.weight for layer in expected.layers]


def test_an_overridden_weight_counts_against_the_mean():
    report = qk.quantize_model(Branches(), FORMATS, bits=4.7, overrides={"a": {"weight": FORMATS[2]}})
    assert [layer.weight.element for layer in report.layers] == ["int8", "int3", "int3", "int3"]


@pytest.mark.parametrize(
    ("weight", "bits", "kind", "message"),
    [
        (FORMATS, 3, ValueError, r"need at least 3\.\d+ bits"),
        (FORMATS, None, TypeError, "needs bits"),
        ("int4", 4, ValueError, "list of formats"),
        ([], 4, ValueError, "list of formats"),
        (FORMATS, float("nan"), ValueError, "positive number"),
    ],
)
def test_a_refusal_changes_nothing(weight, bits, kind, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(kind, match=message):
        qk.quantize_model(model, weight, bits=bits)
    assert snapshot(model) == before
