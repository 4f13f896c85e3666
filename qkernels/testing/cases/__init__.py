"""The one list of cases that every backend runs: each CPU instruction set, CUDA, and the CUDA emulator.

A case is a small record whose ``str`` is its test id. ``case.inputs(device)`` gives the keyword arguments of
the function under test, the same each time, and :mod:`qkernels.testing.checks` judges the result. The
``LARGE_*`` lists cross tile, chunk and thread boundaries and cost far more than the others. The ``BAD_*``
lists hold what a CPU refuses and a GPU answers with NaN.
"""

from qkernels.qtensor import matrix_shape
from qkernels.testing.cases.attention import ATTENTION, LARGE_ATTENTION, AttentionCase
from qkernels.testing.cases.casts import (
    BAD_IDS,
    BATCHED_CASTS,
    CASTS,
    EMBEDDINGS,
    HADAMARDS,
    LARGE_CASTS,
    LARGE_HADAMARDS,
    LARGE_ROTATED_CASTS,
    ROTATED_CASTS,
    STORED,
    AdapterCase,
    CastCase,
    EmbeddingCase,
    HadamardCase,
    StoredCase,
)
from qkernels.testing.cases.formats import FORMATS
from qkernels.testing.cases.fused import FUSED, LARGE_FUSED, FusedCase
from qkernels.testing.cases.inputs import (
    DTYPES,
    INTEGERS_OF_SIZE,
    SCALES,
    VALUES,
    Case,
    given_parts,
    on_threads,
    place,
    random_bits,
    sample,
    stored,
)
from qkernels.testing.cases.products import (
    BAD_OFFSETS,
    GPU_GROUPED,
    GPU_PRODUCTS,
    GROUPED,
    LARGE_GROUPED,
    LARGE_PRODUCTS,
    PRODUCTS,
    GroupedCase,
    ProductCase,
)

__all__ = [
    "ATTENTION",
    "BAD_IDS",
    "BAD_OFFSETS",
    "BATCHED_CASTS",
    "CASTS",
    "DTYPES",
    "EMBEDDINGS",
    "FORMATS",
    "FUSED",
    "GPU_GROUPED",
    "GPU_PRODUCTS",
    "GROUPED",
    "HADAMARDS",
    "INTEGERS_OF_SIZE",
    "LARGE_ATTENTION",
    "LARGE_CASTS",
    "LARGE_FUSED",
    "LARGE_GROUPED",
    "LARGE_HADAMARDS",
    "LARGE_PRODUCTS",
    "LARGE_ROTATED_CASTS",
    "PRODUCTS",
    "ROTATED_CASTS",
    "SCALES",
    "STORED",
    "VALUES",
    "AdapterCase",
    "AttentionCase",
    "Case",
    "CastCase",
    "EmbeddingCase",
    "FusedCase",
    "GroupedCase",
    "HadamardCase",
    "ProductCase",
    "StoredCase",
    "given_parts",
    "matrix_shape",
    "on_threads",
    "place",
    "random_bits",
    "sample",
    "stored",
]
