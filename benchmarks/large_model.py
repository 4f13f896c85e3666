"""The peak memory and CPU time of `qkernels quantize` on a random bf16 Llama of Llama-2-7B's shape.

    python benchmarks/large_model.py FOLDER [--layers 4 32] [-- OPTIONS OF QUANTIZE]

With 32 layers the folder needs 21 GB for a while. The exit status is 1 if a run takes 6 GB or more.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 32000}
MOST_GB = 6


def write_model(folder: Path, layers: int) -> None:
    """A file for each block. All hold the same values, which costs the command as much as any others."""
    import torch
    from safetensors.torch import save_file

    width, hidden = SIZES["hidden_size"], SIZES["intermediate_size"]

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape).mul_(0.02).bfloat16()

    block = {f"self_attn.{name}_proj": random(width, width) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": random(hidden, width) for name in ("gate", "up")}
    block["mlp.down_proj"] = random(width, hidden)
    block |= {f"{name}_layernorm": random(width) + 1 for name in ("input", "post_attention")}
    ends = {name: random(SIZES["vocab_size"], width) for name in ("model.embed_tokens", "lm_head")}
    parts = [ends | {"model.norm": random(width) + 1}]
    parts += [{f"model.layers.{index}.{name}": t for name, t in block.items()} for index in range(layers)]
    files = {}
    for index, part in enumerate(parts):
        tensors, file = {f"{name}.weight": t for name, t in part.items()}, f"model-{index}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | SIZES | {"num_hidden_layers": layers}))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", nargs="+", type=int, default=[4, 16, 32])
    parser.add_argument("options", nargs="*", default=["--weight", "int4_zp", "--rounding", "search"])
    args, passed = parser.parse_intermixed_args(), True
    for layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            # In a process of its own, since a child's peak starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_model, Path(folder), layers).result()
            size = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e9
            command = [sys.executable, "-m", "qkernels", "quantize", folder, "--out", f"{folder}/out"]
            with subprocess.Popen([*command, *args.options], stdout=subprocess.DEVNULL) as child:
                _, status, usage = os.wait4(child.pid, 0)
        if status:
            return 1
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{layers} layers, {size:.1f} GB of floats: peak {peak:.2f} GB, {seconds:.0f} s of CPU",
            flush=True,
        )
        passed &= peak < MOST_GB
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
