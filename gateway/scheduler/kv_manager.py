"""Track which conversation is in which slot, and how much of the KV pool each slot has.

A *KV handle* names one conversation's KV cache on every stage. Handles below the number of slots
are slots, and higher ones are in the swap space. A method that changes what a handle holds returns
the commands that make the stages agree.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from evener.pipeline.kv_pool import UNLIMITED, KvPool
from evener.pipeline.step import MAX_STORED, Command, Copy, Load, Resize, Stored
from evener.planning.conversation_memory import MAX_SNAPSHOTS
from gateway.scheduler.conversation import Conversation
from gateway.scheduler.tiers import DiskIndex, SwapSpace

# A branch point costs a snapshot and a short chunk, so it must spare the next prompt this much.
_MIN_BRANCH_GAIN_TOKENS = 64
# Reading a token's KV cache from disk takes up to about this share of the time to prefill it.
_DISK_COST = 1 / 64


@dataclass(frozen=True)
class Capacity:
    """The scheduler needs to know this much of a pipeline."""

    stages: int
    slots: int
    chunk: int
    swap_budget_tokens: int  # host memory for swapped-out conversations: --park-gib
    state_tokens: int = 0  # the size of a recurrent model's state, in tokens of KV cache
    pool: KvPool = UNLIMITED
    disk_budget_tokens: int = 0
    keeps_on_disk: bool = False  # with --disk-cache-gib; else the disk serves only a hand-over
    max_snapshots: int = MAX_SNAPSHOTS  # of one conversation


@dataclass
class Slot:
    allocated_tokens: int  # its share of the KV pool
    conversation: Conversation | None = None  # which stays after its request, to be reused
    is_taken: bool = False  # by a running request
    chunks_in_flight: int = 0  # any other step that touches the slot waits for these
    freed_at: int = 0  # on a counter, to find the least recently used


class Allocation(NamedTuple):
    slot: int
    commands: list[Command]
    load: Load | None  # to follow the commands; until it is reported, the slot holds nothing


class _Match(NamedTuple):
    """A match names a cached conversation, and how much of it a new prompt shares."""

    location: int | str  # its KV handle, or its name on disk
    conversation: Conversation
    shared_tokens: int
    reusable_tokens: int  # fewer, if a recurrent model has no snapshot at the shared prefix's end

    @property
    def is_next_turn(self) -> bool:
        """Return whether the new prompt continues the cached conversation, and may replace it."""
        return self.conversation.is_continued_by(self.shared_tokens)


class KVManager:
    """The manager allocates slots, and starts each from the longest prefix cached anywhere."""

    def __init__(self, capacity: Capacity, stored: Iterable[Stored] = ()) -> None:
        """`stored` lists the conversations that the first stage found in its disk cache."""
        self.capacity = capacity
        self.pool = capacity.pool
        self.slots = [Slot(tokens) for tokens in capacity.pool.first_rooms(capacity.slots)]
        self.swap = SwapSpace(capacity.slots, capacity.swap_budget_tokens, capacity.state_tokens)
        self.disk = DiskIndex(stored, capacity.disk_budget_tokens, capacity.state_tokens)
        self._clock = itertools.count(1)

    @property
    def has_free_slot(self) -> bool:
        return not all(slot.is_taken for slot in self.slots)

    @property
    def used_tokens(self) -> int:
        """Return how much of the pool running requests have. An idle slot's can be reclaimed."""
        return sum(slot.allocated_tokens for slot in self.slots if slot.is_taken)

    def cached_prefix(self, conversation: Conversation) -> int:
        """Return how many of the conversation's tokens it could reuse if it got a slot now."""
        match = self._best(self._matches(conversation))
        return match.reusable_tokens if match else 0

    def can_allocate(self, tokens: int, instead_of: int | None = None) -> bool:
        """Return whether the pool has that many tokens free, counting slot `instead_of` as free."""
        given_up = 0 if instead_of is None else self.slots[instead_of].allocated_tokens
        return self.used_tokens - given_up + self.pool.room_for(tokens) <= self.pool.tokens

    def allocate(self, conversation: Conversation, preempted_slot: int | None) -> Allocation:
        """Put the conversation in a slot, and start that slot from the best cached prefix.

        The slot is a free one, or `preempted_slot`, whose prefill is swapped out until it resumes.
        Return the slot, the commands for the stages, and any load from disk that must follow them.
        """
        tokens = len(conversation.tokens)
        preempts = preempted_slot is not None
        matches = self._matches(conversation)
        match = self._best(matches)
        index = self._choose_slot(match, tokens) if preempted_slot is None else preempted_slot
        slot = self.slots[index]
        # A copy into a slot waits for that slot's chunks, and would stall a decoding source.
        if skips_decoding := bool(slot.chunks_in_flight):
            match = self._best(matches, skips_decoding)

        source = match.conversation if match else None
        continues_in_place = match and match.location == index and match.is_next_turn
        commands: list[Command] = []
        if preempts or not continues_in_place:
            commands += self._swap_out(index, keep=source, pin=preempts)
        commands += self.resize(index, tokens, keep=source)
        if match and self._conversations().get(match.location) is not source:  # it was evicted
            match = self._best(self._matches(conversation), skips_decoding)

        self.swap.pinned.discard(conversation)
        load = None
        if match is None:
            conversation.clear()
        elif isinstance(match.location, str):
            load = self._load(match, match.location, index)
            conversation.clear()
        else:
            commands += self._copy(match, match.location, index)
            conversation.start_from(match.conversation, match.reusable_tokens)
        # An earlier swapped-out copy of this conversation must not follow it as it grows.
        commands += self.swap.remove_copies(conversation)
        _learn_boundaries(conversation, matches, match.reusable_tokens if match else 0)
        slot.conversation = conversation
        slot.is_taken = True
        return Allocation(index, commands, load)

    def finish_load(self, load: Load, tokens: int, conversation: Conversation) -> None:
        """Record that a load from the disk cache gave the conversation its first `tokens` tokens.

        If that is fewer than were asked for, the saved conversation is deleted.
        """
        conversation.computed_tokens = tokens
        conversation.snapshots = tuple(each for each in load.snapshots if each <= tokens)
        if tokens < load.tokens:
            self.disk.drop(load.name)

    def resize(self, index: int, tokens: int, keep: Conversation | None = None) -> list[Command]:
        """Give slot `index` KV cache for `tokens`, and return the commands that do it.

        `can_allocate` must allow that many. Idle slots are swapped out to free enough, and the one
        that holds `keep` goes last.
        """
        allocated_tokens = self.pool.room_for(tokens)
        if allocated_tokens == self.slots[index].allocated_tokens:
            return []
        self.slots[index].allocated_tokens = allocated_tokens
        idle = [i for i in self._free_slots() if i != index and self.slots[i].allocated_tokens]
        idle.sort(key=lambda i: keep is not None and self.slots[i].conversation is keep)
        commands: list[Command] = []
        while sum(slot.allocated_tokens for slot in self.slots) > self.pool.tokens:
            commands += self._vacate(idle.pop(0), keep, pin=False)
        return [*commands, Resize(index, allocated_tokens)]

    def preempt(self, index: int) -> list[Command]:
        """Free a running request's slot. Its KV cache goes to the swap space if it fits there."""
        conversation = self.slots[index].conversation
        assert conversation
        self._release(index)
        commands = self._vacate(index, keep=None, pin=True)
        if conversation not in self.swap.pinned:
            conversation.clear()
        return commands

    def free(self, conversation: Conversation, slot: int | None) -> None:
        """Release the slot of a request that has ended. Its KV cache stays, to be reused."""
        conversation.has_ended = True
        self.swap.pinned.discard(conversation)
        if slot is not None:
            self._release(slot)

    def save(self, handles: Iterable[int]) -> list[Command]:
        """Return the commands that save these slots' or swapped-out conversations to disk."""
        held = self._conversations()
        return self.disk.add({handle: held[handle] for handle in handles if handle in held})

    def save_all(self) -> list[Command]:
        """Return the commands that save the conversations in slots and in RAM to disk.

        Those of running requests go last. Beyond `MAX_STORED`, the first are left out.
        """
        running = [index for index, slot in enumerate(self.slots) if slot.is_taken]
        return self.save([*self.swap.conversations, *self._free_slots(), *running][-MAX_STORED:])

    def _release(self, index: int) -> None:
        """Mark a slot as free and as the most recently used. Its conversation stays in it."""
        self.slots[index].is_taken = False
        self.slots[index].freed_at = next(self._clock)

    def _conversations(self) -> dict[int | str, Conversation]:
        """Return every reusable conversation, by its KV handle or its name on disk."""
        held: Iterable[tuple[int | str, Conversation | None]] = itertools.chain(
            enumerate(slot.conversation for slot in self.slots),
            self.swap.conversations.items(),
            self.disk.conversations.items(),
        )
        return {location: each for location, each in held if each and each.is_reusable}

    def _matches(self, conversation: Conversation) -> list[_Match]:
        """Compare the conversation with each cached one that has its salt."""
        matches = []
        for location, cached in self._conversations().items():
            if cached.salt == conversation.salt:
                shared = cached.shared_prefix(conversation)
                reusable = cached.resumable(shared) if self.capacity.state_tokens else shared
                matches.append(_Match(location, cached, shared, reusable))
        return matches

    def _best(self, matches: Iterable[_Match], skips_decoding: bool = False) -> _Match | None:
        """Return the cached prefix that saves the most prefill, or None if none is worth reusing.

        Of equals, one in an idle slot wins. `skips_decoding` rules out the slots that are decoding.
        """

        def is_worthwhile(match: _Match) -> bool:
            slot = self._slot_at(match.location)
            if slot and slot.chunks_in_flight:  # prefilling less than a chunk beats waiting
                return match.reusable_tokens >= self.capacity.chunk
            return bool(match.reusable_tokens) and not (skips_decoding and slot and slot.is_taken)

        def gain(match: _Match) -> tuple[float, bool]:
            share = 1 - _DISK_COST if isinstance(match.location, str) else 1
            slot = self._slot_at(match.location)
            return share * match.reusable_tokens, bool(slot and not slot.is_taken)

        return max(filter(is_worthwhile, matches), key=gain, default=None)

    def _slot_at(self, location: int | str) -> Slot | None:
        """Return the slot that holds a cached conversation, or None if it is in RAM or on disk."""
        if isinstance(location, int) and location < len(self.slots):
            return self.slots[location]
        return None

    def _free_slots(self) -> list[int]:
        """Return the free slots: those with the fewest chunks in flight, then the longest idle."""
        free = (index for index, slot in enumerate(self.slots) if not slot.is_taken)
        return sorted(free, key=lambda i: (self.slots[i].chunks_in_flight, self.slots[i].freed_at))

    def _choose_slot(self, match: _Match | None, tokens: int) -> int:
        """Return the free slot for a prompt of `tokens`, whose best cached prefix is `match`.

        The slot that holds the prefix is chosen if the prompt is that conversation's next turn, or
        if the KV pool cannot hold both. Otherwise the least busy, longest idle slot is.
        """
        free = self._free_slots()
        if match and isinstance(match.location, int) and match.location in free:
            both = self.pool.room_for(tokens) + self.slots[match.location].allocated_tokens
            if match.is_next_turn or both + self.used_tokens > self.pool.tokens:
                return match.location
        return free[0]

    def _load(self, match: _Match, name: str, target: int) -> Load:
        """Return the command that reads a match's reusable prefix from disk into a slot."""
        snapshots = [each for each in match.conversation.snapshots if each <= match.reusable_tokens]
        # The conversation may have been saved under a plan that allowed more snapshots.
        excess = max(0, len(snapshots) - self.capacity.max_snapshots)
        return Load(target, name, match.reusable_tokens, tuple(snapshots[excess:]))

    def _copy(self, match: _Match, source: int, target: int) -> list[Command]:
        """Return the commands that copy a cached prefix from the handle `source` to slot `target`.

        A swapped-out source is then freed if the new prompt is its next turn, unless a preempted
        request still needs it.
        """
        commands: list[Command] = []
        if source != target:
            commands.append(Copy(source, target, match.reusable_tokens))
        if source in self.swap.conversations:
            self.swap.touch(source)
            if match.is_next_turn and match.conversation not in self.swap.pinned:
                commands.append(self.swap.remove(source))
        return commands

    def _swap_out(self, index: int, keep: Conversation | None, pin: bool) -> list[Command]:
        """Return the commands that copy a slot's conversation to RAM, if it has anything to reuse.

        With `pin`, the copy is never evicted. `keep` is a conversation to spare in making room.
        """
        conversation = self.slots[index].conversation
        if not (conversation and conversation.is_reusable and conversation.computed_tokens):
            return []
        return self.swap.add(index, conversation, keep, pin)

    def _vacate(self, index: int, keep: Conversation | None, pin: bool) -> list[Command]:
        """Return the commands that swap a slot's conversation out, and free its share of the pool.

        With `pin`, the copy is never evicted. `keep` is a conversation to spare in making room.
        """
        commands = self._swap_out(index, keep, pin)
        self.slots[index].conversation = None
        self.slots[index].allocated_tokens = 0
        return [*commands, Resize(index, 0)]


def _learn_boundaries(
    conversation: Conversation, matches: Iterable[_Match], reused_tokens: int
) -> None:
    """Give a conversation the message ends of the cached one that shares the most with it.

    If they share much more than `reused_tokens`, the position where they part becomes a branch
    point, at which a recurrent model saves its state for the next such prompt.
    """
    if longest := max(matches, key=lambda match: match.shared_tokens, default=None):
        shared = longest.shared_tokens
        ends = longest.conversation.known_ends
        conversation.add_message_ends(end for end in ends if end <= shared)
        if shared - reused_tokens >= _MIN_BRANCH_GAIN_TOKENS:
            conversation.add_branch_point(shared)
