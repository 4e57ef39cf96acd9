"""The expert cache has pools on the card, and one table of what they hold."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from more_itertools import flatten

from worker_svc.backends.ggml.experts import policy, ram_policy
from worker_svc.backends.ggml.experts.arena import ArenaPlan, ExpertBudget, plan_loans
from worker_svc.backends.ggml.experts.policy import ABSENT, PoolPlan, Popularity, Rates
from worker_svc.backends.ggml.experts.ram import ExpertIds
from worker_svc.backends.ggml.experts.source import ExpertSource, Stack
from worker_svc.backends.ggml.tensor import Region
from worker_svc.backends.ggml.uploader import Upload

Pool = policy.Pool[Stack]

_SWAPPING_S_PER_STEP = 2e-3  # of the link's time
_MIN_SWAPS_PER_STEP = 2
_MAX_SWAPS_PER_STEP = 16
# Decode waits for experts that go back to RAM, so they get less of the link's time.
_WRITE_BACK_S_PER_STEP = 2e-4
_MIN_WRITE_BACKS_PER_STEP = 0.5


class ExpertCache:
    """The cache uploads the experts that its pools choose, and lends pools to prefills.

    `slot_of` is the table, as [layers, experts], with ABSENT for an expert that is not on the card.

    `resident_layers` have every expert in the slot of its own id, so their graphs need no table.

    Where RAM has room for all that the card lacks, the card drops no expert that RAM lacks.
    """

    def __init__(self, source: ExpertSource, budget: ExpertBudget, counts: Sequence[float]) -> None:
        """Allocate empty pools on the card, for the experts that `source` has in RAM or on disk.

        `counts` say how often each expert was used in earlier runs.
        """
        self._source = source
        self._ram = source.ram
        self._ram_bytes = budget.ram_bytes
        self._keeps_sole_copies = False
        self._reviewed_ram_version: int | None = None  # for which the pools chose landing slots
        shape = len(source.layers), source.layers[0].count
        self.popularity = Popularity(*shape, budget.shape.top_k, counts)
        self.slot_of = np.full(shape, ABSENT, np.int32)
        self.resident_layers = frozenset[int]()
        self._uploads = deque[tuple[list[Pool], Upload]]()
        self._lent: set[Region] = set()

        self.tile_tokens, loan_sizes = plan_loans(source, budget)
        plans, arena = self._plan(budget, loan_sizes)
        self.loans, parts = arena.allocate()
        regions = iter(parts)
        self._pools: list[Pool] = []
        for plan in plans:
            host = source.layers[plan.layers[0]]
            stack = Stack(host, plan.slots, [next(regions) for _ in host.parts])
            self._pools.append(Pool(plan, stack, self.slot_of, self.popularity))
        self.pool_of = {layer: pool for pool in self._pools for layer in pool.plan.layers}

    @property
    def is_lending(self) -> bool:
        """Return whether a prefill's buffers have taken the memory of any pool."""
        return any(pool.is_lent for pool in self._pools)

    @property
    def avoids_disk(self) -> bool:
        """Return whether RAM has every expert that a step could miss, whatever it fetches."""
        ram = self._ram
        if ram.is_whole:
            return True
        if not self._keeps_sole_copies or ram.version != self._reviewed_ram_version:
            return False
        return not ((self.slot_of == ABSENT) & (ram.slot_of == ABSENT)).any()

    def fill(self) -> None:
        """Load the hottest experts onto the card, and then fill RAM.

        Call this once, after making every stack that shares the pools' memory, since making a stack
        writes to that memory.
        """
        source = self._source
        sizes = [x.plan.slots * source.layers[x.plan.layers[0]].expert_bytes for x in self._pools]
        advance = source.progress.of("loading experts onto the card", sum(sizes))
        for pool, nbytes in zip(self._pools, sizes, strict=True):
            source.uploader.load(source.copies(pool.stack, pool.fill()), source.disk)
            pool.publish()
            advance(nbytes)
        lendable = (x for x in self._pools if any(map(self.loans.overlaps, x.stack.regions)))
        plan = ram_policy.plan_ram(
            self.popularity.rates(),
            [stored.expert_bytes for stored in source.layers],
            self._ram_bytes,
            on_card=self.slot_of != ABSENT,
            lendable_layers=[layer for pool in lendable for layer in pool.plan.layers],
            top_k=self.popularity.top_k,
        )
        self._ram.fill(plan, source.progress)
        self._keeps_sole_copies = plan.complements_card and not plan.is_ample
        self._review(self._pools, max_swaps=0)
        self._reviewed_ram_version = self._ram.version
        self._find_resident_layers()

    def bring_to_ram(self, layer: int, experts: ExpertIds) -> bool:
        """Bring these distinct experts to RAM, or return False if they do not all fit at once."""
        return self._ram.bring(layer, experts, self._worth_in_ram)

    def through_ram(self, layer: int, experts: ExpertIds) -> Iterator[ExpertIds]:
        """Yield these distinct experts in groups, each of which is in RAM until the next."""
        return self._ram.in_turns(layer, experts, self._worth_in_ram)

    def lend(self, region: Region) -> None:
        """Empty the pools that overlap this region, which a prefill is about to use."""
        for pool in self._pools if region not in self._lent else ():
            if not pool.is_lent and any(map(region.overlaps, pool.stack.regions)):
                self._source.card.synchronize()
                self.stop_uploads()
                pool.lend()
                self.resident_layers -= set(pool.plan.layers)
        self._lent.add(region)

    def reclaim(self) -> None:
        """Take back the lent pools, zeroed, since kernels read past a slot into the next."""
        self._lent.clear()
        for pool in self._pools:
            if pool.is_lent:
                for part in pool.stack.raw:
                    self._source.card.zero(part)
                pool.is_lent = False
                self._review([pool], max_swaps=0)

    def adapt(self, steps: int, link_gbps: float) -> None:
        """Start to swap cold experts for hotter ones, as many as the link affords in `steps` steps.

        No graph may be running.
        """
        self._find_resident_layers()
        experts_per_s = 1e9 * link_gbps / self._source.layers[0].expert_bytes
        if self._keeps_sole_copies:
            write_backs = max(_WRITE_BACK_S_PER_STEP * experts_per_s, _MIN_WRITE_BACKS_PER_STEP)
            self._write_back(int(steps * min(write_backs, _MAX_SWAPS_PER_STEP)))
        affordable = _SWAPPING_S_PER_STEP * experts_per_s
        swaps = steps * min(max(affordable, _MIN_SWAPS_PER_STEP), _MAX_SWAPS_PER_STEP)
        if pools := [pool for pool in self._pools if not (pool.is_lent or pool.is_complete)]:
            self._review(pools, max(1, int(swaps / len(self._pools))))
        self._reviewed_ram_version = self._ram.version

    def admit(self) -> None:
        """Enter finished uploads in the cache's table, and start more for any empty slots.

        No graph may be running.
        """
        self._ram.admit()
        while self._uploads and self._uploads[0][1].is_done():
            pools, upload = self._uploads.popleft()
            upload.finish()
            for pool in pools:
                pool.publish()
            self._review([pool for pool in pools if pool.empty_slots], max_swaps=0)
            self._find_resident_layers()

    def stop_uploads(self) -> None:
        """Abandon the background uploads, to free the link. Their slots stay empty."""
        while self._uploads:
            pools, upload = self._uploads.pop()
            upload.abandon()
            for pool in pools:
                pool.cancel_arrivals()

    def _review(self, pools: Sequence[Pool], max_swaps: int) -> None:
        """Start one upload of the experts that these pools choose.

        A pool with empty slots fills some, whatever `max_swaps` is. A full one replaces up to that
        many cold experts with hotter ones.
        """
        chosen = {pool: pool.review(max_swaps, self._sole_copies(pool)) for pool in pools}
        chosen = {pool: arrivals for pool, arrivals in chosen.items() if arrivals}
        if not chosen:
            return
        copies = (self._source.copies(pool.stack, arrivals) for pool, arrivals in chosen.items())
        experts = self.slot_of.shape[1]
        numbers = [layer * experts + expert for layer, expert, _ in flatten(chosen.values())]
        upload = self._source.upload(flatten(copies), np.array(numbers))
        self._uploads.append((list(chosen), upload))

    def _sole_copies(self, pool: Pool) -> list[int]:
        """Return the pool's slots that it must keep, because RAM lacks their experts."""
        if not self._keeps_sole_copies:
            return []
        layers = list(pool.plan.layers)
        slots = self.slot_of[layers][self._ram.slot_of[layers] == ABSENT]
        return list(slots[slots != ABSENT].tolist())

    def _write_back(self, count: int) -> None:
        """Replace up to `count` of RAM's copies of hot, cached experts with experts that RAM lacks.

        The card may drop only what RAM holds, so this lets it drop its cold experts.
        """
        source = self._source
        masks = self.slot_of != ABSENT, self._ram.slot_of != ABSENT
        popularity = self.popularity
        chosen = ram_policy.exchanges(popularity.rates(), *masks, popularity.one_visit, count)
        for layer, duplicate, expert in chosen:
            if (slot := int(self.slot_of[layer, expert])) == ABSENT:
                write = partial(source.read_to_ram, layer, expert)
            else:
                write = partial(source.download, self.pool_of[layer].stack, slot, layer)
            self._ram.replace(layer, duplicate, expert, write)
        source.card.synchronize()

    def _worth_in_ram(self, layer: int) -> Rates:
        """Return a score for each of the layer's experts. RAM replaces the lowest first."""
        rates = self.popularity.rates()[layer]
        return ram_policy.worth_in_ram(rates, self.slot_of[layer] != ABSENT, self.popularity.top_k)

    def _find_resident_layers(self) -> None:
        """Note which layers have all of their experts on the card.

        This does nothing while an upload is left, since each new set of layers costs new graphs.
        """
        if not self._uploads:
            self.resident_layers = frozenset(x.plan.layers[0] for x in self._pools if x.is_complete)

    def _plan(self, budget: ExpertBudget, loans: list[int]) -> tuple[list[PoolPlan], ArenaPlan]:
        """Return the largest pools that fit the budget, and their layout in the card's buffers.

        `loans` are the sizes of a prefill's buffers, which share that memory with the pools.
        """
        card = self._source.card
        layers = self._source.layers
        rates = self.popularity.rates()
        formats = []
        for host in layers:
            max_slots = host.count
            while not card.takes_tensor(max(host.footprints(max_slots))):
                max_slots //= 2
            formats.append(policy.ExpertFormat(host.format, host.expert_bytes, max_slots))
        cache_bytes = min(budget.cache_bytes, budget.room_bytes)
        while True:
            plans = policy.plan_pools(rates, formats, budget.shape.top_k, cache_bytes)
            sizes = [size for x in plans for size in layers[x.layers[0]].footprints(x.slots)]
            pool_bytes = sum(x.slots * formats[x.layers[0]].nbytes for x in plans)
            arena = ArenaPlan(card, loans, sizes, budget.room_bytes - pool_bytes)
            # Loans in several buffers, as on Vulkan, can leave gaps. Guards are the runtime's.
            guard_bytes = sum(sizes) - pool_bytes
            excess = sum(arena.buffer_sizes) - guard_bytes - max(budget.room_bytes, sum(loans))
            if excess <= 0:
                return plans, arena
            cache_bytes = pool_bytes - excess
