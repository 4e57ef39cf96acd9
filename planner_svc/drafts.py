"""Speculative decoding: what drafts cost a placement, and whether `--spec auto` wants them."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from evener.planning.memory import logit_bytes_per_token
from evener.planning.plan import AUTO_DRAFTS, Plan, PlanRequest
from planner_svc.cost import physical
from planner_svc.cost.interface import Problem
from planner_svc.search.goal import Placement

# Strata's users log 66 to 70% of Qwen3.8-Flash-Next's drafts as accepted.
LAYER_ACCEPTANCE = 0.68
_HOST_PASS_MS = 0.2  # a Zen 5 core's, to feed the draft layer and read its guess
_LEAST_GAIN = 1.05  # for a draft layer, since its acceptance is only assumed
# Lookups cost nothing until a reply repeats something, but for a little memory.
_MOST_LOOKUP_COST, _LEAST_LOOKUP_SPEED = 0.8, 0.99


class DraftCosts(NamedTuple):
    """As shares of the time of a step with one token."""

    token: float = 0.0
    layer: float = 0.0  # a pass through the draft layer and the head; 0 if there is none

    def speed_up(self, most: int) -> float:
        """From the draft layer, at its best depth. It is 1 where the worker would back off."""
        depths = np.arange(most + 1)
        tokens = np.cumsum(LAYER_ACCEPTANCE**depths)
        return float((tokens / (1 + depths * (self.token + self.layer))).max())


def draft_costs(problem: Problem, placement: Placement) -> DraftCosts:
    """A drafted token costs what one more row would. Only the physical model prices rows."""
    if not (spec := problem.options.spec):
        return DraftCosts()
    stages = [(problem.devices[at], np.array(a), np.array(b)) for at, a, b in placement.stages()]
    hops = [(a.host, b.host) for (a, *_), (b, *_) in itertools.pairwise(stages) if a.host != b.host]

    def step_ms(rows: int) -> float:
        on_stages = sum(float(physical.decode_time(problem, *stage, rows).ms) for stage in stages)
        return on_stages + sum(physical.hop_ms(problem, *hop, rows) for hop in hops)

    shape, last, layer_ms = problem.shape, stages[-1][0], 0.0
    if layer := shape.draft_layer:
        read = layer.dense_bytes + shape.top_k * layer.expert_bytes + shape.head_bytes
        layer_ms = (
            read / last.speeds.decode_gbps + logit_bytes_per_token(shape) / last.link_gbps
        ) / 1e6
        layer_ms += last.speeds.step_ms + last.speeds.layer_ms + _HOST_PASS_MS
    return DraftCosts((step_ms(1 + spec) / step_ms(1) - 1) / spec, layer_ms / step_ms(1))


def with_drafts_that_pay(
    request: PlanRequest, best_plan: Callable[[PlanRequest], Plan | None]
) -> PlanRequest:
    """Resolves `--spec auto`: to the draft layer, to lookups alone, or to no drafts."""

    def with_spec(spec: int, keeps_layer: bool = False) -> PlanRequest:
        layer = request.shape.draft_layer if keeps_layer else None
        return dataclasses.replace(
            request,
            shape=dataclasses.replace(request.shape, draft_layer=layer),
            options=dataclasses.replace(request.options, spec=spec, auto_spec=False),
        )

    plain, lookups, layer = with_spec(0), with_spec(AUTO_DRAFTS), with_spec(AUTO_DRAFTS, True)
    if not (base := best_plan(plain)):
        return plain
    plan = best_plan(layer) if layer.shape.draft_layer else None
    if plan and plan.drafted_tps > _LEAST_GAIN * base.decode_tps:
        return layer
    plan = best_plan(lookups)
    is_cheap = plan and plan.draft_cost < _MOST_LOOKUP_COST
    is_free = plan and plan.decode_tps > _LEAST_LOOKUP_SPEED * base.decode_tps
    return lookups if is_cheap and is_free else plain
