"""bitsandbytes' NF4, whose blocks run over the flattened matrix, and its LLM.int8."""

from __future__ import annotations

import json
import math
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import FLOAT_DTYPES, FORMATS, Format
from qkernels.io.layouts.layout import Config, Layer, Layout, Shape, Source, refuse_if_set, setting
from qkernels.qtensor import QTensor

_STATE = "weight.quant_state.bitsandbytes__nf4"


def _state(source: Source, shape: Shape) -> dict[str, Any]:
    text = source.get(_STATE, None, torch.uint8).numpy().tobytes()
    try:
        state: dict[str, Any] = json.loads(text)
        found, sizes = tuple(state["shape"]), [state["blocksize"]]
        if "nested_offset" in state or "nested_blocksize" in state:
            sizes.append(state["nested_blocksize"])
            float(state["nested_offset"])
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"its block sizes are {sizes}")
    except (ValueError, LookupError, TypeError) as error:
        raise source.error(_STATE, f"is damaged: {error!r}") from None
    if found != shape:
        raise source.error(_STATE, f"describes a weight of shape {found}; it must be {shape}")
    return state


def _absmax(source: Source, state: dict[str, Any], blocks: int) -> Tensor:
    if "nested_offset" not in state:
        return source.get("weight.absmax", (blocks,)).float()
    size = state["nested_blocksize"]
    codes = source.get("weight.absmax", (blocks,), torch.uint8)
    table = source.get("weight.nested_quant_map", (256,)).float()
    scales = source.get("weight.nested_absmax", (-(-blocks // size),)).float()
    return table[codes.int()] * scales.repeat_interleave(size)[:blocks] + state["nested_offset"]


def _nf4(source: Source, shape: Shape) -> QTensor:
    state, (rows, cols) = _state(source, shape), shape
    table = QTensor.from_codes(
        torch.arange(16, dtype=torch.uint8)[None], torch.ones(1, 1), "nf4"
    ).dequantize()
    if not torch.allclose(source.get("weight.quant_map", (16,)).float(), table[0], rtol=0, atol=1e-6):
        raise source.error("weight.quant_map", "is not NF4's table")
    size, count = state["blocksize"], rows * cols
    stored = ((count + 1) // 2 // source.header("weight").dtype.itemsize, 1)
    data = source.get("weight", stored, torch.uint8, torch.int8, *FLOAT_DTYPES).view(torch.uint8)
    codes = torch.stack([data >> 4, data & 15], -1).flatten()[:count].view(shape)
    # A block may run on into the next row. Cut into pieces that none does, each keeps its block's scale.
    piece = math.gcd(size, cols)
    scale = _absmax(source, state, -(-count // size)).repeat_interleave(size // piece)[: count // piece]
    return QTensor.from_codes(codes, scale.view(rows, -1), Format("nf4", (1, piece)))


class BitsAndBytes(Layout):
    marks = ("SCB", "weight.absmax", "weight.quant_map", _STATE)

    def __init__(self, config: Config) -> None:
        self.is_nf4 = bool(config.get("load_in_4bit"))
        if self.is_nf4:
            setting(config, "bnb_4bit_quant_type", ("nf4",), "fp4")
        else:
            setting(config, "load_in_8bit", (True,))
            refuse_if_set(config, {"llm_int8_has_fp16_weight": "such weights are not quantized"})
        # With a threshold, LLM.int8 keeps the input's large columns float. A float input keeps them all.
        self.input = FORMATS["int8"] if config.get("llm_int8_threshold") == 0 else None

    def read(self, source: Source, shape: Shape) -> Layer:
        if self.is_nf4:
            return Layer(_nf4(source, shape))
        if "weight_format" in source and source.get("weight_format", (), torch.uint8, torch.int64) != 0:
            raise source.error("weight_format", "names a tiled order; only 0, row-major, is read")
        scale = source.get("SCB", shape[:1]).float() / 127
        return Layer(QTensor(source.get("weight", shape, torch.int8), scale, "int8"), self.input)
