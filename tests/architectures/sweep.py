"""Quantizes, saves and reopens each of transformers' architectures. docs/transformers.md has the counts.

Run it as ``python -m tests.architectures.sweep [NAME ...]``. It fails if any architecture does.
"""

import argparse
import copy
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import huggingface_hub.constants
import torch
import transformers

import qkernels as qk
from qkernels.nn.float_layers import expert_matrices, is_experts, weight_matrix

from . import building

MOST_ERROR = 0.1  # Of the float output. Random weights are more sensitive than trained ones.
SAME = 1e-3  # For the same weights, summed in another order.
OUTCOMES = PASSED, UNCHANGED, FAILED, NOT_BUILT = "passed", "unchanged", "failed", "not built"


def error(actual, expected):
    """Relative, and the median over rows: where two experts nearly tie, any rounding may swap them."""
    actual, expected = (t.double().flatten(0, -2) if t.dim() > 1 else t[None] for t in (actual, expected))
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).median())


def round_in_place(model, names):
    """Gives float modules the values of int8 weights, so that their own code is the oracle."""
    for module in map(model.get_submodule, names):
        matrices = (
            [m for m, _ in expert_matrices(module).values()]
            if is_experts(module)
            else [weight_matrix(module)]
        )
        for matrix in matrices:
            scale = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            matrix.copy_((matrix / scale).round() * scale)
    return model


def check(model, inputs, expected, folder, **options):
    """Raises unless the model survives everything. Returns the report, and the error of the output."""
    cls, original = type(model), copy.deepcopy(model)
    model.save_pretrained(folder / "float")
    report = qk.quantize_model(model, "int8", **options)
    actual = building.run(model, inputs)
    if not report.layers:
        assert torch.equal(actual, expected), "nothing was converted, but the output changed"
        return report, 0.0
    assert error(actual, expected) < MOST_ERROR, f"the error is {error(actual, expected):.3f}"
    rounded = building.run(round_in_place(original, [layer.name for layer in report.layers]), inputs)
    assert error(actual, rounded) < SAME, (
        f"rounding the float weights differs by {error(actual, rounded):.1e}"
    )

    qk.save(model, folder / "saved")
    model.save_pretrained(folder / "pretrained")
    config = qk.hf.QKernelsConfig("int8", **options)
    routes = {
        "load": lambda: qk.load(original.to("meta"), folder / "saved"),
        "save, from_pretrained": lambda: qk.from_pretrained(folder / "saved"),
        "save_pretrained, from_pretrained": lambda: qk.from_pretrained(folder / "pretrained"),
        "QKernelsConfig": lambda: cls.from_pretrained(folder / "float", quantization_config=config),
    }
    for name, route in routes.items():
        other = building.run(route(), inputs)
        assert torch.equal(other, actual), f"{name} is off by {error(other, actual):.1e}"
    plain = building.run(qk.dequantize_model(model), inputs)
    assert error(plain, actual) < SAME, f"dequantize_model is off by {error(plain, actual):.1e}"
    return report, error(actual, expected)


def outcome(name, **options):
    """One of ``OUTCOMES``, the architecture's kinds, and a remark."""
    try:
        model = building.build(name)
        inputs, expected = building.example(model)
    except Exception as problem:
        return NOT_BUILT, [], repr(problem)[:200]
    kinds = building.kinds(model, inputs)
    try:
        with tempfile.TemporaryDirectory() as folder:
            report, off = check(model, inputs, expected, Path(folder), **options)
    except Exception:
        return FAILED, kinds, traceback.format_exc(-4)
    ratio = report.model_float_bytes / report.model_bytes
    reasons = sorted({reason for reason in report.skipped.values() if "embedding" not in reason})
    remark = f"{len(report.layers)} layers, {ratio:.1f} times smaller, error {off:.4f}; {'; '.join(reasons)}"
    # It is also unchanged where the output does not depend on the converted layers, which proves nothing.
    return PASSED if off else UNCHANGED, kinds, remark


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, such as llama; by default, all")
    parser.add_argument("--embedding", help="also quantize the tables, to this format")
    arguments = parser.parse_args()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs name a backbone on the Hub.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in arguments.names or building.names():
        result, kinds, remark = outcome(name, embedding=arguments.embedding)
        counts.update((kind, result) for kind in ("all", *kinds))
        print(f"{name}: {result} [{', '.join(kinds)}] {remark}", flush=True)
    print(f"\ntransformers {transformers.__version__}\n{'':26}", *(f"{result:>18}" for result in OUTCOMES))
    for kind in sorted({kind for kind, _ in counts}, key=str.lower):
        print(f"{kind:26}", *(f"{counts[kind, result]:18}" for result in OUTCOMES))
    return bool(counts["all", FAILED])


if __name__ == "__main__":
    sys.exit(main())
