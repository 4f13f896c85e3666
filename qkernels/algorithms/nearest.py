"""Tables and experts, rounded to nearest without data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qkernels.algorithms.recipe import Recipe
from qkernels.functional import embedding
from qkernels.nn import Embedding, Experts, is_experts
from qkernels.nn.float_layers import expert_matrices
from qkernels.nn.layer import check_rounded
from qkernels.qtensor import QTensor

TABLE_ROWS = 1024
NOISE_ROWS = 8  # For each expert.


def build(module: Any, recipe: Recipe) -> Embedding | Experts:
    if is_experts(module):
        return Experts.from_float(module, recipe.weight, recipe.input)
    return Embedding.from_float(module, recipe.weight)


def _row_errors(actual: Tensor, exact: Tensor) -> Tensor:
    difference, size = (rows.double().norm(dim=1) for rows in (actual - exact, exact))
    return (difference / size)[size > 0]


def _root_mean_square(errors: Tensor) -> float:
    return float(errors.square().mean().sqrt().nan_to_num())


@torch.no_grad()
def table_error(table: Tensor, rounded: QTensor) -> float:
    """The root mean square relative error of evenly spaced rows."""
    ids = torch.arange(0, len(table), -(-len(table) // TABLE_ROWS), device=table.device)
    return _root_mean_square(
        _row_errors(embedding(ids, rounded, out_dtype=torch.float32), table[ids].float())
    )


@torch.no_grad()
def error(module: Any, recipe: Recipe) -> float:
    """That of a table, or the same for experts' outputs on noise."""
    layer, errors = build(module, recipe), []
    if isinstance(layer, Embedding):
        check_rounded(module.weight, layer.weight)
        return table_error(module.weight, layer.weight)
    for name, (matrices, _) in expert_matrices(module).items():
        projection, (count, _, cols), device = layer.projections[name], matrices.shape, matrices.device
        check_rounded(matrices, projection.weight)
        projection.register_parameter("bias", None)
        noise = torch.randn(NOISE_ROWS, cols, generator=torch.Generator().manual_seed(0), device="cpu")
        noise = noise.to(device, torch.float32)
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=device) * NOISE_ROWS
        with torch.autocast(device.type, enabled=False):
            exact = torch.cat([noise @ matrix.float().t() for matrix in matrices])
            errors.append(_row_errors(projection(noise.repeat(count, 1), ends), exact))
    return _root_mean_square(torch.cat(errors))
