"""Keep the tokens of each conversation, for the sampler's penalties and for n-gram embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import TokenIds
from evener.pipeline.step import Row
from worker_svc.backends.interface import Bytes


class Counts(NamedTuple):
    tokens: NDArray[np.intp]  # each once
    times: NDArray[np.int32]


@dataclass
class _Tally:
    """A tally counts each token from `start` up to `end`."""

    start: int
    end: int
    times: NDArray[np.int32]  # by token


class TokenHistory:
    """The history is copied and swapped out like a cache, so a row need not carry its past."""

    row_bytes = np.uint32().nbytes

    def __init__(self, slots: int, tokens: int, vocabulary: int) -> None:
        """`tokens` is each slot's capacity, and `vocabulary` is the vocabulary's size."""
        self._vocabulary = vocabulary
        self._tokens = np.zeros((slots, tokens), np.uint32)
        # These are a slot's token counts for penalties: one from its first token, one from later.
        self._tallies: list[dict[bool, _Tally]] = [{} for _ in range(slots)]

    def read(self, slot: int, rows: int, first_row: int = 0) -> Bytes:
        """Return `rows` token ids from position `first_row` on, as bytes of shape [rows, 4]."""
        return self._tokens[slot, first_row : first_row + rows, None].copy().view(np.uint8)

    def write(self, slot: int, rows: Bytes, first_row: int = 0) -> None:
        """Store token ids from position `first_row` on. `rows` has the four bytes of each."""
        self._replace(slot, first_row, rows.view(np.uint32)[:, 0])

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copy the first `rows` token ids of slot `source` to slot `target`."""
        self._replace(target, 0, self._tokens[source, :rows])

    def zero(self, slot: int, first_row: int = 0) -> None:
        """Clear the slot's token ids from position `first_row` on."""
        self._replace(slot, first_row, np.zeros_like(self._tokens[slot, first_row:]))

    def append(self, row: Row) -> None:
        """Record a step's tokens for their slot, in place of any from that position on."""
        self._replace(row.slot, row.position, row.tokens)

    def tokens(self, slot: int, end: int) -> NDArray[np.uint32]:
        """Return a view of the slot's tokens before `end`."""
        return self._tokens[slot, :end]

    def recent(self, row: Row, lookback: int) -> TokenIds:
        """Return [tokens, 1 + lookback]: each of the row's tokens, then those before it.

        The nearest comes first, and -1 stands for a position before the start.
        """
        if not lookback:
            return self._tokens[row.slot, row.position : row.end, None].astype(np.int64)
        at = np.arange(row.position, row.end)[:, None] - np.arange(lookback + 1)
        return np.where(at < 0, -1, self._tokens[row.slot, at].astype(np.int64))

    def count(self, slot: int, start: int, end: int) -> Counts:
        """Return the slot's distinct text tokens from `start` up to `end`, and each one's count.

        The counts are cached, so a call with the same `start` and a later `end` visits only the new
        tokens.
        """
        is_suffix = start > 0  # a penalty on the reply and one on the whole text alternate
        tally = self._tallies[slot].get(is_suffix)
        if tally is None or tally.start != start or tally.end > end:
            tally = _Tally(start, start, np.zeros(self._vocabulary, np.int32))
            self._tallies[slot][is_suffix] = tally
        new = self._tokens[slot, tally.end : end]
        np.add.at(tally.times, new[new < self._vocabulary], np.int32(1))
        tally.end = max(start, end)
        tokens = np.flatnonzero(tally.times > 0)
        return Counts(tokens, tally.times[tokens])

    def _replace(self, slot: int, start: int, tokens: Sequence[int] | NDArray[np.uint32]) -> None:
        """Write tokens from `start` on, and drop any penalty counts that this outdates."""
        self._tokens[slot, start : start + len(tokens)] = tokens
        if any(tally.end > start for tally in self._tallies[slot].values()):
            self._tallies[slot].clear()
