"""llm-compressor's GPTQ, with activation order and MSE scales. It runs in an environment of its own.

Usage: with_llmcompressor.py MODEL BITS WINDOWS.pt OUT.pt
"""

import sys
import time

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM


def main(name: str, bits: str, windows: str, out: str) -> None:
    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.load(windows)
    weights = QuantizationArgs(
        num_bits=int(bits),
        symmetric=False,
        strategy="group",
        group_size=64,
        actorder="weight",
        observer="mse",
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    data = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    start = time.process_time()
    oneshot(model=model, recipe=recipe, dataset=data, num_calibration_samples=len(ids))
    seconds = time.process_time() - start
    # The weights now hold their rounded values, and the scales lie beside them.
    rounded = {key: tensor for key, tensor in model.state_dict().items() if key.endswith(".weight")}
    torch.save({"weights": rounded, "seconds": seconds}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
