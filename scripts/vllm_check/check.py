"""Exports tiny models, opens them with vLLM's own loader, and compares logits (docs/export.md)."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from cases import CASES, TOKENS, Case, build

import qkernels as qk

TOLERANCE = 1e-4  # Both sides work in fp32, on the same codes.
# Nothing is downloaded or reported.
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def export(case: Case, folder: Path) -> dict[str, Any]:
    """Writes the case, and returns what vLLM should make of it."""
    model = build(case.model)
    original = model(TOKENS[None]).logits[0]
    case.quantize(model)
    try:
        qk.export_compressed_tensors(model, folder, **case.options)
    except ValueError as refusal:
        return {"refusal": str(refusal)}
    if case.spoil is not None:
        config = json.loads((folder / "config.json").read_text())
        case.spoil(config["quantization_config"])
        (folder / "config.json").write_text(json.dumps(config))
    torch.save(TOKENS, folder / "tokens.pt")
    scales = set()
    for layer in model.modules():
        if getattr(layer, "input_format", None) is not None:
            if layer.input_scale is not None:
                scales.add(
                    float(1 / layer.input_scale if layer.input_format.scale == "e4m3" else layer.input_scale)
                )
            # The stand-in kernels do not round their inputs.
            layer.input_format = layer.input_scale = layer.input_zero_point = None
    return {"logits": model(TOKENS[None]).logits[0], "original": original, "scales": scales}


def judge(case: Case, expected: dict[str, Any], folder: Path) -> tuple[bool, str]:
    if "refusal" in expected:
        as_planned = case.refusal is not None and re.search(case.refusal, expected["refusal"]) is not None
        return as_planned and not folder.exists(), f"refused: {expected['refusal']}"
    result = torch.load(folder / "vllm.pt")
    if "error" in result:
        return False, result["error"]
    distance, limit = error(result["logits"], expected["logits"]), TOLERANCE
    if case.rounds_again:  # A second rounding may add as much error as the first.
        distance = error(result["logits"], expected["original"])
        limit = 1.5 * error(expected["logits"], expected["original"])
    note = f"error {distance:.1e} (limit {limit:.1e}), {' '.join(result['schemes'])}"
    if case.control:
        return distance > limit, note
    same_scales = set(result["input_scales"].tolist()) == expected["scales"]
    same_schemes = set(result["schemes"]) == set(case.schemes.split())
    return distance <= limit and same_scales and same_schemes and case.refusal is None, note


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python that has vLLM")
    parser.add_argument("-k", default="", metavar="REGEX", help="run only the cases whose names match")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = {name: case for name, case in CASES.items() if re.search(args.k, name)}
    with tempfile.TemporaryDirectory() as root, torch.no_grad():
        folders = {name: Path(root, str(index)) for index, name in enumerate(cases)}
        expected = {name: export(case, folders[name]) for name, case in cases.items()}
        written = [folder for folder in folders.values() if folder.exists()]
        environment = {
            **os.environ,
            **OFFLINE,
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_CACHE_ROOT": root,
        }
        subprocess.run(
            [args.python, Path(__file__).with_name("load.py"), *written], env=environment, check=True
        )
        results = {name: judge(case, expected[name], folders[name]) for name, case in cases.items()}
    for name, (passed, note) in results.items():
        print(f"{'ok' if passed else 'FAILED':7}{name:44}{note}")
    failed = sum(not passed for passed, _ in results.values())
    refused, controls = len(cases) - len(written), sum(case.control for case in cases.values())
    print(f"{len(written) - controls} exports, {refused} refusals, {controls} controls; {failed} failed")
    return int(failed > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
