"""Bad arguments are a TypeError or ValueError that names the value."""

import math

import numpy as np
import pytest
import torch
from torch import ones
from torch.utils._pytree import tree_map_only

import qkernels as qk
from qkernels import Format, QTensor

X = ones(4, 64)
W = qk.reference.quantize(ones(3, 64), "int8")
CODES = ones(4, 64, dtype=torch.int8)
BYTES = ones(4, 32, dtype=torch.uint8)
META = ones(64, device="meta")
ZP = qk.reference.quantize(X, "int4_zp")
EXPERTS = qk.reference.quantize(ones(2, 3, 64), "int8_tensor", batched=True)
IDS, OFFSETS = torch.tensor([0, 2]), torch.tensor([1, 4], dtype=torch.int32)
quantized_linear = qk.functional.quantized_linear

TYPE_ERRORS = [
    (lambda: qk.quantize(X.double(), "int8"), "quantize: x is torch.float64"),
    (lambda: qk.quantize(CODES, "int8"), "x is torch.int8"),
    (lambda: qk.quantize([1.0], "int8"), "x is a list"),
    (lambda: qk.quantize(X, torch.int8), "format is torch.int8"),
    (lambda: qk.quantize(X, "int8", scale="1"), "scale is a str"),
    (lambda: qk.quantize(X, "int8", scale=CODES[0, 0]), "scale is torch.int8"),
    (lambda: qk.quantize(X, "mxfp4", scale=ones(1)), "scale is torch.float32.*uint8"),
    (lambda: qk.quantize(X, "int8", smooth=2.0), "smooth is a float"),
    (lambda: qk.fake_quantize(X.double(), "int8"), "fake_quantize: x is torch.float64"),
    (lambda: qk.linear(X, X), "w is a Tensor"),
    (lambda: qk.linear(X.double(), W), "x is torch.float64"),
    (lambda: qk.linear(X, W, CODES[0, :3]), "bias is torch.int8"),
    (lambda: qk.linear(X, W, activation=torch.relu), "activation is"),
    (lambda: qk.linear(X, W, out_dtype=torch.float64), "out_dtype is torch.float64"),
    (lambda: qk.linear(X, W, out_dtype=torch.int32), "int32"),
    (lambda: qk.rms_norm_quantize(X, ones(64).double(), "int8"), "weight is torch.float64"),
    (lambda: QTensor(BYTES, ones(4, 1), "int8"), "data is torch.uint8"),
    (lambda: QTensor(BYTES, ones(4, 2), "mxfp4"), "scale is torch.float32"),
    (lambda: W.dequantize(torch.int32), "dtype is torch.int32"),
    (lambda: W.dequantize("float16"), "dtype is 'float16'"),
    (lambda: qk.rms_norm_quantize(X, None, "int8", eps=None), "eps is None"),
    (lambda: qk.quantize(torch.nested.as_nested_tensor([X, X[:2]]), "int8"), "nested on cpu"),
    (lambda: qk.nn.Linear(64, 3)(X.numpy()), "x is a ndarray"),
    (lambda: W.to(torch.float16), "torch.float16"),
    (lambda: qk.quantize(X, "int4_zp", scale=1, zero_point=1.0), "zero_point is a float"),
    (lambda: qk.quantize(X, "int4_zp", scale=1, zero_point=IDS[0]), "zero_point is torch.int64"),
    (lambda: qk.quantize(X, "int8", rotate=True), "rotate is True"),
    (lambda: qk.quantize(X, "int8", batched="yes"), "batched is 'yes'"),
    (lambda: qk.hadamard(X, 4.0), "size is 4.0"),
    (lambda: qk.hadamard(X.double(), 4), "hadamard: x is torch.float64"),
    (lambda: qk.embedding(IDS, X), "embedding: w is a Tensor"),
    (lambda: qk.embedding([0], W), "ids is a list"),
    (lambda: qk.embedding(IDS.float(), W), "ids is torch.float32"),
    (lambda: qk.embedding(IDS, W, out_dtype=torch.int32), "embedding: out_dtype is torch.int32"),
    (lambda: qk.grouped_linear(X, X, OFFSETS), "grouped_linear: w is a Tensor"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS.long()), "offsets is torch.int64"),
    (lambda: qk.grouped_linear(X, EXPERTS, [1, 4]), "offsets is a list"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS, out_dtype=torch.int32), "out_dtype is torch.int32"),
    (lambda: qk.cat([W, X]), "'QTensor', 'Tensor'"),
    (lambda: qk.cat(W), "list of QTensors"),
    (lambda: QTensor(ZP.data, ZP.scale, "int4_zp", zero_point=ZP.scale), "zero_point is torch.float16"),
    (lambda: QTensor.from_codes(BYTES, ones(4, 1), "int4"), "codes is torch.uint8.*torch.int8"),
    (lambda: QTensor.from_codes(CODES, ones(4, 1), "nf4"), "codes is torch.int8.*torch.uint8"),
]

VALUE_ERRORS = [
    (lambda: Format("e4m3", zero_point=True), "zero point needs an integer element, not e4m3"),
    (lambda: Format("int8", scale="e8m0", zero_point=True), "zero point needs .* not e8m0"),
    (lambda: qk.quantize(X, "fp8", scale=1, zero_point=0), "zero_point is given, but fp8 has none"),
    (lambda: qk.quantize(X, "int4_zp", scale=1), "scale is given without a zero_point"),
    (lambda: qk.fake_quantize(X, "int4_zp", zero_point=0), "zero_point is given without a scale"),
    (lambda: qk.glu_quantize(X, X, "int4_zp", scale=1), "glu_quantize: a scale is given without"),
    (lambda: qk.layer_norm_quantize(X, None, None, "int4_zp", zero_point=0), "layer_norm_quantize: a zero"),
    (lambda: qk.quantize(X, "int4_zp", scale=1, zero_point=8), "zero_point is 8.*-8 to 7"),
    (lambda: qk.quantize(X, "int4_zp", scale=1, zero_point=CODES[0]), r"zero_point has shape \(64,\)"),
    (lambda: qk.quantize(X, "int8", rotate=128), "rotate is 128; it must divide the 64 columns"),
    (lambda: qk.quantize(X, "int8", rotate=0), "rotate is 0.*power of two"),
    (lambda: qk.hadamard(ones(512), 512), "size is 512.*256"),
    (lambda: qk.hadamard(X, 2**64), "size is 18446744073709551616"),
    (lambda: quantized_linear(X, W, None, None, rotate=3), "linear: rotate is 3"),
    (lambda: quantized_linear(X, W, None, None, zero_point=0), "zero_point is given, but no input_format"),
    (lambda: qk.quantize(X, "int8", batched=True), r"\(4, 64\); a batched tensor is"),
    (lambda: qk.quantize(ones(2, 3, 8), "int8", scale=ones(3, 2), batched=True), r"\(2, 3, 1\)"),
    (lambda: qk.quantize(ones(2, 3, 8), "nvfp4", scale=ones(3), batched=True), "one for each matrix"),
    (lambda: qk.linear(X, EXPERTS), r"w \(2, 3, 64\)"),
    (lambda: qk.linear(EXPERTS, W), "x is batched"),
    (
        lambda: qk.linear(qk.quantize(X, Format("int8", zero_point=True)), W, out_dtype=torch.int32),
        "no zero points",
    ),
    (lambda: qk.embedding(IDS, EXPERTS), r"embedding: w has shape \(2, 3, 64\)"),
    (lambda: qk.embedding(IDS.to("meta"), W), "embedding: tensors are on cpu and meta"),
    (lambda: torch.nn.functional.embedding(IDS, W, padding_idx=3), "padding_idx is 3"),
    (lambda: qk.grouped_linear(X, W, OFFSETS), r"w \(3, 64\).*batched"),
    (lambda: qk.grouped_linear(X[None], EXPERTS, OFFSETS), r"x has shape \(1, 4, 64\)"),
    (lambda: qk.grouped_linear(X[:, :8], EXPERTS, OFFSETS), "x has 8 columns but w has 64"),
    (lambda: qk.grouped_linear(X, qk.quantize(ones(2, 3, 64), "nvfp4"), OFFSETS), "batched=True"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS[:1]), r"offsets has shape \(1,\).*\(2,\)"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS - 2), r"offsets\[0\] is -1"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS + 1), r"offsets\[1\] is 5.*to 4"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS.flip(0)), r"offsets\[1\] is 1.*from 4"),
    (lambda: qk.grouped_linear(X, EXPERTS, OFFSETS, ones(3)), r"bias has shape \(3,\).*\(2, 3\)"),
    (lambda: QTensor(ZP.data, ZP.scale, "int4_zp"), "needs a zero_point"),
    (lambda: QTensor(CODES, ones(4, 1), "int8", zero_point=ZP.zero_point), "has no zero_point"),
    (lambda: QTensor(ZP.data, ZP.scale, "int4_zp", zero_point=CODES), r"zero_point has shape \(4, 64\)"),
    (lambda: QTensor(CODES, ones(4, 1), "int8", batched=True), "a batched tensor is"),
    (lambda: QTensor(EXPERTS.data, ones(3, 2), "int8", batched=True), r"scale has shape \(3, 2\)"),
    (lambda: QTensor.from_codes(CODES * 8, ones(4, 1), "int4"), "from 8 to 8.*-8 to 7"),
    (lambda: QTensor.from_codes(CODES * -3, ones(4, 1), Format("int2")), "from -3 to -3.*-2 to 1"),
    (lambda: QTensor.from_codes(BYTES * 16, ones(4, 1), "nf4"), "from 16 to 16.*0 to 15"),
    (lambda: setattr(W, "zero_point", ZP.zero_point), "int8 has no zero_point"),
    (lambda: qk.fake_quantize(X, "int8", out=X.half()), "out .*float16"),
    (lambda: qk.linear(qk.quantize(X, "fp8"), W, out_dtype=torch.int32), "int32"),
    (lambda: qk.rms_norm_quantize(X, ones(64), "int8", residual=X.half()), "residual .*float16"),
    (lambda: qk.glu_quantize(X, X.half(), "int8"), "up .*float16"),
    (lambda: Format("int9"), "'int9'.*int8"),
    (lambda: Format("int8", (0, 32)), r"\(0, 32\)"),
    (lambda: Format("int8", (1, -2)), r"\(1, -2\)"),
    (lambda: Format("int8", 32), "block is 32"),
    (lambda: Format("int8", (1, 2**64)), "block is"),
    (lambda: Format("int8", scale="fp64"), "'fp64'"),
    (lambda: Format("int4", (1, 32), "e8m0"), "e8m0.*int4"),
    (lambda: Format("nf4", (1, 32), "e8m0"), "e8m0.*nf4"),
    (lambda: Format("int8", (1, 32), "e8m0", "even"), "even.*int8"),
    (lambda: Format("e2m1", (1, 32), "e8m0", "round"), "'round'"),
    (lambda: qk.quantize(X, "fp4"), "'fp4'.*mxfp4"),
    (lambda: qk.quantize(X, "int8", scale=ones(3)), r"scale .*3.*4"),
    (lambda: qk.quantize(X[:, :4], "int8", scale=ones(1, 4)), r"quantize: scale has shape \(1, 4\)"),
    (lambda: qk.quantize(X, "nvfp4", scale=ones(4, 4)), "scale"),
    (lambda: qk.quantize(X, "mxfp4", scale=BYTES[:2, :4]), r"scale .*2, 4"),
    (lambda: qk.quantize(X, "int8", scale=0), "scale is 0"),
    (lambda: qk.quantize(X, "int8", scale=np.float16(0)), "scale is 0.0"),
    (lambda: qk.quantize(X, "int8", scale=np.float16("inf")), "scale is inf;"),
    (lambda: qk.quantize(X, "int8", scale=-1.0), "scale is -1.0"),
    (lambda: qk.quantize(X, "int8", scale=math.inf), "scale is inf"),
    (lambda: qk.quantize(X, "int8", scale=1e-60), "scale is 1e-60"),
    (lambda: qk.fake_quantize(X, "nvfp4", scale=math.nan), "scale is nan"),
    (lambda: qk.quantize(X, "mxfp4", scale=3), "scale is 3.*power of two"),
    (lambda: qk.quantize(X, "int8", smooth=ones(63)), "smooth .*63.*64"),
    (lambda: qk.quantize(X, "int8", smooth=META), "cpu.*meta"),
    (lambda: qk.fake_quantize(X, "int8", out=ones(4, 63)), "out .*63"),
    (lambda: qk.fake_quantize(X, "int8", out=ones(64).expand(4, 64)), "out"),
    (lambda: qk.fake_quantize(ones(4, 64, requires_grad=True), "int8", out=ones(4, 64)), "gradient"),
    (lambda: qk.linear(ones(4, 100), W), "x has 100 columns but w has 64"),
    (lambda: qk.linear(ones(1, 4), qk.quantize(ones(2, 3), "int4")), "x has 4 columns but w has 3"),
    (lambda: qk.linear(X, qk.quantize(ones(2, 3, 64), "int8")), r"\(2, 3, 64\)"),
    (lambda: qk.linear(X, W, ones(4)), "bias .*4.*3"),
    (lambda: qk.linear(X, W, activation="tanh"), "tanh.*relu"),
    (lambda: qk.linear(X, W.to("meta")), "cpu.*meta"),
    (lambda: qk.rms_norm_quantize(X, ones(63), "int8"), "weight .*63.*64"),
    (lambda: qk.rms_norm_quantize(X, ones(64), "int8", eps=-1.0), "eps is -1"),
    (lambda: qk.rms_norm_quantize(X, ones(64), "int8", residual=ones(64)), "residual .*64"),
    (lambda: qk.layer_norm_quantize(X, ones(64), ones(65), "int8"), "bias .*65.*64"),
    (lambda: qk.glu_quantize(X, ones(4, 32), "int8"), "up .*32"),
    (lambda: qk.glu_quantize(X, X, "int8", activation="tanh"), "tanh"),
    (lambda: QTensor(CODES, ones(3, 1), "int8"), r"scale has shape \(3, 1\).*\(4, 1\)"),
    (lambda: QTensor(CODES[:, :4], ones(1, 4), "int8"), r"scale has shape \(1, 4\).*\(4, 1\)"),
    (lambda: qk.nn.Linear(-1, 3), "-1 and 3"),
    (lambda: qk.quantize_model(torch.nn.Sequential(), "int8", smooth=np.ones(2)), "smooth is array"),
    (lambda: QTensor(BYTES, ones(4, 1), "int4", shape=(4, 66)), r"data has shape \(4, 32\)"),
    (lambda: QTensor(BYTES, ones(4, 4).to(torch.float8_e4m3fn), "nvfp4"), "global_scale"),
    (lambda: QTensor(CODES, ones(4, 1), "int8", global_scale=ones(())), "global_scale"),
    (lambda: QTensor(CODES, ones(4, 1, device="meta"), "int8"), "cpu.*meta"),
]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("call", "message"), TYPE_ERRORS, ids=[row[1] for row in TYPE_ERRORS])
def test_type_errors(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(("call", "message"), VALUE_ERRORS, ids=[row[1] for row in VALUE_ERRORS])
def test_value_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("id", [-1, 3])
def test_an_id_outside_the_table_is_an_index_error(id, dtype):
    with pytest.raises(IndexError, match=f"an id is {id}, but w has 3 rows"):
        qk.embedding(torch.tensor([[0, id]], dtype=dtype), W)


ops, INT8, INT4_ZP = torch.ops.qkernels, W.format.key, ZP.format.key
NO_OPTIONS = [None] * 8

# Calls that the functions above would have stopped or could not make.
OPERATOR_ERRORS = [
    (ops.dequantize_v2.default, (ZP.parts[:2], INT4_ZP, 64, None), "q.zero_point is missing"),
    (ops.dequantize_v2.default, (W.parts[:1], INT8, 64, None), "q.scale is missing"),
    (ops.dequantize_v2.default, ((*W.parts, W.scale), INT8, 64, None), "q has 3 parts.*scale"),
    (
        ops.dequantize_v2.default,
        ((*ZP.parts[:2], ZP.scale), INT4_ZP, 64, None),
        "q.zero_point is torch.float16",
    ),
    (
        ops.dequantize_v2.default,
        ((*ZP.parts[:2], CODES), INT4_ZP, 64, None),
        r"q.zero_point has shape \(4, 64\)",
    ),
    (ops.dequantize_v2.default, (W.parts, INT8, 64, torch.int8), "torch.int8"),
    (ops.linear_v2.default, (X, ZP.parts[:2], INT4_ZP, *NO_OPTIONS), "w.zero_point is missing"),
    (ops.linear_v2.default, (X, EXPERTS.parts, EXPERTS.format.key, *NO_OPTIONS), r"\(2, 3, 64\)"),
    (
        ops.linear_v2.default,
        (X, W.parts, INT8, *NO_OPTIONS[:-4], X[0, 0], None, None, None),
        "need an x_format",
    ),
    (ops.linear_v2.default, (X, W.parts, INT8, X, *NO_OPTIONS[1:]), "bias has shape"),
    (
        ops.quantized_mm_v2.default,
        (EXPERTS.parts, W.parts, INT8, None, None, None, EXPERTS.format.key, 64),
        "x is batched",
    ),
    (
        ops.quantize_v2.default,
        (X, "e4m3:1:-1:fp32:floor:zp", None, None, None, None, False),
        "zero point.*integer",
    ),
    (ops.quantize_v2.default, (X, INT8, X[0, 0], CODES[0, 0], None, None, False), "the format has none"),
    (ops.quantize_v2.default, (X, INT4_ZP, X[0, 0], None, None, None, False), "needs both"),
    (
        ops.quantize_v2.default,
        (X, INT4_ZP, X[0, 0], X[0, 0], None, None, False),
        "zero_point is torch.float32",
    ),
    (ops.quantize_v2.default, (X, INT8, X[0], None, None, None, False), r"scale has shape \(64,\)"),
    (ops.quantize_v2.default, (X, INT8, None, None, None, 128, False), "rotate is 128"),
    (ops.quantize_v2.default, (X, INT8, None, None, None, None, True), "a batched tensor is"),
    (ops.hadamard.default, (X, 6), "size is 6"),
    (ops.embedding.default, (X, W.parts, INT8, 64, None), "ids is torch.float32"),
    (ops.embedding.default, (IDS, EXPERTS.parts, EXPERTS.format.key, 64, None), r"\[N, K\]"),
    *(
        (
            ops.grouped_linear.default,
            (x, w.parts, w.format.key, None, None, dtype, None, 64, offsets),
            message,
        )
        for x, w, dtype, offsets, message in [
            ([X], W, None, OFFSETS, r"\[E, N, K\]"),
            ([X], qk.reference.quantize(ones(2, 3, 64), "nvfp4"), None, OFFSETS, "batched=True"),
            ([X, X], EXPERTS, None, OFFSETS, "x has 2 parts, but no x_format"),
            ([X[:, :8]], EXPERTS, None, OFFSETS, r"x has shape \(4, 8\)"),
            ([X], EXPERTS, torch.int32, OFFSETS, "torch.int32"),
            ([X], EXPERTS, None, IDS, "offsets is torch.int64"),
        ]
    ),
    *(
        (op, arguments, "zero_point, which this operator cannot carry")
        for op, arguments in [
            (ops.quantize.default, (X, INT4_ZP, None, None)),
            (ops.dequantize.default, (*ZP.parts, INT4_ZP, 64, None)),
            (ops.rms_norm_quantize.default, (X, INT4_ZP, None, None, 0.1, None)),
            (ops.layer_norm_quantize.default, (X, INT4_ZP, None, None, 0.1, None, None)),
            (ops.glu_quantize.default, (X, INT4_ZP, None, X, "relu")),
            (ops.linear.default, (X, ZP.data, None, None, None, INT4_ZP, ZP.scale, *NO_OPTIONS[:4])),
            (
                ops.quantized_mm.default,
                (ZP.data, W.data, None, None, None, INT8, W.scale, None, INT4_ZP, ZP.scale, None, 64),
            ),
        ]
    ),
]


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("op", "arguments", "message"), OPERATOR_ERRORS, ids=[f"{row[0]} {row[2]}" for row in OPERATOR_ERRORS]
)
def test_operators_and_their_fake_kernels_check_for_themselves(op, arguments, message, place):
    with pytest.raises(ValueError, match=message):
        op(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(place), arguments))


def test_a_fake_kernel_refuses_none_for_a_tensor():
    with pytest.raises(ValueError, match="ids is or holds None"):
        ops.embedding(None, W.to("meta").parts, INT8, 64, None)


def test_a_refused_call_writes_nothing():
    target = torch.zeros(4, 64)
    with pytest.raises(ValueError, match="scale"):
        qk.layer_norm_quantize(X, ones(64), None, "int8", residual=target, scale=ones(3))
    with pytest.raises(ValueError, match="scale"):
        qk.fake_quantize(X, "int8", scale=ones(3), out=target)
    assert not target.any()


def test_too_large_a_result_is_torchs_own_out_of_memory_error():
    with pytest.raises(torch.OutOfMemoryError):
        qk.quantize(ones(1).expand(2**22, 2**22), "int8")


def test_a_size_past_the_limit_is_refused_before_allocating():
    with pytest.raises(ValueError, match=r"limit is 2\^44"):
        qk.quantize(ones(1).expand(2**30, 2**30), "int8")
