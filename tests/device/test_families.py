"""Every family and format on a card, against the torch reference."""

from itertools import pairwise, product

import numpy as np
import pytest

from evener.ggml import Type
from evener.pipeline.step import Copy, Free, Resize
from testbed.models.random_gguf import FAMILY_CONFIGS
from testbed.stages import Stages, assert_matches, family_model, prompt, with_scales
from worker_svc.backends.ggml import attention

FORMATS = [
    *("F16", "BF16", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
]


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_prefill_ragged_batches_and_decode_match(card, checked, models, family):
    stages = checked(card.gpu, models(family), cached=0.6, pcie_frac=0.5)
    stages.converse()
    stages.assert_matches_reference()


@pytest.mark.parametrize(
    ("family", "dense"),
    [
        ("granitemoe", "Q8_0"),
        ("gpt_oss", "Q8_0"),
        ("flint", "Q8_0"),
        *product(["qwen4_exp", "deepseek_v3", "glm5_next"], ["F32"]),
    ],
)
def test_quantised_weights_with_f16_kv_match(card, checked, models, family, dense):
    """Random delta nets and latent attention magnify any rounding of their queries and keys."""
    model = models(family, dense_format=dense, expert_format="Q4_0")
    stages = checked(card.gpu, model, cached=0.6, pcie_frac=0.5, kv="f16")
    stages.converse()
    stages.assert_matches_reference()


@pytest.mark.parametrize(
    ("family", "cached"),
    [("granitemoe", 1), *product(["qwen4_exp", "gpt_oss", "deepseek_v3", "glm5_next"], [0.6])],
)
def test_drafts_change_no_logits(card, checked, models, family, cached):
    model = models(family)
    stages = checked(card.gpu, model, cached=cached, pcie_frac=0.5, spec=4)
    stages.speculate()
    stages.assert_matches_reference()
    with_drafts = Stages.reference(model, spec=4).speculate()
    assert_matches(with_drafts, Stages.reference(model).speculate(drafts=False))


@pytest.mark.parametrize(
    ("family", "kv"),
    [
        ("qwen4_exp", "f32"),
        *product(["qwen4_exp", "gemma4", "deepseek_v3", "glm5_next"], ["f16", "int8"]),
    ],
)
def test_two_stages_resume_from_a_prefix_that_was_swapped_out(card, checked, models, family, kv):
    stages = checked(card.gpu, models(family), (1,), kv=kv)
    stages.logits((0, 0, prompt(21), None, "", (21,)))
    stayed = stages.logits((0, 21, prompt(9, 1), None, "", (21,)))
    stages.logits((0, 0, prompt(40, 2)), commands=(Copy(0, 7, 30), Copy(0, 1, 21)))
    swapped = stages.logits((2, 21, prompt(9, 1)), commands=(Copy(7, 2, 21), Free(7)))
    assert np.array_equal(swapped, stayed)
    assert np.array_equal(stages.logits((1, 21, prompt(9, 1))), stayed)
    stages.assert_matches_reference()


@pytest.mark.parametrize(
    ("family", "budget"),
    [("llama", 0), ("gpt_oss", 0), *product(["qwen4_exp", "glm5_next"], [16, 256])],
)
def test_attention_in_tiles_and_past_the_padding_matches(
    card, checked, models, family, budget, monkeypatch
):
    """With a budget of 256, attention is dense at first and then turns sparse."""
    monkeypatch.setattr(attention, "attention_tile", lambda kv_tokens: 128)
    stages = checked(card.gpu, models(family, index_budget=budget), context=400, chunk=256)
    tokens = prompt(330)
    for start, end in pairwise([0, 254, 255, 256, 257, *range(320, 331)]):
        stages.logits((1, start, tokens[start:end]))
    stages.assert_matches_reference()


@pytest.mark.parametrize(
    ("family", "kv_resident"),
    [("llama", 0), ("deepseek_v3", 0), *product(["qwen4_exp", "glm5_next"], [0, 512])],
)
def test_an_int8_cache_is_converted_once_for_many_tiles(
    card, checked, models, family, kv_resident, monkeypatch
):
    def flash(builder, q, caches, *rest, original=attention.AttentionBuilder._flash, **options):
        formats.extend(cache.struct.type for cache in caches)
        return original(builder, q, caches, *rest, **options)

    monkeypatch.setattr(attention, "attention_tile", lambda kv_tokens: 16)
    sizes = {"context": 1024, "chunk": 256, "kv_tokens": 1024, "kv_resident": kv_resident}
    stages = checked(card.gpu, models(family), kv="int8", **sizes)
    monkeypatch.setattr(attention.AttentionBuilder, "_flash", flash)
    rooms = Resize(0, 256), Resize(1, 512), Resize(2, 0)
    for position, tokens, expected in (0, 60, Type.Q8_0), (60, 210, Type.F16):
        formats = []
        stages.logits((1, position, prompt(tokens)), commands=rooms)
        assert set(formats) == {expected}
    stages.assert_matches_reference()


def test_experts_with_fused_matrices_match(card, checked, models):
    stages = checked(card.gpu, models("gemma4", fused_gate_up=True), cached=0.6, pcie_frac=0.5)
    stages.converse()
    stages.assert_matches_reference()


def test_matrices_and_experts_with_scales_match(card, checked, models):
    model = with_scales(models("qwen3_moe", dense_format="F16", expert_format="F16"))
    stages = checked(card.gpu, model, cached=0.6, pcie_frac=0.5)
    stages.converse()
    stages.assert_matches_reference()


@pytest.mark.parametrize("kind", FORMATS)
def test_experts_of_every_format_match_their_dequantised_weights(card, checked, models, kind):
    sizes = {"layers": 1, "hidden": 256, "expert_width": 256, "experts": 4}
    model = models("mixtral", expert_format=kind, **sizes)
    stages = checked(card.gpu, model, cached=0, pcie_frac=1)
    for row in (0, 0, prompt(12)), (0, 12, [1]), (0, 13, [2]):
        stages.logits(row)
    stages.assert_matches_reference()


def test_matrices_of_mixed_formats_and_odd_widths_match(card, checked, tmp_path):
    """Rows of 64 and 128 are no multiple of CUDA's 512, so its kernels read past each matrix."""
    formats = {"": "F32", "ffn_gate_exps": "Q4_0", "ffn_up_exps": "Q8_0", "ffn_down_exps": "Q2_0"}
    model = family_model(tmp_path, "qwen3_moe", formats, expert_width=64)
    stages = checked(card.gpu, model, cached=0.7, pcie_frac=1)
    stages.converse()
    stages.assert_matches_reference()


@pytest.mark.parametrize(
    ("family", "cached"), [("qwen4_exp", 0.6), ("qwen4_exp", 1), ("glm5_next", 0.6)]
)
def test_a_draft_layer_beside_the_expert_cache_matches(card, checked, models, family, cached):
    model = models(family, has_draft=True)
    stages = checked(card.gpu, model, cached=cached, spec=3, draft="auto")
    stages.assert_draft_layer_matches_reference()
