"""Learn the most from a few minutes with a GPU: build, test, sanitize and benchmark, with no network.

It uses the Python that runs it, and installs nothing there. Every step runs even if an earlier one failed or
ran out of time. The folder that it writes holds record.json, benchmarks.json and log.txt.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / ".wheels"  # From `make gpu-check-wheels`.
SITE = ROOT / "build" / "gpu-check-site"
SOURCES = ["setup.py", "csrc/**/*.*", "qkernels/**/*.py"]
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
GRACE_SECONDS = 5
LINES_SHOWN = 25

DESCRIBE = """
import json, torch
gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(json.dumps([f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs" for gpu in gpus]))
"""


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] = {}  # noqa: RUF012 - never changed


class Stage(NamedTuple):
    """Steps that run side by side. Earlier stages may use all the time but the `reserved` of later ones."""

    name: str
    reserved: int
    steps: list[Step]


def stages(out: Path, rehearse: bool) -> list[Stage]:
    python = sys.executable
    check = [python, "-m", "qkernels", "check", "--device", "cpu" if rehearse else "cuda"]
    workers = str(max(1, min(12, (os.cpu_count() or 1) * 3 // 4)))
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "--maxfail=200", "-m", "not slow"]
    pytest += ["--collect-only", "-q"] if rehearse else ["-n", workers]
    sanitizer = (
        shutil.which("compute-sanitizer")
        or f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/compute-sanitizer"
    )

    def sanitize(name: str, tool: str, command: list[str]) -> Step:
        # Only our kernels are instrumented. Without torch's cache each tensor has its own bounds.
        wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--print-limit", "10"]
        wrapper += ["--kernel-name", "kns=2qk4cuda"]
        return Step(name, ([] if rehearse else wrapper) + command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    # Offsets and ids that are out of range, which `check` leaves out because a CPU refuses them.
    bad_input = [python, "-m", "pytest", "-q", "--tb=short", "tests/test_cuda.py", "-k", "test_bad_"]
    sanitized = [sanitize(tool, tool, check) for tool in SANITIZERS]
    sanitized.append(sanitize("bad input", "memcheck", bad_input))
    build = Step(
        "build",
        [python, "setup.py", "-q", "build_ext", "--inplace"],
        {"QKERNELS_CUDA": str(int(not rehearse))},
    )
    benchmarks = [python, "benchmarks/h100_targets.py", "--json", str(out / "benchmarks.json")]
    return [
        Stage("build", 0, [build]),
        Stage("tests", 70, [Step("check", check), Step("tests on the GPU", [*pytest, "-k", "cuda"])]),
        Stage("sanitizers", 60, [*sanitized, Step("other tests", [*pytest, "-k", "not cuda"])]),
        Stage("benchmarks", 70, [Step("benchmarks", benchmarks + ["--rehearse"] * rehearse)]),
    ]


def environment() -> dict[str, str]:
    def first(name: str, *folders: Path) -> str:
        return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(name)])])

    return os.environ | {
        "PYTHONPATH": first("PYTHONPATH", ROOT, SITE),
        "PATH": first("PATH", Path(sys.executable).parent),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",  # Many processes run at once, and idle threads spin.
        "HF_HUB_OFFLINE": "1",
    }


def run_step(step: Step, seconds: float) -> tuple[dict[str, Any], str]:
    """The step's entry in the record, and its output."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=environment() | step.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return {"step": step.name, "result": "could not start", "seconds": 0}, f"{error}\n"
        try:
            result = "passed" if process.wait(max(seconds - GRACE_SECONDS, 0)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            result = "out of time"
            os.killpg(process.pid, signal.SIGINT)  # pytest then reports what it has.
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return {"step": step.name, "result": result, "seconds": round(time.monotonic() - start)}, log.read()


def ask(*command: str) -> str:
    """A short command's output, or else why there is none."""
    return run_step(Step("", list(command)), 60)[1].strip()


def ask_json(*command: str) -> Any:
    text = ask(*command)
    try:
        return json.JSONDecoder().raw_decode(text, min(i for i in map(text.find, "[{") if i >= 0))[0]
    except ValueError:
        return text


def source_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in ROOT.glob(pattern)):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def unpack_wheels() -> None:
    for wheel in sorted(WHEELS.glob("*.whl")):
        shutil.unpack_archive(wheel, SITE, "zip")


def run_stages(plan: list[Stage], deadline: float, record: dict[str, Any], out: Path) -> None:
    with (out / "log.txt").open("w") as log:
        for index, stage in enumerate(plan):
            seconds = deadline - time.monotonic() - sum(later.reserved for later in plan[index + 1 :])
            print(f"== {stage.name}, for at most {seconds:.0f} s", flush=True)
            with ThreadPoolExecutor(len(stage.steps)) as pool:
                for entry, output in pool.map(run_step, stage.steps, [seconds] * len(stage.steps)):
                    headline = "-- {step}: {result} ({seconds} s)".format(**entry)
                    print(headline, output, sep="\n", file=log, flush=True)
                    whole = entry["result"] != "passed" or stage.name == "benchmarks"
                    lines = output.strip().splitlines()[-LINES_SHOWN if whole else -1 :]
                    print(headline, *(line[:400] for line in lines), sep="\n", flush=True)
                    record["steps"].append(entry | {"last_line": "".join(lines[-1:])[:400]})
                    save(record, out)


def save(record: dict[str, Any], out: Path) -> None:
    (out / "record.json").write_text(json.dumps(record, indent=1) + "\n")


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="the folder to write")
    parser.add_argument("--seconds", type=int, default=465, help="the limit for everything (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=[stage.name for stage in stages(ROOT, True)])
    parser.add_argument("--rehearse", action="store_true", help="run each step's stand-in on the CPU")
    parser.add_argument(
        "--hash", action="store_true", help="print the sources' hash, to compare with a record"
    )
    args = parser.parse_args()
    if args.hash:
        print(source_hash())
        return 0
    gpus = ask_json(sys.executable, "-c", DESCRIBE)
    if not args.rehearse and not (gpus and isinstance(gpus, list)):
        parser.error(f"the torch of {sys.executable} sees no GPU; --rehearse runs without one. {gpus or ''}")

    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "benchmarks.json").unlink(missing_ok=True)
    unpack_wheels()
    record: dict[str, Any] = {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "rehearsal": args.rehearse,
        "gpus": gpus,
        "driver": ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") if gpus else None,
        "sources_sha256": source_hash(),
        "steps": [],
    }
    plan = [stage for stage in stages(out, args.rehearse) if not args.only or stage.name in args.only]
    run_stages(plan, start + args.seconds, record, out)

    record["build"] = ask_json(sys.executable, "-m", "qkernels", "info", "--json")
    record["passed"] = all(entry["result"] == "passed" for entry in record["steps"])
    save(record, out)
    print(f"== {gpus or 'No GPU'}, sources {record['sources_sha256'][:16]}")
    if "sm_90" in str(gpus) and not (isinstance(record["build"], dict) and record["build"]["cutlass"]):
        print("The CUTLASS kernels were not built; run `make gpu-check-wheels` where there is a network.")
    for entry in record["steps"]:
        print("{step:<18}{result:<17}{seconds:>4} s".format(**entry))
    print(f"{'Passed' if record['passed'] else 'FAILED'}, in {time.monotonic() - start:.0f} s. See {out}")
    return 0 if record["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
