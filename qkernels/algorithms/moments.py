"""The second moments of a layer's input, which say what each rounding error will cost."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qkernels.algorithms.recipe import Recipe, aims
from qkernels.algorithms.rounding import ROUNDERS, Moments
from qkernels.algorithms.statistics import Observation
from qkernels.algorithms.transforms import Transform
from qkernels.functional import linear, quantize
from qkernels.model import ranks

STRIP = 192  # Columns of the upper triangle in one product. The lower one is never computed.
# Measured products fit their own data better than any other. So each channel's square is raised by shares of
# itself and of the median one. They are multiplied by the data's scarcity.
OWN_SHARE, MEDIAN_SHARE = 0.15, 0.2
# A language model's first token may be hundreds of times as long as the rest, and would then decide alone.
# Its error counts only in proportion, since a norm follows. So a row is cut to this many times the median.
LONGEST_ROW = 4
DRIFT_ROWS = 1024  # That share a scale.


def _shortening(lengths: Tensor) -> Tensor:
    typical = torch.where(lengths > 0, lengths, torch.nan).nanmedian()
    return torch.where(lengths > LONGEST_ROW * typical, LONGEST_ROW * typical / lengths, 1)[:, None]


class Statistics:
    """All that is kept of one input, in memory that does not grow with the data.

    Args:
        recipes: of the layers that read it. Only what they need is kept.

    Attributes:
        products: the mean of ``x.T @ x``, the Hessian, unless it is zero or not finite.
        drift: the mean of ``(x' - x).T @ x``, where x' is what the float model has in x's place.
    """

    def __init__(self, weight: Tensor, recipes: Sequence[Recipe]) -> None:
        cols, drift = weight.shape[-1], any(map(aims, recipes))
        products = any(ROUNDERS[recipe.rounding].needs_products for recipe in recipes)
        self.observation = Observation(cols, weight.dtype, static=any(recipe.static for recipe in recipes))
        self.rows = 0
        self._squares = weight.new_zeros(cols, dtype=torch.float32)
        self.products = self._squares.new_zeros(cols, cols) if products else None
        self.drift = self._squares.new_zeros(cols, cols) if drift else None

    def add(self, x: Tensor, exact: Tensor | None = None) -> None:
        """``x`` is rows. ``exact`` is the float model's."""
        self.observation.add(x)
        self.rows += len(x)
        if len(x) == 0:
            return
        x = x.to(self._squares)
        lengths = torch.linalg.vector_norm(x, dim=1)
        drift, shortening = None if exact is None else exact.to(x) - x, _shortening(lengths)
        x = x * shortening
        if self.products is None:
            self._squares += x.square().sum(0)
            return
        for start in range(0, x.shape[1], STRIP):
            self.products[start : start + STRIP, start:].addmm_(x[:, start : start + STRIP].t(), x[:, start:])
        if self.drift is not None and drift is not None:
            # A row that is further off than its own length is another token's, or was routed otherwise.
            drift[~(torch.linalg.vector_norm(drift, dim=1) < lengths)] = 0
            # In int8, which is several times as quick. Its error is far below that of sampling.
            for pair in zip(drift.mul_(shortening).split(DRIFT_ROWS), x.split(DRIFT_ROWS), strict=True):
                left, right = (quantize(rows.t(), "int8") for rows in pair)
                self.drift += linear(left, right)

    def finish(self) -> None:
        """Joins the processes' sums, and turns them into shrunk means."""
        self.observation.join_ranks()
        self.rows = int(ranks.total(torch.tensor(self.rows, device="cpu")))
        rows = max(self.rows, 1)
        if self.products is not None:
            upper = ranks.total(self.products).div_(rows).triu_()
            self._squares = upper.diagonal().clone()
            self.products = upper + upper.t()
        else:
            self._squares = ranks.total(self._squares) / rows
        if self.drift is not None:
            self.drift = ranks.total(self.drift).div_(rows)
        alive = self._squares[self._squares > 0]
        if len(alive) == 0 or not bool(alive.sum().isfinite()):  # All zeros, or too large to square.
            self._squares, self.products, self.drift = torch.ones_like(self._squares), None, None
            return
        added = self.scarcity * (OWN_SHARE * self._squares + MEDIAN_SHARE * alive.median())
        if self.products is not None:
            self.products.diagonal().copy_(self._squares + added)

    @property
    def scarcity(self) -> float:
        """How much of what was measured is chance. It is 1 with 8 rows for each column."""
        return math.sqrt(8 * len(self._squares) / max(self.rows, 1))

    @property
    def rms(self) -> Tensor:
        """Each channel's root mean square. One that seems dead or faint may not be on other data."""
        return (self._squares + self._squares.median() * len(self._squares) / (100 * self.rows)).sqrt().cpu()

    def moments(self, transform: Transform) -> Moments:
        if self.products is not None:
            products = transform.products(self.products)
            return Moments(self.rows, products.diagonal(), products)
        squares = self.rms.to(self._squares.device).square()
        if transform.smooth is not None:
            squares = squares / transform.smooth.to(squares.device).square()
        if transform.rotate is not None:  # Exact if the channels are uncorrelated.
            squares = squares.view(-1, transform.rotate).mean(1).repeat_interleave(transform.rotate)
        return Moments(self.rows, squares)
