"""Quantization kernels for PyTorch: INT, FP8, MX and SmoothQuant, with the same bits on every device."""

from qkernels import _moved as _moved
from qkernels import compat, nn, reference
from qkernels import torch_functions as torch_functions
from qkernels.algorithms.driver import freeze, quantize_model
from qkernels.extension.native import info
from qkernels.formats import FORMATS, Format
from qkernels.functional import (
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
    "cat",
    "compat",
    "dequantize_model",
    "embedding",
    "export_compressed_tensors",
    "fake_quantize",
    "freeze",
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
