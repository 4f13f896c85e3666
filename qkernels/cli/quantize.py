"""Quantize a Hugging Face model and save it."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import qkernels
from qkernels.algorithms.driver import fulfil
from qkernels.algorithms.job import Store
from qkernels.algorithms.recipe import Recipe, Request, checked_request, needs_data
from qkernels.algorithms.rounding import ROUNDERS
from qkernels.cli import options, side_files
from qkernels.cli.resuming import Resumable
from qkernels.io import export
from qkernels.io.checkpoint import save
from qkernels.io.export.vllm import check_formats
from qkernels.io.foreign_folder import Tensors
from qkernels.model import language, layers
from qkernels.model.finding import find_layers
from qkernels.nn import is_linear, weight_matrix


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weight",
        type=options.parse_weight,
        required=True,
        metavar="FORMAT",
        help="such as int8; with --bits, several, as in int4_zp+int8",
    )
    parser.add_argument(
        "--bits",
        type=options.parse_bits,
        help="choose each layer's format, within this mean size of a weight",
    )
    parser.add_argument("--rounding", choices=ROUNDERS, default="nearest", help="default: nearest")
    parser.add_argument(
        "--rotate", type=options.parse_rotate, metavar="SIZE", help="a Hadamard size, or auto"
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


def _request(args: argparse.Namespace) -> Request:
    overrides = options.overrides(args)
    if args.fold and args.smooth is None and not any("smooth" in changes for changes in overrides.values()):
        raise ValueError("--fold needs --smooth")
    if args.no_vllm and not args.compressed_tensors:
        raise ValueError("--no-vllm needs --compressed-tensors")
    if isinstance(args.weight, list) != (args.bits is not None):
        raise ValueError("--bits goes with several formats, as in --weight int4_zp+int8 --bits 5")
    names = ("smooth", "static", "embedding", "fold", "rounding", "rotate", "bits")
    request = checked_request(
        args.weight, args.input, overrides=overrides, **{n: getattr(args, n) for n in names}
    )
    if args.text is None and any(map(needs_data, request.recipes)):
        raise ValueError("--smooth, --static and --rounding gptq need --text, a file to calibrate on")
    for recipe in request.recipes if args.compressed_tensors else ():
        _check_export(args, recipe, cols=0)
    return request


def _check_export(args: argparse.Namespace, recipe: Recipe, cols: int) -> None:
    unfolded = recipe.smooth is not None and not args.fold
    export.scheme(recipe.weight, recipe.input, unfolded, recipe.static, cols)
    if not args.no_vllm:
        check_formats(recipe.weight, recipe.input, recipe.static)


def _check_widths(args: argparse.Namespace, request: Request, model: Any) -> None:
    """Refuses a block that does not divide a layer, before the long work rather than after."""
    for site in find_layers(model, args.skip)[0]:
        if is_linear(module := model.get_submodule(site.name)):
            for format in request.formats:
                own = request._replace(recipe=request.recipe._replace(weight=format))
                (recipe,) = own.recipes_for({site.name: site}).values()
                with layers.naming(site.name):
                    _check_export(args, recipe, weight_matrix(module).shape[1])


@contextmanager
def _processes(args: argparse.Namespace) -> Iterator[tuple[int, int]]:
    """This process's rank, and how many there are. Under ``torchrun`` each takes a GPU of its own."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield 0, 1
        return
    if args.device.type == "cuda":
        args.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(args.device)
    dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _text(args: argparse.Namespace, count: int) -> tuple[Any, Any, Tensor | None]:
    """The model's config, its tokenizer if it has one, and the windows to calibrate on."""
    text = None if args.text is None else language.read_text(args.text, args.window * count)
    config = options.load_config(args.model)
    if text is None:
        with suppress(OSError, ValueError, KeyError):  # A vision model has none.
            return config, options.load_tokenizer(args.model), None
        return config, None, None
    if config.is_encoder_decoder:
        raise ValueError(f"{args.model} is an encoder-decoder; calibrate it with qkernels.quantize_model")
    tokenizer = options.load_tokenizer(args.model)
    size = language.window_size(config, min(args.window, tokenizer.model_max_length))
    return config, tokenizer, language.windows(language.encode(tokenizer, text), size, count, args.text)


def _open(args: argparse.Namespace, config: Any, stack: ExitStack) -> tuple[Any, Any, list[Path]]:
    """The model, what holds its weights, and their safetensors files."""
    cls = options.architecture(config)
    try:
        language.check_loading_versions("reading one block at a time")
    except ImportError as reason:
        print(f"Loading the whole model, since {reason}")
        return options.load_model(cls, args), Store(), sorted(Path(args.model).glob("*.safetensors"))
    from qkernels.cli import streaming  # It imports transformers.

    files = streaming.weight_files(args.model)
    # Folding reads many weights at once, and a quantized checkpoint's tensors are not its weights.
    if args.fold or not files or not hasattr(cls, "_from_config") or hasattr(config, "quantization_config"):
        return options.load_model(cls, args), Store(), files
    tensors = stack.enter_context(Tensors(files[0].parent))
    streamed = streaming.Streamed(cls, config, tensors, args.skip, args.dtype, args.device)
    return streamed.model, streamed, files


def _write(args: argparse.Namespace, model: Any, tokenizer: Any, others: dict[str, Path]) -> None:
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


def run(args: argparse.Namespace) -> int:
    request = _request(args)
    if args.out.exists() and not args.out.is_dir():
        raise ValueError(f"--out is {args.out}, a file; it must be a folder")
    export.check_destination(args.out)
    options.check_plot(args.plot)
    config, tokenizer, batch = _text(args, options.calibration_windows(args, [request]))
    others = side_files.find(args.model, args.out)

    with ExitStack() as stack:
        rank, processes = stack.enter_context(_processes(args))
        if batch is not None and rank == 0:
            print(f"Calibrating on {len(batch)} × {batch.shape[1]} tokens.")
        model, weights, files = _open(args, config, stack)
        if args.compressed_tensors:
            _check_widths(args, request, model)
        files = files or sorted(Path(args.model).glob("*.bin"))
        settings = (
            *(qkernels.__version__, request, list(args.skip), args.dtype, config.to_json_string()),
            *([(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files], args.model),
            None if batch is None else batch.tolist(),
        )
        store = Resumable(model, weights, args.out, settings, writes=rank == 0)
        calibrate = None if batch is None else language.calibration(batch[rank::processes])
        report = fulfil(model, request, calibrate, args.skip, store)
    if rank != 0:
        return 0
    print(report)
    if not report.layers:
        raise ValueError("no layer was quantized, so nothing was written")
    _write(args, model, tokenizer, others)
    store.remove()
    if args.plot is not None:
        report.plot(args.plot)
    print(f"Wrote {args.out}")
    return 0
