"""AWQ's GEMM layout: codes and zeros are both packed along the outputs, even columns before odd ones."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels.io.layouts.gptq import Grouped
from qkernels.io.layouts.layout import Config, Layer, Shape, Source, refusal, setting
from qkernels.io.layouts.words import from_words, word_count

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def _unpacked(source: Source, name: str, count: int, rows: int) -> Tensor:
    """``[rows, count]`` codes, from a tensor with a row of words for each of ``count``."""
    width = word_count(rows, 4)
    codes = from_words(source.get(name, (count, width), torch.int32), 4, 8 * width)
    return codes.view(count, width, 2, 4).permute(1, 3, 2, 0).reshape(8 * width, count)[:rows]


class AWQ(Grouped):
    def __init__(self, config: Config) -> None:
        for key in ("version", "format", "checkpoint_format"):
            setting(config, key, ("gemm",), "gemm")
        if config.get("backend") == "llm-awq":
            raise refusal("backend", "llm-awq", "qkernels reads only AutoAWQ's GEMM layout")
        super().__init__({"bits": 4, **{_OLD_KEYS.get(key, key): config[key] for key in config}}, (4,))

    def read(self, source: Source, shape: Shape) -> Layer:
        rows, cols = shape
        codes = _unpacked(source, "qweight", cols, rows)
        scale, size = self.scales(source, shape)
        return Layer(self.weight(codes, scale, _unpacked(source, "qzeros", scale.shape[1], rows), 4, size))
