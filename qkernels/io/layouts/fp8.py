"""The FP8 of DeepSeek and Qwen: e4m3 codes with a scale for each block, or for the tensor."""

from __future__ import annotations

import torch

from qkernels.formats import FLOAT_DTYPES, FORMATS, Format
from qkernels.io.layouts.layout import (
    PER_TENSOR,
    SCALE_NAMES,
    Config,
    Layer,
    Layout,
    Shape,
    Source,
    block_size,
    setting,
    unmet,
)
from qkernels.qtensor import QTensor

# Writers name them differently. Despite its name, weight_scale_inv multiplies, like the others.
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_INPUT_SCALES = ("activation_scale", "input_scale")


def _stored_name(source: Source, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in source), names[0])


class FP8(Layout):
    marks = _WEIGHT_SCALES[:2]  # Some float modules have a `scale` of their own.

    def __init__(self, config: Config) -> None:
        is_mx = config["quant_method"] == "mxfp8"
        setting(config, "fmt", ("e4m3",), "e4m3")
        setting(config, "expert_dtype", ("fp8",), "fp8")
        sizes = config.get("weight_block_size", [1, 32] if is_mx else None)
        self.block = PER_TENSOR if sizes is None else block_size("weight_block_size", sizes)
        self.static = setting(config, "activation_scheme", ("dynamic", "static"), "dynamic") == "static"
        self.exponents = is_mx or setting(config, "scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
        if self.static or sizes is None:
            self.input = FORMATS["fp8_tensor" if self.static else "fp8"]
        else:
            scale = ("e8m0", "rceil") if self.exponents else ("fp32", "floor")
            self.input = Format("e4m3", (1, self.block[1]), *scale)
        self.unmet = unmet(config, "kv_cache_scheme")

    def read(self, source: Source, shape: Shape) -> Layer:
        data = source.get("weight", shape, torch.float8_e4m3fn)
        dtypes = (*FLOAT_DTYPES, torch.float8_e8m0fnu, *([torch.uint8] if self.exponents else []))
        blocks = Format("e4m3", self.block).scale_shape(*shape)
        scale = source.get(_stored_name(source, _WEIGHT_SCALES), blocks, *dtypes)
        weight = QTensor(data, scale, Format("e4m3", self.block, SCALE_NAMES.get(scale.dtype, "e8m0")))
        input_scale = source.get(_stored_name(source, _INPUT_SCALES), ()).float() if self.static else None
        return Layer(weight, self.input, input_scale)
