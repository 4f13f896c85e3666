"""The written checkpoints, changed into the other ways that such models are found."""

import itertools
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels.io.foreign import is_foreign
from tests.layouts import checkpoints
from tests.layouts.checkpoints import ROOT, assert_as_written, edited

transformers = pytest.importorskip("transformers")

DOWN = "model.layers.0.mlp.down_proj"


def in_float32(folder):
    return qk.from_pretrained(folder, input=None, dtype=torch.float32)


def renamed(old, new):
    return lambda tensors: tensors.update({k.replace(old, new): tensors.pop(k) for k in list(tensors)})


def no_settings(config):
    del config["quantization_config"]


def test_a_float_model_is_not_foreign(tmp_path):
    assert not is_foreign(tmp_path) and not is_foreign(edited("awq", tmp_path, config=no_settings))


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-4-act-order", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4-moe", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(name, file, settings, tmp_path):
    folder = edited(name, tmp_path, config=no_settings)
    (folder / file).write_text(json.dumps(settings), encoding="utf-8-sig")
    (folder / "model.safetensors").rename(folder / "model-4bit-32g.safetensors")
    assert_as_written(in_float32(folder), name)


def test_modelopt_need_not_name_its_method(tmp_path):
    folder = edited("modelopt-fp8-moe", tmp_path, lambda settings: settings.pop("quant_method"))
    (folder / "hf_quant_config.json").unlink()
    assert_as_written(in_float32(folder), "modelopt-fp8-moe")


def test_autogptq_files_have_zero_biases_and_may_lack_g_idx(tmp_path):
    def change(tensors):
        for key in [key for key in tensors if key.endswith("g_idx")]:
            del tensors[key]
            tensors[key.replace("g_idx", "bias")] = torch.zeros(
                tensors[key.replace("g_idx", "scales")].shape[1]
            )
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)

    def old(config):
        config["architectures"] = ["LLaMAForCausalLM"]
        del config["dtype"]

    folder = edited("gptq-3", tmp_path, weights=change, config=old)
    assert_as_written(in_float32(folder), "gptq-3")
    assert qk.from_pretrained(folder).dtype == checkpoints.tensors(folder)["model.norm.weight"].dtype


def test_the_written_files_have_the_hard_cases():
    def layer(name, path="model.layers.0.self_attn.q_proj"):
        return qk.from_pretrained(ROOT / name).get_submodule(path)

    for name in ("gptq-2", "gptq-3", "gptq-4-act-order", "gptq-8-per-channel"):
        weight = layer(name).weight
        assert weight.zero_point.min() == weight.format.code_range[0], "a stored zero point of 0"
    assert layer("gptq-4-act-order").permutation is not None and layer("gptq-2").permutation is None
    symmetric = layer("gptq-4-symmetric-moe").weight
    assert symmetric.zero_point is None and symmetric.scale.min() < 0
    assert layer("ct-w4a16-hadamard").rotate == 32
    experts = layer("ct-nvfp4-moe", "model.layers.0.mlp.experts")
    assert isinstance(experts, qk.nn.Experts) and len(experts.up_proj.weight.global_scale.unique()) > 1
    mixed = qk.from_pretrained(ROOT / "auto-round-gptq-mixed").modules()
    assert {m.weight_format.bits for m in mixed if isinstance(m, qk.nn.Linear)} == {2, 4, 8}


def test_codes_and_scales_keep_their_bits():
    stored = checkpoints.tensors(ROOT / "ct-fp8-dynamic")
    weight = in_float32(ROOT / "ct-fp8-dynamic").get_submodule(DOWN).weight
    assert torch.equal(weight.codes(), stored[f"{DOWN}.weight"].view(torch.uint8))
    assert weight.scale.dtype == torch.bfloat16 and torch.equal(weight.scale, stored[f"{DOWN}.weight_scale"])


def test_a_static_input_keeps_its_zero_point():  # Products would show a wrong one only where they saturate.
    layer = qk.from_pretrained(ROOT / "ct-mixed").get_submodule(DOWN)
    assert layer.input_zero_point == checkpoints.tensors(ROOT / "ct-mixed")[f"{DOWN}.input_zero_point"] != 0


@pytest.mark.parametrize("name", ["weight_scale", "scale"])
def test_fp8_scales_have_several_names(name, tmp_path):
    folder = edited("fp8-block", tmp_path, weights=renamed("weight_scale_inv", name))
    assert_as_written(in_float32(folder), "fp8-block")


@pytest.mark.parametrize("scale", ["input_scale", "activation_scale"])
def test_static_fp8_inputs_match_modelopts(scale, tmp_path):
    settings = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}
    folder = edited(
        "modelopt-fp8-moe", tmp_path, None, renamed("input_scale", scale), lambda c: c.update(settings)
    )
    wanted = checkpoints.logits(qk.from_pretrained(ROOT / "modelopt-fp8-moe"))
    assert torch.equal(checkpoints.logits(qk.from_pretrained(folder)), wanted)


def test_modelopt_mixes_algorithms_and_scales_inputs(tmp_path):
    factors = torch.linspace(0.5, 2, 128)

    def change(tensors):
        other = checkpoints.tensors(ROOT / "modelopt-fp8-per-channel")
        tensors |= {key: t for key, t in other.items() if "self_attn" in key}
        for key in [key for key in tensors if "self_attn" in key and key not in other]:
            del tensors[key]
        tensors[f"{DOWN}.pre_quant_scale"] = factors

    algorithms = {"self_attn": "FP8_PER_CHANNEL_PER_TOKEN", "mlp": "W4A16_NVFP4"}
    layers = {f"model.layers.0.{name}": {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    model = in_float32(edited("modelopt-nvfp4-weights", tmp_path, lambda s: s.update(mixed), change))
    for name, prefix, divisor in [
        ("modelopt-fp8-per-channel", "model.layers.0.self_attn.q_proj", 1),
        ("modelopt-nvfp4-weights", DOWN, factors),
    ]:
        record = checkpoints.expected(name)
        found = checkpoints.product(model, prefix, record["probes"][record["columns"][prefix]] / divisor)
        torch.testing.assert_close(found, record["products"][prefix], rtol=0, atol=2e-5)


def test_the_gate_and_up_projections_keep_their_own_tensor_scales(tmp_path):
    def change(tensors):  # Halving the up projection and doubling the down one leaves the model as it was.
        for key in [key for key in tensors if "experts.1." in key and key.endswith("weight_scale_2")]:
            tensors[key] = tensors[key] * (0.5 if "up_proj" in key else 2 if "down_proj" in key else 1)

    model = in_float32(edited("modelopt-nvfp4-moe", tmp_path, weights=change))
    assert torch.equal(checkpoints.logits(model), checkpoints.logits(in_float32(ROOT / "modelopt-nvfp4-moe")))


def test_experts_may_differ_in_needing_zero_points_and_an_order(tmp_path):
    prefix = "model.layers.0.mlp.experts.1.down_proj"

    def change(tensors):
        tensors[f"{prefix}.qzeros"] -= 0x11111111
        tensors[f"{prefix}.g_idx"] = tensors[f"{prefix}.g_idx"].sort().values

    model = in_float32(edited("gptq-v2-act-order-moe", tmp_path, weights=change))
    down, record = (
        model.get_submodule("model.layers.0.mlp.experts.down_proj"),
        checkpoints.expected("gptq-v2-act-order-moe"),
    )
    assert [z.unique().tolist() for z in down.weight.zero_point] == [[0], [-1], [0]]
    assert torch.equal(down.permutation[1], torch.arange(64, dtype=torch.int32))
    other = prefix.replace(".1.", ".2.")
    torch.testing.assert_close(
        checkpoints.product(model, other, record["probes"][64]), record["products"][other]
    )


def tie(config):
    config["tie_word_embeddings"] = True


def saved_and_opened(model, folder):
    model.save_pretrained(folder / "again")
    again = qk.from_pretrained(folder / "again")
    assert torch.equal(checkpoints.logits(again), checkpoints.logits(model))
    return again


def test_a_tied_head_shares_a_float_table():
    model = qk.from_pretrained(ROOT / "ct-w4a16-sharded")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tied_head_shares_a_quantized_table(tmp_path):
    def headless(tensors):
        for key in [key for key in tensors if key.startswith("lm_head")]:
            del tensors[key]

    model = in_float32(edited("ct-mixed", tmp_path, weights=headless, config=tie))
    for one in (model, saved_and_opened(model, tmp_path)):
        assert one.lm_head.weight_data.data_ptr() == one.model.embed_tokens.weight_data.data_ptr()


@pytest.mark.parametrize("table", ["quantized", "float"])
def test_a_head_with_codes_of_its_own_is_not_tied(table, tmp_path):
    def float_table(tensors):
        for key in [key for key in tensors if "embed_tokens" in key]:
            del tensors[key]
        values = in_float32(ROOT / "ct-mixed").model.embed_tokens.weight.dequantize()
        tensors["model.embed_tokens.weight"] = values

    model = in_float32(
        edited("ct-mixed", tmp_path, weights=float_table if table == "float" else None, config=tie)
    )
    model.tie_weights()
    assert_as_written(model, "ct-mixed")
    saved_and_opened(model, tmp_path)


def test_a_vision_model_is_renamed_as_transformers_would(tmp_path):
    text = json.loads((ROOT / "gptq-2" / "config.json").read_text())
    settings = text.pop("quantization_config")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **sizes}
    whole = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=63)
    transformers.LlavaForConditionalGeneration(whole).save_pretrained(tmp_path / "float")

    def change(tensors):
        renamed("model.", "language_model.model.")(tensors)
        renamed("lm_head.", "language_model.lm_head.")(tensors)
        tensors |= {
            k: t for k, t in checkpoints.tensors(tmp_path / "float").items() if "language_model" not in k
        }

    def config(config):
        config.clear()
        config |= json.loads((tmp_path / "float" / "config.json").read_text())
        config["text_config"]["quantization_config"] = settings

    model = in_float32(edited("gptq-2", tmp_path, weights=change, config=config))
    assert isinstance(model, transformers.LlavaForConditionalGeneration)
    torch.testing.assert_close(
        checkpoints.logits(model), checkpoints.expected("gptq-2")["logits"], rtol=0, atol=1e-4
    )
    saved_and_opened(model, tmp_path)


@pytest.mark.parametrize("name", ["awq-moe", "ct-w8a8-moe"])
def test_a_quantized_router_gets_its_values(name, tmp_path):
    router, donor = "model.layers.0.mlp.gate", "model.layers.0.self_attn.k_proj"

    def change(tensors):  # Its three rows are the first of another layer's.
        del tensors[f"{router}.weight"]
        for key in [key for key in tensors if key.startswith(donor)]:
            width = 3 if key.endswith("scales") else 1
            tensors[key.replace(donor, router)] = (
                tensors[key][:, :width] if "awq" in name else tensors[key][:3]
            ).clone()

    folder = edited(name, tmp_path, weights=change)
    model = in_float32(folder)
    assert torch.equal(model.get_submodule(router).weight, model.get_submodule(donor).weight.dequantize()[:3])
    saved_and_opened(model, tmp_path)
    if name == "ct-w8a8-moe":
        with pytest.raises(ValueError, match=r"mlp.gate.*runs in float, so its input cannot be int8"):
            qk.from_pretrained(folder)


def test_experts_with_biases_and_alternating_rows_may_be_stored_one_by_one(tmp_path):
    owner = "model.layers.0.mlp.experts"
    rows = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}

    def change(tensors):
        fused = {key.rpartition(".")[2]: tensors.pop(key) for key in list(tensors) if key.startswith(owner)}
        for name, expert in itertools.product(rows, range(3)):
            for old, new in {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}.items():
                part = fused[f"{'down' if name == 'down' else 'gate_up'}_proj_{old}"][expert, rows[name]]
                tensors[f"{owner}.{expert}.{name}_proj.{new}"] = (
                    part.flatten(1) if old == "blocks" else part
                ).clone()

    settings = json.loads((ROOT / "ct-mxfp4" / "config.json").read_text())["quantization_config"]
    model = in_float32(edited("gpt-oss", tmp_path, lambda old: old.update(settings), change))
    wanted = checkpoints.expected("gpt-oss")["logits"]
    torch.testing.assert_close(checkpoints.logits(model), wanted, rtol=0, atol=1e-4)
    saved_and_opened(model, tmp_path)


def test_a_subclass_of_linear_is_replaced_only_if_it_just_multiplies(tmp_path, monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.FalconForCausalLM(transformers.FalconConfig(**sizes)).eval()
    path = "transformer.h.0.mlp.dense_4h_to_h"
    layer = model.get_submodule(path)
    weight = qk.quantize(layer.weight.detach(), "fp8_block")
    layer.weight.data = weight.dequantize()
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    codes = {f"{path}.weight": weight.data, f"{path}.weight_scale_inv": weight.scale}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | codes)
    opened = in_float32(tmp_path)
    assert isinstance(opened.get_submodule(path), qk.nn.Linear)
    torch.testing.assert_close(checkpoints.logits(opened), checkpoints.logits(model))

    monkeypatch.setattr(type(layer), "forward", lambda self, x: 2 * x @ self.weight.T)
    kept = in_float32(tmp_path).get_submodule(path)
    assert type(kept) is type(layer) and torch.equal(kept.weight, layer.weight)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_an_export_reopens_with_its_own_rule_for_mx_inputs(format, tmp_path):
    model = qk.dequantize_model(in_float32(ROOT / "awq"))
    qk.quantize_model(model, format, format)
    qk.export_compressed_tensors(model, tmp_path)
    assert torch.equal(checkpoints.logits(qk.from_pretrained(tmp_path)), checkpoints.logits(model))


def test_the_input_format_can_be_chosen():
    layer = qk.from_pretrained(ROOT / "gptq-2", input="int8").get_submodule(DOWN)
    assert layer.input_format == qk.FORMATS["int8"]
    layer = qk.from_pretrained(ROOT / "ct-mixed", input="fp8_tensor").get_submodule(DOWN)
    assert layer.input_format == qk.FORMATS["fp8_tensor"] and layer.input_scale is None


def test_generation_settings_are_kept(tmp_path):
    folder = edited("awq", tmp_path)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7], "repetition_penalty": 1.5}')
    settings = qk.from_pretrained(folder).generation_config
    assert (settings.eos_token_id, settings.repetition_penalty) == ([2, 7], 1.5)
    (folder / "generation_config.json").unlink()
    assert qk.from_pretrained(folder).generation_config.eos_token_id == 2


def test_the_model_does_not_depend_on_its_files(tmp_path):
    folder = edited("ct-fp8-dynamic", tmp_path)
    model = qk.from_pretrained(folder)
    before, file = checkpoints.logits(model), folder / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert torch.equal(checkpoints.logits(model), before)


@pytest.mark.parametrize("name", ["fp8-block", "awq-moe", "gpt-oss", "bnb-nf4-double"])
def test_no_float_weight_is_made_for_a_quantized_layer(name, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float16 and not result.is_meta:
                self.size = max(self.size, result.untyped_storage().nbytes() // 2)
            return result

    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    with Largest() as largest:
        model = qk.from_pretrained(ROOT / name, dtype=torch.float16)
    assert largest.size == max(parameter.numel() for parameter in model.parameters())


def test_the_model_goes_to_its_device():
    model = qk.from_pretrained(ROOT / "ct-nvfp4-moe", device="meta")
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
