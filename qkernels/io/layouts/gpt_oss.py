"""gpt-oss' MXFP4: only the experts are quantized, and each projection holds all of them."""

from __future__ import annotations

import torch

from qkernels.io.layouts.layout import Config, Layer, Layout, Shape, Source
from qkernels.qtensor import QTensor


class GptOss(Layout):
    marks = tuple(f"{name}_proj_{part}" for name in ("gate_up", "down") for part in ("blocks", "scales"))

    def __init__(self, config: Config) -> None:
        """It has no setting that the tensors do not show."""

    def read(self, source: Source, shape: Shape) -> Layer:
        raise ValueError(f'{source.prefix} is quantized, but the quant_method "mxfp4" covers only experts')

    def read_experts(self, source: Source, projection: str, shape: Shape) -> Layer:
        blocks = (*shape[:2], -(-shape[2] // 32))
        data = source.get(f"{projection}_blocks", (*blocks, 16), torch.uint8).flatten(2)
        scale = source.get(f"{projection}_scales", blocks, torch.uint8, torch.float8_e8m0fnu)
        return Layer(QTensor(data, scale, "mxfp4", shape=shape, batched=True))
