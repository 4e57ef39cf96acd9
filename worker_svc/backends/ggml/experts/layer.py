"""This module records a layer's routed experts on a card, for decode and prefill alike.

A layer runs in one of four ways, according to the cache's table and the step's size:

- *Resident:* its pool holds all of its experts, and the graph uses the router's ids as they are.
- *Staged:* a large prefill has all of them brought to a staging stack before the graph starts.
- *Fetched in the graph:* in decode on CUDA, the kernels of `in_graph.py` serve the misses.
- *Routed by the host:* the graph breaks, and `misses.py` finds each choice an expert.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import ExpertWeights, Weight
from evener.pipeline.step import Lane
from evener.planning.fast_paths import ONE_GRAPH
from evener.planning.memory import TILE_TOKENS
from evener.planning.model_shape import ModelShape
from evener.planning.prefill_layout import is_staged, max_unstaged_tokens
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.experts.arena import ExpertBudget
from worker_svc.backends.ggml.experts.borrowing import BorrowedWorkspace
from worker_svc.backends.ggml.experts.cache import ExpertCache
from worker_svc.backends.ggml.experts.misses import MissHandler
from worker_svc.backends.ggml.experts.policy import LinkShare
from worker_svc.backends.ggml.experts.routing import Ids, RoutingLog
from worker_svc.backends.ggml.experts.runners import Operands, Runners
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.experts.staging import Lease, StagingStack
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.moe import Experts, run_experts
from worker_svc.backends.ggml.tensor import floats
from worker_svc.backends.interface import Model

if TYPE_CHECKING:
    from worker_svc.backends.ggml.experts.in_graph import InGraphMisses

# The cache is reviewed as often as an average expert is used, within these limits.
_MIN_REVIEW_STEPS = 8
_MAX_REVIEW_STEPS = 32

Finish = Callable[[], Node]  # gives each choice's output, as [tokens, top_k, hidden]


@dataclass(frozen=True)
class _StepExperts:
    """This class implements `Experts` for one step. Equal instances record equal graphs."""

    start_layer: Callable[..., Finish]
    placement: frozenset[int] | Lease | None  # decode's resident layers, or a prefill's stacks
    tile_tokens: int = TILE_TOKENS

    def start(self, weights: ExpertWeights[Weight], x: Node, topk_ids: Node) -> Finish:
        """Record the start of a layer's experts, and return the function that records the rest."""
        return self.start_layer(self.placement, weights.down.name, x, topk_ids)


class CachedExperts:
    """This class runs a stage's routed experts on a card that caches some of them."""

    def __init__(
        self,
        model: Model,
        source: ExpertSource,
        budget: ExpertBudget,
        routing_counts: Sequence[float],
    ) -> None:
        """Allocate the expert cache, and fill it from `source`, the experts in RAM or on disk.

        `routing_counts` are each expert's uses in earlier runs.
        """
        self._card = source.card
        self._layer_of = {x.down.name: layer for layer, x in enumerate(model.experts.values())}
        self._experts = experts = model.config.experts
        self._top_k = top_k = model.config.top_k
        # The model's last layer is not among these, since it routes only the tokens with logits.
        self._full_layers = range(sum(index != model.cropped_layer for index in model.experts))

        self.cache = cache = ExpertCache(source, budget, routing_counts)
        self.tile_tokens = cache.tile_tokens
        self.workspace = BorrowedWorkspace(source.card, cache, budget)
        self._staging = [StagingStack(source, cache, loan) for loan in cache.loans.staging]
        cache.fill()
        short_tokens = min(budget.chunk, max_unstaged_tokens(experts, top_k))
        tokens = max(short_tokens, budget.max_decode_tokens)
        self._runners = Runners(source.card, tokens, budget.shape)
        self._share = LinkShare(budget.pcie_frac, source.uploader.rate, budget.link_gbps)
        self._misses = MissHandler(source, cache, self._share, self._runners)
        self._in_graph = _in_graph_misses(source, cache, self._share, budget.shape)

        decode_choices = budget.max_decode_tokens * top_k
        self._decode_log = RoutingLog(source, cache, len(source.layers), decode_choices)
        self._prefill_log = RoutingLog(source, cache, 1, cache.tile_tokens * top_k)
        self._decode_misses = 0  # in this step
        self._review_steps = min(max(experts // top_k, _MIN_REVIEW_STEPS), _MAX_REVIEW_STEPS)
        self._steps = 0

    @property
    def decoding(self) -> Experts:
        """Return the experts as the next decode step would run them, to record its graph ahead."""
        return self._decoding(bool(self._in_graph and self._in_graph.has_all_in_reach))

    @contextmanager
    def step(self, batch: Batch) -> Iterator[Experts]:
        """Yield the experts with which to record and run this batch, and then count its routing.

        The first decode step after a prefill takes back the memory that the prefill borrowed.
        """
        if batch.is_decode and self.cache.is_lending and not self.workspace.prefills:
            self.close()
            self.workspace.reclaim()
        self.cache.admit()
        if batch.is_decode:
            yield from self._decode_step(batch)
            return
        if is_staged(batch.tokens, self._experts, self._top_k):
            self.cache.stop_uploads()
            is_long = batch.lane is Lane.LONG
            link_gbps = self._share.link_gbps
            lease = Lease(self._staging, self.cache, self._full_layers, is_long, link_gbps)
            tile_tokens = self.tile_tokens
            if self._staging and not lease.stacks:  # the host routes, on a loan for small tiles
                tile_tokens = min(tile_tokens, TILE_TOKENS)
            with closing(lease):
                yield _StepExperts(self._start_prefill, lease, tile_tokens)
        else:
            yield _StepExperts(self._start_prefill, None)
        self._prefill_log.count_layer()

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return how many tokens each expert has had since the last call."""
        return self.cache.popularity.take_counts()

    def close(self) -> None:
        """Stop all uploads, and forget which layers' experts the prefill buffers hold."""
        self.cache.stop_uploads()
        for stack in self._staging:
            stack.discard()

    def _decoding(self, is_one_graph: bool) -> Experts:
        """Return the object through which a decode step's layers record their experts.

        With `is_one_graph`, kernels on the card handle cache misses. Otherwise the host does.
        """
        resident = self.cache.resident_layers
        if is_one_graph and len(resident) < len(self._layer_of):
            return _StepExperts(self._start_in_graph, resident)
        return _StepExperts(self._start_decode, resident)

    def _decode_step(self, batch: Batch) -> Iterator[Experts]:
        """Yield a decode step's experts once, and count the step when it has run."""
        self._decode_misses = 0
        in_graph = self._in_graph
        if in_graph and in_graph.can_serve(batch.tokens):
            try:
                yield self._decoding(is_one_graph=True)
            finally:
                self._decode_misses = in_graph.settle(self._decode_log.ids)
        else:
            yield self._decoding(is_one_graph=False)
        self._end_decode(batch)

    def _start_in_graph(self, resident: frozenset[int], name: str, x: Node, ids: Node) -> Finish:
        """Begin a decode layer's routed experts on `x`, with kernels to serve its misses.

        `ids` are the router's, `name` names the layer's down matrices, and the layers in `resident`
        are fully cached.

        Return a function that the caller is to call once, later in the graph, for the node of the
        experts' outputs.
        """
        assert self._in_graph
        layer = self._layer_of[name]
        if layer in resident:
            return self._start_decode(resident, name, x, ids)
        return self._in_graph.start(layer, x, ids)

    def _start_decode(self, resident: frozenset[int], name: str, x: Node, ids: Node) -> Finish:
        """Begin a decode layer's routed experts on `x`, given the router's expert `ids`.

        `name` names the layer's down matrices. Unless the layer is among the fully cached ones in
        `resident`, the graph stops so that the host can serve its misses.

        Return a function that the caller is to call once, later in the graph, for the node of the
        experts' outputs.
        """
        layer = self._layer_of[name]
        log = self._decode_log
        log.store(layer, ids)
        if layer in resident:
            x.graph.once(log, lambda: x.graph.call_last(partial(log.start_read, 0, log.ids.size)))
            return partial(run_experts, self.cache.pool_of[layer].stack.weights, x, ids)
        logged = log.ids[layer, : x.shape[0] * self._top_k]
        return self._break(x, self._runners.operands, partial(self._serve_decode, layer, logged))

    def _start_prefill(self, lease: Lease | None, name: str, x: Node, ids: Node) -> Finish:
        """Begin a prefill layer's routed experts on `x`, given the router's expert `ids`.

        `name` names the layer's down matrices. The experts run in the first way that applies:

        - from a staging buffer in `lease`, to which all of the layer's experts are copied ahead;
        - from the expert cache, if that holds all of the layer's;
        - at a stop in the graph, where the host reads the ids and launches the experts itself.

        Return a function that the caller is to call once, later in the graph, for the node of the
        experts' outputs.
        """
        graph = x.graph
        tokens, hidden = x.shape
        layer = self._layer_of[name]
        staging = lease.reserve(layer) if lease else None
        if lease:
            graph.call_first(partial(lease.enter, layer, staging))
        flat_ids = self._prefill_log.store(0, ids)

        if staging:
            stack = staging.by_layer[layer]
            slots = graph.op("get_rows", staging.table, flat_ids).reshape(*ids.shape)
        elif layer in self.cache.resident_layers:
            stack = self.cache.pool_of[layer].stack
            slots = ids
        else:
            operands = self._runners.operands
            if tokens > operands.x.shape[0]:
                layouts = Operands.layouts(tokens, self._top_k, hidden)
                operands = Operands(*self.workspace.tensors(self.cache.loans.routed, layouts))
            return self._break(x, operands, partial(self._serve_prefill, layer, tokens, operands))
        graph.call_last(partial(self._prefill_log.start_reading_layer, layer, tokens * self._top_k))
        return partial(run_experts, stack.weights, x, slots)

    def _break(self, x: Node, operands: Operands, serve: Callable[[], None]) -> Finish:
        """Have the graph copy `x` to `operands`, the buffers through which the host runs experts.

        Return a function that adds a stop to the graph, and returns the node of the experts'
        outputs. At that stop the host calls `serve`, which must fill those outputs in.
        """
        graph = x.graph
        tokens, hidden = x.shape
        graph.compute_into(x, operands.x)

        def finish() -> Node:
            graph.call(serve)
            return graph.lift(operands.outputs.alias(floats(tokens, self._top_k, hidden)))

        return finish

    def _serve_decode(self, layer: int, ids: Ids) -> None:
        """Read a decode layer's routing from the card into `ids`, and run the chosen experts."""
        self._decode_log.start_read(layer, len(ids))
        self._runners.start_reading_x(len(ids) // self._top_k)
        self._card.synchronize()
        self._decode_misses += self._misses.serve_decode(layer, ids)

    def _serve_prefill(self, layer: int, tokens: int, operands: Operands) -> None:
        """Read a prefill layer's routing from the card, and run the chosen experts."""
        choices = tokens * self._top_k
        self._prefill_log.start_reading_layer(layer, choices)
        if operands is self._runners.operands:
            self._runners.start_reading_x(tokens)
        self._card.synchronize()
        self._misses.serve_in_batches(layer, self._prefill_log.ids[0, :choices], operands)

    def _end_decode(self, batch: Batch) -> None:
        """Count a finished decode step's routing, and every few steps let the cache adapt."""
        tokens = len(self._full_layers) * batch.tokens
        if len(self._full_layers) < len(self._layer_of):
            tokens += len(batch.logit_rows)
        width = batch.tokens * self._top_k
        self._decode_log.count_step(width, tokens * self._top_k, self._decode_misses)
        self._steps += 1
        if self._steps % self._review_steps == 0 and not any(x.lease for x in self._staging):
            self.cache.adapt(self._review_steps, self._share.link_gbps)


def _in_graph_misses(
    source: ExpertSource, cache: ExpertCache, share: LinkShare, shape: ModelShape
) -> "InGraphMisses | None":
    """Return what handles decode's cache misses in kernels, if the card and the model allow it.

    `source` has the card and the experts in RAM, and `share` divides misses between link and CPU.
    """
    if ONE_GRAPH not in source.card.features:
        return None
    from worker_svc.backends.ggml.experts.in_graph import InGraphMisses  # it imports Triton

    return (
        InGraphMisses(source, cache, share, shape) if InGraphMisses.suits(source, cache) else None
    )
