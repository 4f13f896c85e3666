"""Load a recipe from the cache, compiling it first if need be."""

import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import torch

from . import cache, toolchain
from .errors import ExtensionError, log, warn
from .library import import_library
from .recipe import BuildRecipe

_REPORTED_LINES = 30
# torch puts ccache before the compiler. It cannot hit in a fresh folder, and fails if home is read-only.
_NO_COMPILER_CACHE = {"TORCH_NO_COMPILER_WRAPPER": "1", "CCACHE_DISABLE": "1"}


def cache_key(recipe: BuildRecipe) -> str:
    parts = [
        recipe.digest(),
        toolchain.compiler_version(),
        sysconfig.get_config_var("SOABI"),
        platform.machine(),
        # One home folder may serve machines with different C libraries.
        platform.libc_ver(),
        torch.__version__,
        torch.version.git_version,
        torch.version.cuda,
        [os.environ.get(name) for name in ("CC", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS") if recipe.cuda],
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def load(recipe: BuildRecipe) -> ModuleType:
    start = time.perf_counter()
    entry = cache.Entry(cache.preferred_root(), recipe.name, cache_key(recipe))
    library, compiled = entry.find(), False
    if not library:
        entry = entry.writable()
        with entry.locked():
            if not (library := entry.find()):
                library, compiled = _build(recipe, entry), True
    # Python and pybind11 remember modules by name, so each build needs a name of its own.
    module = import_library(f"{recipe.name}_{entry.key}.{recipe.module}", library)
    action = "compiled" if compiled else "loaded from the cache"
    log.warning("%s: %s in %.2f s (%s)", recipe.name, action, time.perf_counter() - start, library)
    return module


def _build(recipe: BuildRecipe, entry: cache.Entry) -> Path:
    if previous := entry.other_torch():
        warn(f"{recipe.name} was built for torch {previous}; rebuilding it for torch {torch.__version__}")
    toolchain.require_python_headers()
    environment = os.environ | toolchain.build_environment(recipe.cuda) | _NO_COMPILER_CACHE
    with entry.workspace() as folder:
        log.warning(
            "%s: compiling %d source file(s); later runs will use the cache", recipe.name, len(recipe.sources)
        )
        transcript = entry.folder / f"{entry.key}.log"
        status = _run_worker(_job(recipe, folder), environment, transcript)
        if status:
            raise ExtensionError(
                f"compiling with {environment['CXX']} failed (status {status}); the whole output is in "
                f"{transcript}\n{_excerpt(transcript.read_text(errors='replace'))}"
            )
        if cache_key(recipe) != entry.key:
            raise ExtensionError(f"{recipe.name}'s sources changed while they were being compiled; try again")
        return entry.publish(folder / f"{recipe.module}.so")


def _quoted(flags: Iterable[str]) -> list[str]:
    """torch pastes these into a ninja file, which hands them to a shell."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def _job(recipe: BuildRecipe, folder: Path) -> dict[str, object]:
    # torch names an object after its source's base name, so cpu/linear.cpp and ops/linear.cpp would collide.
    # Numbered files that include the real ones avoid that, and keep the user's paths out of ninja's syntax.
    stubs = [folder / f"{index}_{Path(source).name}" for index, source in enumerate(recipe.sources)]
    for stub, source in zip(stubs, recipe.sources, strict=True):
        stub.write_bytes(b'#include "%s"\n' % os.fsencode(source))

    include_dirs, link_flags = list(recipe.include_dirs), list(recipe.link_flags)
    if recipe.cuda:
        include_dirs += recipe.cuda.include_dirs
        if recipe.static_cudart:
            # torch always asks for these three. Empty archives satisfy it where they are absent or unwanted.
            for name in ("c10_cuda", "torch_cuda", "cudart"):
                (folder / f"lib{name}.a").write_text("!<arch>\n")
            link_flags.insert(0, f"-L{folder}")
        link_flags += [f"-L{library_dir}" for library_dir in recipe.cuda.library_dirs]
    includes = [f"-I{include_dir}" for include_dir in include_dirs]
    return {
        "sys_path": [os.path.abspath(entry) for entry in sys.path],
        "cuda_home": recipe.cuda and recipe.cuda.home,
        "load": {
            "name": recipe.module,
            "sources": [str(stub) for stub in stubs],
            "extra_cflags": _quoted([*includes, *recipe.cxx_flags]),
            "extra_cuda_cflags": _quoted([*includes, *recipe.nvcc_flags]),
            "extra_ldflags": _quoted(link_flags),
            "build_directory": str(folder),
            "with_cuda": recipe.cuda is not None,
        },
    }


def _run_worker(job: dict[str, object], environment: dict[str, str], transcript: Path) -> int:
    script = Path(__file__).with_name("jit_worker.py")
    with open(transcript, "w") as output:
        worker = subprocess.Popen(
            [sys.executable, str(script), json.dumps(job)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with worker:  # Leaving this block, by Ctrl-C for one, closes the pipe and so stops the worker.
        return worker.wait()


def _excerpt(output: str) -> str:
    """The compiler's words, from the first failure on, without ninja's page-long command lines."""
    lines = output[max(output.find("FAILED:"), 0) :].splitlines()
    return "\n".join([line for line in lines if len(line) < 500 and " -o " not in line][:_REPORTED_LINES])
