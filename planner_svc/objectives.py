"""The four objectives, each as one or two searches."""

import math
from dataclasses import dataclass

from evener.planning.plan import ObjectiveName
from planner_svc.goal import TIE, Goal
from planner_svc.problem import Problem
from planner_svc.search import Found, search
from planner_svc.space import Space
from planner_svc.tables import Cost, Placement, Tables


@dataclass(frozen=True)
class Pick:
    placement: Placement
    exact: bool
    baseline: Placement | None = None  # what the decode guard was taken from
    decode_cap_ms: float = math.inf


def pick(
    problem: Problem,
    tables: Tables,
    space: Space,
    objective: ObjectiveName,
    tolerance: float = 0.0,
    quick: bool = False,
) -> Pick | None:
    """The placement that an objective prefers, or None if none fits."""
    if objective in ("prompt", "workload"):
        costs = list(tables.read_costs.values())
        if objective == "workload":
            answers = tables.batch_decode * problem.options.output_tokens
            slots = problem.slots
            costs = [Cost(cost.summed * slots + answers, cost.peaked * slots) for cost in costs]
        found = search(space, Goal(costs, tables.decode), quick=quick)
        return Pick(found.placement, found.exact) if found else None

    # `decode` is `interactive` without link weights or tolerance: its ties go to the faster read.
    summed = tables.weighted_decode if objective == "interactive" else tables.decode
    baseline = search(space, Goal([Cost.sum_of(summed)], tables.decode), quick=quick)
    if baseline is None:
        return None
    widened = 1 + tolerance * (objective == "interactive")
    cap = tables.decode.total(baseline.placement) * widened * (1 + TIE)
    found = fastest_read(tables, space, baseline.placement, cap, quick)
    return Pick(found.placement, baseline.exact and found.exact, baseline.placement, cap)


def fastest_read(
    tables: Tables, space: Space, start: Placement, decode_cap_ms: float, quick: bool
) -> Found:
    """The fastest read among placements that decode within the cap, as `start` does."""
    goal = Goal(list(tables.read_costs.values()), tables.decode, decode_cap_ms)
    return search(space, goal, quick=quick, start=start) or Found(start, False)


def preference(
    problem: Problem, tables: Tables, best: Pick, placement: Placement
) -> tuple[float, float]:
    """A key that sorts placements as the problem's objective would, given its pick."""
    read_ms, decode_ms = tables.best_read(placement)[1], tables.decode.total(placement)
    if problem.options.objective == "workload":
        return workload_ms(problem, tables, placement), decode_ms
    return (0 if decode_ms <= best.decode_cap_ms else decode_ms), read_ms


def workload_ms(problem: Problem, tables: Tables, placement: Placement) -> float:
    answers = problem.options.output_tokens * tables.batch_decode.total(placement)
    return problem.slots * tables.best_read(placement)[1] + answers
