"""Recording the calls that ``calibrate`` makes, so that they can be made again, and what runs in them."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from qkernels.model import ranks
from qkernels.nn import is_linear


class _Cloning(TorchFunctionMode):
    """A tensor's own deep copy takes all of its storage, which for a batch may be the whole data set."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def copied(arguments: Any) -> Any:
    """A call may change its arguments, as it does a cache."""
    try:
        with _Cloning():
            return copy.deepcopy(arguments)
    except TypeError as error:
        raise TypeError(
            f"quantize_model: calibrate's calls are made again later, so their arguments are copied: {error}"
        ) from error


def hookable(modules: Iterable[Module]) -> list[Module]:
    return [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def without_fast_path() -> Iterator[None]:
    """Has torch's encoder run as it will once quantized: by calling its layers, and on dense tensors."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def intercepting(modules: Iterable[Module], around: Callable[..., Any]) -> Iterator[None]:
    """Has each module call ``around(module, forward, *args, **kwargs)``, which a hook could not skip."""
    own = {module: vars(module).get("forward") for module in modules}
    try:
        for module in own:
            # Wrapped, since `generate` reads the signature.
            wrapper = partial(around, module, module.forward)
            wrapper.__wrapped__ = module.forward  # type: ignore[attr-defined]
            vars(module)["forward"] = wrapper
        yield
    finally:
        for module, forward in own.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


class Call(NamedTuple):
    """A call of the model, or of a part of it, from outside, and the dtypes of the autocast around it."""

    module: Module
    arguments: Any
    autocast: dict[str, torch.dtype]

    def __call__(self) -> Any:
        args, kwargs = copied(self.arguments)
        with ExitStack() as stack:
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            return self.module(*args, **kwargs)


class Trace(NamedTuple):
    """What one call did: the layers in order, each with a number for its input, and how often modules ran."""

    reads: list[tuple[str, int]]
    runs: Counter[str]


class _Skipped:
    """The result of a call that was recorded but not run. Any use of it is an error."""

    def __bool__(self) -> bool:
        raise TypeError("this call was not run")


class _Recorder:
    def __init__(self, model: Module, layers: Collection[str], may_skip: bool) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.layers, self.unreached, self.may_skip = set(layers), set(layers), may_skip
        self.calls: list[Call] = []
        self.traces: list[Trace] = []
        self.skipped, self._depth = False, 0
        self._inputs: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._given: Any = None

    def before(self, module: Module, args: Any, kwargs: Any) -> None:
        """The arguments as they were before the module's own hooks, which will run again."""
        if self._depth == 0:
            self._given = module, copied((args, kwargs))

    def around(self, module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth == 0:
            given, self._given = self._given, None
            arguments = given[1] if given is not None and given[0] is module else copied((args, kwargs))
            if any(isinstance(leaf, _Skipped) for leaf in pytree.tree_leaves(arguments)):
                raise TypeError("this call's input was not computed")
            devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            self.calls.append(Call(module, arguments, {d: torch.get_autocast_dtype(d) for d in devices}))
            if self.may_skip and self.traces and not self.unreached:
                self.skipped = True
                return _Skipped()
            self.traces.append(Trace([], Counter()))
        name, trace = self.names[module], self.traces[-1]
        trace.runs[name] += 1
        if name in self.layers and isinstance(x := first_argument(args, kwargs), Tensor):
            if id(x) not in self._inputs or self._inputs[id(x)][0]() is not x:
                self._inputs[id(x)] = weakref.ref(x), sum(len(trace.reads) for trace in self.traces)
            # Experts share no transform with a linear layer, so their input counts as their own.
            trace.reads.append((name, self._inputs[id(x)][1] if is_linear(module) else -len(trace.reads) - 1))
            self.unreached.discard(name)
            self.may_skip &= trace.runs[name] == 1  # A layer in a loop may run more often in a later call.
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1

    def run(self, model: Module, calibrate: Callable[[Any], object]) -> None:
        modules = hookable(self.names)
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(
                    module.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True)
                )
            stack.enter_context(intercepting(modules, self.around))
            calibrate(model)


def _is_same(call: Call, other: Call) -> bool:
    ours, theirs = (
        [t for t in pytree.tree_leaves(c.arguments) if isinstance(t, Tensor)] for c in (call, other)
    )
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def record(
    model: Module, layers: Collection[str], calibrate: Callable[[Any], object]
) -> tuple[list[Call], list[Trace]]:
    """This process's calls, and every process's traces.

    Running the float model on all the data would be a third of GPTQ's time. So once each layer has been
    reached, calls are only recorded. If ``calibrate`` turns out to use their results, it is called again.
    """
    recorder = _Recorder(model, layers, may_skip=True)
    with ranks.failing_together("quantize_model: calibrate"):
        try:
            recorder.run(model, calibrate)
        except Exception:
            if not recorder.skipped:
                raise
            first, recorder = recorder, _Recorder(model, layers, may_skip=False)
            recorder.run(model, calibrate)
            if not recorder.calls or not _is_same(first.calls[0], recorder.calls[0]):
                # It reads from an iterator, which will not give the first batches again.
                recorder.calls[:0], recorder.traces[:0] = first.calls, first.traces
    return recorder.calls, [trace for traces in ranks.gathered(recorder.traces) for trace in traces]
