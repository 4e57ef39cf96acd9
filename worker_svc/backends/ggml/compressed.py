"""Compressed attention reads a window, and the pooled rows that an indexer selects."""

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.ggml import Type
from evener.models.ops import GroupCache, Picking
from evener.planning.memory import KV_PADDING, attention_tile, kv_capacity
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.ggml.attention import AttentionBuilder, rows_of
from worker_svc.backends.ggml.cache_access import CacheAccess, Positions, halves, mask_of
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import ints

_ABOVE_ANY_SCORE = 1e30


def _tiles(batch: Batch, span: Span, cache: GroupCache) -> list[Span]:
    """Cut one sequence's queries into runs that attend together, so that their masks stay small.

    The masks are over `cache`, which has a row for each group of tokens. Decode has one run.
    """
    if batch.is_decode:
        return [span]
    return list(span.tiles(attention_tile(span.kv_end // cache.group)))


class PickBuilder(CacheAccess):
    def __call__(
        self, queries: Node, weights: Node, picking: Picking, candidates: Node | None
    ) -> tuple[Node, Node | None]:
        """Run a sparse attention's indexer, and return each query's best cached rows, by number.

        A row stands for a group of tokens, and `weights` weigh the indexer's heads. The second
        result is each query's best blocks of rows, if `picking` asks for them. Given such blocks as
        `candidates`, a query chooses only within them.
        """
        picks = []
        blocks = []
        for span in self._batch.spans:
            for tile in _tiles(self._batch, span, picking.keys):
                scores = self._scores(queries, weights, picking, candidates, tile)
                picks.append(self._best(scores, picking.count, ("groups", picking.layer), tile))
                if picking.candidate_blocks:
                    best = self._block_scores(scores, picking, tile)
                    name = "blocks", picking.layer
                    blocks.append(self._best(best, picking.candidate_blocks, name, tile))
        return self._graph.concat(picks), self._graph.concat(blocks) if blocks else None

    def _scores(
        self, queries: Node, weights: Node, picking: Picking, candidates: Node | None, tile: Span
    ) -> Node:
        """Return the indexer's scores for the tile's queries, as [queries, cached rows].

        `weights` weigh the indexer's heads. A row scores -inf if its group of tokens ends after the
        query, or if it lies outside the query's `candidates`, which are blocks of rows.
        """
        graph = self._graph
        rows = tile.kv_end // picking.keys.group
        keys = self._cache(picking.keys.key, tile).narrow(0, 0, rows).reshape(rows, 1, -1)
        mask = self._causal_mask(tile, picking.keys.group, is_kept=self._batch.is_decode)
        if candidates and rows > candidates.shape[1] * picking.block:
            members = graph.once(
                ("rows", rows), lambda: graph.op("arange", 0, rows, 1).cast(Type.I32)
            )
            by_block = members.reshape(-1, picking.block)
            mask = graph.op("top_k_mask", mask, _ids(tile, candidates), None, by_block, None)
        queries = rows_of(tile, queries)
        return graph.op("lightning_indexer", queries, keys, rows_of(tile, weights), mask, rank=2)

    def _block_scores(self, scores: Node, picking: Picking, tile: Span) -> Node:
        """Return the highest score in each run of `picking.block` columns, as [queries, blocks].

        If not all blocks will be picked, the newest one that a query sees is raised above the rest.
        """
        graph = self._graph
        best = graph.op("pool_1d", scores, ggml.OP_POOL_MAX, picking.block, picking.block, 0)
        if best.shape[1] <= picking.candidate_blocks:
            return best

        def newest_block(at: Positions) -> Positions:
            newest_row = np.maximum((at + 1) // picking.keys.group - 1, 0)
            return np.asarray(newest_row // picking.block, np.int32)

        newest = self._by_position("newest block", tile, ints(tile.tokens, 1), newest_block)
        high = graph.constant(np.full(1, _ABOVE_ANY_SCORE, np.float32)).expand(tile.tokens, 1, 1)
        return graph.op("set_rows", best.reshape(*best.shape, 1), high, newest).reshape(*best.shape)

    def _best(self, scores: Node, count: int, name: tuple[str, int], tile: Span) -> Node:
        """Return the indices of each query's `count` highest scores. `name` labels them for tests.

        With no more columns than `count`, the result is 0 to `count` - 1, and the graph never
        computes the scores.
        """
        if scores.shape[1] <= count:
            every = self._graph.constant(np.arange(count, dtype=np.float32))
            return every.expand(tile.tokens, count).cast(Type.I32)
        best = self._top_k(scores, count, name, tile)
        self._graph.keep(best)  # so that this tile's scores are gone before the next one's come
        return best


class CompressedAttentionBuilder(AttentionBuilder):
    """A query's keys are its window's and then the compressed rows, padded as kernels need."""

    def attend(self, q: Node, kv: Node, compressed: GroupCache, picks: Node | None) -> Node:
        """Attend to a sliding window and to a cache that has one row for each group of tokens.

        `kv` serves as both keys and values. `picks` has the numbers of the `compressed` rows that
        each query reads, and None means all.
        """
        outputs = []
        for span in self._batch.spans:
            reads_all = not picks or span.kv_end // compressed.group <= picks.shape[1]
            attend = self._decode if self._batch.is_decode else self._prefill
            outputs += attend(q, kv, compressed, None if reads_all else picks, span)
        return self._graph.concat(outputs)

    def _decode(
        self, q: Node, kv: Node, compressed: GroupCache, picks: Node | None, span: Span
    ) -> list[Node]:
        """Store one sequence's `kv`, and attend to its sliding window and its compressed rows.

        `picks` has the numbers of the rows that each query reads, and None means all. Layers with
        the same rows and picks share one gather and one mask. The list has one output.
        """
        graph = self._graph
        ring = self._fill_ring(self._spec.keys, rows_of(span, kv), span)
        window = ring.narrow(0, 0, min(ring.shape[0], span.kv_end))
        if window.struct.type == Type.Q8_0:
            window = graph.op("get_rows", window, graph.arange(window.shape[0])).cast(Type.F16)
        rows = self._rows(compressed, span)
        sharing_key = compressed, span, picks and picks.pointer
        mask = graph.once(
            ("mask", *sharing_key), lambda: self._decode_mask(compressed, picks, span)
        )
        q = rows_of(span, q)
        if not picks:
            padded = graph.once(("rows", *sharing_key), lambda: self._padded(rows))
            return [self._flash(q, [graph.concat([window, padded])], mask)]

        def gather() -> Node:
            picked = graph.op("get_rows", rows, _ids(span, picks).reshape(-1))
            by_query = picked.cast(rows.struct.type).reshape(span.tokens, -1, rows.shape[1])
            return self._padded(by_query)

        windows = window.reshape(1, *window.shape).expand(span.tokens, *window.shape)
        keys = graph.concat([windows, graph.once(("rows", *sharing_key), gather)], 1)
        each_query = q.reshape(span.tokens, 1, *q.shape[1:])
        output = self._flash(each_query, [keys], mask.reshape(span.tokens, 1, 1, -1))
        return [output.reshape(*q.shape)]

    def _decode_mask(self, compressed: GroupCache, picks: Node | None, span: Span) -> Node:
        """Return the mask over a decode step's keys: the sliding window, then compressed rows.

        Given `picks`, the numbers of the rows that each query reads, the second part has a column
        for each pick. It hides those whose group of tokens ends after the query.
        """
        graph = self._graph
        ring_rows = self._cache(self._spec.keys, span).shape[0]
        window = min(ring_rows, span.kv_end)
        group = compressed.group
        count = picks.shape[1] if picks else span.kv_end // group

        def visible(at: Positions) -> NDArray[np.float16]:
            """Return the whole mask, for when all rows are read or every pick is in the past."""
            seen = np.minimum((at[:, None] + 1) // group, count)
            is_seen = np.arange(kv_capacity(count)) < seen
            return mask_of(np.hstack([self._is_in_window(at, ring_rows, window), is_seen]))

        if not picks or span.kv_start // group >= count:
            layout = halves(span.tokens, window + kv_capacity(count))
            return self._by_position(("compressed mask", group, count), span, layout, visible)

        def in_window(at: Positions) -> NDArray[np.float16]:
            return mask_of(self._is_in_window(at, ring_rows, window))

        of_window = self._by_position("window mask", span, halves(span.tokens, window), in_window)
        causal = self._causal_mask(span, group).reshape(span.tokens, -1, 1)
        of_picks = graph.op("get_rows", causal, _ids(span, picks)).reshape(span.tokens, -1)
        return self._joined_mask(of_window, of_picks.cast(Type.F16))

    def _prefill(
        self, q: Node, kv: Node, compressed: GroupCache, picks: Node | None, span: Span
    ) -> list[Node]:
        """Store one sequence's `kv`, and attend to its sliding window and its compressed rows.

        `picks` has the numbers of the rows that each query reads, and None means all. There is an
        output for each tile of queries. The rows are copied once, and each tile's window is written
        in front of that copy.
        """
        graph = self._graph
        tiles = self._window_tiles({self._spec.keys: kv}, span)
        _, (first_window,), _ = tiles[0]
        columns, width = first_window.shape
        keys = self._padded(self._rows(compressed, span), first_window)
        outputs = []
        for tile, (window,), window_mask in tiles:
            filled = (
                keys if window is first_window else graph.store(window, keys.narrow(0, 0, columns))
            )
            for part in _tiles(self._batch, tile, compressed):
                mask = self._causal_mask(part, compressed.group, is_kept=False)
                if picks:
                    mask = graph.op("top_k_mask", mask, _ids(part, picks), None, None, None)
                own = window_mask.narrow(0, part.offset - tile.offset, part.tokens)
                mask = self._joined_mask(own, mask)
                # This reaches past the stored window, and so depends on the store.
                seen = graph.op("view_2d", filled, width, mask.shape[1], keys.struct.nb[1], 0)
                max_keys = self._spec.window + picks.shape[1] if picks else 0
                outputs.append(self._flash(rows_of(part, q), [seen], mask, max_keys))
                graph.keep(outputs[-1])  # before the next window takes this one's place
        return outputs

    def _rows(self, compressed: GroupCache, span: Span) -> Node:
        """Return the slot's compressed rows, one for each group of tokens, up to the padded end."""
        return self._cache(compressed.key, span).narrow(0, 0, span.kv_end // compressed.group)

    def _padded(self, rows: Node, *before: Node) -> Node:
        """Follow [..., rows, width] with zeros, up to a multiple of `KV_PADDING` rows.

        Any tensors `before` are joined in front, and do not count toward that multiple.
        """
        *outer, count, width = rows.shape
        parts = [*before, rows]
        if missing := -count % KV_PADDING:
            kind = np.float32 if rows.struct.type == Type.F32 else np.float16
            zeros = self._graph.constant(np.zeros((KV_PADDING, width), kind)).narrow(0, 0, missing)
            parts.append(zeros.expand(*outer, missing, width))
        return self._graph.concat(parts, len(outer))

    def _joined_mask(self, of_window: Node, of_rows: Node) -> Node:
        """Join the sliding window's mask to the compressed rows', and hide those rows' padding."""
        tokens, count = of_rows.shape
        parts = [of_window, of_rows]
        if missing := -count % KV_PADDING:
            hidden = self._graph.constant(np.full(1, -np.inf, np.float16))
            parts.append(hidden.expand(tokens, missing))
        return self._graph.concat(parts, 1)


def _ids(tile: Span, picks: Node) -> Node:
    """Return the tile's rows of an indexer's `picks` as int32. They may have come as f32."""
    return rows_of(tile, picks).cast(Type.I32).contiguous()
