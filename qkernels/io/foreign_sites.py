"""Finding the place in a transformers model of each layer that another tool stored. No tensor is read."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from qkernels.formats import FLOAT_DTYPES
from qkernels.io.foreign_folder import Tensors
from qkernels.io.layouts.layout import Layout, Shape, Source
from qkernels.nn.float_layers import expert_layout, is_experts, weight_matrix

_PROJECTIONS = {
    **{name: name for name in ("gate_proj", "up_proj", "down_proj", "gate_up_proj")},
    **{"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
}
_ONE_EXPERT = re.compile(rf"(.+)\.(\d+)\.({'|'.join(_PROJECTIONS)})")
_DEEPEST_NAME = 3  # Of a tensor within its layer, as in weight.quant_state.bitsandbytes__nf4.


@dataclass
class Site:
    """A module that a quantized one will replace.

    Attributes:
        prefix: its name in the files.
        source: its tensors, unless each of its experts has its own.
        experts: for each projection, each expert's tensors.
    """

    prefix: str
    source: Source | None = None
    experts: dict[str, list[Source]] = field(default_factory=dict)

    @property
    def sources(self) -> list[Source]:
        return [self.source] if self.source else [one for each in self.experts.values() for one in each]


def projection_shapes(experts: torch.nn.Module, split: bool) -> dict[str, Shape]:
    """Each ``[E, out, in]``, with the gate and the up projection apart if ``split``."""
    shapes = expert_layout(experts).shapes
    if not split or "gate_up_proj" not in shapes:
        return shapes
    count, rows, cols = shapes["gate_up_proj"]
    half = (count, rows // 2, cols)
    return {"gate_proj": half, "up_proj": half, "down_proj": shapes["down_proj"]}


class Finder:
    """Matches stored names to a model on the meta device, by transformers' own rules for renaming."""

    def __init__(self, model: Any, tensors: Tensors, layout: Layout) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self.model, self.tensors, self.layout, self.state = model, tensors, layout, model.state_dict()
        rules = get_model_conversion_mapping(model)
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self.headers: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, header in tensors.headers.items():
            parts = name.split(".")
            for cut in range(max(1, len(parts) - _DEEPEST_NAME), len(parts)):
                self.headers[".".join(parts[:cut])][".".join(parts[cut:])] = header

    def target(self, name: str) -> tuple[str | None, bool]:
        """The model's name for a stored tensor, if it has one, and whether loading changes the tensor."""
        from transformers.core_model_loading import rename_source_key

        for rules in ((self.renamings, self.converters), ([], [])):
            renamed, converter = rename_source_key(name, *rules, self.model.base_model_prefix, self.state)
            if renamed in self.state:
                return renamed, converter is not None
        return None, False

    def _owner(self, name: str) -> tuple[str, Any]:
        """The module that holds a stored tensor, and its name."""
        owner = (self.target(name)[0] or "").rpartition(".")[0]
        return owner, self.model.get_submodule(owner)

    def _source(self, prefix: str, *names: str, module: Any = None) -> Source:
        classes = tuple(cls.__name__ for cls in type(module).__mro__)
        if "Embedding" not in classes:  # Experts and routers were linear layers to the tool that wrote them.
            classes += ("Linear",)
        return Source(prefix, self.headers.get(prefix, {}), self.tensors.load, (prefix, *names), classes)

    def _each_expert(self, prefix: str, name: str, spellings: dict[str, str]) -> Site | None:
        """Experts that are stored one by one. None if they are float."""
        module = self.model.get_submodule(name)
        site, shapes = Site(prefix), projection_shapes(module, split="gate_up_proj" not in spellings)
        for projection, (count, *_) in shapes.items():
            stored = spellings.get(projection, projection)
            site.experts[projection] = [
                self._source(f"{prefix}.{index}.{stored}", f"{name}.{index}.{projection}", name)
                for index in range(count)
            ]
        quantized = any(map(self.layout.is_quantized, site.sources))
        for projection, sources in site.experts.items():
            for source in sources:
                self.layout.check(source, shapes[projection][1:])
                if not quantized:  # transformers would not say which expert is at fault.
                    source.expect("weight", shapes[projection][1:])
                elif "weight" in source and not self.layout.is_quantized(source):
                    raise source.error("weight", "is float, but other experts of its layer are quantized")
        return site if quantized else None

    def _one_module(self, prefix: str) -> dict[str, Site]:
        """The site of this stored layer, if it is quantized."""
        name, module = self._owner(f"{prefix}.down_proj")
        source = self._source(prefix, name, module=module)
        if is_experts(module):
            return {name: Site(prefix, source)} if self.layout.is_quantized(source) else {}
        target, converted = self.target(f"{prefix}.weight")
        name, module = self._owner(f"{prefix}.weight")
        source = self._source(prefix, name, module=module)
        is_matrix = target == f"{name}.weight" and self.state[target].dim() == 2
        if is_matrix:
            self.layout.check(source, tuple(weight_matrix(module).shape))
        if not self.layout.is_quantized(source) or self._is_ignored(f"{prefix}.weight"):
            return {}
        if is_matrix and not converted:
            return {name: Site(prefix, source)}
        if not converted and all(self.target(f"{prefix}.{rest}")[0] for rest in source.headers):
            return {}  # They are the model's own, and only named like a layout's.
        raise ValueError(
            f"{prefix} is quantized, with {', '.join(source.headers)}, but {type(self.model).__name__} "
            + ("rearranges its weight while loading" if converted else "has no such layer")
        )

    def sites(self) -> dict[str, Site]:
        """The modules to replace, by their names in the model. Raises for what the layout cannot run."""
        sites: dict[str, Site] = {}
        spellings: dict[str, dict[str, str]] = defaultdict(dict)
        owner = cache(self._owner)
        for prefix, headers in self.headers.items():
            if "weight" not in headers and not self.layout.is_quantized(self._source(prefix)):
                continue
            expert = _ONE_EXPERT.fullmatch(prefix)
            module = owner(f"{expert[1]}.down_proj")[1] if expert else self.model
            if expert and is_experts(module) and int(expert[2]) < len(module.down_proj):
                spellings[expert[1]][_PROJECTIONS[expert[3]]] = expert[3]
            else:
                sites |= self._one_module(prefix)
        for prefix, stored in spellings.items():
            name = owner(f"{prefix}.down_proj")[0]
            if site := self._each_expert(prefix, name, stored):
                sites[name] = site
        return sites

    def _is_ignored(self, name: str) -> bool:
        """As are layers that predict further tokens, which transformers does not build."""
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        return self.target(name)[0] is None and any(re.search(pattern, name) for pattern in patterns)

    def float_tensors(self, sites: dict[str, Site]) -> list[str]:
        """The stored tensors that transformers is to load, biases of quantized layers among them."""
        taken = set()
        for site in sites.values():
            for source in site.sources:
                for rest in source.headers:
                    name = f"{source.prefix}.{rest}"
                    if site.source and rest != "weight" and self.target(name)[0]:
                        source.used.add(rest)
                    else:
                        taken.add(name)
        kept = []
        for name, header in self.tensors.headers.items():
            if name in taken:
                continue
            target, converted = self.target(name)
            if target is None and self.layout.is_spare(name):
                continue
            if target is not None and self.state[target].is_floating_point():
                if header.dtype not in (*FLOAT_DTYPES, torch.float64):
                    raise ValueError(f"the tensor {name} is {header.dtype}, in a layout that is not read")
                if not converted and header.shape != (needed := tuple(self.state[target].shape)):
                    raise ValueError(f"the tensor {name} has shape {header.shape}; it must be {needed}")
            kept.append(name)
        return kept
