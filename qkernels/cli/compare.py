"""Tabulate a language model's perplexity, size and speed over formats."""

from __future__ import annotations

import argparse
import copy
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkernels.algorithms.driver import quantize_model
from qkernels.algorithms.recipe import Recipe, checked_recipe, needs_data
from qkernels.cli import options
from qkernels.model import language
from qkernels.model.report import format_name, new_figure, table

DEFAULT_RECIPES = (
    "int8/int8",
    "int8/int8,smooth=0.5",
    "fp8/fp8",
    "mxfp8/mxfp8",
    "nvfp4/nvfp4",
    "int4",
    "nf4",
)


def parse_recipe(text: str) -> Recipe:
    """``WEIGHT[/INPUT][,smooth=ALPHA][,static]``"""
    formats, *settings = text.split(",")
    weight, has_input, input = formats.partition("/")
    smooth = None
    for setting in settings:
        if setting.startswith("smooth="):
            smooth = options.parse_smooth(setting.removeprefix("smooth="))
        elif setting != "static":
            raise argparse.ArgumentTypeError(
                f"{setting!r} in {text!r} is neither smooth=ALPHA nor static; put spaces between recipes"
            )
    try:
        input_format = options.parse_format(input) if has_input else None
        return checked_recipe(options.parse_format(weight), input_format, smooth, "static" in settings)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from None


def recipe_name(recipe: Recipe) -> str:
    name = "/".join(format_name(format) for format in (recipe.weight, recipe.input) if format is not None)
    return name + ("" if recipe.smooth is None else f",smooth={recipe.smooth}") + (",static" * recipe.static)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text to score")
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="text to calibrate on (default: a later part of --text)",
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        type=parse_recipe,
        default=[parse_recipe(text) for text in DEFAULT_RECIPES],
        metavar="RECIPE",
        help=f"each is WEIGHT[/INPUT][,smooth=ALPHA|auto][,static] (default: {' '.join(DEFAULT_RECIPES)})",
    )
    parser.add_argument(
        "--windows", type=options.at_least(1), default=8, metavar="N", help="windows to score (default: 8)"
    )
    parser.add_argument("--no-speed", action="store_true", help="leave out the timings")
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the results as JSON; with no FILE, print them in place of the table",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results")
    options.add_model_arguments(parser, dtype="float32")


def _batches(args: argparse.Namespace) -> tuple[Tensor, Tensor | None]:
    """The windows to score and, if a recipe needs them, other windows to calibrate on."""
    wanted = (args.windows + args.calibration_windows) * args.window
    text = language.read_text(args.text, wanted)
    other = None if args.calibration is None else language.read_text(args.calibration, wanted)
    size = language.window_size(options.load_config(args.model), args.window)
    tokenizer = options.load_tokenizer(args.model)
    tokens = language.encode(tokenizer, text)
    scored = language.windows(tokens, size, args.windows, args.text)
    if not any(map(needs_data, args.formats)):
        return scored, None
    if other is not None:
        return scored, language.windows(
            language.encode(tokenizer, other), size, args.calibration_windows, args.calibration
        )
    split = min(args.windows * size, len(tokens) * args.windows // (args.windows + args.calibration_windows))
    return (
        language.windows(tokens[:split], size, args.windows, f"the part of {args.text} to be scored"),
        language.windows(
            tokens[split:], size, args.calibration_windows, f"the part of {args.text} left for calibration"
        ),
    )


def _measure(args: argparse.Namespace, scored: Tensor, calibration: Tensor | None) -> list[dict[str, Any]]:
    original = options.load_model(language.import_transformers().AutoModelForCausalLM, args)
    results = []
    for index, recipe in enumerate([None, *args.formats]):
        name = str(original.dtype).removeprefix("torch.") if recipe is None else recipe_name(recipe)
        print(f"[{index + 1}/{len(args.formats) + 1}] {name}", file=sys.stderr)
        model = original if recipe is None else copy.deepcopy(original)
        if recipe is not None:
            calibrate = (
                language.calibration(calibration) if calibration is not None and needs_data(recipe) else None
            )
            quantize_model(model, **recipe._asdict(), calibrate=calibrate, skip=args.skip)
        result = {"recipe": name, "perplexity": language.perplexity(model, scored)}
        result["bytes"] = language.model_bytes(model)
        if not args.no_speed:
            timed = language.speeds(
                {"float": original} | {name: model} if recipe else {name: model}, scored[0]
            )
            for key, speed, base in zip(
                language.Speed._fields, timed[name], next(iter(timed.values())), strict=True
            ):
                result[f"{key}_tokens_per_second"], result[f"{key}_speedup"] = speed, speed / base
        results.append(result)
    return results


def _table(results: list[dict[str, Any]]) -> str:
    timed = [key for key in language.Speed._fields if f"{key}_speedup" in results[0]]
    rows = [["recipe", "perplexity", "change", "MB", *(f"{key}, tokens/s" for key in timed)]]
    for result in results:
        change = result["perplexity"] / results[0]["perplexity"] - 1
        rows.append(
            [
                result["recipe"],
                f"{result['perplexity']:.2f}",
                f"{change:+.1%}",
                f"{result['bytes'] / 1e6:.1f}",
            ]
        )
        rows[-1] += [
            f"{result[f'{key}_tokens_per_second']:.1f} ({result[f'{key}_speedup']:.2f}×)" for key in timed
        ]
    note = "\nIn brackets, speed over that of the float model: more is faster." if timed else ""
    return table(rows, "<" + ">" * (len(rows[0]) - 1)) + note


def _plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    panels = [("perplexity", "perplexity", 1.0), ("bytes", "size, MB", 1e-6)]
    panels += [
        (f"{key}_speedup", f"{key} speed, × float\n(more is faster)", 1.0) for key in language.Speed._fields
    ]
    panels = [panel for panel in panels if panel[0] in results[0]]
    figure = new_figure(2 + 2.5 * len(panels), 1.3 + 0.35 * len(results))
    figure.suptitle(title, parse_math=False)
    colors = ["tab:gray"] + ["tab:blue"] * (len(results) - 1)
    for axes, (key, label, unit) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        values = [result[key] * unit if math.isfinite(result[key]) else math.nan for result in results]
        axes.bar_label(
            axes.barh(range(len(results)), values, color=colors), fmt="%.4g", padding=2, fontsize="small"
        )
        axes.set_yticks(range(len(results)), [result["recipe"] for result in results])
        axes.set(xlabel=label, xmargin=0.25, ylim=(len(results) - 0.4, -0.6))
    figure.savefig(path)


def run(args: argparse.Namespace) -> int:
    json_file = None if args.json in (None, "-") else Path(args.json)
    options.check_output("--json", json_file)
    options.check_plot(args.plot)
    scored, calibration = _batches(args)
    results = _measure(args, scored, calibration)

    record = {
        "model": args.model,
        "device": str(args.device),
        "threads": torch.get_num_threads(),
        "windows": len(scored),
        "window": scored.shape[1],
        "calibration_tokens": 0 if calibration is None else calibration.numel(),
        # JSON has no NaN or infinity.
        "results": [
            {**r, "perplexity": r["perplexity"] if math.isfinite(r["perplexity"]) else None} for r in results
        ],
    }
    if args.json == "-":
        print(json.dumps(record, indent=2))
    else:
        print("{model}: {windows} × {window} tokens, on {device}, threads: {threads}".format(**record))
        print(_table(results))
    if json_file is not None:
        json_file.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    if args.plot is not None:
        _plot(results, args.model, args.plot)
    return 0
