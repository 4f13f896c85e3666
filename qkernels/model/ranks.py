"""Agreement between the processes of a ``torch.distributed`` job. Without one, each call does nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def _reduce(tensor: Tensor, operation: str) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return tensor
    backend = str(dist.get_backend())
    copy = tensor.to("cuda" if "nccl" in backend and "cpu" not in backend else "cpu", copy=True)
    dist.all_reduce(copy, getattr(dist.ReduceOp, operation))
    return copy.to(tensor.device)


def largest(tensor: Tensor) -> Tensor:
    return _reduce(tensor, "MAX")


def total(tensor: Tensor) -> Tensor:
    return _reduce(tensor, "SUM")


def gathered(value: T) -> list[T]:
    """Each process's value, in the order of their ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def anywhere(condition: bool) -> bool:
    return bool(largest(torch.tensor(int(condition), device="cpu")))


@contextmanager
def failing_together(what: str) -> Iterator[None]:
    """An exception in one process raises in all. Else the others would wait for it at their next sum."""
    failed = True
    try:
        yield
        failed = False
    finally:
        failed = anywhere(failed)
    if failed:
        raise RuntimeError(f"{what} raised an exception in another process")
