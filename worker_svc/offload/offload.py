"""Runs routed experts on a card that holds only some of them.

In decode, the graph looks cached experts up itself and runs them at once, while the host reads the
routing and shares the misses between the link and its own CPU. In prefill, the host reads the
routing and launches waves. A chunk touches nearly every expert, so all its misses are streamed,
starting before it is routed. A stage with room for all of its experts needs none of this, and only
counts the routing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import ExpertWeights, Weight
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.backend import Executors
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.moe import run_experts
from worker_svc.backends.ggml.tensor import PlacedTensor, ints
from worker_svc.backends.interface import Model
from worker_svc.meter import Meter
from worker_svc.offload import policy
from worker_svc.offload.cache import ExpertCache
from worker_svc.offload.decode_misses import DecodeMisses
from worker_svc.offload.host_experts import HostExperts
from worker_svc.offload.misses import MissHandler
from worker_svc.offload.uploader import Uploader
from worker_svc.offload.waves import Indices, WaveRunner

# With this many tokens for each expert, even routing would leave 2% of the experts untouched.
_LARGE_TOKENS_PER_EXPERT = 4
# The CPU, and CUDA beyond a few tokens, look at every slot of a pool in each product.
_MOST_POOL_SLOTS = 1024
_MOST_PRODUCT_TOKENS = 8192  # whose ids CUDA holds in shared memory


@dataclass(frozen=True)
class ExpertBudget:
    cache_bytes: int
    room_bytes: int  # for the cache and a prefill's buffers together
    buffer_bytes: Callable[[int, int], int]  # of a prefill, by its tokens and its KV length
    most_buffer_bytes: int
    chunk: int
    max_decode_tokens: int
    link_gbps: float
    pcie_frac: float

    def cache_bytes_beside(self, buffer_bytes: int) -> int:
        return max(0, min(self.cache_bytes, self.room_bytes - buffer_bytes))


class Offload:
    def __init__(
        self,
        model: Model,
        layers: Sequence[HostExperts],
        uploader: Uploader,
        executors: Executors,
        budget: ExpertBudget,
        routing_counts: Sequence[float],
        meter: Meter,
    ) -> None:
        self._executors, self._budget, self._meter = executors, budget, meter
        self._device = device = executors.decode.device
        self._layer_of = {x.down.name: layer for layer, x in enumerate(model.experts.values())}
        self._experts, self._top_k = layers[0].count, model.config.top_k
        self._swaps = policy.affordable_swaps(budget.link_gbps, max(x.expert_bytes for x in layers))
        self._full_layers = sum(index != model.cropped_layer for index in model.experts)

        rates = policy.initial_rates(len(layers), self._experts, self._top_k, routing_counts)
        formats = [_format(device, layer) for layer in layers]
        whole, kept = map(budget.cache_bytes_beside, (0, budget.most_buffer_bytes))
        pools = policy.plan_pools(rates, formats, self._top_k, whole, kept)
        self._policy = policy.CachePolicy(rates, pools, self._top_k)
        self.cache = ExpertCache(device, uploader, layers, pools, self._policy, meter)
        share = policy.LinkShare(budget.pcie_frac)
        self._misses = MissHandler(
            device,
            uploader,
            layers,
            self.cache,
            streamed_layers=self._full_layers,
            share=share,
            meter=meter,
        )
        self._decode_misses = DecodeMisses(
            device,
            layers,
            self.cache,
            share,
            tokens=budget.max_decode_tokens,
            top_k=self._top_k,
            hidden=model.config.hidden,
            link_gbps=budget.link_gbps,
            meter=meter,
        )

        self._new_waves = partial(WaveRunner, device, self._top_k, model.config.hidden, meter)
        self._prefill_waves: WaveRunner | None = None
        self._prefills: list[int] = []  # the sizes of those under way
        self._prefill_size = 0, 0  # the most tokens, and the longest KV, that buffers are held for
        # Decode notes each layer's routing here, and the host counts it once, after the step.
        log = ints(len(layers), budget.max_decode_tokens * self._top_k)
        (self._routing_log,) = device.allocate_tensors([log])
        self._routing_counts = np.zeros(rates.shape, np.int64)
        self.is_resident = all(self.cache.is_whole) and _needs_no_waves(model, layers, budget)
        (self._chunk_ids,) = device.allocate_tensors([ints(budget.chunk, self._top_k)])

    @contextmanager
    def step(self, batch: Batch) -> Iterator[None]:
        """Lends a prefill its buffers, and adapts the cache unless a large prefill has the link."""
        self.make_room(batch)
        if batch.is_decode:
            yield
            self._count_decode(batch)
        else:
            if self._is_large(batch.tokens) and not self._prefills:
                self._misses.prefetch()
            self._prefills.append(batch.tokens)
            try:
                yield
            finally:
                self._prefills.remove(batch.tokens)
        largest = max([*self._prefills, 0 if batch.is_decode else batch.tokens])
        if not (all(self.cache.is_whole) or self._is_large(largest)):
            self.cache.adapt(self._swaps)

    def start(
        self, weights: ExpertWeights[Weight], x: Node, topk_ids: Node, is_decode: bool
    ) -> Callable[[], Node]:
        layer = self._layer_of[weights.down.name]
        start_prefill = self._start_resident if self.is_resident else self._start_waves
        return (self._start_decode if is_decode else start_prefill)(layer, x, topk_ids)

    def take_routing_counts(self) -> NDArray[np.int64]:
        counts = self._routing_counts.flatten()
        self._routing_counts[:] = 0
        return counts

    def close(self) -> None:
        self.cache.close()
        self._misses.close()

    def _start_decode(self, layer: int, x: Node, topk_ids: Node) -> Callable[[], Node]:
        graph, tokens, misses = x.graph, x.shape[0], self._decode_misses
        stack, log = self.cache.stack(layer), graph.lift(self._routing_log)
        graph.store(topk_ids, log.flat(layer * log.shape[1], tokens * self._top_k))
        if stack and self.cache.is_whole[layer]:
            return partial(run_experts, stack, x, topk_ids)

        graph.store(x, _first(graph, misses.x, tokens))
        graph.store(topk_ids, _first(graph, misses.topk_ids, tokens))
        graph.call(partial(misses.start_reading, tokens))
        if stack:
            slots = self.cache.look_up(layer, _first(graph, misses.topk_ids, tokens))
            hits = run_experts(stack, _first(graph, misses.x, tokens), slots)
            graph.store(hits, _first(graph, misses.outputs, tokens * self._top_k))
        return partial(self._finish, x, partial(misses.serve, layer, tokens), misses.outputs)

    def _start_resident(self, layer: int, x: Node, topk_ids: Node) -> Callable[[], Node]:
        graph, tokens, stack = x.graph, x.shape[0], self.cache.stack(layer)
        assert stack
        graph.store(topk_ids, _first(graph, self._chunk_ids, tokens))
        graph.call_last(partial(self._read_routing, layer, tokens))
        return partial(run_experts, stack, x, topk_ids)

    def _start_waves(self, layer: int, x: Node, topk_ids: Node) -> Callable[[], Node]:
        graph, tokens, waves = x.graph, x.shape[0], self._prefill_waves
        assert waves
        graph.store(x, _first(graph, waves.x, tokens))
        graph.store(topk_ids, _first(graph, self._chunk_ids, tokens))
        serve = partial(self._serve_prefill, layer, tokens, waves)
        return partial(self._finish, x, serve, waves.outputs)

    def _finish(self, x: Node, serve: Callable[[], None], outputs: PlacedTensor) -> Node:
        graph, tokens = x.graph, x.shape[0]
        graph.call(serve)
        return _first(graph, outputs, tokens * self._top_k).reshape(tokens, self._top_k, -1)

    def _serve_prefill(self, layer: int, tokens: int, waves: WaveRunner) -> None:
        ids = self._read_routing(layer, tokens)
        if self._is_large(tokens):
            self._misses.stream(layer, ids, waves)
        else:
            self._misses.share(layer, ids, waves.read_x(tokens), waves)

    def _read_routing(self, layer: int, tokens: int) -> Indices:
        """A prefill's, which is also counted."""
        ids = self._device.read(self._chunk_ids, 4 * tokens * self._top_k).view(np.int32)
        self._count(slice(layer, layer + 1), ids)
        return ids

    def make_room(self, batch: Batch) -> None:
        """Memory is always given up by one side before the other takes it."""
        if self.is_resident:
            return
        cache, was_whole = self.cache, self.cache.is_whole
        if not batch.is_decode:
            size = batch.tokens, max(span.kv_end for span in batch.spans)
            self._prefill_size = (
                max(size[0], self._prefill_size[0]),
                max(size[1], self._prefill_size[1]),
            )
        elif cache.is_lending and not self._prefills:
            self._executors.prefill.release()
            self._prefill_waves, self._prefill_size = None, (0, 0)

        tokens = self._prefill_size[0]
        lent_bytes = self._budget.buffer_bytes(*self._prefill_size) if tokens else 0
        if not cache.fits(budget_bytes := self._budget.cache_bytes_beside(lent_bytes)):
            self._executors.decode.forget()
            self._executors.prefill.forget()
            self._prefill_waves = None  # its last program holds a pool too
            cache.fit(budget_bytes)
        if tokens and not (self._prefill_waves and self._prefill_waves.tokens == tokens):
            self._executors.prefill.forget()
            self._prefill_waves = None
            self._prefill_waves = self._new_waves(tokens)

        cache.admit()
        if cache.is_whole != was_whole:  # decode has no break in a layer that is whole
            self._executors.decode.forget()

    def _count_decode(self, batch: Batch) -> None:
        layers, width = self._routing_log.shape
        log = self._device.read(self._routing_log, 4 * layers * width).view(np.int32)
        ids = log.reshape(layers, width)[:, : batch.tokens * self._top_k]
        pairs = ids + self._experts * np.arange(layers)[:, None]
        routed_tokens = self._full_layers * batch.tokens + len(batch.logit_rows)
        self._count(slice(None), pairs.ravel()[: routed_tokens * self._top_k])

    def _count(self, layers: slice, pairs: NDArray[np.integer]) -> None:
        """`pairs` has each row's pair, numbered from the first of these layers."""
        slots = self.cache.slot_of[layers]
        counts = np.bincount(pairs, minlength=slots.size).reshape(slots.shape)
        self._policy.observe(layers, counts)
        self._routing_counts[layers] += counts
        hits = np.count_nonzero(slots.ravel()[pairs] != policy.ABSENT)
        self._meter.add(expert_lookups=len(pairs), expert_hits=int(hits))

    def _is_large(self, tokens: int) -> bool:
        return tokens * self._top_k >= _LARGE_TOKENS_PER_EXPERT * self._experts


def _needs_no_waves(model: Model, layers: Sequence[HostExperts], budget: ExpertBudget) -> bool:
    """Whether all experts fit beside CUDA's own scratch for a whole chunk's products.

    That holds at most a product's input and its result, and the warm-up has not grown it so far.
    """
    config = model.config
    scratch_bytes = 4 * budget.chunk * config.top_k * (config.hidden + 2 * config.expert_width)
    cache_bytes = budget.cache_bytes_beside(budget.most_buffer_bytes + scratch_bytes)
    return budget.chunk <= _MOST_PRODUCT_TOKENS and cache_bytes >= sum(x.nbytes for x in layers)


def _format(device: GgmlDevice, layer: HostExperts) -> policy.ExpertFormat:
    largest_matrix = max(rows.shape[1] for rows in layer.rows)
    most_slots = device.max_tensor_bytes // largest_matrix - 1  # and one for the guard
    most_slots = min(most_slots, max(layer.count, _MOST_POOL_SLOTS))
    return policy.ExpertFormat(layer.format, layer.expert_bytes, most_slots)


def _first(graph: Graph, tensor: PlacedTensor, rows: int) -> Node:
    return graph.lift(tensor).narrow(0, 0, rows)
