"""What vLLM 0.36 needs beyond the layout itself. Without it, it fails to load, or loads another model."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from qkernels.formats import Format
from qkernels.functional import quantize
from qkernels.io.export.matrices import Contents, Matrix
from qkernels.io.layouts.layout import PER_TENSOR
from qkernels.model import layers
from qkernels.model.report import format_name

# Sibling layers that it runs as one product, in the order of their rows.
_FUSED = (*layers.SIBLINGS, ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"))
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn")  # Its query reads another input, and stays apart.
_GROUP_SIZES = (32, 64, 128)
# It computes their logits from the embedding, whatever the config says.
_ALWAYS_TIED = ("gemma", "gemma2")


def _refusal(reason: str) -> ValueError:
    return ValueError(f"{reason}. For other readers than vLLM, pass vllm=False (--no-vllm)")


def check_formats(weight: Format, input: Format | None, static: bool, experts: bool = False) -> None:
    """Refuses a pair that the layout has, but for which vLLM has no scheme."""
    pair = f"{format_name(weight)} weights with {'float' if input is None else format_name(input)} inputs"
    is_fp8, (rows, cols) = weight.element == "e4m3" and weight.scale != "e8m0", weight.block
    whole_input = input is not None and input.block == PER_TENSOR
    if is_fp8 and rows == 1 and cols > 0:
        raise _refusal(f"vLLM has no scheme for {format_name(weight)} weights; use fp8 or fp8_block")
    if is_fp8 and rows > 1 and static:
        raise _refusal(f"vLLM has no scheme for {format_name(weight)} weights with a static input")
    if weight.element == "int8" and whole_input and not static:
        raise _refusal(f"vLLM has no scheme for {pair}, unless static=True; or use int8 inputs")
    if weight.element in ("int4", "int8") and cols > 0 and cols not in _GROUP_SIZES:
        raise _refusal(f"vLLM's kernels take integer groups of 32, 64 or 128, not {cols}")
    if not experts:
        return
    if is_fp8 and rows < 2:
        by_token = input is not None and input.block == (1, -1)
        runs = by_token or (static and weight.block == PER_TENSOR)
    else:
        runs = not whole_input and not (is_fp8 and input is None)
    if not runs:
        raise _refusal(f"vLLM has no scheme for experts that have {pair}; give them int8 or fp8 inputs")


def _fused_names(names: Iterable[str]) -> list[list[str]]:
    groups: dict[object, dict[int, str]] = defaultdict(dict)
    for name in names:
        parent, _, child = name.rpartition(".")
        for siblings in _FUSED:
            if child in siblings[bool(_CROSS_ATTENTION.search(parent)) and len(siblings) == 3 :]:
                groups[parent, siblings][siblings.index(child)] = name
    return [[group[index] for index in sorted(group)] for group in groups.values() if len(group) > 1]


def _fused(matrices: list[Matrix]) -> list[list[Matrix]]:
    by_name = {matrix.name: matrix for matrix in matrices}
    return [[by_name[name] for name in names] for names in _fused_names(by_name)]


def _check_layer(matrix: Matrix, contents: Contents) -> None:
    layer, is_expert = matrix.layer, matrix.expert is not None
    check_formats(matrix.weight.format, layer.input_format, layer.input_scale is not None, is_expert)
    config = getattr(contents.model, "config", None)
    if matrix.owner == layers.HEAD and getattr(config, "model_type", None) in _ALWAYS_TIED:
        raise _refusal("vLLM ties this model's head to its embedding, so the head cannot be quantized alone")
    if layer.rotate is None:
        return
    if layer.bias is not None:
        raise _refusal("vLLM cannot rotate the input of a layer that has a bias")
    # It renames other layers as it loads them, but not a rotation's targets, which it would then skip.
    if hasattr(contents.model, "save_pretrained") and not re.match(r"model\.layers\.\d+\.", matrix.name):
        raise _refusal("vLLM rotates only within a decoder's model.layers")


def _traits(matrix: Matrix) -> dict[str, Any]:
    static = [None if part is None else part.tolist() for part in matrix.static()]
    return {"formats": matrix.scheme(), "rotations": matrix.layer.rotate, "static input scales": static}


def _check_fused(group: list[Matrix]) -> None:
    fuses = f"vLLM fuses {', '.join(matrix.name for matrix in group)}"
    first, *others = map(_traits, group)
    for trait, value in first.items():
        if any(other[trait] != value for other in others):
            raise _refusal(f"{fuses}, but their {trait} differ")
    for matrix in group[:-1]:
        format, rows = matrix.weight.format, len(matrix.weight)
        step = 32 // format.bits if format.zero_point else max(format.block[0], 1)  # Zero points fill words.
        if rows % step:
            raise _refusal(
                f"{fuses}, so in {format_name(format)} the {rows} rows of {matrix.name} "
                f"must be a multiple of {step}"
            )


def _check_experts(matrices: list[Matrix]) -> None:
    first: dict[str, Matrix] = {}
    for matrix in matrices:
        if matrix.expert == 0 and first.setdefault(matrix.owner, matrix).scheme() != matrix.scheme():
            raise _refusal(f"vLLM needs one format for all projections of {matrix.owner}")


def _repeat_scales(matrices: list[Matrix]) -> None:
    """It would round fused FP8 weights again under one scale, and has few kernels for experts with one."""
    unequal = any(
        group[0].weight.format.element == "e4m3" and len({float(m.weight.scale) for m in group}) > 1
        for group in _fused([m for m in matrices if m.weight.format.block == PER_TENSOR and m.expert is None])
    )
    for matrix in matrices:
        format, is_static = matrix.weight.format, matrix.layer.input_scale is not None
        if format.block == PER_TENSOR and (
            unequal and format.element == "e4m3" if matrix.expert is None else not is_static
        ):
            matrix.repeat_scale()


def share_scales(matrices: list[Matrix], warn: bool) -> None:
    """Rounds fused NVFP4 weights again under the largest of their tensor scales."""
    for group in _fused([matrix for matrix in matrices if matrix.weight.global_scale is not None]):
        scales = [float(matrix.weight.parts[2]) for matrix in group]
        for matrix, scale in zip(group, scales, strict=True):
            if scale == max(scales):
                continue
            layer = matrix.layer
            if getattr(layer, "simulate", False):
                values, rotate = layer.weight.detach(), layer.rotate
            else:
                values, rotate = matrix.weight.dequantize(torch.float32), None
                if warn:
                    warn = False
                    warnings.warn(
                        f"export_compressed_tensors: vLLM fuses {', '.join(m.name for m in group)} and needs "
                        "their nvfp4 tensor scales to be equal, so such weights are rounded again. Pass "
                        "share_scales=True to accept that, or vllm=False to keep them for other readers",
                        stacklevel=3,
                    )
            matrix.weight = quantize(values, matrix.weight.format, scale=max(scales), rotate=rotate)


def adapt(contents: Contents) -> None:
    """Rewrites what can be said another way without changing a value, and refuses the rest."""
    matrices = contents.matrices
    for matrix in matrices:
        with layers.naming(matrix.owner):
            _check_layer(matrix, contents)
    _repeat_scales(matrices)
    quantized = {matrix.name for matrix in matrices}
    floats = {name.removesuffix(".weight") for name, tensor in contents.floats.items() if tensor.ndim == 2}
    for names in _fused_names(quantized | floats):
        if 0 < len(quantized.intersection(names)) < len(names):
            raise _refusal(f"vLLM fuses {', '.join(names)}; quantize all of them, or none")
    for group in _fused(matrices):
        _check_fused(group)
    _check_experts(matrices)
