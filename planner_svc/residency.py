"""What a stage keeps on its device, what stays in host RAM, and whether it fits.

Here and in the cost models, `first` and `end` are arrays that broadcast against each other, so
one call prices every range of layers, or just one.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from evener.planning.memory import (
    KV_BYTES_PER_ELEMENT,
    Floats,
    Ints,
    Uses,
    card_workspace_bytes,
    layer_sum,
    memory_by_use,
    on_cpu,
)
from planner_svc.hardware import DeviceSpec
from planner_svc.problem import Problem


@dataclass(frozen=True)
class Residency:
    memory: Uses[Floats]  # its expert_bytes are those on the device
    all_expert_bytes: Floats
    short_bytes: Floats  # above 0 where the stage does not fit
    disk_share: Floats  # of the weights that it reads from the host, those that RAM cannot hold

    @property
    def cached_share(self) -> Floats:
        held, total = self.memory.expert_bytes, self.all_expert_bytes
        return np.where(total > 0, held / np.maximum(total, 1), 1.0)


def residency(
    problem: Problem, device: DeviceSpec, first: Ints, end: Ints, chunk: int | None
) -> Residency:
    """A stage while it reads chunks of this size, or for None while it only decodes.

    An expert cache lends a read its buffers and takes them back afterwards. So decode does not
    depend on the chunk size, which lets the search treat the two apart.
    """
    wanted = _wanted(problem, device, first, end, chunk)
    if device.is_cpu:
        return _in_ram(problem, device, first, end, wanted, chunk)
    room = device.free_bytes - wanted.runtime_bytes - wanted.dense_bytes - wanted.kv_bytes
    spare = room - wanted.buffer_bytes
    if problem.engine.expert_cache:
        held = np.clip(np.floor(spare), 0, wanted.expert_bytes)
    else:
        held = _whole_layers(problem, device, first, end, room)
    return Residency(
        memory=dataclasses.replace(wanted, expert_bytes=held),
        all_expert_bytes=wanted.expert_bytes,
        short_bytes=np.maximum(held - spare, 0),
        disk_share=_disk_share(problem, device, first, end, wanted.expert_bytes - held),
    )


def kv_row_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    """One token's keys and values in these layers."""
    per_element = KV_BYTES_PER_ELEMENT[problem.options.kv]
    return layer_sum((round(x.kv_width * per_element) for x in problem.shape.layers), first, end)


def _wanted(
    problem: Problem, device: DeviceSpec, first: Ints, end: Ints, chunk: int | None
) -> Uses[Floats]:
    """The shared accounting with every expert resident, as this engine departs from it."""
    shape, engine, options = problem.shape, problem.engine, problem.options
    uses = memory_by_use(
        shape,
        first,
        end,
        slots=problem.slots,
        context=problem.context,
        chunk=max(chunk or 0, problem.slots + options.spec),
        kv=options.kv,
        spec=options.spec,
    )
    if device.is_cpu:
        return on_cpu(uses, shape, first, end)
    is_last = end == problem.layer_count
    dense = uses.dense_bytes + shape.draft_bytes * engine.draft_layer * is_last
    if engine.embedding_on_host:
        dense = dense - shape.embedding_bytes * ((first == 0) & ~(is_last & shape.tied_head))
    # Under --kv-resident the indexer's keys still stay on the card, for the whole context.
    on_host = problem.context - min(options.kv_resident or problem.context, problem.context)
    runtime = np.array(device.runtime_bytes)
    if options.engine == "evener" and device.runtime_bytes:  # an emulated card's lies outside it
        runtime = runtime + card_workspace_bytes(shape, end - first, problem.slots, options.spec)
    return Uses(
        runtime_bytes=runtime,
        dense_bytes=dense,
        expert_bytes=uses.expert_bytes,
        kv_bytes=uses.kv_bytes - problem.slots * on_host * kv_row_bytes(problem, first, end),
        buffer_bytes=np.ceil(uses.buffer_bytes * engine.buffer_factor),
    )


def _whole_layers(
    problem: Problem, device: DeviceSpec, first: Ints, end: Ints, room: Floats
) -> Floats:
    """The bytes of the stage's last layers' experts that fit, for an engine without a cache."""
    least, most = (
        _wanted(problem, device, first, end, chunk)
        for chunk in (problem.chunks[0], problem.chunks[-1])
    )
    # Once some experts must be streamed, the largest chunk is worth its room.
    may_all_fit = sum(_layer_bytes(problem)) <= _room_on_cards(problem.devices)
    all_fit = may_all_fit & (room - least.buffer_bytes >= least.expert_bytes)
    budget = np.where(all_fit, least.expert_bytes, room - most.buffer_bytes)
    before: Floats = np.cumsum([0.0, *(x.experts * x.expert_bytes for x in problem.shape.layers)])
    start = np.clip(np.searchsorted(before, before[end] - budget), first, end)
    return before[end] - before[start]


def _in_ram(
    problem: Problem,
    device: DeviceSpec,
    first: Ints,
    end: Ints,
    wanted: Uses[Floats],
    chunk: int | None,
) -> Residency:
    """A CPU stage. Its weights are memory-mapped, so only the rest has to fit."""
    private = wanted.runtime_bytes + wanted.kv_bytes + wanted.buffer_bytes
    peers = sum(other.is_cpu and other.host == device.host for other in problem.devices) - 1
    if peers:
        # The host's other CPU stages may hold every other layer.
        whole = _wanted(problem, device, np.array(0), np.array(problem.layer_count), chunk)
        together = whole.kv_bytes + (peers + 1) * (whole.runtime_bytes + whole.buffer_bytes)
        private = np.where(end - first < problem.layer_count, together, private)
    weights = wanted.dense_bytes + wanted.expert_bytes
    return Residency(
        memory=wanted,
        all_expert_bytes=wanted.expert_bytes,
        short_bytes=np.maximum(private - device.free_bytes, 0),
        disk_share=_disk_share(problem, device, first, end, weights, private),
    )


def _disk_share(
    problem: Problem,
    device: DeviceSpec,
    first: Ints,
    end: Ints,
    mapped: Floats,
    private: Floats | float = 0.0,
) -> Floats:
    """A host's stages share its RAM: this one's mapped bytes stand beside the least that the other
    layers leave on the host, which is what the other cards together cannot hold.
    """
    others = [other for other in problem.devices if other.id != device.id]
    sizes, room = _layer_bytes(problem), _room_on_cards(others)
    left_over = np.maximum(sum(sizes) - layer_sum(sizes, first, end) - room, 0)
    on_this_host = sum(other.host == device.host for other in others) / max(len(others), 1)
    needed = np.maximum(mapped + left_over * on_this_host, 1)
    return np.clip(1 - (device.host.ram_bytes - private) / needed, 0, 1)


def _layer_bytes(problem: Problem) -> list[int]:
    return [x.dense_bytes + x.experts * x.expert_bytes for x in problem.shape.layers]


def _room_on_cards(devices: Iterable[DeviceSpec]) -> float:
    return sum(
        max(0, device.free_bytes - device.runtime_bytes) for device in devices if not device.is_cpu
    )
