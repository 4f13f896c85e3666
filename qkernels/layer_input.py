"""What a layer does to its input, which its ``.weight`` carries so that torch functions can allow for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from qkernels import ops
from qkernels.formats import Format


class LayerInput(NamedTuple):
    """The options of ``quantized_linear``. Pickles store the fields in this order."""

    format: Format | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    smooth: Tensor | None = None
    rotate: int | None = None
    known: bool = True

    def check_known(self) -> None:
        if not self.known:
            raise ValueError(
                "this QTensor came from the weight of a layer that smooths, rotates or quantizes its input, "
                "and no longer knows how. Call the layer, or use qkernels.linear or dequantize() for the "
                "weight as it is stored"
            )

    def check_repeated(self, op: str, smooth: Tensor | None, rotate: int | None) -> None:
        """Refuses a new layer that would not undo the smoothing or rotation in this weight's codes."""
        if (self.smooth is not None and smooth is None) or self.rotate not in (None, rotate):
            raise ValueError(
                f"{op}: weight comes from a layer that smooths or rotates its input, so this one must too; "
                "pass that layer's smooth and rotate"
            )

    def undo(self, rows: Tensor) -> Tensor:
        """From fp32 rows of the stored weight to those that the layer's own input is multiplied by."""
        if self.rotate is not None:
            rows = ops.call(ops.hadamard_no_grad, rows, self.rotate)
        return rows if self.smooth is None else rows / self.smooth

    def map(self, function: Callable[[Tensor], Tensor]) -> LayerInput:
        return LayerInput._make([function(item) if isinstance(item, Tensor) else item for item in self])


# For a weight that went where its layer's tensors could not follow.
LOST = LayerInput(known=False)


def same_input(a: LayerInput | None, b: LayerInput | None) -> bool:
    if a is None or b is None:
        return a is b
    pairs = zip(a, b, strict=True)
    return all(x is y if isinstance(x, Tensor) or isinstance(y, Tensor) else x == y for x, y in pairs)
