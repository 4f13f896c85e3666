"""What the driver hands to a method, what it gets back, and where the weights are meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from qkernels.algorithms.recipe import Recipe
from qkernels.model.finding import Site


class Outcome(NamedTuple):
    """The fields of a :class:`LayerReport` that only the method knows."""

    error: float
    alpha: float | None = None
    clip: float | None = None
    input_amax: Tensor | None = None
    smoothed_amax: Tensor | None = None
    rounding: str = "nearest"
    rotate: int | None = None
    note: str | None = None


class Made(NamedTuple):
    """``build`` gives the new layer, which is not yet in the model."""

    build: Callable[[], Any]
    outcome: Outcome


def ready(layer: Module, outcome: Outcome) -> Made:
    return Made(lambda: layer, outcome)


class Store:
    """Holds the float weights and the finished layers. This one is for a model that is all in memory."""

    def loaded(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """A context in which these layers' weights can be read."""
        return nullcontext()

    def running(self) -> AbstractContextManager[None]:
        """A context in which the model can be called."""
        return nullcontext()

    def saved(self, names: Sequence[str]) -> dict[str, Made] | None:
        """What an earlier run that was interrupted made of these layers."""
        return None

    def keep(self, made: dict[str, Made]) -> dict[str, Made]:
        return made


class Job(NamedTuple):
    """``recipes`` has one for each of ``sites``, by its name."""

    model: Module
    sites: dict[str, Site]
    recipes: dict[str, Recipe]
    calibrate: Callable[[Any], object] | None
    simulate: bool
    fold: bool
    store: Store
