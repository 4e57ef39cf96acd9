"""Work out what a stage keeps on its device, what stays in host RAM, and whether it fits."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from evener.planning.conversation_memory import ConversationBudget, ConversationSizes
from evener.planning.memory import (
    Floats,
    Ints,
    Uses,
    layer_sum,
    on_cpu,
)
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.engines.base import room_bytes
from planner_svc.cost.engines.evener import worker_memory
from planner_svc.cost.interface import Problem, memoised
from planner_svc.hardware.resolve import ResolvedDevice, room_on_cards


@dataclass(frozen=True)
class Residency:
    memory: Uses[Floats]  # its expert_bytes are those on the device
    all_expert_bytes: Floats
    needed_bytes: Floats  # what has to fit in the device's free memory
    optional_bytes: Floats  # the weights that would use the rest of it
    short_bytes: Floats  # above 0 where the stage does not fit
    host_bytes: Floats  # what it needs of its host's RAM, but for conversations
    disk_share: Floats  # of the weights that it reads from the host, those that RAM cannot hold

    @property
    def cached_share(self) -> Floats:
        """Return the share of the stage's experts that the device holds, or 1 for a dense stage."""
        held = self.memory.expert_bytes
        total = self.all_expert_bytes
        return np.where(total > 0, held / np.maximum(total, 1), 1.0)


def residency(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
) -> Residency:
    """Return what the layers from `first` up to `end` keep on the device, in RAM and on disk.

    The result's `short_bytes` is above 0 where they do not fit. `chunk` is the prefill chunk size
    to hold buffers for, or None for decode alone.

    An expert cache gives up room for a prefill's buffers and takes it back afterwards. So decode
    does not depend on the chunk size, which lets the search treat the two apart.
    """
    if device.is_cpu:
        return _in_ram(problem, device, first, end, chunk)
    engine = engine_rules(problem)
    least = engine.card_memory(problem, device, first, end, chunk)
    wanted = engine.with_optional_buffers(problem, device, first, end, chunk, least)
    room = room_bytes(device, wanted)
    held = engine.resident_expert_bytes(problem, device, first, end, wanted, room)
    spare = room - least.buffer_bytes
    on_host = wanted.expert_bytes - (0 if engine.keeps_copy_in_ram(problem) else held)
    own = engine.in_flight_bytes(problem, first, end, chunk) + engine.host_runtime_bytes(device)
    neighbours = sum(other.host == device.host for other in problem.devices)
    conversations = _conversation_bytes(problem, np.array(0), np.array(problem.layer_count))
    per_stage = own + conversations / len(problem.devices)
    private = host_kv_bytes(problem, device) + neighbours * per_stage
    return Residency(
        memory=dataclasses.replace(wanted, expert_bytes=held),
        all_expert_bytes=wanted.expert_bytes,
        needed_bytes=device.free_bytes - spare,
        optional_bytes=wanted.expert_bytes,
        short_bytes=np.maximum(held - spare, 0),
        host_bytes=on_host + own,
        disk_share=_disk_share(problem, device, first, end, on_host, private),
    )


def host_kv_bytes(problem: Problem, card: ResolvedDevice) -> float:
    """Return the KV cache in the RAM of a card's host, if all hosts' cards hold equal shares."""
    if not problem.kv_resident:
        return 0.0
    cards = [device for device in problem.devices if not device.is_cpu]
    whole = engine_rules(problem).host_kv_bytes(problem, np.array(0), np.array(problem.layer_count))
    return float(whole) * sum(other.host == card.host for other in cards) / len(cards)


def conversation_budget(problem: Problem) -> ConversationBudget:
    """Return the host RAM for swapped-out KV caches and for checkpoints of recurrent state.

    The result is cached for each problem.
    """
    if ConversationBudget not in problem.memo:
        problem.memo[ConversationBudget] = _conversation_budget(problem)
    budget: ConversationBudget = problem.memo[ConversationBudget]
    return budget


def _conversation_budget(problem: Problem) -> ConversationBudget:
    """Return how much of the RAM that the weights leave a host may go to idle conversations.

    A parked conversation is a KV cache swapped out to RAM. A snapshot is a checkpoint of recurrent
    state, from which a prompt can resume. Other engines get neither, and unknown RAM counts as 0.
    """
    options = problem.options
    sizes = ConversationSizes.of(problem.shape, problem.context, options.kv, options.spec)
    if options.engine != "evener":
        return ConversationBudget(sizes, slots=0, context=0, max_snapshots=0, park_bytes=0)
    hosts = {device.host.name: device.host.ram_bytes for device in problem.devices}
    ram_bytes = min(hosts.values())
    used_bytes = sum(problem.layer_bytes) - room_on_cards(problem.devices)
    if cpus := sum(device.is_cpu for device in problem.devices):
        whole = _cpu_memory(problem, np.array(0), np.array(problem.layer_count), problem.chunks[-1])
        used_bytes += float(whole.kv_bytes + cpus * (whole.runtime_bytes + whole.buffer_bytes))
    return ConversationBudget.within(
        ram_bytes if ram_bytes < math.inf else 0,
        max(0, used_bytes) / len(hosts),
        sizes,
        slots=problem.slots,
        context=problem.context,
        park_gib=options.park_gib,
        snapshot_gib=options.snapshot_gib,
    )


@memoised
def _conversation_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    """Return the host RAM for these layers' swapped-out KV caches and state checkpoints."""
    budget = conversation_budget(problem)
    return budget.snapshot_bytes(first, end) + budget.parked_bytes(first, end)


def _in_ram(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
) -> Residency:
    """Place a CPU stage's memory. Its weights can stay on disk, so only the rest has to fit."""
    wanted = _cpu_memory(problem, first, end, chunk)
    private = wanted.runtime_bytes + wanted.kv_bytes + wanted.buffer_bytes
    weights = mapped = wanted.dense_bytes + wanted.expert_bytes
    private = private + _conversation_bytes(problem, first, end)
    peers = sum(other.is_cpu and other.host == device.host for other in problem.devices) - 1
    if peers:
        # The host's other CPU stages may hold every other layer.
        whole = _cpu_memory(problem, np.array(0), np.array(problem.layer_count), chunk)
        together = whole.kv_bytes + (peers + 1) * (whole.runtime_bytes + whole.buffer_bytes)
        together += _conversation_bytes(problem, np.array(0), np.array(problem.layer_count))
        private = np.where(end - first < problem.layer_count, together, private)
        mapped = whole.dense_bytes + whole.expert_bytes
    if peers + 1 == len(problem.devices):
        # They share one RAM alike under every split, so none may seem to decode a shade faster.
        disk_share = _disk_share(
            problem, device, np.array(0), np.array(problem.layer_count), mapped, private
        )
    else:
        disk_share = _disk_share(problem, device, first, end, weights, private)
    return Residency(
        memory=wanted,
        all_expert_bytes=wanted.expert_bytes,
        needed_bytes=private,
        optional_bytes=mapped,
        short_bytes=np.maximum(private - device.free_bytes, 0),
        host_bytes=weights,
        disk_share=disk_share,
    )


def _cpu_memory(problem: Problem, first: Ints, end: Ints, chunk: int | None) -> Uses[Floats]:
    """Return a CPU stage's RAM for the layers from `first` up to `end`. No `chunk` is decode."""
    return on_cpu(worker_memory(problem, first, end, chunk), problem.shape, first, end)


def _disk_share(
    problem: Problem,
    device: ResolvedDevice,
    first: Ints,
    end: Ints,
    mapped: Floats,
    private: Floats | float = 0.0,
) -> Floats:
    """Return the share of a stage's weights on the host that RAM cannot hold.

    `mapped` is the bytes of those weights, and `private` the bytes that cannot be left on disk. The
    host's other stages need RAM too. They are charged the least that they could need: the weights
    of the other layers that the other cards together cannot hold.
    """
    if np.all(sum(problem.layer_bytes) + mapped + private <= device.host.ram_bytes):
        return np.zeros(())
    others = [other for other in problem.devices if other.id != device.id]
    sizes = problem.layer_bytes
    room = room_on_cards(others)
    if engine_rules(problem).keeps_copy_in_ram(problem):
        sizes = [x.experts * x.expert_bytes for x in problem.shape.layers]
        room = 0
    left_over = np.maximum(sum(sizes) - layer_sum(sizes, first, end) - room, 0)
    on_this_host = sum(other.host == device.host for other in others) / max(len(others), 1)
    needed = np.maximum(mapped + left_over * on_this_host, 1)
    return np.clip(1 - (device.host.ram_bytes - private) / needed, 0, 1)
