import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.pipeline.step import Row, Sampling
from evener.planning.drafts import draft_widths, pruned_head
from worker_svc.backends.interface import MAX_CANDIDATES, Candidates
from worker_svc.drafting.policy import DraftPolicy
from worker_svc.drafting.vocabulary import DraftVocabulary
from worker_svc.kv.token_history import TokenHistory
from worker_svc.sampler import draw_draft, sample_row

SURE = [0.99, 0.98, 0.97, 0.96]
LIKELY = [0.7, 0.49, 0.34, 0.24]
SIZE = 32_768


def depths(rows, cost, limit=4):
    return DraftPolicy(4, cost, 0).choose(rows, [limit] * len(rows)).depths


def test_widths_halve_down_to_two():
    assert [draft_widths(n) for n in (0, 1, 3, 4, 16)] == [[], [1], [3], [2, 4], [2, 4, 8, 16]]


@given(
    st.lists(st.lists(st.floats(0, 1), max_size=4), min_size=1, max_size=6),
    st.floats(0, 1),
    st.integers(0, 4),
)
def test_a_step_has_one_of_few_layouts(rows, cost, limit):
    chosen = depths(rows, cost, limit)
    drafting = [depth for depth in chosen if depth]
    assert sum(chosen) <= 4 and max(chosen) <= limit and len(set(drafting)) <= 1
    assert drafting in ([], [2], [4]) or len(drafting) == len(rows)
    assert all(row for row, depth in zip(rows, chosen, strict=True) if depth)


def test_drafts_go_to_the_likeliest_row_and_need_more_chance_in_a_batch():
    assert depths([LIKELY, SURE], 0.1) == [0, 4]
    assert depths([SURE, [0.99, 0.98]], 0.1) in ([4, 0], [2, 2])
    assert depths([LIKELY], 0.4) == [2]
    assert depths([LIKELY, [], [], []], 0.4) == [0] * 4


def test_a_short_run_of_guesses_is_padded_only_if_it_still_pays():
    assert depths([[0.9]], 0.1) == [2]
    assert depths([[0.9]], 0.5) == [0]


def test_the_layer_stops_after_a_doubtful_guess_and_is_not_asked_beside_a_better_lookup():
    policy = DraftPolicy(4, 0.2, 0.05)
    assert policy.wants_pass([[]], [0.7], 4)
    assert policy.wants_pass([[0.95, 0.9]], [0.7], 4)
    assert not policy.wants_pass([[0.95, 0.2]], [0.7], 4)
    assert not policy.wants_pass([[]], [0.7], 4, rival=2.5)
    assert not policy.wants_pass([[]], [0.7], 1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_p": 0.9}, {"min_p": 0.1, "presence_penalty": 1.5}, {"logit_bias": ((3, -99.0),)}],
)
def test_a_draft_from_the_models_own_logits_is_the_token_that_it_draws(settings):
    history = TokenHistory(1, 256, 100)
    random = np.random.default_rng(0)
    history.append(Row(0, 0, random.integers(0, 8, 200).tolist()))
    sampling = Sampling(temperature=1, top_k=20, seed=7, **settings)
    are_best = []
    for position in range(100, 200):
        logits = random.standard_normal(100, np.float32)
        logits[:8] += 3
        tokens = random.permutation(np.argsort(logits)[-MAX_CANDIDATES:])
        row = Row(0, position - 1, [1], sampling)
        (real,) = sample_row(row, logits[None], history)
        candidates = Candidates(logits, tokens, logits[tokens])
        assert draw_draft(row, candidates, position, position, history, 100)[0] == real.token
        are_best.append(real.token == logits.argmax())
    assert np.mean(are_best) < 0.7


def test_a_language_outside_the_common_tokens_has_the_whole_head_until_its_own_are_known():
    weights = 1 / np.arange(1, 801)
    text = (20_000 + np.random.default_rng(0).choice(800, 6000, p=weights / weights.sum())).tolist()
    vocabulary = DraftVocabulary(SIZE, [5] * 300)
    assert vocabulary.is_enough
    vocabulary.extend(text[:12])
    assert not vocabulary.is_enough
    vocabulary.extend(text[12:])
    for each in vocabulary, DraftVocabulary(SIZE, text):
        assert each.is_enough and set(text) <= set(each.own_tokens)


def test_a_full_vocabulary_keeps_the_latest_tokens_and_never_an_images():
    common_rows, own_rows = pruned_head(SIZE)
    tokens = range(common_rows, common_rows + 2 * own_rows)
    vocabulary = DraftVocabulary(SIZE, [*tokens, 2**31, 7])
    assert sorted(vocabulary.own_tokens) == list(tokens[own_rows:])
