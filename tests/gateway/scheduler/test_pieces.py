import pytest

from evener.errors import InputError
from gateway.scheduler.pieces import Boundary, parse_split_piece, piece_tokens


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


@pytest.mark.parametrize("text", ["-1", "1.5", "all", ""])
def test_a_bad_piece_size_names_the_flag(text):
    with pytest.raises(InputError, match="--split-piece"):
        parse_split_piece(text)
