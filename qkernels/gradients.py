"""Gradients of the operators. Quantizing is straight-through, and zero where a given scale saturated."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qkernels import ops
from qkernels.formats import ELEMENTS, SCALES, WHOLE_AXIS, Format
from qkernels.parts import matrix_shape

Arguments = tuple[Any, ...]
Gradients = tuple[Tensor | None, Tensor | None]


class Rule(NamedTuple):
    """How to differentiate an operator. Only its first argument, x, and a product's bias have gradients.

    Attributes:
        save: takes the operator's arguments, and gives what ``backward`` needs.
        backward: takes the output's gradient, whether x and the bias need theirs, and what was saved.
        bias: the position of the bias among the arguments, if there is one.
    """

    save: Callable[..., Arguments]
    backward: Callable[..., Gradients]
    bias: int | None = None


# torch.library.register_autograd does the same, but doubles a small call's time if an argument is a list.
class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: Arguments) -> Tensor:
        op, arguments, rule, rule_arguments = call
        tensors: list[Tensor] = []
        ctx.rule, ctx.constants = rule, []
        for value in rule.save(*rule_arguments):
            if isinstance(value, Tensor):
                tensors.append(value)
                value = Tensor
            elif isinstance(value, list):
                tensors += value
                value = [Tensor] * len(value)
            ctx.constants.append(value)
        ctx.save_for_backward(*tensors)
        return _below_autograd(op, arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors = iter(ctx.saved_tensors)
        saved = [
            [next(tensors) for _ in value]
            if isinstance(value, list)
            else next(tensors)
            if value is Tensor
            else value
            for value in ctx.constants
        ]
        return *ctx.rule.backward(grad, ctx.needs_input_grad[:2], *saved), None


def _below_autograd(op: ops.Operator, arguments: Arguments) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        result: Tensor = op(*arguments)
    return result


def register(op: Any, rule: Rule, adapt: Callable[..., Arguments] | None = None) -> None:
    """Gives ``op`` a gradient. ``adapt`` turns its arguments into those that the rule is written for."""
    if not isinstance(op, torch._ops.OpOverload):  # The kernels failed to load.
        return

    def kernel(*arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            adapted = arguments if adapt is None else adapt(*arguments)
            x, bias = adapted[0], None if rule.bias is None else adapted[rule.bias]
            x = x[0] if isinstance(x, list) else x
            return _Operator.apply(x, bias, (op, arguments, rule, adapted))
        return _below_autograd(op, arguments)

    ops.library.impl(op, kernel, "Autograd")


# amax / M * M can come out an ulp below amax, and the value that set a scale has not saturated it.
_SLACK = 1 + 2.0**-22


def _for_each_element(given: Tensor, format: Format, x: Tensor) -> Tensor:
    """A tensor with one entry, or one for each block, spread so that it broadcasts to ``x``."""
    if given.numel() == 1:
        return given.reshape(())
    rows, cols = matrix_shape(x.shape)
    given = given.reshape(format.scale_shape(rows, cols))
    for axis, (length, block) in enumerate(zip((rows, cols), format.block, strict=True)):
        if block not in (1, WHOLE_AXIS):
            given = given.index_select(axis, torch.arange(length, device=x.device) // block)
    return given.expand(rows, cols).reshape(x.shape)


def _largest_multiplier(scale: Tensor, format: Format) -> Tensor:
    """The most that a code is multiplied by under a given scale."""
    kind, storage = SCALES[format.scale]
    if kind == "power_of_two":
        return torch.exp2(
            scale.double() - (133 if ELEMENTS[format.element].kind == "integer" else 127)
        ).float()
    info = torch.finfo(storage)
    if kind == "two_level":
        return scale * info.max
    if storage is torch.float32:
        return scale
    # Rounded by arithmetic, because inductor drops a conversion to 16 bits and back.
    step = torch.exp2(scale.double().log2().floor()).clamp(min=info.smallest_normal) * info.eps
    return ((scale / step).round().clamp(min=1) * step).float()


def _saturated(x: Tensor, key: str, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """Where ``x`` lies outside what the format can hold under a given scale."""
    format = Format.from_key(key)
    element = ELEMENTS[format.element]
    scale = _for_each_element(_largest_multiplier(scale, format), format, x)
    zero = 0.0 if zero_point is None else _for_each_element(zero_point, format, x).float()
    lowest, highest = -element.max - (element.kind == "integer") - zero, element.max - zero
    if x.dtype is not torch.float32:  # opcheck rejects a conversion that returns its input.
        x = x.float()
    return (x > scale * (highest * _SLACK)) | (x < scale * (lowest * _SLACK))


def _save_fake_quantize(x: Tensor, key: str, scale: Tensor | None, zero_point: Tensor | None) -> Arguments:
    # The mask is a quarter the size of x, and a dynamic scale needs nothing at all.
    return (None if scale is None else _saturated(x, key, scale, zero_point),)


def _fake_quantize_backward(grad: Tensor, needed: Any, saturated: Tensor | None) -> Gradients:
    return grad if saturated is None else grad.masked_fill(saturated, 0), None


class ScaleGradient(torch.autograd.Function):
    """Zeros to add to ``fake_quantize``, which give its scale the gradient of learned step sizes (LSQ)."""

    @staticmethod
    def forward(ctx: Any, scale: Tensor, x: Tensor, key: str, zero_point: Tensor | None) -> Tensor:
        ctx.key = key
        # A copy, since inference may go on to overwrite x.
        ctx.save_for_backward(scale, x.to(torch.float32, copy=True), zero_point)
        return torch.full_like(x, -0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        scale, x, zero_point = ctx.saved_tensors
        format, given = Format.from_key(ctx.key), scale.detach()
        rounded = ops.fake_quantize_no_grad(x, ctx.key, given, zero_point)
        terms = grad * torch.where(_saturated(x, ctx.key, given, zero_point), rounded, rounded - x)
        if scale.numel() == 1:
            return terms.sum() / scale, None, None, None
        blocks = _for_each_element(torch.arange(scale.numel(), device=x.device), format, x)
        sums = given.new_zeros(scale.numel()).index_add(0, blocks.flatten(), terms.flatten())
        return sums.view_as(scale) / scale, None, None, None


def _before_activation(op: ops.Operator, arguments: Arguments, grad: Tensor) -> Tensor:
    """The gradient of a product's ``x @ w.T + bias``, which the fused kernel did not keep."""
    x, w, w_key, bias, activation, _, *rest = arguments
    if activation is None:
        return grad
    y = op(x, w, w_key, bias, None, torch.float32, *rest)
    if activation == "relu":
        return grad.masked_fill(y <= 0, 0)
    if activation == "silu":
        gate, slope = y.sigmoid(), y
    else:  # The tanh form of gelu is y * sigmoid(c * (y + 0.044715 y^3)).
        c = math.sqrt(8 / math.pi)
        y = y.clamp(-30, 30)  # The gate is 0 or 1 beyond, and the cube must not overflow.
        gate, slope = (c * (y + 0.044715 * y**3)).sigmoid(), c * (y + 3 * 0.044715 * y**3)
    return grad * gate * (1 + slope * (1 - gate))


def _bias_gradient(grad: Tensor, bias: Tensor) -> Tensor:
    return grad.reshape(matrix_shape(grad.shape)).sum(0, dtype=torch.float32).to(bias.dtype)


def _save_linear(x: Tensor, *rest: Any) -> Arguments:
    activation, x_scale = rest[3], rest[6]
    # Over a frozen weight the input is rarely needed again, and it is most of training's memory.
    return x.shape[-1], x.dtype, x if activation is not None or x_scale is not None else None, *rest


def _linear_backward(grad: Tensor, needed: Any, k: int, x_dtype: torch.dtype, *arguments: Any) -> Gradients:
    x, w, w_key, bias, _, _, x_key, x_scale, x_zero_point, smooth, rotate = arguments
    grad = _before_activation(ops.linear, arguments, grad)
    grad_x = None
    if needed[0]:
        grad_x = grad @ ops.dequantize(w, w_key, k, grad.dtype)
        if x_scale is not None:
            x = x if smooth is None else x / smooth
            x = x if rotate is None else ops.hadamard(x.float(), rotate)
            grad_x = grad_x.masked_fill(_saturated(x, x_key, x_scale, x_zero_point), 0)
        if rotate is not None:
            grad_x = ops.hadamard(grad_x.float(), rotate)
        if smooth is not None:
            grad_x = grad_x / smooth
        grad_x = grad_x.to(x_dtype)
    return grad_x, _bias_gradient(grad, bias) if needed[1] else None


def _quantized_mm_backward(grad: Tensor, needed: Any, *arguments: Any) -> Gradients:
    if not needed[1]:
        return None, None
    return None, _bias_gradient(_before_activation(ops.quantized_mm, arguments, grad), arguments[3])


def _save_grouped(x: list[Tensor], *rest: Any) -> Arguments:
    return x[0].dtype, x if rest[3] is not None else None, *rest


def _grouped_backward(grad: Tensor, needed: Any, x_dtype: torch.dtype, *arguments: Any) -> Gradients:
    _, w, w_key, bias, _, _, x_key, k, offsets = arguments
    grad = _before_activation(ops.grouped_linear, arguments, grad)
    grad_x = grad_bias = None
    if needed[0] and x_key is None:
        grad_x = grouped_matmul(grad, w, w_key, k, offsets, False).to(x_dtype)
    if needed[1]:
        rows = torch.arange(grad.shape[0], dtype=offsets.dtype, device=grad.device)
        # Rows past the last offset fall in one more group, which is dropped.
        groups = (rows[:, None] >= offsets).sum(1)
        sums = grad.new_zeros((bias.shape[0] + 1, bias.shape[1]), dtype=torch.float32)
        grad_bias = sums.index_add(0, groups, grad.float())[:-1].to(bias.dtype)
    return grad_x, grad_bias


def _grouped_matmul(x: Tensor, w: list[Tensor], key: str, k: int, offsets: Tensor, transpose: bool) -> Tensor:
    """Each group of rows times its matrix of ``w``, or its transpose, with one matrix dequantized at a time.

    It reads the offsets, which waits for a GPU. As an operator, it hides that from torch.compile.
    """
    experts, out = w[0].shape[0], _empty_grouped(x, w, key, k, offsets, transpose).zero_()
    parts = [part.unflatten(0, (experts, -1)) if part.dim() == 2 and part.numel() else part for part in w]
    ends = offsets.tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if start < end and w[0].numel() > 0:
            values = ops.dequantize([part[expert] if part.dim() else part for part in parts], key, k, x.dtype)
            out[start:end] = x[start:end] @ (values.T if transpose else values)
    return out


def _empty_grouped(x: Tensor, w: list[Tensor], key: str, k: int, offsets: Tensor, transpose: bool) -> Tensor:
    return x.new_empty(x.shape[0], w[0].shape[1] if transpose else k)


def _grouped_matmul_backward(grad: Tensor, needed: Any, *arguments: Any) -> Gradients:
    return grouped_matmul(grad, *arguments[:-1], not arguments[-1]), None


grouped_matmul = ops.python_operator(
    "_grouped_matmul(Tensor x, Tensor[] w, str format, SymInt k, Tensor offsets, bool transpose) -> Tensor",
    _grouped_matmul,
    _empty_grouped,
)

FAKE_QUANTIZE = Rule(_save_fake_quantize, _fake_quantize_backward)
LINEAR = Rule(_save_linear, _linear_backward, bias=3)
QUANTIZED_MM = Rule(lambda *arguments: arguments, _quantized_mm_backward, bias=3)

register(ops.fake_quantize, FAKE_QUANTIZE)
register(ops.linear, LINEAR)
register(ops.quantized_mm, QUANTIZED_MM)
register(ops.grouped_linear, Rule(_save_grouped, _grouped_backward, bias=3))
register(grouped_matmul, Rule(lambda x, *rest: rest, _grouped_matmul_backward))
# The matrix is symmetric.
register(ops.hadamard, Rule(lambda x, size: (size,), lambda grad, _, size: (ops.hadamard(grad, size), None)))
