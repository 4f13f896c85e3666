"""NVIDIA ModelOpt's FP8 and NVFP4. All of its scales multiply."""

from __future__ import annotations

from typing import NamedTuple

import torch

from qkernels.formats import FORMATS
from qkernels.io.layouts.layout import Config, Layer, Layout, Shape, Source, refusal, setting, unmet
from qkernels.qtensor import QTensor


class Algorithm(NamedTuple):
    weight: str
    input: str | None = None
    static: bool = False


_ALGORITHMS = {
    "FP8": Algorithm("fp8_tensor", "fp8_tensor", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm("fp8", "fp8"),
    "FP8_PB_WO": Algorithm("fp8_block"),
    "NVFP4": Algorithm("nvfp4", "nvfp4", static=True),
    "NVFP4_AWQ": Algorithm("nvfp4", "nvfp4", static=True),
    "W4A16_NVFP4": Algorithm("nvfp4"),
}
_MIXED = "MIXED_PRECISION"


def _algorithm(config: Config) -> Algorithm:
    algorithm = _ALGORITHMS[setting(config, "quant_algo", _ALGORITHMS)]
    if algorithm.weight == "nvfp4":
        setting(config, "group_size", (16,), 16)
    return algorithm


class ModelOpt(Layout):
    marks = ("weight_scale", "weight_scale_2", "pre_quant_scale")

    def __init__(self, config: Config) -> None:
        if setting(config, "quant_algo", (*_ALGORITHMS, _MIXED)) != _MIXED:
            self.algorithms = {"": _algorithm(config)}
        elif layers := config.get("quantized_layers"):
            self.algorithms = {name: _algorithm(entry) for name, entry in layers.items()}
        else:
            raise refusal("quantized_layers", layers, f"{_MIXED} needs it")
        self.unmet = unmet(config, "kv_cache_quant_algo") or unmet(config, "kv_cache_scheme")

    def _algorithm_of(self, source: Source) -> Algorithm:
        for name in source.names:
            parts = name.split(".")
            for count in range(len(parts), -1, -1):  # Experts are listed by their parent.
                if (algorithm := self.algorithms.get(".".join(parts[:count]))) is not None:
                    return algorithm
        raise ValueError(f"{source.prefix} is quantized, but quantized_layers does not list it")

    def check(self, source: Source, shape: Shape) -> None:
        if self.is_quantized(source):
            self._algorithm_of(source)

    def read(self, source: Source, shape: Shape) -> Layer:
        algorithm, (rows, cols) = self._algorithm_of(source), shape
        format = FORMATS[algorithm.weight]
        data = source.get("weight", (rows, format.row_bytes(cols)), format.data_dtype)
        down, across = format.scale_shape(rows, cols)
        if algorithm.weight == "nvfp4":
            scale = source.get("weight_scale", (down, across), torch.float8_e4m3fn)
            global_scale = source.get("weight_scale_2", ()).float()
        else:
            shapes = {1: (down * across,), 4: (down, 1, across, 1)}
            stored = shapes.get(len(source.header("weight_scale").shape), (down, across))
            scale, global_scale = source.get("weight_scale", stored).float().reshape(down, across), None
        return Layer(
            QTensor(data, scale, format, shape=shape, global_scale=global_scale),
            None if algorithm.input is None else FORMATS[algorithm.input],
            source.get("input_scale", ()).float() if algorithm.static else None,
            smooth=1 / source.get("pre_quant_scale", (cols,)).float()
            if "pre_quant_scale" in source
            else None,
        )
