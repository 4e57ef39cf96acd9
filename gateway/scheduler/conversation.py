"""A conversation's KV cache as the gateway knows it: its tokens, and where it can resume."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from evener.pipeline.step import MAX_SNAPSHOTS

# Templates may render the end of a prompt, which opens the reply, differently on the next turn.
_REPLY_OPENING_TOKENS = 16
# The least gap before a snapshot that is taken only because a chunk ended there.
_SNAPSHOT_SPACING_TOKENS = 2048
MAX_FORKS = 3  # of one conversation, which leaves snapshots for its request's landmarks


@dataclass(eq=False)
class Conversation:
    """It stays on the stages for reuse after its request has ended."""

    tokens: "array[int]"  # the prompt, then what has been generated
    prefill_end: int  # the prompt's length, with any output that a replay prefills too
    computed_tokens: int = 0  # how many the stages hold, once the steps in flight are done
    # Recurrent state cannot be rewound, so such a model can resume only at a snapshot.
    snapshots: tuple[int, ...] = ()
    forks: tuple[int, ...] = ()  # where it was seen to part from another conversation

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

    def resumable(self, common_prefix: int) -> int:
        """How much of that a recurrent model can reuse."""
        if common_prefix == self.computed_tokens:
            return common_prefix
        return max((at for at in self.snapshots if at <= common_prefix), default=0)

    def size(self, state_tokens: int) -> int:
        """In tokens of KV cache, if a recurrent state is as large as `state_tokens` of them."""
        return self.computed_tokens + state_tokens * (1 + len(self.snapshots))

    def start_from(self, source: "Conversation", tokens: int) -> None:
        self.computed_tokens = tokens
        self.snapshots = tuple(at for at in source.snapshots if at <= tokens)
        self.forks = tuple(at for at in source.forks if at <= tokens)

    def add_fork(self, position: int) -> None:
        """The earliest forks stay, since the most conversations share them."""
        self.forks = (*self.forks[: MAX_FORKS - 1], position)

    def snapshot_chunk(self, end: int, landmarks: Collection[int]) -> None:
        """Choose the snapshots to keep, once a chunk has reached `end`.

        Prompts mostly diverge at a landmark, and else near their end, so the other snapshots are
        thinned to ever wider gaps.
        """
        gap = end - max(self.snapshots, default=0)
        if end not in landmarks and gap < _SNAPSHOT_SPACING_TOKENS:
            return
        positions = [0, *self.snapshots, end]

        def worth(index: int) -> tuple[bool, float]:
            gap = positions[index + 1] - positions[index - 1]
            return positions[index] in landmarks, gap / (end - positions[index])

        if len(self.snapshots) >= MAX_SNAPSHOTS:
            del positions[min(range(1, len(positions) - 1), key=worth)]
        self.snapshots = tuple(positions[1:])
