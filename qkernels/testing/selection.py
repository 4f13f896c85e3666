"""What `qkernels check` runs: a few seconds' worth of the cases, which between them reach every kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels import reference
from qkernels.compat import trtllm
from qkernels.compat.modelopt import tensor_quant as integers
from qkernels.compat.modelopt import tensor_quant_fp8 as fp8
from qkernels.compat.modelopt import tensor_quant_mx as mx
from qkernels.testing import cases, checks

Judge = Callable[[Any], None]  # Raises AssertionError for a wrong result.


class Trial(NamedTuple):
    """A function on one case."""

    group: str
    case: cases.Case
    kernel: Callable[..., Any]
    prepare: Callable[..., Judge]  # Given the case's inputs on the CPU.
    gpu_only: bool = False

    def make_judge(self) -> Judge:
        return self.prepare(**self.case.inputs())


def _same_bits(formula: Callable[..., Any], /, **inputs: Any) -> Judge:
    def flat(result: Any) -> list[Any]:
        return pytree.tree_leaves(result, is_leaf=lambda value: isinstance(value, qk.QTensor))

    expected = flat(formula(**inputs))

    def judge(result: Any) -> None:
        for actual, right in zip(flat(result), expected, strict=True):
            checks.assert_same_bits(actual, right)

    return judge


def _within_bound(check: Callable[..., None], /, **inputs: Any) -> Judge:
    return lambda out: check(out, **inputs, tensor_cores=out.is_cuda)


def _fused(function: str, /, **inputs: Any) -> Judge:
    return lambda q: checks.check_fused(q, function, inputs)


def _attention(**inputs: Any) -> Judge:
    return lambda out: checks.check_attention(out, **inputs)


def _exact(name: str, chosen: Iterable[cases.Case]) -> Iterator[Trial]:
    kernel = (lambda q, dtype: q.dequantize(dtype)) if name == "dequantize" else getattr(qk, name)
    return (Trial(name, case, kernel, partial(_same_bits, getattr(reference, name))) for case in chosen)


def _products(name: str, chosen: Iterable[cases.Case], gpu_only: bool = False) -> Iterator[Trial]:
    check: Callable[..., None] = checks.check_product if name == "linear" else checks.check_grouped
    return (Trial(name, case, getattr(qk, name), partial(_within_bound, check), gpu_only) for case in chosen)


# These have their own arithmetic, which the portable CPU kernels stand for.
_ADAPTERS: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "fake_tensor_quant": lambda x, amax: integers.fake_tensor_quant_with_axis(x, amax, 0),
    "fake_e4m3fy": lambda x, amax: fp8.fake_e4m3fy(x, amax[0]),
    "INT4": lambda x, amax: _round_trip(integers.INT4_quantize, integers.INT4_dequantize, x, amax),
    "NF4": lambda x, amax: _round_trip(integers.NF4_quantize, integers.NF4_dequantize, x, amax),
    "fused_amax_convert": lambda x, amax: mx.fused_amax_convert(x, 32, mx.Types.E2M1, mx.Types.E8M0),
    "quantize_tensor": lambda x, amax: trtllm.quantize_tensor(x, 20.0),
    "quantize_per_token": lambda x, amax: trtllm.quantize_per_token(x),
}


def _round_trip(there: Callable[..., Tensor], back: Callable[..., Tensor], x: Tensor, amax: Tensor) -> Tensor:
    return back(there(x, amax, x.shape[1]), amax, x.shape[1])


def _adapters() -> Iterator[Trial]:
    for name, dtype, cols in itertools.product(_ADAPTERS, cases.DTYPES, [2064, 70]):
        call = _ADAPTERS[name]
        yield Trial("compat", cases.AdapterCase(name, (9, cols), dtype), call, partial(_same_bits, call))


def trials(gpu: bool) -> Iterator[Trial]:
    """With `gpu`, also those that are only worth running on one."""
    # Steps are prime, so that they fall on other dtypes, shapes and values from one format to the next.
    casts = [*cases.CASTS[::11], *cases.LARGE_CASTS[::7]]
    yield from _exact("quantize", [*casts, *cases.ROTATED_CASTS[::5], *cases.BATCHED_CASTS[::11]])
    yield from _exact("fake_quantize", [case for case in casts if case.fakes])
    yield from _exact("dequantize", cases.STORED[::3])
    yield from _exact("hadamard", cases.HADAMARDS[::7])
    yield from _exact("embedding", cases.EMBEDDINGS[::5])
    for case in [*cases.FUSED[::7], *cases.LARGE_FUSED[::5]]:
        name = f"{case.function}_quantize"
        yield Trial(name, case, getattr(qk, name), partial(_fused, case.function))
    yield from _products("linear", [*cases.PRODUCTS[::7], *cases.LARGE_PRODUCTS[::7]])
    yield from _products("grouped_linear", cases.GROUPED[::7])
    for attention in [*cases.ATTENTION[::7], cases.LARGE_ATTENTION[0]]:
        yield Trial("attention", attention, qk.attention, _attention)
    yield from _adapters()
    if gpu:
        # A GPU has many more kernels to choose from, so it gets every format's common shapes.
        whole = [case for case in cases.CASTS + cases.LARGE_CASTS if case.shape in [(4, 384), (261, 640)]]
        for trial in [
            *_exact("quantize", whole),
            *_exact("fake_quantize", whole),
            *_exact("dequantize", cases.STORED),
        ]:
            yield trial._replace(gpu_only=True)
        products = [case for case in cases.PRODUCTS if case.values == "codes"]
        yield from _products("linear", [*products, *cases.LARGE_PRODUCTS, *cases.GPU_PRODUCTS], gpu_only=True)
        yield from _products("grouped_linear", cases.GPU_GROUPED, gpu_only=True)
