"""Guesses from the model's own draft layer (multi-token prediction, MTP).

At position t the layer takes the model's last state there and the token at t + 1, and scores the
token at t + 2. Its own state and its guess then stand in for those two, one position on. It keeps
a KV cache like any layer, so it follows every token, whether or not a guess is wanted.
"""

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from evener.models.ops import TokenIds
from evener.pipeline.decode_loop import Draws
from evener.pipeline.step import Lane, Row, Step
from worker_svc.backends.batch import Batch
from worker_svc.backends.interface import Backend, Floats, Model, finish
from worker_svc.drafting.guess import Guess, HitRates

# The chance that a guess is right, before any has been scored, by the layer's own probability for
# it: in fifths.
FIRST_RATES = (0.15, 0.3, 0.5, 0.7, 0.9)


@dataclass
class _Chain:
    """One row's guesses so far, and the window that the next pass runs again."""

    row: Row  # from the position of the slot's recurrent state, with each following token
    states: list[Floats]
    rates: HitRates
    guesses: list[Guess] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1.0

    def extend(self, state: Floats, logits: Floats) -> None:
        token = int(logits.argmax())
        probability = np.nan_to_num(1 / np.exp(logits - logits[token]).sum())
        band = min(int(probability * len(FIRST_RATES)), len(FIRST_RATES) - 1)
        self.guesses.append(Guess(token, self.chance * self.rates[band], band))
        self.row = dataclasses.replace(self.row, tokens=[*self.row.tokens, token])
        self.states.append(state)


class MtpDrafter:
    def __init__(self, model: Model, backend: Backend) -> None:
        self.model, self.backend = model, backend

    def prefill(self, step: Step, states: Floats) -> Generator[None, None, None]:
        rows = (Row(x.slot, x.position, [*x.tokens[1:], x.next_token]) for x in step.rows)
        yield from self.backend.forward(self._batch(step.lane, [*rows], []), states)

    def decode(
        self,
        step: Step,
        states: Floats,
        draws: Sequence[Draws],
        wanted: Mapping[int, HitRates],
        *,
        most: int,
        least_chance: float,
    ) -> dict[int, list[Guess]]:
        """Follow a step, and guess for the rows in `wanted`: up to `most` tokens between them.

        A row gets one more pass while the guess that it would give is likely enough.
        """
        rows, chains, last_tokens, offset = list[Row](), dict[int, _Chain](), list[int](), 0
        for index, (row, drawn) in enumerate(zip(step.rows, draws, strict=True)):
            following = [sample.token for sample in drawn]
            # Rejected drafts run too, so that the layer's caches move exactly as the model's.
            rows.append(Row(row.slot, row.position, [*following, *row.tokens[len(drawn) :]]))
            if index in wanted:
                # A row with drafts has left the recurrent state where it was. Any other moved it.
                kept = len(drawn) if len(row.tokens) > 1 else 0
                window = Row(row.slot, row.position if kept else row.end, following[:kept])
                chains[index] = _Chain(window, [*states[offset : offset + kept]], wanted[index])
                last_tokens.append(offset + len(drawn) - 1)
            offset += len(row.tokens)

        going, batch = list(chains.values()), self._batch(Lane.DECODE, rows, last_tokens)
        while (output := finish(self.backend.forward(batch, states))) is not None:
            for chain, *result in zip(going, *self.model.unpack(output, len(going)), strict=True):
                chain.extend(*result)
            room = most - sum(len(chain.guesses) for chain in chains.values())
            going = [
                chain
                for chain in going
                if chain.chance * chain.rates.mean > least_chance
                and chain.row.end < self.backend.extents[chain.row.slot]
            ][: max(0, room)]
            if not going:
                break
            ends = np.cumsum([len(chain.states) for chain in going])
            batch = self._batch(
                Lane.DECODE, [x.row for x in going], (ends - 1).tolist(), all_drafts=True
            )
            states = np.stack([state for chain in going for state in chain.states])
        return {index: chain.guesses for index, chain in chains.items()}

    def _batch(
        self, lane: Lane, rows: Sequence[Row], logit_rows: Sequence[int], all_drafts: bool = False
    ) -> Batch:
        def tokens(row: Row, lookback: int) -> TokenIds:
            return np.array(row.tokens, np.int64)[:, None]

        step, extents = Step(0, lane, tuple(rows)), self.backend.extents
        return Batch(step, extents, tokens, logit_rows=logit_rows, all_drafts=all_drafts)
