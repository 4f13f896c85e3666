"""Cases for the ModelOpt and TensorRT-LLM kernels. The CUDA emulator runs them too."""

import dataclasses
import itertools
import math

import torch

from qkernels.testing.cases import DTYPES, VALUES, Case, sample
from qkernels.testing.checks import assert_between, assert_same_bits, unfused

from . import formulas


def draw_amax(count, generator, values):
    amax = 0.2 + 5 * torch.rand(count, generator=generator)
    if values != "normal":
        odd = torch.tensor([0, 2**-24, 2**-25, 1e-38, 3e38, math.inf, math.nan])[: count // 2]
        amax[: len(odd)] = odd
    return amax


@dataclasses.dataclass(frozen=True)
class FakeCase(Case):
    """`kind` is "e4m3" or a number of bits."""

    kind: str | int
    shape: tuple
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    axis: int | None = None
    unsigned: bool = False
    wide: bool = False

    def draw(self, generator):
        x = sample(self.shape, self.dtype, self.values, generator)
        amax = draw_amax(1 if self.axis is None else self.shape[self.axis], generator, self.values)
        if self.values == "ties":
            amax.fill_(448 if self.kind == "e4m3" else 2.0 ** (self.kind - 1 + self.unsigned) - 1)
        inputs = {"inputs": x.abs() if self.unsigned else x, "amax": amax}
        if self.axis is not None:
            inputs["axis"] = self.axis
        if self.kind != "e4m3":
            inputs.update(num_bits=self.kind, unsigned=self.unsigned, narrow_range=not self.wide)
        return inputs

    def expected(self):
        inputs = self.inputs()
        return (formulas.fake_e4m3 if self.kind == "e4m3" else formulas.fake_int)(
            inputs.pop("inputs"), **inputs
        )


@dataclasses.dataclass(frozen=True)
class NibbleCase(Case):
    """`kind` is "INT4" or "NF4". The scales are those that ModelOpt's callers compute."""

    kind: str
    blocks: int
    block: int
    dtype: torch.dtype = torch.float32
    values: str = "normal"

    def draw(self, generator):
        x = sample((self.blocks, self.block), self.dtype, self.values, generator)
        amax = x.abs().amax(-1, keepdim=True)
        scales = amax if self.kind == "NF4" else 7 / amax
        if self.values in ("ties", "inf"):
            scales = torch.ones_like(amax)
        return {"x": x, "scales": scales, "data": formulas.pack(x, scales, self.block, self.kind == "NF4")}

    def expected_values(self):
        inputs = self.inputs()
        return formulas.unpack(inputs["data"], inputs["scales"], self.block, self.kind == "NF4")


@dataclasses.dataclass(frozen=True)
class BlockCase(Case):
    """`overall` is the global amax: "tensor", "rows", a number or None."""

    type: str
    scale_type: str
    block: int
    shape: tuple
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    overall: str | float | None = None

    def draw(self, generator):
        x, overall = sample(self.shape, self.dtype, self.values, generator), self.overall
        if isinstance(overall, str):
            overall = x.abs().amax(-1) if overall == "rows" else x.abs().max()
        return {"inputs": x, "global_amax": None if overall is None else torch.as_tensor(overall)}

    def expected(self):
        x, overall = self.inputs().values()
        return formulas.block_cast(x, self.block, self.type, self.scale_type, overall)


@dataclasses.dataclass(frozen=True)
class RowCase(Case):
    """`function` is "per_token", "rms_norm" or "layer_norm"."""

    function: str
    shape: tuple
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    static: bool = False
    clamp: bool = False
    sums: bool = False

    def draw(self, generator):
        inputs = {"x": sample(self.shape, self.dtype, self.values, generator)}
        inputs["scale"] = torch.tensor([23.7]) if self.static else None
        inputs["clamp_val"] = (
            torch.tensor([0.3 if self.values == "ties" else -1.7, 2.3]) if self.clamp else None
        )
        if self.function != "per_token":
            inputs["weight"], inputs["bias"] = (
                sample(self.shape[-1:], self.dtype, "normal", generator) for _ in "wb"
            )
        return inputs

    def check(self, codes, scales, sums):
        """Bits without a norm. With one, the bits of some values within fp32's error of the exact ones."""
        inputs = self.inputs()
        low = high = inputs["x"]
        if self.function != "per_token":
            exact, slack = unfused(self.function, {**inputs, "eps": 1e-5})
            low, high = ((exact + sign * slack.nan_to_num(0, 0, 0)).to(self.dtype) for sign in (-1, 1))
        if self.clamp:
            low, high = (v.clamp(*inputs["clamp_val"].to(self.dtype)) for v in (low, high))
        assert (codes.dtype, codes.shape) == (torch.int8, self.shape)
        if self.function == "per_token":
            assert_same_bits(codes, formulas.per_token(low)[0], "codes")
            assert_same_bits(scales, formulas.per_token(low)[1], "scales")
        elif self.static:
            assert_between(
                codes.cpu(), *(formulas.q8(v.float() * inputs["scale"]) for v in (low, high)), "codes"
            )
        else:
            sizes = torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
            assert_between(scales.cpu(), *(formulas.per_token(v)[1] for v in sizes), "scales")
            ends = [v.double() / scales.cpu() for v in (low, high)]
            assert_between(codes.cpu(), formulas.q8(ends[0] - 1e-4), formulas.q8(ends[1] + 1e-4), "codes")
        if self.sums:
            slack = 2.0**-18 * high.double().abs().sum(-1, keepdim=True).nan_to_num(0, 0, 0)
            ends = [v.double().sum(-1, keepdim=True) for v in (low, high)]
            assert_between(sums.cpu(), ends[0] - slack, ends[1] + slack, "sums")


def fake_cases():
    dtypes = itertools.cycle(DTYPES)
    for kind in (8, 4, "e4m3"):
        for shape, axis in [
            ((5, 67), 0),
            ((5, 67), -1),
            ((3, 32), 1),
            ((4, 7, 3), 1),
            ((2, 6, 48), -2),
            ((9, 1), 0),
        ]:
            yield from (FakeCase(kind, shape, dtype, axis=axis) for dtype in DTYPES)
        for values in VALUES:
            yield FakeCase(kind, (333,), next(dtypes), values)
            yield FakeCase(kind, (15, 41), next(dtypes), values, axis=0)
        yield from (FakeCase(kind, (4, 64), dtype, offset=1) for dtype in DTYPES)
        yield FakeCase(kind, (7, 53, 101), next(dtypes), axis=1)
    for bits in (2, 3, 5, 7, 11, 16, 23, 24, 25, 31):
        for unsigned, wide in itertools.product([False, True], repeat=2):
            yield FakeCase(bits, (150,), unsigned=unsigned, wide=wide)
    yield FakeCase(1, (150,), unsigned=True)


def nibble_cases():
    dtypes = itertools.cycle(DTYPES)
    for kind in ("INT4", "NF4"):
        for blocks, block in [(1, 2), (21, 6), (9, 16), (3, 70), (4, 128), (2, 4096)]:
            yield from (NibbleCase(kind, blocks, block, dtype) for dtype in DTYPES)
        yield from (NibbleCase(kind, 12, 32, dtype, values) for values in VALUES[1:] for dtype in DTYPES)
        yield from (NibbleCase(kind, 3, 64, dtype, offset=1) for dtype in DTYPES)
        yield NibbleCase(kind, 1001, 42, next(dtypes))


def block_cases():
    dtypes, blocks = itertools.cycle(DTYPES), itertools.cycle([32, 16, 8, 32])
    shapes = itertools.cycle([(3, 576), (5, 67), (2, 3, 96), (1,), (7, 130)])
    for type in formulas.MAGNITUDES:
        for values in VALUES:
            yield BlockCase(type, "E8M0", next(blocks), next(shapes), next(dtypes), values)
        for scale_type in ("E4M3", "E5M2", "E3M0"):
            for overall in (None, "tensor"):
                yield BlockCase(type, scale_type, next(blocks), next(shapes), next(dtypes), overall=overall)
    for type in ("E2M1", "E4M3"):
        for values, overall in itertools.product(VALUES, (None, "tensor", "rows")):
            yield BlockCase(type, "E4M3", 16, (9, 41), next(dtypes), values, overall)
    for overall in (0.0, math.inf, math.nan, 1e-42, 0.01, 3e38):
        yield BlockCase("E2M1", "E4M3", 16, (4, 64), overall=overall)
    yield BlockCase("E2M1", "E8M0", 32, (4, 64), overall="tensor")
    for dtype, block in itertools.product(DTYPES, (8, 16, 32)):
        yield BlockCase("E2M1", "E4M3", block, (3, 608), dtype, overall="rows", offset=block // 16)
    yield BlockCase("E3M2", "E8M0", 32, (37, 1001), next(dtypes))


def row_cases():
    dtypes = itertools.cycle(DTYPES)
    for function in ("per_token", "rms_norm", "layer_norm"):
        options = function != "layer_norm"
        for static in [False] if function == "per_token" else [False, True]:
            for shape in [(2, 3, 256), (5, 67), (1,), (2, 4112)]:
                yield from (RowCase(function, shape, dtype, static=static, sums=options) for dtype in DTYPES)
            for values in VALUES if function == "per_token" else ("zeros", "ties", "nan"):
                yield RowCase(function, (6, 48), next(dtypes), values, static)
            for values in ("normal", "ties", "nan"):
                yield RowCase(function, (6, 45), next(dtypes), values, static, clamp=options, sums=options)
                yield RowCase(function, (6, 64), next(dtypes), values, static, clamp=options)
            yield RowCase(function, (3, 64), next(dtypes), static=static, offset=1)
            yield RowCase(function, (150, 260), next(dtypes), static=static)
        yield RowCase(function, (2, 70_000), torch.bfloat16)
    yield from (RowCase("per_token", (2, 32), dtype, "zeros") for dtype in DTYPES)
    yield RowCase("per_token", (3, 0), sums=True)


FAKE, NIBBLES, BLOCKS, ROWS = (
    list(dict.fromkeys(cases())) for cases in (fake_cases, nibble_cases, block_cases, row_cases)
)
