"""nn.Linear with a permutation of its input, which GPTQ's activation order needs."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import qkernels as qk
from qkernels.nn import Linear
from qkernels.testing.checks import assert_same_bits

from .tiny import randn

ORDER = torch.randperm(64, generator=torch.Generator().manual_seed(0))
OPTIONS = {"plain": {}, "everything": {"input": "int8", "smooth": randn(64).abs() + 0.5, "rotate": 8}}


def layers(**options):
    q, bias = qk.quantize(randn(9, 64), "int4_group"), randn(9)
    return [Linear.from_quantized(q, bias, **options, permutation=order) for order in (ORDER, None)]


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_input_is_gathered_first(options, device):
    (layer, plain), x = [m.to(device) for m in layers(**options)], randn(2, 3, 64).to(device).requires_grad_()
    expected = plain(x[..., ORDER])
    with torch.no_grad():
        assert_same_bits(layer(x), expected)
    assert_same_bits(F.linear(x, layer.weight, layer.bias), expected)
    assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (layer(x), expected)))
    ids = torch.arange(9, device=device)
    assert_same_bits(F.embedding(ids, layer.weight)[:, ORDER], F.embedding(ids, plain.weight))


def test_it_survives_storage_casts_and_export():
    layer, x = layers()[0], randn(3, 64)
    empty = Linear(64, 9, weight="int4_group", permute=True)
    empty.load_state_dict(layer.state_dict())
    file = io.BytesIO()
    torch.save(layer.weight, file)
    weight = torch.load(io.BytesIO(file.getvalue()))
    exported = torch.export.export(layer, (x,)).module()
    for other in (
        empty,
        pickle.loads(pickle.dumps(layer)),
        exported,
        lambda x: F.linear(x, weight, layer.bias),
    ):
        assert_same_bits(other(x), layer(x))
    assert layer.type(torch.float16).permutation.dtype == torch.int32


def test_codes_never_part_from_their_order():
    layer, plain = layers()
    for source, target, word in ((layer, plain, "given"), (plain, layer, "missing")):
        with pytest.raises(RuntimeError, match=f"permutation is {word}"):
            target.load_state_dict(source.state_dict(), strict=False)
    with pytest.raises(ValueError, match="pass that layer's permutation"):
        Linear.from_quantized(layer.weight)


def test_bad_permutations_and_inputs_are_refused():
    layer, plain = layers()
    for bad in (ORDER[:-1], ORDER.clamp(min=1), ORDER + 1):
        with pytest.raises(ValueError, match="each of 0 to 63 once"):
            Linear.from_quantized(plain.weight, permutation=bad)
    with pytest.raises(TypeError, match="int32 or int64"):
        Linear.from_quantized(plain.weight, permutation=ORDER.float())
    with pytest.raises(ValueError, match="must end in 64"):
        layer(randn(2, 65))
