"""When a layer may go on using its swizzled scales. Here a plain copy of them, on a CPU, stands for those."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels import ops
from qkernels.nn import swizzled
from qkernels.testing.checks import assert_same_bits

FORMAT = qk.FORMATS["mxfp4"]
X = torch.randn(70, 64, generator=torch.Generator().manual_seed(0))


class Card:
    """Multiplies by the copy when it is given one, as a GPU does, so a stale one gives a wrong result."""

    def __init__(self):
        self.made, self.stream, self.capturing = [], 0, False

    def multiply(self, x, parts, *arguments):
        *arguments, kept = arguments
        scale = parts[1].clone() if kept is None else kept
        (out,) = torch.ops.qkernels._linear_swizzled(x, [parts[0], scale, *parts[2:]], *arguments, None)
        if kept is not None:
            return [out]
        self.made.append(weakref.ref(scale))
        return [out, scale]


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(ops, "linear_swizzled", card.multiply)
    monkeypatch.setattr(swizzled, "_stream_of", lambda x: card.stream)
    monkeypatch.setattr(swizzled, "_is_capturing", lambda x: card.capturing)
    return card


def new_layer(seed=1):
    w = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed)) * 4**seed
    return qk.nn.Linear.from_quantized(qk.quantize(w, FORMAT), input=FORMAT)


def check(layer):
    parts = layer.weight_data, layer.weight_scale
    assert_same_bits(swizzled.linear(X, parts, FORMAT, None, None, FORMAT, None, None, None), layer(X))


def test_the_operator_is_the_layers_product():
    linear, smooth = torch.nn.Linear(64, 8), torch.linspace(0.5, 2, 64)
    layer = qk.nn.Linear.from_float(linear, "nvfp4", "nvfp4", smooth=smooth, input_scale=0.01, rotate=16)
    format, parts = layer.weight_format, tuple(layer.weight.named_parts().values())
    with torch.no_grad():
        out = ops.linear_swizzled(
            X, parts, format.key, layer.bias, None, format.key, layer.input_scale, layer.smooth, 16, None
        )
        assert len(out) == 1
        assert_same_bits(out[0], layer(X))


@pytest.mark.parametrize("inference", [False, True])
def test_scales_are_swizzled_once(card, inference):
    layer = new_layer()
    with torch.inference_mode(inference):
        for _ in range(3):
            check(layer)
            layer.state_dict(), layer.weight.dequantize()
    assert len(card.made) == 1


def offload(layer, other):
    storage = layer.weight_scale.untyped_storage()
    size = storage.size()
    storage.resize_(0)
    storage.resize_(size)
    layer.weight_scale.copy_(other.weight_scale)


def keeping_the_mark(layer, other):
    """As torch._foreach_copy_ does on a GPU."""
    layer.weight_scale.copy_(other.weight_scale)
    torch._lazy_clone(layer.weight_scale)


WRITES = {
    "in_place": lambda layer, other: layer.weight_scale.copy_(other.weight_scale),
    "data": lambda layer, other: layer.weight_scale.data.copy_(other.weight_scale),
    "new_data": lambda layer, other: setattr(layer.weight_scale, "data", other.weight_scale),
    "new_buffer": lambda layer, other: setattr(layer, "weight_scale", other.weight_scale),
    "view": lambda layer, other: layer.weight.scale.view(torch.uint8)[3, 1:].add_(1),
    "storage": lambda layer, other: layer.weight_scale.untyped_storage().fill_(120),
    "load": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "assign": lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
    "offload": offload,
    "keeping_the_mark": keeping_the_mark,
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_is_followed(card, write):
    layer = new_layer()
    before = layer(X)
    check(layer)
    for seed in (2, 3):
        WRITES[write](layer, new_layer(seed))
        check(layer)
    assert not torch.equal(layer(X), before)


def test_an_address_that_was_taken_may_be_written_at_any_time(card):
    layer = new_layer()
    check(layer)
    outside = layer.weight_scale.view(torch.uint8).numpy()
    for _ in range(2):
        check(layer)
        outside += 1
    check(layer)


def test_memory_that_torch_does_not_own_is_never_trusted(card):
    layer = new_layer()
    scale = layer.weight_scale
    outside = scale.view(torch.uint8).numpy().copy()
    layer.weight_scale = torch.from_numpy(outside).view(scale.dtype)
    check(layer)
    outside += 1
    check(layer)


def test_layers_whose_scales_share_a_storage(card):
    layers = [new_layer(1), new_layer(2)]
    both = torch.stack([layer.weight_scale.view(torch.uint8) for layer in layers])
    for layer, scale in zip(layers, both, strict=True):
        layer.weight_scale = scale.view(layer.weight_scale.dtype)
    for layer in layers * 2:
        check(layer)
    assert len(card.made) == 2
    both.add_(1)
    for layer in layers:
        check(layer)


def test_a_copy_is_read_only_on_the_stream_that_made_it(card):
    layer = new_layer()
    for card.stream in (0, 0, 1, 1):
        check(layer)
    assert len(card.made) == 2


def test_the_copy_is_stored_nowhere_and_goes_with_the_scales(card):
    def saved(layer):
        file = io.BytesIO()
        torch.save(layer, file)
        return file.tell()

    layer = new_layer()
    size, names = saved(new_layer()), set(layer.state_dict())
    check(layer)
    assert set(layer.state_dict()) == names and card.made[0]() is not None
    assert saved(copy.deepcopy(layer)) == saved(layer) == size
    del layer
    gc.collect()
    assert card.made[0]() is None


def test_where_no_copy_is_kept(card):
    class Tracing(TorchDispatchMode):
        pass

    scale = new_layer().weight_scale
    assert swizzled.applies(X, FORMAT, scale)
    assert not swizzled.applies(X[:64], FORMAT, scale) and not swizzled.applies(X, qk.FORMATS["fp8"], scale)
    with torch.inference_mode():
        assert not swizzled.applies(X, FORMAT, scale.clone())
    with Tracing():
        assert not swizzled.applies(X, FORMAT, scale)
    card.capturing = True
    assert not swizzled.applies(X, FORMAT, scale)
