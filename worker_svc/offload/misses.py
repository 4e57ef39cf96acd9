"""What the host does at a prefill's graph break: it gets each routed row its expert's output."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from evener.planning import memory
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.interface import Floats
from worker_svc.meter import Meter
from worker_svc.offload.cache import ExpertCache
from worker_svc.offload.host_experts import HostExperts
from worker_svc.offload.policy import ABSENT, LinkShare
from worker_svc.offload.ring import Load, Ring
from worker_svc.offload.uploader import Uploader, Urgency
from worker_svc.offload.waves import Indices, RowsByExpert, Wave, WaveRunner


class MissHandler:
    """`ids` is a layer's routing, flat: the expert of each row."""

    def __init__(
        self,
        device: GgmlDevice,
        uploader: Uploader,
        layers: Sequence[HostExperts],
        cache: ExpertCache,
        *,
        streamed_layers: int,
        share: LinkShare,
        meter: Meter,
    ) -> None:
        self._layers, self._cache, self._streamed_layers = layers, cache, streamed_layers
        self._share = share
        # Two rings, so that a prompt which overtakes a chunk leaves the chunk's prefetching alone.
        ring = partial(Ring, device, uploader, layers, meter=meter)
        self._prefetched = ring(
            nbytes=memory.PREFETCH_RING_BYTES,
            bays=memory.PREFETCH_RING_BAYS,
            urgency=Urgency.PREFETCH,
        )
        self._fetched = ring(
            nbytes=memory.MISS_RING_BYTES, bays=memory.MISS_RING_BAYS, urgency=Urgency.MISS
        )

    def prefetch(self) -> None:
        """Start streaming for a chunk that has not reached its first layer."""
        self._prefetched.want(self._loads_ahead(0))

    def stream(self, layer: int, ids: Indices, waves: WaveRunner) -> None:
        """For a chunk: all misses cross the link, which then goes on to the next layers'."""
        routing = RowsByExpert(ids, self._layers[layer].count)
        missed = set(self._missed(layer, routing))
        loads = [x for x in self._prefetched.loads_under_way(layer) if missed & set(x.experts)]
        rest = missed.difference(*(load.experts for load in loads))
        loads += self._prefetched.loads(layer, sorted(rest))
        hits, ahead = self._hits(layer, routing), self._loads_ahead(layer + 1)
        self._fetch_and_run(self._prefetched, loads, routing, waves, hits, ahead)

    def share(self, layer: int, ids: Indices, x: Floats, waves: WaveRunner) -> None:
        """For a short prompt: the link, the card and the host's CPU all work at once."""
        routing = RowsByExpert(ids, self._layers[layer].count)
        missed = self._missed(layer, routing)
        fetches = self._share.fetches(len(missed))
        loads = list(self._fetched.loads(layer, missed[:fetches]))
        if loads:
            self._fetched.want(loads)
        waves.run(self._hits(layer, routing))
        if computed := sorted(missed[fetches:]):
            for wave in routing.waves(self._layers[layer].stack, computed, computed):
                waves.run_on_host(wave, x)
        if loads:
            self._fetch_and_run(self._fetched, loads, routing, waves, [], [])

    def close(self) -> None:
        self._prefetched.close()
        self._fetched.close()

    def _fetch_and_run(
        self,
        ring: Ring,
        loads: list[Load],
        routing: RowsByExpert,
        waves: WaveRunner,
        hits: list[Wave],
        ahead: list[Load],
    ) -> None:
        """Cached experts are interleaved with fetched ones, so that compute overlaps the copies."""
        for turn, stack in enumerate(ring.stacks(loads, ahead)):
            experts = loads[turn].experts
            fetched = routing.waves(stack, experts, range(len(experts)))
            waves.run([*fetched, *hits[turn :: len(loads)]])
        if not loads:
            waves.run(hits)

    def _missed(self, layer: int, routing: RowsByExpert) -> list[int]:
        """The chosen experts that are not cached, busiest first."""
        missed = np.flatnonzero((self._cache.slot_of[layer] == ABSENT) & (routing.counts > 0))
        return missed[np.argsort(-routing.counts[missed], kind="stable")].tolist()  # type: ignore[no-any-return]

    def _hits(self, layer: int, routing: RowsByExpert) -> list[Wave]:
        if not (stack := self._cache.stack(layer)):
            return []
        slots = self._cache.slot_of[layer]
        by_slot = np.argsort(slots)[np.count_nonzero(slots == ABSENT) :]
        return routing.waves(stack, by_slot, slots[by_slot])

    def _loads_ahead(self, first: int) -> list[Load]:
        """A ringful of uncached experts from this layer on, and round to the next chunk's first."""
        layers = *range(first, self._streamed_layers), *range(min(first, self._streamed_layers))
        loads = (
            load
            for layer in layers
            if not self._cache.is_whole[layer]
            for load in self._prefetched.loads(
                layer, np.flatnonzero(self._cache.slot_of[layer] == ABSENT).tolist()
            )
        )
        return list(itertools.islice(loads, self._prefetched.bays))
