"""How far a quantized language model or encoder is from its float one, on windows of text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels.model.layers import progress

MASK_EVERY = 7  # About the 15% that such models are trained with.


class Fidelity(NamedTuple):
    """Each is None for a model whose output does not give it.

    Attributes:
        perplexity: of the next token or, for a masked language model, of the masked ones.
        kl: the mean of KL(float ‖ quantized) over the predictions, in nats.
        error: for an encoder without a head, the root mean square of each hidden state's relative error.
    """

    perplexity: float | None
    kl: float | None
    error: float | None


class Prediction(NamedTuple):
    """Rows of logits with the tokens that the first ones should predict, or else rows of hidden states."""

    rows: Tensor
    is_logits: bool
    labels: Tensor | None = None


@torch.no_grad()
def predictions(model: Any, batch: Tensor, mask_id: int | None = None) -> Iterator[Prediction]:
    """One for each window. ``mask_id`` is for a masked language model."""
    for window in progress(batch.to(model.device), "Scoring", unit="window"):
        if mask_id is not None:
            masked = torch.arange(1, len(window) - 1, MASK_EVERY, device=window.device)
            logits = model(window.index_fill(0, masked, mask_id)[None]).logits[0]
            yield Prediction(logits[masked], True, window[masked])
        elif model.can_generate():
            yield Prediction(model(window[None], use_cache=False).logits[0], True, window[1:])
        else:
            output = model(window[None])
            yield Prediction(output[0].flatten(0, -2), "logits" in output)


def _divergence(exact: Tensor, actual: Tensor) -> Tensor:
    """Of each row. A few at a time, since all of them over a large vocabulary would not fit the cache."""
    rows = []
    for pair in zip(exact.split(8), actual.split(8), strict=True):
        p, q = (logits.float().log_softmax(-1) for logits in pair)
        rows.append(torch.where(p > -torch.inf, p.exp() * (p - q), 0).sum(-1))
    return torch.cat(rows)


def fidelity(actual: Iterable[Prediction], exact: Iterable[Prediction] | None) -> Fidelity:
    """``exact`` is the float model's predictions, or None if these are."""
    losses, divergences, squares = [], [], []
    pairs = ((own, own) for own in actual) if exact is None else zip(actual, exact, strict=True)
    for (rows, is_logits, labels), (reference, _, _) in pairs:
        if labels is not None:
            losses.append(torch.nn.functional.cross_entropy(rows[: len(labels)].float(), labels)[None])
        if is_logits:
            divergences.append(_divergence(reference, rows))
        else:
            squares.append(((rows - reference).float().norm(dim=1) / reference.float().norm(dim=1)).square())
    loss, kl, square = (
        torch.cat(own).double().mean() if own else None for own in (losses, divergences, squares)
    )
    return Fidelity(
        None if loss is None else float(loss.exp()),
        None if kl is None else float(kl),
        None if square is None else float(square.sqrt()),
    )
