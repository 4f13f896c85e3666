"""Quantizing the model in each contender's way, and scoring it against the float one."""

import argparse
import copy
import subprocess
import time
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkernels as qk
from qkernels.cli.compare import parse_recipe
from qkernels.model import language
from qkernels.model.fidelity import fidelity, predictions

from .rows import ADVISED


def kept(work: Path, recipe: str) -> Path:
    """The folder of an advised recipe's model."""
    return work / f"advised-{ADVISED.index(recipe)}"


class Scorer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.tokenizer = args, AutoTokenizer.from_pretrained(args.model)
        self.original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        self.scored = self._windows(args.text, 0, 8)
        self.calibration = self._windows(args.calibration, args.first_window, 16)
        self.exact = list(predictions(self.original, self.scored))

    def _windows(self, path: Path, first: int, count: int) -> Tensor:
        size = language.window_size(self.original.config)
        tokens = language.encode(self.tokenizer, language.read_text(path, (first + count) * size))
        return language.windows(tokens[first * size :], size, count, path)

    def _with_gguf(self, model: Any, name: str) -> dict[str, float]:
        kind = gguf.GGMLQuantizationType[name]
        for layer in model.base_model.modules():
            if isinstance(layer, torch.nn.Linear):
                values = gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind)
                layer.weight.data = torch.from_numpy(values)
        count, size = gguf.GGML_QUANT_SIZES[kind]
        return {"bits": 8 * size / count}

    def _with_llmcompressor(self, model: Any, bits: int) -> dict[str, float]:
        windows, out = self.args.work / "windows.pt", self.args.work / "llmcompressor.pt"
        torch.save(self.calibration, windows)
        script = Path(__file__).with_name("with_llmcompressor.py")
        subprocess.run(
            [self.args.llmcompressor, script, self.args.model, str(bits), windows, out], check=True
        )
        result = torch.load(out)
        model.load_state_dict(result["weights"])
        out.unlink()
        # It packs its zero points, and would store a 16-bit model's scales in 16 bits.
        return {"bits": bits + (16 + bits) / 64, "seconds": result["seconds"]}

    def _with_qkernels(self, model: Any, recipe: str) -> dict[str, float]:
        start, arguments = time.process_time(), parse_recipe(recipe)
        uses_data = arguments.rounding == "gptq" or arguments.smooth is not None or arguments.static
        calibrate = language.calibration(self.calibration) if uses_data else None
        report = qk.quantize_model(model, **arguments._asdict(), calibrate=calibrate)
        result = {"bits": report.bits, "seconds": time.process_time() - start}
        (self.args.work / "report.txt").write_text(f"{recipe}\n{report}\n", encoding="utf-8")
        if recipe in ADVISED:
            qk.save(model, kept(self.args.work, recipe))
        return result

    def __call__(self, name: str) -> dict[str, Any]:
        if name == "fp32":
            return {"bits": 32, **fidelity(self.exact, None)._asdict()}
        model, (tool, _, kind) = copy.deepcopy(self.original), name.partition(" ")
        if tool == "GGUF":
            result = self._with_gguf(model, kind)
        elif tool == "llm-compressor":
            result = self._with_llmcompressor(model, int(kind.removeprefix("int")))
        else:
            result = self._with_qkernels(model, name)
        return result | fidelity(predictions(model, self.scored), self.exact)._asdict()
