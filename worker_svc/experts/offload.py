"""Runs routed experts on a card that holds only some of them.

A chunk touches nearly every expert, so its misses are streamed, starting before it is routed.
A smaller step touches a few, and shares its misses between the link and the host's CPU.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evener.planning.memory import MISS_RING_BYTES, PREFETCH_RING_BYTES
from worker_svc.devices.interface import Card
from worker_svc.devices.link import Urgency
from worker_svc.experts.cache import ExpertCache, affordable_swaps
from worker_svc.experts.policy import CachePolicy
from worker_svc.experts.ring import Ring
from worker_svc.experts.store import ExpertStore
from worker_svc.kernels.interface import Gated, Mixer, Mixture, Operation, Router, Routing
from worker_svc.meter import Meter

Experts = NDArray[np.intp]

# With this many tokens for each expert, even routing would leave 2% of the experts untouched.
_CHUNK_TOKENS_PER_EXPERT = 4
_WAVES_PER_RING = 4


@dataclass(frozen=True)
class Allowance:
    """What a stage's experts may use."""

    cache_bytes: int
    room_bytes: int  # for the cache and a step's buffers together
    buffer_bytes_per_token: int
    slots: int
    chunk: int
    link_gbps: float
    pcie_frac: float | None = None

    def cache_bytes_beside(self, tokens: int) -> int:
        buffers = max(min(tokens, self.chunk), self.slots) * self.buffer_bytes_per_token
        return max(0, min(self.cache_bytes, self.room_bytes - buffers))


@dataclass(frozen=True)
class _Layer:
    index: int
    route: Router
    on_card: Mixer | None  # None if the card cannot multiply its formats
    on_host: Mixer
    pcie_frac: float


class Offload:
    """Back ends `add_layer`, the loader calls `fill`, and the stage runs each step in `step`."""

    def __init__(
        self, card: Card, allowance: Allowance, host_mixer: Callable[[Gated], Mixer], meter: Meter
    ) -> None:
        self._card, self._allowance, self._meter = card, allowance, meter
        self._host_mixer = host_mixer
        self._store = ExpertStore()
        self._layers: list[_Layer] = []
        self._running: list[int] = []  # the sizes of the steps under way
        self._link_credit = 0.0
        self.is_whole = False  # every expert is on the card, so routing never reaches the host

    def add_layer(self, route: Router, mixer: Mixer | None, gated: Gated, top_k: int) -> Operation:
        pcie_frac = self._allowance.pcie_frac
        if pcie_frac is None:
            # The host must widen Q2_0 before it multiplies, which takes longer than most links.
            is_widened = any(part.format.name == "Q2_0" for part in gated)
            pcie_frac = 1.0 if is_widened else 0.55 * min(1.0, self._allowance.link_gbps / 20)
        index, self._top_k = self._store.add_layer(gated), top_k
        layer = _Layer(index, route, mixer, self._host_mixer(gated), pcie_frac if mixer else 0.0)
        self._layers.append(layer)
        return partial(self._run, layer)

    def fill(self, routing_counts: Sequence[float] = ()) -> None:
        card, store, allowance, meter = self._card, self._store, self._allowance, self._meter
        sizes = [store.expert_bytes[x.index] if x.on_card else 0 for x in self._layers]
        budget, kept = map(allowance.cache_bytes_beside, (1, allowance.chunk))
        self._policy = CachePolicy(sizes, store.experts, self._top_k, budget, routing_counts)
        self._cache = ExpertCache(card, store, self._policy, kept, meter)
        self._is_cacheable = np.repeat(sizes, store.experts) > 0
        self._routed = np.zeros_like(self._cache.starts)
        self._routed_on_card = torch.zeros(
            self._routed.shape, dtype=torch.int64, device=card.memory
        )
        self._addresses = self._routed_on_card.new_zeros(len(sizes), 3, store.experts)

        def ring(nbytes: int, least: int, urgency: Urgency) -> Ring:
            cells = max(least, min(store.experts, nbytes // max(store.expert_bytes)))
            return Ring(card, store, 0 if self._cache.is_always_whole else cells, urgency, meter)

        # Two rings, so that a step which overtakes a chunk leaves the chunk's prefetching alone.
        self._prefetched = ring(PREFETCH_RING_BYTES, 2, Urgency.PREFETCH)
        self._fetched = ring(MISS_RING_BYTES, 1, Urgency.MISS)

    @contextmanager
    def step(self, tokens: int) -> Iterator[None]:
        """Lend the step its buffers, and adapt the cache after it unless a read has the link."""
        self._running.append(tokens)
        try:
            self._cache.fit(self._allowance.cache_bytes_beside(max(self._running)))
            self._cache.admit()
            was_whole, self.is_whole = self.is_whole, bool(self._cache.starts.all())
            if self.is_whole and not was_whole:
                tables = [self._store.on_device(*each) for each in enumerate(self._cache.starts)]
                self._addresses.copy_(torch.from_numpy(np.stack(tables)))
            lookups = tokens * self._top_k * len(self._layers)
            self._meter.add(expert_lookups=lookups, expert_hits=lookups)  # less the misses to come
            if self._is_chunk(tokens) and len(self._running) == 1:
                self._prefetched.want(self._absent_from(0))
            yield
            if not (self.is_whole or self._is_chunk(max(self._running))):
                size = max(self._store.expert_bytes)
                self._cache.adapt(affordable_swaps(self._allowance.link_gbps, size))
        finally:
            self._running.remove(tokens)

    def take_routed(self) -> NDArray[np.int64]:
        """Tokens routed to each pair since the last call."""
        routed = self._routed.copy()
        routed += self._card.download(self._routed_on_card)[0].numpy()
        self._routed[:] = 0
        self._routed_on_card.zero_()
        return routed.ravel()

    def close(self) -> None:
        for holder in (self._cache, self._prefetched, self._fetched):
            holder.close()

    def _run(self, layer: _Layer, x: Tensor) -> Tensor:
        routing = layer.route(x)
        mixture = layer.on_card(routing) if layer.on_card else None
        if mixture and self.is_whole:
            chosen = routing.chosen.flatten().long()
            self._routed_on_card[layer.index].index_add_(0, chosen, torch.ones_like(chosen))
            mixture.add(self._addresses[layer.index])
            return mixture.total()
        if mixture and self._is_chunk(len(x)):
            self._stream(layer, routing, mixture)
            return mixture.total()
        from_host = torch.zeros_like(routing.x)
        self._card.interlude(partial(self._share, layer, routing, mixture, from_host))
        return from_host.add_(mixture.total()) if mixture else from_host

    def _stream(self, layer: _Layer, routing: Routing, mixture: Mixture) -> None:
        hits, misses = self._look_up(layer, *self._card.download(routing.chosen))
        # This wraps round to the first layer, for the chunk that usually follows.
        ahead = self._absent_from(layer.index + 1)
        self._fetch_and_add(layer, mixture, self._prefetched, np.sort(misses), hits, ahead)

    def _share(
        self, layer: _Layer, routing: Routing, mixture: Mixture | None, from_host: Tensor
    ) -> None:
        """The link, the card and the host's CPU all work at once."""
        on_host = Routing(*self._card.download(*routing))
        hits, misses = self._look_up(layer, on_host.chosen)
        # Fractions of a miss carry over, so that the share holds when misses come one at a time.
        fetches, self._link_credit = divmod(self._link_credit + layer.pcie_frac * len(misses), 1)
        fetched, computed = np.split(misses, [int(fetches)])
        if mixture:
            self._fetched.want(self._pairs(layer, fetched))
            self._add(layer, mixture, self._starts(layer, hits))
        if len(computed):
            start_s, host_mixture = time.perf_counter(), layer.on_host(on_host)
            host_mixture.add(torch.from_numpy(self._store.on_host(layer.index, computed)))
            self._meter.add(cpu_experts_ms=1e3 * (time.perf_counter() - start_s))
            from_host.copy_(self._card.upload(host_mixture.total()))
        if mixture and len(fetched):
            self._fetch_and_add(layer, mixture, self._fetched, fetched, hits[:0], [])

    def _fetch_and_add(
        self,
        layer: _Layer,
        mixture: Mixture,
        ring: Ring,
        misses: Experts,
        hits: Experts,
        ahead: list[int],
    ) -> None:
        """Hits are dealt among the waves of misses, so the ring empties at an even pace."""
        queue = self._pairs(layer, misses) + ahead
        size = ring.cells if len(queue) <= ring.cells else ring.cells // _WAVES_PER_RING
        waves = max(1, -(-len(misses) // max(1, size)))
        ring.want(queue)
        for wave, held in zip(
            np.array_split(misses, waves), np.array_split(hits, waves), strict=True
        ):
            starts = self._starts(layer, held)
            starts[wave] = ring.take(queue[: len(wave)])
            self._add(layer, mixture, starts)
            del queue[: len(wave)]
            ring.want(queue)

    def _look_up(self, layer: _Layer, chosen: Tensor) -> tuple[Experts, Experts]:
        """The chosen experts that are cached, and those that are not, busiest first."""
        counts = np.bincount(chosen.numpy().ravel(), minlength=self._store.experts)
        self._policy.observe(layer.index, counts)
        self._routed[layer.index] += counts
        used = np.flatnonzero(counts)
        is_cached = self._cache.starts[layer.index, used] != 0
        misses = used[~is_cached]
        self._meter.add(expert_hits=-int(counts[misses].sum()))
        return used[is_cached], misses[np.argsort(-counts[misses], kind="stable")]

    def _add(self, layer: _Layer, mixture: Mixture, starts: NDArray[np.int64]) -> None:
        if starts.any():
            addresses = self._store.on_device(layer.index, starts)
            mixture.add(self._card.upload(torch.from_numpy(addresses)))

    def _starts(self, layer: _Layer, cached: Experts) -> NDArray[np.int64]:
        starts = np.zeros(self._store.experts, np.int64)
        starts[cached] = self._cache.starts[layer.index, cached]
        return starts

    def _absent_from(self, layer: int) -> list[int]:
        """The next ringful of uncached pairs, from this layer on and round to the one before."""
        absent = np.flatnonzero((self._cache.starts.ravel() == 0) & self._is_cacheable)
        turned = np.roll(absent, -absent.searchsorted(layer * self._store.experts))
        return turned[: self._prefetched.cells].tolist()  # type: ignore[no-any-return]

    def _pairs(self, layer: _Layer, experts: Experts) -> list[int]:
        return [layer.index * self._store.experts + expert for expert in experts.tolist()]

    def _is_chunk(self, tokens: int) -> bool:
        enough = _CHUNK_TOKENS_PER_EXPERT * self._store.experts
        return tokens > self._allowance.slots and tokens * self._top_k >= enough
