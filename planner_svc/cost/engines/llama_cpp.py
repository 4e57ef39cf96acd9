"""llama.cpp: no expert cache. A layer's experts are all on the card, or all on the host (`-ot`).

The host's experts are computed on its CPU in decode. In prefill they are streamed through the
first card, whichever stage they belong to.
"""

import dataclasses
import math

import numpy as np

from evener.planning.memory import Floats, Ints, Uses
from planner_svc.cost.engines.base import EngineRules
from planner_svc.cost.interface import PrefillMode, Problem, duration_ms
from planner_svc.hardware.resolve import ResolvedDevice, room_on_cards


class LlamaCppRules(EngineRules):
    chunk_sizes = (512, 1024, 2048, 4096)

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        uses = super().card_memory(problem, device, first, end, chunk)
        # The embedding stays on the host, unless this stage also uses it as a tied head.
        is_head_too = (end == problem.layer_count) & problem.shape.tied_head
        on_host = np.where((first == 0) & ~is_head_too, problem.shape.embedding_bytes, 0)
        return dataclasses.replace(uses, dense_bytes=uses.dense_bytes - on_host)

    def resident_expert_bytes(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        wanted: Uses[Floats],
        room: Floats,
    ) -> Floats:
        """The experts of as many of the stage's last layers as fit."""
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
        on_host = []
        for index in reversed(layers):
            layer = problem.shape.layers[index]
            resident_bytes -= layer.experts * layer.expert_bytes
            if resident_bytes < 0 and layer.experts:
                on_host.append(index)
        return tuple(reversed(on_host))

    def prefill_modes(self, problem: Problem) -> list[PrefillMode]:
        """With any experts on the host, the stages do not overlap. Any card may be the first."""
        speeds = sorted({device.link_gbps for device in problem.devices} - {math.inf})
        serial = [
            PrefillMode(
                chunk, sum_weight=problem.chunk_count(chunk), max_weight=0, stream_gbps=gbps
            )
            for chunk in problem.chunks
            for gbps in speeds
        ]
        return super().prefill_modes(problem) + serial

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
        link_ms = duration_ms(streamed_bytes, mode.stream_gbps)
        if mode.stream_gbps < math.inf:
            # The first card's link must be as fast as this mode assumes.
            can_run = (first > 0) | (device.link_gbps >= mode.stream_gbps)
        else:
            # Stages overlap only if nothing has to cross a link.
            can_run = (streamed_bytes == 0) | (device.link_gbps == math.inf)
        return link_ms, np.where(can_run, compute_ms + link_ms, np.inf)

    def hit_rate(self, problem: Problem, cached_share: Floats) -> Floats:
        return cached_share

    def pcie_frac(self, problem: Problem, device: ResolvedDevice) -> float:
        return 0.0
