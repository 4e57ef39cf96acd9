"""A placement as a plan that explains itself, and why no plan fits when none does."""

import dataclasses
import itertools
import math

import numpy as np

from evener.planning.memory import GIB, Floats, Ints, as_integers
from evener.planning.plan import Plan, StagePlan
from planner_svc import physical
from planner_svc.cost import Read, Time
from planner_svc.goal import Goal
from planner_svc.hardware import DeviceSpec
from planner_svc.objectives import workload_ms
from planner_svc.problem import Problem
from planner_svc.residency import residency
from planner_svc.search import search
from planner_svc.space import Space
from planner_svc.tables import COST_MODELS, Cost, Placement, Tables, tabulate


def describe(problem: Problem, tables: Tables, placement: Placement) -> Plan:
    read, read_ms = tables.best_read(placement)
    stages = tuple(
        _stage(problem, problem.devices[device], range(first, end), read)
        for device, first, end in placement.stages()
    )
    return Plan(
        devices=tuple(stage.device for stage in stages),
        split=placement.cuts[1:-1],
        chunk=read.chunk,
        prompt_tps=1000 * problem.prompt_tokens / read_ms,
        decode_tps=1000 / tables.decode.total(placement),
        workload_s=workload_ms(problem, tables, placement) / 1000,
        bottleneck=_bottleneck(stages, tables.prompt[read].terms(placement), read),
        stages=stages,
        draft_cost=_draft_cost(problem, placement),
    )


def _draft_cost(problem: Problem, placement: Placement) -> float:
    """A drafted token runs as one more row would. Strata's rule knows no rows, so it has no say."""
    if not (spec := problem.options.spec):
        return 0.0
    stages = [(problem.devices[at], np.array(a), np.array(b)) for at, a, b in placement.stages()]
    hops = [(a.host, b.host) for (a, *_), (b, *_) in itertools.pairwise(stages) if a.host != b.host]

    def step_ms(rows: int) -> float:
        on_stages = sum(float(physical.decode_time(problem, *stage, rows).ms) for stage in stages)
        return on_stages + sum(physical.hop_ms(problem, *hop, rows) for hop in hops)

    return (step_ms(1 + spec) / step_ms(1) - 1) / spec


def _bottleneck(stages: tuple[StagePlan, ...], terms: list[float], read: Read) -> str:
    slowest = int(np.argmax(terms))
    if slowest >= len(stages):
        return f"network to {stages[slowest - len(stages) + 1].host}"
    limit = stages[slowest].prompt_limit
    is_first_link = limit == "link" and read.stream_gbps < math.inf
    return f"{stages[0 if is_first_link else slowest].device} {limit}"


def _stage(problem: Problem, device: DeviceSpec, layers: range, read: Read) -> StagePlan:
    model = COST_MODELS[problem.options.cost_model]
    first, end = np.array(layers.start), np.array(layers.stop)
    reading = residency(problem, device, first, end, read.chunk)
    # Strata's rule has one cache for prompts and decode alike.
    is_reference = problem.options.cost_model == "reference"
    decoding = reading if is_reference else residency(problem, device, first, end, None)
    prompt = model.prompt_time(problem, device, first, end, read)
    decode = model.decode_time(problem, device, first, end)
    cache_bytes = int(decoding.memory.expert_bytes)
    on_host = () if problem.engine.expert_cache else _host_layers(problem, layers, cache_bytes)
    experts = sum(problem.shape.layers[index].experts for index in layers)
    cached = int(experts * decoding.cached_share)
    if on_host:
        cached = experts - sum(problem.shape.layers[index].experts for index in on_host)
    return StagePlan(
        device=device.id,
        name=device.name,
        host=device.host.name,
        first_layer=layers.start,
        end_layer=layers.stop,
        memory=as_integers(reading.memory),
        free_bytes=int(device.free_bytes) if device.free_bytes < math.inf else 0,
        cache_bytes=cache_bytes,
        experts=experts,
        cached_experts=cached,
        host_expert_layers=on_host,
        hit_rate=float(model.hit_rate(problem, decoding.cached_share)),
        link_gbps=device.link_gbps if device.link_gbps < math.inf else None,
        link_scale=device.link_scale,
        prompt_ms=float(prompt.ms),
        decode_ms=float(decode.ms),
        prompt_limit=_largest_part(prompt),
        decode_limit=_largest_part(decode),
    )


def _host_layers(problem: Problem, layers: range, held_bytes: int) -> tuple[int, ...]:
    """The card holds the experts of the stage's last layers; these are the ones before."""
    on_host = []
    for index in reversed(layers):
        layer = problem.shape.layers[index]
        held_bytes -= layer.experts * layer.expert_bytes
        if held_bytes < 0 and layer.experts:
            on_host.append(index)
    return tuple(reversed(on_host))


def _largest_part(time: Time) -> str:
    return max(time.parts, key=lambda cause: float(time.parts[cause]))


def shortfall(problem: Problem, space: Space) -> str:
    """Why nothing fits: the placement that comes closest, and what would close the gap."""
    # With one chunk size to choose from, no room is set aside for a larger one.
    problem = dataclasses.replace(problem, chunks=problem.chunks[:1])

    def short(device: DeviceSpec, first: Ints, end: Ints) -> Floats:
        return residency(problem, device, first, end, problem.chunks[0]).short_bytes

    count = len(problem.devices)
    table = tabulate(problem, short, np.zeros((count, count)))
    closest = search(space, Goal([Cost(table * 0, table)], table), quick=True)
    assert closest is not None  # Every range has a finite shortfall.
    index, first, end = max(closest.placement.stages(), key=lambda stage: table.stage[stage])
    device, gap = problem.devices[index], table.stage[index, first, end]
    if not gap:
        return "The search over so many devices found no plan. Name some with --devices."
    memory = residency(problem, device, np.array(first), np.array(end), problem.chunks[0]).memory

    remedies = []
    if device.is_cpu or memory.kv_bytes + memory.buffer_bytes > gap:
        remedies.append(f"lower --context ({problem.context})")
        remedies += [f"lower --slots ({problem.slots})"] * (problem.slots > 1)
        remedies += ["use --kv int8"] * (problem.options.kv != "int8")
        remedies += [f"lower --chunk ({problem.chunks[0]})"] * bool(memory.buffer_bytes > gap)
    remedies += ["use --layer-split auto"] * bool(problem.options.split)
    remedies.append("use a smaller quantisation or more memory")
    total = table.total(closest.placement)
    return (
        f"Nothing fits. At best, {device.id} needs {_gib(device.free_bytes + gap)} for layers "
        f"{first}-{end - 1} and has {_gib(device.free_bytes)} free: {_gib(gap)} short"
        + (f", of {_gib(total)} over all stages" if total > gap and not device.is_cpu else "")
        + f". Its KV cache takes {_gib(float(memory.kv_bytes))}. To fit, {', or '.join(remedies)}."
    )


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{math.ceil(size / 2**20)} MiB"
