"""Keeps a layer's block scales in the layout that Blackwell's tensor cores take, from call to call.

The copy belongs to the scales' storage and not to the layer, so it reaches no state dict, pickle or deep
copy, and it is freed with them. It must never outlive a write to them, and torch's version counter would not
do: it misses writes through ``.data``, and tensors made in inference mode have none. So the storage is marked
as copy-on-write, which torch undoes, without moving it, before it lets anyone have its address for writing.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from qkernels import ops
from qkernels.formats import Format

# With no more rows than this, no product takes swizzled scales: see plan_cutlass() in product_plan.cpp.
FEW_ROWS = 64

# For each marked storage, and each tensor in it, the stream that may read the copy and the copy.
_kept: weakref.WeakKeyDictionary[UntypedStorage, dict[tuple, tuple[int, Tensor]]] = (
    weakref.WeakKeyDictionary()
)
_marking = threading.Lock()


def applies(x: Tensor, format: Format) -> bool:
    """Whether a copy of scales may be of use for ``x``, on a GPU and in this format, and is safe."""
    if not (format.scale in ("e4m3", "e8m0") and x.ndim and x.numel() > FEW_ROWS * x.shape[-1]):
        return False
    # A graph or a trace would go on using the copy, with no check that it still holds.
    traced = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0
    return not traced and not _is_capturing(x)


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
    storage, stream = scale.untyped_storage(), _stream_of(x)
    place = scale.storage_offset(), scale.shape, scale.stride()
    copies = _kept.get(storage, {})
    if not torch._C._is_cow_tensor(scale):  # type: ignore[attr-defined]
        copies.clear()
    owner, copy = copies.get(place, (None, None))
    out, *made = ops.call(
        ops.linear_swizzled, x, parts, w_format.key, bias, out_dtype, x_format.key, x_scale, smooth, rotate,
        copy if owner == stream else None,
    )  # fmt: skip
    if made:
        _keep(scale, place, stream, made[0])
    result: Tensor = out
    return result


def _keep(scale: Tensor, place: tuple, stream: int, copy: Tensor) -> None:
    storage = scale.untyped_storage()
    with _marking:
        # Only once: whoever took the address after that may still write through it, unseen.
        if storage not in _kept:
            _kept[storage] = {}
            with contextlib.suppress(RuntimeError):  # Memory that torch did not allocate cannot be marked.
                torch._lazy_clone(scale)
                storage.resize_ = functools.partial(_resize, weakref.ref(storage))  # type: ignore[method-assign]
        if torch._C._is_cow_tensor(scale):  # type: ignore[attr-defined]
            _kept[storage][place] = stream, copy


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
