"""Keeps a layer's block scales in the layout that Blackwell's tensor cores take, from call to call.

The copy belongs to the scales' storage and not to the layer, so it reaches no state dict, pickle or deep
copy, and it is freed with them. It must never outlive a write to them, which has two signs. Torch's version
counter misses writes through ``.data``. So the storage is also marked as copy-on-write, which torch undoes,
without moving it, before it lets anyone have its address for writing. That in turn misses CUDA's ``_foreach``
kernels, which ask for an address to read.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from qkernels import ops
from qkernels.formats import Format

# With no more rows than this, no product takes swizzled scales: see plan_cutlass() in product_plan.cpp.
FEW_ROWS = 64


class _Copy(NamedTuple):
    swizzled: Tensor
    version: int  # Of the scales.
    stream: int  # No other waits for it to be written.


# For each marked storage, by where in it the scales lie.
_kept: weakref.WeakKeyDictionary[UntypedStorage, dict[tuple, _Copy]] = weakref.WeakKeyDictionary()
_marking = threading.Lock()


def applies(x: Tensor, format: Format, scale: Tensor) -> bool:
    """Whether a copy of a weight's ``scale`` is safe, and may be of use for ``x`` in this format on a GPU."""
    if not (format.scale in ("e4m3", "e8m0") and x.ndim and x.numel() > FEW_ROWS * x.shape[-1]):
        return False
    # A graph or a trace would go on using the copy, with no check that it still holds.
    traced = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0
    return not (traced or _is_capturing(x) or scale.is_inference())  # That has no version.


def linear(
    x: Tensor,
    parts: Sequence[Tensor],
    w_format: Format,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    x_format: Format,
    x_scale: Tensor | None,
    smooth: Tensor | None,
    rotate: int | None,
) -> Tensor:
    """The product of a layer whose weight has these parts, of which the second is its scales."""
    scale = parts[1]
    place, now = (scale.storage_offset(), scale.shape, scale.stride()), (scale._version, _stream_of(x))
    copies = _kept.get(scale.untyped_storage(), {})
    if not torch._C._is_cow_tensor(scale):  # type: ignore[attr-defined]
        copies.clear()
    copy = copies.get(place)
    out, *made = ops.call(
        ops.linear_swizzled, x, parts, w_format.key, bias, out_dtype, x_format.key, x_scale, smooth, rotate,
        copy.swizzled if copy and (copy.version, copy.stream) == now else None,
    )  # fmt: skip
    if made:
        _keep(scale, place, _Copy(made[0], *now))
    result: Tensor = out
    return result


def _keep(scale: Tensor, place: tuple, copy: _Copy) -> None:
    storage = scale.untyped_storage()
    with _marking:
        # Only once: whoever took the address after that may still write through it, unseen.
        if storage not in _kept:
            _kept[storage] = {}
            with contextlib.suppress(RuntimeError):  # Memory that torch did not allocate cannot be marked.
                torch._lazy_clone(scale)
                storage.resize_ = functools.partial(_resize, weakref.ref(storage))  # type: ignore[method-assign]
        if torch._C._is_cow_tensor(scale):  # type: ignore[attr-defined]
            _kept[storage][place] = copy


def _resize(reference: weakref.ref[UntypedStorage], size: int) -> UntypedStorage:
    """Offloading frees a storage this way, which in torch 2.13 fails while it is marked."""
    storage = reference()
    assert storage is not None
    storage.data_ptr()
    _kept[storage].clear()
    return UntypedStorage.resize_(storage, size)


def _stream_of(x: Tensor) -> int:
    return torch.cuda.current_stream(x.device).cuda_stream


def _is_capturing(x: Tensor) -> bool:
    with torch.cuda.device(x.device):
        return torch.cuda.is_current_stream_capturing()
