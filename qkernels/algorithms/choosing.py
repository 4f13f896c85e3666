"""Choosing the transform and the static range for weights that read one input, by trying some on a sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.algorithms.measuring import relative_error, sample_of
from qkernels.algorithms.moments import Statistics
from qkernels.algorithms.recipe import AUTO, Recipe
from qkernels.algorithms.rounding import ROUNDERS, Rounder, Unsuitable
from qkernels.algorithms.smoothing import CLIPS, smoothing_factors
from qkernels.algorithms.transforms import Transform, largest_rotation
from qkernels.formats import Format
from qkernels.functional import fake_quantize, quantize
from qkernels.model import ranks
from qkernels.nn import tensor_scale, tensor_zero_point

TRIAL_ROWS = 128  # Of each weight.
FIRST_ALPHA, ALPHA_STEP = 0.4, 0.2


class Reader(NamedTuple):
    """An ``[out, in]`` weight. Those that are chosen for together agree in all but format and rounding."""

    weight: Tensor
    recipe: Recipe


class Choice(NamedTuple):
    """``by_rms`` smooths by each channel's root mean square, rather than by its largest magnitude."""

    alpha: float | None = None
    by_rms: bool = False
    rotate: int | None = None
    clip: float = 1.0


def transform_of(choice: Choice, weights: Sequence[Tensor], seen: Statistics | None) -> Transform:
    if choice.alpha is None or seen is None:
        return Transform(None, choice.rotate)
    if not choice.by_rms:
        amax = torch.stack([torch.maximum(w.amax(0), -w.amin(0)).float() for w in weights]).amax(0)
        return Transform(smoothing_factors(seen.observation.amax, amax.cpu(), choice.alpha), choice.rotate)
    squares = sum(part.float().square().sum(0).cpu() for w in weights for part in w.split(512))
    factors = smoothing_factors(seen.rms, torch.as_tensor(squares).sqrt(), choice.alpha)
    return Transform(factors / factors.log().mean().exp(), choice.rotate)


def rounder_for(rounding: str, transform: Transform, seen: Statistics | None) -> tuple[str, Rounder]:
    """The rounding that was asked for or, with a note that says why, the first fallback that works."""
    moments, note = None if seen is None else seen.moments(transform), None
    while True:
        try:
            rounder = ROUNDERS[rounding](moments)
        except Unsuitable as reason:
            rounding = ROUNDERS[rounding].fallback
            note = f"fell back to {rounding}: {reason}"
        else:
            rounder.note = note or rounder.note
            return rounding, rounder


def ends_of(rows: Tensor) -> Tensor:
    """How far the rows reach below zero, and above it."""
    ends = torch.stack([-rows.amin(), rows.amax()]) if len(rows) else rows.new_zeros(2)
    return ends.float().clamp(min=0)


def fixed_scale(ends: Tensor, format: Format) -> dict[str, Any]:
    """The ``scale`` and ``zero_point`` of an input that reaches this far."""
    probe = quantize(torch.stack([-ends[0], ends[1]])[None], format)
    return {"scale": tensor_scale(probe), "zero_point": tensor_zero_point(probe)}


class _Trials:
    """Each choice's output error, with the recipe's own rounding, on evenly spaced rows of the weights."""

    def __init__(self, readers: Sequence[Reader], seen: Statistics | None) -> None:
        self.readers, self.seen, self.recipe = readers, seen, readers[0].recipe
        self.parts = [weight[:: -(-len(weight) // TRIAL_ROWS)].float() for weight, _ in readers]
        self.sample, self.counts = sample_of(seen.observation if seen else None, readers[0].weight)
        self.rows = seen.observation.as_if_unseen(self.sample) if seen and self.is_static else self.sample
        self.exact = [self.rows @ part.t() for part in self.parts]
        self.errors: dict[Choice, float] = {}
        self._rounded: dict[Choice, tuple[Transform, list[Tensor]]] = {}

    @property
    def is_static(self) -> bool:
        return self.recipe.static and self.seen is not None

    def _round(self, choice: Choice) -> tuple[Transform, list[Tensor]]:
        transform = transform_of(choice, [weight for weight, _ in self.readers], self.seen)
        roundings = {recipe.rounding for _, recipe in self.readers}
        rounders = {name: rounder_for(name, transform, self.seen)[1] for name in roundings}
        return transform, [
            rounders[recipe.rounding](transform.weight(part), recipe.weight, None).dequantize(torch.float32)
            for part, (_, recipe) in zip(self.parts, self.readers, strict=True)
        ]

    def _error(self, choice: Choice) -> float:
        if (key := choice._replace(clip=1.0)) not in self._rounded:
            self._rounded[key] = self._round(choice)
        transform, weights = self._rounded[key]
        x = transform.input(self.rows)
        if self.recipe.input is not None:
            fixed = {}
            if self.is_static:
                ends = ranks.largest(ends_of(transform.input(self.sample)))
                fixed = fixed_scale(ends * choice.clip, self.recipe.input)
            x = fake_quantize(x, self.recipe.input, **fixed)
        error = sum(
            relative_error(x @ weight.t() - exact, exact, self.counts, shared=self.seen is not None) ** 2
            for weight, exact in zip(weights, self.exact, strict=True)
        )
        return error if math.isfinite(error) else math.inf

    def best(self, choices: Iterable[Choice]) -> Choice:
        """Of these and all that were tried before."""
        for choice in choices:
            if choice not in self.errors:
                self.errors[choice] = self._error(choice)
        return min(self.errors, key=self.errors.__getitem__)


def choose(readers: Sequence[Reader], seen: Statistics | None) -> Choice:
    """What the recipe fixes and, one option at a time, the best that is found for the rest."""
    recipe, largest = readers[0].recipe, largest_rotation(readers[0].weight.shape[1])
    smooth = None if seen is None else recipe.smooth
    best = Choice(
        alpha=FIRST_ALPHA if isinstance(smooth, str) else smooth,
        by_rms=smooth == AUTO,
        rotate=largest if isinstance(recipe.rotate, str) else recipe.rotate,
    )
    if AUTO not in (smooth, recipe.rotate):
        return best
    trials = _Trials(readers, seen)
    best = trials.best([best])
    if recipe.rotate == AUTO:
        # A rotation that is wider than a block also spreads an outlier to blocks that had none.
        block = (recipe.input or recipe.weight).block[1]
        sizes = [None, *([block] if largest and 1 < block < largest and largest % block == 0 else [])]
        best = trials.best(best._replace(rotate=size) for size in sizes)
    if smooth != AUTO:
        return best
    for step in (-ALPHA_STEP, ALPHA_STEP):
        while best.alpha is not None and 0 <= (alpha := round(best.alpha + step, 2)) <= 1:
            if (best := trials.best([best._replace(alpha=alpha)])).alpha != alpha:
                break
    if recipe.input is not None:  # An input's scale is set by its largest values.
        best = trials.best(best._replace(alpha=alpha, by_rms=False) for alpha in (0.5, 0.8))
    best = trials.best([best._replace(alpha=None, by_rms=False)])
    return trials.best(best._replace(clip=clip) for clip in CLIPS) if recipe.static else best
