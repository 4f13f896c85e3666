"""What a release is recorded on. Fixtures were made from these, so they may be added to but never changed."""

import hashlib
import math

import torch
from torch import nn

import qkernels as qk

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WIDTH = 70
# Beside one layer for each format's weights.
LAYERS = {
    "w8a8": {"weight": "int8", "input": "int8", "smooth": True},
    "static": {"weight": "fp8", "input": "fp8_tensor", "input_scale": 0.125},
    "static_nvfp4": {"weight": "nvfp4", "input": "nvfp4", "input_scale": 0.01, "smooth": True},
    "composed": {"weight": qk.Format("int4", (2, 7)), "input": qk.Format("e3m2", (1, 8), "e8m0", "rceil")},
    "simulated": {"weight": "mxfp4", "input": "int8_tensor", "input_scale": 0.25, "simulate": True},
}


def values(*shape, seed=0):
    """Uneven values of both signs, from integer arithmetic: torch's generators may change."""
    index = torch.arange(math.prod(shape)) + 1009 * seed
    mantissas = (index * index * 7919 + index * 104_729) % 65_521 - 32_760
    return (mantissas * (1 << (index // 11 * 5 % 7))).float().mul(2.0**-18).view(shape)


def factors(count):
    return values(count, seed=1).abs() + 0.5


def digest(*tensors):
    data = b"".join(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()[:16]


def stored_parts(q):
    parts = (getattr(q, name, None) for name in ("data", "scale", "global_scale", "zero_point"))
    return [part for part in parts if part is not None]


def bits(format, device="cpu"):
    """Digests of every result whose bits are promised."""

    def on_host(*tensors):
        return digest(*(tensor.cpu() for tensor in tensors))

    given = {"scale": 2.0**-4, **({"zero_point": 1} if getattr(format, "zero_point", False) else {})}
    results = {}
    for dtype in DTYPES:
        x = values(131, 300).to(device, dtype)
        q = qk.quantize(x, format)
        results[str(dtype)] = {
            "quantize": on_host(*stored_parts(q)),
            "dequantize": on_host(q.dequantize()),
            "fake_quantize": on_host(qk.fake_quantize(x, format)),
            "given scale": on_host(*stored_parts(qk.quantize(x, format, **given))),
            "smoothed": on_host(*stored_parts(qk.quantize(x, format, smooth=factors(300).to(device)))),
        }
        if str(format) in ("int8", "int8_tensor"):
            bias = values(131, seed=2).to(device)
            results[str(dtype)]["linear"] = on_host(qk.linear(q, q, bias, out_dtype=torch.float32))
    return results


def qtensors(names):
    return {name: qk.quantize(values(2, 1, 35).half(), name) for name in names}


def recipes(names):
    return {**{name: {"weight": name} for name in names}, **LAYERS}


def float_layers(names):
    layers = nn.ModuleDict({name: nn.Linear(WIDTH, 3) for name in recipes(names)})
    for seed, layer in enumerate(layers.values()):
        layer.weight.data, layer.bias.data = values(3, WIDTH, seed=seed), values(3, seed=seed)
    return layers.eval()


def quantized_layers(names):
    layers = float_layers(names)
    for name, recipe in recipes(names).items():
        smooth = factors(WIDTH) if recipe.get("smooth") else None
        layers[name] = qk.nn.Linear.from_float(layers[name], **{**recipe, "smooth": smooth})
    return layers


def outputs(layers):
    return torch.stack([layer(values(2, WIDTH, seed=3)) for layer in layers.values()]).detach()


class Program(nn.Module):
    """Calls the operators in each way that a traced model would, and takes and returns QTensors."""

    def __init__(self):
        super().__init__()
        self.layers = quantized_layers(["int4"])

    def forward(self, x, w):
        gain = x[0].abs()
        fused = [
            qk.rms_norm_quantize(x, gain, "int8", residual=x * 2),
            qk.layer_norm_quantize(x, gain, gain, "fp8"),
            qk.glu_quantize(x, x + 1, "mxfp8"),
        ]
        out = torch.zeros_like(x)
        qk.fake_quantize(x, "mxint8", out=out)
        return (
            [layer(x) for layer in self.layers.values()],
            [qk.linear(operand, w, activation="relu") for operand in (x, *fused)],
            [qk.quantize(x, "mxfp6"), qk.fake_quantize(x, "nf4"), w.dequantize(torch.float16), out],
        )

    @staticmethod
    def inputs():
        return values(2, WIDTH, seed=4), qk.quantize(values(3, WIDTH, seed=5), "nvfp4")


class Tied(nn.Module):
    """The model in tied_checkpoint: a shared layer, a tied head and a buffer that is not persistent."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 35)
        self.layers = nn.ModuleList(nn.Linear(35, 3, bias=index % 2 == 0) for index in range(10))
        self.again = self.layers[0]
        self.lm_head = nn.Linear(35, 3, bias=False)
        self.lm_head.weight = self.embedding.weight
        self.register_buffer("offset", torch.zeros(35), persistent=False)

    def forward(self):
        x = self.embedding.weight + self.offset
        return torch.stack([layer(x) for layer in (*self.layers, self.again, self.lm_head)])
