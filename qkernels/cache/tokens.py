"""What a quantized cache hands to a model in place of its keys and values.

``scaled_dot_product_attention`` reads the pages where they lie, also after the three reshapes by which models
repeat grouped heads. Any other function gets the dequantized values.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils import _pytree as pytree

from qkernels import ops
from qkernels.formats import FLOAT_DTYPES
from qkernels.functional.arguments import autocast_dtype
from qkernels.no_gradient import joined, marker
from qkernels.tensor_like import name_of, written

# Past this many queries for a head of keys, torch's attention on the values has the use of tensor cores.
_MOST_GPU_ROWS = 32
_WIDEST_GPU_HEAD = 1024  # As in csrc/cuda/backend.h.
_ALL = slice(None)
_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.element_size),
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "is_cpu", "is_cuda", "layout")),
}


class Span(NamedTuple):
    """Consecutive tokens of a layer's pages, in the order that the operators take."""

    pages: list[Tensor]
    format: str
    dim: int
    value_dim: int
    first: int
    tokens: int


class CachedTokens(Tensor):
    """Read-only keys or values, good until the cache is cropped.

    They are ``[batch, heads, tokens, dim]``, where the pages' heads may be repeated, or on the way there
    ``[batch, heads, repeats, tokens, dim]``.
    """

    _span: Span
    _are_values: bool
    _shape: torch.Size
    _dtype: torch.dtype
    _marker: Tensor | None  # From no_gradient.marker.

    def __new__(
        cls, span: Span, are_values: bool, shape: Any, dtype: torch.dtype, zero: Tensor | None
    ) -> CachedTokens:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=span.pages[0].device)
        self._span, self._are_values, self._marker = span, are_values, zero
        self._shape, self._dtype = torch.Size(shape), dtype
        return self

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape  # Tensor's own would go through __torch_function__.

    def _reshaped(self, *shape: int) -> CachedTokens:
        return CachedTokens(self._span, self._are_values, shape, self._dtype, self._marker)

    def dequantize(self) -> Tensor:
        """The values, as an ordinary tensor."""
        values: Tensor = ops.call(ops.cache_read, *self._span, self._are_values, self._dtype)
        if self._marker is not None and torch.is_grad_enabled():
            values = values + self._marker.to(self._dtype)
        if values.shape == self._shape:
            return values
        repeats = math.prod(self._shape[1:-2]) // values.shape[1]
        return values[:, :, None].expand(-1, -1, repeats, -1, -1).reshape(self._shape)

    def belong_with(self, values: CachedTokens) -> bool:
        """Whether these are keys, and those their values."""
        return (
            self._span is values._span
            and (self._are_values, values._are_values) == (False, True)
            and len(self._shape) == 4
            and self._shape[:-1] == values._shape[:-1]
        )

    def attend(self, q: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        """``[batch, queries, heads, dim]``, with no gradient."""
        out: Tensor = ops.call(ops.cache_attention, q, *self._span, mask, causal, scale)
        return out

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _IN_PLACE and (result := _IN_PLACE[func](*args, **kwargs)) is not None:
            return result
        name = name_of(func)
        if any(type(target) is cls for target in written(name, args, kwargs)):
            raise TypeError(f"{name} would write to a QuantizedCache's keys or values; clone them first")
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize().detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().detach().__reduce_ex__(protocol)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = pytree.tree_map_only(CachedTokens, CachedTokens.dequantize, (args, kwargs))
    return func(*args, **kwargs)


# Each of these gives None where it does not apply.


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not (type(key) is CachedTokens and type(value) is CachedTokens and key.belong_with(value)):
        return None
    if dropout_p or query.dim() != 4 or query.dtype not in FLOAT_DTYPES:
        return None
    (batch, heads, queries, dim), (own_batch, own_heads, keys, _) = query.shape, key.shape
    if batch != own_batch or (heads != own_heads and not (enable_gqa and heads % own_heads == 0)):
        return None
    # torch aligns a causal mask to the first key, and the kernel to the last.
    if is_causal and (queries != keys or attn_mask is not None):
        return None
    if query.is_cuda:
        kv_heads = key._span.pages[0].shape[1]
        if heads * queries > _MOST_GPU_ROWS * kv_heads or dim > _WIDEST_GPU_HEAD:
            return None
    if attn_mask is not None and (attn_mask.dim() != 4 or attn_mask.shape[3] != keys):
        return None
    query = query.to(autocast_dtype(query) or query.dtype)
    out = key.attend(query, attn_mask, is_causal, dim**-0.5 if scale is None else scale).transpose(1, 2)
    if not torch.is_grad_enabled():
        return out
    zero = joined(key._marker, marker("QuantizedCache", query=query, attn_mask=attn_mask))
    return out if zero is None else out + zero.to(out.dtype)


def _index(x: Tensor, index: Any) -> Tensor | None:
    if type(x) is not CachedTokens or type(index) is not tuple or len(x.shape) != 4:
        return None
    if not all(item is None or type(item) is slice for item in index):
        return None
    is_new_axis = index in ((_ALL, _ALL, None), (_ALL, _ALL, None, _ALL, _ALL))
    batch, heads, tokens, dim = x.shape
    return x._reshaped(batch, heads, 1, tokens, dim) if is_new_axis else None


def _sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arguments[0]) if arguments and isinstance(arguments[0], (tuple, list)) else arguments


def _expand(x: Tensor, *arguments: Any, **named: Any) -> Tensor | None:
    sizes, shape = _sizes(arguments), x.shape
    if type(x) is not CachedTokens or not len(sizes) == len(shape) == 5 or shape[2] != 1 or sizes[2] < 1:
        return None
    return x._reshaped(*sizes) if sizes == (*shape[:2], sizes[2], *shape[3:]) else None


def _reshape(x: Tensor, *arguments: Any, **named: Any) -> Tensor | None:
    sizes, shape = _sizes(arguments), x.shape
    if type(x) is not CachedTokens or len(shape) != 5:
        return None
    return x._reshaped(*sizes) if sizes == (shape[0], shape[1] * shape[2], *shape[3:]) else None


_IN_PLACE: dict[Any, Any] = {
    scaled_dot_product_attention: _attention,
    Tensor.__getitem__: _index,
    Tensor.expand: _expand,
    Tensor.reshape: _reshape,
}
