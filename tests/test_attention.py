"""Attention against the reference, and against torch's own for its shapes and gradients."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import qkernels as qk
from qkernels import reference
from qkernels.testing import cases
from qkernels.testing.cases import AttentionCase, on_threads
from qkernels.testing.checks import assert_same_bits, check_attention


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


@pytest.mark.parametrize("case", cases.ATTENTION + cases.LARGE_ATTENTION, ids=str)
def test_attention(case, device):
    check_attention(on_threads(qk.attention)(**case.inputs(device)), **case.inputs())


@pytest.mark.parametrize("case", cases.LARGE_ATTENTION, ids=str)
def test_threads_change_no_bit(case, device):
    assert_same_bits(*(on_threads(qk.attention, count)(**case.inputs(device)) for count in (1, 3)))


@pytest.mark.parametrize("bug", ["last key", "first key", "heads", "scale"])
def test_the_check_catches_a_planted_bug(bug):
    inputs = AttentionCase("int8", "int8", (1, 4, 2, 3, 300), (64, 64), causal=True).inputs()
    k, v, lower = inputs["k"].dequantize(), inputs["v"].dequantize(), torch.ones(3, 300).tril().bool()
    change = {
        "last key": {"k": k[:, :, :-1], "v": v[:, :, :-1]},
        "first key": {"causal": False, "mask": lower},
        "heads": {"k": k.repeat(1, 2, 1, 1), "v": v.repeat(1, 2, 1, 1)},
        "scale": {"scale": 0.126},
    }[bug]
    with pytest.raises(AssertionError, match="wrong"):
        check_attention(reference.attention(**inputs | change), **inputs)


# Of q, k, v and the mask.
SHAPES = [
    ((3, 8), (5, 8), (5, 6), (5,)),
    ((4, 3, 8), (2, 5, 8), (2, 5, 6), (3, 1)),
    ((2, 4, 3, 8), (1, 2, 5, 8), (2, 2, 5, 6), (4, 1, 5)),
    ((1, 4, 3, 8), (3, 2, 5, 8), (3, 2, 5, 6), (3, 1, 1, 5)),
    ((2, 4, 3, 8), (5, 8), (1, 5, 6), ()),
    ((2, 6, 3, 8), (2, 2, 5, 8), (2, 3, 5, 6), (2, 6, 3, 5)),
    ((2, 1, 3, 8), (2, 4, 5, 8), (2, 4, 5, 6), (3, 5)),
    ((2, 3, 4, 3, 8), (2, 3, 2, 5, 8), (2, 3, 2, 5, 6), (2, 1, 1, 3, 5)),
    ((2, 3, 4, 3, 8), (2, 1, 2, 5, 8), (3, 2, 5, 6), (3, 1, 3, 5)),
]


def torchs(q, k, v, mask):
    grouped = min(q.dim(), k.dim(), v.dim()) > 2 and q.shape[-3] > 1
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=grouped)


@pytest.mark.parametrize("format", [None, "int4_zp", "nvfp4"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_shapes_and_gradients_are_torchs(shapes, format):
    q, k, v, mask = floats = [randn(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    ours = [k, v]
    if format is not None:
        ours, floats = [qk.quantize(x.detach(), format) for x in ours], [q, mask]
        k, v = (x.dequantize() for x in ours)
    out, expected = qk.attention(q, *ours, mask=mask), torchs(q, k, v, mask)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(reference.attention(q, *ours, mask=mask), expected)
    grad = randn(*out.shape)
    torch.testing.assert_close(*(torch.autograd.grad(y, floats, grad) for y in (out, expected)))


def test_gradients_under_causal_and_a_mask_that_hides_every_key():
    q, k, v = floats = [randn(1, n, 6, 8, seed=i).requires_grad_() for i, n in enumerate((4, 2, 2))]
    options = {"mask": torch.arange(4) > 0, "causal": True, "scale": 0.7}
    out, expected = (f(q, k[:, :, :4], v[:, :, :4], **options) for f in (qk.attention, reference.attention))
    assert not out[:, :, :3].any() and out[:, :, 3:].all()
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), floats) for y in (out, expected)))


def test_second_derivatives():
    q, k = randn(2, 3, 8).requires_grad_(), randn(1, 5, 8).requires_grad_()

    def second(attend):
        (first,) = torch.autograd.grad(attend(q, k, k).square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (q, k))

    torch.testing.assert_close(second(qk.attention), second(reference.attention), atol=1e-4, rtol=1e-4)


def test_a_gradient_that_a_scale_would_miss_raises():
    k = qk.quantize(randn(2, 5, 8), "int8", scale=torch.tensor(0.1, requires_grad=True))
    with pytest.raises(RuntimeError, match="requires a gradient"):
        qk.attention(randn(2, 1, 8), k, k).sum().backward()


@pytest.mark.parametrize("format", ["int8", "fp8_tensor", "nvfp4"])
def test_keys_quantized_head_by_head(format):
    q, k = (
        randn(2, 6, 2, 16),
        qk.quantize(randn(3, 5, 16) * torch.tensor([1, 0.1, 3]).view(3, 1, 1), format, batched=True),
    )
    check_attention(qk.attention(q, k, k), q, k, k)


@pytest.mark.parametrize("queries", [1, 20])
def test_strides(queries, device):
    q = randn(2, queries, 4, 16).to(device).transpose(1, 2)
    k, v = (
        randn(2, 9, 2, 40).to(device).transpose(1, 2)[..., 3:19],
        randn(1, 2, 16, 9).to(device).mT.expand(2, -1, -1, -1),
    )
    mask = (randn(9, queries) > 0).to(device).T
    expected = qk.attention(q.contiguous(), k.contiguous(), v.contiguous(), mask=mask.contiguous())
    assert_same_bits(qk.attention(q, k, v, mask=mask), expected)


Q, K = torch.ones(2, 4, 3, 8), torch.ones(2, 2, 5, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": qk.quantize(Q, "int8")}, TypeError, "q is a QTensor"),
        ({"k": K.double()}, TypeError, "k is torch.float64"),
        ({"v": None}, TypeError, "v is a NoneType"),
        ({"mask": torch.ones(5).long()}, TypeError, "mask is torch.int64"),
        ({"causal": torch.ones(3, 5)}, TypeError, "True or False"),
        ({"scale": torch.ones(())}, TypeError, "scale is a Tensor"),
        ({"scale": math.inf}, ValueError, "scale is inf"),
        ({"q": torch.ones(8)}, ValueError, r"shapes \(8,\)"),
        ({"k": qk.quantize(K[..., :7], "int4")}, ValueError, "8 columns but k has 7"),
        ({"v": K[:, :, :4]}, ValueError, "5 tokens but v has 4"),
        ({"q": Q[:, :3]}, ValueError, "3 heads and k has 2"),
        ({"q": torch.ones(3, 4, 3, 8)}, ValueError, "do not broadcast"),
        ({"mask": torch.ones(2, 5)}, ValueError, r"mask has shape \(2, 5\).*\(2, 4, 3, 5\)"),
        ({"mask": torch.ones(1, 1, 1, 1, 5)}, ValueError, "mask has shape"),
        ({"k": K.to("meta")}, ValueError, "share a device"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=f"attention.*{message}"):
        qk.attention(**{"q": Q, "k": K, "v": K} | change)
