"""Matrix products beside fp32 and the peers. Shapes are (m, k, n). Every contender has its own weights."""

from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

import qkernels as qk

from . import ggml
from .race import Call, Contender, Race, Races, Target, relative_error

INT8_SHAPES = {(1, 4096, 4096): 3.5, (32, 768, 2304): 2, (32, 768, 3072): 2, (512, 4096, 4096): 1.6}
ONE_ROW_GOALS = {"fp8": 2.5, "mxfp8": 2.5, "int4": 3, "nf4": 3, "mxfp4": 3, "nvfp4": 3}
FP32_TOLERANCE = 1e-5
# Peers round the weights their own way, so they are judged against the unquantized product.
TOLERANCE_OF_BITS = {8: 0.03, 4: 0.2}
CHECKED_ROWS = 8


def first_rows_error(m: int, expected: Tensor, y: Tensor) -> float:
    return relative_error(torch.as_tensor(y).reshape(m, -1)[:CHECKED_ROWS], expected)


def error_against(x: Tensor, w: Tensor) -> partial[float]:
    return partial(first_rows_error, len(x), x[:CHECKED_ROWS].double() @ w.double().T)


def fp32(x: Tensor, w: Tensor) -> Contender:
    return Contender("fp32", lambda: partial(torch.mm, x.float(), w.float().T))


# ---- int8 × int8 over the full range, with all scales 1


def ours_int8(x: Tensor, w: Tensor) -> Call:
    a, b = (qk.QTensor(codes.clone(), torch.ones(len(codes), 1, device=x.device), "int8") for codes in (x, w))
    return partial(qk.linear, a, b)


def unsigned(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8) ^ 0x80


def onednn(x: Tensor, w: Tensor) -> Call:
    packed, a = torch.ops.onednn.qlinear_prepack(w, list(x.shape)), unsigned(x)
    ones, zeros = torch.ones(len(w)), torch.zeros(len(w), dtype=torch.int64)
    rest = (packed, ones, zeros, None, 1.0, 0, torch.float32, "none", [], "")
    return partial(torch.ops.onednn.qlinear_pointwise, a, 1.0, 128, *rest)


def onnxruntime_call(operator: str, a: Tensor, constants: dict[str, Any], **attributes: Any) -> Call:
    """One operator on `a` and constants. With attributes, it is one of onnxruntime's own."""
    import onnxruntime
    from onnx import helper, numpy_helper

    array, domain = a.numpy(), "com.microsoft" if attributes else ""
    graph = helper.make_graph(
        nodes=[helper.make_node(operator, ["a", *constants], ["y"], domain=domain, **attributes)],
        name="product",
        inputs=[helper.make_tensor_value_info("a", helper.np_dtype_to_tensor_dtype(array.dtype), a.shape)],
        outputs=[helper.make_empty_tensor_value_info("y")],
        initializer=[numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it slows whoever runs next.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(["y"], {"a": array})[0]


def onnxruntime_product(signed_weights: bool, x: Tensor, w: Tensor) -> Call:
    b = (w if signed_weights else unsigned(w)).T.contiguous().numpy()
    zeros = {"a_zero": numpy.uint8(128), "b_zero": b.dtype.type(0 if signed_weights else 128)}
    return onnxruntime_call("MatMulInteger", unsigned(x), {"b": b, **zeros})


INT8_PEERS = {
    "oneDNN u8s8": onednn,
    "torch._int_mm": lambda x, w: partial(torch._int_mm, x, w.clone().T),
    "onnxruntime u8u8": partial(onnxruntime_product, False),
    "onnxruntime u8s8": partial(onnxruntime_product, True),
}


def int8_race(shape: tuple[int, int, int], device: torch.device) -> Race:
    m, k, n = shape
    x, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=device) for rows in (m, n))
    error = error_against(x, w)
    contenders = [fp32(x, w), Contender("int8", partial(ours_int8, x, w), error, FP32_TOLERANCE)]
    for name, make in INT8_PEERS.items():
        contenders.append(Contender(name, partial(make, x, w), error, FP32_TOLERANCE, True, "onnx" in name))
    targets = [
        Target(f"int8 × int8 {shape}, against fp32", "int8", ("fp32",), INT8_SHAPES[shape]),
        Target(f"int8 × int8 {shape}, against the fastest exact peer", "int8", tuple(INT8_PEERS), 1),
    ]
    return Race(contenders, targets, repeats=10 if m == 32 else 1)


# ---- Quantized weights


def ours(name: str, x: Tensor | qk.QTensor, w: Tensor, format: str) -> Contender:
    q = qk.quantize(w, format)
    error = error_against(x.dequantize() if isinstance(x, qk.QTensor) else x, q.dequantize())
    return Contender(name, lambda: partial(qk.linear, x, q), error, FP32_TOLERANCE if w.is_cpu else 2**-7)


def torchao_int8(x: Tensor, w: Tensor) -> Call:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = torch.nn.Linear(*w.shape[::-1], bias=False, device=w.device)
    layer.weight.copy_(w)
    quantize_(layer, Int8WeightOnlyConfig())
    return partial(layer, x)


def bitsandbytes_nf4(x: Tensor, w: Tensor) -> Call:
    import bitsandbytes as bnb

    codes, state = bnb.functional.quantize_4bit(w, blocksize=64, quant_type="nf4")
    return partial(bnb.matmul_4bit, x, codes.T, state)


def scaled_mm(x: Tensor, w: Tensor) -> Call:
    a, b = qk.quantize(x, "fp8_tensor"), qk.quantize(w, "fp8_tensor")
    scales = a.scale.reshape(()), b.scale.reshape(())
    return partial(torch._scaled_mm, a.data, b.data.T, *scales, out_dtype=torch.float32)


WEIGHT_PEERS = {
    "torchao int8": (8, torchao_int8),
    "torch._scaled_mm fp8 × fp8": (4, scaled_mm),  # Both operands keep four significant bits.
    "bitsandbytes nf4": (4, bitsandbytes_nf4),
    "llama.cpp q8_0": (8, partial(ggml.product, "q8_0")),
    "llama.cpp q4_0": (4, partial(ggml.product, "q4_0")),
    "llama.cpp mxfp4": (4, partial(ggml.product, "mxfp4")),
}


def weights_race(m: int, device: torch.device) -> Race:
    x, w = torch.randn(m, 4096, device=device), torch.randn(4096, 4096, device=device)
    contenders = [fp32(x, w), *(ours(format, x, w, format) for format in qk.FORMATS)]
    contenders.append(ours("fp8 × fp8", qk.quantize(x, "fp8"), w, "fp8"))
    for name, (bits, make) in WEIGHT_PEERS.items():
        contenders.append(
            Contender(name, partial(make, x, w), error_against(x, w), TOLERANCE_OF_BITS[bits], True)
        )
    if m == 1:
        work = {2.5: "FP8 and MXFP8", 3: "INT4, NF4, MXFP4 and NVFP4"}
        targets = [
            Target(f"{work[goal]} weights, m = 1, against fp32", format, ("fp32",), goal)
            for format, goal in ONE_ROW_GOALS.items()
        ]
        targets += [
            Target("int4_zp and int4_group weights, m = 1, against int4", format, ("int4",), 1)
            for format in ("int4_zp", "int4_group")
        ]
    else:
        names = [contender.name for contender in contenders[1:] if not contender.is_peer]
        targets = [Target(f"any format, m = {m}, against fp32", name, ("fp32",), 0.9) for name in names]
    return Race(contenders, targets)


def races(device: torch.device) -> Races:
    return {
        **{f"int8 × int8 {shape}": partial(int8_race, shape, device) for shape in INT8_SHAPES},
        **{f"quantized weights {(m, 4096, 4096)}": partial(weights_race, m, device) for m in (1, 512)},
    }
