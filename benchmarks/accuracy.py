"""The perplexity of really quantized language models, beside what each recipe should reach.

    python benchmarks/accuracy.py EVAL.txt CALIBRATION.txt

The reference figures are for WikiText-2's word-level test.txt and valid.txt: 8 windows of 512 tokens scored,
4 calibrated on. The last column compares each real layer with its simulation on the text's first tokens, as
a share of the product's error bound. The exit status is 1 if a target is missed or that share exceeds 1.
"""

import argparse
import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qkernels as qk
from qkernels.algorithms.recipe import needs_data
from qkernels.cli.compare import parse_recipe
from qkernels.model import language

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
FP32 = (32.28, 21.19)

# A reference perplexity for each model, and the least and greatest change from it that passes.
TARGETS = {
    "int8/int8": None,
    "int8/int8,smooth=0.5": ((32.6, None), -1, 0),
    "int8/int8,smooth=auto": (FP32, -0.015, 0.015),
    "int8/int8_tensor,smooth=auto,static": ((33.54, 24.57), -1, 0),  # ModelOpt 0.49 at its best alpha.
    "fp8/fp8": None,
    "mxfp8/mxfp8": ((32.91, 23.20), -0.03, 0.03),  # These four are torchao 0.18's casts.
    "mxfp6/mxfp6": ((36.58, 24.59), -0.03, 0.03),
    "nvfp4/nvfp4": ((37.56, 27.43), -0.03, 0.03),
    "mxfp4/mxfp4": ((77.02, 71.89), -0.08, 0.08),
    "nf4": None,
    "int8_group": None,
    "int4": None,
    "int4_group": None,
    "int4_zp": None,
}
CHECKED_ROWS = 32


@torch.no_grad()
def share_of_bound(original: torch.nn.Module, quantized: torch.nn.Module, window: torch.Tensor) -> float:
    """The largest difference between a real layer and its simulation, over (K + 4) × 2^-23 × Σ|x||w|."""
    shares = []

    def check(layer: qk.nn.Linear, args: tuple[torch.Tensor]) -> None:
        formats = (layer.weight_format, layer.input_format)
        simulated = qk.nn.Linear.from_float(
            sources[layer],
            *formats,
            smooth=layer.smooth,
            input_scale=layer.input_scale,
            input_zero_point=layer.input_zero_point,
            simulate=True,
        )
        x = args[0] if layer.smooth is None else args[0] / layer.smooth
        if layer.input_format is not None:
            x = qk.fake_quantize(
                x, layer.input_format, scale=layer.input_scale, zero_point=layer.input_zero_point
            )
        bias = None if layer.bias is None else layer.bias.abs()
        magnitude = torch.nn.functional.linear(x.abs(), layer.weight.dequantize().abs_(), bias)
        difference = (layer.forward(args[0]) - simulated(args[0])).abs()
        shares.append((difference / ((layer.in_features + 4) * 2**-23 * magnitude)).nan_to_num(0).max())

    sources = {
        m: original.get_submodule(n) for n, m in quantized.named_modules() if isinstance(m, qk.nn.Linear)
    }
    for layer in sources:
        layer.register_forward_pre_hook(check)
    quantized(window[None, :CHECKED_ROWS])
    return float(max(shares))


def verdict(model: str, recipe: str, score: float) -> tuple[str, bool]:
    target = TARGETS.get(recipe)
    reference = target[0][MODELS.index(model)] if target and model in MODELS else None
    if reference is None:
        return "", True
    change = score / reference - 1
    met = target[1] <= change <= target[2]
    return f"{change:+.1%} from {reference:.2f}: {'met' if met else 'MISSED'}", met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text")
    parser.add_argument("calibration")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="+", default=list(TARGETS))
    args = parser.parse_args()
    for text in args.recipes:
        if (recipe := parse_recipe(text)).rounding != "nearest" or recipe.rotate is not None:
            parser.error(f"{text} has no simulation here; measure it with python -m benchmarks.recipes")

    passed = True
    for name in args.models:
        tokenizer = AutoTokenizer.from_pretrained(name)
        original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        size = language.window_size(original.config)
        scored, calibration = (
            language.windows(
                language.encode(tokenizer, language.read_text(path, count * size)), size, count, path
            )
            for path, count in ((args.text, 8), (args.calibration, 4))
        )
        print(f"\n{name}\n{'fp32':36}{language.perplexity(original, scored):7.2f}", flush=True)
        for text in args.recipes:
            recipe, model = parse_recipe(text), copy.deepcopy(original)
            calibrate = language.calibration(calibration) if needs_data(recipe) else None
            qk.quantize_model(model, **recipe._asdict(), calibrate=calibrate)
            score, share = language.perplexity(model, scored), share_of_bound(original, model, scored[0])
            note, met = verdict(name, text, score)
            passed &= met and share <= 1
            print(f"{text:36}{score:7.2f}  {note:28}{share:.3f} of the bound", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
