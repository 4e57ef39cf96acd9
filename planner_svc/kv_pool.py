"""`--kv-tokens` defaults to every slot's context, or to as much of that as fits well."""

import dataclasses

import numpy as np

from evener.planning.memory import KV_PADDING, Floats, Ints, buffer_bytes, kv_capacity
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import Problem
from planner_svc.cost.residency import host_kv_bytes, residency
from planner_svc.cost.tables import COST_MODELS, hop_costs, search_space, tabulate
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.search.branch_and_bound import search
from planner_svc.search.goal import Cost, Goal
from planner_svc.search.space import Space

# Of the room that a pool of one context leaves for experts, the most that a larger pool may take.
MAX_DISPLACED = 0.25
_MAX_DISPLACED_IN_RAM = 0.02  # those would come from disk
_MAX_SETS = 32  # past five unequal devices, loose bounds do for choosing among them


def with_default_pool(problem: Problem) -> Problem:
    """Choose the size of the slots' shared KV pool if the options do not. Return the problem.

    A stated split gets the same pool as searched splits if that fits, so that their speeds compare.
    """
    options = problem.options
    if options.kv_tokens or problem.slots == 1 or not engine_rules(problem).pools_kv:
        return problem
    any_split = dataclasses.replace(problem, options=dataclasses.replace(options, split=None))
    pooled = dataclasses.replace(problem, kv_tokens=_affordable_tokens(any_split))
    if options.split is None or _fastest_devices(pooled):
        return pooled
    return dataclasses.replace(problem, kv_tokens=_affordable_tokens(problem))


def _affordable_tokens(problem: Problem) -> int:
    """Return the largest KV pool, in tokens, that displaces only a small share of the weights.

    The result lies between one context and a context for each slot. It is sized on the devices that
    decode fastest with one context, so a larger pool never brings in a slower device, and whatever
    fits with one context gets a plan.
    """
    min_tokens = kv_capacity(problem.context)
    max_tokens = problem.slots * kv_capacity(problem.context)
    small, full = (
        dataclasses.replace(problem, kv_tokens=tokens) for tokens in (min_tokens, max_tokens)
    )
    if not (devices := _fastest_devices(small)):
        return min_tokens
    chunk = problem.chunks[0]
    min_buffer_bytes, max_buffer_bytes = (
        buffer_bytes(problem.shape, size, min_tokens, problem.options.kv)
        for size in (chunk, problem.chunks[-1])
    )

    def overdraft(device: ResolvedDevice, first: Ints, end: Ints) -> Floats:
        """Return what the full pool would take of a stage, over what the stage can afford."""
        before, after = (residency(each, device, first, end, chunk) for each in (small, full))
        room = device.free_bytes - before.needed_bytes
        wanted = before.optional_bytes + max_buffer_bytes - min_buffer_bytes
        share = (after.needed_bytes - before.needed_bytes) / _affordable_bytes(
            room, wanted, is_ram=device.is_cpu
        )
        if problem.kv_resident and not device.is_cpu:
            held, grown = (host_kv_bytes(each, device) for each in (small, full))
            in_ram = _affordable_bytes(
                device.host.ram_bytes - held, sum(problem.layer_bytes), is_ram=True
            )
            share = np.maximum(share, (grown - held) / in_ram)
        return np.where(room < 0, np.inf, share)

    options = dataclasses.replace(
        problem.options, devices=tuple(problem.devices[index].id for index in devices)
    )
    no_hops = np.zeros((len(problem.devices),) * 2)
    table = tabulate(dataclasses.replace(problem, options=options), overdraft, no_hops)
    worst = Cost(table * 0, table)
    found = search(Space.in_order(devices), Goal([worst], table), quick=True)
    assert found  # The fastest placement is one.
    extra = int((max_tokens - min_tokens) / max(1, worst.of(found.placement)))
    return min_tokens + extra - extra % KV_PADDING


def _affordable_bytes(room: Floats | float, wanted: Floats | float, is_ram: bool) -> Floats:
    """Return how many of `room` free bytes a larger KV pool may take.

    It may take all that the weights (`wanted` bytes) leave over, or a fixed share of the room if
    that is more. The share is smaller in RAM than on a card, since displaced weights would then
    come from disk.
    """
    share = _MAX_DISPLACED_IN_RAM if is_ram else MAX_DISPLACED
    return np.asarray(np.maximum(np.maximum(room - wanted, share * room), 1))


def _fastest_devices(problem: Problem) -> tuple[int, ...]:
    """Return the device indexes of the fastest-decoding placement, or () if none fits."""
    model = COST_MODELS[problem.options.cost_model]

    def decode_ms(device: ResolvedDevice, first: Ints, end: Ints) -> Floats:
        short_bytes = residency(problem, device, first, end, problem.chunks[0]).short_bytes
        return np.where(short_bytes > 0, np.inf, model.decode_time(problem, device, first, end).ms)

    table = tabulate(problem, decode_ms, hop_costs(problem, model, 1))
    space = dataclasses.replace(search_space(problem), max_sets=_MAX_SETS)
    found = search(space, Goal([Cost.sum_of(table)], table), quick=True)
    return found.placement.devices if found else ()
