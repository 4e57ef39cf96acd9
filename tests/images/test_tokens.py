import tracemalloc
from array import array

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evener.pipeline.images import (
    ImagePart,
    chunk_end,
    image_tokens,
    mrope_positions,
    tokens_seen_ahead,
)
from worker_svc.drafting.lookup import LookupDrafter

# A number of text tokens, or a grid's lines and columns.
RUNS = st.lists(st.integers(1, 5) | st.tuples(st.integers(1, 6), st.integers(1, 6)), min_size=1)


def tokens_of(runs, is_bidirectional=False):
    tokens = []
    for index, run in enumerate(runs):
        if isinstance(run, int):
            tokens += [7] * run
        else:
            tokens += image_tokens([ImagePart("", *run, is_bidirectional)], bytes([index]), list)
    return tokens


@given(RUNS, st.data())
def test_mrope_positions_follow_from_any_prefix_of_the_tokens(runs, data):
    expected = []
    time = 0
    for run in runs:
        if isinstance(run, int):
            expected += [[time + index] * 3 for index in range(run)]
            time += run
        else:
            expected += [[time, time + y, time + x] for y in range(run[0]) for x in range(run[1])]
            time += max(run)
    end = data.draw(st.integers(1, len(expected)))
    start = data.draw(st.integers(0, end - 1))
    tokens = np.array(tokens_of(runs)[:end], np.uint32)
    assert mrope_positions(tokens, start).T.tolist() == expected[start:end]


@given(RUNS, st.integers(1, 40))
def test_chunks_never_cut_an_image_that_attends_to_all_of_itself(runs, size):
    tokens = tokens_of(runs, is_bidirectional=True)
    expected = []
    for run in runs:
        expected += [0] * run if isinstance(run, int) else range(run[0] * run[1])[::-1]
    seen = []
    while (start := len(seen)) < len(tokens):
        end = chunk_end(tokens, start, min(len(tokens), start + size))
        assert end - start <= max(size, expected[start] + 1)
        seen += tokens_seen_ahead(tokens[start:end]).tolist()
    assert seen == expected


def test_other_images_are_causal_and_may_be_cut_anywhere():
    tokens = tokens_of([2, (3, 4), 2])
    assert not tokens_seen_ahead(tokens).any()
    assert chunk_end(tokens, 0, 7) == 7


def test_a_lookup_draft_stops_before_an_image():
    tokens = array("I", [1, 2, 3, *tokens_of([(2, 2)]), 4, 1, 2])
    assert [guess.token for guess in LookupDrafter(tokens).propose(4)] == [3]


def test_an_images_tokens_take_a_few_bytes_each():
    tracemalloc.start()
    tokens = image_tokens([ImagePart("a", 64, 64)], b"", str.encode)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < 8 * len(tokens)
