"""Bad arguments are a TypeError or ValueError that names the value."""

import math

import numpy as np
import pytest
import torch
from torch import ones

import qkernels as qk
from qkernels import Format, QTensor

X = ones(4, 64)
W = qk.reference.quantize(ones(3, 64), "int8")
CODES = ones(4, 64, dtype=torch.int8)
BYTES = ones(4, 32, dtype=torch.uint8)
META = ones(64, device="meta")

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
]

VALUE_ERRORS = [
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
