"""Decide whether a stage can run a step, as the step arrives and before it changes anything."""

import re

from evener.errors import InputError
from evener.pipeline.images import without_images
from evener.pipeline.ledger import Held, KvLedger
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
)
from evener.planning.conversation_memory import MAX_PARKED


def check_step(step: Step, ledger: KvLedger) -> None:
    """Raise InputError unless the whole step can run after the steps that `ledger` has recorded."""
    try:
        if step.commands:
            ledger = ledger.copy()  # later checks must see the effects of earlier commands
        for command in step.commands:
            _check_command(command, step, ledger)
            ledger.record_command(command)
        _check_rows(step, ledger)
        if step.loops:
            _check_budgets(step, ledger)
        for row in step.rows:
            _check_state(row, step, ledger)
    except InputError as error:
        raise InputError(f"Step {step.id} is refused. {error}") from None


def _check_command(command: Command, step: Step, ledger: KvLedger) -> None:
    """Refuse a KV cache command whose name, slot or size does not suit what the stage holds."""
    match command:
        case Copy():
            _check_copy(command, ledger)
        case Free(handle):
            if handle < ledger.limits.slots or handle not in ledger.held:
                raise InputError(f"Nothing is parked at KV handle {handle}.")
        case Resize():
            _check_resize(command, ledger)
        case Save(handle, name, tokens, snapshots, salt):
            _check_name(name)
            _check_name(salt or name)
            held = _resumable(handle, tokens, ledger)
            savable = {tokens, *(at for at in held.snapshots if at < tokens)}
            if not (tokens and savable.issuperset(snapshots)):
                raise InputError("A save needs some tokens, and only snapshots that are held.")
        case Load(slot, name, tokens):
            _check_name(name)
            _check_room(slot, tokens, ledger)
            if step.rows or len(step.commands) > 1:
                raise InputError("A load must have a step of its own.")
        case Forget(name):
            _check_name(name)


def _check_name(name: str) -> None:
    """Refuse a stored conversation's name that is unsafe, since it becomes part of a path."""
    if not re.fullmatch("[0-9a-f]{1,32}", name):
        raise InputError("A name in the disk cache is 1 to 32 lower-case hexadecimal digits.")


def _check_copy(copy: Copy, ledger: KvLedger) -> None:
    """Refuse a copy of a KV prefix that its source lacks, or that its target cannot take.

    Handles below the slot count are slots. Higher ones are parked: swapped out to host memory.
    """
    slots = ledger.limits.slots
    if copy.source == copy.target or not copy.tokens:
        raise InputError("A copy needs two KV handles and some tokens.")
    if copy.target < slots:
        _check_room(copy.target, copy.tokens, ledger)
    elif copy.target in ledger.held:
        raise InputError(f"KV handle {copy.target} is taken. Free it first.")
    elif len(ledger.held) - slots >= MAX_PARKED:
        raise InputError(f"{MAX_PARKED} conversations are parked already.")
    _resumable(copy.source, copy.tokens, ledger)


def _check_resize(resize: Resize, ledger: KvLedger) -> None:
    """Refuse a slot's new KV allocation if it is not a valid size, or overfills the pool."""
    pool = ledger.limits.pool
    _check_room(resize.slot, 0, ledger)
    others = sum(ledger.allocated_tokens) - ledger.allocated_tokens[resize.slot]
    if pool.room_for(resize.tokens) != resize.tokens or others + resize.tokens > pool.tokens:
        raise InputError(
            f"Slot {resize.slot} cannot have {resize.tokens} tokens. The pool has {pool.tokens}, "
            f"in blocks of {pool.block}, and other slots have {others}."
        )


def _check_room(slot: int, tokens: int, ledger: KvLedger) -> None:
    """Refuse a slot that does not exist, or that has fewer than `tokens` of KV cache allocated."""
    if slot >= ledger.limits.slots:
        raise InputError(f"There is no slot {slot}, among {ledger.limits.slots}.")
    if tokens > (allocated := ledger.allocated_tokens[slot]):
        raise InputError(f"Slot {slot} has room for {allocated} tokens, not {tokens}.")


def _check_rows(step: Step, ledger: KvLedger) -> None:
    """Refuse rows that share a slot, overrun their slot, or have invalid tokens or masks."""
    limits = ledger.limits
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
        _check_room(row.slot, row.end, ledger)
        tokens = [*row.tokens, row.next_token]
        if step.lane is not Lane.DECODE:
            tokens = without_images(tokens)
        if (token := max(tokens, default=0)) >= limits.vocabulary:
            raise InputError(f"Token {token} is not among {limits.vocabulary}.")
        if row.mask or row.draft_masks:
            _check_masks(row, step.lane, limits.vocabulary)


def _check_masks(row: Row, lane: Lane, vocabulary: int) -> None:
    """Refuse a row's grammar masks unless each sampled position has one that allows some token."""
    drafts = len(row.tokens) - 1 if lane is Lane.DECODE else 0
    if not row.sampling or len(row.draft_masks) != drafts:
        raise InputError("A mask belongs on a row that samples, with one more for each draft.")
    every_token = (1 << vocabulary) - 1
    for mask in (row.mask, *row.draft_masks):
        if not int.from_bytes(mask, "little") & every_token:
            raise InputError(f"A mask allows none of the {vocabulary} tokens.")


def _check_budgets(step: Step, ledger: KvLedger) -> None:
    """Refuse a multi-step decode that could overrun a slot in one of its later iterations.

    A row's budget is how many tokens may be sampled for it, in this iteration and later ones.
    """
    for row in step.rows:
        if step.lane is not Lane.DECODE or not row.sampling:
            raise InputError("A budget belongs on a decode step whose rows sample.")
        end = min(ledger.limits.context, ledger.allocated_tokens[row.slot])
        if not len(row.tokens) <= row.budget <= end - row.position:
            raise InputError(
                f"A budget of {row.budget} must cover its row's {len(row.tokens)} tokens, "
                f"and end within {end}."
            )


def _check_state(row: Row, step: Step, ledger: KvLedger) -> None:
    """Refuse a row that its slot cannot resume at, or that names a snapshot it cannot have.

    `row.snapshots` lists the positions whose recurrent state the slot is to keep. Each must be kept
    already, or be the row's end in a step without drafts.
    """
    before = _resumable(row.slot, row.position, ledger)
    for position in row.snapshots if ledger.is_recurrent else ():
        was_kept = position <= row.position and position in before.snapshots
        if not was_kept and (position != row.end or step.drafts):
            raise InputError(f"Slot {row.slot} has no state at token {position} to keep.")


def _resumable(handle: int, tokens: int, ledger: KvLedger) -> Held:
    """Return what the KV handle holds, or raise unless it can resume after this many tokens.

    A recurrent model also needs its state at that position: from a snapshot, or else live, which
    means that the last row's tokens lead to it.
    """
    held = ledger.held.get(handle)
    if held is None or held.tokens < tokens:
        raise InputError(f"KV handle {handle} does not hold {tokens} tokens.")
    is_live = tokens in held.live and tokens > held.row_start  # a row's first token is no draft
    if ledger.is_recurrent and tokens and not (is_live or tokens in held.snapshots):
        raise InputError(f"KV handle {handle} has no recurrent state at token {tokens}.")
    return held
