import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.errors import InputError
from evener.pipeline.step import Lane
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.pieces import Boundary, parse_split_piece, piece_tokens
from gateway.scheduler.scheduler import Policy
from testbed.fakes.simulation import Simulation


@pytest.mark.parametrize(
    ("split_piece", "tokens_left", "decoding", "stages", "expected"),
    [
        (0, 5000, True, 2, 128),
        (1024, 5000, True, 2, 128),
        (0, 5000, False, 1, 128),
        (1024, 5000, False, 1, 128),
        (1000, 5000, False, 2, 896),
        (1024, 5000, False, 3, 1024),
        (5, 5000, False, 2, 128),
        (0, 5000, False, 2, 5000),
        (1024, 300, False, 2, 300),
        (0, 50, True, 2, 50),
        ("auto", 5000, False, 2, 128),
    ],
)
def test_the_piece_follows_the_state_at_the_boundary(
    split_piece, tokens_left, decoding, stages, expected
):
    assert piece_tokens(split_piece, Boundary("r", tokens_left, decoding, 128, stages)) == expected


@pytest.mark.parametrize(
    ("split_piece", "decoding", "stages", "expected"),
    [
        ("auto", True, 2, 32_768),
        (0, True, 2, 2048),
        (70_000, True, 1, 2048),
        (0, False, 1, 8192),
        (512, False, 2, 8192),
        (70_000, False, 2, 65_536),
    ],
)
def test_work_that_cannot_overtake_waits_for_a_large_chunk_only_if_the_flag_asks_for_it(
    split_piece, decoding, stages, expected
):
    assert piece_tokens(split_piece, Boundary("r", 131_072, decoding, 32_768, stages)) == expected


@given(st.integers(1, 150_000), st.sampled_from([200, 512, 3000, 8192, 32_768]))
def test_auto_cuts_a_prompt_into_the_fewest_chunks_and_none_much_above_the_mean(tokens, chunk):
    sizes = []
    while left := tokens - sum(sizes):
        sizes.append(piece_tokens("auto", Boundary("r", left, False, chunk, 2)))
    assert len(sizes) == math.ceil(tokens / chunk)
    assert max(sizes) <= min(chunk, tokens / len(sizes) + 256)


def prefill_s(piece_rule, link_tokens):
    """A stage's time is that of its tokens, or of its link if that is longer."""

    def layer_seconds(stage, step):
        return max(step.tokens, link_tokens[stage]) if step.lane is Lane.LONG else 0

    capacity = Capacity(stages=2, slots=1, chunk=16_384, swap_budget_tokens=0)
    run = Simulation(capacity, Policy(piece_rule=piece_rule), layer_seconds, layers=1)
    reply = run.submit("prefill", [1] * 36_001, 1)
    run.run()
    return reply.first_token_s


@pytest.mark.parametrize("link_tokens", [(0, 0), (3000, 12_000), (12_000, 3000), (12_000, 12_000)])
def test_even_chunks_beat_a_remainder_at_either_end_and_a_ramp(link_tokens):
    def remainder_last(_, at):
        return min(at.chunk, at.prefill_tokens_left)

    def remainder_first(_, at):
        return at.prefill_tokens_left % at.chunk or at.chunk

    def doubling(_, at):
        return min(max(4096, 36_000 - at.prefill_tokens_left), remainder_last(_, at))

    rivals = remainder_last, remainder_first, doubling
    assert prefill_s(piece_tokens, link_tokens) < min(prefill_s(x, link_tokens) for x in rivals)


@pytest.mark.parametrize("text", ["-1", "1.5", "all", ""])
def test_a_bad_piece_size_names_the_flag(text):
    with pytest.raises(InputError, match="--split-piece"):
        parse_split_piece(text)
