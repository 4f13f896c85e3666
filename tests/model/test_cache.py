"""qk.hf.QuantizedCache against transformers' own cache, given keys and values that were already rounded."""

import copy
import inspect
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qkernels as qk
from qkernels.testing.checks import assert_same_bits

from .test_fuse import STEP, decoder, fused, fused_calls
from .tiny import randn, tokens, transformer

hf = pytest.importorskip("transformers")
OPS = torch.ops.qkernels


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class RoundedCache(hf.DynamicCache):
    def __init__(self, config, format):
        super().__init__(config=config)
        self.format = format

    def update(self, keys, values, *rest, **more):
        return super().update(*(qk.fake_quantize(x, self.format) for x in (keys, values)), *rest, **more)


def both(config, format="int8"):
    return qk.hf.QuantizedCache(config, format), RoundedCache(config, format)


def given(model, cache):
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def generate(model, cache, batch=2, padded=True, **options):
    mask = torch.ones(batch, 9, dtype=torch.long)
    mask[0, : 3 * padded] = 0
    options = {"max_new_tokens": 28, "eos_token_id": None, "pad_token_id": 0, "do_sample": False} | options
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens(batch, 9), attention_mask=mask, **given(model, cache), **options)


def assert_alike(got, wanted):
    """A last bit can flip a code, which moves the logits a little."""
    assert torch.equal(got.sequences, wanted.sequences)
    torch.testing.assert_close(torch.stack(got.logits), torch.stack(wanted.logits), atol=0.02, rtol=0)
    assert (got.logits[0] - wanted.logits[0]).abs().median() < 1e-3


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        self.seen.append(op.overloadpacket)
        return op(*args, **kwargs or {})


def config_with(window=None, layers=1):
    return hf.MistralConfig(num_hidden_layers=layers, sliding_window=window)


@pytest.mark.parametrize("window", [None, 1, 20])
@pytest.mark.parametrize("format", ["int8", "fp8", "int4_group", "int4_zp", "mxfp6", "nf4"])
def test_it_holds_each_tokens_own_rounding(format, window, device):
    cache, every = qk.hf.QuantizedCache(config_with(window), format), []
    for count in (70, 1, 9, 1, 0, 40, 1):
        new = randn(2, count, 3, 40, seed=count).transpose(1, 2).half(), randn(2, 3, count, 21, seed=count)
        length, offset = cache.get_mask_sizes(count, 0)
        held = cache.update(*(x.to(device) for x in new), 0)
        every.append([qk.fake_quantize(x, format) for x in new])
        for got, pieces in zip(held, zip(*every, strict=True), strict=True):
            assert got.shape[2] == length and offset + length == cache.get_seq_length()
            assert_same_bits(got.clone(), torch.cat(pieces, 2)[:, :, offset:])
        q = randn(2, 6, 2, 40).half()
        out = torch.nn.functional.scaled_dot_product_attention(q.to(device), *held, enable_gqa=True)
        torch.testing.assert_close(out.cpu(), qk.attention(q, *(x.cpu() for x in held)), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("family", "format", "padded"),
    [
        ("Llama", "int8", False),
        ("Llama", "int4_group", True),
        ("Mistral", "fp8", True),
        ("Qwen3", "int8", True),
    ],
)
def test_generation_reads_the_pages_in_place(family, format, padded):
    model = decoder(family, None)
    ours, theirs = both(model.config, format)
    with Operators() as operators:
        got = generate(model, ours, padded=padded)
    assert_alike(got, generate(model, theirs, padded=padded))
    assert operators.seen.count(OPS.cache_attention) == 2 * 28 and OPS.cache_read not in operators.seen


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "gemma3", "llama4"])
def test_other_architectures(kind):
    model = transformer(kind, **{"sliding_window": 6} if kind in ("gpt_oss", "gemma3") else {})
    assert_alike(*(generate(model, cache, max_new_tokens=6) for cache in both(model.config)))


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@pytest.mark.parametrize("way", ["beams", "assisted", "eager"])
def test_ways_to_generate(way, family):
    model, options = decoder(family, None), {"num_beams": 3} if way == "beams" else {}
    if way == "assisted":
        options = {"batch": 1, "padded": False, "assistant_model": decoder(family, "int4_group")}
    ours, theirs = both(model.config)
    if way == "eager":  # Too late for the cache to know.
        model.set_attn_implementation("eager")
    assert_alike(generate(model, ours, **options), generate(model, theirs, **options))
    assert ours.get_seq_length() == theirs.get_seq_length()


@pytest.mark.parametrize(("family", "beams"), [("Llama", 1), ("Qwen3", 2), ("Mistral", 1)])
def test_fused_steps_write_to_it(family, beams):
    model = decoder(family, **{"sliding_window": 20} if family == "Mistral" else {})
    ours, theirs = both(model.config, "int8_group")
    quick = fused(model)
    got, calls = fused_calls(lambda: generate(quick, ours, num_beams=beams))
    assert_alike(got, generate(model, theirs, num_beams=beams))
    steps = 11 if family == "Mistral" else 27  # Past the window, the blocks run one by one.
    assert calls == steps * STEP + 2 * (28 - steps)


def test_a_step_refuses_bad_pages_and_writes_nothing():
    x, angles = randn(2, 1, 64), randn(1, 1, 16)
    layers = fused(decoder()).model.forward.current_plan().layers.arguments()
    page = torch.zeros(2, 2, 16, 40, dtype=torch.uint8)

    def step(pages, position=3, format="int8"):
        key = qk.FORMATS[format].key
        return OPS.decode_step(
            x, [x[0, 0]] * 5, 1e-6, *layers, angles, angles, "silu", 1.0, pages, key, position, None
        )

    for pages in [[], [page], [page, page[:1]], [page, page[:, :1].clone()], [page, page[:, :, :8].clone()]]:
        with pytest.raises(ValueError, match="decode_step"):
            step(pages)
    for change in [{"position": 16}, {"position": -1}, {"format": "int4"}, {"format": "int8_tensor"}]:
        with pytest.raises(ValueError, match="decode_step"):
            step([page, page], **change)
    assert not page.any()
    step([page, page.clone()])
    assert page.any()


def test_appending_moves_nothing_and_wastes_little():
    cache, token = qk.hf.QuantizedCache(config_with(), "int8"), randn(1, 1, 1, 64)
    layer, places = cache.layers[0], []
    for length in range(1, 4500):
        cache.update(token, token, 0)
        assert [page.data_ptr() for page in layer.pages[: len(places)]] == places
        places = [page.data_ptr() for page in layer.pages]
        assert length < 4096 or cache.nbytes <= 0.55 * length * 2 * token.bfloat16().nbytes
    assert len(places) < 45


def test_a_window_frees_what_leaves_it():
    cache = qk.hf.QuantizedCache(config_with(100), "int8")
    for count in (3000, *[7] * 100):
        cache.update(*[randn(1, 1, count, 60)] * 2, 0)
        assert cache.nbytes <= 256 * 128 and cache.layers[0].keys.shape[2] == 99


def test_cropping():
    config = hf.Qwen2Config(
        num_hidden_layers=2, use_sliding_window=True, sliding_window=8, max_window_layers=1
    )
    ours, theirs = caches = both(config)

    def append(count):
        x = randn(1, 2, count, 8, seed=count)
        for index in range(2):
            for got, wanted in zip(*(cache.update(x, -x, index) for cache in caches), strict=True):
                assert torch.equal(got, wanted)

    append(30)
    with pytest.raises(RuntimeError, match="sliding window of 8"):
        ours.crop(-1)
    with pytest.raises(ValueError, match="minus the number"):
        ours.crop(3)
    assert [ours.get_seq_length(index) for index in range(2)] == [30, 30]
    ours.activate_past_recording(), theirs.activate_past_recording()
    for count, removed in [(5, 4), (90, 89), (60, 0), (3, 1)]:
        append(count)
        ours.crop(-removed), theirs.crop(-removed)
    append(1)
    with pytest.raises(RuntimeError, match="are gone"):
        ours.crop(-90)


def test_batches_copies_and_reset():
    ours, theirs = caches = both(config_with(), "int4_zp")
    for cache in caches:
        cache.update(randn(2, 2, 5, 8), randn(2, 2, 5, 8, seed=2), 0)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 2]))
        cache.reorder_cache(torch.tensor([1, 1, 0]))
    file = io.BytesIO()
    torch.save(ours, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    copies = [copy.deepcopy(ours).layers[0], saved.layers[0], copy.copy(ours.layers[0])]
    x = randn(3, 2, 1, 8)
    ours.update(x, x, 0), theirs.update(x, x, 0)
    for layer in copies:
        assert torch.equal(layer.update(-x, -x)[1][:, :, :5], theirs.layers[0].values[:, :, :5])
    ((keys, values, _),) = ours
    assert torch.equal(keys, theirs.layers[0].keys) and torch.equal(values, theirs.layers[0].values)
    ours.reset()
    assert (ours.get_seq_length(), ours.nbytes) == (0, 0)
    assert ours.update(x[:1], x[:1], 0)[0].shape == (1, 2, 1, 8)


def test_other_uses_of_the_keys_get_their_values():
    x, q = randn(2, 2, 5, 8), randn(2, 2, 3, 8)
    k, v = qk.hf.QuantizedCache(config_with(), "int8").update(x, 2 * x, 0)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    for use in [
        lambda k, v: sdpa(q, k, v, is_causal=True),
        lambda k, v: sdpa(q, v, k),
        lambda k, v: sdpa(q, k, v, torch.arange(5.0).expand(3, 5)),
        lambda k, v: sdpa(k, k, v),
        lambda k, v: k[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8) + 0,
        lambda k, v: k[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 2, 15, 8),
        lambda k, v: torch.cat([k[..., 1:], v.transpose(2, 3).mT], -1),
        lambda k, v: torch.tensor(copy.deepcopy(v).tolist()),
    ]:
        torch.testing.assert_close(
            use(k, v), use(qk.fake_quantize(x, "int8"), qk.fake_quantize(2 * x, "int8"))
        )
    with pytest.raises(TypeError, match="would write"):
        k.mul_(2)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_backward_pass_raises(attention):
    model = decoder("Llama", None, attn_implementation=attention)
    with torch.enable_grad():
        logits = model(tokens(), **given(model, qk.hf.QuantizedCache(model.config, "int8"))).logits
        with pytest.raises(RuntimeError, match=r"QuantizedCache: .* requires a gradient"):
            logits.sum().backward()


def test_inference_mode_autocast_and_the_compiler():
    def attend(cache, x):
        return torch.nn.functional.scaled_dot_product_attention(x, *cache.update(x, -x, 0))

    results = []
    for cache, then in zip(
        both(config_with()), (torch.compile(attend, backend="eager"), attend), strict=True
    ):
        with torch.inference_mode(), torch.autocast("cpu"):
            first = attend(cache, randn(1, 2, 5, 8))
        results.append([first, then(cache, randn(1, 2, 1, 8)), then(cache, randn(1, 2, 1, 8, seed=2))])
    torch.testing.assert_close(*results, atol=0.03, rtol=0)


def test_errors():
    for format in ("int8_tensor", "fp8_block", "nvfp4"):
        with pytest.raises(ValueError, match=f"tokens share a scale in {format}"):
            qk.hf.QuantizedCache(config_with(), format)
    with pytest.raises(TypeError, match="config is a str"):
        qk.hf.QuantizedCache("int8", config_with())
    with pytest.raises(ValueError, match="no attention layer"):
        qk.hf.QuantizedCache(hf.Mamba2Config(), "int8")
    cache, x = qk.hf.QuantizedCache(config_with(), "int8"), randn(2, 2, 5, 8)
    cache.update(x, x, 0)
    for keys, values in [(x[:1], x[:1]), (x, x[:, :, :4]), (x[0], x[0]), (x, x[..., :4]), (x, x.double())]:
        with pytest.raises((TypeError, ValueError), match="QuantizedCache: "):
            cache.update(keys, values, 0)
    assert torch.equal(cache.layers[0].keys, qk.fake_quantize(x, "int8"))
