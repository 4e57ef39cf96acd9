"""Write the planner's answer: each placement as a plan, advice, warnings, or why nothing fits."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from evener.errors import NoRoomError
from evener.planning.memory import GIB, Floats, Ints, as_integers, kv_capacity
from evener.planning.plan import Plan, StagePlan, format_split
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import PrefillMode, Problem, TimeByCause
from planner_svc.cost.ranges import speed_range
from planner_svc.cost.residency import conversation_budget, residency
from planner_svc.cost.tables import COST_MODELS, CostTables, tabulate
from planner_svc.drafts import draft_costs
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.objectives import Pick, pick, workload_ms
from planner_svc.ram import with_ram_shares
from planner_svc.search.branch_and_bound import search
from planner_svc.search.goal import Cost, Goal, Placement
from planner_svc.search.space import Space


def describe(problem: Problem, tables: CostTables, placement: Placement) -> Plan:
    """Return a placement as a plan, with its predicted speeds and each stage's memory."""
    mode, prefill_ms = tables.best_prefill(placement)
    stages = tuple(
        _stage(problem, problem.devices[device], range(first, end), mode)
        for device, first, end in placement.stages()
    )
    stages = with_ram_shares(problem, stages, mode.chunk)
    devices = [problem.devices[index] for index in placement.devices]
    prompt_tps = 1000 * problem.prompt_tokens / prefill_ms
    decode_tps = 1000 / tables.decode.total(placement)
    drafts = draft_costs(problem, placement)
    budget = conversation_budget(problem)
    return Plan(
        devices=tuple(stage.device for stage in stages),
        split=placement.cuts[1:-1],
        chunk=mode.chunk,
        prompt_tps=prompt_tps,
        decode_tps=decode_tps,
        workload_s=workload_ms(problem, tables, placement) / 1000,
        bottleneck=_bottleneck(stages, tables.prefill[mode].terms(placement), mode),
        stages=stages,
        draft_cost=drafts.token,
        draft_layer_cost=drafts.layer,
        attention_share=drafts.attention,
        drafted_tps=decode_tps * drafts.speed_up(problem.options.spec) if drafts.layer else 0.0,
        prompt_range=speed_range(problem, devices, "prompt", prompt_tps),
        decode_range=speed_range(problem, devices, "decode", decode_tps),
        max_snapshots=budget.max_snapshots,
        park_bytes=budget.park_bytes,
    )


def _bottleneck(stages: tuple[StagePlan, ...], terms: list[float], mode: PrefillMode) -> str:
    """Name the device and cause, or the network hop, that sets the prefill speed.

    `terms` has the time of a chunk on each stage, and then on each hop between stages. `mode` says
    whether all uncached experts stream through the first card's link.
    """
    slowest = int(np.argmax(terms))
    if slowest >= len(stages):
        return f"network to {stages[slowest - len(stages) + 1].host}"
    limit = stages[slowest].prompt_limit
    is_first_link = limit == "link" and mode.stream_gbps < math.inf
    return f"{stages[0 if is_first_link else slowest].device} {limit}"


def _stage(problem: Problem, device: ResolvedDevice, layers: range, mode: PrefillMode) -> StagePlan:
    """Describe one stage of a plan: its memory, its times and its experts."""
    model = COST_MODELS[problem.options.cost_model]
    first = np.array(layers.start)
    end = np.array(layers.stop)
    prefilling = decoding = residency(problem, device, first, end, mode.chunk)
    if model.DECODE_RECLAIMS_BUFFERS:
        decoding = residency(problem, device, first, end, None)
    prefill = model.prefill_time(problem, device, first, end, mode)
    decode = model.decode_time(problem, device, first, end)
    cache_bytes = int(decoding.memory.expert_bytes)
    on_host = engine_rules(problem).host_expert_layers(problem, layers, cache_bytes)
    experts = sum(problem.shape.layers[index].experts for index in layers)
    cached = int(experts * decoding.cached_share)
    if on_host:
        cached = experts - sum(problem.shape.layers[index].experts for index in on_host)
    host_kv = 0 if device.is_cpu else engine_rules(problem).host_kv_bytes(problem, first, end)
    budget = conversation_budget(problem)
    is_evener = problem.options.engine == "evener"
    return StagePlan(
        device=device.id,
        name=device.name,
        host=device.host.name,
        first_layer=layers.start,
        end_layer=layers.stop,
        memory=as_integers(prefilling.memory),
        free_bytes=int(device.free_bytes) if device.free_bytes < math.inf else 0,
        cache_bytes=cache_bytes,
        experts=experts,
        cached_experts=cached,
        host_expert_layers=on_host,
        hit_rate=float(model.hit_rate(problem, decoding.cached_share)),
        link_gbps=device.link_gbps if device.link_gbps < math.inf else None,
        link_scale=device.link_scale,
        prompt_ms=float(prefill.ms),
        decode_ms=float(decode.ms),
        prompt_limit=_largest_part(prefill),
        decode_limit=_largest_part(decode),
        host_kv_bytes=int(host_kv),
        snapshot_bytes=int(budget.snapshot_bytes(first, end)),
        parked_bytes=int(budget.parked_bytes(first, end)),
        fast_paths=tuple(sorted(device.speeds.fast_paths)) if is_evener else (),
    )


def _largest_part(time: TimeByCause) -> str:
    """Return the name of the cause that takes the most time, such as "link" or "misses"."""
    return max(time.parts, key=lambda cause: float(time.parts[cause]))


def advice(
    problem: Problem, tables: CostTables, space: Space, best: Pick, first: Plan, trade: Placement
) -> str:
    """Say what the placement `trade` gains and loses beside the best plan, and how to get it.

    `best` is the search's result and `first` is its description. `trade` prefills faster and
    decodes slower, so the advice names the --decode-tolerance that would allow it.
    """
    plan = describe(problem, tables, trade)
    is_default = problem.options.objective == "interactive"
    # The tolerance is counted from interactive's baseline, which `decode` has not looked for.
    default = best if is_default else pick(problem, tables, space, "interactive", quick=True)
    assert default and default.baseline
    extra = tables.decode.total(trade) / tables.decode.total(default.baseline) - 1
    flags = "" if is_default else "--layer-split-objective interactive "
    flags += f"--decode-tolerance {max(0, math.ceil(100 * extra)) / 100:g}"
    where = ",".join(plan.devices)
    if plan.split:
        where += f" at split {format_split(plan.split)}"
    return (
        f"{where} prefills {plan.prompt_tps / first.prompt_tps - 1:.0%} faster and decodes "
        f"{1 - plan.decode_tps / first.decode_tps:.1%} slower. To allow that, use {flags}."
    )


def warnings(problem: Problem, best: Pick, plan: Plan) -> Iterator[str]:
    """Yield the warnings to show with `plan`, which describes the search's result `best`."""
    options = problem.options
    trained = problem.shape.trained_context
    if problem.context > trained:
        yield f"A context of {problem.context:,} is past the {trained:,} the model was trained on."
    if not best.exact:
        yield "The search was not exhaustive, so a slightly better plan may exist."
    yield from COST_MODELS[options.cost_model].WARNINGS
    yield from engine_rules(problem).warnings(problem, plan)
    yield from _ram_warnings(problem, best, plan)


def _ram_warnings(problem: Problem, best: Pick, plan: Plan) -> Iterator[str]:
    """Yield a warning for each host whose stages together need more RAM than it has."""
    needed: Counter[str] = Counter()
    for (index, first, end), stage in zip(best.placement.stages(), plan.stages, strict=True):
        device = problem.devices[index]
        held = residency(problem, device, np.array(first), np.array(end), plan.chunk)
        needed[stage.host] += stage.memory.total_bytes if device.is_cpu else int(held.host_bytes)
        needed[stage.host] += stage.conversation_bytes
    for host in dict.fromkeys(device.host for device in problem.devices):
        if needed[host.name] > host.ram_bytes:
            yield (
                f"Host {host.name} needs {needed[host.name] / GIB:.1f} GiB of RAM and has "
                f"{host.ram_bytes / GIB:.1f}. The rest is read from disk as it is used, at "
                f"{host.disk_gbps:g} GB/s unless disk_gbps says otherwise."
            )


def check_host_kv(problem: Problem, plan: Plan) -> None:
    """Raise `NoRoomError` if a host's RAM cannot hold the plan's KV cache or conversations.

    Unlike weights, those cannot stay on disk.
    """
    for host in dict.fromkeys(device.host for device in problem.devices):
        stages = [stage for stage in plan.stages if stage.host == host.name]
        needed = sum(stage.host_kv_bytes for stage in stages)
        if needed > host.ram_bytes:
            raise NoRoomError(
                f"With --kv-resident, host {host.name} needs {_gib(needed)} of RAM for "
                f"{problem.kv_tokens:,} tokens of KV cache, and has {_gib(host.ram_bytes)}. "
                "Keep fewer tokens, or use --kv int8."
            )
        if (needed := sum(stage.conversation_bytes for stage in stages)) > host.ram_bytes:
            raise NoRoomError(
                f"Host {host.name} needs {_gib(needed)} of RAM to keep conversations, and has "
                f"{_gib(host.ram_bytes)}. Lower --park-gib, --snapshot-gib or --slots."
            )


def shortfall(problem: Problem, space: Space) -> str:
    """Say why nothing fits: which placement comes closest, and what would close the gap."""
    # With one chunk size to choose from, no room is set aside for a larger one.
    problem = dataclasses.replace(problem, chunks=problem.chunks[:1])

    def short(device: ResolvedDevice, first: Ints, end: Ints) -> Floats:
        return residency(problem, device, first, end, problem.chunks[0]).short_bytes

    count = len(problem.devices)
    table = tabulate(problem, short, np.zeros((count, count)))
    closest = search(space, Goal([Cost(table * 0, table)], table), quick=True)
    assert closest is not None  # Every range has a finite shortfall.
    index, first, end = max(closest.placement.stages(), key=lambda stage: table.stage[stage])
    device = problem.devices[index]
    gap = table.stage[index, first, end]
    if not gap:
        return "The search over so many devices found no plan. Name some with --devices."
    memory = residency(problem, device, np.array(first), np.array(end), problem.chunks[0]).memory

    remedies = []
    if device.is_cpu or memory.kv_bytes + memory.buffer_bytes > gap:
        remedies.append(f"lower --context ({problem.context})")
        is_pooled = engine_rules(problem).pools_kv
        if is_pooled and problem.kv_tokens > kv_capacity(problem.context):
            remedies.append(f"lower --kv-tokens ({problem.kv_tokens})")
        has_slot_state = any(x.window or x.state_bytes for x in problem.shape.layers)
        if problem.slots > 1 and (has_slot_state or not is_pooled):
            remedies.append(f"lower --slots ({problem.slots})")
        if problem.options.kv != "int8":
            remedies.append("use --kv int8")
        is_sparse = any(x.is_sparse for x in problem.shape.layers)
        if is_sparse and engine_rules(problem).supports_kv_resident and not device.is_cpu:
            remedies.append("lower --kv-resident" if problem.kv_resident else "use --kv-resident")
        if memory.buffer_bytes > gap:
            remedies.append(f"lower --chunk ({problem.chunks[0]})")
    budget = conversation_budget(problem)
    if device.is_cpu and budget.park_bytes:
        remedies.append(f"lower --park-gib ({budget.park_bytes / GIB:.2g})")
    if device.is_cpu and budget.max_snapshots:
        remedies.append("lower --snapshot-gib")
    if problem.options.split:
        remedies.append("use --layer-split auto")
    remedies.append("use a smaller quantisation or more memory")
    total = table.total(closest.placement)
    return (
        f"Nothing fits. At best, {device.id} needs {_gib(device.free_bytes + gap, gap)} for layers "
        f"{first}-{end - 1} and has {_gib(device.free_bytes, gap)} free: {_gib(gap)} short"
        + (f", of {_gib(total)} over all stages" if total > gap and not device.is_cpu else "")
        + f". Its KV cache takes {_gib(float(memory.kv_bytes))}. To fit, {', or '.join(remedies)}."
    )


def _gib(size: float, gap: float = math.inf) -> str:
    """Format a size, with enough digits to tell it from one that differs by `gap`."""
    scale, unit = (GIB, "GiB") if size >= GIB else (2**20, "MiB")
    step = min(gap, size or scale, GIB / 8)  # the least difference that has to show
    digits = math.ceil(math.log10(scale / step))
    return f"{size / scale:.{min(max(digits, 0), 4)}f} {unit}"
