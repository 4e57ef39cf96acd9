"""Kernels serve a decode step's misses inside its one graph, so the card never waits for Python.

Before the step the host gives the card the cache's table, some slots to spare and the link's share.
Afterwards it learns what the card fetched, and enters that in the table.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import triton
from more_itertools import flatten
from numpy.typing import NDArray

from evener.ggml import Type
from evener.planning.model_shape import ModelShape
from worker_svc.backends.ggml.experts.cache import ExpertCache
from worker_svc.backends.ggml.experts.doorbells import MAX_CHOICES, Doorbells
from worker_svc.backends.ggml.experts.policy import ABSENT, LinkShare
from worker_svc.backends.ggml.experts.routing import Ids
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.kernels.fetch import collect, fetch
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.kernels.matrices import row_stride
from worker_svc.backends.ggml.moe import run_experts
from worker_svc.backends.ggml.tensor import TensorLayout, ints

_MAX_PARTS = 12  # three matrices, each with its scales and biases
_WORD_BYTES = 4
_BLOCK_WORDS = 4096
_MAX_COPYING_PROGRAMS = 64  # with a block each they have 1 MiB under way, which fills any link
_MAX_POLLS = 2**22  # each crosses the link and returns, so these take five seconds or more
_MIN_VECTOR = 16


class InGraphMisses:
    """This class records the kernels that serve decode misses, and books what they did."""

    def __init__(
        self, source: ExpertSource, cache: ExpertCache, share: LinkShare, shape: ModelShape
    ) -> None:
        """Allocate the tables for the kernel that copies decode's missed experts to the card.

        `source` has the card and each layer's experts in RAM, `cache` has those on the card, and
        `share` divides the misses between the link and the CPU.
        """
        self._source = source
        self._cache = cache
        self._share = share
        self._top_k = shape.top_k
        self._expert_bytes = [stored.expert_bytes for stored in source.layers]
        self._doorbells = Doorbells(source, shape.top_k, shape.hidden)  # to call on the CPU
        # The cache has several pools, whose slots the kernel numbers in one series.
        self._pools = list(dict.fromkeys(cache.pool_of.values()))
        *starts, slots = itertools.accumulate((x.plan.slots for x in self._pools), initial=0)
        self._first_slots = dict(zip(self._pools, starts, strict=True))
        self._row_of_layer = np.argsort([x for pool in self._pools for x in pool.plan.layers])
        self._fetch_counts = np.zeros((0, 0), np.int32)  # of the step that was last prepared
        # The kernel flags each slot that it fetches into, and every step starts from these zeros.
        self._none_overwritten = np.zeros(slots, np.int32)

        # For each layer's matrices and biases: the address on the card, that in RAM, and the size.
        parts = TensorLayout(Type.I64, (len(source.layers), 3, _MAX_PARTS))
        layouts = parts, ints(*cache.slot_of.shape)
        self._parts, self._ram_slot_of = source.card.allocate_tensors(layouts)
        self._ram_version: int | None = None  # that those two describe

    @staticmethod
    def suits(source: ExpertSource, cache: ExpertCache) -> bool:
        """Return whether a kernel can fetch all of `source`'s experts from RAM into `cache`.

        Each expert must be whole 32-bit words, and each layer must have slots in the cache.
        """
        sizes = (nbytes for host in source.layers for nbytes in host.part_bytes)
        is_in_words = not any(nbytes % _WORD_BYTES for nbytes in sizes)
        return is_in_words and len(cache.pool_of) == len(source.layers)

    @property
    def has_all_in_reach(self) -> bool:
        """Return whether pinned RAM now has every expert that a step could miss."""
        return self._source.ram.is_pinned and self._cache.avoids_disk

    def can_serve(self, tokens: int) -> bool:
        """Return whether the kernel could fetch every miss of a step of so many tokens now."""
        if not self.has_all_in_reach:
            return False
        choices = tokens * self._top_k
        return choices <= MAX_CHOICES and all(x.can_land(choices) for x in self._pools)

    def start(self, layer: int, x: Node, ids: Node) -> Callable[[], Node]:
        """Record the kernel that fetches a layer's misses, or else hands them to the CPU.

        Return the function that records the experts' products, and the wait for the CPU's outputs.
        The card and the CPU signal each other through `doorbells`, flags in pinned memory.
        """
        graph = x.graph
        tokens, hidden = x.shape
        choices = tokens * self._top_k
        layers, tables, width = graph.once(self, partial(self._begin, graph, choices))
        layers.append((layer, tokens))
        doorbells = self._doorbells
        bell = doorbells.bells[layer : layer + 1]
        pool = self._cache.pool_of[layer]
        host = self._source.layers[layer]
        blocks = math.ceil(max(host.part_bytes) / (_WORD_BYTES * _BLOCK_WORDS))
        routed = run_kernel(
            *(graph, fetch, [min(blocks, _MAX_COPYING_PROGRAMS)], ints(2, choices)),
            *(ids, x.contiguous(), *tables, self._parts, self._ram_slot_of),
            *(doorbells.reports[layer], doorbells.x, bell["rung"]),
            *(layer, host.count, self._first_slots[pool], int(pool.is_whole)),
            *(choices, self._top_k, row_stride(ids), width),
            *(tokens * hidden, len(host.part_bytes)),
            warps=8,
            CHOICES=max(triton.next_power_of_2(width), _MIN_VECTOR),
            MAX_CHOICES=MAX_CHOICES,
            MAX_PARTS=_MAX_PARTS,
            BLOCK=_BLOCK_WORDS,
        )
        graph.keep(routed)

        def finish() -> Node:
            slots = routed.narrow(0, 0, 1).reshape(tokens, self._top_k)
            return run_kernel(
                *(graph, collect, [choices], run_experts(pool.stack.weights, x, slots), routed),
                *(doorbells.outputs, bell["answered"], doorbells.has_stalled),
                *(choices, hidden, _MAX_POLLS),
                warps=8,
                BLOCK=_BLOCK_WORDS,
            )

        return finish

    def settle(self, log: Ids) -> int:
        """Enter the step's fetches in the cache and its routing in `log`, and return its misses.

        A step that failed must be settled too, since the card may have overwritten slots.
        """
        layers = self._doorbells.stop()
        if not layers:
            return 0
        width = min(log.shape[1], MAX_CHOICES)
        reports = self._doorbells.reports[:, :, :width]
        ids, slots, cpu_ids, _ = reports.swapaxes(0, 1)
        log[layers, :width] = ids[layers]
        return self._settle_fetches(ids, slots) + self._settle_cpu(cpu_ids)

    def _settle_fetches(self, ids: Ids, slots: Ids) -> int:
        """Tell the expert cache which missed experts the kernels fetched, and return how many.

        Both arrays are [layers, tokens x top-k]. `ids` has the routed experts, and `slots` where
        in the cache each was fetched to, or ABSENT if it was not.
        """
        landings = _entries(slots)
        nbytes = 0
        for layer, choice, slot in landings:
            self._cache.pool_of[layer].land(layer, ids.item(layer, choice), slot)
            nbytes += self._expert_bytes[layer]
        self._source.card.count_kernel_reads(nbytes)
        self._source.meter.add_fetch(nbytes, self._share.link_gbps)
        return len(landings)

    def _settle_cpu(self, ram_slots: Ids) -> int:
        """Note the CPU's rate on the misses that it computed, and return how many those were.

        `ram_slots` is [layers, tokens x top-k]. It has each such expert's place in RAM, and ABSENT
        for those that the card computed.
        """
        choices = _entries(ram_slots)
        if experts := {(layer, ram_slot) for layer, _, ram_slot in choices}:
            layers = list({layer for layer, _ in experts})
            busy_ns = int(self._doorbells.bells["busy_ns"].take(layers).sum())
            nbytes = sum(self._expert_bytes[layer] for layer, _ in experts)
            self._share.cpu.add(nbytes, max(busy_ns, 1) / 1e9)
            self._source.meter.add(cpu_experts_ms=busy_ns / 1e6)
        return len(choices)

    def _begin(self, graph: Graph, width: int) -> tuple[list[tuple[int, int]], list[Node], int]:
        """Set up a graph at its first MoE layer, which has `width` choices of experts.

        Return a list to which each layer adds its (index, tokens), the fetch kernel's input tables,
        and `width`. Only a model's last layer can have fewer choices than the first.
        """
        layers: list[tuple[int, int]] = []
        graph.call_first(lambda: self._doorbells.start(layers, self._needs_cpu()))
        graph.call_first(self._describe_ram)
        graph.call_last(self._doorbells.finish)
        count = len(self._source.layers)
        slot_of = self._cache.slot_of
        fills = [
            (slot_of.size, lambda _: slot_of),
            (self._none_overwritten.size, lambda _: self._none_overwritten),
            (count * width, lambda _: self._spare_slots(width)),
            (count * (width + 1), lambda _: self._share_out(width)),
        ]
        return layers, [graph.input(object(), ints(size), fill) for size, fill in fills], width

    def _describe_ram(self) -> None:
        """Tell the card where the experts lie in RAM, if that has changed."""
        ram = self._source.ram
        if ram.version == self._ram_version:
            return
        self._ram_version = ram.version
        parts = np.zeros(self._parts.shape, np.int64)
        for layer, stack in ram.stacks.items():
            targets = [part.struct.data for part in self._cache.pool_of[layer].stack.raw]
            words = [nbytes // _WORD_BYTES for nbytes in stack.stored.part_bytes]
            parts[layer, :, : len(words)] = targets, stack.addresses, words
        self._source.card.write(self._parts, parts)
        self._source.card.write(self._ram_slot_of, ram.slot_of)

    def _share_out(self, width: int) -> NDArray[np.int32]:
        """Return and keep this step's split of the misses between the link and the CPU.

        Entry [layer, n] is how many of n missed experts the card fetches, for n up to `width`.
        """
        self._fetch_counts = self._share.fetch_counts(len(self._source.layers), width)
        return self._fetch_counts

    def _needs_cpu(self) -> bool:
        """Return whether the link would leave any miss of the prepared step to the CPU."""
        counts = self._fetch_counts
        return bool((counts < np.arange(counts.shape[1])).any())

    def _spare_slots(self, width: int) -> NDArray[np.int32]:
        """Return the cache slots to which each layer may fetch misses, as [layers, width]."""
        dealt = flatten(pool.deal_landing_slots(width) for pool in self._pools)
        return np.fromiter(dealt, np.int32).reshape(-1, width)[self._row_of_layer]


def _entries(report: Ids) -> list[tuple[int, int, int]]:
    """Return (row, column, value) for each entry of a [layers, tokens x top-k] array but ABSENT."""
    layers, choices = np.nonzero(report != ABSENT)
    values = report[layers, choices]
    return list(zip(layers.tolist(), choices.tolist(), values.tolist(), strict=True))
