"""One call of each public function, between them reaching every operator.

``CALLS[name](device)`` is a function of one fp32 ``[m, 64]`` tensor, which it may change.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels.compat import modelopt, trtllm

ext, fp8, mx = modelopt.cuda_ext, modelopt.cuda_ext_fp8, modelopt.cuda_ext_mx
ops = torch.ops.qkernels
INT8, NVFP4 = qk.FORMATS["int8"].key, qk.FORMATS["nvfp4"].key
INT3_ZP = qk.Format("int3", (1, 16), "bf16", zero_point=True)


def ids_of(x):
    return (x[:, :2] > 0) * 5


def offsets_of(x):
    """For three experts. The second has no rows."""
    return (torch.arange(3, device=x.device) // 2 * (x.shape[0] - 1) + 1).int()


def attention(x, c):
    """Two heads over one, with a key for each row of x."""
    q, v = (x * c.trained[0]).view(1, -1, 2, 32).transpose(1, 2), x[None, None, :, :7]
    return qk.attention(
        q, qk.quantize(x.detach()[None, None, :, 32:], "int4_zp"), v, mask=x[:, 0], causal=True
    )


def released_linear(op, x, c):
    w = c.nvfp4
    return op(x, w.data, None, c.trained, "silu", NVFP4, w.scale, w.global_scale, INT8, c.one / 100, c.vector)


def released_mm(op, x, c):
    data, scale, empty = ops.quantize(x, INT8, None, None)
    w = c.nvfp4
    return op(data, w.data, None, c.trained, "relu", NVFP4, w.scale, w.global_scale, INT8, scale, empty, 64)


# The schemas of version 0.1, as stored programs call them.
RELEASED = {
    "quantize": lambda x, c: ops.quantize(x, INT8, c.one, c.vector),
    "dequantize": lambda x, c: ops.dequantize(*ops.quantize(x, NVFP4, None, None), NVFP4, 64, None),
    "fake_quantize": lambda x, c: ops.fake_quantize.default(x * c.trained[0], INT8, c.one / 100),
    "fake_quantize_no_grad": lambda x, c: ops.fake_quantize.no_grad(x, NVFP4, None),
    "fake_quantize_into": lambda x, c: (ops.fake_quantize_into(x * 2, INT8, None, x), x)[1],
    "rms_norm": lambda x, c: ops.rms_norm_quantize(x * 2, INT8, None, x, 1e-6, c.vector),
    "layer_norm": lambda x, c: ops.layer_norm_quantize(x, NVFP4, None, None, 1e-5, c.vector, c.vector),
    "glu": lambda x, c: ops.glu_quantize(x, INT8, c.one, x, "relu"),
    "linear": lambda x, c: released_linear(ops.linear.default, x, c),
    "linear_no_grad": lambda x, c: released_linear(ops.linear.no_grad, x, c),
    "quantized_mm": lambda x, c: released_mm(ops.quantized_mm.default, x, c),
    "quantized_mm_no_grad": lambda x, c: released_mm(ops.quantized_mm.no_grad, x, c),
}

FUNCTIONS = {
    **{f"released_{name}": function for name, function in RELEASED.items()},
    "quantize": lambda x, c: qk.quantize(x, "int8", smooth=c.vector),
    "quantize_packed": lambda x, c: qk.quantize(x[:, :35], "nvfp4"),
    "dequantize": lambda x, c: qk.quantize(x[:, :35], "mxfp6").dequantize(torch.bfloat16),
    "fake_quantize": lambda x, c: qk.fake_quantize(x.t(), "fp8_block"),
    "fake_quantize_static": lambda x, c: qk.fake_quantize(x * c.trained[0], "mxfp4", scale=0.25),
    "fake_quantize_in_place": lambda x, c: qk.fake_quantize(x, "nf4", out=x),
    "linear": lambda x, c: qk.linear(x, c.nvfp4, activation="relu", out_dtype=torch.float16),
    "linear_with_gradient": lambda x, c: qk.linear(x, c.nvfp4, c.trained, activation="relu"),
    "quantized_linear": lambda x, c: qk.functional.quantized_linear(
        x, c.int8, c.trained, "int8_tensor", scale=c.one / 100, smooth=c.vector
    ),
    "quantized_mm": lambda x, c: qk.linear(qk.quantize(x, "int8"), c.int8, out_dtype=torch.int32),
    "quantized_mm_with_gradient": lambda x, c: qk.linear(qk.quantize(x, "int4"), c.nvfp4, c.trained),
    "rms_norm": lambda x, c: qk.rms_norm_quantize(x * 2, c.vector, "int8", residual=x),
    "layer_norm": lambda x, c: qk.layer_norm_quantize(x, c.vector, c.vector, "mxfp4"),
    "glu": lambda x, c: qk.glu_quantize(x[:, :32], x[:, 32:], "int8_tensor", scale=0.5),
    "quantize_rotated": lambda x, c: qk.quantize(x, INT3_ZP, scale=0.5, zero_point=-1, rotate=32),
    "quantize_batched": lambda x, c: qk.quantize(
        x.view(-1, 2, 32), "nvfp4", scale=x[:, 0].abs(), batched=True
    ),
    "dequantize_batched": lambda x, c: qk.quantize(x.view(-1, 2, 32), "fp8_block", batched=True).dequantize(),
    "fake_quantize_zero_point": lambda x, c: qk.fake_quantize(
        x * c.trained[0], INT3_ZP, scale=0.3, zero_point=1
    ),
    "rms_norm_zero_point": lambda x, c: qk.rms_norm_quantize(
        x * 2, None, "int4_zp", residual=x, scale=0.3, zero_point=2
    ),
    "hadamard": lambda x, c: qk.hadamard(x.half(), 16),
    "hadamard_with_gradient": lambda x, c: qk.hadamard(x * c.trained[0], 64),
    "embedding": lambda x, c: qk.embedding(ids_of(x), c.int4_zp, out_dtype=torch.float16),
    "rotated_linear": lambda x, c: qk.functional.quantized_linear(
        x, c.int4_zp, c.trained, INT3_ZP, scale=0.3, zero_point=1, smooth=c.vector, rotate=16
    ),
    "grouped_linear": lambda x, c: qk.grouped_linear(qk.quantize(x, INT3_ZP), c.experts, offsets_of(x)),
    "grouped_linear_with_gradient": lambda x, c: qk.grouped_linear(
        x * c.trained[0], c.experts, offsets_of(x), c.trained.view(3, 2), activation="silu"
    ),
    "attention": lambda x, c: qk.attention(x[:, None], c.int8, c.nvfp4, mask=c.vector[:6] > 0.55),
    "attention_with_gradient": attention,
    "modelopt_fake_int": lambda x, c: ext.fake_tensor_quant_with_axis(x, c.vector, -1, 5),
    "modelopt_fake_int_in_place": lambda x, c: (ext.fake_tensor_quant_(x, c.one), x)[1],
    "modelopt_fake_e4m3": lambda x, c: fp8.fake_e4m3fy(x, c.one),
    "modelopt_pack": lambda x, c: ext.INT4_quantize(x, x[:, :2].abs(), 32),
    "modelopt_unpack": lambda x, c: ext.NF4_dequantize(ext.NF4_quantize(x, x[:, 0], 64), x[:, 0], 64),
    "modelopt_blocks": lambda x, c: mx.fused_amax_convert(x, 16, mx.Types.E2M1, mx.Types.E4M3, c.one),
    "trtllm_tensor": lambda x, c: trtllm.quantize_tensor(x, 20.0),
    "trtllm_per_token": lambda x, c: trtllm.quantize_per_token(x, c.vector[:2], sum_per_token=True),
    "trtllm_norm": lambda x, c: trtllm.smooth_quant_layer_norm(x, 64, c.vector, c.vector, c.one),
}

# These reach no other operator, but there is Python in them to be traced.
TRACED = {
    "codes": lambda x, c: qk.quantize(x[:, :35], INT3_ZP).codes(),
    "from_codes": lambda x, c: qk.QTensor.from_codes(
        x.clamp(-8, 7).to(torch.int8), x[:, :2].half(), "int4_group"
    ).dequantize(),
    "indexing": lambda x, c: (
        qk.quantize(x, "nvfp4")[-1],
        qk.quantize(x, "int4_zp")[::1],
        c.nvfp4[ids_of(x)],
    ),
    "one_expert": lambda x, c: qk.linear(x, c.experts[1]),
    "cat": lambda x, c: qk.cat([qk.quantize(x, "nvfp4", scale=c.one), qk.quantize(-x, "nvfp4", scale=1.0)]),
    "torch_linear": lambda x, c: F.linear(x, c.int4_zp, c.trained),
    "torch_matmul": lambda x, c: (x @ c.int8.T, torch.matmul(x, c.nvfp4.T)),
    "torch_embedding": lambda x, c: F.embedding(ids_of(x), c.nvfp4),
    "layer_weight": lambda x, c: F.linear(x, c.layer.weight),
}


def with_constants(function):
    def on(device):
        weight = torch.randn(6, 64, generator=torch.Generator().manual_seed(0)).to(device)
        constants = SimpleNamespace(
            one=torch.ones((), device=device),
            vector=torch.linspace(0.5, 2, 64, device=device),
            trained=torch.nn.Parameter(torch.linspace(1, 2, 6, device=device)),
            int8=qk.quantize(weight, "int8"),
            nvfp4=qk.quantize(weight, "nvfp4"),
            int4_zp=qk.quantize(weight, "int4_zp"),
            experts=qk.quantize(weight.view(3, 2, 64), "nvfp4", batched=True),
            layer=qk.nn.Linear.from_quantized(qk.quantize(weight, "int8"), None, "int8", rotate=16),
        )
        return lambda x: function(x, constants)

    return on


CALLS = {name: with_constants(function) for name, function in FUNCTIONS.items()}
TRACED_CALLS = {**CALLS, **{name: with_constants(function) for name, function in TRACED.items()}}


def record(name, x):
    """The qkernels operators that a call runs, each with a copy of its arguments."""
    function, seen = CALLS[name](x.device), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            if op.namespace == "qkernels":
                seen.append((op, args))
            return op(*args, **kwargs or {})

    with Recorder():
        function(x)
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), seen
    )
