"""What is measured, and what it should reach."""

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
INT3, INT4, INT8 = (f"int{bits}:1:64:fp16:floor:zp" for bits in (3, 4, 8))
BEST = "rounding=gptq,smooth=auto,rotate=auto"
STATIC, MIXED = f"int8/int8_tensor,{BEST},static", f"{INT3}+{INT4}+{INT8},{BEST},bits=4.0"
GPTQ, PEER = f"{INT4},rounding=gptq", "llm-compressor int4"

MOST_KL = {
    f"{INT4},{BEST}": 0.055,
    f"{INT3},{BEST}": 0.26,
    f"mxfp4/mxfp4,{BEST}": 0.25,
    f"nvfp4/nvfp4,{BEST}": 0.15,
    STATIC: 0.02,
}
# The table of which recipe to use. These are kept, to be timed.
ADVISED = (
    "int8/int8",
    "int4_group/int8_group,rounding=search",
    f"{INT4},{BEST}",
    MIXED,
    f"nvfp4/nvfp4,{BEST}",
)
# The plot's lines. Each holds recipes whose inputs stay float.
LINES = {
    "qkernels, nearest": (INT3, INT4),
    "GGUF, no importance matrix": ("GGUF Q4_0", "GGUF Q4_1", "GGUF Q5_0"),
    "llm-compressor, GPTQ": ("llm-compressor int3", PEER),
    'qkernels, "gptq" and "auto"': (f"{INT3},{BEST}", MIXED, f"{INT4},{BEST}"),
}
ALL = tuple(dict.fromkeys(("fp32", *MOST_KL, GPTQ, *ADVISED, *(n for own in LINES.values() for n in own))))
