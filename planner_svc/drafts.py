"""Price speculative decoding on a placement, and decide whether `--spec auto` turns it on."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from evener.planning.drafts import cost_without_attention, draft_widths, pruned_head
from evener.planning.memory import min_resident_tokens
from evener.planning.plan import AUTO_DRAFTS, Plan, PlanRequest
from planner_svc.cost import physical
from planner_svc.cost.interface import Problem, duration_ms
from planner_svc.cost.stage_work import step_work
from planner_svc.search.goal import Placement

# Strata's users log 66 to 70% of Qwen3.8-Flash-Next's drafts as accepted.
LAYER_ACCEPTANCE = 0.68
_HOST_PASS_MS = 0.2  # a Zen 5 core's, to feed the draft layer and read its draft token
# A draft layer's acceptance is only assumed, and its memory may displace experts.
_MIN_LAYER_GAIN = 1.05
_MIN_LAYER_SPEED = 0.95
# Lookups cost nothing until a reply repeats something, but for a little memory.
_MAX_LOOKUP_COST = 0.8
_MIN_LOOKUP_SPEED = 0.99


class DraftCosts(NamedTuple):
    """All are shares of the time of a step with one token, at the planned prompt's depth."""

    token: float = 0.0
    layer: float = 0.0  # a pass through the draft layer and its head; 0 if there is none
    attention: float = 0.0  # reading the KV cache, which each draft token does again

    def speed_up(self, max_drafts: int) -> float:
        """Return the draft layer's speed-up with the best number of drafts, which may be none."""
        tokens = np.cumsum(LAYER_ACCEPTANCE ** np.arange(max_drafts + 1))
        widths = np.array([0, *draft_widths(max_drafts)])
        return float((tokens[widths] / (1 + widths * (self.token + self.layer))).max())


def draft_costs(problem: Problem, placement: Placement) -> DraftCosts:
    """Return what speculative decoding costs on this placement, as shares of a plain decode step.

    `token` is the time to verify one more draft token, `layer` is a pass of the draft (MTP) layer,
    and `attention` is the step's reading of the KV cache. All are 0 under `--spec 0`.
    """
    if not (spec := problem.options.spec):
        return DraftCosts()
    stages = [(problem.devices[at], np.array(a), np.array(b)) for at, a, b in placement.stages()]
    hops = [(a.host, b.host) for (a, *_), (b, *_) in itertools.pairwise(stages) if a.host != b.host]

    def step_ms(rows: int) -> float:
        on_stages = sum(float(physical.decode_time(problem, *stage, rows).ms) for stage in stages)
        return on_stages + sum(physical.hop_ms(problem, *hop, rows) for hop in hops)

    shape = problem.shape
    last = stages[-1][0]
    layer_ms = 0.0
    if layer := shape.draft_layer:
        head_bytes = shape.head_bytes * sum(pruned_head(shape.vocabulary)) / shape.vocabulary
        read_bytes = layer.dense_bytes + shape.top_k * layer.expert_bytes + head_bytes
        layer_ms = read_bytes / last.speeds.decode_gbps / 1e6
        layer_ms += last.speeds.step_ms + last.speeds.layer_ms + _HOST_PASS_MS
    attention_ms = 0.0
    for device, first, end in stages:
        kv_ms = duration_ms(step_work(problem, first, end, 1).kv_bytes, device.speeds.kv_gbps)
        attention_ms += float(kv_ms) * device.correction.decode_compute
    plain_ms = step_ms(1)
    token_ms = (step_ms(1 + spec) - plain_ms) / spec
    return DraftCosts(token_ms / plain_ms, layer_ms / plain_ms, attention_ms / plain_ms)


def with_drafts_that_pay(
    request: PlanRequest, best_plan: Callable[[PlanRequest], Plan | None]
) -> PlanRequest:
    """Resolve `--spec auto` to the draft layer, to lookups alone, or to no drafts.

    The draft layer must speed decode up by enough, and a looked-up draft must be cheap enough to
    check in a short conversation. Neither may slow the plan's other speeds much by its memory.
    A lookup copies draft tokens from earlier text. `best_plan` plans a request, or returns None.
    """

    def with_spec(spec: int, keeps_layer: bool = False) -> PlanRequest:
        layer = request.shape.draft_layer if keeps_layer else None
        return dataclasses.replace(
            request,
            shape=dataclasses.replace(request.shape, draft_layer=layer),
            options=dataclasses.replace(request.options, spec=spec, auto_spec=False),
        )

    plain = with_spec(0)
    resident = request.options.kv_resident
    if resident and resident < min_resident_tokens(request.shape, AUTO_DRAFTS):
        return plain
    if not (base := best_plan(plain)):
        return plain

    layer = with_spec(AUTO_DRAFTS, keeps_layer=True)
    if layer.shape.draft_layer and (plan := best_plan(layer)):
        gains = plan.drafted_tps > _MIN_LAYER_GAIN * base.decode_tps
        if gains and min(plan.speeds_over(base)) > _MIN_LAYER_SPEED:
            return layer
    lookups = with_spec(AUTO_DRAFTS)
    if not (plan := best_plan(lookups)):
        return plain
    if cost_without_attention(plan.draft_cost, plan.attention_share) >= _MAX_LOOKUP_COST:
        return plain
    return lookups if min(plan.speeds_over(base)) > _MIN_LOOKUP_SPEED else plain
