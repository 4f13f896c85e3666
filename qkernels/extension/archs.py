"""Choose the GPU architectures to compile for: `sm_89` is machine code, `compute_89` is PTX."""

import os
import re

import torch

from .errors import ExtensionError
from .toolchain import CudaToolkit

# PTX for sm_90a runs on no later card, so newer ones get Ada's, which has the FP8 instructions.
_WITHOUT_GPU = "8.0 8.9+PTX 9.0a"
# The family names that torch accepts in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def _visible(toolkit: CudaToolkit) -> set[str]:
    cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    wanted = {10 * major + minor for major, minor in cards}
    # A card that is newer than the toolkit runs the newest PTX that the toolkit can write.
    known = {max((c for c in toolkit.capabilities if c <= card), default=card) for card in wanted}
    return {f"sm_{card}" for card in wanted & known} | {f"compute_{max(known)}"}


def _listed(text: str) -> set[str]:
    archs = set()
    for entry in re.findall(r"[^;,\s]+", text):
        if entry in _FAMILIES:
            archs |= _listed(_FAMILIES[entry])
        elif match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry):
            archs |= {f"{kind}_{match[1]}{match[2]}" for kind in (["sm", "compute"] if match[3] else ["sm"])}
        else:
            raise ExtensionError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; entries look like 8.0, 9.0a or 12.0+PTX"
            )
    return archs


def _capability(arch: str) -> int:
    return int(arch.partition("_")[2].rstrip("af"))


def _named() -> set[str]:
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    return _listed("" if text == "native" else text)


def choose(toolkit: CudaToolkit) -> list[str]:
    """TORCH_CUDA_ARCH_LIST's architectures; else those of the visible GPUs; else Ampere to Hopper and PTX."""
    archs = _named() or (_visible(toolkit) if torch.cuda.is_available() else _listed(_WITHOUT_GPU))
    if unknown := sorted(arch for arch in archs if _capability(arch) not in toolkit.capabilities):
        raise ExtensionError(
            f"{toolkit} cannot compile for {', '.join(unknown)}; change TORCH_CUDA_ARCH_LIST or CUDA_HOME"
        )
    # sm_90a runs on exactly the cards that sm_90 does, and adds wgmma.
    archs = {"sm_90a" if arch == "sm_90" else arch for arch in archs}
    return sorted(archs, key=lambda arch: (arch.startswith("compute"), _capability(arch), arch))


def cards(toolkit: CudaToolkit) -> set[int]:
    """The compute capabilities that a build is meant for. One for no card in particular is meant for all."""
    if _named() or torch.cuda.is_available():
        return {_capability(arch) for arch in choose(toolkit) if arch.startswith("sm")}
    return set(toolkit.capabilities)


def gencode_flags(archs: list[str]) -> list[str]:
    return [f"-gencode=arch=compute_{arch.partition('_')[2]},code={arch}" for arch in archs]


def code_for(capability: int, archs: list[str]) -> str | None:
    """Which of `archs` the driver runs on a card: machine code of its own generation, or else older PTX."""

    def runs(arch: str) -> bool:
        built = _capability(arch)
        if arch.endswith("a"):
            return built == capability
        portable = arch.startswith("compute") and not arch.endswith("f")
        return built <= capability and (portable or built // 10 == capability // 10)

    return max(filter(runs, archs), key=lambda arch: (arch.startswith("sm"), _capability(arch)), default=None)
