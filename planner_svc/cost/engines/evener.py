"""Evener's own workers: an expert cache with prefetching, and a process for each stage."""

import dataclasses

import numpy as np

from evener.planning.memory import (
    Floats,
    Ints,
    Uses,
    card_workspace_bytes,
    check_kv_resident,
    memory_by_use,
)
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions
from planner_svc.cost.engines.base import EngineRules, room_bytes
from planner_svc.cost.interface import PrefillMode, Problem, memoised
from planner_svc.hardware.resolve import ResolvedDevice


class EvenerRules(EngineRules):
    chunk_sizes = (128, 256, 512, 1024, 2048, 4096, 8192)
    default_slots = 4
    # Between workers of one Zen 5 virtual machine, including the wait for a core to wake.
    loopback_gbps = 0.7
    hand_off_ms = 0.7
    prefetch_bytes = 192_000_000
    pools_kv = True
    supports_spec = True
    supports_kv_resident = True
    uses_timings = True

    def check_model(self, shape: ModelShape, options: PlanOptions) -> None:
        if options.kv_resident:
            check_kv_resident(shape, options.kv_resident, options.spec)

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        runtime = np.array(device.runtime_bytes)
        if device.runtime_bytes:  # an emulated card has none: its workspace is in the host's RAM
            runtime = runtime + _workspace_bytes(problem, first, end)
        uses = worker_memory(problem, first, end, chunk, problem.kv_resident)
        return dataclasses.replace(uses, runtime_bytes=runtime)

    def streamed_bytes(
        self, problem: Problem, first: Ints, end: Ints, uncached: Floats, touched_bytes: Floats
    ) -> Floats:
        """Beyond what the ring has prefetched of a layer, only the experts that were chosen."""
        unrouted = super().streamed_bytes(problem, first, end, uncached, touched_bytes)
        prefetched = self.prefetched_share(unrouted / (end - first))
        return prefetched * unrouted + (1 - prefetched) * uncached * touched_bytes

    def prefill_streaming(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        mode: PrefillMode,
        compute_ms: Floats,
        streamed_bytes: Floats,
    ) -> tuple[Floats, Floats]:
        if not device.is_cpu:
            uses = self.card_memory(problem, device, first, end, mode.chunk)
            unused = _unused_cache_bytes(problem, uses, room_bytes(device, uses), end - first)
            streamed_bytes = np.minimum(streamed_bytes + unused, uses.expert_bytes)
        return super().prefill_streaming(
            problem, device, first, end, mode, compute_ms, streamed_bytes
        )


@memoised
def _workspace_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    return card_workspace_bytes(problem.shape, end - first, problem.slots, problem.options.spec)


def _unused_cache_bytes(
    problem: Problem, uses: Uses[Floats], room: Floats, layer_count: Ints
) -> Floats:
    """Room that holds no expert during a prefill.

    The buffers borrow whole layers' pools. And in a cache that lacks any expert, the pool of each
    format keeps `top_k` slots empty.
    """
    cache = np.clip(room, 0, uses.expert_bytes)
    pool = np.maximum(cache / layer_count, 1)
    borrowed = np.maximum(cache + uses.buffer_bytes - room, 0)
    formats = {layer.expert_bytes for layer in problem.shape.layers}
    empty = np.where(room < uses.expert_bytes, problem.shape.top_k * sum(formats), 0)
    return np.asarray(np.ceil(borrowed / pool) * pool - borrowed + empty)


@memoised
def worker_memory(
    problem: Problem, first: Ints, end: Ints, chunk: int | None, kv_resident: int = 0
) -> Uses[Floats]:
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
        kv_tokens=problem.kv_tokens,
        kv_resident=kv_resident,
        prefills=chunk is not None,
    )
