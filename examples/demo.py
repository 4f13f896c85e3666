"""Quantizes GPT-2 to W8A8 and to int4_zp, and prints their perplexity, size and speed beside fp32.

python examples/demo.py [--model NAME] [--text FILE]
"""

import argparse
import copy
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkernels as qk
from qkernels.model import language
from qkernels.model.report import table

HERE = Path(__file__).parent
RECIPES = {
    "W8A8": {"weight": "int8", "input": "int8", "smooth": 0.5},
    "int4_zp": {"weight": "int4_zp", "smooth": 0.5},
}


def row(label: str, values: Sequence[float], compared: Callable[[float], str], digits: int = 1) -> list[str]:
    first, *rest = values
    return [
        label,
        f"{first:.{digits}f}",
        *(f"{value:.{digits}f} ({compared(value / first)})" for value in rest),
    ]


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    isa = qk.info()["cpu_isa"]
    kind = "portable and slow" if isa == "scalar" else "tuned"
    return f"the CPU's {isa} path ({kind}), threads: {torch.get_num_threads()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or folder")
    parser.add_argument("--text", default=HERE / "text" / "lighthouse.txt", help="UTF-8 text to score")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and qk.info()["cuda_archs"] else "cpu"

    print(f"[1/4] Loading {args.model}", flush=True)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
        size = language.window_size(original.config)
        scored, calibration = (
            language.windows(language.encode(tokenizer, language.read_text(path, 8 * size)), size, 8, path)
            for path in (args.text, HERE / "text" / "river.txt")
        )
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")

    print(f"[2/4] Calibrating on {calibration.numel()} tokens of another text, and quantizing", flush=True)
    models = {"fp32": original, **{name: copy.deepcopy(original) for name in RECIPES}}
    calibrate = language.calibration(calibration)
    reports = [
        qk.quantize_model(models[name], **recipe, calibrate=calibrate) for name, recipe in RECIPES.items()
    ]

    print(f"[3/4] Scoring {scored.numel()} tokens", flush=True)
    scores = [language.perplexity(model, scored) for model in models.values()]

    print("[4/4] Timing", flush=True)
    prefill, generation = zip(*language.speeds(models, scored[0], steps=32).values(), strict=True)

    layer_sizes = [reports[0].float_bytes / 1e6, *(report.bytes / 1e6 for report in reports)]
    sizes = [language.model_bytes(model) / 1e6 for model in models.values()]
    rows = [
        ["", *models],
        row("perplexity (less is better)", scores, lambda ratio: f"{ratio - 1:+.1%}", digits=2),
        row(f"{len(reports[0].layers)} linear layers, MB", layer_sizes, lambda ratio: f"{ratio:.0%}"),
        row("whole model, MB", sizes, lambda ratio: f"{ratio:.0%}"),
        row("prefill, tokens/s (more is faster)", prefill, lambda ratio: f"{ratio:.2f}×"),
        row("generation, tokens/s (more is faster)", generation, lambda ratio: f"{ratio:.2f}×"),
    ]
    print(f"\n{args.model}, on {hardware(device)}. Brackets compare with fp32.\n{table(rows, '<>>>')}")
    print("W8A8 has int8 weights and inputs. int4_zp has 4-bit weights with zero points, and float inputs.")
    print("Both are smoothed with alpha 0.5.\n")

    prompt = tokenizer("The keeper climbed the stairs and", return_tensors="pt").to(device)
    for name, model in models.items():
        output = model.generate(
            **prompt, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        print(f"{name}: {tokenizer.decode(output[0])!r}")


if __name__ == "__main__":
    main()
