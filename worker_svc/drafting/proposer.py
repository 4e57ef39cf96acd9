"""Chooses the drafts of a decode step's next pass."""

from array import array
from collections import Counter
from collections.abc import Sequence

from evener.pipeline.decode_loop import Drafts, Draws
from evener.pipeline.step import Row
from worker_svc.drafting.lookup import Guess, LookupDrafter
from worker_svc.kv.token_history import TokenHistory


class Proposer:
    def __init__(self, history: TokenHistory, most: int, cost: float) -> None:
        """`cost` is what a token adds to a step, as a share of the time of a step with one."""
        self._history, self._most, self._cost = history, most, cost
        self._lookups: dict[int, tuple[str, LookupDrafter]] = {}  # by slot, with its request's id

    def propose(self, rows: Sequence[Row], draws: Sequence[Draws]) -> list[Drafts]:
        guesses = [self._look_up(row, drawn) for row, drawn in zip(rows, draws, strict=True)]
        return choose_drafts(guesses, self._most, self._cost)

    def _look_up(self, row: Row, drawn: Draws) -> list[Guess]:
        request_id, drafter = self._lookups.get(row.slot, ("", None))
        if not drafter or (request_id, len(drafter.tokens)) != (row.request_id, row.position + 1):
            so_far = self._history.read(row.slot, row.position + 1)
            drafter = LookupDrafter(array("I", so_far.tobytes()))
            self._lookups[row.slot] = row.request_id, drafter
        drafter.tokens.extend(sample.token for sample in drawn)
        return drafter.guesses(self._most)


def least_chance(rows: int, cost: float) -> float:
    """That a draft needs in a step of this many rows, to save more time than it takes."""
    return cost * rows / (1 + cost * (rows - 1))


def choose_drafts(rows: Sequence[Sequence[Guess]], most: int, cost: float) -> list[Drafts]:
    """The likeliest of a step's guesses, among those that pay."""
    bar = least_chance(len(rows), cost)
    offers = sorted(
        (-guess.chance, index)
        for index, guesses in enumerate(rows)
        for guess in guesses
        if guess.chance > bar
    )
    counts = Counter(index for _, index in offers[:most])
    return [tuple(guess.token for guess in row[: counts[index]]) for index, row in enumerate(rows)]
