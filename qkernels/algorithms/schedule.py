"""The order of work: a model's blocks, and within each the layers that read one input."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.nn import Module, ModuleList, Sequential

from qkernels.algorithms.calls import Trace
from qkernels.model.layers import SIBLINGS

MOST_STAGES = 8  # Each runs the data again. A block with more inputs has a module for each expert.

Group = tuple[str, ...]


class Step(NamedTuple):
    """A block, or layers outside any. A stage's groups are calibrated together, after the earlier stages'."""

    block: str | None
    stages: list[list[Group]]

    @property
    def names(self) -> list[str]:
        return [name for stage in self.stages for group in stage for name in group]


def ancestors(name: str) -> Iterator[str]:
    """The module's own name, and those of the modules around it but for the model itself."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def find_blocks(module: Module, prefix: str = "") -> dict[str, str | None]:
    """The members of the outermost lists of modules, each with the one before it."""
    children = {prefix + name: child for name, child in module.named_children()}
    is_list = isinstance(module, (ModuleList, Sequential)) and len(children) > 1
    if is_list and not any(isinstance(child, ModuleList) for child in children.values()):  # Never called.
        return dict(zip(children, [None, *children], strict=False))
    return {k: v for name, child in children.items() for k, v in find_blocks(child, f"{name}.").items()}


def most_runs(traces: Sequence[Trace]) -> Counter[str]:
    """How often each module may run in one call."""
    runs: Counter[str] = Counter()
    for trace in traces:
        runs |= trace.runs
    return runs


def groups_of(names: Sequence[str], traces: Sequence[Trace]) -> list[Group]:
    """The layers that always read the same tensor, as they were first reached, and then the unreached."""
    inputs = defaultdict(list)
    for index, trace in enumerate(traces):
        for name, number in trace.reads:
            inputs[name].append((index, number))
    groups: dict[object, list[str]] = defaultdict(list)
    for name, numbers in inputs.items():
        groups[tuple(numbers)].append(name)
    for name in names:
        if name not in inputs:
            parent, _, last = name.rpartition(".")
            groups[next(((parent, kin) for kin in SIBLINGS if last in kin), name)].append(name)
    return list(map(tuple, groups.values()))


def steps_of(groups: Sequence[Group], blocks: dict[str, str | None]) -> list[Step]:
    by_block: dict[str | Group, list[Group]] = defaultdict(list)
    for group in groups:
        by_block[next((name for name in ancestors(group[0]) if name in blocks), group)].append(group)
    steps = []
    for block, own in by_block.items():
        stages = [*([group] for group in own[: MOST_STAGES - 1]), own[MOST_STAGES - 1 :]]
        steps.append(Step(block if isinstance(block, str) else None, list(filter(None, stages))))
    return steps
