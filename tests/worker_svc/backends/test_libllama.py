"""Every family's GGUF against llama.cpp's own library, which shares only ggml's kernels."""

import llama_cpp
import numpy as np
import pytest

from tests.support.models.random_gguf import FAMILY_CONFIGS
from tests.support.stages import Stages, family_model, prompt, rewritten, with_scales
from worker_svc.hardware import Cpu

PROMPT, DECODED = 60, 8
NO_SCALING = {"rope.scaling.type": None, "rope.scaling.factor": None}


def llama_logits(path, tokens):
    f32 = llama_cpp.GGML_TYPE_F32
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "type_k": f32, "type_v": f32}
    model = llama_cpp.Llama(str(path), logits_all=True, verbose=False, **options)
    model.eval(tokens)
    logits = model.scores[: len(tokens)].copy()
    model.close()
    return logits


def errors_beside_libllama(model):
    """Of each token's logits, by their norm, over a prefill and some decode steps."""
    stages, tokens = Stages(Cpu(1), model), prompt(PROMPT + DECODED)
    rows = [(0, 0, tokens[:PROMPT]), *((0, at, [tokens[at]]) for at in range(PROMPT, len(tokens)))]
    ours = np.concatenate([stages.logits(row) for row in rows])
    theirs = llama_logits(model.tensors["token_embd.weight"].path, tokens)
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


def f32_tolerance(family):
    """llama.cpp's GELU on the CPU is a table of f16."""
    return 2e-3 if family == "gemma4" else 1e-4


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_prefill_and_decode_give_libllamas_logits(tmp_path, family):
    assert errors_beside_libllama(family_model(tmp_path, family)).max() < f32_tolerance(family)


# Both round the input of each quantised product to 8 bits, and a last bit can tip that rounding.
# That can change a token's experts, so the worst tenth is left out.
@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_quantised_weights_give_libllamas_logits(tmp_path, family):
    model = family_model(tmp_path, family, {"": "Q8_0"})
    assert np.quantile(errors_beside_libllama(model), 0.9) < 0.05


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
