"""A quantized layer in a float one's place keeps what that one had, and refuses what it cannot do."""

import abc
import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

import qkernels as qk
from qkernels.nn import linear
from qkernels.testing.checks import assert_same_bits

from .tiny import mlp, quantized_mlp, randn, relative_error, run, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_what_save_pretrained_wrote_is_a_state_dict_too(kind, tmp_path):
    model, other = (transformer(kind, seed, tie_word_embeddings=False) for seed in (0, 1))
    qk.quantize_model(model, "int8")
    qk.quantize_model(other, "int8")
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(run(other), run(model))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.copy_(randn(33, 40)),
        lambda layer: layer.weight.data[0].mul_(2),
        lambda layer: layer.weight.data.detach().add_(1),
        lambda layer: layer.weight.data.__setitem__(0, 0.5),
        lambda layer: torch.neg(layer.weight_data, out=layer.weight.data),
        lambda layer: setattr(layer.weight, "data", randn(33, 40)),
        lambda layer: setattr(layer, "weight", nn.Parameter(randn(33, 40))),
    ],
)
def test_a_write_to_a_weight_is_refused(write):
    layer = quantized_mlp(weight="int8")[0]
    expected = layer(randn(5, 40))
    with pytest.raises(TypeError, match="read-only"):
        write(layer)
    assert torch.equal(layer(randn(5, 40)), expected)


def test_the_codes_can_still_be_read_and_stored():
    layer, file = quantized_mlp(weight="int8")[0], io.BytesIO()
    torch.save(layer.weight.data, file)
    file.seek(0)
    for codes in (torch.load(file), copy.deepcopy(layer.weight.data), layer.weight.data.clone()):
        assert type(codes) is torch.Tensor and torch.equal(codes, layer.weight_data)
    rebuilt = qk.QTensor(layer.weight.data, layer.weight.scale, "int8")
    assert torch.equal(qk.linear(randn(5, 40), rebuilt, layer.bias), layer(randn(5, 40)))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_codes_are_not_copied_into_a_float_weight(format):
    model = transformer("llama", tie_word_embeddings=False)
    qk.quantize_model(model, format, skip=())
    codes = model.lm_head.weight.data
    assert torch.equal(torch.empty_like(codes).copy_(codes).float(), codes.float())
    with pytest.raises(TypeError, match="as if they were its weight"):
        torch.empty(codes.shape).copy_(codes)
    with pytest.raises(TypeError, match="as if they were its weight"):
        model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)


def test_the_codes_serve_as_any_other_tensor():
    layer, holder = quantized_mlp(weight="int8")[0], nn.Module()
    codes, plain = layer.weight.data, layer.weight_data
    assert (repr(codes), f"{codes[0, 0]:4}") == (repr(plain), f"{plain[0, 0]:4}")
    holder.codes = nn.Parameter(codes, requires_grad=False)
    assert torch.equal(pickle.loads(pickle.dumps(holder.requires_grad_(False).state_dict()))["codes"], plain)
    assert isinstance(copy.deepcopy(holder).codes, nn.Parameter)
    assert torch.compile(lambda t: t.float().sum(), backend="eager", fullgraph=True)(codes) == plain.sum()


@pytest.mark.parametrize("options", [{"smooth": torch.linspace(0.5, 2, 40)}, {"rotate": 8}])
def test_another_layers_weight_needs_its_smoothing_and_rotation(options):
    layer = qk.nn.Linear.from_float(mlp()[0], "int8", **options)
    with pytest.raises(ValueError, match="pass that layer's smooth and rotate"):
        qk.nn.Linear.from_quantized(layer.weight, layer.bias)
    rebuilt = qk.nn.Linear.from_quantized(layer.weight, layer.bias, **options)
    assert torch.equal(rebuilt(randn(5, 40)), layer(randn(5, 40)))


def test_a_layer_with_an_abstract_base_can_be_copied():
    class Concrete(nn.Linear, abc.ABC):
        pass

    layer = qk.nn.Linear.from_float(Concrete(40, 33), "int8")
    assert torch.equal(copy.deepcopy(layer)(randn(5, 40)), layer(randn(5, 40)))


@pytest.mark.parametrize(
    "change", [lambda y: 2 * y, torch.relu, lambda y: y.clamp(-9, 9), lambda y: (y, None)]
)
def test_a_forward_that_does_more_is_refused(change):
    class Changed(nn.Linear):
        def forward(self, x):
            return change(super().forward(x))

    with pytest.raises(ValueError, match="Changed has a forward of its own"):
        qk.nn.Linear.from_float(Changed(40, 33), "int8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_forward_that_only_spells_out_the_product_is_not(dtype):
    class Spelled(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    torch.manual_seed(0)
    module, x = Spelled(40, 33, dtype=dtype), randn(5, 40).to(dtype)
    assert relative_error(qk.nn.Linear.from_float(module, "int8")(x), module(x)) < 0.02


def test_from_float_keeps_hooks_but_not_those_that_compute_the_weight():
    module, x = prune.l1_unstructured(mlp()[0], "weight", 0.5), randn(5, 40)
    handle = module.register_forward_hook(lambda module, args, y: 2 * y)
    layer = qk.nn.Linear.from_float(module, "int8")
    assert relative_error(layer(x), module(x)) < 0.02 and "weight_orig" not in layer.state_dict()
    handle.remove()
    assert relative_error(layer(x), module(x)) < 0.02


class Rich(nn.Linear):
    offset = 3

    def __init__(self, seed):
        super().__init__(40, 8)
        self.register_buffer("mask", randn(8, seed=seed))
        self.gain, self.norm, self.power = nn.Parameter(randn(8, seed=seed + 1)), nn.LayerNorm(8), 2
        self.register_forward_hook(lambda module, args, y: module.finish(y))

    def finish(self, y):
        return self.norm(y) * self.mask * self.gain**self.power + self.offset


@pytest.mark.parametrize("simulate", [False, True])
def test_what_a_layer_holds_goes_along(simulate, tmp_path):
    model, x = nn.Sequential(Rich(seed=1)), randn(5, 40)
    expected = model(x)
    assert qk.quantize_model(model, "int8", simulate=simulate).layers[0].error < 0.02
    assert 0 < relative_error(qk.freeze(model)(x), expected) < 0.02
    qk.save(model.half(), tmp_path)
    loaded = qk.load(nn.Sequential(Rich(seed=5)), tmp_path)
    assert loaded[0].mask.dtype == torch.float16 and torch.equal(loaded(x.half()), model(x.half()))
    qk.export_compressed_tensors(model, tmp_path / "export")
    assert b"0.mask" in (tmp_path / "export" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_checkpoint_that_dropped_a_layers_extras_still_opens(where, tmp_path):
    model, fresh = quantized_mlp(weight="int8"), mlp()
    qk.save(model, tmp_path)
    fresh[0].register_buffer("count", torch.ones(1))
    assert torch.equal(qk.load(fresh.to(where), tmp_path).cpu()(randn(5, 40)), model(randn(5, 40)))


def test_a_layer_is_skipped_if_something_of_it_cannot_go_along():
    class Sized(nn.Linear):
        size = property(lambda self: self.weight.numel())

    model = mlp().append(Sized(8, 8))
    model[0].register_buffer("smooth", torch.ones(40))
    skipped = qk.quantize_model(model, "int8").skipped
    assert "'smooth'" in skipped["0"] and "'size'" in skipped["3"]


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "nvfp4", "int4_zp"])
def test_a_model_pickles(format):
    model = quantized_mlp(weight=format)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same_bits(other[0].weight, model[0].weight)
        assert torch.equal(other(randn(5, 40)), model(randn(5, 40)))


@pytest.mark.parametrize(
    ("error", "raised"), [(MemoryError, torch.OutOfMemoryError), (RuntimeError, RuntimeError)]
)
def test_a_kernel_that_fails_is_not_run_again(error, raised, monkeypatch):
    def failing(*args):
        raise error("the kernel's")

    layer = quantized_mlp(weight="int8")[0]
    monkeypatch.setattr(linear, "_dispatch_call_boxed", failing)
    with torch.no_grad(), pytest.raises(raised, match="the kernel's"):
        layer(randn(5, 40))


def test_a_state_dict_that_dropped_a_layers_extras_still_loads_strictly():
    def quantized(gain):
        layer = torch.nn.Linear(32, 4)
        layer.register_buffer("gain", torch.tensor(gain))
        layer.norm = torch.nn.LayerNorm(4)
        return qk.nn.Linear.from_float(layer, "int8")

    saved, layer = quantized(2.0), quantized(3.0)
    state = saved.state_dict()
    for name in ("gain", "norm.weight", "norm.bias"):
        del state[name]
    with pytest.raises(RuntimeError, match=r"Missing key.*gain"):
        layer.load_state_dict(state)
    state._metadata[""]["version"] = 1  # As version 0.1 wrote it.
    layer.load_state_dict(state)
    assert layer.gain == 3 and torch.equal(layer.weight_data, saved.weight_data)


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_codes_can_be_written_through_the_weight(format):
    layer, other = (qk.nn.Linear.from_float(nn.Linear(32, 4), format) for _ in range(2))
    layer.weight.data.copy_(other.weight.data)
    layer.weight.scale.copy_(other.weight.scale)
    layer.weight.data[0].zero_()
    layer.weight.data[1] = 0
    assert torch.equal(layer.weight.dequantize()[2:], other.weight.dequantize()[2:])
    assert not layer.weight.dequantize()[:2].any()


@pytest.mark.parametrize("simulate", [False, True])
def test_a_state_dict_whose_tied_head_was_quantized_still_loads(simulate):
    def quantized(seed, **options):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 32), nn.Linear(32, 9))
        model[2].weight = model[0].weight
        options |= {"smooth": 0.5, "static": True, "simulate": simulate, "calibrate": lambda m: m(ids)}
        qk.quantize_model(model, "int8", "int8_tensor", **options)
        return model

    ids = torch.arange(9)
    saved, model = quantized(0, skip=()), pickle.loads(pickle.dumps(quantized(1)))
    model.load_state_dict(quantized(2).state_dict())
    assert type(model[2]) is nn.Linear
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(ids), saved(ids))
