"""What the quantized layers share: a weight kept as buffers, and how it is moved, copied and stored."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qkernels.formats import Format, as_format, check_rotation
from qkernels.functional.arguments import as_size
from qkernels.layer_input import LayerInput, checked_permutation
from qkernels.nn import inheritance, stored
from qkernels.nn.static import check_static, fixed_input
from qkernels.parts import as_bytes, as_dtype
from qkernels.qtensor import QTensor, check_float, check_float_dtype, wrap
from qkernels.read_only import refuse_write

# For modules that this one cannot import. The second are called once a layer is made in any way.
AFTER_UNPICKLING: list[Callable[[], None]] = []
ON_NEW_LAYER: list[Callable[[], None]] = []


class QuantizedLayer(torch.nn.Module):
    """The base of :class:`Linear`, :class:`GroupedLinear` and :class:`Embedding`."""

    _version = 2  # Of its state_dict. Version 1 had none of the tensors taken over from a float layer.

    weight_format: Format
    input_format: Format | None = None
    rotate: int | None = None
    simulate: bool = False
    # Where a transformers model lists this layer's codes as tied: its table, and the keys in it.
    _ties: Mapping[tuple[str, str], tuple[dict[str, str], tuple[str, ...]]] = {}

    def _init_weight(
        self, shape: tuple[int, ...], format: Format | str, device: Any, dtype: torch.dtype | None
    ) -> tuple[int, ...]:
        """Registers a weight of zeros. Returns its shape as plain ints, since checkpoints hold it in JSON."""
        name = type(self).__name__
        self._dtype = torch.get_default_dtype() if dtype is None else dtype
        check_float_dtype(f"{name}: dtype", self._dtype)
        shape = tuple(map(operator.index, shape))
        if min(shape) < 0:
            sizes = " and ".join(map(str, shape[::-1] if name == "Linear" else shape))  # As they were given.
            raise ValueError(f"{name}: the sizes are {sizes}; none may be negative")
        self.weight_format = format = as_format(format)
        self._weight_buffers = stored.buffer_names(format.parts)
        self._tail = shape[-1:] if format.bits < 8 else None
        if self.simulate:
            zeros = torch.zeros(shape, dtype=self._dtype, device=device)
            self._parameters["weight"] = torch.nn.Parameter(zeros)
        else:
            stored.register_weight(self, format, shape, device)
        for step in ON_NEW_LAYER:
            step()
        return shape

    @property
    def weight(self) -> Any:
        """The stored weight, as a :class:`QTensor`."""
        return self._stored_weight()

    def _stored_weight(self, input: LayerInput | None = None) -> QTensor:
        # Wrapping the buffers anew costs no more than checking that a cached QTensor still holds them, and
        # stays right whoever replaces them: .to(), load_state_dict(assign=True), export or functional_call.
        parts: Any = tuple(map(self._buffers.get, self._weight_buffers))
        return wrap(parts, self.weight_format, self._dtype, self._tail, input, True)

    def _transforms_input(self) -> bool:
        """Whether the stored weight is smoothed, rotated or permuted."""
        return any(x is not None for x in (self.rotate, *map(self._buffers.get, ("smooth", "permutation"))))

    @property
    def nbytes(self) -> int:
        """The bytes in this layer's weight, scales and bias."""
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    def stand_in_for(self, module: torch.nn.Module) -> None:
        """Takes the mode and the extras of the layer that this one replaces."""
        self.training = module.training
        inheritance.take_extras(self, module)
        stored.put_absent_buffers_last(self)

    def _untie(self) -> None:
        """Keeps ``tie_weights`` from replacing the codes, now that they are the layer's own."""
        for table, keys in vars(self).pop("_ties", {}).values():
            for key in keys:
                table.pop(key, None)

    def reset_parameters(self) -> None:
        if not self.simulate:
            raise RuntimeError("a quantized weight cannot be initialised; do that before quantizing it")
        super().reset_parameters()  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or self.simulate:
            return super().__setattr__(name, value)
        # `head.weight = embedding.weight` ties the two, if the codes mean the same in both.
        own = self._stored_weight()
        if not isinstance(value, QTensor) or (value.format, value.shape) != (own.format, own.shape):
            refuse_write("setting .weight to anything but a QTensor of its format and shape")
        if not all(map(operator.is_, value.parts, own.parts)):
            if self._transforms_input() or (value._input is not None and value._input.transforms):
                refuse_write("sharing a weight that is smoothed, rotated or permuted")
            stored.set_weight(self, value)

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle cannot load a float8 tensor."""
        own = {name: stored.once(as_bytes, buffer) for name, buffer in stored.own_buffers(self).items()}
        return {**super().__getstate__(), "_buffers": {**self._buffers, **own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        format = self.weight_format
        for name, dtype in (("weight_data", format.data_dtype), ("weight_scale", format.scale_dtype)):
            if (buffer := self._buffers.get(name)) is not None and buffer.dtype == torch.uint8:
                self._buffers[name] = stored.once(partial(as_dtype, dtype=dtype), buffer, key=dtype)
        for step in (*AFTER_UNPICKLING, *ON_NEW_LAYER):
            step()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets ``.half()`` and its kin move the codes and scales, but not cast them."""
        protected = {id(buffer) for buffer in stored.own_buffers(self).values()}

        def move(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        if not self.simulate:
            self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.weight.device)).dtype
        return super()._apply(
            lambda t: stored.once(move, t, key=fn) if id(t) in protected else fn(t), recurse
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.simulate and hasattr(destination, "_metadata"):
            notes = stored.weight_notes(self.weight_format, self.rotate)
            destination._metadata.setdefault(prefix[:-1], {}).update(notes)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Refuses another format's codes, which ``copy_`` would take without a word."""
        problem = stored.dtype_mismatch(self, state_dict, prefix)
        problem = problem or stored.permutation_mismatch(self, state_dict, prefix)
        if problem is None and not self.simulate:
            problem = stored.weight_mismatch(self.weight_format, self.rotate, state_dict, prefix, metadata)
        if problem is not None:
            args[-1].append(problem)
            return
        if not self.simulate:
            stored.drop_placeholder(state_dict, f"{prefix}weight")
        elif getattr(state_dict.get(f"{prefix}weight"), "shape", None) == (1, *self.weight.shape):
            state_dict[f"{prefix}weight"] = state_dict[f"{prefix}weight"][0]  # As save_pretrained wrote it.
        if metadata.get("version", 1) < 2:
            stored.add_extras(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


class ProductLayer(QuantizedLayer):
    """A layer that multiplies, and may first permute, smooth, rotate and quantize its input.

    With a batched weight, the bias and each of the input's buffers have one entry for each matrix.
    """

    in_features: int
    out_features: int
    smooth: Tensor | None
    input_scale: Tensor | None
    input_zero_point: Tensor | None
    permutation: Tensor | None

    def _init_product(
        self,
        shape: tuple[int, ...],
        bias: bool,
        input: Format | str | None,
        smooth: bool,
        static: bool,
        rotate: int | None,
        permute: bool,
        device: Any,
    ) -> None:
        *batch, self.out_features, self.in_features = shape
        self.input_format = format = None if input is None else as_format(input)
        if rotate is not None:
            rotate = as_size(f"{type(self).__name__}: rotate", rotate)
            check_rotation(f"{type(self).__name__}: rotate", rotate, self.in_features)
        self.rotate = None if rotate == 1 else rotate

        def full(value: int, dtype: torch.dtype, *sizes: int) -> Tensor:
            return torch.full((*batch, *sizes), value, dtype=dtype, device=device)

        zeros = torch.nn.Parameter(full(0, self._dtype, self.out_features)) if bias else None
        self.register_parameter("bias", zeros)
        self.register_buffer("smooth", full(1, torch.float32, self.in_features) if smooth else None)
        for name in ("input_scale", "input_zero_point", "permutation"):
            self.register_buffer(name, None)
        if permute:
            order = torch.arange(self.in_features, dtype=torch.int32, device=device)
            self.permutation = order.repeat(*batch, 1)
        if static:
            check_static(format)
            assert format is not None
            self.input_scale = full(127, torch.uint8) if format.scale == "e8m0" else full(1, torch.float32)
            self.input_zero_point = full(0, torch.int8) if format.zero_point else None
        stored.put_absent_buffers_last(self)

    def _fill_input(
        self,
        op: str,
        weight: Any,
        smooth: Tensor | None,
        scale: Tensor | float | None,
        zero_point: Tensor | int | None,
        permutation: Tensor | None = None,
    ) -> None:
        """Checks the input's options, and copies them to ``weight``'s device."""
        batch, device = tuple(weight.shape[:-2]), weight.device

        def for_each(name: str, value: Any, shape: tuple[int, ...]) -> list[Any]:
            if not batch or not isinstance(value, Tensor) or value.shape == shape:
                return [value] * (batch[0] if batch else 1)
            if value.shape != (*batch, *shape):
                raise ValueError(
                    f"{op}: {name} has shape {tuple(value.shape)}; it must be {shape} or {(*batch, *shape)}"
                )
            return list(value)

        def joined(tensors: Any) -> Any:
            return torch.stack(tensors) if batch and tensors[0] is not None else tensors[0]

        cols = self.in_features
        if permutation is not None:
            each = for_each("permutation", permutation, (cols,))
            self.permutation = joined([checked_permutation(op, order, cols, device) for order in each])
        if smooth is not None:
            each = for_each("smooth", smooth, (cols,))
            self.smooth = joined([_checked_smooth(op, factors, cols, device) for factors in each])
        if scale is not None or zero_point is not None:
            given = for_each("input_scale", scale, ()), for_each("input_zero_point", zero_point, ())
            pairs = [fixed_input(op, self.input_format, *pair, device) for pair in zip(*given, strict=True)]
            self.input_scale, self.input_zero_point = map(joined, zip(*pairs, strict=True))
        stored.put_absent_buffers_last(self)

    def _fill_bias(self, op: str, weight: QTensor, bias: Tensor | None) -> None:
        if bias is None:
            return
        check_float(f"{op}: bias", bias)
        if bias.shape != weight.shape[:-1] or bias.device != weight.device:
            raise ValueError(
                f"{op}: bias has shape {tuple(bias.shape)} on {bias.device}; "
                f"it must be {tuple(weight.shape[:-1])} on {weight.device}"
            )
        if not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(stored.outside_inference(bias.detach()))
        self.register_parameter("bias", bias)

    def extra_repr(self) -> str:
        flags = {
            "smooth": self.smooth is not None,
            "static": self.input_scale is not None,
            "simulate": self.simulate,
            "permute": self.permutation is not None,
        }
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )
        text += f", weight={self.weight_format}, input={self.input_format}"
        text += "" if self.rotate is None else f", rotate={self.rotate}"
        return text + "".join(f", {name}=True" for name, on in flags.items() if on)


def _checked_smooth(op: str, smooth: Tensor, cols: int, device: torch.device) -> Tensor:
    check_float(f"{op}: smooth", smooth)
    if smooth.shape != (cols,) or not bool(((smooth > 0) & smooth.isfinite()).all()):
        raise ValueError(f"{op}: smooth must be {cols} positive, finite numbers; it is {smooth}")
    return smooth.detach().to(device, torch.float32, copy=True)


def check_rounded(weight: Tensor, rounded: QTensor) -> None:
    """Refuses a float weight whose codes would give NaN."""
    if not all(bool(end.isfinite()) for end in (weight.amin(), weight.amax())):
        raise ValueError("its weight holds NaN or Inf")
    if rounded.scale.element_size() == 2 and bool(rounded.scale.isnan().any()):
        raise ValueError(
            "its weights are too large for 16-bit scales, and would become NaN; "
            "use a format with fp32 scales, or name it in skip"
        )


def check_quantized(weight: object, dimensions: tuple[str, ...]) -> None:
    """Of the first argument of ``from_quantized``."""
    if not isinstance(weight, QTensor):
        raise TypeError(f"from_quantized: weight is a {type(weight).__name__}; it must be a QTensor")
    if weight.ndim != len(dimensions):
        raise ValueError(
            f"from_quantized: weight has shape {tuple(weight.shape)}; it must be [{', '.join(dimensions)}]"
        )
