"""Casts of a 4096 × 4096 tensor, beside a copy and the peers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import qkernels as qk

from .race import Call, Contender, Race, Races, Target, relative_error

SIZE = 4096
# Their scales need a pass of their own, or their codes a search.
TWO_COPIES = ("int8_tensor", "fp8_tensor", "fp8_block", "nvfp4", "nf4")
# With 16-bit scales or zero points: how many copies' time each may take.
GROUP_COPIES = dict.fromkeys(["int8_group", "int4_group", "int4_zp"], 1.5)
GROUP_COPIES |= dict.fromkeys(
    ["int8:1:-1:fp32:floor:zp", "int8:1:128:bf16:floor:zp", "e4m3:1:128:bf16:floor"], 1.5
)
GROUP_COPIES |= {
    f"int{bits}:{rest}": 2.5
    for bits in (2, 3, 5, 6, 7)
    for rest in ("1:32:fp16:floor", "1:128:fp16:floor:zp")
}
ROTATED = ("int8", "fp8", "int8_group", "int4_group", "int4_zp", "mxfp8", "mxfp4", "nvfp4")
ROTATION, ROTATED_COPIES = 32, 2.5
# Only these rows are checked, because the reference is slow. They hold the tensor's largest value.
CHECKED = 128
# A peer that multiplies by a reciprocal rounds a few near-ties the other way.
PEER_TOLERANCE = 2e-3


def random_matrix(device: torch.device) -> Tensor:
    x = torch.randn(SIZE, SIZE, device=device)
    x[0, 0] = 7.0
    return x


def checker(x: Tensor, format: str) -> Callable[[Tensor | qk.QTensor], float]:
    expected = qk.reference.fake_quantize(x[:CHECKED], format)
    return lambda y: relative_error((y.dequantize() if isinstance(y, qk.QTensor) else y)[:CHECKED], expected)


def ours(name: str, x: Tensor, format: str, function: Callable, **more: Tensor) -> Contender:
    return Contender(name, lambda: partial(function, x, format, **more), checker(x, format))


def against_copy(x: Tensor, format: str) -> Race:
    out = torch.empty_like(x)
    contenders, targets = [Contender("copy_", lambda: partial(out.copy_, x))], []
    copies = 2 if format in TWO_COPIES else GROUP_COPIES.get(format, 1.25)
    for label in ("fake_quantize(out=)", "quantize"):
        for dtype, suffix in (
            (torch.float32, ""),
            (torch.bfloat16, " from bf16"),
            (torch.float16, " from fp16"),
        ):
            y = x.to(dtype, copy=True)
            if label == "quantize":
                contenders.append(ours(label + suffix, y, format, qk.quantize))
            else:
                contenders.append(ours(label + suffix, y, format, qk.fake_quantize, out=torch.empty_like(y)))
            if suffix:
                targets.append(
                    Target(f"{label} from bf16 or fp16, against fp32", label + suffix, (label,), 1)
                )
        targets.append(
            Target(f"{label} within {copies} copies, against copy_", label, ("copy_",), 1 / copies)
        )
    return Race(contenders, targets)


def dequantize(x: Tensor) -> Race:
    contenders = [Contender("clone", lambda: x.clone)]
    for name in qk.FORMATS:
        contenders.append(
            Contender(name, lambda name=name: qk.quantize(x, name).dequantize, checker(x, name))
        )
    return Race(contenders, result_bytes=x.nbytes)


def rotated(x: Tensor, format: str) -> Race:
    x[0, :ROTATION] = 7.0  # The largest value after the rotation, too.
    expected = qk.reference.dequantize(qk.reference.quantize(x[:CHECKED], format, rotate=ROTATION))
    cast = Contender(
        "quantize",
        lambda: partial(qk.quantize, x, format, rotate=ROTATION),
        lambda q: relative_error(q.dequantize()[:CHECKED], expected),
    )
    work = f"quantize(rotate={ROTATION}) within {ROTATED_COPIES} copies, against copy_"
    return Race(
        [Contender("copy_", lambda: partial(torch.empty_like(x).copy_, x)), cast],
        [Target(work, "quantize", ("copy_",), 1 / ROTATED_COPIES)],
    )


# ---- Peers. Each finds its scales from the data, as qkernels does.


def row_amax(x: Tensor) -> Tensor:
    return x.abs().amax(1, keepdim=True)


def int8_formula(x: Tensor) -> Tensor:
    scale = row_amax(x) / 127
    return (x / scale).round().clamp(-128, 127) * scale


def fp8_formula(x: Tensor) -> Tensor:
    scale = row_amax(x) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def mx_formula(mantissa_bits: int, smallest_normal: float, largest: float, x: Tensor) -> Tensor:
    def binade(v: Tensor) -> Tensor:
        return ((v.view(torch.int32) >> 23 & 0xFF) << 23).view(torch.float32)

    blocks = x.view(-1, 32)
    scale = binade(row_amax(blocks)) / 2 ** (int(largest).bit_length() - 1)
    v = (blocks / scale).clamp(-largest, largest)
    step = binade(v).clamp(min=smallest_normal) / 2**mantissa_bits
    return ((v / step).round() * step * scale).view(x.shape)


def compiled(formula: Callable[[Tensor], Tensor], x: Tensor) -> Call:
    torch.compiler.reset()  # Its code is for one thread count.
    return partial(torch.compile(formula, dynamic=False), x)


def torch_int8(x: Tensor) -> Call:
    zeros = torch.zeros(len(x), dtype=torch.int32, device=x.device)
    return lambda: torch.fake_quantize_per_channel_affine(x, row_amax(x)[:, 0] / 127, zeros, 0, -128, 127)


def modelopt_int8(x: Tensor) -> Call:
    from modelopt.torch.quantization.tensor_quant import fake_tensor_quant

    return lambda: fake_tensor_quant(x, row_amax(x))


def modelopt_fp8(x: Tensor) -> Call:
    from modelopt.torch.quantization.tensor_quant import scaled_e4m3

    return lambda: scaled_e4m3(x, row_amax(x), None, 4, 3)


def torchao_mx(element: torch.dtype, x: Tensor) -> Call:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return lambda: MXTensor.to_mx(x, element, 32).dequantize(x.dtype)


def torchao_nvfp4(x: Tensor) -> Call:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    return lambda: NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max() / (448 * 6)).dequantize(x.dtype)


def bitsandbytes_nf4(x: Tensor) -> Call:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return lambda: dequantize_4bit(*quantize_4bit(x, blocksize=64, quant_type="nf4"))


PEERS: dict[str, dict[str, Callable[[Tensor], Call]]] = {
    "int8": {
        "torch.compile": partial(compiled, int8_formula),
        "torch": torch_int8,
        "ModelOpt": modelopt_int8,
    },
    "fp8": {
        "torch.compile": partial(compiled, fp8_formula),
        "torch": lambda x: partial(fp8_formula, x),
        "ModelOpt": modelopt_fp8,
    },
    "mxfp8": {
        "torch.compile": partial(compiled, partial(mx_formula, 3, 2**-6, 448)),
        "torchao": partial(torchao_mx, torch.float8_e4m3fn),
    },
    "mxfp4": {
        "torch.compile": partial(compiled, partial(mx_formula, 1, 1, 6)),
        "torchao": partial(torchao_mx, torch.float4_e2m1fn_x2),
    },
    "nvfp4": {"torchao": torchao_nvfp4},
    "nf4": {"bitsandbytes": bitsandbytes_nf4},
}


def against_peers(x: Tensor, format: str) -> Race:
    contenders = [Contender("clone", lambda: x.clone), ours("fake_quantize", x, format, qk.fake_quantize)]
    for name, make in PEERS.get(format, {}).items():
        contenders.append(Contender(name, partial(make, x), checker(x, format), PEER_TOLERANCE, is_peer=True))
    goals = {"clone": 1, "torch.compile": 1, "torchao": 10}
    targets = [
        Target(
            f"allocating fake_quantize, against {rival.name}",
            "fake_quantize",
            (rival.name,),
            goals[rival.name],
        )
        for rival in contenders
        if rival.name in goals
    ]
    return Race(contenders, targets, result_bytes=x.nbytes)


def adapters(x: Tensor) -> Race:
    """ModelOpt's interface on qkernels' kernels, beside the main one. tests/compat checks their answers."""
    ext, fp8, mx = (getattr(qk.compat.modelopt, name) for name in ("cuda_ext", "cuda_ext_fp8", "cuda_ext_mx"))
    amax, rows, blocks = x.abs().max(), row_amax(x), row_amax(x.view(-1, 64))
    calls = {
        "fake_tensor_quant": partial(ext.fake_tensor_quant, x, amax),
        "fake_tensor_quant_with_axis": partial(ext.fake_tensor_quant_with_axis, x, rows, 0),
        "fake_e4m3fy": partial(fp8.fake_e4m3fy, x, amax),
        "fused_amax_convert": partial(mx.fused_amax_convert, x, 32, mx.Types.E2M1, mx.Types.E8M0),
        "NF4_quantize": partial(ext.NF4_quantize, x, blocks, 64),
    }
    main = [
        ours("fake_quantize mxfp4", x, "mxfp4", qk.fake_quantize),
        ours("quantize nf4", x, "nf4", qk.quantize),
    ]
    return Race([*main, *(Contender(name, lambda call=call: call) for name, call in calls.items())])


def races(device: torch.device) -> Races:
    def on_matrix(build: Callable[..., Race], *arguments: str) -> Callable[[], Race]:
        return lambda: build(random_matrix(device), *arguments)

    has_groups = "int4_zp" in qk.FORMATS  # The other side of --against may be from before them.
    formats = [*qk.FORMATS, *(GROUP_COPIES if has_groups else ())]
    return {
        **{f"cast {name}": on_matrix(against_copy, name) for name in formats},
        **{f"rotated cast {name}": on_matrix(rotated, name) for name in ROTATED if has_groups},
        **{f"allocating cast {name}": on_matrix(against_peers, name) for name in qk.FORMATS},
        "dequantize": on_matrix(dequantize),
        "compat.modelopt": on_matrix(adapters),
    }
