"""Cases for the norms and the gated activation that quantize their result."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from qkernels.testing.cases.formats import FORMATS
from qkernels.testing.cases.inputs import (
    DTYPES,
    Case,
    Inputs,
    Shape,
    given_parts,
    sample,
    unique,
)


@dataclasses.dataclass(frozen=True)
class FusedCase(Case):
    """Arguments of ``qk.{function}_quantize``. "shifted" values have a mean far from zero."""

    function: str
    format: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    scale: str | None = None
    residual: bool = False
    activation: str = "silu"
    eps: float = 1e-5

    def draw(self, generator: Generator) -> Inputs:
        def normal(shape: Shape) -> Tensor:
            return sample(shape, self.dtype, "normal", generator)

        format = FORMATS[self.format]
        x = sample(self.shape, self.dtype, self.values, generator)
        if self.values == "shifted":
            x = x + 300
        inputs: Inputs = {"format": format, **given_parts(self.scale, format, self.shape, generator)}
        if self.function == "glu":
            return {**inputs, "gate": x, "up": normal(self.shape), "activation": self.activation}
        inputs.update(x=x, weight=normal(self.shape[-1:]), eps=self.eps)
        inputs["residual"] = normal(self.shape) if self.residual else None
        if self.function == "layer_norm":
            inputs["bias"] = normal(self.shape[-1:])
        return inputs


def _fused() -> Iterator[FusedCase]:
    dtypes = itertools.cycle(DTYPES)
    shapes = itertools.cycle([(3, 256), (5, 67), (2, 3, 96), (4, 130)])
    for function in ("rms_norm", "layer_norm", "glu"):
        for name in FORMATS:
            yield FusedCase(function, name, next(shapes), next(dtypes))
        for name in ("int8", "fp8_tensor", "fp8_group", "mxfp4", "nvfp4", "int4_zp", "int8_rows_zp"):
            for shape in [(2, 1), (0, 32), (2, 0)]:
                yield FusedCase(function, name, shape, next(dtypes))
            for values in ("nan", "inf", "zeros", "shifted"):
                yield FusedCase(function, name, next(shapes), next(dtypes), values)
            for scale in ("number", "each"):
                yield FusedCase(function, name, next(shapes), next(dtypes), scale=scale)
            yield FusedCase(function, name, (3, 128), next(dtypes), offset=1)
            for dtype, activation in zip(DTYPES, ("relu", "gelu", "silu"), strict=True):
                more: Inputs = {"activation": activation} if function == "glu" else {"residual": True}
                yield FusedCase(function, name, next(shapes), dtype, **more)


def _norms_out_of_range() -> Iterator[FusedCase]:
    """Rows whose squares overflow fp32, or underflow it with no eps to hide that."""
    for function, dtype, shape in itertools.product(
        ("rms_norm", "layer_norm"), (torch.float32, torch.bfloat16), [(3, 256), (5, 67)]
    ):
        yield FusedCase(function, "int8", shape, dtype, "huge")
        yield FusedCase(function, "fp8_group", shape, dtype, "huge", residual=True)
        yield FusedCase(function, "int8", shape, dtype, "subnormal", eps=0.0)


def _large_fused() -> Iterator[FusedCase]:
    dtypes = itertools.cycle(DTYPES)
    for function in ("rms_norm", "layer_norm", "glu"):
        for name in ("int8", "fp8_tensor", "fp8_block", "mxfp8", "nvfp4", "int4_zp", "int8_rows_zp"):
            yield FusedCase(function, name, (2, 70_003), next(dtypes), residual=function != "glu")
            yield FusedCase(function, name, (150, 1024), next(dtypes))


FUSED, LARGE_FUSED = unique(itertools.chain(_fused(), _norms_out_of_range())), unique(_large_fused())
