from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from worker_svc.backends.ggml.emulated import EmulatedCard
from worker_svc.backends.ggml.experts.arena import ArenaPlan

CARD = EmulatedCard(1, 100)
UNIT = CARD.alignment


def sizes(**limits):
    return st.lists(st.integers(1, 9).map(lambda units: units * UNIT), **limits)


@given(sizes(min_size=4, max_size=7), sizes(max_size=12), st.integers(0, 60), st.integers(9, 99))
def test_parts_never_share_memory_and_nor_do_loans(loan_sizes, part_sizes, bare, buffer_units):
    CARD.preferred_buffer_bytes = buffer_units * UNIT
    loans, parts = ArenaPlan(CARD, loan_sizes, part_sizes, bare * UNIT).allocate()
    loans = [*loans[:-1], *loans.staging]
    for regions, wanted in (loans, loan_sizes), (parts, part_sizes):
        assert [region.nbytes for region in regions] == wanted
        assert not any(a.overlaps(b) for a, b in combinations(regions, 2))
        assert all(x.offset + x.nbytes <= x.buffer.nbytes for x in regions)
    assert loans[0].offset == 0  # where ggml's scratch has to start


@given(sizes(min_size=4, max_size=7), sizes(max_size=12), st.integers(0, 20))
def test_in_one_buffer_all_fits_the_room_and_the_spare_is_lent_first(loan_sizes, part_sizes, more):
    CARD.preferred_buffer_bytes = 2**40
    room_bytes = max(sum(loan_sizes), sum(part_sizes)) + more * UNIT
    spare_bytes = room_bytes - sum(part_sizes)
    plan = ArenaPlan(CARD, loan_sizes, part_sizes, spare_bytes)
    loans, parts = plan.allocate()
    assert sum(plan.buffer_sizes) <= room_bytes
    spare = loans.workspace._replace(nbytes=min(spare_bytes, sum(loan_sizes)))
    assert not any(map(spare.overlaps, parts))
