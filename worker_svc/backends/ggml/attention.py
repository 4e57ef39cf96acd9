"""This module builds dense, windowed and sparse attention on ggml's flash attention."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from evener import ggml
from evener.ggml import Type, lib
from evener.models.cache_spec import CacheKey
from evener.models.ops import AttentionSpec, GroupCache, Indexer
from evener.planning.memory import KV_PADDING, attention_tile, kv_capacity
from worker_svc.backends.batch import Batch, Span
from worker_svc.backends.ggml.cache_access import (
    CacheAccess,
    Positions,
    group_numbers,
    halves,
    mask_of,
)
from worker_svc.backends.ggml.cpu_prefill import CpuPrefill
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.host_kv import ResidentKv
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.tensor import ints

Gather = Callable[[Node], list[Node]]  # from groups' numbers, to each cache's rows for them
WindowTile = tuple[Span, list[Node], Node]  # a tile, each cache's rows near it, and their mask

# Converting a cache once for all tiles moves four times the bytes of a kernel's own conversion.
_MIN_TILES_TO_DEQUANTISE = 5
_DEQUANTISED_SLICES = 8  # so that one in f32 takes less memory than a tile's mask does later


def positions(graph: Graph, batch: Batch, shift: int = 0) -> Node:
    """Return a graph input with each token's position, plus `shift`."""
    return graph.input(("positions", shift), ints(batch.tokens), lambda b: b.positions + shift)


def rope_positions(graph: Graph, batch: Batch, shift: int) -> Node:
    """Return a graph input with each text token's M-RoPE position, which all its axes share.

    With a negative `shift`, it is the position of the token that many places earlier.
    """
    return graph.input(("time", shift), ints(batch.tokens), lambda b: b.mrope_positions(shift)[0])


def mrope_positions(graph: Graph, batch: Batch, shift: int) -> Node:
    """Return a graph input with the tokens' M-RoPE positions, as ggml's four axes end to end.

    The axes are time, line, column and, for any pairs beyond the sections, time again. With a
    negative `shift`, each position is that of the token that many places earlier.
    """
    layout = ints(4 * batch.tokens)
    return graph.input(
        ("axes", shift), layout, lambda b: b.mrope_positions(shift)[[0, 1, 2, 0]].ravel()
    )


def rows_of(span: Span, x: Node) -> Node:
    """Return the rows of a batch's tensor that belong to one span of tokens."""
    return x.narrow(0, span.offset, span.tokens)


class AttentionBuilder(CacheAccess):
    def __init__(
        self,
        graph: Graph,
        batch: Batch,
        caches: StageCaches,
        spec: AttentionSpec,
        sinks: Node | None,
        cpu_prefill: CpuPrefill | None,
    ) -> None:
        """Prepare to record one layer's attention in `graph`.

        `sinks` has each head's attention sink. `cpu_prefill`, if given, may run the attention in
        torch.
        """
        super().__init__(graph, batch, caches)
        self._spec = spec
        self._sinks = sinks
        self._cpu_prefill = cpu_prefill

    def __call__(self, q: Node, k: Node, v: Node | None, indexer: Indexer[Node] | None) -> Node:
        """Cache the new keys and values, and attend. All are [tokens, heads, head_dim].

        Latent attention has no `v`. With an `indexer`, attention is sparse: each query reads only
        the groups of tokens that the indexer scores highest, and its own group.
        """
        spec = self._spec
        outputs = list[Node]()
        new = {spec.keys: k}
        if v and isinstance(spec.values, CacheKey):
            new[spec.values] = v
        if indexer:
            self._store_index_keys(indexer)
        for span in self._batch.spans:
            if spec.window:
                windowed = self._window_decode if self._batch.is_decode else self._window_prefill
                outputs += windowed(q, new, span)
                continue
            resident = self._caches.resident.get(spec.keys.layer)
            if indexer and resident and self._batch.is_decode:
                outputs.append(self._paged_decode(q, new, indexer, resident, span))
                continue
            caches = [self._store(key, rows, span) for key, rows in new.items()]
            outputs += self._attend_in_tiles(q, caches, indexer, span)
        return self._graph.concat(outputs)

    def _attend_in_tiles(
        self, q: Node, caches: list[Node], indexer: Indexer[Node] | None, span: Span
    ) -> list[Node]:
        """Attend with one sequence's queries, and return an output for each tile of them.

        A prefill is cut into tiles to keep its masks small. `caches` are the slot's keys and any
        values, and an `indexer` makes the attention sparse.
        """
        is_card = self._graph.device.is_card
        tiles = [span] if self._batch.is_decode else list(span.tiles(attention_tile(span.kv_end)))
        if is_card and len(tiles) >= _MIN_TILES_TO_DEQUANTISE:
            caches = [self._dequantised(cache, span.kv_end) for cache in caches]
        outputs = [self._attend(q, caches, indexer, tile) for tile in tiles]
        if is_card and caches[0].struct.type != Type.F16 and tiles[0].tokens < q.shape[0]:
            # CUDA keeps its f16 copy of the cache in an output's memory, so each is freed at once.
            return [self._graph.op("cont", output) for output in outputs]
        return outputs

    def _store(self, key: CacheKey, new: Node, span: Span) -> Node:
        """Cache the span's rows of `new` at their positions, and return the slot's cache.

        The cache is [rows, width] or [heads, rows, head_dim].
        """
        cache = self._cache(key, span)
        self._set_rows(cache, rows_of(span, new), "rows", span, lambda at: at)
        return cache

    def _dequantised(self, cache: Node, rows: int) -> Node:
        """Return an int8 cache's first `rows` in f16, and any other cache as it is.

        A card would otherwise convert the cache anew for each tile of queries. Cards dequantise
        only to f32, so the rows pass through f32 a slice at a time.
        """
        if cache.struct.type != Type.Q8_0:
            return cache
        graph = self._graph
        converted = self._zeros(rows, cache.shape[1])
        length = rows // _DEQUANTISED_SLICES
        for start in range(0, rows, length):
            values = graph.op("get_rows", cache.narrow(0, start, length), graph.arange(length))
            graph.store(values, converted.narrow(0, start, length))
        return converted

    def _attend(
        self, q: Node, caches: list[Node], indexer: Indexer[Node] | None, tile: Span
    ) -> Node:
        """Attend with the tile's rows of `q` to `caches`, which are the slot's keys and any values.

        Once the context exceeds an `indexer`'s budget, each query reads only the groups of tokens
        that the indexer picks: through a mask in a prefill, and by gathering them in decode.
        """
        q = rows_of(tile, q)
        caches = [cache.narrow(-2, 0, tile.kv_end) for cache in caches]
        if not indexer or tile.kv_end <= indexer.budget:  # every group would be picked
            return self._flash(q, caches, self._causal_mask(tile))
        if not self._batch.is_decode:
            return self._masked(q, caches, indexer, tile)

        def gather(groups: Node) -> list[Node]:
            by_group = (x.reshape(tile.kv_end // indexer.group, -1) for x in caches)
            return [self._graph.op("get_rows", x, groups) for x in by_group]

        return self._gathered(q, gather, indexer, tile)

    def _paged_decode(
        self,
        q: Node,
        new: Mapping[CacheKey, Node],
        indexer: Indexer[Node],
        resident: ResidentKv,
        span: Span,
    ) -> Node:
        """Store one sequence's `new` keys and values, and attend sparsely to a cache in RAM.

        `resident` keeps some groups of tokens on the card, and uploads any others that the indexer
        picks.
        """
        new_rows = {key: rows_of(span, x) for key, x in new.items()}
        span_positions = rows_of(span, positions(self._graph, self._batch))
        q = rows_of(span, q)
        gather = partial(resident.gather, span.slot, new_rows, span_positions)
        if span.kv_end > indexer.budget:
            return self._gathered(q, gather, indexer, span)
        caches = gather(self._graph.arange(span.kv_end // indexer.group))
        return self._flash(q, [x.reshape(span.kv_end, -1) for x in caches], self._causal_mask(span))

    def _flash(self, q: Node, caches: list[Node], mask: Node, max_keys: int = 0) -> Node:
        """Run flash attention with `q`, of [..., tokens, heads, head_dim], and an additive `mask`.

        `caches` are the keys and, except in latent attention, the values. Each is
        [..., keys, width] or already split by head. If the mask is sparse, `max_keys` is the most
        keys that it shows to one query.
        """
        spec = self._spec
        rank = len(q.shape)
        head_dim = q.shape[-1]

        def by_head(x: Node) -> Node:
            if len(x.shape) == rank:
                return x
            return x.reshape(*x.shape[:-1], -1, head_dim).swap_axes(rank - 3, rank - 2)

        keys = by_head(caches[0])
        if isinstance(spec.values, int):  # a view, which CUDA's kernel for latents counts on
            values = keys.narrow(-1, 0, spec.values)
        else:
            values = by_head(caches[1])
        cpu = self._cpu_prefill
        if cpu and (output := cpu.attention(q, keys, values, mask, spec.scale, self._sinks)):
            return output
        q = q.swap_axes(rank - 3, rank - 2)
        # The zeros turn off ALiBi and the soft cap on scores.
        output = self._graph.op("flash_attn_ext", q, keys, values, mask, spec.scale, 0, 0)
        lib.prec_set_acc(output.pointer, ggml.PREC_F32)
        if self._sinks:
            lib.flash_attn_ext_add_sinks(output.pointer, self._sinks.pointer)
        if max_keys:
            lib.flash_attn_ext_set_n_kv_max(output.pointer, max_keys)
        return output

    def _window_decode(self, q: Node, new: Mapping[CacheKey, Node], span: Span) -> list[Node]:
        """Store one sequence's `new` keys and values, and attend to its sliding window.

        The window's cache is a ring buffer, in which position p has row p % rows. The list has one
        output.
        """
        rings = [self._fill_ring(key, rows_of(span, x), span) for key, x in new.items()]
        rows = rings[0].shape[0]
        columns = min(rows, span.kv_end)

        def visible(at: Positions) -> NDArray[np.float16]:
            return mask_of(self._is_in_window(at, rows, columns))

        mask = self._by_position("window mask", span, halves(span.tokens, columns), visible)
        return [self._flash(rows_of(span, q), [x.narrow(0, 0, columns) for x in rings], mask)]

    def _is_in_window(self, at: Positions, rows: int, columns: int) -> NDArray[np.bool_]:
        """Return which rows of a sliding window's ring buffer each query reads.

        `at` has the queries' positions. The ring has `rows` rows, of which only the first `columns`
        are considered, so the result is [queries, columns].
        """
        ages = (at[:, None] - np.arange(columns)) % rows
        return np.asarray((ages < self._spec.window) & (ages <= at[:, None]))

    def _window_prefill(self, q: Node, new: Mapping[CacheKey, Node], span: Span) -> list[Node]:
        """Store `new` keys and values, and attend in a sliding window, one output to a tile."""
        tiles = self._window_tiles(new, span)
        return [self._flash(rows_of(tile, q), seen, mask) for tile, seen, mask in tiles]

    def _window_tiles(self, new: Mapping[CacheKey, Node], span: Span) -> list[WindowTile]:
        """Store a prefill's `new` keys and values in a sliding window, and tile its queries.

        Return each tile of queries with the keys and values in its reach, and its mask. The
        window's cached tokens are copied in front of the span's, so its ring buffer may be shorter
        than a chunk.
        """
        graph = self._graph
        window = self._spec.window
        rows = self._cache(self._spec.keys, span).shape[0]
        past = min(rows, kv_capacity(window))

        def past_rows(at: Positions) -> Positions:
            """Return the ring buffer's rows for the `past` tokens before the span, oldest first."""
            return np.arange(at[0] - past, at[0], dtype=np.int32) % np.int32(rows)

        def line_up(key: CacheKey, x: Node) -> Node:
            """Store the span's rows of `x`, and return the cached past followed by them, padded."""
            ring = self._cache(key, span)
            earlier = self._by_position("window's past", span, ints(past), past_rows)
            own = rows_of(span, x).reshape(span.tokens, -1)
            line = graph.concat([graph.op("get_rows", ring, earlier), own])
            # Written from the line, so that no back end can move this before the ring is read.
            self._fill_ring(key, line.narrow(0, past, span.tokens), span)
            if padding := -span.tokens % KV_PADDING:
                line = graph.op("pad", line, 0, padding, 0, 0)
            return line if ring.struct.type == Type.F32 else line.cast(Type.F16)

        def window_of(tile: Span) -> WindowTile:
            """Return the tile, the keys and values that its queries may reach, and their mask."""
            earlier = min(tile.position, past)
            ahead = self._batch.tokens_seen_ahead[tile.offset : tile.offset + tile.tokens]
            columns = past + kv_capacity(tile.tokens + int(ahead[-1]))

            def visible(_: Batch) -> NDArray[np.float16]:
                ages = np.arange(past, past + tile.tokens)[:, None] - np.arange(columns)
                is_in_window = (ages >= -ahead[:, None]) & (ages < window)
                return mask_of(is_in_window & (np.arange(columns) >= past - earlier))

            key = "window mask", earlier, ahead.tobytes()
            mask = graph.input(key, halves(tile.tokens, columns), visible)
            seen = [line.narrow(0, tile.offset - span.offset, columns) for line in lines]
            return tile, seen, mask

        lines = [line_up(key, x) for key, x in new.items()]
        return [window_of(tile) for tile in span.tiles(KV_PADDING)]

    def _masked(self, q: Node, caches: list[Node], indexer: Indexer[Node], tile: Span) -> Node:
        """Attend sparsely in a prefill, by masking all keys but those that the indexer picks.

        `q` is the tile's queries, and `caches` the keys and any values. A query also reads its own
        unfinished group of tokens. Cards with no sparse kernel pay for the masked keys too.
        """
        graph = self._graph
        group = indexer.group
        scores, picks = self._pick_groups(indexer, tile)

        def own_tokens(at: Positions) -> Positions:
            """Return the tokens of each query's unfinished group, padded with one out of range."""
            tokens = (at[:, None] + 1) // group * group + np.arange(group - 1, dtype=np.int32)
            return np.where(tokens <= at[:, None], tokens, np.int32(tile.kv_end))

        own = self._by_position("own tokens", tile, ints(tile.tokens, group - 1), own_tokens)
        members = graph.op("arange", 0, tile.kv_end, 1).cast(Type.I32).reshape(-1, group)
        visible = self._zeros(1, tile.kv_end)
        mask = graph.op("top_k_mask", visible, picks, scores, members, own)
        return self._flash(q, caches, mask, max_keys=(picks.shape[1] + 1) * group - 1)

    def _gathered(self, q: Node, gather: Gather, indexer: Indexer[Node], span: Span) -> Node:
        """Attend sparsely in decode, where each query gathers the keys that the indexer picks.

        `gather` maps the numbers of groups of tokens to their keys and values, a row for each
        group. A query also reads its own unfinished group. This needs no sparse kernel.
        """
        graph = self._graph
        group = indexer.group
        tokens = span.tokens
        scores, picks = self._pick_groups(indexer, span)
        groups = scores.shape[1]
        picked = picks.shape[1]
        # The query's own group follows the picks, repeated up to a multiple of KV_PADDING keys.
        tail = KV_PADDING // group - picked % (KV_PADDING // group)

        def own_group(at: Positions) -> Positions:
            """Return the number of each query's unfinished group of tokens, `tail` times over."""
            return np.minimum((at[:, None] + 1) // group, groups - 1).repeat(tail, 1)

        def host_mask(visible_keys: int) -> Node:
            """Return a mask that shows `visible_keys` keys, then the query's unfinished group."""
            columns = np.arange(-visible_keys, tail * group)
            layout = halves(tokens, len(columns))
            return self._by_position(
                "own mask", span, layout, lambda at: mask_of(columns < (at[:, None] + 1) % group)
            )

        own = self._by_position("own group", span, ints(tokens, tail), own_group)
        ids = graph.concat([picks, own], 1).reshape(-1)
        gathered = [x.reshape(tokens, -1, x.shape[1] // group) for x in gather(ids)]
        if span.kv_start >= indexer.budget:  # every pick is visible, so all layers share a mask
            mask = host_mask(picked * group)
        else:
            visible = self._causal_mask(span, group).reshape(tokens, groups, 1)
            picks_mask = graph.op("get_rows", visible, picks).expand(tokens, picked, group)
            mask = graph.concat([picks_mask.reshape(tokens, -1).cast(Type.F16), host_mask(0)], 1)
        each_query = q.reshape(tokens, 1, *q.shape[1:])
        output = self._flash(each_query, gathered, mask.reshape(tokens, 1, 1, -1))
        return output.reshape(*q.shape)

    def _pick_groups(self, indexer: Indexer[Node], tile: Span) -> tuple[Node, Node]:
        """Return the indexer's [queries, groups of tokens] scores, and each query's best groups.

        A group that ends after the query scores -inf.
        """
        graph = self._graph
        groups = tile.kv_end // indexer.group
        queries = rows_of(tile, indexer.queries)
        keys = self._cache(indexer.cache, tile).narrow(0, 0, groups).reshape(groups, 1, -1)
        one = graph.constant(np.ones(1, np.float32))
        if indexer.weights:
            weights = rows_of(tile, indexer.weights)
        else:
            weights = graph.once(("ones", tile.tokens), lambda: one.expand(*queries.shape[:2]))
        visible = self._causal_mask(tile, indexer.group)
        scores = graph.op("lightning_indexer", queries, keys, weights, visible, rank=2)
        name = "groups", indexer.cache.layer
        return scores, self._top_k(scores, indexer.budget // indexer.group, name, tile)

    def _store_index_keys(self, indexer: Indexer[Node]) -> None:
        """Cache the indexer's key for each group of tokens: a pooled key, or its last token's.

        The key of an unfinished group is wrong, but no query sees it.
        """
        keys = indexer.keys
        if not indexer.is_pooled:
            lasts = [self._last_tokens(span, indexer.group) for span in self._batch.spans]
            keys = self._graph.op("get_rows", keys, self._graph.concat(lasts))
        self.store_groups(keys, GroupCache(indexer.cache, indexer.group))

    def _last_tokens(self, span: Span, group: int) -> Node:
        """Return the batch index of the last token of each group that may end in the span.

        A group is `group` positions. An unfinished one gets the span's last token.
        """

        def last_tokens(at: Positions) -> Positions:
            last = np.minimum((group_numbers(at, group) + 1) * group - 1, at[-1])
            return np.asarray(last - at[0] + span.offset, np.int32)

        count = math.ceil(span.tokens / group)
        return self._by_position("last tokens", span, ints(count), last_tokens)
