"""Runs a prefill's experts on just the tokens routed to them, wherever their weights are.

A *row* is one choice of one token, numbered `token * top_k + choice`.
"""

import math
from collections.abc import Iterator, Sequence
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


class Wave(NamedTuple):
    stack: Stack
    rows: Indices
    slots: Indices  # of each row's expert in the stack; rising

    def split(self, count: int = 1) -> Iterator["Wave"]:
        """Into at least `count` waves that each fit one product, less any that are empty."""
        count = max(count, -(-len(self.rows) // WAVE_ROWS))
        parts = zip(
            np.array_split(self.rows, count), np.array_split(self.slots, count), strict=True
        )
        return (Wave(self.stack, rows, slots) for rows, slots in parts if len(rows))


class WaveRunner:
    """A layer's graph leaves `x` and `topk_ids` here. Each wave writes its rows of `outputs`."""

    def __init__(
        self,
        device: GgmlDevice,
        top_k: int,
        hidden: int,
        meter: Meter,
        tokens: int,
    ) -> None:
        self._device, self._top_k, self._meter, self.tokens = device, top_k, meter, tokens
        self.x, self.topk_ids, self.outputs = device.allocate_tensors(
            [floats(tokens, hidden), ints(tokens, top_k), floats(tokens * top_k, hidden)]
        )
        assert device.host
        self._on_host, self._on_device = Executor(device.host), Executor(device)

    def read_ids(self, tokens: int) -> Indices:
        return self._device.read(self.topk_ids, tokens * self.topk_ids.struct.nb[1]).view(np.int32)

    def read_x(self, tokens: int) -> Floats:
        data = self._device.read(self.x, tokens * self.x.struct.nb[1])
        return data.view(np.float32).reshape(tokens, -1)

    def run(self, waves: Sequence[Wave]) -> None:
        """Launch these as one graph."""
        # CUDA's work grows with a stack's slots, used or not, so each wave gets just its range.
        ranges = [_aligned_range(wave, self._device.alignment) for wave in waves]
        feed = [
            (wave.rows // self._top_k, wave.slots - span.start, wave.rows)
            for wave, span in zip(waves, ranges, strict=True)
        ]

        def build(graph: Graph) -> None:
            for index, (wave, span) in enumerate(zip(waves, ranges, strict=True)):
                tokens, slots, rows = (
                    _input(graph, ints(len(wave.rows)), index, part) for part in range(3)
                )
                stack = wave.stack.like(
                    graph.lift(x).narrow(0, span.start, len(span)) for x in wave.stack
                )
                outputs = each_alone(stack, graph.op("get_rows", self.x, tokens), slots)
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
            return each_alone(wave.stack.like(map(graph.lift, wave.stack)), tokens, slots)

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


def each_alone(stack: ExpertWeights[Node], x: Node, slots: Node) -> Node:
    """Row i of x through the expert in slots[i]. With one choice a row, no slot can repeat."""
    return run_experts(stack, x, slots.reshape(-1, 1)).reshape(*x.shape)


def _input(graph: Graph, layout: TensorLayout, wave: int, part: int) -> Node:
    return graph.input((wave, part), layout, lambda feed: feed[wave][part])


def _aligned_range(wave: Wave, alignment: int) -> range:
    strides = (x.struct.nb[len(x.shape) - 1] for x in wave.stack)
    step = math.lcm(*(alignment // math.gcd(alignment, stride) for stride in strides))
    return range(int(wave.slots[0]) // step * step, int(wave.slots[-1]) + 1)
