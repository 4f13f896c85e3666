"""Which of a model's layers can be quantized, and why the others cannot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from qkernels.model.layers import HEAD, is_sharded, matches, names_by_module, own_weight
from qkernels.nn import Embedding, Linear, QuantizedLayer, inheritance, is_experts, is_linear, weight_matrix
from qkernels.nn.float_layers import expert_layout
from qkernels.qtensor import FLOAT_DTYPES
from qkernels.tensor_like import warn_caller

_ROUTER_NAMES = ("gate", "router", "router_gate", "shared_expert_gate")


@dataclass(frozen=True)
class Site:
    """Where a layer is. It holds names and not the layer, so that replacing the layer frees its weight.

    Attributes:
        tied_to: another module that has the same weight.
        table: if that weight is a table to be quantized, the first layer that has it, which may be this one.
    """

    names: tuple[str, ...]
    tied_to: str | None = None
    table: str | None = None

    @property
    def name(self) -> str:
        return self.names[0]


class Found(tuple[list[Site], dict[str, str]]):
    """The layers to convert, and for each other module that holds a matrix, why it stays as it is.

    Attributes:
        spared: the names of each plain linear layer that stays float though ``skip`` does not name it.
    """

    spared: tuple[tuple[str, ...], ...]


def _heads(model: Module) -> set[Module]:
    """The output embeddings: those that transformers calls so, and layers that share an embedding's table."""
    modules: list[Any] = list(model.modules())
    tables = {own_weight(module) for module in modules if isinstance(module, torch.nn.Embedding)} - {None}
    heads = {module for module in modules if own_weight(module) in tables}
    for module in modules:
        with suppress(AttributeError, NotImplementedError):  # It has no such method, or no head.
            heads.update(module.get_output_embeddings().modules())
    return {head for head in heads if is_linear(head)}


def _adapters(model: Module) -> set[Module]:
    """The modules that PEFT added, and trains."""
    found: set[Module] = set()
    for module in model.modules():
        names = ("prompt_encoder",) if hasattr(module, "peft_config") else ()
        for name in (*names, *getattr(module, "adapter_layer_names", ())):
            with suppress(AttributeError):  # It holds parameters, or nothing.
                found.update(module.get_submodule(name).modules())
    return found


def _routers(model: Module) -> set[Module]:
    """What chooses among experts. It is tiny, and a small error in it sends a token to other experts."""
    found: set[Module] = set()
    for module in model.modules():
        if "Router" in type(module).__name__ or type(module).__name__.endswith("TopKGating"):
            found.update(module.modules())
        elif "experts" in module._modules:
            children = (child for name, child in module.named_children() if name in _ROUTER_NAMES)
            found.update(inner for child in children for inner in child.modules())
    return found


def _rescaled(model: Module) -> set[Module]:
    """The layers whose weights RWKV divides or multiplies whenever it changes between training and not."""
    models: list[Any] = [module for module in model.modules() if hasattr(type(module), "_rescale_layers")]
    blocks = [block for rwkv in models if rwkv.config.rescale_every > 0 for block in rwkv.blocks]
    return {layer for block in blocks for layer in (block.attention.output, block.feed_forward.value)}


def _weight_obstacle(weight: Any, dimensions: int, allow_meta: bool) -> str | None:
    if weight is None:
        return "its weight is computed, not stored"
    if is_sharded(weight):
        return "its weight is sharded; quantize before sharding"
    if type(weight) is not torch.nn.Parameter:
        return f"its weight is a {type(weight).__name__}"
    if weight.is_meta and not allow_meta:
        return "its weight is on the meta device"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not float32, float16 or bfloat16"
    if weight.dim() != dimensions or weight.numel() == 0:
        return "its weight is empty" if weight.numel() == 0 else "its weight is not a matrix"
    return None


def _extras_obstacle(module: Module, successor: Module | None) -> str | None:
    for name, value in inheritance.extras(module).items():
        if hasattr(successor, name) or inheritance.is_property(value):
            return f"its {name!r} could not move to a quantized layer"
    return None


def _linear_obstacle(module: Any, allow_meta: bool) -> str | None:
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return "its parent uses the weight without calling the layer"
    if inheritance.has_own_forward(module, Linear):
        return f"this {type(module).__name__} has a forward of its own"
    weight: Any = own_weight(module)
    if reason := _weight_obstacle(weight, 2, allow_meta):
        return reason
    bias = getattr(module, "bias", None)
    if bias is not module._parameters.get("bias"):
        return "its bias is computed, or not a parameter"
    if bias is not None and (
        type(bias) is not torch.nn.Parameter
        or bias.dtype not in FLOAT_DTYPES
        or (bias.shape, bias.device) != (weight_matrix(module).shape[:1], weight.device)
    ):
        return "its bias is not a plain float vector on its weight's device"
    if isinstance(module, Linear):
        return None
    return _extras_obstacle(module, Linear(1, 1, device="meta", dtype=weight.dtype))


def _table_obstacle(module: Any, allow_meta: bool) -> str | None:
    return (
        inheritance.lookup_obstacle(module)
        or _weight_obstacle(own_weight(module), 2, allow_meta)
        or _extras_obstacle(module, Embedding(1, 1, device="meta", dtype=module.weight.dtype))
    )


def _experts_obstacle(module: Any, name: str, allow_meta: bool) -> str | None:
    if inheritance.overrides_calls(module):
        return f"this {type(module).__name__} has a forward of its own"
    if name.endswith(".base_layer"):
        return "an adapter changes its weights on each call"
    weights = map(module._parameters.get, expert_layout(module).shapes)
    reasons = (_weight_obstacle(weight, 3, allow_meta) for weight in weights)
    return next(filter(None, reasons), None) or _extras_obstacle(module, None)


def _holds_matrix(module: Module) -> bool:
    return any(not torch.nn.parameter.is_lazy(p) and p.dim() > 1 for p in module.parameters(recurse=False))


def find_layers(
    model: Module,
    skip: Sequence[str],
    *,
    tables: bool = False,
    simulate: bool = False,
    allow_meta: bool = False,
) -> Found:
    """The linear layers, the experts and, if asked, the ``tables``."""
    modules = names_by_module(model)
    owners = defaultdict(list)
    for module in modules:
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(module)
    kept = dict.fromkeys(_routers(model), "it belongs to a router")
    kept |= dict.fromkeys(_rescaled(model), "its model writes to its weight")
    kept |= dict.fromkeys(_adapters(model), "it belongs to an adapter")
    heads = _heads(model) if HEAD in skip else set()

    def named(module: Module, patterns: Sequence[str]) -> str | None:
        pattern = next((p for p in patterns for name in modules[module] if matches(name, p)), None)
        return None if pattern is None else f"matches {pattern!r} in skip"

    def obstacle(module: Module) -> str | None:
        if isinstance(module, torch.jit.ScriptModule):
            return "it is compiled with TorchScript"
        if isinstance(module, QuantizedLayer) and not module.simulate:
            return "already quantized"
        if is_linear(module):
            return kept.get(module) or _linear_obstacle(module, allow_meta)
        if is_experts(module):
            reason = "experts cannot be simulated" if simulate else kept.get(module)
            return reason or _experts_obstacle(module, modules[module][0], allow_meta)
        if isinstance(module, torch.nn.Embedding):
            reason = kept.get(module) if tables else "it is an embedding, and embedding is None"
            return reason or _table_obstacle(module, allow_meta)
        return f"{type(module).__name__} is not a linear layer"

    def table_reason(module: Module, sharers: list[Module]) -> str | None:
        """A table and all that share it go together: one float user would keep the whole table."""
        patterns = [pattern for pattern in skip if pattern != HEAD]
        for other in (module, *sharers):
            reason = named(other, patterns) or obstacle(other)
            if reason is None and getattr(other, "weight", None) is not module.weight:
                reason = "the table is not its weight"
            if reason is not None:
                tie = f"it shares its weight with {modules[other][0]}, which stays float: "
                return reason if other is module else tie + reason
        return None

    sites, skipped, spared = [], {}, []
    for module, names in modules.items():
        if not is_linear(module) and not _holds_matrix(module):
            continue
        sharers = owners.get(id(own_weight(module)), [])
        tied_to = next((modules[other][0] for other in sharers if other is not module), None)
        in_table = tables and any(isinstance(other, torch.nn.Embedding) for other in sharers)
        if in_table and not (reason := table_reason(module, sharers)):
            sites.append(Site(names, tied_to, table=modules[sharers[0]][0]))
            continue
        if not in_table or is_linear(module):
            head = f"it is the output embedding, which {HEAD!r} in skip stands for"
            reason = named(module, skip) or (head if module in heads else obstacle(module))
        if reason is None:
            sites.append(Site(names, tied_to))
            continue
        skipped[names[0]] = reason
        is_float = is_linear(module) and not isinstance(module, (Linear, NonDynamicallyQuantizableLinear))
        if is_float and inheritance.has_plain_forward(module) and not named(module, skip):
            spared.append(names)
    found = Found((sites, skipped))
    found.spared = tuple(spared)
    return found


def warn_of_misses(function: str, model: Module, skip: Sequence[str], found: Found) -> None:
    """Of a pattern in ``skip`` that matches nothing, and of a model with nothing to quantize."""
    names, (sites, skipped) = [name for name, _ in model.named_modules(remove_duplicate=False)], found
    for pattern in skip:
        if pattern != HEAD and not any(matches(name, pattern) for name in names):
            warn_caller(f"{function}: {pattern!r} in skip matches no module")
    if not sites:
        reasons = "".join(f"; {name}: {reason}" for name, reason in list(skipped.items())[:3])
        warn_caller(f"{function}: no layer was quantized{reasons}")
