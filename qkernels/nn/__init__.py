"""Quantized layers."""

from qkernels.nn import adapters as adapters
from qkernels.nn.embedding import Embedding
from qkernels.nn.experts import Experts
from qkernels.nn.float_layers import conv1d_class, is_conv1d, is_experts, is_linear, weight_matrix
from qkernels.nn.grouped_linear import GroupedLinear
from qkernels.nn.layer import QuantizedLayer
from qkernels.nn.linear import Linear
from qkernels.nn.static import check_static, has_tensor_scale, tensor_scale, tensor_zero_point

__all__ = [
    "Embedding",
    "Experts",
    "GroupedLinear",
    "Linear",
    "QuantizedLayer",
    "check_static",
    "conv1d_class",
    "has_tensor_scale",
    "is_conv1d",
    "is_experts",
    "is_linear",
    "tensor_scale",
    "tensor_zero_point",
    "weight_matrix",
]
