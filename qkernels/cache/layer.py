"""One attention layer's quantized keys and values, in pages. csrc/ops/cache.h describes a page."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qkernels import ops
from qkernels.cache.tokens import CachedTokens, Span
from qkernels.formats import Format
from qkernels.no_gradient import marker
from qkernels.parts import part_layouts
from qkernels.qtensor import check_float

_TOKEN_UNIT = 16


def _page_tokens(needed: int, held: int) -> int:
    """Each page costs every call some time, and spare tokens cost memory: under 1/32 from 4,096 on."""
    tokens = max(needed, min(max(held // 4, 32), 128), held // 32 // _TOKEN_UNIT * _TOKEN_UNIT)
    return -(-tokens // _TOKEN_UNIT) * _TOKEN_UNIT


def _token_bytes(format: Format, cols: int) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in part_layouts(format, (1, cols)).values())


class PagedLayer:
    """Tokens are rounded once, as they arrive, and never move. Pages that leave the ``window`` are freed.

    Attributes:
        length: how many tokens it has taken, freed or not.
        start, limit: the pages have room for the tokens from ``start`` up to ``limit``.
        record_past: whether to keep pages until the next :meth:`crop`, so that it can go back to them.
    """

    def __init__(self, format: Format, window: int | None = None) -> None:
        self.format, self.window, self.record_past = format, window, False
        self.reset()

    def reset(self) -> None:
        self.pages: list[Tensor] = []
        self.length = self.start = self.limit = 0
        self.is_initialized = False
        self._marker: Tensor | None = None

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """Takes their shapes and device."""
        self.batch, self.heads, self.device = keys.shape[0], keys.shape[1], keys.device
        self.dims, self.dtypes = (keys.shape[3], values.shape[3]), (keys.dtype, values.dtype)
        self._token_bytes = sum(_token_bytes(self.format, cols) for cols in self.dims)
        self.is_initialized = True

    @property
    def nbytes(self) -> int:
        """The pages' size, spare room included."""
        return sum(page.nbytes for page in self.pages)

    def first_seen(self, length: int | None = None) -> int:
        """The earliest token in the next one's window."""
        length = self.length if length is None else length
        return 0 if self.window is None else max(0, length - self.window + 1)

    def append(self, keys: Tensor, values: Tensor) -> tuple[CachedTokens, CachedTokens]:
        """Adds ``[batch, heads, tokens, dim]`` of each, and returns all that those tokens may attend to."""
        self._check(keys, values)
        first, count = self.first_seen(), keys.shape[2]
        self.reserve(count)
        ops.call(ops.cache_write, keys, values, self.pages, self.format.key, self.length - self.start)
        self.dtypes = keys.dtype, values.dtype
        if keys.requires_grad or values.requires_grad:
            zero = marker("QuantizedCache", key_states=keys, value_states=values)
            self._marker = self._marker if zero is None else zero
        tokens = self.tokens(first, self.length + count)
        self.advance(count)
        return tokens

    def _check(self, keys: Tensor, values: Tensor) -> None:
        check_float("QuantizedCache: key_states", keys)
        check_float("QuantizedCache: value_states", values)
        k, v = keys.shape, values.shape
        if len(k) != 4 or len(v) != 4 or k[:3] != v[:3] or not (k[3] and v[3]):
            raise ValueError(
                f"QuantizedCache: keys have shape {tuple(k)} and values {tuple(v)}; both must be "
                "[batch, heads, tokens, columns], with some columns, and differ only in those"
            )
        if not self.length:
            self.reset()
            self.lazy_initialization(keys, values)
        elif (k[0], k[1], (k[3], v[3])) != (self.batch, self.heads, self.dims):
            raise ValueError(
                f"QuantizedCache: keys have shape {tuple(k)} and values {tuple(v)}, but it holds a batch of "
                f"{self.batch} with {self.heads} heads of {self.dims[0]} and {self.dims[1]} columns"
            )

    def tokens(self, first: int, end: int) -> tuple[CachedTokens, CachedTokens]:
        span = Span(self.pages, self.format.key, *self.dims, first - self.start, end - first)
        shape, (k_dtype, v_dtype) = (self.batch, self.heads, end - first), self.dtypes
        return (
            CachedTokens(span, False, (*shape, self.dims[0]), k_dtype, self._marker),
            CachedTokens(span, True, (*shape, self.dims[1]), v_dtype, self._marker),
        )

    def reserve(self, count: int) -> None:
        """Makes room for that many more tokens."""
        end = self.length + count
        if end <= self.limit and self.pages:
            return
        # What is out of the window at once gets a page of its own, which can then be freed.
        passing = (self.first_seen(end) - self.limit) // _TOKEN_UNIT * _TOKEN_UNIT
        if passing > 0:
            self._add_page(passing)
        self._add_page(_page_tokens(end - self.limit, self.length - self.start))

    def _add_page(self, tokens: int) -> None:
        shape = self.batch, self.heads, tokens, self._token_bytes
        # A new list, since tokens that were handed out keep the old one.
        self.pages = [*self.pages, torch.empty(shape, dtype=torch.uint8, device=self.device)]
        self.limit += tokens

    def advance(self, count: int) -> None:
        """Counts tokens that have been written."""
        self.length += count
        if self.window is not None and not self.record_past:
            self._free_early_pages()

    def _free_early_pages(self) -> None:
        while len(self.pages) > 1 and self.start + self.pages[0].shape[2] <= self.first_seen():
            self.start += self.pages[0].shape[2]
            self.pages = self.pages[1:]

    def check_crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop: got {tokens_to_remove}; give minus the number of tokens to remove")
        # Whether or not the page happens to be there still.
        is_forgotten = tokens_to_remove and self.first_seen() and not self.record_past
        if is_forgotten or self.first_seen(self.length + tokens_to_remove) < self.start:
            raise RuntimeError(
                f"crop: tokens that left the sliding window of {self.window} are gone. After "
                "activate_past_recording(), they are kept from one crop to the next"
            )

    def crop(self, tokens_to_remove: int) -> None:
        """Removes that many of the last tokens, given as a negative number."""
        tokens_to_remove = int(tokens_to_remove)
        self.check_crop(tokens_to_remove)
        self.length = max(0, self.length + tokens_to_remove)
        while len(self.pages) > 1 and self.limit - self.pages[-1].shape[2] >= self.length:
            self.limit -= self.pages[-1].shape[2]
            self.pages = self.pages[:-1]
        self._free_early_pages()

    def map_batch(self, select: Callable[[Tensor], Tensor]) -> None:
        """Rearranges the batch by a function that selects along a tensor's first dimension."""
        if self.length:
            self.pages = [select(page) for page in self.pages]
            self.batch = len(self.pages[0])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_marker": None}  # A copy is not part of the graph.

    def __copy__(self) -> PagedLayer:
        """With its own pages, or each would overwrite the other's next tokens."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, pages=[page.clone() for page in self.pages])
        return other
