"""Finding a model's linear layers, and putting others in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from qkernels.model.pretrained import guard_save_pretrained
from qkernels.nn import Linear, inheritance, is_linear, weight_matrix
from qkernels.qtensor import FLOAT_DTYPES

T = TypeVar("T")

HEAD = "lm_head"  # In skip, it also stands for output embeddings of any other name.


@dataclass(frozen=True)
class Site:
    """Where a layer is. It holds names and not the layer, so that replacing the layer frees its weight."""

    names: tuple[str, ...]
    tied_to: str | None = None

    @property
    def name(self) -> str:
        return self.names[0]


def check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function}: model is a {type(model).__name__}; it must be a torch.nn.Module")
    if is_linear(model):
        raise ValueError(
            f"{function}: the model is itself a linear layer, which cannot be replaced in place; "
            "wrap it in torch.nn.Sequential, or use qkernels.nn.Linear.from_float"
        )


def names_by_module(model: torch.nn.Module) -> dict[torch.nn.Module, tuple[str, ...]]:
    names: dict[torch.nn.Module, tuple[str, ...]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names[module] = (*names.get(module, ()), name)
    return names


def matches(name: str, pattern: str) -> bool:
    """Whether the glob ``pattern`` covers one or more whole, consecutive parts of the dotted ``name``."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # A DTensor, whose class takes a second to import.


def nbytes(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes in these tensors, with one that is given twice counted once."""
    return sum(t.numel() * t.element_size() for t in set(tensors) if not torch.nn.parameter.is_lazy(t))


def _heads(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The output embeddings: those that transformers calls so, and layers that share an embedding's table."""
    modules: list[Any] = list(model.modules())
    tables = {m._parameters.get("weight") for m in modules if isinstance(m, torch.nn.Embedding)} - {None}
    heads = {module for module in modules if module._parameters.get("weight") in tables}
    for module in modules:
        with suppress(AttributeError, NotImplementedError):  # It has no such method, or no head.
            heads.update(module.get_output_embeddings().modules())
    return heads


def _adapters(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules that PEFT added, and trains."""
    found: set[torch.nn.Module] = set()
    for module in model.modules():
        names = ("prompt_encoder",) if hasattr(module, "peft_config") else ()
        for name in (*names, *getattr(module, "adapter_layer_names", ())):
            with suppress(AttributeError):  # It holds parameters, or nothing.
                found.update(module.get_submodule(name).modules())
    return found


def _obstacle(module: Any) -> str | None:
    """Why this linear layer cannot be replaced, if it cannot."""
    if isinstance(module, Linear) and not module.simulate:
        return "already quantized"
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return "its parent uses the weight without calling the layer"
    if inheritance.has_own_forward(module, Linear):
        return f"this {type(module).__name__} has a forward of its own"
    weight = module._parameters.get("weight")
    if weight is None:
        return "its weight is computed, not stored"
    if is_sharded(weight):
        return "its weight is sharded; quantize before sharding"
    if type(weight) is not torch.nn.Parameter:
        return f"its weight is a {type(weight).__name__}"
    if weight.is_meta:
        return "its weight is on the meta device"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}, not float32, float16 or bfloat16"
    if weight.dim() != 2 or weight.numel() == 0:
        return "its weight is empty" if weight.numel() == 0 else "its weight is not a matrix"
    bias = getattr(module, "bias", None)
    if bias is not module._parameters.get("bias"):
        return "its bias is computed, or not a parameter"
    if bias is not None and (
        type(bias) is not torch.nn.Parameter
        or bias.dtype not in FLOAT_DTYPES
        or (bias.shape, bias.device) != (weight_matrix(module).shape[:1], weight.device)
    ):
        return "its bias is not a plain float vector on its weight's device"
    if not isinstance(module, Linear):
        taken = Linear(1, 1, device="meta", dtype=weight.dtype)
        for name, value in inheritance.extras(module).items():
            if hasattr(taken, name) or inheritance.is_property(value):
                return f"its {name!r} could not move to a quantized layer"
    return None


def find_layers(model: torch.nn.Module, skip: Sequence[str]) -> tuple[list[Site], dict[str, str]]:
    """The layers to convert, and for each other module that holds a matrix, why it stays as it is."""
    modules = names_by_module(model)
    owners = defaultdict(list)
    for module, names in modules.items():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append(names[0])

    spared = dict.fromkeys(_adapters(model), "it belongs to an adapter")
    if HEAD in skip:
        spared |= dict.fromkeys(
            _heads(model), f"it is the output embedding, which {HEAD!r} in skip stands for"
        )

    sites, skipped = [], {}
    for module, names in modules.items():
        if not is_linear(module):
            own = module.parameters(recurse=False)
            if any(not torch.nn.parameter.is_lazy(tensor) and tensor.dim() > 1 for tensor in own):
                skipped[names[0]] = f"{type(module).__name__} is not a linear layer"
            continue
        pattern = next((pattern for pattern in skip for name in names if matches(name, pattern)), None)
        reason = (
            (spared.get(module) or _obstacle(module)) if pattern is None else f"matches {pattern!r} in skip"
        )
        if reason is None:
            sites.append(Site(names, next((n for n in owners[id(module.weight)] if n != names[0]), None)))
        else:
            skipped[names[0]] = reason
    return sites, skipped


def spared_sites(model: torch.nn.Module, skip: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """The names of each float layer with a plain forward that no pattern in ``skip`` names."""
    return tuple(
        names
        for module, names in names_by_module(model).items()
        if is_linear(module)
        and not isinstance(module, (Linear, NonDynamicallyQuantizableLinear))
        and inheritance.has_plain_forward(module)
        and not any(matches(name, pattern) for pattern in skip for name in names)
    )


def replace(model: torch.nn.Module, names: Sequence[str], layer: Linear) -> None:
    """Puts ``layer`` at each of ``names``, with the hooks of the layer that was there."""
    old = model.get_submodule(names[0])
    # The tables themselves, so that the hooks' handles still remove them.
    for table in (*inheritance.HOOKS, *inheritance.HOOK_OPTIONS):
        setattr(layer, table, getattr(old, table))
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer)


def replace_all(
    model: torch.nn.Module, sites: Sequence[Sequence[str]], build: Callable[[int], Linear], remedy: str
) -> None:
    """Puts ``build(index)`` at each site, one at a time so that each float weight is freed before the next.

    That cannot be undone. So an interrupt waits for the rest. A second one, or an error, gives ``remedy``.
    """
    done, built = 0, dict[int, Linear]()

    def resume() -> None:
        nonlocal done, built
        for index in progress(range(done, len(sites)), "Quantizing"):
            if index not in built:
                built = {index: build(index)}
            replace(model, sites[index], built[index])
            done = index + 1
        adapt(model)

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
            f"only {done} of {len(sites)} layers were quantized before {error!r}; {remedy}"
        ) from error
    raise KeyboardInterrupt(f"all {len(sites)} layers were quantized first, so the model is whole")


def _in_fp32(layer: Linear, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook. Pickled models name it."""
    if args and isinstance(args[0], torch.Tensor) and args[0].dtype in FLOAT_DTYPES:
        return (args[0].float(), *args[1:]) if layer.weight.dtype == torch.float32 else args
    return args


def adapt(model: torch.nn.Module) -> None:
    """Allows for the code around quantized layers that asks about their weights."""
    disable_fused_paths(model)
    guard_save_pretrained(model)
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
