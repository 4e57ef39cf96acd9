"""An engine may override these rules.

The defaults describe an engine with an expert cache. Each card fills its spare memory with the
hottest experts of its own layers, and streams the others over its own link.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError
from evener.planning.memory import (
    KV_BYTES_PER_ELEMENT,
    Floats,
    Ints,
    Uses,
    compressed_bytes_per_token,
    hand_off_bytes_per_token,
    host_kv_bytes_per_token,
    layer_sum,
    logit_bytes_per_token,
)
from evener.planning.misses import balanced_pcie_frac
from evener.planning.model_shape import LayerShape, ModelShape
from evener.planning.plan import MAX_TOKENS, Plan, PlanOptions
from evener.planning.work import routed_share
from planner_svc.constants import EXPOSED_SHARE
from planner_svc.cost.interface import PrefillMode, Problem, duration_ms, memoised
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.hardware.speeds import Speeds


@dataclasses.dataclass(frozen=True)
class ExpertTraffic:
    """Copying a chunk's uncached experts costs a stage these bytes and this time."""

    host_bytes: Floats  # read from the host's memory
    ms: Floats  # which is infinite where the stage cannot run in the mode
    exposed_share: Floats | float  # of the shorter of that and compute, the part not hidden
    gathered_bytes: Floats | float = 0.0  # copied within the card


class EngineRules:
    chunk_sizes: tuple[int, ...]  # those worth trying, rising
    default_slots = 1
    loopback_gbps = math.inf  # of a hand-off between two stages' processes
    hand_off_ms = 0.05
    skips_last_experts = True  # in prefill, where only the last token needs the last layer's
    kv_bytes_per_element = KV_BYTES_PER_ELEMENT
    pools_kv = False  # whether its slots share one KV cache
    supports_spec = False
    supports_kv_resident = False
    supports_moe_cache = False
    has_tiers = False  # whether it chooses which experts stay in RAM, and reads the others itself
    uses_timings = False  # whether a profile's timings were measured on this engine

    def check(self, options: PlanOptions) -> None:
        """Refuse the options that this engine lacks."""
        if options.max_drafts and not self.supports_spec:
            raise InputError(f"--spec is Evener's. Leave it out to plan for {options.engine}.")
        if options.kv_tokens and not self.pools_kv:
            raise InputError(f"--kv-tokens is Evener's. Leave it out to plan for {options.engine}.")
        if options.kv_resident and not self.supports_kv_resident:
            raise InputError(f"{options.engine} has no --kv-resident. Leave it out.")
        if options.moe_cache_mib and not self.supports_moe_cache:
            raise InputError(
                "--moe-cache-mib is llama.cpp's. Add --engine llama.cpp, or leave it out."
            )

    def check_model(self, shape: ModelShape, options: PlanOptions) -> None:
        """Refuse the options that this engine lacks for this model."""

    def warnings(self, problem: Problem, plan: Plan) -> list[str]:
        """Return what a user should know before running this plan on this engine."""
        return []

    def speeds(self, problem: Problem, device: ResolvedDevice) -> Speeds:
        """Return the device's speeds on this engine's kernels."""
        return device.speeds

    def loopback_ms(self, problem: Problem, tokens: float) -> float:
        """Return the time that a step's activations take from one stage's process to the next."""
        return tokens * hand_off_bytes_per_token(problem.shape) / self.loopback_gbps / 1e6

    # Memory

    def keeps_copy_in_ram(self, problem: Problem) -> bool:
        """Say whether the experts that a card caches also stay in its host's RAM."""
        return False

    def slots(self, problem: Problem, first: Ints, end: Ints) -> Ints | int:
        """Return how many of the requested slots a stage holds."""
        return problem.slots

    def cached_tokens(self, problem: Problem, layer: LayerShape) -> int:
        """Return a slot's tokens on the card. A sliding window's cache has room for a chunk too."""
        return min(
            problem.context, layer.window + problem.chunks[-1] if layer.window else MAX_TOKENS
        )

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        """Return what a stage would take of a card if it held every expert."""
        uses = _memory(problem, first, end, self, chunk)
        return dataclasses.replace(uses, runtime_bytes=np.array(device.runtime_bytes))

    def memory(self, problem: Problem, first: Ints, end: Ints, chunk: int | None) -> Uses[Floats]:
        """Return the memory of the layers from `first` up to `end`, without a card's runtime.

        It includes every expert, and the buffers for `chunk`, or for decode if that is None.
        """
        shape = problem.shape
        slots = self.slots(problem, first, end)
        is_last = end == problem.layer_count
        # A tied head is the embedding, so a stage that is both first and last stores one copy.
        embedding = np.where((first == 0) & ~(is_last & shape.tied_head), shape.embedding_bytes, 0)
        dense = layer_sum((x.dense_bytes for x in shape.layers), first, end)
        size = self.kv_bytes_per_element[problem.options.kv]
        slot_bytes = (
            self.cached_tokens(problem, x) * round(x.kv_width * size)
            + problem.context * x.index_bytes_per_token
            + problem.context * compressed_bytes_per_token(x, problem.options.kv)
            + x.state_bytes
            for x in shape.layers
        )
        # The f32 activations of one token: eight of the residual's width, and each expert's.
        per_expert = 2 * shape.hidden + 3 * shape.feed_forward_width
        token_bytes = 4 * (8 * shape.hidden + max(shape.top_k, 1) * per_expert)
        logits = np.where(is_last, slots * logit_bytes_per_token(shape), 0.0)
        return Uses(
            runtime_bytes=np.array(0.0),
            dense_bytes=dense + embedding + np.where(is_last, shape.head_bytes, 0),
            expert_bytes=expert_bytes(problem, first, end),
            kv_bytes=slots * layer_sum(slot_bytes, first, end),
            buffer_bytes=np.maximum(chunk or 0, slots) * token_bytes + logits,
        )

    def with_optional_buffers(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        chunk: int | None,
        least: Uses[Floats],
    ) -> Uses[Floats]:
        """Return a stage's memory, given the `least` that it needs, with any optional buffers.

        A prefill takes those only where the card has room. By default an engine has none.
        """
        return least

    def in_flight_bytes(
        self, problem: Problem, first: Ints, end: Ints, chunk: int | None
    ) -> Floats:
        """Return the host RAM that chunks take between the stages, for each stage."""
        return np.zeros(())

    def host_runtime_bytes(self, card: ResolvedDevice) -> float:
        """Return the RAM that a card's stage takes whatever its model."""
        return 0.0

    def host_kv_bytes(self, problem: Problem, first: Ints, end: Ints) -> Floats:
        """Return what a card keeps of the KV cache in its host's RAM."""
        if not problem.kv_resident:
            return np.zeros(())
        options = problem.options
        token_bytes = host_kv_bytes_per_token(problem.shape, first, end, options.kv, options.spec)
        return problem.kv_tokens * token_bytes

    def resident_expert_bytes(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        wanted: Uses[Floats],
        room: Floats,
    ) -> Floats:
        """Return the bytes of experts that the card holds, out of all that are `wanted`.

        `room` is the card's memory for experts and buffers together.
        """
        return np.clip(np.floor(room - wanted.buffer_bytes), 0, wanted.expert_bytes)

    def host_expert_layers(
        self, problem: Problem, layers: range, resident_bytes: int
    ) -> tuple[int, ...]:
        """Return the layers whose experts stay on the host, if the engine places whole layers."""
        return ()

    # Prefill

    def prefill_modes(self, problem: Problem) -> list[PrefillMode]:
        """Return the ways to prefill the prompt, by default a pipeline for each chunk size."""
        # The first chunk passes every stage. After that, one comes out per slowest stage's time.
        return [
            PrefillMode(
                chunk,
                sum_weight=1,
                max_weight=problem.chunk_count(chunk) - 1,
                delay_ms=self.loopback_ms(problem, problem.chunk_tokens(chunk)),
            )
            for chunk in problem.chunks
        ]

    def takes_chunk(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        memory: Uses[Floats],
        chunk: int,
    ) -> NDArray[np.bool_] | bool:
        """Return whether the engine would use chunks of this size, where they fit."""
        return True

    def prefill_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """Return the factor by which a stage's work on a chunk exceeds that of its layers alone."""
        return 1.0

    def tile_tokens(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int
    ) -> Ints:
        """Return how many of a chunk's tokens pass through a layer in one graph."""
        return np.array(chunk)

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
        """Return what a chunk costs in experts' copies, given the share of them that is uncached.

        `touched_bytes` are of the experts that its tiles choose. An engine that prefetches cannot
        know which those are, and streams all that are uncached.
        """
        streamed = uncached * expert_bytes(problem, first, end)
        return ExpertTraffic(streamed, duration_ms(streamed, device.link_gbps), EXPOSED_SHARE)

    # Decode

    def decode_window(self, problem: Problem, slots: int) -> tuple[int, float]:
        """Return the tokens that a decode step of so many slots runs, and those that a slot gains.

        Both are larger in an engine that verifies draft tokens.
        """
        return slots, 1.0

    def broken_share(self, cached_share: Floats) -> Floats:
        """Return the share of a stage's MoE layers that stop for the host to read the routing."""
        return np.where(cached_share < 1, 1.0, 0.0)

    def decode_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """Return the factor by which a stage's decode step exceeds the work of its layers alone."""
        return 1.0

    def hit_rate(self, problem: Problem, cached_share: Floats) -> Floats:
        """Return the expert cache's hit rate, given the share of the experts that it holds."""
        if problem.hit_curve:
            shares = np.linspace(0, 1, len(problem.hit_curve))
            return np.interp(cached_share, shares, problem.hit_curve)
        return routed_share(problem.shape, cached_share)

    def miss_ms(
        self, problem: Problem, device: ResolvedDevice, missed_bytes: Floats, layer_misses: Floats
    ) -> Floats:
        """Return the time of a step's misses, of which a layer has `layer_misses` on average.

        The link fetches a share of them while the host's CPU computes the rest.
        """
        over_link = self.pcie_frac(problem, device)
        return np.maximum(
            duration_ms(missed_bytes * over_link, device.link_gbps),
            duration_ms(missed_bytes * (1 - over_link), self.cpu_miss_gbps(problem, device)),
        )

    def cpu_miss_gbps(self, problem: Problem, device: ResolvedDevice) -> float:
        """Return the rate at which the host's CPU gets through a card's missed experts."""
        return device.host.cpu_gbps

    def pcie_frac(self, problem: Problem, device: ResolvedDevice) -> float:
        """Return the share of decode misses sent over the link. The host's CPU has the rest."""
        if problem.options.pcie_frac is not None:
            return problem.options.pcie_frac
        return self.default_pcie_frac(device)

    def default_pcie_frac(self, device: ResolvedDevice) -> float:
        """Return the share of decode misses that the link takes without --pcie-frac."""
        return balanced_pcie_frac(device.link_gbps, device.host.cpu_gbps)


@memoised
def expert_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    """Return the size of all experts in the layers from `first` up to `end`."""
    return layer_sum((x.experts * x.expert_bytes for x in problem.shape.layers), first, end)


@memoised
def _memory(
    problem: Problem, first: Ints, end: Ints, engine: EngineRules, chunk: int | None
) -> Uses[Floats]:
    """Return the engine's memory for the layers from `first` up to `end`, and cache it."""
    return engine.memory(problem, first, end, chunk)


def room_bytes(device: ResolvedDevice, uses: Uses[Floats]) -> Floats:
    """Return what a card has left for experts and a chunk's buffers together."""
    return device.free_bytes - uses.runtime_bytes - uses.dense_bytes - uses.kv_bytes
