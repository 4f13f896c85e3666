"""Wrong raw calls, threads, forks and long runs."""

import ctypes
import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from calls import CALLS
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels import reference
from qkernels.testing.cases import CastCase, ProductCase, on_threads
from qkernels.testing.checks import assert_same_bits

TESTS = Path(__file__).parent

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks, or reads /proc")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(("seed", "rounds"), [(0, 100), pytest.param(1, 3000, marks=pytest.mark.slow)])
def test_no_raw_call_or_qtensor_crashes(seed, rounds):
    status, output = python(TESTS / "misuse.py", str(seed), str(rounds))
    assert status == 0, output[-3000:]
    assert min(map(int, re.search(r"(\d+) accepted, (\d+) refused", output).groups())) > 1000


@pytest.mark.slow
def test_reading_past_a_guarded_tensor_would_crash():
    program = f"""
import sys; sys.path.insert(0, {str(TESTS)!r})
import ctypes, misuse, torch
x = misuse.guarded((5,), torch.float32)
print(len(ctypes.string_at(x.data_ptr(), 20)), flush=True)
ctypes.string_at(x.data_ptr(), 21)
"""
    status, output = python("-c", program)
    assert status < 0 and output.startswith("20")


def test_python_threads(device):
    casts = [CastCase(name, (70, 520)).inputs() for name in ("int8_tensor", "mxfp4", "nvfp4", "nf4")]
    product = ProductCase("int8", "int8", (40, 200, 520), bias=True)
    work = [(qk.quantize, {**c, "x": c["x"].to(device)}, reference.quantize(**c)) for c in casts]
    work.append((qk.linear, product.inputs(device), reference.linear(**product.inputs())))

    def run(index):
        function, inputs, expected = work[index % len(work)]
        with pytest.raises(ValueError, match=rf"\({index + 2},\)"):  # Each thread gets its own error.
            qk.quantize(torch.ones(1, 4, device=device), "int8", scale=torch.ones(index + 2, device=device))
        assert_same_bits(function(**inputs), expected)

    with ThreadPoolExecutor(6) as pool:
        assert len(on_threads(lambda: list(pool.map(run, range(120))))()) == 120


class Quantizing(torch.utils.data.Dataset):
    def __init__(self):
        self.weight = qk.quantize(CastCase("int8", (64, 1024)).inputs()["x"], "int8")

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = qk.quantize(CastCase("int8", (100 + index, 1024)).inputs()["x"], "int8")
        return x, qk.linear(x, self.weight)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_data_loader_workers():
    dataset = Quantizing()
    # This starts torch's threads before the fork.
    expected = [on_threads(dataset.__getitem__)(index) for index in range(len(dataset))]
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="fork", timeout=300
    )
    for actual, wanted in zip(loader, expected, strict=True):
        assert_same_bits(actual[0], wanted[0])
        assert_same_bits(actual[1], wanted[1])


def test_flushing_subnormals_in_torch_changes_no_bit(device):
    inputs = CastCase("mxfp8", (3, 160), values="subnormal").inputs()
    x, expected = inputs["x"].to(device), reference.fake_quantize(**inputs)
    torch.set_flush_denormal(True)
    try:
        actual = qk.fake_quantize(x, "mxfp8")
        assert torch.tensor(1e-30) * 1e-10 == 0  # And the setting is still in force afterwards.
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, expected)


def heap_bytes():
    """What malloc has handed out. The size of the process would hide a small leak in free memory."""
    fields = ctypes.c_size_t * 10
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo.restype = type("MallInfo", (ctypes.Structure,), {"_fields_": [("fields", fields)]})
    info = mallinfo().fields
    return info[4] + info[7]  # Mapped blocks, and those in the heap.


@linux_only
def test_a_hundred_thousand_calls_leak_nothing():
    x, functions = torch.randn(2, 64), [make("cpu") for make in CALLS.values()]

    def refused(x):
        with pytest.raises(ValueError):
            qk.quantize(x.t(), "int8", smooth=x)

    def run(rounds):
        for function in [*functions, refused]:
            for _ in range(rounds):
                function(x.clone())
        gc.collect()
        return heap_bytes(), sys.getallocatedblocks()

    before, after = run(100), run(max(2048, 100_000 // len(functions)))
    # The smallest allocation leaked by one function would be 64 kB, and one object 2,000 blocks.
    assert after[0] - before[0] < 2**15
    assert after[1] - before[1] < 1000


@pytest.mark.parametrize("name", CALLS)
def test_no_call_keeps_its_input_or_result(name):
    function, x = CALLS[name]("cpu"), torch.randn(2, 64)
    with torch.no_grad():
        results = pytree.tree_leaves(function(x))
    references = [torch._C._WeakTensorRef(tensor) for tensor in (x, *results)]
    del x, results
    assert all(weak.expired() for weak in references)
