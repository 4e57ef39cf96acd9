"""DeepSeek V4's and V4.1's attention on a card, against the torch reference."""

from itertools import pairwise

import numpy as np
import pytest

from evener.pipeline.step import Copy, Free, Resize
from testbed.stages import prompt
from worker_svc.backends.ggml import compressed

pytestmark = pytest.mark.parametrize("family", ["deepseek_v4", "deepseek_v41"])


@pytest.mark.parametrize("top_k", [5, 128])
def test_tiles_and_decode_match_past_every_window_and_budget(
    card, checked, models, family, top_k, monkeypatch
):
    """With 128 picks, a query reads every row at first."""
    monkeypatch.setattr(compressed, "attention_tile", lambda rows: 128)
    blocks = {"candidate_blocks": top_k // 4 + 2} if family == "deepseek_v41" else {}
    model = models(family, index_top_k=top_k, **blocks)
    stages = checked(card.gpu, model, (2,), context=768, chunk=300, slots=1)
    tokens = prompt(560)
    for start, end in pairwise([0, 254, 255, 256, 257, 555, *range(556, 561)]):
        stages.logits((0, start, tokens[start:end]))
    stages.assert_matches_reference()


def test_drafts_match_beside_a_partial_expert_cache(card, checked, models, family):
    stages = checked(card.gpu, models(family), cached=0.6, pcie_frac=0.5, spec=4)
    stages.speculate()
    stages.assert_matches_reference()


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_a_parked_prefix_resumes_in_a_shared_pool(card, checked, models, family, kv):
    stages = checked(card.gpu, models(family), (3,), kv=kv, context=512, kv_tokens=768, chunk=256)
    rooms = [Resize(slot, 256) for slot in range(3)]
    stages.logits((0, 0, prompt(141), None, "", (141,)), commands=rooms)
    stayed = stages.logits((0, 141, prompt(9, 1), None, "", (141,)))
    stages.logits((0, 0, prompt(40, 2)), commands=(Copy(0, 7, 150),))
    moves = Resize(1, 0), Resize(2, 512), Copy(7, 2, 141), Free(7)
    assert np.array_equal(stages.logits((2, 141, prompt(9, 1)), commands=moves), stayed)
    stages.logits((2, 150, [3]), (0, 40, [4]))
    stages.assert_matches_reference()
