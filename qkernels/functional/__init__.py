"""The public functions. They check types and convert conveniences; the operators check shapes and devices."""

from qkernels import gradients, released  # noqa: F401  Importing them registers what they define.
from qkernels.functional.arguments import mark_written
from qkernels.functional.attention import attention
from qkernels.functional.casts import embedding, fake_quantize, hadamard, quantize
from qkernels.functional.fused import glu_quantize, layer_norm_quantize, rms_norm_quantize
from qkernels.functional.joining import cat
from qkernels.functional.products import grouped_linear, linear, quantized_linear

__all__ = [
    "attention",
    "cat",
    "embedding",
    "fake_quantize",
    "glu_quantize",
    "grouped_linear",
    "hadamard",
    "layer_norm_quantize",
    "linear",
    "mark_written",
    "quantize",
    "quantized_linear",
    "rms_norm_quantize",
]
