"""A routing log brings the routers' choices of experts to the host, and counts them."""

import numpy as np
from numpy.typing import NDArray

from worker_svc.backends.ggml.experts.cache import ExpertCache
from worker_svc.backends.ggml.experts.policy import ABSENT
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import ints

Ids = NDArray[np.int32]  # a layer's routing: the expert of each choice


class RoutingLog:
    """The log has `rows` rows of `width` expert ids on the card, and a pinned copy on the host."""

    def __init__(self, source: ExpertSource, cache: ExpertCache, rows: int, width: int) -> None:
        """Allocate `rows` rows of `width` chosen expert ids, on the card and in pinned memory."""
        self._card = card = source.card
        self._meter = source.meter
        self._cache = cache
        (self._tensor,) = card.allocate_tensors([ints(rows * width)])
        self.ids: Ids = card.allocate_pinned(4 * rows * width).view(np.int32).reshape(rows, width)
        self._address = self.ids.ctypes.data
        self._uncounted = 0, 0

    def store(self, row: int, topk_ids: Node) -> Node:
        """Have the graph write its expert ids to a row of the log, and return them flat."""
        tokens, top_k = topk_ids.shape
        target = topk_ids.graph.lift(self._tensor).flat(row * self.ids.shape[1], tokens * top_k)
        return topk_ids.graph.store(topk_ids, target).reshape(-1)

    def start_read(self, row: int, count: int) -> None:
        """Queue the copy of `count` expert ids to the host, from the start of this row on."""
        offset = row * self.ids.strides[0]
        self._card.start_read(self._tensor, offset, self._address + offset, 4 * count)

    def start_reading_layer(self, layer: int, choices: int) -> None:
        """Count the last prefill layer's routing, and queue the copy of this one's to the host.

        That is `choices` expert ids, top-k for each token.
        """
        self.count_layer()
        self._uncounted = layer, choices
        self.start_read(0, choices)

    def count_layer(self) -> None:
        """Add the prefill routing that was last read to the experts' popularity and the hit rate.

        Its copy to the host must have finished.
        """
        layer, choices = self._uncounted
        self._uncounted = layer, 0
        ids = self.ids[0, :choices]
        slot_of = self._cache.slot_of[layer]
        self._cache.popularity.observe(ids + np.intp(layer * len(slot_of)))
        hits = np.count_nonzero(slot_of.take(ids) != ABSENT)
        self._meter.add(expert_lookups=choices, expert_hits=int(hits))

    def count_step(self, width: int, choices: int, misses: int) -> None:
        """Add a decode step's routing to the experts' popularity and the hit rate.

        Each layer logged `width` expert ids, of which the first `choices` over all layers are real.
        """
        layers, experts = self._cache.slot_of.shape
        numbers = self.ids[:, :width] + experts * np.arange(layers)[:, None]
        self._cache.popularity.observe(numbers.ravel()[:choices])
        self._meter.add(expert_lookups=choices, expert_hits=choices - misses)
