"""Evener's own workers: an expert cache with prefetching, and a process for each stage."""

import dataclasses

from evener.planning.memory import PREFETCH_RING_BYTES, Floats, Ints, Uses, card_workspace_bytes
from planner_svc.cost.engines.base import EngineRules
from planner_svc.cost.interface import Problem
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
        uses = super().card_memory(problem, device, first, end, chunk)
        if not device.runtime_bytes:  # an emulated card, whose workspace is in the host's RAM
            return uses
        spec = problem.options.spec
        workspace = card_workspace_bytes(problem.shape, end - first, problem.slots, spec)
        return dataclasses.replace(uses, runtime_bytes=uses.runtime_bytes + workspace)
