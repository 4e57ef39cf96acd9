"""Predicted speeds against the split, for plotting."""

import math
from dataclasses import dataclass
from typing import get_args

from evener.planning.plan import ObjectiveName, Plan, PlanRequest
from planner_svc.constants import FITTED
from planner_svc.explain import describe
from planner_svc.objectives import pick
from planner_svc.problem import make_problem
from planner_svc.space import Space
from planner_svc.tables import Placement, build_tables


@dataclass(frozen=True)
class Sweep:
    curves: tuple[tuple[Plan, ...], ...]  # for each cut, the plans that move it and no other
    picks: dict[ObjectiveName, Plan]


def sweep(request: PlanRequest, around: Plan) -> Sweep:
    """Move each of a plan's cuts between its neighbours. Positions that do not fit are left out."""
    problem = make_problem(request, FITTED)
    tables, space = build_tables(problem), Space.of(problem)
    ids = [device.id for device in problem.devices]
    order = tuple(ids.index(device) for device in around.devices)
    cuts = (0, *around.split, problem.layer_count)

    def curve(at: int) -> tuple[Plan, ...]:
        moved = (
            Placement(order, (*cuts[:at], cut, *cuts[at + 1 :]))
            for cut in range(cuts[at - 1] + 1, cuts[at + 1])
        )
        return tuple(
            describe(problem, tables, one) for one in moved if tables.decode.total(one) < math.inf
        )

    picks = {
        objective: describe(problem, tables, found.placement)
        for objective in get_args(ObjectiveName)
        if (found := pick(problem, tables, space, objective, problem.options.decode_tolerance))
    }
    return Sweep(tuple(curve(at) for at in range(1, len(cuts) - 1)), picks)
