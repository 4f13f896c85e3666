import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk

from .tiny import RECIPES, mlp, quantized_mlp, randn, relative_error

each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def test_w8a8_gives_the_bits_of_the_reference(device):
    source, x, smooth = mlp()[0].to(device), randn(2, 5, 40), randn(40).abs() + 0.5
    layer = qk.nn.Linear.from_float(source, "int8", "int8", smooth=smooth)
    source.cpu()
    weight = qk.reference.quantize(source.weight.detach() / smooth.reciprocal(), "int8")
    expected = qk.reference.linear(qk.reference.quantize(x / smooth, "int8"), weight, source.bias.detach())
    assert torch.equal(layer.to(device)(x.to(device)).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("quantize_input", [False, True])
@pytest.mark.parametrize("format", qk.FORMATS)
def test_real_and_simulated_agree_within_the_products_bound(format, quantize_input, dtype):
    source = torch.nn.Linear(150, 19, bias=False, dtype=dtype)
    x, smooth = randn(7, 150).to(dtype).float(), randn(150, seed=2).abs() + 0.1
    formats = (format, format if quantize_input else None)
    real = qk.nn.Linear.from_float(source, *formats, smooth=smooth)
    simulated = qk.nn.Linear.from_float(source, *formats, smooth=smooth, simulate=True)
    operand = qk.fake_quantize(x / smooth, format) if quantize_input else x / smooth
    bound = (150 + 4) * 2**-23 * (operand.abs() @ real.weight.dequantize(torch.float32).abs().t())
    assert ((real(x) - simulated(x)).abs() <= bound).all()
    assert torch.equal(simulated.frozen()(x), real(x))


@pytest.mark.parametrize("name", ["w8a8", "static", "nvfp4", "nf4"])
def test_forward_is_one_operator_call(name):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func.namespace)
            return func(*args, **(kwargs or {}))

    layer, x, calls = quantized_mlp(**RECIPES[name])[0], randn(1, 1, 40), []
    with torch.no_grad(), Record():
        layer(x)
    assert calls == ["qkernels"]


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casting_leaves_codes_and_scales_alone(recipe, dtype):
    model, x = quantized_mlp(**recipe), randn(5, 40).to(dtype)
    before, expected = copy.deepcopy(dict(model.named_buffers())), model[0](x.float())
    model.to(dtype)
    for name, buffer in model.named_buffers():
        assert buffer.dtype == before[name].dtype and torch.equal(buffer.float(), before[name].float())
    assert model[0].weight.dtype == model[0].bias.dtype == model(x).dtype == dtype
    assert relative_error(model[0](x), expected) < (0.05 if recipe.get("simulate") else 0.005)


@each_recipe
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_fills_a_layer_that_has_already_run(recipe, assign):
    from safetensors.torch import load, save

    source, x = quantized_mlp(**recipe)[0], randn(5, 40)
    fresh = qk.nn.Linear(40, 33, **{**recipe, "smooth": "smooth" in recipe})
    assert not fresh(x).any()
    fresh.load_state_dict(load(save(source.state_dict())), assign=assign)
    assert torch.equal(fresh(x), source(x))


def test_another_formats_state_dict_is_refused():
    with pytest.raises(RuntimeError, match=r"weight_data is torch.int8.*float8_e4m3fn"):
        quantized_mlp(weight="fp8").load_state_dict(quantized_mlp(weight="int8").state_dict())


def test_packed_codes_of_another_element_are_refused():
    stored = io.BytesIO()
    torch.save(quantized_mlp(weight="mxfp6").state_dict(), stored)
    state = torch.load(io.BytesIO(stored.getvalue()))
    quantized_mlp(weight="mxfp6").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"0.weight_data holds e3m2.*e2m3"):
        quantized_mlp(weight="mxfp6_e2m3").load_state_dict(state)


@each_recipe
def test_a_model_quantized_or_loaded_in_inference_mode_works_outside_it(recipe, tmp_path):
    model, loaded, x = mlp(), mlp(), randn(5, 40).requires_grad_()
    with torch.inference_mode():
        qk.quantize_model(model, **recipe, calibrate=lambda model: model(randn(64, 40)))
        qk.save(model, tmp_path)
        qk.load(loaded, tmp_path)
    expected, *others = (
        torch.autograd.grad(m(x).sum(), x)[0] for m in (quantized_mlp(**recipe), model, loaded)
    )
    assert all(torch.equal(other, expected) for other in others)


def test_a_layer_built_from_numpy_values_survives_a_checkpoint(tmp_path):
    layer = qk.nn.Linear(np.int64(40), np.int64(3), weight="int4", simulate=np.False_)
    qk.save(torch.nn.Sequential(layer), tmp_path)
    assert repr(qk.load(torch.nn.Sequential(torch.nn.Linear(40, 3)), tmp_path)[0]) == repr(layer)


@each_recipe
def test_copies_are_equal_and_independent(recipe):
    model, x = quantized_mlp(**recipe), randn(5, 40)
    expected, stored = model(x), io.BytesIO()
    torch.save(model, stored, pickle_module=pickle)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)]
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert all(torch.equal(other(x), expected) for other in copies)


@each_recipe
def test_moving_takes_every_tensor_along(recipe):
    model = quantized_mlp(**recipe).to("meta", torch.float16)
    assert all(tensor.is_meta for tensor in model.state_dict().values())
    assert model(torch.empty(3, 40, device="meta", dtype=torch.float16)).shape == (3, 8)
    assert model.to_empty(device="cpu")[0].weight.device.type == "cpu"


@each_recipe
def test_autocast_sets_the_output_dtype(recipe):
    layer, x = quantized_mlp(**recipe)[0], randn(5, 40).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and x.grad.dtype == torch.float32
    assert relative_error(y, layer(x)) < 0.01


@each_recipe
def test_gradients_reach_the_input_and_the_bias(recipe):
    layer, x, upstream = quantized_mlp(**recipe)[0], (0.5 * randn(5, 40)).requires_grad_(), randn(5, 33)
    layer(x).backward(upstream)
    weight = layer.frozen().weight.dequantize() / (1 if layer.smooth is None else layer.smooth)
    torch.testing.assert_close(x.grad, upstream @ weight)
    torch.testing.assert_close(layer.bias.grad, upstream.sum(0))


@each_recipe
def test_compiles_whole_on_the_first_call_and_for_a_new_batch_size(recipe):
    torch.compiler.reset()
    model = quantized_mlp(**recipe)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (1, 17):
        x = randn(rows, 40)
        assert torch.equal(compiled(x), model(x))


@pytest.mark.slow
def test_compiles_with_inductor():
    torch.compiler.reset()
    model = quantized_mlp(**RECIPES["w8a8"])
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        for rows in (1, 17):
            assert torch.equal(compiled(randn(rows, 40)), model(randn(rows, 40)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["w8a8", "nvfp4", "simulated"])
def test_export_survives_save_and_load(name, strict):
    model, stored = quantized_mlp(**RECIPES[name]), io.BytesIO()
    program = torch.export.export(
        model, (randn(3, 40),), dynamic_shapes=[{0: torch.export.Dim("m")}], strict=strict
    )
    assert not program.constants  # The codes are buffers, stored once.
    torch.export.save(program, stored)
    x = randn(17, 40)
    assert torch.equal(torch.export.load(io.BytesIO(stored.getvalue())).module()(x), model(x))


@each_recipe
def test_turning_gradients_off_changes_no_result(recipe):
    # Without them, forward takes a short cut to the operator.
    layer, x = quantized_mlp(**recipe)[0], randn(3, 40)
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast):
            expected = layer(x)
            with torch.no_grad():
                actual = layer(x)
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))


@torch.no_grad()
def test_a_subclass_may_supply_the_weight():
    weight, x = qk.quantize(randn(33, 40), "int8"), randn(3, 40)

    class Tied(qk.nn.Linear):
        @property
        def weight(self):
            return weight

    assert torch.equal(Tied(40, 33, bias=False)(x), qk.linear(x, weight))


@each_recipe
@pytest.mark.parametrize("place", ["cpu", "meta"])
@torch.no_grad()
def test_bad_input_is_refused_without_gradients_too(recipe, place):
    layer = quantized_mlp(**recipe)[0].to(place)
    assert layer(randn(3, 40).to(place)).shape == (3, 33)
    for shape in [(3, 39), (3, 41), ()]:
        with pytest.raises(ValueError, match=r"shape|columns"):
            layer(torch.ones(shape, device=place))
    with pytest.raises(TypeError, match="float64"):
        layer(randn(3, 40).double().to(place))


@each_recipe
def test_odd_inputs(recipe):
    layer = quantized_mlp(**recipe)[0]
    assert layer(randn(0, 40)).shape == (0, 33)
    assert torch.equal(layer(randn(40)), layer(input=randn(1, 40))[0])
    with pytest.raises(ValueError, match="40"):
        layer(randn(3, 1))
    with pytest.raises(TypeError, match="float64"):
        layer(randn(3, 40).double())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"smooth": torch.ones(39)}, "40 positive"),
        ({"smooth": torch.zeros(40)}, "40 positive"),
        ({"input": "int8", "input_scale": 0.1}, "int8_tensor"),
        ({"input": "int8_tensor", "input_scale": -1.0}, "positive"),
        ({"input": "int8_tensor", "input_scale": torch.tensor(0.0)}, "input_scale is 0.*positive"),
        ({"input": "nvfp4", "input_scale": torch.tensor(torch.inf)}, "input_scale is inf"),
    ],
)
def test_from_float_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        qk.nn.Linear.from_float(mlp()[0], "int8", **arguments)
