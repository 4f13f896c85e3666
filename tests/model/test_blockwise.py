"""``rounding``, ``rotate`` and ``overrides``, on sound data and on degenerate data."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import Linear, Module, ModuleList, Sequential

import qkernels as qk
from qkernels.algorithms import blockwise, calls
from qkernels.algorithms.rounding import ROUNDERS
from qkernels.algorithms.rounding.rounder import Nearest

from .tiny import correlated, mlp, randn, relative_error, run, snapshot, tokens, transformer

pytestmark = pytest.mark.filterwarnings("ignore:.*stay float", "error:.*from the start")

INT3 = "int3:1:32:fp16:floor:zp"
BEST = {"rounding": "gptq", "smooth": "auto", "rotate": "auto"}
X, UNSEEN = correlated(512, 64), correlated(256, 64, seed=2)


def net():
    return mlp(width=64, hidden=96)


def on(*batches):
    def calibrate(model):
        for batch in batches:
            model(batch)

    return calibrate


def on_tokens(model):
    for seed in (2, 3):
        model(randn(16, 3, 16, 16, seed=seed) if model.config.model_type == "vit" else tokens(8, 48, seed))


def quantized(original, *formats, **options):
    model = copy.deepcopy(original)
    return model, qk.quantize_model(model, *formats, **options)


def error(original, *formats, calibrate=None, **options):
    model, _ = quantized(original, *formats, calibrate=calibrate or on(X), **options)
    return relative_error(model(UNSEEN), original(UNSEEN))


def assert_same(model, other):
    assert model.state_dict().keys() == other.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.float(), other.state_dict()[name].float()), name


def test_each_step_helps_on_unseen_data():
    steps = [{}, {"rounding": "search"}, {"rounding": "gptq"}, BEST]
    errors = [error(net(), INT3, **options) for options in steps]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 2


def test_smoothing_helps_a_weight_only_format():
    assert error(net(), INT3, smooth="auto") < 0.9 * error(net(), INT3)


@pytest.mark.parametrize("rotate", [64, "auto"])
def test_rotation_helps_a_static_input(rotate):
    one, formats = Sequential(net()[0]), ("int8", "int8_tensor")
    assert error(one, *formats, static=True, rotate=rotate) < 0.7 * error(one, *formats, static=True)


def test_aiming_at_the_float_model_makes_up_for_an_earlier_layer(monkeypatch):
    torch.manual_seed(0)
    chain, options = (
        Sequential(Linear(64, 64), Linear(64, 64)),
        {"overrides": {"0": {"weight": INT3, "rounding": "nearest"}}},
    )
    aimed = error(chain, "int8", **BEST, **options)
    monkeypatch.setattr(blockwise, "aims", lambda recipe: False)
    assert aimed < 0.8 * error(chain, "int8", **BEST, **options)


def test_a_few_huge_rows_do_not_decide_alone():
    huge = torch.cat([X, 1000 * randn(4, 64)])
    assert error(net(), INT3, **BEST, calibrate=on(huge)) < 1.3 * error(net(), INT3, **BEST)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "vit", "gemma3", "mixtral", "gpt_oss", "llama4"])
def test_architectures_improve_and_reload(kind, tmp_path):
    original = transformer(kind, num_labels=64)
    model, report = quantized(original, INT3, calibrate=on_tokens, **BEST)
    assert {layer.rounding for layer in report.layers if not layer.note} == {"gptq"}
    nearest = relative_error(run(quantized(original, INT3)[0]), run(original))
    assert relative_error(run(model), run(original)) < nearest
    qk.save(model, tmp_path)
    assert torch.equal(run(qk.load(original, tmp_path)), run(model))


def test_an_encoder_decoder_and_generate_calibrate():
    hf = pytest.importorskip("transformers")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "vocab_size": 256}
    torch.manual_seed(0)
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)).eval()
    report = qk.quantize_model(
        model, "int4_group", rounding="gptq", calibrate=lambda m: m.generate(tokens(32), max_new_tokens=3)
    )
    assert {layer.rounding for layer in report.layers} == {"gptq"}
    assert model(tokens(), decoder_input_ids=tokens()).logits.isfinite().all()


def test_each_layer_is_calibrated_on_the_quantized_ones_before_it():
    model, report = quantized(transformer("llama"), INT3, rounding="gptq", calibrate=on_tokens)
    seen = {layer.name: [] for layer in report.layers}
    for name, inputs in seen.items():
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, to=inputs: to.append(x[0]))
    with torch.no_grad():
        on_tokens(model)
    for layer in report.layers:
        assert torch.equal(layer.input_amax, torch.cat(seen[layer.name]).abs().amax((0, 1))), layer.name


def test_the_work_is_linear_in_the_blocks():
    counts = []
    for depth in (2, 4, 6):
        model, runs = transformer("llama", num_hidden_layers=depth), []
        for block in model.model.layers:
            block.input_layernorm.register_forward_hook(lambda *_, to=runs: to.append(1))
        qk.quantize_model(model, "int4", rounding="search", calibrate=on(tokens()))
        counts.append(len(runs))
    assert counts[2] - counts[1] == counts[1] - counts[0]


class NoBlocks(Module):
    """Its layers run in another order than they are defined in, and one runs twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.twice, self.first, self.unused = (Linear(64, 64) for _ in range(4))

    def forward(self, x):
        return self.last(self.twice(self.twice(self.first(x)).relu()))


def test_a_model_without_blocks():
    assert error(NoBlocks(), INT3, **BEST) < 0.7 * error(NoBlocks(), INT3)
    _, report = quantized(NoBlocks(), INT3, rounding="gptq", calibrate=on(X))
    assert [(layer.name, layer.rounding) for layer in report.layers if layer.note] == [("unused", "search")]
    assert "note unused: search without data: calibration never reached it" in repr(report)


class Dense(Module):
    """Each block reads all the earlier ones."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = ModuleList(Linear(64, 64) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def test_blocks_that_read_more_than_the_one_before():
    with pytest.warns(UserWarning, match="from the start"):
        assert error(Dense(), INT3, **BEST) < 0.7 * error(Dense(), INT3)


def test_calibrate_may_use_the_results_or_run_only_once():
    expected, _ = quantized(net(), INT3, rounding="gptq", calibrate=on(*X.split(128)))
    batches, others = iter(X.split(128)), iter(X.split(128))
    for calibrate in (
        lambda model: [model(x).sum().item() for x in X.split(128)],
        lambda model: [model(x) for x in batches],
        lambda model: [model(x).sum().item() for x in others],
    ):
        assert_same(quantized(net(), INT3, rounding="gptq", calibrate=calibrate)[0], expected)


def test_padding_is_left_out():
    ids, mask = tokens(8, 32), (torch.arange(32) < 20).long().expand(8, -1)
    models = [
        quantized(transformer("llama"), INT3, **BEST, calibrate=lambda m, x=x: m(x, attention_mask=mask))[0]
        for x in (ids, ids * mask)
    ]
    assert_same(*models)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_with_padding():
    torch.manual_seed(0)
    original = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True), 2)
    x, mask = X.view(16, 32, 64), (torch.arange(32) >= 20).expand(16, -1)
    models = [
        quantized(original, INT3, **BEST, calibrate=lambda m, x=x: m(x, src_key_padding_mask=mask))[0]
        for x in (x, x * ~mask[..., None])
    ]
    assert_same(*models)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_recorded_batch_holds_none_of_its_data_set():
    (batch, inner), _ = calls.copied(((X[:2], SimpleNamespace(x=X[2:4])), {}))
    assert torch.equal(torch.cat([batch, inner.x]), X[:4])
    assert batch.untyped_storage().nbytes() == inner.x.untyped_storage().nbytes() == X[:2].nbytes


class Stepping(NoBlocks):
    def forward(self, x):
        return torch.stack([self.twice(step) for step in x])


def test_a_layer_in_a_loop_sees_every_step_of_a_longer_call():
    steps = X.view(8, 64, 64) * torch.arange(1.0, 9)[:, None, None]
    skip = ["first", "last", "unused"]
    _, report = quantized(Stepping(), "int8", rounding="search", skip=skip, calibrate=on(steps[:2], steps))
    assert torch.equal(report.layers[0].input_amax, steps.abs().amax((0, 1)))


def test_a_default_dtype_of_float64_changes_no_dtype():
    model, data = transformer("mixtral", num_local_experts=8, num_hidden_layers=1), tokens(1, 3)
    options = {**BEST, "smooth": 0.5, "static": True, "calibrate": on(data)}
    expected, _ = quantized(model, "int8", "int8_tensor", **options)
    try:
        torch.set_default_dtype(torch.float64)
        qk.quantize_model(model, "int8", "int8_tensor", **options)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [t.dtype for t in model.buffers()] == [t.dtype for t in expected.buffers()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model(dtype):
    original = net().to(dtype)
    model, _ = quantized(original, "int4_group", "int8", **BEST, calibrate=on(X.to(dtype)))
    y = model(UNSEEN.to(dtype))
    assert y.dtype == model[0].weight.dtype == dtype and relative_error(y, net()(UNSEEN)) < 0.1


DEGENERATE = {
    "one row": (X[:1], "search", "only 1 rows"),
    "few rows": (X[:20], "gptq", "only 20 rows"),
    "zeros": (X * 0, "search", "no usable data"),
    "too large to square": (X * 1e25, "search", "no usable data"),
    "one row many times": (X[:1].expand(512, -1), "gptq", None),
    "equal channels": (X[:, :32].repeat(1, 2), "gptq", None),
    "dead channels": (X * (torch.arange(64) % 4 == 0), "gptq", None),
}


@pytest.mark.parametrize("options", [{"rounding": "gptq"}, BEST], ids=["gptq", "auto"])
@pytest.mark.parametrize(("data", "rounding", "note"), DEGENERATE.values(), ids=DEGENERATE)
def test_degenerate_data_gives_a_sound_model(data, rounding, note, options):
    model, report = quantized(net(), "int4", **options, calibrate=on(data))
    first, plain = report.layers[0], randn(256, 64)
    assert first.rounding == rounding and (first.note is None if note is None else note in first.note)
    assert all(math.isfinite(layer.error) for layer in report.layers)
    # On data that is unlike the calibration's, too.
    nearest = relative_error(quantized(net(), "int4")[0](plain), net()(plain))
    assert relative_error(model(plain), net()(plain)) < 4 * nearest


@pytest.mark.parametrize("static", [False, True])
def test_an_expert_that_no_token_reached(static):
    original = transformer("mixtral", num_local_experts=8, num_hidden_layers=1)
    formats = ("int8", "int8_tensor") if static else ("int4_group",)
    model, report = quantized(original, *formats, **BEST, static=static, calibrate=on(tokens(1, 3)))
    (experts,) = (layer for layer in report.layers if layer.name.endswith("experts"))
    assert "no token reached them" in experts.note and "too few tokens" in experts.note
    assert relative_error(run(model), run(original)) < 0.3


def test_experts_gain_from_their_own_tokens():
    original, errors = transformer("mixtral", num_hidden_layers=1), []
    data = tokens(16, 48) % 24  # So few tokens that the inputs are far from white.
    for rounding in ROUNDERS:
        model, _ = quantized(
            original, INT3, rounding=rounding, skip=["lm_head", "self_attn"], calibrate=on(data)
        )
        errors.append(relative_error(model(tokens() % 24).logits, original(tokens() % 24).logits))
    assert errors[0] > errors[1] > 1.3 * errors[2]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rounding": "gptq"}, ValueError, "needs calibrate"),
        ({"rounding": "best"}, ValueError, "rounding"),
        ({"rounding": "search", "simulate": True}, ValueError, "simulated"),
        ({"rounding": "gptq", "calibrate": lambda model: None}, ValueError, "never reached"),
        ({"rounding": "gptq", "calibrate": on(X * math.nan)}, ValueError, "'0'.*NaN"),
        ({"rounding": "gptq", "calibrate": on(X, X[:, :5])}, RuntimeError, "shapes cannot be multiplied"),
        ({"rounding": "gptq", "smooth": 1, "calibrate": on(X * 1e9)}, ValueError, "'0'.*too large"),
        ({"rotate": 48}, ValueError, "48"),
        ({"rotate": 64}, ValueError, "'2'.*96"),
        ({"rotate": True}, ValueError, "rotate is True"),
        ({"overrides": {"0": {"bits": 3}}}, ValueError, r"overrides\['0'\].*bits"),
        ({"overrides": {"0": "int8"}}, TypeError, "patterns to dicts"),
        ({"overrides": {"0": {"rounding": "gptq"}}}, ValueError, "needs calibrate"),
    ],
)
def test_a_refusal_changes_nothing(options, kind, message):
    model = net()
    before = snapshot(model)
    with pytest.raises(kind, match=message):
        qk.quantize_model(model, "int4_zp", **options)
    assert snapshot(model) == before and not any("forward" in vars(m) for m in model.modules())


def test_the_last_override_wins():
    overrides = {
        "mlp": {"weight": "int8", "rotate": None},
        "1.mlp.down_proj": {"input": "fp8", "smooth": 0.5},
    }
    model, report = quantized(
        transformer("llama"), "int4", rounding="search", rotate=16, overrides=overrides, calibrate=on_tokens
    )
    found = {row.name: (row.weight.element, row.input, row.rotate, row.alpha) for row in report.layers}
    assert found["model.layers.1.self_attn.q_proj"] == ("int4", None, 16, None)
    assert found["model.layers.1.mlp.up_proj"] == ("int8", None, None, None)
    assert found["model.layers.1.mlp.down_proj"] == ("int4", qk.FORMATS["fp8"], 16, 0.5)
    assert model.model.layers[1].mlp.down_proj.rotate == 16
    with pytest.warns(UserWarning, match="'nothing' in overrides"):
        quantized(net(), "int4", overrides={"nothing": {"weight": "int8"}})
    with pytest.warns(UserWarning, match="'lm_head' shares the codes"):
        quantized(transformer("llama"), "int4", embedding="int4", overrides={"lm_head": {"weight": "int8"}})


@pytest.mark.filterwarnings("error:fuse")
@pytest.mark.parametrize("input", [None, "int8_group"])
def test_fuse_applies_after_smoothing_and_rotation(input):
    model, _ = quantized(
        transformer("llama"), "int4_group", input, rounding="gptq", smooth=0.5, rotate=32, calibrate=on_tokens
    )
    expected = run(model)
    with torch.profiler.profile() as profile:
        assert relative_error(run(qk.fuse(model)), expected) < 0.02
    assert "qkernels::after_attention" in {event.name for event in profile.events()}


def test_a_tied_table_folding_and_simulation_go_with_the_rest():
    original = transformer("llama")
    model, report = quantized(
        original, "int4_group", **BEST, embedding="int8", fold=True, calibrate=on_tokens
    )
    assert model.lm_head.weight_data is model.model.embed_tokens.weight_data
    assert report.layers[0].rounding == "search" and model.model.layers[0].mlp.up_proj.smooth is None
    nearest, _ = quantized(original, "int4_group", embedding="int8")
    assert relative_error(run(model), run(original)) < relative_error(run(nearest), run(original))
    real, simulated = (quantized(net(), "mxfp4", rotate=32, simulate=s)[0] for s in (False, True))
    assert_same(qk.freeze(simulated), real)


def test_a_new_rounder_is_one_class(monkeypatch):
    class Halving(Nearest):
        def __call__(self, weight, format, peak):
            return super().__call__(weight / 2, format, peak)

    monkeypatch.setitem(ROUNDERS, "halving", Halving)
    model, _ = quantized(net(), "int8", rounding="halving")
    assert relative_error(model[0].weight.dequantize(), net()[0].weight / 2) < 0.01
