"""`qkernels check`: run every kernel on this machine's devices, and compare with the reference."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..extension import native

_FAILURES_SHOWN = 5


class Backend(NamedTuple):
    name: str
    device: str
    isa: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        action="append",
        help="cpu, cuda or cuda:N; may be repeated (default: each instruction set of the CPU, and each GPU)",
    )


def _backends(wanted: list[str] | None) -> list[Backend]:
    found = [Backend(f"cpu ({isa})", "cpu", isa) for isa in native.require().cpu_isas().split(",")]
    for index in range(torch.cuda.device_count()):
        found.append(Backend(f"cuda:{index} ({torch.cuda.get_device_name(index)})", f"cuda:{index}", None))

    def matching(name: str) -> list[Backend]:
        chosen = [backend for backend in found if name in (backend.device, backend.device.split(":")[0])]
        if not chosen:
            devices = ", ".join(dict.fromkeys(backend.device for backend in found))
            raise ValueError(f"there is no device {name!r}; torch sees {devices}")
        return chosen

    return list(dict.fromkeys(backend for name in wanted for backend in matching(name))) if wanted else found


@contextmanager
def _using(isa: str | None) -> Iterator[None]:
    kernels = native.require()
    before = kernels.cpu_isa()
    kernels.set_cpu_isa(isa or before)
    try:
        yield
    finally:
        kernels.set_cpu_isa(before)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..testing import selection

    start = time.monotonic()
    backends = _backends(args.device)
    done: dict[Backend, Counter[str]] = {backend: Counter() for backend in backends}
    failures: dict[Backend, list[tuple[str, str]]] = {backend: [] for backend in backends}
    trials = selection.trials(gpu=any(backend.isa is None for backend in backends))
    for trial in tqdm(trials, desc="Checking", unit=" cases", leave=False, disable=None):
        with _using("scalar"):
            judge = trial.make_judge()
        for backend in backends:
            if trial.gpu_only and backend.isa is not None:
                continue
            done[backend][trial.group] += 1
            try:
                with _using(backend.isa):
                    result = trial.kernel(**trial.case.inputs(backend.device))
                judge(result)
            except (AssertionError, RuntimeError, ValueError) as error:  # A failed launch is a finding too.
                problem = str(error).strip().partition("\n")[0]
                failures[backend].append((trial.group, f"{trial.group}, {trial.case}: {problem}"))

    # The right answers of a kernel that took over would hide that the first choice failed.
    checked = native.info()["checked_kernels"]
    for backend in backends:
        for kernel, outcome in checked.get(backend.device, {}).items():
            done[backend]["library kernels"] += 1
            if outcome != "passed":
                failures[backend].append(("library kernels", f"{kernel} is {outcome}"))

    for backend in backends:
        print(backend.name)
        failed = Counter(group for group, _ in failures[backend])
        for group, count in done[backend].items():
            print(
                f"  {group:<20}" + (f"{failed[group]} of {count} FAILED" if failed[group] else f"{count} ok")
            )
        for _, message in failures[backend][:_FAILURES_SHOWN]:
            print(f"  ! {message}")
    total, wrong = sum(counts.total() for counts in done.values()), sum(map(len, failures.values()))
    verdict = f"{wrong} of {total} checks FAILED" if wrong else f"All {total} checks passed"
    print(f"{verdict}, in {time.monotonic() - start:.0f} s.")
    if wrong:
        print("When reporting this, include the output of `python -m qkernels info`.")
    return 1 if wrong else 0
