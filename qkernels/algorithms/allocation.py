"""Giving each layer one of several formats, for the least harm to the model's output within a mean size."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from qkernels.algorithms.calls import Call, evaluating, first_argument, intercepting, without_fast_path
from qkernels.algorithms.job import Job
from qkernels.algorithms.rounding import ROUNDERS, Moments
from qkernels.algorithms.schedule import Group
from qkernels.formats import Format
from qkernels.model import layers, ranks
from qkernels.nn import is_experts, weight_matrix
from qkernels.nn.float_layers import expert_matrices
from qkernels.parts import part_layouts
from qkernels.tensor_like import warn_caller

PROBED_CALLS = 4  # Each costs a forward and a backward pass.
MEASURED_ROWS = 1024


def weights_of(module: Module) -> list[Tensor]:
    """A layer's ``[out, in]`` weight or table, or its experts' ``[E, out, in]`` ones."""
    return [w for w, _ in expert_matrices(module).values()] if is_experts(module) else [weight_matrix(module)]


def stored_bits(module: Module, format: Format) -> int:
    layouts = (part_layouts(format, tuple(w.shape), batched=w.dim() == 3) for w in weights_of(module))
    return 8 * sum(math.prod(shape) * dtype.itemsize for parts in layouts for shape, dtype in parts.values())


class Sensitivity(NamedTuple):
    """An error e in a weight costs about ``rows[n] * cols[k] * e[n, k]^2``.

    That is the nearest rank-one form of Fisher's diagonal. Experts have one number, in ``rows``: the cost of
    an error as large as their weights.
    """

    rows: Tensor
    cols: Tensor


def _probe(output: Any, generator: torch.Generator) -> Tensor | None:
    """A random number whose squared gradient has the mean of Fisher's: for KL, or else for squared error."""
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1 and logits.requires_grad:
        rows = logits.flatten(0, -2).float()
        draws = torch.rand(len(rows), 1, generator=generator, device="cpu").to(rows.device)
        labels = torch.searchsorted(rows.detach().softmax(-1).cumsum(-1), draws).clamp(max=rows.shape[1] - 1)
        return torch.nn.functional.cross_entropy(rows, labels[:, 0], reduction="sum")
    tensors = [t for t in pytree.tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
    if not tensors:
        return None
    first = next((t for t in tensors if t.dim() > 0), tensors[0])
    return (first * torch.randn(first.shape, generator=generator, device="cpu").to(first.device)).sum()


@torch.inference_mode(False)
def sensitivities(job: Job, names: Sequence[str], calls: Sequence[Call]) -> dict[str, Sensitivity]:
    """Empty, with a warning, if the model gives no gradients."""
    modules, sums = {job.model.get_submodule(name): name for name in names}, {}
    for module, name in modules.items():
        shape = (1, 1) if is_experts(module) else weight_matrix(module).shape
        sums[name] = Sensitivity(*(torch.zeros(size, dtype=torch.float64, device="cpu") for size in shape))

    def around(module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = forward(*args, **kwargs) + zero  # The gradient of `zero` passes every layer, and no weight.
        rows, cols = sums[modules[module]]
        held = [(y if is_experts(module) else first_argument(args, kwargs)).detach().clone()]

        def add(gradient: Tensor) -> None:
            g, x = (t.reshape(-1, t.shape[-1]).float().square() for t in (gradient, held.pop()))
            if is_experts(module):
                rows.add_((g.sum(1) @ x.mean(1)).cpu())
            else:
                rows.add_((x.sum(1) @ g).cpu())
                cols.add_((g.sum(1) @ x).cpu())

        if y.requires_grad:
            y.register_hook(add)
        return y

    generator, cause = torch.Generator().manual_seed(0), ""
    zero = torch.zeros((), requires_grad=True, device="cpu")
    try:
        with (
            evaluating(job.model),
            torch.enable_grad(),
            without_fast_path(),
            job.store.running(),
            intercepting(modules, around),
        ):
            for call in calls[:: -(-len(calls) // PROBED_CALLS) or 1]:
                if (probe := _probe(call(), generator)) is not None:
                    torch.autograd.grad(probe, zero, allow_unused=True)
    except RuntimeError as error:  # Code that is only meant for inference need not allow a backward pass.
        cause = f": {error}"
    found = {name: Sensitivity(*(ranks.total(t).nan_to_num(0, 0) for t in own)) for name, own in sums.items()}
    if not ranks.anywhere(bool(cause)) and any(bool(rows.any()) for rows, _ in found.values()):
        return found
    warn_caller(f"quantize_model: bits goes by the weights alone, since the data gave no gradients{cause}")
    return {}


def _harm(module: Module, format: Format, rounding: str, sensitivity: Sensitivity | None) -> float:
    """Without a sensitivity, the squared error relative to the weight's."""
    harm, has_columns = 0.0, sensitivity is not None and not is_experts(module)
    for weights in weights_of(module):
        weight = weights.detach()[0] if weights.dim() == 3 else weights.detach()
        stride = -(-len(weight) // MEASURED_ROWS)
        weight = weight[::stride].float()
        cols = sensitivity.cols.to(weight.device) if sensitivity is not None and has_columns else None
        rounder = ROUNDERS["nearest" if rounding == "nearest" else "search"]
        rounded = rounder(None if cols is None else Moments(0, cols))(weight, format, None)
        squares = (rounded.dequantize() - weight).double().square()
        if sensitivity is not None and cols is not None:
            costs = sensitivity.rows[::stride] @ (squares @ cols).cpu()
            harm += stride * float(costs / cols.sum().clamp(min=1e-300).cpu())
        else:
            relative = float(squares.sum() / weight.double().square().sum().clamp(min=1e-300))
            harm += relative * (1 if sensitivity is None else float(sensitivity.rows))
    return harm if math.isfinite(harm) else math.inf


def cheapest(options: Sequence[Sequence[tuple[int, float]]], spare: float) -> list[int]:
    """One (size, harm) from each list. From the smallest, it buys what saves most harm for its size."""
    chosen = [own.index(min(own)) for own in options]

    def upgrades(item: int) -> list[tuple[float, int, int, int]]:
        size, harm = options[item][chosen[item]]
        better = [(index, s, h) for index, (s, h) in enumerate(options[item]) if h < harm]
        return [((h - harm) / (s - size), item, chosen[item], index) for index, s, h in better if s > size]

    heap = sorted(upgrade for item in range(len(options)) for upgrade in upgrades(item))
    while heap:
        _, item, old, new = heapq.heappop(heap)
        cost = options[item][new][0] - options[item][old][0]
        if chosen[item] == old and cost <= spare:
            chosen[item], spare = new, spare - cost
            for upgrade in upgrades(item):
                heapq.heappush(heap, upgrade)
    return chosen


def spare_bits(job: Job, free: Sequence[str], formats: Sequence[Format], bits: float) -> float:
    """What is left once each of the ``free`` layers has its smallest format, and the others their own."""
    modules = {n: job.model.get_submodule(n) for n, site in job.sites.items() if site.table in (None, n)}
    count = sum(weight.numel() for module in modules.values() for weight in weights_of(module))
    least = sum(
        min(
            stored_bits(module, format)
            for format in (formats if name in free else [job.recipes[name].weight])
        )
        for name, module in modules.items()
    )
    if least > bits * count:
        raise ValueError(
            f"quantize_model: bits is {bits:g}, but these formats need at least "
            f"{math.ceil(1000 * least / count) / 1000:g} bits a weight, scales and zero points included"
        )
    return bits * count - least


def allocate(
    job: Job, groups: Sequence[Group], formats: Sequence[Format], bits: float, calls: Sequence[Call]
) -> Mapping[str, Format]:
    """A format for each layer. Those of a group get the same, since vLLM runs them as one."""
    names, module = [name for group in groups for name in group], job.model.get_submodule
    found = sensitivities(job, names, calls) if names and job.calibrate is not None else {}

    def option(group: Group, format: Format) -> tuple[int, float]:
        harms = (_harm(module(n), format, job.recipes[n].rounding, found.get(n)) for n in group)
        return sum(stored_bits(module(name), format) for name in group), sum(harms)

    options = []
    for group in layers.progress(groups, "Weighing formats"):
        with job.store.loaded(group), torch.no_grad():
            options.append([option(group, format) for format in formats])
    # A group's smallest format need not be each member's, where short rows are padded.
    own_least = sum(min(stored_bits(module(name), format) for format in formats) for name in names)
    spare = spare_bits(job, names, formats, bits) + own_least - sum(min(own)[0] for own in options)
    chosen = cheapest(options, spare)
    return {name: formats[index] for group, index in zip(groups, chosen, strict=True) for name in group}
