"""The store behind ``qk.hf.QuantizedCache``. It needs nothing of transformers."""

from qkernels.cache.layer import PagedLayer
from qkernels.cache.tokens import CachedTokens

__all__ = ["CachedTokens", "PagedLayer"]
