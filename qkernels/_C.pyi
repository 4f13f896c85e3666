"""The compiled module. Each `torch.ops.qkernels` operator is also an attribute of it."""

from collections.abc import Callable
from typing import Any

def cpu_isa() -> str:
    """The instruction set that the CPU kernels use now."""

def cpu_isas() -> str:
    """The instruction sets that this processor can run, separated by commas."""

def set_cpu_isa(name: str, /) -> None:
    """Use another of `cpu_isas()`."""

def cuda_archs() -> str:
    """The GPU architectures built in, separated by commas. Empty in a CPU-only build."""

def has_cutlass() -> bool:
    """Whether any CUTLASS kernels are built in."""

def checked_kernels() -> str:
    """A line for each check of a kernel's first use: device index, kernel and verdict, between tabs."""

def dicts_hold(dicts: list[dict[str, Any]], keys: list[str], values: list[Any]) -> bool:
    """Whether each `dicts[i].get(keys[i])` is `values[i]`."""

def __getattr__(name: str) -> Callable[..., Any]: ...
