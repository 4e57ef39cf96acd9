"""One pass over a band: placements grow a stage at a time, all of one length at once.

A partial placement is dropped when its bound says that it cannot win, or when another that has used
the same devices for the same layers is as good whatever follows. Neither loses the optimum.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evener.planning.memory import Floats, Ints
from planner_svc.bounds import Band
from planner_svc.goal import TIE, Goal, Leaders
from planner_svc.space import Space
from planner_svc.tables import Placement

_DOMINANCE_ROUNDS = 12


@dataclass(frozen=True)
class _Partials:
    """Partial placements of one length, as parallel arrays."""

    used: Ints
    device: Ints  # of the last stage
    end: Ints
    parent: Ints  # index among those one stage shorter
    summed: Floats
    peak: Floats  # raised to the least that the stages to come must reach
    guard: Floats
    bound: Floats  # on the cost of any completion

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> "_Partials":
        return _Partials(*(column[index] for column in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["_Partials"]) -> "_Partials":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return _Partials(*map(np.concatenate, columns))


def walk(
    space: Space, goal: Goal, band: Band, leaders: Leaders, width: int, give_up: bool = False
) -> bool:
    """Offer the placements that could win, keeping `width` partial ones for each layer reached.

    True if the width cut none off. With `give_up`, stop as soon as it would.
    """
    layer_count = band.sum_left.shape[1] - 1
    zero, nothing = np.zeros(1, np.int64), np.zeros(1)
    levels = [_Partials(zero, zero, zero, zero, nothing, nothing, nothing, nothing)]
    # Hops are free only within a host, so a device's first free hop names its host.
    hosts = (band.cost.summed.hop + band.cost.peaked.hop + goal.guard.hop).argmin(axis=1)
    is_complete = True
    while parts := list(_grow(space, goal, band, levels[-1], leaders.limit)):
        grown = _Partials.join(parts)
        # Without a cap the guard only breaks ties, so it saves nothing that loses by more.
        margin = TIE * leaders.limit if goal.cap == math.inf else math.inf
        states = grown.used << 16 | hosts[grown.device] << 8 | grown.end
        grown = grown[_undominated(grown, states, margin)]

        whole = grown[grown.end == layer_count]
        costs = whole.summed + whole.peak
        for index in np.flatnonzero(costs <= costs.min(initial=np.inf) * (1 + TIE)):
            leaders.offer(_trace([*levels[1:], whole], int(index)))

        grown = grown[(grown.end < layer_count) & (grown.bound <= leaders.limit)]
        kept = _first_of_each(grown.end, grown.bound, width)
        if goal.cap < math.inf:
            # Those that leave the guard most room stay too, so that some can still meet it.
            least_guard = grown.guard + band.guard_left[space.rows(grown.used), grown.end]
            kept |= _first_of_each(grown.end, least_guard, width // 2)
        is_complete &= bool(kept.all())
        if give_up and not is_complete:
            break
        levels.append(grown[kept])
    return is_complete


def _grow(
    space: Space, goal: Goal, band: Band, old: _Partials, limit: float
) -> Iterator[_Partials]:
    """Add one stage in every way that can still meet the limit and the guard."""
    summed, peaked, guard = band.cost.summed, band.cost.peaked, goal.guard
    layer_count = band.sum_left.shape[1] - 1
    # Of equal partial placements the first survives; this order makes it the inventory's.
    for device, needed in reversed(space.needs):
        parent = np.flatnonzero(space.may_add(old.used, device, needed))
        if not len(parent):
            continue
        first, used = old.end[parent], old.used[parent] | 1 << device
        hop = (np.where(first > 0, old.device[parent], device), device)
        rows = space.rows(used)

        # Each of these is [parent, end].
        sums = (old.summed[parent] + summed.hop[hop])[:, None] + summed.stage[device, first]
        peaks = np.maximum(peaked.stage[device, first], band.peak_left[rows])
        peaks = np.maximum(peaks, np.maximum(old.peak[parent], peaked.hop[hop])[:, None])
        at, end = np.nonzero(sums + band.sum_left[rows] + peaks <= limit)

        sums, peaks, used, rows = sums[at, end], peaks[at, end], used[at], rows[at]
        guards = (old.guard[parent] + guard.hop[hop])[at] + guard.stage[device, first[at], end]
        sum_left = band.sum_left[rows, end]
        if band.price:
            priced = band.priced_left[rows, end] - band.price * (goal.cap - guards)
            sum_left = np.maximum(sum_left, priced)
        bounds = sums + sum_left + peaks
        viable = (bounds <= limit) & (guards + band.guard_left[rows, end] <= goal.cap)
        viable &= (end < layer_count) | space.may_finish(used)
        if viable.any():
            devices = np.full_like(at, device)
            yield _Partials(used, devices, end, parent[at], sums, peaks, guards, bounds)[viable]


def _undominated(partials: _Partials, states: Ints, margin: float) -> Ints:
    """Indexes of those left when each state's cheapest few have removed the ones they beat."""
    summed, guard = partials.summed, partials.guard
    cost = summed + partials.peak
    left = np.lexsort((guard, cost, states))
    kept = []
    for _ in range(_DOMINANCE_ROUNDS):
        leads = np.diff(states[left], prepend=-1) != 0
        leader = left[leads][np.cumsum(leads) - 1]
        kept.append(left[leads])
        # The leader costs no more now; with no greater sum, it costs no more after any later peak.
        loss = np.minimum(summed[left] - summed[leader], cost[left] - cost[leader])
        left = left[(loss < 0) | ((loss <= margin) & (guard[left] < guard[leader]))]
        if not len(left):
            break
    return np.concatenate([*kept, left])


def _first_of_each(groups: Ints, keys: Floats, count: int) -> NDArray[np.bool_]:
    """True for the `count` lowest keys of each group."""
    order = np.lexsort((keys, groups))
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return rank < count


def _trace(levels: Sequence[_Partials], index: int) -> Placement:
    devices, cuts = [], []
    for level in reversed(levels):
        devices.append(int(level.device[index]))
        cuts.append(int(level.end[index]))
        index = int(level.parent[index])
    return Placement(tuple(reversed(devices)), (0, *reversed(cuts)))
