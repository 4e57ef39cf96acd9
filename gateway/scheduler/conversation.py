"""The gateway knows a conversation's KV cache by its tokens, and how far others may reuse it.

How much a prompt reuses shows in its usage and its timing. If that were counted token by token, a
client could guess another's text one token at a time. So a shared prefix is rounded down to a
*boundary*, which is the end of a message or of a block, before anything is decided from it.
"""

from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from evener.pipeline.images import grid_start
from evener.pipeline.step import MAX_MESSAGE_ENDS

# The last whole block of a message and its remainder count as one. So boundaries are under two
# blocks apart, and no padding can put one among a message's last tokens.
REUSE_BLOCK_TOKENS = 32
# Templates may render the end of a prompt, which opens the reply, differently on the next turn.
_REPLY_OPENING_TOKENS = 16
# A snapshot that is taken only because a chunk ended there is at least this far from the last.
_SNAPSHOT_SPACING_TOKENS = 2048
# A conversation has at most this many, which leaves snapshots for its checkpoint positions.
MAX_BRANCH_POINTS = 3


@dataclass(eq=False)
class Conversation:
    """A conversation is one request's tokens, which stay on the stages for reuse after it ends."""

    tokens: "array[int]"  # the prompt, then what has been generated
    prefill_end: int  # the prompt's length, with any output that a replay prefills too
    computed_tokens: int = 0  # how many the stages hold, once the steps in flight are done
    # Recurrent state cannot be rewound, so such a model can resume only at a snapshot.
    snapshots: tuple[int, ...] = ()
    branch_points: tuple[int, ...] = ()  # where it was seen to part from another conversation
    salt: str = ""  # it shares nothing with conversations of another salt
    message_ends: tuple[int, ...] = ()  # ascending, with those of its earlier turns
    has_ended: bool = False  # then its reply is a whole message too
    is_reusable: bool = True

    def shared_prefix(self, other: "Conversation") -> int:
        """Return how many of this conversation's computed tokens `other` may reuse.

        That is never all of `other`, whose last token must run to give logits. The count is rounded
        down to the end of a message or a block, so that a client cannot guess another's text token
        by token.
        """
        limit = min(self.computed_tokens, len(other.tokens) - 1)
        if other is self:
            return limit
        count = min(len(self.tokens), len(other.tokens))
        ours = np.frombuffer(self.tokens, np.uint32, count)
        differs = ours != np.frombuffer(other.tokens, np.uint32, count)
        shared = self.boundary(int(differs.argmax()) if differs.any() else count)
        # A stored conversation may end within an image, whose first few tokens prove too little.
        return min(limit, grid_start(other.tokens, shared))

    def boundary(self, position: int) -> int:
        """Round `position` down to the end of a message or of a block, where prefix reuse may stop.

        A block that ends less than a block before a message does is passed over: with blocks of 32
        tokens and a message that ends at 100, position 99 gives 64, and 110 gives 100. A position
        among an image's tokens moves back to the start of their grid.
        """
        ends = self.known_ends
        block_end = position - position % REUSE_BLOCK_TOKENS
        last_end = max((end for end in ends if end <= position), default=0)

        def is_just_before_an_end(block_end: int) -> bool:
            return any(0 < end - block_end < REUSE_BLOCK_TOKENS for end in ends)

        while block_end > last_end and is_just_before_an_end(block_end):
            block_end -= REUSE_BLOCK_TOKENS
        return grid_start(self.tokens, max(block_end, last_end))

    @property
    def known_ends(self) -> tuple[int, ...]:
        """Return the positions at which messages end, with the reply's once that has ended."""
        return (*self.message_ends, self.computed_tokens) if self.has_ended else self.message_ends

    def add_message_ends(self, ends: Iterable[int]) -> None:
        """Record more token positions at which messages end. Only the highest ones are kept."""
        known = {*self.message_ends, *(end for end in ends if end > 0)}
        self.message_ends = tuple(sorted(known))[-MAX_MESSAGE_ENDS:]

    def is_continued_by(self, shared_prefix: int) -> bool:
        """Return whether a prompt that shares this many tokens is this conversation's next turn.

        Such a prompt replaces it. It may differ in the last few tokens of the old prompt, which
        opened the reply, since a template may render those differently on the next turn.
        """
        slack = min(_REPLY_OPENING_TOKENS, self.prefill_end // 4)
        return shared_prefix >= min(self.computed_tokens, self.prefill_end - 1 - slack)

    def resumable(self, shared_prefix: int) -> int:
        """Return how many of `shared_prefix` tokens a recurrent model can reuse.

        Its state cannot be rewound, so it resumes at the conversation's end, or else at a snapshot.
        """
        if shared_prefix == self.computed_tokens:
            return shared_prefix
        return max((each for each in self.snapshots if each <= shared_prefix), default=0)

    def size(self, state_tokens: int) -> int:
        """Return the conversation's memory in tokens of KV cache.

        A recurrent model's state, and each snapshot of it, counts as `state_tokens`.
        """
        return self.computed_tokens + state_tokens * (1 + len(self.snapshots))

    def start_from(self, source: "Conversation", tokens: int) -> None:
        """Record that the stages now hold the first `tokens` of `source` for this conversation."""
        self.computed_tokens = tokens
        self.snapshots = tuple(each for each in source.snapshots if each <= tokens)
        self.branch_points = tuple(each for each in source.branch_points if each <= tokens)

    def clear(self) -> None:
        """Record that the stages hold nothing of this conversation."""
        self.start_from(self, 0)

    def add_branch_point(self, position: int) -> None:
        """Note where this conversation parts from another, to checkpoint recurrent state there.

        With too many, it replaces the last. The earliest stay, as the most conversations share
        them.
        """
        self.branch_points = (*self.branch_points[: MAX_BRANCH_POINTS - 1], position)
        self.add_message_ends([position])  # it was a boundary in the other conversation

    def snapshot_chunk(
        self, end: int, needed: Collection[int], useful: Collection[int], max_snapshots: int
    ) -> None:
        """Choose the snapshots of recurrent state to keep, once a prefill chunk has reached `end`.

        `end` is added to `snapshots` if it is far from the last one, or is among the positions
        `needed` or `useful`, where later prompts are likely to diverge. Beyond `max_snapshots`, one
        is dropped. Needed ones are kept first, and then useful ones. Prompts that diverge elsewhere
        mostly do so near their end, so the rest are thinned to ever wider gaps towards the start.
        """
        gap = end - max(self.snapshots, default=0)
        if end not in needed and end not in useful and gap < _SNAPSHOT_SPACING_TOKENS:
            return
        positions = [0, *self.snapshots, end]

        def worth(index: int) -> tuple[bool, bool, float]:
            position = positions[index]
            if position == end:
                return position in needed, position in useful, np.inf
            gap_without_it = positions[index + 1] - positions[index - 1]
            return position in needed, position in useful, gap_without_it / (end - position)

        if len(self.snapshots) >= max_snapshots:
            del positions[min(range(1, len(positions)), key=worth)]
        self.snapshots = tuple(positions[1:])
