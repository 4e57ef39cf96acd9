"""Every family's GGUF against llama.cpp's own library."""

import numpy as np
import pytest

from testbed.libllama import errors_beside_libllama
from testbed.models.random_gguf import FAMILY_CONFIGS
from testbed.stages import family_model, rewritten, with_scales

NO_SCALING = {"rope.scaling.type": None, "rope.scaling.factor": None}


def f32_tolerance(family):
    """llama.cpp's GELU on the CPU is a table of f16."""
    return 2e-3 if family == "gemma4" else 1e-4


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_prefill_and_decode_give_libllamas_logits(tmp_path, family):
    assert errors_beside_libllama(family_model(tmp_path, family)).max() < f32_tolerance(family)


# Both round the input of each quantised product to 8 bits, and a last bit can tip that rounding.
# That can change a token's experts, so the worst tenth is left out.
@pytest.mark.parametrize("family", [name for name in FAMILY_CONFIGS if name != "deepseek_v41"])
def test_quantised_weights_give_libllamas_logits(tmp_path, family):
    model = family_model(tmp_path, family, {"": "Q8_0"})
    assert np.quantile(errors_beside_libllama(model), 0.9) < 0.05


def test_quantised_weights_give_libllamas_logits_for_every_token_if_nothing_is_chosen(tmp_path):
    """V4.1's eight layers choose so often that rounding changes most tokens' experts or picks."""
    everything = {"top_k": 8, "index_top_k": 128, "candidate_blocks": 64}
    model = family_model(tmp_path, "deepseek_v41", {"": "Q8_0"}, **everything)
    assert errors_beside_libllama(model).max() < 0.05


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gemma4", "fused_gate_up"),
        ("deepseek_v3", "fused_gate_up"),
        ("qwen3_5_moe", "fused_gate_up"),
        ("qwen3_next", "fused_qkvz"),
    ],
)
def test_other_layouts_of_the_tensors_give_libllamas_logits(tmp_path, family, layout):
    model = family_model(tmp_path, family, **{layout: True})
    assert getattr(model.config, layout)
    assert errors_beside_libllama(model).max() < f32_tolerance(family)


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_weights_with_scales_give_libllamas_logits(tmp_path, kind):
    model = with_scales(family_model(tmp_path, "qwen3_moe", {"": kind}))
    assert np.quantile(errors_beside_libllama(model), 0.9) < 0.05


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {**NO_SCALING, "rope.scale_linear": 4.0}),
        ("llama", {**NO_SCALING, "rope.scaling.factor": 4.0}),
        ("gpt_oss", {"attention.sliding_window_pattern": None}),
        ("gpt_oss", {"attention.sliding_window_pattern": 3, "rope.freq_base_swa": 50.0}),
        ("glm4_moe", {"expert_gating_func": None, "expert_weights_norm": None}),
        ("deepseek_v3", {"expert_gating_func": 1}),
    ],
    ids=str,
)
def test_settings_are_read_as_libllama_reads_them(tmp_path, family, settings):
    model = rewritten(family_model(tmp_path, family), settings)
    assert errors_beside_libllama(model).max() < 1e-4
