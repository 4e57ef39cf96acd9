"""The rules that an engine may override.

The defaults describe an engine with an expert cache. Each card fills its spare memory with the
hottest experts of its own layers, and streams the others over its own link.
"""

import math

import numpy as np

from evener.errors import InputError
from evener.planning.memory import (
    KV_BYTES_PER_ELEMENT,
    Floats,
    Ints,
    Uses,
    layer_sum,
    logit_bytes_per_token,
)
from evener.planning.misses import default_pcie_frac
from evener.planning.plan import Plan, PlanOptions
from planner_svc.cost.interface import PrefillMode, Problem, duration_ms
from planner_svc.hardware.resolve import ResolvedDevice


class EngineRules:
    chunk_sizes: tuple[int, ...]  # those worth trying, rising
    default_slots = 1
    loopback_gbps = math.inf  # of a hand-off between two stages' processes
    hand_off_ms = 0.05
    prefetch_bytes = 0  # of experts that it streams before their layer is routed
    kv_bytes_per_element = KV_BYTES_PER_ELEMENT
    supports_spec = False
    supports_kv_resident = False
    uses_timings = False  # whether a profile's timings were measured on this engine

    def check(self, options: PlanOptions) -> None:
        """Refuse the options that this engine lacks."""
        if options.spec and not self.supports_spec:
            raise InputError(f"--spec is Evener's. Leave it out to plan for {options.engine}.")
        if options.kv_resident and not self.supports_kv_resident:
            raise InputError("--kv-resident is Strata's. Add --engine strata, or leave it out.")

    def warnings(self, problem: Problem, plan: Plan) -> list[str]:
        return []

    # Memory

    def kv_row_bytes(self, problem: Problem, first: Ints, end: Ints) -> Floats:
        """One token's keys and values in these layers."""
        size = self.kv_bytes_per_element[problem.options.kv]
        return layer_sum((round(x.kv_width * size) for x in problem.shape.layers), first, end)

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        """What a stage would take of a card if it held every expert."""
        shape, slots = problem.shape, problem.slots
        is_last = end == problem.layer_count
        # A tied head is the embedding, so a stage that is both first and last stores one copy.
        embedding = shape.embedding_bytes * ((first == 0) & ~(is_last & shape.tied_head))
        dense = layer_sum((x.dense_bytes for x in shape.layers), first, end)
        others = (problem.context * x.index_bytes_per_token + x.state_bytes for x in shape.layers)
        slot_bytes = problem.context * self.kv_row_bytes(problem, first, end)
        # The f32 activations of one token: eight of the residual's width, and each expert's.
        per_expert = 2 * shape.hidden + 3 * shape.feed_forward_width
        token_bytes = 4 * (8 * shape.hidden + max(shape.top_k, 1) * per_expert)
        logits = np.where(is_last, slots * logit_bytes_per_token(shape), 0.0)
        return Uses(
            runtime_bytes=np.array(device.runtime_bytes),
            dense_bytes=dense + embedding + shape.head_bytes * is_last,
            expert_bytes=layer_sum((x.experts * x.expert_bytes for x in shape.layers), first, end),
            kv_bytes=slots * (slot_bytes + layer_sum(others, first, end)),
            buffer_bytes=max(chunk or 0, slots) * token_bytes + logits,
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
        """The experts that the card holds, given `room` for experts and chunk buffers together."""
        return np.clip(np.floor(room - wanted.buffer_bytes), 0, wanted.expert_bytes)

    def host_expert_layers(
        self, problem: Problem, layers: range, resident_bytes: int
    ) -> tuple[int, ...]:
        """The layers whose experts all stay on the host, if the engine places whole layers."""
        return ()

    # Prefill

    def prefill_modes(self, problem: Problem) -> list[PrefillMode]:
        # The first chunk passes every stage. After that, one comes out per slowest stage's time.
        return [
            PrefillMode(chunk, sum_weight=1, max_weight=problem.chunk_count(chunk) - 1)
            for chunk in problem.chunks
        ]

    def prefill_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """A stage's work on a chunk, over that of its layers alone."""
        return 1.0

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
        """The link's time for a chunk's uncached experts, and the time of link and compute both.

        The second is infinite where the stage cannot run in this mode.
        """
        link_ms = duration_ms(streamed_bytes, device.link_gbps) * device.correction.prefill_link
        exposed = self._exposed_share(problem, device, streamed_bytes / (end - first))
        return link_ms, np.maximum(compute_ms, link_ms) + exposed * np.minimum(compute_ms, link_ms)

    def _exposed_share(
        self, problem: Problem, device: ResolvedDevice, layer_bytes: Floats
    ) -> Floats | float:
        """The share of the shorter of compute and streaming that the longer does not hide.

        An engine that can prefetch a whole layer's misses hides all of it.
        """
        if device.correction.exposed_share is not None:
            return device.correction.exposed_share
        prefetched = np.minimum(self.prefetch_bytes / np.maximum(layer_bytes, 1), 1)
        return np.asarray(problem.fit.exposed_share * (1 - prefetched))

    # Decode

    def decode_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """A stage's work on a decode step, over that of its layers alone."""
        return 1.0

    def hit_rate(self, problem: Problem, cached_share: Floats) -> Floats:
        if problem.hit_curve:
            shares = np.linspace(0, 1, len(problem.hit_curve))
            return np.interp(cached_share, shares, problem.hit_curve)
        # An adaptive cache holds the hottest pairs. The cubic is close to Granite's measured curve.
        return 1 - (1 - cached_share) ** 3

    def pcie_frac(self, problem: Problem, device: ResolvedDevice) -> float:
        """The share of decode misses sent over the link. The host's CPU computes the rest."""
        stated = problem.options.pcie_frac
        return default_pcie_frac(device.link_gbps) if stated is None else stated
