import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels import QTensor
from qkernels.testing.cases import CastCase
from qkernels.testing.checks import assert_same_bits


@pytest.fixture(params=["int8", "fp8_block", "int4", "mxfp6", "nvfp4", "e3m2_1x5"])
def q(request):
    return qk.reference.quantize(**CastCase(request.param, (2, 3, 37), torch.bfloat16).inputs())


def test_is_a_pytree_of_its_tensors(q):
    leaves, spec = pytree.tree_flatten(q)
    assert all(type(leaf) is torch.Tensor for leaf in leaves) and not isinstance(q, torch.Tensor)
    assert sum(leaf.nbytes for leaf in leaves) == q.nbytes
    assert_same_bits(pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec))), q)
    assert_same_bits(pytree.tree_map(torch.clone, {"weights": [q]})["weights"][0], q)
    for path, leaf in pytree.tree_leaves_with_path(q):
        assert pytree.key_get(q, path) is leaf


def test_copies_and_pickles(q):
    assert_same_bits(copy.deepcopy(q), q)
    assert pickle.loads(pickle.dumps(q.format)) == q.format
    assert_same_bits(pickle.loads(pickle.dumps(q)), q)
    file = io.BytesIO()
    torch.save(q, file)
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=True), q)


def test_a_pickle_whose_parts_disagree_is_refused(q):
    q.scale = q.scale.repeat(2, 1)
    with pytest.raises(ValueError, match="scale has shape"):
        pickle.loads(pickle.dumps(q))


def test_numpy_integers_become_plain_ones(q):
    format = qk.Format(q.format.element, tuple(np.array(q.format.block)), q.format.scale)
    built = QTensor(q.data, q.scale, format, shape=np.array(q.shape), global_scale=q.global_scale)
    assert format == q.format and {type(size) for size in (*format.block, *built.shape)} == {int}
    assert pytree.treespec_dumps(pytree.tree_structure(built))


def test_scales_may_be_flat(q):
    parts = {"shape": q.shape, "dtype": q.dtype, "global_scale": q.global_scale}
    assert_same_bits(QTensor(q.data, q.scale.flatten(), q.format, **parts), q)


def test_e8m0_scales_may_have_torchs_dtype():
    q = qk.quantize(torch.ones(2, 64), "mxfp4")
    assert_same_bits(QTensor(q.data, q.scale.view(torch.float8_e8m0fnu), "mxfp4"), q)


def test_is_rebuilt_from_its_public_parts(q):
    assert_same_bits(
        QTensor(q.data, q.scale, q.format, shape=q.shape, dtype=q.dtype, global_scale=q.global_scale), q
    )


def test_moves_between_devices(q, device):
    assert_same_bits(q.to(device).to("cpu"), q)
    values = q.to("meta").dequantize()
    assert (values.device.type, values.shape, values.dtype) == ("meta", (2, 3, 37), torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "data", "scale", "nbytes"),
    [
        ("int8", (torch.int8, 256), (torch.float32, (6, 1)), 1560),
        ("fp8_tensor", (torch.float8_e4m3fn, 256), (torch.float32, (1, 1)), 1540),
        ("fp8_block", (torch.float8_e4m3fn, 256), (torch.float32, (1, 2)), 1544),
        ("mxfp8_e5m2", (torch.float8_e5m2, 256), (torch.uint8, (6, 8)), 1584),
        ("mxfp6", (torch.uint8, 192), (torch.uint8, (6, 8)), 1200),
        ("nf4", (torch.uint8, 128), (torch.float32, (6, 4)), 864),
        ("nvfp4", (torch.uint8, 128), (torch.float8_e4m3fn, (6, 16)), 868),
    ],
)
def test_storage(name, data, scale, nbytes):
    q = qk.quantize(torch.ones(2, 3, 256), name)
    assert (q.data.dtype, q.data.shape) == (data[0], (2, 3, data[1]))
    assert (q.scale.dtype, q.scale.shape) == scale
    assert q.nbytes == nbytes
    assert QTensor(q.data, q.scale, name, global_scale=q.global_scale).shape == (2, 3, 256)


def test_a_given_scale_is_copied():
    scale = torch.ones(2, 1)
    q = qk.quantize(torch.ones(2, 3), "int8", scale=scale)
    scale.zero_()
    assert (q.dequantize() == 1).all()


def test_a_stored_qtensor_still_loads():
    """The file is torch.save of this same call's result. It must never be written again."""
    expected = qk.quantize(torch.arange(-35.0, 35).view(2, 35).half(), "nvfp4")
    assert_same_bits(torch.load(Path(__file__).parent / "release/0.1.0/nvfp4_qtensor.pt"), expected)
