"""Saving a quantized model, and loading it into a float one. docs/checkpoints.md defines the files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from qkernels.io import description, files
from qkernels.io.description import Contents, LayerSpec, Weights
from qkernels.io.files import Slot
from qkernels.model import layers
from qkernels.nn import Linear, is_linear, weight_matrix

Model = TypeVar("Model", bound=torch.nn.Module)

_CONTENTS_KEY = "qkernels"
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def save(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the whole model to ``directory``, as safetensors and a JSON description.

    A checkpoint already there is replaced in one step, or not at all. Other files there are left alone.
    """
    layers.check_model("save", model)
    specs, tensors, aliases, optional = {}, {}, {}, []
    first_names: dict[int, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            raise ValueError(f"save: module {prefix!r} has extra state, and a checkpoint holds only tensors")
        if isinstance(module, Linear):
            with layers.naming(prefix):
                specs[prefix] = LayerSpec.of(module)
        for name, slot in files.slots(prefix, module).items():
            first = first_names.setdefault(id(slot.tensor), name)
            if first == name:
                tensors[name] = slot.tensor
            else:
                aliases[name] = first
            if not slot.persistent:
                optional.append(name)
    contents = Contents(specs, aliases, optional, model.training)

    directory = Path(directory)
    previous = None
    with suppress(ValueError, OSError):
        previous = description.read(directory / description.FILE)[0].file
    # The weights are named for their hash, so the old description stays true until the new one replaces it.
    with files.staged(directory, last=description.FILE) as staging:
        unnamed = staging / "weights"
        files.write_tensors(tensors, unnamed, {_CONTENTS_KEY: contents.to_json()})
        digest = _sha256(unnamed)
        weights = Weights(f"qkernels-{digest[:16]}.safetensors", unnamed.stat().st_size, digest)
        unnamed.rename(staging / weights.file)
        description.write(staging / description.FILE, weights, contents)
    if previous not in (None, weights.file):
        (directory / str(previous)).unlink(missing_ok=True)


def _misfit(problem: str) -> ValueError:
    return ValueError(f"load: the checkpoint does not fit this model: {problem}")


def _some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return f"{first!r} and {len(rest)} more" if rest else repr(first)


def _new_layers(model: torch.nn.Module, specs: dict[str, LayerSpec]) -> dict[torch.nn.Module, Linear]:
    """For each of the model's layers that the checkpoint quantizes, its replacement on the meta device."""
    modules = dict(model.named_modules(remove_duplicate=False))
    new = {}
    for name, spec in specs.items():
        module: Any = modules.get(name)
        if module is None or not is_linear(module):
            raise _misfit(f"the model has no linear layer {name!r}")
        found = (*weight_matrix(module).shape, module.bias is not None)
        saved = (spec.out_features, spec.in_features, spec.bias)
        if found != saved:
            raise _misfit(f"layer {name!r} has (outputs, inputs, bias) = {found}, but was saved with {saved}")
        with layers.naming(name):
            layer = spec.meta_layer()
        layer.stand_in_for(module)
        for attribute, parameter in layer.named_parameters():
            parameter.requires_grad_(getattr(getattr(module, attribute), "requires_grad", True))
        new[module] = layer
    for name, module in modules.items():
        if module in new and specs.get(name) != LayerSpec.of(new[module]):
            raise _misfit(f"the model uses layer {name!r} twice, but it was saved as two different layers")
    return new


def _targets(
    model: torch.nn.Module, new: dict[torch.nn.Module, Linear]
) -> tuple[dict[str, Slot], dict[str, torch.device]]:
    """The slots that the loaded model will have, and the device for each."""
    slots, devices = {}, {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"load: {attribute!r} of module {prefix!r} is on the meta device, and no checkpoint "
                    "can fill it, since it is neither a parameter nor a buffer"
                )
        for name, slot in files.slots(prefix, new.get(module, module)).items():
            present: Any = module.weight if module in new else slot.tensor
            if layers.is_sharded(present):
                raise ValueError(f"load: {name!r} is sharded; load first, then shard")
            slots[name] = slot
            devices[name] = torch.device("cpu") if present.device.type == "meta" else present.device
    return slots, devices


def _sources(
    slots: dict[str, Slot], contents: Contents, shapes: dict[str, tuple[int, ...]]
) -> dict[str, str]:
    """For each slot to be filled, the name of its tensor in the file."""
    if extra := {*shapes, *contents.aliases} - {*slots, *contents.optional}:
        raise _misfit(f"the model has no {_some(extra)}")
    sources, missing = {}, []
    filled: dict[tuple[torch.nn.Module, str], str] = {}
    for name, slot in slots.items():
        source = contents.aliases.get(name, name)
        shape = tuple(slot.tensor.shape)
        if shapes.get(source) == shape:
            sources[name] = source
            if filled.setdefault((slot.module, slot.attribute), source) != source:
                raise _misfit(f"the model uses the module of {name!r} twice, but it was saved as two")
        elif not slot.persistent and not slot.tensor.is_meta:
            continue  # A cache of another length, or one that the model's code has gained since.
        elif source in shapes:
            raise _misfit(f"{name!r} has shape {shape}, but was saved with {shapes[source]}")
        else:
            missing.append(name)
    if missing:
        raise _misfit(f"the checkpoint has no {_some(missing)}")
    return sources


def _check_dtype(name: str, slot: Slot, saved: torch.dtype) -> None:
    """Plain floats take the precision that they were saved in. Codes, scales and the rest must match."""
    wanted = slot.tensor.dtype
    if isinstance(slot.module, Linear):
        fits = (
            saved in description.DTYPES.values() if slot.attribute in ("weight", "bias") else saved == wanted
        )
    else:
        fits = saved == wanted or (saved in _CASTABLE and wanted in _CASTABLE)
    if not fits:
        raise _misfit(f"{name!r} is {wanted}, but was saved as {saved}")


@torch.inference_mode(False)  # Tensors made in inference mode could only ever be used without gradients.
def _read_tensors(
    path: Path, weights: Weights, contents: Contents, slots: dict[str, Slot], devices: dict[str, torch.device]
) -> dict[str, Tensor]:
    """A tensor for each slot. Nothing is allocated until the file is known to be whole and to fit."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"load: the checkpoint's weights, {path}, are missing")
    size = path.stat().st_size
    if size != weights.bytes:
        raise ValueError(f"load: {path} is cut short or damaged: it has {size} bytes, not {weights.bytes}")
    try:
        with safe_open(path, framework="pt") as file:
            if not contents.matches((file.metadata() or {}).get(_CONTENTS_KEY, "")):
                raise ValueError(f"load: {description.FILE} does not describe {path}; one of them is damaged")
            names = file.keys()
            sources = _sources(
                slots, contents, {name: tuple(file.get_slice(name).get_shape()) for name in names}
            )
            if _sha256(path) != weights.sha256:
                raise ValueError(f"load: {path} is damaged: its SHA-256 is not the one in {description.FILE}")

            tensors: dict[str, Tensor] = {}
            shared: dict[tuple[str, torch.device, bool], Tensor] = {}
            for name, source in layers.progress(sources.items(), "Loading", unit="tensor"):
                slot = slots[name]
                is_parameter = slot.attribute in slot.module._parameters
                key = (source, devices[name], is_parameter)
                tensor = shared[key] if key in shared else _mapped_tensor(file, source, path)
                _check_dtype(name, slot, tensor.dtype)
                if key not in shared:
                    # A copy, because a mapped file that is later cut would kill the process.
                    tensor = tensor.to(devices[name], copy=True)
                    shared[key] = (
                        torch.nn.Parameter(tensor, slot.tensor.requires_grad) if is_parameter else tensor
                    )
                tensors[name] = shared[key]
            return tensors
    except SafetensorError as error:
        raise ValueError(f"load: {path} is damaged: {error}") from None


def _mapped_tensor(file: Any, name: str, path: Path) -> Tensor:
    try:
        return file.get_tensor(name)
    except RuntimeError as error:  # Torch's, when the bytes cannot be viewed as the header says.
        raise ValueError(f"load: {path} is damaged: {name!r}: {error}") from None


def load(float_model: Model, directory: str | os.PathLike[str]) -> Model:
    """Turns ``float_model`` into the model that was saved in ``directory``, in place, and returns it.

    The model needs the same architecture; its weights do not matter. Tensors stay on the model's devices, and
    a model on the meta device comes to the CPU without ever holding the float weights. If anything is
    refused, the model is left as it was.
    """
    layers.check_model("load", float_model)
    directory = Path(directory)
    weights, contents = description.read(directory / description.FILE)
    new = _new_layers(float_model, contents.layers)
    slots, devices = _targets(float_model, new)
    tensors = _read_tensors(directory / weights.file, weights, contents, slots, devices)

    for name, tensor in tensors.items():
        module, attribute, _ = slots[name]
        table: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
        table[attribute] = tensor
    for module, names in layers.names_by_module(float_model).items():
        if module in new:
            layers.replace(float_model, names, new[module])
    layers.disable_fused_paths(float_model)
    if not contents.training:  # A freshly built model is in training mode, and its dropout would be on.
        float_model.eval()
    return float_model
