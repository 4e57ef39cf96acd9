"""Propose a reply's next tokens by looking them up in its own conversation (n-gram drafting).

Each draft is scored against the token that came, whether or not it was run. So a reply that
repeats nothing costs the stages nothing, and one that starts to repeat is noticed at once.
"""

from array import array

import numpy as np

from evener.pipeline.images import FIRST_IMAGE_TOKEN
from worker_svc.drafting.acceptance import AcceptanceRates, DraftToken

# The probability that a match goes on for one more token, before a reply has shown its own, for
# matches of 1, 2-3, 4-7, 8-15 and 16 or more tokens.
_PRIOR_RATES = (0.2, 0.35, 0.55, 0.75, 0.9)
_MAX_MATCH_TOKENS = 2 ** (len(_PRIOR_RATES) - 1)
_MAX_CANDIDATES = 4096  # the latest occurrences of a pair of tokens


class LookupDrafter:
    """The drafter follows the longest earlier match of a conversation's end, as `tokens` grows."""

    def __init__(self, tokens: "array[int]") -> None:
        """`tokens` is the conversation so far. It is not copied, and the caller appends to it."""
        self.tokens = tokens
        self._seen = len(tokens) - 1  # how many tokens have been matched against earlier ones
        self._source = 0  # the index just after the earlier match, whose token is the next draft
        self._length = 0  # of the match
        self._rates = AcceptanceRates(_PRIOR_RATES)

    def propose(self, max_tokens: int) -> list[DraftToken]:
        """Draft the tokens that followed an earlier occurrence of the conversation's last tokens.

        The drafts stop before any image token, and there are none if no earlier occurrence exists.
        """
        self._catch_up()
        drafts = []
        acceptance = 1.0
        # A match that runs into the conversation's end goes round again.
        period = self._seen - self._source
        for ahead in range(max_tokens if self._length else 0):
            acceptance *= self._rates[_bucket(self._length + ahead)]
            token = self.tokens[self._source + ahead % period]
            if token >= FIRST_IMAGE_TOKEN:
                break
            drafts.append(DraftToken(token, acceptance))
        return drafts

    def _catch_up(self) -> None:
        """Extend the current n-gram match over the tokens that were appended since the last call.

        Each token updates the acceptance rates by whether the match predicted it. After a wrong
        prediction, the longest match is searched for anew.
        """
        for token in self.tokens[self._seen :]:
            self._seen += 1
            is_right = bool(self._length) and self.tokens[self._source] == token
            if self._length:
                self._rates.score(_bucket(self._length), is_right)
            if is_right:
                self._source += 1
                self._length += 1
            else:
                self._source, self._length = _longest_match(self.tokens, self._seen)


def _bucket(length: int) -> int:
    """Return the bucket of a match's length, which is its base-2 logarithm, up to a cap."""
    return min(length, _MAX_MATCH_TOKENS).bit_length() - 1


def _longest_match(tokens: "array[int]", end: int) -> tuple[int, int]:
    """Find the longest earlier occurrence of the tokens just before `end`, up to a capped length.

    Return the index after its last token and its length, or (0, 0) if there is none. Of equally
    long matches, the latest wins. One vectorised scan is quick enough at any context, and there is
    no index to build or keep.
    """
    ids = np.frombuffer(tokens, np.uint32, end)
    ends = np.flatnonzero(ids[:-1] == ids[-1]) + 1
    found = 0, 0
    for length in range(1, _MAX_MATCH_TOKENS + 1):
        if not len(ends):
            break
        found = int(ends[-1]), length
        ends = ends[ends > length]
        ends = ends[ids[ends - length - 1] == ids[end - length - 1]][-_MAX_CANDIDATES:]
    return found
