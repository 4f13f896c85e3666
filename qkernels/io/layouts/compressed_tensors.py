"""compressed-tensors, which llm-compressor writes and vLLM reads: one layer's settings and tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.formats import ELEMENTS, WHOLE_AXIS, Format
from qkernels.io.layouts.layout import (
    PER_ROW,
    PER_TENSOR,
    SCALE_NAMES,
    Config,
    Layer,
    Shape,
    Source,
    block_size,
    group_size,
    in_group_order,
    setting,
)
from qkernels.io.layouts.words import from_words, to_words, word_count
from qkernels.parts import unpack
from qkernels.qtensor import QTensor


class Storage(NamedTuple):
    """How one of the layout's ``format``s holds a weight.

    Attributes:
        scale: the type of its scales; ``fp32`` stands for any float type.
        codes: the name of the tensor of codes.
        words: whether codes and zero points are packed into int32 words, rather than as in a QTensor.
    """

    elements: tuple[str, ...]
    scale: str
    codes: str
    words: bool = False


_INTEGERS = tuple(f"int{bits}" for bits in range(2, 9))
STORAGE = {
    "int-quantized": Storage(_INTEGERS, "fp32", "weight"),
    "pack-quantized": Storage(_INTEGERS, "fp32", "weight_packed", words=True),
    "float-quantized": Storage(("e4m3",), "fp32", "weight"),
    "naive-quantized": Storage((*_INTEGERS, "e4m3"), "fp32", "weight"),
    "nvfp4-pack-quantized": Storage(("e2m1",), "e4m3", "weight_packed"),
    "mxfp4-pack-quantized": Storage(("e2m1",), "e8m0", "weight_packed"),
    "mxfp8-quantized": Storage(("e4m3",), "e8m0", "weight"),
}
_ELEMENTS = {
    **{("int", ELEMENTS[name].bits): name for name in _INTEGERS},
    ("float", 8): "e4m3",
    ("float", 4): "e2m1",
}
SCALE_RULE = "qkernels_scale_rule"
_SCALE_DTYPES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}


def _scale_kind(format: Format) -> str:
    return format.scale if format.scale in _SCALE_DTYPES else "fp32"


def holds(storage: str, format: Format) -> bool:
    return format.element in STORAGE[storage].elements and _scale_kind(format) == STORAGE[storage].scale


def to_arguments(format: Format, input: bool = False) -> dict[str, Any]:
    """A group's ``weights`` or ``input_activations``, with ``dynamic`` false."""
    rows, cols = format.block
    if not any(holds(storage, format) for storage in STORAGE):
        raise ValueError(f"compressed-tensors has no {format.element} elements with {format.scale} scales")
    kind, bits = next(key for key, element in _ELEMENTS.items() if element == format.element)
    arguments: dict[str, Any] = {"num_bits": bits, "type": kind}
    if format.block == PER_TENSOR:
        arguments["strategy"] = "tensor"
    elif format.block == PER_ROW:
        arguments["strategy"] = "token" if input else "channel"
    elif rows == 1:
        arguments |= {"strategy": "tensor_group" if format.scale == "e4m3" else "group", "group_size": cols}
    elif WHOLE_AXIS in format.block or input:
        raise ValueError(
            f"compressed-tensors has no {'inputs' if input else 'weights'} in {format.block} blocks"
        )
    else:
        arguments |= {"strategy": "block", "block_structure": [rows, cols]}
    if format.scale in _SCALE_DTYPES:
        arguments["scale_dtype"] = _SCALE_DTYPES[format.scale]
    if input and format.scale == "e8m0":  # The one place for a note, since unknown keys are an error.
        arguments["observer_kwargs"] = {SCALE_RULE: format.scale_rule}
    return {**arguments, "symmetric": not format.zero_point, "dynamic": False}


def from_arguments(arguments: Config) -> Format:
    """Undoes :func:`to_arguments`. The arguments do not say which float type a scale has, so it is fp32."""
    kind = setting(arguments, "type", ("int", "float"), "int")
    bits = setting(arguments, "num_bits", [bits for other, bits in _ELEMENTS if other == kind], 8)
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == WHOLE_AXIS else "group"
    strategies = ("tensor", "channel", "token", "group", "tensor_group", "block")
    strategy = setting(arguments, "strategy", strategies, implied)
    if strategy == "block":
        given = arguments.get("block_structure")
        sizes = [int(n) for n in given.split("x")] if isinstance(given, str) else given
        block = block_size("block_structure", sizes)
    elif strategy in ("group", "tensor_group"):
        block = (1, group_size("group_size", size))
    else:
        block = PER_TENSOR if strategy == "tensor" else PER_ROW
    element, scale = _ELEMENTS[kind, bits], "fp32"
    if strategy == "tensor_group":
        scale = "e4m3"
    elif element == "e2m1" or arguments.get("scale_dtype") == _SCALE_DTYPES["e8m0"]:
        scale = "e8m0"
    symmetric = setting(arguments, "symmetric", (True, False) if kind == "int" else (True,), True)
    return Format(element, block, scale, zero_point=not symmetric)


def write_layer(
    storage: str, weight: QTensor, input_scale: Tensor | None = None, input_zero_point: Tensor | None = None
) -> dict[str, Tensor]:
    """The tensors of an ``[out, in]`` weight and of a static input, by their names within the layer."""
    format, entry = weight.format, STORAGE[storage]
    if not holds(storage, format):
        raise ValueError(f"compressed-tensors' {storage} cannot hold {format}")
    tensors = {entry.codes: weight.parts[0], "weight_scale": weight.scale}
    if weight.zero_point is not None:
        tensors["weight_zero_point"] = weight.zero_point
    if format.block == PER_TENSOR:
        tensors = {name: part if name == entry.codes else part.reshape(1) for name, part in tensors.items()}
    if entry.words:
        tensors[entry.codes] = to_words(weight.codes(), format.bits)
        tensors["weight_shape"] = torch.tensor(weight.shape, device="cpu")
        if weight.zero_point is not None and format.block[0] == 1:
            tensors["weight_zero_point"] = to_words(weight.zero_point.T, format.bits).T.contiguous()
    elif format.element in _INTEGERS and format.bits < 8:
        tensors[entry.codes] = weight.codes()
    if weight.global_scale is not None:  # This layout's tensor scales divide.
        tensors["weight_global_scale"] = weight.global_scale.reciprocal().reshape(1)
        if input_scale is not None:
            tensors["input_global_scale"] = input_scale.reciprocal().reshape(1)
    elif input_scale is not None:
        tensors["input_scale"] = input_scale.reshape(1)
    if input_zero_point is not None:
        tensors["input_zero_point"] = input_zero_point.reshape(1)
    return tensors


def _unpacked(source: Source, name: str, shape: Shape, bits: int, axis: int) -> Tensor:
    """The codes of a matrix that is packed along ``axis``."""
    count, other, per_word = shape[axis], shape[1 - axis], 32 // bits
    # Until version 0.13 no code lay in two words, and the bits left over were unused.
    dense, padded = word_count(count, bits), (count + per_word - 1) // per_word
    is_padded = dense != padded and source.header(name).shape[axis : axis + 1] == (padded,)
    width = padded if is_padded else dense
    words = source.get(name, (other, width) if axis else (width, other), torch.int32).movedim(axis, 1)
    if is_padded:
        return from_words(words[..., None], bits, per_word).flatten(1)[:, :count].movedim(1, axis)
    return from_words(words, bits, count).movedim(1, axis).contiguous()


def _in_range(source: Source, name: str, shape: Shape, format: Format) -> Tensor:
    codes, (least, most) = source.get(name, shape, torch.int8), format.code_range
    if format.bits < 8 and not least <= int(codes.min()) <= int(codes.max()) <= most:
        raise source.error(name, f"has values that {format.element} cannot hold")
    return codes


def read_layer(storage: str, format: Format, source: Source, shape: Shape) -> Layer:
    """The weight that :func:`write_layer` wrote, and the order of its columns."""
    entry, (rows, cols) = STORAGE[storage], shape
    blocks = format.scale_shape(rows, cols)
    if entry.scale == "fp32":
        scale = source.get("weight_scale", blocks)
        format = replace(format, scale=SCALE_NAMES[scale.dtype])
    else:
        scale = source.get("weight_scale", blocks, format.scale_dtype)
    parts: dict[str, Any] = {}
    if entry.scale == "e4m3":
        parts["global_scale"] = source.get("weight_global_scale", ()).float().reciprocal()
    if format.zero_point and entry.words and source.header("weight_zero_point").dtype == torch.int32:
        parts["zero_point"] = _unpacked(source, "weight_zero_point", blocks, format.bits, 0).contiguous()
    elif format.zero_point:
        parts["zero_point"] = _in_range(source, "weight_zero_point", blocks, format)
    for name in {"weight_zero_point", "weight_shape"}.intersection(source.headers) - source.used:
        found = source.get(name, None, source.header(name).dtype)
        if found.float().any() if name == "weight_zero_point" else found.tolist() != [rows, cols]:
            raise source.error(name, f"does not fit a weight of {shape} in {format}")

    order = None
    if "weight_g_idx" in source:
        groups = source.get("weight_g_idx", (cols,), torch.int32, torch.int64)
        if not (groups == -1).any():
            order = in_group_order(source, "weight_g_idx", groups, format.block[1])
    if entry.words:
        codes = _unpacked(source, entry.codes, shape, format.bits, 1)
    elif format.element in _INTEGERS:
        codes = _in_range(source, entry.codes, shape, format)
    else:
        data = source.get(entry.codes, (rows, format.row_bytes(cols)), format.data_dtype)
        if order is None:
            return Layer(QTensor(data, scale, format, shape=shape, **parts))
        codes = unpack(data, format, shape)
    weight = QTensor.from_codes(
        codes if order is None else codes.index_select(1, order), scale, format, **parts
    )
    return Layer(weight, permutation=order)
