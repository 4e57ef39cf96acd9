"""Evener's own workers: an expert cache with prefetching, and a process for each stage."""

import dataclasses

import numpy as np

from evener.planning.memory import (
    PREFETCH_RING_BYTES,
    Floats,
    Ints,
    Uses,
    card_workspace_bytes,
    memory_by_use,
)
from planner_svc.cost.engines.base import EngineRules
from planner_svc.cost.interface import Problem, memoised
from planner_svc.hardware.resolve import ResolvedDevice


class EvenerRules(EngineRules):
    chunk_sizes = (128, 256, 512, 1024, 2048, 4096, 8192)
    default_slots = 4
    # Measured with gRPC's asyncio API on loopback; the delay is half a round trip.
    loopback_gbps = 0.7
    hand_off_ms = 0.22
    prefetch_bytes = PREFETCH_RING_BYTES
    supports_spec = True
    uses_timings = True

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        runtime = np.array(device.runtime_bytes)
        if device.runtime_bytes:  # an emulated card has none: its workspace is in the host's RAM
            spec = problem.options.spec
            runtime = runtime + card_workspace_bytes(
                problem.shape, end - first, problem.slots, spec
            )
        return dataclasses.replace(worker_memory(problem, first, end, chunk), runtime_bytes=runtime)

    def streamed_bytes(
        self, problem: Problem, first: Ints, end: Ints, uncached: Floats, touched_bytes: Floats
    ) -> Floats:
        """Beyond what the ring has prefetched of a layer, only the experts that were chosen."""
        unrouted = super().streamed_bytes(problem, first, end, uncached, touched_bytes)
        prefetched = self.prefetched_share(unrouted / (end - first))
        return prefetched * unrouted + (1 - prefetched) * uncached * touched_bytes


@memoised
def worker_memory(problem: Problem, first: Ints, end: Ints, chunk: int | None) -> Uses[Floats]:
    """The workers' own accounting, with every expert resident. No `chunk` means decode alone."""
    return memory_by_use(
        problem.shape,
        first,
        end,
        slots=problem.slots,
        context=problem.context,
        chunk=max(chunk or 0, problem.slots + problem.options.spec),
        kv=problem.options.kv,
        spec=problem.options.spec,
    )
