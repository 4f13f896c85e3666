"""The sources and flags of `qkernels._C`: the one list that setup.py and the JIT share."""

import os
import sys
from functools import cached_property
from pathlib import Path

import torch

from . import archs, toolchain
from .compiled import CppModule, CudaModule
from .errors import ExtensionError

OLDEST_TORCH = (2, 10)
OLDEST_CUDA = (12, 4)  # The first whose mma takes FP8.
LIMITED_API = "0x030A0000"

PACKAGE = Path(__file__).resolve().parents[1]
IS_CHECKOUT = (PACKAGE.parent / "csrc").is_dir() and not (PACKAGE / "csrc").is_dir()
# A wheel carries the sources inside the package.
CSRC = (PACKAGE.parent if IS_CHECKOUT else PACKAGE) / "csrc"
_CUTLASS_FILES = "*_sm*a.cu"

_COMMON_FLAGS = [
    "-O3",
    "-std=c++17",
    "-DNDEBUG",
    f"-DPy_LIMITED_API={LIMITED_API}",
    "-DTORCH_TARGET_VERSION=0x{:02x}{:02x}000000000000".format(*OLDEST_TORCH),
]
# Contraction would let a result's last bit depend on the compiler and the processor. There are no -m flags:
# each instruction set is enabled for its own functions, and chosen at run time.
_HOST_FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]


def cuda_setting() -> bool | None:
    """QKERNELS_CUDA: True if CUDA is required, False if it is left out, None if that is ours to decide."""
    value = os.environ.get("QKERNELS_CUDA", "")
    if value not in ("", "0", "1"):
        raise ExtensionError(f"QKERNELS_CUDA must be 0 or 1; got {value!r}")
    return value == "1" if value else None


def require_supported_torch() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        oldest = "{}.{}".format(*OLDEST_TORCH)
        raise ExtensionError(
            f"qkernels needs torch {oldest} or later, and this is torch {torch.__version__}; "
            f"run `pip install 'torch>={oldest}'`"
        )


def find_cutlass() -> Path | None:
    """CUTLASS's headers, from the nvidia-cutlass package."""
    folders = (folder / "source" / "include" for folder in toolchain.package_dirs("cutlass_library"))
    return next((folder for folder in folders if (folder / "cutlass").is_dir()), None)


class CpuKernels(CppModule):
    prebuilt_import_path = "qkernels._C"

    def __init__(self) -> None:
        super().__init__("qkernels")

    def sources_files(self) -> list[str]:
        if not CSRC.is_dir():
            raise ExtensionError(f"the sources, {CSRC}, are missing")
        return sorted(map(str, CSRC.rglob("*.cpp")))

    def include_dirs(self) -> list[str]:
        return [str(CSRC)]

    def cxx_flags(self) -> list[str]:
        return [*_COMMON_FLAGS, *_HOST_FLAGS]

    def link_flags(self) -> list[str]:
        # Exporting nothing of the static CUDA runtime keeps it apart from the one that torch loads.
        return ["-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else []


class CudaKernels(CpuKernels, CudaModule):
    """The CPU and the CUDA kernels together. The CUDA runtime is static, so any torch can load them."""

    @cached_property
    def toolkit(self) -> toolchain.CudaToolkit:
        return toolchain.find_cuda()

    @cached_property
    def archs(self) -> list[str]:
        return archs.choose(self.toolkit)

    @cached_property
    def cutlass_files(self) -> list[Path]:
        """The files that suit this build, if CUTLASS is there. Each is named after its architecture."""
        endings = tuple(f"_sm{card}a.cu" for card in archs.cards(self.toolkit))
        return sorted(file for file in CSRC.rglob(_CUTLASS_FILES) if file.name.endswith(endings))

    @cached_property
    def cutlass(self) -> Path | None:
        """CUTLASS's headers, if kernels that use them are to be built."""
        return find_cutlass() if self.cutlass_files else None

    def assert_compatible(self) -> None:
        if self.toolkit.version < OLDEST_CUDA:
            raise ExtensionError(
                "{} is too old; set CUDA_HOME to CUDA {}.{} or later".format(self.toolkit, *OLDEST_CUDA)
            )

    def sources_files(self) -> list[str]:
        own = sorted(file for file in CSRC.rglob("*.cu") if not file.match(_CUTLASS_FILES))
        # The slowest files start first.
        return [*map(str, (self.cutlass_files if self.cutlass else []) + own), *super().sources_files()]

    def include_dirs(self) -> list[str]:
        return super().include_dirs() + ([str(self.cutlass)] if self.cutlass else [])

    def _macros(self) -> list[str]:
        macros = ["-DQK_WITH_CUDA", '-DQK_CUDA_ARCHS="{}"'.format(",".join(self.archs))]
        return macros + (["-DQK_WITH_CUTLASS"] if self.cutlass else [])

    def cxx_flags(self) -> list[str]:
        return super().cxx_flags() + self._macros()

    def nvcc_flags(self) -> list[str]:
        return [
            *_COMMON_FLAGS,
            "-fmad=false",
            *(f"-Xcompiler={flag}" for flag in _HOST_FLAGS),
            # nvcc splits an option's value at each bare comma.
            *(macro.replace(",", r"\,") for macro in self._macros()),
            *archs.gencode_flags(self.archs),
        ]

    def link_flags(self) -> list[str]:
        return super().link_flags() + toolchain.STATIC_CUDART
