"""The prefill-piece rule: how much of a prompt to prefill before looking at other work again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from evener.errors import InputError

SplitPiece = int | Literal["auto"]


@dataclass(frozen=True)
class Boundary:
    """The state between two prefill pieces, where the next one's size is decided."""

    request_id: str
    prefill_tokens_left: int
    decoding: bool  # whether any slot is
    chunk: int
    stages: int


PieceRule = Callable[[SplitPiece, Boundary], int]


def piece_tokens(split_piece: SplitPiece, at: Boundary) -> int:
    """Tokens in the next piece. Under `auto` boundaries cost nothing, so each chunk ends in one."""
    if split_piece == "auto" or at.decoding or at.stages == 1:
        chunks = 1
    elif split_piece == 0:
        return at.prefill_tokens_left
    else:
        chunks = max(1, split_piece // at.chunk)
    return min(chunks * at.chunk, at.prefill_tokens_left)


def parse_split_piece(text: str) -> SplitPiece:
    if text == "auto":
        return "auto"
    if not text.isdecimal():
        raise InputError(f"--split-piece is '{text}'. Write auto, a number of tokens, or 0.")
    return int(text)
