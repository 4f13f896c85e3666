"""A QTensor, or a layer's weight, where torch expects a tensor."""

import copy
import io
import operator
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels.testing.checks import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*no quantized kernel")

GENERATOR = torch.Generator().manual_seed(0)
X, WEIGHT, BIAS = (torch.randn(shape, generator=GENERATOR) for shape in [(3, 32), (6, 32), (6,)])
IDS, SMOOTH = torch.tensor([[5, 0], [2, 2]]), torch.linspace(0.25, 4, 32)


@pytest.fixture
def q():
    return qk.quantize(WEIGHT, "int4_zp")


def test_products_and_embeddings_run_the_kernels(q, monkeypatch):
    monkeypatch.delattr(qk.QTensor, "dequantize")
    assert_same_bits(F.linear(X, q, BIAS), qk.linear(X, q, BIAS))
    assert_same_bits(F.linear(input=X, weight=q, bias=BIAS), qk.linear(X, q, BIAS))
    for product in (
        X @ q.T,
        X @ q.mT,
        torch.matmul(X, q.T),
        X.matmul(q.t()),
        torch.mm(X, q.T),
        torch.linalg.matmul(X, q.T),
    ):
        assert_same_bits(product, qk.linear(X, q))
    x = qk.quantize(X, "int8")
    for product in (x @ q.T, F.linear(x, q), torch.matmul(x, q.T)):
        assert_same_bits(product, qk.linear(x, q))
    for options in ({}, {"padding_idx": 2, "sparse": True, "scale_grad_by_freq": True}):
        assert_same_bits(F.embedding(IDS, q, **options), qk.embedding(IDS, q))


def test_a_product_has_gradients_and_follows_autocast(q):
    x = X.clone().requires_grad_()
    (x @ q.T).sum().backward()
    torch.testing.assert_close(x.grad, q.dequantize().sum(0).expand(3, 32))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(F.linear(X, q), qk.linear(X, q, out_dtype=torch.bfloat16))


READERS = {
    "sum": lambda w: torch.sum(w, dim=0),
    "float": lambda w: w.float(),
    "abs": lambda w: w.abs().max(),
    "norm": lambda w: w.norm(),
    "relu": lambda w: F.relu(w),
    "cat": lambda w: torch.cat([X, w, w]),
    "add": lambda w: torch.add(WEIGHT, other=w),
    "copy_": lambda w: torch.empty(6, 32).copy_(w),
    "mul": lambda w: WEIGHT * w,
    "__rmul__": lambda w: 2 * w,
    "__neg__": lambda w: -w,
    "__gt__": lambda w: w > 0,
    "__eq__": lambda w: w == 0,
    "__array__": lambda w: torch.from_numpy(np.asarray(w)),
    "matmul": lambda w: BIAS @ w,
    "__matmul__": lambda w: w @ X.T,
    "linear": lambda w: F.linear(w, X),
    "embedding": lambda w: torch.embedding(w, IDS),
    "contiguous": lambda w: w.T.contiguous(),
    "addmm": lambda w: torch.addmm(BIAS, X, w.T),
    "H": lambda w: w.H,
}


@pytest.mark.parametrize("name", READERS)
def test_any_other_reader_gets_the_values_and_one_warning(name, q):
    with pytest.warns(UserWarning, match=f"^{name} has no quantized kernel") as caught:
        actual = READERS[name](q)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same_bits(actual, READERS[name](q.dequantize()))


def test_readers_compile_to_one_graph_and_warn_once(q):
    def function(x):
        return x @ q.float().T

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_bits(compiled(X), X @ q.dequantize().T)
    assert sum("float has no quantized kernel" in str(warning.message) for warning in caught) == 1


WRITERS = {
    "method": lambda w: w.mul_(2),
    "function": lambda w: torch.relu_(w),
    "operator": lambda w: operator.iadd(w, 1),
    "overload": lambda w: torch.ops.aten.add_.Tensor(w, WEIGHT),
    "list": lambda w: torch._foreach_zero_([w]),
    "inplace": lambda w: F.relu(w, inplace=True),
    "out": lambda w: torch.add(WEIGHT, 1, out=w),
    "one of several outs": lambda w: torch.sort(WEIGHT, out=(w, torch.empty(6, 32).long())),
    "item": lambda w: operator.setitem(w, 0, 1.0),
    "row": lambda w: w[0].zero_(),
    "transposed": lambda w: w.T.zero_(),
    "detached": lambda w: w.detach().copy_(WEIGHT),
    "max_norm": lambda w: F.embedding(IDS, w, max_norm=1.0),
    "constant_": lambda w: torch.nn.init.constant_(w, 1),
    **{
        name: getattr(torch.nn.init, name)
        for name in (
            "zeros_",
            "eye_",
            "normal_",
            "trunc_normal_",
            "xavier_uniform_",
            "kaiming_uniform_",
            "orthogonal_",
        )
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_is_refused(name, q):
    before = copy.deepcopy(q)
    with warnings.catch_warnings(), pytest.raises(TypeError, match="would write to a QTensor"):
        warnings.simplefilter("ignore")  # Some read it first.
        WRITERS[name](q)
    assert_same_bits(q, before)


def test_sizes_and_flags_need_no_values(q):
    assert (q.size(), q.size(-1), q.ndim, q.dim(), len(q), q.numel()) == ((6, 32), 32, 2, 2, 6, 192)
    assert (q.T.shape, q.T.dtype, q.T.T) == ((32, 6), torch.float32, q)
    assert q.is_cpu and q.is_floating_point() and not (q.is_cuda or q.is_meta or q.requires_grad)
    assert q.new_zeros(2).tolist() == [0, 0] and not (hasattr(q, "quant_state") or hasattr(q, "data_ptr"))
    with pytest.raises(IndexError, match="dim is 2"):
        q.size(2)


def test_it_is_still_true_and_compared_by_identity(q):
    other = copy.copy(q)
    assert q[:0] and q in [None, other, q] and q != other and {q: 1, other: 2}[q] == 1


LAYERS = {
    "plain": {},
    "smoothed": {"smooth": SMOOTH},
    "rotated": {"rotate": 16},
    "input": {"input": "int4"},
    "everything": {
        "input": qk.Format("int8", (-1, -1), "fp16", zero_point=True),
        **{"smooth": SMOOTH, "rotate": 8, "input_scale": 0.02, "input_zero_point": -3},
    },
}


@pytest.fixture(params=LAYERS)
def layer(request):
    source = torch.nn.Linear(32, 6)
    source.load_state_dict({"weight": WEIGHT, "bias": BIAS})
    return qk.nn.Linear.from_float(source, "int8", **LAYERS[request.param])


def test_a_layers_weight_gives_the_layers_result(layer):
    stored = io.BytesIO()
    torch.save(layer.weight, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    halves = qk.cat([layer.weight[:2], layer.weight[2:]])
    for weight in (layer.weight, layer.weight.to("cpu"), copy.deepcopy(layer.weight), loaded, halves):
        assert_same_bits(F.linear(X, weight, layer.bias), layer(X))
    layer.bias = None
    assert_same_bits(X @ layer.weight.T, layer(X))
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(F.linear(X, layer.weight), layer(X))


def test_a_layers_weight_has_the_values_of_the_float_one(layer):
    with pytest.warns(UserWarning, match="float"):
        values = layer.weight.float()
    assert (values - WEIGHT).norm() < 0.03 * WEIGHT.norm()
    assert_same_bits(F.embedding(IDS, layer.weight), values[IDS])


def test_qkernels_own_functions_see_the_weight_as_it_is_stored(layer):
    stored = qk.QTensor(layer.weight_data, layer.weight_scale, "int8")
    assert_same_bits(layer.weight.dequantize(), stored.dequantize())
    assert_same_bits(qk.linear(X, layer.weight), qk.linear(X, stored))
    assert pytree.tree_structure(layer.weight) == pytree.tree_structure(stored)


def test_a_weight_parted_from_its_layer_raises():
    weight = qk.nn.Linear(32, 6, rotate=16).weight
    for parted in (
        pytree.tree_map(torch.clone, weight),
        qk.cat([weight, qk.nn.Linear(32, 6).weight]),
        weight[0][:16],
    ):
        for use in (lambda w: F.linear(X, w), torch.sum):
            with pytest.raises(ValueError, match="no longer knows how"):
                use(parted)

    class Product(torch.nn.Module):
        def forward(self, x, w):
            return F.linear(x, w)

    with pytest.raises(ValueError, match="no longer knows how"):
        torch.export.export(Product(), (X, weight))


def test_attention_reads_a_quantized_output_projection():
    attention = torch.nn.MultiheadAttention(32, 4).eval()
    expected = attention(X, X, X)[0]
    attention.out_proj = qk.nn.Linear.from_float(attention.out_proj, "int8", smooth=SMOOTH, rotate=16)
    with pytest.warns(UserWarning, match="multi_head_attention_forward"):
        actual = attention(X, X, X)[0]
    assert (actual - expected).norm() < 0.03 * expected.norm()
