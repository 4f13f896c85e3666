"""The size and speed of the recipes that `python -m benchmarks.recipes` kept, and what rotate costs.

Each model's embedding and tied head are made int8, and it is fused. All take turns, and the best counts.
"""

import argparse
import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import qkernels as qk
from qkernels import timing
from qkernels.cli.compare import parse_recipe
from qkernels.model import language
from qkernels.model.language import Speed
from qkernels.model.report import table

from ..tokens import speed
from .rows import ADVISED, INT4, SMOLLM2
from .scoring import kept

ROTATED = ("int8/int8", "int4_group/int8_group", INT4)
PROMPT, STEPS = 256, 32


def whole(model: Any, recipe: str) -> Any:
    qk.quantize_model(model, "int8", parse_recipe(recipe).input and "int8", embedding="int8")
    return qk.fuse(model)


def contenders(args: argparse.Namespace) -> dict[str, Any]:
    original = copy.deepcopy(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
    models = {"bf16": copy.deepcopy(original).bfloat16()}
    for recipe in ADVISED:
        if kept(args.work, recipe).is_dir():
            models[recipe] = whole(qk.load(copy.deepcopy(original), kept(args.work, recipe)), recipe)
    for recipe in (f"{plain}{end}" for plain in ROTATED for end in ("", ",rotate=64")):
        model = copy.deepcopy(original)
        qk.quantize_model(model, **parse_recipe(recipe)._asdict())
        models[recipe] = whole(model, recipe)
    return models


@torch.no_grad()
def measure(models: dict[str, Any], rounds: int) -> str:
    prompt = torch.randint(models["bf16"].config.vocab_size, (1, PROMPT))
    turns = timing.take_turns(
        {name: partial(speed, model, prompt, STEPS) for name, model in models.items()}, rounds
    )
    best = {name: Speed(*map(max, zip(*own, strict=True))) for name, own in turns.items()}
    rows = [["recipe", "MB", *Speed._fields, "over bf16", "over no rotation"]]
    for name, own in best.items():
        others = best["bf16"], best[name.removesuffix(",rotate=64")]
        ratios = [
            "" if other is own else " and ".join(f"{a / b:.2f}" for a, b in zip(own, other, strict=True))
            for other in others
        ]
        rows.append(
            [name, f"{language.model_bytes(models[name]) / 1e6:.0f}", *(f"{s:.0f}" for s in own), *ratios]
        )
    return f"{table(rows, '<>>>>>')}\nTokens a second; more is faster. Rotation should keep 0.9 of the speed."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes.speed", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--work", type=Path, default=Path("build/recipes"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    models = contenders(args)
    torch.set_num_threads(args.threads)
    print(measure(models, args.rounds))


if __name__ == "__main__":
    main()
