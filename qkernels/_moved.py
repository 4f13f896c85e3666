"""Keeps the import paths and names of earlier releases working. New code uses the present ones."""

import sys
from importlib import import_module

_MODULES = {
    "extension.base": "extension.colossalai",
    "extension.loader": "extension.colossalai",
    "extension.registry": "extension.quanto",
    "model.calibrate": "algorithms.statistics",
    "model.checkpoint": "io.checkpoint",
    "model.convert": "algorithms.driver",
    "model.description": "io.description",
    "model.export": "io.export",
    "model.files": "io.files",
    "model.smooth": "algorithms.smoothing",
}
_NAMES = {
    "extension.recipe.Recipe": "extension.recipe.BuildRecipe",
    "model.convert.checked_recipe": "algorithms.recipe.checked_recipe",
    "model.layers.Site": "model.finding.Site",
    "model.layers.find_layers": "model.finding.find_layers",
}

for old, new in _MODULES.items():
    parent, _, child = f"qkernels.{old}".rpartition(".")
    sys.modules[f"{parent}.{child}"] = module = import_module(f"qkernels.{new}")
    setattr(import_module(parent), child, module)

for old, new in _NAMES.items():
    (path, _, name), (new_path, _, new_name) = (f"qkernels.{full}".rpartition(".") for full in (old, new))
    setattr(import_module(path), name, getattr(import_module(new_path), new_name))
