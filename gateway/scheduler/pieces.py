"""Decide how much of a prompt to prefill, as one piece, before looking at other work again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from evener.errors import InputError
from evener.planning.memory import MAX_OVERTAKING_TOKENS, TILE_TOKENS

SplitPiece = int | Literal["auto"]

_CHUNK_STEP_TOKENS = 256  # evened chunks are multiples of this, which suits the kernels' blocks


@dataclass(frozen=True)
class Boundary:
    """A boundary is the state between two prefill pieces, where the next one's size is decided."""

    request_id: str
    prefill_tokens_left: int
    decoding: bool  # whether any slot is decoding
    chunk: int
    stages: int


PieceRule = Callable[[SplitPiece, Boundary], int]


def piece_tokens(split_piece: SplitPiece, boundary: Boundary) -> int:
    """Return how many prompt tokens to prefill, as one piece, before other work is considered.

    `split_piece` is the flag: "auto", a number of tokens, or 0 for the whole prompt. Under "auto"
    other work overtakes a prefill, so a piece is one chunk. Otherwise all other work waits for the
    piece, which is therefore one short chunk while any request decodes, or on a single stage.
    """
    if split_piece == "auto":
        tokens = _even_chunk_tokens(boundary.prefill_tokens_left, boundary.chunk)
    elif boundary.decoding:
        tokens = min(boundary.chunk, TILE_TOKENS)
    elif boundary.stages == 1:
        tokens = short_chunk_tokens(boundary.chunk)
    elif split_piece == 0:
        tokens = boundary.prefill_tokens_left
    else:
        tokens = max(
            split_piece // boundary.chunk * boundary.chunk, short_chunk_tokens(boundary.chunk)
        )
    return min(tokens, boundary.prefill_tokens_left)


def short_chunk_tokens(chunk: int) -> int:
    """Return the size of the largest chunk that may overtake a prefill, or hold up a request."""
    return min(chunk, MAX_OVERTAKING_TOKENS)


def _even_chunk_tokens(tokens_left: int, chunk: int) -> int:
    """Return the size that cuts the rest of a prompt evenly, into as few chunks as can be.

    Each further chunk would stream the uncached experts again. And balanced stages take as long to
    fill as the largest chunk, wherever in the prompt that comes, so no ramp beats equal chunks.
    """
    mean_tokens = tokens_left / math.ceil(tokens_left / chunk)
    return min(chunk, math.ceil(mean_tokens / _CHUNK_STEP_TOKENS) * _CHUNK_STEP_TOKENS)


def parse_split_piece(text: str) -> SplitPiece:
    if text == "auto":
        return "auto"
    if not text.isdecimal():
        raise InputError(f"--split-piece is '{text}'. Write auto, a number of tokens, or 0.")
    return int(text)
