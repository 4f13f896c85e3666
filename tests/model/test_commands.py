import json
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import qkernels as qk
from qkernels.cli import main, side_files
from qkernels.model import language

from .tiny import run, saved, tokens, transformer

ROOT = Path(__file__).parents[2]
TEXT = "".join(f"Line {index} of a café's ledger, <s> and all.\n" for index in range(30))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(transformer("llama"), tmp_path_factory.mktemp("model"))


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def command(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as exit:
        return exit.code


def batch(folder, count):
    from transformers import AutoTokenizer

    return language.encode(AutoTokenizer.from_pretrained(folder), TEXT)[: 64 * count].reshape(count, 64)


@pytest.mark.parametrize("weight", ["int8", "int4_zp"])
def test_quantize_writes_a_folder_that_stands_alone(weight, folder, text, tmp_path, capsys):
    from transformers import AutoConfig, AutoModelForCausalLM

    out = tmp_path / "out"
    options = ["--weight", weight, "--input", "int8", "--smooth", "auto", "--text", text, "--out", out]
    assert command("quantize", folder, *options) == 0
    assert "model.layers.1.mlp.down_proj" in capsys.readouterr().out
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out))
    expected = transformer("llama")
    qk.quantize_model(expected, weight, "int8", smooth="auto", calibrate=language.calibration(batch(out, 4)))
    assert torch.equal(run(qk.load(model, out)), run(expected))


@pytest.mark.filterwarnings("ignore:.*as floats")
@pytest.mark.parametrize("export", [[], ["--compressed-tensors"]])
def test_quantize_folds_and_takes_an_embedding(export, folder, text, tmp_path):
    out = tmp_path / "out"
    options = ["--weight", "int4_group", "--embedding", "int8", "--smooth", "0.5", "--fold", "--text", text]
    assert command("quantize", folder, *options, "--out", out, *export) == 0
    expected, calibrate = transformer("llama"), language.calibration(batch(out, 4))
    qk.quantize_model(expected, "int4_group", embedding="int8", smooth=0.5, fold=True, calibrate=calibrate)
    torch.testing.assert_close(run(qk.from_pretrained(out)), run(expected))


@pytest.mark.filterwarnings("ignore:.*ignores rotations")
@pytest.mark.parametrize("formats", ["int4_group", "nvfp4 --input nvfp4 --static"])
def test_gptq_exports_without_rounding_again(formats, folder, text, tmp_path):
    options = [
        *f"--weight {formats} --rounding gptq --smooth auto --fold --rotate 16".split(),
        "--text",
        text,
    ]
    options += ["--calibration-windows", 4]
    assert command("quantize", folder, *options, "--out", tmp_path / "own") == 0
    assert command("quantize", folder, *options, "--out", tmp_path / "export", "--compressed-tensors") == 0
    own, exported = (qk.from_pretrained(tmp_path / name).model.layers for name in ("own", "export"))
    for name, layer in own.named_modules():
        if isinstance(layer, qk.nn.Linear):
            assert torch.equal(layer.weight.codes(), exported.get_submodule(name).weight.codes())


def test_quantize_exports_a_model_without_a_tokenizer(tmp_path):
    transformer("vit").save_pretrained(tmp_path / "vit")
    out = tmp_path / "out"
    assert command("quantize", tmp_path / "vit", "--weight", "fp8", "--out", out, "--compressed-tensors") == 0
    assert json.loads((out / "config.json").read_text())["quantization_config"]["format"] == "float-quantized"


@pytest.mark.parametrize("named", [False, True], ids=["folder", "hub name"])
def test_quantize_brings_every_side_file(named, tmp_path, monkeypatch):
    source, out = tmp_path / "vit", tmp_path / "vit" / "out"
    transformer("vit").save_pretrained(source)
    wanted = ["preprocessor_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "vocab.txt"]
    for name in (*wanted, "tf_model.h5", "onnx/config.json", ".git/HEAD", "out/notes.txt"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]')
    if named:
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **patterns: source)
        side_files.copy(side_files.find("someone/vit", out), out)
    else:
        assert command("quantize", source, "--weight", "int8", "--out", out) == 0
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    others = {name for name in written if not name.startswith(("qkernels", "config.json"))}
    assert others == {*wanted, "modules.json", "notes.txt"}


def test_compare_measures_each_recipe(folder, text, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    recipes = [
        "int8/int8_tensor,smooth=0.5,static",
        "e2m1:1:32:e8m0:rceil",
        "int3:1:64:fp16:floor:zp/int8_group",
    ]
    outputs = ["--json", tmp_path / "r.json", "--plot", tmp_path / "r.svg"]
    assert command("compare", folder, "--text", text, "--formats", *recipes, *outputs) == 0
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["recipe"] for result in results] == ["float32", *recipes]
    assert results[0]["bytes"] > results[1]["bytes"] > results[2]["bytes"] > results[3]["bytes"]
    loss = transformer("llama")(batch(folder, 8), labels=batch(folder, 8)).loss.item()
    assert results[0]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert f"{results[2]['perplexity']:.2f}" in capsys.readouterr().out
    assert recipes[0] in (tmp_path / "r.svg").read_text()


def test_compare_reports_kl_and_takes_every_setting(folder, text, capsys):
    recipes = ["int4", "int4+int8,rounding=gptq,smooth=auto,rotate=16,bits=6.0"]
    options = ["--formats", *recipes, "--override", "o_proj", "weight=fp8", "--no-speed", "--json"]
    assert command("compare", folder, "--text", text, "--calibration", text, *options) == 0
    exact, plain, mixed = json.loads(capsys.readouterr().out)["results"]
    model = transformer("llama")
    p = model(batch(folder, 8)).logits.log_softmax(-1)
    qk.quantize_model(model, "int4", overrides={"o_proj": {"weight": "fp8"}})
    kl = (p.exp() * (p - model(batch(folder, 8)).logits.log_softmax(-1))).sum(-1).mean()
    assert exact["kl"] == 0 and plain["kl"] == pytest.approx(kl.item(), rel=1e-2)
    assert mixed["recipe"] == recipes[1] and mixed["bits"] <= 6 and mixed["kl"] < plain["kl"]


@pytest.mark.parametrize(("head", "measure"), [(True, "kl"), (False, "error")])
def test_compare_takes_an_encoder(head, measure, text, tmp_path, capsys):
    model = transformer("bert")
    source = saved(model if head else model.bert, tmp_path / "bert", mask_token="#", cls_token="^")
    options = ["--formats", "int4", "int4,rounding=gptq", "--json", tmp_path / "r.json"]
    assert command("compare", source, "--text", text, *options) == 0
    exact, nearest, gptq = json.loads((tmp_path / "r.json").read_text())["results"]
    assert exact[measure] == 0 < gptq[measure] < nearest[measure]
    assert "prefill" in capsys.readouterr().out and "generation_speedup" not in gptq


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_timed_generation_continues_from_the_cache(kind):
    model, logits = transformer(kind), []
    model.lm_head.register_forward_hook(lambda module, args, output: logits.append(output))
    language.speeds({kind: model}, tokens()[0], steps=1, rounds=1)
    prefill, step = logits
    whole = model(torch.cat([tokens()[:1], prefill.argmax(-1)], 1)).logits
    torch.testing.assert_close(torch.cat([prefill, step], 1), whole[:, -2:])


def test_a_bom_and_crlf_change_nothing(folder, text, capsys):
    outputs = []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        text.write_text(TEXT, encoding=encoding, newline=newline)
        options = ["--formats", "int8/int8,smooth=0.5", "--no-speed", "--json"]
        assert command("compare", folder, "--text", text, *options) == 0
        outputs.append(json.loads(capsys.readouterr().out))
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short: it has 0 tokens"),
        (b"Hello.", "too short: it has 6 tokens"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (("plain " * 99).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["empty", "short", "utf-16", "cp1252", "utf-16 without a BOM"],
)
def test_unusable_text_is_said_to_be(folder, text, content, message, capsys):
    text.write_bytes(content)
    out = text.with_name("out")
    for arguments in (["compare"], ["quantize", "--weight", "int8", "--out", out]):
        assert command(*arguments, folder, "--text", text) == 1
        assert message in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize {model} --weight int7 --out {out}", "int7"),
        ("quantize {model} --weight int8 --smooth 0.5 --out {out}", "need --text"),
        ("quantize {model} --weight int8 --out {text}", "must be a folder"),
        ("quantize {model} --weight int8 --out {model}", "another model"),
        ("quantize {model} --weight nf4 --out {out} --compressed-tensors", "nf4"),
        ("quantize {model} --weight fp8_group --out {out} --compressed-tensors", "--no-vllm"),
        ("quantize {model} --weight int8 --out {out} --no-vllm", "--compressed-tensors"),
        ("quantize {model} --weight int8 --out {out} --fold", "--smooth"),
        ("quantize {model} --weight e4m3:1:32:fp16:floor:zp --out {out}", "needs an integer"),
        ("quantize {model} --weight int4 --rounding gptq --out {out}", "need --text"),
        ("quantize {model} --weight int4+int8 --out {out}", "--bits"),
        ("quantize {model} --weight int4+int8 --bits 2 --out {out}", "at least"),
        ("quantize {model} --weight int4 --rotate 128 --out {out}", "128"),
        ("quantize {model} --weight int4 --rounding search --out {out} --compressed-tensors", "q_proj"),
        ("quantize {model} --weight int4 --override mlp size=3 --out {out}", "--override mlp"),
        ("quantize {out} --weight int8 --out {out}", "no config.json"),
        ("compare {model} --text {out}", "No such file"),
        ("compare {model} --text {text} --formats int8/int8,static", "int8_tensor"),
        ("compare {model} --text {text} --windows 0", "at least 1"),
        ("compare {model} --text {text} --json {out}/r.json", "folder that exists"),
    ],
)
def test_bad_arguments_are_named(folder, text, arguments, message, capsys):
    out = text.with_name("out")
    assert command(*(word.format(model=folder, text=text, out=out) for word in arguments.split())) != 0
    assert message in capsys.readouterr().err and not out.exists()


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ("examples/demo.py", "--model {model}", "14 linear layers"),
        ("examples/qat.py", "--model {model} --steps 2", "after training"),
        ("examples/lora.py", "--model {model} --steps 2", "with the adapter"),
        ("benchmarks/models.py", "--models {model} --threads 1 --rounds 1", "generation"),
    ],
)
def test_the_scripts_run(folder, script, arguments, expected, monkeypatch, capsys, set_threads):
    if "lora" in script:
        pytest.importorskip("peft")
    monkeypatch.setattr(sys, "argv", [script, *(word.format(model=folder) for word in arguments.split())])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_the_recipes_benchmark_runs(folder, text, tmp_path, monkeypatch, capsys):
    pytest.importorskip("gguf"), pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(ROOT)
    rows = ["fp32", "GGUF Q4_0", "int3:1:64:fp16:floor:zp", "int8/int8"]
    options = ["--model", folder, "--work", tmp_path, "--first-window", 0, "--rows", *rows]
    monkeypatch.setattr(sys, "argv", ["recipes", *map(str, [text, text, *options])])
    assert runpy.run_module("benchmarks.recipes")["main"]() == 0
    (results,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert sorted(results, key=lambda row: results[row]["kl"]) == [rows[0], rows[3], rows[1], rows[2]]
    assert (tmp_path / "kl.png").is_file()


def test_the_accuracy_table_runs(folder, text, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["accuracy.py", str(text), str(text), "--models", str(folder)])
    assert runpy.run_path(str(ROOT / "benchmarks/accuracy.py"))["main"]() == 0
    assert capsys.readouterr().out.count("of the bound") == 14
