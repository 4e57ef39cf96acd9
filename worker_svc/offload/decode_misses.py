"""What the host does at a decode step's graph break, while the card runs the layer's hits.

This happens in every layer of every token, so it allocates no buffer, wakes no other thread, and
replays kept graphs whose operands it fills in place. With no miss it is one wait and one lookup.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.ggml import Type
from evener.planning import memory
from worker_svc.backends.ggml.device import GgmlDevice, wrap
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout, floats, ints
from worker_svc.backends.interface import Bytes
from worker_svc.meter import Meter
from worker_svc.offload.cache import ExpertCache, Stack
from worker_svc.offload.host_experts import MOST_GUARD_BYTES, HostExperts
from worker_svc.offload.policy import ABSENT, LinkShare
from worker_svc.offload.waves import run_rows

_KEPT_PROGRAMS = 1024  # each is a few nodes, for one stack and number of rows
_INDEX_ALIGNMENT = 64  # in values. Vulkan binds tensors at multiples of up to 256 bytes

Miss = tuple[int, list[int]]  # an expert, and the rows that chose it


class _Mirrored(NamedTuple):
    """A tensor on the device, and as many bytes of pinned host memory."""

    tensor: PlacedTensor
    data: Bytes
    address: int

    def view(self, kind: Any, *shape: int, offset: int = 0) -> NDArray[Any]:
        return np.ndarray(shape, kind, self.data, offset)


class DecodeMisses:
    """A layer's graph leaves `x` and `topk_ids` here, and its hits in `outputs`.

    A *row* of that is one choice of one token, numbered `token * top_k + choice`.
    """

    def __init__(
        self,
        device: GgmlDevice,
        layers: Sequence[HostExperts],
        cache: ExpertCache,
        share: LinkShare,
        *,
        tokens: int,
        top_k: int,
        hidden: int,
        link_gbps: float,
        meter: Meter,
    ) -> None:
        assert device.host
        self._device, self._layers, self._cache, self._share = device, layers, cache, share
        self._top_k, self._link_gbps, self._meter = top_k, link_gbps, meter
        self._on_host = Executor(device.host, _KEPT_PROGRAMS)
        self._on_device = Executor(device, _KEPT_PROGRAMS)
        rows = tokens * top_k
        self._index_stride = stride = rows + -rows % _INDEX_ALIGNMENT

        # The ids and the input lie together, so that one copy brings both.
        self._routed = self._mirror(4 * (stride + tokens * hidden))
        self.topk_ids = self._routed.tensor.alias(ints(tokens, top_k))
        self.x = self._routed.tensor.alias(floats(tokens, hidden), 4 * stride)
        self._ids = self._routed.view(np.int32, rows)
        x = self._routed.view(np.float32, tokens, hidden, offset=4 * stride)
        self._host_x = wrap(x, floats(tokens, hidden))

        self._outputs, self._row_bytes = self._mirror(4 * rows * hidden), 4 * hidden
        self.outputs = self._outputs.tensor.alias(floats(rows, hidden))
        self._host_outputs = wrap(self._outputs.data, floats(rows, hidden))

        # For each missed row: its token, its expert's slot, and its own number.
        self._indices = self._mirror(3 * 4 * stride)
        self._link_indices = self._indices.view(np.int32, 3, stride)
        self._host_indices = np.zeros((3, stride), np.int32)

        largest = max(layer.expert_bytes for layer in layers)
        self._bay_bytes = min(max(memory.DECODE_BAY_BYTES, largest), largest * rows)
        self._bay = self._mirror(self._bay_bytes + MOST_GUARD_BYTES)

    def start_reading(self, tokens: int) -> None:
        """Queue the copy of the routing and the input, ahead of the graph of the hits."""
        nbytes = 4 * self._index_stride + tokens * self._row_bytes
        self._device.start_read(self._routed.tensor, self._routed.address, nbytes)

    def serve(self, layer: int, tokens: int) -> None:
        """Share the misses between the link and the host's CPU, which work at once."""
        self._device.wait_for_read()
        ids = self._ids[: tokens * self._top_k]
        slots = self._cache.slot_of[layer].take(ids).tolist()
        if ABSENT not in slots:
            return
        rows_of: dict[int, list[int]] = {}
        for row, expert in enumerate(ids.tolist()):
            if slots[row] == ABSENT:
                rows_of.setdefault(expert, []).append(row)
        misses = sorted(rows_of.items(), key=lambda miss: -len(miss[1]))
        fetches, host = self._share.fetches(len(misses)), self._layers[layer]
        per_load = self._bay_bytes // host.expert_bytes
        loads = [misses[at : min(at + per_load, fetches)] for at in range(0, fetches, per_load)]

        run_load = self._start_load(host, loads[0]) if loads else None
        if computed := misses[fetches:]:
            self._compute(layer, computed)
        if run_load:
            run_load()
        for load in loads[1:]:
            self._device.synchronize()  # until then the bay is in use
            self._start_load(host, load)()

    def _compute(self, layer: int, misses: Sequence[Miss]) -> None:
        start_s = time.perf_counter()
        rows = self._fill(self._host_indices, misses)

        def build(graph: Graph) -> None:
            indices = wrap(self._host_indices.reshape(-1).view(np.uint8))
            stack, x, outputs = self._layers[layer].stack, self._host_x, self._host_outputs
            self._record(graph, stack, indices, len(rows), x, outputs)

        self._on_host.run(build, None, (layer, len(rows)))
        self._meter.add(cpu_experts_ms=1e3 * (time.perf_counter() - start_s))
        self._device.wait_for_graphs()  # the hits' graph writes junk to these rows
        (tensor, _, address), nbytes = self._outputs, self._row_bytes
        for row in rows:
            self._device.start_write(tensor, address + row * nbytes, nbytes, row * nbytes)

    def _start_load(self, host: HostExperts, misses: Sequence[Miss]) -> Callable[[], None]:
        """Send these experts to the bay. Returns what runs them there."""
        device, bay, experts = self._device, self._bay, [expert for expert, _ in misses]
        parts = list(host.parts(bay.tensor, experts))
        if host.is_pinned:
            for copy in (copy for part in parts for copy in part.copies()):
                device.start_write(*copy)
        else:
            for part in parts:
                part.stage(bay.data[part.offset :])
            device.start_write(bay.tensor, bay.address, sum(part.nbytes for part in parts))
        rows = self._fill(self._link_indices, [(slot, x[1]) for slot, x in enumerate(misses)])
        device.start_write(self._indices.tensor, self._indices.address, len(self._indices.data))

        def build(graph: Graph) -> None:
            stack = host.stack_in(bay.tensor, len(experts))
            self._record(graph, stack, self._indices.tensor, len(rows), self.x, self.outputs)

        def run() -> None:
            start_s, nbytes = time.perf_counter(), len(experts) * host.expert_bytes
            device.synchronize()
            self._meter.add(
                link_wait_ms=1e3 * (time.perf_counter() - start_s),
                link_bytes=nbytes,
                link_busy_ms=nbytes / self._link_gbps / 1e6,  # ggml cannot time a queued copy
            )
            self._on_device.run(build, None, (host.format, len(experts), len(rows)))

        return run

    def _fill(self, indices: NDArray[np.int32], misses: Sequence[Miss]) -> list[int]:
        """Returns the rows. Here a miss names a slot, of whichever stack is to be used."""
        rows = [row for _, its_rows in misses for row in its_rows]
        slots = [slot for slot, its_rows in misses for _ in its_rows]
        indices[:, : len(rows)] = [row // self._top_k for row in rows], slots, rows
        return rows

    def _record(
        self,
        graph: Graph,
        stack: Stack,
        indices: PlacedTensor,
        count: int,
        x: PlacedTensor,
        outputs: PlacedTensor,
    ) -> None:
        def index(which: int) -> Node:
            return graph.lift(indices.alias(ints(count), 4 * which * self._index_stride))

        chosen = graph.op("get_rows", x, index(0))
        results = run_rows(stack.like(map(graph.lift, stack)), chosen, index(1))
        graph.keep(graph.op("set_rows", outputs, results, index(2)))

    def _mirror(self, nbytes: int) -> _Mirrored:
        (tensor,) = self._device.allocate_tensors([TensorLayout(Type.I8, (nbytes,))])
        data = self._device.allocate_pinned(nbytes)
        return _Mirrored(tensor, data, data.ctypes.data)
