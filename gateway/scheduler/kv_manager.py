"""What the stages' KV caches hold: conversations in slots, and those swapped out to the host.

A *place* is where one conversation lies on every stage. Places below the number of slots are
slots, and higher ones are in host memory. Flags, metrics and protos call the latter "parked".
"""

import itertools
from array import array
from dataclasses import dataclass

import numpy as np

from evener.pipeline.step import MAX_PARKED, MAX_SNAPSHOTS, Command, Copy, Free

# Templates may render the end of a prompt, which opens the reply, differently on the next turn.
_REPLY_OPENING_TOKENS = 16
# The least gap before a snapshot that is taken only because a chunk ended there.
_SNAPSHOT_SPACING_TOKENS = 2048


@dataclass(eq=False)
class Conversation:
    """A request's KV cache, which stays on the stages for reuse after the request has ended."""

    tokens: "array[int]"  # the prompt, then what has been generated
    prefill_end: int  # the prompt's length, with any output that a replay prefills too
    computed_tokens: int = 0  # how many the stages hold, once the steps in flight are done
    snapshots: tuple[int, ...] = ()  # of a recurrent model: the earlier positions it can resume at

    def common_prefix(self, prompt: "array[int]") -> int:
        """Computed tokens that `prompt` starts with. Its last always runs, to give the logits."""
        count = min(self.computed_tokens, len(prompt) - 1)
        ours, theirs = (np.frombuffer(x, np.uint32, count) for x in (self.tokens, prompt))
        differs = ours != theirs
        return int(differs.argmax()) if differs.any() else count

    def is_continued_by(self, common_prefix: int) -> bool:
        """Whether a prompt sharing that much is this conversation's next turn, and replaces it."""
        slack = min(_REPLY_OPENING_TOKENS, self.prefill_end // 4)
        return common_prefix >= min(self.computed_tokens, self.prefill_end - 1 - slack)


@dataclass
class Slot:
    conversation: Conversation | None = None
    taken: bool = False
    chunks_in_flight: int = 0  # whatever else touches the slot waits for these
    freed_at: int = 0


@dataclass(frozen=True)
class _Match:
    place: int
    conversation: Conversation
    reusable_tokens: int
    is_next_turn: bool


class KVManager:
    """Allocates slots, and starts each from the longest prefix that is cached anywhere."""

    def __init__(self, slots: int, swap_budget_tokens: int, chunk: int, state_tokens: int) -> None:
        self.slots = [Slot() for _ in range(slots)]
        self.swapped: dict[int, Conversation] = {}  # by place, least recently used first
        self.swap_budget_tokens = swap_budget_tokens
        self._chunk, self._state_tokens = chunk, state_tokens
        self._pinned: set[Conversation] = set()  # preempted prefills, which must not be evicted
        self._new_places = itertools.count(slots)
        self._clock = itertools.count(1)

    @property
    def has_free_slot(self) -> bool:
        return not all(slot.taken for slot in self.slots)

    @property
    def swapped_tokens(self) -> int:
        return sum(map(self._size, self.swapped.values()))

    def cached_prefix(self, prompt: "array[int]") -> int:
        match = self._best_match(prompt)
        return match.reusable_tokens if match else 0

    def can_swap_out(self, conversation: Conversation) -> bool:
        fits = sum(map(self._size, [conversation, *self._pinned])) <= self.swap_budget_tokens
        return fits and len(self._pinned) < MAX_PARKED

    def allocate(
        self, conversation: Conversation, preempted_slot: int | None, reuses: bool = True
    ) -> tuple[int, list[Command]]:
        """Take a free slot, or `preempted_slot`, whose prefill is swapped out until it resumes.

        Returns the slot, and the commands that make the stages' caches agree.
        """
        commands: list[Command] = []
        prompt, preempts = conversation.tokens, preempted_slot is not None
        match = self._best_match(prompt) if reuses else None
        if not preempts and match and match.is_next_turn and self._is_free_slot(match.place):
            index = match.place
        else:
            index = self._stalest_free_slot() if preempted_slot is None else preempted_slot
            # A copy into a slot waits for that slot's chunks, and would stall a decoding source.
            is_busy = bool(self.slots[index].chunks_in_flight)
            if is_busy and match:
                match = self._best_match(prompt, skip_decoding=True)
            commands += self._swap_out(index, keep=match.place if match else None, pin=preempts)
            if match and match.place >= len(self.slots) and match.place not in self.swapped:
                match = self._best_match(prompt, skip_decoding=is_busy)  # it has been evicted

        self._pinned.discard(conversation)
        if match and match.place != index:
            commands.append(Copy(match.place, index, match.reusable_tokens))
        if match and match.place in self.swapped:
            source = self.swapped.pop(match.place)
            if match.is_next_turn and source not in self._pinned:
                commands.append(Free(match.place))
            else:
                self.swapped[match.place] = source  # now the most recently used
        # An earlier swapped-out copy of this conversation must not follow it as it grows.
        for place in [place for place, each in self.swapped.items() if each is conversation]:
            del self.swapped[place]
            commands.append(Free(place))
        inherited = match.conversation.snapshots if match else ()
        conversation.computed_tokens = match.reusable_tokens if match else 0
        conversation.snapshots = tuple(at for at in inherited if at <= conversation.computed_tokens)
        self.slots[index].conversation, self.slots[index].taken = conversation, True
        return index, commands

    def free(self, conversation: Conversation, slot: int | None) -> None:
        """The request has ended. What it left on the stages stays there to be reused."""
        self._pinned.discard(conversation)
        if slot is not None:
            self.slots[slot].taken, self.slots[slot].freed_at = False, next(self._clock)

    def _best_match(self, prompt: "array[int]", skip_decoding: bool = False) -> _Match | None:
        in_slots = {
            index: slot.conversation
            for index, slot in enumerate(self.slots)
            if not (skip_decoding and slot.taken and not slot.chunks_in_flight)
        }
        matches = []
        for place, conversation in (in_slots | self.swapped).items():
            if conversation is None:
                continue
            reusable = common = conversation.common_prefix(prompt)
            if self._state_tokens and common < conversation.computed_tokens:
                reusable = max((at for at in conversation.snapshots if at <= common), default=0)
            # Prefilling less than a chunk is quicker than waiting for a slot's chunks.
            is_busy = place in in_slots and self.slots[place].chunks_in_flight
            if reusable >= (self._chunk if is_busy else 1):
                is_next_turn = conversation.is_continued_by(common)
                matches.append(_Match(place, conversation, reusable, is_next_turn))
        return max(
            matches,
            key=lambda match: (match.reusable_tokens, self._is_free_slot(match.place)),
            default=None,
        )

    def _size(self, conversation: Conversation) -> int:
        """In tokens of KV cache."""
        states = 1 + len(conversation.snapshots)
        return conversation.computed_tokens + self._state_tokens * states

    def _is_free_slot(self, place: int) -> bool:
        return place < len(self.slots) and not self.slots[place].taken

    def _stalest_free_slot(self) -> int:
        free = (index for index, slot in enumerate(self.slots) if not slot.taken)
        return min(free, key=lambda i: (self.slots[i].chunks_in_flight, self.slots[i].freed_at))

    def _swap_out(self, slot: int, keep: int | None, pin: bool) -> list[Command]:
        """Copy a slot's conversation to host memory, if evicting older ones makes room.

        The place `keep` is evicted last, and only for a conversation that is to be pinned.
        """
        conversation = self.slots[slot].conversation
        if conversation is None or not conversation.computed_tokens:
            return []
        evictable = [place for place, each in self.swapped.items() if each not in self._pinned]
        if keep in evictable:
            evictable.remove(keep)
            if pin:
                evictable.append(keep)
        excess = self.swapped_tokens + self._size(conversation) - self.swap_budget_tokens
        evicted: list[int] = []
        while excess > 0 or len(self.swapped) - len(evicted) >= MAX_PARKED:
            if not evictable:
                return []
            evicted.append(evictable.pop(0))
            excess -= self._size(self.swapped[evicted[-1]])
        for place in evicted:
            del self.swapped[place]
        place = next(self._new_places)
        self.swapped[place] = conversation
        if pin:
            self._pinned.add(conversation)
        return [*map(Free, evicted), Copy(slot, place, conversation.computed_tokens)]


def snapshots_after_chunk(kept: tuple[int, ...], end: int, is_landmark: bool) -> tuple[int, ...]:
    """The positions at which to keep recurrent state, once a chunk has reached `end`.

    That state cannot be rewound, so a later prompt can resume only at one of these. Prompts mostly
    diverge near their end, so older snapshots are thinned to ever wider gaps.
    """
    if not is_landmark and end - max(kept, default=0) < _SNAPSHOT_SPACING_TOKENS:
        return kept
    positions = [0, *kept, end]
    if len(kept) >= MAX_SNAPSHOTS:

        def gap_for_age(index: int) -> float:
            return (positions[index + 1] - positions[index - 1]) / (end - positions[index])

        # The two newest stay: they are a prompt's last message boundary and its end.
        del positions[min(range(1, len(positions) - 2), key=gap_for_age)]
    return tuple(positions[1:])
