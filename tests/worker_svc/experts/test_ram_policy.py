import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evener.planning.ram import DUPLICATED_SHARE
from worker_svc.backends.ggml.experts.ram_policy import exchanges, plan_ram, worth_in_ram

SHAPE = 4, 16
SIZES = [2, 3, 2, 5]
SEEDS = st.integers(0, 999)


def drawn(seed):
    """Return rates, and a card that has all of layer 0, none of layer 1 and some of the others."""
    rng = np.random.default_rng(seed)
    return rng.random(SHAPE), rng.random(SHAPE) < np.array([[1], [0], [0.4], [0.6]])


def nbytes(mask):
    return int(mask.sum(1) @ SIZES)


@given(SEEDS, st.integers(0, 200), st.booleans())
def test_ram_keeps_to_its_budget_and_takes_first_what_the_card_lacks(seed, budget, lends):
    rates, on_card = drawn(seed)
    plan = plan_ram(rates, SIZES, budget, on_card, [0] if lends else [], top_k=1)
    can_miss = ~on_card.all(1) | [lends, False, False, False]
    assert (plan.held.any(1) == can_miss).all()
    assert nbytes(plan.held) <= max(budget, can_miss @ SIZES)
    assert plan.complements_card or not (plan.held & on_card)[1:].any()
    assert plan.complements_card or budget < nbytes(~on_card) + SIZES[0]
    assert plan.is_ample == plan.held[can_miss].all()


@given(SEEDS, st.integers(1, 8))
def test_the_ram_that_the_planner_asks_for_holds_all_that_a_prefill_evicts(seed, top_k):
    rates = np.random.default_rng(seed).random((4, 32))
    on_card = rates.argsort() < 16
    lacking_in_prefill = (~on_card).sum() + on_card[0].sum()
    budget = lacking_in_prefill + DUPLICATED_SHARE * on_card.sum()
    held = plan_ram(rates, [1] * 4, budget, on_card, [0], top_k).held
    assert held[0].all()
    assert (held | on_card).all()


def test_short_ram_takes_the_hottest_and_shares_equal_ones_among_the_layers():
    rates, _ = drawn(0)
    none = np.zeros(SHAPE, np.bool_)
    held = plan_ram(rates, [1] * 4, 20, none).held
    assert rates[held].min() > rates[~held].max()
    assert plan_ram(np.ones(SHAPE), [1] * 4, 20, none).held.sum(1).tolist() == [5] * 4


def test_a_duplicate_goes_first_unless_the_card_may_soon_drop_it():
    rates = np.array([0.9, 0.8, 0.3, 0.2, 0.1])
    on_card = np.array([True, True, True, True, False])
    assert worth_in_ram(rates, on_card, top_k=1).argsort().tolist() == [0, 1, 4, 3, 2]


@given(SEEDS, st.integers(0, 12))
def test_an_exchange_never_leaves_an_expert_only_on_disk(seed, count):
    rates, on_card = drawn(seed)
    in_ram = np.random.default_rng(seed + 1).random(SHAPE) < 0.7
    chosen = exchanges(rates, on_card, in_ram, 0.1, count)
    assert len(chosen) <= count
    for layer, duplicate, expert in chosen:
        assert on_card[layer, duplicate] and in_ram[layer, duplicate] and not in_ram[layer, expert]
        assert not on_card[layer, expert] or rates[layer, duplicate] > rates[layer, expert] + 0.1
        in_ram[layer, [duplicate, expert]] = False, True
