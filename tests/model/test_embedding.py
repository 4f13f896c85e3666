"""The quantized table, and a head that shares its codes."""

import copy
import pickle

import pytest
import torch
from torch import nn

import qkernels as qk

from .tiny import randn, tokens, transformer


def table(**options):
    return nn.Embedding.from_pretrained(randn(256, 40), **options)


@pytest.mark.parametrize("format", ["int8", "fp8_block", "nvfp4", "int4_zp"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lookup_gives_the_dequantized_rows(format, dtype):
    layer = qk.nn.Embedding.from_float(table(padding_idx=3), format).to(dtype)
    expected = qk.quantize(randn(256, 40), format).dequantize(dtype)[tokens()]
    empty = qk.nn.Embedding(256, 40, weight=format, dtype=dtype)
    empty.load_state_dict(layer.state_dict())
    for other in (layer, empty, torch.compile(layer, backend="eager", fullgraph=True)):
        assert torch.equal(other(tokens()), expected)
    assert layer.padding_idx == 3
    with pytest.raises(TypeError, match=r"ids is torch\.float32"):
        layer(randn(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scaled_table_keeps_its_scale(dtype):
    module = transformer("gemma3", hidden_size=40).to(dtype).get_input_embeddings()
    layer = qk.nn.Embedding.from_float(module, "int8")
    module.weight.data = layer.weight.dequantize()
    assert torch.equal(pickle.loads(pickle.dumps(layer))(tokens()), module(tokens()))


def test_a_table_that_does_more_is_refused():
    class Shifted(nn.Embedding):
        embed_scale = 2.0

        def forward(self, ids):
            return super().forward(ids) + self.embed_scale

    for module, reason in ((Shifted(4, 4), "forward of its own"), (table(max_norm=1.0), "max_norm")):
        with pytest.raises(ValueError, match=reason):
            qk.nn.Embedding.from_float(module, "int8")


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4"])
@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.half(), lambda m: m.to("meta")],
)
def test_shared_codes_stay_shared(format, change):
    layer = qk.nn.Embedding.from_float(table(), format)
    model = change(nn.Sequential(layer, qk.nn.Linear.from_quantized(layer.weight, input="int8")))
    assert len(list(model.buffers())) == len(layer.weight.parts)


def test_setting_a_weight_ties_only_codes_that_mean_the_same():
    layer, head = qk.nn.Embedding.from_float(table(), "int8"), qk.nn.Linear(40, 256)
    head.weight = layer.weight
    assert head.weight_data is layer.weight_data
    for other in (qk.nn.Linear(40, 256, weight="fp8"), qk.nn.Linear(40, 256, rotate=8)):
        with pytest.raises(TypeError, match="read-only"):
            other.weight = layer.weight
        with pytest.raises(TypeError, match="read-only"):
            layer.weight = other.weight
