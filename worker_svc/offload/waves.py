"""Runs a prefill's experts on just the tokens routed to them, wherever their weights are.

A *row* is one choice of one token, numbered `token * top_k + choice`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import ExpertWeights
from evener.planning.memory import WAVE_ROWS
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.moe import run_experts
from worker_svc.backends.ggml.tensor import TensorLayout, floats, ints
from worker_svc.backends.interface import Floats
from worker_svc.meter import Meter
from worker_svc.offload.cache import Stack

Indices = NDArray[np.int32]
Numbers = Sequence[int] | NDArray[np.int64]


class Wave(NamedTuple):
    stack: Stack
    rows: Indices
    slots: Indices  # of each row's expert in the stack; rising

    def order(self) -> NDArray[np.intp]:
        """Its rows' places, as [tokens, choices] for a product. The last may come twice.

        CUDA sorts a product's ids one by one if each token has one, which takes longer than the
        product, and 32 at a time if it has two. So rows go in pairs, where their slots allow.
        """
        count = len(self.slots)
        pairs = np.arange(count + count % 2).clip(max=count - 1).reshape(2, -1).T
        first, second = self.slots[pairs].T
        return pairs if (first != second).all() else np.arange(count)[:, None]


class RowsByExpert:
    def __init__(self, ids: Indices, experts: int) -> None:
        self.counts = np.bincount(ids, minlength=experts)
        self._starts = self.counts.cumsum() - self.counts
        self._rows = np.argsort(ids.astype(np.uint16), kind="stable")  # 16 bits get a radix sort

    def waves(self, stack: Stack, experts: Numbers, slots: Numbers) -> list[Wave]:
        """Of these experts, which have these rising slots. Each fits one product."""
        counts, starts = self.counts.take(experts), self._starts.take(experts)
        places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        if not (count := -(-len(places) // WAVE_ROWS)):
            return []
        columns = self._rows[places], np.repeat(slots, counts)
        parts = (np.array_split(each.astype(np.int32), count) for each in columns)
        return [Wave(stack, *each) for each in zip(*parts, strict=True)]


class WaveRunner:
    """A layer's graph leaves `x` here. Each wave writes its rows of `outputs`."""

    def __init__(
        self,
        device: GgmlDevice,
        top_k: int,
        hidden: int,
        meter: Meter,
        tokens: int,
    ) -> None:
        self._device, self._top_k, self._meter, self.tokens = device, top_k, meter, tokens
        self.x, self.outputs = device.allocate_tensors(
            [floats(tokens, hidden), floats(tokens * top_k, hidden)]
        )
        assert device.host
        self._on_host, self._on_device = Executor(device.host), Executor(device)

    def read_x(self, tokens: int) -> Floats:
        data = self._device.read(self.x, tokens * self.x.struct.nb[1])
        return data.view(np.float32).reshape(tokens, -1)

    def run(self, waves: Sequence[Wave]) -> None:
        """Launch these as one graph, once all earlier graphs have ended."""
        # CUDA's work grows with a stack's slots, used or not, so each wave gets just its range.
        ranges = [_aligned_range(wave, self._device.alignment) for wave in waves]
        feed = []
        for wave, span in zip(waves, ranges, strict=True):
            rows, slots = wave.rows[order := wave.order()], wave.slots[order] - span.start
            feed.append((rows.ravel() // self._top_k, slots, rows.ravel()[: len(wave.rows)]))

        def build(graph: Graph) -> None:
            for index, (wave, span) in enumerate(zip(waves, ranges, strict=True)):
                tokens, slots, rows = (
                    _input(graph, ints(*values.shape), index, part)
                    for part, values in enumerate(feed[index])
                )
                stack = wave.stack.like(
                    graph.lift(x).narrow(0, span.start, len(span)) for x in wave.stack
                )
                outputs = run_rows(stack, graph.op("get_rows", self.x, tokens), slots)
                outputs = outputs.narrow(0, 0, len(wave.rows))
                graph.keep(graph.op("set_rows", self.outputs, outputs, rows))

        if waves:
            self._on_device.run(build, feed)

    def run_on_host(self, wave: Wave, x: Floats) -> None:
        """`x` is the step's input, as the host has read it."""
        count, hidden = len(wave.rows), x.shape[1]

        def compute(graph: Graph) -> Node:
            tokens, slots = (
                _input(graph, floats(count, hidden), 0, 0),
                _input(graph, ints(count), 0, 1),
            )
            return run_rows(wave.stack.like(map(graph.lift, wave.stack)), tokens, slots)

        def scatter(graph: Graph) -> None:
            outputs, rows = (
                _input(graph, floats(count, hidden), 0, 0),
                _input(graph, ints(count), 0, 1),
            )
            graph.keep(graph.op("set_rows", self.outputs, outputs, rows))

        with self._meter.timing("cpu_experts_ms"):
            feed = [(x[wave.rows // self._top_k], wave.slots)]
            outputs = self._on_host.run(compute, feed)
        self._on_device.run(scatter, [(outputs, wave.rows)])


def run_rows(stack: ExpertWeights[Node], x: Node, slots: Node) -> Node:
    """Row i of x through the expert in the i-th of `slots`, which are flat or in unequal pairs."""
    slots = slots.reshape(slots.shape[0], -1)
    return run_experts(stack, x.reshape(*slots.shape, -1), slots).reshape(*x.shape)


def _input(graph: Graph, layout: TensorLayout, wave: int, part: int) -> Node:
    return graph.input((wave, part), layout, lambda feed: feed[wave][part])


def _aligned_range(wave: Wave, alignment: int) -> range:
    strides = (x.struct.nb[len(x.shape) - 1] for x in wave.stack)
    step = math.lcm(*(alignment // math.gcd(alignment, stride) for stride in strides))
    return range(int(wave.slots[0]) // step * step, int(wave.slots[-1]) + 1)
