"""llama.cpp's side: a transformers Llama as a GGUF file, its speed and its logits."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from qkernels.model.language import Speed


def write_gguf(model: Any, kind: str, path: Path) -> None:
    """Every matrix is rounded by the gguf package, the embedding included. There is no tokenizer."""
    config, ggml_type = model.config, gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values, stored_name = parameter.detach().float(), names.get_name(name, try_suffixes=(".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It turns neighbours, and not a head's halves.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if values.dim() == 1:
            writer.add_tensor(stored_name, values.numpy())
        else:
            writer.add_tensor(stored_name, gguf.quantize(values.numpy(), ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").rename(path)


def speed(prefix: Path, path: Path, threads: int, prompt: int, steps: int) -> Speed:
    """One run of llama-bench, after its own warm-up."""
    options = {"-m": path, "-t": threads, "-p": prompt, "-n": steps, "-r": 1, "-o": "json"}
    command = [prefix / "bin" / "llama-bench", *(str(word) for pair in options.items() for word in pair)]
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return Speed(*(result["avg_ts"] for result in results))


def logits(prefix: Path, path: Path, window: Tensor) -> Tensor:
    command = [prefix / "bin" / "logits", path, str(len(window))]
    done = subprocess.run(command, input=window.int().numpy().tobytes(), check=True, capture_output=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(len(window), -1)
