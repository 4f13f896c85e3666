"""The options that `quantize` and `compare` share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from qkernels.algorithms.driver import DEFAULT_SKIP
from qkernels.algorithms.recipe import OVERRIDABLE, Request
from qkernels.algorithms.rounding import ROUNDERS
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


def parse_weight(text: str) -> Format | list[Format]:
    """A format or, for ``bits``, several with ``+`` between them."""
    formats = [parse_format(name) for name in text.split("+")]
    return formats if len(formats) > 1 else formats[0]


def parse_rotate(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a Hadamard size such as 64 nor 'auto'")
    return text if text == "auto" else int(text)


def parse_bits(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bits such as 4.0") from None


_SETTINGS: dict[str, Callable[[str], Any]] = {
    "weight": parse_format,
    "input": parse_format,
    "smooth": parse_smooth,
    "rounding": str,
    "rotate": parse_rotate,
    "bits": parse_bits,
}


def parse_settings(settings: Iterable[str], allowed: Sequence[str], hint: str = "") -> dict[str, Any]:
    """Each is ``KEY=VALUE``, where ``none`` is None."""
    parsed = {}
    for setting in settings:
        key, has_value, value = setting.partition("=")
        if key not in allowed or not has_value:
            raise argparse.ArgumentTypeError(f"{setting!r} is not one of {'=, '.join(allowed)}={hint}")
        parsed[key] = None if value == "none" else _SETTINGS[key](value)
    return parsed


def overrides(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    parsed: dict[str, dict[str, Any]] = {}
    for pattern, settings in args.override:
        parsed.pop(pattern, None)  # The last match wins, so a repeated pattern moves to the end.
        try:
            parsed[pattern] = parse_settings(settings.split(","), OVERRIDABLE)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"--override {pattern}: {error}") from None
    return parsed


class _Default(int):
    """A count that the user did not give."""


def calibration_windows(args: argparse.Namespace, requests: Iterable[Request]) -> int:
    """A Hessian takes more data than maxima do."""
    is_wanted = any(ROUNDERS[r.rounding].needs_products for request in requests for r in request.recipes)
    return (
        16 if is_wanted and isinstance(args.calibration_windows, _Default) else int(args.calibration_windows)
    )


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
        "--override",
        nargs=2,
        action="append",
        default=[],
        metavar=("PATTERN", "SETTINGS"),
        help="other settings for some layers, as in: down_proj weight=int8,rotate=none; the last match wins",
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
        default=_Default(4),
        metavar="N",
        help="windows to calibrate on (default: 4, or 16 for gptq)",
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


def architecture(config: Any) -> Any:
    """The class that saved the model or, if transformers has none of that name, the model without a head."""
    transformers = language.import_transformers()
    return getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)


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
