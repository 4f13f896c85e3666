"""The two ways in which ``from_pretrained`` gets quantized layers: by rounding floats, or from saved codes.

In both, the model keeps its float modules until transformers is done, since each architecture's code for
initialising and tying expects them. Their weights are stand-ins that hold no memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import Module

from qkernels.formats import Format, as_format
from qkernels.functional import cat, quantize
from qkernels.hf.memory import release_freed
from qkernels.io import fitting, pretrained
from qkernels.model import layers
from qkernels.model.finding import find_layers, warn_of_misses
from qkernels.nn import Embedding, Experts, GroupedLinear, Linear, is_conv1d, is_experts, stored
from qkernels.nn.float_layers import EXPERT_PARAMETERS, expert_layout, expert_matrices
from qkernels.nn.layer import QuantizedLayer, check_rounded
from qkernels.parts import part_layouts
from qkernels.qtensor import QTensor


def _stand_in(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.nn.Parameter(like.new_zeros(()).expand(*shape), requires_grad=False)


def _as_matrix(module: Module, weight: Tensor) -> Tensor:
    transposed = is_conv1d(module) or (is_experts(module) and expert_layout(module).transposed)
    return weight.mT if transposed else weight


def _quantized(matrix: Tensor, format: Format) -> QTensor:
    if matrix.dim() == 2 or matrix.is_contiguous():
        return quantize(matrix, format, batched=matrix.dim() == 3)
    experts = []
    for expert in matrix.split(1):  # Each is copied first, which for all at once would double their memory.
        experts.append(quantize(expert, format, batched=True))
        release_freed()
    return cat(experts)


def _owner(model: Module, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _put(model: Module, name: str, tensor: Tensor) -> None:
    setattr(_owner(model, name), name.rpartition(".")[2], tensor)


def _layer_of(module: Any, weight: Any, input: str | None) -> Module:
    layer: QuantizedLayer
    if isinstance(module, torch.nn.Embedding):
        layer = Embedding.from_quantized(weight)
    else:
        layer = Linear.from_quantized(weight, module.bias, input)
    layer.stand_in_for(module)
    return layer


class Rounding:
    """Quantizes each float weight as it arrives.

    Attributes:
        wanted: the names of the parameters that :meth:`take` is given.
        sizes: the bytes that each of those will come to.
    """

    def __init__(self, model: Any, config: Any) -> None:
        self.input, self.rounded = config.input, dict[str, QTensor]()
        self.refusals: list[str] = []
        untied = {name: model.get_parameter_or_buffer(name) for name in model.all_tied_weights_keys}
        for target, source in model.all_tied_weights_keys.items():  # Only to see what shares a weight.
            _put(model, target, model.get_parameter_or_buffer(source))
        found = find_layers(model, config.skip, tables=bool(config.embedding), allow_meta=True)
        warn_of_misses("QKernelsConfig", model, config.skip, found)
        self.sites, _ = found
        self.formats: dict[str, Format] = {
            f"{name}.{attribute}": as_format(config.embedding if site.table else config.weight)
            for site in self.sites
            for name in site.names
            for attribute in layers.weight_names(model.get_submodule(name))
        }
        sharers: dict[Tensor, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            sharers.setdefault(parameter, []).append(name)
        self.partners = {name: names for names in sharers.values() for name in names if name in self.formats}
        for name, tensor in untied.items():
            _put(model, name, tensor)
        # A weight that a float layer shares must arrive whole. It is rounded afterwards.
        self.wanted = {name for name, names in self.partners.items() if set(names) <= self.formats.keys()}
        self.sizes = {name: self._size(model, name) for name in self.wanted}

    def _size(self, model: Module, name: str) -> int:
        shape = _as_matrix(_owner(model, name), model.get_parameter(name)).shape
        layouts = part_layouts(self.formats[name], tuple(shape), batched=len(shape) == 3).values()
        return sum(torch.Size(sizes).numel() * dtype.itemsize for sizes, dtype in layouts)

    def _round(self, model: Module, name: str, weight: Tensor) -> QTensor:
        matrix = _as_matrix(_owner(model, name), weight.detach())
        with layers.naming(name.rpartition(".")[0]):
            rounded = _quantized(matrix, self.formats[name])
            check_rounded(weight, rounded)
        return rounded

    def take(self, model: Module, name: str, weight: Tensor) -> Tensor:
        if weight.shape != model.get_parameter(name).shape:
            self.wanted.discard(name)  # Then transformers reports it, or makes a new one if so asked.
            return weight
        try:
            self.rounded[name] = rounded = self._round(model, name, weight)
        except ValueError as error:  # transformers would log it, and raise one that names nothing.
            self.refusals.append(str(error))
            return _stand_in(weight.shape, weight)
        for other in filter(self.rounded.__contains__, self.partners[name]):  # A file may hold both of a tie.
            pairs = zip(self.rounded[other].parts, rounded.parts, strict=True)
            if other != name and all(
                torch.equal(*(t.reshape(-1).view(torch.uint8).cpu() for t in p)) for p in pairs
            ):
                self.rounded[name] = self.rounded[other]
        return _stand_in(weight.shape, weight)

    def _weight(self, model: Module, name: str) -> QTensor | None:
        """None for a weight that was not in the checkpoint."""
        partners, present = self.partners[name], model.get_parameter(name)
        found = next((self.rounded[other] for other in (name, *partners) if other in self.rounded), None)
        if found is None and not set(partners) <= self.formats.keys():
            return self._round(model, name, present)
        return found if found is None or found.device == present.device else found.to(present.device)

    def _layer(self, model: Module, name: str) -> Module | None:
        module: Any = model.get_submodule(name)
        weights: Any = {n: self._weight(model, f"{name}.{n}") for n in layers.weight_names(module)}
        if all(weight is None for weight in weights.values()):
            return None
        if is_experts(module):
            if missing := [attribute for attribute, weight in weights.items() if weight is None]:
                raise ValueError(f"the checkpoint has only a part of the experts {name!r}: no {missing[0]}")
            pairs = expert_matrices(module).items()
            return Experts(
                module, **{n: GroupedLinear.from_quantized(weights[n], b, self.input) for n, (_, b) in pairs}
            )
        return _layer_of(module, weights["weight"], self.input)

    def finish(self, model: Module) -> list[tuple[Sequence[str], Module]]:
        if self.refusals:
            raise ValueError(self.refusals[0])
        made = [(site.names, self._layer(model, site.name)) for site in self.sites]
        return [(names, layer) for names, layer in made if layer is not None]


class Reading:
    """Builds the layers that ``save_pretrained`` described. Its attributes are those of :class:`Rounding`."""

    def __init__(self, model: Any, config: Any, paths: Sequence[str]) -> None:
        contents = pretrained.from_config(config.to_dict())
        self.paths, self.aliases = paths, contents.aliases
        self.saved_names = _names_in_file(model, list(contents.layers))
        self.specs = {name: contents.layers[saved] for name, saved in self.saved_names.items()}
        self.sizes: dict[str, int] = {}
        self.simulated: set[str] = set()
        new, modules = fitting.new_layers(model, self.specs), layers.names_by_module(model)
        for module, layer in new.items():
            if getattr(layer, "simulate", False):  # transformers loads and ties its weight, as any float one.
                self.simulated |= {f"{name}.weight" for name in modules[module]}
                continue
            taken = (
                [n for n in EXPERT_PARAMETERS if n in module._parameters]
                if is_experts(module)
                else ["weight"]
            )
            size = layers.nbytes(getattr(part, attribute) for _, part, attribute in self._slots(layer))
            self.sizes |= {f"{name}.{n}": size // len(taken) for name in modules[module] for n in taken}
        self.wanted = self.sizes.keys() | self.simulated
        self.ties = model.all_tied_weights_keys
        # A head that the saved model did not have takes the codes of its table.
        self.heads = {
            target: source
            for target, source in self.ties.items()
            if source in self.sizes and target not in self.wanted and not self._holds(target)
        }
        model.all_tied_weights_keys = {
            a: b for a, b in self.ties.items() if a in self.heads or not {a, b} & self.sizes.keys()
        }
        ours = rf"\.({'|'.join(stored.BUFFERS)})$", r"\.(gate_up|gate|up|down)_proj\.bias$"
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}

    def _holds(self, name: str) -> bool:
        return any(name in safe_open(path, "pt", backend="pread").keys() for path in self.paths)  # noqa: SIM118

    @staticmethod
    def _slots(layer: Any) -> list[tuple[str, Any, str]]:
        """The tensors that transformers does not load, as (its part's name, the part, the attribute)."""
        if not isinstance(layer, Experts):
            return [("", layer, attribute) for attribute in stored.own_buffers(layer)]
        return [
            (f".{name}", part, attribute)
            for name, part in layer.projections.items()
            for attribute in (*stored.own_buffers(part), *([] if part.bias is None else ["bias"]))
        ]

    def take(self, model: Module, name: str, placeholder: Tensor) -> Tensor:
        """The placeholder comes with the device and the dtype that were asked for."""
        if name in self.simulated:
            return _as_matrix(_owner(model, name), placeholder.squeeze(0))
        return _stand_in(model.get_parameter(name).shape, placeholder)

    def finish(self, model: Any) -> list[tuple[Sequence[str], Module]]:
        model.all_tied_weights_keys = self.ties
        new, modules = fitting.new_layers(model, self.specs), layers.names_by_module(model)
        with ExitStack() as stack:
            opened = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in self.paths]
            holders = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
            shared: dict[tuple[str, torch.device], Tensor] = {}

            def read(key: str, device: torch.device) -> Tensor:
                key = self.aliases.get(key, key)
                if key not in holders:
                    raise fitting.misfit(f"the checkpoint has no {key!r}")
                if (key, device) not in shared:
                    shared[key, device] = holders[key].get_tensor(key).to(device)
                return shared[key, device]

            for module, layer in layers.progress(new.items(), "Loading"):
                self._fill(modules[module][0], module, layer, read)
        for target, source in self.heads.items():
            head, table = _owner(model, target), new[_owner(model, source)]
            new[head] = _layer_of(head, table.weight, None)
        return [(modules[module], layer) for module, layer in new.items()]

    def _fill(self, name: str, module: Any, layer: Any, read: Any) -> None:
        like = module.down_proj if is_experts(module) else module.weight
        for suffix, part, attribute in self._slots(layer):
            key, empty = f"{self.saved_names[name + suffix]}.{attribute}", getattr(part, attribute)
            tensor, is_float = read(key, like.device), attribute == "bias"
            if tensor.shape != empty.shape or not (is_float or tensor.dtype == empty.dtype):
                needed, saved = (f"{t.dtype} {tuple(t.shape)}" for t in (empty, tensor))
                raise fitting.misfit(f"{key!r} is {needed}, but was saved as {saved}")
            setattr(part, attribute, torch.nn.Parameter(tensor.to(like.dtype)) if is_float else tensor)
            part._dtype = like.dtype
        if isinstance(layer, Linear):
            layer.register_parameter("bias", module.bias)
            if layer.simulate:
                weight = _as_matrix(module, module.weight)
                parameters: dict[str, Any] = layer._parameters
                parameters["weight"] = (
                    torch.nn.Parameter(weight.detach().contiguous()) if is_conv1d(module) else weight
                )


def _names_in_file(model: Any, saved: list[str]) -> dict[str, str]:
    """The saved layers by their names in this model, which may have gained or lost a head since."""
    prefix = f"{model.base_model_prefix}."
    had_head = any(name.startswith(prefix) for name in saved)
    has_head = model.base_model is not model
    if had_head and not has_head and model.base_model_prefix not in model._modules:
        return {name.removeprefix(prefix): name for name in saved if name.startswith(prefix)}
    if has_head and not had_head and all(name.split(".")[0] in model.base_model._modules for name in saved):
        return {prefix + name: name for name in saved}
    # The layers of another head are left out, as transformers leaves out its floats.
    return {name: name for name in saved if not had_head or name.split(".")[0] in model._modules}
