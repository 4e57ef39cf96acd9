"""The tokens of each conversation, which the last stage keeps for the penalties."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evener.pipeline.step import Row


class Counts(NamedTuple):
    tokens: NDArray[np.intp]  # each once
    times: NDArray[np.int32]


@dataclass
class _Tally:
    start: int
    end: int
    times: NDArray[np.int32]  # by token


class Transcripts:
    """Kept, copied and parked as a cache is, so a row need not carry its conversation's past."""

    def __init__(self, slots: int, tokens: int, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._tokens = np.empty((slots, tokens), np.uint32)
        # Of each slot: one from its first token and one from a later, made when first asked for.
        self._tallies: list[dict[bool, _Tally]] = [{} for _ in range(slots)]

    def parking(self, tokens: int) -> "Transcripts":
        return Transcripts(1, tokens, self._vocabulary)

    def copy_from(self, slot: int, source: "Transcripts", source_slot: int, tokens: int) -> None:
        self._tokens[slot, :tokens] = source._tokens[source_slot, :tokens]
        self._tallies[slot].clear()

    def write(self, row: Row) -> None:
        self._tokens[row.slot, row.position : row.end] = row.tokens
        if any(tally.end > row.position for tally in self._tallies[row.slot].values()):
            self._tallies[row.slot].clear()

    def count(self, slot: int, start: int, end: int) -> Counts:
        """The tokens from `start` up to `end`. As `end` moves on, only the new ones are counted."""
        tally = self._tallies[slot].get(bool(start))
        if tally is None or tally.start != start or tally.end > end:
            tally = _Tally(start, start, np.zeros(self._vocabulary, np.int32))
            self._tallies[slot][bool(start)] = tally
        np.add.at(tally.times, self._tokens[slot, tally.end : end], np.int32(1))
        tally.end = max(start, end)
        tokens = np.flatnonzero(tally.times > 0)
        return Counts(tokens, tally.times[tokens])
