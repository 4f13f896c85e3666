"""The one way that speed is measured, by the benchmarks, `qkernels compare` and the demo.

A sampler runs some work once and returns its seconds. Samplers take turns, so that a change in the machine's
load or clock reaches them all.
"""

# The benchmarks also load this file beside another checkout's package, so it imports nothing from qkernels.
from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

K = TypeVar("K")
T = TypeVar("T")


def timed(call: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """The seconds that a call takes, with all that it asked of a GPU, and its result."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start, result


def sampler(call: Callable[[], object], device: torch.device, repeats: int = 1) -> Callable[[], float]:
    """Samples the mean of `repeats` calls."""
    if device.type == "cuda":
        repeats = max(repeats, 20)  # Launches must queue up, or their latency is what gets measured.

    def run() -> None:
        for _ in range(repeats):
            call()

    return lambda: timed(run, device)[0] / repeats


def graph_sampler(call: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """Warms a call up. On a GPU it then samples replays of a CUDA graph, which leave out launch overhead."""
    call()
    if device.type != "cuda":
        return sampler(call, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is enqueued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return replay


def take_turns(
    samplers: Mapping[K, Callable[[], T | None]],
    rounds: int,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> dict[K, list[T]]:
    """Each one's samples. A sampler that returns None sits that round out.

    The order is shuffled in each round, so that none always inherits the same neighbour's cache.
    """
    order = random.Random(0)
    samples: dict[K, list[T]] = {key: [] for key in samplers}
    for key in progress([key for _ in range(rounds) for key in order.sample(list(samplers), len(samplers))]):
        if (sample := samplers[key]()) is not None:
            samples[key].append(sample)
    return samples
