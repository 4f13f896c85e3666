"""What no ratio between contenders shows: the cost of a tiny call, growth with size, and scratch memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.profiler import profile

import qkernels as qk

from .race import Call, Contender, Race, Races, run


@dataclass
class Cost:
    """A figure that should be at most `limit`, if it has one."""

    work: str
    subject: str
    value: float
    limit: float | None


def tiny_race(device: torch.device) -> Race:
    x, ones = torch.randn(1, 32, device=device), torch.ones(32, device=device)
    q, w = qk.quantize(x, "int8"), qk.quantize(torch.randn(16, 32, device=device), "int8")
    calls = {
        "quantize": partial(qk.quantize, x, "int8"),
        "fake_quantize": partial(qk.fake_quantize, x, "mxfp4"),
        "dequantize": q.dequantize,
        "linear": partial(qk.linear, x, w),
        "int8 × int8": partial(qk.linear, q, w),
        "rms_norm_quantize": partial(qk.rms_norm_quantize, x, ones, "int8"),
    }
    return Race([Contender(name, lambda call=call: call) for name, call in calls.items()], repeats=1000)


def races(device: torch.device) -> Races:
    """The one cost that is a time, and so can be set beside another checkout's."""
    return {"tiny calls": partial(tiny_race, device)}


def tiny_calls(rounds: int, device: torch.device) -> Iterator[Cost]:
    for result in run(tiny_race(device), rounds, device):
        yield Cost("µs for a call on a tiny tensor", result.name, result.seconds * 1e6, 10)


def allocated(call: Call) -> int:
    """All the bytes that a call takes from torch, which is where kernels get their scratch too."""
    with profile(profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def growth(rounds: int, device: torch.device) -> Iterator[Cost]:
    def cast(function: Callable, times: int) -> Call:
        return partial(function, torch.randn(12288 * times, 4096, device=device))

    def product(format: str | None, m: int, n: int) -> Call:
        x, w = torch.randn(m, 256, device=device), torch.randn(n, 256, device=device)
        return partial(qk.linear, qk.quantize(x, format) if format else x, qk.quantize(w, format or "mxfp4"))

    # Every result is 48 MB or more. Below that the caches and malloc's reuse of memory would favour the
    # smaller size, whatever the kernel did.
    works = {
        "quantize": partial(cast, partial(qk.quantize, format="mxfp8")),
        "fake_quantize": partial(cast, partial(qk.fake_quantize, format="mxfp4")),
        "int8 × int8, m": lambda times: product("int8", 6144 * times, 2048),
        "int8 × int8, n": lambda times: product("int8", 2048, 6144 * times),
        "mxfp4 weights, m": lambda times: product(None, 6144 * times, 2048),
    }
    for name, make in works.items():
        calls = [make(1), make(10)]
        contenders = [Contender("", lambda call=call: call) for call in calls]
        small, large = run(Race(contenders, result_bytes=48 << 20), rounds, device)
        yield Cost("time for ten times the work, as a multiple", name, large.seconds / small.seconds, 10)
        yield Cost(
            "memory for ten times the work, as a multiple",
            name,
            allocated(calls[1]) / allocated(calls[0]),
            10,
        )


def scratch(device: torch.device) -> Iterator[Cost]:
    x, w = torch.randn(512, 4096, device=device), torch.randn(4096, 4096, device=device)
    for format in qk.FORMATS:
        extra = allocated(partial(qk.linear, x, qk.quantize(w, format))) - 4 * len(x) * len(w)
        yield Cost("scratch at m = 512, as a share of a float weight", format, extra / w.nbytes, None)


def costs(rounds: int, device: torch.device) -> Iterator[Cost]:
    yield from tiny_calls(rounds, device)
    yield from growth(min(rounds, 7), device)
    yield from scratch(device)
