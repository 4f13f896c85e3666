"""What a rounder is, and the two that round each weight by itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from qkernels.algorithms.rounding.grid import Grid
from qkernels.formats import Format
from qkernels.functional import quantize
from qkernels.qtensor import QTensor


class Moments(NamedTuple):
    """Means over ``rows`` inputs x: of each channel's square and, if asked for and usable, of ``x.T @ x``."""

    rows: int
    squares: Tensor
    products: Tensor | None = None


class Unsuitable(Exception):
    """The data does not allow this rounding. The message says why, and goes in the report."""


class Rounder(ABC):
    """Made once for an input, and called for each weight that multiplies it.

    Args:
        moments: those of the input as the weights meet it, smoothed and rotated. None without data.

    Attributes:
        needs_products: whether it reads ``moments.products``, and so cannot do without data.
        fallback: the rounding to use if the constructor raises :class:`Unsuitable`.
        note: what the report should say of this input, if anything.
    """

    needs_products: ClassVar[bool] = False
    fallback: ClassVar[str] = "search"
    note: str | None = None

    def __init__(self, moments: Moments | None) -> None:
        self.importance = None if moments is None else moments.squares

    @abstractmethod
    def __call__(self, weight: Tensor, format: Format, peak: Tensor | None) -> QTensor:
        """``peak`` is the largest magnitude among the weights that should share a tensor scale."""


class Nearest(Rounder):
    def __call__(self, weight: Tensor, format: Format, peak: Tensor | None) -> QTensor:
        return quantize(weight, format)


class Search(Rounder):
    def __call__(self, weight: Tensor, format: Format, peak: Tensor | None) -> QTensor:
        return Grid.search(weight, format, self.importance, peak).encode(weight)
