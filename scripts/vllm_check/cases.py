"""The models and recipes to try, and what should come of each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import qkernels as qk

TOKENS = torch.randint(256, (24,), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", {}),
    "tied": ("Llama", {"tie_word_embeddings": True}),
    "biased": ("Llama", {"attention_bias": True}),
    "narrow": ("Llama", {"num_key_value_heads": 1}),
    "gemma2": ("Gemma2", {"tie_word_embeddings": True, "attn_logit_softcapping": None}),
    "qwen3_moe": ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt_oss": ("GptOss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def build(name: str) -> Any:
    family, changes = MODELS[name]
    cls = getattr(transformers, f"{family}ForCausalLM")
    torch.manual_seed(0)
    model = cls(cls.config_class(**{**SIZES, **changes})).eval()
    for index, parameter in enumerate(model.parameters()):  # So that taking a neighbour's scale shows.
        parameter.data *= 1.5 ** (index % 3)
    return model


@dataclass(frozen=True)
class Case:
    """``schemes`` are vLLM's classes for it. A control is a bad export, whose logits must differ."""

    model: str
    quantize: Callable[[Any], object]
    schemes: str = ""
    refusal: str | None = None
    rounds_again: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    spoil: Callable[[dict[str, Any]], object] | None = None

    @property
    def control(self) -> bool:
        return self.spoil is not None or self.options.get("vllm") is False


def recipe(*formats: str, **options: Any) -> Callable[[Any], object]:
    return lambda model: qk.quantize_model(model, *formats, **options, calibrate=lambda m: m(TOKENS[None]))


def both(first: Callable[[Any], object], second: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda model: (first(model), second(model))


def rotated(*formats: str, sizes: dict[str, int] | None = None) -> Callable[[Any], object]:
    def quantize(model: Any) -> None:
        for name, layer in list(model.named_modules()):
            if name.endswith("_proj"):
                size = (sizes or {}).get(name.rpartition(".")[2], 64)
                model.set_submodule(name, qk.nn.Linear.from_float(layer, *formats, rotate=size))

    return quantize


def drop_last_rotation(config: dict[str, Any]) -> None:
    config["transform_config"]["config_groups"]["hadamard64"]["apply"][0]["targets"].pop()


INT8_ZP, INT8_INPUT_ZP = "int8:1:128:fp16:floor:zp", "int8:-1:-1:fp32:floor:zp"
FLOAT_EXPERTS = recipe("int8", "int8", skip=["lm_head", "experts"])
MIXED_QKV = both(recipe("int8", "int8", skip=["lm_head", "k_proj"]), recipe("fp8", "fp8"))
FOR_OTHERS = {"vllm": False}

CASES = {
    "W8A8": Case("llama", recipe("int8", "int8"), "W8A8Int8"),
    "W8A8, static": Case("llama", recipe("int8_tensor", "int8_tensor", static=True), "W8A8Int8"),
    "W8A8, input zero point": Case("llama", recipe("int8", INT8_INPUT_ZP, static=True), "W8A8Int8"),
    "FP8": Case("biased", recipe("fp8", "fp8"), "W8A8Fp8"),
    "FP8, fused fp8_tensor": Case("llama", recipe("fp8_tensor", "fp8_tensor", static=True), "W8A8Fp8"),
    "FP8, blocks": Case("llama", recipe("fp8_block", "fp8_group"), "W8A8Fp8"),
    **{
        f"weight-only {name}": Case("llama", recipe(name), "W8A16Fp8")
        for name in ("fp8", "fp8_tensor", "fp8_block")
    },
    **{
        f"weight-only {name}": Case("llama", recipe(name), "WNA16")
        for name in ("int4", "int4_group", "int4_zp", "int8", "int8_tensor", "int8_group", INT8_ZP)
    },
    "MXFP8": Case("llama", recipe("mxfp8", "mxfp8"), "W8A8Mxfp8"),
    "weight-only mxfp8": Case("llama", recipe("mxfp8"), "W8A8Mxfp8"),
    "MXFP4": Case("llama", recipe("mxfp4", "mxfp4"), "W4A4Mxfp4"),
    "weight-only mxfp4": Case("llama", recipe("mxfp4"), "W4A4Mxfp4"),
    "NVFP4": Case("llama", recipe("nvfp4", "nvfp4", static=True), "W4A4Fp4", rounds_again=True),
    "weight-only nvfp4": Case("llama", recipe("nvfp4"), "W4A4Fp4", rounds_again=True),
    "nvfp4 where nothing is fused": Case(
        "llama", recipe("nvfp4", skip=["lm_head", "[qkv]_proj", "gate_proj", "up_proj"]), "W4A4Fp4"
    ),
    "two formats": Case(
        "llama", both(recipe("int4_zp", skip=["lm_head", "self_attn"]), recipe("fp8", "fp8")), "WNA16 W8A8Fp8"
    ),
    "quantized head": Case("llama", recipe("int8", "int8", skip=()), "W8A8Int8"),
    "quantized head, once tied": Case("tied", recipe("int4", skip=()), "WNA16"),
    "embedding": Case("llama", recipe("int4_group", embedding="int8"), "WNA16"),
    "embedding, tied head": Case("tied", recipe("int4_group", embedding="int4_group"), "WNA16"),
    "embedding, tied W8A8 head": Case("tied", recipe("int8", "int8", embedding="int8"), "W8A8Int8"),
    "embedding, Gemma 2": Case("gemma2", recipe("int8", embedding="int8"), "WNA16"),
    "folded smoothing": Case("biased", recipe("int8", "int8", smooth=0.5, fold=True), "W8A8Int8"),
    "folded smoothing, static": Case(
        "llama", recipe("fp8", "fp8_tensor", smooth="auto", static=True, fold=True), "W8A8Fp8"
    ),
    "folded smoothing, Gemma 2": Case("gemma2", recipe("int4_zp", smooth=0.5, fold=True), "WNA16"),
    "rotated W4A16": Case("llama", rotated("int4_zp"), "WNA16"),
    "rotated W8A8, two sizes": Case("llama", rotated("int8", "int8", sizes={"down_proj": 128}), "W8A8Int8"),
    **{
        f"{model}, float experts": Case(model, FLOAT_EXPERTS, "W8A8Int8")
        for model in ("qwen3_moe", "mixtral")
    },
    **{
        f"{model}, {' '.join(formats)}": Case(model, recipe(*formats), schemes)
        for model in ("qwen3_moe", "mixtral")
        for formats, schemes in {
            ("int8", "int8"): "W8A8Int8 W8A8Int8MoEMethod",
            ("int8_tensor", "int8"): "W8A8Int8 W8A8Int8MoEMethod",
            ("fp8", "fp8"): "W8A8Fp8 W8A8Fp8MoEMethod",
            ("fp8_tensor", "fp8"): "W8A8Fp8 W8A8Fp8MoEMethod",
            ("fp8_block", "fp8_group"): "W8A8Fp8 W8A8Fp8MoEMethod",
            ("int4_group",): "WNA16 WNA16MoEMethod",
            ("int4_zp",): "WNA16 WNA16MoEMethod",
            ("int8",): "WNA16 WNA16MoEMethod",
            ("mxfp8", "mxfp8"): "W8A8Mxfp8 W8A8Mxfp8MoEMethod",
            ("mxfp4", "mxfp4"): "W4A4Mxfp4 W4A4Mxfp4MoEMethod",
            ("mxfp4",): "W4A4Mxfp4 PackedMxfp4MoEMethod",
        }.items()
    },
    "qwen3_moe, nvfp4": Case(
        "qwen3_moe", recipe("nvfp4", skip=["lm_head", "self_attn"]), "W4A4Nvfp4MoEMethod"
    ),
    "mixtral, experts in their own format": Case(
        "mixtral", both(FLOAT_EXPERTS, recipe("int4")), "W8A8Int8 WNA16MoEMethod"
    ),
    "mixtral, one layer's experts float": Case(
        "mixtral", recipe("int4", skip=["lm_head", "0.mlp.experts"]), "WNA16 WNA16MoEMethod"
    ),
    "q, k and v in different formats": Case("llama", MIXED_QKV, refusal="formats differ"),
    "only k float": Case("llama", recipe("int8", skip=["lm_head", "k_proj"]), refusal="all of them, or none"),
    "fp8_group weights": Case("llama", recipe("fp8_group"), refusal="no scheme"),
    "dynamic int8_tensor input": Case("llama", recipe("int8", "int8_tensor"), refusal="no scheme"),
    "fp8_block, static input": Case(
        "llama", recipe("fp8_block", "fp8_tensor", static=True), refusal="no scheme"
    ),
    "fp8_block, 64 rows of k": Case("narrow", recipe("fp8_block", "fp8_group"), refusal="multiple of 128"),
    "weight-only fp8 experts": Case("mixtral", recipe("fp8"), refusal="no scheme for experts"),
    "gpt-oss experts": Case("gpt_oss", recipe("mxfp4"), refusal="in one tensor"),
    "Gemma 2, quantized head": Case("gemma2", recipe("int8", skip=()), refusal="ties"),
    "unfolded smoothing": Case("llama", recipe("int8", "int8", smooth=0.5), refusal="fold=True"),
    "rotation with a bias": Case("biased", rotated("int8"), refusal="bias"),
    "q and k rotated differently": Case(
        "llama", rotated("int8", sizes={"k_proj": 32}), refusal="rotations differ"
    ),
    "control: experts not ignored": Case(
        "qwen3_moe",
        FLOAT_EXPERTS,
        spoil=lambda config: config.update(ignore=[n for n in config["ignore"] if "experts" not in n]),
    ),
    "control: a rotation left out": Case("llama", rotated("int8"), spoil=drop_last_rotation),
    "control: nvfp4 scales not shared": Case("llama", recipe("nvfp4"), rounds_again=True, options=FOR_OTHERS),
    "control: q, k and v in different formats": Case("llama", MIXED_QKV, options=FOR_OTHERS),
}
