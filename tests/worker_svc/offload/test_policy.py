import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.offload.policy import ABSENT, CachePolicy, ExpertFormat, initial_rates, plan_pools

EXPERTS = 4


def cache(sizes, budget, counts=(), kept=None, most_slots=99):
    """With one choice a token, so a pool that is not whole has one spare slot."""
    rates = initial_rates(len(sizes), EXPERTS, 1, counts)
    formats = [ExpertFormat(size, size, most_slots) for size in sizes]
    pools = plan_pools(rates, formats, 1, budget, budget if kept is None else kept)
    policy = CachePolicy(rates, pools, 1)
    for pool in range(len(pools)):
        policy.fill(pool)
    return policy, pools


def held(policy):
    return np.flatnonzero(policy.slot_of != ABSENT).tolist()


def visit(policy, layer, expert, times=1):
    for _ in range(times):
        policy.observe(slice(layer, layer + 1), np.eye(EXPERTS, dtype=np.int64)[[expert]])


def swaps(policy, limit, pools=(0,), busy=()):
    is_busy = np.isin(np.arange(policy.slot_of.size), busy).reshape(policy.slot_of.shape)
    return policy.swaps(limit, pools, is_busy)


def test_it_fills_hottest_first_within_its_bytes():
    policy, _ = cache([10, 10], 45, [1, 9, 0, 0, 0, 3, 0, 7])
    assert held(policy) == [1, 5, 7]


def test_without_counts_every_layer_gets_an_equal_share():
    policy, _ = cache([10] * 3, 70)
    assert (policy.slot_of != ABSENT).sum(1).tolist() == [2, 2, 2]


def test_a_whole_layer_has_no_spare_slots_and_each_expert_at_its_own_number():
    policy, pools = cache([10, 20], 120)
    assert [pool.spare_slots for pool in pools] == [0, 0]
    assert policy.slot_of.tolist() == [[0, 1, 2, 3]] * 2


def test_an_expert_that_turns_hot_replaces_the_coldest():
    policy, _ = cache([10], 30, [6, 4, 0, 0])
    visit(policy, 0, 3, 100)
    assert not swaps(policy, 2, busy=[0, 1])
    assert swaps(policy, 2) == [(0, 3, 2, (0, 1))]
    assert not swaps(policy, 2)


def test_experts_in_equal_demand_do_not_trade_places():
    policy, _ = cache([10], 30)
    for turn in range(200):
        visit(policy, 0, turn % EXPERTS)
        assert not swaps(policy, 2)


def test_a_pool_that_was_lent_fills_again_hottest_first():
    policy, _ = cache([10], 40, [1, 2, 4, 3], kept=0)
    policy.empty(0)
    assert not swaps(policy, 2, pools=())
    assert swaps(policy, 2) == [(0, 2, 2, None), (0, 3, 3, None)]


@given(
    sizes=st.lists(st.sampled_from([10, 20]), min_size=1, max_size=5),
    shares=st.tuples(st.floats(0, 1.2), st.floats(0, 1)),
    most_slots=st.integers(4, 12),
    events=st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=20),
)
def test_pools_keep_to_their_budgets_and_swaps_to_their_pools(sizes, shares, most_slots, events):
    budget = int(shares[0] * EXPERTS * sum(sizes))
    policy, pools = cache(sizes, budget, kept=int(shares[1] * budget), most_slots=most_slots)
    assert sum(pool.nbytes for pool in pools) <= budget
    assert sum(pool.nbytes for pool in pools if not pool.is_lendable) <= shares[1] * budget
    for layer, expert, limit in events:
        visit(policy, layer % len(sizes), expert, 10)
        assert len(swaps(policy, limit, range(len(pools)))) <= limit
    for pool in pools:
        slots = policy.slot_of[list(pool.layers)]
        assert sorted(slots[slots != ABSENT]) == list(range(pool.spare_slots, pool.slots))
        assert pool.slots <= most_slots and len({sizes[layer] for layer in pool.layers}) == 1
