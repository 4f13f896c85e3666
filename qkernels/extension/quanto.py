"""optimum-quanto's interface to the loader: extensions given by arguments, and a registry of them."""

import os
from collections.abc import Sequence
from types import ModuleType

from .colossalai import CppExtension, CudaExtension
from .toolchain import CudaToolkit


class Extension(CudaExtension):
    """`sources`, relative to `root_dir`, compiled when `lib` is first read. Only `.cu` files need nvcc."""

    def __init__(
        self,
        name: str,
        root_dir: str | os.PathLike[str],
        sources: Sequence[str],
        extra_cflags: Sequence[str] | None = None,
        extra_cuda_cflags: Sequence[str] | None = None,
    ) -> None:
        lists = {"sources": sources, "extra_cflags": extra_cflags, "extra_cuda_cflags": extra_cuda_cflags}
        for argument, value in lists.items():
            if isinstance(value, str):
                raise TypeError(f"{argument} must be a list of strings; got {value!r}")
        self.prebuilt_import_path = name
        super().__init__(name)
        self.support_aot = False
        self.sources = [os.path.abspath(os.path.join(root_dir, source)) for source in sources]
        self.extra_cflags = extra_cflags
        self.extra_cuda_cflags = extra_cuda_cflags
        self._kind = CudaExtension if any(source.endswith(".cu") for source in self.sources) else CppExtension

    @property
    def lib(self) -> ModuleType:
        return self.load()

    def sources_files(self) -> list[str]:
        return self.sources

    def cxx_flags(self) -> list[str]:
        return list(self.extra_cflags or ())

    def nvcc_flags(self) -> list[str]:
        return list(self.extra_cuda_cflags or ())

    def is_available(self) -> bool:
        return self._kind.is_available(self)

    def assert_compatible(self) -> None:
        self._kind.assert_compatible(self)

    def _cuda(self) -> tuple[CudaToolkit | None, list[str]]:
        return self._kind._cuda(self)


_extensions: dict[str, Extension] = {}


def register_extension(extension: Extension) -> None:
    if extension.name in _extensions:
        # The type that optimum-quanto raises.
        raise AssertionError(f"an extension named {extension.name!r} is already registered")
    _extensions[extension.name] = extension


def get_extension(extension_type: str) -> Extension:
    if extension_type not in _extensions:
        raise KeyError(
            f"no extension named {extension_type!r} is registered; there are {sorted(_extensions)}"
        )
    return _extensions[extension_type]


def is_extension_available(extension_type: str) -> bool:
    """Whether an extension of that name is registered. Nothing is compiled to find out."""
    return extension_type in _extensions
