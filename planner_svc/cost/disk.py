"""A stage pays with disk reads for the weights that its host's RAM cannot hold.

An engine with tiers keeps its dense weights and its hottest experts in RAM, and reads the others
ahead in a large prefill. Any other engine maps its file, and waits for each page that it lacks.
"""

from typing import NamedTuple

import numpy as np

from evener.planning.memory import Floats
from evener.planning.prefill_layout import is_staged, staging_stack_bytes
from evener.planning.ram import layer_buffer_bytes
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.engines.base import expert_bytes
from planner_svc.cost.interface import Problem, duration_ms
from planner_svc.cost.residency import Residency
from planner_svc.cost.stage_work import Work
from planner_svc.hardware.resolve import ResolvedDevice


class ChunkReads(NamedTuple):
    """These are the milliseconds for which a chunk keeps the disk busy."""

    ahead_ms: Floats  # beside the stage's other work, as its link's copies are
    waited_ms: Floats


class _OnDisk(NamedTuple):
    """These are shares of a stage's weights, under an engine with tiers."""

    experts: Floats
    dense: Floats
    layer_buffer_bytes: Floats | float = 0


def chunk_reads(
    problem: Problem,
    device: ResolvedDevice,
    held: Residency,
    work: Work,
    tokens: float,
    streamed_bytes: Floats,
) -> ChunkReads:
    """Return the disk's time in a prefill chunk of `tokens`, for the weights that RAM lacks.

    `held` says where the stage's weights are, `work` has the bytes of them that the chunk reads,
    and `streamed_bytes` go to a card. The result has the milliseconds of the reads that overlap
    other work, and of those that the stage waits for.
    """
    gbps = device.host.disk_gbps
    none = np.zeros(())
    if not engine_rules(problem).has_tiers:
        # A sweep evicts each page of the file cache shortly before the next sweep needs it.
        thrashed = -np.expm1(-held.disk_share / problem.fit.thrashing_share)
        nbytes = work.dense_bytes + work.expert_bytes if device.is_cpu else streamed_bytes
        return ChunkReads(none, duration_ms(np.maximum(held.disk_share, thrashed) * nbytes, gbps))
    if not device.is_cpu:
        return ChunkReads(duration_ms(held.disk_share * streamed_bytes, gbps), none)

    on_disk = _on_disk(problem, device, held)
    experts = max(layer.experts for layer in problem.shape.layers)
    is_ahead = np.logical_and(
        on_disk.layer_buffer_bytes > 0, is_staged(tokens, experts, problem.shape.top_k)
    )
    ahead = np.where(is_ahead, on_disk.experts * held.all_expert_bytes, 0)
    waited = np.where(is_ahead, 0, on_disk.experts * work.expert_bytes)
    waited = waited + on_disk.dense * work.dense_bytes
    return ChunkReads(duration_ms(ahead, gbps), duration_ms(waited, gbps))


def step_read_ms(
    problem: Problem,
    device: ResolvedDevice,
    held: Residency,
    dense_bytes: Floats,
    routed_bytes: Floats,
) -> Floats:
    """Return the disk's time in a decode step, for the weights that RAM lacks.

    The step reads `dense_bytes` of dense weights and `routed_bytes` of experts. `held` says what
    shares of the stage's weights are on its device and on disk.
    """
    engine = engine_rules(problem)
    if engine.has_tiers:
        on_disk = _on_disk(problem, device, held)
        miss_rate = disk_rate(problem, on_disk.experts)
        nbytes = on_disk.dense * dense_bytes + miss_rate * routed_bytes
    elif device.is_cpu:
        nbytes = held.disk_share * (dense_bytes + routed_bytes)
    else:
        nbytes = held.disk_share * routed_bytes * (1 - engine.hit_rate(problem, held.cached_share))
    return duration_ms(nbytes, device.host.disk_gbps)


def disk_rate(problem: Problem, share: Floats) -> Floats:
    """Return the share of routings that read the disk, if it holds the coldest `share` of experts.

    Without measured routing counts, the result is at least `share` cubed. The default hit-rate
    curve was fitted on caches of about half the experts, and gives the coldest next to no routings.
    An underestimate there would be costly, since the disk is slow.
    """
    rate = 1 - engine_rules(problem).hit_rate(problem, 1 - share)
    return np.where(share > 0, rate if problem.hit_curve else np.maximum(rate, share**3), 0)


def _on_disk(problem: Problem, device: ResolvedDevice, held: Residency) -> _OnDisk:
    """Return the share of all a stage's experts that is on disk, and that of its dense weights.

    `held.disk_share` is instead a share of the weights that the stage keeps on the host. For a card
    those are its uncached experts. For a CPU stage they are all its weights, of which it gives up
    experts first and dense weights last.
    """
    if not (device.is_cpu and held.disk_share.any()):
        return _OnDisk(held.disk_share * (1 - held.cached_share), np.zeros(()))
    experts = held.all_expert_bytes
    dense = held.memory.dense_bytes
    stages = np.ones(())
    if (cpus := sum(x.is_cpu and x.host == device.host for x in problem.devices)) > 1:
        # The host's CPU stages leave equal shares of their experts on disk.
        all_experts = expert_bytes(problem, np.array(0), np.array(problem.layer_count))
        stages = np.where(experts < all_experts, cpus, 1)
        experts = all_experts
        dense = held.optional_bytes - experts  # here those are the whole model's weights
    short = held.disk_share * (dense + experts)
    layer_bytes = staging_stack_bytes(problem.shape)
    buffers = stages * layer_buffer_bytes(layer_bytes, (experts - short) / stages)
    return _OnDisk(
        experts=np.where(short > 0, np.minimum((short + buffers) / np.maximum(experts, 1), 1), 0),
        dense=np.maximum(short - experts, 0) / np.maximum(dense, 1),
        layer_buffer_bytes=buffers,
    )
