"""Cut a format's fixed text into pieces, each of which a model may write or get wrong."""

import functools
import re

PLACEHOLDERS = "NAME", "ARGUMENTS", "ID", "KEY", "VALUE", "IS_STRING"
NAME, ARGUMENTS, ID, KEY, VALUE, IS_STRING = PLACEHOLDERS
DSML = "\uff5cDSML\uff5c"  # a token that stands inside each of DeepSeek's newer tags

Pieces = tuple[str, ...]

_PLACEHOLDER = re.compile(rf"({'|'.join(PLACEHOLDERS)})(?![A-Z_]*\])")  # not the ID of [CALL_ID]
_TAG = rf"</?{DSML} \w+>?|<[^<>\s]+>?|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|```|\w+[.:=]?|\s+|.")


@functools.cache
def pieces(markup: str) -> Pieces:
    """Split markup into its tags, words, marks, runs of space and placeholders.

    A placeholder is a word such as NAME or ARGUMENTS, which stands for a varying part of a call.
    For example, `<function=NAME>` gives `("<function=", "NAME", ">")`.
    """
    return tuple(piece for part in _PLACEHOLDER.split(markup) for piece in _PIECE.findall(part))


def is_tag(piece: str) -> bool:
    """Return whether a piece is a tag, all or part of which a vocabulary may hold as one token."""
    return re.fullmatch(_TAG, piece) is not None


def around_token(tag: str) -> tuple[str, str, str]:
    """Split a tag into the text before its token, the part that may be a token, and the rest.

    The middle part is the whole tag, except in DeepSeek's tags, where it is the DSML token.
    """
    return tag.partition(DSML if DSML in tag else tag) if tag else ("", "", "")


def tags(*markup: str) -> Pieces:
    """Return the distinct tags in some markups, in order."""
    return tuple(dict.fromkeys(piece for each in markup for piece in pieces(each) if is_tag(piece)))


def split_at(markup: str, placeholder: str) -> tuple[Pieces, Pieces]:
    """Return the pieces of markup before a placeholder, and those after it.

    For example, `<function=NAME>` at NAME gives `("<function=",)` and `(">",)`.
    """
    whole = pieces(markup)
    index = whole.index(placeholder)
    return whole[:index], whole[index + 1 :]


def fill(markup: str, **values: str) -> str:
    """Return markup with these values in the place of its placeholders."""
    return "".join(values.get(piece, piece) for piece in pieces(markup))
