"""Keeps the tokens of earlier prompts, so that a turn tokenises only what is new in it.

A prompt is cut into segments at the template's control tokens, which no token can span. So the
segments' tokens, joined, are exactly those of the whole prompt. An image is a segment of its own.

A hit shows in the time that a request takes. So, as in the KV cache, a segment is found only by a
prompt with the same cache salt and the same text up to that segment's end.
"""

import bisect
import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evener.pipeline.images import PromptImage
from gateway.text.images import IMAGE_MARK
from gateway.text.tokenizer import ControlTokenGuard, refuse_far_too_long

MAX_CACHE_BYTES = 2**26  # some twelve million tokens
MIN_SEGMENT_CHARACTERS = 2048
_ENTRY_BYTES = 768  # an upper bound on an entry's key and Python objects, with a few offsets

# The digest of the salt and the prompt up to the segment's end, and the offsets inside it.
_Key = tuple[bytes, tuple[int, ...]]


class _Segment(NamedTuple):
    tokens: "array[int]"
    positions: list[int]  # for each offset in its key

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + self.tokens.itemsize * len(self.tokens)


class TokenCache:
    """The cache drops its least recently used segments when full. Any thread may call it."""

    def __init__(
        self,
        guard: ControlTokenGuard,
        max_bytes: int = MAX_CACHE_BYTES,
        min_segment_characters: int = MIN_SEGMENT_CHARACTERS,
    ) -> None:
        self._guard = guard
        self._max_bytes = max_bytes
        self._min_segment_characters = min_segment_characters
        self._lock = threading.Lock()
        self._segments = OrderedDict[_Key, _Segment]()
        self._nbytes = 0

    def encode(
        self,
        rendered: str,
        offsets: Sequence[int],
        context: int,
        salt: str | None,
        images: Mapping[str, PromptImage] | None = None,
    ) -> tuple[list[int], set[int]]:
        """Return a prompt's tokens, and how many of them lie wholly before each of the offsets.

        With a salt of None, nothing is reused and nothing is kept. `images` are by their marks.
        """
        offsets = sorted(offsets)
        prefix = hashlib.sha256(hashlib.sha256(_bytes(salt or "")).digest())
        tokens = array("I")
        positions = {0} if 0 in offsets else set()
        start = 0
        ends = set(self._guard.segment_ends(rendered, self._min_segment_characters))
        marks = IMAGE_MARK.finditer(rendered) if images else ()
        for end in sorted(ends.union(*(mark.span() for mark in marks))):
            text = rendered[start:end]
            inside = offsets[bisect.bisect_right(offsets, start) : bisect.bisect_left(offsets, end)]
            inside = [offset - start for offset in inside]
            prefix.update(_bytes(text))
            key = prefix.digest(), tuple(inside)
            segment = None if salt is None else self._get(key)
            if images and (image := images.get(text)):
                segment = _Segment(array("I", image.tokens), [0] * len(inside))
            elif segment is None:
                segment = self._tokenise(text, inside, context, len(tokens))
                if salt is not None:
                    self._put(key, segment)
            positions.update(len(tokens) + position for position in segment.positions)
            tokens += segment.tokens
            if end in offsets:
                positions.add(len(tokens))
            start = end
        return tokens.tolist(), positions

    def _tokenise(
        self, text: str, offsets: Sequence[int], context: int, tokens_before: int
    ) -> _Segment:
        guard = self._guard
        refuse_far_too_long(guard.tokenizer, guard.reveal(text), context, tokens_before)
        if not offsets:  # tracking offsets makes the tokenizer slower
            return _Segment(array("I", guard.encode(text)), [])
        tokens, positions = guard.encode_with_positions(text, offsets)
        return _Segment(array("I", tokens), positions)

    def _get(self, key: _Key) -> _Segment | None:
        with self._lock:
            if key in self._segments:
                self._segments.move_to_end(key)
            return self._segments.get(key)

    def _put(self, key: _Key, segment: _Segment) -> None:
        with self._lock:
            if key in self._segments:  # another thread has tokenised it meanwhile
                return
            self._segments[key] = segment
            self._nbytes += segment.nbytes
            while self._nbytes > self._max_bytes:
                _, oldest = self._segments.popitem(last=False)
                self._nbytes -= oldest.nbytes


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # the tokenizer refuses such text, in its own words
