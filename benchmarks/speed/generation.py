"""The kernels of a language model: integer products with block scales, experts, and attention on a cache."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import qkernels as qk
from qkernels.functional import quantized_linear

from . import ggml
from .products import FP32_TOLERANCE, TOLERANCE_OF_BITS, error_against, onnxruntime_call
from .race import Call, Contender, Race, Races, Target, relative_error

# Inputs and weights.
PAIRS = {
    "int4_group": "int8_group",
    "int4_zp": "int8_group",
    "int4": "int8",
    "mxfp4": "int8_group",
    "nvfp4": "int8_group",
    "int8_group": "int8_group",
    "int8": "int8",
}
UNCACHED_BYTES = 256 << 20


def ours(x: Tensor, w: qk.QTensor, weight: str, checked: bool = True) -> Contender:
    """The time includes quantizing x, as the peers' does."""
    call = partial(quantized_linear, x, w, None, PAIRS[weight])
    error = error_against(qk.fake_quantize(x, PAIRS[weight]), w.dequantize()) if checked else None
    return Contender(f"{PAIRS[weight]} × {weight}", lambda: call, error, FP32_TOLERANCE)


def readers(parts: tuple[Tensor, ...]) -> list[Contender]:
    """Torch's quickest ways through the same bytes."""
    words = torch.cat([part.flatten().view(torch.uint8) for part in parts]).view(torch.int32)
    floats = (words & 0x3FFFFFFF | 0x20000000).view(
        torch.float32
    )  # No subnormals, which some cores are slow at.
    return [Contender("reading: sum", lambda: floats.sum), Contender("reading: amax", lambda: words.amax)]


def uncached_race(weight: str, device: torch.device) -> Race:
    x, rows = torch.randn(1, 4096, device=device), qk.quantize(torch.randn(1024, 4096, device=device), weight)
    copies = UNCACHED_BYTES // rows.nbytes
    w = qk.cat([rows] * copies)
    contender, read = ours(x, w, weight, checked=False), readers(w.parts)
    expected = (qk.fake_quantize(x, PAIRS[weight]).double() @ rows.dequantize().double().T).repeat(1, copies)
    contender.error = partial(relative_error, expected=expected)
    work = f"one row times 256 MB of {'MXFP4' if weight == 'mxfp4' else 'integers'}, against reading them"
    return Race([*read, contender], [Target(work, contender.name, tuple(c.name for c in read), 0.85)])


def matmul_nbits(x: Tensor, w: Tensor) -> Call:
    """At its accuracy level 4, which quantizes x to int8."""
    q, (n, k) = qk.quantize(w, "int4_group"), w.shape
    constants = {
        "b": (q.data ^ 0x88).view(n, k // 32, 16).numpy(),
        "scales": q.scale.float().flatten().numpy(),
    }
    return onnxruntime_call("MatMulNBits", x, constants, K=k, N=n, bits=4, block_size=32, accuracy_level=4)


def many_rows_race(device: torch.device) -> Race:
    x, w = torch.randn(512, 4096, device=device), torch.randn(4096, 4096, device=device)
    contenders = [ours(x, qk.quantize(w, weight), weight) for weight in reversed(PAIRS)]
    peers = {"llama.cpp q4_0": partial(ggml.product, "q4_0"), "onnxruntime MatMulNBits": matmul_nbits}
    for name, make in peers.items():
        error = error_against(x, w)
        contenders.append(Contender(name, partial(make, x, w), error, TOLERANCE_OF_BITS[4], True, True))
    w4a8 = "int8_group × int4_group"
    targets = [Target("W4A8, m = 512, against int8 × int8", w4a8, ("int8 × int8",), 0.7)]
    targets += [Target(f"W4A8, m = 512, against {name}", w4a8, (name,), 1) for name in peers]
    return Race(contenders, targets)


def bf16_race(m: int, device: torch.device) -> Race:
    x, w = (torch.randn(rows, 4096, device=device, dtype=torch.bfloat16) for rows in (m, 4096))
    contenders = [Contender("bf16", lambda: partial(F.linear, x, w))]
    for weight in ("int4_group", "int4_zp", "mxfp4", "int8", "fp8"):
        q = qk.quantize(w, weight)
        error = error_against(x, q.dequantize(torch.float32))
        contenders.append(Contender(weight, partial(partial, qk.linear, x, q), error, 2**-8))
    work = "a bf16 x times 4-bit or 8-bit weights, m ≥ 64, against bf16"
    return Race(contenders, [Target(work, c.name, ("bf16",), 0.9) for c in contenders[1:]])


def attention_race(device: torch.device) -> Race:
    """The heads of an 8B Llama. Each call takes its next layer's cache, as generation does."""
    q = torch.randn(1, 32, 1, 128, device=device, dtype=torch.bfloat16)
    k, v = torch.randn(2, 1, 8, 4096, 128, device=device, dtype=torch.bfloat16)

    def over_layers(function: Call, store: Call) -> Call:
        caches = [(store(k), store(v)) for _ in range(16)]
        return lambda: [function(q, *cache) for cache in caches][-1]

    def contender(name: str, function: Call, store: Call) -> Contender:
        error = partial(relative_error, expected=qk.reference.attention(q.float(), store(k), store(v)))
        return Contender(name, partial(over_layers, function, store), error, 2**-6)

    def packed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With a group's heads as the tokens of one head, torch reads each key once."""
        return F.scaled_dot_product_attention(q.view(1, 8, 4, 128), k, v)

    grouped = partial(F.scaled_dot_product_attention, enable_gqa=True)
    contenders = [
        contender("torch bf16", grouped, torch.clone),
        contender("torch bf16, packed", packed, torch.clone),
    ]
    contenders.append(contender("bf16", qk.attention, torch.clone))
    contenders += [
        contender(f, qk.attention, partial(qk.quantize, format=f)) for f in ("int8", "fp8", "int4_group")
    ]
    work = "one query over 4,096 int8 tokens, against torch's attention on bf16"
    return Race(contenders, [Target(work, "int8", ("torch bf16", "torch bf16, packed"), 1.5)])


def experts_race(weight: str, input: str | None, device: torch.device) -> Race:
    """OLMoE's shape. The calls take turns at the experts, and at as many dense weights, so none is cached."""
    x = torch.randn(8, 2048, device=device)
    x = x if input is None else qk.quantize(x, input)
    experts = qk.quantize(torch.randn(64, 2048, 2048, device=device), weight, batched=True)
    dense = [qk.cat([experts[e] for e in range(first, 64, 8)]) for first in range(8)]
    offsets = [(torch.arange(64, device=device) % 8 == first).cumsum(0).int() for first in range(8)]
    expected, row = qk.reference.grouped_linear(x, experts, offsets[-1]), x[:1]
    contenders = [
        Contender("dense", lambda: lambda: [qk.linear(row, w) for w in dense]),
        Contender(
            weight,
            lambda: lambda: [qk.grouped_linear(x, experts, ends) for ends in offsets][-1],
            partial(relative_error, expected=expected),
            FP32_TOLERANCE,
        ),
    ]
    return Race(
        contenders,
        [Target("8 of 64 experts, one token, against the dense product", weight, ("dense",), 0.85)],
    )


def races(device: torch.device) -> Races:
    return {
        **{
            f"one row, uncached {weight}": partial(uncached_race, weight, device)
            for weight in PAIRS
            if weight != "nvfp4"
        },
        "integer products (512, 4096, 4096)": partial(many_rows_race, device),
        **{f"bf16 input {(m, 4096, 4096)}": partial(bf16_race, m, device) for m in (64, 512)},
        "attention, one query": partial(attention_race, device),
        **{
            f"experts, {input or 'float'} × {weight}": partial(experts_race, weight, input, device)
            for weight, input in [("int4_group", "int8_group"), ("int4_group", None), ("int8", "int8")]
        },
    }
