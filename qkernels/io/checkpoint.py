"""Saving a quantized model, and loading it into a float one. docs/checkpoints.md defines the files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

from qkernels.io import description, files, pretrained
from qkernels.io.description import Contents, LayerSpec, Weights
from qkernels.io.files import Slot
from qkernels.io.fitting import device_of, misfit, new_layers
from qkernels.io.reading import Reader
from qkernels.model import layers
from qkernels.nn import QuantizedLayer, stored

Model = TypeVar("Model", bound=torch.nn.Module)

_CONTENTS_KEY = "qkernels"
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _weights_in_use(directory: Path) -> str | None:
    with suppress(ValueError, OSError):
        return description.read(directory / description.FILE)[0].file
    return None


def save(model: torch.nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes the whole model to ``directory``, as safetensors and a JSON description.

    A checkpoint already there is replaced in one step, or not at all. Other files there are left alone.
    Saves to one folder take turns.
    """
    layers.check_model("save", model)
    files.check_no_bare_qtensor("save", model)
    specs, tensors, aliases, optional = {}, {}, {}, []
    first_names: dict[int, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            raise ValueError(f"save: module {prefix!r} has extra state, and a checkpoint holds only tensors")
        if isinstance(module, QuantizedLayer):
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
    notes = pretrained.architecture(model)

    directory = Path(directory)
    with files.locked(directory):
        ours = {_weights_in_use(directory)}
        try:
            # The weights are named for their hash, so the old description stays true until it is replaced.
            with files.staged(directory, last=description.FILE) as staging:
                unnamed = staging / "weights"
                files.write_tensors(tensors, unnamed, {_CONTENTS_KEY: contents.to_json()})
                digest = _sha256(unnamed)
                weights = Weights(f"qkernels-{digest[:16]}.safetensors", unnamed.stat().st_size, digest)
                ours.add(weights.file)
                unnamed.rename(staging / weights.file)
                description.write(staging / description.FILE, weights, contents, notes)
        finally:
            # The old weights or, after a failure, the new ones. If it cannot be told which, both stay.
            in_use = _weights_in_use(directory)
            if in_use or not (directory / description.FILE).exists():
                for name in filter(None, ours - {in_use}):
                    (directory / name).unlink(missing_ok=True)


def _some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return f"{first!r} and {len(rest)} more" if rest else repr(first)


def _future_modules(
    module: torch.nn.Module,
    new: dict[torch.nn.Module, torch.nn.Module],
    prefix: str = "",
    device: torch.device | None = None,
) -> Iterator[tuple[str, torch.nn.Module, torch.device | None]]:
    """The loaded model's modules by name. Those of a new layer come with the old one's device."""
    if module in new:
        module, device = new[module], device_of(prefix, module)
    yield prefix, module, device
    for name, child in module._modules.items():
        if child is not None:
            yield from _future_modules(child, new, f"{prefix}.{name}" if prefix else name, device)


def _targets(
    model: torch.nn.Module, new: dict[torch.nn.Module, torch.nn.Module]
) -> tuple[dict[str, Slot], dict[str, torch.device]]:
    """The slots that the loaded model will have, and the device for each."""
    slots, devices = {}, {}
    for prefix, module, device in _future_modules(model, new):
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(
                    f"load: {attribute!r} of module {prefix!r} is on the meta device, and no checkpoint "
                    "can fill it, since it is neither a parameter nor a buffer"
                )
        for name, slot in files.slots(prefix, module).items():
            if layers.is_sharded(slot.tensor):
                raise ValueError(f"load: {name!r} is sharded; load first, then shard")
            slots[name] = slot
            present = device or slot.tensor.device
            devices[name] = torch.device("cpu") if present.type == "meta" else present
    return slots, devices


def _is_extra(slot: Slot) -> bool:
    """Whether a quantized layer took this over from its float one. Version 0.1 dropped such tensors."""
    return isinstance(slot.module, QuantizedLayer) and slot.attribute not in (
        "weight",
        "bias",
        *stored.BUFFERS,
    )


def _sources(
    slots: dict[str, Slot], contents: Contents, shapes: dict[str, tuple[int, ...]]
) -> dict[str, str]:
    """For each slot to be filled, the name of its tensor in the file."""
    if extra := {*shapes, *contents.aliases} - {*slots, *contents.optional}:
        raise misfit(f"the model has no {_some(extra)}")
    sources, missing = {}, []
    filled: dict[tuple[torch.nn.Module, str], str] = {}
    for name, slot in slots.items():
        source = contents.aliases.get(name, name)
        shape = tuple(slot.tensor.shape)
        if shapes.get(source) == shape:
            sources[name] = source
            if filled.setdefault((slot.module, slot.attribute), source) != source:
                raise misfit(f"the model uses the module of {name!r} twice, but it was saved as two")
        elif not slot.persistent and not slot.tensor.is_meta:
            continue  # A cache of another length, or one that the model's code has gained since.
        elif source in shapes:
            raise misfit(f"{name!r} has shape {shape}, but was saved with {shapes[source]}")
        elif not _is_extra(slot):
            missing.append(name)
    if missing:
        raise misfit(f"the checkpoint has no {_some(missing)}")
    return sources


def _check_dtype(name: str, slot: Slot, saved: torch.dtype) -> None:
    """Plain floats take the precision that they were saved in. Codes, scales and the rest must match."""
    wanted = slot.tensor.dtype
    if isinstance(slot.module, QuantizedLayer) and slot.attribute in ("weight", "bias"):
        fits = saved in description.DTYPES.values()
    elif isinstance(slot.module, QuantizedLayer) and not _is_extra(slot):
        fits = saved == wanted
    else:
        fits = saved == wanted or (saved in _CASTABLE and wanted in _CASTABLE)
    if not fits:
        raise misfit(f"{name!r} is {wanted}, but was saved as {saved}")


def _open(directory: Path) -> tuple[BinaryIO, Weights, Contents]:
    """A description and its weights file. Once that is open, a save that deletes it does no harm."""
    described = directory / description.FILE
    while True:
        # Held open so that no later description can get its inode. If there is none, read says so.
        with described.open("rb") if described.is_file() else nullcontext() as held:
            weights, contents = description.read(described)
            path = directory / weights.file
            with suppress(FileNotFoundError):
                if path.is_file():
                    return path.open("rb"), weights, contents
            # Unless a save came between, and it is worth looking again:
            if held and os.path.samestat(os.fstat(held.fileno()), described.stat()):
                raise FileNotFoundError(f"load: the checkpoint's weights, {path}, are missing")


@torch.inference_mode(False)  # Tensors made in inference mode could only ever be used without gradients.
def _read_tensors(
    file: BinaryIO,
    weights: Weights,
    contents: Contents,
    slots: dict[str, Slot],
    devices: dict[str, torch.device],
) -> dict[str, Tensor]:
    """A tensor for each slot. Nothing is allocated until the file is known to fit."""
    size = os.fstat(file.fileno()).st_size
    if size != weights.bytes:
        raise ValueError(
            f"load: {file.name} is cut short or damaged: it has {size} bytes, not {weights.bytes}"
        )
    reader = Reader(file, size)
    if not contents.matches(str(reader.metadata.get(_CONTENTS_KEY))):
        raise ValueError(f"load: {description.FILE} does not describe {file.name}; one of them is damaged")
    sources = _sources(slots, contents, {name: entry.shape for name, entry in reader.entries.items()})
    for name, source in sources.items():
        _check_dtype(name, slots[name], reader.entries[source].dtype)
    values = reader.tensors({source: devices[name] for name, source in sources.items()}, weights.sha256)

    tensors: dict[str, Tensor] = {}
    shared: dict[tuple[str, torch.device, bool], Tensor] = {}
    for name, source in sources.items():
        slot = slots[name]
        is_parameter = slot.attribute in slot.module._parameters
        key = (source, devices[name], is_parameter)
        if key not in shared:
            tensor = values[source].to(devices[name])
            shared[key] = torch.nn.Parameter(tensor, slot.tensor.requires_grad) if is_parameter else tensor
        tensors[name] = shared[key]
    return tensors


def load(float_model: Model, directory: str | os.PathLike[str]) -> Model:
    """Turns ``float_model`` into the model that was saved in ``directory``, in place, and returns it.

    The model needs the same architecture; its weights do not matter. Tensors stay on the model's devices, and
    a model on the meta device comes to the CPU without ever holding the float weights. If anything is
    refused, the model is left as it was.
    """
    layers.check_model("load", float_model)
    file, weights, contents = _open(Path(directory))
    with file:
        new = new_layers(float_model, contents.layers)
        slots, devices = _targets(float_model, new)
        tensors = _read_tensors(file, weights, contents, slots, devices)

    for name, tensor in tensors.items():
        module, attribute, _ = slots[name]
        table: dict[str, Any] = module._parameters if attribute in module._parameters else module._buffers
        table[attribute] = tensor
    for name, slot in slots.items():
        if name not in tensors and slot.tensor.is_meta:  # An extra that the checkpoint lacks.
            setattr(slot.module, slot.attribute, None)
    for module, names in layers.names_by_module(float_model).items():
        if module in new:
            layers.replace(float_model, names, new[module])
    layers.adapt(float_model)
    if not contents.training:  # A freshly built model is in training mode, and its dropout would be on.
        float_model.eval()
    return float_model
