"""A few architectures of each kind, among them all that the whole sweep has found a fault with."""

import pytest

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay float", "ignore:.*no quantized kernel")

from . import sweep  # noqa: E402

SAMPLE = {
    "decoder": ["falcon", "gpt_neox", "opt", "csm"],
    "encoder": ["albert", "deberta-v2", "modernbert"],
    "encoder-decoder": ["bart", "t5"],
    "vision": ["clip", "deit", "segformer"],
    "speech": ["whisper", "wav2vec2", "seamless_m4t", "pocket_tts_audio_tokenizer_encoder"],
    "state-space or recurrent": ["mamba", "jamba"],
    "MoE": ["qwen3_moe", "deepseek_v3", "switch_transformers", "jetmoe"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in SAMPLE for name in SAMPLE[kind]])
def test_an_architecture_is_quantized_saved_and_reopened(kind, name):
    result, kinds, remark = sweep.outcome(name)
    assert result == sweep.PASSED and kind in kinds, remark


def test_the_sweep_catches_a_dropped_bias(monkeypatch):
    monkeypatch.setattr("qkernels.nn.Linear.forward", lambda layer, x: x @ layer.weight.T)
    assert sweep.outcome("opt")[0] == sweep.FAILED


def test_a_model_without_linear_layers_does_not_pass():
    assert sweep.outcome("ibert")[0] == sweep.UNCHANGED
