"""The timing harness on a clock that the test moves, and the benchmark's comparison of two checkouts."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from qkernels import timing

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")


def test_a_sample_is_the_mean_of_its_calls_and_leaves_out_the_warm_up(monkeypatch):
    spent, costs = [], iter([1, 2, 6, 100, 5])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    assert timing.sampler(lambda: spent.append(next(costs)), CPU, repeats=3)() == 3
    assert timing.graph_sampler(lambda: spent.append(next(costs)), CPU)() == 5


def test_each_sampler_gets_one_turn_a_round_in_changing_order():
    clock = itertools.count().__next__
    samples = timing.take_turns({"a": clock, "b": clock, "absent": lambda: None}, rounds=12)
    assert [turn // 2 for turn in samples["a"]] == [turn // 2 for turn in samples["b"]] == list(range(12))
    assert {turn % 2 for turn in samples["a"]} == {0, 1} and samples["absent"] == []


def compare_with(checkout, out):
    if not (ROOT / "benchmarks").is_dir() or not any(ROOT.glob("qkernels/_C*.so")):
        pytest.skip("needs a checkout that is built in place")
    options = ["--against", checkout, "--parts", "costs", "--threads", "1", "--rounds", "1", "--out", out]
    command = [sys.executable, "-m", "benchmarks.speed", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_a_checkout_is_timed_beside_another(tmp_path):
    assert "more is faster" in compare_with(ROOT, tmp_path).stdout
    rows = json.loads((tmp_path / "against.json").read_text())["results"]
    assert len(rows) == 6 and all(row["seconds"] > 0 < row["other_seconds"] for row in rows)


@pytest.mark.slow
def test_a_folder_without_kernels_is_not_mistaken_for_a_checkout(tmp_path):
    result = compare_with(tmp_path, tmp_path)
    assert result.returncode == 1 and "is not a built checkout" in result.stderr
