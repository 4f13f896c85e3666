"""The CUDA kernels beside their H100 targets.

    python benchmarks/h100_targets.py [--json FILE]

Each kernel and its baseline are captured in CUDA graphs and replayed in turn, so launch overhead is left out
and both see the same clocks. The figure is a ratio of median times. Inputs are random, and either far larger
than the L2 cache or rotated through enough copies to be. Every answer is checked.

`--rehearse` runs the same code on the CPU at toy sizes. Its figures mean nothing.
"""

import argparse
import copy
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

import qkernels as qk
from qkernels import timing

Work = Callable[[], object]

REPLAYS = 7
ROTATED_BYTES = 256 << 20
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


def square_product(setting: Setting, format: str, size: int) -> Contest:
    size //= setting.shrink
    if format == "fp8" and setting.device == "cpu":
        format = "fp8_tensor"  # On a CPU, torch 2.11's _scaled_mm takes no row scales.
    x, w = (qk.quantize(setting.randn(size, size), format) for _ in range(2))
    x_scale, w_scale = x.scale, w.scale.view(1, -1)

    def baseline() -> Tensor:
        if format == "int8":
            return (torch._int_mm(x.data, w.data.t()) * x_scale * w_scale).to(torch.bfloat16)
        return torch._scaled_mm(
            x.data, w.data.t(), x_scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=False
        )

    return Contest([partial(qk.linear, x, w)] * 4, [baseline] * 4, close(qk.linear(x, w), baseline()))


def few_rows_product(setting: Setting, format: str, rows: int) -> Contest:
    size = 8192 // setting.shrink
    x, w = setting.randn(rows, size), qk.quantize(setting.randn(size, size), format)
    dense = w.dequantize()

    def rotation(function: Callable[..., Tensor], weight: Any) -> list[Work]:
        count = max(2, ROTATED_BYTES // setting.shrink**2 // weight.nbytes)
        return [partial(function, x, copy.deepcopy(weight)) for _ in range(count)] * 4

    return Contest(
        rotation(qk.linear, w), rotation(F.linear, dense), close(qk.linear(x, w), F.linear(x, dense))
    )


def contests() -> Iterator[tuple[str, str, float, Callable[[Setting], Contest]]]:
    """Each one's group, name and target. The products come first, in case time runs out."""
    for format, baseline, target in [("fp8", "_scaled_mm", 1.0), ("int8", "_int_mm and scaling", 1.2)]:
        for size in (4096, 8192):
            yield (
                f"{format} product / {baseline}",
                f"{size}^3",
                target,
                partial(square_product, format=format, size=size),
            )
    for format in ("int8", "fp8", "mxfp8", "int4", "nf4", "mxfp4", "nvfp4"):
        target = 1.6 if qk.FORMATS[format].bits == 8 else 2.5
        for rows in (1, 4, 8, 16):
            yield (
                f"{format} weights / bf16",
                f"m={rows}",
                target,
                partial(few_rows_product, format=format, rows=rows),
            )
    for operation in ("quantize", "fake_quantize", "dequantize"):
        for dtype in (torch.bfloat16, torch.float32):
            group = f"{operation} {str(dtype).removeprefix('torch.')} / copy"
            for format in qk.FORMATS:
                twice = format in READ_TWICE and operation != "dequantize"
                name = f"{format} (counting two reads)" if twice else format
                yield group, name, 0.85, partial(cast, operation=operation, format=format, dtype=dtype)
    for function in ("rms_norm", "layer_norm", "glu"):
        for format in ("int8", "mxfp8"):
            yield f"{function} / unfused", format, 2.0, partial(fused, function=function, format=format)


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
            args.json.write_text(json.dumps({"card": card, "results": rows}, indent=1))

    met, wrong = sum(row["score"] >= row["target"] for row in rows), sum(not row["right"] for row in rows)
    print(f"\n{met} of {len(rows)} targets met; {wrong} wrong or failed.")
    return int(wrong > 0 or ("H100" in card and met < len(rows)))


if __name__ == "__main__":
    sys.exit(main())
