"""Runs steps as ggml graphs: decode as one kept program, prefill as a new one for each layer."""

from collections.abc import Generator, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml import recurrent
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.moe import Experts
from worker_svc.backends.ggml.ops import GgmlOps, StageTensors
from worker_svc.backends.ggml.tensor import PlacedTensor, floats
from worker_svc.backends.interface import Floats, Model
from worker_svc.meter import Meter

_KEPT_DECODE_PROGRAMS = 96  # one for each mix of slots and drafts, and a draft layer's


class Executors:
    """Apart, so that a prefill's memory can go back to the expert cache while decode's stays."""

    def __init__(self, device: GgmlDevice) -> None:
        self.decode, self.prefill = Executor(device, _KEPT_DECODE_PROGRAMS), Executor(device)


class GgmlBackend:
    def __init__(
        self,
        model: Model,
        tensors: StageTensors,
        experts: Experts,
        executors: Executors,
        max_decode_tokens: int,
        meter: Meter,
    ) -> None:
        self._model, self._tensors, self.experts = model, tensors, experts
        self.executors, self._meter, self.caches = executors, meter, tensors.caches
        self._device = executors.decode.device
        self.records_ahead = True  # a prefill's next layer, while the device runs this one
        self._decode_input = self._residual(max_decode_tokens)

    def forward(self, batch: Batch, x: Floats | None) -> Generator[None, None, Floats | None]:
        with self.experts.step(batch):
            if batch.is_decode:
                return self._decode(batch, x)
            return (yield from self._prefill(batch, x))

    @property
    def extents(self) -> Sequence[int]:
        return self.caches.extents

    def resize(self, slot: int, tokens: int) -> None:
        if tokens > self.extents[slot]:  # programs hold the rows' addresses
            self.executors.decode.forget()
            self.executors.prefill.forget()
        self.caches.resize(slot, tokens)

    def accept(self, slot: int, drafts: range) -> None:
        def build(graph: Graph) -> None:
            recurrent.accept(graph, self._model.caches, self.caches, slot, drafts)

        self.executors.decode.run(build, None, key=(self._model.layers, slot, drafts))

    def take_routing_counts(self) -> NDArray[np.int64]:
        return self.experts.take_routing_counts()

    def close(self) -> None:
        self.experts.close()
        self._device.synchronize()

    def record(
        self, batch: Batch, layers: range, residual: PlacedTensor, graph: Graph
    ) -> Node | None:
        """These layers, from and to `residual`. The model's last one returns logits instead."""
        target = graph.lift(residual.alias(floats(*self._model.residual_shape(batch.tokens))))
        ops = GgmlOps(graph, batch, self._tensors, self.experts)
        result = self._model.forward(ops, target if layers.start else None, layers)
        if result is None or layers.stop >= self._model.config.layers:
            return result
        graph.store(result, target)
        return None

    def _decode(self, batch: Batch, x: Floats | None) -> Floats | None:
        self._hand_in(self._decode_input, x)
        build = partial(self.record, batch, self._model.layers, self._decode_input)
        key = self._model.layers, batch.spans, len(batch.logit_rows)
        logits = self.executors.decode.run(build, batch, key)
        return self._hand_out(self._decode_input, batch.tokens, logits)

    def _prefill(self, batch: Batch, x: Floats | None) -> Generator[None, None, Floats | None]:
        residual, layers = self._residual(batch.tokens), self._model.layers
        self._hand_in(residual, x)
        builds = [partial(self.record, batch, range(at, at + 1), residual) for at in layers]
        for build, then in zip_longest(builds, builds[1:]):
            ahead = then if self.records_ahead else None
            logits = self.executors.prefill.run(build, batch, then=ahead)
            if then:
                self._device.synchronize()
                yield
        output = self._hand_out(residual, batch.tokens, logits)
        self.executors.prefill.forget()
        return output

    def _residual(self, tokens: int) -> PlacedTensor:
        return self._device.allocate_tensors([floats(*self._model.residual_shape(tokens))])[0]

    def _hand_in(self, residual: PlacedTensor, x: Floats | None) -> None:
        if x is not None:
            with self._meter.timing("handoff_ms"):
                self._device.write(residual, x)

    def _hand_out(
        self, residual: PlacedTensor, tokens: int, logits: Floats | None
    ) -> Floats | None:
        self._device.synchronize()
        if self._model.is_last:
            return logits
        shape = self._model.residual_shape(tokens)
        with self._meter.timing("handoff_ms"):
            return (
                self._device.read(residual, floats(*shape).nbytes).view(np.float32).reshape(shape)
            )
