"""Times each kernel beside its physical limit and each installed peer; writes JSON, a table and a plot.

The targets are those for a CPU, whichever device runs the cases. With --against, it times the kernels beside
those of another checkout instead, and exits with 1 if any is over 5% slower.
"""

import argparse
import json
import logging
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from tqdm import tqdm

import qkernels as qk

from . import checkouts, costs, report
from .parts import PARTS
from .race import Race, Result, run


def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return f"{named[1] if named else platform.machine()} ({qk.info()['cpu_isa']})"


def judge(title: str, race: Race, results: list[Result]) -> Iterator[dict]:
    seconds = {result.name: result.seconds for result in results if result.seconds and not result.wrong}
    for target in race.targets:
        rivals = [seconds[name] for name in target.rivals if name in seconds]
        if rivals:
            speedup = min(rivals) / seconds[target.subject] if target.subject in seconds else 0
            yield {
                "work": target.work,
                "subject": title
                if target.subject in ("fused", "int8") or "cast" in title
                else target.subject,
                "goal": f"≥ {target.speedup:g}",
                "value": speedup,
                "better": "more is faster",
                "met": speedup >= target.speedup,
            }


def measure(args: argparse.Namespace, threads: int, record: report.Record) -> None:
    torch.set_num_threads(threads)
    for part in (part for part in PARTS if part in args.parts and part != "costs"):
        chosen = [entry for entry in PARTS[part](args.device).items() if re.search(args.only, entry[0])]
        for title, build in tqdm(chosen, desc=f"{part}, threads = {threads}", unit=" races", disable=None):
            torch.manual_seed(0)
            race = build()
            if args.no_peers:
                race.contenders = [contender for contender in race.contenders if not contender.is_peer]
            results = run(race, args.rounds, args.device)
            record["races"].append(
                {"title": title, "threads": threads, "results": list(map(asdict, results))}
            )
            record["targets"] += [{**entry, "threads": threads} for entry in judge(title, race, results)]
    for cost in costs.costs(args.rounds, args.device) if "costs" in args.parts else ():
        met, goal = (True, "") if cost.limit is None else (cost.value <= cost.limit, f"≤ {cost.limit:g}")
        record["targets"].append(
            {**asdict(cost), "goal": goal, "better": "less is better", "met": met, "threads": threads}
        )


def write(path: Path, record: report.Record, text: str) -> None:
    text = ", ".join(f"{name} {value}" for name, value in record["machine"].items()) + f"\n\n{text}"
    path.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--only", default="", help="a regular expression that a race's title must match")
    parser.add_argument("--no-peers", action="store_true", help="leave out other libraries and torch.compile")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="the folder to write to")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout, built in place")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    # Peers are noisy when imported, and one that fails has its reason in the table.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_grad_enabled(False)
    machine = {
        "processor": processor(args.device),
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    if args.against:
        rows = [row for threads in args.threads for row in checkouts.measure(args, threads)]
        write(args.out / "against", {"machine": machine, "results": rows}, checkouts.markdown(rows))
        return int(any(row["verdict"] in ("slower", "WRONG") for row in rows))

    record = {"machine": machine, "threads": args.threads, "races": [], "targets": []}
    for threads in args.threads:
        measure(args, threads, record)

    write(args.out / "speed", record, report.markdown(record))
    report.plot(record, args.out / "speed.png")
    return 0


if __name__ == "__main__":
    sys.exit(main())
