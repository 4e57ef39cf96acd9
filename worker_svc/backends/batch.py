"""A batch is a step as back ends see it: spans of tokens, and which of them need logits."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evener.models.ops import TokenIds
from evener.pipeline import images
from evener.pipeline.step import Lane, Row, Step
from evener.planning.memory import KV_PADDING, kv_capacity

# A decode step's cache is padded by up to this share, so that a long one seldom needs a new graph.
_DECODE_PADDING_SHARE = 16
# Windows of drafts move faster, and take a graph for each width.
_MIN_WINDOW_PADDING = 1024

History = Callable[[int, int], images.Tokens]  # a slot's tokens, before a position


@dataclass(frozen=True)
class Span:
    """A span is consecutive tokens of one slot. Spans that are equal can run on one graph."""

    slot: int
    offset: int  # of its first token in the batch
    tokens: int
    position: int = field(compare=False)
    kv_start: int  # the position, rounded down: every token of the span sees all before it
    kv_end: int  # the span's end, rounded up
    has_drafts: bool = False  # then recurrent state stays as it is, until `accept`

    def tiles(self, size: int) -> Iterator["Span"]:
        """Cut a prefill's span into spans of at most `size` tokens, which attend one at a time.

        The tiles depend on the span's position, so a graph built from them cannot be reused.
        """
        for start in range(0, self.tokens, size):
            tokens = min(size, self.tokens - start)
            position = self.position + start
            bounds = _padded(position, position + tokens, KV_PADDING)
            yield Span(self.slot, self.offset + start, tokens, position, *bounds)


class Batch:
    def __init__(
        self,
        step: Step,
        extents: Sequence[int],  # of each slot's caches, in tokens; multiples of KV_PADDING
        recent_tokens: Callable[[Row, int], TokenIds],
        all_logits: bool = False,
        *,
        logit_rows: Sequence[int] | None = None,  # in place of the rows' own
        all_drafts: bool = False,  # then even a row of one token leaves recurrent state as it is
        history: History | None = None,  # without it, each token takes one position under M-RoPE
    ) -> None:
        """Make a span of each of the step's rows, and list the tokens that need logits.

        A row is one slot's new tokens. `recent_tokens(row, lookback)` gives its ids as `token_ids`
        returns them, and `history(slot, end)` a slot's tokens before a position. `logit_rows` are
        indices among the batch's tokens. With `all_logits`, every token gets logits.
        """
        self.lane = step.lane
        self.is_decode = step.lane is Lane.DECODE
        self.tokens = step.tokens
        self.embeddings = step.embeddings
        self._history = history
        self._rope_positions: dict[int, NDArray[np.int32]] = {}  # by shift
        self._rows = step.rows
        self._extents = extents
        self._recent_tokens = recent_tokens
        spans = []
        wanted: list[int] = []
        offset = 0
        for row in step.rows:
            count = len(row.tokens)
            has_drafts = self.is_decode and (count > 1 or all_drafts)
            if has_drafts:
                kv_start, kv_end = _window_bounds(row.end)
            else:
                padding = _decode_padding(row.position) if self.is_decode else KV_PADDING
                kv_start, kv_end = _padded(row.position, row.end, padding)
            kv_end = min(kv_end, extents[row.slot])
            spans.append(Span(row.slot, offset, count, row.position, kv_start, kv_end, has_drafts))
            offset += count
            wanted += range(offset - logit_count(row, step.lane, all_logits), offset)
        self.spans = tuple(spans)
        self.logit_rows = np.array(wanted if logit_rows is None else logit_rows, np.int32)

    @cached_property
    def positions(self) -> NDArray[np.int32]:
        return np.concatenate([np.arange(r.position, r.end, dtype=np.int32) for r in self._rows])

    def mrope_positions(self, shift: int = 0) -> NDArray[np.int32]:
        """Return each token's M-RoPE time, line and column, as [3, tokens].

        With a negative `shift`, they are those of the token that many places earlier. Unlike
        `positions`, which are rows of the KV cache, these fall behind at each image.
        """
        if shift not in self._rope_positions:
            by_row = [self._row_mrope_positions(row, shift) for row in self._rows]
            self._rope_positions[shift] = np.concatenate(by_row, axis=1)
        return self._rope_positions[shift]

    def _row_mrope_positions(self, row: Row, shift: int) -> NDArray[np.int32]:
        """Return the M-RoPE time, line and column of one slot's new tokens, as [3, tokens].

        `shift` is 0 or less, and moves the range back. Without images, all three are the position.
        """
        start = row.position + shift
        end = row.end + shift
        positions = np.empty((3, end - start), np.int32)
        positions[:] = np.arange(start, end, dtype=np.int32)
        if self._history and end > 0:
            tokens = self._history(row.slot, end)
            if tokens.max() >= images.FIRST_IMAGE_TOKEN:
                known = images.mrope_positions(tokens, max(0, start))
                positions[:, -known.shape[1] :] = known
        return positions

    @cached_property
    def has_images(self) -> bool:
        """Return whether any token is an image's. In decode none is, so graphs can be reused."""
        return any(images.is_image(row.tokens).any() for row in self._rows)

    @cached_property
    def tokens_seen_ahead(self) -> NDArray[np.intp]:
        """Return how many later tokens each token sees in a sliding window, which is 0 in text."""
        return np.concatenate([images.tokens_seen_ahead(row.tokens) for row in self._rows])

    def token_ids(self, lookback: int) -> TokenIds:
        """Return each token's id and the `lookback` ids before it, as [tokens, 1 + lookback].

        The newest comes first, and -1 stands for a position before the sequence's start.
        """
        return np.concatenate([self._recent_tokens(row, lookback) for row in self._rows])

    def tiles(self, max_tokens: int) -> list["Batch"]:
        """Cut a prefill into as few batches of consecutive tokens as it takes, of like sizes."""
        if self.tokens <= max_tokens:
            return [self]
        size = math.ceil(self.tokens / math.ceil(self.tokens / max_tokens))
        size = min(max_tokens, kv_capacity(size))
        tokens = [token for row in self._rows for token in row.tokens]
        tiles = []
        start = 0
        while start < self.tokens:
            end = images.chunk_end(tokens, start, start + size)
            tiles.append(self._part(start, end))
            start = end
        return tiles

    def decode_after(self, distance: int, extents: Sequence[int]) -> "Batch | None":
        """Return a batch in which the last row's slot decodes alone, `distance` tokens further on.

        The batch is only for recording a graph. `extents` are the tokens that each slot's caches
        hold, and the result is None if the slot's do not reach that far.
        """
        last = self._rows[-1]
        if last.end + distance >= extents[last.slot]:
            return None
        step = Step(0, Lane.DECODE, (Row(last.slot, last.end + distance, [0]),))
        return Batch(step, extents, self._recent_tokens, all_logits=True)

    def _part(self, start: int, end: int) -> "Batch":
        """Return the batch of this one's tokens from `start` up to `end`."""
        rows = []
        for row, span in zip(self._rows, self.spans, strict=True):
            first = max(0, start - span.offset)
            if tokens := row.tokens[first : max(0, end - span.offset)]:
                part = Row(row.slot, row.position + first, tokens)
                if row.embeddings is not None:
                    image_tokens_before = np.count_nonzero(images.is_image(row.tokens[:first]))
                    embeddings = row.embeddings[image_tokens_before:][
                        : np.count_nonzero(images.is_image(tokens))
                    ]
                    part = dataclasses.replace(part, embeddings=embeddings)
                rows.append(part)
        logit_rows = [row - start for row in self.logit_rows.tolist() if start <= row < end]
        step = Step(0, self.lane, tuple(rows))
        return Batch(
            step, self._extents, self._recent_tokens, logit_rows=logit_rows, history=self._history
        )


def logit_count(row: Row, lane: Lane, all_logits: bool = False) -> int:
    """Return how many of a sequence's new tokens get logits, counted from the last.

    If the row samples, all do in decode, to verify any drafts, and one does in a prefill. `lane`
    tells which kind of step this is.
    """
    if all_logits or (row.sampling and lane is Lane.DECODE):
        return len(row.tokens)
    return 1 if row.sampling else 0


def _decode_padding(position: int) -> int:
    """Return the multiple to which decode rounds the KV length that it reads at this position.

    The multiple grows with the context, so that a long one seldom needs a new graph.
    """
    power_of_two = (1 << position.bit_length()) // 2  # the largest that is at most the position
    return max(KV_PADDING, power_of_two // _DECODE_PADDING_SHARE)


def _window_bounds(end: int) -> tuple[int, int]:
    """Return the padded KV range, start and end, for a token and its drafts that end at `end`.

    The start is `KV_PADDING` tokens early, so that drafts across a boundary need no other graph.
    """
    padding = max(_MIN_WINDOW_PADDING, _decode_padding(end - 1))
    kv_start, kv_end = _padded(end - 1, end, padding)
    return max(0, kv_start - KV_PADDING), kv_end


def _padded(start: int, end: int, padding: int) -> tuple[int, int]:
    """Widen a range outwards, to multiples of `padding`."""
    return start - start % padding, end + -end % padding
