"""Search by branch and bound over the peak, which is the slowest stage's cost.

A *band* is the placements whose peak lies in one interval. A *walk* is one pass over a band, which
grows partial placements a stage at a time and keeps a limited number of them: its width.

A narrow walk finds a good placement fast. Each band is then ruled out by its lower bound, walked in
full, or cut in two. With too many devices for tight bounds, one wider walk (a beam search) takes
the place of that, and the few devices that it chose are then tried in other orders.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evener.planning.memory import Floats, Ints
from planner_svc.search.goal import TIE, Cost, Goal, Leaders, Placement, Table
from planner_svc.search.space import Space

# Partial placements that a walk keeps for each layer reached.
_QUICK_WIDTH = 2
_MIN_BEAM = 4
_BAND_WIDTH = 64
_LAST_WIDTH = 1024
_MAX_BANDS = 48
_MAX_REORDERED_DEVICES = 6
_DOMINANCE_ROUNDS = 12


@dataclass(frozen=True)
class _Band:
    """A band is the placements whose peak, under one of a goal's costs, is from `low` to `high`.

    The least sum and the least peak come from different placements, so together they bound loosely.
    In a narrow band the peak is nearly known, and only stages under it count in the sum. Each
    `_left` array is [set used, layers placed].
    """

    cost: Cost
    low: float
    high: float
    sum_left: Floats
    peak_left: Floats
    guard_left: Floats
    priced_left: Floats  # the least of sum + price x guard
    price: float  # a Lagrange multiplier for the cap on the guard
    bound: float  # on every placement in the band


@dataclass(frozen=True)
class Found:
    placement: Placement
    exact: bool  # proven best


def search(
    space: Space, goal: Goal, *, quick: bool = False, start: Placement | None = None
) -> Found | None:
    """Find the placement that meets the goal best, or return None if none is possible.

    `space` holds the allowed sequences of devices. `start`, if given, must be within the goal's
    cap, and the result is no worse than it. With `quick`, only a narrow beam search runs, which may
    miss the best. The result says whether it is proven best.
    """
    leaders = Leaders(goal)
    if start:
        leaders.offer(start)

    def unsettled(bands: list[_Band], width: int) -> list[_Band]:
        """Beam-search each band that could still win, and return those not searched in full."""
        return [
            band
            for band in sorted(bands, key=lambda band: band.bound)
            if band.bound <= leaders.limit and not _walk(space, goal, band, leaders, width)
        ]

    bands = [
        band
        for band in _by_bound(space, goal, leaders)
        if not _walk(space, goal, band, leaders, _QUICK_WIDTH)
    ]
    if not quick and space.sets is None:
        bands = unsettled(bands, max(_MIN_BEAM, space.beam_work // len(space.needs) ** 2))
        best = leaders.winner()
        if bands and best and len(best.devices) <= _MAX_REORDERED_DEVICES:
            reordered = search(space.only(best.devices), goal, quick=True, start=best)
            leaders.offer(reordered.placement if reordered else best)
    elif not quick:
        bands = unsettled(_bisect(space, goal, bands, leaders), _LAST_WIDTH)
    winner = leaders.winner()
    return Found(winner, exact=not bands) if winner else None


def _bisect(space: Space, goal: Goal, whole: list[_Band], leaders: Leaders) -> list[_Band]:
    """Search the most promising band or halve it, repeatedly, and return the bands left open.

    A band is the placements whose slowest stage's cost lies in one interval. `whole` has the bands
    to start from, and `leaders` collects the best placements found. At most `_MAX_BANDS` are tried.
    """
    bands = [
        _narrowed(space, goal, band, band.low, band.high, leaders.limit)
        for band in whole
        if band.bound <= leaders.limit
    ]
    for _ in range(_MAX_BANDS):
        bands = sorted((b for b in bands if b.bound <= leaders.limit), key=lambda b: -b.bound)
        if not bands:
            break
        band = bands.pop()
        if _walk(space, goal, band, leaders, _QUICK_WIDTH):
            continue
        if not _walk(space, goal, band, leaders, _BAND_WIDTH, give_up=True):
            middle = (band.low + band.high) / 2
            halves = ((band.low, middle), (middle, band.high))
            bands += [_narrowed(space, goal, band, *half, leaders.limit) for half in halves]
    return bands


def _by_bound(space: Space, goal: Goal, leaders: Leaders) -> Iterator[_Band]:
    """Yield a root of the search for each of the goal's costs, lowest bound first.

    A root is a `_Band` of all placements. This stops once none could match the best placement in
    `leaders`. A cost's least slowest stage is a cheap bound, which rules most chunk sizes out
    before their sums are computed.
    """
    queue: list[tuple[float, int, _Band | None]]
    queue = sorted((_least_peak(space, cost), at, None) for at, cost in enumerate(goal.costs))
    while queue and queue[0][0] <= leaders.limit:
        _, at, band = heapq.heappop(queue)
        if band:
            yield band
        else:
            band = _whole_band(space, goal, goal.costs[at])
            heapq.heappush(queue, (band.bound, at, band))


def _least_peak(space: Space, cost: Cost) -> float:
    """Return a lower bound on any placement's largest `peaked` term, its slowest stage."""
    return float(space.least_of(cost.peaked, np.maximum)[0, 0]) if cost.has_peak else 0.0


def _whole_band(space: Space, goal: Goal, cost: Cost) -> _Band:
    """Return the search's root for this cost: all placements, with lower bounds to prune them.

    A band is the placements whose slowest stage costs from `low` to `high`, so this one's range is
    the widest possible. Each `_left` array is the least that the remaining stages can add, by
    [devices used, layers placed]: to the sum, as the slowest stage, or to the goal's guard, which
    is a second total that must stay under a cap. `price` is a Lagrange multiplier for that cap. It
    starts at 0, which makes `priced_left`, the least of sum + price x guard, equal to `sum_left`.
    """
    sum_left = space.least_of(cost.summed, np.add)
    peak_left = (
        space.least_of(cost.peaked, np.maximum) if cost.has_peak else np.zeros_like(sum_left)
    )
    guard_left = space.least_of(goal.guard, np.add)
    low = float(peak_left[0, 0])
    bound = sum_left[0, 0] + low
    return _Band(
        cost=cost,
        low=low,
        high=math.inf,
        sum_left=sum_left,
        peak_left=peak_left,
        guard_left=guard_left,
        priced_left=sum_left,
        price=0,
        bound=bound,
    )


def _narrowed(
    space: Space, goal: Goal, band: _Band, low: float, high: float, limit: float
) -> _Band:
    """Return the part of `band`, a set of placements, whose slowest stage costs `low` to `high`.

    `limit` is the most that a winning placement may cost, and lowers `high` if it can. Stages that
    cost more than `high` are then ruled out, which tightens the `_left` arrays: the least that the
    remaining stages can add to the sum, to the peak, or to the guard, a total that the goal caps.
    """
    high = min(high, limit - (band.bound - band.low))
    too_slow = band.cost.peaked.stage > high
    summed = np.where(too_slow, np.inf, band.cost.summed.stage)
    priced_left = sum_left = space.least_to_finish(summed, np.add)
    guard_left = band.guard_left
    price = 0.0
    least_sum = sum_left[0, 0]
    if goal.cap < math.inf and least_sum + low <= limit:
        guard = np.where(too_slow, np.inf, goal.guard.stage)
        guard_left = space.least_to_finish(guard, np.add)
        # Within the cap, sum >= sum + price x (guard - cap), which is again a plain sum. Any price
        # is valid; this one trades a share of the guard for the same share of the cost.
        price = limit / goal.cap
        priced_left = space.least_to_finish(summed + price * guard, np.add)
        least_sum = max(least_sum, priced_left[0, 0] - price * goal.cap)
    bound = least_sum + low if guard_left[0, 0] <= goal.cap else math.inf
    cost = Cost(Table(summed, band.cost.summed.hop), band.cost.peaked)
    peak_left = np.maximum(band.peak_left, low)
    return _Band(
        cost=cost,
        low=low,
        high=high,
        sum_left=sum_left,
        peak_left=peak_left,
        guard_left=guard_left,
        priced_left=priced_left,
        price=price,
        bound=bound,
    )


@dataclass(frozen=True)
class _Partials:
    """These parallel arrays hold partial placements that all have one number of stages."""

    used: Ints  # the set of devices so far
    device: Ints  # of the last stage
    end: Ints
    parent: Ints  # index among those one stage shorter
    summed: Floats
    peak: Floats  # raised to the least that the stages to come must reach
    guard: Floats
    bound: Floats  # on the cost of any completion

    def __getitem__(self, index: Ints | NDArray[np.bool_]) -> "_Partials":
        """Return the partial placements that these indexes or this mask select."""
        return _Partials(*(column[index] for column in vars(self).values()))

    @staticmethod
    def join(parts: Sequence["_Partials"]) -> "_Partials":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return _Partials(*map(np.concatenate, columns))


def _walk(
    space: Space, goal: Goal, band: _Band, leaders: Leaders, width: int, give_up: bool = False
) -> bool:
    """Beam-search `band`, a set of placements, and offer those that could win to `leaders`.

    Placements grow a stage at a time, and `width` partial ones are kept for each number of layers
    placed. Return whether the search was complete, which means that the width cut none off. With
    `give_up`, it stops as soon as one would be.

    A partial placement is also dropped when its bound says that it cannot win, or when another with
    the same devices and layers is as good whatever follows. Neither loses the optimum. The goal's
    guard is a second total, such as decode time, which is capped or else breaks ties.
    """
    layer_count = band.sum_left.shape[1] - 1
    zero = np.zeros(1, np.int64)
    nothing = np.zeros(1)
    levels = [_Partials(zero, zero, zero, zero, nothing, nothing, nothing, nothing)]
    # Hops are free only within a host, so a device's first free hop names its host.
    hosts = (band.cost.summed.hop + band.cost.peaked.hop + goal.guard.hop).argmin(axis=1)
    is_complete = True
    while parts := list(_grow(space, goal, band, levels[-1], leaders.limit)):
        grown = _Partials.join(parts)
        # Without a cap the guard only breaks ties, so it saves nothing that loses by more.
        margin = TIE * leaders.limit if goal.cap == math.inf else math.inf
        # Partial placements compete if they have the same devices, last host and layers.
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
    space: Space, goal: Goal, band: _Band, old: _Partials, limit: float
) -> Iterator[_Partials]:
    """Extend the partial placements `old` by one stage, and yield the results device by device.

    `band` has the stages' costs, and lower bounds on what the remaining stages add. An extension is
    kept only if it could still cost at most `limit`, and keep the goal's guard (a second total,
    such as decode time) within the goal's cap.
    """
    summed = band.cost.summed
    peaked = band.cost.peaked
    guard = goal.guard
    layer_count = band.sum_left.shape[1] - 1
    # Of equal partial placements the first survives; this order makes it the inventory's.
    for device, needed in reversed(space.needs):
        parent = np.flatnonzero(space.may_add(old.used, device, needed))
        if not len(parent):
            continue
        first = old.end[parent]
        used = old.used[parent] | 1 << device
        hop = (np.where(first > 0, old.device[parent], device), device)
        rows = space.rows(used)

        # Each of these is [parent, end].
        sums = (old.summed[parent] + summed.hop[hop])[:, None] + summed.stage[device, first]
        peaks = np.maximum(peaked.stage[device, first], band.peak_left[rows])
        peaks = np.maximum(peaks, np.maximum(old.peak[parent], peaked.hop[hop])[:, None])
        at, end = np.nonzero(sums + band.sum_left[rows] + peaks <= limit)

        sums = sums[at, end]
        peaks = peaks[at, end]
        used = used[at]
        rows = rows[at]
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
    """Return the indexes of the partial placements that no cheap rival beats in every way.

    Rivals have equal `states`, and only the cheapest few of each state are compared with the rest.
    A costlier placement stays if its sum is lower, or if its guard (the total that the goal caps or
    breaks ties by) is lower and it loses by at most `margin`.
    """
    summed = partials.summed
    guard = partials.guard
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
    """Return a mask of the `count` lowest keys in each group."""
    order = np.lexsort((keys, groups))
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return rank < count


def _trace(levels: Sequence[_Partials], index: int) -> Placement:
    """Rebuild the placement that ends at `index` of the last level, by following its parents.

    `levels[n]` holds the partial placements of n + 1 stages.
    """
    devices = []
    cuts = []
    for level in reversed(levels):
        devices.append(int(level.device[index]))
        cuts.append(int(level.end[index]))
        index = int(level.parent[index])
    return Placement(tuple(reversed(devices)), (0, *reversed(cuts)))
