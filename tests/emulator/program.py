"""Builds CUDA sources for the host, under the sanitizers, and calls them with CPU tensors."""

import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from qkernels import QTensor
from qkernels.extension.errors import ExtensionError
from qkernels.extension.toolchain import find_cuda
from qkernels.testing.cases import matrix_shape

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "emulator"
RUNTIME = ("csrc/cuda/common/launch.cu", "tests/emulator/runtime/*.cpp")

SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
NINJA_RULES = """
rule compile
  command = $cxx -x c++ -std=c++17 -g1 -ffp-contract=off $flags $
    -Wall -Wno-unknown-pragmas $overlay -I../../../tests/emulator/include -I../../../tests/emulator $
    -I../../../csrc $cuda -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
rule link
  command = $cxx $flags $in -o $out
"""


@dataclass(frozen=True)
class Toolchain:
    """How a program is built and started. ``runtime`` is the sources that all of its programs share."""

    name: str
    cxx: str
    flags: str
    runtime: tuple
    launcher: tuple = ()


EMULATOR = Toolchain("objects", "g++", f"-O1 -fno-strict-aliasing {SANITIZERS}", RUNTIME)


class Fault(Exception):
    """A sanitizer or the emulator stopped the program."""


@dataclass(frozen=True)
class Gpu:
    """``arch`` is that of the code the card runs, 0 for none. ``seed`` fixes the order of threads."""

    capability: int = 90
    arch: int = 90
    multiprocessors: int = 2
    seed: int = 1
    last_blocks: int = 0  # Unless 0, only so many blocks run, from the end of each grid.
    serial: int = 0  # Another number is another card of the same kind.
    capturing: bool = False  # Whether the stream is being captured in a graph.

    def __str__(self):
        return f"sm_{self.capability}"


AMPERE, ADA, HOPPER = Gpu(80, 80), Gpu(89, 89), Gpu(90, 90)


@dataclass(frozen=True)
class Tail:
    """The end of an array too large to hold: ``skipped`` zero elements, then ``tensor``."""

    tensor: torch.Tensor
    skipped: int


def unwritten(shape, dtype):
    """An output buffer. Its filling is not NaN, which a comparison would accept wherever NaN is right."""
    count = math.prod(shape)
    return torch.full((count * dtype.itemsize,), 0x5B, dtype=torch.uint8).view(dtype).view(shape)


def cuda_headers():
    try:
        folders = find_cuda().include_dirs
    except ExtensionError as error:
        pytest.skip(f"the emulator needs the CUDA toolkit's headers: {error}")
    return shlex.join(f"-isystem{folder}{inner}" for folder in folders for inner in ("", "/cccl"))


def expand(patterns):
    matches = [sorted(ROOT.glob(pattern)) for pattern in patterns]
    assert all(matches), f"one of {patterns} matches no file"
    return list(dict.fromkeys(path.relative_to(ROOT) for paths in matches for path in paths))


def layout(format, shape):
    rows, cols = matrix_shape(shape)
    return {"format": format.key, "rows": rows, "cols": cols}


def flatten(arguments):
    """The arguments as texts and tensors. A QTensor or a dict becomes several, named ``name.part``."""
    for name, value in arguments.items():
        if isinstance(value, QTensor):
            value = (
                layout(value.format, value.shape[1:] if value.batched else value.shape) | value.named_parts()
            )
        if isinstance(value, dict):
            yield from flatten({f"{name}.{part}": item for part, item in value.items()})
        elif isinstance(value, (torch.Tensor, Tail)):
            tail = value if isinstance(value, Tail) else Tail(value, 0)
            yield name, tail
            yield f"{name}.dtype", str(tail.tensor.dtype).removeprefix("torch.")
        elif value is not None:
            yield name, str(int(value) if isinstance(value, bool) else value)


def bytes_of(tensor):
    assert tensor.is_contiguous()
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class Program:
    """The emulator linked with ``sources``: glob patterns from the repository's root. Use it in ``with``."""

    def __init__(self, name, sources, overlay=None, rebuilt=(), flags=None, toolchain=EMULATOR):
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("the emulator is written for x86-64 Linux")
        self.cuda_flags = cuda_headers() if toolchain is EMULATOR else ""
        for tool in (toolchain.cxx, *toolchain.launcher[:1]):
            if not shutil.which(tool):
                pytest.skip(f"{tool} is not installed")
        self.name, self.sources, self.toolchain, self.process = name, sources, toolchain, None
        self.flags = flags or {}  # More for some sources, by their paths.
        self.build(expand([*toolchain.runtime, *sources]), overlay, expand(rebuilt))

    def build(self, sources, overlay, rebuilt):
        folder = BUILD / self.toolchain.name
        folder.mkdir(parents=True, exist_ok=True)
        variables = f"cxx = {self.toolchain.cxx}\nflags = {self.toolchain.flags}\ncuda = {self.cuda_flags}"
        rules, objects = [variables, NINJA_RULES], []
        # Of an inline function's copies the linker keeps the first, which must be one with the planted bug.
        for source in sorted(sources, key=lambda source: source not in rebuilt):
            path, target, flags = Path("../../..", source), f"{source}.o", self.flags.get(str(source), "")
            if source in rebuilt:
                path = overlay / source if (folder / overlay / source).exists() else path
                target, flags = overlay / target, f"-I{overlay}/tests/emulator/include -I{overlay}/csrc"
            rules.append(f"build {target}: compile {path}\n  overlay = {flags}\n")
            objects.append(str(target))
        rules.append(f"build ../{self.name}: link {' '.join(objects)}\n")
        ninja = shutil.which("ninja", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        with FileLock(folder / "lock"):
            (folder / "build.ninja").write_text("".join(rules))
            done = subprocess.run([ninja or "ninja", "-j", jobs], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def with_bug(self, name, file, right, wrong, rebuilt=None):
        """This program with ``right`` replaced by ``wrong`` in a copy of ``file``.

        For a header, ``rebuilt`` lists the sources that should see the copy.
        """
        text = (ROOT / file).read_text()
        assert text.count(right) == 1, f"{file} has {right!r} {text.count(right)} times"
        overlay = Path("bugs", name)
        copy, planted = BUILD / self.toolchain.name / overlay / file, text.replace(right, wrong)
        if not copy.exists() or copy.read_text() != planted:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(planted)
        return Program(
            f"{self.name}-{name}", self.sources, overlay, rebuilt or [file], toolchain=self.toolchain
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - stop() closes it
        options = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=16"}
        self.process = subprocess.Popen(
            [*self.toolchain.launcher, BUILD / self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | options,
        )

    def stop(self):
        """Ends the process, and returns what it wrote to stderr."""
        if self.process is None:
            return ""
        self.process.kill()
        self.process.communicate()
        self.process = None
        with self.log:
            self.log.seek(0)
            return self.log.read()

    def run(self, problem, gpu=HOPPER, **arguments):
        """Runs a handler, fills the tensors that it took as outputs, and returns its replies as a dict.

        A tensor keeps its alignment. An exception of the launcher's is raised as RuntimeError.
        """
        entries = dict(flatten({"problem": problem, "gpu": asdict(gpu), **arguments}))
        if self.process is None:
            self.start()
        try:
            self.send(entries)
            replies = self.receive(entries)
        except (BrokenPipeError, EOFError):
            raise Fault(self.stop()) from None
        except BaseException:
            self.stop()
            raise
        if "error" in replies:
            raise RuntimeError(replies["error"])
        return replies

    def send(self, entries):
        pipe = self.process.stdin
        for name, value in entries.items():
            if isinstance(value, str):
                kind, data, offset = "text", value.encode(), 0
            else:
                kind, data = "buffer", bytes_of(value.tensor).tobytes()
                offset = value.skipped * value.tensor.itemsize or value.tensor.data_ptr() % 64
            pipe.write(f"{kind} {name} {len(data)} {offset}\n".encode() + data)
        pipe.write(b"end\n")
        pipe.flush()

    def receive(self, entries):
        pipe, replies = self.process.stdout, {}
        while (line := pipe.readline().decode()) != "end\n":
            if not line:
                raise EOFError
            kind, name, size, _ = line.split()
            if kind == "buffer":
                pipe.readinto(bytes_of(entries[name].tensor))
            else:
                text = pipe.read(int(size)).decode()
                replies[name] = int(text) if text.lstrip("-").isdigit() else text
        return replies
