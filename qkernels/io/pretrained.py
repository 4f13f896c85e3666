"""What ``save_pretrained`` writes for a quantized model. docs/checkpoints.md defines it; hf/ reads it."""

from __future__ import annotations

import functools
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from qkernels.io import files
from qkernels.io.description import VERSION, Contents, LayerSpec
from qkernels.model import layers
from qkernels.nn import Experts, QuantizedLayer, stored
from qkernels.nn.layer import ON_NEW_LAYER

METHOD = "qkernels"


def _is_transformer(module: torch.nn.Module) -> bool:
    return all(hasattr(type(module), name) for name in ("tie_weights", "save_pretrained"))


def _is_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(module, QuantizedLayer) for module in model.modules())


def architecture(model: Any) -> dict[str, Any]:
    """For a checkpoint's description: what ``from_pretrained`` needs to build a transformers model."""
    if not _is_transformer(model):
        return {}
    try:
        notes = {"config": json.loads(model.config.to_json_string())}
        if getattr(model, "generation_config", None) is not None:
            notes["generation_config"] = json.loads(model.generation_config.to_json_string())
    except TypeError:  # A config holds what JSON cannot. The checkpoint still loads into a model.
        return {}
    notes["config"].pop("quantization_config", None)
    notes["config"]["architectures"] = [type(model).__name__]
    return {"transformers": notes}


def to_config(contents: Contents) -> dict[str, Any]:
    groups: dict[LayerSpec, list[str]] = {}
    for name, spec in contents.layers.items():
        groups.setdefault(spec, []).append(name)
    return {
        "quant_method": METHOD,
        "version": contents.version,
        "layers": [{**spec.to_record(), "names": names} for spec, names in groups.items()],
        "aliases": contents.aliases,
    }


def from_config(record: dict[str, Any]) -> Contents:
    if type(version := record.get("version")) is int and version > VERSION:
        raise ValueError(
            f"this model is version {version}, and this qkernels reads up to {VERSION}; upgrade qkernels"
        )
    try:
        named = {name: group for group in record["layers"] for name in group["names"]}
        text = json.dumps({"layers": named, "aliases": record["aliases"], "optional": [], "training": False})
        return Contents.parse(json.loads(text))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"quantization_config is damaged: {error!r}") from None


def loading_problem(report: dict[str, Any]) -> str | None:
    """The tensor that ``from_pretrained`` drew at random, if any, by its ``output_loading_info``."""
    if missing := sorted(report["missing_keys"]):
        more = f", as are {len(missing) - 1} more: {', '.join(missing[1:9])}" if missing[1:] else ""
        return f"the tensor {missing[0]} is missing{more}"
    for name, found, needed in sorted(report["mismatched_keys"]):
        return f"the tensors of {name} make the shape {tuple(found)}; it must be {tuple(needed)}"
    return None


def _describe(model: torch.nn.Module, state: dict[str, Any]) -> Contents:
    """Also takes repeated codes out of ``state``, and puts a placeholder in for each float weight.

    ``from_pretrained`` only logs a missing weight, but raises for a misshapen one. So without qkernels, the
    placeholders stop it from returning a model of random layers. A simulated layer's weight gains a first
    dimension, or it would open as a float layer that rounds nothing.
    """
    specs, aliases, first_names = {}, {}, dict[int, str]()
    for prefix, module in model.named_modules(remove_duplicate=False):
        replaced = []
        if isinstance(module, Experts):
            replaced = list(module._layout.shapes)
            replaced += [f"{name}_bias" for name in replaced if module.down_proj.bias is not None]
        elif isinstance(module, QuantizedLayer):
            with layers.naming(prefix):
                specs[prefix] = spec = LayerSpec.of(module)
            replaced = [] if spec.simulate or spec.experts is not None else ["weight"]
            if spec.simulate and f"{prefix}.weight" in state:
                state[f"{prefix}.weight"] = state[f"{prefix}.weight"][None]
            for attribute, buffer in stored.own_buffers(module).items():
                name = f"{prefix}.{attribute}"
                if (first := first_names.setdefault(id(buffer), name)) != name:
                    aliases[name] = first
                    state.pop(name, None)
        for name in replaced:
            state[f"{prefix}.{name}"] = torch.zeros(stored.PLACEHOLDER_SHAPE, device="cpu")
    return Contents(specs, aliases, [], False)


@contextmanager
def _having(owner: Any, name: str, value: Any) -> Iterator[None]:
    state = vars(owner)
    before = {name: state[name]} if name in state else {}
    state[name] = value
    try:
        yield
    finally:
        state.pop(name, None)
        state.update(before)


def _saving(save: Any) -> Any:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        # With adapters loaded, only they are saved.
        if not _is_quantized(model) or getattr(model, "_hf_peft_config_loaded", False):
            return save(model, *args, **options)
        files.check_no_bare_qtensor("save_pretrained", model)
        options |= zip(list(inspect.signature(save).parameters)[1:], args, strict=False)
        options["state_dict"] = state = dict(options.get("state_dict") or model.state_dict())
        # Going back to the float checkpoint's layout would split and reorder codes as if they were floats.
        options["save_original_format"] = False
        config = to_config(_describe(model, state))
        # transformers would ask a quantizer for the state, and drop this one.
        with _having(model.config, "quantization_config", config), _having(model, "hf_quantizer", None):
            return save(model, **options)

    vars(save_pretrained)[METHOD] = True
    return save_pretrained


def _wrap_saving() -> None:
    """Layers can be put into any part of a model, unknown to the model. So the base class has to look.

    A float model is saved as before.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and not hasattr(base.save_pretrained, METHOD):
        base.save_pretrained = _saving(base.save_pretrained)


ON_NEW_LAYER.append(_wrap_saving)
