"""Small models with random weights, and inputs for them."""

import pytest
import torch

import qkernels as qk

VOCABULARY = 256

# Between them they use every tensor that a layer can hold.
RECIPES = {
    "w8a8": {"weight": "int8", "input": "int8", "smooth": 0.5},
    "static": {"weight": "fp8", "input": "fp8_tensor", "static": True},
    "nvfp4": {"weight": "nvfp4", "input": "nvfp4", "static": True, "smooth": 0.5},
    "mxfp6": {"weight": "mxfp6", "input": "mxfp8"},
    "nf4": {"weight": "nf4"},
    "simulated": {"weight": "mxfp4", "input": "int8_tensor", "static": True, "smooth": 0.5, "simulate": True},
    "zero points": {"weight": "int4_zp", "input": "int8:-1:-1:bf16:floor:zp", "static": True, "smooth": 0.5},
}


def randn(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def correlated(rows, cols, seed=1):
    """Inputs like a real layer's: a few strong directions, and a few large channels."""
    mixing = torch.eye(cols) + randn(cols, 8, seed=90) @ randn(8, cols, seed=91) / 3
    return randn(rows, cols, seed=seed) @ mixing * randn(cols, seed=92).exp() / 4


def tokens(batch=2, length=16, seed=1):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def mlp(seed=0, width=40, hidden=33):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(width, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 8))


def quantized_mlp(**recipe):
    model = mlp()
    qk.quantize_model(model, **recipe, calibrate=lambda model: model(randn(64, 40)))
    return model


def transformer(kind, seed=0, **changes):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = dict(sizes, vocab_size=VOCABULARY, max_position_embeddings=64, bos_token_id=0, eos_token_id=0)
    decoder = dict(text, intermediate_size=128, num_key_value_heads=2, head_dim=16, tie_word_embeddings=True)
    mixture = dict(decoder, num_experts_per_tok=2, num_local_experts=4)
    name, config = {
        "mixtral": ("MixtralForCausalLM", mixture),
        "gpt_oss": ("GptOssForCausalLM", dict(mixture, intermediate_size=64)),
        "llama4": ("Llama4ForCausalLM", dict(mixture, intermediate_size_mlp=128, pad_token_id=0)),
        "phi3": ("Phi3ForCausalLM", dict(decoder, pad_token_id=0)),
        "gemma3": ("Gemma3ForCausalLM", decoder),
        "rwkv": ("RwkvForCausalLM", text),
        "mamba2": ("Mamba2ForCausalLM", dict(text, num_heads=8, head_dim=16, n_groups=1, state_size=8)),
        "falcon_mamba": ("FalconMambaForCausalLM", text),
        "gpt2": ("GPT2LMHeadModel", text),
        "llama": ("LlamaForCausalLM", decoder),
        "gemma": ("GemmaForCausalLM", decoder),
        "bert": ("BertForMaskedLM", dict(text, intermediate_size=128)),
        "vit": ("ViTForImageClassification", dict(sizes, intermediate_size=128, image_size=16, patch_size=4)),
    }[kind]
    cls = getattr(hf, name)
    torch.manual_seed(seed)
    return cls(cls.config_class(**{**config, **changes})).eval()


def saved(model, path, shard="1GB", **special_tokens):
    """A folder with the model, and a tokenizer whose tokens are bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # This special token is past the model's vocabulary, so reading it out of the text would be an error.
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", **special_tokens).save_pretrained(
        path
    )
    model.save_pretrained(path, max_shard_size=shard)
    return path


def run(model):
    """A transformer's logits for a fixed input."""
    is_vision = model.config.model_type == "vit"
    with torch.no_grad():
        return model(randn(2, 3, 16, 16) if is_vision else tokens()).logits


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm().detach() / expected.double().norm().detach())


def snapshot(model):
    """Which modules, tensors and hooks the model has, to show that a refusal changed nothing."""
    modules = [(n, m, m.training, len(m._forward_pre_hooks)) for n, m in model.named_modules()]
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return modules, [(n, id(t), t.flatten().view(torch.uint8).tolist()) for n, t in tensors]
