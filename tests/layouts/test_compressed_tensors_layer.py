"""One layer in compressed-tensors' layout, against that library's packing and as a round trip."""

from dataclasses import replace

import pytest
import torch

import qkernels as qk
from qkernels.io.layouts import compressed_tensors as ct
from qkernels.io.layouts.layout import Source
from qkernels.io.layouts.words import from_words, to_words

FORMATS = [
    *qk.FORMATS.values(),
    *(qk.Format(f"int{bits}", (1, 32), "bf16", zero_point=True) for bits in range(2, 9)),
    qk.Format("int8", (-1, -1), zero_point=True),
    qk.Format("int4", zero_point=True),
]


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("cols", [1, 11, 32, 75])
def test_words_are_those_of_compressed_tensors(bits, cols):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    half = 2 ** (bits - 1)
    codes = torch.randint(-half, half, (5, cols), dtype=torch.int8, generator=torch.manual_seed(0))
    words = helpers.pack_to_int32(codes, bits)
    assert torch.equal(to_words(codes, bits), words)
    assert torch.equal(from_words(words, bits, cols), codes)


@pytest.mark.parametrize(
    ("storage", "format"), [(s, f) for s in ct.STORAGE for f in FORMATS if ct.holds(s, f)], ids=str
)
def test_a_layer_reads_back_as_written(storage, format):
    weight = qk.quantize(torch.randn(137, 160, generator=torch.manual_seed(0)) + 0.5, format)
    tensors = {f"layer.{name}": t for name, t in ct.write_layer(storage, weight).items()}
    source = Source.of(tensors, "layer")
    read = ct.read_layer(storage, ct.from_arguments(ct.to_arguments(format)), source, (137, 160)).weight
    assert read.format == replace(format, scale_rule="floor") and source.used == set(source.headers)
    assert torch.equal(read.codes(), weight.codes())
    # An NVFP4 tensor scale is stored as its reciprocal.
    torch.testing.assert_close(read.dequantize(), weight.dequantize(), atol=0, rtol=3e-7)


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_words_with_unused_bits_are_read_as_version_0_13_wrote_them(bits):
    weight = qk.quantize(torch.randn(4, 320, generator=torch.manual_seed(0)), qk.Format(f"int{bits}"))
    fields = (weight.codes().long() + 2 ** (bits - 1)).split(32 // bits, 1)
    words = torch.stack([(run << bits * torch.arange(run.shape[1])).sum(1) for run in fields], 1)
    source = Source.of({"a.weight_packed": words.int(), "a.weight_scale": weight.scale}, "a")
    assert torch.equal(
        ct.read_layer("pack-quantized", weight.format, source, (4, 320)).weight.data, weight.data
    )
