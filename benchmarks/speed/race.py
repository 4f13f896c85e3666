"""Times several ways of doing one piece of work, in turns, and checks each one's answer."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

Call = Callable[[], Any]

# A contender slower than this is timed less often: it is nowhere near a close call.
SLOW_SECONDS, SLOW_ROUNDS = 0.3, 3


@dataclass
class Contender:
    """`make` does what need not be timed, such as packing weights, and returns the call to time.

    `error` gives the relative error of that call's result, which is wrong above `tolerance`.
    """

    name: str
    make: Callable[[], Call]
    error: Callable[[Any], float] | None = None
    tolerance: float = 0.0
    is_peer: bool = False
    has_own_threads: bool = False


@dataclass
class Target:
    """`subject` should be `speedup` times as fast as the fastest of `rivals` that gave a right answer."""

    work: str
    subject: str
    rivals: tuple[str, ...]
    speedup: float


@dataclass
class Race:
    """The first contender is the limit or baseline. Each sample is the mean of `repeats` calls.

    With `result_bytes`, every contender's result of that size or more comes fresh from the system.
    """

    title: str
    contenders: list[Contender]
    targets: list[Target] = field(default_factory=list)
    repeats: int = 1
    result_bytes: int = 0


@dataclass
class Result:
    name: str
    is_peer: bool
    seconds: float | None = None
    error: float | None = None
    wrong: bool = False
    failure: str | None = None


def relative_error(actual: Any, expected: torch.Tensor) -> float:
    actual, expected = torch.as_tensor(actual).cpu().double().reshape(expected.shape), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def sample(call: Call, repeats: int, device: torch.device) -> float:
    if device.type == "cuda":
        # Launches must queue up, or their latency is what gets measured.
        repeats = max(repeats, 20)
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats


def fill_holes(size: int) -> list[torch.Tensor]:
    """Takes, without touching them, the free pieces of malloc's heap that could hold `size` bytes.

    Whether a large tensor lands in one, and so is spared its page faults, depends on small allocations made
    long before. It decides a race by luck: `clone` takes 2.5 times as long without one.
    """
    return [torch.empty(size - 4096, dtype=torch.uint8) for _ in range(32)] if size else []


def prepare(contender: Contender) -> tuple[Result, Call | None]:
    result = Result(contender.name, contender.is_peer)
    try:
        call = contender.make()
        answer = call()
    except Exception as error:
        if not contender.is_peer:
            raise
        result.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
        return result, None
    if contender.error is not None:
        result.error = contender.error(answer)
        result.wrong = not result.error <= contender.tolerance
    return result, call


def run(race: Race, rounds: int, device: torch.device) -> list[Result]:
    """Medians over rounds in shuffled order, so that neither drift nor a neighbour's cache favours anyone."""
    entries = [(contender, *prepare(contender), []) for contender in race.contenders]
    order = random.Random(0)
    for _ in range(rounds):
        for contender, _, call, samples in order.sample(entries, len(entries)):
            if call is None or (len(samples) >= SLOW_ROUNDS and min(samples) > SLOW_SECONDS):
                continue
            if contender.has_own_threads and torch.get_num_threads() > 1:
                time.sleep(0.03)  # Until torch's idle threads stop spinning.
            held = fill_holes(race.result_bytes)
            samples.append(sample(call, race.repeats, device))
            del held
    for _, result, _, samples in entries:
        result.seconds = statistics.median(samples) if samples else None
    return [result for _, result, _, _ in entries]
