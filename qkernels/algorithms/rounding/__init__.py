"""The ways to round a weight. A new one is a file with a :class:`Rounder`, and a row of ``ROUNDERS``."""

from qkernels.algorithms.rounding.gptq import Gptq
from qkernels.algorithms.rounding.rounder import Moments, Nearest, Rounder, Search, Unsuitable

__all__ = ["ROUNDERS", "Moments", "Rounder", "Unsuitable"]

ROUNDERS: dict[str, type[Rounder]] = {"nearest": Nearest, "search": Search, "gptq": Gptq}
