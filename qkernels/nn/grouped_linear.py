"""One quantized linear layer for each expert, all run by one kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import WHOLE_AXIS, Format
from qkernels.functional import fake_quantize, grouped_linear, quantize
from qkernels.functional.arguments import autocast_dtype, needs_grad
from qkernels.functional.casts import transformed
from qkernels.layer_input import LOST
from qkernels.nn import stored
from qkernels.nn.layer import ProductLayer, check_quantized
from qkernels.qtensor import QTensor, check_float


class GroupedLinear(ProductLayer):
    """:func:`qkernels.grouped_linear` as a layer, whose ``weight`` is a batched ``[E, N, K]`` QTensor.

    The options are those of :class:`Linear`. The bias and the buffers ``smooth``, ``input_scale``,
    ``input_zero_point`` and ``permutation`` have a first dimension of ``E``.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight: Format | str = "int8",
        input: Format | str | None = None,
        smooth: bool = False,
        static: bool = False,
        rotate: int | None = None,
        permute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = self._init_weight((num_experts, out_features, in_features), weight, device, dtype)
        self.num_experts = shape[0]
        self._init_product(shape, bias, input, smooth, static, rotate, permute, device)

    @classmethod
    @torch.inference_mode(False)
    def from_quantized(
        cls,
        weight: QTensor,
        bias: Tensor | None = None,
        input: Format | str | None = None,
        *,
        smooth: Tensor | None = None,
        input_scale: Tensor | float | None = None,
        input_zero_point: Tensor | int | None = None,
        rotate: int | None = None,
        permutation: Tensor | None = None,
    ) -> GroupedLinear:
        """As :meth:`Linear.from_quantized`. Each tensor option is given once, or once for each expert."""
        check_quantized(weight, ("experts", "out", "in"))
        if not weight.batched:
            raise ValueError("from_quantized: weight is not batched; quantize it with batched=True")
        if weight._input is not None and smooth is None and rotate is None and permutation is None:
            raise ValueError(
                "from_quantized: weight comes from a layer that permutes, smooths or rotates its input; "
                "pass that layer's permutation, smooth and rotate"
            )
        experts, rows, cols = weight.shape
        options: dict[str, Any] = {"weight": weight.format, "input": input, "rotate": rotate}
        layer = cls(experts, cols, rows, bias=False, device="meta", dtype=weight.dtype, **options)
        layer._fill_bias("from_quantized", weight, bias)
        layer._fill_input("from_quantized", weight, smooth, input_scale, input_zero_point, permutation)
        stored.set_weight(layer, weight)
        return layer

    @property
    def weight(self) -> Any:
        """The stored weight. If it is permuted, smoothed or rotated, torch functions refuse it."""
        return self._stored_weight(LOST if self._transforms_input() else None)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """``input`` is ``[M, K]``, sorted by expert, and ``offsets`` holds each expert's end row as int32."""
        check_float("GroupedLinear: the input", input)
        cols = self.in_features
        if input.dim() != 2 or input.shape[1] != cols:
            raise ValueError(
                f"GroupedLinear: the input has shape {tuple(input.shape)}; it must be [M, {cols}]"
            )
        buffers: dict[str, Any] = self._buffers
        bias, format, dtype = (
            self._parameters["bias"],
            self.input_format,
            autocast_dtype(input) or input.dtype,
        )
        if (
            self.rotate is None
            and buffers["smooth"] is buffers["permutation"] is buffers["input_scale"] is None
        ):
            is_int32 = type(offsets) is Tensor and offsets.dtype is torch.int32
            if is_int32 and not needs_grad(
                input, bias
            ):  # As in Linear.forward, the operator checks the rest.
                key = None if format is None else format.key
                x = (input,) if key is None else (*ops.call(ops.quantize, input, key, *[None] * 4, False),)
                w = tuple(map(buffers.get, self._weight_buffers))
                result: Tensor = ops.call(
                    ops.grouped_linear_no_grad, x, w, self.weight_format.key, bias, None, dtype, key, cols,
                    offsets, parts=x + w,  # type: ignore[arg-type]
                )  # fmt: skip
                return result
        return self._checked(input, offsets, bias, dtype)

    def _checked(self, x: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        if not isinstance(offsets, Tensor) or offsets.shape != (self.num_experts,):
            raise ValueError(f"GroupedLinear: offsets is {offsets}; it must be {self.num_experts} int32s")
        weight, format = self._stored_weight(), self.input_format
        # Rows past the last offset get the last expert's options. Their result is zero whatever they hold.
        owners = torch.searchsorted(offsets, torch.arange(len(x), device=x.device), right=True)
        experts = owners.clamp(max=self.num_experts - 1)
        if self.permutation is not None:
            x = x.gather(1, self.permutation[experts].long())
        if self.smooth is not None or self.rotate is not None:
            x = transformed(x, None if self.smooth is None else self.smooth[experts], self.rotate)
        if format is None:
            return grouped_linear(x, weight, offsets, bias, out_dtype=dtype)

        def product(
            x: Tensor, format: Format, bias: Tensor | None, dtype: torch.dtype, **fixed: Any
        ) -> Tensor:
            cast = (
                fake_quantize(x.float(), format, **fixed) if needs_grad(x) else quantize(x, format, **fixed)
            )
            return grouped_linear(cast, weight, offsets, bias, out_dtype=dtype)

        if self.input_scale is None:
            return product(x, format, bias, dtype)
        scale = self.input_scale[experts, None]
        if format.scale != "e4m3":  # A scale for each expert is a scale for each row.
            zero_point = None if self.input_zero_point is None else self.input_zero_point[experts, None]
            by_row = replace(format, block=(1, WHOLE_AXIS))
            return product(x, by_row, bias, dtype, scale=scale, zero_point=zero_point)
        # A tensor has only one scale above its e4m3 ones, so the experts' are applied around the product.
        y = product(x / scale, format, None, torch.float32, scale=1.0) * scale
        return (y if bias is None else y + bias[experts] * (owners == experts)[:, None]).to(dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, {super().extra_repr()}"
