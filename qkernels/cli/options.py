"""The options that `quantize` and `compare` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch

from qkernels.algorithms.driver import DEFAULT_SKIP
from qkernels.formats import Format, as_format
from qkernels.model import language


def parse_format(text: str) -> Format:
    """A format's name, or a key such as ``e4m3:1:32:e8m0:rceil``."""
    try:
        return as_format(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_smooth(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither an alpha from 0 to 1 nor 'auto'") from None


def at_least(least: int) -> Any:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return count


def parse_device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not usable: {str(error).splitlines()[0]}") from None


def add_model_arguments(parser: argparse.ArgumentParser, dtype: str) -> None:
    parser.add_argument("model", help="a Hugging Face model name, or a folder")
    parser.add_argument(
        "--skip",
        nargs="*",
        default=DEFAULT_SKIP,
        metavar="PATTERN",
        help="modules to leave in float (default: lm_head, the output embedding by any name)",
    )
    parser.add_argument(
        "--window",
        type=at_least(2),
        default=language.WINDOW,
        help="tokens in a window (default: %(default)s)",
    )
    parser.add_argument(
        "--calibration-windows",
        type=at_least(1),
        default=4,
        metavar="N",
        help="windows to calibrate on (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "float16", "bfloat16"),
        default=dtype,
        help="the float model's dtype; auto is the one it was saved in (default: %(default)s)",
    )
    parser.add_argument("--device", type=parse_device, default="cpu", help="where to run (default: cpu)")


def load_config(name: str) -> Any:
    path = Path(name)
    if (path.exists() or path.is_absolute() or name.startswith(".")) and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model folder: it has no config.json")
    return language.import_transformers().AutoConfig.from_pretrained(name)


def load_tokenizer(name: str) -> Any:
    tokenizer = language.import_transformers().AutoTokenizer.from_pretrained(name)
    # When the files are absent, transformers builds one of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise FileNotFoundError(f"{name} has no tokenizer files")
    return tokenizer


def load_model(cls: Any, args: argparse.Namespace) -> Any:
    return cls.from_pretrained(args.model, dtype=args.dtype).to(args.device)


def check_output(option: str, path: Path | None) -> None:
    """Refuses a file that could not be written, before the long work rather than after."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise ValueError(f"{option} is {path}; it must be a file in a folder that exists")


def check_plot(path: Path | None) -> None:
    from qkernels.model.report import new_figure

    check_output("--plot", path)
    if path is not None and path.suffix[1:].lower() not in new_figure(1, 1).canvas.get_supported_filetypes():
        raise ValueError(f"--plot is {path}; its name must end in a picture type such as .png, .svg or .pdf")
