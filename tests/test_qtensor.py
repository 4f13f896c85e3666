import copy
import dataclasses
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


@pytest.fixture(
    params=[
        "int8",
        "fp8_block",
        "int4",
        "mxfp6",
        "nvfp4",
        "e3m2_1x5",
        "int4_zp",
        "batched nvfp4",
        "batched int4_zp",
    ]
)
def q(request):
    *batched, name = request.param.split()
    inputs = CastCase(name, (2, 3, 37), torch.bfloat16).inputs()
    return qk.reference.quantize(**inputs, batched=bool(batched))


def keywords(q):
    return {
        "shape": q.shape,
        "dtype": q.dtype,
        "global_scale": q.global_scale,
        "zero_point": q.zero_point,
        "batched": q.batched,
    }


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
    q.scale = torch.cat([q.scale, q.scale])
    with pytest.raises(ValueError, match="scale has shape"):
        pickle.loads(pickle.dumps(q))


def test_numpy_integers_become_plain_ones(q):
    format = dataclasses.replace(q.format, block=tuple(np.array(q.format.block)))
    built = QTensor(q.data, q.scale, format, **{**keywords(q), "shape": np.array(q.shape)})
    assert format == q.format and {type(size) for size in (*format.block, *built.shape)} == {int}
    assert pytree.treespec_dumps(pytree.tree_structure(built))


def test_scales_may_be_flat(q):
    assert_same_bits(QTensor(q.data, q.scale.flatten(), q.format, **keywords(q)), q)


def test_e8m0_scales_may_have_torchs_dtype():
    q = qk.quantize(torch.ones(2, 64), "mxfp4")
    assert_same_bits(QTensor(q.data, q.scale.view(torch.float8_e8m0fnu), "mxfp4"), q)


def test_is_rebuilt_from_its_public_parts(q):
    assert_same_bits(QTensor(q.data, q.scale, q.format, **keywords(q)), q)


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


@pytest.mark.parametrize("element", qk.formats.ELEMENTS)
@pytest.mark.parametrize("shape", [(), (0, 5), (3, 0), (2, 3, 8), (3, 37)], ids=str)
def test_codes_are_a_little_endian_stream(element, shape):
    format = qk.Format(element, (-1, -1))
    least, most = format.code_range
    codes = torch.randint(least, most + 1, shape, generator=torch.Generator().manual_seed(0))
    codes = codes.to(torch.int8 if least < 0 else torch.uint8)
    q = QTensor.from_codes(codes, torch.ones(()), format)
    assert_same_bits(q.codes(), codes)
    rows, cols = qk.parts.matrix_shape(shape)
    for row, data in zip(
        codes.reshape(rows, cols), q.data.view(torch.uint8).reshape(rows, format.row_bytes(cols)), strict=True
    ):
        stream = sum(code % 2**format.bits << format.bits * index for index, code in enumerate(row.tolist()))
        assert int.from_bytes(bytes(data.tolist()), "little") == stream


def test_is_rebuilt_from_its_codes(q):
    options = {"zero_point": q.zero_point, "global_scale": q.global_scale, "dtype": q.dtype}
    codes = q.codes()
    rebuilt = QTensor.from_codes(codes, q.scale, q.format, **options)
    codes.zero_()  # Neither tensor shares them.
    assert_same_bits(rebuilt, q)
    assert q.codes().any() and q.to("meta").codes().shape == q.shape


def test_a_value_is_its_code_less_the_zero_point_times_the_scale():
    codes, scale = torch.tensor([[-8, 0, 7], [1, 2, 3]]).char(), torch.tensor([0.5, -2]).half()
    q = QTensor.from_codes(codes, scale, "int4_zp", zero_point=torch.tensor([-8, 2]).char())
    assert q.dequantize().tolist() == [[0, 4, 7.5], [2, 0, -2]]


@pytest.mark.parametrize("rows", [4, 5])
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    "format", ["fp8_tensor", "nvfp4", qk.Format("int3", (2, 8), "fp16", zero_point=True)], ids=str
)
def test_a_batch_is_quantized_a_matrix_at_a_time(format, given, rows, device):
    x = (torch.linspace(-3, 9, 3 * rows * 16).view(3, rows, 16) ** 3).to(device)
    options = {"rotate": 4, "smooth": torch.linspace(1, 2, 16, device=device)}
    other = qk.quantize(x.flip(0), format, batched=True)
    parts = {
        "scale": (other.scale if other.global_scale is None else other.global_scale).float(),
        "zero_point": other.zero_point,
    }
    parts = {name: part for name, part in parts.items() if given and part is not None}
    q = qk.quantize(x, format, batched=True, **options, **parts)
    assert q.batched and "batched=True" in repr(q)
    for e in range(3):
        alone = qk.quantize(x[e], format, **options, **{name: part[e] for name, part in parts.items()})
        assert_same_bits(q[e], alone)
        assert_same_bits(q.dequantize()[e], alone.dequantize())


def test_a_scale_with_the_datas_leading_dimensions_is_still_flattened():
    batch = qk.quantize(torch.linspace(-1, 2, 48).view(2, 3, 8), "int8", batched=True)
    flat = QTensor(batch.data, batch.scale, "int8")
    assert flat.scale.shape == (6, 1) and not flat.batched
    # No scale spans two matrices, so either serves where the other is wanted.
    x, offsets, w = torch.ones(3, 8), torch.tensor([1, 3]).int(), batch[0]
    assert_same_bits(qk.grouped_linear(x, flat, offsets), qk.grouped_linear(x, batch, offsets))
    assert_same_bits(qk.linear(batch, w), qk.linear(flat, w))


def test_parts_that_can_only_be_a_batch_make_one():
    for format in ("int8_tensor", "nvfp4", "fp8_block"):
        q = qk.quantize(torch.ones(2, 3, 8), format, batched=True)
        assert_same_bits(QTensor(**q.named_parts(), format=format), q)


def test_a_key_serves_as_a_name():
    format = qk.FORMATS["int4_zp"]
    assert format.key == "int4:1:128:fp16:floor:zp" and format.parts == ("data", "scale", "zero_point")
    assert qk.quantize(torch.ones(2), format.key).format == format
