"""Times this checkout's kernels against another built checkout's, in alternating turns.

One process can load only one copy of the kernels, so each checkout gets a process of its own (worker.py).
Both run this checkout's races, on the same inputs.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from qkernels import timing

from .race import let_threads_idle
from .report import figure, table

ROOT = Path(__file__).resolve().parents[2]
SLOWDOWN_ALLOWED = 1.05
# They run none of qkernels, so their ratios show the noise.
CONTROLS = ("copy_", "clone", "fp32")
# What to time in a checkout that lacks one of these formats.
STAND_INS = {"int4_zp": "int4", "int4_group": "int4"}


class Worker(subprocess.Popen):
    def __init__(self, checkout: Path, device: torch.device, threads: int) -> None:
        self.checkout = checkout
        command = [sys.executable, Path(__file__).with_name("worker.py"), checkout, str(device), str(threads)]
        environment = os.environ | {"QKERNELS_JIT": "0"}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)

    def answer(self) -> Any:
        if not (line := self.stdout.readline()):
            sys.exit(f"error: the process that runs {self.checkout} stopped")
        return json.loads(line)

    def ask(self, *request: str) -> Any:
        print(json.dumps(request), file=self.stdin, flush=True)
        return self.answer()

    def sample(self, contender: str) -> float:
        let_threads_idle()
        return self.ask("sample", contender)


def race(title: str, here: Worker, there: Worker, rounds: int) -> Iterator[dict]:
    """A row for each contender that both have, or have a stand-in for."""
    ours, theirs = (worker.ask("prepare", title) for worker in (here, there))
    rivals = {name: name if name in theirs else STAND_INS.get(name) for name in ours}
    rivals = {name: rival for name, rival in rivals.items() if rival in theirs}
    turns = [turn for name, rival in rivals.items() for turn in ((name, here), (rival, there))]
    samples = timing.take_turns({(name, side): partial(side.sample, name) for name, side in turns}, rounds)
    for name, rival in rivals.items():
        seconds, other = statistics.median(samples[name, here]), statistics.median(samples[rival, there])
        verdict = "slower" if seconds > SLOWDOWN_ALLOWED * other else ""
        yield {
            "title": title,
            "contender": name if name == rival else f"{name}, against its {rival}",
            "seconds": seconds,
            "other_seconds": other,
            "verdict": "WRONG" if ours[name] or theirs[rival] else "control" if name in CONTROLS else verdict,
        }


def measure(args: argparse.Namespace, threads: int) -> Iterator[dict]:
    torch.set_num_threads(threads)
    with Worker(ROOT, args.device, threads) as here, Worker(args.against, args.device, threads) as there:
        ours, theirs = here.answer(), there.answer()
        titles = [title for part in args.parts for title in ours[part] if title in theirs[part]]
        chosen = [title for title in titles if re.search(args.only, title)]
        for title in tqdm(chosen, desc=f"threads = {threads}", unit=" races", disable=None):
            yield from ({**row, "threads": threads} for row in race(title, here, there, args.rounds))


def markdown(rows: list[dict]) -> str:
    lines = [["work", "contender", "threads", "other, ms", "this, ms", "speedup (more is faster)", ""]]
    for row in rows:
        times = (figure(row[key] * 1e3) for key in ("other_seconds", "seconds"))
        speedup = f"{row['other_seconds'] / row['seconds']:.3f}"
        lines.append([row["title"], row["contender"], str(row["threads"]), *times, speedup, row["verdict"]])
    verdicts = [row["verdict"] for row in rows if row["verdict"] != "control"]
    return (
        f"{table(lines)}\n\nOf {len(verdicts)} timings, {verdicts.count('slower')} took over "
        f"{SLOWDOWN_ALLOWED} times as long as in the other checkout, and {verdicts.count('WRONG')} had a "
        "wrong answer on either side. A control runs the same code on both sides, and so shows the noise.\n"
    )
