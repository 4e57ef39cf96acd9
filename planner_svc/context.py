"""`--context max`: the longest context with which some placement fits."""

import bisect
import dataclasses

import numpy as np

from evener.planning.memory import KV_PADDING, Floats, Ints
from evener.planning.plan import MAX_TOKENS, PlanRequest
from planner_svc.constants import Constants
from planner_svc.cost.residency import residency
from planner_svc.cost.tables import search_space, tabulate
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.request import make_problem
from planner_svc.search.branch_and_bound import search
from planner_svc.search.goal import Cost, Goal


def with_longest_context(request: PlanRequest, fit: Constants) -> PlanRequest:
    """Up to the trained context. If none fits, the shortest, so that the planner says why."""
    options = request.options
    longest = min(request.shape.trained_context, options.kv_tokens or MAX_TOKENS, MAX_TOKENS)
    shortest = options.prompt_tokens or min(KV_PADDING, longest)
    contexts = [*range(shortest + -shortest % KV_PADDING, longest, KV_PADDING), longest]

    def at(context: int) -> PlanRequest:
        return dataclasses.replace(request, options=dataclasses.replace(options, context=context))

    if _fits(at(longest), fit):
        return at(longest)
    fitting = bisect.bisect(contexts, False, key=lambda context: not _fits(at(context), fit))
    return at(contexts[max(0, fitting - 1)])


def _fits(request: PlanRequest, fit: Constants) -> bool:
    problem = make_problem(request, fit)
    # With one chunk size to choose from, no room is set aside for a larger one.
    problem = dataclasses.replace(problem, chunks=problem.chunks[:1])

    def cost(device: ResolvedDevice, first: Ints, end: Ints) -> Floats:
        short_bytes = residency(problem, device, first, end, problem.chunks[0]).short_bytes
        return np.where(short_bytes > 0, np.inf, 1.0)

    count = len(problem.devices)
    stages = tabulate(problem, cost, np.zeros((count, count)))
    goal = Goal([Cost.sum_of(stages)], stages)
    return search(search_space(problem), goal, quick=True) is not None
