"""Load `qkernels._C`. Importing this never raises: a failure is kept for the first use, and for `info`."""

import platform
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import toolchain
from .errors import ExtensionError, describe, warn
from .kernels import IS_CHECKOUT, PACKAGE, CpuKernels, CudaKernels, cuda_setting, require_supported_torch

_BUILD_IN_PLACE = "`pip install --no-build-isolation -e .`"


def _shadowed_copy() -> Path | None:
    """An installed qkernels that this one hides by coming earlier on `sys.path`."""
    copies = (Path(entry, "qkernels").resolve() for entry in sys.path)
    return next((copy for copy in copies if copy != PACKAGE and any(copy.glob("_C*.so"))), None)


class _Kernels(CpuKernels):
    def import_op(self) -> ModuleType:
        # Look in this package alone: an editable install's import hook would lend it another copy's module.
        if PathFinder.find_spec(self.prebuilt_import_path, sys.modules["qkernels"].__path__):
            return super().import_op()
        copy = f"the source checkout {PACKAGE}" if IS_CHECKOUT else str(PACKAGE)
        message = f"Python imported {copy}, which has no compiled module."
        if hidden := _shadowed_copy():
            message += f" It shadows the built copy in {hidden}; run from another folder to use that one."
        raise ExtensionError(message)

    def build_jit(self) -> ModuleType:
        # A library can register its operators and then fail to import. A second copy would abort the process.
        if any(name.startswith("qkernels::") for name in torch._C._dispatch_get_all_op_names()):
            raise ExtensionError("another copy of the kernels is already loaded in this process")
        required = cuda_setting()
        if required:
            return CudaKernels().build_jit()
        if required is None and torch.cuda.is_available():
            try:
                return _build_for_visible_gpu()
            except ExtensionError as error:
                warn(f"qkernels is built without its CUDA kernels, though a GPU is visible: {error}")
        return super().build_jit()


def _build_for_visible_gpu() -> ModuleType:
    kernels, major = CudaKernels(), toolchain.torch_cuda_major()
    if major is None:
        raise ExtensionError("this torch is not built for NVIDIA GPUs")
    if kernels.toolkit.version[0] > major:
        raise ExtensionError(
            f"{kernels.toolkit} may need a newer driver than torch's CUDA {torch.version.cuda}; "
            f"set CUDA_HOME to a CUDA {major} toolkit, or QKERNELS_CUDA=1 to use this one"
        )
    return kernels.build_jit()


def _load(kernels: _Kernels) -> tuple[ModuleType | None, str | None]:
    try:
        require_supported_torch()  # First: under an older torch, loading the library can abort.
    except ExtensionError as error:
        return None, str(error)
    try:
        loaded = kernels.load()
    except Exception as error:
        cure = f"build in place with {_BUILD_IN_PLACE}" if IS_CHECKOUT else "reinstall qkernels"
        return None, (
            f"{describe(error)}\nTo cure it, {cure}, or fix what stops the JIT build, and restart Python. "
            "`python -m qkernels info` describes this install."
        )
    loaded.__name__ = kernels.prebuilt_import_path
    sys.modules[loaded.__name__] = loaded
    vars(sys.modules["qkernels"])["_C"] = loaded
    return loaded, None


_kernels = _Kernels()
module, _error = _load(_kernels)


def require() -> ModuleType:
    """`qkernels._C`, or an ImportError with every cause and the cure."""
    if module is None:
        raise ExtensionError(_error, name="qkernels._C")
    return module


def info() -> dict[str, Any]:
    """Which binary is loaded, which kernels it holds, and why, if it is not the prebuilt one.

    `origin` is "prebuilt" or "jit". If nothing could be loaded it is None, and `error` gives the causes.
    `checked_kernels` has, for each GPU, the kernels of CUTLASS and cuBLAS that this process has checked on
    their first use: "passed", or "switched off: " and why.
    """

    def names(text: str) -> list[str]:
        return text.split(",") if text else []

    checked: dict[str, dict[str, str]] = {}
    for line in module.checked_kernels().splitlines() if module else ():
        device, kernel, verdict = line.split("\t", 2)
        checked.setdefault(f"cuda:{device}", {})[kernel] = verdict

    return {
        "version": sys.modules["qkernels"].__version__,
        "package": str(PACKAGE),
        "origin": _kernels.origin,
        "path": module and module.__file__,
        "cpu_isa": module and module.cpu_isa(),
        "cpu_isas": names(module.cpu_isas()) if module else [],
        "cuda_archs": names(module.cuda_archs()) if module else [],
        "cutlass": bool(module and module.has_cutlass()),
        "checked_kernels": checked,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "prebuilt_error": _kernels.prebuilt_error,
        "error": _error,
    }
