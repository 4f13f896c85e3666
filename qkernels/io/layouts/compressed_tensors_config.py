"""A compressed-tensors config: the layers that each group and rotation covers, and their inputs."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from qkernels.formats import FLOAT_DTYPES, Format, check_rotation
from qkernels.functional import hadamard
from qkernels.io.layouts.compressed_tensors import SCALE_RULE, STORAGE, from_arguments, holds, read_layer
from qkernels.io.layouts.layout import (
    PER_TENSOR,
    Config,
    Layer,
    Layout,
    Shape,
    Source,
    refusal,
    refuse_if_set,
    setting,
    unmet,
)

_GROUP_KEYS = {"targets", "weights", "input_activations", "output_activations", "format"}
_ARGUMENT_KEYS = {
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


class Group(NamedTuple):
    """One of ``config_groups``. ``ordered`` says that its layers have a ``weight_g_idx``."""

    targets: Sequence[str]
    storage: str
    weight: Format
    ordered: bool
    input: Format | None = None
    static: bool = False


class Rotation(NamedTuple):
    """A transform of some layers' inputs. With no ``size``, it covers the whole of each."""

    name: str
    size: int | None
    targets: Sequence[str]
    ignore: Sequence[str]


def _refuse_unknown(config: Config, known: set[str]) -> None:
    refuse_if_set(config, dict.fromkeys(config.keys() - known, "qkernels does not know this setting"))


def _listed(targets: str | Sequence[str] | None) -> Sequence[str]:
    listed = [targets] if isinstance(targets, str) else targets or []
    for target in listed:
        if target.startswith("re:"):
            re.compile(target[3:])  # So that a bad pattern fails with the other settings.
    return listed


def _rank(targets: Sequence[str], source: Source) -> tuple[int, str] | None:
    """How closely the best of these targets fits the layer: by its name, then a pattern, then its class."""
    ranks = []
    for target in targets:
        if target.startswith("re:"):
            ranks += [(1, target) for name in source.names if re.match(target[3:], name)]
        elif target in source.names or target in source.classes:
            ranks.append((0 if target in source.names else 2, target))
    return min(ranks, default=None)


def _weights(config: Config, default_storage: str | None) -> Group:
    arguments = config["weights"]
    storage = setting(config, "format", STORAGE, default_storage)
    _refuse_unknown(arguments, _ARGUMENT_KEYS)
    setting(arguments, "dynamic", (False,), False)
    format = from_arguments(arguments)
    if STORAGE[storage].scale == "e8m0":  # Early configs do not have scale_dtype.
        format = replace(format, scale="e8m0")
    if not holds(storage, format):
        raise refusal("format", storage, f"it cannot hold the weights {json.dumps(arguments)}")
    order = setting(arguments, "actorder", (False, "weight", "static", True, "group", "dynamic"), False)
    return Group(_listed(config.get("targets")), storage, format, order in (True, "group", "dynamic"))


def _inputs(arguments: Config) -> tuple[Format, bool]:
    """The input's format, and whether it has a stored scale."""
    _refuse_unknown(arguments, _ARGUMENT_KEYS)
    format = from_arguments(arguments)
    if format.scale == "e8m0":  # It rounds a block's largest value up from 1.75 times a power of two.
        rule = "even" if format.element == "e2m1" else "rceil"
        format = replace(format, scale_rule=(arguments.get("observer_kwargs") or {}).get(SCALE_RULE, rule))
    static = setting(arguments, "dynamic", (False, True, "local"), False) is not True
    if static and format.scale != "e4m3" and format.block != PER_TENSOR:
        raise refusal("strategy", arguments.get("strategy"), "a static input has one scale")
    return format, static


def _rotations(config: Config) -> list[Rotation]:
    found = []
    for name, scheme in (config.get("config_groups") or {}).items():
        for entry in scheme.get("apply") or ():
            # The first two are already in the weights.
            if setting(entry, "location", ("weight_input", "weight_output", "input")) == "input":
                setting(scheme, "type", ("hadamard",))
                refuse_if_set(
                    scheme, dict.fromkeys(("randomize", "requires_grad"), "only a fixed matrix is run")
                )
                targets, ignore = _listed(entry.get("targets")), _listed(entry.get("ignore"))
                found.append(Rotation(name, scheme.get("head_dim"), targets, ignore))
    return found


class CompressedTensors(Layout):
    marks = ("weight_packed", "weight_scale", "weight_global_scale", "weight_shape")

    def __init__(self, config: Config) -> None:
        if (config.get("sparsity_config") or {}).get("format") != "dense":
            refuse_if_set(config, {"sparsity_config": "sparse layouts are not read"})
        refuse_if_set(config, {"moe_sparsity_config": "pruned experts are not read"})
        # Early versions left the status at "frozen" after compressing. A float weight shows if they had not.
        setting(config, "quantization_status", ("compressed", "frozen"), "compressed")
        self.unmet = unmet(config, "kv_cache_scheme")
        self.groups: list[Group] = []
        for name, group in (config.get("config_groups") or {}).items():
            try:
                self._add_group(name, group, config.get("format"))
            except ValueError as error:
                raise ValueError(f"in config_groups.{name}, {error}") from None
        try:
            self.rotations = _rotations(config.get("transform_config") or {})
        except ValueError as error:
            raise ValueError(f"in transform_config, {error}") from None

    def _add_group(self, name: str, config: Config, storage: str | None) -> None:
        if not isinstance(config, dict):
            raise ValueError("the settings are left to a preset, which qkernels does not look up")
        _refuse_unknown(config, _GROUP_KEYS)
        self.unmet += unmet(config, "output_activations")
        if not config.get("weights"):
            self.unmet += unmet(config, "input_activations")
            return
        group = _weights(config, storage)
        if arguments := config.get("input_activations"):
            try:
                input, static = _inputs(arguments)
                group = group._replace(input=input, static=static)
            except ValueError as error:
                self.unmet += (f"in the input_activations of {name}, {error}",)
        self.groups.append(group)

    def _group(self, source: Source) -> Group:
        ranked = [(rank, group) for group in self.groups if (rank := _rank(group.targets, source))]
        if not ranked:
            raise ValueError(f"{source.prefix} is quantized, but is in the targets of none of config_groups")
        return min(ranked, key=lambda pair: pair[0])[1]

    def _rotation(self, source: Source, cols: int) -> Rotation | None:
        found = [r for r in self.rotations if _rank(r.targets, source) and not _rank(r.ignore, source)]
        if not found:
            return None
        if len(found) > 1 or not self.is_quantized(source) or "Embedding" in source.classes:
            raise ValueError(
                f"transform_config rotates the input of {source.prefix} by {[r.name for r in found]}; "
                "qkernels runs one rotation, and only in a quantized linear layer"
            )
        size = found[0].size or cols
        check_rotation(f"in transform_config, the head_dim for {source.prefix}", size, cols)
        return found[0]._replace(size=size)

    def check(self, source: Source, shape: Shape) -> None:
        self._rotation(source, shape[1])
        if self.is_quantized(source):
            group = self._group(source)
            codes = STORAGE[group.storage].codes
            if "weight" in source and source.header("weight").dtype in FLOAT_DTYPES:
                raise source.error(
                    "weight", f'is float, not {codes} codes; quantization_status must be "compressed"'
                )
            if group.ordered:
                source.header("weight_g_idx")

    def read(self, source: Source, shape: Shape) -> Layer:
        group = self._group(source)
        layer = read_layer(group.storage, group.weight, source, shape)._replace(input=group.input)
        if group.input is not None and group.static:
            if group.input.scale == "e4m3":
                layer = layer._replace(input_scale=1 / source.get("input_global_scale", ()).float())
            else:
                layer = layer._replace(input_scale=source.get("input_scale", ()).float())
            if group.input.zero_point:
                layer = layer._replace(input_zero_point=source.get("input_zero_point", (), torch.int8))
            elif "input_zero_point" in source:  # Early versions stored it for symmetric inputs too.
                dtype = source.header("input_zero_point").dtype
                if source.get("input_zero_point", (), dtype).float() != 0:
                    raise source.error("input_zero_point", "is not 0, though the input is symmetric")
        rotation = self._rotation(source, shape[1])
        if rotation is None or rotation.size is None:
            return layer
        if layer.permutation is not None:  # A layer permutes first, and this layout rotates first.
            raise source.error("weight_g_idx", "reorders a rotated input; qkernels runs one or the other")
        if (name := f"{rotation.name}_input.weight") in source:
            matrix = source.get(name, (rotation.size,) * 2, source.header(name).dtype)
            if not matrix.float().equal(hadamard(torch.eye(rotation.size), rotation.size).sign()):
                raise source.error(name, "is not Sylvester's Hadamard matrix")
        return layer._replace(rotate=rotation.size)
