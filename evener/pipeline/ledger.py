"""A stage records what it holds at each KV handle, which names a slot or a parked conversation.

Steps that touch the same handle run in the order that they arrive. So a step is recorded as it
arrives, and the record says what each handle will hold once the steps so far have run.

Any prefix of a KV cache is valid. Recurrent state is valid at one position only, and goes back to
an earlier one from a snapshot. A row with drafts leaves that state as it is, until the next row,
copy or save shows how many of its tokens were accepted.
"""

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

from evener.pipeline.step import (
    Command,
    Copy,
    Free,
    Lane,
    Load,
    Resize,
    Row,
    Save,
    Step,
    StepLimits,
)


@dataclass(frozen=True, slots=True)
class Held:
    tokens: int = 0
    snapshots: frozenset[int] = frozenset()  # their positions
    # The recurrent state is at the first of these positions, and accepted drafts reach the others.
    live: range = range(0)
    row_start: int = 0  # the position of the slot's last row


class Accepted(NamedTuple):
    """Before each command and row of a step, recurrent state moves on by these tokens.

    They are indices into the last row of the handle that it reads. None stands for a position that
    is not live, which is the start or a snapshot.
    """

    commands: list[range | None]
    rows: list[range | None]


class KvLedger:
    """The ledger trusts its steps, so one that comes from outside must pass `check_step` first."""

    def __init__(self, limits: StepLimits, is_recurrent: bool) -> None:
        self.limits = limits
        self.is_recurrent = is_recurrent
        # What each KV handle holds. The slots come first, and swapped-out conversations join them.
        self.held = dict.fromkeys(range(limits.slots), Held())
        self.allocated_tokens = limits.pool.first_rooms(limits.slots)  # by slot

    def copy(self) -> "KvLedger":
        other = copy.copy(self)
        other.held = self.held.copy()
        other.allocated_tokens = self.allocated_tokens.copy()
        return other

    def record(self, step: Step) -> Accepted:
        """Apply a step's commands and then its rows to the record of what each KV handle holds.

        For each of them, the result gives the accepted tokens of the handle's previous row that its
        recurrent state must first advance over, or None if it does not continue from that state.
        """
        commands = [self.record_command(command) for command in step.commands]
        return Accepted(commands, [self._record_row(row, step.lane) for row in step.rows])

    def record_command(self, command: Command) -> range | None:
        """Apply a KV cache command to the record of what each slot holds.

        A copy or a save reads a recurrent state. For those, return the tokens of the last row by
        which that state must first move on. Other commands give None.
        """
        match command:
            case Copy(source, target, tokens):
                earlier = (at for at in self.held[source].snapshots if at < tokens)
                self.held[target] = Held(tokens, frozenset([*earlier, tokens]))
                return self._record_read(source, tokens)
            case Save(handle, _, tokens):
                return self._record_read(handle, tokens)
            case Load(slot, _, tokens, snapshots):
                self.held[slot] = Held(tokens, frozenset([*snapshots, tokens]))
            case Free(handle):
                del self.held[handle]
            case Resize(slot, tokens):
                self.allocated_tokens[slot] = tokens
                held = self.held[slot]
                kept = replace(held, tokens=min(held.tokens, tokens))
                self.held[slot] = kept if tokens else Held()
        return None

    def _record_read(self, handle: int, position: int) -> range | None:
        """Record that a copy or a save reads a KV handle's recurrent state at `position`.

        Return the indices of the last row's tokens that advance the state to there, after which it
        cannot go back. Return None if no such tokens do, so that a snapshot is read instead.
        """
        held = self.held[handle]
        if position in held.live:
            self.held[handle] = replace(held, live=range(position, held.live.stop))
        return _accepted(held, position)

    def _record_row(self, row: Row, lane: Lane) -> range | None:
        """Record that a slot runs `row`, in a decode step or a prefill as `lane` says.

        Return the indices of its previous row's tokens that first advance the recurrent state to
        the row's start, or None if the state comes from a snapshot or starts afresh.
        """
        before = self.held[row.slot]
        end = row.end
        has_drafts = lane is Lane.DECODE and len(row.tokens) > 1
        live = range(row.position if has_drafts else end, end + 1)
        self.held[row.slot] = Held(end, frozenset(row.snapshots), live, row.position)
        return _accepted(before, row.position)


def _accepted(held: Held, position: int) -> range | None:
    """Return the last row's tokens that bring the recurrent state to `position`, if any can.

    They are indices into that row. After a token and three drafts at position 100, position 102
    gives range(0, 2). None means that the state must come from a snapshot or the start.
    """
    if position not in held.live:
        return None
    return range(held.live.start - held.row_start, position - held.row_start)
