"""Decide how many of the draft tokens that were proposed for a step are worth running.

Each layout of a step takes a graph of its own, so there are few: either one row drafts, or all do
alike, and the step has one of a few widths. A row with fewer drafts than that is padded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from evener.planning.drafts import cost_without_attention, draft_widths

_MIN_SPEED_UP = 1.05  # since costs are only predicted

Acceptances = Sequence[float]  # each of a row's drafts' `DraftToken.acceptance`


class Layout(NamedTuple):
    depths: Sequence[int]  # each row's drafts
    speed_up: float  # as expected, over a step without any


@dataclass(frozen=True)
class DraftPolicy:
    """The policy's costs are shares of the time that a step of one token takes."""

    max_drafts: int  # in a step
    token_cost: float  # of each token beyond a step's first
    layer_cost: float  # of a pass through the draft layer and its head
    priced_depth: int = 0  # the conversation's length at which the costs hold
    attention_share: float = 0.0  # of a step at that depth

    def at_depth(self, tokens: float) -> "DraftPolicy":
        """Return this policy with its costs adjusted to conversations of `tokens` tokens.

        The costs were predicted at a length of `priced_depth`, and attention takes less time in a
        shorter conversation. They do not rise in a longer one, since sliding windows and sparse
        attention cap them.
        """
        if tokens >= self.priced_depth:
            return self
        saved_share = self.attention_share * (1 - tokens / self.priced_depth)
        token_cost = cost_without_attention(self.token_cost, saved_share)
        return DraftPolicy(self.max_drafts, token_cost, self.layer_cost / (1 - saved_share))

    def choose(self, rows: Sequence[Acceptances], limits: Sequence[int]) -> Layout:
        """Return how many draft tokens each row should best run, and the expected speed-up.

        `rows` holds the acceptance probability of each of a row's proposed drafts, and `limits` the
        most that each row may run. Either all rows run equally many, or only the most promising row
        runs any, since each shape of step needs a graph of its own.
        """
        count = len(rows)
        best = Layout([0] * count, 1.0)
        if not any(rows):
            return best
        options = [[depth] * count for depth in self._equal_depths(count)] if all(rows) else []
        if count > 1:
            likeliest = max(range(count), key=lambda index: sum(rows[index]))
            for width in self._widths:
                options.append([width if index == likeliest else 0 for index in range(count)])
        for depths in options:
            if all(depth <= limit for depth, limit in zip(depths, limits, strict=True)):
                accepted = sum(sum(row[:depth]) for row, depth in zip(rows, depths, strict=True))
                speed_up = self._speed_up(count, sum(depths), accepted)
                if speed_up > max(best.speed_up, _MIN_SPEED_UP):
                    best = Layout(depths, speed_up)
        return best

    def wants_pass(
        self, rows: Sequence[Acceptances], rates: Sequence[float], limit: int, rival: float = 1.0
    ) -> bool:
        """Return whether one more pass of the draft layer is expected to pay for its time.

        `rows` holds the acceptance probabilities of each row's drafts from the layer so far, and
        `rates` how often each row's drafts are right. A row may have `limit` drafts. `rival` is the
        speed-up to beat, which n-gram lookups would give.
        """
        count = len(rows)
        made = len(rows[0])
        depths = [depth for depth in self._equal_depths(count) if depth <= limit]
        if not depths or depths[-1] <= made:
            return False
        best_depth = 0
        best = max(rival, _MIN_SPEED_UP) * self._speed_up(count, 0, 0, made)
        for depth in depths:
            accepted = 0.0
            for row, rate in zip(rows, rates, strict=True):
                further = sum(rate**ahead for ahead in range(1, depth - made + 1))
                accepted += sum(row[:depth]) + (row[-1] if row else 1.0) * further
            speed_up = self._speed_up(count, count * depth, accepted, max(depth, made))
            if speed_up > best:
                best_depth = depth
                best = speed_up
        return best_depth > made

    @cached_property
    def _widths(self) -> list[int]:
        """Return the totals of draft tokens that a step may have, in ascending order."""
        return draft_widths(self.max_drafts)

    def _equal_depths(self, rows: int) -> list[int]:
        """Return the numbers of drafts that each of so many rows may have, if all have as many."""
        return sorted({width // rows for width in self._widths} - {0})

    def _speed_up(self, rows: int, drafts: int, accepted: float, passes: int = 0) -> float:
        """Return a step's tokens a second, as a multiple of the same step's without drafts.

        The step has `rows` sequences and `drafts` draft tokens in all, of which `accepted` are
        expected to be right. Making the drafts takes `passes` passes of the draft layer.
        """
        plain_time = 1 + self.token_cost * (rows - 1)
        time = plain_time + self.token_cost * drafts + self.layer_cost * passes
        return (1 + accepted / rows) * plain_time / time
