"""Any of transformers' architectures, built tiny from its default config, and an input for it."""

import inspect
import re

import torch
import transformers
from torch.utils import _pytree as pytree
from transformers.models.auto import modeling_auto as auto

LAYERS, VOCABULARY, MOST_PARAMETERS = 2, 320, 10_000_000

# The first head that an architecture has is the one that is built.
HEADS = (
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "",
)
DEPTH = r"(.*_)?(num_(\w+_)?layers|n_layers?|(en|de)coder_layers|num_blocks|depth)"
# A size that is larger comes down to that of the first pattern that matches its name.
SIZES = {
    DEPTH: LAYERS,
    r".*vocab_size(_per_layer_input)?": VOCABULARY,
    r"(.*_)?(qk_rope_head_dim|qk_nope_head_dim|rotary_dim|state_size|d_state|state_dim|chunk_size)": 8,
    r"(.*_)?(head_dim|head_size|d_head|d_kv|dim_head|kv_channels|headdim)": 16,
    r"(mamba|ssm)_(n|num)_heads": 8,
    r"(.*_)?(heads|n_head|num_experts|local_experts|routed_experts)": 4,
    r"(.*_)?(experts_per_tok(en)?|moe_topk|moe_k|top_k|top_k_experts)": 2,
    r"(.*_)?(n_groups?|topk_group|first_k_dense_replace|num_dense_layers|shared_experts)": 1,
    r".*(intermediate|ffn|_ff|dff|_inner|mlp_dim|mlp_hidden|feed_?forward).*": 96,
    r"(.*_)?(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_(size|dim)|hidden_dim|width)|dim": 64,
    r"(.*_)?(projection_dim|proj_dim|lora_rank|hidden_size_per_layer_input)": 64,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"max_source_positions": 32,
    r"image_size": 128,
}
# These follow from the others.
DERIVED = r"_.*|out_features|out_indices|stage_names|per_layer_config|num_feat_extract_layers|qk_head_dim"
# What the patterns get wrong, and what a default config leaves open.
CHANGES = {
    "mamba|falcon_mamba": {"intermediate_size": 128},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "minimax": {"block_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deepseek_v2|dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan.*|ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "esm|wav2vec2-bert": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "mobilebert": {"embedding_size": 32, "true_hidden_size": 128},
    "mimi.*": {"upsample_groups": 64, "num_filters": 8, "codebook_size": 64},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "qwen2(_5)?_vl_text|glm4v_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "(donut-)?swin": {"image_size": 224},
    "xmod": {"default_language": "en_XX"},
}


def names():
    return sorted({name for head in HEADS for name in _classes(head)})


def _classes(head):
    return getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES" if head else "MODEL_MAPPING_NAMES")


def _model_class(name):
    found = next(_classes(head)[name] for head in HEADS if name in _classes(head))
    return getattr(transformers, found if isinstance(found, str) else found[0])


def _shrunk_list(name, values, depths):
    if name.endswith("depths"):
        return [1] * len(values)
    if name.endswith("heads"):
        return [2] * len(values)
    if name in ("conv_dim", "hidden_sizes", "embed_dim", "embed_dims"):  # One for each stage.
        return [min(value, 32 * (1 + index // 2)) for index, value in enumerate(values)]
    if name == "mrope_section":
        return [2, 3, 3]
    if len(values) in depths and len(values) > 4:  # One for each layer, so keep two kinds.
        return [values[0], next((kind for kind in values if kind != values[0]), values[0])]
    return values


def _shrunk(config):
    config = {name: value for name, value in config.items() if not re.fullmatch(DERIVED, str(name))}
    depths = [value for name, value in config.items() if re.fullmatch(DEPTH, str(name))]

    def shrunk(name, value):
        if isinstance(value, dict):
            return _shrunk(value)
        if isinstance(value, (list, tuple)):
            return _shrunk_list(name, value, depths)
        if type(value) is not int or re.search(r"divis|multiple|mult$|period|freq", name):
            return value
        if re.search(r"token(_id|_index)?$", name) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 32
        return min(
            value, next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
        )

    tiny = {name: shrunk(str(name), value) for name, value in config.items()}
    if tiny.get("qk_rope_head_dim") and config.get("head_dim") == config["qk_rope_head_dim"]:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    for pattern, changes in CHANGES.items():
        if re.fullmatch(pattern, str(config.get("model_type"))):
            tiny |= changes
    return tiny


def build(name):
    """The model in fp32, with no tensor left at the zeros or ones that would hide its being dropped."""
    cls = _model_class(name)
    config = cls.config_class(**_shrunk(cls.config_class().to_dict()))
    with torch.device("meta"):
        count = cls(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = cls(config).float().eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter == parameter.flatten()[:1]).all():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def _setting(config, *names, default):
    configs = (getattr(config, part, None) for part in ("vision_config", "encoder_config"))
    values = (getattr(part, name, None) for part in (*configs, config) for name in names)
    return next(filter(None, values), default)


def _inputs(model):
    """Guesses, from the fewest arguments to the most."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    side = _setting(config, "image_size", default=64)
    image = _setting(config, "num_channels", default=3), *((side, side) if type(side) is int else side)
    bins = _setting(
        config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80
    )
    shapes = {
        "pixel_values": [image, (_setting(config, "num_frames", default=2), *image)],
        "input_features": [(bins, 64), (64, bins)],
        "input_values": [(4000,), (1, 4000), (_setting(config, "max_length", default=64), bins)],
    }
    taken = inspect.signature(model.forward).parameters
    ids = torch.randint(3, 30, (2, 2, 16), generator=generator)
    text = {name: t for name, t in zip(("input_ids", "decoder_input_ids"), ids, strict=True) if name in taken}
    for name in (name for name in shapes if name in taken):
        for shape in shapes[name]:
            yield {**text, name: torch.randn(2, *shape, generator=generator)}
    yield text


@torch.no_grad()
def run(model, inputs):
    """The logits or, if there are none, the first float output."""
    torch.manual_seed(0)  # Some mask or sample even in evaluation mode.
    output = model(**inputs)
    leaves = pytree.tree_leaves([getattr(output, "logits", None), output])
    return next(t for t in leaves if isinstance(t, torch.Tensor) and t.is_floating_point() and t.dim())


def example(model):
    """An input that the float model takes, and its output."""
    problem = None
    for inputs in _inputs(model):
        try:
            output = run(model, inputs)
            if output.isfinite().all() and output.any() and torch.equal(output, run(model, inputs)):
                return inputs, output
        except Exception as error:
            problem = problem or error
    raise ValueError(f"no input was found for it: {problem!r}")


def kinds(model, inputs):
    classes = " ".join(type(module).__name__ for module in model.modules())
    is_text, pair = inputs.keys() <= {"input_ids", "decoder_input_ids"}, "decoder_input_ids" in inputs
    found = {
        "decoder": is_text and not pair and model.can_generate(),
        "encoder": is_text and not pair and not model.can_generate(),
        "encoder-decoder": pair,
        "vision": "pixel_values" in inputs,
        "speech": inputs.keys() & {"input_features", "input_values"},
        "state-space or recurrent": re.search(
            r"Mamba|Bamba|FalconH1|Rwkv|Recurrent|DeltaNet|xLSTM|Lightning", classes
        ),
        "MoE": re.search(r"Expert|SparseMLP", classes),
    }
    return [kind for kind, is_one in found.items() if is_one]
