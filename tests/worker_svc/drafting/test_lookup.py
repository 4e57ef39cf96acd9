import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.pipeline.step import Lane, Row, Sampled, Step
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.drafting.policy import DraftPolicy
from worker_svc.drafting.proposer import Proposer
from worker_svc.kv.token_history import TokenHistory

COST = 0.6  # of a drafted token, as on a CPU


def widths(prompt, reply, cost=COST, **priced_at):
    """Return the number of drafts in each step, if the model's reply is `reply`."""
    text = prompt + reply
    history = TokenHistory(1, len(text), 2002)
    history.append(Row(0, 0, text))
    proposer = Proposer(history, DraftPolicy(4, cost, 0, **priced_at), None)
    position = len(prompt) - 1
    drafts = ()
    result = []
    while following := text[position + 1 : position + 2 + len(drafts)]:
        right = 0
        while following[right : right + 1] == [*drafts[right : right + 1]] != []:
            right += 1
        drawn = [Sampled(token) for token in following[: right + 1]]
        step = Step(0, Lane.DECODE, (Row(0, position, [text[position], *drafts]),))
        result.append(len(drafts))
        (drafts,) = proposer.propose(step, [drawn], None)
        position += len(drawn)
    return result


def speed_up(prompt, reply, cost=COST):
    return len(reply) / sum(1 + cost * width for width in widths(prompt, reply, cost))


def words(count, seed):
    """As in prose, a few are so common that short matches abound, and lead nowhere."""
    weights = [1 / rank for rank in range(1, 2001)]
    return random.Random(seed).choices(range(2000), weights, k=count)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_first_guess_follows_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for end in range(1, len(tokens))
        for length in range(1, min(end, 16) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    guesses = LookupDrafter(array("I", tokens)).propose(1)
    assert [guess.token for guess in guesses] == ([tokens[max(matches)[1]]] if matches else [])


def test_a_short_copy_is_drafted_although_drafts_would_not_pay_at_the_priced_depth():
    text = words(300, 1)
    assert set(widths(text, text, 0.95, priced_depth=16384, attention_share=0.9)[-50:]) == {4}
    assert not any(widths(text, text, 0.95, priced_depth=300, attention_share=0.9))


def test_a_rewrite_with_edits_is_found_far_back_in_a_long_prompt():
    file = words(600, seed=1)
    edited = [2001 if index % 100 == 50 else token for index, token in enumerate(file)]
    best = 5 / (1 + 4 * COST)
    assert speed_up(file + words(400_000, seed=2), edited) > 0.88 * best


def test_a_loop_shorter_than_the_window_fills_it():
    guesses = LookupDrafter(array("I", [1, 2] * 9)).propose(5)
    assert [guess.token for guess in guesses] == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("cost", [0.1, 0.35, COST])
def test_a_reply_that_repeats_nothing_never_runs_a_draft(cost):
    assert not any(widths(words(4000, seed=1), words(1000, seed=2), cost))


def test_it_backs_off_from_long_matches_that_keep_failing():
    tokens = array("I", [0])
    drafter, counts = LookupDrafter(tokens), []
    for other in range(100, 120):
        tokens.extend([other, *range(1, 9)])
        chances = [guess.acceptance for guess in drafter.propose(4)]
        counts += DraftPolicy(4, COST, 0).choose([chances], [4]).depths
    assert counts[1] and not any(counts[4:])
