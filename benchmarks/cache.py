"""What a quantized cache costs a language model in accuracy, and what it does to generation's speed.

    python benchmarks/cache.py accuracy EVAL.txt
    python benchmarks/cache.py speed

Accuracy is that of the fp32 model on windows of the text, beside its own cache of floats. Speed is that of
one token's `forward` with bf16 activations and 4-bit weights, after caches filled with random tokens.
"""

import argparse
import copy
import inspect
import statistics
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import qkernels as qk
from qkernels import timing
from qkernels.model import language
from qkernels.model.fidelity import Prediction, fidelity

FORMATS = ("int8", "int8_group", "fp8", "int4_group", "int4_zp", "nf4")


def new_cache(model: Any, format: str | None) -> Any:
    return DynamicCache(config=model.config) if format is None else qk.hf.QuantizedCache(model.config, format)


def given(model: Any, cache: Any) -> dict[str, Any]:
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def accuracy(args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = language.read_text(args.text, args.windows * args.tokens)
    tokens = language.encode(AutoTokenizer.from_pretrained(args.model), text)
    windows = language.windows(tokens, args.tokens, args.windows, args.text)
    caches: dict[str | None, Any] = {}

    def predict(format: str | None, window: torch.Tensor) -> Prediction:
        caches[format] = cache = new_cache(model, format)
        return Prediction(model(window[None], **given(model, cache)).logits[0], True, window[1:])

    exact = [predict(None, window) for window in windows]
    bf16_bytes = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in caches[None].layers)
    print(f"{'cache':12}{'perplexity':>12}{'KL':>10}{'of bf16 memory':>16}")
    for format in (None, *args.formats):
        score = fidelity(exact if format is None else map(partial(predict, format), windows), exact)
        size = 2 if format is None else caches[format].nbytes / bf16_bytes
        print(f"{format or 'fp32':12}{score.perplexity:12.2f}{score.kl:10.4f}{size:16.3f}", flush=True)


def speed(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    qk.quantize_model(plain, "int4_group", "int8_group", embedding="int4_group")
    config, token = plain.config, torch.ones(1, 1, dtype=torch.long)
    print(f"Speed as a multiple of that with transformers' cache, on {args.threads} threads")
    for name, model in (("plain", plain), ("fused", qk.fuse(copy.deepcopy(plain)))):
        for length in args.lengths:
            filling = torch.randn(1, config.num_key_value_heads, length, config.head_dim).bfloat16()
            samplers = {}
            for format in (None, *args.formats):
                cache = new_cache(model, format)
                for index in range(len(cache)):
                    cache.update(filling, filling, index)
                step = partial(model, token, **given(model, cache))
                step()
                samplers[format] = timing.sampler(step, torch.device("cpu"), 2)
            own, *others = map(statistics.median, timing.take_turns(samplers, args.rounds).values())
            ratios = ", ".join(
                f"{f} {own / seconds:.2f}" for f, seconds in zip(args.formats, others, strict=True)
            )
            print(f"{name}, after {length} tokens ({own * 1e3:.1f} ms a token): {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    commands = parser.add_subparsers(required=True)
    scored, timed = commands.add_parser("accuracy"), commands.add_parser("speed")
    scored.set_defaults(run=accuracy)
    scored.add_argument("text")
    scored.add_argument("--windows", type=int, default=2)
    scored.add_argument("--tokens", type=int, default=1024)
    timed.set_defaults(run=speed)
    timed.add_argument("--lengths", nargs="+", type=int, default=[128, 4096])
    timed.add_argument("--threads", type=int, default=2)
    timed.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with torch.inference_mode():
        args.run(args)


if __name__ == "__main__":
    main()
