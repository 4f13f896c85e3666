"""The fused kernels beside torch's function followed by qkernels' own quantize."""

import itertools
from functools import partial

import torch
from torch.nn import functional as F

import qkernels as qk

from .race import Contender, Race, Races, Target, relative_error


def fused_race(
    function: str, format: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> Race:
    x, up = torch.randn(2, *shape, dtype=dtype, device=device)
    weight, bias = torch.randn(2, shape[1], dtype=dtype, device=device)
    arguments, unfused = {
        "rms_norm": ((weight,), lambda: F.rms_norm(x, shape[1:], weight, 1e-6)),
        "layer_norm": ((weight, bias), lambda: F.layer_norm(x, shape[1:], weight, bias)),
        "glu": ((up,), lambda: F.silu(x) * up),
    }[function]
    name = f"{function}_quantize"
    first_rows = (argument[:8] if argument is up else argument for argument in arguments)
    expected = getattr(qk.reference, name)(x[:8], *first_rows, format).dequantize()
    fused = getattr(qk, name)
    contenders = [
        Contender("unfused", lambda: lambda: qk.quantize(unfused(), format)),
        Contender(
            "fused",
            lambda: lambda: fused(x, *arguments, format),
            lambda q: relative_error(q.dequantize()[:8], expected),
            tolerance=2e-3,  # A few codes may be one off.
        ),
    ]
    return Race(contenders, [Target(f"{name} {shape}, against the unfused pair", "fused", ("unfused",), 2)])


def races(device: torch.device) -> Races:
    functions, shapes = ("rms_norm", "layer_norm", "glu"), ((512, 4096), (4096, 4096))
    return {
        f"{function}_quantize {format} {shape} {dtype}": partial(
            fused_race, function, format, shape, getattr(torch, dtype), device
        )
        for function, shape, format, dtype in itertools.product(
            functions, shapes, ("int8", "fp8"), ("float32", "bfloat16")
        )
    }
