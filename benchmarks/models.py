"""W8A8 language models against fp32, in eager mode: prefill of 512 tokens, and generation after it.

    python benchmarks/models.py [--json FILE]

The two models take turns, and each figure is the best round. Prefill computes the last logit only.
Generation is the mean of greedy steps with a key-value cache. `lm_head` stays fp32 without --quantize-head.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkernels as qk
from qkernels.model import language
from qkernels.model.report import table

# The least speedups aimed for.
TARGETS = {
    "openai-community/gpt2": language.Speed(prefill=1.3, generation=1.5),
    "HuggingFaceTB/SmolLM2-135M-Instruct": language.Speed(prefill=1.3, generation=1.4),
}
TEXT = Path(__file__).parent.parent / "examples" / "text" / "river.txt"


def measure(name: str, args: argparse.Namespace) -> list[dict]:
    tokens = language.encode(AutoTokenizer.from_pretrained(name), TEXT.read_text(encoding="utf-8"))
    batch = language.windows(tokens, language.WINDOW, 1, TEXT)
    # Copied, so that its weights are in ordinary memory like the other's, and not in a mapped file.
    original = copy.deepcopy(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).to(args.device)
    quantized = copy.deepcopy(original)
    skip = () if args.quantize_head else ("lm_head",)
    qk.quantize_model(quantized, "int8", "int8", smooth=0.5, calibrate=language.calibration(batch), skip=skip)

    results = []
    for threads in args.threads:
        torch.set_num_threads(threads)
        timed = language.speeds({"fp32": original, "w8a8": quantized}, batch[0], args.steps, args.rounds)
        for work in language.Speed._fields:
            fp32, w8a8 = (getattr(speed, work) for speed in timed.values())
            target = getattr(TARGETS.get(name), work, None)
            results.append(
                {
                    "model": name,
                    "threads": threads,
                    "work": work,
                    "fp32": fp32,
                    "w8a8": w8a8,
                    "target": target,
                }
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", default=list(TARGETS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize-head", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    results = [result for name in args.models for result in measure(name, args)]
    rows = [
        [
            "model",
            "threads",
            "work",
            "fp32, tokens/s",
            "W8A8, tokens/s",
            "speedup (more is faster)",
            "target",
            "",
        ]
    ]
    for result in results:
        name, threads, work, fp32, w8a8, target = result.values()
        verdict = ["", ""] if target is None else [str(target), "met" if w8a8 / fp32 >= target else "MISSED"]
        rows.append([name, str(threads), work, f"{fp32:.1f}", f"{w8a8:.1f}", f"{w8a8 / fp32:.2f}", *verdict])
    print(f"torch {torch.__version__}, {args.device}, {qk.info()['cpu_isa']}\n{table(rows, '<><>>>><')}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
