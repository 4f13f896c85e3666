"""Changes of basis that leave a product as it is, and make both its sides easier to round."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from qkernels.formats import LARGEST_ROTATION
from qkernels.functional import hadamard


def largest_rotation(cols: int) -> int | None:
    size = min(cols & -cols, LARGEST_ROTATION)
    return size if size > 1 else None


class Transform(NamedTuple):
    """A layer's ``smooth`` and then its ``rotate``, on rows of its input or of its weight."""

    smooth: Tensor | None = None
    rotate: int | None = None

    def _rotated(self, rows: Tensor) -> Tensor:
        return rows if self.rotate is None else hadamard(rows.float(), self.rotate)

    def input(self, rows: Tensor) -> Tensor:
        return self._rotated(rows if self.smooth is None else rows / self.smooth.to(rows.device))

    def weight(self, rows: Tensor) -> Tensor:
        return self._rotated(rows if self.smooth is None else rows * self.smooth.to(rows.device))

    def products(self, matrix: Tensor) -> Tensor:
        """From a sum of ``a.T @ b`` over inputs to that over the transformed inputs."""
        return self.input(self.input(matrix).t()).t()
