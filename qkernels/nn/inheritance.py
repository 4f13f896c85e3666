"""What a float layer has besides its weight and bias, and how the layer that replaces it keeps that."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.nn import Module

from qkernels.nn.float_layers import conv1d_class, weight_matrix

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
HOOK_OPTIONS = (
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_is_full_backward_hook",
)
# ABC's own member is among them because it can be neither copied nor pickled.
_COMMON = {
    *dir(torch.nn.Linear),
    *vars(Module()),
    "weight",
    "bias",
    "in_features",
    "out_features",
    "_abc_impl",
}
TABLE_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_COMMON_TO_TABLES = {*dir(torch.nn.Embedding), *TABLE_OPTIONS, "num_embeddings", "embedding_dim"}
# All that the forward of a scaled table may name.
_SCALING = {"super", "forward", "embed_scale", "to", "weight", "dtype"}
# And that of a layer which only spells out its product, as Falcon's does.
_PRODUCT = {"weight", "bias", "T", "t", "mT", "matmul", "linear", "F", "functional", "nn", "torch"}


def has_plain_forward(module: Module, *known: type[Module]) -> bool:
    """Whether the layer's ``forward`` is a plain layer's, does the same, or is that of a ``known`` class."""
    plain = (torch.nn.Linear, conv1d_class(), *known)
    inherited = any(cls and type(module).forward is cls.forward for cls in plain)
    return "forward" not in vars(module) and (inherited or spells_out_product(module))


def spells_out_product(module: Any) -> bool:
    """Whether a Linear's own forward is ``x @ weight.T + bias`` in other words. It may be on the meta device.

    A probe alone would pass code that differs only in training, or for other values. So the code must also
    name nothing else, and hold no constant.
    """
    forward = type(module).forward
    code = getattr(forward, "__code__", None)
    if not isinstance(module, torch.nn.Linear) or forward is torch.nn.Linear.forward or code is None:
        return False
    if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_freevars:
        return False
    if not {*code.co_names} <= _PRODUCT or not {*code.co_consts} <= {None, forward.__doc__}:
        return False
    x, weight, bias = torch.arange(-9.0, 9.0, dtype=torch.float64, device="cpu").view(6, 3).split([3, 2, 1])
    probe, bias = copy.copy(module), None if module._parameters.get("bias") is None else bias[0, :2]
    vars(probe).update(weight=weight, bias=bias)
    with suppress(RuntimeError, TypeError):  # Then it does something else.
        return torch.equal(forward(probe, x[None]), torch.nn.functional.linear(x[None], weight, bias))
    return False


def has_own_forward(module: Module, *known: type[Module]) -> bool:
    """Whether calling the layer runs any other code than that."""
    return _wraps_calls(module) or not has_plain_forward(module, *known)


@torch.no_grad()
def computes_its_product(module: Any) -> bool:
    """Whether a layer with a forward of its own gives ``x @ weight.T + bias``, on small and large rows."""
    weight = weight_matrix(module)
    if weight.is_meta:
        return True
    rows = torch.randn(1, 3, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    rows = (rows * rows.new_tensor([[0.1], [1], [30]])).to(weight)
    with torch.autocast(weight.device.type, enabled=False):
        expected = torch.nn.functional.linear(rows, weight, None).float()
        expected += 0 if module.bias is None else module.bias.float()
        try:
            actual = module(rows) if _wraps_calls(module) else module.forward(rows)
        except TypeError:  # It needs more than an input.
            return False
    if not isinstance(actual, torch.Tensor) or actual.shape != expected.shape:
        return False
    tolerance = max(1e-3, 2 * torch.finfo(weight.dtype).eps)  # TF32 is as coarse as fp16.
    return not bool(((actual - expected).norm(dim=-1) > tolerance * expected.norm(dim=-1)).any())


def _only_scales(table: Any) -> bool:
    """Whether a table's forward just multiplies its rows by ``embed_scale``. It may be on the meta device."""
    code = getattr(type(table).forward, "__code__", None)
    if code is None or code.co_argcount != 2 or not {"embed_scale"} <= {*code.co_names} <= _SCALING:
        return False
    probe, rows = copy.copy(table), torch.arange(-4.0, 4.0, device="cpu").view(4, 2)
    scale = rows.new_tensor(3.0) if isinstance(table.embed_scale, torch.Tensor) else 3.0
    vars(probe).update(weight=rows, embed_scale=scale, padding_idx=None)
    return torch.equal(type(table).forward(probe, torch.arange(4, device="cpu")), 3 * rows)


def lookup_obstacle(table: Any) -> str | None:
    """What a float table does that a quantized one cannot, if anything."""
    if table.max_norm is not None:
        return "its max_norm rewrites the table"
    plain = type(table).forward is torch.nn.Embedding.forward
    is_placed = not getattr(getattr(table, "_hf_hook", None), "offload", True)  # By a device_map.
    if (overrides_calls(table) and not is_placed) or not (plain or _only_scales(table)):
        return f"this {type(table).__name__} has a forward of its own"
    return None


def overrides_calls(module: Module) -> bool:
    """Whether calling the module runs other code than its class's forward."""
    return _wraps_calls(module) or "forward" in vars(module)


def _wraps_calls(module: Module) -> bool:
    return type(module).__call__ is not Module.__call__


def _class_members(module: Module) -> dict[str, Any]:
    bases = [cls for cls in reversed(type(module).__mro__) if cls not in torch.nn.Linear.__mro__]
    return {name: value for cls in bases for name, value in vars(cls).items() if not name.startswith("__")}


def extras(module: Module) -> dict[str, Any]:
    """The float layer's own tensors, modules, attributes and methods. Methods are not yet bound."""
    found = {**_class_members(module), **vars(module)}
    found |= {**module._parameters, **module._buffers, **module._modules}
    # Pruning and norms of the weight keep their inputs as weight_orig, weight_g and the like.
    computed = tuple(f"{name}_" for name in ("weight", "bias") if name not in module._parameters)
    return {
        name: value
        for name, value in found.items()
        if name not in _COMMON
        and not (name in _COMMON_TO_TABLES and isinstance(module, torch.nn.Embedding))
        and not name.startswith((*computed, "parametrizations", "_old_forward", "_hf_hook"))
    }


def is_property(value: Any) -> bool:
    return hasattr(type(value), "__get__") and not isinstance(
        value, (FunctionType, staticmethod, classmethod)
    )


def take_extras(layer: Module, module: Module, without: Collection[str] = ()) -> None:
    """Gives ``layer`` those of ``module``'s extras whose names are free. Tensors and modules are shared."""
    for name, value in extras(module).items():
        if name in without or hasattr(layer, name):
            continue
        if name in module._buffers:
            layer.register_buffer(name, value, name not in module._non_persistent_buffers_set)
        elif name in module._parameters:
            layer.register_parameter(name, value)
        elif isinstance(value, FunctionType) and name not in vars(module):
            setattr(layer, name, partial(value, layer))
        elif isinstance(value, partial) and value.args and value.args[0] is module:  # Taken over before.
            setattr(layer, name, partial(value.func, layer, *value.args[1:], **value.keywords))
        elif not is_property(value):
            setattr(layer, name, getattr(module, name))


def _while_registered(table: dict[int, Callable[..., Any]], key: int, *args: Any) -> Any:
    return table[key](*args) if key in table else None


def take_hooks(layer: Module, module: Module) -> None:
    """Runs ``module``'s present hooks on ``layer`` too, until their handles remove them."""
    for name in HOOKS:
        table = getattr(module, name)
        for key, hook in table.items():
            if not type(hook).__module__.startswith("torch.nn.utils"):  # Those compute the float weight.
                getattr(layer, name)[key] = partial(_while_registered, table, key)
    for name in HOOK_OPTIONS:
        value = getattr(module, name)
        setattr(layer, name, value.copy() if isinstance(value, dict) else value)
