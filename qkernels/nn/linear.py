"""The quantized linear layer."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _dispatch_call_boxed, _has_torch_function_variadic, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from qkernels import ops
from qkernels.formats import FORMATS, Format
from qkernels.functional import fake_quantize, quantize, quantized_linear
from qkernels.functional.arguments import autocast_dtype, needs_grad
from qkernels.functional.casts import transformed
from qkernels.layer_input import LayerInput, permuted
from qkernels.nn import inheritance, stored, swizzled
from qkernels.nn.float_layers import is_conv1d, is_linear, weight_matrix
from qkernels.nn.layer import ProductLayer, check_quantized
from qkernels.qtensor import QTensor, check_float

_LINEAR: Any = getattr(ops.linear_no_grad, "_handle", None)  # As in ops.call.
_READERS = {
    names: operator.itemgetter(*names)
    for names in {stored.buffer_names(format.parts) for format in FORMATS.values()}
}


class Linear(ProductLayer, torch.nn.Linear):  # type: ignore[misc]
    """``input @ weight.T + bias`` with a quantized weight and, optionally, a quantized input.

    :meth:`from_float` makes one from a trained layer, and :meth:`from_quantized` from a QTensor. The
    constructor makes one of zeros, ready for ``load_state_dict``. Deriving from ``torch.nn.Linear`` lets
    adapter libraries such as PEFT wrap it.

    Args:
        weight: the weight's format.
        input: the input's format, or None to multiply by the float input.
        smooth: whether the input is divided by the buffer ``smooth``, and the weight multiplied by it.
        static: whether the input's scale is the buffer ``input_scale`` rather than found on each call. A
            format with zero points then also has the buffer ``input_zero_point``.
        simulate: keep a trainable float weight, and round it and the input on each call.
        rotate: the size of a Hadamard rotation of both the input and the weight, after smoothing.
        permute: whether the input first becomes ``input[..., permutation]``, by the buffer of that name.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight: Format | str = "int8",
        input: Format | str | None = None,
        smooth: bool = False,
        static: bool = False,
        simulate: bool = False,
        rotate: int | None = None,
        permute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # torch.nn.Linear's own would allocate a float weight.
        if permute and simulate:
            raise ValueError("Linear: a simulated layer cannot permute its input")
        self.simulate, self.replaces_conv1d = bool(simulate), False
        shape = self._init_weight((out_features, in_features), weight, device, dtype)
        self._init_product(shape, bias, input, smooth, static, rotate, permute, device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in what a layer pickled by version 0.1 lacks."""
        super().__setstate__(
            {"rotate": None, "_weight_buffers": stored.buffer_names(state["weight_format"].parts), **state}
        )
        for name in ("input_zero_point", "permutation", *(() if self.simulate else stored.buffer_names())):
            self._buffers.setdefault(name, None)

    @classmethod
    @torch.inference_mode(False)  # Buffers made in inference mode could only ever be used without gradients.
    def from_float(
        cls,
        module: torch.nn.Module,
        weight: Format | str,
        input: Format | str | None = None,
        *,
        smooth: Tensor | None = None,
        input_scale: Tensor | float | None = None,
        simulate: bool = False,
        input_zero_point: Tensor | int | None = None,
        rotate: int | None = None,
    ) -> Linear:
        """The quantized form of a ``torch.nn.Linear``, a transformers ``Conv1D`` or a simulated layer.

        ``module`` is left as it is. The new layer shares its bias, its hooks, whatever else it holds and,
        if simulated, its weight. A ``forward`` of its own must give the plain product.

        Args:
            smooth: a positive factor for each input channel, moved from the input to the weight.
            input_scale: the fixed scale of the smoothed and rotated input, as ``quantize`` takes it.
            input_zero_point: the zero point that goes with it, in a format that has one.
        """
        if not is_linear(module):
            raise TypeError(f"from_float: module is a {type(module).__name__}; it must be a linear layer")
        matrix = weight_matrix(module)
        check_float("from_float: the weight", matrix)
        own_forward = not isinstance(module, Linear) and inheritance.has_own_forward(module)
        if own_forward and not inheritance.computes_its_product(module):
            raise ValueError(
                f"from_float: this {type(module).__name__} has a forward of its own, which does not give "
                "x @ weight.T + bias; keep that work in a module around a plain linear layer"
            )
        layer = cls._unfilled(matrix, weight, input, rotate, simulate)
        layer.stand_in_for(module)
        inheritance.take_hooks(layer, module)
        layer.register_parameter("bias", module.bias)  # type: ignore[arg-type]
        layer._fill_input("from_float", matrix, smooth, input_scale, input_zero_point)
        if not simulate:
            # Dividing by the reciprocal happens inside the kernel, so no smoothed copy of the weight is made.
            divisor = None if layer.smooth is None else layer.smooth.reciprocal()
            stored.set_weight(
                layer, quantize(matrix.detach(), layer.weight_format, smooth=divisor, rotate=layer.rotate)
            )
        elif is_conv1d(module):
            trainable = module.weight.requires_grad
            layer._parameters["weight"] = torch.nn.Parameter(matrix.detach().contiguous(), bool(trainable))
        else:
            layer._parameters["weight"] = matrix
        return layer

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
    ) -> Linear:
        """A layer that shares the codes and scales of an ``[out, in]`` QTensor, and the bias.

        The options are those of :meth:`from_float`, but apply to the input alone: ``weight`` must already be
        multiplied by ``smooth`` and rotated.

        Args:
            permutation: the input column that each column of ``weight`` meets, as with GPTQ's activation
                order. The input is gathered before anything else is done to it.
        """
        check_quantized(weight, ("out", "in"))
        layer = cls._unfilled(weight, weight.format, input, rotate, simulate=False)
        if weight._input is not None:
            weight._input.check_repeated("from_quantized", smooth, layer.rotate, permutation)
        layer._fill_bias("from_quantized", weight, bias)
        layer._fill_input("from_quantized", weight, smooth, input_scale, input_zero_point, permutation)
        stored.set_weight(layer, weight)
        return layer

    @classmethod
    def _unfilled(
        cls, matrix: Any, weight: Format | str, input: Format | str | None, rotate: int | None, simulate: bool
    ) -> Linear:
        # A subclass written before `rotate` existed may not take it.
        options: dict[str, Any] = {} if rotate is None else {"rotate": rotate}
        rows, cols = matrix.shape
        return cls(
            cols,
            rows,
            bias=False,
            weight=weight,
            input=input,
            simulate=simulate,
            device="meta",
            dtype=matrix.dtype,
            **options,
        )

    def stand_in_for(self, module: torch.nn.Module) -> None:
        """Takes the mode, the kind and the extras of the layer that this one replaces."""
        self.replaces_conv1d = module.replaces_conv1d if isinstance(module, Linear) else is_conv1d(module)
        super().stand_in_for(module)

    def frozen(self) -> Linear:
        """The real layer that this one simulates, or this one if it is real."""
        if not self.simulate:
            return self
        return self.from_float(
            self,
            self.weight_format,
            self.input_format,
            smooth=self.smooth,
            input_scale=self.input_scale,
            input_zero_point=self.input_zero_point,
            rotate=self.rotate,
        )

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """The stored weight as a :class:`QTensor`; in a simulated layer, the float ``Parameter``.

        ``dequantize()`` and the functions of qkernels see it permuted, smoothed and rotated. Torch functions
        allow for that, so ``F.linear(x, layer.weight, layer.bias)`` is ``layer(x)``.
        """
        if self.simulate:
            return self._parameters["weight"]
        buffers: dict[str, Any] = self._buffers
        format, smooth, rotate = self.input_format, buffers["smooth"], self.rotate
        permutation = buffers["permutation"]
        if format is None and smooth is None and rotate is None and permutation is None:
            return self._stored_weight()
        static = buffers["input_scale"], buffers["input_zero_point"]
        return self._stored_weight(LayerInput(format, *static, smooth, rotate, permutation=permutation))

    def forward(self, input: Tensor) -> Tensor:
        # Generating text evicts Python from the cache between layers, and every lookup or check then costs
        # up to a microsecond. So plain inference reads the layer's state directly, unless a subclass may
        # have overridden it, and leaves the checks to the operator.
        if (
            not is_dynamo_compiling()
            and type(self) is Linear
            and type(input) is Tensor
            and forward_ad._current_level < 0
        ):
            state = self.__dict__
            buffers, format, tail = state["_buffers"], state["input_format"], state["_tail"]
            bias, smooth, rotate = state["_parameters"]["bias"], buffers["smooth"], state["rotate"]
            if (
                not (state["simulate"] or (is_grad_enabled() and needs_grad(input, bias)))
                and (format is not None or (smooth is None and rotate is None) or input.is_cpu)
                and (tail is None or (input.ndim and input.shape[-1] == tail[0]))
                and not _has_torch_function_variadic(bias, buffers["weight_data"])
            ):
                dtype = autocast_dtype(input) if _is_any_autocast_enabled() else None
                x = input if buffers["permutation"] is None else permuted(input, buffers["permutation"])
                parts, weight = _READERS[state["_weight_buffers"]](buffers), state["weight_format"]
                scale = buffers["input_scale"]
                try:
                    if format is not None and x.is_cuda and swizzled.applies(x, format, parts[1]):
                        return swizzled.linear(x, parts, weight, bias, dtype, format, scale, smooth, rotate)
                    result: Tensor = _dispatch_call_boxed(
                        _LINEAR, x, parts, weight.key, bias, None, dtype,
                        None if format is None else format.key, scale, buffers["input_zero_point"], smooth,
                        rotate,
                    )  # fmt: skip
                    return result
                except (TypeError, ValueError, NotImplementedError):
                    pass  # The checked path converts what the operator refused, or raises a clearer error.
                except MemoryError as error:  # As in ops.call.
                    raise torch.OutOfMemoryError(str(error)) from None
        return self._checked(input)

    def _checked(self, input: Tensor) -> Tensor:
        # Attribute access to a module's tensors goes through __getattr__, at about a microsecond each.
        buffers, dtype = self._buffers, autocast_dtype(input)
        if self.simulate:
            return self._simulated(input).to(dtype or input.dtype)
        return quantized_linear(
            permuted(input, buffers["permutation"]),
            self._stored_weight() if type(self) is Linear else self.weight,
            self._parameters["bias"],
            self.input_format,
            scale=buffers["input_scale"],
            zero_point=buffers["input_zero_point"],
            smooth=buffers["smooth"],
            rotate=self.rotate,
            out_dtype=dtype,
        )

    def _simulated(self, input: Tensor) -> Tensor:
        check_float("Linear: the input", input)
        if input.dim() == 0 or input.shape[-1] != self.in_features:  # One column would broadcast.
            raise ValueError(
                f"Linear: the input has shape {tuple(input.shape)}; it must end in {self.in_features}"
            )
        # In fp32, because a code times its scale may not fit 16 bits, and the real layer never rounds it.
        x = transformed(input, self.smooth, self.rotate)
        weight = transformed(
            self.weight, None if self.smooth is None else self.smooth.reciprocal(), self.rotate
        )
        if self.input_format is not None:
            x = fake_quantize(x, self.input_format, scale=self.input_scale, zero_point=self.input_zero_point)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(x, fake_quantize(weight, self.weight_format), bias)
