"""Choose the context length, both by default and for `--context max`."""

import bisect
import dataclasses
from collections import Counter
from collections.abc import Callable

import numpy as np

from evener.planning.memory import KV_PADDING, Floats, Ints
from evener.planning.plan import MAX_TOKENS, Plan, PlanRequest
from planner_svc.constants import Constants
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import Problem
from planner_svc.cost.residency import residency
from planner_svc.cost.tables import search_space, tabulate
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.request import BASE_CONTEXT, make_problem
from planner_svc.search.branch_and_bound import search
from planner_svc.search.goal import Cost, Goal

# Coding agents send 10,000 to 20,000 tokens before the user's first word.
MIN_DEFAULT_CONTEXT = 32_768
MAX_DEFAULT_CONTEXT = 131_072
_MAX_DEFAULT_PROMPT_TOKENS = 16_384  # an agent's; no chunk is larger than the planned prompt
_MIN_SPEED_SHARE = 0.9  # that a longer default must keep, of both prefill and decode


def with_default_context(
    request: PlanRequest, base: Problem, best_plan: Callable[[PlanRequest], Plan | None]
) -> PlanRequest:
    """Return the request with the longest context that slows its plan only a little.

    The context is at least `MIN_DEFAULT_CONTEXT` if the model allows that and it fits. `base` is
    the problem at the request's initial context, and `best_plan` plans a request or returns None.
    All contexts are priced on the prompt of `base`, so that only their memory counts. The slots
    share a KV pool of one context, since one for each could take all of a host's free memory. The
    pool of a lengthened context may grow to `MAX_DEFAULT_CONTEXT` tokens, if that too costs little.
    """
    options = request.options
    longest = min(MAX_DEFAULT_CONTEXT, _longest_allowed(request))
    if longest <= base.context or not (base_plan := best_plan(request)):
        return request

    def at(context: int, pool: int = 0) -> PlanRequest:
        """Return the request at this context, with a default KV pool of at least `pool` tokens."""
        longer = dataclasses.replace(options, context=context, prompt_tokens=base.prompt_tokens)
        if engine_rules(base).pools_kv and not options.kv_tokens:
            longer = dataclasses.replace(longer, kv_tokens=max(context, pool, base.kv_tokens))
        return dataclasses.replace(request, options=longer)

    def is_cheap(longer: PlanRequest) -> bool:
        """Return whether `longer` keeps most of the base's speed, and fits RAM if that does."""
        plan = best_plan(longer)
        if not (plan and min(plan.speeds_over(base_plan)) > _MIN_SPEED_SHARE):
            return False
        return _exceeds_ram(base, base_plan) or not _exceeds_ram(base, plan)

    context = min(longest, MIN_DEFAULT_CONTEXT)
    if context < base.context or not best_plan(at(context)):
        context = base.context
    longer_contexts = [x for x in (*range(0, longest, BASE_CONTEXT), longest) if x > context]
    # The cheap contexts come first, so a binary search finds how many there are.
    if cheap_count := bisect.bisect(longer_contexts, False, key=lambda x: not is_cheap(at(x))):
        context = longer_contexts[cheap_count - 1]
    if context == base.context:
        return request
    # A model with a short context of its own may have room for several.
    roomy = at(context, pool=MAX_DEFAULT_CONTEXT)
    chosen = (roomy if is_cheap(roomy) else at(context)).options
    prompt_tokens = options.prompt_tokens or min(context // 2, _MAX_DEFAULT_PROMPT_TOKENS)
    return dataclasses.replace(
        request, options=dataclasses.replace(chosen, prompt_tokens=prompt_tokens)
    )


def _exceeds_ram(problem: Problem, plan: Plan) -> bool:
    """Say whether some host's CPU stages and conversations need more RAM than it has."""
    devices = {device.id: device for device in problem.devices}
    needed_bytes = Counter[str]()
    for stage in plan.stages:
        needed_bytes[stage.host] += stage.conversation_bytes
        if devices[stage.device].is_cpu:
            needed_bytes[stage.host] += stage.memory.total_bytes
    return any(needed_bytes[each.host.name] > each.host.ram_bytes for each in problem.devices)


def with_longest_context(request: PlanRequest, fit: Constants) -> PlanRequest:
    """Return the request with the longest context that fits, up to the trained one.

    If none fits, the request gets the shortest, so that the planner can say why. `fit` holds the
    cost model's fitted constants.
    """
    options = request.options
    longest = _longest_allowed(request)
    shortest = options.prompt_tokens or min(KV_PADDING, longest)
    # Try each multiple of the KV cache's padding from `shortest` up, and then `longest`.
    contexts = [*range(shortest + -shortest % KV_PADDING, longest, KV_PADDING), longest]

    def at(context: int) -> PlanRequest:
        return dataclasses.replace(request, options=dataclasses.replace(options, context=context))

    if _fits(at(longest), fit):
        return at(longest)
    fitting = bisect.bisect(contexts, False, key=lambda context: not _fits(at(context), fit))
    return at(contexts[max(0, fitting - 1)])


def _longest_allowed(request: PlanRequest) -> int:
    return min(request.shape.trained_context, request.options.kv_tokens or MAX_TOKENS, MAX_TOKENS)


def _fits(request: PlanRequest, fit: Constants) -> bool:
    """Return whether any placement has room for the request, with the smallest chunk.

    `fit` holds the cost model's fitted constants.
    """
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
