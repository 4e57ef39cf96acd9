"""Which steps a stage can run, decided as each arrives and before it changes anything.

Steps that touch the same place run in the order that they arrive, so admission can run ahead of
the stage: it knows what each place will hold once the steps before are done.
"""

from dataclasses import dataclass, replace

from evener.errors import InputError
from evener.pipeline.step import MAX_PARKED, Copy, Free, Lane, Row, Step, StepLimits


@dataclass(frozen=True)
class _Held:
    tokens: int = 0
    live: range = range(0)  # positions that the recurrent state can be taken to without a snapshot
    snapshots: frozenset[int] = frozenset()


class StepValidator:
    def __init__(self, limits: StepLimits, is_recurrent: bool) -> None:
        self._limits, self._is_recurrent = limits, is_recurrent
        self._places = dict.fromkeys(range(limits.slots), _Held())

    def enter(self, step: Step) -> None:
        """Take in the whole of `step`, or raise InputError and take in none of it."""
        places = self._places.copy()
        try:
            for command in step.commands:
                if isinstance(command, Free):
                    self._free(places, command)
                else:
                    self._copy(places, command)
            self._check_rows(step)
            for row in step.rows:
                places[row.slot] = self._after(places, row, step)
        except InputError as error:
            raise InputError(f"Step {step.id} is refused. {error}") from None
        self._places = places

    def _free(self, places: dict[int, _Held], free: Free) -> None:
        if free.place < self._limits.slots or places.pop(free.place, None) is None:
            raise InputError(f"Nothing is parked in place {free.place}.")

    def _copy(self, places: dict[int, _Held], copy: Copy) -> None:
        if copy.source == copy.target or not copy.tokens:
            raise InputError("A copy needs two places and some tokens.")
        if copy.target >= self._limits.slots:
            if copy.target in places:
                raise InputError(f"Place {copy.target} is taken. Free it first.")
            if len(places) - self._limits.slots >= MAX_PARKED:
                raise InputError(f"{MAX_PARKED} conversations are parked already.")
        source = self._resumed(places, copy.source, copy.tokens)
        if copy.tokens in source.live:
            places[copy.source] = replace(source, live=range(copy.tokens, source.live.stop))
        earlier = (at for at in source.snapshots if at < copy.tokens)
        places[copy.target] = _Held(copy.tokens, snapshots=frozenset([*earlier, copy.tokens]))

    def _check_rows(self, step: Step) -> None:
        limits = self._limits
        if len({row.slot for row in step.rows}) < len(step.rows):
            raise InputError("It has two rows for one slot.")
        if step.drafts > limits.spec:
            raise InputError(f"It has {step.drafts} drafts, and the stage takes {limits.spec}.")
        for row in step.rows:
            if row.slot >= limits.slots or not row.position < row.end <= limits.context:
                raise InputError(
                    f"It has {len(row.tokens)} tokens at position {row.position} of slot "
                    f"{row.slot}. There are {limits.slots} slots of {limits.context} tokens."
                )
            if (token := max(*row.tokens, row.next_token)) >= limits.vocabulary:
                raise InputError(f"Token {token} is not among {limits.vocabulary}.")
            if row.mask or row.draft_masks:
                self._check_masks(row, step.lane)
        if step.loops:
            self._check_loop(step)

    def _check_masks(self, row: Row, lane: Lane) -> None:
        drafts, vocabulary = (
            len(row.tokens) - 1 if lane is Lane.DECODE else 0,
            self._limits.vocabulary,
        )
        if not row.sampling or len(row.draft_masks) != drafts:
            raise InputError("A mask belongs on a row that samples, with one more for each draft.")
        for mask in (row.mask, *row.draft_masks):
            if not int.from_bytes(mask, "little") & ((1 << vocabulary) - 1):
                raise InputError(f"A mask allows none of the {vocabulary} tokens.")

    def _check_loop(self, step: Step) -> None:
        """Every later pass must be one that can run."""
        for row in step.rows:
            if step.lane is not Lane.DECODE or row.mask or not row.sampling:
                raise InputError("A budget belongs on a decode step whose rows sample, unmasked.")
            if not len(row.tokens) <= row.budget <= self._limits.context - row.position:
                raise InputError(
                    f"A budget of {row.budget} must cover its row's {len(row.tokens)} tokens, "
                    f"and end within {self._limits.context}."
                )

    def _after(self, places: dict[int, _Held], row: Row, step: Step) -> _Held:
        before = self._resumed(places, row.slot, row.position)
        for at in row.snapshots if self._is_recurrent else ():
            was_kept = at <= row.position and at in before.snapshots
            if not was_kept and (at != row.end or step.drafts):
                raise InputError(f"Slot {row.slot} has no state at token {at} to keep.")
        first = row.position + 1 if step.lane is Lane.DECODE else row.end
        return _Held(row.end, range(first, row.end + 1), frozenset(row.snapshots))

    def _resumed(self, places: dict[int, _Held], place: int, tokens: int) -> _Held:
        held = places.get(place)
        if held is None or held.tokens < tokens:
            raise InputError(f"Place {place} does not hold {tokens} tokens.")
        if self._is_recurrent and tokens and not (tokens in held.live or tokens in held.snapshots):
            raise InputError(f"Place {place} has no recurrent state at token {tokens}.")
        return held
