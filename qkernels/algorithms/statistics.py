"""What each layer sees while the user's data runs, in memory that does not grow with that data."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qkernels.algorithms.calls import evaluating, first_argument
from qkernels.algorithms.padding import Padding
from qkernels.model import ranks
from qkernels.nn import weight_matrix

EXTREME_ROWS = 32
RANDOM_ROWS = 224


class _TopRows:
    """The rows with the largest keys so far, kept on the CPU."""

    def __init__(self, capacity: int, cols: int, dtype: torch.dtype) -> None:
        self.capacity = capacity
        self.rows = torch.empty(0, cols, dtype=dtype, device="cpu")
        self.keys = torch.empty(0, dtype=torch.float32, device="cpu")

    def offer(self, rows: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the best of ``rows``. Returns the rows that they displace, and the indices of the others."""
        held = len(self.keys)
        keys = torch.cat([self.keys, keys])
        order = keys.argsort(descending=True, stable=True)
        kept, dropped = order[: self.capacity], order[self.capacity :]
        old, new = kept[kept < held], kept[kept >= held]
        displaced = self.rows[dropped[dropped < held]]
        taken = rows.index_select(0, (new - held).to(rows.device))
        self.rows = torch.cat([self.rows.index_select(0, old), taken.cpu()])
        self.keys = keys[torch.cat([old, new])]
        return displaced, dropped[dropped >= held] - held


class Observation:
    """One layer's input: each channel's largest magnitude and range, and a sample of its rows.

    A few tokens of a language model carry values hundreds of times the rest, and the model depends on them.
    A uniform sample would miss them, and a search would then clip them away. So the rows with the largest
    values are all kept, each standing for itself, beside a uniform sample that stands for the others.
    """

    def __init__(self, cols: int, dtype: torch.dtype, static: bool = True) -> None:
        self.static = static  # Whether as_if_unseen will be used. What it needs is the slowest to find.
        self.amax = torch.zeros(cols, dtype=torch.float32, device="cpu")
        # How far each channel reaches below zero, and above it.
        self.reach = self.amax.repeat(2, 1)
        self.reached = False
        self._runner_up = self.amax
        self._count = 0
        self._extreme = _TopRows(EXTREME_ROWS, cols, dtype)
        self._random = _TopRows(RANDOM_ROWS, cols, dtype)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, x: Tensor) -> None:
        if x.is_nested:  # Torch's encoder drops padding this way.
            x = torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
        if x.numel() == 0 or x.shape[-1:] != self.amax.shape:  # The layer itself reports a wrong shape.
            return
        rows = x.detach().reshape(-1, x.shape[-1])
        self.reached = True
        self._count += len(rows)
        reach = torch.stack([-rows.amin(0), rows.amax(0)]).float().cpu()
        self.reach, largest = torch.maximum(self.reach, reach), reach.amax(0).abs()
        peaks = torch.maximum(rows.amax(1), -rows.amin(1))
        displaced, ordinary = self._extreme.offer(rows, peaks.float().cpu())
        if self.static:
            magnitudes = rows.abs()
            second = magnitudes.scatter_(0, magnitudes.max(0, keepdim=True)[1], 0).amax(0).float().cpu()
            displaced_peak = torch.minimum(self.amax, largest)
            self._runner_up = torch.stack([self._runner_up, second, displaced_peak]).amax(0)
        self.amax = torch.maximum(self.amax, largest)
        keys = torch.rand(len(displaced) + len(ordinary), generator=self._generator, device="cpu").float()
        self._random.offer(displaced, keys[: len(displaced)])
        best = keys[len(displaced) :].topk(min(RANDOM_ROWS, len(ordinary)))
        self._random.offer(rows.index_select(0, ordinary[best.indices].to(rows.device)), best.values)

    def check_finite(self) -> None:
        if not bool(self.amax.isfinite().all()):
            raise ValueError("its input held NaN or Inf during calibration")

    def sample(self) -> tuple[Tensor, Tensor]:
        """Rows in fp32, and how many of this process's rows each one stands for."""
        extreme, random = self._extreme.rows, self._random.rows
        rows = torch.cat([extreme, random]).float()
        counts = rows.new_ones(len(rows))
        counts[len(extreme) :] = (self._count - len(extreme)) / max(len(random), 1)
        return rows, counts

    def as_if_unseen(self, rows: Tensor) -> Tensor:
        """``rows``, with each channel's largest magnitude raised by its lead over the second largest.

        A scale fixed from this data never clips this data, but later inputs will be larger still. Without
        this, a search prefers scales that fit each channel tightly, and that clip everywhere once in use.
        """
        amax, lead = self.amax.to(rows.device), (self.amax - self._runner_up).to(rows.device)
        return torch.where(rows.abs() == amax, rows + rows.sign() * lead, rows)

    def divided(self, factors: Tensor) -> Observation:
        """What would have been seen, had each channel been divided by its factor."""
        other = copy.deepcopy(self)
        other.amax, other.reach = self.amax / factors, self.reach / factors
        other._runner_up = self._runner_up / factors
        for sample in (other._extreme, other._random):
            sample.rows = sample.rows / factors
        return other

    def join_ranks(self) -> None:
        """Takes the maxima over all processes. The sample stays local: errors measured on it are summed."""
        # A maximum across processes may drop a NaN, but never an Inf.
        amax = self.amax.nan_to_num(nan=math.inf, posinf=math.inf)
        joined = ranks.largest(torch.cat([amax, amax.new_tensor([self.reached])]))
        self.amax, self.reached = joined[:-1], bool(joined[-1])
        self.reach = ranks.largest(self.reach)
        self._runner_up = ranks.largest(torch.where(amax == self.amax, self._runner_up, amax))


def _record(
    observation: Observation, padding: Padding, _: torch.nn.Module, args: tuple[Any, ...], kwargs: Any
) -> None:
    observation.add(padding.removed_from(first_argument(args, kwargs)))


def observe(
    model: torch.nn.Module, names: Sequence[str], calibrate: Callable[[Any], object]
) -> dict[str, Observation]:
    """Calls ``calibrate(model)`` once, in evaluation mode and without gradients, and watches these layers."""
    observations, padding = {}, Padding(model)
    with (
        ranks.failing_together("quantize_model: calibrate"),
        evaluating(model),
        padding.watching(),
        ExitStack() as hooks,
    ):
        for name in names:
            layer = model.get_submodule(name)
            weight = weight_matrix(layer)
            observations[name] = Observation(weight.shape[1], weight.dtype)
            record = partial(_record, observations[name], padding)
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        calibrate(model)
    for observation in observations.values():
        observation.join_ranks()
    return observations
