"""Paddle's ``paddle.linalg.fp8_fp8_half_gemm_fused`` for torch tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from qkernels.compat._arguments import check_tensor, named_dtype
from qkernels.extension import archs, native
from qkernels.formats import Format, check_choice
from qkernels.functional import linear
from qkernels.qtensor import FLOAT_DTYPES, QTensor

__all__ = ["check_fp8_support", "fp8_fp8_half_gemm_fused"]

_FORMATS = {torch.float8_e4m3fn: Format("e4m3", (-1, -1)), torch.float8_e5m2: Format("e5m2", (-1, -1))}
_ACTIVATIONS = {"identity": None, "relu": "relu", "gelu": "gelu"}


def check_fp8_support(device: torch.device | str | int | None = None) -> bool:
    """Whether :func:`fp8_fp8_half_gemm_fused` runs on a device: by default, the current GPU or else the CPU.

    Any CPU will do, and so will a GPU that this build has kernels for.
    """
    if native.module is None:
        return False
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return device.type == "cpu"
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return archs.code_for(10 * major + minor, native.info()["cuda_archs"]) is not None


def fp8_fp8_half_gemm_fused(
    x: Tensor,
    y: Tensor,
    transpose_x: bool = False,
    transpose_y: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    output_dtype: str | torch.dtype = "float16",
    act: str = "identity",
    name: str | None = None,
) -> Tensor:
    """``act(scale * (x @ y) + bias)``, accumulated in fp32.

    Args:
        x: ``[..., M, K]``, or ``[..., K, M]`` with ``transpose_x``; ``float8_e4m3fn`` or ``float8_e5m2``.
        y: ``[..., K, N]``, or ``[..., N, K]`` with ``transpose_y``, with the batch dimensions of ``x``.
            Contiguous operands need no copy when only ``transpose_y`` is set.
        bias: ``[N]``.
        output_dtype: ``float16`` or ``bfloat16``.
        act: ``identity``, ``relu`` or ``gelu`` (the tanh form).
        name: ignored; it names a node in Paddle's graphs.
    """
    op = "fp8_fp8_half_gemm_fused"
    check_tensor(f"{op}: x", x, tuple(_FORMATS))
    check_tensor(f"{op}: y", y, tuple(_FORMATS))
    check_choice(f"{op}: act", act, _ACTIVATIONS)
    dtype = named_dtype(f"{op}: output_dtype", output_dtype, ("float16", "bfloat16"))
    if x.dim() < 2 or x.dim() != y.dim() or x.shape[:-2] != y.shape[:-2]:
        raise ValueError(
            f"{op}: x has shape {tuple(x.shape)} and y {tuple(y.shape)}; "
            "they must be matrices, or batches of them with the same leading dimensions"
        )
    rows = x.transpose(-1, -2) if transpose_x else x
    columns = y if transpose_y else y.transpose(-1, -2)
    (m, k), (n, y_k) = rows.shape[-2:], columns.shape[-2:]
    if k != y_k:
        raise ValueError(
            f"{op}: with transpose_x={transpose_x} and transpose_y={transpose_y}, "
            f"K is {k} in x but {y_k} in y; they must match"
        )
    if bias is not None:
        check_tensor(f"{op}: bias", bias, FLOAT_DTYPES)
        if bias.shape != (n,):
            raise ValueError(f"{op}: bias has shape {tuple(bias.shape)}; it must be ({n},)")
    x_scale = x.new_full((1, 1), float(scale), dtype=torch.float32)
    y_scale = y.new_ones((1, 1), dtype=torch.float32)

    def product(a: Tensor, b: Tensor) -> Tensor:
        operands = QTensor(a, x_scale, _FORMATS[a.dtype]), QTensor(b, y_scale, _FORMATS[b.dtype])
        return linear(*operands, bias, activation=_ACTIVATIONS[act], out_dtype=dtype)

    if x.dim() == 2:
        return product(rows, columns)
    shape = (*x.shape[:-2], m, n)
    if math.prod(shape) == 0:
        return x.new_empty(shape, dtype=dtype)
    pairs = zip(rows.flatten(0, -3), columns.flatten(0, -3), strict=True)
    return torch.stack([product(a, b) for a, b in pairs]).view(shape)
