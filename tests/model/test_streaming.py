"""`qkernels quantize` holds one block's floats at a time, and resumes."""

import pytest
import torch

import qkernels as qk
from qkernels.cli import resuming
from qkernels.model import language

from .test_commands import TEXT, batch, command
from .tiny import relative_error, run, saved, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float")

BEST = "--weight int4_zp --rounding gptq --smooth auto --rotate auto"
RECIPES = {
    BEST: {"weight": "int4_zp", "rounding": "gptq", "smooth": "auto", "rotate": "auto"},
    "--weight int4_group --rounding search --embedding int8": {
        "weight": "int4_group",
        "rounding": "search",
        "embedding": "int8",
    },
    "--weight int4+int8 --bits 6 --override 0.mlp weight=nf4": {
        "weight": ["int4", "int8"],
        "bits": 6,
        "overrides": {"0.mlp": {"weight": "nf4"}},
    },
}


def quantize(source, options, out):
    (text := source.with_name("text.txt")).write_text(TEXT, encoding="utf-8")
    return command(
        "quantize", source, *options.split(), "--text", text, "--calibration-windows", 4, "--out", out
    )


@pytest.mark.parametrize(
    ("kind", "options"), [*(("llama", o) for o in RECIPES), *((k, BEST) for k in ("gpt2", "bert", "mixtral"))]
)
def test_it_gives_the_model_that_quantize_model_does(kind, options, tmp_path):
    source, expected = saved(transformer(kind), tmp_path / "model", shard="100KB"), transformer(kind)
    assert quantize(source, options, tmp_path / "out") == 0
    qk.quantize_model(expected, **RECIPES[options], calibrate=language.calibration(batch(source, 4)))
    assert torch.equal(run(qk.from_pretrained(tmp_path / "out")), run(expected))
    assert not (tmp_path / "out" / resuming.FOLDER).exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_finished_layers_go_on_running_on_a_gpu(tmp_path):
    source = saved(transformer("mixtral"), tmp_path / "model")
    options = "--weight int8 --input int8_tensor --static --embedding int8 --rounding gptq --device cuda"
    assert quantize(source, options, tmp_path / "out") == 0
    assert relative_error(run(qk.from_pretrained(tmp_path / "out")), run(transformer("mixtral"))) < 0.1


@pytest.mark.parametrize("options", RECIPES)
def test_one_block_is_in_memory_at_a_time(options, tmp_path, monkeypatch):
    from qkernels.cli.streaming import Streamed

    source, read, counts = (
        saved(transformer("llama", num_hidden_layers=3), tmp_path / "m"),
        Streamed._read,
        [],
    )

    def counting(self, *arguments):
        blocks = self.model.model.layers
        counts.append(sum(any(p.dim() == 2 and any(p.stride()) for p in b.parameters()) for b in blocks))
        return read(self, *arguments)

    monkeypatch.setattr(Streamed, "_read", counting)
    assert quantize(source, options, tmp_path / "out") == 0
    assert max(counts) == 1


@pytest.mark.parametrize("event", ["nothing", "damage", "other options", "a refused command"])
def test_it_resumes_to_the_same_bytes(event, tmp_path, monkeypatch, capsys):
    source, out = saved(transformer("llama", num_hidden_layers=3), tmp_path / "model"), tmp_path / "out"
    assert quantize(source, BEST, tmp_path / "whole") == 0
    keep, kept, stops = resuming.Resumable.keep, [], [2]

    def interrupted(self, made):
        if len(kept) in stops:
            raise KeyboardInterrupt
        kept.append(next(iter(made)).split(".")[2])
        return keep(self, made)

    monkeypatch.setattr(resuming.Resumable, "keep", interrupted)
    assert quantize(source, BEST.replace("int4_zp", "nf4") if event == "other options" else BEST, out) != 0
    assert not (out / "config.json").exists()
    if event == "damage":
        for path in out.glob(f"{resuming.FOLDER}/*/*/*.pt"):
            path.write_bytes(path.read_bytes()[:50])
    if event == "a refused command":
        assert quantize(source, "--weight int8 --rotate 256", out) == 1
    kept.clear(), stops.clear()
    assert quantize(source, BEST, out) == 0
    assert kept == (["0", "1", "2"] if event in ("damage", "other options") else ["2"])
    assert ("Starting again" if event == "other options" else "Resuming") in capsys.readouterr().out
    # The weights' file is named for its hash.
    assert {path.name for path in out.iterdir()} == {path.name for path in (tmp_path / "whole").iterdir()}
