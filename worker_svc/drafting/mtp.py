"""Propose drafts with the model's own draft layer (multi-token prediction, MTP).

At position t the layer takes the model's last state there and the token at t + 1, and scores the
token at t + 2. Its own state and its draft then stand in for those two, one position on. It keeps
a KV cache like any layer, so it follows every token, whether or not a draft is wanted.
"""

import itertools
from collections.abc import Callable, Generator, Sequence

import numpy as np

from evener.models.ops import TokenIds
from evener.pipeline.decode_loop import RowSamples
from evener.pipeline.step import Lane, Row, Step
from evener.planning.drafts import pruned_head
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.backend import GgmlBackend
from worker_svc.backends.ggml.draft_layer import GgmlDraftLayer
from worker_svc.backends.interface import (
    MAX_CANDIDATES,
    Backend,
    Candidates,
    DraftRunner,
    Floats,
    Model,
    finish,
)


class MtpDrafter:
    def __init__(self, model: Model, backend: Backend) -> None:
        self.model = model
        self.backend = backend
        self._runner: DraftRunner = (
            GgmlDraftLayer(backend)
            if isinstance(backend, GgmlBackend)
            else _HostRunner(model, backend)
        )

    def prefill_after(
        self, main: Backend, step: Step, batch: Batch, x: Floats | None
    ) -> Generator[None, None, Floats | None]:
        """Run a prefill on the stage's back end, `main`, and then on the draft layer.

        `x` is the previous stage's output. The generator yields wherever another step may overtake,
        and returns the main model's logits if the step asks for any.
        """

        def following(tokens: slice) -> Batch:
            """Return the draft layer's batch for these tokens, each replaced by its successor."""
            rows = []
            for row, span in zip(step.rows, batch.spans, strict=True):
                first = max(0, tokens.start - span.offset)
                end = max(0, tokens.stop - span.offset)
                if part := [*row.tokens[1:], row.next_token][first:end]:
                    rows.append(Row(row.slot, row.position + first, part))
            return self._batch(step.lane, rows)

        return self._runner.prefill(main, batch, x, following)

    def follow(self, step: Step, states: Floats, by_row: Sequence[RowSamples]) -> None:
        """Run the draft layer over a finished decode step, only to keep its caches up to date.

        `states` are the model's last hidden states, and `by_row` holds each row's sampled tokens.
        """
        self._runner.decode(self._batch(Lane.DECODE, _followed(step, by_row)), states, None)

    def propose(
        self,
        step: Step,
        states: Floats,
        by_row: Sequence[RowSamples],
        own_tokens: Sequence[TokenIds] | None,
        pick: Callable[[list[Candidates]], Sequence[int] | None],
    ) -> None:
        """Run the draft layer over a finished decode step, and draft tokens through `pick`.

        `states` are the model's last hidden states, and `by_row` holds each row's sampled tokens.
        `pick` gets each row's candidates for its next token. It returns a token for each row to get
        the candidates that follow, or None to stop. Given `own_tokens`, a row scores only its entry
        there and the vocabulary's common tokens, instead of the whole LM head.
        """
        rows = _followed(step, by_row)
        starts = list(itertools.accumulate((len(row.tokens) for row in rows), initial=0))
        last_tokens = [
            start + len(samples) - 1 for start, samples in zip(starts, by_row, strict=False)
        ]
        batch = self._batch(Lane.DECODE, rows, last_tokens)

        # Each later pass runs a window of tokens that starts at the recurrent state's position.
        # A row with drafts has left that state where it was, and any other has moved it.
        windows = []
        window_states = []
        for row, samples, start in zip(rows, by_row, starts, strict=False):
            kept = len(samples) if len(row.tokens) > 1 else 0
            windows.append(Row(row.slot, row.position if kept else row.end, row.tokens[:kept]))
            window_states.append([*states[start : start + kept]])

        while tokens := pick(results := self._runner.decode(batch, states, own_tokens)):
            for index, (row, token) in enumerate(zip(windows, tokens, strict=True)):
                windows[index] = Row(row.slot, row.position, [*row.tokens, token])
                window_states[index].append(results[index].state)
            if any(row.end > self.backend.extents[row.slot] for row in windows):
                return
            last_tokens = [end - 1 for end in itertools.accumulate(map(len, window_states))]
            batch = self._batch(Lane.DECODE, windows, last_tokens, all_drafts=True)
            states = np.array([*itertools.chain(*window_states)])

    def _batch(
        self,
        lane: Lane,
        rows: Sequence[Row],
        logit_rows: Sequence[int] = (),
        all_drafts: bool = False,
    ) -> Batch:
        """Build the draft layer's batch for these rows. `lane` tells decode from prefill.

        `logit_rows` are the indices of the batch's tokens that get logits. With `all_drafts`, even
        a row of one token is provisional, and so leaves the recurrent state as it is.
        """

        def tokens(row: Row, lookback: int) -> TokenIds:
            return np.array(row.tokens, np.int64)[:, None]

        step = Step(0, lane, tuple(rows))
        extents = self.backend.extents
        return Batch(step, extents, tokens, logit_rows=logit_rows, all_drafts=all_drafts)


def _followed(step: Step, by_row: Sequence[RowSamples]) -> list[Row]:
    """Return the draft layer's rows for a decode step, with each token replaced by its successor.

    The successors are the sampled tokens in `by_row`. Rejected drafts stay in the row and run too,
    so that the draft layer's caches move exactly as the model's. A row of A with the drafts B and
    C, for which B and then X were sampled, becomes B X C.
    """
    return [
        Row(row.slot, row.position, [*(x.token for x in samples), *row.tokens[len(samples) :]])
        for row, samples in zip(step.rows, by_row, strict=True)
    ]


class _HostRunner:
    """The reference back end's `DraftRunner` computes the whole head, and masks its logits."""

    def __init__(self, model: Model, backend: Backend) -> None:
        self._model = model
        self._backend = backend

    def prefill(
        self, main: Backend, batch: Batch, x: Floats | None, following: Callable[[slice], Batch]
    ) -> Generator[None, None, Floats | None]:
        """Run a prefill on the stage's back end, `main`, and then the draft layer on its states.

        `x` is the previous stage's output, and `following` builds the draft layer's batch for a
        slice of the tokens. Return the main model's logits, if the batch asks for any.
        """
        output = yield from main.forward(batch, x)
        assert output is not None
        states, logits = self._model.unpack(output, batch.tokens)
        if not (len(logits) or np.isfinite(states).all()):
            raise FloatingPointError("The residual stream is not finite.")
        yield from self._backend.forward(following(slice(0, batch.tokens)), states)
        return logits if len(logits) else None

    def decode(
        self, batch: Batch, states: Floats, own_tokens: Sequence[TokenIds] | None
    ) -> list[Candidates]:
        """Run the draft layer, and return each row's new state and its likeliest next tokens.

        `states` are the hidden states that the layer reads. Given `own_tokens`, a row chooses only
        among its entry there and the vocabulary's common tokens.
        """
        if (output := finish(self._backend.forward(batch, states))) is None:
            return []
        vocabulary = self._model.config.vocabulary
        results = []
        unpacked = self._model.unpack(output, len(batch.logit_rows))
        for row, (state, logits) in enumerate(zip(*unpacked, strict=True)):
            tokens = np.arange(vocabulary)
            if own_tokens is not None:
                is_common = tokens < pruned_head(vocabulary).common_rows
                tokens = tokens[is_common | np.isin(tokens, own_tokens[row])]
            tokens = tokens[np.argsort(-logits[tokens])[:MAX_CANDIDATES]]
            results.append(Candidates(state, tokens, logits[tokens]))
        return results
