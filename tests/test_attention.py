"""Attention against the reference."""

import itertools

import pytest
import torch

import qkernels as qk
from qkernels import reference
from qkernels.testing.cases import on_threads


@pytest.mark.parametrize("format", [None, "int8", "fp8", "int4_group", "int4_zp", "nvfp4", "int8_tensor"])
@pytest.mark.parametrize("queries", [1, 3, 50])
def test_attention(format, queries, device):
    torch.manual_seed(0)
    shapes = [(6, 2, 64, 64, 300), (2, 2, 20, 37, 40), (7, 1, 32, 16, 129), (4, 1, 96, 8, 1), (1, 1, 8, 8, 0)]
    for (heads, kv_heads, dim, value_dim, keys), kind in itertools.product(
        shapes, ["", "causal", "bool", "float"]
    ):
        q = torch.randn(2, queries, heads, dim).transpose(1, 2)
        k, v = torch.randn(2, kv_heads, keys, dim), torch.randn(2, kv_heads, keys, value_dim)
        if format:
            k, v = qk.quantize(k, format), qk.quantize(v, format)
        mask = {"bool": torch.rand(2, 1, queries, keys) < 0.5, "float": torch.randn(heads, 1, keys)}.get(kind)
        options = {"mask": mask, "causal": kind == "causal"}
        out = on_threads(qk.attention)(q, k, v, **options)
        torch.testing.assert_close(out, reference.attention(q, k, v, **options), rtol=1e-5, atol=1e-5)
