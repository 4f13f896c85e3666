"""One side of checkouts.py: `worker.py CHECKOUT DEVICE THREADS` runs these races on that checkout's kernels.

It prints each part's titles, then answers each line of JSON with another.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]


def import_kernels(checkout: Path) -> None:
    # Without this, Python would find an installed copy instead.
    if not any(checkout.glob("qkernels/_C*.so")):
        sys.exit(f"error: {checkout} is not a built checkout of qkernels; run `make build` in it")
    sys.path[0] = str(checkout)
    import qkernels

    sys.path[0] = str(ROOT)
    # Both sides must be timed by the same code.
    spec = importlib.util.spec_from_file_location("qkernels.timing", ROOT / "qkernels" / "timing.py")
    qkernels.timing = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(qkernels.timing)


def main(checkout: str, device_name: str, threads: str) -> None:
    import_kernels(Path(checkout).resolve())
    from benchmarks.speed import race
    from benchmarks.speed.parts import PARTS

    device = torch.device(device_name)
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    parts = {part: races(device) for part, races in PARTS.items()}
    builders = {title: build for races in parts.values() for title, build in races.items()}
    print(json.dumps({part: list(races) for part, races in parts.items()}), flush=True)
    samplers = {}
    for action, name in map(json.loads, sys.stdin):
        if action == "sample":
            answer = samplers[name]()
        else:  # Whether each contender's result is wrong.
            samplers.clear()
            torch.manual_seed(0)
            chosen, answer = builders[name](), {}
            for contender in (contender for contender in chosen.contenders if not contender.is_peer):
                result, samplers[contender.name] = race.prepare(contender, chosen, device)
                answer[contender.name] = result.wrong
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
