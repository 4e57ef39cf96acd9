"""The Strata engine: an expert cache, a draft (MTP) layer, and KV that may stay on the host.

Strata's own way of choosing a split is a cost model, in `reference`, and applies to any engine.
"""

import dataclasses

import numpy as np

from evener.errors import InputError
from evener.planning.memory import KV_BYTES_PER_ELEMENT, Floats, Ints, Uses
from evener.planning.plan import Plan, PlanOptions, strata_slots
from planner_svc.cost.engines.base import EngineRules
from planner_svc.cost.interface import Problem
from planner_svc.hardware.resolve import ResolvedDevice

_BUFFER_FACTOR = 1.25  # its chunk buffers, over those of the shared accounting
_MIN_KV_RESIDENT = 20_480


class StrataRules(EngineRules):
    chunk_sizes = (512, 1024, 2048, 4096, 6144, 8192)
    kv_bytes_per_element = KV_BYTES_PER_ELEMENT | {"int8": 1 + 2 / 64}  # an f16 scale for 64
    supports_kv_resident = True

    def check(self, options: PlanOptions) -> None:
        super().check(options)
        if options.kv == "f32":
            raise InputError("Strata has no f32 KV cache. Use --kv f16 or int8.")

    def warnings(self, problem: Problem, plan: Plan) -> list[str]:
        found = []
        if (problem.options.kv_resident or _MIN_KV_RESIDENT) < _MIN_KV_RESIDENT:
            found.append(f"Strata wants a --kv-resident of at least {_MIN_KV_RESIDENT:,}.")
        if (slots := strata_slots(problem.slots, len(plan.stages))) < problem.slots:
            found.append(
                f"On plan 1 Strata runs {slots} slots, not {problem.slots}: equal groups of up to "
                "8, and at most one group for each card."
            )
        return found

    def card_memory(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int | None
    ) -> Uses[Floats]:
        uses = super().card_memory(problem, device, first, end, chunk)
        draft_bytes = np.where(end == problem.layer_count, problem.shape.draft_bytes, 0)
        # Under --kv-resident the indexer's keys still stay on the card, for the whole context.
        resident_tokens = min(problem.options.kv_resident or problem.context, problem.context)
        host_tokens = problem.slots * (problem.context - resident_tokens)
        return dataclasses.replace(
            uses,
            dense_bytes=uses.dense_bytes + draft_bytes,
            kv_bytes=uses.kv_bytes - host_tokens * self.kv_row_bytes(problem, first, end),
            buffer_bytes=np.ceil(uses.buffer_bytes * _BUFFER_FACTOR),
        )

    def prefill_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        # The draft layer's part of a prefill is batched on one card, but not on a split.
        return np.where(first > 0, self.decode_work_factor(problem, first, end), 1)

    def decode_work_factor(self, problem: Problem, first: Ints, end: Ints) -> Floats | float:
        """The last stage also runs the draft layer."""
        if not problem.shape.draft_bytes:
            return 1.0
        extra_layers = np.where(end == problem.layer_count, problem.fit.draft_layers, 0)
        return np.asarray(1 + extra_layers / (end - first))
