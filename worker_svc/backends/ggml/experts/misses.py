"""At a layer's graph break, the host looks up the chosen experts and shares out the misses.

The card's work is only queued, so its copies and products overlap the CPU's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from evener.planning import memory
from worker_svc.backends.ggml.device import Copy
from worker_svc.backends.ggml.experts.cache import ExpertCache, Pool
from worker_svc.backends.ggml.experts.policy import ABSENT, LinkShare
from worker_svc.backends.ggml.experts.ram import ExpertIds
from worker_svc.backends.ggml.experts.routing import Ids
from worker_svc.backends.ggml.experts.runners import Operands, Runners
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.experts.stored import StoredExperts
from worker_svc.backends.ggml.tensor import Region
from worker_svc.backends.ggml.uploader import AnyCopy


@dataclass
class MissHandler:
    """This class runs a layer's chosen experts from the cache, over the link or on the CPU."""

    source: ExpertSource
    cache: ExpertCache
    share: LinkShare
    runners: Runners

    def __post_init__(self) -> None:
        """Allocate the buffer on the card through which a prefill's misses pass."""
        layers = self.source.layers
        slots = [min(max(memory.FETCH_BUFFER_BYTES // x.expert_bytes, 1), x.count) for x in layers]
        nbytes = max(map(sum, map(StoredExperts.footprints, layers, slots)))
        buffer = Region(self.source.card.allocate(nbytes), 0, nbytes)
        self._fetch_stacks = self.source.stacks_in(buffer, slots)

    def serve_decode(self, layer: int, ids: Ids) -> int:
        """Run a decode layer's chosen experts, `ids`, and return how many of them missed.

        The link's share of the misses is fetched into the cache, and the CPU computes the rest.
        This happens in every layer of every token, so with no miss it is a lookup and a launch.
        """
        pool = self.cache.pool_of.get(layer)
        if not pool or pool.is_lent:
            self.serve_in_batches(layer, ids, self.runners.operands)
            return len(ids)
        slot_of = self.cache.slot_of[layer]
        slots: list[int] = slot_of.take(ids).tolist()
        on_cpu = []
        if misses := slots.count(ABSENT):
            pairs = zip(ids.tolist(), slots, strict=True)
            missed = list(dict.fromkeys(expert for expert, slot in pairs if slot == ABSENT))
            if not (self.source.ram.is_whole or self.cache.bring_to_ram(layer, np.array(missed))):
                self.serve_in_batches(layer, ids, self.runners.operands)
                return misses
            self._fetch_into_pool(pool, layer, missed, slots)
            slots = slot_of.take(ids).tolist()
            on_cpu = [choice for choice, slot in enumerate(slots) if slot == ABSENT]
        for choice in on_cpu:  # the card computes these too, with any expert, to be overwritten
            taken = slots[choice - choice % self.runners.top_k :][: self.runners.top_k]
            slots[choice] = next(x for x in pool.quiet_slots if x not in taken)
        self.runners.run_all_on_card(pool.stack, slots)
        self._run_on_cpu(layer, ids, on_cpu)
        return misses

    def serve_in_batches(self, layer: int, ids: Ids, operands: Operands) -> None:
        """Run the cached experts among `ids`, and then the misses in batches, uncached.

        The CPU shares the misses only in a short step, whose operands have a copy on the host.
        """
        host = self.source.layers[layer]
        slot_of = self.cache.slot_of[layer]
        if pool := self.cache.pool_of.get(layer):
            self.runners.run_some_on_card(pool.stack, operands, slot_of[ids])
        counts = np.bincount(ids, minlength=host.count) * (slot_of == ABSENT)
        busiest = (-counts).argsort(kind="stable")[: np.count_nonzero(counts)]
        for experts in self.cache.through_ram(layer, busiest):
            self._serve_from_ram(layer, ids, operands, experts)

    def _serve_from_ram(self, layer: int, ids: Ids, operands: Operands, busiest: ExpertIds) -> None:
        """Run the missed experts in `busiest`, which are in RAM and sorted by their tokens.

        The first of them cross the link, and in a short step the CPU computes the others.
        """
        is_short = operands is self.runners.operands
        fetches = self.share.fetches(len(busiest)) if is_short else len(busiest)

        fetched = np.sort(busiest[:fetches])
        stack = self._fetch_stacks[layer]
        for start in range(0, fetches, stack.slots):
            experts = fetched[start : start + stack.slots]
            self._fetch(self.source.copies_with_guard(stack, layer, experts.tolist()))
            batch_slot_of = np.full(self.source.layers[layer].count, ABSENT, np.int32)
            batch_slot_of[experts] = np.arange(len(experts))
            self.runners.run_some_on_card(stack, operands, batch_slot_of[ids])
        self._run_on_cpu(layer, ids, np.flatnonzero(np.isin(ids, busiest[fetches:])).tolist())

    def _fetch_into_pool(self, pool: Pool, layer: int, missed: list[int], taken: list[int]) -> None:
        """Upload the link's share of the `missed` experts to `pool`, a part of the cache.

        They go to slots that are not `taken` by the step's other experts, and are added to those.
        """
        arrivals = []
        for expert in missed[: self.share.fetches(len(missed))]:
            if (slot := pool.landing_slot(layer, expert, taken)) != ABSENT:
                pool.land(layer, expert, slot)
                taken.append(slot)
                arrivals.append((layer, expert, slot))
        if arrivals:
            self._fetch(self.source.copies(pool.stack, arrivals))

    def _fetch(self, copies: Iterable[AnyCopy]) -> None:
        """Queue copies on the compute stream, where the card waits for them."""
        card = self.source.card
        from_ram = cast("Iterable[Copy]", copies)  # a miss is brought there first
        if self.source.ram.is_pinned:
            nbytes = card.start_writes(from_ram)
        else:
            nbytes = 0
            for copy in from_ram:
                card.write_unpinned(*copy)
                nbytes += copy.nbytes
        self.source.meter.add_fetch(nbytes, self.share.link_gbps)

    def _run_on_cpu(self, layer: int, ids: Ids, choices: list[int]) -> None:
        """Compute the experts at these indices of `ids` on the CPU, and note the CPU's rate."""
        if choices:
            host = self.source.layers[layer]
            ram = self.source.ram
            seconds = self.runners.run_on_cpu(ram.stacks[layer], ram.slot_of[layer][ids], choices)
            self.share.cpu.add(len({ids[x] for x in choices}) * host.expert_bytes, seconds)
            self.source.meter.add(cpu_experts_ms=1e3 * seconds)
