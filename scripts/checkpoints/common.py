"""Tiny models for other tools to quantize, and a record of what each tool says its own files hold.

The scripts beside this one write tests/layouts/written; `make checkpoints` runs them all. None of them
imports qkernels. Each takes the names of the checkpoints to write, and by default writes all of its own.
"""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

CHECKPOINTS = Path(__file__).resolve().parents[2] / "tests" / "layouts" / "written"
VOCABULARY = 64
IDS = torch.arange(5, 5 + 7 * 8, 7)[None]
Tensors = dict[str, Tensor]

_EXPERTS = {
    "llama": {},
    "qwen2": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
}


def tiny(folder: Path, kind: str = "llama", hidden: int = 64, inner: int = 128, **options: Any) -> str:
    """Saves a random one-layer model and a tokenizer."""
    torch.manual_seed(0)
    if kind == "qwen3_moe":
        options["moe_intermediate_size"] = inner
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=1,
        num_attention_heads=hidden // 32,
        head_dim=32,
        initializer_range=0.1,
        **{
            "num_key_value_heads": 1,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "pad_token_id": 0,
            **_EXPERTS[kind],
            **options,
        },
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or parameter.dim() == 1:  # Zeros and ones would hide a tensor left unread.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder / "float")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2", "unk_token": "w3"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder / "float")
    return str(folder / "float")


def load(path: str | Path, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options)


def samples() -> Tensor:
    return torch.randint(4, VOCABULARY, (16, 32), generator=torch.manual_seed(1))


def probe(cols: int) -> Tensor:
    """Two inputs with no small value, so that their products show any one wrong weight."""
    steps = torch.arange(2 * cols, dtype=torch.float64).view(2, cols)
    return ((steps * 0.618034 % 1 + 0.5) * (steps * steps * 0.414214).sin().add(0.3).sign()).float()


def stored(folder: Path) -> Tensors:
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def layers(folder: Path, mark: str) -> dict[str, Tensors]:
    """The tensors of each layer that has one named ``mark``."""
    tensors = stored(folder)
    prefixes = [name.removesuffix(f".{mark}") for name in tensors if name.endswith(f".{mark}")]
    return {
        prefix: {n.removeprefix(f"{prefix}."): t for n, t in tensors.items() if n.startswith(f"{prefix}.")}
        for prefix in prefixes
    }


def _logits(folder: Path, weights: Tensors, scratch: Path) -> Tensor:
    """Of transformers' own float model, given the tool's dequantized weights."""
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    tensors = stored(folder)
    for prefix, weight in weights.items():
        tensors |= {prefix: weight.mT} if weight.dim() == 3 else {f"{prefix}.weight": weight}
    if config["model_type"] == "mixtral":  # llm-compressor writes names that transformers does not fuse.
        for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    scratch.mkdir()
    (scratch / "config.json").write_text(json.dumps(config))
    kept = {n: t.contiguous() for n, t in tensors.items() if not any(s in n for s in _NOT_FLOAT_WEIGHTS)}
    save_file(kept, scratch / "model.safetensors", {"format": "pt"})
    model, report = load(scratch, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    with torch.no_grad():
        return model(IDS).logits


_NOT_FLOAT_WEIGHTS = (".weight_", ".weight.", "_scale", "_blocks", "_zero_point")


def record(name: str, folder: Path, writer: str, weights: Tensors, inputs: Tensors | None = None) -> None:
    """Keeps a tool's files, with ``expected.pt`` beside them.

    Args:
        weights: the tool's own float32 dequantization of each layer, as ``[out, in]``.
        inputs: the tool's own rounding of :func:`probe`, for layers that quantize their input.
    """
    assert weights and all(weight.dtype == torch.float32 for weight in weights.values())
    products = {p: (probe(w.shape[-1]).double() @ w.double().mT).float() for p, w in weights.items()}
    rounded = {p: x.detach().float() @ weights[p].T for p, x in (inputs or {}).items()}
    expected = {
        "writer": f"{writer} {version(writer)}",
        "columns": {prefix: weight.shape[-1] for prefix, weight in weights.items()},
        "logits": _logits(folder, weights, folder.parent / "dequantized"),
        "probes": {w.shape[-1]: probe(w.shape[-1]) for w in weights.values()},
        "products": products,
        "products of rounded inputs": rounded,
    }
    target = CHECKPOINTS / name
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for file in (*folder.glob("*.safetensors*"), *folder.glob("*config.json")):
        if not file.name.startswith("tokenizer"):
            shutil.copyfile(file, target / file.name)
            assert tempfile.gettempdir().encode() not in file.read_bytes(), f"{file} names a temporary folder"
    torch.save(expected, target / "expected.pt")


def main(cases: dict[str, Callable[[str, Path], None]]) -> None:
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](name, Path(folder))
        print("wrote", name, flush=True)
