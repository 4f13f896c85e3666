"""The CUDA kernels beside their H100 targets.

    python benchmarks/h100_targets.py [--json FILE]

Each kernel and its baseline are captured in CUDA graphs and replayed in turn, so launch overhead is left out
and both see the same clocks. The figure is a ratio of median times. Inputs are random, and either far larger
than the L2 cache or, where memory is the limit, rotated through enough copies to be. Every answer is checked.

Products have the layer shapes of 8B and 70B Llamas. The most telling contests come first, and the results
are saved after each, in case time runs out.

`--rehearse` runs the same code on the CPU at toy sizes. Its figures mean nothing.
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

import qkernels as qk
from qkernels import timing

Work = Callable[[], object]

REPLAYS = 7
ROTATED_BYTES = 256 << 20
# [n, k] of the attention's query and key projections, and of the MLP's way up and down.
LLAMA_8B = [(14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096)]
LLAMA_70B = [(28672, 8192), (8192, 28672), (8192, 8192), (1024, 8192)]
ROWS = [1, 16, 64, 512, 4096]
# A scale that depends on the whole tensor cannot be known until all of it has been read once.
READ_TWICE = {"int8_tensor", "fp8_tensor", "nvfp4"}


@dataclass(frozen=True)
class Setting:
    device: str
    shrink: int

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Contest:
    """The score is `weight` times the baseline's time over ours. Each side is the calls of one replay."""

    ours: list[Work]
    baseline: list[Work]
    right: bool
    weight: float = 1.0


def replayer(calls: list[Work], device: str) -> Callable[[], float]:
    """A function that runs the calls and returns the seconds that each took."""

    def run() -> None:
        for call in calls:
            call()

    sample = timing.graph_sampler(run, torch.device(device))
    return lambda: sample() / len(calls)


def close(actual: Tensor, expected: Tensor, tolerance: float = 0.02) -> bool:
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def cast(setting: Setting, operation: str, format: str, dtype: torch.dtype) -> Contest:
    """Bytes that must move, per second, over those of a copy."""
    x = setting.randn(16384 // setting.shrink, 8192 // setting.shrink, dtype=dtype)
    x[0, 0] = 8  # The tensor's largest value, so that the first rows alone have the same scales.
    q, out = qk.quantize(x, format), torch.empty_like(x)
    reads = x.nbytes * (2 if format in READ_TWICE else 1)
    call, moved = {
        "quantize": (partial(qk.quantize, x, format), reads + q.nbytes),
        "fake_quantize": (partial(qk.fake_quantize, x, format, out=out), reads + x.nbytes),
        "dequantize": (q.dequantize, q.nbytes + x.nbytes),
    }[operation]
    values = call() if operation != "quantize" else q.dequantize()
    right = torch.equal(values[:128].cpu(), qk.reference.fake_quantize(x[:128].cpu(), format))
    return Contest([call] * 4, [partial(out.copy_, x)] * 4, right, moved / (2 * x.nbytes))


def fused(setting: Setting, function: str, format: str) -> Contest:
    x, up = (setting.randn(16384 // setting.shrink, 8192 // setting.shrink) for _ in range(2))
    weight = setting.randn(x.shape[1])
    ours, unfused = {
        "rms_norm": (
            lambda: qk.rms_norm_quantize(x, weight, format),
            lambda: qk.quantize(F.rms_norm(x, weight.shape, weight, 1e-6), format),
        ),
        "layer_norm": (
            lambda: qk.layer_norm_quantize(x, weight, weight, format),
            lambda: qk.quantize(F.layer_norm(x, weight.shape, weight, weight), format),
        ),
        "glu": (lambda: qk.glu_quantize(x, up, format), lambda: qk.quantize(F.silu(x) * up, format)),
    }[function]
    return Contest([ours] * 4, [unfused] * 4, close(ours().dequantize(), unfused().dequantize(), 0.05))


@dataclass(frozen=True)
class Layer:
    """A product's shape, with its weight in each form that a contest asks for."""

    setting: Setting
    m: int
    n: int
    k: int

    def x(self) -> Tensor:
        return self.setting.randn(self.m, self.k)

    def weight(self, format: str) -> qk.QTensor:
        return qk.quantize(self.setting.randn(self.n, self.k), format)

    def rotation(self, product: Callable[..., Tensor], weight: Any, *more: Tensor) -> list[Work]:
        """`product(weight, *more)` on enough copies that few rows never find their weight in the cache."""
        count = min(max(2, ROTATED_BYTES // self.setting.shrink**2 // weight.nbytes), 2 + 4096 // self.m)
        return [partial(product, *pytree.tree_map(Tensor.clone, (weight, *more))) for _ in range(count)]


def by_rows(layer: Layer, format: str) -> Contest:
    if format == "fp8" and layer.setting.device == "cpu":
        format = "fp8_tensor"  # On a CPU, torch 2.11's _scaled_mm takes no row scales.
    x, w = qk.quantize(layer.x(), format), layer.weight(format)
    # torch._int_mm refuses 16 rows or fewer, so its users pad.
    codes = F.pad(x.data, (0, 0, 0, 32 - layer.m)) if format == "int8" and layer.m <= 16 else x.data

    def baseline(w: qk.QTensor) -> Tensor:
        scale = w.scale.view(1, -1)
        if format == "int8":
            return (torch._int_mm(codes, w.data.t())[: layer.m] * x.scale * scale).to(torch.bfloat16)
        return torch._scaled_mm(
            codes, w.data.t(), x.scale, scale, out_dtype=torch.bfloat16, use_fast_accum=False
        )

    ours = partial(qk.linear, x)
    return Contest(layer.rotation(ours, w), layer.rotation(baseline, w), close(ours(w), baseline(w)))


def by_blocks(layer: Layer) -> Contest:
    values, w = layer.x(), layer.weight("fp8_block")
    x = qk.quantize(values, "fp8_group")
    ours, baseline = partial(qk.linear, x), partial(qk.linear, qk.quantize(values, "fp8"))
    right = close(ours(w), F.linear(x.dequantize(), w.dequantize()))
    return Contest(layer.rotation(ours, w), layer.rotation(baseline, layer.weight("fp8")), right)


def weights_only(layer: Layer, format: str) -> Contest:
    x, w = layer.x(), layer.weight(format)
    ours, baseline, dense = partial(qk.linear, x), partial(F.linear, x), w.dequantize()
    return Contest(layer.rotation(ours, w), layer.rotation(baseline, dense), close(ours(w), baseline(dense)))


def torchs_int4(layer: Layer) -> Contest:
    """torch's weight is (code - 8) * scale + offset, with codes from 0 to 15 in a layout of its own."""
    x, w = layer.x(), layer.weight("int4_zp")
    codes, scale = w.codes().int() + 8, w.scale.float()
    terms = torch.stack([scale, -w.zero_point * scale], -1).transpose(0, 1).contiguous().to(torch.bfloat16)
    if layer.setting.device == "cpu":
        packed, product = (
            torch._convert_weight_to_int4pack_for_cpu(codes, 8),
            torch._weight_int4pack_mm_for_cpu,
        )
    else:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        packed, product = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm

    def baseline(packed: Tensor, terms: Tensor) -> Tensor:
        return product(x, packed, 128, terms)

    ours = partial(qk.linear, x)
    right = close(ours(w), baseline(packed, terms))
    return Contest(layer.rotation(ours, w), layer.rotation(baseline, packed, terms), right)


Entry = tuple[str, str, float, Callable[[Setting], Contest]]  # A contest's group, name and target.


def on_layer(contest: Callable[[Layer], Contest], m: int, n: int, k: int, setting: Setting) -> Contest:
    def shrunk(size: int) -> int:
        return -(-size // (128 * setting.shrink)) * 128

    return contest(Layer(setting, m if m <= 64 else shrunk(m), shrunk(n), shrunk(k)))


def products(shapes: list[tuple[int, int]]) -> Iterator[Entry]:
    def entries(
        group: str, target: float, contest: Callable[[Layer], Contest], chosen: Callable[[int, int], bool]
    ) -> Iterator[Entry]:
        for (n, k), m in itertools.product(shapes, ROWS):
            if chosen(m, n * k):
                yield group, f"{m}x{n}x{k}", target, partial(on_layer, contest, m, n, k)

    def streams(m: int, weights: int) -> bool:
        return m <= 16 and weights // 2 >= 32e6

    w4a16 = partial(weights_only, format="int4_zp")
    yield from entries("W4A16, 32 MB or more / bf16", 3.0, w4a16, streams)
    yield from entries("W4A16 / bf16", 0.9, w4a16, lambda m, weights: not streams(m, weights))
    yield from entries("W4A16 / torch's int4", 1.0, torchs_int4, lambda m, _: m <= 16)
    yield from entries("FP8 by row / _scaled_mm", 1.0, partial(by_rows, format="fp8"), lambda *_: True)
    yield from entries("int8 / _int_mm and scaling", 1.2, partial(by_rows, format="int8"), lambda *_: True)
    yield from entries("block FP8 / FP8 by row", 0.8, by_blocks, lambda m, _: m >= 512)


def casts(dtype: torch.dtype) -> Iterator[Entry]:
    for operation, format in itertools.product(("quantize", "fake_quantize", "dequantize"), qk.FORMATS):
        group = f"{operation} {str(dtype).removeprefix('torch.')} / copy"
        twice = format in READ_TWICE and operation != "dequantize"
        name = f"{format} (counting two reads)" if twice else format
        yield group, name, 0.9, partial(cast, operation=operation, format=format, dtype=dtype)


def contests() -> Iterator[Entry]:
    yield from products([LLAMA_70B[0], LLAMA_8B[2]])  # The largest layer and a small one.
    yield from casts(torch.bfloat16)
    yield from products([*LLAMA_8B[:2], LLAMA_8B[3], *LLAMA_70B[1:]])
    for format, m in itertools.product(
        ("int8", "fp8", "mxfp8", "int4_group", "nf4", "mxfp4", "nvfp4"), (1, 16)
    ):
        target, contest = 1.6 if qk.FORMATS[format].bits == 8 else 2.5, partial(weights_only, format=format)
        yield f"{format} weights / bf16", f"{m}x8192x8192", target, partial(on_layer, contest, m, 8192, 8192)
    for function, format in itertools.product(("rms_norm", "layer_norm", "glu"), ("int8", "mxfp8")):
        yield f"{function} / unfused", format, 2.0, partial(fused, function=function, format=format)
    yield from casts(torch.float32)


def measure(contest: Contest, device: str) -> dict[str, Any]:
    sides = {"ours": replayer(contest.ours, device), "baseline": replayer(contest.baseline, device)}
    ours, baseline = map(statistics.median, timing.take_turns(sides, REPLAYS).values())
    score = contest.weight * baseline / ours
    return {"score": score, "seconds": ours, "baseline_seconds": baseline, "right": contest.right}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="also write the results here, after each one")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy sizes")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --rehearse runs without one")
    setting = Setting("cpu", 64) if args.rehearse else Setting("cuda", 1)
    card = "a CPU, as a rehearsal" if args.rehearse else torch.cuda.get_device_name()
    print(f"On {card}, with torch {torch.__version__}.", end=" ")
    print("Scores are speed over the baseline's: more is faster. * is below its target.", end="")

    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    for group, name, target, build in contests():
        if not rows or rows[-1]["group"] != group:
            print(f"\n{group} (target {target}):", end="")
        row: dict[str, Any] = {"group": group, "name": name, "target": target, "score": 0.0, "right": False}
        try:
            row |= measure(build(setting), setting.device)
        except Exception as error:  # Such as a baseline that this card lacks. The rest can still run.
            row["error"] = f"{type(error).__name__}: {error}"
        mark = f" FAILED {row['error'][:60]!r}" if "error" in row else "" if row["right"] else " WRONG"
        print(f" {name} {row['score']:.2f}{'*' * (row['score'] < target)}{mark},", end="", flush=True)
        rows.append(row)
        if args.json:
            args.json.write_text(
                json.dumps(
                    {"card": card, "checked_kernels": qk.info()["checked_kernels"], "results": rows}, indent=1
                )
            )

    met, wrong = sum(row["score"] >= row["target"] for row in rows), sum(not row["right"] for row in rows)
    print(f"\n{met} of {len(rows)} targets met; {wrong} wrong or failed.")
    print(f"Library kernels: {qk.info()['checked_kernels'] or 'none ran'}")
    return int(wrong > 0 or ("H100" in card and met < len(rows)))


if __name__ == "__main__":
    sys.exit(main())
