"""A guess at a token, and how often guesses like it have been right."""

from collections.abc import Sequence
from typing import NamedTuple

_FIRST_WEIGHT = 4  # of the rates that a reply starts with, in guesses
_MEMORY = 32  # guesses


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all the guesses before it are right
    band: int = 0  # of its drafter's confidence


class HitRates:
    """Of one reply's guesses, by band. Each is scored whether or not it was run."""

    def __init__(self, first: Sequence[float]) -> None:
        self._rates = [*first, first[-2]]  # the last is over all bands
        self._weights = [_FIRST_WEIGHT] * len(self._rates)

    def __getitem__(self, band: int) -> float:
        return self._rates[band]

    @property
    def mean(self) -> float:
        return self._rates[-1]

    def score(self, band: int, is_right: bool) -> None:
        for index in band, -1:
            self._weights[index] = min(self._weights[index] + 1, _MEMORY)
            self._rates[index] += (is_right - self._rates[index]) / self._weights[index]
