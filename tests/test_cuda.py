"""What only a real GPU can show: streams, graphs, 64-bit indices, several devices, and no memory left."""

import os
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
from qkernels.testing import cases
from qkernels.testing.checks import assert_same_bits, check_grouped, check_product

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

SLEEP_CYCLES = 50_000_000  # Tens of milliseconds: long enough for work on a wrong stream to run too early.


def randn(*shape, seed=0, dtype=torch.float32, device="cuda"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def product_with(format, x_format=None, rows=None, out_dtype=None):
    def on(device):
        w = qk.quantize(randn(512, 64, device=device), format)
        return lambda x: qk.linear(
            x[:rows] if x_format is None else qk.quantize(x, x_format), w, out_dtype=out_dtype
        )

    return on


def many_rows_with(format, dtype):
    def on(device):
        w, bias = qk.quantize(randn(64, 1024, device=device), format), randn(64, dtype=dtype, device=device)
        return lambda x: qk.linear(x.repeat(1, 16).to(dtype), w, bias)

    return on


def layer_with(format):
    def on(device):
        layer = qk.nn.Linear.from_quantized(qk.quantize(randn(512, 64, device=device), format), input=format)
        return lambda x: layer(x.bfloat16())

    return on


def grouped_with(format, x_format=None):
    def on(device):
        w = qk.quantize(randn(3, 40, 64, device=device), format, batched=True)
        offsets = torch.tensor([5, 5, 1000], dtype=torch.int32, device=device)
        return lambda x: qk.grouped_linear(
            x if x_format is None else qk.quantize(x, x_format), w, offsets, out_dtype=torch.bfloat16
        )

    return on


# Beside every operator, the paths that take several launches, scratch or a library at this size.
ROWS = 1024
WORK = {
    **CALLS,
    "two_passes": lambda device: lambda x: qk.quantize(x, "nvfp4"),
    "nan_check": lambda device: lambda x: qk.quantize(x, "int8_tensor", scale=0.05),
    "staged_rows": lambda device: lambda x: qk.rms_norm_quantize(x, None, "fp8_tensor"),
    "int8_product": product_with("int8", "int8"),
    "fp8_product": product_with("fp8", "fp8", out_dtype=torch.float16),
    "block_scaled_product": product_with("nvfp4", "nvfp4", out_dtype=torch.bfloat16),
    "decoded_product": product_with("mxfp4"),
    "gemv": product_with("mxfp4", rows=3),
    "int4_product": product_with("int4_zp", rows=3),
    "packed_weight": product_with(qk.Format("int3", (1, 32), "bf16")),
    "range_of_a_tensor": lambda device: (
        lambda x: qk.quantize(x, qk.Format("int8", (-1, -1), zero_point=True))
    ),
    "staged_rotation": lambda device: lambda x: qk.quantize(x, qk.Format("int4", (1, 7)), rotate=32),
    "grouped_int8": grouped_with("int8", "int8"),
    "grouped_decoded": grouped_with("int4_zp"),
    "cublas": many_rows_with("int4_zp", torch.float16),
    "cublas_sums": many_rows_with("nf4", torch.float32),
    "swizzled_scales": layer_with("nvfp4"),
}
each_work = pytest.mark.parametrize("name", WORK)


@pytest.fixture(autouse=True)
def isolated():
    with torch.no_grad():
        yield
    torch.cuda.empty_cache()


def assert_same(actual, expected):
    for a, b in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert_same_bits(a, b)


def need_free(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@each_work
def test_work_follows_the_current_stream(name):
    work, source = WORK[name]("cuda"), randn(ROWS, 64)
    expected, x = work(source.clone()), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        work(x)  # Fills the allocator's pool for this stream: cudaMalloc might wait for the sleep.
        torch.cuda._sleep(SLEEP_CYCLES)
        x.copy_(source)
        result = work(x)
    torch.cuda.synchronize()
    assert_same(result, expected)


@each_work
def test_a_graph_replays_on_new_values(name):
    """Capture also fails on any synchronisation with the host."""
    work, x, graph = WORK[name]("cuda"), randn(ROWS, 64), torch.cuda.CUDAGraph()
    work(x.clone())
    with torch.cuda.graph(graph):
        result = work(x)
    # The second is smaller, so a maximum left over from the first would show.
    for source in (randn(ROWS, 64, seed=1) * 3, randn(ROWS, 64, seed=2)):
        x.copy_(source)
        graph.replay()
        assert_same(result, work(source))


def test_a_graph_replays_on_new_offsets_and_ids():
    x, w = randn(40, 64), qk.quantize(randn(3, 24, 64), "int4_zp", batched=True)
    offsets, ids = torch.tensor([[10, 20, 30], [0, 1, 2]], dtype=torch.int32, device="cuda")
    table, graph = w[0], torch.cuda.CUDAGraph()

    def work():
        return qk.grouped_linear(x, w, offsets), qk.embedding(ids, table)

    work()
    with torch.cuda.graph(graph):
        result = work()
    offsets.copy_(torch.tensor([0, 33, 40]))
    ids.copy_(torch.tensor([23, 5, 5]))
    graph.replay()
    assert_same(result, work())


@pytest.mark.parametrize("case", cases.BAD_OFFSETS, ids=str)
def test_bad_offsets_give_nan(case):
    check_grouped(qk.grouped_linear(**case.inputs("cuda")), **case.inputs())


@pytest.mark.parametrize("case", cases.BAD_IDS, ids=str)
def test_bad_ids_give_rows_of_nan(case):
    assert_same_bits(qk.embedding(**case.inputs("cuda")), reference.embedding(**case.inputs()))


def test_no_library_kernel_is_switched_off():
    for case in cases.GPU_PRODUCTS:
        qk.linear(**case.inputs("cuda"))
    for case in cases.GPU_GROUPED:
        qk.grouped_linear(**case.inputs("cuda"))
    verdicts = qk.info()["checked_kernels"]["cuda:0"]
    assert set(verdicts.values()) == {"passed"} and {"cublas_bfloat", "cublas_half"} <= set(verdicts)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_a_layer_follows_its_scales(format):
    """On Blackwell it keeps a swizzled copy of them."""
    x = randn(ROWS, 64, dtype=torch.bfloat16)
    w, other = (qk.quantize(randn(512, 64, seed=seed) * 4**seed, format) for seed in (1, 2))
    layer = qk.nn.Linear.from_quantized(w, input=format)
    for _ in range(2):
        assert_same_bits(layer(x), qk.linear(qk.quantize(x, format), w, out_dtype=x.dtype))
    torch._foreach_copy_([layer.weight_scale], [other.scale])
    assert_same_bits(layer(x), qk.linear(qk.quantize(x, format), w, out_dtype=x.dtype))
    layer.weight_scale.data.view(torch.uint8).sub_(1)
    assert_same_bits(layer(x), qk.linear(qk.quantize(x, format), w, out_dtype=x.dtype))


def test_the_first_call_may_be_inside_a_capture():
    script = """
import torch, qkernels as qk
x, graph = torch.randn(256, 256).cuda(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    q = qk.quantize(x, "int8")
    out = qk.linear(q, q)
graph.replay()
assert not qk.info()["checked_kernels"]
q = qk.reference.quantize(x.cpu(), "int8")
assert torch.equal(out.cpu(), qk.reference.linear(q, q))
"""
    path = os.pathsep.join([str(Path(qk.__file__).parents[1]), *sys.path])
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": path})


@each_work
def test_host_threads_with_a_stream_each(name):
    work, sources = WORK[name]("cuda"), [randn(ROWS, 64, seed=seed) for seed in range(8)]
    expected = [work(source.clone()) for source in sources]
    torch.cuda.synchronize()

    def on_own_stream(source):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return work(source)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(on_own_stream, sources))
    torch.cuda.synchronize()
    assert_same(results, expected)


@two_gpus
@each_work
def test_a_device_that_is_not_the_current_one(name):
    expected = WORK[name]("cuda:0")(randn(ROWS, 64, device="cuda:0"))
    with torch.cuda.device(0):
        result = WORK[name]("cuda:1")(randn(ROWS, 64, device="cuda:1"))
        assert torch.cuda.current_device() == 0
    assert {str(tensor.device) for tensor in pytree.tree_leaves(result)} == {"cuda:1"}
    if torch.cuda.get_device_name(0) == torch.cuda.get_device_name(1):  # Else products may differ in bits.
        assert_same(result, expected)


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=two_gpus)])
def test_mixed_devices_are_both_named(other):
    x, elsewhere = randn(4, 64, device="cuda:0"), randn(4, 64, device=other)
    ends = torch.ones(1, dtype=torch.int32, device=other)
    calls = [
        lambda: qk.linear(x, qk.quantize(elsewhere, "int8")),
        lambda: qk.linear(elsewhere, qk.quantize(x, "int8")),
        lambda: qk.quantize(x, "int8", smooth=elsewhere[0]),
        lambda: qk.quantize(x, "int8", scale=elsewhere[:, 0]),
        lambda: qk.fake_quantize(x, "int8", out=elsewhere),
        lambda: qk.rms_norm_quantize(x, None, "int8", residual=elsewhere),
        lambda: qk.glu_quantize(x, elsewhere, "int8"),
        lambda: qk.quantize(x, "int4_zp", scale=x[:, :1], zero_point=elsewhere[:, :1].to(torch.int8)),
        lambda: qk.embedding(ends, qk.quantize(x, "int8")),
        lambda: qk.grouped_linear(x, qk.quantize(x[None], "int8", batched=True), ends),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"cuda:0.*{other}|{other}.*cuda:0"):
            call()


def test_out_of_memory_is_torchs_error_and_leaves_the_device_usable():
    x = randn(1, 64)
    tall = qk.quantize(x.expand(2**20, 64), "int8")
    for call in (lambda: qk.quantize(x.expand(2**34, 64), "int8"), lambda: qk.linear(tall, tall)):
        with pytest.raises(torch.OutOfMemoryError, match="cuda:0"):
            call()
    assert_same_bits(qk.quantize(x, "int8"), reference.quantize(x.cpu(), "int8"))


# ---- Past 2^31 elements. The tensor repeats one band of rows, so every band of a result must be the first's.

BAND, LIMIT = 384, 2**31  # Not a power of two, or an index that wrapped would land on equal values.


def banded(cols):
    band = randn(BAND, cols, dtype=torch.bfloat16, device="cpu")
    return band, band.cuda().repeat(LIMIT // band.numel() + 2, 1)


def assert_bands(tensor, first):
    bands = tensor.reshape(-1).view(torch.uint8).view(-1, first.numel() * first.element_size())
    assert_same_bits(bands[0].view(first.dtype).view(first.shape), first)
    assert torch.equal(bands[1:], bands[:-1])


@pytest.mark.parametrize(
    ("format", "cols"),
    [
        ("mxfp8", 4096),
        ("nvfp4", 4096),
        ("int8", 4096),
        ("fp8_block", 4096),
        ("int4_zp", 4096),
        ("mxfp6", 4099),
    ],
)
def test_casts_past_2_to_the_31(format, cols):
    need_free(16)
    band, x = banded(cols)
    q, expected = qk.quantize(x, format), reference.quantize(band, format)
    for part, first in zip(q.parts, expected.parts, strict=True):
        assert_bands(part, first)
    assert_bands(q.dequantize(), reference.dequantize(expected))
    assert_bands(qk.fake_quantize(x, format, out=x), reference.dequantize(expected))


def test_rotations_past_2_to_the_31():
    need_free(12)
    band, x = banded(4096)
    assert_bands(qk.hadamard(x, 128), reference.hadamard(band, 128))
    assert_bands(qk.quantize(x, "int8", rotate=32).data, reference.quantize(band, "int8", rotate=32).data)


def test_an_embedding_past_2_to_the_31():
    need_free(16)
    band, x = banded(4096)
    out = qk.embedding(torch.arange(len(x), device="cuda").roll(BAND), qk.quantize(x, "int8"))
    assert_bands(out, reference.fake_quantize(band, "int8"))


def test_experts_past_2_to_the_31():
    need_free(12)
    band, tall = banded(4096)
    w, x = qk.quantize(tall.view(-1, BAND, 4096), "int8", batched=True), band[:3]
    offsets = torch.zeros(w.shape[0], dtype=torch.int32)
    offsets[-1] = len(x)
    check_product(
        qk.grouped_linear(x.cuda(), w, offsets.cuda()), x, reference.quantize(band, "int8"), tensor_cores=True
    )


def test_fused_rows_past_2_to_the_31():
    need_free(12)
    band, x = banded(4096)
    q, first = (qk.rms_norm_quantize(rows, None, "int8") for rows in (x, band.cuda()))
    assert_bands(q.data, first.data)
    assert_bands(q.scale, first.scale)


@pytest.mark.parametrize("format", ["int8", "fp8", "int4", "int4_zp"])
def test_products_past_2_to_the_31(format):
    need_free(16)
    band, tall = banded(4096)
    tall, band = qk.quantize(tall, format), reference.quantize(band, format)
    for rows in (4, 136):
        short = reference.quantize(randn(rows, 4096, seed=1, dtype=torch.bfloat16, device="cpu"), format)
        as_x, as_w = qk.linear(tall, short.to("cuda")), qk.linear(short.to("cuda"), tall)
        for part in (slice(None, BAND), slice(-BAND, None)):
            check_product(as_x[part], band, short, tensor_cores=True)
            check_product(as_w[:, part], short, band, tensor_cores=True)


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_an_output_past_2_to_the_31(format):
    need_free(8)
    band = randn(BAND, 64, dtype=torch.bfloat16, device="cpu")
    q, expected = qk.quantize(band.cuda().repeat(122, 1), format), reference.quantize(band, format)
    out = qk.linear(q, q)
    assert out.numel() > LIMIT
    for corner in (out[:BAND, :BAND], out[-BAND:, -BAND:]):
        check_product(corner, expected, expected, tensor_cores=True)
