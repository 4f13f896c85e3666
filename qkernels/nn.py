"""The quantized linear layer."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from qkernels import ops
from qkernels.formats import WHOLE_AXIS, Format, as_format
from qkernels.functional import fake_quantize, quantize, quantized_linear
from qkernels.qtensor import QTensor, check_float, check_float_dtype, wrap

__all__ = ["Linear"]

_eager_linear = getattr(ops.linear_no_grad, "_op", ops.linear_no_grad)  # As in ops.call.


def has_tensor_scale(format: Format | None) -> bool:
    """Whether one scale covers the whole tensor, so that calibration can fix it."""
    return format is not None and (format.scale == "e4m3" or format.block == (WHOLE_AXIS, WHOLE_AXIS))


def check_static(input: Format | None) -> None:
    if not has_tensor_scale(input):
        raise ValueError(
            f"a static scale needs an input format with one scale for the whole tensor, but input is "
            f"{input}; use int8_tensor, fp8_tensor or nvfp4"
        )


def conv1d_class() -> type[torch.nn.Module] | None:
    """GPT-2's linear layer, whose weight is ``[in, out]``. None can exist until transformers defines it."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_conv1d(module: torch.nn.Module) -> bool:
    cls = conv1d_class()
    return cls is not None and isinstance(module, cls)


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def weight_matrix(module: Any) -> Any:
    """A linear layer's weight as ``[out, in]``, without a copy."""
    return module.weight.t() if is_conv1d(module) else module.weight


class Linear(torch.nn.Linear):
    """``input @ weight.T + bias`` with a quantized weight and, optionally, a quantized input.

    :meth:`from_float` makes one from a trained layer. The constructor makes one of zeros, ready for
    ``load_state_dict``. Deriving from ``torch.nn.Linear`` lets adapter libraries such as PEFT wrap it.

    Args:
        weight: the weight's format.
        input: the input's format, or None to multiply by the float input.
        smooth: whether the input is divided by the buffer ``smooth``, and the weight multiplied by it.
        static: whether the input's scale is the buffer ``input_scale`` rather than found on each call.
        simulate: keep a trainable float weight, and round it and the input on each call.
    """

    smooth: Tensor | None
    input_scale: Tensor | None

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # torch.nn.Linear's own would allocate a float weight.
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_float_dtype("Linear: dtype", dtype)
        # Plain ints and bools, since a checkpoint describes the layer in JSON.
        in_features, out_features = operator.index(in_features), operator.index(out_features)
        if min(in_features, out_features) < 0:
            raise ValueError(
                f"Linear: the sizes are {in_features} and {out_features}; neither may be negative"
            )
        self.in_features, self.out_features = in_features, out_features
        self.weight_format = format = as_format(weight)
        self.input_format = None if input is None else as_format(input)
        self.simulate = bool(simulate)
        self.replaces_conv1d = False
        self._dtype = dtype
        self._tail = (in_features,) if format.bits < 8 else None

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        def ones(shape: tuple[int, ...]) -> Tensor:
            return torch.ones(shape, dtype=torch.float32, device=device)

        if simulate:
            self._parameters["weight"] = torch.nn.Parameter(zeros((out_features, in_features), dtype))
        else:
            data = zeros((out_features, format.row_bytes(in_features)), format.data_dtype)
            self.register_buffer("weight_data", data)
            scale = zeros(format.scale_shape(out_features, in_features), format.scale_dtype)
            self.register_buffer("weight_scale", scale)
            self.register_buffer("weight_global_scale", ones(()) if format.scale == "e4m3" else None)
        self.register_parameter("bias", torch.nn.Parameter(zeros((out_features,), dtype)) if bias else None)
        self.register_buffer("smooth", ones((in_features,)) if smooth else None)
        self.register_buffer("input_scale", None)
        if static:
            check_static(self.input_format)
            is_e8m0 = self.input_format is not None and self.input_format.scale == "e8m0"
            self.input_scale = zeros((), torch.uint8) + 127 if is_e8m0 else ones(())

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
    ) -> Linear:
        """The quantized form of a ``torch.nn.Linear``, a transformers ``Conv1D`` or a simulated layer.

        ``module`` is left as it is. The new layer shares its bias and, if simulated, its weight.

        Args:
            smooth: a positive factor for each input channel, moved from the input to the weight.
            input_scale: the fixed scale of the smoothed input, as ``quantize`` takes it.
        """
        if not is_linear(module):
            raise TypeError(f"from_float: module is a {type(module).__name__}; it must be a linear layer")
        matrix = weight_matrix(module)
        check_float("from_float: the weight", matrix)
        rows, cols = matrix.shape
        layer = cls(
            cols,
            rows,
            bias=False,
            weight=weight,
            input=input,
            static=input_scale is not None,
            simulate=simulate,
            device="meta",
            dtype=matrix.dtype,
        )
        layer.stand_in_for(module)
        layer.register_parameter("bias", module.bias)  # type: ignore[arg-type]
        if smooth is not None:
            check_float("from_float: smooth", smooth)
            if smooth.shape != (cols,) or not bool(((smooth > 0) & smooth.isfinite()).all()):
                raise ValueError(
                    f"from_float: smooth must be {cols} positive, finite numbers; it is {smooth}"
                )
            layer.smooth = smooth.detach().to(matrix.device, torch.float32, copy=True)
        if input_scale is not None and layer.input_format is not None:
            if isinstance(input_scale, Tensor):
                input_scale = input_scale.detach().to(matrix.device)
            probe = quantize(matrix.new_zeros(1, 1), layer.input_format, scale=input_scale)
            if not matrix.is_meta and bool(probe.dequantize().isnan()):
                raise ValueError(f"from_float: input_scale is {input_scale}; it must be positive and finite")
            layer.input_scale = tensor_scale(probe)

        if not simulate:
            # Dividing by the reciprocal happens inside the kernel, so no smoothed copy of the weight is made.
            divisor = None if layer.smooth is None else layer.smooth.reciprocal()
            q = quantize(matrix.detach(), layer.weight_format, smooth=divisor)
            layer.weight_data, layer.weight_scale = q.data, q.scale
            if q.global_scale is not None:
                layer.weight_global_scale = q.global_scale.reshape(())
        elif is_conv1d(module):
            trainable = module.weight.requires_grad
            layer._parameters["weight"] = torch.nn.Parameter(matrix.detach().contiguous(), bool(trainable))
        else:
            layer._parameters["weight"] = matrix
        return layer

    def stand_in_for(self, module: torch.nn.Module) -> None:
        """Takes the mode and the kind of the layer that this one replaces."""
        self.training = module.training
        self.replaces_conv1d = module.replaces_conv1d if isinstance(module, Linear) else is_conv1d(module)

    def frozen(self) -> Linear:
        """The real layer that this one simulates, or this one if it is real."""
        if not self.simulate:
            return self
        return self.from_float(
            self, self.weight_format, self.input_format, smooth=self.smooth, input_scale=self.input_scale
        )

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """The smoothed weight as a :class:`QTensor`; in a simulated layer, the float ``Parameter``."""
        if self.simulate:
            return self._parameters["weight"]
        # Wrapping the buffers anew costs no more than checking that a cached QTensor still holds them, and
        # stays right whoever replaces them: .to(), load_state_dict(assign=True), export or functional_call.
        buffers: dict[str, Any] = self._buffers
        return wrap(
            tuple(buffers[f"weight_{name}"] for name in self.weight_format.parts),
            self.weight_format,
            self._dtype,
            self._tail,
        )

    @property
    def nbytes(self) -> int:
        """The bytes in this layer's weight, scales and bias."""
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def forward(self, input: Tensor) -> Tensor:
        # Generating text evicts Python from the cache between layers, and every lookup or check then costs
        # up to a microsecond. So plain inference reads the layer's state directly, unless a subclass may
        # have overridden it, and leaves the checks to the operator.
        if (
            not (is_compiling() or is_grad_enabled() or _is_any_autocast_enabled())
            and type(self) is Linear
            and type(input) is Tensor
            and forward_ad._current_level < 0
        ):
            state = self.__dict__
            buffers, format, tail = state["_buffers"], state["input_format"], state["_tail"]
            if (
                not state["simulate"]
                and (format is not None or buffers["smooth"] is None)
                and (tail is None or input.shape[-1:] == tail)
            ):
                try:
                    result: Tensor = _eager_linear(
                        input, buffers["weight_data"], None, state["_parameters"]["bias"], None,
                        state["weight_format"].key, buffers["weight_scale"], buffers["weight_global_scale"],
                        None if format is None else format.key, buffers["input_scale"], buffers["smooth"],
                    )  # fmt: skip
                    return result
                except Exception:
                    pass  # The checked path converts what the operator refused, or raises a clearer error.
        return self._checked(input)

    def _checked(self, input: Tensor) -> Tensor:
        # Attribute access to a module's tensors goes through __getattr__, at about a microsecond each.
        bias, smooth, scale = self._parameters["bias"], self._buffers["smooth"], self._buffers["input_scale"]
        device = "cuda" if isinstance(input, Tensor) and input.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if self.simulate:
            return self._simulated(input).to(dtype or input.dtype)
        return quantized_linear(
            input, self.weight, bias, self.input_format, scale=scale, smooth=smooth, out_dtype=dtype
        )

    def _simulated(self, input: Tensor) -> Tensor:
        check_float("Linear: the input", input)
        if input.dim() == 0 or input.shape[-1] != self.in_features:  # One column would broadcast.
            raise ValueError(
                f"Linear: the input has shape {tuple(input.shape)}; it must end in {self.in_features}"
            )
        # In fp32, because a code times its scale may not fit 16 bits, and the real layer never rounds it.
        x, weight = input.float(), self.weight.float()
        if self.smooth is not None:
            x, weight = x / self.smooth, weight / self.smooth.reciprocal()
        if self.input_format is not None:
            x = fake_quantize(x, self.input_format, scale=self.input_scale)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(x, fake_quantize(weight, self.weight_format), bias)

    def reset_parameters(self) -> None:
        if not self.simulate:
            raise RuntimeError("a quantized weight cannot be initialised; do that before quantizing it")
        super().reset_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """Lets ``.half()`` and its kin move the codes and scales, but not cast them."""
        protected = {id(buffer) for buffer in self._buffers.values()}

        def apply(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device)
                if id(tensor) in protected and result.dtype != tensor.dtype
                else result
            )

        if not self.simulate:
            self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.weight.device)).dtype
        return super()._apply(apply, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Notes the element, since packed codes are all bytes. Extra state would not suit safetensors."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.simulate and hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})["element"] = self.weight_format.element

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Refuses another format's codes, which ``copy_`` would take without a word."""
        errors = args[-1]
        for name, buffer in self.named_buffers():
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.dtype != buffer.dtype:
                errors.append(f"{prefix}{name} is {given.dtype}, but this layer stores it as {buffer.dtype}")
                return
        element = self.weight_format.element
        if f"{prefix}weight_data" in state_dict and metadata.get("element", element) != element:
            errors.append(f"{prefix}weight_data holds {metadata['element']}, but this layer's is {element}")
            return
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        flags = {
            "smooth": self.smooth is not None,
            "static": self.input_scale is not None,
            "simulate": self.simulate,
        }
        formats = f"{super().extra_repr()}, weight={self.weight_format}, input={self.input_format}"
        return formats + "".join(f", {name}=True" for name, on in flags.items() if on)


def tensor_scale(q: QTensor) -> Tensor:
    """The one scale of a tensor whose format has one, as ``quantize`` takes it back."""
    return (q.scale if q.global_scale is None else q.global_scale).reshape(()).clone()
