"""Keep the tokens of earlier prompts, so that a turn tokenises only what is new in it.

A prompt is cut into segments at the template's control tokens, which no token can span. So the
segments' tokens, joined, are exactly those of the whole prompt. An image is a segment of its own.
"""

import itertools
import sys
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evener.pipeline.images import PromptImage
from gateway.text.control_tokens import ControlTokenGuard
from gateway.text.images import IMAGE_MARK
from gateway.text.prefix_cache import Found, PrefixCache, count_leading
from gateway.text.tokenizer import refuse_far_too_long

MAX_CACHE_BYTES = 2**27  # some twelve million tokens, with their text
MIN_SEGMENT_CHARACTERS = 2048
_ENTRY_BYTES = 1024  # an upper bound on a segment's Python objects, with a few offsets
_RECUT_SEGMENTS = 2  # new text may complete a control token that begins in one of the last


class _Segment(NamedTuple):
    text: str
    tokens: "array[int]"
    positions: dict[int, int]  # how many tokens lie before each of some offsets in the text

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + sys.getsizeof(self.text) + self.tokens.itemsize * len(self.tokens)


class TokenCache:
    def __init__(
        self,
        guard: ControlTokenGuard,
        max_bytes: int = MAX_CACHE_BYTES,
        min_segment_characters: int = MIN_SEGMENT_CHARACTERS,
    ) -> None:
        """Prompts are cut at control tokens that are at least `min_segment_characters` apart."""
        self._guard = guard
        self._min_segment_characters = min_segment_characters
        self._prompts = PrefixCache[_Segment](max_bytes)

    def encode(
        self,
        rendered: str,
        offsets: Sequence[int],
        context: int,
        salt: str | None,
        images: Mapping[str, PromptImage] | None = None,
    ) -> tuple["array[int]", set[int]]:
        """Return a prompt's tokens, and how many lie wholly before each of the character `offsets`.

        Raise if it is far longer than `context` tokens. Tokens are reused among prompts with the
        same `salt`, unless that is None. `images` maps the marks in the text to their images.
        """

        def count_shared(kept: Sequence[_Segment]) -> int:
            return count_leading((segment.text for segment in kept), rendered)

        found = Found[_Segment]() if salt is None else self._prompts.find(salt, count_shared)
        segments: list[_Segment] = []
        tokens = array("I")
        positions = {0} if 0 in offsets else set()
        start = 0
        known = dict(zip(_spans(found.parts), found.parts, strict=True))
        for end in self._ends(rendered, [end for _, end in known]):
            inside = [offset - start for offset in offsets if start < offset < end]
            segment = known.get((start, end))
            # A kept segment knows the positions only of the offsets that it was made with.
            if segment is None or not segment.positions.keys() >= set(inside):
                text = rendered[start:end]
                if images and text in images:
                    image_tokens = array("I", images[text].tokens)
                    segment = _Segment(text, image_tokens, dict.fromkeys(inside, 0))
                else:
                    segment = self._tokenise(text, inside, context, len(tokens))
            for offset in inside:
                positions.add(len(tokens) + segment.positions[offset])
            segments.append(segment)
            tokens += segment.tokens
            if end in offsets:
                positions.add(len(tokens))
            start = end
        if salt is not None:
            self._prompts.keep(salt, segments, sum(each.nbytes for each in segments), found)
        return tokens, positions

    def _ends(self, rendered: str, known_ends: Sequence[int]) -> list[int]:
        """Return the offsets at which to cut a prompt into segments that are tokenised apart.

        `known_ends` are those of its cached first segments. All but the last few of them stand, and
        only the text after those is searched.
        """
        settled = known_ends[:-_RECUT_SEGMENTS]
        start = settled[-1] if settled else 0
        rest = rendered[start:]
        ends = set(self._guard.segment_ends(rest, self._min_segment_characters))
        ends.update(edge for mark in IMAGE_MARK.finditer(rest) for edge in mark.span() if edge)
        return [*settled, *(start + end for end in sorted(ends))]

    def _tokenise(
        self, text: str, offsets: Sequence[int], context: int, tokens_before: int
    ) -> _Segment:
        """Tokenise a segment of a prompt, and count its tokens before each of the `offsets`.

        Raise if, after the prompt's `tokens_before`, it goes far beyond `context` tokens.
        """
        guard = self._guard
        refuse_far_too_long(guard.tokenizer, guard.reveal(text), context, tokens_before)
        if not offsets:  # tracking offsets makes the tokenizer slower
            return _Segment(text, array("I", guard.encode(text)), {})
        tokens, positions = guard.encode_with_positions(text, offsets)
        return _Segment(text, array("I", tokens), dict(zip(offsets, positions, strict=True)))


def _spans(segments: Sequence[_Segment]) -> "itertools.pairwise[tuple[int, int]]":
    """Return where each segment starts and ends in the text that they add up to."""
    return itertools.pairwise(itertools.accumulate((len(s.text) for s in segments), initial=0))
