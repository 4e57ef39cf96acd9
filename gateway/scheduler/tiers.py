"""Where conversations wait outside the slots: in host memory, and on disk."""

import itertools
import secrets
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import replace

from evener.pipeline.step import (
    MAX_COMMANDS,
    MAX_STORED,
    Command,
    Copy,
    Forget,
    Free,
    Save,
    Stored,
)
from evener.planning.conversation_memory import MAX_PARKED
from gateway.scheduler.conversation import Conversation


class SwapSpace:
    """Conversations in the stages' host memory. Flags, metrics and protos call them "parked"."""

    def __init__(self, first_place: int, budget_tokens: int, state_tokens: int) -> None:
        self.conversations: dict[int, Conversation] = {}  # by place, least recently used first
        self.pinned: set[Conversation] = set()  # those of preempted requests, which are not evicted
        self.budget_tokens, self._state_tokens = budget_tokens, state_tokens
        self._new_places = itertools.count(first_place)

    @property
    def tokens(self) -> int:
        return self._size(*self.conversations.values())

    def can_pin(self, conversation: Conversation) -> bool:
        fits = self._size(conversation, *self.pinned) <= self.budget_tokens
        return fits and len(self.pinned) < MAX_PARKED

    def add(
        self, slot: int, conversation: Conversation, keep: Conversation | None, pin: bool
    ) -> list[Command]:
        """Copy a slot's conversation here, if evicting older ones makes room.

        `keep` is evicted last, and only for a conversation that is to be pinned.
        """
        held = self.conversations
        evictable = [at for at, each in held.items() if each not in self.pinned]
        evictable.sort(key=lambda at: held[at] is keep)
        if evictable and held[evictable[-1]] is keep and not pin:
            evictable.pop()
        excess = self.tokens + self._size(conversation) - self.budget_tokens
        evicted: list[int] = []
        while excess > 0 or len(held) - len(evicted) >= MAX_PARKED:
            if not evictable:
                return []
            evicted.append(evictable.pop(0))
            excess -= self._size(held[evicted[-1]])
        frees = [self.remove(at) for at in evicted]
        place = next(self._new_places)
        held[place] = conversation
        if pin:
            self.pinned.add(conversation)
        return [*frees, Copy(slot, place, conversation.computed_tokens)]

    def touch(self, place: int) -> None:
        self.conversations[place] = self.conversations.pop(place)

    def remove(self, place: int) -> Free:
        del self.conversations[place]
        return Free(place)

    def _size(self, *conversations: Conversation) -> int:
        return sum(each.size(self._state_tokens) for each in conversations)


class DiskIndex:
    """Conversations that the stages' disk caches are believed to hold. A load finds out."""

    def __init__(self, stored: Iterable[Stored], budget_tokens: int, state_tokens: int) -> None:
        self.conversations: dict[str, Conversation] = {}  # by name, least recently used first
        self._budget_tokens, self._state_tokens = budget_tokens, state_tokens
        self.dropped: list[str] = []  # the names of those that have yet to be deleted
        for each in stored:
            tokens = array("I", each.tokens)
            length = len(tokens)
            self.conversations[each.name] = Conversation(
                tokens,
                prefill_end=length,
                computed_tokens=length,
                snapshots=each.snapshots,
                salt=each.salt,
                message_ends=each.message_ends or each.snapshots,
                has_ended=True,
            )

    def add(self, conversations: Mapping[int, Conversation]) -> list[Command]:
        """Store these, by their places, instead of their earlier turns."""
        earlier, saves = dict(self.conversations), list[Command]()
        for place, each in conversations.items():
            length = each.computed_tokens
            if not length or each.size(self._state_tokens) > self._budget_tokens:
                continue
            for name, old in earlier.items():
                is_related = old.salt == each.salt
                if is_related and old.is_continued_by(min(length, old.shared_prefix(each))):
                    self.drop(name)
            if len(self.conversations) >= MAX_STORED:
                self.drop(next(iter(self.conversations)))
            name = secrets.token_hex(16)
            self.conversations[name] = replace(each, tokens=each.tokens[:length], has_ended=True)
            saves.append(Save(place, name, length, each.snapshots, each.salt, each.message_ends))
        return saves

    def drop(self, name: str) -> None:
        if self.conversations.pop(name, None):
            self.dropped.append(name)

    def drop_salt(self, salt: str) -> None:
        for name in [name for name, each in self.conversations.items() if each.salt == salt]:
            self.drop(name)

    def take_deletions(self) -> list[Command]:
        """Only while no save or load is in flight, since a host's stages share their files."""
        names, self.dropped = self.dropped[:MAX_COMMANDS], self.dropped[MAX_COMMANDS:]
        return [Forget(name) for name in names]
