"""Each of the four objectives is one or two searches.

decode       The least sum of the stages' times for a decode step.
prompt       The fastest prefill, which the slowest stage mostly sets.
interactive  First a baseline: the least decode sum, with each stage's misses weighted by the scale
             of the link that they cross in prefill. Then the fastest prefill among placements that
             decode no slower than that. This rule holds within each choice of devices and their
             order. Between choices, the fastest prefill wins whose decode is within 5% of the best.
workload     The least time for a typical prompt and answer on every slot.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evener.planning.plan import ObjectiveName
from planner_svc.cost.interface import Problem
from planner_svc.cost.tables import CostTables
from planner_svc.search.branch_and_bound import Found, search
from planner_svc.search.goal import TIE, Cost, Goal, Leaders, Placement, Table
from planner_svc.search.space import Space

MIN_DECODE_SHARE = 0.95  # of the best choice of devices, that another choice must keep
# Up to so many choices are all tried. Five unequal devices make 325.
_MAX_CHOICES = 325
_MAX_QUICK_CHOICES = 15


@dataclass(frozen=True)
class Pick:
    placement: Placement
    exact: bool  # proven best
    baseline: Placement | None = None  # the placement whose decode time the tolerance counts from
    decode_cap_ms: float = math.inf


def pick(
    problem: Problem,
    tables: CostTables,
    space: Space,
    objective: ObjectiveName,
    tolerance: float = 0.0,
    quick: bool = False,
) -> Pick | None:
    """Return the placement that an objective prefers, or None if none fits.

    `space` holds the allowed sequences of devices. `tolerance` is the share of decode time that the
    `interactive` objective may add for a faster prefill. With `quick` the search is narrower, and
    may miss the best placement. The result also says whether it is proven best, and for `decode`
    and `interactive` what limit on a decode step's time it was chosen under.
    """
    if objective in ("prompt", "workload"):
        costs = list(tables.prefill_costs.values())
        if objective == "workload":
            answers = tables.batch_decode * problem.options.output_tokens
            slots = problem.slots
            costs = [Cost(cost.summed * slots + answers, cost.peaked * slots) for cost in costs]
        found = search(space, Goal(costs, tables.decode), quick=quick)
        return Pick(_evened(tables, found.placement), found.exact) if found else None

    if objective == "decode":
        # `decode` has no link weights and no tolerance. Its ties still go to the faster prefill.
        return _within_baseline(tables, space, [tables.decode], tolerance=0.0, quick=quick)
    return _best_choice(tables, space, tolerance, quick)


def _best_choice(tables: CostTables, space: Space, tolerance: float, quick: bool) -> Pick | None:
    """Return the best placement for the `interactive` objective, or None if none fits.

    Each order of devices gets its own best split. Of those that decode nearly as fast as the best,
    the fastest prefill wins. `tolerance` is the share of decode time that may be added for a faster
    prefill. With `quick`, fewer orders are tried and each search is narrower.
    """
    max_choices = _MAX_QUICK_CHOICES if quick else _MAX_CHOICES
    orders = list(itertools.islice(space.orders(), max_choices + 1))
    if len(orders) == 1:
        return _within_baseline(tables, space, tables.weighted_decode, tolerance, quick)
    is_exhaustive = len(orders) <= max_choices
    if not is_exhaustive:
        orders = sorted(set(_promising_orders(tables, space, quick)))
    slack = max(1 / MIN_DECODE_SHARE, 1 + tolerance) * (1 + TIE)
    picks = _picks_near_best_decode(tables, orders, slack, quick)
    if not picks:
        return None
    quickest = min((each.placement for each in picks), key=tables.decode.total)
    if tolerance:
        cap_ms = tables.decode.total(quickest) * slack
        picks = [_widened(tables, each, tolerance, cap_ms, quick) for each in picks]
    leaders = Leaders(Goal(list(tables.prefill_costs.values()), tables.decode))
    for each in picks:
        leaders.offer(each.placement)
    winner = leaders.winner()
    best = next(each for each in picks if each.placement == winner)
    is_exact = is_exhaustive and all(each.exact for each in picks)
    return dataclasses.replace(best, exact=is_exact, baseline=quickest)


def _picks_near_best_decode(
    tables: CostTables, orders: list[tuple[int, ...]], slack: float, quick: bool
) -> list[Pick]:
    """Find the `interactive` split of each order of devices, and return those that decode well.

    A result is kept if its decode step takes at most `slack` times as long as the fastest one's.
    With `quick` each search is narrower, and may miss the best split.
    """
    spaces = [Space.in_order(order) for order in orders]

    def least_decode_ms(space: Space) -> float:
        return float(space.least_of(tables.decode, np.add)[0, 0])

    picks = []
    cap_ms = math.inf
    for space in sorted(spaces, key=least_decode_ms):
        if least_decode_ms(space) >= cap_ms:
            break
        if found := _within_baseline(
            tables, space, tables.weighted_decode, tolerance=0.0, quick=quick
        ):
            picks.append(found)
            cap_ms = min(cap_ms, tables.decode.total(found.placement) * slack)
    return [each for each in picks if tables.decode.total(each.placement) <= cap_ms]


def _widened(tables: CostTables, found: Pick, tolerance: float, cap_ms: float, quick: bool) -> Pick:
    """Return the fastest prefill on the devices of `found`, if decode may be a little slower.

    The limit on a decode step's time grows by the share `tolerance`, but not past `cap_ms`. With
    `quick` the search is narrower, and may miss the best split.
    """
    cap_ms = min(cap_ms, found.decode_cap_ms * (1 + tolerance))
    space = Space.in_order(found.placement.devices)
    wider = fastest_prefill(tables, space, found.placement, cap_ms, quick)
    is_exact = found.exact and wider.exact
    return Pick(_evened(tables, wider.placement), is_exact, found.baseline, cap_ms)


def _promising_orders(tables: CostTables, space: Space, quick: bool) -> Iterator[tuple[int, ...]]:
    """Yield a few orders of devices worth trying, for when there are too many to try them all.

    They are the orders that searches over all devices find, for decode and for prefill. Unless
    `quick`, the orders that differ from the last of those by one device follow.
    """
    overall = _within_baseline(tables, space, tables.weighted_decode, tolerance=0.0, quick=quick)
    if overall is None:
        return
    assert overall.baseline
    yield overall.baseline.devices
    yield overall.placement.devices
    decode_ms = tables.decode.total(overall.placement)
    cap_ms = decode_ms / MIN_DECODE_SHARE
    order = fastest_prefill(tables, space, overall.placement, cap_ms, quick=True).placement.devices
    yield order
    if not quick:
        yield from filter(space.allows, _neighbours(order, space))


def _neighbours(order: tuple[int, ...], space: Space) -> Iterator[tuple[int, ...]]:
    """Yield the order with each device taken out, or added at either end."""
    for device, _ in space.needs:
        if device in order:
            yield tuple(other for other in order if other != device)
        else:
            yield (device, *order)
            yield (*order, device)


def _within_baseline(
    tables: CostTables, space: Space, summed: list[Table], tolerance: float, quick: bool
) -> Pick | None:
    """Return the fastest prefill that decodes as fast as a baseline, or None if nothing fits.

    The baseline is the placement with the lowest total in any one of the `summed` tables of decode
    costs. The result's decode step may take the share `tolerance` longer than the baseline's. With
    `quick` the searches are narrower, and may miss the best.
    """
    baseline = search(space, Goal([*map(Cost.sum_of, summed)], tables.decode), quick=quick)
    if baseline is None:
        return None
    cap = tables.decode.total(baseline.placement) * (1 + tolerance) * (1 + TIE)
    found = fastest_prefill(tables, space, baseline.placement, cap, quick)
    is_exact = baseline.exact and found.exact
    return Pick(_evened(tables, found.placement), is_exact, baseline.placement, cap)


def _evened(tables: CostTables, found: Placement) -> Placement:
    """Of the splits that tie with `found`, return the one whose slowest stage is fastest.

    Where stages do not overlap, as in a prompt of one chunk, equal devices tie at every split. The
    most even split is then the best for a longer prompt. If stages overlap, `found` is returned.
    """
    mode, prefill_ms = tables.best_prefill(found)
    if mode.max_weight or len(found.devices) == 1:
        return found
    chunk = tables.prefill[mode]
    both = chunk * (mode.sum_weight / prefill_ms) + tables.decode * (1 / tables.decode.total(found))
    goal = Goal([Cost(chunk * 0, chunk)], both, cap=both.total(found) + TIE)
    even = search(Space.in_order(found.devices), goal, quick=True, start=found)
    assert even
    costs = chunk, tables.decode, tables.batch_decode
    ties = all(cost.total(even.placement) <= cost.total(found) * (1 + TIE) for cost in costs)
    return even.placement if ties else found


def fastest_prefill(
    tables: CostTables, space: Space, start: Placement, decode_cap_ms: float, quick: bool
) -> Found:
    """Find the fastest prefill among placements whose decode step is within `decode_cap_ms`.

    `start` must be within the cap, and the result is no worse than it. With `quick` the search is
    narrower, and may miss the best.
    """
    goal = Goal(list(tables.prefill_costs.values()), tables.decode, decode_cap_ms)
    return search(space, goal, quick=quick, start=start) or Found(start, exact=False)


def preference(
    problem: Problem, tables: CostTables, best: Pick, placement: Placement
) -> tuple[float, float]:
    """Return a sort key that puts first the placements that the problem's objective prefers.

    `workload` sorts by the whole workload's time. Otherwise those within the decode limit of
    `best`, the objective's own choice, sort by prefill time, and the rest follow by decode time.
    """
    prefill_ms = tables.prefill_ms(placement)
    decode_ms = tables.decode.total(placement)
    if problem.options.objective == "workload":
        return workload_ms(problem, tables, placement), decode_ms
    return (0 if decode_ms <= best.decode_cap_ms else decode_ms), prefill_ms


def workload_ms(problem: Problem, tables: CostTables, placement: Placement) -> float:
    """Return the time for a typical prompt and answer on every slot."""
    answers = problem.options.output_tokens * tables.batch_decode.total(placement)
    return problem.slots * tables.prefill_ms(placement) + answers
