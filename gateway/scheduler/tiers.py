"""Track the conversations that are cached outside the slots: in host memory, and on disk."""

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
    """These conversations lie in host memory. Flags, metrics and protos call them "parked"."""

    def __init__(self, first_handle: int, budget_tokens: int, state_tokens: int) -> None:
        """Swapped-out conversations get ids from `first_handle` up, above those of the slots.

        They may total `budget_tokens` of KV cache, where a recurrent state counts as
        `state_tokens`.
        """
        self.conversations: dict[int, Conversation] = {}  # by KV handle, least recently used first
        self.pinned: set[Conversation] = set()  # those of preempted requests, which are not evicted
        self.budget_tokens = budget_tokens
        self._state_tokens = state_tokens
        self._new_handles = itertools.count(first_handle)

    @property
    def tokens(self) -> int:
        """Return the size of the conversations that are swapped out to RAM, in tokens of KV."""
        return self._size(*self.conversations.values())

    def can_pin(self, conversation: Conversation) -> bool:
        """Return whether the conversation fits beside those that may not be evicted."""
        fits = self._size(conversation, *self.pinned) <= self.budget_tokens
        return fits and len(self.pinned) < MAX_PARKED

    def add(
        self, slot: int, conversation: Conversation, keep: Conversation | None, pin: bool
    ) -> list[Command]:
        """Return the commands that copy a slot's conversation to RAM, or [] if it cannot fit.

        Older ones are evicted to make room. With `pin`, this one is never evicted. `keep` is
        evicted last, and only for a conversation that is to be pinned.
        """
        held = self.conversations
        evictable = [handle for handle, each in held.items() if each not in self.pinned]
        evictable.sort(key=lambda handle: held[handle] is keep)
        if evictable and held[evictable[-1]] is keep and not pin:
            evictable.pop()
        excess = self.tokens + self._size(conversation) - self.budget_tokens
        evicted: list[int] = []
        while excess > 0 or len(held) - len(evicted) >= MAX_PARKED:
            if not evictable:
                return []
            evicted.append(evictable.pop(0))
            excess -= self._size(held[evicted[-1]])
        frees = [self.remove(handle) for handle in evicted]
        handle = next(self._new_handles)
        held[handle] = conversation
        if pin:
            self.pinned.add(conversation)
        return [*frees, Copy(slot, handle, conversation.computed_tokens)]

    def touch(self, handle: int) -> None:
        """Mark the swapped-out conversation with this id as the most recently used."""
        self.conversations[handle] = self.conversations.pop(handle)

    def remove(self, handle: int) -> Free:
        """Forget the swapped-out conversation with this id, and return the command to free it."""
        del self.conversations[handle]
        return Free(handle)

    def remove_copies(self, conversation: Conversation) -> list[Free]:
        """Forget a conversation's swapped-out copies, and return the commands that free them."""
        handles = [handle for handle, each in self.conversations.items() if each is conversation]
        return [self.remove(handle) for handle in handles]

    def _size(self, *conversations: Conversation) -> int:
        """Return the conversations' size in tokens of KV, with their recurrent states included."""
        return sum(each.size(self._state_tokens) for each in conversations)


class DiskIndex:
    """The index lists the conversations saved to disk. Only a load shows if one is still there."""

    def __init__(self, stored: Iterable[Stored], budget_tokens: int, state_tokens: int) -> None:
        """Index the conversations that are already `stored` on disk.

        None larger than `budget_tokens` will be saved, where a recurrent state is `state_tokens`.
        """
        self.conversations: dict[str, Conversation] = {}  # by name, least recently used first
        self._budget_tokens = budget_tokens
        self._state_tokens = state_tokens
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
        """Index these conversations, and return the commands that save them to disk.

        Each is given by its KV handle: the id of its slot or swapped-out copy. Its earlier turns
        are dropped, and it is skipped if it is empty or over the budget.
        """
        earlier = dict(self.conversations)
        saves: list[Command] = []
        for handle, each in conversations.items():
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
            saves.append(Save(handle, name, length, each.snapshots, each.salt, each.message_ends))
        return saves

    def drop(self, name: str) -> None:
        """Forget a conversation, and list its files for deletion."""
        if self.conversations.pop(name, None):
            self.dropped.append(name)

    def drop_salt(self, salt: str) -> None:
        """Drop every conversation that has this salt."""
        for name in [name for name, each in self.conversations.items() if each.salt == salt]:
            self.drop(name)

    def take_deletions(self) -> list[Command]:
        """Return the commands that delete dropped conversations, as many as one step holds.

        Send them only while no save or load is in flight, since a host's stages share their files.
        """
        names = self.dropped[:MAX_COMMANDS]
        del self.dropped[:MAX_COMMANDS]
        return [Forget(name) for name in names]
