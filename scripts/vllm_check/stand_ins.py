"""What replaces the parts of vLLM that need a GPU: the device, process groups, attention and the kernels.

The kernels multiply float inputs by weights decoded here, from the parameters that vLLM's loader filled.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import vllm.platforms
from torch import Tensor
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Hopper(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(9, 0)

    @classmethod
    def import_kernels(cls) -> None:
        """They are built for CUDA."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.compilation_config.custom_ops = ["none"]  # vLLM's own plain-torch norms and rotary.


def _fields(words: Tensor, bits: int) -> Tensor:
    """Unsigned fields, low first, along the last dimension."""
    shifts = torch.arange(0, 8 * words.element_size(), bits)
    return ((words[..., None].long() >> shifts) & (2**bits - 1)).flatten(-2)


def decode(codes: Tensor, scale: Tensor, bits: int | None = None, zero: Tensor | None = None) -> Tensor:
    """An ``[N, K]`` weight. Only codes in int32 words have ``bits`` and ``zero``."""
    if codes.dtype == torch.uint8:
        nibbles = _fields(codes, 4)
        values = E2M1[nibbles & 7] * (1 - 2 * (nibbles >> 3))
    else:
        values = codes.float() if bits is None else _fields(codes, bits).float()
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    rows, cols = values.shape

    def spread(blocks: Tensor) -> Tensor:
        blocks = blocks.reshape(-1, 1) if blocks.ndim < 2 else blocks
        down, across = (
            1 if n == size else size if n == 1 else 128
            for n, size in zip(blocks.shape, values.shape, strict=True)
        )
        if down == 1:
            across = cols // blocks.shape[1]
        return blocks.repeat_interleave(down, 0).repeat_interleave(across, 1)[:rows, :cols]

    if bits is not None:
        values = values - (2 ** (bits - 1) if zero is None else spread(_fields(zero.T, bits).T))
    return values * spread(scale)


class Kernel:
    """Any of the linear kernels. It keeps the parameters as the scheme hands them over."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.config = SimpleNamespace()

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer.scheme, "num_bits"):
            zero = getattr(layer, "weight_zero_point", None)
            self.weight = decode(layer.weight_packed, layer.weight_scale, layer.scheme.num_bits, zero)
            return
        codes = layer.weight.T if getattr(layer, "processed_weight_dims", None) == (0, 1) else layer.weight
        scale = layer.weight_scale
        if scale.ndim == 1 and len(scale) == len(layer.logical_widths):  # One for each fused layer.
            scale = scale.repeat_interleave(torch.tensor(layer.logical_widths))
        self.weight = decode(codes, scale) * getattr(layer, "weight_global_scale", 1)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, self.weight.to(x.dtype), bias)


def _expert_weight(layer: Any, name: str, expert: int) -> Tensor:
    def part(suffix: str) -> Any:
        tensor = getattr(layer, f"{name}_weight{suffix}", None)
        return None if tensor is None else tensor[expert]

    codes = part("") if part("_packed") is None else part("_packed")
    if part("_scale") is None:
        return codes
    scale = part("_scale")
    if scale.ndim == 1:  # The gate's and the up projection's.
        scale = scale.repeat_interleave(len(codes) // len(scale))
    weight = decode(codes, scale, getattr(layer.quant_method, "num_bits", None), part("_zero_point"))
    # Like vLLM, it takes the gate's tensor scale for the up projection too.
    return weight if part("_global_scale") is None else weight / part("_global_scale").flatten()[0]


def _mixture(self: Any, hidden_states: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
    layer, x = self.routed_experts, hidden_states
    logits = router_logits if self.gate is None else self.gate(x)[0]
    weights, chosen = logits.float().softmax(-1).topk(self.moe_config.experts_per_token)
    weights = weights / weights.sum(-1, keepdim=True) if layer.renormalize else weights
    out = torch.zeros_like(x) if self._shared_experts is None else self._shared_experts._layer(x)
    for expert in range(logits.shape[-1]):
        gate, up = (x @ _expert_weight(layer, "w13", expert).T).chunk(2, -1)
        y = (torch.nn.functional.silu(gate) * up) @ _expert_weight(layer, "w2", expert).T
        out = out + y * (weights * (chosen == expert)).sum(-1, keepdim=True)
    return out


def _attention_init(self: Any, num_heads: int, head_size: int, scale: float, *args: Any, **_: Any) -> None:
    torch.nn.Module.__init__(self)
    self.head_size, self.scale = head_size, scale


def _attention(self: Any, *qkv: Tensor, **_: Any) -> Tensor:
    q, k, v = (x.reshape(len(x), -1, self.head_size).transpose(0, 1) for x in qkv)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=self.scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


def _hadamard(x: Tensor, inplace: bool) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix) / 2**0.5
    return x @ matrix


def install() -> None:
    vllm.platforms.current_platform = Hopper()
    from vllm import _custom_ops
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.quantization import mxfp4
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors  # noqa: F401
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (  # noqa: F401
        compressed_tensors_moe_w4a4_mxfp4,
        compressed_tensors_moe_w4a4_nvfp4,
        compressed_tensors_moe_w8a8_fp8,
        compressed_tensors_moe_w8a8_int8,
        compressed_tensors_moe_w8a8_mxfp8,
        compressed_tensors_moe_wna16,
    )
    from vllm.model_executor.models import registry

    alone = MagicMock(world_size=1, rank=0, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    alone.device_group.size.return_value, alone.device_group.rank.return_value = 1, 0
    for group in ("_WORLD", "_TP", "_ETP", "_PP", "_DP", "_EP", "_PCP", "_DCP"):
        setattr(parallel_state, group, alone)
    registry._run_in_subprocess = lambda function: function()  # Another process would lack these stand-ins.
    torch.accelerator.empty_cache = lambda: None
    Attention.__init__, Attention.forward = _attention_init, _attention
    Attention.process_weights_after_loading = lambda *args: None
    MoERunner.forward = _mixture
    _custom_ops.hadacore_transform = _hadamard

    def backend(name: str) -> Any:
        marlin = compressed_tensors_moe_wna16.WNA16MoEBackend.MARLIN
        return lambda *args, **kwargs: (marlin if "wna16" in name else MagicMock(), MagicMock())

    modules = [
        module
        for name, module in sys.modules.items()
        if ".compressed_tensors." in name and name.startswith("vllm")
    ]
    for module in (*modules, mxfp4, unquantized_fused_moe_method):
        for name, value in list(vars(module).items()):
            if name.startswith("init_") and name.endswith("_linear_kernel"):
                setattr(module, name, Kernel)
            elif name == "choose_mp_linear_kernel":
                setattr(module, name, lambda config: Kernel)
            elif name.startswith("select_") and name.endswith("_moe_backend"):
                setattr(module, name, backend(name))
            elif name.endswith("MoEMethod") and isinstance(value, type):  # It repacks for a back end.
                value.process_weights_after_loading = lambda *args: None
