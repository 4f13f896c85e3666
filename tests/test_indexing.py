"""Indexing and joining QTensors, which must give the values that doing so to the floats would."""

import numpy as np
import pytest
import torch

import qkernels as qk
from qkernels import Format
from qkernels.testing.checks import assert_same_bits

TILES = Format("int3", (4, 8), "bf16", zero_point=True)
COLUMNS = Format("e2m3", (-1, 4), "e4m3")
ONE_ROW_OR_ALL = ["int8", "fp8_tensor", "int4_zp", "mxfp6", "nvfp4", COLUMNS]
MASK = torch.tensor([True, False, False, True, True, False])
INDICES = [0, -1, np.int64(2), torch.tensor(3), ..., (2, ...), (slice(1, 3), slice(None))]
INDICES += [slice(2, 5), slice(None, None, 2), slice(-2, 99), slice(4, 1), [], [5, -6, 5], range(1, 3)]
INDICES += [
    np.array([1, 4])[::-1],
    torch.tensor([4, 0], dtype=torch.int32),
    MASK,
    MASK.tolist(),
    MASK & False,
]


def quantized(format, *shape, **options):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * 3
    return qk.quantize(x.bfloat16(), format, **options)


def assert_has_values(q, values):
    assert_same_bits(q.dequantize(), values)
    # The constructor's checks, which indexing skips.
    rebuilt = qk.QTensor(**q.named_parts(), format=q.format, shape=q.shape, dtype=q.dtype, batched=q.batched)
    assert_same_bits(rebuilt, q)


def assert_selects(q, index):
    plain = index.copy() if isinstance(index, np.ndarray) else index
    assert_has_values(q[index], q.dequantize()[plain])


@pytest.mark.parametrize("shape", [(6, 37), (6, 3, 37), (6, 0, 37), (6, 0)], ids=str)
@pytest.mark.parametrize("format", ONE_ROW_OR_ALL, ids=str)
def test_any_rows_can_be_selected(format, shape):
    q = quantized(format, *shape)
    for index in [*INDICES, torch.tensor([[1, 2], [0, 1]])]:
        assert_selects(q, index)


@pytest.mark.parametrize("format", [*ONE_ROW_OR_ALL, TILES], ids=str)
def test_any_matrices_of_a_batch_can_be_selected(format):
    q = quantized(format, 6, 5, 37, batched=True)
    for index in INDICES:
        assert_selects(q, index)
        assert q[index].batched == (q[index].ndim == 3)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("index", [2, slice(1, 3), slice(None, None, 2)], ids=str)
@pytest.mark.parametrize("format", ["fp8", "int4_zp", "nvfp4"])
def test_integers_and_slices_give_views(format, index, batched):
    q = quantized(format, *((4, 3, 37) if batched else (4, 37)), batched=batched)
    for part, whole in zip(q[index].parts, q.parts, strict=True):
        assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("format", "shape", "whole", "cut"),
    [
        (TILES, (9, 19), [(4, 8), (4, None), (None, 4), (3, 3), -1, []], [(0, 3), (1, 8), 0, (0, 9, 2), [0]]),
        (TILES, (3, 19), [(0, 3)], [(0, 2), 2]),
        (TILES, (5, 2, 19), [(2, 4), (2, 5), 4], [(1, 3), 0]),
        (TILES, (3, 8, 19), [0, 1, (0, 3, 2), [2, 0]], []),
        (TILES, (19,), [(8, 16), (8, None), (5, 5)], [3, (0, 9), [1]]),
        (Format("int3"), (19,), [3, (1, 12, 3), [7, 2]], []),
        (Format("e4m3", (1, 1)), (19,), [3, (1, 12, 3), [7, 2]], []),
        (Format("int8"), (0, 19), [(None,), []], []),
    ],
)
def test_only_whole_blocks_can_be_selected(format, shape, whole, cut):
    q = quantized(format, *shape)
    for index in whole:
        assert_selects(q, slice(*index) if isinstance(index, tuple) else index)
    for index in cut:
        with pytest.raises(ValueError, match=r"cuts a block.*blocks of (4 rows|8 columns)"):
            q[slice(*index) if isinstance(index, tuple) else index]


@pytest.mark.parametrize("format", ["int4", "int8_tensor", TILES], ids=str)
def test_a_bad_index_is_refused(format):
    q = quantized(format, 6, 8)
    for index in (6, -7, [0, 6], MASK[:5], torch.ones(2)):
        with pytest.raises(IndexError):
            q[index]
    with pytest.raises(ValueError, match="step"):
        q[::-1]
    with pytest.raises(TypeError, match="float"):
        q[1.0]
    with pytest.raises(IndexError, match=r"shape \(\)"):
        quantized(format)[0]
    with pytest.raises(ValueError, match="flat list"):
        quantized(format, 2, 4, 8, batched=True)[torch.zeros(2, 2).long()]


@pytest.mark.parametrize(
    "index", [(slice(None), 3), (1, 2), (..., 0), None, torch.ones(6, 8).bool()], ids=repr
)
def test_another_dimensions_index_gets_the_values(index):
    q = quantized("int4", 6, 8)
    with pytest.warns(UserWarning, match="__getitem__"):
        assert_same_bits(q[index], q.dequantize()[index])


def test_iterating_gives_the_rows():
    q = quantized("int4_zp", 3, 8)
    assert_same_bits(torch.stack([row.dequantize() for row in q]), q.dequantize())


@pytest.mark.parametrize("shape", [(10, 37), (10, 3, 37), (21,)], ids=str)
@pytest.mark.parametrize("format", ["int8", "fp8_tensor", TILES, Format("e2m3", (-1, 4), "e4m3")], ids=str)
def test_cat_undoes_slicing(format, shape):
    q = quantized(format, *shape)
    assert_same_bits(qk.cat([q[:0], q[:8], q[8:], q[:0]]), q)
    assert_same_bits(qk.cat([q[:0], q[:0]]), q[:0])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4_zp", {}),
        ("mxfp6", {}),
        ("nvfp4", {"scale": 0.5}),
        ("nvfp4", {"batched": True}),
        (TILES, {"batched": True}),
    ],
)
def test_cat_joins_tensors_quantized_apart(format, options):
    tensors = [quantized(format, count, 3, 37, **options) for count in (2, 0, 5)]
    assert_has_values(qk.cat(tensors), torch.cat([q.dequantize() for q in tensors]))


def test_cat_repacks_a_row_that_ends_inside_a_byte():
    tensors = [quantized(Format("int3", (1, 5)), count) for count in (5, 12)]
    assert_has_values(qk.cat(tensors), torch.cat([q.dequantize() for q in tensors]))


def test_a_shared_scale_may_be_nan_or_differ_in_an_empty_tensor():
    nans = [qk.quantize(torch.full((1, 2), torch.nan), "int8_tensor") for _ in range(2)]
    assert qk.cat([qk.quantize(torch.ones(0, 2), "int8_tensor"), *nans]).dequantize().isnan().all()


ZERO_POINTS = [
    qk.quantize(torch.ones(1, 4), Format("int4", (-1, -1), zero_point=True), scale=1, zero_point=z)
    for z in (0, 1)
]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "at least one"),
        ([quantized("int8")], "dimension"),
        ([quantized("int4", 2, 8), quantized("nf4", 2, 8)], "format: int4 and nf4"),
        ([quantized("int4", 2, 8), quantized("int4", 2, 7)], r"\(2, 8\) and \(2, 7\)"),
        ([quantized("int4", 2, 8), qk.quantize(torch.ones(2, 8), "int4")], "dtype"),
        ([quantized("int4", 2, 8), quantized("int4", 2, 8).to("meta")], "device"),
        ([quantized("int4", 2, 2, 8), quantized("int4", 2, 2, 8, batched=True)], "batched"),
        ([quantized("int8_tensor", 2, 8), quantized("int8_tensor", 3, 8)], "differ in scale"),
        ([quantized("nvfp4", 2, 8), quantized("nvfp4", 3, 8)], "differ in global_scale"),
        (ZERO_POINTS, "differ in zero_point"),
        ([quantized(TILES, 3, 8), quantized(TILES, 4, 8)], r"\(3, 8\) ends inside a block"),
    ],
)
def test_cat_refuses(tensors, message):
    with pytest.raises(ValueError, match=message):
        qk.cat(tensors)
