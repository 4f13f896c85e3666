"""Opening a quantized transformers model, whoever wrote it."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from qkernels.formats import Format, as_format
from qkernels.io import checkpoint, description, files, foreign, pretrained
from qkernels.io.foreign_folder import read_json
from qkernels.model import layers
from qkernels.model.language import check_loading_versions, import_transformers
from qkernels.nn.layer import ProductLayer
from qkernels.qtensor import check_float_dtype

CONFIG, GENERATION = "config.json", "generation_config.json"


def _folder(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    subfolder = hub_options.pop("subfolder", "")
    if unknown := hub_options.keys() - {
        "revision",
        "token",
        "cache_dir",
        "local_files_only",
        "force_download",
    }:
        raise TypeError(f"from_pretrained: {min(unknown)!r} is not one of its arguments")
    path = Path(name)
    if path.is_dir():
        return path / subfolder
    if not isinstance(name, str) or path.exists() or path.is_absolute() or name.startswith("."):
        raise FileNotFoundError(f"from_pretrained: {path} is not a folder")
    from huggingface_hub import snapshot_download

    patterns = [f"{subfolder}/{pattern}".lstrip("/") for pattern in ("*.json", "*.safetensors")]
    deeper = f"{subfolder}/*/*".lstrip("/")  # A * matches folders too, which may hold the weights again.
    return (
        Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=deeper, **hub_options))
        / subfolder
    )


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _model_class(folder: Path, *configs: dict[str, Any]) -> Any:
    name = next((config["architectures"][0] for config in configs if config.get("architectures")), None)
    cls = getattr(import_transformers(), name or "", None)
    if cls is None:
        problem = (
            "names no architecture" if name is None else f"is a {name}, which transformers does not have"
        )
        raise ValueError(f"from_pretrained: {folder} {problem}; build the model yourself, and load into that")
    return cls


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike the meta device itself, this leaves caches and plain tensors as their constructors made them."""
    thread = threading.get_ident()

    def emptied(module: torch.nn.Module, name: str, parameter: Any) -> Any:
        if threading.get_ident() == thread and not parameter.is_meta:
            return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def _checkpoint(folder: Path, config: dict[str, Any]) -> Any:
    """What ``save`` wrote. Config files beside it win over its own notes, since users edit those."""
    description.read(folder / description.FILE)  # For its errors.
    notes = _json(folder / description.FILE).get("transformers", {})
    cls = _model_class(folder, notes.get("config", {}), config)
    config = {
        name: value for name, value in (config or notes["config"]).items() if name != "quantization_config"
    }
    with torch.device("cpu"), _parameters_on_meta():
        model = cls._from_config(cls.config_class.from_dict(cls.config_class._decode_special_floats(config)))
    if generation := _json(folder / GENERATION) or notes.get("generation_config"):
        model.generation_config = import_transformers().GenerationConfig.from_dict(generation)
    model.name_or_path = model.config.name_or_path = str(folder)
    return checkpoint.load(model, folder).eval()


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Unlike ``to``, this keeps in fp32 what transformers does when it loads, such as T5's ``wo``."""
    frequencies = {id(buffer) for _, buffer in model.named_non_persistent_buffers()}
    wide = {*(model._keep_in_fp32_modules_strict or ())}
    wide |= {*(model._keep_in_fp32_modules or ())} if dtype == torch.float16 else set()

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if any(re.search(part.replace("*", ".*"), name) for part in wide) else dtype

    def cast(tensor: torch.Tensor, dtypes: dict[int, torch.dtype], weight: torch.dtype) -> torch.Tensor:
        is_kept = not tensor.is_floating_point() or id(tensor) in frequencies
        return tensor if is_kept else tensor.to(dtypes.get(id(tensor), weight))

    for prefix, module in model.named_modules():
        dtypes = {id(slot.tensor): dtype_of(name) for name, slot in files.slots(prefix, module).items()}
        module._apply(partial(cast, dtypes=dtypes, weight=dtype_of(f"{prefix}.weight")), recurse=False)
    model.config.dtype = dtype
    layers.adapt(model)


def _pretrained(folder: Path, config: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """What ``save_pretrained`` wrote."""
    import_module("qkernels.hf")
    # transformers only logs a missing tensor, and its error for a misshapen one names nothing.
    model, report = _model_class(folder, config).from_pretrained(
        folder, dtype=dtype or "auto", ignore_mismatched_sizes=True, output_loading_info=True
    )
    if problem := pretrained.loading_problem(report):
        raise ValueError(f"from_pretrained: cannot open {folder}: {problem}")
    return model


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    input: Any = ...,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    **hub_options: Any,
) -> Any:
    """A quantized transformers model in evaluation mode, with its codes and scales as they were stored.

    It opens what ``save_pretrained``, :func:`save`, the export and the command line write, and other tools'
    checkpoints.

    Args:
        input: the inputs' format, or None for floats. By default, what the checkpoint asks for.
        dtype: that of the float tensors. By default, as saved.
        hub_options: ``revision``, ``token``, ``cache_dir``, ``local_files_only``, ``force_download`` and
            ``subfolder``, for a name on the Hugging Face Hub.
    """
    format: Format | None = None if input is ... or input is None else as_format(input)
    if dtype is not None:
        check_float_dtype("from_pretrained: dtype", dtype)
    folder = _folder(name_or_folder, hub_options)
    config = _json(folder / CONFIG)
    quantization = config.get("quantization_config")
    is_ours = isinstance(quantization, dict) and quantization.get("quant_method") == pretrained.METHOD

    if (folder / description.FILE).is_file():
        if quantization and any(folder.glob("model*.safetensors")):
            raise ValueError(
                f"from_pretrained: {folder} holds two quantized models, one in {description.FILE} and one in "
                f"{CONFIG}; remove the files of one"
            )
        model = _checkpoint(folder, config)
        if dtype is not None:
            _cast(model, dtype)
    elif is_ours:
        model = _pretrained(folder, config, dtype)
    elif foreign.is_foreign(folder):
        check_loading_versions("from_pretrained: an export, or another tool's checkpoint,")
        return foreign.load_foreign(folder, input=input, dtype=dtype, device=device)
    elif not config:
        raise FileNotFoundError(f"from_pretrained: {folder} has neither {CONFIG} nor {description.FILE}")
    else:
        raise ValueError(
            f"from_pretrained: {name_or_folder} is not quantized; to quantize it while loading, give "
            "transformers' from_pretrained quantization_config=qkernels.hf.QKernelsConfig(...)"
        )

    for layer in model.modules():
        if input is not ... and isinstance(layer, ProductLayer) and layer.input_format != format:
            layer.input_format, layer.input_scale, layer.input_zero_point = format, None, None
    return model if device is None else model.to(device)
