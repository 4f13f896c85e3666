"""A cache of quantized keys and values for transformers' models."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qkernels.cache import PagedLayer
from qkernels.formats import Format, as_format
from qkernels.model.language import check_loading_versions
from qkernels.tensor_like import warn_caller


class QuantizedCacheLayer(PagedLayer, DynamicLayer):  # type: ignore[misc]
    """A :class:`PagedLayer` under transformers' names. Unless read ``in_place``, it hands out floats."""

    def __init__(self, format: Format, window: int | None, in_place: bool) -> None:
        super().__init__(format, window)
        self.is_sliding, self.sliding_window, self.in_place = window is not None, window, in_place
        if window is not None:  # Iterating over a cache gives it.
            self._sliding_window_tensor = torch.tensor(window, device="cpu")

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return torch.compiler.disable(self._update_and_dequantize)(key_states, value_states)
        return (self.append if self.in_place else self._update_and_dequantize)(key_states, value_states)

    def _update_and_dequantize(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.append(key_states, value_states)
        return keys.dequantize(), values.dequantize()

    def _held(self, side: int) -> Tensor | None:
        return self.tokens(self.first_seen(), self.length)[side].dequantize() if self.pages else None

    @property
    def keys(self) -> Tensor | None:
        """A dequantized copy."""
        return self._held(0)

    @property
    def values(self) -> Tensor | None:
        """A dequantized copy."""
        return self._held(1)

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length - self.first_seen() + query_length, self.first_seen()

    def get_max_length(self) -> int:
        return -1 if self.window is None else self.window

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.map_batch(lambda page: page.index_select(0, beam_idx.to(page.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.map_batch(lambda page: page.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.map_batch(lambda page: page[indices, ...].contiguous())


class QuantizedCache(DynamicCache):  # type: ignore[misc]
    """Keys and values in ``format``, to pass to a model's ``forward`` or ``generate`` as its cache.

    Each token is rounded once, the prompt's too, and attention reads the codes where they lie.

    Args:
        config: the model's.
        format: one in which each token has its own scales, such as ``int8``, ``fp8`` or ``int4_group``.
    """

    def __init__(self, config: PreTrainedConfig, format: Format | str) -> None:
        check_loading_versions("QuantizedCache")
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(
                f"QuantizedCache: config is a {type(config).__name__}; it must be the model's config"
            )
        self.format = format = as_format(format)
        if format.block[0] != 1 or "global_scale" in format.parts:
            raise ValueError(
                f"QuantizedCache: tokens share a scale in {format}, so a new one would change the others; "
                "use a format such as int8, fp8 or int4_group"
            )
        super().__init__(config=config)
        # The other implementations hand the keys to code that needs their memory.
        in_place = config.get_text_config(decoder=True)._attn_implementation in (None, "sdpa")
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[index] = QuantizedCacheLayer(
                    format, getattr(layer, "sliding_window", None), in_place
                )
        if not self._quantized():
            raise ValueError(
                f"QuantizedCache: {type(config).__name__} has no attention layer with plain keys and values; "
                f"its layers need a {' or '.join(sorted({type(layer).__name__ for layer in self.layers}))}"
            )
        others = [
            x for x in self.layers if isinstance(x, CacheLayerMixin) and type(x) is not QuantizedCacheLayer
        ]
        if others:
            kind = type(others[0]).__name__
            warn_caller(f"QuantizedCache: {len(others)} layers keep floats, since they need a {kind}")

    def _quantized(self) -> list[QuantizedCacheLayer]:
        return [layer for layer in self.layers if isinstance(layer, QuantizedCacheLayer)]

    @property
    def nbytes(self) -> int:
        """The memory that the quantized layers hold, spare room included."""
        return sum(layer.nbytes for layer in self._quantized())

    def crop(self, tokens_to_remove: int) -> None:
        """Removes that many of the last tokens, given as a negative number, from all layers or from none."""
        for layer in self._quantized():
            layer.check_crop(int(tokens_to_remove))
        super().crop(tokens_to_remove)
