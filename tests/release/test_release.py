"""Programs written against a release keep working, and what it stored still opens. See record.py."""

import json
import pickle
import re
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels.testing.checks import assert_same_bits

from . import interface, samples

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
FIRST = RELEASES[0]

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def read(release, name):
    return json.loads((release / name).read_text())


def names(release):
    return list(read(release, "formats.json")["keys"])


def assert_close(actual, expected):
    """Float products may add their terms in another order."""
    torch.testing.assert_close(actual.float(), expected.float(), rtol=1e-5, atol=1e-3)


def assert_same_layers(layers, release):
    expected = samples.quantized_layers(names(release))
    assert repr(layers) == repr(expected)
    for name, tensor in expected.state_dict().items():
        assert_same_bits(layers.state_dict()[name], tensor, name)
    for gradients in (True, False):  # A layer has a path for each.
        with torch.set_grad_enabled(gradients):
            assert_close(samples.outputs(layers), torch.load(release / "outputs.pt")["layers"])


@each_release
@pytest.mark.parametrize("section", ["python", "operators", "commands", "settings"])
def test_the_interface_has_only_grown(release, section):
    old = read(release, "interface.json")
    assert list(interface.breaks(old[section], interface.describe(old["python"])[section])) == []


@pytest.mark.parametrize(
    ("later", "problem"),
    [
        (lambda x, format="int8", more=1, *, scale=None, extra=None: 0, None),
        (lambda x=None, format="int8", scale=None, **more: 0, None),
        (lambda x, format="int8": 0, "scale is gone"),
        (lambda y, format="int8", *, scale=None: 0, "x is gone"),
        (lambda x, format="fp8", *, scale=None: 0, "default was 'int8'"),
        (lambda x, format, *, scale=None: 0, "default was 'int8'"),
        (lambda x, more=1, format="int8", *, scale=None: 0, "positional"),
        (lambda x, *, format="int8", scale=None: 0, "positional"),
        (lambda x, /, format="int8", *, scale=None: 0, "POSITIONAL_ONLY"),
        (lambda x, format="int8", *, scale=None, extra: 0, "extra is new"),
        (3, "x is gone"),
    ],
)
def test_what_counts_as_a_break(later, problem):
    old, new = ({"f": interface.signature(f)} for f in (lambda x, format="int8", *, scale=None: 0, later))
    found = "; ".join(interface.breaks(old, new))
    assert problem in found if problem else not found


@each_release
def test_each_format_has_its_key_and_its_bits(release, device):
    record = read(release, "formats.json")
    for name, key in record["keys"].items():
        assert qk.FORMATS[name].key == key and qk.Format.from_key(key) == qk.FORMATS[name]
        assert samples.bits(qk.FORMATS[name], device) == record["bits"][name], name


@each_release
@pytest.mark.parametrize("file", ["values.pt", "values.pickle"])
def test_stored_formats_and_qtensors_open(release, file):
    path = release / file
    stored = torch.load(path, weights_only=True) if path.suffix == ".pt" else pickle.loads(path.read_bytes())
    for name, expected in samples.qtensors(names(release)).items():
        assert vars(stored["formats"][name]) == vars(qk.FORMATS[name])
        assert_same_bits(stored["qtensors"][name], expected)
        assert_same_bits(stored["qtensors"][name].dequantize(), expected.dequantize())


@each_release
def test_a_pickled_report_opens(release):
    report = pickle.loads((release / "values.pickle").read_bytes())["report"]
    assert repr(report) == repr(qk.quantize_model(samples.float_layers([]), "int8"))


@each_release
def test_a_state_dict_fills_new_layers(release):
    layers = samples.quantized_layers(names(release))
    for tensor in layers.state_dict().values():
        tensor.zero_()
    layers.load_state_dict(torch.load(release / "values.pt", weights_only=True)["state_dict"])
    assert_same_layers(layers, release)


@each_release
def test_pickled_layers_run_and_save(release, tmp_path):
    layers = torch.load(release / "layers.pt", weights_only=False)
    assert_same_layers(layers, release)
    qk.save(layers, tmp_path)
    assert_same_layers(qk.load(samples.float_layers(names(release)), tmp_path), release)


@each_release
def test_a_checkpoint_opens(release):
    assert_same_layers(
        qk.load(samples.float_layers(names(release)).to("meta"), release / "checkpoint"), release
    )


def test_a_checkpoint_with_ties_opens():
    model = qk.load(samples.Tied().to("meta"), FIRST / "tied_checkpoint")
    expected = load_file(FIRST / "tied_outputs.safetensors")["outputs"]
    torch.testing.assert_close(model(), expected, rtol=1e-5, atol=1e-5)
    assert model.again is model.layers[0] and model.lm_head.weight is model.embedding.weight


@pytest.mark.parametrize("folder", ["checkpoint", "tied_checkpoint"])
def test_what_the_first_release_could_save_is_still_saved_for_it(folder, tmp_path):
    model = samples.Tied() if folder == "tied_checkpoint" else samples.float_layers(names(FIRST))
    qk.save(qk.load(model, FIRST / folder), tmp_path)
    old, new = (read(place, "qkernels.json") for place in (FIRST / folder, tmp_path))
    assert {**old, "weights": None} == {**new, "weights": None}
    before, now = (
        load_file(FIRST / folder / old["weights"]["file"]),
        load_file(tmp_path / new["weights"]["file"]),
    )
    assert before.keys() == now.keys()
    for name, tensor in before.items():
        assert_same_bits(now[name], tensor, name)


@each_release
def test_an_exported_program_runs(release):
    recorder = read(release, "formats.json")["recorded with"]["torch"]
    if torch.__version__ < recorder:
        pytest.skip(f"torch {recorder} exported it, and an earlier torch need not read that")
    results = torch.export.load(release / "program.pt2").module()(*samples.Program.inputs())
    assert results[2][0].format == qk.FORMATS["mxfp6"]
    expected = torch.load(release / "outputs.pt")["program"]
    for actual, right in zip(pytree.tree_leaves(results), expected, strict=True):
        assert actual.dtype == right.dtype
        assert_close(actual, right)


@each_release
def test_no_fixture_names_a_machines_files(release):
    for path in filter(Path.is_file, release.rglob("*")):
        contents = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        assert not re.findall(rb"/\w+/[\w./-]+\.(?:py|so)\b|/(?:home|root|tmp|Users)/", b"".join(contents)), (
            path
        )
