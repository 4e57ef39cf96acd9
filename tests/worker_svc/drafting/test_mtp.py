"""A model's own draft layer, against libllama's."""

from unittest import mock

import numpy as np
import pytest

from evener.models import FAMILIES
from evener.pipeline.step import Row, Sampling
from evener.planning.drafts import pruned_head
from testbed.draft_passes import DRAFTS, PASSES, draft_passes
from testbed.libllama import llama_draft_logits
from testbed.stages import Stages, family_model, prompt, step_of
from worker_svc.backends.ggml.moe import ResidentExperts
from worker_svc.backends.interface import MAX_CANDIDATES, NO_TOKEN
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.hardware.devices import Cpu, TorchDevice

WINDOWS = [(0, 0), (2, 1), (0, 3), (3, 0), (0, 0), (1, 1)]


def passes_on(hardware, model, own_tokens=None):
    stages = Stages(hardware, model, (1,), spec=3, draft="auto")
    return draft_passes(stages, prompt(40), WINDOWS, own_tokens)


def assert_same(actual, expected, atol=1e-3):
    for (_, ours), (_, theirs) in zip(actual, expected, strict=True):
        assert len(ours) == PASSES
        for mine, other in zip(ours, theirs, strict=True):
            assert np.allclose(mine.state, other.state, atol=atol)
            logits = dict(zip(other.tokens.tolist(), other.logits.tolist(), strict=True))
            # A row without a token scores 0, and so may take the place of one that scores less.
            assert {x for x in logits if logits[x] > atol} <= set(mine.tokens) <= logits.keys()
            assert np.allclose(mine.logits, [logits[token] for token in mine.tokens], atol=atol)


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.draft])
def test_each_pass_gives_libllamas_best_logits_whatever_was_drafted_before(tmp_path, family):
    model = family_model(tmp_path, family, has_draft=True)
    ggml = passes_on(Cpu(1), model)
    path = model.tensors["token_embd.weight"].path
    for position, ours in ggml[1::2]:
        theirs = llama_draft_logits(path, prompt(40)[: position + 1], DRAFTS)[-PASSES:]
        for (_, tokens, logits), expected in zip(ours, theirs, strict=True):
            best = np.sort(expected)[-MAX_CANDIDATES:]
            assert np.linalg.norm(np.sort(logits) - best) < 1e-3 * np.linalg.norm(best)
            assert np.linalg.norm(logits - expected[tokens]) < 1e-3 * np.linalg.norm(best)
    assert_same(ggml, passes_on(TorchDevice(1, "cpu"), model))


def changing_tokens(position):
    common_rows, own_rows = pruned_head(288)
    tokens = np.arange(common_rows + position, 288, 5)[:own_rows]
    tokens[position % 7 :: 7] = NO_TOKEN
    return tokens


def test_a_pruned_head_scores_the_common_tokens_and_the_conversations_own(tmp_path):
    model = family_model(tmp_path, "qwen4_exp", has_draft=True)
    ggml = passes_on(Cpu(1), model, changing_tokens)
    assert_same(ggml, passes_on(TorchDevice(1, "cpu"), model, changing_tokens))
    for position, passes in ggml:
        uncommon = {x for each in passes for x in each.tokens if x >= pruned_head(288).common_rows}
        assert uncommon and uncommon <= set(changing_tokens(position))


def test_a_repacked_head_gives_the_same_logits_pruned_as_whole(tmp_path):
    model = family_model(tmp_path, "qwen3_5_moe", {"": "F32", "output": "Q4_0"}, has_draft=True)
    whole = passes_on(Cpu(1), model)
    compared = set()
    for (_, full), (_, pruned) in zip(
        whole, passes_on(Cpu(1), model, changing_tokens), strict=True
    ):
        for first, second in zip(full, pruned, strict=True):
            both, here, there = np.intersect1d(first.tokens, second.tokens, return_indices=True)
            assert np.allclose(first.logits[here], second.logits[there], atol=1e-4)
            compared.update(both)
    assert min(compared) < pruned_head(288).common_rows < max(compared)


def test_a_prefill_in_tiles_leaves_the_layer_as_a_whole_one_does(tmp_path):
    model = family_model(tmp_path, "qwen3_5_moe", has_draft=True)
    whole = passes_on(Cpu(1), model)
    with mock.patch.object(ResidentExperts, "tile_tokens", 4):
        assert_same(passes_on(Cpu(1), model), whole)


def test_a_layer_whose_guesses_are_wrong_is_soon_asked_only_now_and_then(tmp_path):
    model = family_model(tmp_path, "qwen3_5_moe", has_draft=True)
    costs = {"draft_cost": 0.2, "draft_layer_cost": 0.1}
    (stage,) = Stages(Cpu(1), model, spec=3, draft="auto", **costs).stages
    asked = []
    token = 1
    with mock.patch.object(
        MtpDrafter, "propose", autospec=True, side_effect=MtpDrafter.propose
    ) as spy:
        for position in range(100):
            spy.reset_mock()
            step = step_of(Row(0, position, [token], Sampling()))
            draws = stage.sample(step, stage.run_whole(step))
            stage.propose(step, draws)
            asked.append(spy.called)
            token = (draws[0][0].token + position) % 288
    assert all(asked[:2]) and 2 <= sum(asked[20:]) <= 6
