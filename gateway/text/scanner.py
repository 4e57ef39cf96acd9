"""Scan text that is still arriving, so that where it was cut cannot change how it parses."""

import contextlib
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]  # yields whenever it needs more text

_SPACE = re.compile(r"\s*")


class Scanner:
    """A scanner reads a growing text. Each read waits until no more text could alter its result.

    The scanner keeps all of the text, so a parser backtracks by setting `position`.
    """

    def __init__(self, text: str = "", ended: bool = False) -> None:
        """`text` is what has arrived so far, and `ended` is whether no more will come."""
        self.text = text
        self.ended = ended
        self.position = 0

    def peek(self) -> Parsing[str]:
        """Return the next character without reading it, or "" at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self._ahead(1)

    def char(self) -> Parsing[str]:
        """Read the next character, or "" at the end."""
        return self._advance(len((yield from self.peek())))

    def sees(self, *literals: str) -> Parsing[str]:
        """Return the first of the literals that comes next, or else "", without reading it."""
        for literal in literals:
            while not self.text.startswith(literal, self.position):
                if self.ended or not literal.startswith(self._ahead(len(literal))):
                    break
                yield
            else:
                return literal
        return ""

    def take(self, *literals: str) -> Parsing[str]:
        """Read the first of the literals that comes next, or "" if none does."""
        return self._advance(len((yield from self.sees(*literals))))

    def span(self, run: re.Pattern[str] = _SPACE) -> Parsing[str]:
        """Read the longest run of characters that `run` matches, by default white space.

        Return the run, which may be empty. Wait while more text could lengthen it.
        """
        while True:
            end = found.end() if (found := run.match(self.text, self.position)) else self.position
            if end < len(self.text) or self.ended:
                return self._advance(end - self.position)
            yield

    def until(self, literals: Sequence[str], emit: Callable[[str], object]) -> Parsing[str]:
        """Read up to the first of `literals` to be complete, and pass the text read to `emit`.

        Return that literal without reading it, or "" if the text ends first. The generator yields
        whenever it needs more text.
        """
        while True:
            text = self.text
            found = [
                (i + len(each), i)
                for each in literals
                if (i := text.find(each, self.position)) >= 0
            ]
            if found:
                end, start = min(found)
            else:
                end = start = len(text) if self.ended else self._start_of_partial(literals)
            if start > self.position:
                emit(self._advance(start - self.position))
            if found or self.ended:
                return text[start:end]
            yield

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Restore the position on exit, so that whatever the block reads is left unread."""
        start = self.position
        try:
            yield
        finally:
            self.position = start

    def _ahead(self, length: int) -> str:
        return self.text[self.position : self.position + length]

    def _advance(self, length: int) -> str:
        taken = self._ahead(length)
        self.position += length
        return taken

    def _start_of_partial(self, literals: Sequence[str]) -> int:
        """Return where the longest tail that may yet become one of the literals begins."""
        longest = max(map(len, literals), default=0)
        for start in range(max(self.position, len(self.text) - longest), len(self.text)):
            tail = self.text[start:]
            if any(each.startswith(tail) for each in literals):
                return start
        return len(self.text)


def finished(parsing: Parsing[Result]) -> Result:
    """Run a parsing generator to its result. Its text must have ended, so that it never waits."""
    try:
        next(parsing)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("The parser waited on a text that had ended.")


def ignore(text: str) -> None:
    """Discard text, in the place of a callback that would emit it."""
