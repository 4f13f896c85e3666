"""How a layer keeps a quantized weight: a buffer for each part, and notes in its state_dict's metadata."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qkernels.formats import Format
from qkernels.parts import PART_NAMES, part_layouts
from qkernels.qtensor import QTensor


def buffer_names(parts: tuple[str, ...] = PART_NAMES) -> tuple[str, ...]:
    return tuple(f"weight_{part}" for part in parts)


BUFFERS = (*buffer_names(), "smooth", "input_scale", "input_zero_point", "permutation")
# Of the `weight` that save_pretrained writes beside the codes. No float layer can load it.
PLACEHOLDER_SHAPE = (1,)

_results = WeakIdKeyDictionary()


def once(function: Callable[[Tensor], Tensor], tensor: Tensor, key: object = None) -> Tensor:
    """``function(tensor)``, or what the last call with this tensor and key gave, if that is still in use.

    Layers are moved and copied one at a time. This way, those that shared a buffer share the result.
    """
    key = function if key is None else key
    last_key, last = _results.get(tensor, (None, None))
    if last_key is not key or (result := last()) is None:
        result = function(tensor)
        if result is not tensor:
            _results[tensor] = key, weakref.ref(result)
    return result


def drop_placeholder(state_dict: dict[str, Any], name: str) -> None:
    if getattr(state_dict.get(name), "shape", None) == PLACEHOLDER_SHAPE:
        del state_dict[name]  # From load_state_dict's own copy.


def own_buffers(layer: torch.nn.Module) -> dict[str, Tensor]:
    """The buffers that the kernels read, without any that the layer took over from a float one."""
    return {name: buffer for name, buffer in layer._buffers.items() if name in BUFFERS and buffer is not None}


def register_weight(layer: torch.nn.Module, format: Format, shape: tuple[int, ...], device: Any) -> None:
    """Adds the buffers of a weight of zeros. That of a part which the format lacks is None."""
    layouts = part_layouts(format, shape, batched=len(shape) == 3)
    for part, name in zip(PART_NAMES, buffer_names(), strict=True):
        layer.register_buffer(name, None)
        if part in layouts:
            fill = torch.ones if part == "global_scale" else torch.zeros
            setattr(layer, name, fill(layouts[part][0], dtype=layouts[part][1], device=device))


def put_absent_buffers_last(layer: torch.nn.Module) -> None:
    """torch.export miscounts the buffers of its root module if a None comes before a tensor."""
    for name in [name for name, buffer in layer._buffers.items() if buffer is None]:
        layer._buffers[name] = layer._buffers.pop(name)


def outside_inference(tensor: Tensor) -> Tensor:
    """A tensor made in inference mode could not be saved for a gradient."""
    return tensor.clone() if tensor.is_inference() else tensor


def set_weight(layer: torch.nn.Module, weight: QTensor) -> None:
    for name, part in zip(buffer_names(weight.format.parts), weight.parts, strict=True):
        # A strided part would be copied on every call. The shape can differ only for a global scale.
        shape = getattr(layer, name).shape
        if type(part) is not Tensor or part.requires_grad or part.shape != shape:
            part = part.detach().reshape(shape)
        setattr(layer, name, outside_inference(part.contiguous()))  # The same tensor, where it can be.


def add_extras(layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Lets the layer keep those tensors that it took over from a float one which a state_dict lacks."""
    for name, tensor in layer.state_dict(keep_vars=True).items():
        if name not in ("weight", "bias", *BUFFERS):
            state_dict.setdefault(prefix + name, tensor)


def weight_notes(format: Format, rotate: int | None) -> dict[str, Any]:
    """What the buffers cannot show. It goes in the metadata, since extra state would not suit safetensors."""
    return {"element": format.element} if rotate is None else {"element": format.element, "rotate": rotate}


def dtype_mismatch(layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> str | None:
    for name, buffer in own_buffers(layer).items():
        given = state_dict.get(prefix + name)
        if isinstance(given, Tensor) and given.dtype != buffer.dtype:
            return f"{prefix}{name} is {given.dtype}, but this layer stores it as {buffer.dtype}"
    return None


def permutation_mismatch(layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> str | None:
    """Codes without their order of columns mean something else, so strict=False does not allow it."""
    permutes = layer._buffers.get("permutation") is not None
    if f"{prefix}weight_data" not in state_dict or (f"{prefix}permutation" in state_dict) == permutes:
        return None
    return (
        f"{prefix}permutation is {'missing' if permutes else 'given'}, but this layer has permute={permutes}"
    )


def weight_mismatch(
    format: Format, rotate: int | None, state_dict: dict[str, Any], prefix: str, notes: dict[str, Any]
) -> str | None:
    """Why the weight in a state_dict would mean something else in this layer, if it would."""
    if f"{prefix}weight_data" not in state_dict:
        return None
    if notes.get("element", format.element) != format.element:
        return f"{prefix}weight_data holds {notes['element']}, but this layer's is {format.element}"
    if "element" in notes and notes.get("rotate") != rotate:
        return f"{prefix}weight_data has rotate={notes.get('rotate')}, but this layer has rotate={rotate}"
    if (f"{prefix}weight_zero_point" in state_dict) != format.zero_point:  # Even with strict=False.
        found = "missing" if format.zero_point else "given"
        return f"{prefix}weight_zero_point is {found}, but this layer's format is {format}"
    return None
