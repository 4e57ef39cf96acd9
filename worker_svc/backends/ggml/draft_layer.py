"""A draft layer runs on ggml's devices in such a way that little crosses the link.

A prefill's states stay on the device, and in decode the device picks the likeliest few tokens.
"""

import math
from collections.abc import Callable, Generator, Sequence
from functools import partial

import numpy as np

from evener.ggml import Type
from evener.models.ops import TokenIds, Weight
from evener.planning.drafts import pruned_head
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.backend import GgmlBackend, Tile
from worker_svc.backends.ggml.executor import Program
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.ops import GgmlOps
from worker_svc.backends.ggml.tensor import TensorLayout, floats
from worker_svc.backends.interface import (
    MAX_CANDIDATES,
    NO_TOKEN,
    Backend,
    Candidates,
    Floats,
    finish,
)
from worker_svc.backends.storage import map_bytes


class GgmlDraftLayer:
    """This class implements `DraftRunner` for ggml's devices."""

    def __init__(self, backend: GgmlBackend) -> None:
        self._backend = backend
        self._model = backend.model
        self._head = _PrunedHead(backend)
        self._states = np.empty(0, np.float32)  # for the pass that is being fed

    def prefill(
        self, main: Backend, batch: Batch, x: Floats | None, following: Callable[[slice], Batch]
    ) -> Generator[None, None, Floats | None]:
        """Prefill the model `main`, then the draft layer on its hidden states. Return any logits.

        `x` is the residual stream from the stage before, if any, and the logits are `main`'s.
        `following` maps a slice of the batch's tokens to the draft layer's batch, in which each
        token is replaced by the next.
        """
        backend = self._backend

        def prepare(tile: Tile) -> Program:
            draft_batch = following(tile.tokens)
            experts = backend.experts.decoding
            record = partial(
                backend.record, draft_batch, self._model.layers, tile.residual, experts
            )
            return backend.workspace.prefill.prepare(
                lambda graph: finish(record(graph)), draft_batch
            )

        assert isinstance(main, GgmlBackend)
        return main.forward(batch, x, prepare)

    def decode(
        self, batch: Batch, states: Floats, own_tokens: Sequence[TokenIds] | None
    ) -> list[Candidates]:
        """Run the draft layer on the hidden `states`, and return each sequence's likeliest tokens.

        The list is empty if the batch asks for no logits. Given `own_tokens`, a sequence scores
        only its entry of those and the vocabulary's first tokens, instead of the whole head.
        """
        is_pruned = own_tokens is not None
        for span, tokens in zip(batch.spans, own_tokens or (), strict=False):
            self._head.hold(span.slot, tokens)
        self._states = states
        rows = len(batch.logit_rows)
        key = self._model.layers, batch.spans, rows, is_pruned
        output = self._backend.workspace.decode.run(
            partial(self._record, batch, is_pruned), batch, key
        )
        if output is None:
            return []

        states = output[:, : self._states[0].size].reshape(self._model.residual_shape(rows))
        picks = output[:, self._states[0].size :].reshape(rows, 2, -1)
        results = []
        for span, state, (columns, logits) in zip(batch.spans, states, picks, strict=True):
            tokens = columns.astype(np.int64)
            if is_pruned:
                tokens = self._head.tokens[span.slot].take(tokens, mode="clip")
            is_token = (tokens != NO_TOKEN) & (tokens < self._model.config.vocabulary)
            results.append(Candidates(state, tokens[is_token], logits[is_token]))
        return results

    def _record(self, batch: Batch, is_pruned: bool, graph: Graph) -> Node | None:
        """Record the draft layer, and return its output, or None if the batch needs no logits.

        Each output row is a hidden state, the indices of the highest logits, and those logits. With
        `is_pruned`, the indices are columns of the pruned LM head, and not token ids.
        """
        backend = self._backend
        ops = _DraftOps(graph, batch, backend, self._head if is_pruned else None)
        layout = floats(*self._model.residual_shape(batch.tokens))
        x = graph.input("states", layout, lambda _: self._states)
        if (packed := self._model.forward(ops, x, self._model.layers)) is None:
            return None
        rows = len(batch.logit_rows)
        state_values = rows * math.prod(layout.shape[1:])
        states = packed.narrow(1, 0, state_values)
        logits = packed.narrow(1, state_values, packed.shape[1] - state_values).reshape(rows, -1)
        columns = graph.op("top_k", logits, min(MAX_CANDIDATES, logits.shape[1]))
        best = graph.op("get_rows", logits.reshape(rows, -1, 1), columns).reshape(rows, -1)
        return graph.concat([states.reshape(rows, -1), columns.cast(Type.F32), best], 1)


class _PrunedHead:
    """A pruned head scores the vocabulary's first tokens, and some others for each slot.

    It reads the first rows in the model's own head, and keeps copies of the others.
    """

    def __init__(self, backend: GgmlBackend) -> None:
        """Set up a small LM head for drafts: the vocabulary's first tokens, and more by slot."""
        stored = backend.model.head
        vocabulary, hidden = stored.shape
        slots = len(backend.extents)
        self._device = backend.workspace.device
        self._whole = backend.tensors.weights[stored.name]
        self._stored_rows = map_bytes(stored, scattered=True).reshape(vocabulary, -1)
        self._common_rows, own_rows = pruned_head(vocabulary)
        layout = TensorLayout(stored.format.id, (own_rows, hidden))
        self._own = self._device.allocate_tensors([layout] * slots)
        # By slot: the token of each column of the logits.
        self.tokens = np.full((slots, self._common_rows + own_rows), NO_TOKEN, np.int64)
        self.tokens[:, : self._common_rows] = np.arange(self._common_rows)

    def hold(self, slot: int, own_tokens: TokenIds) -> None:
        """Put the LM head's rows for `own_tokens` on the device, as the slot's extra tokens.

        One copy covers all that have changed. An entry of `NO_TOKEN` gets a row of zeros.
        """
        held = self.tokens[slot, self._common_rows :]
        changed = np.flatnonzero(held != own_tokens)
        if not len(changed):
            return
        tokens = own_tokens[changed[0] : changed[-1] + 1]
        rows = self._stored_rows[tokens]
        rows[tokens == NO_TOKEN] = 0
        self._device.write(self._own[slot], rows, int(changed[0]) * rows.shape[1])
        held[:] = own_tokens

    def product(self, x: Node, slots: Sequence[int]) -> Node:
        """Return logits for the vocabulary's first tokens, and then for each slot's extra tokens.

        Row n of `x` belongs to `slots[n]`.
        """
        graph = x.graph
        own = [
            graph.op("mul_mat", self._own[slot], x.narrow(0, row, 1))
            for row, slot in enumerate(slots)
        ]
        return graph.concat([graph.op("mul_mat", self._common(graph), x), graph.concat(own)], 1)

    def _common(self, graph: Graph) -> Node:
        """Return the head's first rows, as a view on a card and as an alias on the CPU.

        The CPU's repacked matrices have no views, and CUDA zeroes what follows an alias.
        """
        if not self._device.is_host:
            return graph.lift(self._whole).narrow(0, 0, self._common_rows)
        layout = self._whole.layout._replace(shape=(self._common_rows, self._whole.shape[1]))
        return graph.lift(self._whole.alias(layout))


class _DraftOps(GgmlOps):
    def __init__(
        self, graph: Graph, batch: Batch, backend: GgmlBackend, head: _PrunedHead | None
    ) -> None:
        """Record a draft layer's pass. With `head`, only that part of the vocabulary is scored."""
        super().__init__(graph, batch, backend.tensors, backend.experts.decoding)
        self._head_name = backend.model.head.name
        self._head = head

    def linear(self, x: Node, weight: Weight, overflows_f16: bool = False) -> Node:
        """Multiply by the weight, but use the pruned LM head, if any, in place of the whole one."""
        if self._head and weight.name == self._head_name:
            return self._head.product(x, [span.slot for span in self._batch.spans]) * weight.scale
        return super().linear(x, weight, overflows_f16)
