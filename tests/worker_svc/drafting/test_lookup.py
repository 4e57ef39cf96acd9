import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.drafting.guess import Guess
from worker_svc.drafting.lookup import LookupDrafter
from worker_svc.drafting.proposer import choose_drafts

COST = 0.6  # of a drafted token, as on a CPU


def speed_up(prompt, reply, cost=COST):
    """Over plain steps, if the model's reply is `reply`."""
    tokens = array("I", prompt)
    drafter, time = LookupDrafter(tokens), 0
    while (done := len(tokens) - len(prompt)) < len(reply):
        (drafts,) = choose_drafts([drafter.guesses(4)], 4, cost)
        right = 0
        while right < len(drafts) and [drafts[right]] == reply[done + right :][:1]:
            right += 1
        tokens.extend(reply[done : done + right + 1])
        time += 1 + cost * len(drafts)
    return len(reply) / time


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
    guesses = LookupDrafter(array("I", tokens)).guesses(1)
    assert [guess.token for guess in guesses] == ([tokens[max(matches)[1]]] if matches else [])


def test_a_rewrite_with_edits_is_found_far_back_in_a_long_prompt():
    file = words(600, seed=1)
    edited = [2001 if index % 100 == 50 else token for index, token in enumerate(file)]
    best = 5 / (1 + 4 * COST)
    assert speed_up(file + words(400_000, seed=2), edited) > 0.88 * best


def test_a_loop_shorter_than_the_window_fills_it():
    guesses = LookupDrafter(array("I", [1, 2] * 9)).guesses(5)
    assert [guess.token for guess in guesses] == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("cost", [0.1, 0.35, COST])
def test_a_reply_that_repeats_nothing_loses_nothing(cost):
    assert speed_up(words(4000, seed=1), words(1000, seed=2), cost) > 0.99


def test_it_backs_off_from_long_matches_that_keep_failing():
    tokens = array("I", [0])
    drafter, counts = LookupDrafter(tokens), []
    for other in range(100, 120):
        tokens.extend([other, *range(1, 9)])
        counts += map(len, choose_drafts([drafter.guesses(4)], 4, COST))
    assert counts[1] and not any(counts[4:])


def test_a_steps_drafts_go_to_its_likeliest_rows_and_need_more_chance_in_a_batch():
    sure = [Guess(token, 0.99**token) for token in (1, 2, 3)]
    likely = [Guess(token, 0.7**token) for token in (1, 2, 3)]
    assert choose_drafts([likely, sure], 4, cost=0.1) == [(1,), (1, 2, 3)]
    assert choose_drafts([likely], 4, COST) == [(1,)]
    assert choose_drafts([likely, [], [], []], 4, COST) == [()] * 4


def test_a_guess_that_would_pay_alone_is_left_out_of_a_step_that_is_already_fast():
    doubtful = Guess(3, 0.4)
    assert choose_drafts([[doubtful]], 4, cost=0.3) == [(3,)]
    assert choose_drafts([[Guess(1, 0.99), Guess(2, 0.98), doubtful]], 4, cost=0.3) == [(1, 2)]
