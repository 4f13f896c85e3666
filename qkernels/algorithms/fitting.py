"""From weights that read one input, and its statistics, to their codes and what their layers do to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.algorithms.choosing import Choice, Reader, fixed_scale, rounder_for
from qkernels.algorithms.job import Outcome
from qkernels.algorithms.measuring import exact_output, relative_error, sample_of
from qkernels.algorithms.moments import Statistics
from qkernels.algorithms.recipe import Recipe
from qkernels.algorithms.rounding import Rounder
from qkernels.algorithms.transforms import Transform
from qkernels.nn import Linear
from qkernels.nn.layer import check_rounded
from qkernels.qtensor import QTensor


class Fitted(NamedTuple):
    weight: QTensor
    rounding: str
    note: str | None


def input_options(recipe: Recipe, transform: Transform, ends: Tensor | None) -> dict[str, Any]:
    """The arguments of ``from_quantized`` that concern the input. ``ends`` is its static range, if any."""
    options = {"input": recipe.input, **transform._asdict()}
    if ends is None or recipe.input is None:
        return options
    fixed = fixed_scale(ends, recipe.input)
    if bool(fixed["scale"].float().isnan()):
        raise ValueError("its inputs are too large for 16-bit scales; use a format with fp32 scales")
    return options | {f"input_{key}": value for key, value in fixed.items()}


def fit(readers: Sequence[Reader], transform: Transform, seen: Statistics | None) -> list[Fitted]:
    peak = None
    if len(readers) > 1 and any("global_scale" in recipe.weight.parts for _, recipe in readers):
        # vLLM joins such layers under one tensor scale, and the export would have to round them again.
        peak = torch.stack([transform.weight(weight).abs().amax().float() for weight, _ in readers]).amax()
    rounders: dict[str, tuple[str, Rounder]] = {}
    fitted = []
    for weight, recipe in readers:
        if recipe.rounding not in rounders:
            rounders[recipe.rounding] = rounder_for(recipe.rounding, transform, seen)
        rounding, rounder = rounders[recipe.rounding]
        q = rounder(transform.weight(weight), recipe.weight, peak)
        check_rounded(weight, q)
        parts: Any = q.named_parts()
        q = QTensor(format=q.format, shape=q.shape, dtype=weight.dtype, **parts)
        fitted.append(Fitted(q, rounding, rounder.note))
    return fitted


def error_of(weight: Tensor, q: QTensor, options: dict[str, Any], seen: Statistics | None) -> float:
    """The relative output error of the real layer, on the sample."""
    rows, counts = sample_of(seen.observation if seen else None, weight)
    exact = exact_output(rows, weight)
    actual = Linear.from_quantized(q, **options).forward(rows)
    return relative_error(actual - exact, exact, counts, shared=seen is not None)


def outcome_of(
    fitted: Fitted, error: float, choice: Choice, transform: Transform, seen: Statistics | None, static: bool
) -> Outcome:
    amax = None if seen is None else seen.observation.amax
    smoothed = amax if amax is None or transform.smooth is None else amax / transform.smooth
    clip = choice.clip if static else None
    return Outcome(error, choice.alpha, clip, amax, smoothed, fitted.rounding, choice.rotate, fitted.note)
