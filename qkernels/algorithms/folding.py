"""Smoothing with no work at run time: layers that read one input share factors, and its feeder divides."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from qkernels.algorithms.feeders import Link, Replay, find_links, norm_parameters
from qkernels.algorithms.recipe import Recipe
from qkernels.algorithms.smoothing import ALPHAS, Choice, Tuner, smoothing_factors
from qkernels.algorithms.statistics import Observation
from qkernels.model import layers
from qkernels.nn import is_linear, weight_matrix
from qkernels.tensor_like import warn_caller

LIMIT = 2.0**8  # Of a factor, about their geometric mean of 1. The weights that take it may be fp16.


class _SharedTuner(Tuner):
    """Measures one layer under factors that were chosen for several."""

    shared: Tensor | None = None

    def factors(self, choice: Choice) -> Tensor | None:
        return self.shared


def _feeder_factors(feeder: Any, link: Link, input_amax: Tensor, weight_amax: Tensor, alpha: float) -> Tensor:
    """A factor for each of the feeder's channels. Columns that come from one channel must share it."""
    used, column_to_used = link.channels.unique(return_inverse=True)
    inputs, weights = (
        amax.new_zeros(len(used)).scatter_reduce(0, column_to_used, amax, "amax")
        for amax in (input_amax, weight_amax)
    )
    chosen = smoothing_factors(inputs, weights, alpha)
    factors = chosen.new_ones(link.width)
    factors[used] = (chosen / chosen.log().mean().exp()).clamp(1 / LIMIT, LIMIT)
    if link.offset is None:
        return factors
    # A 16-bit weight rounds, badly so near -offset. The readers take the factor that the norm really applies.
    before = feeder.weight.detach().float().cpu() + link.offset
    real = before / (norm_parameters(feeder, factors, link.offset)["weight"].float().cpu() + link.offset)
    return torch.where(real.isfinite() & (real > 0), real, 1)


class Folding:
    """Chooses the factors, and gives each module as it is with them. Only :meth:`finish` changes the model.

    Args:
        observations: the inputs of the linear layers that will be quantized, by name.

    Attributes:
        alphas: the alpha of each of those layers that is smoothed.
        columns: the factors that each reader's columns are multiplied by.
    """

    def __init__(
        self,
        model: Module,
        recipes: Mapping[str, Recipe],
        replay: Replay,
        observations: Mapping[str, Observation],
    ) -> None:
        self.model, self.observations = model, observations
        self.alphas: dict[str, float] = {}
        self.columns: dict[str, Tensor] = {}
        self._rows: dict[str, tuple[Tensor, float | None]] = {}
        self._finished: dict[str, Module] = {}
        links = find_links(model, replay, observations)
        if not links:
            warn_caller(
                "quantize_model: no layer is smoothed, since none reads a norm or linear layer that could "
                "take its factors; without fold=True each layer divides its own input"
            )
        for link in layers.progress(links, "Smoothing", unit="input"):
            with layers.naming(link.readers[0]):
                self._choose(link, recipes)

    def _choose(self, link: Link, recipes: Mapping[str, Recipe]) -> None:
        names = [name for name in link.readers if name in self.observations]
        smooth = next((recipes[name].smooth for name in names if recipes[name].smooth is not None), None)
        if not all(self.observations[name].reached for name in names):
            return
        tuners = [
            _SharedTuner(self.model.get_submodule(n), recipes[n]._replace(smooth=None), self.observations[n])
            for n in names
        ]
        input_amax = torch.stack(
            [self.observations[n].amax for n in link.readers if n in self.observations]
        ).amax(0)
        weight_amax = torch.stack([tuner.weight_amax for tuner in tuners]).amax(0)
        feeder = self.model.get_submodule(link.feeder)

        def error(alpha: float | None) -> float:
            for tuner in tuners:
                tuner.shared = None if alpha is None else factors(alpha)[link.channels]
            return sum(tuner.choose()[1] ** 2 for tuner in tuners)

        def factors(alpha: float) -> Tensor:
            return _feeder_factors(feeder, link, input_amax, weight_amax, alpha)

        alpha = min(ALPHAS, key=error) if isinstance(smooth, str) else smooth
        if alpha is not None:
            self._rows[link.feeder] = factors(alpha), link.offset
            self.columns.update(dict.fromkeys(link.readers, factors(alpha)[link.channels]))
            self.alphas.update(dict.fromkeys(link.readers, alpha))

    def _values(self, name: str, module: Any) -> dict[str, Tensor]:
        rows, offset = self._rows.get(name, (None, None))
        if not is_linear(module):
            assert rows is not None and offset is not None
            return norm_parameters(module, rows, offset)
        weight = module.weight.detach().to(torch.promote_types(module.weight.dtype, torch.float32), copy=True)
        matrix = weight if weight_matrix(module) is module.weight else weight.t()
        values = {"weight": weight}
        if name in self.columns:
            matrix *= self.columns[name].to(weight.device)
        if rows is not None:
            matrix /= rows.to(weight.device)[:, None]
            if module.bias is not None:
                values["bias"] = module.bias.detach() / rows.to(weight.device)
        return {key: value.to(getattr(module, key).dtype) for key, value in values.items()}

    @torch.inference_mode(False)
    def module(self, name: str) -> Module:
        """The named module, or a copy of it with the factors in its parameters."""
        module = self.model.get_submodule(name)
        if name not in self.columns and name not in self._rows:
            return module
        folded, values = copy.copy(module), self._values(name, module)
        folded._parameters = {
            key: Parameter(values[key], old.requires_grad) if old is not None and key in values else old
            for key, old in module._parameters.items()
        }
        return folded

    def observation(self, name: str) -> Observation:
        """The named layer's input, as it is once its feeder divides."""
        seen = self.observations[name]
        return seen.divided(self.columns[name]) if name in self.columns else seen

    def unfolded(self, name: str, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """From the forward of the named layer with its factors, one that fits the model without them."""
        columns, (rows, _) = self.columns.get(name), self._rows.get(name, (None, None))

        def run(input: Tensor) -> Tensor:
            y = forward(input if columns is None else input / columns.to(input))
            return y if rows is None else y * rows.to(y)

        return forward if columns is None and rows is None else run

    def finish(self) -> None:
        """Puts the factors into the modules that stay float: once, however often it is called."""
        for name in (self.columns.keys() | self._rows.keys()) - self.observations.keys():
            if name not in self._finished:
                self._finished[name] = self.module(name)
            self.model.get_submodule(name)._parameters.update(self._finished[name]._parameters)
