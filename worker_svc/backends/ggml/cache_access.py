"""These graph nodes store rows in a slot's caches, and mask what a query may not read."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from evener.ggml import TensorStruct, Type
from evener.models.cache_spec import CacheKey
from evener.models.ops import GroupCache
from evener.planning.memory import KV_PADDING
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.tensor import TensorLayout, ints

Positions = NDArray[np.int32]
ByPosition = Callable[[Positions], NDArray[Any]]  # from a span's positions, to an input


def group_numbers(at: Positions, group: int) -> Positions:
    """Return the numbers of the runs of `group` tokens that may end at the consecutive `at`.

    There are always ceil(len(at) / group), so the last may be unfinished. With a `group` of 4,
    positions 6 to 9 give [1], and 6 to 10 give [1, 2].
    """
    return np.arange(math.ceil(len(at) / group), dtype=np.int32) + np.int32(at[0] // group)


def group_positions(graph: Graph, batch: Batch, group: int) -> Node:
    """Return the first position of each run of `group` tokens that may end in the batch."""

    def starts(batch: Batch) -> Positions:
        by_span = np.split(batch.positions, [span.offset for span in batch.spans[1:]])
        return np.concatenate([group_numbers(at, group) for at in by_span]) * np.int32(group)

    count = sum(math.ceil(span.tokens / group) for span in batch.spans)
    return graph.input(("group positions", group), ints(count), starts)


@functools.lru_cache(maxsize=64)
def _triangle(width: int) -> NDArray[np.float16]:
    """Return an additive causal mask of [width, width], as a view that takes two rows of memory."""
    ramp = np.repeat(np.array([0, -np.inf], np.float16), width)
    return sliding_window_view(ramp, width)[width - 1 :: -1]


class CacheAccess:
    def __init__(self, graph: Graph, batch: Batch, caches: StageCaches) -> None:
        self._graph = graph
        self._batch = batch
        self._caches = caches

    def store_groups(self, rows: Node, cache: GroupCache) -> None:
        """Store a row for each group of tokens that may end in the batch, under its number."""
        counts = [math.ceil(span.tokens / cache.group) for span in self._batch.spans]
        starts = itertools.accumulate(counts, initial=0)
        numbers = partial(group_numbers, group=cache.group)
        for span, start, count in zip(self._batch.spans, starts, counts, strict=False):
            target = self._cache(cache.key, span)
            own = rows.narrow(0, start, count)
            self._set_rows(target, own, ("groups", cache.group), span, numbers)

    def _set_rows(
        self, cache: Node, new: Node, name: Hashable, span: Span, rows: ByPosition
    ) -> None:
        """Store `new` in the `cache` rows that `rows` works out from the span's positions.

        Calls with the same `name` and span share those row numbers. Cards fuse the store with the
        RoPE before it, given 64-bit row numbers and a view, not a reshape.
        """
        graph = self._graph
        tokens = new.shape[0]
        layout = TensorLayout(Type.I64, (tokens,))
        targets = self._by_position(name, span, layout, lambda at: rows(at).astype(np.int64))
        if len(cache.shape) == 3:
            new = new.swap_axes(0, 1)
        elif len(new.shape) == 3:
            stride = TensorStruct.from_address(graph.operand(new)).nb[2]
            new = graph.op("view_2d", new, cache.shape[1], tokens, stride, 0, rank=2)
        graph.keep(cache)  # else a view of the shared pool would come between RoPE and the store
        graph.keep(graph.op("set_rows", cache, new, targets))

    def _fill_ring(self, key: CacheKey, new: Node, span: Span) -> Node:
        """Store the last rows of `new` that fit in the slot's ring buffer, and return the ring.

        `new` has a row for each of the span's tokens, and position p goes to row p % rows.
        """
        ring = self._cache(key, span)
        rows = ring.shape[0]
        count = min(rows, span.tokens)
        last = new.narrow(0, span.tokens - count, count)
        self._set_rows(ring, last, ("ring", rows), span, lambda at: at[-count:] % rows)
        return ring

    def _causal_mask(self, tile: Span, group: int = 1, is_kept: bool = True) -> Node:
        """Return an additive f16 mask of [the tile's queries, runs of `group` keys].

        It is 0 where the run ends no later than the query. Only the columns near the diagonal come
        from the host, since the whole would be gigabytes. With `is_kept`, all callers in the graph
        share one mask. Otherwise each gets its own, whose memory is soon free.
        """
        graph = self._graph
        width = tile.kv_end - tile.kv_start

        def diagonal(batch: Batch) -> NDArray[np.float16]:
            """Return the mask's columns from `kv_start` on. Every query sees all those before."""
            first = batch.positions[tile.offset] - tile.kv_start
            return _triangle(width)[first : first + tile.tokens, group - 1 :: group]

        def make() -> Node:
            # A prefill's tiles that lie alike within their padding share one input.
            place = tile if self._batch.is_decode else (tile.position - tile.kv_start, tile.tokens)
            edge = graph.input((place, group), halves(tile.tokens, width // group), diagonal)
            if not tile.kv_start:
                return edge
            return graph.concat([self._zeros(tile.tokens, tile.kv_start // group), edge], 1)

        return graph.once(("mask", tile, group), make) if is_kept else make()

    def _top_k(self, scores: Node, count: int, name: tuple[str, int], tile: Span) -> Node:
        """Return the indices of each row's `count` highest scores.

        `name` and `tile` are only for tests, which log the choices under them.
        """
        return self._graph.op("top_k", scores, count)

    def _zeros(self, rows: int, columns: int) -> Node:
        """Return [rows, columns] of zeros in f16."""
        # Not `fill`, whose template tensor would take its memory from the start of the graph.
        zeros = np.zeros(math.gcd(columns, KV_PADDING), np.float16)
        return self._graph.constant(zeros).expand(rows, columns)

    def _by_position(
        self,
        name: Hashable,
        span: Span,
        layout: TensorLayout,
        fill: ByPosition,
    ) -> Node:
        """Return a graph input that `fill` computes from the span's positions before each run.

        Calls with the same `name` and span share one input.
        """
        tokens = slice(span.offset, span.offset + span.tokens)
        return self._graph.input((name, span), layout, lambda batch: fill(batch.positions[tokens]))

    def _cache(self, key: CacheKey, span: Span) -> Node:
        """Return the graph's view of the cache `key`, for the slot of the tokens in `span`."""
        return self._caches[key].node(self._graph, span)


def mask_of(is_visible: NDArray[np.bool_]) -> NDArray[np.float16]:
    """Return an additive attention mask: 0 where visible, and -inf elsewhere."""
    return np.where(is_visible, np.float16(0), np.float16(-np.inf))


def halves(*shape: int) -> TensorLayout:
    """Return the layout of an f16 tensor of this shape."""
    return TensorLayout(Type.F16, shape)
