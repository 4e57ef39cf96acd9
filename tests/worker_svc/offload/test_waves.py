import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.offload.waves import Wave


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20))
def test_rows_go_in_pairs_of_unequal_slots_unless_one_slot_has_most_of_them(slots):
    slots, count = np.sort(slots), len(slots)
    order = Wave(None, np.arange(count), slots).order()
    assert sorted(order.ravel()[:count]) == list(range(count))
    assert all(len(set(token)) == len(token) for token in slots[order])
    if 2 * np.bincount(slots).max() <= count:
        assert order.shape == (-(-count // 2), 2)
