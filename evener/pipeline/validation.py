"""Which steps a stage can run, decided as each arrives and before it changes anything.

Steps that touch the same place run in the order that they arrive, so admission can run ahead of
the stage: it knows what each place will hold once the steps before are done.
"""

import re
from dataclasses import dataclass, replace

from evener.errors import InputError
from evener.pipeline.images import without_images
from evener.pipeline.step import (
    Command,
    Copy,
    Forget,
    Free,
    Lane,
    Load,
    Resize,
    Row,
    Save,
    Step,
    StepLimits,
)
from evener.planning.conversation_memory import MAX_PARKED


@dataclass(frozen=True)
class _Held:
    tokens: int = 0
    live: range = range(0)  # positions that the recurrent state can be taken to without a snapshot
    snapshots: frozenset[int] = frozenset()


def check_name(name: str) -> None:
    """It becomes part of a path on the worker's host."""
    if not re.fullmatch("[0-9a-f]{1,32}", name):
        raise InputError("A name in the disk cache is 1 to 32 lower-case hexadecimal digits.")


class StepValidator:
    def __init__(self, limits: StepLimits, is_recurrent: bool) -> None:
        self._limits, self._is_recurrent = limits, is_recurrent
        self._places = dict.fromkeys(range(limits.slots), _Held())
        self._rooms = limits.pool.first_rooms(limits.slots)

    def enter(self, step: Step) -> None:
        """Take in the whole of `step`, or raise InputError and take in none of it."""
        before = self._places.copy(), self._rooms.copy()
        try:
            for command in step.commands:
                self._enter_command(command, step)
            self._check_rows(step)
            for row in step.rows:
                self._places[row.slot] = self._after(row, step)
        except InputError as error:
            self._places, self._rooms = before
            raise InputError(f"Step {step.id} is refused. {error}") from None

    def _enter_command(self, command: Command, step: Step) -> None:
        match command:
            case Copy():
                self._copy(command)
            case Free(place):
                if place < self._limits.slots or self._places.pop(place, None) is None:
                    raise InputError(f"Nothing is parked in place {place}.")
            case Resize():
                self._resize(command)
            case Save(place, name, tokens, snapshots, salt):
                check_name(name)
                check_name(salt or name)
                if not (tokens and self._prefix(place, tokens).snapshots.issuperset(snapshots)):
                    raise InputError("A save needs some tokens, and only snapshots that are held.")
            case Load(slot, name, tokens, snapshots):
                check_name(name)
                self._check_room(slot, tokens)
                if step.rows or len(step.commands) > 1:
                    raise InputError("A load must have a step of its own.")
                self._places[slot] = _Held(tokens, snapshots=frozenset([*snapshots, tokens]))
            case Forget(name):
                check_name(name)

    def _copy(self, copy: Copy) -> None:
        if copy.source == copy.target or not copy.tokens:
            raise InputError("A copy needs two places and some tokens.")
        if copy.target < self._limits.slots:
            self._check_room(copy.target, copy.tokens)
        elif copy.target in self._places:
            raise InputError(f"Place {copy.target} is taken. Free it first.")
        elif len(self._places) - self._limits.slots >= MAX_PARKED:
            raise InputError(f"{MAX_PARKED} conversations are parked already.")
        self._places[copy.target] = self._prefix(copy.source, copy.tokens)

    def _prefix(self, place: int, tokens: int) -> _Held:
        """Reading a recurrent state takes it to that position for good."""
        source = self._resumed(place, tokens)
        if tokens in source.live:
            self._places[place] = replace(source, live=range(tokens, source.live.stop))
        earlier = (at for at in source.snapshots if at < tokens)
        return _Held(tokens, snapshots=frozenset([*earlier, tokens]))

    def _resize(self, resize: Resize) -> None:
        pool, slot = self._limits.pool, resize.slot
        self._check_room(slot, 0)
        self._rooms[slot] = resize.tokens
        if pool.room_for(resize.tokens) != resize.tokens or sum(self._rooms) > pool.tokens:
            raise InputError(
                f"Slot {slot} cannot have {resize.tokens} tokens. The pool has {pool.tokens}, in "
                f"blocks of {pool.block}, and other slots have {sum(self._rooms) - resize.tokens}."
            )
        held = self._places[slot]
        self._places[slot] = replace(held, tokens=min(held.tokens, resize.tokens))

    def _check_room(self, slot: int, tokens: int) -> None:
        if slot >= self._limits.slots:
            raise InputError(f"There is no slot {slot}, among {self._limits.slots}.")
        if tokens > self._rooms[slot]:
            raise InputError(f"Slot {slot} has room for {self._rooms[slot]} tokens, not {tokens}.")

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
            self._check_room(row.slot, row.end)
            tokens = [*row.tokens, row.next_token]
            if step.lane is not Lane.DECODE:
                tokens = without_images(tokens)
            if (token := max(tokens, default=0)) >= limits.vocabulary:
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
            if step.lane is not Lane.DECODE or not row.sampling:
                raise InputError("A budget belongs on a decode step whose rows sample.")
            end = min(self._limits.context, self._rooms[row.slot])
            if not len(row.tokens) <= row.budget <= end - row.position:
                raise InputError(
                    f"A budget of {row.budget} must cover its row's {len(row.tokens)} tokens, "
                    f"and end within {end}."
                )

    def _after(self, row: Row, step: Step) -> _Held:
        before = self._resumed(row.slot, row.position)
        for at in row.snapshots if self._is_recurrent else ():
            was_kept = at <= row.position and at in before.snapshots
            if not was_kept and (at != row.end or step.drafts):
                raise InputError(f"Slot {row.slot} has no state at token {at} to keep.")
        first = row.position + 1 if step.lane is Lane.DECODE else row.end
        return _Held(row.end, range(first, row.end + 1), frozenset(row.snapshots))

    def _resumed(self, place: int, tokens: int) -> _Held:
        held = self._places.get(place)
        if held is None or held.tokens < tokens:
            raise InputError(f"Place {place} does not hold {tokens} tokens.")
        if self._is_recurrent and tokens and not (tokens in held.live or tokens in held.snapshots):
            raise InputError(f"Place {place} has no recurrent state at token {tokens}.")
        return held
