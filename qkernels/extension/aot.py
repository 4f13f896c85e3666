"""Turn a recipe into a setuptools extension. Only a setup.py imports this."""

import os

import setuptools
from torch.utils import cpp_extension

from . import toolchain
from .recipe import BuildRecipe


def setuptools_extension(import_path: str, recipe: BuildRecipe) -> setuptools.Extension:
    os.environ.update(toolchain.build_environment(recipe.cuda))
    arguments = {
        "name": import_path,
        # setuptools wants sources relative to setup.py, which runs in its own folder.
        "sources": [os.path.relpath(source) for source in recipe.sources],
        "include_dirs": list(recipe.include_dirs),
        "extra_compile_args": {"cxx": list(recipe.cxx_flags), "nvcc": list(recipe.nvcc_flags)},
        "extra_link_args": list(recipe.link_flags),
        "py_limited_api": any(flag.startswith("-DPy_LIMITED_API") for flag in recipe.cxx_flags),
    }
    if not recipe.cuda:
        return cpp_extension.CppExtension(**arguments)

    cpp_extension.CUDA_HOME = recipe.cuda.home  # A CPU-only torch ignores the variable.
    extension = cpp_extension.CUDAExtension(**arguments, library_dirs=list(recipe.cuda.library_dirs))
    extension.include_dirs += recipe.cuda.include_dirs
    if recipe.static_cudart:
        extension.libraries = [name for name in extension.libraries if "cuda" not in name]
        # With none of torch's CUDA libraries linked, nvcc need not match torch's CUDA version.
        cpp_extension._check_cuda_version = lambda *args, **kwargs: None
    return extension
