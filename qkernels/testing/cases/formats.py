"""The formats that cases name: the package's own, and others composed to be awkward."""

from qkernels import formats
from qkernels.formats import Format

# Blocks that split a byte, a vector or a warp, and every pairing of element kind and scale kind.
_COMPOSED = {
    "int8_1x1": Format("int8", (1, 1)),
    "int8_3x5": Format("int8", (3, 5)),
    "int8_columns": Format("int8", (-1, 1)),
    "int8_1x64": Format("int8", (1, 64)),
    "int8_rows_e8m0": Format("int8", (1, -1), "e8m0", "rceil"),
    "int8_1x24_e4m3": Format("int8", (1, 24), "e4m3"),
    "int4_rows": Format("int4"),
    "int4_1x7": Format("int4", (1, 7)),
    "int4_2x32_e4m3": Format("int4", (2, 32), "e4m3"),
    "nf4_tensor": Format("nf4", (-1, -1)),
    "nf4_1x3_e4m3": Format("nf4", (1, 3), "e4m3"),
    "e4m3_2rows": Format("e4m3", (2, -1)),
    "e4m3_1x256": Format("e4m3", (1, 256)),
    "e4m3_1x16_e4m3": Format("e4m3", (1, 16), "e4m3"),
    "e4m3_32x32_ceil": Format("e4m3", (32, 32), "e8m0", "ceil"),
    "e5m2_1x8_even": Format("e5m2", (1, 8), "e8m0", "even"),
    "e5m2_tensor_e4m3": Format("e5m2", (-1, -1), "e4m3"),
    "e3m2_1x5": Format("e3m2", (1, 5)),
    "e3m2_tensor_e8m0": Format("e3m2", (-1, -1), "e8m0"),
    "e2m3_all_x6_rceil": Format("e2m3", (-1, 6), "e8m0", "rceil"),
    "e2m1_1x32_rceil": Format("e2m1", (1, 32), "e8m0", "rceil"),
    "e2m1_1x33_even": Format("e2m1", (1, 33), "e8m0", "even"),
    # Every width and both 16-bit scales, in blocks of whole vectors and in ragged ones.
    "int2_1x64_fp16": Format("int2", (1, 64), "fp16"),
    "int3_1x32_bf16": Format("int3", (1, 32), "bf16"),
    "int5_1x11_e4m3": Format("int5", (1, 11), "e4m3"),
    "int6_rows_bf16": Format("int6", (1, -1), "bf16"),
    "int7_tensor_fp16": Format("int7", (-1, -1), "fp16"),
    "int8_rows_fp16": Format("int8", (1, -1), "fp16"),
    "e4m3_1x128_bf16": Format("e4m3", (1, 128), "bf16"),
    "nf4_2x20_fp16": Format("nf4", (2, 20), "fp16"),
    # Zero points, at every width and under every shape of block.
    "int2_1x7_zp": Format("int2", (1, 7), zero_point=True),
    "int3_1x128_fp16_zp": Format("int3", (1, 128), "fp16", zero_point=True),
    "int4_1x32_bf16_zp": Format("int4", (1, 32), "bf16", zero_point=True),
    "int5_4x32_fp16_zp": Format("int5", (4, 32), "fp16", zero_point=True),
    "int6_columns_zp": Format("int6", (-1, 1), zero_point=True),
    "int7_3x5_bf16_zp": Format("int7", (3, 5), "bf16", zero_point=True),
    "int8_rows_zp": Format("int8", zero_point=True),
    "int8_tensor_fp16_zp": Format("int8", (-1, -1), "fp16", zero_point=True),
}
NAMED = formats.FORMATS
FORMATS = {**NAMED, **_COMPOSED}
# A product may also name these, each of which reaches a part of the CUDA kernels that the others do not.
OPERAND_FORMATS = FORMATS | {
    "nf4_2x32_fp16": Format("nf4", (2, 32), "fp16"),
    "int4_2x64_zp": Format("int4", (2, 64), zero_point=True),
}
