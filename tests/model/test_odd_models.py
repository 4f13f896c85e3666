"""Models that are more than a stack of plain layers, and conversions that do not run to their end."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import qkernels as qk
from qkernels.model import layers

from .tiny import mlp, randn, relative_error, run, tokens, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")


def t5(**changes):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 1, "vocab_size": 256}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **changes)).eval()


def test_adapters_stay_float_and_train():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    model = peft.get_peft_model(transformer("llama"), config)
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    report = qk.quantize_model(model, "nf4")
    model(tokens()).logits.sum().backward()
    assert {name for name, p in model.named_parameters() if p.grad is not None} == trainable
    assert len(report.layers) == 14


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_is_found_whatever_its_name(tied):
    model = transformer("bert", tie_word_embeddings=tied)
    report = qk.quantize_model(model, "int8")
    expected = run(model)
    model.tie_weights()
    assert "output embedding" in report.skipped["cls.predictions.decoder"] and torch.equal(
        run(model), expected
    )


@pytest.mark.parametrize(("options", "count"), [({}, 1), ({"skip": ()}, 2)])
def test_a_layer_that_shares_a_table_is_a_head(options, count):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
    model[2].weight = model[0].weight
    assert len(qk.quantize_model(model, "int8", **options).layers) == count


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
        lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(1))),
    ],
    ids=["pruned", "parametrized", "broadcast"],
)
def test_a_layer_with_an_odd_bias_is_skipped(change):
    model = mlp()
    change(model[0])
    expected = model(randn(5, 40))
    report = qk.quantize_model(model, "int8")
    assert "bias" in report.skipped["0"] and 0 < relative_error(model(randn(5, 40)), expected) < 0.02


def test_an_fp32_layer_in_an_fp16_model_keeps_its_range(tmp_path):
    model, x = t5().half(), randn(2, 32).half()
    wo = model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    wo.weight.data *= 1e5
    expected = model.encoder.block[0].layer[1].DenseReluDense(x)
    qk.quantize_model(model, "int8")
    qk.save(model, tmp_path)
    assert expected.abs().max() > 65504
    for quantized in (model, qk.load(t5(), tmp_path), qk.from_pretrained(tmp_path, dtype=torch.float16)):
        assert relative_error(quantized.encoder.block[0].layer[1].DenseReluDense(x), expected) < 0.02
    assert model.half().encoder.block[0].layer[1].DenseReluDense(x).dtype == torch.float16


@pytest.mark.filterwarnings("ignore:.*no quantized kernel")
def test_mamba_which_reads_its_weights_runs():
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = hf.MambaForCausalLM(hf.MambaConfig(vocab_size=256, hidden_size=32, num_hidden_layers=1)).eval()
    expected = run(model)
    qk.quantize_model(model, "int8")
    assert 0 < relative_error(run(model), expected) < 0.03


def test_the_summary_is_about_the_whole_model():
    model = nn.Sequential(nn.Conv2d(50, 50, 2, bias=False), nn.Linear(50, 20, bias=False))
    with pytest.warns(UserWarning, match="91% of the model's bytes stay float"):
        report = qk.quantize_model(model, "int8")
    assert (report.model_float_bytes, report.model_bytes) == (44_000, 41_080)
    assert "0.044 MB became 0.04108 MB (1.07 times smaller)" in report.summary()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        qk.quantize_model(mlp(), "int8")


def calibrated(model, **inputs):
    report = qk.quantize_model(model, "int8", "int8_tensor", static=True, calibrate=lambda m: m(**inputs))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return {layer.name: layer.input_amax for layer in report.layers}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_padding_does_not_count(kind):
    mask = (torch.arange(16) < 8).long().expand(2, 16)
    padded = calibrated(transformer(kind), input_ids=tokens(), attention_mask=mask)
    torch.testing.assert_close(padded, calibrated(transformer(kind), input_ids=tokens()[:, :8]))


@pytest.mark.parametrize("length", [16, 4])
def test_an_encoder_and_a_decoder_each_have_their_own_padding(length):
    source, target, positions = tokens(), tokens(seed=2), torch.arange(16).expand(2, 16)
    masks = {"attention_mask": positions < 8}
    if length < 16:
        masks["decoder_attention_mask"] = positions < length
    padded = calibrated(t5(), input_ids=source, decoder_input_ids=target, **masks)
    cut = calibrated(t5(), input_ids=source[:, :8], decoder_input_ids=target[:, :length])
    torch.testing.assert_close(padded, cut)


def test_padding_does_not_count_in_torchs_own_layers():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32), randn(6, 6, 16)
    padded = calibrated(copy.deepcopy(layer), src=x, src_key_padding_mask=torch.arange(6).expand(6, 6) >= 3)
    torch.testing.assert_close(padded, calibrated(layer, src=x[:3]))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))


def fail_while_replacing(monkeypatch, errors):
    """``errors`` maps the number of a call to what it raises."""
    replace, calls = layers.replace, iter(range(99))

    def failing(*args):
        if error := errors.get(next(calls)):
            raise error
        replace(*args)

    monkeypatch.setattr(layers, "replace", failing)


@pytest.mark.parametrize("freeze", [False, True])
def test_an_interrupt_waits_for_the_last_layer(freeze, monkeypatch):
    model, clean = stack(), stack()
    recipe = {"weight": "int8", "input": "int8", "smooth": 0.5, "calibrate": lambda model: model(randn(9, 8))}
    qk.quantize_model(clean, **recipe)
    if freeze:
        qk.quantize_model(model, **recipe, simulate=True)
    fail_while_replacing(monkeypatch, {2: KeyboardInterrupt()})
    with pytest.raises(KeyboardInterrupt, match="all 4 layers"):
        qk.freeze(model) if freeze else qk.quantize_model(model, **recipe)
    torch.testing.assert_close(model.state_dict(), clean.state_dict(), rtol=0, atol=0)


def test_an_interrupted_dequantizing_leaves_nothing_of_qkernels(monkeypatch):
    model = transformer("llama")
    qk.quantize_model(model, "int8")
    assert "forward" in vars(qk.fuse(model).model)
    fail_while_replacing(monkeypatch, {2: KeyboardInterrupt()})
    with pytest.raises(KeyboardInterrupt, match="all 14 layers"):
        qk.dequantize_model(model)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("options", [{}, {"smooth": 0.5, "fold": True}, {"rounding": "gptq"}], ids=str)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_stays_as_it_is(options):
    model, x = nn.Sequential(nn.LayerNorm(8), *stack()), randn(64, 8)
    model[2] = scripted = torch.jit.script(model[2])
    expected = model(x)
    report = qk.quantize_model(model, "int8", **options, calibrate=lambda model: model(x))
    assert report.skipped == {"2": "it is compiled with TorchScript"} and len(report.layers) == 3
    assert relative_error(model(x), expected) < 0.02
    assert qk.dequantize_model(model)[2] is scripted


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_with_a_scripted_part_is_saved_and_loaded(tmp_path):
    def build():
        model = nn.Sequential(*stack())
        model[1] = torch.jit.script(model[1])
        return model

    model, x = build(), randn(4, 8)
    qk.quantize_model(model, "int8")
    qk.save(model, tmp_path / "model")
    again = build()
    qk.load(again, tmp_path / "model")
    assert torch.equal(again(x), model(x))


@pytest.mark.parametrize(
    "errors", [{2: KeyboardInterrupt(), 3: KeyboardInterrupt()}, {2: torch.OutOfMemoryError()}], ids=str
)
def test_a_conversion_that_stops_says_how_to_finish(errors, monkeypatch):
    model, clean = stack(), stack()
    qk.quantize_model(clean, "int8")
    fail_while_replacing(monkeypatch, errors)
    with pytest.raises(type(errors[2]), match=r"only 2 of 4 .* call quantize_model again"):
        qk.quantize_model(model, "int8")
    qk.quantize_model(model, "int8")
    torch.testing.assert_close(model.state_dict(), clean.state_dict(), rtol=0, atol=0)


class Spelled(nn.Linear):
    def forward(self, x):
        """Falcon's is like this."""
        return x @ self.weight.T if self.bias is None else torch.matmul(x, self.weight.t()) + self.bias


class Unbiased(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training) @ self.weight.T + self.bias


def test_a_forward_that_only_spells_out_the_product_is_converted():
    model = nn.Sequential(Spelled(8, 8), Spelled(8, 8, bias=False), Unbiased(8, 8), Noisy(8, 8)).eval()
    expected, state = model(randn(5, 8)), copy.deepcopy(model.state_dict())
    assert list(qk.quantize_model(model, "int8").skipped) == ["2", "3"]
    assert 0 < relative_error(model(randn(5, 8)), expected) < 0.02
    model.load_state_dict(state)  # Version 0.1 left them float.
    torch.testing.assert_close(model(randn(5, 8)), expected)


@pytest.mark.filterwarnings("ignore:.*no quantized kernel")
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w[:, 0].zero_(),
        lambda w: w.view(-1)[:9].mul_(2),
        lambda w: w.T.narrow(0, 0, 2).zero_(),
        lambda w: w.chunk(2)[0].copy_(w.chunk(2)[1]),
        lambda w: w.numpy().fill(0),
        lambda w: w.data.t().add_(1),
        lambda w: w.cpu().data.mul_(2),
    ],
)
def test_a_write_through_a_view_of_a_weight_is_refused(write):
    layer = qk.nn.Linear.from_float(nn.Linear(8, 8), "int8")
    with pytest.raises((TypeError, ValueError), match="read-only"):
        write(layer.weight)


@pytest.mark.filterwarnings("ignore:.*no quantized kernel")
def test_code_may_cast_a_weight_freeze_it_and_change_its_own_copy():
    layer = qk.nn.Linear.from_float(nn.Linear(8, 8), "int8")
    values = layer.weight.dequantize()
    layer.weight.requires_grad = False
    assert torch.equal(layer.weight.to(torch.float16), values.half())
    assert torch.equal(layer.weight.to(device="cpu", dtype=torch.float64), values.double())
    assert torch.equal(layer.weight[:, :4].clone().mul_(2), 2 * values[:, :4])
    assert f"{layer.weight[0, 0]:.3f}" == f"{values[0, 0]:.3f}"
