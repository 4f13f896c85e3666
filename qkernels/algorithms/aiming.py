"""Aiming a layer at the float model's output, as GPTAQ (Li et al., 2025) and Qronos (Zhang et al., 2025) do.

The layers before it have been rounded, so it reads x where the float model has x'. Part of that drift can be
told from x. So the weight to round is not W, but the V that brings V x nearest to W x'.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels.algorithms.moments import Statistics

# Most of the drift is noise, which the step fits too. With 8 rows for each column, about half of a step that
# was fitted to one half of the data held up on the other half.
CAUTION = 0.8


class Aim:
    """Made once for an input, and called for each weight that multiplies it."""

    def __init__(self, seen: Statistics) -> None:
        assert seen.products is not None and seen.drift is not None
        self.drift, self.share = seen.drift, 1 / (1 + CAUTION * seen.scarcity)
        self.factor, self.failed = torch.linalg.cholesky_ex(seen.products)

    def __call__(self, weight: Tensor) -> Tensor:
        """W and a share of ``W D H^-1``, where D is the drift and H the shrunk Hessian."""
        if self.failed:
            return weight
        step = torch.cholesky_solve(self.drift.t() @ weight.float().t(), self.factor).t()
        aimed = (weight + self.share * step).to(weight.dtype)
        return aimed if bool(aimed.isfinite().all()) else weight
