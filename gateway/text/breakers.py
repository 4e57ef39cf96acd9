"""Find the tokens that spell DRY's sequence breakers, since workers know no text."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from evener.errors import InputError
from evener.pipeline.step import MAX_BREAKER_TAIL, Breaker

DEFAULT_BREAKERS = ("\n", ":", '"', "*")
MAX_BREAKERS = 64
MAX_BREAKER_BYTES = 40


def check_breakers(texts: Sequence[str]) -> None:
    """Raise if a request has too many of the DRY sampler's sequence breakers, or a long one."""
    if len(texts) > MAX_BREAKERS or any(len(_utf8(text)) > MAX_BREAKER_BYTES for text in texts):
        raise InputError(
            f"dry_sequence_breakers takes at most {MAX_BREAKERS} strings of {MAX_BREAKER_BYTES} "
            "bytes."
        )


class BreakerFinder:
    """A finder searches a vocabulary, which it holds as the bytes of all its tokens end to end."""

    def __init__(self, pieces: Sequence[bytes], encode: Callable[[str], list[int]]) -> None:
        """`pieces` holds the bytes of each token, by id. `encode` tokenises a text."""
        self._bytes = np.frombuffer(b"".join(pieces), np.uint8)
        self._ends = np.cumsum([len(piece) for piece in pieces])
        self._encode = encode
        self.find = functools.lru_cache(maxsize=16)(self._find)

    def _find(self, texts: tuple[str, ...]) -> tuple[Breaker, ...]:
        """Return the ways in which tokens can spell `texts`, the DRY sampler's sequence breakers.

        A `Breaker` holds the tokens in which a text starts (its heads), and the tokens that must
        follow to complete the text (its tail). The tail is empty if the head holds the whole text.
        """
        heads = defaultdict[tuple[int, ...], list[NDArray[np.intp]]](list)  # by tail
        for text in filter(None, map(_utf8, texts)):
            starts = np.flatnonzero(self._bytes == text[0])
            tokens = self._ends.searchsorted(starts, "right")
            for matched in range(1, len(text)):
                ends_here = starts + matched == self._ends[tokens]
                if ends_here.any() and not _is_continuation(text[matched]):
                    tail = self._encode(text[matched:].decode())[:MAX_BREAKER_TAIL]
                    heads[tuple(tail)].append(tokens[ends_here])
                following = self._bytes.take(starts + matched, mode="clip")
                goes_on = ~ends_here & (following == text[matched])
                starts = starts[goes_on]
                tokens = tokens[goes_on]
            heads[()].append(tokens)
        return tuple(
            Breaker(np.unique(np.concatenate(found)).astype(np.uint32).tobytes(), tail)
            for tail, found in heads.items()
        )


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _is_continuation(byte: int) -> bool:
    """Return whether the byte is in the middle of a character, where no text can start."""
    return byte & 0xC0 == 0x80
