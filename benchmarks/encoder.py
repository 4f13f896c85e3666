"""A sentence encoder in W8A8, beside fp32, bf16 and torch's quantize_dynamic, taking turns in one run.

Accuracy is the cosine between each sentence's embedding and the fp32 model's.
"""

import argparse
import copy
import re
import statistics
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

import qkernels as qk
from qkernels import timing
from qkernels.model import language
from qkernels.model.report import table

TEXT = Path(__file__).parent.parent / "examples" / "text" / "river.txt"


def contenders(name: str) -> dict[str, Any]:
    original = copy.deepcopy(AutoModel.from_pretrained(name, dtype=torch.float32))
    ours = copy.deepcopy(original)
    with warnings.catch_warnings():
        # quantize_dynamic is deprecated, and both leave the embeddings float.
        warnings.simplefilter("ignore")
        dynamic = torch.ao.quantization.quantize_dynamic(original, {torch.nn.Linear})
        qk.quantize_model(ours, "int8", "int8")
    return {
        "torch fp32": original,
        "torch bf16": copy.deepcopy(original).bfloat16(),
        "quantize_dynamic": dynamic,
        "qkernels int8 × int8": ours,
    }


def embed(model: Any, batches: list[Any]) -> Tensor:
    """The mean over each sentence's tokens."""
    sums = [(model(**b).last_hidden_state.float() * b.attention_mask[..., None]).sum(1) for b in batches]
    return F.normalize(torch.cat(sums))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoder", description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--text", type=Path, default=TEXT, help="a UTF-8 file; its first 128 sentences are used"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_num_threads(args.threads)
    sentences = re.split(r"(?<=[.?!])\s+", language.read_text(args.text, 16384).strip())[:128]
    sentences.sort(key=len)  # As sentence-transformers does, to pad less.
    tokenizer, models = AutoTokenizer.from_pretrained(args.model), contenders(args.model)
    tokenize = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
    rows = {name: [name] for name in models}
    for size in (32, 1):
        batches = [tokenize(sentences[i : i + size]) for i in range(0, len(sentences), size)]
        calls = {name: partial(embed, model, batches) for name, model in models.items()}
        samplers = {name: timing.sampler(call, torch.device("cpu"), 1) for name, call in calls.items()}
        exact = calls["torch fp32"]()
        for name, seconds in timing.take_turns(samplers, args.rounds).items():
            cosine = (calls[name]() * exact).sum(1).mean()
            rows[name] += [f"{len(sentences) / statistics.median(seconds):.0f}", f"{cosine:.4f}"]
    header = ["contender", "batches of 32", "cosine", "one at a time", "cosine"]
    print(f"torch {torch.__version__}, {qk.info()['cpu_isa']}, {args.threads} threads")
    print(f"{table([header, *rows.values()], '<>>>>')}\nSentences a second; more is faster.")


if __name__ == "__main__":
    main()
