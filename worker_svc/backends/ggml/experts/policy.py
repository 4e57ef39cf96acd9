"""This module decides which experts a card caches, and who computes a miss. It does no I/O."""

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.planning.misses import balanced_pcie_frac, link_miss_count
from worker_svc.meter import Rate

ABSENT = -1

# This counts visits to an average expert, so a model with more experts remembers more tokens.
_HALF_LIFE_VISITS = 16
# Fetched experts go to the coldest slots of a pool: this share of them, and at least this many.
_LANDING_SHARE = 1 / 8
_MIN_LANDING_SLOTS = 128
_CPU_TIMING_PERIOD = 64  # the CPU gets a miss at least this often, so that its rate stays known
# Above this share for the link, waking the CPU's threads costs a step more than they could save.
_MAX_SHARED_FRAC = 0.85
_GOLDEN_RATIO = (1 + 5**0.5) / 2

Stack = TypeVar("Stack")
Rates = NDArray[np.float64]  # [layers, experts]: the share of tokens that go to each expert
Arrival = tuple[int, int, int]  # a layer, an expert and its slot


class ExpertFormat(NamedTuple):
    key: Hashable  # layers with equal keys can share a pool
    nbytes: int  # of one expert
    max_slots: int  # of one pool


class PoolPlan(NamedTuple):
    layers: tuple[int, ...]
    slots: int


class Popularity:
    """Popularity is a decaying rate of the tokens that go to each expert."""

    def __init__(self, layers: int, experts: int, top_k: int, counts: Sequence[float]) -> None:
        """Start the rates from `counts`, a flat [layers, experts] of each expert's earlier uses.

        Only their proportions within a layer matter. A layer with none starts with even rates.
        """
        self.top_k = top_k
        self._decay = 0.5 ** (top_k / experts / _HALF_LIFE_VISITS)  # for each token
        self.one_visit = 1 - self._decay  # what a token adds to its expert's rate
        known = np.reshape(counts, (layers, experts)) if counts else np.zeros((layers, experts))
        known = np.where(known.any(1, keepdims=True), known, 1.0)
        self._rates: Rates = top_k * known / known.sum(1, keepdims=True)
        self._recent = np.zeros(known.shape, np.int64)  # these counts are not in the rates yet
        self._unreported = np.zeros(known.size, np.int64)

    def observe(self, numbers: NDArray[np.intp]) -> None:
        """Count one use of each of these experts, which are given as `layer * experts + expert`."""
        np.add.at(self._recent.reshape(-1), numbers, 1)
        np.add.at(self._unreported, numbers, 1)

    def rates(self) -> Rates:
        """Return the share of tokens that each expert gets, with the latest counts folded in."""
        if self._recent.any():
            tokens = np.maximum(self._recent.sum(1, keepdims=True) / self.top_k, 1e-9)
            kept = self._decay**tokens
            self._rates = kept * self._rates + (1 - kept) / tokens * self._recent
            self._recent.fill(0)
        return self._rates

    def take_counts(self) -> NDArray[np.int64]:
        """Return the tokens that each expert has had since the last call."""
        counts = self._unreported.copy()
        self._unreported.fill(0)
        return counts


def plan_pools(
    rates: Rates, formats: Sequence[ExpertFormat], top_k: int, budget_bytes: int
) -> list[PoolPlan]:
    """Return pools for the hottest experts that fit the budget, in the order prefills borrow them.

    Layers of one format share a pool, up to its `max_slots`, and a fully cached layer has its own.
    The layers of successive pools lie far apart, so the link can fetch one while others compute.
    """
    layers, experts = rates.shape
    sizes = np.array([each.nbytes for each in formats])
    hottest = _hottest_first(rates)
    fitting = hottest[sizes[hottest // experts].cumsum() <= budget_bytes]
    counts = np.bincount(fitting // experts, minlength=layers)

    groups: list[list[int]] = []
    open_group = defaultdict[Hashable, list[int]](list)
    for layer in sorted(range(layers), key=lambda layer: (layer + 1) * _GOLDEN_RATIO % 1):
        key, _, max_slots = formats[layer]
        if counts[layer] == experts:
            groups.append([layer])
        elif open_group[key] and counts[[*open_group[key], layer]].sum() <= max_slots:
            open_group[key].append(layer)
        else:
            open_group[key] = [layer]
            groups.append(open_group[key])
    pools = (
        PoolPlan(tuple(sorted(group)), min(int(counts[group].sum()), formats[group[0]].max_slots))
        for group in groups
    )
    return [pool for pool in pools if pool.slots >= top_k]  # a token's slots must all differ


class Pool(Generic[Stack]):
    """A pool decides what its stack holds, and publishes that in its layers' rows of the table.

    An expert's *number* is `layer * experts + expert`. A pool with room for all of its one layer
    is *whole*, and keeps each expert in the slot of its own id. An *arrival* is an upload in the
    background, and a *landing* is a decode step's own fetch of a miss.
    """

    def __init__(
        self, plan: PoolPlan, stack: Stack, slot_of: NDArray[np.int32], popularity: Popularity
    ) -> None:
        """`slot_of` is the cache's table of slots, as [layers, experts], which the pool edits."""
        self.plan = plan
        self.stack = stack
        self.is_lent = False
        self._popularity = popularity
        self._experts = slot_of.shape[1]
        self._slot_of = slot_of.reshape(-1)
        self.is_whole = len(plan.layers) == 1 and plan.slots == self._experts
        self._members = np.arange(slot_of.size).reshape(slot_of.shape)[list(plan.layers)].ravel()
        self._holders = np.full(plan.slots, ABSENT)  # the number in each slot, or on its way there
        self._arriving: dict[int, int] = {}  # slots, by number
        self._landing_slots = dict[int, None]()  # where fetched experts go, in this order
        self._landings = 0  # since the last review
        self.quiet_slots: list[int] = []  # `top_k` that no upload writes, unless the pool is tiny

    @property
    def empty_slots(self) -> int:
        return int(np.count_nonzero(self._holders == ABSENT))

    @property
    def is_complete(self) -> bool:
        """Return whether the pool has a slot for each expert of its layer, and all are filled."""
        return self.is_whole and not (self._arriving or self.empty_slots)

    def fill(self) -> list[Arrival]:
        """Choose the hottest experts for an empty pool, and return the uploads to start."""
        rates = self._popularity.rates()[list(self.plan.layers)]
        hottest = self._members[_hottest_first(rates)[: self.plan.slots]]
        return self._expect(hottest, np.arange(self.plan.slots))

    def review(self, max_swaps: int, locked_slots: Sequence[int] = ()) -> list[Arrival]:
        """Choose experts for empty slots, or else up to `max_swaps` that beat cached ones.

        Return the uploads to start. The experts that they replace are evicted at once, and at most
        half of the slots change at a time. This also renews the cold slots to which decode steps
        fetch their misses. Neither uploads nor fetches go to `locked_slots`.
        """
        rates = self._popularity.rates()
        held_rates = np.where(self._holders == ABSENT, -1, rates.take(self._holders))
        coldest = held_rates.argsort(kind="stable")
        if locked_slots:
            coldest = coldest[~self._mask(locked_slots)[coldest]]
        absent = self._members[self._slot_of[self._members] == ABSENT]
        half = len(coldest) // 2 or len(coldest)
        empty_slots = self.empty_slots
        count = 0 if self._arriving else min(empty_slots or max_swaps, half)
        best = absent[(-rates.take(absent)).argsort(kind="stable")[:count]]
        if not empty_slots:
            # The coldest slots are left to the fetches, which would soon undo a swap there.
            rivals = coldest.take(np.arange(len(best)) + self._landings, mode="clip")
            # A newcomer must lead by one visit, or near equals keep trading places.
            best = best[rates.take(best) > held_rates[rivals] + self._popularity.one_visit]
        arrivals = self._expect(best, coldest[: len(best)]) if len(best) else []

        is_written = self._mask(list(self._arriving.values()))
        landing_count = max(int(_LANDING_SHARE * self.plan.slots), _MIN_LANDING_SLOTS)
        self._landing_slots = dict.fromkeys(coldest[~is_written[coldest]][:landing_count].tolist())
        self._landings = 0
        self.quiet_slots = is_written.argsort(kind="stable")[: self._popularity.top_k].tolist()
        return arrivals

    def publish(self) -> None:
        """Enter the experts that have been uploaded in the cache's table, so steps use them."""
        self._slot_of[list(self._arriving)] = list(self._arriving.values())
        self._arriving.clear()

    def cancel_arrivals(self) -> None:
        """Mark as empty the slots whose uploads have been abandoned."""
        self._holders[list(self._arriving.values())] = ABSENT
        self._arriving.clear()

    def lend(self) -> None:
        """Evict every expert, because a prefill is about to overwrite the pool."""
        self.is_lent = True
        self._holders[:] = ABSENT
        self._slot_of[self._members] = ABSENT

    def landing_slot(self, layer: int, expert: int, slots_in_use: Container[int]) -> int:
        """Return the slot that a missed expert would be fetched to, or else ABSENT."""
        if layer * self._experts + expert in self._arriving:
            return ABSENT
        if self.is_whole:
            return expert
        return next((x for x in self._landing_slots if x not in slots_in_use), ABSENT)

    def can_land(self, choices: int) -> bool:
        """Return whether the pool could take every miss of `choices`, a step's tokens x top-k."""
        has_slots = self.is_whole or len(self._landing_slots) >= min(choices, self._experts)
        return has_slots and not self.is_lent

    def deal_landing_slots(self, count: int) -> list[int]:
        """Return `count` slots for each of the pool's layers in turn, to fetch its misses to.

        Slots repeat only if the pool has set too few aside for fetches.
        """
        slots = itertools.cycle(self._landing_slots or [ABSENT])
        return list(itertools.islice(slots, len(self.plan.layers) * count))

    def land(self, layer: int, expert: int, slot: int) -> None:
        """Note that a missed expert is fetched to this slot. It stays there if it grows hot."""
        number = layer * self._experts + expert
        if (evicted := self._holders.item(slot)) not in (ABSENT, number):
            self._slot_of[evicted] = ABSENT
            self._holders[slot] = ABSENT
        if number not in self._arriving:  # else it belongs where it is being uploaded
            self._holders[slot] = number
            self._slot_of[number] = slot
        if slot in self._landing_slots:
            self._landing_slots[slot] = self._landing_slots.pop(slot)
        self._landings += 1

    def _mask(self, slots: Sequence[int]) -> NDArray[np.bool_]:
        mask = np.zeros(self.plan.slots, np.bool_)
        mask.put(slots, True)
        return mask

    def _expect(self, numbers: NDArray[np.intp], slots: NDArray[np.intp]) -> list[Arrival]:
        """Reserve these slots for these experts, evict their holders, and return the uploads.

        Experts and slots are both sorted, so that neighbours can cross the link in one copy.
        """
        numbers = np.sort(numbers)
        layers, experts = np.divmod(numbers, self._experts)
        slots = experts if self.is_whole else np.sort(slots)
        evicted = self._holders[slots]
        self._slot_of[evicted[evicted != ABSENT]] = ABSENT
        self._holders[slots] = numbers
        self._arriving.update(zip(numbers.tolist(), slots.tolist(), strict=True))
        return list(zip(layers.tolist(), experts.tolist(), slots.tolist(), strict=True))


@dataclass
class LinkShare:
    """This share of a layer's misses crosses the link. The host's CPU computes the others."""

    pcie_frac: float | None  # without one, the share follows the two rates as they are measured
    link: Rate
    probed_gbps: float
    cpu: Rate = field(default_factory=Rate)
    _owed: float = 0.0
    _calls: int = 0
    _steps: int = 0

    @property
    def link_gbps(self) -> float:
        return self.link.gbps or self.probed_gbps

    def fetches(self, misses: int) -> int:
        """Return how many of a layer's missed experts the host is to send over the link."""
        if self.pcie_frac is not None:
            # Fractions carry over, so that the share holds when misses come one at a time.
            fetches, self._owed = divmod(self._owed + self.pcie_frac * misses, 1)
            return int(fetches)
        self._calls += 1
        share = balanced_pcie_frac(self.link_gbps, self.cpu.gbps or self.link_gbps)
        limit = misses if self._calls % _CPU_TIMING_PERIOD else max(0, misses - 1)
        return min(link_miss_count(misses, share), limit)

    def fetch_counts(self, layers: int, max_misses: int) -> NDArray[np.int32]:
        """Return a table whose [layer, n] is how many of n missed experts a step's kernels fetch.

        A kernel reads at the probed rate. The measured rate is that of background uploads, which
        yield to kernels and so understate the link.
        """
        self._steps += 1
        misses = np.arange(max_misses + 1)
        if self.pcie_frac is not None:
            # What carries over cannot be known ahead, so evenly spread fractions stand in for it.
            calls = self._steps * layers + np.arange(layers)[:, None]
            return (self.pcie_frac * misses + calls * _GOLDEN_RATIO % 1).astype(np.int32)
        share = balanced_pcie_frac(self.probed_gbps, self.cpu.gbps or self.probed_gbps)
        counts = np.tile(misses.astype(np.int32), (layers, 1))
        if share <= _MAX_SHARED_FRAC:
            counts[:] = [link_miss_count(count, share) for count in range(max_misses + 1)]
        if self._steps % _CPU_TIMING_PERIOD == 0:
            np.minimum(counts, np.maximum(misses - 1, 0), out=counts)
        return counts


def _hottest_first(rates: Rates) -> NDArray[np.intp]:
    """Return the experts' flat indices, the most used first.

    Ties go round the layers, which spreads the misses over them evenly.
    """
    return np.lexsort((np.arange(rates.size) % rates.shape[1], -rates.ravel()))
