"""Match a format's markup, although any piece of it may be missing, doubled or misspelt."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from gateway.text.markup import ID, IS_STRING, KEY, NAME, Pieces
from gateway.text.scanner import Parsing, Scanner

BLANK_LINE = "\n\n"  # where a tag on a line of its own may have been lost

_MIN_MISSPELT_LENGTH = 4  # one edit turns a shorter piece into too much else
_RUNS = {NAME: re.compile(r'[^\s"\\<>]{0,256}'), KEY: re.compile(r'[^\n"<>]{0,256}')}
_AFTER_WORD = re.compile(r"[^\w.-]|\Z")
_WORD = re.compile(r"\w{0,64}")
_BRACKETS = re.compile(">*")
_CLOSING_NAME = re.compile(r"[^\s<>]{0,64}")


@dataclass
class Match:
    """A match says what was found in reading some markup."""

    word: str = ""  # the NAME or the KEY
    found: int = 0  # how many pieces were there
    repairs: int = 0
    is_closed: bool = False  # whether the last piece was there
    is_string: bool = False  # whether the markup says that its value is a string


class TagReader:
    def __init__(self, scanner: Scanner, tags: Pieces) -> None:
        """`tags` are all of the format's, so that none is taken for another's misspelling."""
        self._scanner = scanner
        self._tags = tags

    def read(self, markup: Pieces, words: Collection[str] = ()) -> Parsing[Match]:
        """Read as much of a format's markup as comes next, and return what was found and repaired.

        With the markup `("<function=", NAME, ">")`, the text `<functon=f>` gives a match with the
        `word` "f", 2 pieces `found`, and 1 in `repairs`, which counts missing, doubled and misspelt
        pieces. `words` are the tool names or parameter keys to expect at NAME or KEY.
        """
        scanner = self._scanner
        match = Match()
        for piece, following in zip(markup, (*markup[1:], ""), strict=False):
            if piece.isspace():
                yield from scanner.take(piece)
            elif piece == ID:
                yield from scanner.span(_WORD)
            elif piece == IS_STRING:
                flag = yield from scanner.take("true", "false")
                match.is_string = flag == "true"
                match.repairs += not flag
            elif piece in _RUNS:
                if match.found or piece == KEY:  # prose may well begin with a tool's name
                    match.word = yield from self._word(_RUNS[piece], words, following)
                if not match.word:
                    break
            else:
                repairs = yield from self._piece(piece, is_last=not following)
                match.is_closed = repairs is not None
                match.found += match.is_closed
                match.repairs += 1 if repairs is None else repairs
        return match

    def skip(self, piece: str) -> Parsing[bool]:
        """Skip a tag or other piece of markup if it comes next, and return whether it did.

        It must be rightly spelt, and have no blank line before it.
        """
        scanner = self._scanner
        start = scanner.position
        is_near = BLANK_LINE not in (yield from scanner.span())
        if not (is_there := is_near and bool((yield from scanner.take(piece)))):
            scanner.position = start
        return is_there

    def skip_any(self, markup: Pieces) -> Parsing[bool]:
        """Skip any piece of `markup`, even misspelt, or a closing tag that the format lacks.

        Return whether anything was skipped.
        """
        for piece in markup:
            if (yield from self.read((piece,))).found:
                return True
        scanner = self._scanner
        start = scanner.position
        yield from scanner.span()
        if not (yield from scanner.sees(*self._tags)) and (yield from scanner.take("</")):
            yield from scanner.span(_CLOSING_NAME)
            if (yield from scanner.take(">")):
                return True
        scanner.position = start
        return False

    def _piece(self, piece: str, is_last: bool) -> Parsing[int | None]:
        """Read a tag, word or mark. Return how many repairs it needed, or None if it is missing.

        `is_last` is whether it ends its markup. If so, a doubled `>` is left for the value after
        it.
        """
        scanner = self._scanner
        start = scanner.position
        if piece == ">":  # it follows at once, and a second may be the start of a value
            if not (yield from scanner.take(piece)):
                return None
            return 0 if is_last else len((yield from scanner.span(_BRACKETS)))
        yield from scanner.span()
        if (yield from scanner.take(piece)):
            return (yield from self._repeats(piece))
        if (yield from self._misspelling(piece)):
            return 1
        scanner.position = start
        return None

    def _repeats(self, piece: str) -> Parsing[int]:
        """Skip any repeats of the tag or mark just read, and return how many there were."""
        count = 0
        skip = self.skip if len(piece) > 1 else self._scanner.take
        # A tool's name may begin like a word of the markup.
        while not piece[0].isalpha() and (yield from skip(piece)):
            count += 1
        return count

    def _misspelling(self, piece: str) -> Parsing[bool]:
        """Read a tag or word of the markup that has one typo, and return whether it was there.

        A character may be dropped or swapped, or one after the first may be added or changed. After
        False, the caller must restore the position.
        """
        scanner = self._scanner
        if piece == '"':
            return bool((yield from scanner.take("'")))
        if len(piece) < _MIN_MISSPELT_LENGTH or (yield from scanner.sees(*self._tags)):
            return False
        rest = piece
        while (yield from scanner.take(rest[0])):
            rest = rest[1:]
        if len(rest) > 1 and (yield from scanner.take(rest[1] + rest[0] + rest[2:], rest[1:])):
            return True
        if (yield from scanner.sees(*self._tags)):
            return len(rest) == 1
        start = scanner.position
        yield from scanner.span(_WORD) if rest == ">" else scanner.char()  # `</function_call>`
        if rest != piece and (yield from scanner.take(rest, rest[1:] or rest)):
            return True
        scanner.position = start
        return len(rest) == 1

    def _word(self, run: re.Pattern[str], words: Collection[str], following: str) -> Parsing[str]:
        """Read and return a tool's name or a parameter's key, whose characters `run` matches.

        It ends at `following`, the markup's next piece. If that is missing, read the longest of the
        expected `words` that is there, or else one word.
        """
        scanner = self._scanner
        yield from scanner.span()
        start = scanner.position
        text = yield from scanner.span(run)
        if not (following.strip() and (yield from scanner.sees(following))):
            starts = [text[: found.start()] for found in _AFTER_WORD.finditer(text)]
            text = next((each for each in reversed(starts) if each in words), starts[0])
            scanner.position = start + len(text)
        return text.strip()
