"""SmoothQuant's factors, static scales, and the search for the ones with the least output error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qkernels.algorithms.measuring import NOISE_ROWS as NOISE_ROWS  # A released name.
from qkernels.algorithms.measuring import exact_output, relative_error, sample_of
from qkernels.algorithms.recipe import Recipe
from qkernels.algorithms.statistics import Observation
from qkernels.functional import quantize
from qkernels.nn import Linear, tensor_scale, tensor_zero_point, weight_matrix
from qkernels.qtensor import QTensor

ALPHAS = (None, 0.2, 0.35, 0.5, 0.65, 0.8, 1.0)
ALPHA_STEPS = (-0.1, -0.05, 0.05, 0.1)
CLIPS = (1.6, 1.25, 0.8, 0.6, 0.4, 0.25)


class Choice(NamedTuple):
    """A layer's alpha (None for no smoothing), and its static range as a multiple of its largest input."""

    alpha: float | None
    clip: float = 1.0


def _revived(amax: Tensor) -> Tensor:
    """Treats a dead channel as a typical one, since it may come alive on other data."""
    alive = amax[amax > 0]
    if len(alive) == 0:
        return torch.ones_like(amax)
    typical = alive.median()
    return torch.where(amax > 0, amax.clamp(min=1e-5 * typical), typical)


def smoothing_factors(input_amax: Tensor, weight_amax: Tensor, alpha: float) -> Tensor:
    """``input_amax^alpha / weight_amax^(1 - alpha)`` for each channel: always positive and finite."""
    factors = _revived(input_amax.double()) ** alpha / _revived(weight_amax.double()) ** (1 - alpha)
    return factors.clamp(2.0**-100, 2.0**100).float()  # Their reciprocals must be normal numbers too.


def _overflows(q: QTensor) -> bool:
    """Of finite values: whether a scale was too large for its 16 bits, which makes its block NaN."""
    return q.scale.element_size() == 2 and bool(q.scale.isnan().any())


class Tuner:
    """Builds one layer under any :class:`Choice`, and measures its error."""

    def __init__(self, module: torch.nn.Module, recipe: Recipe, observation: Observation | None) -> None:
        self.module, self.recipe = module, recipe
        self.observation = observation if observation is not None and observation.reached else None
        self.weight = weight_matrix(module).detach()
        # Not abs(), which would copy the weight.
        self.weight_amax = torch.maximum(self.weight.amax(0), -self.weight.amin(0)).float().cpu()
        if not bool(self.weight_amax.isfinite().all()):
            raise ValueError("its weight holds NaN or Inf")

    def factors(self, choice: Choice) -> Tensor | None:
        if choice.alpha is None or self.observation is None:
            return None
        return smoothing_factors(self.observation.amax, self.weight_amax, choice.alpha)

    def _input_range(self, choice: Choice) -> QTensor | None:
        """A cast of the smoothed input's two ends. It has the scale that all of the input would get."""
        if self.recipe.input is None or self.observation is None:
            return None
        factors = self.factors(choice)
        reach = self.observation.reach if factors is None else self.observation.reach / factors
        below, above = reach.amax(1) * choice.clip
        return quantize(torch.stack([-below, above])[None], self.recipe.input)

    def build(self, choice: Choice, simulate: bool = False) -> Linear:
        weight, input, _, static, *_ = self.recipe
        ends = self._input_range(choice) if static else None
        return Linear.from_float(
            self.module,
            weight,
            input,
            smooth=self.factors(choice),
            input_scale=None if ends is None else tensor_scale(ends),
            input_zero_point=None if ends is None else tensor_zero_point(ends),
            simulate=simulate,
        )

    def _trial(self, choice: Choice) -> Linear | None:
        """The layer without its bias, or None if its scales overflow. All processes get the same answer."""
        ends = self._input_range(choice)
        if ends is not None and _overflows(ends):
            return None
        layer = self.build(choice)
        layer.register_parameter("bias", None)
        return None if _overflows(layer.weight) else layer

    @torch.no_grad()
    def choose(self) -> tuple[Choice, float]:
        """The recipe's choice or, for ``"auto"``, the best one found; and its relative output error."""
        rows, counts = sample_of(self.observation, self.weight)
        if self.observation is not None and self.recipe.static:
            rows = self.observation.as_if_unseen(rows)
        errors: dict[Choice, float] = {}
        overflowed: set[Choice] = set()

        with torch.autocast(rows.device.type, enabled=False):
            exact = exact_output(rows, self.weight)

            def error_of(choice: Choice) -> float:
                layer = self._trial(choice)
                if layer is None:
                    overflowed.add(choice)
                    return math.inf
                return relative_error(
                    layer.forward(rows).sub_(exact), exact, counts, self.observation is not None
                )

            def best_of(choices: Sequence[Choice]) -> Choice:
                for choice in choices:
                    if choice not in errors:
                        errors[choice] = error_of(choice)
                if overflowed.issuperset(errors):
                    raise ValueError(
                        "its weights or inputs are too large for 16-bit scales, and would become NaN; "
                        "use formats with fp32 scales, or name it in skip"
                    )
                return min(errors, key=errors.__getitem__)

            smooth = self.recipe.smooth
            if not isinstance(smooth, str):
                best = best_of([Choice(smooth)])
                return best, errors[best]
            best = best_of([Choice(alpha) for alpha in ALPHAS])
            if self.recipe.static:
                best = best_of([Choice(best.alpha, clip) for clip in CLIPS])
            if best.alpha is not None:
                nearby = [round(best.alpha + step, 2) for step in ALPHA_STEPS]
                best = best_of([Choice(alpha, best.clip) for alpha in nearby if 0 <= alpha <= 1])
        return best, errors[best]
