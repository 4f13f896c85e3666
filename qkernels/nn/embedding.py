"""The quantized embedding table."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import Format
from qkernels.functional import embedding, quantize
from qkernels.nn import inheritance, stored
from qkernels.nn.layer import QuantizedLayer, check_quantized
from qkernels.qtensor import QTensor, check_float

_IDS = (torch.int64, torch.int32)


class Embedding(QuantizedLayer, torch.nn.Embedding):  # type: ignore[misc, override]
    """A table that dequantizes only the rows that are looked up.

    :meth:`from_float` makes one from a trained table, and :meth:`from_quantized` from a QTensor. The
    constructor makes one of zeros, ready for ``load_state_dict``. To tie a head to it, use
    ``Linear.from_quantized(embedding.weight)``.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight: Format | str = "int8",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # torch.nn.Embedding's own would allocate a float table.
        shape = self._init_weight((num_embeddings, embedding_dim), weight, device, dtype)
        self.num_embeddings, self.embedding_dim = shape
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"Embedding: padding_idx is {padding_idx}, but there are {num_embeddings} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        # The class of the float table, if that multiplied its rows by its `embed_scale`. So does this one.
        self._scaled_class: type[torch.nn.Embedding] | None = None
        stored.put_absent_buffers_last(self)

    @classmethod
    @torch.inference_mode(False)
    def from_float(cls, module: torch.nn.Module, weight: Format | str) -> Embedding:
        """The quantized form of a ``torch.nn.Embedding``, with its hooks and whatever else it holds.

        A ``forward`` of its own may only multiply the rows by ``embed_scale``, as Gemma's and BART's do.
        """
        if not isinstance(module, torch.nn.Embedding):
            raise TypeError(f"from_float: module is a {type(module).__name__}; it must be an Embedding")
        check_float("from_float: the weight", module.weight)
        layer = cls.from_quantized(quantize(module.weight.detach(), weight))
        layer.stand_in_for(module)
        inheritance.take_hooks(layer, module)
        return layer

    @classmethod
    @torch.inference_mode(False)
    def from_quantized(cls, weight: QTensor, padding_idx: int | None = None) -> Embedding:
        """A table that shares the codes and scales of a QTensor."""
        check_quantized(weight, ("num_embeddings", "embedding_dim"))
        if weight._input is not None and weight._input.transforms:
            raise ValueError("from_quantized: weight is smoothed, rotated or permuted, and a table cannot be")
        rows, cols = weight.shape
        layer = cls(rows, cols, padding_idx, weight=weight.format, device="meta", dtype=weight.dtype)
        stored.set_weight(layer, weight)
        return layer

    def stand_in_for(self, module: Any) -> None:
        """Takes the mode, the options, the scaling and the extras of the table that this one replaces."""
        if isinstance(module, Embedding):
            self._scaled_class = module._scaled_class
        elif reason := inheritance.lookup_obstacle(module):
            raise ValueError(f"this table cannot be quantized: {reason}")
        elif type(module).forward is not torch.nn.Embedding.forward:
            self._scaled_class = type(module)
        for name in inheritance.TABLE_OPTIONS:
            setattr(self, name, getattr(module, name))
        super().stand_in_for(module)

    def forward(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and input.dtype in _IDS:  # Only the ids are left to check.
            parts: Any = tuple(map(self._buffers.get, self._weight_buffers))
            key, dtype = self.weight_format.key, ops.unless_fp32(self._dtype)
            rows: Tensor = ops.call(ops.embedding, input, parts, key, self.embedding_dim, dtype, parts=parts)
        else:
            rows = embedding(input, self._stored_weight())
        if self._scaled_class is None:
            return rows
        scale: Any = self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={self.weight_format}"
