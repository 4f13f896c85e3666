"""Which rows of a layer's input are padding, according to the masks that the modules around it were given."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, TransformerDecoderLayer, TransformerEncoderLayer

from qkernels.algorithms.calls import hookable

_MASKS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")
_OTHER_SEQUENCES = ("encoder_hidden_states", "key_value_states")


class _Scope(NamedTuple):
    """A running module's real positions and, for cross-attention, another sequence with its own."""

    kept: Tensor | None = None
    other: Tensor | None = None
    other_kept: Tensor | None = None


def _kept(module: Module, mask: Any, outer: Tensor | None) -> Tensor | None:
    """The positions in a ``[batch, length]`` mask of ones and zeros. Any other was made from ``outer``."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2 or not bool(((mask == 0) | (mask == 1)).all()):
        return outer
    if mask.dtype == torch.bool and not hasattr(module, "config") and not bool(mask.any(1).all()):
        return None  # Outside transformers True may mark padding, and then the longest row has none.
    return mask != 0 if bool(mask.any()) else outer


class Padding:
    """Follows the masks through a model's calls."""

    def __init__(self, model: Module) -> None:
        self._scopes = [_Scope()]
        self._parameters: dict[Module, list[str]] = {}
        for module in hookable(model.modules()):
            try:
                names = list(inspect.signature(module.forward).parameters)
            except (TypeError, ValueError):  # A builtin has no signature.
                continue
            if any(name in names for name in _MASKS):
                self._parameters[module] = names

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module, names in self._parameters.items():
                enter = partial(self._enter, names)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, names: list[str], module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given, outer = dict(zip(names, args, strict=False)) | kwargs, self._scopes[-1]
        if isinstance(module, (TransformerEncoderLayer, TransformerDecoderLayer)):
            mask = given.get("src_key_padding_mask", given.get("tgt_key_padding_mask"))
            kept = None if mask is None else mask == 0
            scope = _Scope(kept if kept is None or module.self_attn.batch_first else kept.t())
        elif "decoder_attention_mask" in names:  # Its encoder and its decoder each get their own mask.
            scope = _Scope()
        else:
            other = next((given[name] for name in _OTHER_SEQUENCES if given.get(name) is not None), None)
            other_kept = outer.other_kept
            if "encoder_attention_mask" in names:
                other_kept = _kept(module, given.get("encoder_attention_mask"), other_kept)
            scope = _Scope(_kept(module, given.get("attention_mask"), outer.kept), other, other_kept)
        self._scopes.append(scope)

    def _leave(self, *_: Any) -> None:
        if len(self._scopes) > 1:
            self._scopes.pop()

    def removed_from(self, x: Tensor) -> Tensor:
        """The real rows of ``x``, or all of it if it has not one row for each position."""
        scope = self._scopes[-1]
        kept = scope.other_kept if x is scope.other else scope.kept
        if kept is None or x.is_nested or x.shape[:-1] not in (kept.shape, (kept.numel(),)):
            return x
        return x[kept.reshape(x.shape[:-1]).to(x.device)]
