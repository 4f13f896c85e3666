"""Running recorded calls as far as some layers, without doing again what earlier runs did.

Each run calls the model itself, so whatever it does between its blocks, or passes to each, needs no knowledge
of its architecture. A module with no layer left to quantize returns its remembered output instead of running.
Of a list of blocks only the latest output is kept, and the earlier blocks return NaN: in a model that reads
them after all, that shows, and :meth:`Stream.forget` turns the remembering off.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from qkernels.algorithms.calls import (
    Call,
    evaluating,
    first_argument,
    hookable,
    intercepting,
    without_fast_path,
)
from qkernels.algorithms.padding import Padding
from qkernels.algorithms.schedule import ancestors, find_blocks
from qkernels.nn import is_linear, weight_matrix

INNER_BYTES = 1 << 30  # For outputs within a block, which only save time.


class Input(NamedTuple):
    """A layer's input as rows without padding, the experts that each chose, and the float model's rows."""

    rows: Tensor
    chosen: Tensor | None
    exact: Tensor | None = None


class _Reached(Exception):
    """Ends a run."""


def _blank(tensor: Tensor) -> Tensor:
    return tensor.new_full((), torch.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _size(output: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))


class _Memory:
    """What is remembered of one call, in the quantized model or in the float one, by the modules' names."""

    def __init__(self) -> None:
        self.blocks: dict[str, Any] = {}
        self.blanks: dict[str, Any] = {}
        self.inner: dict[str, Any] = {}


class Stream:
    """The calibration data on its way through the model.

    Args:
        layers: those to be quantized that the data reaches.
        runs: how often each module may run in one call.
        with_float: also take the data through the float model, for :attr:`Input.exact`.
    """

    def __init__(
        self,
        model: Module,
        calls: Sequence[Call],
        layers: Collection[str],
        runs: Counter[str],
        with_float: bool,
    ) -> None:
        self.model, self.calls, self.runs, self.blocks = model, calls, runs, find_blocks(model)
        self.remembers, self.padding = True, Padding(model)
        self._left = Counter(outer for name in layers for outer in ancestors(name))
        self._names = {model.get_submodule(name): name for name in (*self._left, *self.blocks)}
        self._stand_ins: dict[str, Callable[..., Any]] = {}
        self._memories = [[_Memory() for _ in range(1 + with_float)] for _ in calls]
        self._inner_bytes = 0

    def finish(self, name: str, stand_in: Callable[..., Any]) -> None:
        """From now on ``stand_in`` runs in the layer's place."""
        if name not in self._stand_ins and self._left[name]:
            self._left.subtract(ancestors(name))
        self._stand_ins[name] = stand_in

    def forget(self) -> None:
        self.remembers = False
        self._memories = [[_Memory() for _ in own] for own in self._memories]

    def leave(self, block: str | None) -> None:
        """Runs the rest of a finished block, after which its weights are not needed."""
        if self.remembers and block is not None and self.runs[block] == 1:
            self.visit((), block, lambda name, input: None, exact=True)
        for memories in self._memories:
            for memory in memories:
                memory.inner.clear()
        self._inner_bytes = 0

    def visit(
        self, layers: Collection[str], block: str | None, see: Callable[[str, Input], object], exact: bool
    ) -> None:
        """Calls ``see`` with each input of these layers. ``exact`` asks for the float model's too."""
        runs: list[_Run] = []

        def around(*args: Any, **kwargs: Any) -> Any:
            return runs[-1].around(*args, **kwargs)

        with (
            evaluating(self.model),
            without_fast_path(),
            self.padding.watching(),
            intercepting(hookable(self._names), around),
        ):
            for call, memories in zip(self.calls, self._memories, strict=True):
                runs.clear()
                for memory, stand_ins in zip(memories[: 1 + exact], (self._stand_ins, {}), strict=False):
                    runs.append(_Run(self, memory, stand_ins, layers, block))
                    with suppress(_Reached):
                        call()
                for name, inputs in runs[0].read.items():
                    # A router may send other tokens in the float model, or none.
                    others = runs[1].read[name] if len(runs) > 1 else []
                    for input, other in zip_longest(inputs, others[: len(inputs)]):
                        fits = other is not None and other.rows.shape == input.rows.shape
                        see(name, input._replace(exact=other.rows) if fits else input)


class _Run:
    def __init__(
        self,
        stream: Stream,
        memory: _Memory,
        stand_ins: dict[str, Callable[..., Any]],
        layers: Collection[str],
        block: str | None,
    ) -> None:
        self.stream, self.memory, self.stand_ins, self.block = stream, memory, stand_ins, block
        self.wanted = {name: stream.runs[name] for name in layers}
        self.read: dict[str, list[Input]] = {name: [] for name in layers}
        self._entered: set[str] = set()

    def around(self, module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        stream = self.stream
        name = stream._names[module]
        if name in self.wanted:
            if is_linear(module) and first_argument(args, kwargs).size(-1) != weight_matrix(module).shape[1]:
                return forward(*args, **kwargs)  # It says best what is wrong.
            self._take(name, args, kwargs)
        forward = self.stand_ins.get(name, forward)
        is_once = stream.runs[name] == 1 and name not in self._entered
        self._entered.add(name)
        if is_once and stream.remembers and stream._left[name] == 0:
            output = self._remembered(name, lambda: forward(*args, **kwargs))
        else:
            output = forward(*args, **kwargs)
        if is_once and name == self.block:
            raise _Reached
        return output

    def _take(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x, unpadded = first_argument(args, kwargs), self.stream.padding.removed_from
        others = (t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and not t.is_floating_point())
        chosen = next(map(unpadded, others), None)
        self.wanted[name] -= 1
        is_last = max(self.wanted.values()) <= 0
        rows = unpadded(x).reshape(-1, x.shape[-1])
        self.read[name].append(Input(rows if is_last else rows.clone(), chosen))
        if is_last:
            raise _Reached

    def _remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        stream, is_block, blanks = self.stream, name in self.stream.blocks, self.memory.blanks
        outputs = self.memory.blocks if is_block else self.memory.inner
        if name in blanks:
            return blanks[name]
        if name not in outputs:
            output = compute()
            if is_block:
                if (before := stream.blocks[name]) in outputs:
                    blanks[before] = pytree.tree_map_only(Tensor, _blank, outputs.pop(before))
            elif self.block in set(ancestors(name)) and stream._inner_bytes + _size(output) <= INNER_BYTES:
                stream._inner_bytes += _size(output)
            else:
                return output
            outputs[name] = output
        return pytree.tree_map_only(Tensor, Tensor.clone, outputs[name])  # The model may write to it.
