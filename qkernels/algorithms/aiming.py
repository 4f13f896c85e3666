"""Aiming a layer at the float model's output, as GPTAQ (Li et al., 2025) and Qronos (Zhang et al., 2025) do.

The layers before it have been rounded, so it reads x where the float model has x'. Part of that drift can be
told from x. So the weight to round is not W, but the V that brings V x nearest to W x'.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels.algorithms.moments import Statistics


class Aim:
    """Made once for an input, and called for each weight that multiplies it."""

    def __init__(self, seen: Statistics) -> None:
        assert seen.products is not None and seen.drift is not None
        self.drift = seen.drift
        self.factor, self.failed = torch.linalg.cholesky_ex(seen.products)

    def __call__(self, weight: Tensor) -> Tensor:
        """``W + W D H^-1``. The Hessian is shrunk, which keeps V near W wherever the data says little."""
        if self.failed:
            return weight
        step = torch.cholesky_solve(self.drift.t() @ weight.float().t(), self.factor).t()
        aimed = (weight + step).to(weight.dtype)
        return aimed if bool(aimed.isfinite().all()) else weight
