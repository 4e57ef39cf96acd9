"""Every family and format on a card, against the torch reference."""

from itertools import pairwise, product

import numpy as np
import pytest

from evener.pipeline.step import Copy, Free
from tests.support.models.random_gguf import FAMILY_CONFIGS
from tests.support.stages import Stages, draft_layer_logits, family_model, prompt, with_scales
from worker_svc.backends.ggml import attention

FORMATS = [
    *("F16", "BF16", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
]


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_prefill_ragged_batches_and_decode_match(card, models, family):
    # Its third token nearly ties two experts, and a recurrent state would pass that on to all.
    model = models(family, **{"top_k": 8} if family == "qwen3_5_moe" else {})
    stages = Stages(card.gpu, model, cached=0.6, pcie_frac=0.5)
    card.assert_matches(stages.converse(), Stages.reference(model).converse())


@pytest.mark.parametrize(
    ("family", "cached"),
    [("granitemoe", 1), ("qwen4_exp", 0.6), ("gpt_oss", 0.6), ("deepseek_v3", 0.6)],
)
def test_drafts_change_no_logits(card, models, family, cached):
    stages = Stages(card.gpu, models(family), cached=cached, pcie_frac=0.5, spec=4)
    card.assert_matches(stages.speculate(), Stages.reference(models(family)).speculate(False))


@pytest.mark.parametrize(
    ("family", "kv"),
    [("qwen4_exp", "f32"), *product(["qwen4_exp", "gemma4", "deepseek_v3"], ["f16", "int8"])],
)
def test_two_stages_resume_from_a_prefix_that_was_swapped_out(card, models, family, kv):
    # A sigmoid weights a near tie as much as the best expert, so there every one is routed to.
    model = models(family, **{"top_k": 12, "top_groups": 4} if family == "deepseek_v3" else {})
    stages = Stages(card.gpu, model, (1,), kv=kv)
    first = stages.logits((0, 0, prompt(21), None, "", (21,)))
    stayed = stages.logits((0, 21, prompt(9, 1), None, "", (21,)))
    stages.logits((0, 0, prompt(40, 2)), commands=(Copy(0, 7, 30), Copy(0, 1, 21)))
    swapped = stages.logits((2, 21, prompt(9, 1)), commands=(Copy(7, 2, 21), Free(7)))
    assert np.array_equal(swapped, stayed)
    assert np.array_equal(stages.logits((1, 21, prompt(9, 1))), stayed)
    expected = Stages.reference(model).logits((0, 0, prompt(21) + prompt(9, 1)))
    card.assert_matches(np.concatenate([first, swapped]), expected, None if kv == "f32" else 0.05)


@pytest.mark.parametrize(
    ("family", "budget"), [("llama", 0), ("gpt_oss", 0), ("qwen4_exp", 16), ("qwen4_exp", 256)]
)
def test_attention_in_tiles_and_past_the_padding_matches(card, models, family, budget, monkeypatch):
    """With a budget of 256, attention is dense at first and then turns sparse."""
    monkeypatch.setattr(attention, "attention_tile", lambda kv_tokens: 128)
    model, tokens, sizes = (
        models(family, index_budget=budget),
        prompt(330),
        {"context": 400, "chunk": 256},
    )
    stages = Stages(card.gpu, model, **sizes)
    cuts = [0, 254, 255, 256, 257, *range(320, 331)]
    parts = [stages.logits((1, at, tokens[at:end])) for at, end in pairwise(cuts)]
    expected = Stages.reference(model, **sizes).logits((0, 0, tokens))
    for rows in (slice(254), [254, 255, 256, *range(320, 330)], slice(257, 320)):
        card.assert_matches(np.concatenate(parts)[rows], expected[rows])


def test_experts_with_fused_matrices_match(card, models):
    model = models("gemma4", fused_gate_up=True)
    stages = Stages(card.gpu, model, cached=0.6, pcie_frac=0.5)
    card.assert_matches(stages.converse(), Stages.reference(model).converse())


def test_matrices_and_experts_with_scales_match(card, tmp_path):
    model = with_scales(family_model(tmp_path, "qwen3_moe", {"": "F16"}, top_k=8))
    stages = Stages(card.gpu, model, cached=0.6, pcie_frac=0.5)
    card.assert_matches(stages.converse(), Stages.reference(model).converse(), 0.05)


@pytest.mark.parametrize("kind", FORMATS)
def test_experts_of_every_format_match_their_dequantised_weights(card, tmp_path, kind):
    # Every expert is routed to, so that rounding cannot change which ones are.
    sizes = {"layers": 1, "hidden": 256, "expert_width": 256, "experts": 2, "top_k": 2}
    formats = {"": "F32"} | {f"ffn_{part}_exps": kind for part in ("gate", "up", "down")}
    model = family_model(tmp_path, "mixtral", formats, **sizes)
    both = Stages(card.gpu, model, cached=0, pcie_frac=1), Stages.reference(model)
    rows = (0, 0, prompt(12)), (0, 12, [1]), (0, 13, [2])
    card.assert_matches(*(np.concatenate([x.logits(row) for row in rows]) for x in both), 0.03)


def test_matrices_of_mixed_formats_and_odd_widths_match(card, tmp_path):
    """Rows of 64 and 128 are no multiple of CUDA's 512, so its kernels read past each matrix."""
    sizes = {"expert_width": 64, "experts": 4, "top_k": 4}
    formats = {"": "F32", "ffn_gate_exps": "Q4_0", "ffn_up_exps": "Q8_0", "ffn_down_exps": "Q2_0"}
    model = family_model(tmp_path, "qwen3_moe", formats, **sizes)
    stages = Stages(card.gpu, model, cached=0.7, pcie_frac=1)
    card.assert_matches(stages.converse(), Stages.reference(model).converse(), 0.08)


@pytest.mark.parametrize("cached", [0.6, 1])
def test_a_draft_layer_beside_the_expert_cache_matches(card, tmp_path, cached, monkeypatch):
    model, drafts = (
        family_model(tmp_path, "qwen4_exp", has_draft=True),
        {"spec": 3, "draft": "auto"},
    )
    both = Stages(card.gpu, model, cached=cached, **drafts), Stages.reference(model, **drafts)
    windows = [(0, 0), (2, 1), (0, 3), (3, 0), (1, 1)] * 2
    runs = (draft_layer_logits(each, prompt(50), windows, monkeypatch) for each in both)
    # Later passes start from a guess, which rounding may change.
    card.assert_matches(*(np.array([passes[0] for _, passes in run]) for run in runs))
