"""Smoothing that is folded into the norm or linear layer before."""

import copy

import pytest
import torch
from torch import nn

import qkernels as qk
from qkernels.algorithms import folding

from .test_export import read_back
from .tiny import randn, relative_error, run, snapshot, tokens, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
SMOOTHED = {
    "llama": ATTENTION | {"gate_proj", "up_proj", "down_proj"},
    "gemma3": ATTENTION | {"gate_proj", "up_proj", "down_proj"},
    "phi3": {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"},
    "mixtral": ATTENTION,  # Its router and experts read the second norm too.
    "gpt2": {"c_attn", "attn.c_proj", "c_fc"},  # No factor passes a GELU.
    "bert": {
        "attention.output.dense",
        "transform.dense",
    },  # All norms but the last also feed the residual stream.
}


def uneven(kind, **changes):
    """A model whose norms and biases are not neutral, and whose norms have outliers."""
    model = transformer(kind, **changes)
    for seed, parameter in enumerate(p for p in model.parameters() if p.ndim == 1):
        parameter.data += 0.1 * randn(len(parameter), seed=seed)
    for name, parameter in model.named_parameters():
        if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight")):
            parameter.data[::16] *= 40
    return model


def without_rounding(model):
    """Makes each simulated layer a float one with the same parameters."""
    for layer in model.modules():
        if isinstance(layer, qk.nn.Linear):
            layer.forward = lambda x, layer=layer: nn.functional.linear(x, layer.weight, layer.bias)
    return model


def smoothed(report):
    return {layer.name for layer in report.layers if layer.alpha is not None}


@pytest.mark.parametrize("kind", SMOOTHED)
def test_folding_finds_the_feeders_and_keeps_the_float_function(kind):
    model = uneven(kind, **({"attention_bias": True, "mlp_bias": True} if kind == "llama" else {}))
    original = run(model)
    report = qk.quantize_model(model, "int8", "int8", smooth=0.5, fold=True, simulate=True, calibrate=run)
    assert smoothed(report) == {
        layer.name for layer in report.layers if layer.name.endswith(tuple(SMOOTHED[kind]))
    }
    assert all(getattr(module, "smooth", None) is None for module in model.modules())
    assert relative_error(run(without_rounding(model)), original) < 1e-5


@pytest.mark.parametrize(
    ("smooth", "dtype"), [(0.5, torch.float32), ("auto", torch.float32), (0.5, torch.bfloat16)]
)
def test_a_folded_model_is_better_and_exports(smooth, dtype, tmp_path):
    model = uneven("llama").to(dtype)
    plain, original, calls = copy.deepcopy(model), run(model), []
    options = {"weight": "int8", "input": "int8_tensor", "static": True}
    qk.quantize_model(plain, **options, calibrate=run)
    qk.quantize_model(model, **options, smooth=smooth, fold=True, calibrate=lambda m: calls.append(run(m)))
    assert len(calls) == 1
    assert relative_error(run(model), original) < 0.7 * relative_error(run(plain), original)
    qk.export_compressed_tensors(model, tmp_path / "export")
    assert relative_error(run(read_back(model, tmp_path / "export", dtype)), run(model)) < 0.05
    qk.save(model, tmp_path / "own")
    assert torch.equal(run(qk.load(transformer("llama").to(dtype), tmp_path / "own")), run(model))


def test_a_skipped_reader_takes_the_factors_too_and_generate_calibrates():
    model = uneven("llama")
    original = run(model)

    def generate(model):
        model.generate(tokens(), max_new_tokens=3, do_sample=False, pad_token_id=0)

    options = {"smooth": 0.8, "fold": True, "simulate": True, "skip": ["lm_head", "k_proj"]}
    report = qk.quantize_model(model, "int8", **options, calibrate=generate)
    assert len(smoothed(report)) == len(report.layers) == 12
    assert relative_error(run(without_rounding(model)), original) < 1e-5


class Block(nn.Module):
    def __init__(self, leak):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.first, self.second, self.late = (
            nn.LayerNorm(16),
            *(nn.Linear(16, 16) for _ in range(3)),
        )
        self.leak = leak

    def forward(self, x, late=False):
        normed = self.norm(x)
        out = self.second(self.first(normed).relu()) + self.leak * normed
        return out + self.late(normed.flip(0)) if late else out


@pytest.mark.parametrize(
    ("leak", "late", "expected"),
    [(0, False, {"first", "second"}), (0.01, False, {"second"}), (0, True, {"second"})],
)
def test_a_norm_that_anything_else_reads_is_left_alone(leak, late, expected):
    model, x = Block(leak), randn(8, 16)
    original = model(x, late)
    options = {"smooth": 0.5, "fold": True, "simulate": True, "skip": "late"}
    report = qk.quantize_model(model, "int8", **options, calibrate=lambda m: (m(x), m(x, late)))
    assert smoothed(report) == expected
    assert relative_error(without_rounding(model)(x, late), original) < 1e-5


def test_nothing_to_fold_into_is_warned_of():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
    with pytest.warns(UserWarning, match="no layer is smoothed"):
        report = qk.quantize_model(model, "int8", smooth=0.5, fold=True, calibrate=lambda m: m(randn(8, 16)))
    assert not smoothed(report)


def test_a_refusal_leaves_the_model_unfolded():
    model = uneven("llama")
    with pytest.raises(ValueError, match="fold=True needs smooth"):
        qk.quantize_model(model, "int8", fold=True)
    model.model.layers[1].mlp.down_proj.weight.data *= 1e12
    before = snapshot(model)
    with pytest.raises(ValueError, match="16-bit scales"):
        qk.quantize_model(model, "int4_group", smooth=0.5, fold=True, calibrate=run)
    assert snapshot(model) == before


def test_an_interrupt_folds_no_norm_twice(monkeypatch):
    model, clean = uneven("llama"), uneven("llama")
    options = {"weight": "int8", "smooth": 0.5, "fold": True, "calibrate": run}
    qk.quantize_model(clean, **options)
    values, norms = folding.Folding._values, []

    def interrupted(self, name, module):
        norms.extend([name] * name.endswith("layernorm"))
        if len(norms) == 3:
            norms.append(None)
            raise KeyboardInterrupt
        return values(self, name, module)

    monkeypatch.setattr(folding.Folding, "_values", interrupted)
    with pytest.raises(KeyboardInterrupt, match="the model is whole"):
        qk.quantize_model(model, **options)
    assert torch.equal(run(model), run(clean))


def test_calibrated_experts_take_no_factors_and_export(tmp_path):
    model = uneven("mixtral")
    report = qk.quantize_model(model, "int8", "int8", rounding="search", smooth=0.5, fold=True, calibrate=run)
    assert {name.rpartition(".")[2] for name in smoothed(report)} == ATTENTION
    qk.export_compressed_tensors(model, tmp_path)
    assert relative_error(run(qk.from_pretrained(tmp_path)), run(model)) < 1e-5


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_torchs_encoder_with_padding_keeps_its_function(norm_first):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first)
    model, x = nn.TransformerEncoder(layer, 2).eval(), randn(2, 6, 16)
    original, mask = model(x), torch.arange(6) >= torch.tensor([[6], [4]])
    options = {"smooth": 0.5, "fold": True, "simulate": True}
    report = qk.quantize_model(model, "int8", **options, calibrate=lambda m: m(x, src_key_padding_mask=mask))
    assert len(smoothed(report)) == 4 * norm_first  # Otherwise its tensors are nested, and not tried.
    assert relative_error(without_rounding(model)(x), original) < 1e-5
