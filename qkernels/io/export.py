"""Writing a quantized model in the compressed-tensors layout, which vLLM and transformers read."""

from __future__ import annotations

import json
import os
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import WHOLE_AXIS, Format
from qkernels.functional import quantize
from qkernels.io import files
from qkernels.model import layers
from qkernels.model.report import format_name
from qkernels.nn import Linear, QuantizedLayer, stored
from qkernels.qtensor import QTensor

CONFIG, WEIGHTS = "config.json", "model.safetensors"

_TENSOR, _ROW = (WHOLE_AXIS, WHOLE_AXIS), (1, WHOLE_AXIS)
_INT8, _FP8, _FP4 = ({"num_bits": b, "type": t} for b, t in ((8, "int"), (8, "float"), (4, "float")))

# By element, block and scale: the family that weight and input must share, and the layout's own description.
# An e8m0 rule is not part of the key, since the layout stores only the scales that result.
_SCHEMES: dict[tuple[str, tuple[int, int], str], tuple[str, dict[str, Any]]] = {
    ("int8", _ROW, "fp32"): ("int-quantized", {**_INT8, "strategy": "channel"}),
    ("int8", _TENSOR, "fp32"): ("int-quantized", {**_INT8, "strategy": "tensor"}),
    ("e4m3", _ROW, "fp32"): ("float-quantized", {**_FP8, "strategy": "channel"}),
    ("e4m3", _TENSOR, "fp32"): ("float-quantized", {**_FP8, "strategy": "tensor"}),
    ("e4m3", (1, 128), "fp32"): ("float-quantized", {**_FP8, "strategy": "group", "group_size": 128}),
    ("e4m3", (128, 128), "fp32"): (
        "float-quantized",
        {**_FP8, "strategy": "block", "block_structure": [128, 128]},
    ),
    ("e2m1", (1, 32), "e8m0"): (
        "mxfp4-pack-quantized",
        {**_FP4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
    ("e2m1", (1, 16), "e4m3"): (
        "nvfp4-pack-quantized",
        {**_FP4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
}
_PARTS = ("data", "scale", "global_scale")  # Those that _layer_tensors writes.

# Sibling layers that vLLM runs as one product, with one NVFP4 tensor scale.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _lacking(format: Format) -> list[str]:
    """What the format has that no scheme does."""
    elements, _, scales = zip(*_SCHEMES, strict=True)
    return [
        *([] if format.element in elements else [f"{format.element} elements"]),
        *([] if format.scale in scales else [f"{format.scale} scales"]),
        *(part for part in format.parts if part not in _PARTS),
    ]


def _arguments(role: str, format: Format, cols: int) -> tuple[str, dict[str, Any]]:
    entry = _SCHEMES.get((format.element, format.block, format.scale))
    lacking = _lacking(format)
    if entry is None or lacking or (role == "input" and entry[1]["strategy"] == "block"):
        known = ", ".join(str(Format(*key)) for key in _SCHEMES)
        reason = f", for their {' and '.join(lacking)}" if lacking else ""
        raise ValueError(
            f"compressed-tensors export has no {format_name(format)} {role}s{reason}; it writes {known}"
        )
    family, arguments = entry
    if cols % arguments.get("group_size", 1):
        raise ValueError(
            f"compressed-tensors needs whole blocks, but {cols} inputs are not a multiple of "
            f"{format_name(format)}'s {arguments['group_size']}"
        )
    return family, {**arguments, "symmetric": True, "dynamic": False}


def scheme(weight: Format, input: Format | None, smooth: bool, static: bool, cols: int) -> dict[str, Any]:
    """One entry of ``config_groups``, without its targets. Raises if the layout cannot express the layer."""
    if smooth:
        raise ValueError("compressed-tensors has no place for smoothing factors; quantize without smooth")
    family, weights = _arguments("weight", weight, cols)
    if input is None:
        return {"format": family, "weights": weights, "input_activations": None}
    input_family, inputs = _arguments("input", input, cols)
    if input_family != family:
        raise ValueError(
            f"compressed-tensors export has no {format_name(weight)} weights with {format_name(input)} inputs"
        )
    if input.scale == "e4m3" and not static:
        raise ValueError("compressed-tensors needs a fixed tensor scale for nvfp4 inputs; use static=True")
    inputs["dynamic"] = "local" if input.scale == "e4m3" else not static
    if inputs["strategy"] == "channel":
        inputs["strategy"] = "token"
    return {"format": family, "weights": weights, "input_activations": inputs}


def _layer_scheme(layer: Linear) -> dict[str, Any]:
    if layer.replaces_conv1d:
        raise ValueError(
            "it was a Conv1D, and compressed-tensors reads only torch.nn.Linear; use qkernels.save"
        )
    if layer.rotate is not None:
        raise ValueError(
            f"compressed-tensors export has no rotations, such as rotate={layer.rotate}; use qkernels.save"
        )
    smooth, static = layer.smooth is not None, layer.input_scale is not None
    return scheme(layer.weight_format, layer.input_format, smooth, static, layer.in_features)


def _layer_tensors(layer: Linear, weight: QTensor) -> dict[str, Tensor]:
    whole = weight.format.block == _TENSOR
    tensors = {
        "weight" if weight.format.bits == 8 else "weight_packed": weight.parts[0],
        "weight_scale": weight.scale.reshape(1) if whole else weight.scale,
    }
    if weight.global_scale is not None:  # This layout's tensor scales divide.
        tensors["weight_global_scale"] = weight.global_scale.reciprocal().reshape(1)
        if layer.input_scale is not None:
            tensors["input_global_scale"] = layer.input_scale.reciprocal().reshape(1)
    elif layer.input_scale is not None:
        tensors["input_scale"] = layer.input_scale.reshape(1)
    return tensors


def _weights(quantized: dict[str, Linear], share_scales: bool) -> dict[str, QTensor]:
    weights = {name: layer.frozen().weight for name, layer in quantized.items()}
    groups: dict[object, dict[str, float]] = defaultdict(dict)
    for name, weight in weights.items():
        parent, _, child = name.rpartition(".")
        for siblings in _FUSED:
            if child in siblings and weight.global_scale is not None:
                groups[parent, siblings][name] = float(weight.global_scale)
    unequal = [group for group in groups.values() if len(set(group.values())) > 1]
    if unequal and not share_scales:
        warnings.warn(
            f"export_compressed_tensors: vLLM fuses {', '.join(unequal[0])} and needs their nvfp4 tensor "
            "scales to be equal; pass share_scales=True for it. transformers reads this export as it is",
            stacklevel=3,
        )
        return weights
    for group in unequal:
        largest = max(group.values())
        for name in (name for name, scale in group.items() if scale != largest):
            layer = quantized[name]
            values = layer.weight.detach() if layer.simulate else layer.weight.dequantize(torch.float32)
            weights[name] = quantize(values, layer.weight_format, scale=largest)
    return weights


def check_destination(directory: Path) -> None:
    """Only an earlier export may be replaced: the folder could be the float model's own."""
    if not any(
        (directory / name).exists() for name in (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin")
    ):
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads((directory / CONFIG).read_bytes())
        if config["quantization_config"]["quant_method"] == "compressed-tensors":
            return
    raise FileExistsError(f"{directory} holds another model, which would be overwritten; choose a new folder")


def export_compressed_tensors(
    model: torch.nn.Module, directory: str | os.PathLike[str], *, share_scales: bool = False
) -> None:
    """Writes ``model.safetensors`` and ``config.json`` for vLLM and transformers. The model is not changed.

    It writes INT8, FP8, MXFP4 and NVFP4 layers, real or simulated. Anything that the layout cannot express is
    a ValueError naming the layer, raised before any file is written.

    Args:
        share_scales: round again, under one tensor scale, the NVFP4 weights that vLLM fuses: ``q_proj``,
            ``k_proj`` and ``v_proj``; ``gate_proj`` and ``up_proj``. A simulated layer starts from its float
            weight, so it loses nothing by this.
    """
    layers.check_model("export_compressed_tensors", model)
    files.check_no_bare_qtensor("export_compressed_tensors", model)
    directory = Path(directory)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if isinstance(module, QuantizedLayer) and not isinstance(module, Linear):
            raise ValueError(
                f"layer {name!r}: a quantized {type(module).__name__} cannot be exported; skip it"
            )
    quantized = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    if not quantized:
        raise ValueError(
            "export_compressed_tensors: the model has no quantized layer; call quantize_model first"
        )
    targets = defaultdict(list)
    for name, layer in quantized.items():
        with layers.naming(name):
            targets[json.dumps(_layer_scheme(layer))].append(name)
    check_destination(directory)

    source: Any = getattr(model, "config", None)
    config = json.loads(source.to_json_string()) if hasattr(source, "to_json_string") else {}
    tensors = {}
    for prefix, module in modules.items():
        own = ("weight", *stored.BUFFERS) if prefix in quantized else ()
        slots = files.slots(prefix, module).items()
        tensors.update({n: slot.tensor for n, slot in slots if slot.persistent and slot.attribute not in own})
    for prefix, weight in _weights(quantized, share_scales).items():
        tensors.update({f"{prefix}.{n}": t for n, t in _layer_tensors(quantized[prefix], weight).items()})
    if config:
        config["architectures"] = [type(model).__name__]
        config["dtype"] = str(next(iter(quantized.values())).weight.dtype).removeprefix("torch.")
        _settle_ties(model, config, tensors)

    groups = [{"targets": names, **json.loads(key)} for key, names in targets.items()]
    if len(groups) == 1:
        groups[0]["targets"] = ["Linear"]
    families = {group["format"] for group in groups}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": families.pop() if len(families) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [n for n, m in modules.items() if isinstance(m, torch.nn.Linear) and n not in quantized],
    }
    with files.locked(directory), files.staged(directory, last=CONFIG) as staging:
        files.write_tensors(tensors, staging / WEIGHTS, {"format": "pt"})
        (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        generation: Any = getattr(model, "generation_config", None)
        if generation is not None:
            generation.to_json_file(staging / "generation_config.json")


def _settle_ties(model: Any, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Stores a tied head once. Or, if it was quantized, stops the reader from tying it to the embedding."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    if all(name in tensors and tensors[name] is tensors.get(source) for name, source in ties.items()):
        for name in ties:
            del tensors[name]
    else:
        config["tie_word_embeddings"] = False
