"""A compiled module's description, and the order in which it is loaded: prebuilt, then JIT."""

import importlib
import importlib.util
import inspect
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from . import archs, jit, toolchain
from .errors import ExtensionError, describe, list_causes, warn
from .library import require_whole
from .recipe import BuildRecipe

if TYPE_CHECKING:
    import setuptools


def strip_empty_entries(args: Iterable[str] | None) -> list[str]:
    return [os.fspath(entry) for entry in args or () if entry]


class CppModule(ABC):
    """A C++ module. A subclass gives its `sources_files`, and any `include_dirs` and flags."""

    #: Where the prebuilt module is imported from, and the name that `build_aot` gives it. A subclass sets it
    #: on the class or the instance. The default is `<the subclass's package>._C.<name>`.
    prebuilt_import_path: str

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(
                f"an extension's name must be a C identifier, such as 'my_kernels'; got {name!r}"
            )
        self.name = name
        self.support_aot = self.support_jit = True
        package = getattr(inspect.getmodule(type(self)), "__package__", None)
        self._default_import_path = f"{package.partition('.')[0]}._C.{name}" if package else f"{name}_C"
        if not hasattr(self, "prebuilt_import_path"):
            self.prebuilt_import_path = self._default_import_path
        self.cached_op: ModuleType | None = None
        #: "prebuilt" or "jit", once `load` has succeeded.
        self.origin: str | None = None
        #: Why `load` could not use the prebuilt module.
        self.prebuilt_error: str | None = None
        self._loading = threading.RLock()

    @abstractmethod
    def sources_files(self) -> list[str]:
        """The files to compile."""

    def include_dirs(self) -> list[str]:
        return []

    def cxx_flags(self) -> list[str]:
        return []

    def link_flags(self) -> list[str]:
        return []

    def is_prebuilt(self) -> bool:
        try:
            return self.support_aot and importlib.util.find_spec(self.prebuilt_import_path) is not None
        except (ImportError, ValueError):
            return False

    def assert_compatible(self) -> None:
        toolchain.find_compiler()

    def _cuda(self) -> tuple[toolchain.CudaToolkit | None, list[str]]:
        """The toolkit and nvcc's flags, for an extension that has CUDA sources."""
        return None, []

    def recipe(self) -> BuildRecipe:
        """What `build_aot` and `build_jit` both compile."""
        entries = strip_empty_entries
        cuda, nvcc_flags = self._cuda()
        link_flags = entries(self.link_flags())
        if cuda and not toolchain.torch_cuda_major():  # A CPU-only torch has no CUDA runtime to share.
            link_flags += [flag for flag in toolchain.STATIC_CUDART if flag not in link_flags]
        return BuildRecipe(
            name=self.name,
            module=self.prebuilt_import_path.rpartition(".")[2],
            sources=tuple(map(os.path.abspath, entries(self.sources_files()))),
            include_dirs=tuple(map(os.path.abspath, entries(self.include_dirs()))),
            cxx_flags=tuple(entries(self.cxx_flags())),
            nvcc_flags=tuple(nvcc_flags),
            link_flags=tuple(link_flags),
            cuda=cuda,
        )

    def import_op(self) -> ModuleType:
        """Import the prebuilt module."""
        if self.prebuilt_import_path not in sys.modules:
            spec = importlib.util.find_spec(self.prebuilt_import_path)
            if spec and spec.has_location and spec.origin:
                require_whole(spec.origin)
        return importlib.import_module(self.prebuilt_import_path)

    def build_aot(self) -> "setuptools.Extension":
        from .aot import setuptools_extension

        return setuptools_extension(self.prebuilt_import_path, self.recipe())

    def build_jit(self) -> ModuleType:
        if os.environ.get("QKERNELS_JIT") == "0":
            raise ExtensionError("QKERNELS_JIT=0 forbids compiling; unset it to build from the sources")
        self.assert_compatible()
        return jit.load(self.recipe())

    def load(self) -> ModuleType:
        """The prebuilt module, else a JIT build. A failure is not remembered, so a later call tries again."""
        with self._loading:
            if self.cached_op is None:
                self.cached_op, self.origin = self._load()
            return self.cached_op

    def _load(self) -> tuple[ModuleType, str]:
        if not self.support_aot:
            return self.build_jit(), "jit"
        try:
            return self.import_op(), "prebuilt"
        except Exception as error:
            self.prebuilt_error = describe(error)
        # An extension that names no prebuilt module, and has none, was meant to be compiled.
        expected = self.prebuilt_import_path != self._default_import_path or self.is_prebuilt()
        causes = {f"prebuilt {self.prebuilt_import_path}": self.prebuilt_error}
        if self.support_jit:
            if expected and os.environ.get("QKERNELS_JIT") != "0":
                warn(list_causes(f"{self.name} falls back to a JIT build of its sources.", causes))
            try:
                return self.build_jit(), "jit"
            except Exception as error:
                causes["JIT build"] = describe(error)
        raise ExtensionError(list_causes(f"{self.name} could not be loaded.", causes))


class CudaModule(CppModule):
    """A module with `.cu` sources. A file named like `gemm_sm90a.cu` is built for that target alone."""

    def nvcc_flags(self) -> list[str]:
        """nvcc's flags. Without `-gencode` or `-arch` among them, the architectures are chosen for you."""
        return []

    def assert_compatible(self) -> None:
        super().assert_compatible()
        toolkit, major = toolchain.find_cuda(), toolchain.torch_cuda_major()
        if major not in (None, toolkit.version[0]):
            raise ExtensionError(
                f"{toolkit} does not match torch's CUDA {torch.version.cuda}; "
                f"set CUDA_HOME to a CUDA {major} toolkit"
            )

    def _cuda(self) -> tuple[toolchain.CudaToolkit | None, list[str]]:
        toolkit, flags = toolchain.find_cuda(), strip_empty_entries(self.nvcc_flags())
        targets = ("-gencode", "--generate-code", "-arch", "--gpu-architecture")
        if not any(flag.startswith(targets) for flag in flags):
            flags += archs.gencode_flags(archs.choose(toolkit))
        return toolkit, flags
