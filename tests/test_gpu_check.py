"""`make gpu-check` must not waste a rare GPU on a fault of its own."""

import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[1] / "scripts" / "gpu_check.py"


@pytest.fixture(scope="module")
def gpu_check():
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_it_goes_on_past_every_kind_of_failure(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0)

    def stage(name, reserved, *command):
        return gpu_check.Stage(name, reserved, [gpu_check.Step(name, list(command))])

    plan = [
        stage("hangs", 0, "sh", "-c", "trap '' INT; sleep 600"),
        stage("fails", 60, "sh", "-c", "echo the cause; exit 3"),
        stage("missing", 0, str(tmp_path / "absent")),
        stage("works", 0, "true"),
    ]
    gpu_check.run_stages(plan, time.monotonic() + 60.5, {"steps": []}, tmp_path)
    steps = json.loads((tmp_path / "record.json").read_text())["steps"]
    assert [step["result"] for step in steps] == ["out of time", "failed", "could not start", "passed"]
    assert "the cause" in (tmp_path / "log.txt").read_text()


def test_the_hash_follows_the_kernels_and_not_the_docs(gpu_check, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    (tmp_path / "csrc" / "cuda").mkdir(parents=True)
    hashes = []
    for name, text in [("csrc/cuda/a.cuh", "1"), ("README.md", "1"), ("csrc/cuda/a.cuh", "2")]:
        (tmp_path / name).write_text(text)
        hashes.append(gpu_check.source_hash())
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_step_for_bad_input_selects_both_kinds(gpu_check, tmp_path):
    """Without a GPU they are skipped, so a selection that had lost them would pass too."""
    steps = [step for stage in gpu_check.stages(tmp_path, True) for step in stage.steps]
    (command,) = (step.command for step in steps if step.name == "bad input")
    listed = subprocess.check_output([*command, "--collect-only"], cwd=gpu_check.ROOT, text=True)
    assert "test_bad_offsets" in listed and "test_bad_ids" in listed


@pytest.mark.slow
def test_the_rehearsal_runs_every_benchmark_and_writes_a_record(gpu_check, tmp_path):
    command = [sys.executable, SCRIPT, "--rehearse", "--only", "benchmarks", "--out", tmp_path]
    subprocess.run(command, check=True)
    record = json.loads((tmp_path / "record.json").read_text())
    assert record["passed"] and record["rehearsal"]
    assert record["sources_sha256"] == gpu_check.source_hash()
    assert record["build"]["origin"] is not None
    results = json.loads((tmp_path / "benchmarks.json").read_text())["results"]
    assert len(results) > 100 and all(row["right"] for row in results)
