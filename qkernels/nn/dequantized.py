"""From a quantized layer back to a float one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from qkernels.layer_input import LayerInput
from qkernels.nn import inheritance, stored
from qkernels.nn.embedding import Embedding
from qkernels.nn.experts import Experts
from qkernels.nn.float_layers import conv1d_class
from qkernels.nn.layer import QuantizedLayer
from qkernels.nn.linear import Linear

# What a quantized layer holds for itself, rather than for the float one that it replaced.
_OWN = (
    *stored.BUFFERS,
    *("weight_format", "input_format", "replaces_conv1d", "_dtype", "_tail", "_weight_buffers"),
    *("_scaled_class", "_float_class", "_layout"),
)


def weight_values(layer: QuantizedLayer, dtype: torch.dtype | None = None) -> Tensor:
    """The weight that multiplies a real layer's input as given: not permuted, smoothed or rotated."""
    weight = layer._stored_weight()
    if not layer._transforms_input():
        return weight.dequantize(dtype)

    def undone(index: Any) -> Tensor:
        smooth, order = (layer._buffers[name] for name in ("smooth", "permutation"))
        cast = LayerInput(smooth=smooth, rotate=layer.rotate, permutation=order).map(lambda t: t[index])
        matrix = weight if index is ... else weight[index]
        return cast.undo(matrix.dequantize(torch.float32)).to(dtype or weight.dtype)

    return torch.stack([undone(index) for index in range(len(weight))]) if weight.batched else undone(...)


def _blank(cls: type[Module]) -> Any:
    module = cls.__new__(cls)  # Its constructor's arguments are not known.
    Module.__init__(module)
    return module


def _experts(layer: Experts) -> Module:
    module, layout, projections = _blank(layer._float_class), layer._layout, layer.projections
    for name in layout.shapes:
        split: list[Any] = [
            projections[n] for n in ((name,) if name in projections else ("gate_proj", "up_proj"))
        ]
        weights, biases = [weight_values(part) for part in split], [part.bias for part in split]
        for suffix, parts in (("", weights), ("_bias", biases)):
            if parts[0] is not None:
                whole: Any = parts[0] if len(parts) == 1 else layer._join(parts[0], parts[1], 1)
                whole = whole.mT if layout.transposed and not suffix else whole
                setattr(module, name + suffix, Parameter(whole.detach().contiguous()))
    return module


def _linear(layer: Linear, weight: Parameter | None) -> Module:
    if weight is None:
        weight = layer.weight if layer.simulate else Parameter(weight_values(layer))
    conv1d = conv1d_class() if layer.replaces_conv1d else None
    module = _blank(conv1d or torch.nn.Linear)
    if conv1d:
        module.nf, module.nx = weight.shape
        module.weight = Parameter(weight.detach().t().contiguous())
    else:
        module.out_features, module.in_features = weight.shape
        module.weight = weight
    module.register_parameter("bias", layer.bias)
    return module


def _table(layer: Embedding, weight: Parameter | None) -> Module:
    module = _blank(layer._scaled_class or torch.nn.Embedding)
    module.weight = Parameter(weight_values(layer)) if weight is None else weight
    for name in ("num_embeddings", "embedding_dim", *inheritance.TABLE_OPTIONS):
        setattr(module, name, getattr(layer, name))
    return module


@torch.inference_mode(False)
def float_form(layer: Linear | Embedding | Experts, weight: Parameter | None = None) -> Module:
    """The layer that this one replaced, with its extras but not its hooks.

    Its weight is ``weight``, ``[out, in]``, if that is given, and otherwise this one's values.
    """
    if isinstance(layer, Experts):
        module = _experts(layer)
    else:
        module = _linear(layer, weight) if isinstance(layer, Linear) else _table(layer, weight)
    module.training = layer.training
    projections = layer.projections if isinstance(layer, Experts) else ()
    inheritance.take_extras(module, layer, without=(*dir(type(layer)), *_OWN, *projections))
    return module
