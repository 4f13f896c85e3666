"""Quantization kernels for PyTorch: INT, FP8, MX and SmoothQuant, with the same bits on every device."""

from importlib import import_module as _import_module
from typing import Any as _Any

from qkernels import _moved as _moved
from qkernels import compat, nn, reference
from qkernels import torch_functions as torch_functions
from qkernels.algorithms.driver import freeze, quantize_model
from qkernels.extension.native import info
from qkernels.formats import FORMATS, Format
from qkernels.functional import (
    attention,
    cat,
    embedding,
    fake_quantize,
    glu_quantize,
    grouped_linear,
    hadamard,
    layer_norm_quantize,
    linear,
    quantize,
    rms_norm_quantize,
)
from qkernels.fusion import fuse
from qkernels.hub import from_pretrained
from qkernels.io.checkpoint import load, save
from qkernels.io.export import export_compressed_tensors
from qkernels.model.dequantize import dequantize_model
from qkernels.model.report import Report
from qkernels.qtensor import QTensor

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Format",
    "QTensor",
    "Report",
    "attention",
    "cat",
    "compat",
    "dequantize_model",
    "embedding",
    "export_compressed_tensors",
    "fake_quantize",
    "freeze",
    "from_pretrained",
    "fuse",
    "glu_quantize",
    "grouped_linear",
    "hadamard",
    "info",
    "layer_norm_quantize",
    "linear",
    "load",
    "nn",
    "quantize",
    "quantize_model",
    "reference",
    "rms_norm_quantize",
    "save",
]


def __getattr__(name: str) -> _Any:
    if name == "hf":  # It imports transformers, which is slow and optional.
        return _import_module("qkernels.hf")
    raise AttributeError(f"module 'qkernels' has no attribute {name!r}")
