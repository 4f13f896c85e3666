"""``qk.fuse``: a decoder block as three operator calls, and a step of generation as one."""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict
from typing import TypeVar

import torch

from qkernels.fusion.block import FusedBlock
from qkernels.fusion.forward import FusedForward
from qkernels.fusion.plan import ARCHITECTURES, Unfusable, is_known
from qkernels.fusion.step import FusedStep

Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(model: Model) -> Model:
    """Speeds up a quantized Llama, Mistral, Qwen2 or Qwen3 on the CPU, in place, and changes nothing else.

    Each decoder block is tried on a few tokens, and fused if it gives what it gave before. One warning names
    those that stay as they are, and why. A fused block keeps its layers and reads their weights on every
    call. It runs its own ``forward`` whenever gradients are on, something inside it has a hook or an adapter,
    or it gets an argument that the kernels do not cover.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fuse: model is a {type(model).__name__}; it must be a torch.nn.Module")
    blocks = {name: module for name, module in model.named_modules() if is_known(module, "DecoderLayer")}
    if not blocks:
        known = ", ".join(ARCHITECTURES)
        warnings.warn(f"fuse: the model is unchanged, since it has no decoder block of {known}", stacklevel=2)
    left = defaultdict(list)
    for name, block in blocks.items():
        try:
            block.forward = FusedBlock(block)  # type: ignore[method-assign]
        except Unfusable as reason:
            left[str(reason)].append(name or "the model")
    if left:
        reasons = [
            f"{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}: {reason}"
            for reason, names in left.items()
        ]
        count = sum(map(len, left.values()))
        warnings.warn(
            f"fuse: {count} of {len(blocks)} blocks stay as they are. {'; '.join(reasons)}", stacklevel=2
        )
    for module in model.modules():
        if is_known(module, "Model"):
            with contextlib.suppress(Unfusable):  # Its blocks still run fused, one by one.
                module.forward = FusedStep(module)  # type: ignore[method-assign]
    return model


def unfuse(module: torch.nn.Module) -> None:
    """Gives a module its own ``forward`` back, if it is a fused one."""
    if isinstance(module.__dict__.get("forward"), FusedForward):
        del module.forward
