"""Share out each host's RAM among its stages, and say what more of it would give."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from evener.planning.memory import GIB
from evener.planning.plan import Plan, PlanRequest, StagePlan
from evener.planning.prefill_layout import staging_stack_bytes
from evener.planning.ram import DUPLICATED_SHARE, layer_buffer_bytes, share_out
from planner_svc.cost.disk import disk_rate
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.engines.base import expert_bytes
from planner_svc.cost.interface import Problem
from planner_svc.hardware.resolve import ResolvedDevice

_MIN_GAIN = 1.05  # more RAM is suggested if prefill or decode would be this many times as fast
_AMPLE_GIB = 16_384
_OFF_DISK = 2  # the first of `_needs` with which a stage never reads an expert from disk


def with_ram_shares(
    problem: Problem, stages: Sequence[StagePlan], chunk: int
) -> tuple[StagePlan, ...]:
    """Return the stages, each with its share of host RAM for weights and its experts on disk.

    A host's stages share what is left after all other uses, which include the buffers for prefill
    chunks of `chunk` tokens. They are unchanged if its RAM is unknown, or the engine is not Evener.
    """
    devices = {device.id: device for device in problem.devices}
    shared = {stage.device: stage for stage in stages}
    for host in {devices[stage.device].host for stage in stages}:
        if not engine_rules(problem).has_tiers or host.ram_bytes == math.inf:
            continue
        own = [(stage, devices[stage.device]) for stage in stages if stage.host == host.name]
        free_bytes = host.ram_bytes - sum(_other_bytes(problem, *each, chunk) for each in own)
        shares = share_out(free_bytes, [_needs(problem, *each) for each in own])
        for (stage, device), ram_bytes in zip(own, shares, strict=True):
            shared[stage.device] = _with_share(problem, stage, device, ram_bytes)
    return tuple(shared.values())


def more_ram(
    request: PlanRequest,
    problem: Problem,
    plan: Plan,
    best_plan: Callable[..., Plan | None],
) -> Iterator[str]:
    """Yield a tip on what more RAM would gain, if experts on disk slow the plan.

    `best_plan(request, **options)` returns the best plan with those options changed, or None.
    """
    if not any(stage.disk_experts for stage in plan.stages):
        return
    names = {stage.host for stage in plan.stages if stage.disk_experts}
    hosts = (
        dataclasses.replace(host, ram_gib=_AMPLE_GIB) if host.name in names else host
        for host in request.inventory.hosts
    )
    inventory = dataclasses.replace(request.inventory, hosts=tuple(hosts))
    same = {"devices": plan.devices, "split": plan.split, "kv_tokens": problem.kv_tokens}
    other = best_plan(dataclasses.replace(request, inventory=inventory), **same)
    if not other or max(other.speeds_over(plan)) < _MIN_GAIN:
        return
    devices = {device.id: device for device in problem.devices}
    short_bytes = sum(
        _needs(problem, stage, devices[stage.device])[_OFF_DISK] - (stage.ram_bytes or 0)
        for stage in plan.stages
        if stage.host in names
    )
    yield (
        f"With {math.ceil(short_bytes / GIB)} GiB more RAM no expert would be on disk. Prefill "
        f"would run at {other.prompt_tps:,.0f} tok/s, and decode at {other.decode_tps:.1f}."
    )


def _needs(problem: Problem, stage: StagePlan, device: ResolvedDevice) -> list[float]:
    """Return five rising amounts of RAM for a stage's weights, in bytes, for `share_out`.

    All of a host's stages reach one level before any passes it. A CPU needs its dense weights, and
    then its experts too. A card needs nothing, then the experts that its cache lacks in decode,
    then enough never to read from disk, and then all its experts. A card that holds all its experts
    needs RAM only at the last level.
    """
    experts = _expert_bytes(problem, stage)
    if device.is_cpu:
        dense = stage.memory.dense_bytes
        return [dense, *[dense + experts] * 4]
    lacking = experts - stage.cache_bytes
    lacking_in_prefill = experts - stage.memory.expert_bytes
    if not lacking_in_prefill:
        return [0, 0, 0, 0, experts]
    # A prefill reclaims the cache's pools whole, and one is at most a layer's experts.
    reclaimed = lacking_in_prefill + staging_stack_bytes(problem.shape)
    off_disk = min(reclaimed + DUPLICATED_SHARE * stage.cache_bytes, experts)
    return [0, lacking, off_disk, experts, experts]


def _other_bytes(problem: Problem, stage: StagePlan, device: ResolvedDevice, chunk: int) -> float:
    """Return the host RAM that a stage takes for everything but weights."""
    engine = engine_rules(problem)
    layers = np.array(stage.first_layer), np.array(stage.end_layer)
    nbytes = stage.conversation_bytes + float(engine.in_flight_bytes(problem, *layers, chunk))
    if not device.is_cpu:
        return nbytes + engine.host_runtime_bytes(device)
    memory = stage.memory
    return nbytes + memory.runtime_bytes + memory.kv_bytes + memory.buffer_bytes


def _with_share(
    problem: Problem, stage: StagePlan, device: ResolvedDevice, nbytes: int
) -> StagePlan:
    """Return the stage with this much RAM for weights, and the experts that stay on disk."""
    on_disk = _disk_experts(problem, stage, device, nbytes)
    stage = dataclasses.replace(stage, ram_bytes=nbytes, disk_experts=on_disk)
    if not (device.is_cpu and on_disk):
        return stage
    # RAM is a CPU stage's cache.
    hit_rate = 1 - float(disk_rate(problem, np.array(on_disk / stage.experts)))
    return dataclasses.replace(stage, cached_experts=stage.experts - on_disk, hit_rate=hit_rate)


def _disk_experts(problem: Problem, stage: StagePlan, device: ResolvedDevice, nbytes: int) -> int:
    """Return how many of a stage's experts stay on disk, given `nbytes` of RAM for weights."""
    total_bytes = _expert_bytes(problem, stage)
    held_bytes = nbytes - stage.memory.dense_bytes if device.is_cpu else nbytes + stage.cache_bytes
    if held_bytes >= total_bytes or not total_bytes:
        return 0
    if device.is_cpu:
        held_bytes -= int(layer_buffer_bytes(staging_stack_bytes(problem.shape), held_bytes))
    return math.ceil(stage.experts * (1 - max(held_bytes, 0) / total_bytes))


def _expert_bytes(problem: Problem, stage: StagePlan) -> int:
    return int(expert_bytes(problem, np.array(stage.first_layer), np.array(stage.end_layer)))
