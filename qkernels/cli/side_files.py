"""The files that go with a model's weights: its processor, tokenizer, pooling and generation settings."""

from __future__ import annotations

import json
import shutil
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

from qkernels.io import description, export

_WEIGHTS = (
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "h5",
    "msgpack",
    "ot",
    "gguf",
    "tflite",
    "onnx",
    "onnx_data",
)
_LEFT_OUT = (
    *(f"*.{suffix}{index}" for suffix in _WEIGHTS for index in ("", ".index.json")),
    *(f"{folder}/*" for folder in ("onnx", "openvino", "coreml", "checkpoint-*")),
)


def _later_stages(folder: Path) -> list[str]:
    """Patterns for sentence-transformers' modules after the first, whose own weights must come along."""
    path = folder / "modules.json"
    modules = json.loads(path.read_bytes()) if path.is_file() else []
    return [f"{module['path']}/*" for module in modules if isinstance(module, dict) and module.get("path")]


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        folder = Path(snapshot_download(name, ignore_patterns=list(_LEFT_OUT)))
        if stages := _later_stages(folder):
            snapshot_download(name, allow_patterns=stages)
        return folder
    except OSError as error:
        warnings.warn(f"only the cached files of {name} will be copied: {error}", stacklevel=2)
        return Path(hf_hub_download(name, export.CONFIG, local_files_only=True)).parent


def find(model: str, out: Path) -> dict[str, Path]:
    """The side files of a folder or a Hugging Face name, by their paths within it."""
    folder = (Path(model) if Path(model).is_dir() else _download(model)).resolve()
    out, stages, found = out.resolve(), _later_stages(folder), {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if name in (export.CONFIG, description.FILE) or "/." in f"/{name}":
            continue
        if out.is_relative_to(folder) and path.is_relative_to(out):
            continue
        if any(fnmatchcase(name, p) for p in stages) or not any(fnmatchcase(name, p) for p in _LEFT_OUT):
            found[name] = path
    return found


def copy(found: dict[str, Path], out: Path) -> None:
    for name, path in found.items():
        target = out / name
        if name != "README.md" or not target.exists():  # One that is there was written for this folder.
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # It may be a link to another model's file.
            shutil.copyfile(path, target)
