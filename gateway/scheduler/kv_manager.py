"""Which conversation lies in which slot, and with how much of the KV pool.

A *place* is where one conversation lies on every stage. Places below the number of slots are
slots, and higher ones are in the swap space. Whatever changes them returns the commands that make
the stages agree.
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

# A fork costs a snapshot and a short chunk, so it must spare the next prompt this much.
_MIN_FORK_GAIN_TOKENS = 64
# Reading a token's KV cache from disk takes up to about this share of the time to prefill it.
_DISK_COST = 1 / 64


@dataclass(frozen=True)
class Capacity:
    """What the scheduler needs to know of a pipeline."""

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
    room: int  # in tokens
    conversation: Conversation | None = None
    taken: bool = False
    chunks_in_flight: int = 0  # whatever else touches the slot waits for these
    freed_at: int = 0


class Allocation(NamedTuple):
    slot: int
    commands: list[Command]
    load: Load | None  # to follow the commands; until it is reported, the slot holds nothing


class _Match(NamedTuple):
    place: int | str  # or its name on disk
    conversation: Conversation
    shared_tokens: int
    reusable_tokens: int

    @property
    def is_next_turn(self) -> bool:
        return self.conversation.is_continued_by(self.shared_tokens)


class KVManager:
    """Allocates slots, and starts each from the longest prefix that is cached anywhere."""

    def __init__(self, capacity: Capacity, stored: Iterable[Stored] = ()) -> None:
        self._capacity, self.pool = capacity, capacity.pool
        self.slots = [Slot(room) for room in capacity.pool.first_rooms(capacity.slots)]
        self.swap = SwapSpace(capacity.slots, capacity.swap_budget_tokens, capacity.state_tokens)
        self.disk = DiskIndex(stored, capacity.disk_budget_tokens, capacity.state_tokens)
        self._clock = itertools.count(1)

    @property
    def has_free_slot(self) -> bool:
        return not all(slot.taken for slot in self.slots)

    @property
    def used_tokens(self) -> int:
        """Of the pool, by running requests. What idle slots have can be taken back."""
        return sum(slot.room for slot in self.slots if slot.taken)

    def cached_prefix(self, conversation: Conversation) -> int:
        match = self._best(self._matches(conversation))
        return match.reusable_tokens if match else 0

    def has_room(self, tokens: int, instead_of: int | None = None) -> bool:
        """Whether the pool holds that many beside the running requests, but for one of them."""
        given_up = 0 if instead_of is None else self.slots[instead_of].room
        return self.used_tokens - given_up + self.pool.room_for(tokens) <= self.pool.tokens

    def allocate(self, conversation: Conversation, preempted_slot: int | None) -> Allocation:
        """Take a free slot, or `preempted_slot`, whose prefill is swapped out until it resumes."""
        prompt = conversation.tokens
        preempts = preempted_slot is not None
        matches = self._matches(conversation)
        match = self._best(matches)
        index = self._choose_slot(match, len(prompt)) if preempted_slot is None else preempted_slot
        slot = self.slots[index]
        commands: list[Command] = []
        # A copy into a slot waits for that slot's chunks, and would stall a decoding source.
        if skips_decoding := bool(slot.chunks_in_flight):
            match = self._best(matches, skips_decoding)
        keep = match.conversation if match else None
        if preempts or not (match and match.place == index and match.is_next_turn):
            commands += self._swap_out(index, keep, pin=preempts)
        commands += self.resize(index, len(prompt), keep)
        if match and self._conversations().get(match.place) is not keep:  # it has been evicted
            match = self._best(self._matches(conversation), skips_decoding)

        self.swap.pinned.discard(conversation)
        load = None
        if match is None:
            conversation.start_from(conversation, 0)
        elif isinstance(match.place, str):
            load = self._load(match, match.place, index)
            conversation.start_from(conversation, 0)
        else:
            commands += self._copy(match, match.place, index)
            conversation.start_from(match.conversation, match.reusable_tokens)
        # An earlier swapped-out copy of this conversation must not follow it as it grows.
        copies = [at for at, each in self.swap.conversations.items() if each is conversation]
        commands += map(self.swap.remove, copies)
        if longest := max(matches, key=lambda each: each.shared_tokens, default=None):
            shared = longest.shared_tokens
            ends = longest.conversation.known_ends
            conversation.add_message_ends(end for end in ends if end <= shared)
            if shared - (match.reusable_tokens if match else 0) >= _MIN_FORK_GAIN_TOKENS:
                conversation.add_fork(shared)
        slot.conversation = conversation
        slot.taken = True
        return Allocation(index, commands, load)

    def finish_load(self, load: Load, tokens: int, conversation: Conversation) -> None:
        """The stages could read this many of its tokens."""
        conversation.computed_tokens = tokens
        conversation.snapshots = tuple(at for at in load.snapshots if at <= tokens)
        if tokens < load.tokens:
            self.disk.drop(load.name)

    def resize(self, index: int, tokens: int, keep: Conversation | None = None) -> list[Command]:
        """Give a slot room for `tokens`, which `has_room` allows, by swapping idle slots out."""
        room, commands = self.pool.room_for(tokens), list[Command]()
        if room == self.slots[index].room:
            return commands
        self.slots[index].room = room
        idle = [at for at in self._free_slots() if at != index and self.slots[at].room]
        idle.sort(key=lambda at: keep is not None and self.slots[at].conversation is keep)
        while sum(slot.room for slot in self.slots) > self.pool.tokens:
            commands += self._vacate(idle.pop(0), keep, pin=False)
        return [*commands, Resize(index, room)]

    def preempt(self, index: int) -> list[Command]:
        """Free a running request's slot and room. It resumes from the swap space, if that fits."""
        conversation = self.slots[index].conversation
        assert conversation
        self._release(index)
        commands = self._vacate(index, keep=None, pin=True)
        if conversation not in self.swap.pinned:
            conversation.start_from(conversation, 0)
        return commands

    def free(self, conversation: Conversation, slot: int | None) -> None:
        """The request has ended. What it left on the stages stays there to be reused."""
        conversation.has_ended = True
        self.swap.pinned.discard(conversation)
        if slot is not None:
            self._release(slot)

    def save(self, places: Iterable[int]) -> list[Command]:
        held = self._conversations()
        return self.disk.add({place: held[place] for place in places if place in held})

    def save_all(self) -> list[Command]:
        """Store every conversation that the stages hold, the most recently used last."""
        running = [index for index, slot in enumerate(self.slots) if slot.taken]
        return self.save([*self.swap.conversations, *self._free_slots(), *running][-MAX_STORED:])

    def _release(self, index: int) -> None:
        self.slots[index].taken = False
        self.slots[index].freed_at = next(self._clock)

    def _conversations(self) -> dict[int | str, Conversation]:
        in_slots = {at: x.conversation for at, x in enumerate(self.slots) if x.conversation}
        tiers = in_slots.items(), self.swap.conversations.items(), self.disk.conversations.items()
        held: dict[int | str, Conversation] = dict(itertools.chain(*tiers))
        return {place: each for place, each in held.items() if each.is_reusable}

    def _matches(self, conversation: Conversation) -> list[_Match]:
        matches = []
        for place, each in self._conversations().items():
            if each.salt == conversation.salt:
                shared = each.shared_prefix(conversation)
                reusable = each.resumable(shared) if self._capacity.state_tokens else shared
                matches.append(_Match(place, each, shared, reusable))
        return matches

    def _best(self, matches: Iterable[_Match], skips_decoding: bool = False) -> _Match | None:
        def is_worthwhile(match: _Match) -> bool:
            slot = self._slot_at(match.place)
            if slot and slot.chunks_in_flight:  # prefilling less than a chunk beats waiting
                return match.reusable_tokens >= self._capacity.chunk
            return bool(match.reusable_tokens) and not (skips_decoding and slot and slot.taken)

        def gain(match: _Match) -> tuple[float, bool]:
            share = 1 - _DISK_COST if isinstance(match.place, str) else 1
            slot = self._slot_at(match.place)
            return share * match.reusable_tokens, bool(slot and not slot.taken)

        return max(filter(is_worthwhile, matches), key=gain, default=None)

    def _slot_at(self, place: int | str) -> Slot | None:
        return self.slots[place] if isinstance(place, int) and place < len(self.slots) else None

    def _free_slots(self) -> list[int]:
        """Return the free slots: those with the fewest chunks in flight, then the longest idle."""
        free = (index for index, slot in enumerate(self.slots) if not slot.taken)
        return sorted(free, key=lambda i: (self.slots[i].chunks_in_flight, self.slots[i].freed_at))

    def _choose_slot(self, match: _Match | None, tokens: int) -> int:
        """The match's own, if the prompt replaces it or the pool cannot hold both."""
        free = self._free_slots()
        if match and isinstance(match.place, int) and match.place in free:
            both = self.pool.room_for(tokens) + self.slots[match.place].room
            if match.is_next_turn or both + self.used_tokens > self.pool.tokens:
                return match.place
        return free[0]

    def _load(self, match: _Match, name: str, target: int) -> Load:
        """The conversation may have been stored when there was room for more snapshots."""
        snapshots = [at for at in match.conversation.snapshots if at <= match.reusable_tokens]
        excess = max(0, len(snapshots) - self._capacity.max_snapshots)
        return Load(target, name, match.reusable_tokens, tuple(snapshots[excess:]))

    def _copy(self, match: _Match, source: int, target: int) -> list[Command]:
        commands: list[Command] = []
        if source != target:
            commands.append(Copy(source, target, match.reusable_tokens))
        if source in self.swap.conversations:
            self.swap.touch(source)
            if match.is_next_turn and match.conversation not in self.swap.pinned:
                commands.append(self.swap.remove(source))
        return commands

    def _swap_out(self, index: int, keep: Conversation | None, pin: bool) -> list[Command]:
        conversation = self.slots[index].conversation
        if not (conversation and conversation.is_reusable and conversation.computed_tokens):
            return []
        return self.swap.add(index, conversation, keep, pin)

    def _vacate(self, index: int, keep: Conversation | None, pin: bool) -> list[Command]:
        commands = self._swap_out(index, keep, pin)
        self.slots[index].conversation, self.slots[index].room = None, 0
        return [*commands, Resize(index, 0)]
