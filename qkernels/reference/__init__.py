"""The arithmetic in plain torch, on any device: the specification that the kernels are tested against.

It shares no code with the kernels and works another way: it lists each element type's values and searches the
list, where they manipulate bits. It is slow, and checks its arguments only lightly.
"""

from qkernels.reference.attention import attention
from qkernels.reference.casts import dequantize, embedding, fake_quantize, hadamard, quantize
from qkernels.reference.elements import element_values
from qkernels.reference.fused import glu_quantize, layer_norm_quantize, rms_norm_quantize
from qkernels.reference.products import grouped_linear, linear

__all__ = [
    "attention",
    "dequantize",
    "element_values",
    "embedding",
    "fake_quantize",
    "glu_quantize",
    "grouped_linear",
    "hadamard",
    "layer_norm_quantize",
    "linear",
    "quantize",
    "rms_norm_quantize",
]
