"""KL against bits on SmolLM2, for qkernels' recipes, llm-compressor and GGUF, beside the targets.

`make compare-accuracy` installs llm-compressor and runs this. Each row is kept in the work folder as it is
measured, and is not measured again until results.json there is deleted. The exit status is 1 if a target is
missed. `python -m benchmarks.recipes.speed` then times the advised recipes.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from qkernels.model.report import new_figure, table

from .rows import ALL, BEST, GPTQ, INT3, INT4, LINES, MIXED, MOST_KL, PEER, SMOLLM2, STATIC
from .scoring import Scorer

Results = dict[str, dict[str, Any]]


def targets(results: Results) -> list[tuple[str, float, float]]:
    """What was measured of each: its name, its value, and the most that passes."""
    found = [
        (f"KL of {name}", results[name]["kl"], most) for name, most in MOST_KL.items() if name in results
    ]
    for label, key, ours, other, most in (
        ("int4's KL over llm-compressor's", "kl", f"{INT4},{BEST}", PEER, 0.5),
        ("GPTQ's time over llm-compressor's", "seconds", GPTQ, PEER, 0.5),
        ("static W8A8's perplexity over fp32's", "perplexity", STATIC, "fp32", 1.015),
        ("the KL of bits=4.0 over int3's", "kl", MIXED, f"{INT3},{BEST}", 1),
    ):
        if ours in results and other in results:
            found.append((label, results[ours][key] / results[other][key], most))
    return found


def plot(results: Results, title: str, path: Path) -> None:
    figure = new_figure(6.4, 4)
    axes = figure.subplots()
    for (label, names), marker in zip(LINES.items(), "xs^o", strict=True):
        points = sorted((results[name]["bits"], results[name]["kl"]) for name in names if name in results)
        if points:
            axes.plot(*zip(*points, strict=True), marker=marker, label=label)
    ticks = [0.05, 0.1, 0.2, 0.5, 1]
    axes.set(title=title, xlabel="bits a weight", ylabel="KL from fp32, nats (less is better)", yscale="log")
    axes.set_yticks(ticks, map(str, ticks))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("text", type=Path, help="its first 8 windows are scored")
    parser.add_argument("calibration", type=Path, help="16 windows of it are calibrated on")
    parser.add_argument("--first-window", type=int, default=20, help="of those 16 (default: 20)")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument(
        "--rows", nargs="+", default=ALL, help="peers, or recipes as `qkernels compare` takes them"
    )
    parser.add_argument("--work", type=Path, default=Path("build/recipes"))
    parser.add_argument("--llmcompressor", default=sys.executable, help="a Python that has it")
    args = parser.parse_args()

    args.work.mkdir(parents=True, exist_ok=True)
    file, scorer = args.work / "results.json", None
    everything = json.loads(file.read_text()) if file.exists() else {}
    results = everything.setdefault(f"{args.model} {args.text} {args.calibration} {args.first_window}", {})
    for name in args.rows:
        if name not in results:
            scorer = scorer or Scorer(args)
            results[name] = scorer(name)
            file.write_text(json.dumps(everything, indent=2) + "\n")
            print(name, results[name], file=sys.stderr, flush=True)

    columns = {"bits": ".2f", "perplexity": ".2f", "kl": ".4f", "seconds": ".0f"}
    rows = [
        [name, *(format(row[key], spec) if key in row else "" for key, spec in columns.items())]
        for name, row in results.items()
    ]
    print(table([["recipe", *columns], *rows], "<>>>>"))
    found = targets(results) if args.model == SMOLLM2 else []
    for label, value, most in found:
        print(f"{label}: {value:.4f}, at most {most}: {'met' if value <= most else 'MISSED'}")
    plot(results, args.model, args.work / "kl.png")
    return int(any(value > most for _, value, most in found))


if __name__ == "__main__":
    sys.exit(main())
