from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.offload.waves import RowsByExpert, Wave


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20))
def test_rows_go_in_pairs_of_unequal_slots_unless_one_slot_has_most_of_them(slots):
    slots, count = np.sort(slots), len(slots)
    order = Wave(None, np.arange(count), slots).order()
    assert sorted(order.ravel()[:count]) == list(range(count))
    assert all(len(set(token)) == len(token) for token in slots[order])
    if 2 * np.bincount(slots).max() <= count:
        assert order.shape == (-(-count // 2), 2)


@given(st.lists(st.integers(0, 7), min_size=1, max_size=30), st.permutations(range(8)), st.data())
def test_waves_hold_each_row_of_their_experts_once_with_its_slot(ids, experts, data):
    experts = experts[: data.draw(st.integers(1, 8))]
    with mock.patch("worker_svc.offload.waves.WAVE_ROWS", 4):
        waves = RowsByExpert(np.array(ids), 8).waves(None, experts, range(len(experts)))
    got = [pair for wave in waves for pair in zip(wave.slots, wave.rows, strict=True)]
    assert got == sorted((experts.index(x), row) for row, x in enumerate(ids) if x in experts)
    assert all(0 < len(wave.rows) <= 4 for wave in waves)
