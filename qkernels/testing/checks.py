"""Judges a kernel's result: by bits where the arithmetic fixes them, else by a bound from the inputs.

Each ``check_*`` takes a result on any device and the CPU inputs of its case, untouched by the kernel. It
raises AssertionError, also under ``python -O``.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from qkernels import reference
from qkernels.qtensor import QTensor, matrix_shape
from qkernels.reference.attention import per_head, scale_of, weights
from qkernels.reference.casts import matrices
from qkernels.reference.products import ACTIVATIONS, group_rows, is_exact_int8
from qkernels.reference.scales import LEAST_SCALES, Blocks, zero_points
from qkernels.testing.cases.inputs import INTEGERS_OF_SIZE, Inputs

LEAST_NORMAL_CODES = {"e4m3": 0x08, "e5m2": 0x04}


def assert_equal(actual: object, expected: object, what: str) -> None:
    if actual != expected:
        raise AssertionError(f"{what}: got {actual}, expected {expected}")


def assert_none(wrong: Tensor, what: str, **tensors: Tensor) -> None:
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        values = ", ".join(f"{name} {tensor[index].item()!r}" for name, tensor in tensors.items())
        raise AssertionError(f"{what}: {int(wrong.sum())} of {wrong.numel()} wrong, first {index}: {values}")


def assert_same_bits(actual: Any, expected: Tensor | QTensor | None, what: str = "values") -> None:
    """Tensors or QTensors. All NaNs count as the same bits; -0 and +0 do not."""
    if isinstance(expected, QTensor):
        for name in ("format", "shape", "dtype"):
            assert_equal(getattr(actual, name), getattr(expected, name), name)
        for name in ("global_scale", "scale", "zero_point", "data"):
            assert_same_bits(getattr(actual, name), getattr(expected, name), name)
    elif expected is None:
        assert_equal(type(actual), type(None), what)
    else:
        assert_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape), what)
        actual, expected = actual.detach().cpu(), expected.detach().cpu()
        integers = INTEGERS_OF_SIZE[expected.element_size()]
        wrong = actual.view(integers) != expected.view(integers)
        if wrong.any():
            assert_none(wrong & ~(actual.isnan() & expected.isnan()), what, got=actual, expected=expected)


def assert_between(actual: Tensor, low: Tensor, high: Tensor, what: str = "values") -> None:
    """NaN is right exactly where a bound is NaN."""
    actual, low, high = actual.double(), low.double(), high.double()
    right = torch.where(low.isnan() | high.isnan(), actual.isnan(), (low <= actual) & (actual <= high))
    assert_none(~right, what, got=actual, low=low, high=high)


def _aligned_sizes(q: QTensor) -> Tensor:
    """Magnitudes as FP8 tensor cores align them: a subnormal code counts as the least normal one."""
    sizes, least = q.data.view(torch.uint8) & 0x7F, LEAST_NORMAL_CODES[q.format.element]
    raised = torch.where(sizes == 0, sizes, sizes.clamp(min=least)).view(q.data.dtype)
    return reference.dequantize(q._with_parts((raised, *q.parts[1:]), q.shape), torch.float32).double().abs()


def check_product(
    out: Tensor,
    x: Tensor | QTensor,
    w: QTensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    tensor_cores: bool = False,
    rows: Any = ...,
) -> None:
    """Bits for int8 x int8. Otherwise c * sum(|x| |w|) around the fp64 product, and the output's rounding.

    Only the output's `rows` are judged.
    """
    out, out_dtype = out.cpu(), out_dtype or x.dtype
    assert_equal((out.shape, out.dtype), ((*x.shape[:-1], w.shape[0]), out_dtype), "output")
    slack: Tensor | float
    if is_exact_int8(x, w):
        if activation in (None, "relu"):
            expected = reference.linear(x, w, bias, activation=activation, out_dtype=out_dtype)
            assert_same_bits(out[rows], expected[rows])
            return
        exact, slack = reference.linear(x, w, bias, out_dtype=torch.float32).double()[rows], 0.0
    else:
        a, b = (reference.dequantize(v, torch.float32) if isinstance(v, QTensor) else v for v in (x, w))
        a, b = a[rows].double(), b.double()
        c, sizes = (w.shape[1] + 4) * 2.0**-23, (a.abs(), b.abs())
        if (
            tensor_cores
            and isinstance(x, QTensor)
            and x.format.element == w.format.element in LEAST_NORMAL_CODES
        ):
            c, sizes = c + 2.0**-6 + 2.0**-10, (_aligned_sizes(x)[rows], _aligned_sizes(w))
        elif tensor_cores:
            c += 2.0**-7
        exact, slack = a @ b.T, c * (sizes[0] @ sizes[1].T)
        if bias is not None:
            exact = exact + bias.double()
            slack = slack + 2.0**-23 * exact.abs()
    if activation in ("gelu", "silu"):
        slack = 1.13 * slack + 2.0**-20 * exact.abs()  # Their steepest slope, and their own error.
    exact = ACTIVATIONS[activation](exact)
    assert_between(out[rows], (exact - slack).to(out_dtype), (exact + slack).to(out_dtype))


def check_grouped(
    out: Tensor,
    x: Tensor | QTensor,
    w: QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    tensor_cores: bool = False,
) -> None:
    """Each expert's rows as a product of their own, then zeros. After bad offsets, all NaN."""
    out = out.cpu()
    assert_equal((out.shape, out.dtype), ((x.shape[0], w.shape[1]), out_dtype or x.dtype), "output")
    groups = group_rows(offsets, len(out))
    if groups is None:
        assert_none(~out.isnan(), "values after bad offsets", got=out)
        return
    for index, (rows, expert) in enumerate(zip(groups, matrices(w), strict=True)):
        own_bias = None if bias is None else bias[index]
        check_product(out, x, expert, own_bias, activation, out_dtype, tensor_cores=tensor_cores, rows=rows)
    rest = out[groups[-1].stop if groups else 0 :]
    assert_same_bits(rest, torch.zeros_like(rest), "rows past the last offset")


def check_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> None:
    """The fp64 result, as far as fp32 can move each score and then the sums, and the output's rounding."""
    shares, values = weights(q, k, mask, causal, scale), per_head(v, q)
    exact, largest = shares @ values, values.abs()
    assert_equal((out.shape, out.dtype), (exact.shape, q.dtype), "output")
    drift = (q.shape[-1] + 4) * abs(scale_of(q, scale)) * (q.double().abs() @ per_head(k, q).abs().mT)
    if mask is not None and mask.is_floating_point():
        drift = drift + mask.double().abs().nan_to_num(0, 0)
    # A term also has the error of its exponent's subtraction, and is dropped below e^-60.
    moved = shares * (2.0**-23 * (drift + 128)).clamp(max=50).expm1() + 2.0**-80 * (shares > 0)
    summing = (shares.shape[-1] + 4) * 2.0**-23
    slack = moved @ largest + (moved.sum(-1, keepdim=True) + summing) * (shares @ largest)
    assert_between(out.cpu(), (exact - slack).to(q.dtype), (exact + slack).to(q.dtype))


def unfused(function: str, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """What a fused kernel quantizes, in fp64, and how far fp32 arithmetic may stray from it."""
    if function == "glu":
        gate, up = inputs["gate"].double(), inputs["up"].double()
        return ACTIVATIONS[inputs["activation"]](gate) * up, 2.0**-19 * (gate * up).abs()
    x = (inputs["x"] if inputs.get("residual") is None else inputs["x"] + inputs["residual"]).double()
    weight, bias = inputs["weight"].double(), inputs.get("bias", torch.zeros(())).double()
    centred, drift = x, 0.0
    if function == "layer_norm":
        centred, drift = x - x.mean(-1, keepdim=True), x.abs().mean(-1, keepdim=True) / 4
    gain = weight * (centred.square().mean(-1, keepdim=True) + inputs["eps"]).rsqrt()
    return centred * gain + bias, 2.0**-17 * ((centred.abs() + drift) * gain.abs() + bias.abs())


def _check_scales(q: QTensor, part: str, low: Tensor, high: Tensor, **given: Any) -> None:
    """`part` lies between those of the narrowest and the widest values from `low` to `high`."""
    narrowest = reference.quantize(torch.zeros_like(low).clamp(low, high), q.format, **given)
    # A block of twice the columns holds both ends of each value.
    rows, cols = q.format.block
    doubled = dataclasses.replace(q.format, block=(rows, cols if cols == -1 else 2 * min(cols, 2**61)))
    widest = reference.quantize(torch.stack([low, high], -1).flatten(-2), doubled, **given)
    actual, least, most = (getattr(v, part) for v in (q, narrowest, widest))
    assert_equal((actual.dtype, actual.shape), (least.dtype, least.shape), part)
    if q.format.scale in LEAST_SCALES:  # A zero block's scale is 1, which bounds nothing.
        maybe_zero = (least == 1) & (most != 1)
        least, most = least.masked_fill(maybe_zero, 0), most.masked_fill(maybe_zero & (actual == 1), 1)
    assert_between(actual, least, most, part)


def _check_zero_points(q: QTensor, low: Tensor, high: Tensor, given: Tensor | int | None) -> None:
    shape = matrix_shape(q.shape)
    blocks = Blocks(q.format, *shape, q.device)
    if given is not None:
        assert_same_bits(q.zero_point, blocks.fill(torch.as_tensor(given, dtype=torch.int8)), "zero_point")
    elif q.zero_point is not None:
        least, most = (zero_points(v.reshape(shape), blocks, q.scale, q.format) for v in (high, low))
        assert_between(q.zero_point, least, most, "zero_point")


def check_fused(q: QTensor, function: str, inputs: Inputs) -> None:
    """Scales, zero points and codes are those of some values within fp32's error of the exact ones."""
    q, format = q.to("cpu"), inputs["format"]
    given = {name: inputs.get(name) for name in ("scale", "zero_point")}
    exact, slack = unfused(function, inputs)
    slack = slack.nan_to_num(0, 0, 0)
    low, high = (exact - slack).float(), (exact + slack).float()
    dtype = inputs["gate" if function == "glu" else "x"].dtype
    assert_equal((q.format, q.shape, q.dtype), (format, exact.shape, dtype), "output")

    scale = q.scale.float() if format.scale in LEAST_SCALES else q.scale
    if q.global_scale is not None:
        _check_scales(q, "global_scale", low, high, **given)
        _check_scales(q, "scale", low, high, scale=q.global_scale)
        format, scale = dataclasses.replace(format, scale="fp32"), q.scale.float() * q.global_scale
    else:
        _check_scales(q, "scale", low, high, **given)
    _check_zero_points(q, low, high, given["zero_point"])
    low, high = (
        reference.fake_quantize(v, format, scale=scale, zero_point=q.zero_point) for v in (low, high)
    )
    assert_between(reference.dequantize(q, torch.float32), low, high)
