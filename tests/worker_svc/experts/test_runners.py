import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.backends.ggml.experts.runners import in_pairs


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12).map(sorted).map(np.array))
def test_every_choice_is_run_once_and_no_token_has_a_slot_twice(slots):
    order = in_pairs(slots)
    assert sorted(order.ravel()[: len(slots)]) == list(range(len(slots)))
    assert all(len(set(token)) == len(token) for token in slots[order].tolist())


def test_choices_of_many_experts_go_in_pairs():
    assert in_pairs(np.repeat(np.arange(4), 3)).shape == (6, 2)
