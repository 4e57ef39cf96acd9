"""Decide which waiting step goes next, on a connection or on a stage. Callers supply the time."""

from typing import Generic, TypeVar

from evener.pipeline.step import Lane, Step

Work = TypeVar("Work")

# How long each lane may be overtaken without a break, in seconds: enough for a short prompt to
# pass a long prefill. A short prefill allows none, or any decoding stream would delay it that long.
_BURST_S = {Lane.DECODE: 0.0, Lane.SHORT: 0.0, Lane.MEDIUM: 0.5, Lane.LONG: 0.5}


class StepQueue(Generic[Work]):
    """The queue holds unfinished steps. None passes an earlier one that touches the same handle."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        # Each step's lane, the KV handles that it touches and its work, by the step's id.
        self._entries: dict[int, tuple[Lane, set[int], Work]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, step: Step) -> bool:
        return step.id in self._entries

    def add(self, step: Step, work: Work) -> None:
        """Queue a step. `work` is what `heads` returns for it, once it may run."""
        # Handles beyond the slots name swapped-out conversations. They all count as one, so that
        # freeing one stays ahead of the copy that it makes room for.
        handles = {min(handle, self._slots) for handle in step.handles()}
        self._entries[step.id] = step.lane, handles, work

    def remove(self, step: Step) -> None:
        del self._entries[step.id]

    def heads(self) -> dict[Lane, Work]:
        """Return the work of the first runnable step of each lane (priority), in arrival order.

        A step is runnable if no earlier one uses the same slot or other part of the KV cache.
        """
        heads: dict[Lane, Work] = {}
        taken: set[int] = set()
        for lane, handles, work in self._entries.values():
            if taken.isdisjoint(handles):
                heads.setdefault(lane, work)
            taken |= handles
        return heads


class TimeShare:
    """More urgent lanes may take at most `share` of a stage's time from each less urgent one.

    A lane builds up credit while it runs, and others spend it while they keep that lane waiting.
    """

    def __init__(self, share: float) -> None:
        """`share` is the part of a stage's time that urgent steps may take from slower ones."""
        self._share = share
        self._credit_s = dict(_BURST_S)

    def pick(self, waiting: list[Lane]) -> Lane:
        """Choose which lane (priority) runs next, of those `waiting` in order of arrival.

        The most urgent, which is the lowest, wins unless some have been overtaken for more than
        their credit of time. Then the least urgent of those does. A share of 0 allows no
        overtaking.
        """
        if not self._share:
            return waiting[0]
        overdrawn = (lane for lane in waiting if self._credit_s[lane] < 0)
        return max(overdrawn, default=min(waiting))

    def charge(self, ran: Lane, seconds: float, waiting: list[Lane]) -> None:
        """Update each lane's (priority's) credit, after lane `ran` has run for `seconds`.

        Credit is the time that more urgent lanes, which compare lower, may still take from a lane.
        A less urgent lane that was kept `waiting` loses the time beyond `share`. `ran` itself, and
        less urgent lanes not waiting, earn `share` of the time, up to a cap.
        """
        earned = seconds * self._share
        for lane in Lane:
            credit = self._credit_s[lane]
            if lane > ran and lane in waiting:
                self._credit_s[lane] = credit - (seconds - earned)
            elif lane >= ran:
                self._credit_s[lane] = min(credit + earned, max(_BURST_S[lane], earned))
