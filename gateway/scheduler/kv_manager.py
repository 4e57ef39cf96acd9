"""What the stages' KV caches hold: conversations in slots, and those swapped out to the host."""

import itertools
from array import array
from dataclasses import dataclass

import numpy as np

from evener.pipeline.step import MAX_PARKED, MAX_SNAPSHOTS, Command, Copy, Free

# Templates may render the end of a prompt, which opens the reply, differently on the next turn.
_REPLY_OPENING_TOKENS = 16


@dataclass(eq=False)
class Conversation:
    tokens: "array[int]"  # the prompt, then what has been generated
    prompt_tokens: int
    held: int = 0  # leading tokens that the stages hold, once the steps in flight are done
    snapshots: tuple[int, ...] = ()  # of a recurrent model: the earlier positions it can resume at

    def shared_with(self, prompt: "array[int]") -> int:
        """Held tokens that `prompt` starts with. Its last token always runs, to give the logits."""
        count = min(self.held, len(prompt) - 1)
        ours, theirs = (np.frombuffer(x, np.uint32, count) for x in (self.tokens, prompt))
        differs = ours != theirs
        return int(differs.argmax()) if differs.any() else count

    def is_continued(self, shared: int) -> bool:
        """Whether a prompt sharing that much is this conversation's next turn, and replaces it."""
        slack = min(_REPLY_OPENING_TOKENS, self.prompt_tokens // 4)
        return shared >= min(self.held, self.prompt_tokens - 1 - slack)


@dataclass
class Slot:
    conversation: Conversation | None = None
    taken: bool = False
    reads_in_flight: int = 0  # whatever else touches the slot waits for these
    freed_at: int = 0


@dataclass(frozen=True)
class _Match:
    place: int
    conversation: Conversation
    shared: int  # tokens that can be reused
    continues: bool


class Places:
    """Seats conversations in slots, starting each from the longest prefix that is held anywhere."""

    def __init__(self, slots: int, park_budget_tokens: int, chunk: int, state_tokens: int) -> None:
        self._state_tokens = state_tokens
        self.slots = [Slot() for _ in range(slots)]
        self.parked: dict[int, Conversation] = {}  # least recently used first
        self.budget_tokens, self._chunk = park_budget_tokens, chunk
        self._pinned: set[Conversation] = set()  # reads that gave way, and must resume
        self._new_places = itertools.count(slots)
        self._releases = itertools.count(1)

    @property
    def has_free_slot(self) -> bool:
        return not all(slot.taken for slot in self.slots)

    @property
    def parked_tokens(self) -> int:
        return sum(map(self._size, self.parked.values()))

    def reusable(self, prompt: "array[int]") -> int:
        match = self._best_match(prompt)
        return match.shared if match else 0

    def can_park(self, conversation: Conversation) -> bool:
        fits = sum(map(self._size, [conversation, *self._pinned])) <= self.budget_tokens
        return fits and len(self._pinned) < MAX_PARKED

    def seat(self, conversation: Conversation, evict: int | None) -> tuple[int, list[Command]]:
        """Take a free slot, or the slot `evict`, whose read is parked until it is seated again."""
        commands: list[Command] = []
        match = self._best_match(conversation.tokens)
        if evict is None and match and match.continues and self._is_free_slot(match.place):
            index = match.place
        else:
            index = self._stalest_free_slot() if evict is None else evict
            # A copy into a slot waits for its chunks, and holds up the slot that it is from.
            is_busy = bool(self.slots[index].reads_in_flight)
            match = self._best_match(conversation.tokens, is_busy) if is_busy else match
            commands += self._park(index, match.place if match else None, pin=evict is not None)
            if match and match.place >= len(self.slots) and match.place not in self.parked:
                match = self._best_match(conversation.tokens, is_busy)

        self._pinned.discard(conversation)
        if match and match.place != index:
            commands.append(Copy(match.place, index, match.shared))
        if match and match.place in self.parked:
            source = self.parked.pop(match.place)
            if match.continues and source not in self._pinned:
                commands.append(Free(match.place))
            else:
                self.parked[match.place] = source
        # An earlier parked copy of this conversation must not follow it as it grows.
        for place in [place for place, held in self.parked.items() if held is conversation]:
            del self.parked[place]
            commands.append(Free(place))
        inherited = match.conversation.snapshots if match else ()
        conversation.held = match.shared if match else 0
        conversation.snapshots = tuple(at for at in inherited if at <= conversation.held)
        self.slots[index].conversation, self.slots[index].taken = conversation, True
        return index, commands

    def release(self, conversation: Conversation, slot: int | None) -> None:
        """The request has ended. What it left on the stages stays there to be reused."""
        self._pinned.discard(conversation)
        if slot is not None:
            self.slots[slot].taken, self.slots[slot].freed_at = False, next(self._releases)

    def _best_match(self, prompt: "array[int]", spare_decoding: bool = False) -> _Match | None:
        seated = {
            index: slot.conversation
            for index, slot in enumerate(self.slots)
            if not (spare_decoding and slot.taken and not slot.reads_in_flight)
        }
        matches = []
        for place, conversation in (seated | self.parked).items():
            if conversation is None:
                continue
            shared = alike = conversation.shared_with(prompt)
            if self._state_tokens and alike < conversation.held:
                shared = max((at for at in conversation.snapshots if at <= alike), default=0)
            # Reading less than a chunk is quicker than waiting for a slot's chunks.
            is_busy = place in seated and self.slots[place].reads_in_flight
            if shared >= (self._chunk if is_busy else 1):
                matches.append(
                    _Match(place, conversation, shared, conversation.is_continued(alike))
                )
        return max(matches, key=lambda m: (m.shared, self._is_free_slot(m.place)), default=None)

    def _size(self, conversation: Conversation) -> int:
        return conversation.held + self._state_tokens * (1 + len(conversation.snapshots))

    def _is_free_slot(self, place: int) -> bool:
        return place < len(self.slots) and not self.slots[place].taken

    def _stalest_free_slot(self) -> int:
        free = (index for index, slot in enumerate(self.slots) if not slot.taken)
        return min(free, key=lambda i: (self.slots[i].reads_in_flight, self.slots[i].freed_at))

    def _park(self, slot: int, keep: int | None, pin: bool) -> list[Command]:
        """Move a slot's conversation to host memory. Only a pinned one may displace `keep`."""
        conversation = self.slots[slot].conversation
        if conversation is None or not conversation.held:
            return []
        spare = [place for place, held in self.parked.items() if held not in self._pinned]
        if keep in spare:
            spare.remove(keep)
            spare += [keep] if pin else []
        excess = self.parked_tokens + self._size(conversation) - self.budget_tokens
        dropped: list[int] = []
        while excess > 0 or len(self.parked) - len(dropped) >= MAX_PARKED:
            if not spare:
                return []
            dropped.append(spare.pop(0))
            excess -= self._size(self.parked[dropped[-1]])
        for place in dropped:
            del self.parked[place]
        place = next(self._new_places)
        self.parked[place] = conversation
        if pin:
            self._pinned.add(conversation)
        return [*map(Free, dropped), Copy(slot, place, conversation.held)]


SPACING_TOKENS = 2048  # the least between two that are kept only because a chunk ended there


def after_read(kept: tuple[int, ...], end: int, is_landmark: bool) -> tuple[int, ...]:
    """The positions to keep once a chunk has reached `end`.

    Prompts mostly diverge near their end, so older snapshots are thinned to ever wider gaps.
    """
    if not is_landmark and end - max(kept, default=0) < SPACING_TOKENS:
        return kept
    positions = [0, *kept, end]
    if len(kept) >= MAX_SNAPSHOTS:
        # The two newest stay: they are a prompt's last message boundary and its end.
        def gap_for_age(index: int) -> float:
            return (positions[index + 1] - positions[index - 1]) / (end - positions[index])

        del positions[min(range(1, len(positions) - 2), key=gap_for_age)]
    return tuple(positions[1:])
