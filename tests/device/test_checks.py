"""The comparison with the reference notices one wrong token, even at its widest tolerance."""

import dataclasses

import numpy as np
import pytest

from testbed.stages import prompt
from worker_svc.backends.ggml import moe
from worker_svc.backends.ggml.ops import GgmlOps

TOKENS = 40


@pytest.fixture
def read_prompt(card, checked, models):
    def read():
        stages = checked(card.gpu, models("qwen4_exp", expert_format="Q4_0"))
        stages.logits((0, 0, prompt(TOKENS)))
        return stages

    return read


def with_last_token_negated(x):
    signs = np.ones((x.shape[0], *[1] * (len(x.shape) - 1)), np.float32)
    signs[-1] = -1
    return x * x.graph.constant(signs)


def test_one_tokens_wrong_expert_outputs_are_noticed(read_prompt, monkeypatch):
    def weighted_sum(outputs, topk_weights, original=moe.weighted_sum):
        return original(with_last_token_negated(outputs), topk_weights)

    monkeypatch.setattr(moe, "weighted_sum", weighted_sum)
    with pytest.raises(AssertionError, match=f"logits differ|position {TOKENS - 1}"):
        read_prompt().assert_matches_reference()


def test_one_tokens_wrong_choice_of_experts_is_noticed(read_prompt, monkeypatch):
    def wrong_moe(ops, x, logits, *rest, original=GgmlOps.moe):
        return original(ops, x, with_last_token_negated(logits), *rest)

    monkeypatch.setattr(GgmlOps, "moe", wrong_moe)
    with pytest.raises(AssertionError, match=f"experts in layer 0, slot 0, position {TOKENS - 1}"):
        read_prompt().assert_matches_reference()


def test_one_tokens_wrong_choice_of_keys_is_noticed(read_prompt, monkeypatch):
    def attention(ops, q, k, v, spec, indexer, original=GgmlOps.attention):
        wrong = dataclasses.replace(indexer, queries=with_last_token_negated(indexer.queries))
        return original(ops, q, k, v, spec, wrong)

    monkeypatch.setattr(GgmlOps, "attention", attention)
    with pytest.raises(AssertionError, match=f"groups in layer 1, slot 0, position {TOKENS - 1}"):
        read_prompt().assert_matches_reference()
