"""The adapters take bare tensors. A QTensor, whose other parts they would lose, is refused by name."""

import pytest
import torch

import qkernels as qk
from qkernels.compat import modelopt, paddle, trtllm

CODES, ONE = torch.zeros(2, 32, dtype=torch.int8), torch.ones(1)
CALLS = {
    "gemm input": lambda q: trtllm.smooth_quant_gemm(q, CODES, ONE, ONE, False, False, "float32"),
    "gemm weights": lambda q: trtllm.smooth_quant_gemm(CODES, q, ONE, ONE, False, False, "float32"),
    "quantize_tensor": lambda q: trtllm.quantize_tensor(q, 1.0),
    "quantize_per_token": trtllm.quantize_per_token,
    "rms_norm": lambda q: trtllm.smooth_quant_rms_norm(q, 32, scale=1.0),
    "fp8 gemm": lambda q: paddle.fp8_fp8_half_gemm_fused(
        CODES.view(torch.float8_e4m3fn), q, transpose_y=True
    ),
    "fake_tensor_quant": lambda q: modelopt.cuda_ext.fake_tensor_quant(q, ONE),
    "fake_e4m3fy": lambda q: modelopt.cuda_ext_fp8.fake_e4m3fy(q, ONE),
    "INT4_dequantize": lambda q: modelopt.cuda_ext.INT4_dequantize(q, ONE, 64),
    "NF4_dequantize": lambda q: modelopt.cuda_ext.NF4_dequantize(q, ONE, 64),
}


@pytest.mark.parametrize("format", ["int4_zp", "int8:1:-1:fp32:floor:zp", "e4m3:-1:-1:bf16:floor"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_qtensor_is_refused(call, format):
    with pytest.raises(TypeError, match="is a QTensor"):
        call(qk.quantize(torch.ones(2, 32), format))
