"""Runners compute experts on the card or on the CPU, once the host has routed a layer."""

import time
import weakref
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from more_itertools import chunked_even
from numpy.typing import NDArray

from evener.planning.memory import EXPERT_BATCH_BYTES
from evener.planning.model_shape import ModelShape
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts.policy import ABSENT
from worker_svc.backends.ggml.experts.routing import Ids
from worker_svc.backends.ggml.experts.source import Stack
from worker_svc.backends.ggml.experts.stored import HostStack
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


class BatchRunner:
    """A batch runner computes any subset of a step's choices on one device."""

    def __init__(self, device: GgmlDevice, top_k: int, kept_programs: int = 0) -> None:
        """`kept_programs` is how many recorded graphs are cached for reuse."""
        self._executor = Executor(device, kept_programs)
        self._top_k = top_k

    def run(self, stack: Stack | HostStack, operands: Operands, slots: Ids) -> None:
        """Launch a step's routed experts from `stack`, the stacked weights, on `operands`.

        `slots` has top-k entries for each token: an expert's index in the stack, or ABSENT to skip.
        """
        choices = np.flatnonzero(slots != ABSENT).astype(np.int32)
        choices = choices[slots[choices].argsort(kind="stable")]
        hidden, width = stack.weights.down.shape[1:]
        max_choices = EXPERT_BATCH_BYTES // (4 * (2 * hidden + 3 * width))
        limit = _MAX_BATCH_CHOICES if stack.slots > _SMALL_STACK_SLOTS else _SMALL_STACK_CHOICES
        for batch in map(np.array, chunked_even(choices, min(max(max_choices, 1), limit))):
            self._run_batch(stack, operands, batch, slots[batch])

    def _run_batch(
        self, stack: Stack | HostStack, operands: Operands, choices: Ids, slots: Ids
    ) -> None:
        """Run some of a step's routed experts in one graph, and write outputs to `operands`.

        Each of `choices` is one token's use of one expert, numbered `token * top_k + rank`. `slots`
        gives that expert's index in `stack`, the weights. A card takes the uses two to a row,
        which CUDA sorts faster. An odd number then repeats the last, whose extra output is dropped.
        """
        count = len(choices)
        order = in_pairs(slots) if self._executor.device.is_card else np.arange(count)[:, None]
        ordered = choices[order].ravel()
        feed = {"tokens": ordered // self._top_k, "slots": slots[order], "rows": ordered[:count]}

        def build(graph: Graph) -> None:
            def fed(name: str) -> Node:
                return graph.input(name, ints(*feed[name].shape), itemgetter(name))

            x = graph.op("get_rows", operands.x, fed("tokens"))
            outputs = run_experts(stack.weights, x.reshape(*order.shape, -1), fed("slots"))
            outputs = outputs.reshape(*x.shape).narrow(0, 0, count)
            graph.keep(graph.op("set_rows", operands.outputs, outputs, fed("rows")))

        self._executor.run(build, feed, key=(stack, operands, order.shape, count))


class Runners:
    """This class runs the experts of steps of up to `tokens` on the card and on the CPU.

    It owns their operands on the card, and a pinned copy for the CPU.
    """

    def __init__(self, card: GgmlDevice, tokens: int, shape: ModelShape) -> None:
        """Allocate the experts' inputs and outputs for `tokens`, on the card and in pinned RAM."""
        assert card.host
        self._card = card
        self.top_k = shape.top_k
        self._row_bytes = 4 * shape.hidden
        self._kept = Executor(card, _KEPT_PROGRAMS)
        self.run_some_on_card = BatchRunner(card, shape.top_k).run
        self._on_cpu = Executor(card.host, _KEPT_PROGRAMS)
        self._host_stacks = weakref.WeakSet[HostStack]()  # that those programs may use
        layouts = Operands.layouts(tokens, shape.top_k, shape.hidden)
        choices = tokens * shape.top_k
        *operands, self._slots = card.allocate_tensors([*layouts, ints(choices)])
        self.operands = Operands(*operands)
        self._pinned = Operands(*(wrap(card.allocate_pinned(x.nbytes), x) for x in layouts))
        self._x_address, self._outputs_address = (x.struct.data for x in self._pinned)
        self._pinned_slots = card.allocate_pinned(4 * choices).view(np.int32)
        self._slots_address = self._pinned_slots.ctypes.data
        # The first has ABSENT for a choice that is the card's, and the second any real slot.
        self._cpu_ids, self._scale_ids = np.zeros((2, choices), np.int32)

    def start_reading_x(self, tokens: int) -> None:
        """Queue the copy of the experts' inputs to the host, in case the CPU gets a miss."""
        self._card.start_read(self.operands.x, 0, self._x_address, tokens * self._row_bytes)

    def run_all_on_card(self, stack: Stack, slots: list[int]) -> None:
        """Launch all of a decode step's routed experts from `stack`, the weights on the card.

        `slots` has top-k entries for each token, each an expert's index in the stack.
        """
        count = len(slots)
        self._pinned_slots[:count] = slots
        self._card.start_write(self._slots, 0, self._slots_address, 4 * count)

        def build(graph: Graph) -> None:
            tokens = count // self.top_k
            x = _first_rows(graph, self.operands.x, tokens)
            ids = graph.lift(self._slots.alias(ints(tokens, self.top_k)))
            graph.compute_into(run_experts(stack.weights, x, ids), self.operands.outputs)

        self._kept.run(build, key=(stack, count))

    def run_on_cpu(self, stack: HostStack, slots: Ids, choices: Sequence[int]) -> float:
        """Compute some of a step's routed experts on the CPU, and return the seconds taken.

        `slots` has top-k entries for each token, each an expert's index in `stack`, the weights in
        RAM. `choices` are the entries to compute. Their outputs are queued for the card.
        """
        if stack not in self._host_stacks:
            self._host_stacks.add(stack)
            # Kept programs would hold on to its memory once RAM has replaced it.
            weakref.finalize(stack, self._on_cpu.forget).atexit = False
        count = len(slots)
        self._cpu_ids[:count] = ABSENT
        self._scale_ids[:count] = 0
        for choice in choices:
            self._cpu_ids[choice] = self._scale_ids[choice] = slots[choice]

        def build(graph: Graph) -> None:
            layout = ints(count // self.top_k, self.top_k)
            x = _first_rows(graph, self._pinned.x, layout.shape[0])
            ids = (graph.lift(wrap(each, layout)) for each in (self._cpu_ids, self._scale_ids))
            graph.compute_into(run_experts(stack.weights, x, *ids), self._pinned.outputs)

        program = self._on_cpu.prepare(build, key=(id(stack), count))
        start_s = time.perf_counter()
        self._on_cpu.launch(program)
        seconds = time.perf_counter() - start_s
        for choice in choices:
            offset = choice * self._row_bytes
            address = self._outputs_address + offset
            self._card.start_write(self.operands.outputs, offset, address, self._row_bytes)
        return seconds


def in_pairs(slots: Ids) -> NDArray[np.intp]:
    """Return the indices of the sorted `slots` in pairs, or singly if a pair would share a slot.

    Slots [3, 3, 5, 8] give [[0, 2], [1, 3]]. With an odd count, the last index comes twice.

    A matrix product takes each row as one token's experts. CUDA sorts the ids one by one if each
    token has one, which takes longer than the product, and 32 at a time if it has two.
    """
    count = len(slots)
    pairs = np.arange(count + count % 2).clip(max=count - 1).reshape(2, -1).T
    first, second = slots[pairs].T
    return pairs if (first != second).all() else np.arange(count)[:, None]


def _first_rows(graph: Graph, tensor: PlacedTensor, rows: int) -> Node:
    """Return a node of the graph that views the first `rows` rows of an f32 matrix."""
    return graph.lift(tensor.alias(floats(rows, tensor.shape[1])))
