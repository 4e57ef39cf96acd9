"""The Strata engine has an expert cache, a draft (MTP) layer, and KV that may stay on the host.

Strata's own way of choosing a split is a cost model, in `reference`, and applies to any engine.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError
from evener.planning.memory import KV_BYTES_PER_ELEMENT, Floats, Ints, Uses
from evener.planning.misses import WIDE_LINK_GBPS
from evener.planning.model_shape import LayerShape
from evener.planning.plan import Plan, PlanOptions, strata_slots
from planner_svc.cost.engines.base import EngineRules, room_bytes
from planner_svc.cost.interface import Problem
from planner_svc.hardware.catalog import UNKNOWN_CARD
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.hardware.speeds import AMPERE_AND_LATER, Speeds

_BUFFER_FACTOR = 1.25  # its chunk buffers, over those of the shared accounting
_MIN_KV_RESIDENT = 20_480
# From Strata's documentation.
_RING_BYTES = 750_000_000  # 384 experts on their way to the card; fewer if room is short
_MAX_RECLAIMED_SHARE = 0.85  # of the expert cache, for a chunk size that it chooses itself
_WINDOW_ROWS = 4  # a token and three drafts
_TOKENS_PER_WINDOW = 2.8  # 2.4 to 3.2
_WIDE_LINK_PCIE_FRAC = 0.55  # in the versions whose speeds were published


class StrataRules(EngineRules):
    chunk_sizes = (512, 1024, 2048, 4096, 6144, 8192)
    kv_bytes_per_element = KV_BYTES_PER_ELEMENT | {"int8": 1 + 2 / 64}  # an f16 scale for 64
    skips_last_experts = False  # the draft layer reads every token's final state
    supports_kv_resident = True

    def check(self, options: PlanOptions) -> None:
        super().check(options)
        if options.kv == "f32":
            raise InputError("Strata has no f32 KV cache. Use --kv f16 or int8.")

    def warnings(self, problem: Problem, plan: Plan) -> list[str]:
        """Return the ways in which Strata would run this plan otherwise than it was priced."""
        found = []
        if (problem.options.kv_resident or _MIN_KV_RESIDENT) < _MIN_KV_RESIDENT:
            found.append(f"Strata wants a --kv-resident of at least {_MIN_KV_RESIDENT:,}.")
        if (slots := strata_slots(problem.slots, len(plan.stages))) < problem.slots:
            found.append(
                f"On plan 1 Strata runs {slots} slots, not {problem.slots}: equal groups of up to "
                "8, and at most one group for each card."
            )
        is_from_disk = any(stage.prompt_limit == "disk" for stage in plan.stages)
        if is_from_disk and self.keeps_copy_in_ram(problem):
            found.append(
                "A stated split is priced without Strata's --resident-experts, which keeps no copy "
                "of the cached experts in RAM. Leave out --layer-split to plan with it."
            )
        return found

    def speeds(self, problem: Problem, device: ResolvedDevice) -> Speeds:
        """Price Strata's kernels, which attend sparsely on any card and never wait for routing."""
        ggml = device.speeds
        factor = problem.fit.strata_prefill
        if ggml.architecture not in AMPERE_AND_LATER | {UNKNOWN_CARD.architecture}:
            factor *= problem.fit.strata_other_cards
        return dataclasses.replace(
            ggml,
            prompt_gflops=ggml.prompt_gflops * factor,
            attention_gflops=ggml.attention_gflops * factor,
            sparse_queries=1,
            step_ms=0,
            break_ms=0,
            prefill_layer_ms=0,
        )

    def keeps_copy_in_ram(self, problem: Problem) -> bool:
        """Return whether a card's cached experts also stay in RAM, as they do for a stated split.

        Any other plan is priced with Strata's --resident-experts, which keeps no such copy.
        """
        return problem.options.split is not None

    def slots(self, problem: Problem, first: Ints, end: Ints) -> Ints | int:
        """Return how many slots Strata runs, which depends on whether the model is split."""
        alone, split = (strata_slots(problem.slots, n) for n in (1, len(problem.devices)))
        return np.where(end - first == problem.layer_count, alone, split)

    def cached_tokens(self, problem: Problem, layer: LayerShape) -> int:
        """Return how many of a slot's tokens have their keys and values on the card in this layer.

        --kv-resident sets a limit, beyond which they stay in the host's RAM.
        """
        return min(
            super().cached_tokens(problem, layer), problem.options.kv_resident or problem.context
        )

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        """Add Strata's draft layer and larger chunk buffers to a stage's memory on a card.

        A prefill also takes a ring buffer for the experts on their way to the card, as far as there
        is room.
        """
        uses = super().card_memory(problem, device, first, end, chunk)
        draft_bytes = np.where(end == problem.layer_count, problem.shape.draft_bytes, 0)
        uses = dataclasses.replace(
            uses,
            dense_bytes=uses.dense_bytes + draft_bytes,
            buffer_bytes=np.ceil(uses.buffer_bytes * _BUFFER_FACTOR),
        )
        ring = np.clip(np.floor(room_bytes(device, uses) - uses.buffer_bytes), 0, _RING_BYTES)
        return dataclasses.replace(uses, buffer_bytes=uses.buffer_bytes + ring) if chunk else uses

    def takes_chunk(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        memory: Uses[Floats],
        chunk: int,
    ) -> NDArray[np.bool_] | bool:
        """Return whether the chunk's buffers leave enough of the expert cache for Strata."""
        if chunk == problem.chunks[0]:
            return True
        return memory.buffer_bytes <= _MAX_RECLAIMED_SHARE * room_bytes(device, memory)

    def prefill_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """Return the factor by which the draft layer and a split raise a stage's prefill work."""
        # The draft layer's part of a prefill is batched on one card, but not on a split.
        on_split = problem.fit.strata_split_work * _with_draft_layer(problem, first, end)
        return np.where(end - first < problem.layer_count, on_split, 1)

    def decode_window(self, problem: Problem, slots: int) -> tuple[int, float]:
        """Return the tokens that a decode step runs, and those that a slot gains from it.

        A slot that decodes alone also verifies the draft layer's tokens.
        """
        if slots == 1 and problem.shape.draft_bytes:
            return _WINDOW_ROWS, _TOKENS_PER_WINDOW
        return slots, 1.0

    def decode_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """Return the factor on a stage's decode time for Strata's draft layer and its kernels."""
        return _with_draft_layer(problem, first, end) / problem.fit.strata_decode

    def default_pcie_frac(self, device: ResolvedDevice) -> float:
        """Return Strata's share of misses for the link, which is smaller on a narrow link."""
        return _WIDE_LINK_PCIE_FRAC * min(1.0, device.link_gbps / WIDE_LINK_GBPS)


def _with_draft_layer(problem: Problem, first: Ints, end: Ints) -> Floats:
    """Return a stage's work over that of its layers alone. The last runs the draft layer too."""
    runs_it = (end == problem.layer_count) & (problem.shape.draft_bytes > 0)
    return np.asarray(1 + np.where(runs_it, problem.fit.draft_layers, 0) / (end - first))
