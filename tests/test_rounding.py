"""The scale search and GPTQ, against plain torch, on every instruction set."""

import pytest
import torch

import qkernels as qk
from qkernels import _C, ops
from qkernels.algorithms.rounding import ROUNDERS, Moments, Unsuitable
from qkernels.algorithms.rounding.grid import Grid

FORMATS = [
    *qk.FORMATS,
    "int2:1:16:bf16:floor:zp",
    "int3:1:64:fp16:floor:zp",
    "int5:4:24:fp32:floor",
    "int4:-1:-1:fp32:floor:zp",
    "nf4:1:32:fp16:floor",
    "e2m1:1:32:e8m0:rceil",
]


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


W = randn(37, 150) * randn(150, seed=1).div(2).exp()  # Both axes end in a short block.
X = randn(600, 150, seed=2) @ (torch.eye(150) + randn(150, 12, seed=3) @ randn(12, 150, seed=4) / 6)
H = X.t() @ X / len(X) + torch.eye(150) / 20  # Shrunk, as the driver's is.
MOMENTS = Moments(len(X), H.diagonal(), H)


def rounded(rounding, format, weight=W, moments=MOMENTS):
    return ROUNDERS[rounding](moments)(weight, qk.formats.as_format(format), None)


def layout(q):
    return q.format, q.shape, {name: (t.shape, t.dtype) for name, t in q.named_parts().items()}


def raw(q):
    return [t.cpu().flatten().view(torch.uint8).tolist() for t in q.named_parts().values()]


@pytest.mark.parametrize("format", FORMATS)
def test_each_rounding_beats_the_one_before_in_the_same_layout(format):
    results = [rounded(name, format) for name in ("nearest", "search", "gptq")]
    nearest, search, gptq = (q.dequantize() - W for q in results)
    assert layout(results[0]) == layout(results[1]) == layout(results[2])
    assert (search.square() @ H.diagonal()).sum() <= (nearest.square() @ H.diagonal()).sum() * 1.001
    assert (X @ gptq.t()).norm() < 0.75 * (X @ search.t()).norm()


@pytest.mark.parametrize("format", ["int4_group", "int3:1:32:fp16:floor:zp", "nvfp4", "mxfp4", "nf4"])
def test_the_search_gains_and_no_block_loses(format):
    w = W[:, :128]
    size = qk.formats.as_format(format).block[1]
    nearest, search = (
        (rounded(name, format, w, None).dequantize() - w).view(-1, size).square().sum(1)
        for name in ("nearest", "search")
    )
    assert (search <= nearest * 1.0001).all() and search.sum() < 0.97 * nearest.sum()


def test_the_search_is_near_the_best_of_all_scales_and_zero_points():
    w, importance = W[:8, :32], H.diagonal()[:32]
    scales = torch.linspace(0.3, 1.3, 200)[:, None, None] * (w.amax(1) - w.amin(1))[:, None] / 7
    zeros = torch.arange(-4.0, 4)[:, None, None, None]
    values = (((w / scales).round() + zeros).clamp(-4, 3) - zeros) * scales
    best = ((values - w).square() @ importance).amin((0, 1)).sum()
    found = rounded("search", "int3:1:32:fp32:floor:zp", w, Moments(1, importance)).dequantize()
    assert ((found - w).square() @ importance).sum() < 1.05 * best


@pytest.mark.parametrize("format", ["int4_zp", "int4_group", "nvfp4", "mxfp6", "nf4", "fp8_block"])
def test_the_search_gives_the_same_bits_everywhere(format, device, set_threads):
    set_threads(3)
    found = raw(rounded("search", format, W.to(device), Moments(1, H.diagonal().to(device))))
    set_threads(1)
    before = _C.cpu_isa()
    _C.set_cpu_isa("scalar")
    try:
        assert found == raw(rounded("search", format))
    finally:
        _C.set_cpu_isa(before)


@pytest.mark.parametrize("format", ["int4", "int3:1:64:fp16:floor:zp"])
def test_gptq_is_the_papers_update(format, device):
    format = qk.formats.as_format(format)
    gptq = ROUNDERS["gptq"](Moments(len(X), H.diagonal().to(device), H.to(device)))
    grid, order = Grid.search(W, format, gptq.importance.cpu(), None), gptq.order.cpu()
    upper = torch.linalg.cholesky(H.double()[order][:, order].inverse(), upper=True)
    w, top = W.double()[:, order], 2 ** (int(format.element[3:]) - 1)
    for i, block in enumerate(order // format.block[1]):
        scale, zero = grid.multiplier[:, block], grid.zero_point[:, block] if format.zero_point else 0
        value = (((w[:, i] / scale).round() + zero).clamp(-top, top - 1) - zero) * scale
        w[:, i:] -= torch.outer((w[:, i] - value) / upper[i, i], upper[i, i:])
    differs = (gptq(W.to(device), format, None).dequantize().cpu()[:, order] - w).abs() > 1e-4
    assert differs.any(1).sum() <= 2  # A near tie sends the rest of its row another way.


@pytest.mark.parametrize("rounding", ["search", "gptq"])
@pytest.mark.parametrize("format", ["int4", "int4:1:32:bf16:floor:zp", "nvfp4", "mxfp4", "nf4", "fp8"])
def test_zero_tiny_and_huge_weights_stay_finite(format, rounding):
    for factor in (0, 1e-38, 1e-20, 1e30):
        w = W * factor
        w[3] = 0
        values = rounded(rounding, format, w).dequantize()
        assert values.isfinite().all() and not values[3].any()
        assert (values - w).double().norm() <= 1.01 * w.double().norm()


def test_gptq_refuses_a_matrix_that_damping_cannot_mend():
    with pytest.raises(Unsuitable, match="singular"):
        ROUNDERS["gptq"](Moments(600, H.diagonal(), -H))


def test_the_operators_check_their_arguments():
    key, ones = qk.FORMATS["int4"].key, torch.ones(4, 8)
    with pytest.raises(ValueError, match="importance"):
        ops.search_scales(ones, key, torch.ones(7), 1.0)
    with pytest.raises(ValueError, match="not empty"):
        ops.search_scales(ones[:0], key, torch.ones(8), 1.0)
    with pytest.raises(ValueError, match="coupling"):
        ops.round_columns(ones, ones, torch.ones(4, 3), key, ones, None)
    with pytest.raises(ValueError, match="multiplier"):
        ops.round_columns(ones, ones, torch.ones(4, 4), key, ones[1:], None)
