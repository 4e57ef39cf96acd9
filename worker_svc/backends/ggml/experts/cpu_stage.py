"""This module runs a CPU stage's routed experts, where its RAM is too small for them all.

In a large prefill the disk reads all that RAM lacks of a layer into a buffer, while the previous
layer computes. In any other step the graph breaks, and the disk reads the chosen experts that RAM
lacks while the CPU computes the others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import ExpertWeights, Weight
from evener.planning.memory import TILE_TOKENS
from evener.planning.prefill_layout import is_staged
from evener.planning.ram import layer_buffer_bytes
from worker_svc.backends.batch import Batch
from worker_svc.backends.disk import Disk, Reading
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.experts import ram_policy
from worker_svc.backends.ggml.experts.policy import ABSENT, Popularity, Rates
from worker_svc.backends.ggml.experts.ram import ExpertIds, RamTier
from worker_svc.backends.ggml.experts.routing import Ids
from worker_svc.backends.ggml.experts.runners import BatchRunner, Operands
from worker_svc.backends.ggml.experts.stored import HostStack, StoredExperts
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.moe import Experts, cpu_prefill_input, run_experts
from worker_svc.backends.ggml.tensor import floats, ints
from worker_svc.backends.interface import Model
from worker_svc.backends.progress import Progress

_KEPT_PROGRAMS = 2048  # each is a few nodes, for one layer and one number of choices

Finish = Callable[[], Node]


@dataclass(frozen=True)
class _StepExperts:
    start: Callable[[ExpertWeights[Weight], Node, Node], Finish]
    tile_tokens: int = TILE_TOKENS


class TieredExperts:
    """This class runs a CPU stage's routed experts, of which some are in RAM and some on disk."""

    tile_tokens = TILE_TOKENS

    def __init__(
        self,
        model: Model,
        device: GgmlDevice,
        ram_bytes: int,
        routing_counts: Sequence[float],
        max_tokens: int,
        progress: Progress,
    ) -> None:
        """Load into RAM the experts that `routing_counts`, their uses in earlier runs, favour.

        `ram_bytes` also cover any buffers into which a prefill reads layers ahead. `max_tokens` is
        the most tokens in one graph.
        """
        config = model.config
        self._layer_of = {x.down.name: layer for layer, x in enumerate(model.experts.values())}
        self._experts = config.experts
        self._top_k = top_k = config.top_k
        # The model's last layer is not among these, since it routes only the tokens with logits.
        self._full_layers = range(sum(index != model.cropped_layer for index in model.experts))
        layers = [StoredExperts(parts, device) for parts in model.experts.values()]
        self._popularity = Popularity(len(layers), config.experts, top_k, routing_counts)
        self._unobserved: list[ExpertIds] = []

        self.ram = RamTier(device, layers, Disk(uses_file_cache=False), top_k, kept={})
        sizes = [stored.expert_bytes for stored in layers]
        buffer_bytes = int(layer_buffer_bytes(config.experts * max(sizes), ram_bytes))
        self._buffers = [_LayerBuffer(self.ram, layers) for _ in range(2 if buffer_bytes else 0)]
        self._are_buffers_free = bool(self._buffers)
        rates = self._popularity.rates()
        on_card = np.zeros(rates.shape, np.bool_)
        plan = ram_policy.plan_ram(rates, sizes, ram_bytes - buffer_bytes, on_card)
        self.ram.fill(plan, progress)

        self._runner = BatchRunner(device, top_k, _KEPT_PROGRAMS)
        layouts = Operands.layouts(max_tokens, top_k, config.hidden)
        self._operands = Operands(*device.allocate_tensors(layouts))
        self._ids = np.zeros(max_tokens * top_k, np.int32)
        # A staged layer's slots in RAM, and the same with 0 for ABSENT, to look up scales by.
        self._ram_tables = np.zeros((2, config.experts), np.int32)
        self.decoding: Experts = _StepExperts(self._start_routed)

    @contextmanager
    def step(self, batch: Batch) -> Iterator[Experts]:
        """Yield the experts with which to run this batch, and then count its routing.

        One large prefill at a time reads whole layers ahead. Other steps read what they choose.
        """
        is_large = not batch.is_decode and is_staged(batch.tokens, self._experts, self._top_k)
        if is_large and self._are_buffers_free:
            self._are_buffers_free = False
            try:
                yield _StepExperts(self._start_staged)
            finally:
                self._are_buffers_free = True
        else:
            yield self.decoding
        while self._unobserved:  # only now, since the rates are then worked out anew
            self._popularity.observe(self._unobserved.pop())

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return how many tokens each expert has had since the last call."""
        return self._popularity.take_counts()

    def close(self) -> None:
        """Wait for the disk reads that are under way."""
        for buffer in self._buffers:
            buffer.reading.wait()

    def _start_routed(self, weights: ExpertWeights[Weight], x: Node, topk_ids: Node) -> Finish:
        """Begin a layer's routed experts, which the host runs as it gets them from RAM or disk.

        Return a function that the caller is to call once, later in the graph, for the node of the
        experts' outputs.
        """
        return self._break(x, topk_ids, partial(self._serve, self._layer_of[weights.down.name]))

    def _start_staged(self, weights: ExpertWeights[Weight], x: Node, topk_ids: Node) -> Finish:
        """Begin a large prefill's routed experts on `x`, given the router's `topk_ids`.

        The graph runs those in RAM. The host then runs those that were read ahead from disk.

        Return a function that the caller is to call once, later in the graph, for the node of the
        experts' outputs.
        """
        layer = self._layer_of[weights.down.name]
        if layer not in self._full_layers:
            return self._start_routed(weights, x, topk_ids)
        graph = x.graph
        graph.call_first(partial(self._enter, layer))
        finish = self._break(x, topk_ids, partial(self._serve_from_buffer, layer))
        stack = self.ram.stacks[layer].weights

        def look_up(table: Ids) -> Node:
            slots = graph.op("get_rows", wrap(table, ints(len(table), 1)), topk_ids.reshape(-1))
            return slots.reshape(*topk_ids.shape)

        outputs = run_experts(stack, cpu_prefill_input(x, stack), *map(look_up, self._ram_tables))
        graph.compute_into(outputs, self._operands.outputs)
        return finish

    def _break(self, x: Node, topk_ids: Node, serve: Callable[[Ids], None]) -> Finish:
        """Have the graph copy `x` and `topk_ids` to buffers, from which the host runs experts.

        Return a function that adds a stop to the graph, and returns the node of the experts'
        outputs. At that stop the host calls `serve` with the ids, and it fills those outputs in.
        """
        graph = x.graph
        tokens, hidden = x.shape
        ids = self._store(topk_ids)
        graph.compute_into(x, self._operands.x)

        def finish() -> Node:
            graph.call(partial(serve, ids))
            return graph.lift(self._operands.outputs.alias(floats(tokens, self._top_k, hidden)))

        return finish

    def _store(self, topk_ids: Node) -> Ids:
        """Have the graph write its ids to the array that is returned."""
        ids = self._ids[: topk_ids.shape[0] * self._top_k]
        graph = topk_ids.graph
        graph.store(topk_ids, graph.lift(wrap(ids, topk_ids.layout)))
        return ids

    def _serve(self, layer: int, ids: Ids) -> None:
        """Run the chosen experts in groups, while the disk reads the next group into RAM."""
        slot_of = self.ram.slot_of[layer]
        self._unobserved.append(ids + np.intp(layer * self._experts))
        for experts in self.ram.in_turns(layer, np.unique(ids).astype(np.intp), self._worth):
            slots = np.full_like(slot_of, ABSENT)
            slots[experts] = slot_of[experts]
            self._runner.run(self.ram.stacks[layer], self._operands, slots[ids])

    def _enter(self, layer: int) -> None:
        """Start to read this layer and the next, just before this one's graph is launched."""
        for wanted in self._full_layers[layer : layer + 2]:
            self._buffers[wanted % 2].fill(wanted)
        slot_of = self.ram.slot_of[layer]
        self._ram_tables[:] = slot_of, np.maximum(slot_of, 0)

    def _serve_from_buffer(self, layer: int, ids: Ids) -> None:
        """Run those of the chosen experts that RAM lacks, from the buffer that read them ahead."""
        buffer = self._buffers[layer % 2]
        buffer.reading.finish()
        slots = np.where(self.ram.slot_of[layer][ids] == ABSENT, ids, ABSENT)
        self._runner.run(buffer.stacks[layer], self._operands, slots)
        self._keep_hottest(layer, buffer.stacks[layer], ids)

    def _keep_hottest(self, layer: int, buffered: HostStack, ids: Ids) -> None:
        """Count the router's `ids`, and copy newly hot experts into RAM in place of colder ones.

        They come from `buffered`, which has the layer's experts that RAM lacked, each at its id.
        """
        self._popularity.observe(ids + np.intp(layer * self._experts))
        in_ram = self.ram.slot_of[layer] != ABSENT
        lead = self._popularity.one_visit
        for old, new in ram_policy.promotions(self._worth(layer), in_ram, lead):
            self.ram.replace(layer, old, new, partial(buffered.copy, new, self.ram.stacks[layer]))

    def _worth(self, layer: int) -> Rates:
        """Return the share of tokens that each of the layer's experts gets."""
        return np.asarray(self._popularity.rates()[layer])


class _LayerBuffer:
    """A layer buffer holds the experts that RAM lacks of one layer, each in the slot of its id."""

    def __init__(self, ram: RamTier, layers: Sequence[StoredExperts]) -> None:
        """Allocate RAM for any one layer's experts, into which the disk can read ahead."""
        self._ram = ram
        self._disk = Disk(uses_file_cache=False)
        self._layer: int | None = None
        self._is_requested = np.zeros(layers[0].count, np.bool_)  # from the disk, for that layer
        self.reading = Reading([])
        memory = np.empty(max(stored.host_bytes(stored.count) for stored in layers), np.uint8)
        self.stacks = [HostStack.within(memory, stored, stored.count) for stored in layers]

    def fill(self, layer: int) -> None:
        """Start to read what is missing of this layer, which grows if other steps evict experts."""
        if layer != self._layer:
            self.reading.wait()
            self.reading = Reading([])
            self._layer = layer
            self._is_requested.fill(False)
        is_missing = (self._ram.slot_of[layer] == ABSENT) & ~self._is_requested
        if missing := np.flatnonzero(is_missing).tolist():
            self._is_requested |= is_missing
            started = self._disk.start(self.stacks[layer].reads(missing, missing))
            self.reading = Reading([*self.reading.pieces, *started.pieces])
