"""Compile `qkernels._C`. Its sources and flags are in qkernels/extension/kernels.py, shared with the JIT."""

import importlib
import importlib.util
import os
import shlex
import shutil
import sys
from pathlib import Path

import torch
from setuptools import setup
from setuptools.command.build_py import build_py
from torch.utils import cpp_extension

# Under another name, because importing qkernels itself would try to load the module that is being built.
_spec = importlib.util.spec_from_file_location("qkernels_build", "qkernels/extension/__init__.py")
extension = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(extension)
kernels = importlib.import_module("qkernels_build.kernels")


def choose_kernels():
    """The kernels to build, and a line that says which they are."""
    kernels.require_supported_torch()
    required = kernels.cuda_setting()
    if required is False:
        return kernels.CpuKernels(), "the CPU kernels only (QKERNELS_CUDA=0)"
    cuda = kernels.CudaKernels()
    try:
        cuda.assert_compatible()
    except extension.ExtensionError as error:
        if required:
            raise extension.ExtensionError(f"QKERNELS_CUDA=1, but {error}") from error
        return kernels.CpuKernels(), f"the CPU kernels only: {error}"
    summary = f"the CPU and CUDA kernels, for {', '.join(cuda.archs)}, with {cuda.toolkit}"
    if cuda.cutlass_files and not cuda.cutlass:
        summary += "; without the CUTLASS kernels (`pip install --no-deps nvidia-cutlass==4.2.0.0`)"
    return cuda, summary


def flags_from(*variables):
    return [flag for variable in variables for flag in shlex.split(os.environ.get(variable, ""))]


class BuildKernels(cpp_extension.BuildExtension):
    def finalize_options(self):
        super().finalize_options()
        if self.editable_mode:  # pip would discard the objects, and compile everything each time.
            self.build_temp = f"build/temp.{self.plat_name}-{sys.implementation.cache_tag}"
        # Each variant keeps its own objects, so that switching between them only relinks.
        self.build_temp = os.path.join(self.build_temp, type(chosen).__name__)

    def build_extensions(self):
        print(f"qkernels: building {summary}", file=sys.stderr, flush=True)
        # Drop the flags that Python was built with (-g, -fwrapv, -march, a run path): the JIT has none.
        compiler = os.environ["CXX"]
        kind = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
        linker = [compiler, *kind, *flags_from("ARCHFLAGS", "LDFLAGS")]
        self.compiler.compiler_so = [compiler, "-fPIC", *flags_from("ARCHFLAGS", "CPPFLAGS", "CXXFLAGS")]
        self.compiler.linker_so = self.compiler.linker_so_cxx = linker
        self.compiler.compiler_cxx = self.compiler.linker_exe = self.compiler.linker_exe_cxx = [compiler]
        super().build_extensions()


class BuildPackage(build_py):
    """Ship csrc/ inside the package, for the JIT."""

    def run(self):
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "qkernels", "csrc")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(kernels.CSRC, target)


try:
    chosen, summary = choose_kernels()
    module = chosen.build_aot()
except extension.ExtensionError as error:
    sys.exit(f"qkernels cannot be built: {error}")
with_cuda = isinstance(chosen, kernels.CudaKernels)
# libtorch_cpu holds the whole stable ABI, and every torch has it.
module.libraries = ["torch_cpu"]
# torch would add CUDA_HOME/lib, where a conda toolkit also keeps a libstdc++ too new for manylinux.
module.library_dirs = [cpp_extension.TORCH_LIB_PATH, *(chosen.toolkit.library_dirs[:1] if with_cuda else ())]
# BuildExtension targets the oldest Python of the torch that builds, which may be newer than ours.
cpp_extension.min_supported_cpython = kernels.LIMITED_API
# torch tracks the headers of `.cu` files only if it believes that it has CUDA itself.
if with_cuda and torch.version.cuda is None:
    torch.version.cuda = "{}.{}".format(*chosen.toolkit.version)

setup(
    ext_modules=[module],
    cmdclass={"build_ext": BuildKernels, "build_py": BuildPackage},
    options={
        "bdist_wheel": {"py_limited_api": "cp310"},
        # A suffix such as "+cu130" tells a release's wheels for one platform apart.
        "egg_info": {"tag_build": os.environ.get("QKERNELS_LOCAL_VERSION", "")},
    },
)
