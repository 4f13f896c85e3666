"""GPTQ (Frantar et al., 2022): each column's rounding error is made up for by the columns still to come."""

from __future__ import annotations

import torch
from torch import Tensor

from qkernels import ops
from qkernels.algorithms.rounding.grid import Grid, block_of
from qkernels.algorithms.rounding.rounder import Moments, Rounder, Unsuitable
from qkernels.formats import Format
from qkernels.qtensor import QTensor

PANEL = 64  # Columns that the kernel rounds between two of torch's products.
COLUMNS_PER_ROW = 8  # With less data than this, the products say little but what their diagonal says.
# Of the mean diagonal. The moments are already shrunk, so this only makes up for fp32's rounding.
DAMPINGS = (1e-6, 1e-4, 1e-2)


def _factor(hessian: Tensor) -> Tensor:
    """Cholesky's factor of ``hessian``, which is changed."""
    diagonal = hessian.diagonal()
    mean = diagonal.mean()
    for damping in DAMPINGS:
        diagonal += damping * mean
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed and bool(factor.diagonal().isfinite().all()):
            return factor  # type: ignore[no-any-return]
    raise Unsuitable("its Hessian is singular")


class Gptq(Rounder):
    """The scales are searched for first, so the columns can go in any order and no layout changes."""

    needs_products = True

    def __init__(self, moments: Moments | None) -> None:
        super().__init__(moments)
        if moments is None or moments.products is None:
            raise Unsuitable("it has no usable data")
        cols = len(moments.squares)
        if moments.rows < cols:
            self.note = f"it saw only {moments.rows} rows for {cols} columns"
            if moments.rows * COLUMNS_PER_ROW < cols:
                raise Unsuitable(self.note)
            self.note = f"damped gptq: {self.note}"
        # The columns with the largest inputs go first, while most are left to take up their errors.
        backward = moments.squares.argsort(stable=True)
        self.order = backward.flip(0)
        # Factored from the last column to the first, H = V V^T with V upper triangular. Column i is then
        # rounded after adding the earlier errors times V[:i, i] / V[i, i], which needs no inverse.
        factor = _factor(moments.products.index_select(0, backward).index_select(1, backward))
        # What an error costs once the later columns have made up for it.
        self.importance = factor.diagonal().square()[backward.argsort()]
        self.coupling = factor.div_(factor.diagonal().clone()).t().flip(0, 1)

    def __call__(self, weight: Tensor, format: Format, peak: Tensor | None) -> QTensor:
        weight, device = weight.float(), weight.device
        grid = Grid.search(weight, format, self.importance, peak)
        row_blocks = block_of(format.block[0], len(weight), device)
        col_blocks = block_of(format.block[1], len(self.order), device)[self.order].cpu()
        multiplier, zero_point = (
            None if part is None else part[row_blocks].t().float().contiguous().cpu()
            for part in (grid.multiplier, grid.zero_point)
        )
        assert multiplier is not None
        values = weight.t().index_select(0, self.order).contiguous()
        errors = torch.empty_like(values)
        for start in range(0, len(values), PANEL):
            panel = slice(start, start + PANEL)
            target = torch.addmm(values[panel], self.coupling[panel, :start], errors[:start])
            blocks = col_blocks[panel]
            rounded = ops.call(
                ops.round_columns,
                *(tensor.cpu() for tensor in (target, values[panel], self.coupling[panel, panel])),
                format.key,
                multiplier.index_select(0, blocks),
                None if zero_point is None else zero_point.index_select(0, blocks),
            ).to(device)
            torch.sub(values[panel], rounded, out=errors[panel])
            values[panel] = rounded
        return grid.encode(torch.index_select(values, 0, self.order.argsort(), out=errors).t())
