"""Other tools' layouts, one to a file: what their configs mean, and how their tensors hold a layer."""

import re
from collections.abc import Callable

from qkernels.io.layouts.auto_round import auto_round
from qkernels.io.layouts.awq import AWQ
from qkernels.io.layouts.bitsandbytes import BitsAndBytes
from qkernels.io.layouts.compressed_tensors_config import CompressedTensors
from qkernels.io.layouts.fp8 import FP8
from qkernels.io.layouts.gpt_oss import GptOss
from qkernels.io.layouts.gptq import GPTQ
from qkernels.io.layouts.layout import Config, Layout, setting
from qkernels.io.layouts.modelopt import ModelOpt

LAYOUTS: dict[str, Callable[[Config], Layout]] = {
    "gptq": GPTQ,
    "awq": AWQ,
    "auto-round": auto_round,
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
    "mxfp8": FP8,
    "mxfp4": GptOss,
    "modelopt": ModelOpt,
    "bitsandbytes": BitsAndBytes,
}


def layout_of(config: Config) -> Layout:
    """The layout that a ``quantization_config`` describes."""
    make = LAYOUTS[setting(config, "quant_method", LAYOUTS)]
    try:
        return make(config)
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"a setting in its quantization_config has the wrong form: {error}") from error
