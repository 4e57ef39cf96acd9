"""Which experts a cache should hold, and in which pools. No device or clock: only counts."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ABSENT = -1

# In visits of an average expert, so that a model with more experts gathers counts for longer.
_HALF_LIFE_VISITS = 16
_MOST_SWAPS_PER_STEP = 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2

Rates = NDArray[np.float64]  # [layers, experts]: the share of tokens that go to each pair


class ExpertFormat(NamedTuple):
    key: Hashable  # layers with equal keys can share a pool
    nbytes: int  # of one expert
    most_slots: int  # that the device takes in one tensor


@dataclass(frozen=True)
class PoolPlan:
    layers: tuple[int, ...]
    slots: int
    # The first slots stay empty: in a graph, the k-th choice's miss reads the k-th of them.
    # A pool with room for all of its one layer needs none, since expert e always has slot e.
    spare_slots: int
    nbytes: int
    is_lendable: bool


class Swap(NamedTuple):
    layer: int
    expert: int
    slot: int
    evicted: tuple[int, int] | None  # a layer and an expert


def initial_rates(layers: int, experts: int, top_k: int, counts: Sequence[float]) -> Rates:
    """`counts` are of earlier routings to each pair, in any unit, or empty."""
    known = np.reshape(counts, (layers, experts)) if len(counts) else np.zeros((layers, experts))
    known = np.where(known.any(1, keepdims=True), known, 1.0)
    return np.asarray(top_k * known / known.sum(1, keepdims=True), np.float64)


def plan_pools(
    rates: Rates, formats: Sequence[ExpertFormat], top_k: int, budget_bytes: int, kept_bytes: int
) -> list[PoolPlan]:
    """Pools within the budget, of which those that cannot be lent stay within `kept_bytes`.

    A pool is lent whole, so each lendable one serves one layer. They come first, in lending order.
    """
    layers, experts = rates.shape
    sizes, hottest = np.array([each.nbytes for each in formats]), _hottest_first(rates)
    fitting = hottest[sizes[hottest // experts].cumsum() <= budget_bytes]
    counts = np.bincount(fitting // experts, minlength=layers).tolist()

    def pool(members: Sequence[int], is_lendable: bool = False) -> PoolPlan:
        kind = formats[members[0]]
        slots = min(sum(counts[layer] for layer in members), kind.most_slots)
        spare = 0 if (len(members), slots) == (1, experts) else top_k
        return PoolPlan(tuple(members), slots, spare, slots * kind.nbytes, is_lendable)

    pools, shared = [], defaultdict[Hashable, list[list[int]]](lambda: [[]])
    unlent_bytes = int(sizes @ counts)
    # Lent layers lie far apart, so that the link can fetch one while the others compute.
    for layer in sorted(range(layers), key=lambda layer: (layer + 1) * _GOLDEN_RATIO % 1):
        if unlent_bytes > kept_bytes or counts[layer] == experts:
            pools.append(pool([layer], is_lendable=unlent_bytes > kept_bytes))
            unlent_bytes -= counts[layer] * formats[layer].nbytes * pools[-1].is_lendable
            continue
        shards = shared[formats[layer].key]
        if shards[-1] and sum(counts[x] for x in (*shards[-1], layer)) > formats[layer].most_slots:
            shards.append([])
        shards[-1].append(layer)
    pools += [pool(sorted(shard)) for shards in shared.values() for shard in shards]
    return [each for each in pools if each.slots > each.spare_slots]


class CachePolicy:
    """Keeps a decayed rate for each pair, and swaps in those that overtake a cached one."""

    def __init__(self, rates: Rates, pools: Sequence[PoolPlan], top_k: int) -> None:
        self._rates, self._pools, self._top_k = rates.copy(), pools, top_k
        self._experts = rates.shape[1]
        self._decay = 0.5 ** (top_k / self._experts / _HALF_LIFE_VISITS)
        self.slot_of = np.full(rates.shape, ABSENT)  # counts pairs that are still on their way
        pairs = np.arange(rates.size).reshape(rates.shape)
        self._members = [pairs[list(pool.layers)].ravel() for pool in pools]
        self._holders = [np.full(pool.slots, ABSENT) for pool in pools]  # the pair in each slot

    def observe(self, layers: slice, counts: NDArray[np.int64]) -> None:
        """Take in how many of a step's tokens went to each expert of these layers."""
        tokens = np.maximum(counts.sum(1, keepdims=True) / self._top_k, 1e-9)
        kept = self._decay**tokens
        self._rates[layers] = kept * self._rates[layers] + (1 - kept) / tokens * counts

    def fill(self, pool: int) -> list[Swap]:
        """Put the hottest pairs into an empty pool."""
        plan, members = self._pools[pool], self._members[pool]
        hottest = members[_hottest_first(self._rates[list(plan.layers)])]
        chosen = np.sort(hottest[: plan.slots - plan.spare_slots]).tolist()
        return [self._put(pool, slot, pair) for slot, pair in enumerate(chosen, plan.spare_slots)]

    def swaps(self, limit: int, pools: Sequence[int], busy: NDArray[np.bool_]) -> list[Swap]:
        """Make the `limit` most gainful changes in these pools, evicting no pair that is `busy`."""
        rates, offers = self._rates.ravel(), list[tuple[float, int, int, int]]()
        for pool in pools:
            spare, members = self._pools[pool].spare_slots, self._members[pool]
            absent, holders = members[self.slot_of.ravel()[members] == ABSENT], self._holders[pool]
            # A newcomer must lead by more than one visit, or near-equals keep trading places.
            bars = np.where(busy.ravel()[holders], np.inf, rates[holders] + 1 - self._decay)
            bars[holders == ABSENT], bars[:spare] = -1.0, np.inf
            count = min(limit, len(absent), len(holders))
            best = absent[_least(-rates[absent], count)]
            slots = _least(bars, count) if spare else best % self._experts
            gains = rates[best] - bars[slots]
            offers += zip(gains, [pool] * count, slots.tolist(), best.tolist(), strict=True)
        return [self._put(*put) for gain, *put in sorted(offers, reverse=True)[:limit] if gain > 0]

    def has_room(self, pool: int) -> bool:
        return bool((self._holders[pool][self._pools[pool].spare_slots :] == ABSENT).any())

    def empty(self, pool: int) -> None:
        self._holders[pool][:] = ABSENT
        self.slot_of[list(self._pools[pool].layers)] = ABSENT

    def _put(self, pool: int, slot: int, pair: int) -> Swap:
        evicted = int(self._holders[pool][slot])
        if evicted != ABSENT:
            self.slot_of.flat[evicted] = ABSENT
        self._holders[pool][slot], self.slot_of.flat[pair] = pair, slot
        was_there = None if evicted == ABSENT else divmod(evicted, self._experts)
        return Swap(pair // self._experts, pair % self._experts, slot, was_there)


class LinkShare:
    """--pcie-frac. Fractions carry over, so that it holds when misses come one at a time."""

    def __init__(self, pcie_frac: float) -> None:
        self._pcie_frac, self._credit = pcie_frac, 0.0

    def fetches(self, misses: int) -> int:
        """How many of these cross the link."""
        fetches, self._credit = divmod(self._credit + self._pcie_frac * misses, 1)
        return int(fetches)


def affordable_swaps(link_gbps: float, expert_bytes: int) -> int:
    """For each step: what the link carries in 2 ms, and the host can arrange in under one."""
    return int(min(max(2, 2e6 * link_gbps / expert_bytes), _MOST_SWAPS_PER_STEP))


def _hottest_first(rates: Rates) -> NDArray[np.intp]:
    """Flat indices. Ties go round the layers, which spreads the misses over them evenly."""
    return np.lexsort((np.arange(rates.size) % rates.shape[1], -rates.ravel()))


def _least(values: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Indices of the `count` least values, least first."""
    if count <= 0:
        return np.empty(0, np.intp)
    least = values.argpartition(count - 1)[:count]
    return least[values[least].argsort()]
