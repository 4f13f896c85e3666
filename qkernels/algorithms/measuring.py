"""A layer's output error, on a sample of its input."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels.algorithms.statistics import Observation
from qkernels.model import ranks

NOISE_ROWS = 32


def sample_of(observation: Observation | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of the input, or else of noise, and how many rows each stands for. On the weight's device."""
    if observation is None:
        generator = torch.Generator().manual_seed(0)
        rows = torch.randn(NOISE_ROWS, weight.shape[1], generator=generator, device="cpu").float()
        counts = rows.new_ones(NOISE_ROWS)
    else:
        rows, counts = observation.sample()
    return rows.to(weight.device), counts.to(weight.device)


def exact_output(rows: Tensor, weight: Tensor) -> Tensor:
    """In slices, so that a 16-bit weight is never held whole in fp32."""
    return torch.cat([rows @ part.float().t() for part in weight.split(512)], dim=1)


def relative_error(difference: Tensor, exact: Tensor, counts: Tensor, shared: bool) -> float:
    """The root mean square of each row's error relative to its exact output, over all ranks if ``shared``.

    Relative to each row, because a norm follows sooner or later: measured against the whole output, the
    few huge rows would decide alone.
    """
    error, size = (torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64) for rows in (difference, exact))
    counts = torch.where(size > 0, counts, 0).double()
    sums = torch.stack([(counts * torch.where(size > 0, error / size, 0).square()).sum(), counts.sum()])
    squares, rows = (ranks.total(sums) if shared else sums).tolist()
    return (squares / rows) ** 0.5 if rows else 0.0
