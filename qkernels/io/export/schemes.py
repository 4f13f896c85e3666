"""Which pairs of weight and input formats the export writes, and how the layout describes each."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from qkernels.formats import FORMATS, Format
from qkernels.io.layouts import compressed_tensors
from qkernels.io.layouts.layout import PER_ROW, PER_TENSOR
from qkernels.model.report import format_name

PACKED = "pack-quantized"
# The layout's name for weights and inputs of these formats. A weight and its input must share one.
_STORAGES = {
    FORMATS[name]: storage
    for storage, names in {
        "int-quantized": ("int8", "int8_tensor"),
        "float-quantized": ("fp8", "fp8_tensor", "fp8_group", "fp8_block"),
        "mxfp8-quantized": ("mxfp8",),
        "mxfp4-pack-quantized": ("mxfp4",),
        "nvfp4-pack-quantized": ("nvfp4",),
    }.items()
    for name in names
}
_FLOAT_SCALES = ("fp32", "fp16", "bf16")


def plain(format: Format) -> Format:
    """The format without what the layout's config leaves unsaid: a scale's float type, or its rule."""
    return replace(
        format, scale="fp32" if format.scale in _FLOAT_SCALES else format.scale, scale_rule="floor"
    )


def _storage(weight: Format, input: Format | None) -> str:
    is_integer = weight.element in ("int4", "int8") and weight.scale in _FLOAT_SCALES
    if input is None and is_integer and (weight.block[0] == 1 or weight.block == PER_TENSOR):
        return PACKED
    storage = _STORAGES.get(plain(weight))
    if storage is None and (input is None or not is_integer):
        raise ValueError(
            f"compressed-tensors export has no {format_name(weight)} weights; it writes "
            f"{', '.join(map(str, _STORAGES))}, and int4 and int8 in groups within a row"
        )
    if storage is None or (
        input is not None and _STORAGES.get(replace(plain(input), zero_point=False)) != storage
    ):
        assert input is not None
        raise ValueError(
            f"compressed-tensors export has no {format_name(weight)} weights with {format_name(input)} inputs"
        )
    return storage


def _arguments(role: str, format: Format, cols: int) -> dict[str, Any]:
    if role == "input" and format.block[0] > 1:
        raise ValueError(f"compressed-tensors export has no {format_name(format)} inputs")
    arguments = compressed_tensors.to_arguments(format, input=role == "input")
    if cols % arguments.get("group_size", 1):
        raise ValueError(
            f"compressed-tensors needs whole blocks, but {cols} inputs are not a multiple of "
            f"{format_name(format)}'s {arguments['group_size']}"
        )
    return arguments


def scheme(weight: Format, input: Format | None, smooth: bool, static: bool, cols: int) -> dict[str, Any]:
    """One entry of ``config_groups``, without its targets. Raises if the layout cannot express the layer."""
    if smooth:
        raise ValueError(
            "compressed-tensors has no place for smoothing factors; quantize with fold=True (--fold), "
            "or without smooth"
        )
    storage = _storage(weight, input)
    if storage == PACKED and weight.block == PER_TENSOR:  # Its one scale is repeated for each row.
        weight = replace(weight, block=PER_ROW)
    weights, inputs = _arguments("weight", weight, cols), None
    if input is not None:
        inputs = _arguments("input", input, cols)
        if input.scale == "e4m3" and not static:
            raise ValueError(
                "compressed-tensors needs a fixed tensor scale for nvfp4 inputs; use static=True"
            )
        inputs["dynamic"] = "local" if input.scale == "e4m3" else not static
    return {"format": storage, "weights": weights, "input_activations": inputs}
