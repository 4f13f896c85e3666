"""Load a torch C++ or CUDA extension: the prebuilt module if it works, else a cached build of its sources.

`compiled` is the loader, `kernels` describes `qkernels._C` to it, and `native` loads that. `colossalai` and
`quanto` put those projects' interfaces on the same loader, for your own extensions.
"""

# setup.py imports this package on its own, before qkernels is built: keep every import inside it relative.
from .colossalai import BaseExtension, CppExtension, CudaExtension, KernelLoader
from .errors import ExtensionError, ExtensionWarning
from .quanto import Extension, get_extension, is_extension_available, register_extension

__all__ = [
    "BaseExtension",
    "CppExtension",
    "CudaExtension",
    "Extension",
    "ExtensionError",
    "ExtensionWarning",
    "KernelLoader",
    "get_extension",
    "is_extension_available",
    "register_extension",
]
