"""Everything that one build needs, as plain data that setuptools and the JIT both consume."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import ExtensionError
from .toolchain import STATIC_CUDART, CudaToolkit

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class BuildRecipe:
    #: Names the cache folder and appears in messages.
    name: str
    #: The value of TORCH_EXTENSION_NAME.
    module: str
    sources: tuple[str, ...]
    include_dirs: tuple[str, ...]
    cxx_flags: tuple[str, ...]
    nvcc_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    cuda: CudaToolkit | None

    def __post_init__(self) -> None:
        if not self.sources:
            raise ExtensionError(f"{self.name} has no source files")
        if missing := [source for source in self.sources if not Path(source).is_file()]:
            raise ExtensionError(f"{self.name}'s sources are missing: {', '.join(missing)}")

    @property
    def static_cudart(self) -> bool:
        """Whether the module carries its own CUDA runtime, in place of linking torch's CUDA libraries."""
        return STATIC_CUDART[0] in self.link_flags

    def digest(self) -> str:
        """A hash of the recipe, the sources, and each header of the extension's own that they reach."""
        digest = hashlib.sha256(repr(self).encode(errors="replace"))
        pending = [Path(source) for source in self.sources]
        seen = set(pending)
        while pending:
            file = pending.pop()
            text = file.read_bytes()
            digest.update(hashlib.sha256(text).digest())
            for name in _INCLUDE.findall(text):
                places = (
                    Path(folder, os.fsdecode(name)) for folder in (str(file.parent), *self.include_dirs)
                )
                for header in (place.resolve() for place in places if place.is_file()):
                    if header not in seen:
                        seen.add(header)
                        pending.append(header)
        return digest.hexdigest()
