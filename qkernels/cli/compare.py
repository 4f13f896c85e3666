"""Tabulate a language model's or an encoder's accuracy, size and speed over formats."""

from __future__ import annotations

import argparse
import copy
import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.algorithms.driver import quantize_model
from qkernels.algorithms.recipe import Request, checked_request
from qkernels.cli import options
from qkernels.formats import Format
from qkernels.model import language
from qkernels.model.fidelity import fidelity, predictions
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


_SETTINGS = ("rounding", "smooth", "rotate", "bits")
SYNTAX = "WEIGHT[+WEIGHT...][/INPUT][,rounding=NAME][,smooth=ALPHA][,rotate=SIZE][,bits=MEAN][,static]"


class Arguments(NamedTuple):
    """Those of ``quantize_model`` that a recipe sets."""

    weight: Format | list[Format]
    input: Format | None = None
    smooth: float | str | None = None
    static: bool = False
    rounding: str = "nearest"
    rotate: int | str | None = None
    bits: float | None = None


def parse_recipe(text: str) -> Arguments:
    formats, *settings = text.split(",")
    weight, has_input, input = formats.partition("/")
    arguments = options.parse_settings(
        (setting for setting in settings if setting != "static"),
        _SETTINGS,
        hint=f" or static, in {text!r}; put spaces between recipes",
    )
    input_format = options.parse_format(input) if has_input else None
    recipe = Arguments(options.parse_weight(weight), input_format, static="static" in settings, **arguments)
    try:
        checked_request(**recipe._asdict())
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from None
    return recipe


def recipe_name(recipe: Arguments) -> str:
    name = "+".join(map(format_name, recipe.weight if isinstance(recipe.weight, list) else [recipe.weight]))
    name += "" if recipe.input is None else f"/{format_name(recipe.input)}"
    settings = ((key, getattr(recipe, key, None)) for key in _SETTINGS)
    return (
        name
        + "".join(f",{k}={v}" for k, v in settings if v not in (None, "nearest"))
        + ",static" * recipe.static
    )


def _request(args: argparse.Namespace, recipe: Arguments) -> Request:
    return checked_request(**recipe._asdict(), overrides=options.overrides(args))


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
        help=f"each is {SYNTAX}, where smooth and rotate may be auto  (default: {' '.join(DEFAULT_RECIPES)})",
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


def _batches(args: argparse.Namespace) -> tuple[Any, int | None, Tensor, Tensor | None]:
    """The model's class, its mask token, the windows to score and any that are to be calibrated on."""
    requests = [_request(args, recipe) for recipe in args.formats]
    count = options.calibration_windows(args, requests)
    wanted = (args.windows + count) * args.window
    text = language.read_text(args.text, wanted)
    other = None if args.calibration is None else language.read_text(args.calibration, wanted)
    config, transformers = options.load_config(args.model), language.import_transformers()
    if config.is_encoder_decoder:
        raise ValueError(
            f"{args.model} is an encoder-decoder; compare takes causal language models and encoders"
        )
    tokenizer, size = options.load_tokenizer(args.model), language.window_size(config, args.window)
    cls, mask_id, ends = transformers.AutoModelForCausalLM, None, [[], []]  # type: ignore[var-annotated]
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        cls = options.architecture(config)
        if cls.__name__.endswith(("ForMaskedLM", "ForPreTraining")):
            cls, mask_id = transformers.AutoModelForMaskedLM, tokenizer.mask_token_id
        ends = [
            [] if token is None else [token] for token in (tokenizer.cls_token_id, tokenizer.sep_token_id)
        ]
        size = max(min(size, tokenizer.model_max_length) - sum(map(len, ends)), 3)

    def windows(tokens: Tensor, count: int, source: object) -> Tensor:
        rows = language.windows(tokens, size, count, source).tolist()
        return torch.tensor([[*ends[0], *row, *ends[1]] for row in rows])

    tokens = language.encode(tokenizer, text)
    scored = windows(tokens, args.windows, args.text)
    if not any(request.uses_data for request in requests):
        return cls, mask_id, scored, None
    if other is not None:
        return cls, mask_id, scored, windows(language.encode(tokenizer, other), count, args.calibration)
    split = min(args.windows * size, len(tokens) * args.windows // (args.windows + count))
    scored = windows(tokens[:split], args.windows, f"the part of {args.text} to be scored")
    return (
        cls,
        mask_id,
        scored,
        windows(tokens[split:], count, f"the part of {args.text} left for calibration"),
    )


def _measure(
    args: argparse.Namespace, original: Any, mask_id: int | None, scored: Tensor, calibration: Tensor | None
) -> list[dict[str, Any]]:
    results = []
    for index, recipe in enumerate([None, *args.formats]):
        name = str(original.dtype).removeprefix("torch.") if recipe is None else recipe_name(recipe)
        print(f"[{index + 1}/{len(args.formats) + 1}] {name}", file=sys.stderr)
        model, bits, exact = original, 8.0 * original.dtype.itemsize, None
        if recipe is not None:
            model, exact = copy.deepcopy(original), predictions(original, scored, mask_id)
            request, calibrate = _request(args, recipe), None
            if calibration is not None and request.uses_data:
                calibrate = language.calibration(calibration)
            shared: Any = {"calibrate": calibrate, "skip": args.skip, "overrides": request.overrides}
            bits = quantize_model(model, **recipe._asdict(), **shared).bits
        scores = fidelity(predictions(model, scored, mask_id), exact)._asdict()
        result = {"recipe": name, **{key: value for key, value in scores.items() if value is not None}}
        result |= {"bits": bits, "bytes": language.model_bytes(model)}
        if not args.no_speed:
            timed = language.speeds(
                {"float": original} | {name: model} if recipe else {name: model}, scored[0]
            )
            for key, speed, base in zip(
                language.Speed._fields, timed[name], next(iter(timed.values())), strict=True
            ):
                if base > 0:
                    result[f"{key}_tokens_per_second"], result[f"{key}_speedup"] = speed, speed / base
        results.append(result)
    return results


def _cells(result: dict[str, Any], first: dict[str, Any]) -> dict[str, str]:
    cells = {"recipe": result["recipe"]}
    if "perplexity" in result:
        cells["perplexity"] = f"{result['perplexity']:.2f}"
        cells["change"] = f"{result['perplexity'] / first['perplexity'] - 1:+.1%}"
    if "kl" in result:
        cells["KL"] = f"{result['kl']:.4f}"
    if "error" in result:
        cells["error"] = f"{result['error']:.2%}"
    cells |= {"bits": f"{result['bits']:.2f}", "MB": f"{result['bytes'] / 1e6:.1f}"}
    for key in language.Speed._fields:
        if f"{key}_speedup" in result:
            speed, speedup = result[f"{key}_tokens_per_second"], result[f"{key}_speedup"]
            cells[f"{key}, tokens/s"] = f"{speed:.1f} ({speedup:.2f}×)"
    return cells


def _table(results: list[dict[str, Any]]) -> str:
    cells = [_cells(result, results[0]) for result in results]
    rows = [list(cells[0]), *(list(row.values()) for row in cells)]
    is_timed = "prefill_speedup" in results[0]
    note = "\nIn brackets, speed over that of the float model: more is faster." if is_timed else ""
    return table(rows, "<" + ">" * (len(rows[0]) - 1)) + note


def _plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    panels = [
        ("perplexity", "perplexity", 1.0),
        ("kl", "KL, nats", 1.0),
        ("error", "error, %", 100.0),
        ("bytes", "size, MB", 1e-6),
    ]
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
    cls, mask_id, scored, calibration = _batches(args)
    results = _measure(args, options.load_model(cls, args), mask_id, scored, calibration)

    record = {
        "model": args.model,
        "device": str(args.device),
        "threads": torch.get_num_threads(),
        "windows": len(scored),
        "window": scored.shape[1],
        "calibration_tokens": 0 if calibration is None else calibration.numel(),
        # JSON has no NaN or infinity.
        "results": [
            {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()}
            for r in results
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
