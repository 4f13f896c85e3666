"""qk.fuse changes speed alone."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels.fusion import forward
from qkernels.testing.cases import on_threads

from .tiny import VOCABULARY, randn, tokens

hf = pytest.importorskip("transformers")

STEP = 1000
FAMILIES = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    "Mistral": {"sliding_window": 8},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "Qwen3": {"head_dim": 20},
}


def decoder(family="Llama", weight="int4_group", input=None, dtype=torch.float32, options=None, **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
    config = getattr(hf, f"{family}Config")(
        **{**sizes, **heads, **FAMILIES.get(family, {}), **changes}, eos_token_id=None, pad_token_id=0
    )
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms start as ones and biases as zeros, which would hide them.
            parameter.data += 0.2 * torch.randn_like(parameter)
    if weight is not None:
        qk.quantize_model(model.to(dtype), weight, input, calibrate=lambda m: m(tokens()), **options or {})
    return model


def fused(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return qk.fuse(copy.deepcopy(model))


def fused_calls(function):
    """The function's result, and how many blocks took the fused path, plus STEP for each whole step."""

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args, kwargs=None):
            self.count += op is torch.ops.qkernels.after_attention.default
            self.count += STEP * (op is torch.ops.qkernels.decode_step.default)
            return op(*args, **kwargs or {})

    with Counter() as counter:
        return function(), counter.count


def assert_near(got, wanted, tolerance=1e-5):
    """By the median over tokens, since one flipped code moves its token and those after it."""
    errors = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)
    assert (errors.max() if tolerance <= 1e-5 else errors.median()) <= tolerance


def cache_of(output):
    name = "cache" if "cache" in output else "past_key_values"
    return name, output[name]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_model_gives_the_same_logits(family, device):
    if device == "cuda":
        pytest.skip("only the CPU has the fused kernels")
    model, ids = decoder(family), tokens(3, 40)
    quick, padded = fused(model), torch.arange(40) >= torch.tensor([[0], [7], [0]])
    for mask in (None, padded.long()):
        expected = model(ids, attention_mask=mask).logits
        output, count = fused_calls(lambda mask=mask: on_threads(quick)(ids, attention_mask=mask))
        assert count == 2
        assert_near(output.logits[padded], expected[padded])
    assert_near(quick(ids, use_cache=False).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("weight", "input", "options"),
    [
        ("int8", "int8", {"smooth": 0.5}),
        ("int4_group", "int8_group", {}),
        ("int4_zp", "int8:-1:-1:fp32:floor:zp", {"static": True}),
        ("nvfp4", "nvfp4", {"static": True}),
        ("fp8_block", "fp8_group", {}),
        ("nf4", None, {"smooth": 0.5}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_any_recipe_and_dtype(weight, input, options, dtype):
    model = decoder("Qwen3", weight, input, dtype, options, num_hidden_layers=1)
    # With one token, attention gives back its value, so every rounding is the same on both paths.
    ids, quick = tokens(9, 1), fused(model)
    for rows in (ids, *ids.split(1)[:3]):
        output, count = fused_calls(lambda rows=rows: quick(rows).logits)
        assert count == 1
        assert_near(output, model(rows).logits, 1e-4)


@pytest.mark.parametrize("input", [None, "int8"])
def test_rotated_layers(input):
    model, mlp = decoder(), decoder(weight=None).model.layers[0].mlp
    for name, size in [("gate_proj", 64), ("up_proj", 16), ("down_proj", 32)]:
        smooth = randn(getattr(mlp, name).in_features).exp()
        layer = qk.nn.Linear.from_float(getattr(mlp, name), "int8", input, smooth=smooth, rotate=size)
        setattr(model.model.layers[0].mlp, name, layer)
    assert_near(fused(model)(tokens()).logits, model(tokens()).logits, 1e-4)


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}],
    ids=str,
)
def test_generation_is_the_same(family, options):
    model, ids = decoder(family), tokens(1, 6).repeat(1, 2)
    options = {"max_new_tokens": 12 if options else 90, "do_sample": False, **options}
    quick = fused(model)
    output, count = fused_calls(lambda: quick.generate(ids, **options))
    assert count > 4
    assert output.equal(model.generate(ids, **options))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("knows_windows", [True, False])
def test_a_step_of_generation_is_one_call(family, knows_windows):
    model, ids = decoder(family), tokens(3, 12)
    quick, mask = fused(model), (torch.arange(12) >= torch.tensor([[0], [2], [0]])).long()
    expected = model(ids, attention_mask=mask).logits
    name, _ = cache_of(model(ids))
    cache = {name: hf.DynamicCache(config=model.config if knows_windows else None)}
    quick(ids[:, :4], attention_mask=mask[:, :4], **cache)
    counts = []
    for end in range(5, 13):
        step = partial(quick, ids[:, end - 1 : end], attention_mask=mask[:, :end], **cache)
        output, count = fused_calls(step)
        assert_near(output.logits, expected[:, end - 1 : end])
        counts.append(count)
    whole = 8 if family in ("Llama", "Qwen3") else 0 if knows_windows else 4
    assert counts == [STEP] * whole + [2] * (8 - whole)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[1].register_forward_hook(lambda module, args, out: 2 * out.tanh()),
        lambda model: model.model.norm.register_forward_hook(lambda module, args, out: -out),
        lambda model: model.model.embed_tokens.register_forward_hook(lambda module, args, out: -out),
        lambda model: model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda module, x: -x[0]),
        lambda model: setattr(model.model.layers[0].mlp.up_proj, "input_format", qk.FORMATS["mxfp4"]),
        lambda model: setattr(model.model.layers[0].mlp.up_proj, "smooth", randn(64).exp()),
        lambda model: model.model.layers[0].mlp.up_proj.register_buffer("smooth", randn(64).exp()),
        lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: setattr(
            model.model.layers[1].mlp.up_proj, "forward", lambda x: x[..., :48].repeat(1, 1, 2)
        ),
        lambda model: setattr(model.model.norm, "variance_epsilon", 10.0),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: model.half().float().model.norm.weight.mul_(2),
    ],
)
def test_a_step_follows_changes_to_the_model(change):
    model, ids = decoder(), tokens(1, 4)
    logits = []
    for each in (fused(model), model):
        name, cache = cache_of(each(ids[:, :2]))
        each(ids[:, 2:3], **{name: cache})
        change(each)
        logits.append(each(ids[:, 3:], **{name: cache}).logits)
    assert_near(*logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: _shallow(cache)])
def test_copies_of_a_cache_go_their_own_ways(duplicate):
    model, ids = decoder(), tokens(1, 12)
    quick = fused(model)
    name, first = cache_of(quick(ids[:, :8]))
    first.crop(-1)
    quick(ids[:, 7:8], **{name: first})
    second, held = duplicate(first), first.layers[0].keys
    before = held.clone()
    quick(ids[:, 8:9], **{name: first})
    quick(ids[:, 10:11], **{name: second})
    assert first.layers[0].keys.data_ptr() == held.data_ptr(), "appending copied the history"
    assert_near(quick(ids[:, 9:10], **{name: first}).logits, model(ids[:, :10]).logits[:, -1:])
    first.crop(-5)
    assert_near(
        quick(ids[:, 5:7].flip(1), **{name: first}).logits[:, :1],
        model(ids[:, [*range(5), 6]]).logits[:, -1:],
    )
    assert held.equal(before)


def _shallow(cache):
    cache = copy.copy(cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    return cache


def test_hooks_and_gradients_take_the_ordinary_path():
    model = decoder()
    quick, seen = fused(model), []
    with quick.model.layers[1].mlp.up_proj.register_forward_hook(lambda *args: seen.append(1)):
        assert fused_calls(lambda: quick(tokens()))[1] == 1
    assert seen == [1]
    assert len(quick(tokens(), output_hidden_states=True).hidden_states) == 3
    assert fused_calls(lambda: quick(tokens()))[1] == 2
    with torch.enable_grad():
        for each in (quick, model):
            each(tokens()).logits.sum().backward()
    norms = [each.model.layers[0].input_layernorm.weight for each in (quick, model)]
    assert norms[0].grad.equal(norms[1].grad)
    with torch.autocast("cpu"):
        assert quick(tokens()).logits.equal(model(tokens()).logits)
    for each in (quick, model):
        each.set_attn_implementation("eager")
    assert (
        quick(tokens(), output_attentions=True)
        .attentions[1]
        .equal(model(tokens(), output_attentions=True).attentions[1])
    )


def test_an_adapter_takes_the_ordinary_path_until_it_is_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = decoder()
    adapted = []
    for each in (fused(model), model):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(each, config).eval())
    output, count = fused_calls(lambda: adapted[0](tokens()).logits)
    assert count == 0 and output.equal(adapted[1](tokens()).logits)
    quick, model = (each.merge_and_unload() for each in adapted)
    assert_near(quick(tokens()).logits, model(tokens()).logits)
    assert fused_calls(lambda: quick(tokens()))[1] == 2


def test_a_fused_model_follows_changes_to_its_layers():
    model = decoder()
    quick = fused(model)
    other = decoder(weight="int8").model.layers[0].mlp.down_proj
    for each in (quick, model):
        block = each.model.layers[0]
        block.mlp.down_proj = other
        block.self_attn.q_proj.weight_scale = block.self_attn.q_proj.weight_scale * 2
        block.self_attn.k_proj.smooth = randn(64).exp()
        each.model.layers[1].self_attn.scaling = 0.1
    assert_near(quick(tokens()).logits, model(tokens()).logits)
    assert fused_calls(lambda: quick.bfloat16()(tokens()))[1] == 2
    assert qk.dequantize_model(quick)(tokens()).logits.equal(
        qk.dequantize_model(model.bfloat16())(tokens()).logits
    )
    assert b"qkernels" not in pickle.dumps(quick)


def test_a_fused_model_holds_the_same_tensors_and_still_saves(tmp_path):
    model = decoder()
    places = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    expected = model(tokens()).logits
    assert qk.fuse(qk.fuse(model)) is model
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == places
    model.save_pretrained(tmp_path)
    assert qk.from_pretrained(tmp_path)(tokens()).logits.equal(expected)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        model.model.layers[0].mlp.up_proj.weight_scale.zero_()
        assert_near(twin(tokens()).logits, expected)
        assert fused_calls(lambda twin=twin: twin(tokens()))[1] == 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: decoder(weight=None), "2 of 2 blocks .* its q_proj has a float weight"),
        (lambda: decoder(options={"skip": ["*1.mlp.up_proj"]}), "1 of 2 .*layers.1: its up_proj has a float"),
        (lambda: decoder(hidden_act="gelu"), "its activation is a GELUActivation"),
        (lambda: decoder(attn_implementation="eager"), "not causal sdpa"),
        (lambda: decoder("Gemma", head_dim=16), "no decoder block of Llama"),
    ],
)
def test_what_is_left_is_named(make, reason):
    model = make()
    expected = model(tokens()).logits
    with pytest.warns(UserWarning, match=reason):
        qk.fuse(model)
    assert_near(model(tokens()).logits, expected)


@pytest.mark.parametrize(
    ("name", "change", "step"),
    [
        ("rotate_half", lambda x: x.flip(-1), "keys"),
        ("LlamaMLP.forward", lambda self, x: self.down_proj(self.up_proj(x) * self.gate_proj(x)), "output"),
    ],
)
def test_a_block_whose_code_has_changed_is_not_fused(name, change, step, monkeypatch):
    model = decoder()
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", change)
    with pytest.warns(UserWarning, match=f"2 of 2 .* its {step} would change"):
        qk.fuse(model)
    assert not isinstance(model.model.layers[0].forward, forward.FusedForward)


def test_the_operators_refuse_what_does_not_fit():
    model = fused(decoder()).model
    x, angles, cache = randn(2, 1, 64), randn(1, 1, 16), torch.zeros(4, 2, 2, 5, 16)
    tensors, formats, options = model.forward.current_plan().layers.arguments()
    good = {"x": x, "norms": [x[0, 0]] * 5, "eps": 1e-6, "tensors": tensors, "formats": formats}
    good |= {"options": options, "cos": angles, "sin": angles, "activation": "silu", "scale": 1.0}
    good |= {"cache": [cache], "cache_format": None, "position": 2, "mask": None}
    for change in [
        {"position": 5},
        {"position": -1},
        {"x": x[:, :, :32]},
        {"x": x[0]},
        {"x": x.repeat(1, 2, 1)},
        {"norms": [x[0, 0]] * 4},
        {"norms": [x[0, 0]] * 9},
        {"norms": [*[x[0, 0]] * 4, x[0, 0].half()]},
        {"sin": angles[:, :, :8]},
        {"cos": angles[:, :, :8], "sin": angles[:, :, :8]},
        {"cache": [cache[:2]]},
        {"cache": [cache[:, :1]]},
        {"cache": [cache[:, :, :1]]},
        {"cache": []},
        {"cache_format": qk.FORMATS["int8"].key},
        {"mask": torch.ones(2, 2, dtype=torch.bool)},
        {"tensors": tensors[:-1]},
        {"formats": []},
        {"options": options[1:]},
        {"options": options + torch.tensor([0, 0, 0, 2])},
        {"activation": "tanh"},
    ]:
        with pytest.raises(ValueError, match="decode_step"):
            torch.ops.qkernels.decode_step(**good | change)
    assert not cache.any()
    assert torch.ops.qkernels.decode_step(**good).shape == x.shape
    assert cache.any(-1).all(2).all(1).all(0).tolist() == [False, False, True, False, False]

    plan = model.layers[0].forward.current_plan()
    with pytest.raises(ValueError, match="before_attention"):
        torch.ops.qkernels.before_attention(x, [x[0, 0]] * 2, 1e-6, *plan.before.arguments(), angles, angles)
    for attended in (randn(2, 1, 4, 8), randn(2, 2, 4, 16), randn(2, 1, 64), randn(2, 1, 4, 16).half()):
        with pytest.raises(ValueError, match="after_attention"):
            torch.ops.qkernels.after_attention(x, attended, x[0, 0], 1e-6, *plan.after.arguments(), "silu")
