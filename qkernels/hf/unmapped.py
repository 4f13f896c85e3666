"""Having transformers read a checkpoint rather than map it.

Every page of a mapped file that is touched stays in the process until its last tensor is freed. So a model
that keeps even one float norm would hold the whole float checkpoint.
"""

from __future__ import annotations

import functools
from typing import Any

from transformers import modeling_utils

_safe_open = modeling_utils.safe_open


class Unmapped(str):
    """The path of a file to be read. Any other path is opened as before."""


@functools.wraps(_safe_open, updated=())
def _open(path: Any, *args: Any, **options: Any) -> Any:
    if isinstance(path, Unmapped):
        options["backend"] = "pread"
    return _safe_open(path, *args, **options)


modeling_utils.safe_open = _open  # No option and no hook of a quantizer chooses the backend.
