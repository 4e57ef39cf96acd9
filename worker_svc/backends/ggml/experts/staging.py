"""A large prefill needs nearly every expert, so it streams whole layers to the card.

A staging stack holds a layer as [cached experts | missed experts]. The card gathers the first from
their pool while the link brings the second, so the layer's graph needs nothing from the host.
"""

import time
from functools import partial

import numpy as np
from numpy.typing import NDArray

from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts.cache import ExpertCache
from worker_svc.backends.ggml.experts.policy import ABSENT
from worker_svc.backends.ggml.experts.source import ExpertSource, Stack
from worker_svc.backends.ggml.graph import Graph
from worker_svc.backends.ggml.tensor import Region, ints
from worker_svc.backends.ggml.uploader import Upload


class StagingStack:
    """A staging stack holds all experts of `layer`. `table` has their slots, as [experts, 1]."""

    def __init__(self, source: ExpertSource, cache: ExpertCache, loan: Region) -> None:
        """Set up a buffer on the card for any one layer's experts, which come from `source`.

        `loan` is the buffer's memory, which the expert `cache` uses between prefills.
        """
        self._source = source
        self._cache = cache
        self._gatherer = Executor(source.card)
        self.upload: Upload | None = None
        self.loan = loan
        self.layer: int | None = None
        self.lease: Lease | None = None
        self.by_layer = source.stacks_in(loan, [host.count for host in source.layers])
        (self.table,) = source.card.allocate_tensors([ints(source.layers[0].count, 1)])

    def fill(self, layer: int) -> None:
        """Start to upload this layer's uncached experts, and to gather its cached ones beside them.

        No graph may still be reading the layer that the stack held before.
        """
        self.discard()
        self.layer = layer
        stack = self.by_layer[layer]
        slots = self._cache.slot_of[layer]
        hits = np.flatnonzero(slots != ABSENT)
        misses = np.flatnonzero(slots == ABSENT)
        copies = self._source.copies_with_guard(stack, layer, misses.tolist(), len(hits))
        self.upload = self._source.upload(copies, layer * len(slots) + misses)
        table = np.concatenate([hits, misses]).argsort().astype(np.int32)
        self._source.card.write(self.table, table)
        if len(hits):
            pool = self._cache.pool_of[layer].stack
            self._gatherer.run(partial(_gather, pool, stack, slots[hits]))

    def wait(self) -> float:
        """Wait for the layer's upload, and return by how many seconds it was early.

        The result is negative if the upload was late, and 0 if there was none.
        """
        if not (upload := self.upload):
            return 0.0
        needed_s = time.perf_counter()
        with self._source.meter.timing("link_wait_ms"):
            upload.finish()
        self.upload = None
        return needed_s - upload.ended_s

    def discard(self) -> None:
        """Abandon any upload, and forget which layer the stack holds."""
        if self.upload:
            self.upload.abandon()
        self.upload = None
        self.layer = None


class Lease:
    """A lease holds the staging stacks of one prefill, and takes more whenever some are free.

    Two let the link and the card overlap. A third lets the link run further ahead of uneven layers,
    but its memory evicts a layer's worth of experts, which must then cross too. So it is taken only
    if the card has waited for the link, and the link has idled for as long as those would take.
    Another prefill that finds no free stack gets the third.

    A stack keeps its layer after the lease, so with `wraps_around` the link goes on from the last
    of the staged `layers` to the first, for the next chunk.
    """

    def __init__(
        self,
        stacks: list[StagingStack],
        cache: ExpertCache,
        layers: range,
        wraps_around: bool,
        link_gbps: float,
    ) -> None:
        """Take staging buffers from `stacks` for a prefill that streams the experts of `layers`.

        With `wraps_around`, uploads run on into the next chunk's first layers. If another prefill
        holds all three buffers, this one takes the last from it.
        """
        self._all_stacks = stacks
        self._cache = cache
        self._layers = layers
        self._wraps_around = wraps_around
        self._link_gbps = link_gbps
        self._has_card_waited = False
        self._link_idle_s = 0.0
        self._upcoming: list[int] = []  # the layers that this lease last asked for ahead
        self._take_free_stacks()
        holders = {stack.lease for stack in stacks}
        if len(stacks) > 2 and len(holders) == 1 and self not in holders:
            stacks[-1].lease = self

    @property
    def stacks(self) -> list[StagingStack]:
        """Return the staging buffers that this prefill holds."""
        return [stack for stack in self._all_stacks if stack.lease is self]

    def reserve(self, layer: int) -> StagingStack | None:
        """Return the buffer on the card that is to hold all of this layer's experts, if any.

        A fully cached layer needs none. A buffer that already holds the layer is preferred. The
        expert cache vacates the buffers' memory.
        """
        self._take_free_stacks()
        if not self._cache.resident_layers.issuperset(self._layers):
            for stack in self.stacks:
                self._cache.lend(stack.loan)
        if layer in self._cache.resident_layers or layer not in self._layers:
            return None
        return min(self.stacks, key=lambda stack: stack.layer != layer, default=None)

    def enter(self, layer: int, own: StagingStack | None) -> None:
        """Wait for this layer's experts to reach their buffer, `own`, and upload later layers'.

        The later layers go to this prefill's other buffers. Call this just before the layer's graph
        is launched.
        """
        if own and own.layer != layer:
            own.fill(layer)
        others = [stack for stack in self.stacks if stack is not own]
        order = *self._layers[layer + 1 :], *(self._layers[:layer] if self._wraps_around else ())
        upcoming = [x for x in order if x not in self._cache.resident_layers][: len(others)]
        idle = [stack for stack in others if stack.layer not in upcoming]
        for wanted in upcoming:
            if all(stack.layer != wanted for stack in others):
                idle.pop().fill(wanted)
        early_s = own.wait() if own else 0.0
        if layer in self._upcoming:
            self._has_card_waited |= early_s < 0
            self._link_idle_s += max(early_s, 0)
        self._upcoming = upcoming

    def close(self) -> None:
        """Leave the staging stacks to other prefills."""
        for stack in self.stacks:
            stack.lease = None

    def _take_free_stacks(self) -> None:
        """Take free buffers, each for one layer's experts, so that uploads can run ahead.

        That is two, any that already hold a layer, and a third if it would save more than it costs.
        """
        for stack in self._all_stacks:
            refill_s = stack.loan.nbytes / self._link_gbps / 1e9
            would_pay = self._has_card_waited and self._link_idle_s > refill_s
            is_wanted = would_pay or len(self.stacks) < 2 or stack.layer is not None
            if is_wanted and not stack.lease:
                stack.lease = self


def _gather(pool: Stack, staging: Stack, slots: NDArray[np.int32], graph: Graph) -> None:
    """Record a copy of cached experts to the start of a prefill's buffer for a whole layer.

    `slots` are their indices in `pool`, the cache's stacked weights. They move as rows of int32.
    """
    for part, source, target in zip(pool.weights, pool.regions, staging.regions, strict=True):
        words = part.layout.nbytes // pool.slots // 4  # of one expert
        width = next(n for n in range(graph.device.max_int_row or words, 0, -1) if words % n == 0)
        per_slot = words // width
        rows = np.add.outer(slots * per_slot, np.arange(per_slot, dtype=np.int32))
        all_rows = source.tensor(ints(pool.slots * per_slot, width))
        gathered = graph.op("get_rows", all_rows, graph.given(rows.ravel()))
        graph.compute_into(gathered, target.tensor(gathered.layout))
