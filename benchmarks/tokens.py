"""A language model's tokens a second, through transformers' own `forward` and `generate`."""

import time
from typing import Any

from torch import Tensor

from qkernels.model.language import Speed


def speed(model: Any, prompt: Tensor, steps: int) -> Speed:
    """As in llama-bench, prefill computes the last logits only, and generation starts from one token.

    Unlike there, generation includes choosing each token, and all that `generate` does before its loop.
    """
    model(prompt[:, :1])  # llama-bench warms up too.
    start = time.perf_counter()
    model(prompt, logits_to_keep=1)
    middle = time.perf_counter()
    output = model.generate(prompt[:, :1], max_new_tokens=steps, do_sample=False, eos_token_id=None)
    assert output.shape == (1, 1 + steps)
    return Speed(prompt.shape[1] / (middle - start), steps / (time.perf_counter() - middle))
