"""Llamas of 135M and 1B parameters in qkernels, in torch's bf16 and in llama.cpp, taking turns in one run.

`make compare-llama-cpp` builds llama.cpp and runs this. The 135M is SmolLM2-135M-Instruct, so it is also
scored. The 1B has Llama-3.2-1B's shape and random weights.
"""

import argparse
import copy
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import qkernels as qk
from qkernels import timing
from qkernels.model import language
from qkernels.model.fidelity import Prediction, fidelity, predictions
from qkernels.model.language import Speed
from qkernels.model.report import table

from ..tokens import speed
from . import peer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONE_BILLION = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
# Each of llama.cpp's types, and the weight and input formats that race it.
RECIPES = {"Q4_0": ("int4_group", "int8_group"), "Q8_0": ("int8", "int8")}
PROMPT, STEPS, WINDOWS = 384, 48, 8


def load(size: str) -> Any:
    torch.manual_seed(0)
    if size == "1B":
        return AutoModelForCausalLM.from_config(ONE_BILLION, dtype=torch.bfloat16).eval()
    # Copied, so that its weights are in ordinary memory and not in a mapped file.
    return copy.deepcopy(AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16))


def quantized(original: Any, weight: str, input: str) -> Any:
    model = copy.deepcopy(original)
    qk.quantize_model(model, weight, input, embedding=weight)
    return qk.fuse(model)


def scores(contenders: dict[str, Callable[[Tensor], Tensor]], text: Path) -> dict[str, dict[str, float]]:
    """Perplexity, and the mean KL divergence from the fp32 model in nats a token."""
    exact = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokens = language.encode(AutoTokenizer.from_pretrained(SMOLLM2), language.read_text(text, WINDOWS * 512))
    windows = language.windows(tokens, 512, WINDOWS, text)
    wanted, found = list(predictions(exact, windows)), {}
    for name, logits in contenders.items():
        score = fidelity((Prediction(logits(window), True, window[1:]) for window in windows), wanted)
        found[name] = {"perplexity": score.perplexity, "KL": score.kl}
    return found


def measure(size: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    original = load(size)
    prompt = torch.randint(original.config.vocab_size, (1, PROMPT))
    models, files = {} if args.no_bf16 else {"torch bf16": original}, {}
    for kind, (weight, input) in RECIPES.items():
        models[f"qkernels {weight} × {input}"] = quantized(original, weight, input)
        path = files[f"llama.cpp {kind}"] = args.llama_cpp / f"{size}-{kind}.gguf"
        if not path.exists():
            peer.write_gguf(original, kind, path)

    samplers = {name: partial(speed, model, prompt, STEPS) for name, model in models.items()}
    logits = {
        name: lambda window, model=model: model(window[None]).logits[0] for name, model in models.items()
    }
    sizes = {name: language.model_bytes(model) for name, model in models.items()}
    for name, path in files.items():
        samplers[name] = partial(peer.speed, args.llama_cpp, path, args.threads, PROMPT, STEPS)
        logits[name], sizes[name] = partial(peer.logits, args.llama_cpp, path), path.stat().st_size
    turns = timing.take_turns(samplers, args.rounds)
    scored = scores(logits, args.text) if args.text and size == "135M" else {}
    return [
        {"model": size, "contender": name, "MB": sizes[name] / 1e6}
        | Speed(*map(statistics.median, zip(*turns[name], strict=True)))._asdict()
        | scored.get(name, {})
        for name in samplers
    ]


def describe(results: list[dict[str, Any]]) -> str:
    columns = {"MB": ".0f", "prefill": ".1f", "generation": ".1f", "perplexity": ".2f", "KL": ".4f"}
    rows = [["model", "contender", *columns, "against llama.cpp"]]
    by_name = {(result["model"], result["contender"]): result for result in results}
    rivals = {f"qkernels {w} × {x}": f"llama.cpp {kind}" for kind, (w, x) in RECIPES.items()}
    for (size, name), result in by_name.items():
        cells = [format(result[column], spec) if column in result else "" for column, spec in columns.items()]
        rival = by_name.get((size, rivals.get(name)))
        ratios = [f"{result[work] / rival[work]:.2f}" for work in Speed._fields] if rival else []
        rows.append([size, name, *cells, " and ".join(ratios)])
    goal = 1.5 if qk.info()["cpu_isa"] == "avx512" else 1
    return f"{table(rows, '<<>>>>>>')}\nTokens a second; more is faster. The targets are {goal} and 1."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, default=Path("build/llama.cpp"), help="where it was built")
    parser.add_argument("--sizes", nargs="+", choices=["135M", "1B"], default=["135M", "1B"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score the 135M on")
    parser.add_argument("--no-bf16", action="store_true", help="it is slow on a processor without bf16")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    torch.set_num_threads(args.threads)
    results = [result for size in args.sizes for result in measure(size, args)]
    print(f"torch {torch.__version__}, {qk.info()['cpu_isa']}, {args.threads} threads\n{describe(results)}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
