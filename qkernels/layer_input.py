"""What a layer does to its input, which its ``.weight`` carries so that torch functions can allow for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import Format


class LayerInput(NamedTuple):
    """The options of ``quantized_linear``, after a permutation. Pickles store the fields in this order."""

    format: Format | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    smooth: Tensor | None = None
    rotate: int | None = None
    known: bool = True
    permutation: Tensor | None = None

    @property
    def transforms(self) -> bool:
        """Whether the stored weight may be permuted, smoothed or rotated."""
        return not self.known or any(x is not None for x in (self.smooth, self.rotate, self.permutation))

    def check_known(self) -> None:
        if not self.known:
            raise ValueError(
                "this QTensor came from the weight of a layer that permutes, smooths, rotates or quantizes "
                "its input, and no longer knows how. Call the layer, or use qkernels.linear or dequantize() "
                "for the weight as it is stored"
            )

    def check_repeated(
        self, op: str, smooth: Tensor | None, rotate: int | None, permutation: Tensor | None = None
    ) -> None:
        """Refuses a new layer that would not undo what was done to this weight's codes."""
        if self.permutation is not None and permutation is None:
            raise ValueError(
                f"{op}: weight comes from a layer that permutes its input; pass that layer's permutation"
            )
        if (self.smooth is not None and smooth is None) or self.rotate not in (None, rotate):
            raise ValueError(
                f"{op}: weight comes from a layer that smooths or rotates its input, so this one must too; "
                "pass that layer's smooth and rotate"
            )

    def undo(self, rows: Tensor) -> Tensor:
        """From fp32 rows of the stored weight to those that the layer's own input is multiplied by."""
        if self.rotate is not None:
            rows = ops.call(ops.hadamard_no_grad, rows, self.rotate)
        if self.smooth is not None:
            rows = rows / self.smooth
        return rows if self.permutation is None else rows.index_select(-1, self.permutation.argsort())

    def map(self, function: Callable[[Tensor], Tensor]) -> LayerInput:
        return LayerInput._make([function(item) if isinstance(item, Tensor) else item for item in self])


# For a weight that went where its layer's tensors could not follow.
LOST = LayerInput(known=False)


def permuted(x: Tensor, permutation: Tensor | None) -> Tensor:
    """``x[..., permutation]``, which alone would take too wide an input without a word."""
    if permutation is None or not isinstance(x, Tensor):
        return x
    if x.dim() == 0 or x.shape[-1] != len(permutation):
        raise ValueError(f"linear: x has shape {tuple(x.shape)}; it must end in {len(permutation)}")
    # On a CPU, index_select is many times slower with more than two dimensions.
    return x.unsqueeze(0).flatten(0, -2).index_select(1, permutation).view(x.shape)


def checked_permutation(op: str, permutation: Tensor, cols: int, device: torch.device) -> Tensor:
    """A given permutation, checked and copied to be a layer's buffer."""
    if not isinstance(permutation, Tensor) or permutation.dtype not in (torch.int32, torch.int64):
        found = permutation.dtype if isinstance(permutation, Tensor) else f"a {type(permutation).__name__}"
        raise TypeError(f"{op}: permutation is {found}; it must be an int32 or int64 tensor")
    each = torch.arange(cols, dtype=permutation.dtype, device=permutation.device)
    if permutation.shape != (cols,) or not (permutation.is_meta or permutation.sort().values.equal(each)):
        raise ValueError(f"{op}: permutation must hold each of 0 to {cols - 1} once; it is {permutation}")
    return permutation.to(device, torch.int32, copy=True)


def same_input(a: LayerInput | None, b: LayerInput | None) -> bool:
    if a is None or b is None:
        return a is b
    pairs = zip(a, b, strict=True)
    return all(x is y if isinstance(x, Tensor) or isinstance(y, Tensor) else x == y for x, y in pairs)
