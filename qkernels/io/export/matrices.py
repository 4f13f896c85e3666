"""A model as the export sees it: quantized matrices and float tensors, under their names on disk."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qkernels.io import files
from qkernels.io.export import schemes
from qkernels.io.layouts import compressed_tensors
from qkernels.io.layouts.layout import PER_ROW
from qkernels.model import layers
from qkernels.nn import Embedding, Experts, Linear, stored
from qkernels.nn.dequantized import weight_values
from qkernels.nn.float_layers import is_experts
from qkernels.qtensor import QTensor


@dataclass
class Matrix:
    """One ``[out, in]`` weight of the export: a linear layer's, or one projection of one expert.

    Attributes:
        name: its name on disk, without ``.weight``.
        owner: the name in the model of its linear layer, or of its module of experts.
        layer: the Linear or GroupedLinear that holds it, and says what happens to its input.
        expert: its index in a GroupedLinear.
    """

    name: str
    owner: str
    layer: Any
    weight: QTensor
    expert: int | None = None

    def static(self) -> tuple[Tensor | None, Tensor | None]:
        """The input's fixed scale and zero point."""
        scale, zero = (
            part if part is None or self.expert is None else part[self.expert]
            for part in (self.layer.input_scale, self.layer.input_zero_point)
        )
        return scale, zero

    def scheme(self) -> dict[str, Any]:
        layer = self.layer
        if getattr(layer, "replaces_conv1d", False):
            raise ValueError(
                "it was a Conv1D, and compressed-tensors reads only torch.nn.Linear; use qkernels.save"
            )
        if layer.permutation is not None:
            raise ValueError("compressed-tensors no longer has activation order; use qkernels.save")
        if self.owner.endswith(".base_layer"):
            raise ValueError("it has an adapter; merge that first")
        smooth, static = layer.smooth is not None, layer.input_scale is not None
        return schemes.scheme(self.weight.format, layer.input_format, smooth, static, layer.in_features)

    def repeat_scale(self) -> None:
        """Gives each row the tensor's one scale, which changes no value."""
        q = self.weight
        parts = {name: part.expand(len(q), 1) for name, part in q.named_parts().items() if name != "data"}
        format = replace(q.format, block=PER_ROW)
        self.weight = QTensor(q.parts[0], format=format, shape=q.shape, dtype=q.dtype, **parts)  # type: ignore[arg-type]

    def tensors(self) -> dict[str, Tensor]:
        written = compressed_tensors.write_layer(self.scheme()["format"], self.weight, *self.static())
        return {f"{self.name}.{name}": tensor for name, tensor in written.items()}


class Contents:
    """What to write.

    Args:
        rename: whether to use the names of ``save_pretrained``, which may not be those in memory.

    Attributes:
        matrices: the quantized weights.
        floats: all other tensors, by their names on disk.
        expanded: the quantized modules that are among ``floats``, because readers take them no other way.
        untied: whether a head no longer equals the embedding that the config ties it to.
    """

    def __init__(self, model: torch.nn.Module, rename: bool) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.experts = {n: m for n, m in self.modules.items() if isinstance(m, Experts) or is_experts(m)}
        mixtures = {name: module for name, module in self.experts.items() if isinstance(module, Experts)}
        self._rename = (rename or bool(mixtures)) and hasattr(model, "save_pretrained")
        self.expanded = self._find_expanded()
        linears = {n: m for n, m in self.modules.items() if isinstance(m, Linear) and n not in self.expanded}
        floats = self._float_tensors()
        self.untied = not self._drop_tied(floats)

        self.matrices = list(self._linear_matrices(linears))
        for name, module in mixtures.items():
            with layers.naming(name):
                self.matrices += self._expert_matrices(name, module)
        self.floats = self.on_disk(floats)

    def on_disk(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors as ``save_pretrained`` stores them. One that is only renamed stays the same object."""
        if not self._rename:
            return tensors
        from transformers.core_model_loading import revert_weight_conversion

        # A loaded model remembers how its own files were converted, and those may have been in any layout.
        fresh: Any = copy.copy(self.model)
        fresh._weight_conversions = None
        converted: dict[str, Tensor] = revert_weight_conversion(fresh, dict(tensors))
        return converted

    def names_on_disk(self, modules: dict[str, Any]) -> dict[str, str]:
        """The names of those modules whose ``weight`` is stored whole."""
        marks = {f"{n}.weight": torch.empty(m.weight.shape, device="meta") for n, m in modules.items()}
        found = {id(mark): key.removesuffix(".weight") for key, mark in self.on_disk(marks).items()}
        return {
            key.removesuffix(".weight"): found[id(mark)] for key, mark in marks.items() if id(mark) in found
        }

    def _find_expanded(self) -> dict[str, Tensor]:
        tables = {name: module for name, module in self.modules.items() if isinstance(module, Embedding)}
        expanded = {name: table.weight.dequantize() for name, table in tables.items()}
        # vLLM builds most routers, and the gates of shared experts, as float layers whatever the config says.
        choices = {
            name.rpartition(".")[0]: len(m.down_proj.weight if isinstance(m, Experts) else m.down_proj)
            for name, m in self.experts.items()
        }
        for name, layer in self.modules.items():
            if not isinstance(layer, Linear):
                continue
            parent = name.rpartition(".")[0]
            if parent in choices and layer.out_features in (1, choices[parent]):
                expanded[name] = weight_values(layer.frozen())
            elif layer.input_format is None and not layer.simulate:
                for table_name, table in tables.items():
                    if table.weight.parts[0].data_ptr() == layer.weight.parts[0].data_ptr():  # A tied head.
                        expanded[name] = expanded[table_name]
        return expanded

    def _float_tensors(self) -> dict[str, Tensor]:
        tensors = {f"{name}.weight": values for name, values in self.expanded.items()}
        for prefix, module in self.modules.items():
            own = ("weight", *stored.BUFFERS) if hasattr(module, "weight_format") else ()
            slots = files.slots(prefix, module).items()
            tensors.update(
                {n: slot.tensor for n, slot in slots if slot.persistent and slot.attribute not in own}
            )
        return tensors

    def _drop_tied(self, tensors: dict[str, Tensor]) -> bool:
        """Leaves out the copies of tied weights, if all of them still are tied."""
        ties = getattr(self.model, "all_tied_weights_keys", None) or {}
        if hasattr(
            self.model, "get_expanded_tied_weights_keys"
        ):  # The config's, whatever was quantized since.
            ties = {**self.model.get_expanded_tied_weights_keys(all_submodels=True), **ties}  # type: ignore[operator]
        ties = {
            name: source for name, source in ties.items() if name.rpartition(".")[2] not in stored.BUFFERS
        }
        if not all(name in tensors and tensors[name] is tensors.get(source) for name, source in ties.items()):
            return False
        for name in ties:
            del tensors[name]
        return True

    def _linear_matrices(self, linears: dict[str, Linear]) -> Iterator[Matrix]:
        names = self.names_on_disk(linears)
        for name, layer in linears.items():
            if name not in names:
                raise ValueError(
                    f"layer {name!r}: this model's checkpoints split, join or reorder its weight, which the "
                    "export cannot do to codes; name it in skip, or pass vllm=False"
                )
            yield Matrix(names[name], name, layer, layer.frozen()._stored_weight())

    def _expert_matrices(self, name: str, module: Experts) -> Iterator[Matrix]:
        count, layout = module.num_experts, module._layout
        for fused in layout.shapes:
            parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
            # Each matrix stands in as its own number, to see which name transformers gives it.
            numbers = torch.arange(count * len(parts), device="cpu").view(count, len(parts), 1)
            found = (
                {} if layout.transposed or layout.interleaved else self.on_disk({f"{name}.{fused}": numbers})
            )
            if len(found) != numbers.numel() or not all(key.endswith(".weight") for key in found):
                raise ValueError(
                    "this model's checkpoints hold its experts in one tensor, and compressed-tensors needs "
                    "one for each; name them in skip, or use save_pretrained"
                )
            for key, number in found.items():
                expert, part = divmod(int(number), len(parts))
                layer = module.projections.get(parts[part]) or module.projections[fused]
                if layer.bias is not None:
                    raise ValueError(
                        "compressed-tensors export has no experts with biases; name them in skip"
                    )
                weight, rows = layer._stored_weight()[expert], layout.shapes[fused][1] // len(parts)
                weight = weight if len(weight) == rows else weight[part * rows : (part + 1) * rows]
                yield Matrix(key.removesuffix(".weight"), name, layer, weight, expert)
