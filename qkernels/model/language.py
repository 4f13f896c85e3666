"""Hugging Face language models: cutting text into windows, and measuring perplexity and speed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from qkernels import timing
from qkernels.model.layers import nbytes, progress

WINDOW = 512
MIN_TOKENS = 32
# Reading stops at this many characters for each token wanted, so a huge file costs no more than a small one.
_CHARACTERS_PER_TOKEN = 32


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("this needs the `models` extra: pip install transformers") from error
    return transformers


def check_loading_versions(what: str) -> None:
    """For what hooks into transformers' loading or its cache. All else works from transformers 5.0."""
    transformers = import_transformers()
    for package, least in ((transformers, "5.21"), (import_module("safetensors"), "0.8")):
        if TorchVersion(package.__version__) < least:
            raise ImportError(
                f"{what} needs {package.__name__} {least} or later, and this is {package.__version__}; "
                f"pip install --upgrade {package.__name__}"
            )


def read_text(path: str | os.PathLike[str], tokens: int) -> str:
    """Enough of a UTF-8 file for ``tokens`` tokens, without its BOM and with plain newlines."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(tokens * _CHARACTERS_PER_TOKEN)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text


def encode(tokenizer: Any, text: str) -> Tensor:
    """Token ids, with no special token added, and none read out of the text."""
    encoded = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return torch.tensor(encoded["input_ids"], dtype=torch.long)


def window_size(config: Any, asked: int = WINDOW) -> int:
    return min(asked, getattr(config, "max_position_embeddings", None) or asked)


def windows(tokens: Tensor, size: int, count: int, source: object) -> Tensor:
    """Up to ``count`` disjoint windows from the start, as rows. Too few tokens for one make a shorter one."""
    if len(tokens) < min(size, MIN_TOKENS):
        raise ValueError(
            f"{source} is too short: it has {len(tokens)} tokens, and at least {min(size, MIN_TOKENS)} are "
            f"needed; {count * size} would be used"
        )
    size = min(size, len(tokens))
    return tokens[: min(count, len(tokens) // size) * size].reshape(-1, size)


def calibration(batch: Tensor) -> Callable[[Any], None]:
    """A ``calibrate`` function that runs a model on each window."""

    def calibrate(model: Any) -> None:
        options = {"use_cache": False} if model.can_generate() else {}
        for window in progress(batch, "Calibrating", unit="window"):
            model(window[None].to(model.device), **options)

    return calibrate


@torch.no_grad()
def perplexity(model: Any, batch: Tensor) -> float:
    """``exp`` of the mean loss over the windows, each scored on its own."""
    losses = []
    for window in progress(batch.to(model.device), "Scoring", unit="window"):
        logits = model(window[None], use_cache=False).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), window[1:]))
    return float(torch.stack(losses).double().mean().exp())


def model_bytes(model: torch.nn.Module) -> int:
    """The bytes in parameters and buffers, with tied ones counted once."""
    return nbytes((*model.parameters(), *model.buffers()))


class Speed(NamedTuple):
    """Tokens a second."""

    prefill: float
    generation: float  # 0 for an encoder.


def _step(model: Any, tokens: Tensor, cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    output = model(tokens, **cache, use_cache=True, logits_to_keep=1)
    # The cache's name depends on the architecture and on transformers' version.
    name = next((name for name in ("cache", "past_key_values", "cache_params") if name in output), None)
    if name is None:
        raise ValueError(f"{type(model).__name__} returns no cache, so its generation cannot be timed")
    return output.logits[:, -1:].argmax(-1), {name: output[name]}


def _speed(model: Any, prompt: Tensor, steps: int) -> Speed:
    if not model.can_generate():
        return Speed(
            len(prompt) / timing.timed(partial(model, prompt[None].to(model.device)), model.device)[0], 0
        )
    prefill, state = timing.timed(partial(_step, model, prompt[None].to(model.device), {}), model.device)
    generation = 0.0
    for _ in range(steps):
        seconds, state = timing.timed(partial(_step, model, *state), model.device)
        generation += seconds
    return Speed(len(prompt) / prefill, steps / generation)


@torch.no_grad()
def speeds(models: Mapping[str, Any], prompt: Tensor, steps: int = 16, rounds: int = 3) -> dict[str, Speed]:
    """Each model's best turn at reading ``prompt`` (last logit only) and then taking greedy steps."""
    room = min(window_size(model.config, len(prompt) + steps) for model in models.values())
    steps = min(steps, room // 2)
    samplers = {name: partial(_speed, model, prompt[: room - steps], steps) for name, model in models.items()}
    turns = timing.take_turns(samplers, rounds, partial(progress, description="Timing", unit="run"))
    return {name: Speed(*map(max, zip(*samples, strict=True))) for name, samples in turns.items()}
