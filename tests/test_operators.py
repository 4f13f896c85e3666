"""Every operator under torch's own checks, torch.compile and torch.export."""

import io

import pytest
import torch
from calls import CALLS, TRACED_CALLS, record
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels.testing.checks import assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def rows(m, device="cpu"):
    return torch.randn(m, 64, generator=torch.Generator().manual_seed(m)).to(device)


def assert_same_results(actual, expected):
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert_same_bits(got, wanted)


def test_the_calls_reach_every_operator():
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("qkernels::")}
    reached = {op.name() for name in CALLS for op, _ in record(name, rows(3))}
    # The first takes no tensor. The others are parts of a backward pass.
    # Those that the quantized cache and qk.fuse call have their own tests.
    defined -= {f"qkernels::cache_{n}" for n in ("write", "read", "attention")}
    defined -= {f"qkernels::{n}" for n in ("before_attention", "after_attention", "decode_step")}
    defined.remove("qkernels::_linear_swizzled")  # See test_swizzled.py.
    assert defined - reached == {
        f"qkernels::{n}"
        for n in ("modelopt_round", "_grouped_matmul", "_no_gradient", "_search_scales", "_round_columns")
    }
    for name in defined:
        name = name.removeprefix("qkernels::").partition(".")[0]
        assert getattr(qk._C, name) is getattr(torch.ops.qkernels, name)


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, place):
    op, arguments = record(name, rows(3, place))[-1]
    # The schema check looks for changed inputs with allclose, which torch lacks for float8.
    as_bytes = pytree.tree_map_only(
        torch.Tensor, lambda t: t.view(torch.uint8) if t.dtype == torch.float8_e4m3fn else t, arguments
    )
    torch.library.opcheck(op, as_bytes)


def test_float8_may_be_passed_as_bytes():
    q = qk.quantize(rows(3), qk.Format("e5m2", (1, 16), "e4m3"))
    data, scale = q.data.view(torch.uint8), q.scale.view(torch.uint8)
    values = torch.ops.qkernels.dequantize(data, scale, q.global_scale, q.format.key, 64, None)
    assert_same_bits(values, q.dequantize())


def test_a_released_product_has_the_gradients_of_the_current_one():
    w, smooth, scale = qk.quantize(rows(6), "nvfp4"), torch.linspace(0.5, 2, 64), torch.tensor(0.01)
    x, bias, key = rows(4).requires_grad_(), torch.ones(6, requires_grad=True), qk.FORMATS["int8"].key
    weight = (w.format.key, w.scale, w.global_scale)
    old = torch.ops.qkernels.linear(x, w.data, None, bias, "silu", *weight, key, scale, smooth)
    new = qk.functional.quantized_linear(x, w, bias, key, scale=scale, smooth=smooth, activation="silu")
    assert_same_results(*[(y, torch.autograd.grad(y.sum(), (x, bias))) for y in (old, new)])

    q = qk.quantize(x, key)
    old = torch.ops.qkernels.quantized_mm(q.data, w.data, None, bias, "relu", *weight, key, q.scale, None, 64)
    new = qk.linear(q, w, bias, activation="relu")
    assert_same_results(*[(y, torch.autograd.grad(y.sum(), bias)) for y in (old, new)])


@pytest.mark.parametrize(
    "name", ["quantize_rotated", "dequantize_batched", "linear", "embedding", "grouped_linear"]
)
def test_vmap_is_a_loop(name):
    function, x = CALLS[name]("cpu"), rows(6).view(2, 3, 64)
    looped = pytree.tree_map(lambda *same: torch.stack(same), *map(function, x))
    assert_same_results(torch.vmap(function)(x), looped)


def test_torch_function_overrides_see_the_operators():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return super().__torch_function__(func, types, args, kwargs)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    x, w, seen = rows(3), qk.quantize(rows(6), "int8"), []
    layer, watched = qk.nn.Linear.from_quantized(w), pytree.tree_map(lambda t: t.as_subclass(Watched), w)
    qk.linear(x.as_subclass(Watched), w), qk.linear(x, watched), qk.nn.Linear.from_quantized(watched)(x)
    with Watching():
        qk.linear(x, w), layer(x)
    assert seen.count("qkernels.linear_v2.no_grad") == 5


def test_a_layout_without_kernels_is_named():
    with pytest.raises(TypeError, match=r"sparse_coo on cpu"):
        qk.quantize(rows(3).to_sparse(), "int8")


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("name", TRACED_CALLS)
def test_compiles_to_one_graph_for_any_number_of_rows(name, place):
    function = TRACED_CALLS[name](place)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for m in (1, 17, 5):
        x, same = rows(m, place), rows(m, place)
        with torch.compiler.set_stance("fail_on_recompile" if m == 5 else "default"):
            assert_same_results((compiled(x), x), (function(same), same))


@pytest.mark.slow
@pytest.mark.parametrize("place", DEVICES)
def test_inductor(place):
    functions = [make(place) for make in TRACED_CALLS.values()]

    def everything(x):
        return [function(x.clone()) for function in functions]

    compiled = torch.compile(everything, fullgraph=True)
    for m in (5, 9):
        x = rows(m, place)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if m == 9 else "default"):
            assert_same_results(compiled(x), everything(x))


DIFFERENTIABLE = ["fake_quantize_static", "fake_quantize_zero_point", "hadamard_with_gradient"]
DIFFERENTIABLE += [
    "linear_with_gradient",
    "quantized_linear",
    "rotated_linear",
    "grouped_linear_with_gradient",
    "attention_with_gradient",
]
DIFFERENTIABLE += ["released_fake_quantize", "released_linear"]


@pytest.mark.slow
def test_gradients_under_inductor():
    functions, x = [CALLS[name]("cpu") for name in DIFFERENTIABLE], rows(5).requires_grad_()

    def loss(x):
        return sum(function(x).sum() for function in functions)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(x), x))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiled_gradients(name):
    function = CALLS[name]("cpu")
    x = rows(4).requires_grad_()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_results(torch.autograd.grad(compiled(x).sum(), x), torch.autograd.grad(function(x).sum(), x))


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("name", TRACED_CALLS)
def test_survives_export(name):
    function = TRACED_CALLS[name]("cpu")
    program = torch.export.export(
        Wrapper(function), (rows(3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    assert "torch.ops.qkernels" in str(program)
    x, same = rows(7), rows(7)
    assert_same_results((saved_and_loaded(program)(x), x), (function(same), same))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_an_exported_program_has_gradients(name):
    function, x = CALLS[name]("cpu"), rows(4).requires_grad_()
    stored = saved_and_loaded(torch.export.export(Wrapper(function), (rows(4),)))
    assert_same_results(torch.autograd.grad(stored(x).sum(), x), torch.autograd.grad(function(x).sum(), x))


@pytest.mark.parametrize(("format", "batched"), [("nvfp4", False), ("int4_zp", False), ("nvfp4", True)])
def test_a_qtensor_is_an_input_to_a_traced_function(format, batched):
    w = qk.quantize(rows(6)[:, :51].unflatten(0, (2, 3)), format, batched=batched)
    module = Wrapper(lambda w: w.dequantize() @ w[1].T)
    assert_same_bits(torch.compile(module, fullgraph=True, backend="aot_eager")(w), module(w))
    assert_same_bits(saved_and_loaded(torch.export.export(module, (w,)))(w), module(w))


@pytest.mark.parametrize("name", CALLS)
def test_inference_mode_and_autocast_change_nothing(name):
    function = CALLS[name]("cpu")
    expected = function(rows(3))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same_results(function(rows(3)), expected)


def test_a_traced_graph_checks_contents_when_it_runs():
    def function(codes, scale):
        return qk.cat(
            [qk.QTensor.from_codes(codes, part, qk.Format("int4", (-1, -1))) for part in scale]
        ).data

    compiled, codes = torch.compile(function, fullgraph=True, backend="aot_eager"), torch.ones(2, 4).char()
    assert compiled(codes, torch.ones(2)).tolist() == [[17, 17]] * 4
    with pytest.raises(RuntimeError, match="from -8 to 7"):
        compiled(codes * 8, torch.ones(2))
    with pytest.raises(RuntimeError, match="differ in scale"):
        compiled(codes, torch.tensor([1.0, 2]))


def test_a_format_may_be_built_inside_a_compiled_function():
    def function(x):
        return qk.fake_quantize(x, qk.Format("e2m1", (1, x.shape[-1] // 4), "e8m0", "rceil"))

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same_bits(compiled(rows(3)), function(rows(3)))


@pytest.mark.parametrize("name", CALLS)
def test_fake_kernels_take_keyword_arguments(name):
    op, arguments = record(name, rows(3))[-1]
    on_meta = pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments)
    keywords = {
        parameter.name: value for parameter, value in zip(op._schema.arguments, on_meta, strict=False)
    }
    layouts = [
        pytree.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), result)
        for result in (op(**keywords), op(*arguments))
    ]
    assert layouts[0] == layouts[1]
