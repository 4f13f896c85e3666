"""Opening a transformers model that another tool quantized, with its codes and scales unchanged."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import FLOAT_DTYPES, Format, as_format
from qkernels.io import foreign_layers
from qkernels.io.foreign_folder import CONFIG_KEYS, Tensors, quantization_config
from qkernels.io.foreign_sites import Finder, Site
from qkernels.io.layouts import layout_of
from qkernels.io.layouts.layout import Layout
from qkernels.io.pretrained import loading_problem
from qkernels.model import layers
from qkernels.nn.float_layers import is_experts
from qkernels.qtensor import check_float_dtype


def is_foreign(folder: str | os.PathLike[str]) -> bool:
    """Whether the folder holds a model that another tool quantized, in a layout that is read or not."""
    settings = quantization_config(Path(folder)) if Path(folder, "config.json").is_file() else None
    return settings is not None and settings.get("quant_method") != "qkernels"


def _float_config(folder: Path) -> tuple[Any, Any]:
    """The model's class, and its config without the other tool's settings."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for owner in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in CONFIG_KEYS:
            getattr(owner, "__dict__", {}).pop(key, None)
    name = (config.architectures or ["ForCausalLM"])[0]
    cls = getattr(transformers, name, None)
    if cls is None and name.endswith("ForCausalLM"):  # Old files spell it otherwise, as LLaMAForCausalLM.
        cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if cls is None:
        raise ValueError(f"architectures is {config.architectures}, which transformers does not have")
    return cls, config


def _stand_ins(skeleton: Any, sites: dict[str, Site], dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights that take no memory, so that transformers neither makes them up nor reports them missing."""
    weights = {}
    for name, site in sites.items():
        module = skeleton.get_submodule(name)
        for attribute, weight in module.named_parameters(recurse=False):
            if site.experts or attribute in ("weight", "gate_up_proj", "up_proj", "down_proj"):
                # NaN equals nothing, so two stored weights are never taken for one tied weight.
                weights[f"{site.prefix}.{attribute}"] = torch.tensor(torch.nan, dtype=dtype).expand(
                    weight.shape
                )
    return weights


def _float_parts(folder: Path, cls: Any, config: Any, state: dict[str, Any], dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig

    has_own = (folder / "generation_config.json").is_file()
    model, report = cls.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        generation_config=GenerationConfig.from_pretrained(folder) if has_own else None,
        ignore_mismatched_sizes=True,  # Its own error does not name the tensor.
        output_loading_info=True,
    )
    if problem := loading_problem(report):
        raise ValueError(problem)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _replace_sites(
    model: Any,
    sites: dict[str, Site],
    layout: Layout,
    input: Format | EllipsisType | None,
    device: torch.device,
) -> None:
    names = layers.names_by_module(model)
    owners = defaultdict(list)
    for module in names:
        owners[module._parameters.get("weight")].append(module)
    for name, site in layers.progress(sites.items(), "Loading"):
        module = model.get_submodule(name)
        tied = (
            []
            if is_experts(module)
            else [other for other in owners.pop(module.weight) if other is not module]
        )
        with layers.naming(name):
            built = foreign_layers.build([module, *tied], site, layout, input)
        torch.nn.ModuleList(built).to(device)  # Together, so that tied codes stay shared.
        for old, new in zip([module, *tied], built, strict=True):
            layers.replace(model, names.pop(old), new)


def _load(
    folder: Path, input: Format | EllipsisType | None, dtype: torch.dtype | None, device: torch.device
) -> Any:
    settings = quantization_config(folder)
    if settings is None:
        raise ValueError("its config.json has no quantization_config")
    layout = layout_of(settings)
    if layout.unmet and input is ...:
        raise ValueError(
            f"{layout.unmet[0]}; qkernels does not round these activations. To open the model with them "
            "left float, pass input=None, or the format for its layers' inputs"
        )
    cls, config = _float_config(folder)
    with Tensors(folder) as tensors:
        with torch.device("meta"):
            skeleton = cls._from_config(config)
        finder = Finder(skeleton, tensors, layout)
        sites = finder.sites()
        floats = finder.float_tensors(sites)
        if not sites:
            raise ValueError(f"none of its tensors are those of a {settings['quant_method']} layer")
        if dtype is None:
            stored = Counter(tensors.headers[name].dtype for name in floats).most_common()
            dtype = next(d for d in (config.dtype, *dict(stored), torch.float32) if d in FLOAT_DTYPES)
        state = {name: tensors.slices[name] for name in floats} | _stand_ins(skeleton, sites, dtype)
        model = _float_parts(folder, cls, config, state, dtype)
        if skeleton.all_tied_weights_keys and not model.all_tied_weights_keys:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        _replace_sites(model, sites, layout, input, device)
    layers.adapt(model.to(device))
    return model


def load_foreign(
    folder: str | os.PathLike[str],
    *,
    input: Format | str | EllipsisType | None = ...,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> Any:
    """The model in a local folder, in eval mode. No float copy of a quantized weight is ever made.

    Args:
        input: the format of every quantized layer's input, or None for float. By default, the checkpoint's.
        dtype: of the float weights and the activations. By default, the checkpoint's.
    """
    if dtype is not None:
        check_float_dtype("from_pretrained: dtype", dtype)
    format = input if input is None or input is ... else as_format(input)
    target = torch.get_default_device() if device is None else torch.device(device)
    try:
        with torch.device("cpu"), torch.inference_mode(False):
            return _load(Path(folder), format, dtype, target)
    except ValueError as error:
        raise ValueError(f"from_pretrained: cannot open {folder}: {error}") from error
