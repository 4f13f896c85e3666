"""Finds, by experiment, the module whose output channels reach a layer's input with their scale intact.

The order in which modules run suggests feeders. A guess is kept only if dividing the feeder's output and
multiplying its readers' input by the same factors changes no linear layer's input, and no final output.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from qkernels.algorithms.calls import copied, evaluating, hookable
from qkernels.model import layers, ranks
from qkernels.nn import inheritance, is_linear, weight_matrix

RECORDED_CALLS = 16
RECENT_MODULES = 4
TOLERANCE = 1e-4  # The trial factors are powers of two, so a right guess changes next to no bit.


@dataclass(frozen=True, eq=False)
class Link:
    """A feeder, and all the linear layers that read one input from it.

    Attributes:
        channels: the feeder's output channel behind each input column. With grouped heads, they repeat.
        offset: for a norm, what it adds to its weight, as Gemma's adds 1. None for a linear layer.
    """

    feeder: str
    readers: tuple[str, ...]
    channels: Tensor
    width: int
    offset: float | None


class Replay:
    """Wraps ``calibrate``, and keeps those of its first calls that ran a module for the first time."""

    def __init__(self, calibrate: Callable[[Any], object]) -> None:
        self.calibrate = calibrate
        self.calls: list[tuple[Module, Any]] = []

    def __call__(self, model: Module) -> None:
        seen: set[Module] = set()
        depth = count = 0
        pending = None

        def enter(module: Module, args: Any, kwargs: Any) -> None:
            nonlocal depth, count, pending
            if depth == 0:
                count += 1
                pending = (module, copied((args, kwargs))) if count <= RECORDED_CALLS else None
            depth += 1
            if module not in seen and pending is not None:
                self.calls.append(pending)
                pending = None
            seen.add(module)

        def leave(*_: Any) -> None:
            nonlocal depth
            depth -= 1

        with ExitStack() as hooks:
            for module in hookable(model.modules()):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            self.calibrate(model)

    def run(self) -> list[Any]:
        outputs = []
        for module, arguments in self.calls:
            args, kwargs = copied(arguments)
            with torch.random.fork_rng(devices=[]):  # Each run then draws the same numbers.
                outputs.append(module(*args, **kwargs))
        return outputs


def _trial_factors(width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    exponents = torch.tensor([-2.0, -1, 1, 2], device="cpu")
    return exponents[torch.randint(4, (width,), generator=generator, device="cpu")].exp2()


def _sketch(x: Any) -> Tensor:
    """One number for each row, which changes if any of its values does."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested or x.numel() == 0:
        return torch.zeros(0, device="cpu")
    x = torch.atleast_1d(x).float().nan_to_num(0, 0, 0)
    weights = torch.randn(x.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
    return (x * weights.to(x.device)).sum(-1).flatten().cpu()


def _distance(a: Tensor, b: Tensor) -> float:
    if a.shape != b.shape:
        return float("inf")
    return float(
        ((a.double() - b.double()).norm() / b.double().norm().clamp(min=1e-30)).nan_to_num(float("inf"))
    )


def norm_parameters(norm: Any, factors: Tensor, offset: float) -> dict[str, Tensor]:
    """The weight and bias that divide a norm's output by these factors."""
    weight, bias = norm.weight, norm._parameters.get("bias")
    factors = factors.to(weight.device)
    folded = {"weight": ((weight.detach().float() + offset) / factors - offset).to(weight.dtype)}
    return folded if bias is None else {**folded, "bias": (bias.detach() / factors).to(bias.dtype)}


def _norm_offset(norm: Any, args: Any, kwargs: Any, output: Tensor) -> float | None:
    """The offset with which the module's weight scales its last dimension, if there is one."""
    factors, own = _trial_factors(len(norm.weight)).to(output.device), dict(norm._parameters)
    tolerance = 8 * max(torch.finfo(output.dtype).eps, torch.finfo(norm.weight.dtype).eps, 1e-5)
    for offset in (0.0, 1.0):
        try:
            norm._parameters.update(norm_parameters(norm, factors, offset))
            if _distance(norm.forward(*args, **kwargs) * factors, output) < tolerance:
                return offset
        finally:
            norm._parameters.update(own)
    return None


def _editable(model: Module) -> dict[str, Any]:
    """The float linear layers and possible norms whose parameters are theirs alone."""
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if weight is None or hasattr(module, "weight_format") or getattr(module, "bias", None) is not bias:
            continue
        if any(uses[p] > 1 or p.is_meta or layers.is_sharded(p) for p in module.parameters(recurse=False)):
            continue
        if not inheritance.has_own_forward(module) if is_linear(module) else weight.ndim == 1:
            found[name] = module
    return found


def _channel_maps(width: int, cols: int, parent: Module) -> Iterator[Tensor]:
    """How ``width`` outputs of a module in ``parent`` may become a linear layer's ``cols`` inputs."""
    channels = torch.arange(width, device="cpu")
    head_dim, groups = getattr(parent, "head_dim", None), getattr(parent, "num_key_value_groups", 1)
    repeats = cols // width if width < cols else groups
    if isinstance(head_dim, int) and isinstance(repeats, int) and repeats > 1:  # Heads share their values.
        count = cols // repeats
        if cols % (repeats * head_dim) == 0 and count <= width:
            yield channels[-count:].view(-1, head_dim).repeat_interleave(repeats, 0).flatten()
    if width >= cols:  # Of fused projections, the values and the up projection come last, or else first.
        yield from (channels[-cols:], channels[:cols])[: 1 + (width > cols)]


def _guesses(model: Module, replay: Replay) -> list[list[Link]]:
    """For each set of layers that read one input, its possible feeders, the one that ran last first."""
    editable = _editable(model)
    recent: list[str] = []
    offsets: dict[str, float | None] = {}
    inputs: dict[str, Tensor] = {}
    groups: list[tuple[list[str], list[str]]] = []

    def reads(name: str, _: Module, args: Any) -> None:
        if name in inputs or not args or args[0].is_nested:
            return
        inputs[name] = sketch = _sketch(args[0])
        for readers, _feeders in reversed(groups):
            if torch.equal(inputs[readers[0]], sketch) and cols(readers[0]) == cols(name):
                return readers.append(name)
        groups.append(([name], recent[: -RECENT_MODULES - 1 : -1]))

    def ran(name: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if not is_linear(module) and name not in offsets:
            fits = (
                isinstance(output, Tensor)
                and not output.is_nested
                and output.shape[-1:] == module.weight.shape
            )
            offsets[name] = _norm_offset(module, args, kwargs, output) if fits else None
        if is_linear(module) or offsets[name] is not None:
            recent.append(name)

    def cols(name: str) -> int:
        return int(weight_matrix(editable[name]).shape[1])

    def links(readers: list[str], feeder: str) -> Iterator[Link]:
        module, parent = editable[feeder], model.get_submodule(feeder.rpartition(".")[0])
        width = len(weight_matrix(module))
        if feeder not in readers and (is_linear(module) or width == cols(readers[0])):
            for channels in _channel_maps(width, cols(readers[0]), parent):
                yield Link(feeder, tuple(readers), channels, width, offsets.get(feeder))

    with ExitStack() as hooks:
        for name, module in editable.items():
            if is_linear(module):
                hooks.enter_context(module.register_forward_pre_hook(partial(reads, name)))
            hooks.enter_context(
                module.register_forward_hook(partial(ran, name), with_kwargs=True, prepend=True)
            )
        replay.run()
    return [[link for feeder in feeders for link in links(readers, feeder)] for readers, feeders in groups]


def _behaviour(model: Module, replay: Replay, links: Iterable[Link]) -> list[Tensor]:
    """Sketches of each linear layer's input and of the outputs, with trial factors along these links."""
    sketches: list[Tensor] = []

    def divide(factors: Tensor, _: Module, args: Any, output: Tensor) -> Tensor:
        return output / factors.to(output)

    def multiply(factors: Tensor, _: Module, args: Any) -> Any:
        return (args[0] * factors.to(args[0]), *args[1:]) if args else None

    def record(_: Module, args: Any) -> None:
        sketches.extend(map(_sketch, args[:1]))

    with ExitStack() as hooks:
        for link in links:
            factors = torch.ones(link.width, device="cpu")
            factors[link.channels] = _trial_factors(link.width)[link.channels]
            feeder = model.get_submodule(link.feeder)
            hooks.enter_context(feeder.register_forward_hook(partial(divide, factors), prepend=True))
            for reader in map(model.get_submodule, link.readers):
                hooks.enter_context(
                    reader.register_forward_pre_hook(partial(multiply, factors[link.channels]))
                )
        for module in filter(is_linear, model.modules()):
            hooks.enter_context(module.register_forward_pre_hook(record))
        outputs = replay.run()
    return [*sketches, *map(_sketch, pytree.tree_leaves(outputs))]


def find_links(model: Module, replay: Replay, wanted: Iterable[str]) -> list[Link]:
    """The links that hold on the recorded calls, and have a reader in ``wanted``. It changes nothing."""
    names = set(wanted)
    with evaluating(model):
        pending = [
            guesses for guesses in _guesses(model, replay) if guesses and names & set(guesses[0].readers)
        ]
        expected = _behaviour(model, replay, ())

        def change(links: Iterable[Link]) -> float:
            actual = _behaviour(model, replay, links)
            return (
                max(map(_distance, actual, expected), default=0)
                if len(actual) == len(expected)
                else float("inf")
            )

        # Some kernels add in no fixed order. If the model varies by more than this, no guess can be trusted.
        tolerance = min(TOLERANCE + 4 * change(()), 0.05)
        found: dict[str, Link] = {}
        while pending:
            # The same guess in every block is tried at once, so the runs do not grow with the model's depth.
            alike = defaultdict(list)
            for guesses in pending:
                alike[re.sub(r"\.\d+\.", ".", " ".join((guesses[0].feeder, *guesses[0].readers)))].append(
                    guesses
                )
            pending = []
            for group in alike.values():
                links = [guesses[0] for guesses in group]
                if ranks.anywhere(any(link.feeder in found for link in links) or change(links) > tolerance):
                    pending += [guesses[1:] for guesses in group if guesses[1:]]
                else:
                    found.update({link.feeder: link for link in links})
    return list(found.values())
