"""Seeded property tests: drawn formats, shapes, layouts, dtypes, thread counts and bit patterns."""

import contextlib
import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels import Format, QTensor, reference
from qkernels.testing.cases import (
    DTYPES,
    INTEGERS_OF_SIZE,
    SCALES,
    VALUES,
    given_parts,
    on_threads,
    random_bits,
    sample,
    stored,
)
from qkernels.testing.checks import assert_same_bits, check_fused, check_grouped, check_product


def valid_formats(block):
    tables = (qk.formats.ELEMENTS, qk.formats.SCALES, qk.formats.SCALE_RULES, (False, True))
    for element, scale, rule, zero_point in itertools.product(*tables):
        with contextlib.suppress(ValueError):
            yield Format(element, block, scale, rule, zero_point)


# Sizes cluster around the multiples of 8 where vectors, bytes and blocks end.
sizes = st.integers(0, 40) | st.builds(lambda n, off: 8 * n + off, st.integers(1, 40), st.integers(-1, 1))
block_sizes = st.sampled_from([-1, 1, 16, 32, 64, 128, 2**62]) | st.integers(1, 50)
formats = st.sampled_from(list(qk.FORMATS.values())) | st.tuples(
    st.just(1) | block_sizes, block_sizes
).flatmap(lambda block: st.sampled_from(list(valid_formats(block))))
shapes = st.builds(lambda leading, cols: (*leading, cols), st.lists(st.integers(1, 7), max_size=2), sizes)
shapes |= st.tuples(sizes, sizes)
dtypes = st.sampled_from(DTYPES)
generators = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))
stored_kinds = st.sampled_from(["normal", "signed"])
thread_counts = st.integers(1, 5)


def rotations(cols):
    return st.sampled_from([2**power for power in range(9) if cols % 2**power == 0])


def laid_out(draw, tensor, device):
    """The same values on `device`, at a drawn offset, with drawn gaps and order of dimensions."""
    if isinstance(tensor, QTensor):
        return pytree.tree_map(lambda part: laid_out(draw, part, device), tensor)
    if not isinstance(tensor, torch.Tensor):
        return tensor
    offset, strides, span = draw(st.integers(0, 9)), [0] * tensor.dim(), 1
    dense, dimensions = draw(st.booleans()), list(reversed(range(tensor.dim())))
    for dimension in dimensions if dense else draw(st.permutations(dimensions)):
        strides[dimension] = span + (0 if dense else draw(st.integers(0, 2)))
        span = strides[dimension] * max(tensor.shape[dimension], 1)
    buffer = torch.empty(offset + span, dtype=tensor.dtype, device=device)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def all_laid_out(draw, inputs, device):
    return {name: laid_out(draw, value, device) for name, value in inputs.items()}


def draw_values(draw, shape, dtype, generator):
    x = sample(shape, dtype, draw(st.sampled_from(VALUES)), generator)
    bits, half = x.view(-1).view(INTEGERS_OF_SIZE[dtype.itemsize]), 2 ** (8 * dtype.itemsize - 1)
    for pattern in draw(st.lists(st.integers(-half, half - 1), max_size=min(3, len(bits)))):
        bits[draw(st.integers(0, len(bits) - 1))] = pattern
    return x


@settings(max_examples=200)
@given(st.data(), formats, shapes, dtypes, st.sampled_from([None, None, *SCALES]), generators, thread_counts)
def test_casts_match_the_reference(device, data, format, shape, dtype, scale, generator, threads):
    inputs = {"x": draw_values(data.draw, shape, dtype, generator), "format": format}
    inputs |= given_parts(scale, format, shape, generator)
    out = laid_out(data.draw, torch.zeros(shape, dtype=dtype), device)
    on_threads(qk.fake_quantize, threads)(**all_laid_out(data.draw, inputs, device), out=out)
    assert_same_bits(out, reference.fake_quantize(**inputs))

    if data.draw(st.booleans()):
        inputs["smooth"] = draw_values(data.draw, shape[-1:], data.draw(dtypes), generator)
    inputs["rotate"] = data.draw(st.none() | rotations(shape[-1]))
    q = on_threads(qk.quantize, threads)(**all_laid_out(data.draw, inputs, device))
    assert_same_bits(q, reference.quantize(**inputs))
    dtype = data.draw(dtypes)
    assert_same_bits(
        laid_out(data.draw, q, device).dequantize(dtype), reference.dequantize(q.to("cpu"), dtype)
    )


@settings(max_examples=120)
@given(st.data(), st.none() | formats, formats, shapes, sizes, dtypes, generators, thread_counts)
def test_products_are_within_their_bound(
    device, data, x_format, w_format, shape, n, dtype, generator, threads
):
    x, bias = (sample(size, dtype, "normal", generator) for size in (shape, (n,)))
    inputs = {
        "x": stored(x_format, shape, dtype, data.draw(stored_kinds), generator) if x_format else x,
        "w": stored(w_format, (n, shape[-1]), dtype, data.draw(stored_kinds), generator),
        "bias": data.draw(st.sampled_from([None, bias])),
        "activation": data.draw(st.sampled_from([None, "relu", "gelu", "silu"])),
        "out_dtype": data.draw(st.none() | dtypes),
    }
    check_product(
        on_threads(qk.linear, threads)(**all_laid_out(data.draw, inputs, device)),
        **inputs,
        tensor_cores=device == "cuda",
    )


@settings(max_examples=80)
@given(st.data(), sizes, sizes, sizes, dtypes, generators, thread_counts)
def test_int8_products_of_any_bits_are_exact(device, data, m, n, k, dtype, generator, threads):

    def operand(rows):
        name = data.draw(st.sampled_from(["int8", "int8_tensor"]))
        scale = draw_values(data.draw, qk.FORMATS[name].scale_shape(rows, k), torch.float32, generator)
        return QTensor(random_bits((rows, k), torch.int8, generator), scale, name, dtype=dtype)

    inputs = {"x": operand(m), "w": operand(n), "bias": draw_values(data.draw, (n,), dtype, generator)}
    inputs["activation"] = data.draw(st.sampled_from([None, "relu"]))
    assert_same_bits(
        on_threads(qk.linear, threads)(**all_laid_out(data.draw, inputs, device)), reference.linear(**inputs)
    )


@settings(max_examples=80)
@given(st.data(), st.sampled_from(["rms_norm", "layer_norm", "glu"]), formats, shapes, dtypes, generators)
def test_fused_casts_are_within_their_bound(device, data, function, format, shape, dtype, generator):
    x, other = (sample(shape, dtype, "normal", generator) for _ in range(2))
    parts = given_parts(data.draw(st.sampled_from([None, None, "one", "each"])), format, shape, generator)
    inputs = {"format": format, **parts}
    if function == "glu":
        inputs.update(gate=x, up=other, activation=data.draw(st.sampled_from(["relu", "gelu", "silu"])))
    else:
        inputs.update(x=x, eps=1e-5, residual=data.draw(st.sampled_from([None, other])))
        for name in ["weight", "bias"] if function == "layer_norm" else ["weight"]:
            inputs[name] = sample(shape[-1:], data.draw(dtypes), "normal", generator)
    check_fused(
        on_threads(getattr(qk, f"{function}_quantize"), data.draw(thread_counts))(
            **all_laid_out(data.draw, inputs, device)
        ),
        function,
        inputs,
    )


@settings(max_examples=60)
@given(st.data(), shapes, dtypes, generators, thread_counts)
def test_hadamard_matches_the_reference(device, data, shape, dtype, generator, threads):
    inputs = {"x": draw_values(data.draw, shape, dtype, generator), "size": data.draw(rotations(shape[-1]))}
    actual = on_threads(qk.hadamard, threads)(**all_laid_out(data.draw, inputs, device))
    assert_same_bits(actual, reference.hadamard(**inputs))


@settings(max_examples=80)
@given(st.data(), formats, st.tuples(st.integers(0, 4), st.integers(0, 9), sizes), dtypes, generators)
def test_batched_casts_match_the_reference(device, data, format, shape, dtype, generator):
    inputs = {"x": draw_values(data.draw, shape, dtype, generator), "format": format, "batched": True}
    inputs |= given_parts(data.draw(st.sampled_from([None, *SCALES])), format, shape, generator, batched=True)
    q, expected = qk.quantize(**all_laid_out(data.draw, inputs, device)), reference.quantize(**inputs)
    assert_same_bits(q, expected)
    assert_same_bits(laid_out(data.draw, q, device).dequantize(), reference.dequantize(expected))


@settings(max_examples=60)
@given(st.data(), formats, st.integers(1, 40), sizes, dtypes, generators, thread_counts)
def test_embeddings_match_the_reference(device, data, format, rows, cols, dtype, generator, threads):
    ids = data.draw(st.lists(st.integers(0, rows - 1), max_size=20))
    inputs = {
        "ids": torch.tensor(ids, dtype=data.draw(st.sampled_from([torch.int32, torch.int64]))),
        "w": stored(format, (rows, cols), dtype, "bits", generator),
        "out_dtype": data.draw(st.none() | dtypes),
    }
    actual = on_threads(qk.embedding, threads)(**all_laid_out(data.draw, inputs, device))
    assert_same_bits(actual, reference.embedding(**inputs))


@settings(max_examples=80)
@given(st.data(), st.none() | formats, formats, st.integers(0, 50), st.integers(0, 40), sizes, generators)
def test_grouped_products_are_within_their_bound(device, data, x_format, w_format, m, n, k, generator):
    ends, dtype = sorted(data.draw(st.lists(st.integers(0, m), max_size=5))), data.draw(dtypes)
    x, bias = (sample(size, dtype, "normal", generator) for size in ((m, k), (len(ends), n)))
    inputs = {
        "x": reference.quantize(x, x_format) if x_format else x,
        "w": stored(w_format, (len(ends), n, k), dtype, data.draw(stored_kinds), generator, batched=True),
        "offsets": torch.tensor(ends, dtype=torch.int32),
        "bias": data.draw(st.sampled_from([None, bias])),
        "activation": data.draw(st.sampled_from([None, "relu", "gelu", "silu"])),
    }
    out = on_threads(qk.grouped_linear, data.draw(thread_counts))(**all_laid_out(data.draw, inputs, device))
    check_grouped(out, **inputs, tensor_cores=device == "cuda")
