"""Checkpoints while the files are shared, change or fail, and tensors that are not what their memory says."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import qkernels as qk
from qkernels.io import checkpoint, description, files
from qkernels.testing.checks import assert_same_bits

from .tiny import mlp, quantized_mlp, randn, snapshot


def output(model):
    return model(randn(5, 40)).tolist()


def holding(tensor):
    model = nn.Module()
    model.register_buffer("held", tensor)
    return model


def once_before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, patched)


def test_a_save_does_not_delete_the_weights_of_one_that_overtakes_it(tmp_path, monkeypatch):
    a, b = quantized_mlp(weight="int8"), quantized_mlp(weight="nf4")
    qk.save(a, tmp_path)
    second, unlink = threading.Thread(target=qk.save, args=(a, tmp_path)), Path.unlink

    def overtaken(path, **options):
        if path.suffix == ".safetensors" and second.ident is None:
            second.start()
            second.join(0.5)  # It cannot finish if it has to wait its turn.
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", overtaken)
    qk.save(b, tmp_path)
    second.join()
    assert output(qk.load(mlp(), tmp_path)) == output(a) and len(list(tmp_path.iterdir())) == 2


def test_writers_take_turns_though_each_deletes_the_lock(tmp_path):
    def write(_):
        with files.locked(tmp_path):
            (tmp_path / "mine").touch(exist_ok=False)
            os.sched_yield()
            (tmp_path / "mine").unlink()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(200)))
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_no_weights_behind(tmp_path, monkeypatch):
    qk.save(quantized_mlp(weight="int8"), tmp_path)
    before, replace = set(tmp_path.iterdir()), os.replace

    def interrupted(source, destination):
        if destination.name == description.FILE:
            raise KeyboardInterrupt
        replace(source, destination)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qk.save(quantized_mlp(weight="nf4"), tmp_path)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("owner", "step"), [(description.Contents, "parse"), (checkpoint, "_sources")])
def test_a_load_during_a_save_gets_a_whole_model(owner, step, tmp_path, monkeypatch):
    old, new = quantized_mlp(weight="int8"), quantized_mlp(weight="nf4")
    qk.save(old, tmp_path)
    once_before(monkeypatch, owner, step, lambda: qk.save(new, tmp_path))
    assert output(qk.load(mlp(), tmp_path)) == output(new if step == "parse" else old)


@pytest.mark.parametrize(
    "change", [lambda data: b"", lambda data: data[:-4] + b"else"], ids=["cut", "altered"]
)
def test_weights_that_change_during_a_load_are_refused(change, tmp_path, monkeypatch):
    qk.save(holding(randn(100_000)), tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    once_before(monkeypatch, checkpoint, "_check_dtype", lambda: path.write_bytes(change(path.read_bytes())))
    model = holding(torch.zeros(100_000))
    before = snapshot(model)
    with pytest.raises(ValueError, match="damaged"):
        qk.load(model, tmp_path)
    assert snapshot(model) == before


def test_a_load_needs_no_right_to_write_and_says_when_it_may_not_read():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, another user can reach it.
        folder, model = Path(name), quantized_mlp(weight="int8")
        qk.save(model, folder)
        qk.load(mlp(), folder)  # Imports what it needs, while it may.
        (path,) = folder.glob("*.safetensors")
        try:
            for file in folder.iterdir():
                file.chmod(0o444)
                os.chown(file, user or 65534, -1)
            folder.chmod(0o555)
            os.seteuid(user or 65534)  # Root may read anything.
            assert output(qk.load(mlp(), folder)) == output(model)
            path.chmod(0)
            with pytest.raises(PermissionError, match=path.name):
                qk.load(mlp(), folder)
        finally:
            os.seteuid(user)


@pytest.mark.parametrize("write", [qk.save, qk.export_compressed_tensors])
def test_a_write_that_runs_out_of_room_is_an_oserror(write, tmp_path):
    model, limits = quantized_mlp(weight="int8"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            write(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_load_needs_about_the_checkpoints_size(tmp_path):
    size = 2**26
    qk.save(holding(torch.ones(size, dtype=torch.uint8)), tmp_path)
    script = f"""
import re, torch, tqdm.auto, qkernels as qk
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
model = torch.nn.Module()
model.register_buffer("held", torch.empty({size}, dtype=torch.uint8, device="meta"))
before = peak()
qk.load(model, {str(tmp_path)!r})
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1.4 * size


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag], ids=["conjugate", "negation"])
def test_a_lazy_view_is_saved_as_its_values(view, tmp_path):
    held = view(torch.tensor([1 + 2j]))
    qk.save(holding(held), tmp_path)
    assert qk.load(holding(torch.zeros(1, dtype=held.dtype)), tmp_path).held.tolist() == held.tolist()


@pytest.mark.parametrize("dtype", files.DTYPES.values(), ids=files.DTYPES)
def test_every_dtype_round_trips(dtype, tmp_path):
    held = (torch.arange(48, dtype=torch.uint8) % 2).reshape(3, 16).view(dtype)
    qk.save(holding(held), tmp_path)
    loaded = qk.load(holding(torch.empty_like(held)), tmp_path).held
    assert loaded.dtype == dtype and torch.equal(loaded.view(torch.uint8), held.view(torch.uint8))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(2, dtype=torch.complex128),
        lambda: torch.eye(2).to_sparse(),
        nn.parameter.UninitializedBuffer,
    ],
)
def test_a_tensor_that_cannot_be_written_is_named(make, tmp_path):
    with pytest.raises(ValueError, match="'held' is"):
        qk.save(holding(make()), tmp_path)


@pytest.mark.parametrize("write", [qk.save, qk.export_compressed_tensors])
@pytest.mark.parametrize("wrap", [lambda q: q, lambda q: {"tables": [q]}])
def test_a_bare_qtensor_is_refused(wrap, write, tmp_path):
    model = quantized_mlp(weight="int8")
    model[1].table = wrap(qk.quantize(randn(4, 32), "mxfp4"))
    with pytest.raises(ValueError, match=r"'table' of module '1'.*from_quantized"):
        write(model, tmp_path)


def test_a_qtensor_in_a_layer_goes_along(tmp_path):
    q, other = (qk.quantize(randn(4, 32, seed=seed), "nvfp4") for seed in (1, 2))
    qk.save(nn.Sequential(qk.nn.Linear.from_quantized(q)), tmp_path)
    assert_same_bits(qk.load(nn.Sequential(qk.nn.Linear.from_quantized(other)), tmp_path)[0].weight, q)
