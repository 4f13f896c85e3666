"""Finding tools and choosing architectures. Small scripts stand in for toolkits of other versions."""

import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from qkernels.extension import (
    Extension,
    ExtensionError,
    ExtensionWarning,
    archs,
    jit,
    kernels,
    native,
    toolchain,
)
from qkernels.extension.nvcc_wrapper import retarget

from .support import write_program


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describe a machine: its nvcc, torch's CUDA version, and its cards' compute capabilities."""

    def describe(nvcc="12.8", torch_cuda="12.8", cards=()):
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
        if nvcc:
            write_program(
                tmp_path / "cuda" / "bin" / "nvcc",
                f'case "$1" in --version) echo "release {nvcc}, V{nvcc}.1";;\n'
                "--list-gpu-code) echo sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120;; esac",
            )
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: torch_cuda is not None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index])

    return describe


def test_missing_tools_are_named(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    for find, cure in [
        (toolchain.find_compiler, r"install g\+\+"),
        (toolchain.find_ninja, "pip install ninja"),
        (toolchain.find_cuda, "CUDA_HOME=.* has no bin/nvcc"),
        (toolchain.require_python_headers, "python3-dev"),
    ]:
        with pytest.raises(ExtensionError, match=cure):
            find()


@pytest.mark.parametrize(
    "setting, cards, expected",
    [
        ("", [], "sm_80 sm_89 sm_90a compute_89"),
        ("", [(8, 6), (9, 0)], "sm_86 sm_90a compute_90"),
        ("native", [(12, 1)], "compute_120"),
        ("8.0;9.0 12.0+PTX", [(8, 6)], "sm_80 sm_90a sm_120 compute_120"),
        ("Ampere;10.0a", [], "sm_80 sm_86 sm_100a compute_86"),
    ],
)
def test_architectures(machine, monkeypatch, setting, cards, expected):
    machine(cards=cards)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    assert archs.choose(toolchain.find_cuda()) == expected.split()


@pytest.mark.parametrize("setting, named", [("sm_80", "'sm_80'"), ("8.0;7.0", "cannot compile for sm_70")])
def test_a_wrong_architecture_is_named(machine, monkeypatch, setting, named):
    machine()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    with pytest.raises(ExtensionError, match=named):
        archs.choose(toolchain.find_cuda())


def test_which_code_a_card_runs():
    built = ["sm_80", "sm_89", "sm_90a", "compute_89"]
    expected = {75: None, 80: "sm_80", 86: "sm_80", 89: "sm_89", 90: "sm_90a", 120: "compute_89"}
    assert {card: archs.code_for(card, built) for card in expected} == expected


def test_only_files_named_after_a_target_are_retargeted(tmp_path):
    flags, source = (
        ["nvcc", "-gencode=arch=compute_80,code=sm_80", "-fmad=false", "-c"],
        tmp_path / "a_sm90a.cu",
    )
    assert retarget([*flags, "a.cu"]) == [*flags, "a.cu"]
    hopper = "-gencode=arch=compute_90a,code=sm_90a"
    source.write_text("// Nothing about nvcc: -fmad=true\n")
    assert retarget([*flags, str(source)]) == ["nvcc", "-fmad=false", "-c", str(source), hopper]
    source.write_text("// nvcc: -fmad=true\n")
    assert retarget([*flags, str(source)]) == ["nvcc", "-c", str(source), "-fmad=true", hopper]


@pytest.mark.parametrize(
    "setting, cards, installed, files",
    [
        ("9.0", [], True, "sm90a"),
        ("8.0 9.0", [], False, ""),
        ("8.0+PTX", [], True, ""),
        ("10.0 12.0+PTX", [], True, "sm100a sm120a"),
        ("", [(9, 0)], True, "sm90a"),
        ("", [], True, "sm100a sm120a sm90a"),
    ],
)
def test_cutlass_kernels_need_cutlass_and_their_card(
    machine, tmp_path, monkeypatch, setting, cards, installed, files
):
    machine(cards=cards)
    for name in ("module.cpp", "cast.cu", "sm90a", "sm100a", "sm120a"):
        (tmp_path / (name if "." in name else f"gemm_{name}.cu")).touch()
    monkeypatch.setattr(kernels, "CSRC", tmp_path)
    monkeypatch.setattr(kernels, "find_cutlass", lambda: tmp_path / "cutlass" if installed else None)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    recipe = kernels.CudaKernels().recipe()
    names = [*(f"gemm_{target}.cu" for target in files.split()), "cast.cu", "module.cpp"]
    assert recipe.sources == tuple(str(tmp_path / name) for name in names)
    built = bool(files)
    assert (
        recipe.cxx_flags.count("-DQK_WITH_CUTLASS") == recipe.nvcc_flags.count("-DQK_WITH_CUTLASS") == built
    )


@pytest.fixture
def jit_choice(monkeypatch):
    """Which kernels qkernels' JIT would compile, without compiling them."""
    monkeypatch.setattr(torch._C, "_dispatch_get_all_op_names", list)
    monkeypatch.setattr(jit, "load", lambda recipe: SimpleNamespace(kind="cuda" if recipe.cuda else "cpu"))
    return lambda: native._Kernels().build_jit().kind


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "setting, described, expected",
    [
        ("", {}, "cpu"),
        ("", {"nvcc": None}, "cpu"),
        ("", {"cards": [(9, 0)]}, "cuda"),
        ("", {"cards": [(9, 0)], "torch_cuda": "13.0"}, "cuda"),
        ("0", {"cards": [(9, 0)]}, "cpu"),
        ("1", {"nvcc": "13.0"}, "cuda"),
    ],
)
def test_the_jit_builds_cuda_when_a_gpu_is_visible(
    machine, jit_choice, monkeypatch, setting, described, expected
):
    machine(**described)
    monkeypatch.setenv("QKERNELS_CUDA", setting)
    assert jit_choice() == expected


@pytest.mark.parametrize(
    "nvcc, cause", [(None, "has no bin/nvcc"), ("11.8", "too old"), ("13.0", r"CUDA 13\.0.*CUDA 12\.8")]
)
def test_a_gpu_is_never_left_out_silently(machine, jit_choice, nvcc, cause):
    machine(nvcc=nvcc, cards=[(9, 0)])
    with pytest.warns(ExtensionWarning, match=f"without its CUDA kernels.*{cause}"):
        assert jit_choice() == "cpu"


@pytest.mark.parametrize("setting, cause", [("1", "has no bin/nvcc"), ("yes", "must be 0 or 1; got 'yes'")])
def test_required_cuda_is_an_error_without_nvcc(machine, jit_choice, monkeypatch, setting, cause):
    machine(nvcc=None)
    monkeypatch.setenv("QKERNELS_CUDA", setting)
    with pytest.raises(ExtensionError, match=cause):
        jit_choice()


def test_a_users_cuda_extension_needs_torchs_major_version(machine, tmp_path):
    machine(nvcc="13.0")
    with pytest.raises(ExtensionError, match=r"CUDA 13\.0.*does not match torch's CUDA 12\.8"):
        Extension("mine", tmp_path, ["kernel.cu"]).load()
