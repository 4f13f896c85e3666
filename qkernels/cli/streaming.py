"""A Hugging Face model whose float weights stay in its safetensors files until a block needs them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.utils import hub

from qkernels.algorithms.calls import intercepting
from qkernels.algorithms.schedule import ancestors, find_blocks
from qkernels.hf.memory import release_freed
from qkernels.io.foreign_folder import Tensors
from qkernels.model.finding import find_layers
from qkernels.model.layers import weight_names
from qkernels.qtensor import FLOAT_DTYPES


def weight_files(name: str) -> list[Path]:
    """The safetensors of a folder or a Hugging Face name, downloaded if need be. It may have none."""
    if single := hub.cached_file(name, "model.safetensors", _raise_exceptions_for_missing_entries=False):
        return [Path(single)]
    index = hub.cached_file(name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    return list(map(Path, hub.get_checkpoint_shard_files(name, index)[0])) if index else []


class _Source(NamedTuple):
    """A stored tensor and, if it is joined with others or changed on loading, the rule and its pattern."""

    key: str
    converter: Any
    pattern: str | None


def _sources(skeleton: Any, keys: Sequence[str]) -> dict[str, list[_Source]]:
    """By the model's name for the parameter that they make."""
    rules, state = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources = defaultdict(list)
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
        sources[name].append(_Source(key, by_pattern.get(pattern), pattern))
    # A tensor that is split among several parameters is left to transformers.
    return {
        n: own
        for n, own in sources.items()
        if not own[0].converter or len(own[0].converter.target_patterns) == 1
    }


def _stand_in(like: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Takes no memory. NaN equals nothing, so transformers never takes two for one tied weight."""
    return torch.tensor(torch.nan, dtype=dtype or like.dtype, device=device).expand(like.shape)


class Streamed:
    """Reads a layer's weights while it, or the block that it is in, is in use.

    Attributes:
        model: with all its other tensors, and stand-ins for the weights of the layers to be quantized.
    """

    def __init__(
        self, cls: Any, config: Any, tensors: Tensors, skip: Sequence[str], dtype: str, device: torch.device
    ) -> None:
        self._tensors, self._device, self._held = tensors, device, set[str]()
        with torch.device("meta"):
            skeleton = cls._from_config(copy.deepcopy(config))
        sources = _sources(skeleton, list(tensors.headers))
        self._sources: dict[str, dict[str, list[_Source]]] = {}
        for site in find_layers(skeleton, skip, allow_meta=True)[0]:
            names = [f"{site.name}.{name}" for name in weight_names(skeleton.get_submodule(site.name))]
            if site.tied_to is None and len(site.names) == 1 and all(name in sources for name in names):
                self._sources[site.name] = {name: sources[name] for name in names}
        lazy = {name: own for layer in self._sources.values() for name, own in layer.items()}

        stored = (config.dtype, *(header.dtype for header in tensors.headers.values()), torch.float32)
        float_dtype = (
            next(d for d in stored if d in FLOAT_DTYPES) if dtype == "auto" else getattr(torch, dtype)
        )
        left_out = {source.key for own in lazy.values() for source in own}
        state = {key: handle for key, handle in tensors.slices.items() if key not in left_out}
        state |= {n: _stand_in(skeleton.get_parameter(n), torch.device("cpu"), float_dtype) for n in lazy}
        has_own = Path(config.name_or_path, "generation_config.json").is_file()
        generation = GenerationConfig.from_pretrained(config.name_or_path) if has_own else None
        self.model = cls.from_pretrained(
            None, config=config, state_dict=state, dtype=float_dtype, generation_config=generation
        )
        stand_ins = {self.model.get_parameter(name) for name in lazy}
        self.model._apply(lambda t: _stand_in(t, device) if t in stand_ins else t.to(device))

        blocks = find_blocks(self.model)
        self._within: dict[Module, list[str]] = defaultdict(list)
        for layer in self._sources:
            for name in (layer, *filter(blocks.__contains__, ancestors(layer))):
                self._within[self.model.get_submodule(name)].append(layer)

    def _read(self, name: str, sources: list[_Source]) -> Tensor:
        parameter = self.model.get_parameter(name)
        if sources[0].converter is None:
            weight = self._tensors.load(sources[0].key)
        else:
            converter = copy.deepcopy(sources[0].converter)
            for key, _, pattern in sources:
                converter.add_tensor(name, key, pattern, self._tensors.load(key))
            (weight,) = converter.convert(name, model=self.model, config=self.model.config).values()
            weight = weight[0] if isinstance(weight, list) else weight
        if weight.shape != parameter.shape:
            raise ValueError(
                f"{name} is stored with shape {tuple(weight.shape)}, but config.json makes it "
                f"{tuple(parameter.shape)}"
            )
        return weight.to(self._device, parameter.dtype)

    @contextmanager
    def loaded(self, names: Sequence[str]) -> Iterator[None]:
        layers = [name for name in dict.fromkeys(names) if name in self._sources and name not in self._held]
        weights = {name: sources for layer in layers for name, sources in self._sources[layer].items()}
        self._held.update(layers)
        try:
            for name, sources in weights.items():
                self.model.get_parameter(name).data = self._read(name, sources)
            yield
        finally:
            self._held.difference_update(layers)
            for parameter in map(self.model.get_parameter, weights):
                parameter.data = _stand_in(parameter, self._device)
            if layers:
                release_freed()

    def _around(self, module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any) -> Any:
            with self.loaded(self._within[module]):
                return forward(*args, **kwargs)

        if torch.is_grad_enabled() and not self._held.issuperset(self._within[module]):
            return checkpoint(run, *args, use_reentrant=False)  # Or the graph would hold every weight.
        return run(*args)

    def running(self) -> AbstractContextManager[None]:
        return intercepting(self._within, self._around)
