"""Reads the SASS of the built extension: the instructions we meant are there, and no kernel spills."""

import dataclasses
import os
import re
import shutil
import subprocess

import pytest

import qkernels as qk
from qkernels.extension.toolchain import package_dirs

pytestmark = pytest.mark.slow

# Patterns of mangled names: MathE<n> and ScalesE<n> are the n-th of those enums in product_plan.h, and
# DecoderILi<n> decodes n bits.
GEMV, GEMM, GEMM_DECODE = "11gemv_kernel", "11gemm_kernel", "18gemm_decode_kernel"
INT4, CUTLASS = "16gemm_int4_kernel", "14cutlass_kernel"
MMA_SYNC = f"({GEMV}|{GEMM}|{GEMM_DECODE}|{INT4})"
VECTOR_CASTS = (
    r"\d(cast_flat|cast_tiled|tensor_maxima|dequantize_vectors|fused_one_pass|fused_staged|hadamard_chunks)I"
)
TUNED = [80, 89, 90]  # The default build's.

INSTRUCTION = re.compile(r"/\*(\w{4,})\*/\s+(?:@!?U?P\w )?(.*?) *;.*\n\s+/\* 0x(\w+)")


@dataclasses.dataclass
class Instruction:
    address: int
    text: str
    control: int  # Bits 105 and up of the encoding, which cuobjdump prints but does not explain.

    @property
    def counter(self):
        """The one of six that is held until this instruction's result arrives."""
        return self.control >> 5 & 7

    def waits_for(self, counter):
        return bool(self.control >> 11 + counter & 1)


class Binary:
    def __init__(self, path):
        folders = [str(folder) for nvidia in package_dirs("nvidia") for folder in nvidia.glob("*/bin")]
        self.path, self.search = path, os.pathsep.join([*folders, os.environ["PATH"]])
        if not all(shutil.which(tool, path=self.search) for tool in ("cuobjdump", "nvdisasm")):
            pytest.skip("needs `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`")
        self.stacks = {
            (arch, name): int(stack)
            for arch, text in self.dump("-res-usage")
            for name, stack in re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", text)
        }
        self.listings = {}
        for arch, text in self.dump("-sass"):
            for listing in text.split("Function : ")[1:]:
                self.listings[arch, listing.split(maxsplit=1)[0]] = listing

    def dump(self, option):
        """The output, cut by architecture."""
        command = [shutil.which("cuobjdump", path=self.search), option, self.path]
        output = subprocess.check_output(command, text=True, env=os.environ | {"PATH": self.search})
        parts = re.split(r"^arch = sm_(\d+)\w?$", output, flags=re.MULTILINE)
        return zip(map(int, parts[1::2]), parts[2::2], strict=True)

    def kernels(self, pattern, archs=None):
        """The (arch, name) of each kernel that matches, of which there must be some."""
        # For Blackwell a build may have CUTLASS's kernels alone.
        family = CUTLASS if CUTLASS in pattern else GEMV
        built = {arch for arch, name in self.stacks if family in name and (archs is None or arch in archs)}
        if not built:
            pytest.skip("this build leaves these kernels out")
        found = [(arch, name) for arch, name in self.stacks if arch in built and re.search(pattern, name)]
        assert {arch for arch, _ in found} == built
        return found

    def inner_loop(self, kernel):
        """The shortest loop that holds a tensor-core instruction."""
        code = [
            Instruction(int(address, 16), text, int(high, 16) >> 41)
            for address, text, high in INSTRUCTION.findall(self.listings[kernel])
        ]
        jumps = [(re.match(r"BRA.*0x(\w+)", one.text), one.address) for one in code]
        loops = [code[int(jump[1], 16) // 16 : end // 16 + 1] for jump, end in jumps if jump]
        return min((loop for loop in loops if any("MMA" in one.text for one in loop)), key=len)


@pytest.fixture(scope="module")
def binary():
    info = qk.info()
    if not info["cuda_archs"]:
        pytest.skip("this build has no CUDA kernels")
    return Binary(info["path"])


@pytest.mark.parametrize(
    ("pattern", "archs", "instruction"),
    [
        (f"{MMA_SYNC}.*MathE0", None, "IMMA.16832.S8.S8"),
        (f"{MMA_SYNC}.*MathE[13]", [89], "QMMA.16832.F32.E4M3.E4M3"),
        (f"{MMA_SYNC}.*MathE2", [89], "QMMA.16832.F32.E5M2.E5M2"),
        (f"{MMA_SYNC}.*(Decoder|MathE5)", None, "HMMA.16816.F32.BF16"),
        (f"{GEMV}.*(MathE0|DecoderILi[48])", None, r"LDG\S*LTC128B\S*\.128"),
        (f"{GEMM_DECODE}.*DecoderILi[48]", None, r"LDG\S*LTC128B\S*\.128"),
        (f"({GEMM}.*MathE0|{GEMM_DECODE})", None, r"LDGSTS\S*\.128"),
        (f"({GEMM}.*MathE0|{INT4})", None, r"LDSM\.16\.M88\.4"),
        (f"{INT4}I13__nv_bfloat16", None, r"HMMA\.16816\.F32\.BF16"),
        (f"{INT4}I6__half", None, r"HMMA\.16816\.F32 "),
        (f"({GEMV}|{INT4}|add_splits)", None, r"STG\S*\.64"),
        (f"{CUTLASS}.*S32S8S8", [90], "IGMMA.64x(32|128)x32.S8.S8"),
        (f"{CUTLASS}.*F32E4M3E4M3", [90], "QGMMA.64x(32|128)x32.F32.E4M3.E4M3"),
        (CUTLASS, [90], r"UTMALDG\S*MULTICAST"),
        (CUTLASS, [90], "USETMAXREG"),
        (f"{CUTLASS}.*DenseIaLi", [100], "UTCIMMA.2CTA"),
        (
            f"{CUTLASS}.*sm100\\d+(Dense|BlockScaled)IN7cutlass\\d+(float_e4m3|mx_float8)",
            [100],
            "UTCQMMA.2CTA",
        ),
        (f"{CUTLASS}.*_float4_t", [100], "UTCOMMA.2CTA"),
        (f"{CUTLASS}.*sm1204E4m3", [120], "QMMA.16832.F32.E4M3.E4M3"),
        (f"{CUTLASS}.*mx_float8_t", [120], "QMMA.SF.16832.F32.E4M3.E4M3"),
        (f"{CUTLASS}.*_float4_t", [120], "OMMA.SF.16864.F32.E2M1.E2M1"),
        (VECTOR_CASTS.replace("dequantize_vectors|", ""), None, r"LDG\S*\.128"),
        ("(dequantize_vectors|hadamard_chunks|pack_values)", None, r"STG\S*\.128"),
    ],
)
def test_instruction_is_there(binary, pattern, archs, instruction):
    kernels = binary.kernels(pattern, archs)
    assert [kernel for kernel in kernels if not re.search(instruction, binary.listings[kernel])] == []


def test_every_kernel_keeps_everything_in_registers(binary):
    assert binary.kernels(GEMV)
    assert {kernel: size for kernel, size in binary.stacks.items() if size} == {}


def test_gemv_computes_while_its_loads_are_in_flight(binary):
    """Results are right wherever ptxas puts the wait, but after the loads it would cost a trip to memory."""
    for kernel in binary.kernels(f"{GEMV}.*(MathE0|Decoder)", TUNED):
        loop = binary.inner_loop(kernel)
        loads = [i for i, one in enumerate(loop) if one.text.startswith("LDG")]
        counters = {loop[i].counter for i in loads}
        waits = [i for i, one in enumerate(loop) if any(map(one.waits_for, counters))]
        first_mma = next(i for i, one in enumerate(loop) if "MMA" in one.text)
        assert max(waits) < min(loads) <= max(loads) < first_mma, kernel


@pytest.mark.parametrize(
    ("bits", "scales", "limit"), [(8, "[01]", 7), (4, "[01]", 8), (8, "2", 8), (4, "2", 9)]
)
def test_gemv_leaves_issue_slots_free(binary, bits, scales, limit):
    """An H100 can issue about 10 instructions for each byte that its memory delivers. This is for bf16 x."""
    for rows in (32, 64):
        for kernel in binary.kernels(f"{GEMV}.*DecoderILi{bits}.*ScalesE{scales}.*Li{rows}ELb0", [90]):
            assert len(binary.inner_loop(kernel)) / (rows // 8 * 16) <= limit, kernel


@pytest.mark.parametrize(
    ("scales", "rows", "limit"),
    [
        ("AnyScalesILi1", 8, 3.6),  # Blocks of 128 or more.
        ("AnyScalesILi2", 8, 4),  # Of 64.
        ("ScaleVectors", 8, 4),  # Of 32.
        ("AnyScalesILi4", 8, 5.2),  # Of 32, ragged or unaligned.
        ("AnyScalesILi1", 16, 4.2),
        ("AnyScalesILi2", 16, 4.7),
        ("ScaleVectors", 16, 5),
        ("AnyScalesILi4", 16, 6.2),
    ],
)
def test_4_bit_integers_take_few_instructions(binary, scales, rows, limit):
    """For each byte of codes. A lane's 4 bytes meet every 8 rows of x in one mma."""
    for kernel in binary.kernels(f"{INT4}.*Li{rows}E.*{scales}", [90]):
        loop = binary.inner_loop(kernel)
        assert len(loop) <= limit * 32 / rows * sum(one.text.startswith("HMMA") for one in loop), kernel


def test_4_bit_scales_have_a_step_to_arrive(binary):
    """Nothing waits for them between their loads and the step's first mma."""
    for kernel in binary.kernels(INT4, TUNED):
        loop = binary.inner_loop(kernel)
        counters = set()
        for one in loop + loop:
            if one.text.startswith("LDG."):
                counters.add(one.counter)
            elif one.text.startswith("HMMA"):
                counters.clear()
            else:
                assert not any(map(one.waits_for, counters)), (kernel, one)


def test_block_fp8_scales_each_sum_in_one_instruction(binary):
    for kernel in binary.kernels(f"{CUTLASS}.*hopper\\d+(Grouped)?Blocks", [90]):
        names = [one.text.split()[0] for one in binary.inner_loop(kernel)]
        assert names.count("FFMA") >= 64 > names.count("FMUL") + names.count("FADD"), kernel
