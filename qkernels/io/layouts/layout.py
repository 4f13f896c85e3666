"""What the layouts have in common: checked access to settings and tensors, and what a layer is made of."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.formats import FLOAT_DTYPES, WHOLE_AXIS, Format
from qkernels.qtensor import QTensor

Config = Mapping[str, Any]
Shape = tuple[int, ...]

PER_TENSOR, PER_ROW = (WHOLE_AXIS, WHOLE_AXIS), (1, WHOLE_AXIS)
SCALE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def refusal(key: str, value: object, reason: str) -> ValueError:
    return ValueError(f"{key} is {json.dumps(value)}; {reason}")


def setting(config: Config, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    """A setting that must have one of these values. Writers disagree on case, and on null for the default."""
    value = default if config.get(key) is None else config[key]
    found = value.lower() if isinstance(value, str) else value
    for choice in allowed:
        if found == (choice.lower() if isinstance(choice, str) else choice):
            return choice
    raise refusal(key, value, f"qkernels reads only {', '.join(map(json.dumps, allowed))}")


def refuse_if_set(config: Config, reasons: Mapping[str, str]) -> None:
    for key, reason in reasons.items():
        if config.get(key):
            raise refusal(key, config[key], reason)


def group_size(key: str, value: Any) -> int:
    if type(value) is not int or not (value > 0 or value == WHOLE_AXIS):
        raise refusal(key, value, "it must be a positive integer or -1")
    return value


def block_size(key: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise refusal(key, value, "it must be two sizes")
    return group_size(key, value[0]), group_size(key, value[1])


@dataclass(frozen=True)
class Source:
    """The stored tensors of one layer.

    Attributes:
        prefix: the layer's name in the files.
        headers: the shape and dtype of each of its tensors, by the rest of the tensor's name.
        load: reads a tensor, given its whole name.
        names: all that a config may call the layer, since transformers renames some as it loads them.
        classes: the names of the float layer's class and its bases.
    """

    prefix: str
    headers: Mapping[str, Any]
    load: Callable[[str], Tensor]
    names: tuple[str, ...] = ()
    classes: tuple[str, ...] = ("Linear",)
    used: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], prefix: str) -> Source:
        """The layer ``prefix`` of a state dict."""
        own = {n.removeprefix(f"{prefix}."): t for n, t in tensors.items() if n.startswith(f"{prefix}.")}
        return cls(prefix, own, tensors.__getitem__, (prefix,))

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def header(self, name: str) -> Any:
        if name not in self.headers:
            raise ValueError(f"the tensor {self.prefix}.{name} is missing")
        return self.headers[name]

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"the tensor {self.prefix}.{name} {problem}")

    def expect(self, name: str, shape: Shape | None, *dtypes: torch.dtype) -> None:
        """Checks that a tensor has this shape, and one of these dtypes or else a float one."""
        header, dtypes = self.header(name), dtypes or FLOAT_DTYPES
        if header.dtype not in dtypes:
            raise self.error(name, f"is {header.dtype}; it must be {' or '.join(map(str, dtypes))}")
        # One number is stored as (), (1,) or (1, 1), by the writer's taste.
        if shape is not None and tuple(header.shape) != shape and not {*header.shape, *shape} <= {1}:
            raise self.error(name, f"has shape {tuple(header.shape)}; it must be {shape}")

    def get(self, name: str, shape: Shape | None, *dtypes: torch.dtype) -> Tensor:
        """Reads a tensor, after the checks of :meth:`expect`."""
        self.expect(name, shape, *dtypes)
        self.used.add(name)
        tensor = self.load(f"{self.prefix}.{name}")
        return tensor if shape is None else tensor.reshape(shape)


class Layer(NamedTuple):
    """The arguments of ``from_quantized``, but for the bias."""

    weight: QTensor
    input: Format | None = None
    input_scale: Tensor | None = None
    input_zero_point: Tensor | None = None
    smooth: Tensor | None = None
    rotate: int | None = None
    permutation: Tensor | None = None


class Layout(ABC):
    """A checkpoint's way of storing layers. The constructor takes its config, and refuses what it must.

    Attributes:
        marks: the tensors that only a quantized layer has.
        unmet: the settings that round some activation in a way that qkernels does not. They change nothing
            in the weights, so the checkpoint still opens for a caller who chooses the input format.
    """

    marks: tuple[str, ...]
    unmet: tuple[str, ...] = ()

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    def is_quantized(self, source: Source) -> bool:
        has_codes = "weight" in source and source.header("weight").dtype.itemsize == 1
        return has_codes or any(name in source for name in self.marks)

    def check(self, source: Source, shape: Shape) -> None:  # noqa: B027
        """Refuses what the config asks of this layer, quantized or not, before any tensor is read."""

    def is_spare(self, name: str) -> bool:
        """Whether a tensor that no layer reads may be left in the file without changing the result."""
        # A KV cache's scales mean nothing unless the config asks for such a cache, which is then unmet.
        last = name.rpartition(".")[2]
        return last in _CACHE_SCALES or (bool(self.unmet) and last in _ACTIVATION_SCALES)

    @abstractmethod
    def read(self, source: Source, shape: Shape) -> Layer:
        """The quantized layer whose float weight would be ``[out, in]``."""

    def read_experts(self, source: Source, projection: str, shape: Shape) -> Layer:
        """One ``[E, out, in]`` projection of experts that are stored together."""
        raise ValueError(f"{source.prefix} holds its experts in one tensor, which this layout does not")


_SCALES = ("scale", "zero_point", "global_scale")
_CACHE_SCALES = {f"{owner}_{part}" for owner in ("q", "k", "v", "kv", "prob") for part in _SCALES}
_ACTIVATION_SCALES = {
    "k_bias",
    "v_bias",
    *(f"{owner}_{part}" for owner in ("input", "output") for part in _SCALES),
}


def unmet(config: Config, *keys: str) -> tuple[str, ...]:
    """Those of these settings that are set, in the words of :attr:`Layout.unmet`."""
    return tuple(f"{key} is {json.dumps(config[key])}" for key in keys if config.get(key))


def in_group_order(source: Source, name: str, groups: Tensor, size: int) -> Tensor | None:
    """The order of the columns that makes each group one run, or None if it already is."""
    cols = len(groups)
    runs = torch.arange(cols, dtype=groups.dtype) // (cols if size == WHOLE_AXIS else size)
    if groups.equal(runs):
        return None
    found, order = groups.sort(stable=True)
    if not found.equal(runs):
        raise source.error(name, f"does not put the {cols} columns in groups of {size}")
    return order
