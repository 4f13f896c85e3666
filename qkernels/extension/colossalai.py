"""ColossalAI's interface to the loader: extension classes, and a choice among several of them."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from . import cache, toolchain
from .compiled import CppModule, CudaModule, strip_empty_entries
from .errors import ExtensionError, describe, list_causes, warn

if TYPE_CHECKING:
    import setuptools


class BaseExtension(ABC):
    """Anything that `KernelLoader` can choose between, compiled or not. A higher priority is tried first."""

    def __init__(self, name: str, support_aot: bool, support_jit: bool, priority: int = 1) -> None:
        self.name = name
        self.support_aot = support_aot
        self.support_jit = support_jit
        self.priority = priority

    @staticmethod
    def get_jit_extension_folder_path() -> str:
        """The folder under which JIT builds are cached."""
        return str(cache.preferred_root())

    def is_prebuilt(self) -> bool:
        """Whether there is a compiled module to try, so that no toolchain may be needed."""
        return False

    @abstractmethod
    def is_available(self) -> bool:
        """Whether this machine has the hardware that the extension needs."""

    @abstractmethod
    def assert_compatible(self) -> None:
        """Raise, with the reason, if this machine cannot build the extension."""

    @abstractmethod
    def build_aot(self) -> "setuptools.Extension":
        """The entry for `ext_modules` in a setup.py."""

    @abstractmethod
    def build_jit(self) -> Any:
        """Compile the extension, or take it from the cache, and import it."""

    @abstractmethod
    def load(self) -> Any:
        """The extension, by the best means that works."""


class CppExtension(CppModule, BaseExtension):
    """A C++ extension. A subclass gives its `sources_files`, and any `include_dirs` and flags."""

    #: Macros that sources written for ColossalAI or Apex expect among their flags.
    version_dependent_macros = ["-DVERSION_GE_1_1", "-DVERSION_GE_1_3", "-DVERSION_GE_1_5"]  # noqa: RUF012
    strip_empty_entries = staticmethod(strip_empty_entries)

    def __init__(self, name: str, priority: int = 1) -> None:
        CppModule.__init__(self, name)
        BaseExtension.__init__(self, name, support_aot=True, support_jit=True, priority=priority)

    def relative_to_abs_path(self, code_path: str) -> str:
        """`code_path` under the subclass's enclosing `extensions` folder, or else beside its file."""
        file = Path(inspect.getfile(type(self))).absolute()
        # Never look above the subclass's own top-level package.
        inside = file.parents[: type(self).__module__.count(".") + 1]
        return str(
            next((folder for folder in inside if folder.name == "extensions"), file.parent) / code_path
        )

    def csrc_abs_path(self, path: str) -> str:
        return self.relative_to_abs_path(os.path.join("csrc", path))

    def pybind_abs_path(self, path: str) -> str:
        return self.relative_to_abs_path(os.path.join("pybind", path))

    def is_available(self) -> bool:
        return True


class CudaExtension(CppExtension, CudaModule):
    """An extension with `.cu` sources, and any `nvcc_flags`."""

    def get_cuda_home_include(self) -> str:
        toolkit = toolchain.find_cuda()
        return next(iter(toolkit.include_dirs), os.path.join(toolkit.home, "include"))

    def is_available(self) -> bool:
        return os.environ.get("FORCE_CUDA", "") not in ("", "0") or torch.cuda.is_available()


class NoUsableExtension(ExtensionError, AssertionError):
    """No candidate loads. It is an AssertionError too, because code written for ColossalAI catches that."""


class KernelLoader:
    """A subclass lists extension classes in `REGISTRY`; `load` returns the best one that works."""

    REGISTRY: ClassVar[list[Callable[[], BaseExtension]]] = []

    @classmethod
    def register_extension(cls, extension: Callable[[], BaseExtension]) -> Callable[[], BaseExtension]:
        """Add a candidate to this loader, and not to the one it inherits from. Works as a class decorator."""
        if extension not in cls.REGISTRY:
            cls.REGISTRY = [*cls.REGISTRY, extension]
        return extension

    def load(self, ext_name: str | None = None) -> Any:
        """Load the extension named, unchecked; or else try the available ones, highest priority first."""
        loader = type(self).__name__
        extensions = [make() for make in self.REGISTRY]
        if ext_name is not None:
            for extension in extensions:
                if extension.name == ext_name:
                    return extension.load()
            raise NoUsableExtension(f"{loader} has no {ext_name!r}; it has {[e.name for e in extensions]}")

        causes, failures = {}, {}
        for extension in sorted(extensions, key=lambda extension: -extension.priority):
            try:
                if not extension.is_available():
                    causes[extension.name] = "not available on this machine"
                    continue
                if not extension.is_prebuilt():
                    extension.assert_compatible()
                kernel = extension.load()
            except Exception as error:
                causes[extension.name] = failures[extension.name] = describe(error)
                continue
            if failures:
                warn(list_causes(f"{loader} uses {extension.name}, because better ones failed.", failures))
            return kernel
        raise NoUsableExtension(list_causes(f"No usable kernel found for {loader} on this machine.", causes))
