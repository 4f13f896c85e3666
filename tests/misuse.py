"""Calls every raw operator with wrong arguments. test_robustness.py runs this as a process of its own.

Each tensor's memory ends at an unreadable page, so reading or writing past it kills the process. The seed and
the number of random calls for each operator are the arguments.
"""

import collections
import ctypes
import faulthandler
import math
import mmap
import random
import sys

import torch
from calls import CALLS, record
from torch.utils import _pytree as pytree

import qkernels as qk

REFUSALS = (TypeError, ValueError, IndexError, RuntimeError, MemoryError)
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.int32]
DTYPES += [torch.bool, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu]
INTEGERS = [0, 1, -1, 2, -2, 3, 8, 9, 16, 32, 35, 63, 65, 128, 2**31, 2**44, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e-320, 1e300, math.inf, math.nan]
BLOCKS = ["1", "-1", "0", "-2", "3", "32", "7", str(2**62), str(2**63 - 1), str(2**64), "", "1e3"]
WORDS = ["", ":", "::::", "int8", "relu", "gelu", "silu", "rms_norm", "layer_norm", "é\0", "x" * 5000]

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(shape, dtype, contents=None):
    """Arbitrary bytes, or a copy of `contents`, against an unreadable page."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    end = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, end + mmap.PAGESIZE)
    memory[end - size : end] = random.randbytes(size)
    tensor = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=end - size).view(shape)
    assert mprotect(tensor.data_ptr() + size, mmap.PAGESIZE, 0) == 0
    return tensor if contents is None else tensor.copy_(contents.detach())


def wrong_tensors(tensor):
    shape, dtype = tuple(tensor.shape), tensor.dtype
    yield guarded(shape, dtype)
    yield from (guarded(shape, other) for other in DTYPES)
    shapes = [
        (),
        (0,),
        (1,),
        (1, 1),
        (2,),
        shape[1:],
        shape[::-1],
        (1, *shape),
        (*shape, 2),
        (math.prod(shape),),
    ]
    for index, size in enumerate(shape):
        shapes += [
            (*shape[:index], new, *shape[index + 1 :]) for new in (0, 1, max(size - 1, 0), size + 1, 2 * size)
        ]
    yield from (guarded(other, dtype) for other in shapes)
    yield guarded((), dtype).expand(shape)
    yield guarded(shape[::-1], dtype).permute(list(reversed(range(len(shape)))))
    for huge in [(2**50,), (2**31, 2**31), (2**50, *shape[-1:])]:
        yield guarded((), dtype).expand(huge)
    yield from (torch.empty(empty, dtype=dtype) for empty in [(2**60, 0), (0, 2**60), (2**31, 2**31, 0)])
    yield torch.empty(shape, dtype=dtype, device="meta")
    for kept in (0, max(tensor.nbytes - 1, 0)):
        freed = torch.zeros(shape, dtype=dtype)
        freed.untyped_storage().resize_(kept)
        yield freed
    if dtype is torch.float32:
        yield torch.ones(shape).to_sparse()


def wrong_words(word):
    yield from WORDS
    yield from (format.key for format in qk.FORMATS.values())
    fields = (word or "").split(":")
    if len(fields) >= 5:
        yield from (f"{word}:zp", word.removesuffix(":zp"), f"{word}:")
        choices = [qk.formats.ELEMENTS, BLOCKS, BLOCKS, qk.formats.SCALE_DTYPES, qk.formats.SCALE_RULES]
        for index, options in enumerate(choices):
            yield from (":".join([*fields[:index], option, *fields[index + 1 :]]) for option in options)


def wrong_lists(parts):
    yield from (None, [], parts[:-1], parts[::-1], [*parts, parts[-1]], [*parts[:-1], None])
    yield [guarded((2, *part.shape), part.dtype) for part in parts]
    for index, part in enumerate(parts):
        yield from ([*parts[:index], wrong, *parts[index + 1 :]] for wrong in wrong_tensors(part))


def wrong_values(parameter, value, arguments):
    kind = str(parameter.real_type)
    if isinstance(value, list):
        return list(wrong_lists(value))
    if "Tensor" in kind:
        others = [other for other in arguments if isinstance(other, torch.Tensor)]
        return [None, *others, *wrong_tensors(torch.ones(1) if value is None else value)]
    if "str" in kind:
        return [None, *wrong_words(value)]
    return [None, *(DTYPES if "ScalarType" in kind else FLOATS if "float" in kind else INTEGERS)]


def attempt(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except REFUSALS:
        return "refused"
    return "accepted"


def misuse_operator(op, arguments, rounds):
    arguments = pytree.tree_map_only(torch.Tensor, lambda a: guarded(a.shape, a.dtype, a), list(arguments))
    op(*arguments)
    pairs = zip(op._schema.arguments, arguments, strict=True)
    changes = [(i, wrong) for i, pair in enumerate(pairs) for wrong in wrong_values(*pair, arguments)]
    outcomes = {}
    for number, (index, wrong) in enumerate(changes):
        outcomes[number] = attempt(op, *arguments[:index], wrong, *arguments[index + 1 :])
    # One refused change hides the rest, so mixtures are mostly of those that passed alone.
    weights = [20 if outcomes[number] == "accepted" else 1 for number in range(len(changes))]
    for _ in range(rounds):
        changed = dict(random.choices(changes, weights, k=random.randint(2, 4)))
        yield attempt(op, *(changed.get(index, value) for index, value in enumerate(arguments)))
    yield from outcomes.values()


def misuse_qtensor(name):
    """A QTensor's attributes can be set to anything, past its constructor's checks."""
    x = torch.ones(3, 70)
    good = qk.quantize(x, name)
    changes = [(name, wrong) for name, part in good.named_parts().items() for wrong in wrong_tensors(part)]
    changes += [("format", format) for format in qk.FORMATS.values()]
    for part, wrong in changes:
        q = qk.quantize(x, name)
        setattr(q, part, wrong)
        yield from (attempt(q.dequantize), attempt(qk.linear, x, q), attempt(qk.linear, q, good))
        yield attempt(qk.embedding, torch.tensor([2, 0]), q)
        parts = dict(zip(good.format.parts, q.parts, strict=True), format=q.format, shape=x.shape)
        yield attempt(lambda parts=parts: qk.QTensor(**parts).dequantize())


def cache_calls():
    x, pages = torch.ones(2, 2, 20, 32), [torch.zeros(2, 2, 16, 38, dtype=torch.uint8)] * 2
    ops, key = torch.ops.qkernels, qk.FORMATS["int4_zp"].key
    yield ops.cache_write.default, (x, x, pages, key, 12)
    yield ops.cache_read.default, (pages, key, 32, 32, 12, 20, True, torch.float16)
    yield ops.cache_attention.default, (x[:, :, :1], pages, key, 32, 32, 12, 20, None, True, 1.0)


def main(seed, rounds):
    faulthandler.enable()
    random.seed(seed)
    isas, outcomes = qk.info()["cpu_isas"], collections.Counter()
    for name in CALLS:
        qk._C.set_cpu_isa(isa := random.choice(isas))
        print(name, "on", isa, flush=True)
        outcomes.update(misuse_operator(*record(name, torch.randn(3, 64))[-1], rounds))
    for op, arguments in cache_calls():
        print(op, flush=True)
        outcomes.update(misuse_operator(op, arguments, rounds))
    for name in ("int8", "fp8_block", "int4", "mxfp6", "nvfp4", "int4_zp"):
        qk._C.set_cpu_isa(isa := random.choice(isas))
        print("QTensor of", name, "on", isa, flush=True)
        outcomes.update(misuse_qtensor(name))
    print(outcomes["accepted"], "accepted,", outcomes["refused"], "refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
