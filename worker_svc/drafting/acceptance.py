"""Track how often each kind of proposed draft token has been right."""

from collections.abc import Sequence
from typing import NamedTuple

_PRIOR_WEIGHT = 4  # the rates that a reply starts with count as this many tokens
_MAX_WEIGHT = 32  # a rate is a moving average over about this many tokens


class DraftToken(NamedTuple):
    token: int
    acceptance: float  # the probability that it and all the drafts before it are right
    bucket: int = 0  # of its drafter's confidence


class AcceptanceRates:
    """One reply's rates are kept by bucket. A proposed token counts whether or not it was run."""

    def __init__(self, priors: Sequence[float]) -> None:
        """`priors` gives each confidence bucket's first acceptance rate, least confident first.

        The rate over all buckets starts at the prior of the second most confident one.
        """
        self._rates = [*priors, priors[-2]]  # the last is over all buckets
        self._weights = [_PRIOR_WEIGHT] * len(self._rates)

    def __getitem__(self, bucket: int) -> float:
        """Return the acceptance probability of draft tokens in this bucket of confidence."""
        return self._rates[bucket]

    @property
    def mean(self) -> float:
        """Return the acceptance rate over all buckets, which is kept after the buckets' own."""
        return self._rates[-1]

    def score(self, bucket: int, is_right: bool) -> None:
        """Add one draft token's outcome to the moving averages of its bucket and of all buckets."""
        for index in bucket, -1:
            self._weights[index] = min(self._weights[index] + 1, _MAX_WEIGHT)
            self._rates[index] += (is_right - self._rates[index]) / self._weights[index]
