"""Lower bounds on what is left of a placement, for one band of its peak."""

import math
from dataclasses import dataclass

import numpy as np

from evener.planning.memory import Floats
from planner_svc.goal import Goal
from planner_svc.space import Space
from planner_svc.tables import Cost, Table


@dataclass(frozen=True)
class Band:
    """The placements whose peak, under one of a goal's costs, is from `low` to `high`.

    The least sum and the least peak come from different placements, so together they bound
    loosely. In a narrow band the peak is nearly known, and only stages under it count in the sum.
    Each `_left` array is [set used, layers placed].
    """

    cost: Cost
    low: float
    high: float
    sum_left: Floats
    peak_left: Floats
    guard_left: Floats
    priced_left: Floats  # the least of sum + price x guard
    price: float
    bound: float  # on every placement in the band


def whole_band(space: Space, goal: Goal, cost: Cost) -> Band:
    sum_left = space.least_of(cost.summed, np.add)
    has_peak = cost.peaked.stage.any(where=cost.peaked.stage < np.inf)
    peak_left = space.least_of(cost.peaked, np.maximum) if has_peak else np.zeros_like(sum_left)
    guard_left = space.least_of(goal.guard, np.add)
    low = float(peak_left[0, 0])
    bound = sum_left[0, 0] + low
    return Band(cost, low, math.inf, sum_left, peak_left, guard_left, sum_left, 0, bound)


def narrowed(space: Space, goal: Goal, band: Band, low: float, high: float, limit: float) -> Band:
    """A part of a band, less the peaks too high to come in under the limit."""
    high = min(high, limit - (band.bound - band.low))
    too_slow = band.cost.peaked.stage > high
    summed = np.where(too_slow, np.inf, band.cost.summed.stage)
    priced_left = sum_left = space.least_to_finish(summed, np.add)
    guard_left, price, least_sum = band.guard_left, 0.0, sum_left[0, 0]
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
    return Band(cost, low, high, sum_left, peak_left, guard_left, priced_left, price, bound)
