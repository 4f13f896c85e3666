"""Calibrating experts: each on the rows that were routed to it, one expert at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qkernels.algorithms.choosing import Reader, choose, ends_of, transform_of
from qkernels.algorithms.fitting import error_of, fit, input_options
from qkernels.algorithms.job import Outcome
from qkernels.algorithms.moments import Statistics
from qkernels.algorithms.recipe import Recipe
from qkernels.algorithms.rounding import ROUNDERS
from qkernels.algorithms.stream import Input
from qkernels.algorithms.transforms import Transform
from qkernels.functional import cat
from qkernels.model import ranks
from qkernels.nn import Experts, GroupedLinear, Linear
from qkernels.nn.float_layers import expert_matrices
from qkernels.qtensor import QTensor

STATIC_ROWS = 256  # An expert that saw fewer takes the widest range of any: its own would be too narrow.
_PER_EXPERT = ("smooth", "input_scale", "input_zero_point")


def _routed(inputs: Sequence[Input], expert: int, like: Tensor) -> Tensor:
    parts = [like.new_empty(0, like.shape[-1])]
    for rows, chosen, _ in inputs:
        if chosen is None:  # Llama 4 gives every expert every token, as zeros unless it was chosen.
            rows = rows.unflatten(0, (len(like), -1))[expert]
        parts.append(rows[(rows != 0).any(1) if chosen is None else (chosen == expert).any(1)].to(like))
    return torch.cat(parts)


def _activated(module: Any, y: Tensor) -> Any:
    if not getattr(module, "has_gate", True):
        return module.act_fn(y)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(y)
    gate, up = y.chunk(2, -1)
    return module.act_fn(gate) * up


def _stacked(matrices: Sequence[QTensor]) -> QTensor:
    first = matrices[0]
    options: Any = {"format": first.format, "shape": (1, *first.shape), "dtype": first.dtype, "batched": True}
    return cat([QTensor(**options | {k: v[None] for k, v in q.named_parts().items()}) for q in matrices])


class _Projection:
    """One of the experts' weights. Its options are chosen on the busiest expert, since a kernel runs all."""

    def __init__(
        self, matrices: Tensor, recipe: Recipe, rows_of: Callable[[int], Tensor], counts: list[int]
    ) -> None:
        self.matrices, self.recipe, self.rows_of, self.counts = matrices, recipe, rows_of, counts
        busiest = counts.index(max(counts))
        self.choice = choose([Reader(matrices[busiest], recipe)], self._statistics(busiest)[1])
        self.weights: list[QTensor] = []
        self.options: list[dict[str, Any]] = []
        self.errors: list[float] = []
        self.notes: dict[str, list[int]] = defaultdict(list)
        self.amax: Tensor | None = None
        transforms, ranges = zip(*map(self._fit, range(len(matrices))), strict=True)
        widest, is_static = torch.stack(ranges).amax(0), recipe.static and any(counts)
        for transform, ends, count in zip(transforms, ranges, counts, strict=True):
            ends = ends if count >= STATIC_ROWS else widest
            self.options.append(input_options(recipe, transform, ends if is_static else None))

    def _statistics(self, expert: int) -> tuple[Tensor, Statistics | None]:
        rows = self.rows_of(expert)
        if self.counts[expert] == 0:
            return rows, None
        seen = Statistics(self.matrices, [self.recipe._replace(smooth=None, rotate=None)])
        seen.add(rows)
        seen.finish()
        seen.observation.check_finite()
        return rows, seen

    def _fit(self, expert: int) -> tuple[Transform, Tensor]:
        weight, (rows, seen) = self.matrices[expert], self._statistics(expert)
        transform = transform_of(self.choice, [weight], seen)
        if self.choice.alpha is not None and transform.smooth is None:
            transform = transform._replace(
                smooth=torch.ones(weight.shape[1], dtype=torch.float32, device="cpu")
            )
        (fitted,) = fit([Reader(weight, self.recipe)], transform, seen)
        ends = ranks.largest(ends_of(transform.input(rows))) * self.choice.clip
        options = input_options(self.recipe, transform, ends if self.recipe.static and seen else None)
        self.weights.append(fitted.weight)
        self.errors.append(error_of(weight, fitted.weight, options, seen))
        if seen is not None:
            amax = seen.observation.amax
            self.amax = amax if self.amax is None else torch.maximum(self.amax, amax)
        if seen is None and any(self.counts):
            self.notes[f"{fitted.rounding} without data: no token reached them"].append(expert)
        elif fitted.note is not None:
            kind = fitted.note.partition(":")[0]
            self.notes[f"{kind}: too few tokens" if "rows" in fitted.note else fitted.note].append(expert)
        return transform, ends

    def layer(self, bias: Tensor | None) -> GroupedLinear:
        options = dict(self.options[0])
        for key in _PER_EXPERT:
            if options.get(key) is not None:
                options[key] = torch.stack([own[key] for own in self.options])
        return GroupedLinear.from_quantized(_stacked(self.weights), bias, **options)


def quantize_experts(module: Any, recipe: Recipe, inputs: Sequence[Input] | None) -> tuple[Experts, Outcome]:
    """``inputs`` is None if no process has any. The second projection sees the quantized first's output."""
    (first_name, (first, bias)), (last_name, (last, last_bias)) = expert_matrices(module).items()
    counts = [len(_routed(inputs or (), expert, first)) for expert in range(len(first))]
    if inputs is not None:
        counts = ranks.total(torch.tensor(counts, device="cpu")).tolist()
    up = _Projection(first.detach(), recipe, lambda expert: _routed(inputs or (), expert, first), counts)

    def hidden(expert: int) -> Any:
        y = Linear.from_quantized(up.weights[expert], **up.options[expert]).forward(up.rows_of(expert))
        return _activated(module, y if bias is None else y + bias[expert])

    down = _Projection(last.detach(), recipe, hidden, counts)
    notes = [
        f"{name} of experts {', '.join(map(str, experts))}: {note}"
        for name, projection in ((first_name, up), (last_name, down))
        for note, experts in projection.notes.items()
    ]
    outcome = Outcome(
        error=float(torch.tensor(up.errors + down.errors, device="cpu").square().mean().sqrt()),
        alpha=up.choice.alpha,
        clip=up.choice.clip if recipe.static and any(counts) else None,
        input_amax=up.amax,
        rounding=recipe.rounding if any(counts) else min(recipe.rounding, "search", key=list(ROUNDERS).index),
        rotate=up.choice.rotate,
        note="; ".join(notes) or None,
    )
    return Experts(module, **{first_name: up.layer(bias), last_name: down.layer(last_bias)}), outcome
