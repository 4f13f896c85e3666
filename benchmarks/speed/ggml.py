"""llama.cpp's CPU matrix product, through its ggml libraries.

Set GGML_PREFIX to the folder above their `lib`. scripts/build-llama-cpp.sh builds them for this processor.
"""

import ctypes
import functools
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from .race import Call

TYPES = {"f32": 0, "q4_0": 2, "q8_0": 8, "mxfp4": 39}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


SIGNATURES = {
    "ggml_init": (c_void_p, InitParams),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_init_by_name": (c_void_p, c_char_p, c_char_p),
    "ggml_backend_reg_by_name": (c_void_p, c_char_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_get_device": (c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    if "GGML_PREFIX" not in os.environ:
        raise ImportError("set GGML_PREFIX to where llama.cpp is installed")
    prefix = Path(os.environ["GGML_PREFIX"])
    ggml = ctypes.CDLL(str(prefix / "lib" / "libggml.so"))
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(ggml, name).restype, getattr(ggml, name).argtypes = result, arguments
    ggml.ggml_backend_load_all_from_path(
        bytes(prefix / "bin")
    )  # It picks the best variant for this processor.
    return ggml


def cpu_function(name: bytes, *signature: Any) -> Any:
    ggml = library()
    address = ggml.ggml_backend_reg_get_proc_address(ggml.ggml_backend_reg_by_name(b"CPU"), name)
    return ctypes.CFUNCTYPE(*signature)(address)


def repacked(backend: int, weight: int, kind: str, shape: torch.Size) -> int:
    """A copy in the interleaved layout that llama.cpp gives Q4_0 and MXFP4 weights as it loads them."""
    ggml = library()
    find = cpu_function(b"ggml_backend_dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p)
    context = ggml.ggml_init(InitParams(1 << 16, None, True))
    copy = ggml.ggml_new_tensor_2d(context, TYPES[kind], shape[1], shape[0])
    ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, find(ggml.ggml_backend_get_device(backend))[0])
    ggml.ggml_backend_tensor_set(copy, ggml.ggml_get_data(weight), 0, ggml.ggml_nbytes(weight))
    return copy


def product(kind: str, x: torch.Tensor, w: torch.Tensor) -> Call:
    """x @ w.T with w quantized to `kind`. ggml quantizes x to 8 bits in each call."""
    ggml = library()
    backend = ggml.ggml_backend_init_by_name(b"CPU", None)
    if not backend or x.is_cuda:
        raise RuntimeError("only ggml's CPU backend is compared")
    cpu_function(b"ggml_backend_set_n_threads", None, c_void_p, c_int)(backend, torch.get_num_threads())

    arena = torch.empty(w.nbytes + 2 * x.nbytes + 4 * len(x) * len(w) + 2**22, dtype=torch.uint8)
    context = ggml.ggml_init(InitParams(len(arena), arena.data_ptr(), False))

    def tensor(name: str, values: torch.Tensor) -> int:
        rows, cols = values.shape
        made = ggml.ggml_new_tensor_2d(context, TYPES[name], cols, rows)
        ggml.ggml_quantize_chunk(
            TYPES[name], values.data_ptr(), ggml.ggml_get_data(made), 0, rows, cols, None
        )
        return made

    weight = tensor(kind, w)
    if kind != "q8_0":  # On x86 it has no other layout.
        weight = repacked(backend, weight, kind, w.shape)
    result, graph = ggml.ggml_mul_mat(context, weight, tensor("f32", x)), ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, result)
    out = arena[ggml.ggml_get_data(result) - arena.data_ptr() :][: 4 * len(x) * len(w)].view(torch.float32)

    def call() -> torch.Tensor:
        ggml.ggml_backend_graph_compute(backend, graph)
        return out

    return call
