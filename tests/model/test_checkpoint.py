import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from release.samples import Tied
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels.io import description
from qkernels.testing.cases import FORMATS
from qkernels.testing.checks import assert_same_bits

from .tiny import RECIPES, mlp, quantized_mlp, randn, run, snapshot, transformer

VERSION_1 = Path(__file__).parents[1] / "release" / "0.1.0" / "tied_checkpoint"


def weights_file(directory):
    (path,) = directory.glob("*.safetensors")
    return path


@pytest.fixture
def saved(tmp_path):
    qk.save(quantized_mlp(**RECIPES["nvfp4"]), tmp_path)
    return tmp_path


def assert_refused(model, directory, message, error=ValueError):
    before = snapshot(model)
    with pytest.raises(error, match=message):
        qk.load(model, directory)
    assert snapshot(model) == before


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_round_trip(recipe, where, tmp_path):
    model = quantized_mlp(**recipe)
    qk.save(model, str(tmp_path / "new" / "folder"))
    fresh = mlp(seed=5).to(where)
    assert qk.load(fresh, tmp_path / "new" / "folder") is fresh
    assert torch.equal(fresh(randn(5, 40)), model(randn(5, 40))) and repr(fresh) == repr(model)
    assert all(parameter.requires_grad for parameter in fresh.parameters())


@pytest.mark.parametrize("skip", [(), ("lm_head",)])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "vit"])
def test_transformers_load_from_meta_with_their_dtype_ties_and_mode(kind, skip, tmp_path):
    model = transformer(kind).bfloat16()
    qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run, skip=skip)
    qk.save(model, tmp_path)
    with torch.device("meta"):
        fresh = transformer(kind).train()
    qk.load(fresh, tmp_path)
    assert torch.equal(run(fresh), run(model))
    assert [name for name, _ in fresh.named_parameters()] == [name for name, _ in model.named_parameters()]


def test_loading_from_meta_never_makes_a_float_weight(saved):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta and result.dtype == torch.float32:
                sizes.append(result.numel())
            return result

    fresh, sizes = mlp().to("meta"), []
    with Record():
        qk.load(fresh, saved)
    assert max(sizes) == 40  # The smoothing factors.


def one_layer(**options):
    return nn.Sequential(qk.nn.Linear.from_float(mlp(width=64)[0], **options))


def saved_version(directory):
    return json.loads((directory / description.FILE).read_text())["version"]


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({"weight": "int4", "input": "int8", "rotate": 1}, 1),
        ({"weight": "int4", "rotate": 32}, 2),
        ({"weight": "int3:1:32:fp32:floor"}, 2),
        ({"weight": "int8_group"}, 2),
        ({"weight": "int8:1:-1:fp32:floor:zp"}, 2),
        # No tensor tells of these, so a reader that skipped the key would run another model.
        ({"weight": "int8", "input": "int8:1:-1:fp32:floor:zp"}, 2),
        ({"weight": "int8", "input": "e4m3:1:-1:bf16:floor"}, 2),
        (
            {
                "weight": "int8",
                "input": "int6:-1:-1:fp32:floor:zp",
                "input_scale": 0.1,
                "input_zero_point": -7,
            },
            2,
        ),
    ],
    ids=str,
)
def test_the_version_is_the_earliest_that_holds_the_model(options, version, simulate, tmp_path):
    model = one_layer(**options, simulate=simulate)
    qk.save(model, tmp_path)
    assert saved_version(tmp_path) == version
    loaded = qk.load(mlp(width=64, seed=5)[:1].to("meta"), tmp_path)
    assert repr(loaded) == repr(model) and torch.equal(loaded(randn(5, 64)), model(randn(5, 64)))


def test_every_format_round_trips(tmp_path):
    model = nn.ModuleDict({name: one_layer(weight=f, input=f) for name, f in FORMATS.items()})
    qk.save(model, tmp_path)
    loaded = qk.load(nn.ModuleDict({name: mlp(width=64)[:1] for name in FORMATS}).to("meta"), tmp_path)
    for name, layer in model.items():
        assert_same_bits(loaded[name][0].weight, layer[0].weight)
        assert_same_bits(loaded[name](randn(5, 64)), layer(randn(5, 64)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 1', "its layers need 2"),
        ('"rotate": 32', '"rotate": 16', "does not describe"),
        ('"rotate": 32', '"rotate": 128', "layer '0'.*128"),
        ('"rotate": 32', '"rotate": true', "'rotate' is True"),
        ('"zero_point": true', '"zero_point": 1', "'zero_point' is 1"),
        ('"zero_point": true', '"other": true', "does not describe"),
    ],
)
def test_a_bad_description_of_version_2_is_refused(old, new, message, tmp_path):
    qk.save(one_layer(weight="int4_zp", rotate=32), tmp_path)
    path = tmp_path / description.FILE
    path.write_text(path.read_text().replace(old, new))
    assert_refused(mlp(width=64)[:1], tmp_path, message)


def test_a_loaded_model_does_not_depend_on_the_files(saved):
    model = qk.load(mlp(), saved)
    expected = model(randn(5, 40))
    weights_file(saved).write_bytes(b"")
    assert torch.equal(model(randn(5, 40)), expected)


def test_saving_again_replaces_only_the_checkpoint(saved):
    (saved / "notes.txt").write_text("mine")
    model = quantized_mlp(weight="int8")
    for _ in range(2):
        qk.save(model, saved)
    assert {path.name for path in saved.iterdir()} == {
        "notes.txt",
        description.FILE,
        weights_file(saved).name,
    }
    assert weights_file(saved).stat().st_mode == (saved / "notes.txt").stat().st_mode
    assert torch.equal(qk.load(mlp(), saved)(randn(5, 40)), model(randn(5, 40)))


@pytest.mark.parametrize("renames", [0, 1])
def test_an_interrupted_save_leaves_the_old_checkpoint(saved, renames, monkeypatch):
    expected, done, replace = qk.load(mlp(), saved)(randn(5, 40)), [], os.replace

    def failing(source, destination):
        if len(done) == renames:
            raise OSError("no space left")
        done.append(replace(source, destination))

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="no space"):
        qk.save(quantized_mlp(weight="int8"), saved)
    assert torch.equal(qk.load(mlp(), saved)(randn(5, 40)), expected)


def test_what_cannot_be_saved_is_named(tmp_path):
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    for model, message in (
        (mlp().to("meta"), r"'0.weight'.*meta"),
        (nn.Sequential(Stateful()), "extra state"),
    ):
        with pytest.raises(ValueError, match=message):
            qk.save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_views_of_one_buffer_can_be_saved(tmp_path):
    model, flat = quantized_mlp(weight="int8"), randn(41)
    model[0].bias.data, model[2].bias.data = flat[:33], flat[33:]
    qk.save(model, tmp_path)
    assert torch.equal(qk.load(mlp(), tmp_path)[2].bias, flat[33:])


def test_a_wrong_model_is_refused(saved, tmp_path_factory):
    assert_refused(mlp(hidden=34), saved, r"'0'.*\(34, 40, True\).*\(33, 40, True\)")
    assert_refused(mlp()[:2], saved, "no linear layer '2'")
    assert_refused(mlp().append(nn.LayerNorm(8)), saved, "checkpoint has no '3.bias' and 1 more")
    other = tmp_path_factory.mktemp("other")
    qk.save(quantized_mlp(weight="int8").append(nn.LayerNorm(8)), other)
    assert_refused(mlp(), other, "model has no '3.bias'")
    assert_refused(mlp().append(nn.LayerNorm(9)), other, r"'3.weight' has shape \(9,\)")
    pair, layer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4)
    qk.quantize_model(pair, "int8")
    qk.save(pair, other)
    assert_refused(nn.Sequential(layer, layer), other, "twice")


def test_a_cut_flipped_or_missing_file_is_refused(saved):
    path = weights_file(saved)
    data = path.read_bytes()
    path.write_bytes(data[:-1])
    assert_refused(mlp(), saved, "cut short")
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_refused(mlp(), saved, "SHA-256")
    path.unlink()
    assert_refused(mlp(), saved, "missing", FileNotFoundError)
    assert_refused(mlp(), saved / "nowhere", "not a qkernels checkpoint", FileNotFoundError)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: '{"format": "qkernels", "version": 4}', "version 4.*upgrade"),
        (lambda text: text.replace("16,", "17,").replace("    16\n", "    17\n"), "does not describe"),
        (lambda text: text.replace('"qkernels-', '"../qkernels-'), "not the name of a weights file"),
        (lambda text: text.replace('"in_features": 40', f'"in_features": {2**70}'), "does not fit"),
        (lambda text: "[" * 100_000, "damaged"),
    ],
)
def test_a_bad_description_is_refused(saved, edit, message):
    path = saved / description.FILE
    path.write_text(edit(path.read_text()))
    assert_refused(mlp(), saved, message)


def test_a_huge_description_is_refused_unread(saved):
    os.truncate(saved / description.FILE, description.MAX_BYTES + 1)
    assert_refused(mlp(), saved, "at most")


def test_a_description_saved_by_an_editor_with_a_new_key_still_opens(saved):
    path = saved / description.FILE
    record = {**json.loads(path.read_text()), "note": "é"}
    path.write_text(json.dumps(record, indent=4, sort_keys=True), encoding="utf-8-sig", newline="\r\n")
    assert isinstance(qk.load(mlp(), saved)[0], qk.nn.Linear)


VALUES = [
    None,
    True,
    False,
    -1,
    0,
    1,
    3,
    36,
    2**31,
    2**62,
    2**64,
    1.5,
    "",
    "x",
    [],
    {},
    [[]],
    [0],
    [2**40, 2**40],
]
VALUES += ["F64", "I32", "U8", "I8", "BOOL", "F4", "F6_E2M3", "F8_E8M0", "F8_E5M2", "C64", "U32"]
VALUES += ["int4", "e4m3", "e8m0", "float16", "offset", "layers.1.weight_data", "layers.0.bias"]


def mutate(record, rng):
    """Replaces, renames or removes one entry at a random depth."""
    while True:
        key = rng.choice(list(record) if isinstance(record, dict) else range(len(record)))
        if not (isinstance(record[key], (dict, list)) and record[key] and rng.random() < 0.85):
            break
        record = record[key]
    if rng.random() < 0.8:
        record[key] = json.loads(json.dumps(rng.choice(VALUES)))
    elif isinstance(record, dict) and rng.random() < 0.5:
        record[str(rng.choice(VALUES))] = record.pop(key)
    else:
        del record[key]


def damage(record, data, rng):
    """A damaged weights file. `record` is kept in step, so that the damage gets past size and hash."""
    length = int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8 : 8 + length]), bytearray(data[8 + length :])
    kind = rng.choice(["description", "description", "header", "dtype", "values", "bytes"])
    if kind == "description":
        contents = {key: record.pop(key) for key in ("layers", "aliases", "optional", "training")}
        mutate(contents, rng)
        record.update(contents)
        header["__metadata__"]["qkernels"] = json.dumps(contents)
    elif kind == "header":
        mutate(header, rng)
    elif kind == "dtype":
        header[rng.choice(list(header))]["dtype"] = rng.choice(["I32", "U32", "U8", "I8", "BOOL", "F8_E8M0"])
    elif kind == "values":
        body = rng.randbytes(len(body))
    text = json.dumps(header).encode()  # Unpadded, so the tensors are often misaligned.
    data = bytearray(len(text).to_bytes(8, "little") + text + body)
    if kind == "bytes":
        data[rng.randrange(rng.choice([8, len(data)]))] = rng.randrange(256)
        del data[rng.choice([len(data), rng.randrange(len(data))]) :]
    record["weights"].update(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
    if rng.random() < 0.1:
        mutate(record, rng)
    return data


def test_fuzzed_checkpoints_are_refused_cleanly_or_run(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    path, text = weights_file(tmp_path), (tmp_path / description.FILE).read_text()
    data, outcomes = path.read_bytes(), set()
    for seed in range(int(os.environ.get("QKERNELS_FUZZ_CASES", "400"))):
        record, model = json.loads(text), Tied()
        path.write_bytes(damage(record, data, random.Random(seed)))
        (tmp_path / description.FILE).write_text(json.dumps(record))
        before = snapshot(model)
        try:
            qk.load(model, tmp_path)
        except ValueError:
            assert snapshot(model) == before, seed
            outcomes.add("refused")
        else:
            assert model().shape == (12, 3, 3), seed
            outcomes.add("ran")
    assert outcomes == {"refused", "ran"}
