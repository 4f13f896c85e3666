"""Making our layers from another tool's stored ones."""

from __future__ import annotations

from dataclasses import replace
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import Format
from qkernels.io.foreign_sites import Site, projection_shapes
from qkernels.io.layouts.layout import Layer, Layout, Source
from qkernels.nn import Embedding, Experts, GroupedLinear, Linear, inheritance
from qkernels.nn.dequantized import weight_values
from qkernels.nn.float_layers import expert_matrices, is_conv1d, is_experts, is_linear, weight_matrix
from qkernels.qtensor import QTensor


def _stacked(sources: list[Source], layers: list[Layer]) -> Layer:
    """One layer for each expert, as a batched one."""
    # GPTQ's readers leave out zero points that are all 0 and an order that changes nothing, expert by expert.
    zero_point = any(layer.weight.format.zero_point for layer in layers)
    kinds = [
        (
            replace(layer.weight.format, zero_point=zero_point),
            layer.input,
            layer.input_scale is None,
            layer.rotate,
        )
        for layer in layers
    ]
    for source, kind in zip(sources, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"{source.prefix} is not quantized as {sources[0].prefix} is; one kernel runs all the experts"
            )
    first = layers[0]
    rows, cols = first.weight.shape

    def stack(tensors: list[Tensor | None], absent: Tensor | None = None) -> Any:
        if all(tensor is None for tensor in tensors):
            return None
        return torch.stack([absent if tensor is None else tensor for tensor in tensors])  # type: ignore[misc]

    zeros = torch.zeros(first.weight.scale.shape, dtype=torch.int8)
    parts = {
        name: stack([getattr(layer.weight, name) for layer in layers], zeros) for name in kinds[0][0].parts
    }
    return first._replace(
        weight=QTensor(format=kinds[0][0], shape=(len(layers), rows, cols), batched=True, **parts),
        input_scale=stack([layer.input_scale for layer in layers]),
        input_zero_point=stack([layer.input_zero_point for layer in layers]),
        smooth=stack([layer.smooth for layer in layers], torch.ones(cols)),
        permutation=stack([layer.permutation for layer in layers], torch.arange(cols)),
    )


def _product(
    kind: Any, layer: Layer, bias: Any, dtype: torch.dtype, input: Format | EllipsisType | None
) -> Any:
    if input is not ... and input != layer.input:  # A stored scale is for the checkpoint's own format.
        layer = layer._replace(input=input, input_scale=None, input_zero_point=None)
    layer.weight.dtype = dtype
    return kind.from_quantized(bias=bias, **layer._asdict())


def _experts(module: Any, site: Site, layout: Layout, input: Format | EllipsisType | None) -> Experts:
    dtype, projections = module.down_proj.dtype, {}
    biases = {name: bias for name, (_, bias) in expert_matrices(module).items()}
    for name, shape in projection_shapes(module, split="gate_proj" in site.experts).items():
        if site.source is not None:
            layer, bias = layout.read_experts(site.source, name, shape), biases[name]
        else:
            sources, bias = site.experts[name], None
            layer = _stacked(sources, [layout.read(source, shape[1:]) for source in sources])
            if biases["down_proj"] is not None:
                bias = torch.stack([source.get("bias", shape[1:2]) for source in sources]).to(dtype)
        projections[name] = _product(GroupedLinear, layer, bias, dtype, input)
    return Experts.from_quantized(module, **projections)


def _is_plain(module: Any) -> bool:
    """Whether a quantized layer does all that this module does. Routers, for one, also choose experts."""
    if isinstance(module, torch.nn.Embedding):
        return inheritance.lookup_obstacle(module) is None
    return is_linear(module) and not inheritance.has_own_forward(module)


def _standing_in(module: Any, layer: Layer, input: Format | EllipsisType | None) -> Any:
    """The module's quantized form or, if it cannot have one, the module with the weight's values."""
    dtype, is_table = module.weight.dtype, isinstance(module, torch.nn.Embedding)
    if is_table and _is_plain(module) and layer.permutation is None and layer.smooth is None:
        layer.weight.dtype = dtype
        built = Embedding.from_quantized(layer.weight)
    else:
        built = _product(Linear, layer, module.bias if is_linear(module) else None, dtype, input)
        if is_table or not _is_plain(module):
            values = weight_values(built).to(module.weight.device)
            module.weight = torch.nn.Parameter(values.T.contiguous() if is_conv1d(module) else values)
            if not (is_linear(module) and inheritance.computes_its_product(module)):
                if input is ... and layer.input is not None:
                    raise ValueError(
                        f"a {type(module).__name__} runs in float, so its input cannot be {layer.input}; "
                        "to open the model anyway, pass input=None, or a format for the other inputs"
                    )
                return module
    built.stand_in_for(module)
    return built


def _check_all_read(source: Source, layout: Layout) -> None:
    for name in sorted(source.headers.keys() - source.used):
        # AutoGPTQ gives every layer a bias.
        if not (layout.is_spare(name) or (name == "bias" and not source.get(name, None).any())):
            raise source.error(name, "has no use in this layout and model, so the result could be wrong")


def build(
    modules: list[Any], site: Site, layout: Layout, input: Format | EllipsisType | None
) -> list[torch.nn.Module]:
    """Reads one site, and gives a replacement for its module and for each of those that are tied to it."""
    if is_experts(modules[0]):
        built: list[Any] = [_experts(modules[0], site, layout, input)]
    else:
        assert site.source is not None
        layer = layout.read(site.source, tuple(weight_matrix(modules[0]).shape))
        built = [_standing_in(module, layer, input) for module in modules]
    for source in site.sources:
        _check_all_read(source, layout)
    return built
