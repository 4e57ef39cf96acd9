"""The four objectives, each as one or two searches.

decode       The least sum of the stages' times for a decode step.
prompt       The fastest prefill, which the slowest stage mostly sets.
interactive  First a baseline: the least decode sum, with each stage's misses weighted by the scale
             of the link that they cross in prefill. Then the fastest prefill among placements that
             decode no slower than that.
workload     The least time for a typical prompt and answer on every slot.
"""

import math
from dataclasses import dataclass

from evener.planning.plan import ObjectiveName
from planner_svc.cost.interface import Problem
from planner_svc.cost.tables import CostTables
from planner_svc.search.branch_and_bound import Found, search
from planner_svc.search.goal import TIE, Cost, Goal, Placement
from planner_svc.search.space import Space


@dataclass(frozen=True)
class Pick:
    placement: Placement
    exact: bool  # proven best
    baseline: Placement | None = None  # the placement whose decode time set the cap
    decode_cap_ms: float = math.inf


def pick(
    problem: Problem,
    tables: CostTables,
    space: Space,
    objective: ObjectiveName,
    tolerance: float = 0.0,
    quick: bool = False,
) -> Pick | None:
    """The placement that an objective prefers, or None if none fits."""
    if objective in ("prompt", "workload"):
        costs = list(tables.prefill_costs.values())
        if objective == "workload":
            answers = tables.batch_decode * problem.options.output_tokens
            slots = problem.slots
            costs = [Cost(cost.summed * slots + answers, cost.peaked * slots) for cost in costs]
        found = search(space, Goal(costs, tables.decode), quick=quick)
        return Pick(_evened(tables, found.placement), found.exact) if found else None

    if objective == "interactive":
        summed = tables.weighted_decode
    else:
        # `decode` has no link weights and no tolerance. Its ties still go to the faster prefill.
        summed, tolerance = [tables.decode], 0.0
    baseline = search(space, Goal([*map(Cost.sum_of, summed)], tables.decode), quick=quick)
    if baseline is None:
        return None
    cap = tables.decode.total(baseline.placement) * (1 + tolerance) * (1 + TIE)
    found = fastest_prefill(tables, space, baseline.placement, cap, quick)
    is_exact = baseline.exact and found.exact
    return Pick(_evened(tables, found.placement), is_exact, baseline.placement, cap)


def _evened(tables: CostTables, found: Placement) -> Placement:
    """Of the splits that tie with this one, the one that would be best for a longer prompt.

    Where stages do not overlap, as in a prompt of one chunk, equal devices tie at every split.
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
    """The fastest prefill among placements that decode within the cap, as `start` does."""
    goal = Goal(list(tables.prefill_costs.values()), tables.decode, decode_cap_ms)
    return search(space, goal, quick=quick, start=start) or Found(start, exact=False)


def preference(
    problem: Problem, tables: CostTables, best: Pick, placement: Placement
) -> tuple[float, float]:
    """A key that sorts placements as the problem's objective would, given its pick."""
    prefill_ms, decode_ms = tables.best_prefill(placement)[1], tables.decode.total(placement)
    if problem.options.objective == "workload":
        return workload_ms(problem, tables, placement), decode_ms
    return (0 if decode_ms <= best.decode_cap_ms else decode_ms), prefill_ms


def workload_ms(problem: Problem, tables: CostTables, placement: Placement) -> float:
    answers = problem.options.output_tokens * tables.batch_decode.total(placement)
    return problem.slots * tables.best_prefill(placement)[1] + answers
