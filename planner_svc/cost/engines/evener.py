"""Evener's own workers have an expert cache, staged prefills, and a process for each stage."""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import NDArray

from evener.planning.memory import (
    CPU_RUNTIME_BYTES,
    MAX_OVERTAKING_TOKENS,
    TILE_TOKENS,
    Floats,
    Ints,
    Uses,
    buffer_bytes,
    card_workspace_bytes,
    check_kv_resident,
    hand_off_bytes_per_token,
    kv_capacity,
    memory_by_use,
)
from evener.planning.misses import balanced_pcie_frac, expert_output_bytes, link_miss_count
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions
from evener.planning.prefill_layout import (
    PrefillLayout,
    is_staged,
    prefill_layout,
    staging_stack_bytes,
)
from evener.planning.ram import CARD_WORKER_BYTES
from planner_svc.cost.engines.base import EngineRules, ExpertTraffic, expert_bytes, room_bytes
from planner_svc.cost.interface import PrefillMode, Problem, duration_ms, memoised
from planner_svc.hardware.fast_paths import with_fast_paths
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.hardware.speeds import Speeds

# A split has one more chunk in flight than stages, and a second copy of each that is being sent.
_CHUNKS_IN_FLIGHT_PER_STAGE = 2
_MAX_IN_FLIGHT_RAM_SHARE = 0.25
# The mean misses of a layer at which their time is worked out. It is interpolated between them.
_MEAN_MISSES = np.geomspace(0.01, 64, 48)


class EvenerRules(EngineRules):
    chunk_sizes = (128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 32_768)
    default_slots = 4
    # Between workers of one Zen 5 virtual machine, including the wait for a core to wake.
    loopback_gbps = 0.7
    hand_off_ms = 0.7
    pools_kv = True
    supports_spec = True
    supports_kv_resident = True
    has_tiers = True
    uses_timings = True

    def check_model(self, shape: ModelShape, options: PlanOptions) -> None:
        shape.check_cuts(options.split or ())
        if options.kv_resident:
            check_kv_resident(shape, options.kv_resident, options.spec)

    def speeds(self, problem: Problem, device: ResolvedDevice) -> Speeds:
        """Return the device's speeds, adjusted for any of Evener's Triton kernels that it uses."""
        return with_fast_paths(device.speeds, problem.shape)

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        """Return a card's memory for the layers from `first` up to `end`, with all their experts.

        The buffers are the smallest that can prefill `chunk`, or with None those for decode.
        """
        return _least_card_memory(problem, device, first, end, chunk)

    def with_optional_buffers(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        chunk: int | None,
        least: Uses[Floats],
    ) -> Uses[Floats]:
        """Return the stage's `least` memory, with the prefill buffers that a worker will choose."""
        # The reference rule has one cache for prefill and decode, which staging would distort.
        if chunk is None or problem.options.cost_model == "reference":
            return least
        layout = _layout(problem, first, end, device, chunk)
        return dataclasses.replace(least, buffer_bytes=layout.buffer_bytes)

    def in_flight_bytes(
        self, problem: Problem, first: Ints, end: Ints, chunk: int | None
    ) -> Floats:
        """Return the host RAM for the activations of chunks that wait between stages."""
        chunk_bytes = min(chunk or 0, problem.context) * hand_off_bytes_per_token(problem.shape)
        is_split = end - first < problem.layer_count
        return np.where(is_split, _CHUNKS_IN_FLIGHT_PER_STAGE * chunk_bytes, 0.0)

    def host_runtime_bytes(self, card: ResolvedDevice) -> float:
        """Return a worker process's RAM. An emulated card, with no runtime, is a CPU worker."""
        return CARD_WORKER_BYTES if card.runtime_bytes else CPU_RUNTIME_BYTES

    def takes_chunk(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        memory: Uses[Floats],
        chunk: int,
    ) -> NDArray[np.bool_] | bool:
        """Return whether the host's RAM has room for all the pipeline's chunks to wait here."""
        if chunk == problem.chunks[0]:
            return True
        stages = len(problem.options.devices or problem.devices)
        waiting_bytes = stages * self.in_flight_bytes(problem, first, end, chunk)
        return waiting_bytes <= _MAX_IN_FLIGHT_RAM_SHARE * device.host.ram_bytes

    def tile_tokens(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int
    ) -> Ints:
        """Return how many of a chunk's tokens pass through a layer in one graph."""
        if device.is_cpu:
            return np.array(min(chunk, TILE_TOKENS))
        return _layout(problem, first, end, device, chunk).tile_tokens

    def expert_traffic(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        mode: PrefillMode,
        uncached: Floats,
        touched_bytes: Floats,
    ) -> ExpertTraffic:
        """Price the copies of a chunk's experts, of which the share `uncached` is not on the card.

        A small chunk fetches only its misses among `touched_bytes`, the experts that it chooses. A
        large one streams all that the card lacks, into a staging buffer if there is room for one.
        """
        if device.is_cpu:
            return ExpertTraffic(np.zeros(()), np.zeros(()), exposed_share=0.0)
        layout = _layout(problem, first, end, device, mode.chunk)
        absent = np.minimum(uncached + _idle_share(problem, device, first, end, layout), 1)
        chosen_bytes = absent * touched_bytes
        if not _is_staged(problem, mode.chunk):
            # So many misses a layer are shared out with next to no rounding.
            ms = self.miss_ms(problem, device, chosen_bytes, _MEAN_MISSES[-1:].squeeze())
            return ExpertTraffic(chosen_bytes, ms, exposed_share=1.0)

        stacked_bytes = _stacked_bytes(problem, first, end)
        has_stack = layout.staging_stacks > 0
        streamed = np.where(has_stack, absent * stacked_bytes, chosen_bytes)
        # The gather is priced as a whole stack's, and for each 8,192 tokens. That is up to 2% too
        # much, and keeps a larger chunk from winning by it, which would not be worth the RAM.
        gathers = math.ceil(problem.chunk_tokens(mode.chunk) / MAX_OVERTAKING_TOKENS)
        return ExpertTraffic(
            host_bytes=streamed,
            ms=duration_ms(streamed, device.link_gbps),
            exposed_share=np.where(layout.staging_stacks > 1, 0.0, 1.0),
            gathered_bytes=np.where(has_stack, gathers * stacked_bytes, 0),
        )

    def cpu_miss_gbps(self, problem: Problem, device: ResolvedDevice) -> float:
        """Return the CPU's rate on missed experts, with the time to send the card their outputs."""
        expert = max(layer.expert_bytes for layer in problem.shape.layers)
        output_share = expert_output_bytes(problem.shape) / max(expert, 1)
        return 1 / (1 / device.host.cpu_gbps + output_share / device.link_gbps)

    def miss_ms(
        self, problem: Problem, device: ResolvedDevice, missed_bytes: Floats, layer_misses: Floats
    ) -> Floats:
        """Return the time of a step's misses, which the link and the CPU share as whole experts."""
        if problem.options.pcie_frac is not None:
            return super().miss_ms(problem, device, missed_bytes, layer_misses)
        cpu_gbps = self.cpu_miss_gbps(problem, device)
        # A card that shares the host's memory copies an expert as fast as the CPU reads it.
        link_gbps = device.link_gbps if device.link_gbps < math.inf else cpu_gbps
        ms_per_byte = _miss_ms_per_byte(link_gbps, cpu_gbps)
        return np.asarray(missed_bytes * np.interp(layer_misses, _MEAN_MISSES, ms_per_byte))


@functools.lru_cache(maxsize=256)
def _miss_ms_per_byte(link_gbps: float, cpu_gbps: float) -> Floats:
    """Return the expected time of a missed byte, for each of `_MEAN_MISSES`.

    A layer's misses are taken to follow Poisson's law. The link and the CPU share them as whole
    experts, so the fewer there are, the less the slower of the two can help.
    """
    misses = np.arange(1, 2 * _MEAN_MISSES[-1])
    frac = balanced_pcie_frac(link_gbps, cpu_gbps)
    over_link = np.array([link_miss_count(int(count), frac) for count in misses], np.float64)
    means = _MEAN_MISSES[:, None]
    probabilities = np.exp(-means) * np.cumprod(means / misses, axis=1)
    ms = np.maximum(duration_ms(over_link, link_gbps), duration_ms(misses - over_link, cpu_gbps))
    return np.asarray(probabilities @ ms / _MEAN_MISSES)


def _least_card_memory(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
) -> Uses[Floats]:
    """Return a stage's memory on a card, with all experts and the smallest prefill buffers."""
    runtime = np.array(device.runtime_bytes)
    if device.runtime_bytes:  # an emulated card has none: its workspace is in the host's RAM
        runtime = runtime + _workspace_bytes(problem, first, end)
    uses = worker_memory(problem, first, end, chunk, problem.kv_resident)
    return dataclasses.replace(uses, runtime_bytes=runtime)


@memoised
def _layout(
    problem: Problem, first: Ints, end: Ints, device: ResolvedDevice, chunk: int
) -> PrefillLayout:
    """Return the prefill buffers that a worker will choose. Their size includes the logits."""
    least = _least_card_memory(problem, device, first, end, chunk)
    if not _is_staged(problem, chunk):
        return PrefillLayout(np.array(chunk), np.array(0), least.buffer_bytes)
    sizes = chunk, kv_capacity(problem.context), problem.options.kv, problem.kv_resident
    other_bytes = least.buffer_bytes - buffer_bytes(problem.shape, *sizes)
    layout = prefill_layout(
        problem.shape,
        *sizes,
        room_bytes=room_bytes(device, least) - other_bytes,
        expert_bytes=least.expert_bytes,
        link_gbps=device.link_gbps,
    )
    return dataclasses.replace(layout, buffer_bytes=layout.buffer_bytes + other_bytes)


def _is_staged(problem: Problem, chunk: int) -> bool:
    """Return whether such chunks stream every uncached expert, or only those that they choose."""
    experts = max(layer.experts for layer in problem.shape.layers)
    return is_staged(problem.chunk_tokens(chunk), experts, problem.shape.top_k)


def _idle_share(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, layout: PrefillLayout
) -> Floats:
    """Return the further share of a stage's experts that a prefill's buffers evict by rounding.

    The buffers borrow the expert cache's memory, which is vacated a layer's worth at a time.
    """
    uses = _least_card_memory(problem, device, first, end, None)
    spare_bytes = np.maximum(room_bytes(device, uses) - uses.expert_bytes, 0)
    borrowed = np.maximum(layout.buffer_bytes - spare_bytes, 0)
    pool_bytes = max(1, staging_stack_bytes(problem.shape))
    return np.asarray(-borrowed % pool_bytes / np.maximum(uses.expert_bytes, 1))


def _stacked_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    """Return the size of the experts that a chunk runs: all but those of the model's last layer."""
    last = problem.layer_count - 1
    return expert_bytes(problem, np.minimum(first, last), np.minimum(end, last))


@memoised
def _workspace_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    """Return decode's scratch memory on a real card with the layers from `first` up to `end`."""
    options = problem.options
    sizes = problem.slots, options.spec, problem.context
    return card_workspace_bytes(problem.shape, end - first, *sizes, options.kv)


@memoised
def worker_memory(
    problem: Problem, first: Ints, end: Ints, chunk: int | None, kv_resident: int = 0
) -> Uses[Floats]:
    """Return a stage's memory as a worker counts it, with every expert resident.

    A `chunk` of None counts the buffers for decode alone.
    """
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
