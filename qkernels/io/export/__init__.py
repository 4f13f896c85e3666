"""Writing a quantized model in the compressed-tensors layout, which vLLM and transformers read."""

from __future__ import annotations

import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from qkernels.formats import WHOLE_AXIS
from qkernels.io import files
from qkernels.io.export import vllm as for_vllm
from qkernels.io.export.config import quantization_config, rotation_tensors
from qkernels.io.export.matrices import Contents
from qkernels.io.export.schemes import PACKED, scheme
from qkernels.io.layouts.layout import PER_TENSOR
from qkernels.model import layers

__all__ = ["CONFIG", "WEIGHTS", "WHOLE_AXIS", "check_destination", "export_compressed_tensors", "scheme"]

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def check_destination(directory: Path) -> None:
    """Only an earlier export may be replaced: the folder could be the float model's own."""
    if (directory / f"{WEIGHTS}.index.json").exists() or (directory / "pytorch_model.bin").exists():
        replaceable = False  # No export has these, and vLLM would read them rather than the new file.
    else:
        replaceable = not (directory / WEIGHTS).exists()
        with suppress(OSError, ValueError, LookupError, TypeError):
            config = json.loads((directory / CONFIG).read_bytes())
            replaceable |= config["quantization_config"]["quant_method"] == "compressed-tensors"
    if not replaceable:
        raise FileExistsError(
            f"{directory} holds another model, which would be overwritten; choose a new folder"
        )


def _config(contents: Contents) -> dict[str, Any]:
    source: Any = getattr(contents.model, "config", None)
    config = json.loads(source.to_json_string()) if hasattr(source, "to_json_string") else {}
    if config:
        config["architectures"] = [type(contents.model).__name__]
        config["dtype"] = str(contents.matrices[0].layer.weight.dtype).removeprefix("torch.")
        if contents.untied:
            config["tie_word_embeddings"] = False
            if "tie_word_embeddings" in (config.get("text_config") or {}):
                config["text_config"]["tie_word_embeddings"] = False
    return {**config, "quantization_config": quantization_config(contents)}


def _caveats(contents: Contents) -> list[str]:
    matrices, caveats = contents.matrices, []
    if contents.expanded:
        caveats.append(
            f"{', '.join(list(contents.expanded)[:3])}: embeddings and routers are written as floats"
        )
    if any(matrix.layer.rotate is not None for matrix in matrices):
        caveats.append("transformers ignores rotations and gives garbage; open this in vLLM or qkernels")
    if any(matrix.expert is not None and matrix.weight.global_scale is not None for matrix in matrices):
        caveats.append("transformers drops the tensor scales of nvfp4 experts; open this in vLLM or qkernels")
    return caveats


def export_compressed_tensors(
    model: torch.nn.Module,
    directory: str | os.PathLike[str],
    *,
    share_scales: bool = False,
    vllm: bool = True,
) -> None:
    """Writes ``model.safetensors`` and ``config.json`` for vLLM and transformers. The model is not changed.

    It writes INT4, INT8, FP8, MXFP8, MXFP4 and NVFP4 layers, real or simulated, and experts. Anything that
    the layout cannot express is a ValueError naming the layer, raised before any file is written.

    Args:
        share_scales: round again, under one tensor scale, the NVFP4 weights that vLLM fuses, such as
            ``q_proj``, ``k_proj`` and ``v_proj``. With ``vllm`` that is done anyway, but with a warning. A
            simulated layer starts from its float weight, so it loses nothing by this.
        vllm: also refuse what vLLM would fail to load, or would load as another model.
    """
    layers.check_model("export_compressed_tensors", model)
    files.check_no_bare_qtensor("export_compressed_tensors", model)
    directory = Path(directory)
    contents = Contents(model, rename=vllm)
    if not contents.matrices:
        raise ValueError(
            "export_compressed_tensors: the model has no quantized layer; call quantize_model first"
        )
    for matrix in contents.matrices:
        with layers.naming(matrix.owner):
            if matrix.scheme()["format"] == PACKED and matrix.weight.format.block == PER_TENSOR:
                matrix.repeat_scale()
    if vllm:
        for_vllm.adapt(contents)
    config = _config(contents)
    check_destination(directory)
    if vllm or share_scales:
        for_vllm.share_scales(contents.matrices, warn=not share_scales)
    for caveat in _caveats(contents):
        warnings.warn(f"export_compressed_tensors: {caveat}", stacklevel=2)

    tensors = {**contents.floats, **rotation_tensors(contents.matrices)}
    for matrix in contents.matrices:
        tensors.update(matrix.tensors())
    with files.locked(directory), files.staged(directory, last=CONFIG) as staging:
        files.write_tensors(tensors, staging / WEIGHTS, {"format": "pt"})
        (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        generation: Any = getattr(model, "generation_config", None)
        if generation is not None:
            generation.to_json_file(staging / "generation_config.json")
