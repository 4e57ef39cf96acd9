"""With `--kv-resident`, a sparse layer's KV cache lies in RAM, and the card holds some pages.

A page is one of the indexer's groups. The card's pages are only ever copies, so this is exact.
Each tile of a prefill uploads the layer's rows so far. A decode step breaks its graph once the
indexer has picked, and the host uploads the pages that are missing.
"""

import ctypes
import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from evener.models.cache_spec import CacheKey, TokenCache
from worker_svc.backends.batch import Span
from worker_svc.backends.ggml.caches import PooledCache
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.tensor import GgmlTensor, PlacedTensor, TensorLayout, ints
from worker_svc.backends.interface import Bytes

Indices = NDArray[np.int32]

_ABSENT = -1


class PageTable:
    """A table says which of one slot's groups are on the card. The least recently used make way."""

    def __init__(self, groups: int, pages: int) -> None:
        """Track which of a slot's `groups` of tokens lie in the card's `pages`, one to a page."""
        self._page_of = np.full(groups, _ABSENT, np.int32)
        self._group_in = np.full(pages, _ABSENT, np.int32)
        self._used_at = np.zeros(pages, np.int64)
        self._clock = 0

    def admit(self, groups: Indices) -> tuple[Indices, Indices]:
        """Give each of these groups of tokens a page on the card, evicting the least recently used.

        Return the groups that had none, and so must be uploaded, and their new pages.
        """
        self._clock += 1
        pages = self._page_of[groups]
        self._used_at[pages[pages != _ABSENT]] = self._clock
        missed = np.unique(groups[pages == _ABSENT])
        freed = np.argpartition(self._used_at, len(missed) - 1)[: len(missed)].astype(np.int32)
        displaced = self._group_in[freed]
        self.evict(displaced[displaced != _ABSENT])
        self._page_of[missed] = freed
        self._group_in[freed] = missed
        self._used_at[freed] = self._clock
        return missed, freed

    def pages_of(self, groups: Indices) -> Indices:
        """Return the page of the card's KV cache that holds each of these groups of tokens."""
        return self._page_of[groups]

    def evict(self, groups: Indices | slice) -> None:
        """Free the card's pages that hold any of these groups of tokens."""
        pages = self._page_of[groups]
        pages = pages[pages != _ABSENT]
        self._page_of[groups] = _ABSENT
        self._group_in[pages] = _ABSENT
        self._used_at[pages] = 0


class HostCache(PooledCache):
    """This cache lies on the host, and a change to its rows evicts their pages from the card."""

    def __init__(
        self,
        card: GgmlDevice,
        layout: TensorLayout,
        spec: TokenCache,
        extents: Sequence[int],
        tables: Sequence[PageTable],
        group: int,
    ) -> None:
        """Allocate a KV cache in host RAM, in which each slot gets its `extents` entry of tokens.

        `tables` say, by slot, which pages of `group` tokens have copies on the card.
        """
        assert card.host
        (tensor,) = card.host.allocate_tensors([layout])
        super().__init__(card.host, tensor, spec, extents)
        self._card = card
        self._tables = tables
        self._group = group
        memory = (ctypes.c_uint8 * layout.nbytes).from_address(tensor.struct.data)
        self._bytes = np.frombuffer(memoryview(memory), np.uint8).reshape(-1, self.row_bytes)

    def rows(self, slot: int) -> Bytes:
        """Return a writable view of all the slot's rows in host RAM, as [rows, row_bytes]."""
        _, start, rows = self._extents[slot]
        return self._bytes[start : start + rows]

    def node(self, graph: Graph, span: Span) -> Node:
        """Return a copy on the card of the slot's cache up to the span's end, for a prefill.

        The copy is uploaded before the graph runs, and the span's new rows are downloaded after.
        """
        self._card.synchronize()  # CUDA zeroes a quantised input's guard at once, off the stream
        kind, (_, width) = self.tensors[0].layout
        layout = TensorLayout(kind, (span.kv_end, width))
        copy = graph.input((self, span), layout, lambda _: self.rows(span.slot)[: span.kv_end])
        graph.call_last(partial(self._read_back, GgmlTensor(copy.pointer, 2, None), span))
        return copy

    def write(self, slot: int, rows: Bytes, first_row: int = 0) -> None:
        """Overwrite the slot's rows from `first_row` on, and evict the card's stale copies."""
        self.rows(slot)[first_row : first_row + len(rows)] = rows
        self._evict(slot, first_row, first_row + len(rows))

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copy the first `rows` rows of slot `source` to slot `target`."""
        self.write(target, self.rows(source)[:rows])

    def zero(self, slot: int, first_row: int = 0) -> None:
        """Zero a slot's KV rows from `first_row` on, and drop the card's copies of them."""
        super().zero(slot, first_row)
        self._tables[slot].evict(slice(first_row // self._group, None))

    def _evict(self, slot: int, start: int, end: int) -> None:
        """Evict from the card the slot's pages that hold any token from `start` up to `end`."""
        self._tables[slot].evict(slice(start // self._group, math.ceil(end / self._group)))

    def _read_back(self, copy: GgmlTensor, span: Span) -> None:
        """Download the span's new rows from the card's copy of the cache."""
        rows = self._card.read(copy, span.tokens * self.row_bytes, span.position * self.row_bytes)
        self.write(span.slot, rows.reshape(span.tokens, -1), span.position)


class ResidentKv:
    """One layer's caches lie on the host, and some of their pages on the card."""

    def __init__(
        self,
        card: GgmlDevice,
        caches: Mapping[CacheKey, tuple[TokenCache, TensorLayout]],
        extents: Sequence[int],
        *,
        group: int,
        capacity: int,
        resident_tokens: int,
        row_tokens: int,  # the most in one row of a decode step
    ) -> None:
        """Allocate a layer's caches in host RAM, and `resident_tokens` a slot of pages on the card.

        A page is `group` tokens. `extents` are the tokens that each slot has room for now, and
        `capacity` is the most that one can have.
        """
        self._card = card
        self._group = group
        pages = resident_tokens // group
        self._tables = [PageTable(capacity // group, pages) for _ in extents]
        self.caches: dict[CacheKey, HostCache] = {}
        self._pages: dict[CacheKey, list[PlacedTensor]] = {}  # by slot, as [pages, values]
        # A graph leaves a row's new tokens, positions and picks, and gets the picks' pages back.
        self._new_rows: dict[CacheKey, PlacedTensor] = {}
        indices = card.allocate_tensors([ints(row_tokens), ints(pages), ints(pages)])
        self._positions, self._picks, self._picked_pages = indices
        for key, (spec, layout) in caches.items():
            self.caches[key] = HostCache(card, layout, spec, extents, self._tables, group)
            paged = [TensorLayout(layout.type, (pages, group * spec.width))] * len(extents)
            new_rows = TensorLayout(layout.type, (row_tokens, spec.width))
            self._new_rows[key], *self._pages[key] = card.allocate_tensors([new_rows, *paged])

    def gather(
        self, slot: int, new: Mapping[CacheKey, Node], positions: Node, groups: Node
    ) -> list[Node]:
        """Store a slot's `new` keys and values at `positions`, and gather these `groups` of tokens.

        Return a tensor for each cache, with a row of f32 for each group. The graph pauses here,
        while the host uploads the groups that the card lacks.
        """
        graph = groups.graph
        (tokens,) = positions.shape
        (count,) = groups.shape
        in_order = graph.arange(tokens)
        for key, rows in new.items():
            graph.keep(
                graph.op("set_rows", self._new_rows[key], rows.reshape(tokens, -1), in_order)
            )
        graph.store(positions, graph.lift(self._positions).narrow(0, 0, tokens))
        graph.store(groups, graph.lift(self._picks).narrow(0, 0, count))
        graph.call(partial(self._fetch, slot, tokens, count))
        pages = graph.lift(self._picked_pages).narrow(0, 0, count)
        return [graph.op("get_rows", self._pages[key][slot], pages) for key in new]

    def _fetch(self, slot: int, tokens: int, count: int) -> None:
        """Between two graphs, download the slot's new `tokens`, and upload the pages that it lacks.

        The first graph left `count` numbers of the groups of tokens that attention will read. The
        second is told which page holds each.
        """
        card = self._card
        table = self._tables[slot]
        (position,) = card.read(self._positions, 4).view(np.int32)
        for key, cache in self.caches.items():
            rows = card.read(self._new_rows[key], tokens * cache.row_bytes)
            cache.write(slot, rows.reshape(tokens, -1), position)
        groups = card.read(self._picks, 4 * count).view(np.int32)
        missed, freed = table.admit(groups)
        for key, cache in self.caches.items():
            by_group = cache.rows(slot).reshape(-1, self._group * cache.row_bytes)
            for group, page in zip(missed.tolist(), freed.tolist(), strict=True):
                card.write(self._pages[key][slot], by_group[group], page * by_group.shape[1])
        card.write(self._picked_pages, table.pages_of(groups))
