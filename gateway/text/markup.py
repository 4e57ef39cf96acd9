"""Cuts a format's fixed text into pieces, each of which a model may write or get wrong."""

import functools
import re

NAME, ARGUMENTS, ID, KEY, VALUE = PLACEHOLDERS = "NAME", "ARGUMENTS", "ID", "KEY", "VALUE"

Pieces = tuple[str, ...]

_PLACEHOLDER = re.compile(rf"({'|'.join(PLACEHOLDERS)})(?![A-Z_]*\])")  # not the ID of [CALL_ID]
_TAG = r"<[^<>\s]+>?|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|```|\w+[.:=]?|\s+|.")


@functools.cache
def pieces(markup: str) -> Pieces:
    """Tags, words, marks, runs of space and placeholders, which add up to `markup`."""
    return tuple(piece for part in _PLACEHOLDER.split(markup) for piece in _PIECE.findall(part))


def is_tag(piece: str) -> bool:
    """If so, a vocabulary may hold it as one token."""
    return re.fullmatch(_TAG, piece) is not None


def tags(*markup: str) -> Pieces:
    return tuple(dict.fromkeys(piece for each in markup for piece in pieces(each) if is_tag(piece)))


def split_at(markup: str, placeholder: str) -> tuple[Pieces, Pieces]:
    whole = pieces(markup)
    at = whole.index(placeholder)
    return whole[:at], whole[at + 1 :]


def fill(markup: str, **values: str) -> str:
    return "".join(values.get(piece, piece) for piece in pieces(markup))
