"""`python -m qkernels check` passes on right kernels, and names each kind of wrong one."""

import itertools
import re

import pytest
import torch

import qkernels as qk
from qkernels import QTensor, info
from qkernels.cli import main
from qkernels.testing import selection


@pytest.fixture
def few_cases(monkeypatch):
    trials = selection.trials

    def first_of_each_group(gpu):
        groups = itertools.groupby(sorted(trials(gpu), key=lambda t: t.group), lambda t: t.group)
        return [trial for _, group in groups for trial in itertools.islice(group, 2)]

    monkeypatch.setattr(selection, "trials", first_of_each_group)


def test_everything_passes_on_every_backend(capsys, set_threads):
    set_threads(
        1
    )  # Thousands of small operations gain nothing from threads, and lose much on a busy machine.
    before = info()["cpu_isa"]
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"All \d{4,} checks passed", output)
    assert all(f"cpu ({isa})" in output for isa in info()["cpu_isas"])
    assert output.count("cuda:") == torch.cuda.device_count()
    assert info()["cpu_isa"] == before


def nudge(result):
    """One wrong code or value."""
    target = result.data if isinstance(result, QTensor) else result
    last = (-1,) * target.dim()
    target[last] = 100 if target[last] < 0 else -100
    return result


@pytest.mark.parametrize(
    "name",
    [
        "quantize",
        "fake_quantize",
        "linear",
        "rms_norm_quantize",
        "glu_quantize",
        "hadamard",
        "embedding",
        "grouped_linear",
        "attention",
    ],
)
def test_one_wrong_value_is_reported(name, few_cases, monkeypatch, capsys):
    right = getattr(qk, name)
    monkeypatch.setattr(qk, name, lambda *args, **kwargs: nudge(right(*args, **kwargs)))
    assert main(["check", "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    assert set(re.findall(r"^  (\w+) +\d+ of \d+ FAILED", output, re.MULTILINE)) == {name}
    assert re.search(rf"! {name}, \S+: \w+: 1 of \d+ wrong", output)


def test_a_failed_launch_is_reported_and_the_rest_still_runs(few_cases, monkeypatch, capsys):
    def broken(**inputs):
        raise RuntimeError("no kernel image\nis available")

    monkeypatch.setattr(qk, "linear", broken)
    assert main(["check", "--device", "cpu"]) == 1
    output = capsys.readouterr().out
    assert ": no kernel image\n" in output
    assert re.search(r"rms_norm_quantize +2 ok", output)


def test_an_absent_device_is_named(capsys):
    assert main(["check", "--device", "cuda:99"]) == 1
    assert "no device 'cuda:99'; torch sees cpu" in capsys.readouterr().err
