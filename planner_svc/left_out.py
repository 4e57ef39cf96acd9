"""Explain why a plan does without a device."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from evener.planning.memory import GIB
from evener.planning.plan import Plan
from planner_svc.cost.interface import Problem
from planner_svc.cost.residency import residency
from planner_svc.cost.tables import CostTables
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.objectives import Pick, preference
from planner_svc.report import describe
from planner_svc.search.goal import Placement

_NO_CHANGE = 0.005
_SLOWER = 0.9  # a card with less than this share of another's speed
_CAUSES = {
    "link": "Its link is the limit.",
    "misses": "It has no room for the experts that its layers use.",
    "disk": "Its weights would come from disk.",
    "KV": "Its link is too slow for the copies of --kv-resident.",
}


def why_left_out(
    problem: Problem, tables: CostTables, best: Pick, plan: Plan, others: Collection[Placement]
) -> Iterator[str]:
    """Yield a sentence for each device that the chosen plan leaves out, saying why.

    `best` is the search's result, `plan` is its description, and `others` are the alternative
    placements that were found. The best placement that does use the device is compared with `plan`.
    Under --devices or --layer-split, one sentence covers all such devices.
    """
    options = problem.options
    unused = [at for at in range(len(problem.devices)) if at not in best.placement.devices]
    if options.devices or options.split is not None:
        if ids := ", ".join(problem.devices[index].id for index in unused):
            stages = f"--layer-split fixes the number of stages at {len(plan.stages)}"
            yield f"{ids}: {'not named by --devices' if options.devices else stages}."
        return
    for index in unused:
        tried = [one for one in others if index in one.devices and len(one.devices) > 1]
        if joined := min(_joining(best.placement, index), key=tables.decode.total, default=None):
            tried.append(joined)
        if fitting := [one for one in tried if tables.decode.total(one) < math.inf]:
            rival = min(fitting, key=lambda one: preference(problem, tables, best, one))
            reason = _comparison(
                problem, plan, describe(problem, tables, rival), problem.devices[index]
            )
        else:
            reason = _too_small(problem, index)
        yield f"{problem.devices[index].id}: {reason}"


def _joining(placement: Placement, device: int) -> Iterator[Placement]:
    """Yield placements that add `device` as a new first or last stage.

    The new stage takes 1, 2, 4 and so on up to 32 layers from the stage next to it.
    """
    devices = placement.devices
    cuts = placement.cuts
    for count in (1, 2, 4, 8, 16, 32):
        if count < cuts[1]:
            yield Placement((device, *devices), (0, count, *cuts[1:]))
        if count < cuts[-1] - cuts[-2]:
            yield Placement((*devices, device), (*cuts[:-1], cuts[-1] - count, cuts[-1]))


def _comparison(problem: Problem, plan: Plan, rival: Plan, device: ResolvedDevice) -> str:
    """Say how `rival`, which uses the device, compares with the plan, and what slows it."""
    prefill = rival.prompt_tps / plan.prompt_tps - 1
    decode = rival.decode_tps / plan.decode_tps - 1
    stage = rival.stages[rival.devices.index(device.id)]
    sentence = (
        f"with {stage.end_layer - stage.first_layer} of the layers on it, prefill would be "
        f"{_change(prefill)} and decode {_change(decode)}."
    )
    if min(prefill, decode) > -_NO_CHANGE:
        return sentence
    limit = stage.decode_limit
    rate = "decode_gbps"
    if prefill < decode:
        limit = stage.prompt_limit
        rate = "prompt_gflops"
        widest_gbps = max(x.link_gbps for x in problem.devices if x.id in plan.devices)
        if limit == "hand-off" and device.link_gbps < _SLOWER * widest_gbps:
            limit = "link"  # over which a chunk's activations come and go
    fastest = max(getattr(x.speeds, rate) for x in problem.devices if x.id in plan.devices)
    if getattr(device.speeds, rate) < _SLOWER * fastest:
        return f"{sentence} {_CAUSES.get(limit, 'It computes too slowly.')}"
    return f"{sentence} {_CAUSES.get(limit, 'One more hand-off costs more than it saves.')}"


def _change(share: float) -> str:
    """Put a relative change of speed in words, such as "12% slower" for -0.12."""
    if abs(share) < _NO_CHANGE:
        return "the same"
    return f"{abs(share):.0%} {'faster' if share > 0 else 'slower'}"


def _too_small(problem: Problem, index: int) -> str:
    """Say why no plan fits that uses the problem's device at `index`."""
    device = problem.devices[index]
    short = residency(problem, device, np.array(0), np.array(1), problem.chunks[0]).short_bytes
    if not short:
        return "no plan that uses it was found to fit."
    return (
        f"the first layer alone needs {(device.free_bytes + short) / GIB:.1f} GiB with its "
        f"buffers, and it has {device.free_bytes / GIB:.1f} free."
    )
