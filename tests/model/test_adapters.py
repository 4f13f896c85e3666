"""Merging PEFT's adapters into quantized layers, and unmerging them."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import qkernels as qk

from .tiny import randn, relative_error, run, tokens, transformer

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay float", "ignore:.*fan_in_fan_out")


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(0)
    options = {"init_lora_weights": False, "lora_alpha": 2, **options}
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).eval()


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_merges_and_unmerges(kind, adapters_first, safe, tmp_path):
    model = with_lora(transformer(kind)) if adapters_first else transformer(kind)
    qk.quantize_model(model, "int8", smooth=0.5, calibrate=run)
    model = model if adapters_first else with_lora(model)
    expected = run(model)
    with model.disable_adapter():
        assert relative_error(run(model), expected) > 0.1
    model.merge_adapter(safe_merge=safe)
    assert 0 < relative_error(run(model), expected) < 0.02
    model = copy.deepcopy(model)
    model.unmerge_adapter()
    assert torch.equal(run(model), expected)
    merged = model.merge_and_unload(safe_merge=safe)
    merged.save_pretrained(tmp_path)
    assert 0 < relative_error(run(merged), expected) < 0.02
    assert torch.equal(run(qk.from_pretrained(tmp_path)), run(merged))


def permuted_layer(format="int8"):
    options = {"permutation": randn(32).argsort(), "rotate": 8}
    return nn.Sequential(
        qk.nn.Linear.from_quantized(qk.quantize(randn(8, 32) / 16, format), randn(8), **options)
    )


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["0"], init_lora_weights=False, lora_bias=True),
        peft.LoHaConfig(target_modules=["0"], init_weights=False, alpha=64),
        peft.IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False),
    ],
    ids=["lora with a bias", "loha", "ia3"],
)
def test_other_adapters_merge_into_a_permuted_and_rotated_layer(config):
    torch.manual_seed(0)
    model, x = peft.get_peft_model(permuted_layer(), config), randn(5, 32)
    expected = model(x)
    assert relative_error(permuted_layer()(x), expected) > 0.1
    assert relative_error(model.merge_and_unload(safe_merge=True)(x), expected) < 0.02


def test_lora_merges_into_a_table():
    table = qk.nn.Embedding.from_quantized(qk.quantize(randn(9, 32), "int8"))
    model, ids = with_lora(nn.Sequential(table, nn.LayerNorm(32)), ["0"]), torch.arange(9)
    expected = model(ids)
    assert relative_error(nn.LayerNorm(32)(table(ids)), expected) > 0.1
    assert relative_error(model.merge_and_unload()(ids), expected) < 0.02


def test_an_adapter_that_rounding_would_lose_warns_and_survives_in_floats():
    model, x = with_lora(permuted_layer("nf4"), ["0"], lora_alpha=0.01), randn(5, 32)
    expected = model(x)
    with pytest.warns(UserWarning, match="rounded much of it away"):
        model.merge_adapter()
    model.unmerge_adapter()
    qk.dequantize_model(model)
    assert all(p.requires_grad == ("lora" in name) for name, p in model.named_parameters())
    assert relative_error(model.merge_and_unload()(x), expected) < 1e-5


@pytest.mark.parametrize("safe", [False, True])
def test_a_broken_adapter_changes_nothing(safe):
    model, x = with_lora(permuted_layer(), ["0"], lora_bias=True), randn(5, 32)
    wrapper = model.base_model.model[0]
    wrapper.lora_A["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter(safe_merge=safe)
    assert not wrapper.merged and torch.equal(wrapper.base_layer(x), permuted_layer()(x))


@pytest.mark.filterwarnings("ignore:.*tie")
def test_modules_to_save_become_floats_and_train(tmp_path):
    model = transformer("llama")
    qk.quantize_model(model, "int8", embedding="int8")
    model = with_lora(model, ["q_proj"], modules_to_save=["lm_head", "layers.0.mlp"])
    model(tokens()).logits.square().mean().backward()
    trained = [name for name, p in model.named_parameters() if p.grad is not None and "lora" not in name]
    assert len(trained) == 4
    torch.optim.SGD(model.parameters(), lr=1).step()
    expected = run(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(run(qk.from_pretrained(tmp_path)), expected) < 0.02


def test_trainer_trains_an_adapter_on_a_model_quantized_while_loading(tmp_path):
    hf, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    transformer("llama").save_pretrained(tmp_path)

    def base():
        return hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=qk.hf.QKernelsConfig("nf4")
        )

    model = with_lora(base(), init_lora_weights=True, task_type="CAUSAL_LM")
    arguments = hf.TrainingArguments(
        tmp_path / "run", max_steps=3, learning_rate=0.03, use_cpu=True, report_to=[]
    )
    hf.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens()]
    ).train()
    reopened = peft.PeftModel.from_pretrained(base(), tmp_path / "run" / "checkpoint-3")
    assert reopened(tokens(), labels=tokens()).loss < base()(tokens(), labels=tokens()).loss - 0.1


@pytest.mark.slow
def test_a_pickled_model_merges_and_saves_in_another_process(tmp_path):
    model = transformer("llama")
    qk.quantize_model(model, "int8")
    model = with_lora(model)
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    code = "import pickle; m = pickle.load(open('model.pickle', 'rb')); "
    code += "m.merge_and_unload(safe_merge=True).save_pretrained('merged')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert relative_error(run(qk.from_pretrained(tmp_path / "merged")), run(model)) < 0.02


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("adapters_first", [False, True])
def test_a_merge_into_tied_codes_outlasts_tie_weights(target, adapters_first, tmp_path):
    model = with_lora(transformer("llama"), [target]) if adapters_first else transformer("llama")
    qk.quantize_model(model, "int8", embedding="int8")
    model = model if adapters_first else with_lora(model, [target])
    expected = run(model)
    merged = pickle.loads(pickle.dumps(model)).merge_and_unload()
    merged.tie_weights()
    merged.save_pretrained(tmp_path)
    for opened in (merged, qk.from_pretrained(tmp_path), qk.dequantize_model(copy.deepcopy(merged))):
        opened.tie_weights()
        assert relative_error(run(opened), expected) < 0.02
