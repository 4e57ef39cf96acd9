"""Who computes experts once the host has routed a layer: the card, or the host's CPU."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.planning.memory import EXPERT_BATCH_BYTES
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts.policy import ABSENT
from worker_svc.backends.ggml.experts.routing import Ids
from worker_svc.backends.ggml.experts.source import HostExperts, Stack
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.moe import run_experts
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout, floats, ints

_KEPT_PROGRAMS = 1024  # each is a few nodes, for one stack and one number of tokens
_MAX_BATCH_CHOICES = 8192  # CUDA sorts a product's expert ids in shared memory
# With more choices in so small a stack, some of AMD's cards launch a kernel for each expert.
_SMALL_STACK_SLOTS = 64
_SMALL_STACK_CHOICES = 256


class Operands(NamedTuple):
    """A layer's graph leaves `x` here, and goes on once every choice has its row of `outputs`."""

    x: PlacedTensor  # [tokens, hidden]
    outputs: PlacedTensor  # [choices, hidden]

    @staticmethod
    def layouts(tokens: int, top_k: int, hidden: int) -> list[TensorLayout]:
        return [floats(tokens, hidden), floats(tokens * top_k, hidden)]


class CardRunner:
    def __init__(self, card: GgmlDevice, operands: Operands, top_k: int) -> None:
        self._card = card
        self._operands = operands
        self._top_k = top_k
        self._kept = Executor(card, _KEPT_PROGRAMS)
        self._batches = Executor(card)
        choices = operands.outputs.shape[0]
        (self._slots,) = card.allocate_tensors([ints(choices)])
        self._pinned_slots = card.allocate_pinned(4 * choices).view(np.int32)
        self._slots_address = self._pinned_slots.ctypes.data

    def run_all(self, stack: Stack, slots: list[int]) -> None:
        """Launch every choice of a decode step, each with the expert in its slot."""
        count = len(slots)
        self._pinned_slots[:count] = slots
        self._card.start_write(self._slots, 0, self._slots_address, 4 * count)

        def build(graph: Graph) -> None:
            tokens = count // self._top_k
            x = _first_rows(graph, self._operands.x, tokens)
            ids = graph.lift(self._slots.alias(ints(tokens, self._top_k)))
            graph.compute_into(run_experts(stack.weights, x, ids), self._operands.outputs)

        self._kept.run(build, key=(stack, count))

    def run_some(self, stack: Stack, operands: Operands, slots: Ids) -> None:
        """Launch those of a prefill's choices whose slots are not ABSENT."""
        choices = np.flatnonzero(slots != ABSENT).astype(np.int32)
        choices = choices[slots[choices].argsort(kind="stable")]
        hidden, width = stack.weights.down.shape[1:]
        max_choices = EXPERT_BATCH_BYTES // (4 * (2 * hidden + 3 * width))
        limit = _MAX_BATCH_CHOICES if stack.slots > _SMALL_STACK_SLOTS else _SMALL_STACK_CHOICES
        count = math.ceil(len(choices) / min(max(max_choices, 1), limit))
        for batch in np.array_split(choices, count) if count else ():
            self._run_batch(stack, operands, batch, slots[batch])

    def _run_batch(self, stack: Stack, operands: Operands, choices: Ids, slots: Ids) -> None:
        order = in_pairs(slots)
        ordered = choices[order].ravel()

        def build(graph: Graph) -> None:
            x = graph.op("get_rows", operands.x, graph.given(ordered // self._top_k))
            by_token = x.reshape(*order.shape, -1)
            outputs = run_experts(stack.weights, by_token, graph.given(slots[order]))
            outputs = outputs.reshape(*x.shape).narrow(0, 0, len(choices))
            rows = graph.given(ordered[: len(choices)])
            graph.keep(graph.op("set_rows", operands.outputs, outputs, rows))

        self._batches.run(build)


class CpuRunner:
    """It has a pinned copy of the operands, and sends the card the rows that it computes."""

    def __init__(self, card: GgmlDevice, operands: Operands, top_k: int) -> None:
        assert card.host
        self._card = card
        self._operands = operands
        self._top_k = top_k
        self._executor = Executor(card.host, _KEPT_PROGRAMS)
        pinned = (wrap(card.allocate_pinned(x.layout.nbytes), x.layout) for x in operands)
        self._copy = Operands(*pinned)
        self._x_address, self._outputs_address = (x.struct.data for x in self._copy)
        choices, hidden = operands.outputs.shape
        self._row_bytes = 4 * hidden
        self._ids = np.empty(choices, np.int32)  # ABSENT for a choice that is the card's
        self._scale_ids = np.zeros(choices, np.int32)

    def start_reading(self, tokens: int) -> None:
        self._card.start_read(self._operands.x, 0, self._x_address, tokens * self._row_bytes)

    def run(self, host: HostExperts, ids: Ids, choices: Sequence[int]) -> float:
        """Compute these of the step's choices, and return the seconds that it took."""
        count = len(ids)
        self._ids[:count] = ABSENT
        for choice in choices:
            self._ids[choice] = self._scale_ids[choice] = ids[choice]

        def build(graph: Graph) -> None:
            layout = ints(count // self._top_k, self._top_k)
            x = _first_rows(graph, self._copy.x, layout.shape[0])
            slots = (graph.lift(wrap(each, layout)) for each in (self._ids, self._scale_ids))
            graph.compute_into(run_experts(host.weights, x, *slots), self._copy.outputs)

        program = self._executor.prepare(build, key=(host, count))
        start_s = time.perf_counter()
        self._executor.launch(program)
        seconds = time.perf_counter() - start_s
        for choice in choices:
            offset = choice * self._row_bytes
            address = self._outputs_address + offset
            self._card.start_write(self._operands.outputs, offset, address, self._row_bytes)
        return seconds


def in_pairs(slots: Ids) -> NDArray[np.intp]:
    """Arrange choices with rising slots as [tokens, top_k] for a product. The last may come twice.

    CUDA sorts a product's ids one by one if each token has one, which takes longer than the
    product, and 32 at a time if it has two. So choices go in pairs, where their slots differ.
    """
    count = len(slots)
    pairs = np.arange(count + count % 2).clip(max=count - 1).reshape(2, -1).T
    first, second = slots[pairs].T
    return pairs if (first != second).all() else np.arange(count)[:, None]


def _first_rows(graph: Graph, tensor: PlacedTensor, rows: int) -> Node:
    return graph.lift(tensor.alias(floats(rows, tensor.shape[1])))
