"""llama.cpp keeps a layer's experts all on the card, or all on the host (`-ot`).

In prefill, the host's experts that a chunk chose are streamed through the first card, whichever
stage they belong to. In decode its CPU computes them, unless `--moe-cache-mib` gives them a cache
on their own card, whose misses then all cross that card's link.
"""

import dataclasses
import math

import numpy as np

from evener.planning.memory import Floats, Ints, Uses, logit_bytes_per_token
from planner_svc.cost.engines.base import EngineRules, ExpertTraffic, expert_bytes
from planner_svc.cost.interface import PrefillMode, Problem, duration_ms
from planner_svc.hardware.resolve import ResolvedDevice, room_on_cards
from planner_svc.hardware.speeds import Speeds

_BREAK_MS = 0.04  # its scheduler's switch to the CPU and back
_MASK_BYTES_PER_CELL = 2


class LlamaCppRules(EngineRules):
    chunk_sizes = (512, 1024, 2048, 4096)
    supports_moe_cache = True

    def speeds(self, problem: Problem, device: ResolvedDevice) -> Speeds:
        """Return the device's speeds with llama.cpp's fixed costs in place of Evener's.

        Its only one is `break_ms`, for each layer that stops to run its experts on the CPU.
        """
        return dataclasses.replace(device.speeds, step_ms=0, break_ms=_BREAK_MS, prefill_layer_ms=0)

    def memory(self, problem: Problem, first: Ints, end: Ints, chunk: int | None) -> Uses[Floats]:
        """Adjust for llama.cpp's embedding on the host, its compute buffer and its MoE cache."""
        uses = super().memory(problem, first, end, chunk)
        # The embedding stays on the host, unless this stage also uses it as a tied head.
        is_head_too = (end == problem.layer_count) & problem.shape.tied_head
        on_host = np.where((first == 0) & ~is_head_too, problem.shape.embedding_bytes, 0)
        # The cache is shared out as the layers are.
        cache = np.floor(_cache_bytes(problem) * (end - first) / problem.layer_count)
        compute = _compute_buffer_bytes(problem, first, end, chunk or 1, uses.buffer_bytes)
        return dataclasses.replace(
            uses, dense_bytes=uses.dense_bytes - on_host, buffer_bytes=compute + cache
        )

    def resident_expert_bytes(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        wanted: Uses[Floats],
        room: Floats,
    ) -> Floats:
        """Return the size of the experts of as many of the stage's last layers as fit."""
        least = self.card_memory(problem, device, first, end, problem.chunks[0])
        most = self.card_memory(problem, device, first, end, problem.chunks[-1])
        # Once some experts must be streamed, the largest chunk is worth its room.
        may_all_fit = sum(problem.layer_bytes) <= room_on_cards(problem.devices)
        all_fit = may_all_fit & (room - least.buffer_bytes >= least.expert_bytes)
        budget = np.where(all_fit, least.expert_bytes, room - most.buffer_bytes)
        per_layer = (x.experts * x.expert_bytes for x in problem.shape.layers)
        before: Floats = np.cumsum([0.0, *per_layer])
        start = np.clip(np.searchsorted(before, before[end] - budget), first, end)
        return before[end] - before[start]

    def host_expert_layers(
        self, problem: Problem, layers: range, resident_bytes: int
    ) -> tuple[int, ...]:
        """Return those of a stage's `layers` whose experts stay on the host.

        The card has `resident_bytes` for experts, and fills them from the last layer back.
        """
        on_host = []
        for index in reversed(layers):
            layer = problem.shape.layers[index]
            resident_bytes -= layer.experts * layer.expert_bytes
            if resident_bytes < 0 and layer.experts:
                on_host.append(index)
        return tuple(reversed(on_host))

    def prefill_modes(self, problem: Problem) -> list[PrefillMode]:
        """Add the modes in which stages take turns, as they do once any experts are on the host.

        Those experts all cross the first card's link. The search has yet to choose that card, so
        each chunk size gets a mode for each link speed.
        """
        speeds = sorted({device.link_gbps for device in problem.devices} - {math.inf})
        serial = [
            PrefillMode(
                chunk, sum_weight=problem.chunk_count(chunk), max_weight=0, stream_gbps=gbps
            )
            for chunk in problem.chunks
            for gbps in speeds
        ]
        return super().prefill_modes(problem) + serial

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
        """Price the copies of the host's experts that a chunk chose, over the first card's link."""
        # The first card copies what its own cache holds from there.
        streamed = touched_bytes * (uncached - np.where(first > 0, 0, _in_cache(problem, uncached)))
        if mode.stream_gbps < math.inf:
            # The first card's link must be as fast as this mode assumes.
            can_run = (first > 0) | (device.link_gbps >= mode.stream_gbps)
        else:
            # Stages overlap only if nothing has to cross a link.
            can_run = (streamed == 0) | (device.link_gbps == math.inf)
        link_ms = np.where(can_run, duration_ms(streamed, mode.stream_gbps), np.inf)
        return ExpertTraffic(streamed, link_ms, exposed_share=1.0)

    def broken_share(self, cached_share: Floats) -> Floats:
        """Return the share of layers that stop for the host, which are those with experts there."""
        return 1 - cached_share

    def hit_rate(self, problem: Problem, cached_share: Floats) -> Floats:
        """Count the layers whose experts are on the card as hits, and the MoE cache's hits too."""
        on_host = 1 - cached_share
        of_those = _in_cache(problem, on_host) / np.maximum(on_host, 1e-9)
        return cached_share + on_host * super().hit_rate(problem, of_those)

    def pcie_frac(self, problem: Problem, device: ResolvedDevice) -> float:
        """Return 1 with the MoE cache, which fetches every miss, and 0 where the CPU takes them."""
        return 1.0 if problem.options.moe_cache_mib else 0.0


def _compute_buffer_bytes(
    problem: Problem, first: Ints, end: Ints, chunk: int, activation_bytes: Floats
) -> Floats:
    """Return the size of the one buffer that serves a layer's work and then the logits."""
    layers = problem.shape.layers
    cells = problem.slots * problem.context
    in_a_layer = activation_bytes + _MASK_BYTES_PER_CELL * chunk * cells
    if problem.options.kv != "f16":  # attention converts a layer's cache
        in_a_layer = in_a_layer + 2 * cells * max(x.kv_width for x in layers)
    streamed_layer = max(x.experts * x.expert_bytes for x in layers)
    in_a_layer = in_a_layer + np.where(first > 0, 0, streamed_layer)
    # llama-bench and older servers reserve logits for every token of a chunk.
    logits = np.where(end == problem.layer_count, chunk * logit_bytes_per_token(problem.shape), 0)
    return np.maximum(in_a_layer, logits)


def _cache_bytes(problem: Problem) -> int:
    return (problem.options.moe_cache_mib or 0) * 2**20


def _in_cache(problem: Problem, host_share: Floats) -> Floats:
    """Return the share of a stage's experts in the MoE cache, given the share on the host."""
    every = expert_bytes(problem, np.array(0), np.array(problem.layer_count))
    return np.minimum(host_share, _cache_bytes(problem) / max(float(every), 1))
