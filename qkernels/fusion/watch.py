"""Quick ways to read many modules' attributes, and to tell that none has changed.

Generating text evicts Python from the cache, and an ordinary attribute of a module then costs a microsecond.
These keep the modules' own dicts, and go through them in one loop in C.
"""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from qkernels.extension import native


class Lookups:
    """Attributes, or None for those that are missing. It holds none of their values."""

    def __init__(self) -> None:
        self._dicts: list[dict[str, Any]] = []
        self._keys: list[str] = []

    def add(self, owner: Any, name: str) -> None:
        places = (owner._parameters, owner._buffers, owner._modules) if isinstance(owner, Module) else ()
        self._dicts.append(next((place for place in places if name in place), vars(owner)))  # type: ignore[arg-type]
        self._keys.append(name)

    def extend(self, other: Lookups) -> None:
        self._dicts += other._dicts
        self._keys += other._keys

    def fetch(self) -> list[Any]:
        return list(map(dict.get, self._dicts, self._keys))

    def are(self, values: list[Any]) -> bool:
        return native.require().dicts_hold(self._dicts, self._keys, values)


class Watch:
    """The settings and submodules that a plan was made for, and the hooks that it would pass over."""

    def __init__(self) -> None:
        self._settings = Lookups()
        self._expected: list[Any] = []
        self._hooks: list[dict[int, Any]] = []

    def add(self, owner: Any, *names: str) -> None:
        added = Lookups()
        for name in names:
            added.add(owner, name)
        self._settings.extend(added)
        self._expected += added.fetch()

    def add_hooks(self, module: Module) -> None:
        self._hooks += [module._forward_hooks, module._forward_pre_hooks]

    def extend(self, other: Watch) -> None:
        self._settings.extend(other._settings)
        self._expected += other._expected
        self._hooks += other._hooks

    def is_current(self) -> bool:
        return self._settings.are(self._expected)

    def has_hooks(self) -> bool:
        # transformers leaves its own behind once hidden states have been asked for. They record nothing
        # unless that is asked again, and those on an attention module nothing under sdpa.
        return any(self._hooks) and any(
            getattr(hook, "__name__", None) != "output_capturing_hook"
            for hooks in self._hooks
            for hook in hooks.values()
        )
