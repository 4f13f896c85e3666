"""Records a release in the folder named for its version, which test_release.py then holds later code to.

    PYTHONPATH=<a built checkout of the release> python tests/release/record.py

0.1.0 also holds tied_checkpoint, tied_outputs.safetensors and nvfp4_qtensor.pt, which earlier code wrote.
"""

import json
import pickle
import sys
from pathlib import Path

import interface
import samples
import torch
from torch.utils import _pytree as pytree

import qkernels as qk


def write_json(path, record):
    """One line for each entry of each section, so that a difference is easy to read."""
    sections = (
        f"{json.dumps(name)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        + "\n}"
        for name, section in record.items()
    )
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def record_objects(folder):
    layers, model = samples.quantized_layers(qk.FORMATS), samples.float_layers([])
    values = {"formats": dict(qk.FORMATS), "qtensors": samples.qtensors(qk.FORMATS)}
    torch.save({**values, "state_dict": layers.state_dict()}, folder / "values.pt")
    report = qk.quantize_model(model, "int8")
    (folder / "values.pickle").write_bytes(pickle.dumps({**values, "report": report}))
    torch.save(layers, folder / "layers.pt")
    qk.save(layers, folder / "checkpoint")
    return samples.outputs(layers)


def record_program(folder):
    inputs = samples.Program.inputs()
    program = torch.export.export(samples.Program(), inputs)
    for node in program.graph.nodes:  # They name this machine's files, and are most of the size.
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, folder / "program.pt2")
    return [leaf.detach() for leaf in pytree.tree_leaves(samples.Program()(*inputs))]


def main():
    folder = Path(__file__).with_name(qk.__version__)
    if (folder / "interface.json").exists():
        sys.exit(f"{qk.__version__} is already recorded, and a record never changes")
    folder.mkdir(exist_ok=True)
    torch.save({"layers": record_objects(folder), "program": record_program(folder)}, folder / "outputs.pt")
    results = {
        "recorded with": {"torch": torch.__version__.partition("+")[0]},
        "keys": {name: format.key for name, format in qk.FORMATS.items()},
        "bits": {name: samples.bits(format) for name, format in qk.FORMATS.items()},
    }
    write_json(folder / "formats.json", results)
    write_json(folder / "interface.json", interface.describe(interface.public_paths()))


if __name__ == "__main__":
    main()
