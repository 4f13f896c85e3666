"""Times several ways of doing one piece of work, in turns, and checks each one's answer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from qkernels import timing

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

    contenders: list[Contender]
    targets: list[Target] = field(default_factory=list)
    repeats: int = 1
    result_bytes: int = 0


# By title. A race is built only if it is run, since that takes time and memory.
Races = dict[str, Callable[[], Race]]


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


def let_threads_idle() -> None:
    """Waits until torch's idle threads stop spinning, for work that will run on other threads."""
    if torch.get_num_threads() > 1:
        time.sleep(0.03)


def fill_holes(size: int) -> list[torch.Tensor]:
    """Takes, without touching them, the free pieces of malloc's heap that could hold `size` bytes.

    Whether a large tensor lands in one, and so is spared its page faults, depends on small allocations made
    long before. It decides a race by luck: `clone` takes 2.5 times as long without one.
    """
    return [torch.empty(size - 4096, dtype=torch.uint8) for _ in range(32)] if size else []


def prepare(
    contender: Contender, race: Race, device: torch.device
) -> tuple[Result, Callable[[], float] | None]:
    """Runs the contender once and checks its answer. Returns its sampler too, unless it failed."""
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
    sample = timing.sampler(call, device, race.repeats)

    def sample_fairly() -> float:
        if contender.has_own_threads:
            let_threads_idle()
        _held = fill_holes(race.result_bytes)
        return sample()

    return result, sample_fairly


def sparing(sample: Callable[[], float]) -> Callable[[], float | None]:
    """A sampler that sits out once it has proved slow."""
    seen: list[float] = []

    def maybe() -> float | None:
        if len(seen) >= SLOW_ROUNDS and min(seen) > SLOW_SECONDS:
            return None
        seen.append(sample())
        return seen[-1]

    return maybe


def run(race: Race, rounds: int, device: torch.device) -> list[Result]:
    """Each contender's median over the rounds."""
    results, samplers = zip(*(prepare(contender, race, device) for contender in race.contenders), strict=True)
    turns = {index: sparing(sample) for index, sample in enumerate(samplers) if sample}
    for index, samples in timing.take_turns(turns, rounds).items():
        results[index].seconds = statistics.median(samples)
    return list(results)
