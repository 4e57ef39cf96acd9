"""The expert cache: its pools on the card, the one table of what they hold, and their lending."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from worker_svc.backends.ggml.device import set_now
from worker_svc.backends.ggml.experts import policy
from worker_svc.backends.ggml.experts.arena import ArenaPlan, ExpertBudget, plan_loans
from worker_svc.backends.ggml.experts.policy import ABSENT, PoolPlan, Popularity
from worker_svc.backends.ggml.experts.source import Source, Stack
from worker_svc.backends.ggml.tensor import Region
from worker_svc.backends.ggml.uploader import Upload

Pool = policy.Pool[Stack]

_SWAPPING_S_PER_STEP = 2e-3  # of the link's time
_MIN_SWAPS_PER_STEP = 2
_MAX_SWAPS_PER_STEP = 16


class ExpertCache:
    """`slot_of` is the table, as [layers, experts], with ABSENT for an expert that is not here.

    `resident_layers` have every expert in the slot of its own id, so their graphs need no table.
    """

    def __init__(self, source: Source, budget: ExpertBudget, counts: Sequence[float]) -> None:
        self._source = source
        shape = len(source.layers), source.layers[0].count
        self.popularity = Popularity(*shape, budget.shape.top_k, counts)
        self.slot_of = np.full(shape, ABSENT, np.int32)
        self.resident_layers = frozenset[int]()
        self._uploads = deque[tuple[Pool, Upload]]()
        self._lent: set[Region] = set()

        self.tile_tokens, loan_sizes = plan_loans(source, budget)
        plans, arena = self._plan(budget, loan_sizes)
        self.loans, parts = arena.allocate()
        regions = iter(parts)
        self._pools: list[Pool] = []
        for plan in plans:
            host = source.layers[plan.layers[0]]
            stack = Stack(host, plan.slots, [next(regions) for _ in host.weights])
            self._pools.append(Pool(plan, stack, self.slot_of, self.popularity))
        self.pool_of = {layer: pool for pool in self._pools for layer in pool.plan.layers}

    @property
    def is_lending(self) -> bool:
        return any(pool.is_lent for pool in self._pools)

    def fill(self) -> None:
        """Load the hottest experts. Call this once, after every stack on a loan has been made."""
        for pool in self._pools:
            for copy in self._source.copies(pool.stack, pool.fill()):
                set_now(copy)
            pool.publish()
            pool.review(max_swaps=0)
        self._find_resident_layers()

    def lend(self, region: Region) -> None:
        """Empty the pools that lie under this part of a loan."""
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
                self._review(pool, max_swaps=0)

    def adapt(self, steps: int, link_gbps: float) -> None:
        """Start the swaps that the link can afford in this many steps. No graph may be running."""
        self._find_resident_layers()
        affordable = _SWAPPING_S_PER_STEP * 1e9 * link_gbps / self._source.layers[0].expert_bytes
        swaps = steps * min(max(affordable, _MIN_SWAPS_PER_STEP), _MAX_SWAPS_PER_STEP)
        for pool in self._pools:
            if not (pool.is_lent or pool.is_complete):
                self._review(pool, max(1, int(swaps / len(self._pools))))

    def admit(self) -> None:
        """Publish the experts that have arrived, and go on filling. No graph may be running."""
        while self._uploads and self._uploads[0][1].is_done():
            pool, upload = self._uploads.popleft()
            upload.finish()
            pool.publish()
            if pool.empty_slots:
                self._review(pool, max_swaps=0)
            self._find_resident_layers()

    def stop_uploads(self) -> None:
        """Leave the link to others. The slots that were being written stay empty."""
        while self._uploads:
            pool, upload = self._uploads.pop()
            upload.abandon()
            pool.cancel_arrivals()

    def _review(self, pool: Pool, max_swaps: int) -> None:
        if arrivals := pool.review(max_swaps):
            copies = self._source.copies(pool.stack, arrivals)
            self._uploads.append((pool, self._source.upload(copies)))

    def _find_resident_layers(self) -> None:
        """This waits for the last upload, since each new set of layers costs decode new graphs."""
        if not self._uploads:
            self.resident_layers = frozenset(x.plan.layers[0] for x in self._pools if x.is_complete)

    def _plan(self, budget: ExpertBudget, loans: list[int]) -> tuple[list[PoolPlan], ArenaPlan]:
        """Return the largest pools that fit the room together with the loans."""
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
