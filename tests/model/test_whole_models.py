"""Models whose tables and experts are quantized too, and the way back to floats."""

import copy
import pickle

import pytest
import torch
from torch import nn

import qkernels as qk
from qkernels.io import description

from .tiny import mlp, randn, relative_error, run, snapshot, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")
KINDS = ["gemma3", "gpt2", "bert", "mixtral", "gpt_oss", "llama4"]


def quantized(kind, seed=0, **options):
    model = transformer(kind, seed)
    qk.quantize_model(model, "int8", **{"embedding": "int8_group", **options})
    return model


def shares_codes(model):
    return model.get_output_embeddings().weight_data is model.get_input_embeddings().weight_data


@pytest.mark.parametrize("kind", KINDS)
def test_every_matrix_is_quantized_and_the_folder_has_the_reported_size(kind, tmp_path):
    model = transformer(kind)
    expected = run(model)
    report = qk.quantize_model(model, "int8", "int8", embedding="int8_group")
    assert 0 < relative_error(run(model), expected) < 0.05
    assert all(name.endswith(("router", "gate")) for name in report.skipped)
    assert all(0 < layer.error < 0.02 for layer in report.layers)
    assert report.float_bytes - report.bytes == report.model_float_bytes - report.model_bytes

    qk.save(model, tmp_path)
    data = next(tmp_path.glob("*.safetensors")).read_bytes()
    assert len(data) - 8 - int.from_bytes(data[:8], "little") == report.model_bytes
    with torch.device("meta"):
        empty = transformer(kind)
    model.tie_weights()
    for other in (
        model,
        copy.deepcopy(model),
        qk.load(empty, tmp_path),
        qk.load(quantized(kind, 1), tmp_path),
    ):
        assert shares_codes(other) and torch.equal(run(other), run(model))
    assert shares_codes(model.to(torch.bfloat16)) and run(model).dtype == torch.bfloat16


def test_a_tied_head_takes_a_static_input_but_no_smoothing():
    model = quantized("llama", input="int8_tensor", static=True, smooth=0.5, calibrate=run)
    assert model.lm_head.input_scale is not None and model.lm_head.smooth is None and shares_codes(model)


def test_a_table_stays_float_with_a_head_that_does():
    report = qk.quantize_model(transformer("bert"), "int8", embedding="int8", skip="decoder")
    assert (
        "shares its weight with cls.predictions.decoder" in report.skipped["bert.embeddings.word_embeddings"]
    )


def test_an_untied_head_survives_tie_weights():
    model = quantized("llama", embedding=None, skip=())
    expected = run(model)
    model.tie_weights()
    assert torch.equal(run(model), expected)


def test_a_router_that_is_a_linear_layer_stays_float():
    block = nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": nn.ModuleList([nn.Linear(8, 8)])})
    assert qk.quantize_model(block, "int8").skipped == {"gate": "it belongs to a router"}


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.mlp.experts.down_proj"])
@pytest.mark.parametrize(("value", "message"), [(torch.nan, "NaN or Inf"), (1e9, "too large")])
def test_a_bad_table_or_expert_changes_nothing(name, value, message):
    model = transformer("mixtral", tie_word_embeddings=False)
    model.get_parameter(name).data[1, 1] = value
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"{name.rpartition('.')[0]}.*{message}"):
        qk.quantize_model(model, "int4_group", embedding="int4_group")
    assert snapshot(model) == before


def test_what_was_stored_with_float_experts_still_opens(tmp_path):
    saved = quantized("gpt_oss", embedding=None, skip=("lm_head", "experts"))
    qk.save(saved, tmp_path)
    model = pickle.loads(pickle.dumps(quantized("gpt_oss", 1, embedding=None)))
    loaded = qk.load(copy.deepcopy(model), tmp_path)
    model.load_state_dict(saved.state_dict())
    assert torch.equal(run(model), run(saved)) and torch.equal(run(loaded), run(saved))


def test_a_config_that_json_cannot_hold_does_not_stop_a_save(tmp_path):
    model = quantized("llama")
    model.config.activation = torch.relu
    qk.save(model, tmp_path)
    assert torch.equal(run(qk.load(transformer("llama", 1), tmp_path)), run(model))


def test_experts_of_another_size_are_refused(tmp_path):
    qk.save(quantized("mixtral"), tmp_path)
    with pytest.raises(ValueError, match=r"does not fit.*experts.*\(4, 256, 64\)"):
        qk.load(transformer("mixtral", num_local_experts=3), tmp_path)


def test_a_permutation_is_saved_and_folded_back(tmp_path):
    weight, x = qk.quantize(randn(33, 40), "int4_zp"), randn(5, 40)
    options = {"permutation": randn(40).argsort(), "smooth": randn(40).exp(), "rotate": 8}
    model = nn.Sequential(qk.nn.Linear.from_quantized(weight, randn(33), **options))
    qk.save(model, tmp_path)
    assert description.read(tmp_path / description.FILE)[1].version == 3
    loaded = qk.load(mlp()[:1], tmp_path)
    assert torch.equal(loaded(x), model(x))
    assert relative_error(qk.dequantize_model(loaded)(x), model(x)) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_dequantize_model_gives_a_plain_float_model(kind):
    model, plain = quantized(kind, smooth=0.5, calibrate=run), transformer(kind)
    expected = run(model)
    assert relative_error(run(qk.dequantize_model(model)), expected) < 1e-5
    assert b"qkernels" not in pickle.dumps(model) and repr(model) == repr(plain)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    plain.load_state_dict(model.state_dict())
    model.tie_weights()
    assert torch.equal(run(plain), run(model))
