"""Naming a model's layers, and putting others in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from qkernels.model.ties import retie
from qkernels.nn import Experts, Linear, QuantizedLayer, inheritance, is_experts, is_linear
from qkernels.nn.float_layers import expert_layout
from qkernels.qtensor import FLOAT_DTYPES

T = TypeVar("T")

HEAD = "lm_head"  # In skip, it also stands for output embeddings of any other name.
# The usual names of layers that read one input. vLLM runs each set as one product, in this order.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}; it must be a torch.nn.Module")
    if is_linear(model):
        raise ValueError(
            f"{function}: the model is itself a linear layer, which cannot be replaced in place; "
            "wrap it in torch.nn.Sequential, or use qkernels.nn.Linear.from_float"
        )
    if is_experts(model) or isinstance(model, (Experts, QuantizedLayer)):
        raise ValueError(
            f"{function}: the model is itself a layer, which cannot be replaced in place; "
            "wrap it in torch.nn.Sequential"
        )


def names_by_module(model: torch.nn.Module) -> dict[torch.nn.Module, tuple[str, ...]]:
    names: dict[torch.nn.Module, tuple[str, ...]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names[module] = (*names.get(module, ()), name)
    return names


def matches(name: str, pattern: str) -> bool:
    """Whether the glob ``pattern`` covers one or more whole, consecutive parts of the dotted ``name``."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def own_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """The parameter named ``weight``. A scripted module's table of parameters has no ``get``."""
    return module._parameters["weight"] if "weight" in module._parameters else None  # noqa: SIM401


def weight_names(module: torch.nn.Module) -> list[str]:
    """The parameters of a float layer that become codes."""
    return list(expert_layout(module).shapes) if is_experts(module) else ["weight"]


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # A DTensor, whose class takes a second to import.


def nbytes(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes in these tensors, with one that is given twice counted once."""
    return sum(t.numel() * t.element_size() for t in set(tensors) if not torch.nn.parameter.is_lazy(t))


def replace(model: torch.nn.Module, names: Sequence[str], layer: torch.nn.Module) -> None:
    """Puts ``layer`` at each of ``names``, with the hooks of the layer that was there."""
    old = model.get_submodule(names[0])
    # The tables themselves, so that the hooks' handles still remove them.
    for table in (*inheritance.HOOKS, *inheritance.HOOK_OPTIONS):
        setattr(layer, table, getattr(old, table))
    if (hook := getattr(old, "_hf_hook", None)) is not None and not getattr(hook, "offload", True):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)  # Under a device_map, it brings the input to the layer's device.
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer)


def replace_all(
    model: torch.nn.Module,
    sites: Sequence[Sequence[str]],
    build: Callable[[int], torch.nn.Module],
    remedy: str,
    verb: str = "quantiz",
    finish: Callable[[], object] = lambda: None,
) -> None:
    """Puts ``build(index)`` at each site, one at a time so that each float weight is freed before the next.

    That cannot be undone. So an interrupt waits for the rest. A second one, or an error, gives ``remedy``.
    ``finish`` is the rest of the change. It runs after the last layer, and again if it was interrupted.
    """
    done, built = 0, dict[int, torch.nn.Module]()

    def resume() -> None:
        nonlocal done, built
        for index in progress(range(done, len(sites)), f"{verb.capitalize()}ing"):
            if index not in built:
                built = {index: build(index)}
            replace(model, sites[index], built[index])
            done = index + 1
        adapt(model)
        finish()

    try:
        try:
            return resume()
        except KeyboardInterrupt:
            if not built:
                raise
        resume()
    except BaseException as error:
        if not built:
            raise
        adapt(model)
        kept = not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError)
        raise (type(error) if kept else RuntimeError)(
            f"only {done} of {len(sites)} layers were {verb}ed before {error!r}; {remedy}"
        ) from error
    raise KeyboardInterrupt(f"all {len(sites)} layers were {verb}ed first, so the model is whole")


def _in_fp32(layer: Linear, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook. Pickled models name it."""
    if args and isinstance(args[0], torch.Tensor) and args[0].dtype in FLOAT_DTYPES:
        return (args[0].float(), *args[1:]) if layer.weight.dtype == torch.float32 else args
    return args


def adapt(model: torch.nn.Module) -> None:
    """Allows for the code around quantized layers that asks about their weights."""
    disable_fused_paths(model)
    retie(model)
    # A 16-bit model keeps a layer in fp32 for its range. T5 casts the input to suit, but only for a Tensor.
    real = [module for module in model.modules() if isinstance(module, Linear) and not module.simulate]
    dtypes = {weight.dtype for weight in (*model.parameters(), *(layer.weight for layer in real))}
    if dtypes & {torch.float16, torch.bfloat16}:
        for layer in real:
            if layer.weight.dtype == torch.float32 and _in_fp32 not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_in_fp32)


def disable_fused_paths(model: torch.nn.Module) -> None:
    """Stops torch's encoder from reading quantized layers' weights for a fused float kernel of its own."""
    for module in model.modules():
        if isinstance(module, (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer)) and any(
            isinstance(child, Linear) for child in module.modules()
        ):
            if isinstance(module, torch.nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Puts the layer's name in front of a refusal."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"layer {layer!r}: {error}") from error


def progress(items: Iterable[T], description: str, unit: str = "layer") -> Iterable[T]:
    """``items``, with a bar on stderr once they have taken two seconds. ``TQDM_DISABLE=1`` hides it."""
    from tqdm.auto import tqdm

    return tqdm(items, description, unit=unit, delay=2, mininterval=0.5, leave=False)
