"""Guesses at a reply's next tokens, looked up in its own conversation.

Each guess is scored against the token that came, whether or not it was run. So a reply that
repeats nothing costs the stages nothing, and one that starts to repeat is noticed at once.
"""

from array import array

import numpy as np

from evener.pipeline.images import FIRST_IMAGE_TOKEN
from worker_svc.drafting.guess import Guess, HitRates

# The chance that a match goes on for one more token, before a reply has shown its own: for matches
# of 1, 2-3, 4-7, 8-15 and 16 or more tokens.
_FIRST_RATES = (0.2, 0.35, 0.55, 0.75, 0.9)
_LONGEST = 2 ** (len(_FIRST_RATES) - 1)
_MAX_CANDIDATES = 4096  # the latest occurrences of a pair of tokens


class LookupDrafter:
    """Follows the longest earlier match of a conversation's end, as the conversation grows."""

    def __init__(self, tokens: "array[int]") -> None:
        self.tokens = tokens
        self._seen = len(tokens) - 1
        self._source = self._length = 0  # where the match ends, and its tokens
        self._rates = HitRates(_FIRST_RATES)

    def guesses(self, most: int) -> list[Guess]:
        self._catch_up()
        guesses, chance = [], 1.0
        # A match that runs into the conversation's end goes round again.
        period = self._seen - self._source
        for ahead in range(most if self._length else 0):
            chance *= self._rates[_band(self._length + ahead)]
            token = self.tokens[self._source + ahead % period]
            if token >= FIRST_IMAGE_TOKEN:
                break
            guesses.append(Guess(token, chance))
        return guesses

    def _catch_up(self) -> None:
        for token in self.tokens[self._seen :]:
            self._seen += 1
            is_right = bool(self._length) and self.tokens[self._source] == token
            if self._length:
                self._rates.score(_band(self._length), is_right)
            if is_right:
                self._source, self._length = self._source + 1, self._length + 1
            else:
                self._source, self._length = _longest_match(self.tokens, self._seen)


def _band(length: int) -> int:
    return min(length, _LONGEST).bit_length() - 1


def _longest_match(tokens: "array[int]", end: int) -> tuple[int, int]:
    """The end and length of the latest of the longest earlier matches of what precedes `end`.

    One vectorised scan is quick enough at any context, and there is no index to build or keep.
    """
    ids = np.frombuffer(tokens, np.uint32, end)
    ends, found = np.flatnonzero(ids[:-1] == ids[-1]) + 1, (0, 0)
    for length in range(1, _LONGEST + 1):
        if not len(ends):
            break
        found = int(ends[-1]), length
        ends = ends[ends > length]
        ends = ends[ids[ends - length - 1] == ids[end - length - 1]][-_MAX_CANDIDATES:]
    return found
