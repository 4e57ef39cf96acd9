"""An image becomes a run of token ids, so that every cache knows it by its content.

Each embedding of an image takes one *image token*: an id far beyond any vocabulary, whose low bits
come from the image's digest. Its high bits say where in the image it is, so that positions and
attention follow from a conversation's tokens alone, wherever those are copied or stored.
"""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

FIRST_IMAGE_TOKEN = 1 << 31
# Under M-RoPE, a grid takes as many positions as its longer side. Its other tokens have this bit.
_TAKES_NO_POSITION = 1 << 30
_STARTS_GRID = 1 << 29
_STARTS_LINE = 1 << 28
_IS_BIDIRECTIONAL = 1 << 27
_DIGEST_MASK = _IS_BIDIRECTIONAL - 1

MAX_IMAGE_BYTES = 20 * 2**20  # of a file
MAX_IMAGE_PIXELS = 2**25  # which an 8K screen is within
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # by Pillow's names

Tokens = NDArray[np.uint32]
Embeddings = NDArray[np.float32]  # [image tokens, hidden]


@dataclass(frozen=True)
class ImagePart:
    """A part is some text that frames an image, and then a grid of embeddings, if any."""

    text: str = ""
    lines: int = 0
    columns: int = 0
    # If so, layers with a sliding window let each of the grid's tokens attend to its later ones.
    is_bidirectional: bool = False


@dataclass(frozen=True)
class ImageLayout:
    digest: bytes  # of the pixels, and of all in the encoder that decides their embeddings
    parts: tuple[ImagePart, ...]


@dataclass(frozen=True)
class PromptImage:
    """An image in a prompt is its file, and the tokens that stand for it and frame it."""

    digest: bytes  # its layout's
    data: bytes = field(repr=False, compare=False)
    tokens: Sequence[int] = field(repr=False, compare=False)
    salt: bytes = b""  # a digest; images of different salts share nothing

    @property
    def key(self) -> bytes:
        """Return the image's cache key. Copies of an image share it only if their salts match."""
        return self.salt + self.digest

    @cached_property
    def embedding_count(self) -> int:
        return int(np.count_nonzero(is_image(self.tokens)))


def image_tokens(
    parts: Iterable[ImagePart], digest: bytes, encode: Callable[[str], Sequence[int]]
) -> Sequence[int]:
    """Return the token ids that stand for an image in a prompt.

    Each part gives its framing text, which `encode` tokenises, and then one placeholder id for each
    of its embeddings. Those ids are derived from `digest`, the hash of the image.
    """
    tokens = array("I")  # kept conversations hold them, and a list would take ten times as much
    for index, part in enumerate(parts):
        tokens.extend(encode(part.text) if part.text else ())
        if part.lines:
            tokens.frombytes(_grid_tokens(part, digest + index.to_bytes(4)).tobytes())
    return tokens


def _grid_tokens(part: ImagePart, seed: bytes) -> Tokens:
    """Return one placeholder token id for each embedding of a grid, line by line.

    An id's low bits are a hash of `seed`. Its high bits are flags for its place in the grid.
    """
    noise = hashlib.shake_256(seed).digest(4 * part.lines * part.columns)
    grid: Tokens = np.frombuffer(noise, "<u4").reshape(part.lines, part.columns) & _DIGEST_MASK
    grid |= FIRST_IMAGE_TOKEN | (_IS_BIDIRECTIONAL if part.is_bidirectional else 0)
    grid[0, 0] |= _STARTS_GRID
    grid[:, 0] |= _STARTS_LINE
    # The first line takes positions, and so do the starts of the lines beyond its length.
    grid[1:, 1:] |= _TAKES_NO_POSITION
    grid[1 : part.columns, 0] |= _TAKES_NO_POSITION
    return grid.ravel()


def is_image(tokens: ArrayLike) -> NDArray[np.bool_]:
    return np.asarray(tokens, np.int64) >= FIRST_IMAGE_TOKEN


def without_images(tokens: Iterable[int]) -> list[int]:
    return [token for token in tokens if token < FIRST_IMAGE_TOKEN]


def _are_inside_grid(tokens: ArrayLike) -> NDArray[np.bool_]:
    """Return whether each token continues the same image grid as the token before it."""
    marks = np.asarray(tokens, np.int64) & (FIRST_IMAGE_TOKEN | _STARTS_GRID)
    return np.asarray(marks == FIRST_IMAGE_TOKEN)


def grid_start(tokens: Sequence[int], position: int) -> int:
    """Return `position`, or if it is inside an image's grid of tokens, where that grid starts."""
    while 0 < position < len(tokens) and _continues_grid(tokens[position]):
        position -= 1
    return position


def chunk_end(tokens: Sequence[int], start: int, end: int) -> int:
    """Adjust `end` so that the chunk `tokens[start:end]` cuts no bidirectional image in two.

    Such an image's grid of tokens attends to all of itself. The chunk ends before the grid, or
    after it if that would leave the chunk empty.
    """
    if end >= len(tokens) or not tokens[end] & _IS_BIDIRECTIONAL:
        return end
    if (before := grid_start(tokens, end)) > start:
        return before
    while end < len(tokens) and _continues_grid(tokens[end]):
        end += 1
    return end


def tokens_seen_ahead(tokens: ArrayLike) -> NDArray[np.intp]:
    """Return, for each token, how many later tokens it may attend to.

    That is 0, except in an image with bidirectional attention: there it is all the rest of its
    grid.
    """
    ids = np.asarray(tokens, np.int64)
    is_joined = _are_inside_grid(ids) & (ids & _IS_BIDIRECTIONAL > 0)  # to the token before
    index = np.arange(len(ids))
    run_ends = np.flatnonzero(np.append(~is_joined[1:], True))
    return run_ends[run_ends.searchsorted(index)] - index


def _continues_grid(token: int) -> bool:
    """Return whether a token id stands for an image's embedding, other than a grid's first."""
    return token & (FIRST_IMAGE_TOKEN | _STARTS_GRID) == FIRST_IMAGE_TOKEN


def mrope_positions(tokens: Tokens, start: int) -> NDArray[np.int32]:
    """Return M-RoPE's time, line and column for each of `tokens[start:]`, as [3, tokens].

    All three are the same for text. An image's grid is at one time, and its lines and columns count
    up from that time. Flags in the image tokens' ids give the grid's layout.
    """
    first = grid_start(tokens.data, start)
    tail = tokens[first:]
    # Some image tokens are flagged to take no position, so that a grid spans only its longer side.
    skipped = np.count_nonzero(tokens[:first] >= FIRST_IMAGE_TOKEN | _TAKES_NO_POSITION)
    takes_position = tail < FIRST_IMAGE_TOKEN | _TAKES_NO_POSITION
    time = first - skipped + np.cumsum(takes_position) - takes_position

    index = np.arange(len(tail))
    is_inside = _are_inside_grid(tail)
    starts_line = ~is_inside | (tail & _STARTS_LINE > 0)
    grid_origin = np.maximum.accumulate(np.where(is_inside, 0, index))
    lines_begun = np.cumsum(starts_line)
    line: NDArray[np.intp] = lines_begun - lines_begun[grid_origin]
    column = index - np.maximum.accumulate(np.where(starts_line, index, 0))
    positions = time[grid_origin] + np.stack([np.zeros_like(line), line, column])
    return np.asarray(positions[:, start - first :], np.int32)
