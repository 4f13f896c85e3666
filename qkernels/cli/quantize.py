"""Quantize a Hugging Face model and save it."""

from __future__ import annotations

import argparse
from contextlib import suppress
from pathlib import Path

from qkernels.algorithms.driver import quantize_model
from qkernels.algorithms.recipe import checked_recipe, needs_data
from qkernels.cli import options, side_files
from qkernels.io import export
from qkernels.io.checkpoint import save
from qkernels.io.export.vllm import check_formats
from qkernels.model import language


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weight", type=options.parse_format, required=True, metavar="FORMAT", help="such as int8"
    )
    parser.add_argument(
        "--input", type=options.parse_format, metavar="FORMAT", help="default: inputs stay float"
    )
    parser.add_argument("--smooth", type=options.parse_smooth, metavar="ALPHA", help="from 0 to 1, or auto")
    parser.add_argument(
        "--fold", action="store_true", help="fold the smoothing into the layers before, as an export needs"
    )
    parser.add_argument(
        "--embedding", type=options.parse_format, metavar="FORMAT", help="default: embeddings stay float"
    )
    parser.add_argument("--static", action="store_true", help="fix the inputs' scales from the text")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to calibrate on")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--compressed-tensors",
        action="store_true",
        help="write the layout that vLLM and transformers read, rather than a qkernels checkpoint",
    )
    parser.add_argument(
        "--no-vllm", action="store_true", help="with --compressed-tensors: also write what vLLM cannot load"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the errors and outliers")
    options.add_model_arguments(parser, dtype="auto")


def run(args: argparse.Namespace) -> int:
    recipe = checked_recipe(args.weight, args.input, args.smooth, args.static)
    if args.text is None and needs_data(recipe):
        raise ValueError("--smooth and --static need --text, a file to calibrate on")
    if args.fold and recipe.smooth is None:
        raise ValueError("--fold needs --smooth")
    if args.no_vllm and not args.compressed_tensors:
        raise ValueError("--no-vllm needs --compressed-tensors")
    if args.compressed_tensors:
        unfolded = recipe.smooth is not None and not args.fold
        export.scheme(recipe.weight, recipe.input, unfolded, recipe.static, cols=0)
        if not args.no_vllm:
            check_formats(recipe.weight, recipe.input, recipe.static)
    if args.out.exists() and not args.out.is_dir():
        raise ValueError(f"--out is {args.out}, a file; it must be a folder")
    export.check_destination(args.out)
    options.check_plot(args.plot)
    text = (
        None if args.text is None else language.read_text(args.text, args.window * args.calibration_windows)
    )

    config = options.load_config(args.model)
    calibrate = tokenizer = None
    if text is None:
        with suppress(OSError, ValueError, KeyError):  # A vision model has none.
            tokenizer = options.load_tokenizer(args.model)
    else:
        if config.is_encoder_decoder:
            raise ValueError(f"{args.model} is an encoder-decoder; calibrate it with qkernels.quantize_model")
        tokenizer = options.load_tokenizer(args.model)
        size = language.window_size(config, min(args.window, tokenizer.model_max_length))
        batch = language.windows(language.encode(tokenizer, text), size, args.calibration_windows, args.text)
        calibrate = language.calibration(batch)
        print(f"Calibrating on {len(batch)} × {batch.shape[1]} tokens.")

    others = side_files.find(args.model, args.out)
    transformers = language.import_transformers()
    architecture = (config.architectures or ["AutoModel"])[0]
    model = options.load_model(getattr(transformers, architecture, transformers.AutoModel), args)
    report = quantize_model(
        model,
        **recipe._asdict(),
        calibrate=calibrate,
        skip=args.skip,
        embedding=args.embedding,
        fold=args.fold,
    )
    print(report)
    if not report.layers:
        raise ValueError("no layer was quantized, so nothing was written")

    if args.compressed_tensors:
        export.export_compressed_tensors(model, args.out, share_scales=True, vllm=not args.no_vllm)
    else:
        save(model, args.out)
        model.config.save_pretrained(args.out)
        if model.can_generate():
            model.generation_config.to_json_file(args.out / "generation_config.json")
    side_files.copy(others, args.out)
    if tokenizer is not None:
        tokenizer.save_pretrained(args.out)
    if args.plot is not None:
        report.plot(args.plot)
    print(f"Wrote {args.out}")
    return 0
