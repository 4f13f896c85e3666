import copy
import math
import weakref

import pytest
import torch
from torch import nn

import qkernels as qk
from qkernels.algorithms.smoothing import smoothing_factors
from qkernels.algorithms.statistics import EXTREME_ROWS, RANDOM_ROWS, Observation

from .tiny import RECIPES, mlp, quantized_mlp, randn, relative_error, run, snapshot, tokens, transformer


def with_outliers(rows=300, seed=1):
    x = randn(rows, 40, seed=seed)
    x[:, :2] *= 100
    return x


def outlier_model():
    model = mlp()
    model[0].weight.data[:, :2] /= 100
    return model


@pytest.mark.parametrize(("kind", "count"), [("gpt2", 8), ("llama", 14), ("bert", 13), ("vit", 13)])
def test_transformers_are_converted_and_stay_close(kind, count):
    model = transformer(kind)
    expected = run(model)
    report = qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run)
    assert len(report.layers) == count == sum(isinstance(module, qk.nn.Linear) for module in model.modules())
    assert 0 < relative_error(run(model), expected) < 0.03
    assert run(model.half()).dtype == torch.float16


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_generation_with_a_cache_matches_generation_without(kind):
    model = transformer(kind)
    qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run)
    first, second = (model.generate(tokens(1), max_new_tokens=5, use_cache=cache) for cache in (True, False))
    assert first.shape == (1, 21) and torch.equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "vit"])
def test_transformers_compile_and_export(kind):
    model = transformer(kind, use_cache=False, num_hidden_layers=1)
    qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run)
    expected = run(model)
    assert torch.equal(run(torch.compile(model, fullgraph=True, backend="eager")), expected)
    x = randn(2, 3, 16, 16) if kind == "vit" else tokens()
    assert relative_error(torch.export.export(model, (x,)).module()(x).logits, expected) < 0.01


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_smoothing_suits_grouped_attention_and_offset_norms(kind):
    """Both have 4 query and 2 key-value heads. Gemma's norms have gain 1 + w."""
    model = transformer(kind)
    for block in model.model.layers:
        block.input_layernorm.weight.data[:3] = 200
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(block.self_attn, name).weight.data[:, :3] /= 200
    expected, plain, norm = (
        run(model),
        copy.deepcopy(model),
        model.model.layers[0].input_layernorm.weight.clone(),
    )
    qk.quantize_model(plain, "int8", "int8")
    qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run)
    assert relative_error(run(model), expected) < min(0.02, relative_error(run(plain), expected) / 5)
    assert torch.equal(model.model.layers[0].input_layernorm.weight, norm)


def test_a_tied_head_is_untied_and_the_embedding_is_unchanged():
    model = transformer("gpt2")
    embedding = model.transformer.wte.weight.clone()
    report = qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run, skip=())
    assert torch.equal(model.transformer.wte.weight, embedding)
    assert "untied lm_head: it no longer shares the weight of transformer.wte" in str(report)


def test_a_simulated_head_stays_tied():
    model = transformer("llama")
    report = qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=run, skip=(), simulate=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight and "untied" not in str(report)


def test_a_reused_layer_is_converted_once_from_both_uses():
    layer, x = nn.Linear(40, 40), randn(9, 40)
    layer.weight.data *= 10
    model = nn.Sequential(layer, layer)
    expected = model(x)
    report = qk.quantize_model(model, "int8", "int8_tensor", static=True, calibrate=lambda model: model(x))
    assert model[0] is model[1] and len(report.layers) == 1 and report.layers[0].untied_from is None
    assert relative_error(model(x), expected) < 0.1


def test_a_bare_layer_is_refused_untouched():
    layer = nn.Linear(4, 4)
    before = snapshot(layer)
    with pytest.raises(ValueError, match="from_float"):
        qk.quantize_model(layer, "int8")
    assert snapshot(layer) == before


def test_every_layer_left_alone_has_a_reason():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "lm_head": nn.Linear(4, 4),
            "custom": Doubled(4, 4),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "wide": nn.Linear(4, 4).double(),
            "ghost": nn.Linear(4, 4, device="meta"),
            "done": qk.nn.Linear(4, 4),
            "conv": nn.Conv2d(4, 4, 1),
            "attention": nn.MultiheadAttention(4, 1),
        }
    )
    with pytest.warns(UserWarning, match="no layer was quantized"):
        report = qk.quantize_model(model, "int8")
    reasons = {
        "lm_head": "skip",
        "custom": "forward",
        "normed": "computed",
        "wide": "float64",
        "ghost": "meta",
    }
    reasons |= {"done": "already", "conv": "Conv2d", "attention.out_proj": "parent"}
    for name, word in reasons.items():
        assert word in report.skipped[name] and f"skipped {name}: " in str(report)


@pytest.mark.parametrize(
    ("skip", "left"),
    [("c_fc", 2), (["mlp"], 4), (["h.0"], 4), (["h.*.attn.c_proj"], 2), (["transformer.h.1.mlp.c_fc"], 1)],
)
def test_skip_matches_whole_parts_of_names(skip, left):
    report = qk.quantize_model(transformer("gpt2"), "int8", skip=skip)
    assert len(report.layers) == 9 - left


def test_a_skip_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'proj' in skip matches no module"):
        qk.quantize_model(transformer("gpt2"), "int8", skip=["proj"])


@pytest.mark.parametrize("simulate", [False, True])
def test_torchs_encoder_does_not_bypass_the_layers(simulate):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, mask = randn(2, 5, 32), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    expected = model(x, src_key_padding_mask=mask)
    qk.quantize_model(model, "int4", simulate=simulate, calibrate=lambda m: m(x, src_key_padding_mask=mask))
    with torch.no_grad():
        assert 1e-3 < relative_error(model(x, src_key_padding_mask=mask), expected) < 0.1


def test_hooks_carry_over_and_their_handles_still_work():
    model, calls = mlp(), []
    handle = model[0].register_forward_hook(lambda *_: calls.append(1))
    qk.quantize_model(model, "int8")
    model(randn(1, 40))
    handle.remove()
    model(randn(1, 40))
    assert calls == [1]


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_dead_channels_get_finite_positive_factors(alpha):
    model, x = mlp(), randn(50, 40)
    x[:, :2] = 0
    model[0].weight.data[:, 1:3] = 0
    expected = model[0](randn(50, 40, seed=2))  # Here the dead input channels are alive.
    weight, bias = model[0].weight, model[0].bias
    qk.quantize_model(model, "int8", "int8", smooth=alpha, calibrate=lambda model: model(x))
    smooth = model[0].smooth
    assert ((smooth > 0) & smooth.isfinite()).all()
    torch.testing.assert_close(
        nn.functional.linear(randn(50, 40, seed=2) / smooth, weight * smooth, bias), expected
    )
    assert relative_error(model[0](randn(50, 40, seed=2)), expected) < 0.02


def test_factors_follow_the_formula_and_survive_extremes():
    assert smoothing_factors(torch.tensor([16.0, 1.0]), torch.tensor([1.0, 4.0]), 0.5).tolist() == [4, 0.5]
    assert smoothing_factors(torch.zeros(2), torch.zeros(2), 0.5).tolist() == [1, 1]
    factors = smoothing_factors(torch.tensor([3e38, 1e-45]), torch.tensor([1e-45, 3e38]), 0.5)
    assert factors.isfinite().all() and factors.reciprocal().isfinite().all()


def test_all_zero_calibration_gives_a_finite_model():
    model = mlp()
    qk.quantize_model(
        model, "int8", "int8_tensor", smooth="auto", static=True, calibrate=lambda m: m(torch.zeros(4, 40))
    )
    assert model(randn(4, 40)).isfinite().all()


@pytest.mark.parametrize(
    ("format", "scale"),
    [
        ("int8_tensor", 2688 / 127),
        ("fp8_tensor", 6),
        ("nvfp4", 1),
        (qk.Format("e4m3", (-1, -1), "e8m0"), 130),
    ],
)
def test_a_static_scale_covers_the_largest_input_of_all_batches(format, scale):
    model, peak = mlp(), randn(3, 40)
    peak[1, 7] = -2688
    qk.quantize_model(model, "int8", format, static=True, calibrate=lambda m: [m(peak), m(randn(3, 40))])
    assert model[0].input_scale.item() == pytest.approx(scale)
    assert torch.allclose(model[0](peak)[:1], model[0](peak[:1]), atol=1e-4)


@pytest.mark.parametrize(("input", "static"), [("int8", False), ("int8_tensor", True), (None, False)])
def test_auto_is_no_worse_than_a_fixed_alpha(input, static):
    def errors(smooth):
        model, x = outlier_model(), with_outliers(seed=2)
        expected = model[0](x)
        calibrate = lambda model: model(with_outliers())  # noqa: E731
        report = qk.quantize_model(model, "int8", input, smooth=smooth, static=static, calibrate=calibrate)
        return report.layers[0].error, relative_error(model[0](x), expected)

    (reported, held_out), unsmoothed = errors("auto"), errors(None)
    assert reported <= min(errors(alpha)[0] for alpha in (0.5, 1.0))
    assert held_out < unsmoothed[1] / 5 and reported == pytest.approx(held_out, rel=0.35)


def test_auto_clips_a_heavy_tail_only_when_static():
    x, narrow = randn(2000, 40) * randn(2000, 40, seed=2), qk.Format("int4", (-1, -1))
    reports = [
        qk.quantize_model(
            mlp(), "int8", narrow, smooth=smooth, static=static, calibrate=lambda m: m(x)
        ).layers[0]
        for smooth, static in (("auto", True), (1.0, True), ("auto", False))
    ]
    assert reports[0].clip < 1 and reports[0].error < 0.8 * reports[1].error
    assert (reports[1].clip, reports[2].clip) == (1, None)


def test_the_sample_is_bounded_uniform_and_keeps_rare_huge_rows():
    observation = Observation(2, torch.float32)
    for batch in range(100):
        x = torch.stack([torch.full((100,), batch / 100), 1 + randn(100, seed=batch).abs()], 1)
        x[0, 1] += 1000 * (batch == 37)
        observation.add(x)
        x.zero_()  # A model may reuse its buffers.
    rows, counts = observation.sample()
    assert len(rows) == EXTREME_ROWS + RANDOM_ROWS and counts.sum().item() == pytest.approx(10_000)
    assert counts[rows[:, 1] > 1000].tolist() == [1] and len(rows.unique(dim=0)) == len(rows)
    assert rows[EXTREME_ROWS:, 0].mean().item() == pytest.approx(0.5, abs=0.06)


def test_records_are_broken_again_by_their_own_margin():
    observation, rows = Observation(2, torch.float32), torch.tensor([[1.0, -5], [3, 2], [-2, 4]])
    observation.add(rows[:2])
    observation.add(rows[2:])
    assert observation.as_if_unseen(rows).tolist() == [[1, -6], [4, 2], [-2, 4]]


def test_each_float_weight_is_freed_before_the_next_layer_is_converted():
    class Watched(nn.Sequential):
        def __setattr__(self, name, value):
            if isinstance(value, qk.nn.Linear):
                alive.append(sum(weight() is not None for weight in weights))
            super().__setattr__(name, value)

    model, alive = Watched(*(nn.Linear(8, 8) for _ in range(4))), []
    weights = [weakref.ref(layer.weight) for layer in model]
    qk.quantize_model(model, "int8", "int8", smooth=0.5, calibrate=lambda model: model(randn(3, 8)))
    assert alive == [4, 3, 2, 1] and not any(weight() is not None for weight in weights)


def test_calibrate_runs_once_in_evaluation_mode_without_gradients():
    model, seen = mlp().train(), []
    model[1].eval()

    def calibrate(model):
        seen.append((model.training, torch.is_grad_enabled()))
        with torch.inference_mode():
            model[2](input=model[0](randn(3, 40)))

    random_state = torch.get_rng_state()
    qk.quantize_model(model, "int8", "int8", smooth="auto", calibrate=calibrate)
    assert seen == [(False, False)] and [module.training for module in model] == [True, False, True]
    assert torch.equal(torch.get_rng_state(), random_state)
    model(randn(3, 40).requires_grad_()).sum().backward()  # No inference tensor was kept.


def failing(model):
    model(randn(3, 40))
    raise KeyError("the user's own")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"calibrate": lambda m: m[2](torch.full((1, 33), math.nan))}, ValueError, "'2'.*NaN"),
        ({"calibrate": lambda m: m[0](torch.full((1, 40), -math.inf))}, ValueError, "'0'.*Inf"),
        ({"calibrate": lambda m: m[0](randn(3, 40)), "smooth": 0.5}, ValueError, "'2'.*never reached"),
        ({"calibrate": failing}, KeyError, "own"),
        ({"calibrate": [randn(3, 40)]}, TypeError, "list"),
        ({"smooth": 0.5}, ValueError, "needs calibrate"),
        ({"input": "int8_tensor", "static": True}, ValueError, "needs calibrate"),
        ({"input": "mxfp8", "static": True, "calibrate": failing}, ValueError, "mxfp8.*int8_tensor"),
        ({"smooth": 1.5, "calibrate": failing}, ValueError, "1.5"),
        ({"smooth": math.nan, "calibrate": failing}, ValueError, "nan"),
        ({"smooth": True, "calibrate": failing}, ValueError, "True"),
        ({"input": "int7"}, ValueError, "int7"),
    ],
)
def test_a_refusal_changes_nothing(arguments, error, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        qk.quantize_model(model, "int8", **arguments)
    assert snapshot(model) == before


def test_a_bad_last_layer_is_named_before_the_first_is_replaced():
    model = mlp()
    model[2].weight.data[3, 3] = math.nan
    with pytest.raises(ValueError, match=r"'2'.*weight holds NaN"):
        qk.quantize_model(model, "int8")
    too_long = nn.Sequential(nn.Linear(4, 4), nn.Linear(131072, 1))
    with pytest.raises(ValueError, match=r"'1'.*131"):
        qk.quantize_model(too_long, "int8", "int8")
    assert type(model[0]) is type(too_long[0]) is nn.Linear


def test_an_unreached_layer_is_fine_when_no_statistic_is_needed():
    report = qk.quantize_model(mlp(), "int8", "int8", calibrate=lambda model: model[0](randn(3, 40)))
    assert [layer.input_amax is None for layer in report.layers] == [False, True]
    assert "Gaussian noise" in str(report)


def test_the_report_tabulates_each_layer():
    report = qk.quantize_model(mlp(), "int8", "int8", smooth=0.5, calibrate=lambda m: m(randn(9, 40)))
    size = 40 * 33 + 4 * (33 + 33 + 40)
    assert (report.layers[0].bytes, report.layers[0].float_bytes) == (size, 4 * 41 * 33)
    cells = str(report).splitlines()[1].split()
    assert cells == ["0", "int8", "int8", "0.50", "-", f"{report.layers[0].error:.2%}", f"{size:,}"]


@pytest.mark.parametrize("calibrate", [None, lambda model: model(with_outliers())])
def test_the_report_plots(calibrate, tmp_path):
    pytest.importorskip("matplotlib")
    qk.quantize_model(mlp(), "int8", calibrate=calibrate).plot(tmp_path / "report.svg")
    picture = (tmp_path / "report.svg").read_text()
    assert "Output error" in picture and ("Input outliers" in picture) == (calibrate is not None)


def test_freeze_gives_the_real_model():
    real, simulated = (quantized_mlp(**RECIPES["nvfp4"], simulate=simulate) for simulate in (False, True))
    assert torch.equal(qk.freeze(simulated)(randn(5, 40)), real(randn(5, 40)))
    assert simulated.state_dict().keys() == real.state_dict().keys()
