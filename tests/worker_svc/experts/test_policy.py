import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker_svc.backends.ggml.experts.policy import (
    ABSENT,
    ExpertFormat,
    LinkShare,
    Pool,
    Popularity,
    plan_pools,
)
from worker_svc.meter import Rate

EXPERTS = 4


class Cache:
    """Each layer's experts have one of `sizes`, and a token chooses one of them."""

    def __init__(self, sizes, budget, counts=(), max_slots=EXPERTS):
        self.popularity = Popularity(len(sizes), EXPERTS, 1, counts)
        formats = [ExpertFormat(size, size, max_slots) for size in sizes]
        self.plans = plan_pools(self.popularity.rates(), formats, 1, budget)
        self.slot_of = np.full((len(sizes), EXPERTS), ABSENT, np.int32)
        self.pools = [Pool(plan, None, self.slot_of, self.popularity) for plan in self.plans]
        for pool in self.pools:
            pool.fill()
            pool.publish()
            pool.review(0)

    def held(self):
        return np.flatnonzero(self.slot_of != ABSENT).tolist()

    def visit(self, layer, expert, times=1):
        self.popularity.observe(np.full(times, layer * EXPERTS + expert))


def test_it_fills_hottest_first_within_its_bytes():
    assert Cache([10, 10], 35, [1, 9, 0, 0, 0, 3, 0, 7]).held() == [1, 5, 7]


def test_without_counts_every_layer_gets_an_equal_share():
    assert (Cache([10] * 3, 60).slot_of != ABSENT).sum(1).tolist() == [2, 2, 2]


def test_a_whole_layer_has_each_expert_in_the_slot_of_its_id():
    cache = Cache([10, 20], 120)
    assert cache.slot_of.tolist() == [[0, 1, 2, 3]] * 2
    assert all(pool.is_complete for pool in cache.pools)


def test_an_expert_that_turns_hot_replaces_the_coldest_once_it_has_arrived():
    cache = Cache([10], 20, [6, 4, 0, 0])
    (pool,) = cache.pools
    cache.visit(0, 3, 100)
    assert pool.review(2) == [(0, 3, 1)]
    assert cache.held() == [0]
    assert pool.landing_slot(0, 3, ()) == ABSENT
    pool.publish()
    assert cache.held() == [0, 3]
    assert not pool.review(2)


def test_experts_in_equal_demand_do_not_trade_places():
    cache = Cache([10], 20)
    for turn in range(200):
        cache.visit(0, turn % EXPERTS)
        assert not cache.pools[0].review(2)


def test_a_fetched_expert_takes_the_coldest_slot_that_the_step_does_not_use():
    cache = Cache([10], 30, [5, 3, 1, 0])
    (pool,) = cache.pools
    assert pool.landing_slot(0, 3, [0, 1, 2]) == ABSENT
    assert pool.landing_slot(0, 3, [2]) == 1
    pool.land(0, 3, 1)
    assert cache.held() == [0, 2, 3]


@pytest.mark.parametrize(("visits", "held"), [(100, [0, 2]), (0, [0, 3])])
def test_a_fetched_expert_stays_only_if_it_has_grown_hot(visits, held):
    cache = Cache([10], 20, [9, 1, 0, 0])
    (pool,) = cache.pools
    pool.land(0, 2, pool.landing_slot(0, 2, ()))
    cache.visit(0, 2, visits)
    cache.visit(0, 0, visits // 4)
    pool.review(0)
    pool.land(0, 3, pool.landing_slot(0, 3, ()))
    assert (2 in cache.held()) == (2 in held)


def test_a_pool_that_was_lent_fills_again_hottest_first():
    cache = Cache([10], 40, [1, 2, 4, 3])
    (pool,) = cache.pools
    pool.lend()
    assert pool.review(0) == [(0, 2, 2), (0, 3, 3)]
    pool.publish()
    assert pool.review(0) == [(0, 0, 0), (0, 1, 1)]
    assert not pool.is_complete
    pool.publish()
    assert pool.is_complete


def test_counts_are_reported_once():
    cache = Cache([10, 10], 0)
    cache.visit(1, 2, 3)
    assert cache.popularity.take_counts().tolist() == [0, 0, 0, 0, 0, 0, 3, 0]
    assert not cache.popularity.take_counts().any()


@given(
    sizes=st.lists(st.sampled_from([10, 20]), min_size=1, max_size=5),
    share=st.floats(0, 1.2),
    max_slots=st.integers(2, 12),
    events=st.lists(st.tuples(st.integers(0, 5), *[st.integers(0, 19)] * 2), max_size=40),
)
def test_the_table_only_ever_names_a_slot_that_holds_the_expert(sizes, share, max_slots, events):
    budget = int(share * EXPERTS * sum(sizes))
    cache = Cache(sizes, budget, max_slots=max_slots)
    assert sum(plan.slots * sizes[plan.layers[0]] for plan in cache.plans) <= budget
    assert all(len({sizes[layer] for layer in plan.layers}) == 1 for plan in cache.plans)
    assert all(plan.slots <= max_slots for plan in cache.plans)
    contents = {}  # by pool and slot: the expert whose bytes are wholly there
    arriving = {pool: [] for pool in cache.pools}
    for pool in cache.pools:
        for layer in pool.plan.layers:
            contents |= {(pool, slot): (layer, x) for x, slot in enumerate(cache.slot_of[layer])}

    for kind, first, second in events if cache.pools else ():
        pool = cache.pools[first % len(cache.pools)]
        layer = pool.plan.layers[second % len(pool.plan.layers)]
        expert = second % EXPERTS
        cache.visit(layer, expert, 10)
        if kind == 0:
            arriving[pool] += pool.review(first)
            contents |= {(pool, slot): None for _, _, slot in arriving[pool]}
        elif kind == 1:
            contents |= {(pool, slot): (layer, x) for layer, x, slot in arriving[pool]}
            pool.publish()
        elif kind in (2, 3):
            pool.cancel_arrivals()
        elif cache.slot_of[layer, expert] == ABSENT:
            slot = pool.landing_slot(layer, expert, ())
            assert slot not in [each for _, _, each in arriving[pool]]
            if slot == ABSENT and pool.can_land(1):  # a card fetches even one that is on its way
                slot = expert if pool.is_whole else pool.deal_landing_slots(1)[0]
            if slot != ABSENT:
                pool.land(layer, expert, slot)
            contents[pool, slot] = layer, expert
        if kind == 3:
            pool.lend()
            contents |= {(pool, slot): None for slot in range(pool.plan.slots)}
        if kind in (1, 2, 3):
            arriving[pool] = []
        for layer in pool.plan.layers:
            for expert, slot in enumerate(cache.slot_of[layer]):
                assert slot == ABSENT or contents[pool, slot] == (layer, expert)


def test_a_stated_share_holds_though_misses_come_one_at_a_time():
    share = LinkShare(0.25, Rate(), 100)
    assert sum(share.fetches(1) for _ in range(40)) == 10


def test_the_share_follows_the_measured_rates_and_keeps_timing_the_cpu():
    link = Rate()
    share = LinkShare(None, link, probed_gbps=5)
    share.cpu.add(20e9, 1)
    assert [share.fetches(misses) for misses in (1, 10)] == [0, 2]
    link.add(60e9, 1)
    assert [share.fetches(misses) for misses in (1, 10)] == [1, 8]
    assert sum(share.fetches(1) for _ in range(64)) == 63


@pytest.mark.parametrize(("cpu_gbps", "expected"), [(50, [0, 1, 1, 2, 2]), (5, [0, 1, 2, 3, 4])])
def test_a_kernel_shares_misses_by_the_probed_link_unless_the_cpu_is_far_slower(cpu_gbps, expected):
    uploads = Rate()
    uploads.add(10**9, 1)
    share = LinkShare(None, uploads, probed_gbps=50)
    share.cpu.add(cpu_gbps * 10**9, 1)
    *usual, timing_the_cpu = (share.fetch_counts(2, 4).tolist() for _ in range(64))
    assert usual == [[expected] * 2] * 63
    assert timing_the_cpu[0][1] == 0
