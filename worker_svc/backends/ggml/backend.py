"""The ggml back end runs a decode step as one kept program, and a prefill as many small ones.

A prefill runs all of its tiles through one layer before it starts the next, so that the layer's
experts are needed on the device only once. Each graph is prepared while the one before it runs.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.pipeline.step import Lane
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.executor import Program
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.moe import Experts, StageExperts
from worker_svc.backends.ggml.ops import GgmlOps, StageTensors
from worker_svc.backends.ggml.tensor import PlacedTensor, floats
from worker_svc.backends.ggml.workspace import Workspace
from worker_svc.backends.interface import Floats, Model, finish
from worker_svc.meter import Meter

# A prefill records the decode graphs for a reply of this many tokens, this many layers a turn.
_EXPECTED_REPLY_TOKENS = 512
_LAYERS_AHEAD_PER_TURN = 3


class Tile(NamedTuple):
    """A tile is the part of a prefill's tokens that one graph takes through a layer."""

    batch: Batch
    tokens: slice  # of the whole step's
    residual: PlacedTensor


PrepareDraft = Callable[[Tile], Program]  # for a draft layer, whose input is the tile's residual


class GgmlBackend:
    def __init__(
        self,
        model: Model,
        tensors: StageTensors,
        experts: StageExperts,
        workspace: Workspace,
        max_decode_tokens: int,
        meter: Meter,
    ) -> None:
        self.model = model
        self.tensors = tensors
        self.caches = tensors.caches
        self.experts = experts
        self.workspace = workspace
        self._device = workspace.device
        self._meter = meter
        layout = floats(*model.residual_shape(max_decode_tokens))
        (self._decode_residual,) = self._device.allocate_tensors([layout])

    def forward(
        self, batch: Batch, x: Floats | None, draft: PrepareDraft | None = None
    ) -> Generator[None, None, Floats | None]:
        """Run the stage's layers, and yield wherever another step may overtake this one.

        Given `draft`, a prefill runs that as one more layer, and returns only the logits.
        """
        with self.experts.step(batch) as experts:
            if batch.is_decode:
                return self._decode(batch, x, experts)
            return (yield from self._prefill(batch, x, experts, draft))

    @property
    def extents(self) -> Sequence[int]:
        return self.caches.extents

    def resize(self, slot: int, tokens: int) -> None:
        if tokens > self.extents[slot]:  # programs hold the rows' addresses
            self.workspace.decode.forget()
            self.workspace.prefill.forget()
        self.caches.resize(slot, tokens)

    def accept(self, slot: int, drafts: range) -> None:
        """Advance the slot's recurrent states over these tokens of its last window of drafts."""

        def build(graph: Graph) -> None:
            for stack in self.caches.state_stacks:
                stack.accept(graph, slot, drafts)

        self.workspace.decode.run(build, key=(self.model.layers, slot, drafts))

    def warm_up_head(self, rows: int) -> None:
        """Multiply by the head, for which a card may convert all of it in its own scratch."""

        def build(graph: Graph) -> Node:
            x = graph.constant(np.zeros(1, np.float32)).expand(rows, self.model.head.shape[1])
            return graph.op("mul_mat", self.tensors.weights[self.model.head.name], x)

        self.workspace.decode.run(build, key=self.model.head.name)

    def take_routing_counts(self) -> NDArray[np.int64]:
        return self.experts.take_routing_counts()

    def close(self) -> None:
        self.experts.close()
        self._device.synchronize()

    def record(
        self, batch: Batch, layers: range, residual: PlacedTensor, experts: Experts, graph: Graph
    ) -> Generator[None, None, Node | None]:
        """Record these layers from and to `residual`, and yield after each.

        The model's last layer returns the logits instead. If the batch asks for none, it returns
        a sum for each token, which shows whether the token's values are finite.
        """
        residual = residual.alias(floats(*self.model.residual_shape(batch.tokens)))
        ops = GgmlOps(graph, batch, self.tensors, experts)
        x = graph.lift(residual) if layers.start else None
        for layer in layers:
            output = self.model.forward(ops, x, range(layer, layer + 1))
            yield
            if output is None:
                return graph.op("sum_rows", x.reshape(batch.tokens, -1)) if x else None
            x = output
        assert x
        if layers.stop >= self.model.config.layers:
            return x
        graph.compute_into(self.model.hand_off(ops, x), residual)
        return None

    def _decode(self, batch: Batch, x: Floats | None, experts: Experts) -> Floats | None:
        if x is not None:
            self._upload_residual(self._decode_residual, x)
        record = partial(self.record, batch, self.model.layers, self._decode_residual, experts)
        key = self._decode_key(batch, experts)
        result = self.workspace.decode.run(lambda graph: finish(record(graph)), batch, key)
        if self.model.is_last:
            return self._logits(batch, result, self.model.cropped_layer is None)
        output = np.empty(self.model.residual_shape(batch.tokens), np.float32)
        self._download_residual(self._decode_residual, output)
        return output

    def _decode_key(self, batch: Batch, experts: Experts) -> tuple[object, ...]:
        return self.model.layers, batch.spans, len(batch.logit_rows), experts

    def _prefill(
        self, batch: Batch, x: Floats | None, experts: Experts, draft: PrepareDraft | None
    ) -> Generator[None, None, Floats | None]:
        batches = batch.tiles(experts.tile_tokens)
        layouts = [floats(*self.model.residual_shape(each.tokens)) for each in batches]
        ends = itertools.accumulate((each.tokens for each in batches), initial=0)
        spans = itertools.starmap(slice, itertools.pairwise(ends))
        with self.workspace.prefilling(batches, layouts) as residuals:
            tiles = list(map(Tile, batches, spans, residuals))
            return (yield from self._run_tiles(batch, tiles, x, experts, draft))

    def _run_tiles(
        self,
        batch: Batch,
        tiles: list[Tile],
        x: Floats | None,
        experts: Experts,
        draft: PrepareDraft | None,
    ) -> Generator[None, None, Floats | None]:
        """Run every tile through each layer in turn, and yield after each graph."""
        executor = self.workspace.prefill
        layers = self.model.layers

        def build(layer: int, tile: Tile, graph: Graph) -> Node | None:
            one = range(layer, layer + 1)
            result = finish(self.record(tile.batch, one, tile.residual, experts, graph))
            return self._keep_states(tile, result) if draft and result else result

        def prepare(layer: int, tile: Tile) -> Program:
            if draft and layer == layers.stop:
                return draft(tile)
            if layer == layers[0] and x is not None:
                self._upload_residual(tile.residual, x[tile.tokens])
            return executor.prepare(partial(build, layer, tile), tile.batch)

        turns = list(itertools.product([*layers, layers.stop] if draft else layers, tiles))
        ahead = self._record_decode_ahead(batch)
        output = np.empty(self.model.residual_shape(batch.tokens), np.float32)
        results = []
        is_packed = self.model.cropped_layer is None and not draft
        program = prepare(*turns[0])
        for (layer, tile), following in itertools.zip_longest(turns, turns[1:]):
            if not executor.is_prepared(program):  # another prefill has run meanwhile
                program = prepare(layer, tile)
            result = executor.launch(program)
            if layer == layers[-1] and self.model.is_last:
                results.append(self._logits(tile.batch, result, is_packed))
            elif layer == layers[-1]:
                self._download_residual(tile.residual, output[tile.tokens])
            if following:
                program = prepare(*following)
                for _ in range(_LAYERS_AHEAD_PER_TURN):
                    next(ahead, None)
                self._device.synchronize()
                yield
        return self._joined(tiles, results, is_packed) if self.model.is_last else output

    def _keep_states(self, tile: Tile, packed: Node) -> Node:
        """Leave the last states in the tile's residual, and return what `record` would without."""
        graph = packed.graph
        tokens = tile.batch.tokens
        rows = len(tile.batch.logit_rows)
        logit_values = rows * self.model.config.vocabulary
        state_values = packed.shape[1] - logit_values
        states = packed.narrow(1, 0, state_values)
        graph.store(states, graph.lift(tile.residual).flat(0, state_values))
        if rows:
            logits = packed.narrow(1, state_values, logit_values)
            return graph.op("cont", logits).reshape(rows, -1)
        return graph.op("sum_rows", states.reshape(tokens, -1))

    def _record_decode_ahead(self, prefill: Batch) -> Iterator[None]:
        """Record the graphs with which the reply will decode alone, a layer at each turn.

        The host has time for that while a card runs a prompt that is one step.
        """
        if prefill.lane is Lane.LONG or not self._device.is_card:
            return
        experts = self.experts.decoding
        for distance in _EXPECTED_REPLY_TOKENS, 0:  # the first may move the scratch, by growing it
            if batch := prefill.decode_after(distance, self.extents):
                key = self._decode_key(batch, experts)
                record = partial(self.record, batch, self.model.layers, self._decode_residual)
                yield from self.workspace.decode.record_ahead(partial(record, experts), key)

    def _logits(self, batch: Batch, result: Floats | None, is_packed: bool) -> Floats | None:
        """Return the last layer's result, unless it only shows whether the values were finite."""
        if len(batch.logit_rows) or is_packed:
            return result
        self._device.synchronize()
        if result is not None and not np.isfinite(result).all():
            raise FloatingPointError("The residual stream is not finite.")
        return None

    def _joined(
        self, tiles: list[Tile], results: list[Floats | None], is_packed: bool
    ) -> Floats | None:
        """Return the tiles' logits, and any states for a draft layer, as one tile's would be."""
        parts = [result for result in results if result is not None]
        if len(parts) < 2:
            return parts[0] if parts else None
        if not is_packed:
            return np.concatenate(parts)
        sizes = (tile.batch.tokens for tile in tiles)
        states, logits = zip(*map(self.model.unpack, parts, sizes), strict=True)
        return np.concatenate([*states, *logits], axis=None)[None]

    def _upload_residual(self, residual: PlacedTensor, x: Floats) -> None:
        with self._meter.timing("handoff_ms"):
            self._device.write(residual, x)

    def _download_residual(self, residual: PlacedTensor, output: Floats) -> None:
        self._device.synchronize()
        with self._meter.timing("handoff_ms"):
            self._device.read_into(output, residual)
