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
        """Put a stage together from its loaded parts, and allocate decode's residual stream.

        `max_decode_tokens` is the most tokens in one decode step, drafts included. `workspace` runs
        the graphs, and `meter` collects the time that the residual stream's copies take.
        """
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
        """Run the stage's layers on the residual stream `x`, which is None on the first stage.

        Return the residual stream, or on the last stage any logits. A stage that feeds a draft
        layer returns one flat row instead: its hidden states, then any logits. But given `draft`,
        which prepares that layer's program, a prefill runs it as one more layer and leaves the
        states on the device. A prefill yields wherever another step may overtake it.
        """
        with self.experts.step(batch) as experts:
            if batch.is_decode:
                return self._decode(batch, x, experts)
            return (yield from self._prefill(batch, x, experts, draft))

    @property
    def extents(self) -> Sequence[int]:
        """Return how many tokens of KV cache each slot now has room for."""
        return self.caches.extents

    def resize(self, slot: int, tokens: int) -> None:
        """Let the slot hold this many tokens, and drop recorded graphs if the caches move."""
        if tokens > self.extents[slot]:  # programs hold the rows' addresses
            self.workspace.decode.forget()
            self.workspace.prefill.forget()
        self.caches.resize(slot, tokens)

    def accept(self, slot: int, drafts: range) -> None:
        """Advance the slot's recurrent states over the tokens that verification accepted.

        `drafts` are those tokens' indices in the slot's last step with drafts.
        """

        def build(graph: Graph) -> None:
            for stack in self.caches.state_stacks:
                stack.accept(graph, slot, drafts)

        self.workspace.decode.run(build, key=(self.model.layers, slot, drafts))

    def warm_up_head(self, rows: int) -> None:
        """Multiply `rows` zero vectors by the LM head, so that the card allocates what that takes.

        A card may convert the whole head in its own scratch memory.
        """

        def build(graph: Graph) -> Node:
            x = graph.constant(np.zeros(1, np.float32)).expand(rows, self.model.head.shape[1])
            return graph.op("mul_mat", self.tensors.weights[self.model.head.name], x)

        self.workspace.decode.run(build, key=self.model.head.name)

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return how many tokens each expert has had since the last call."""
        return self.experts.take_routing_counts()

    def close(self) -> None:
        self.experts.close()
        self._device.synchronize()

    def record(
        self, batch: Batch, layers: range, residual: PlacedTensor, experts: Experts, graph: Graph
    ) -> Generator[None, None, Node | None]:
        """Record these layers in `graph`, reading and writing `residual`, and yield after each.

        Return None, unless the layers end the model. Then return the logits, or if the batch asks
        for none, a sum for each token, which shows whether the token's values are finite. A model
        that feeds a draft layer returns one flat row instead: its hidden states, then any logits.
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
        """Run a decode step as one program, which is recorded once and then reused.

        `x` is the residual stream from the stage before, if any. Return the residual stream, or on
        the last stage any logits, packed behind the hidden states if a draft layer needs those.
        """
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
        """Return the key under which a decode graph is cached. Steps with equal keys share one."""
        return self.model.layers, batch.spans, len(batch.logit_rows), experts

    def _prefill(
        self, batch: Batch, x: Floats | None, experts: Experts, draft: PrepareDraft | None
    ) -> Generator[None, None, Floats | None]:
        """Run a prefill as `forward` describes, cut into tiles of tokens that fit one graph."""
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
        """Run all a prefill's tiles of tokens through each layer in turn, and yield per graph.

        Each graph is prepared while the one before it runs. `x` is the incoming residual stream,
        and `draft` prepares a draft layer to run last. Return the outgoing residual stream, or on
        the last stage any logits.
        """
        executor = self.workspace.prefill
        layers = self.model.layers

        def build(layer: int, tile: Tile, graph: Graph) -> Node | None:
            one_layer = range(layer, layer + 1)
            result = finish(self.record(tile.batch, one_layer, tile.residual, experts, graph))
            return self._keep_states(tile, result) if draft and result else result

        def prepare(layer: int, tile: Tile) -> Program:
            """Record the tile's graph for a layer. The one after the last is the draft layer."""
            if draft and layer == layers.stop:
                return draft(tile)
            if layer == layers[0] and x is not None:
                self._upload_residual(tile.residual, x[tile.tokens])
            return executor.prepare(partial(build, layer, tile), tile.batch)

        turns = list(itertools.product([*layers, layers.stop] if draft else layers, tiles))
        decode_recording = self._record_decode_ahead(batch)
        output = np.empty(self.model.residual_shape(batch.tokens), np.float32)
        results = []
        is_packed = self.model.cropped_layer is None and not draft
        program = prepare(*turns[0])
        for (layer, tile), next_turn in itertools.zip_longest(turns, turns[1:]):
            if not executor.is_prepared(program):  # another prefill has run meanwhile
                program = prepare(layer, tile)
            result = executor.launch(program)
            if layer == layers[-1] and self.model.is_last:
                results.append(self._logits(tile.batch, result, is_packed))
            elif layer == layers[-1]:
                self._download_residual(tile.residual, output[tile.tokens])
            if next_turn:
                program = prepare(*next_turn)
                for _ in range(_LAYERS_AHEAD_PER_TURN):
                    next(decode_recording, None)
                self._device.synchronize()
                yield
        return self._joined(tiles, results, is_packed) if self.model.is_last else output

    def _keep_states(self, tile: Tile, packed: Node) -> Node:
        """Store the last hidden states in the tile's residual for a draft layer. Return logits.

        `packed` is one row: the states, then the logits. If the tile needs no logits, the result is
        a sum for each token, which shows whether its values are finite.
        """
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
        """Record the graphs with which the reply will decode alone, and yield after each layer.

        The host has time for that while a card runs the prompt. Nothing is recorded on a CPU stage,
        or for a chunk of a longer prompt.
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
        """Return the last layer's result if it has logits or, with `is_packed`, hidden states.

        Any other result is only a sum for each token. Then return None, or raise if a sum is not
        finite.
        """
        if len(batch.logit_rows) or is_packed:
            return result
        self._device.synchronize()
        if result is not None and not np.isfinite(result).all():
            raise FloatingPointError("The residual stream is not finite.")
        return None

    def _joined(
        self, tiles: list[Tile], results: list[Floats | None], is_packed: bool
    ) -> Floats | None:
        """Join the results of a prefill's tiles into what a single tile would have given.

        A result is logits or None. With `is_packed` it is one row: the hidden states for a draft
        layer, then the logits.
        """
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
