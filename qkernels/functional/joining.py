"""Joining QTensors."""

from __future__ import annotations

from collections.abc import Sequence

from qkernels import indexing, no_gradient
from qkernels.layer_input import LOST, same_input
from qkernels.qtensor import QTensor


def cat(tensors: Sequence[QTensor]) -> QTensor:
    """Joins QTensors along their first dimension. Codes and scales are copied, so nothing is rounded again.

    They must agree in format, dtype, device, their other sizes, and any scale that all their rows share. Only
    the last may end inside a block.
    """
    if not isinstance(tensors, (list, tuple)) or not all(isinstance(q, QTensor) for q in tensors):
        found = [type(q).__name__ for q in tensors] if isinstance(tensors, (list, tuple)) else type(tensors)
        raise TypeError(f"cat: tensors is {found}; it must be a list of QTensors")
    if len(tensors) == 0 or any(q.ndim == 0 for q in tensors):
        raise ValueError("cat: it needs at least one tensor, and each needs a dimension")
    first = tensors[0]
    for q in tensors[1:]:
        for name in ("format", "dtype", "device", "batched"):
            if getattr(q, name) != getattr(first, name):
                raise ValueError(
                    f"cat: the tensors differ in {name}: {getattr(first, name)} and {getattr(q, name)}"
                )
        if q.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"cat: the shapes are {tuple(first.shape)} and {tuple(q.shape)}; "
                "only the first size may differ"
            )
    parts, shape = indexing.join([q.parts for q in tensors], first.format, [q.shape for q in tensors])
    joined = first._with_parts(parts, shape)
    if not all(same_input(q._input, first._input) for q in tensors[1:]):
        joined._input = LOST
    for q in tensors[1:]:
        joined._marker = no_gradient.joined(joined._marker, q._marker)
    return joined
