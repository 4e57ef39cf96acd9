"""Scans text that is still arriving, so that where it was cut cannot change how it parses."""

import contextlib
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]  # yields whenever it needs more text

_SPACE = re.compile(r"\s*")


class Scanner:
    """Each read waits until more text could not alter its result, or until there is no more.

    It keeps all of the text, so a parser backtracks by setting `at`.
    """

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.ended = text, ended
        self.at = 0

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self._ahead(1)

    def char(self) -> Parsing[str]:
        return self._advance(len((yield from self.peek())))

    def sees(self, *literals: str) -> Parsing[str]:
        """The first of the literals that comes next, or nothing."""
        for literal in literals:
            while not self.text.startswith(literal, self.at):
                if self.ended or not literal.startswith(self._ahead(len(literal))):
                    break
                yield
            else:
                return literal
        return ""

    def take(self, *literals: str) -> Parsing[str]:
        return self._advance(len((yield from self.sees(*literals))))

    def span(self, run: re.Pattern[str] = _SPACE) -> Parsing[str]:
        """The longest run of one class of characters, which may be empty."""
        while True:
            end = found.end() if (found := run.match(self.text, self.at)) else self.at
            if end < len(self.text) or self.ended:
                return self._advance(end - self.at)
            yield

    def until(self, literals: Sequence[str], emit: Callable[[str], object]) -> Parsing[str]:
        """Emit all text before the literal that is complete first. Returns it, unread, if any."""
        while True:
            text = self.text
            found = [
                (i + len(each), i) for each in literals if (i := text.find(each, self.at)) >= 0
            ]
            if found:
                end, start = min(found)
            else:
                end = start = len(text) if self.ended else self._start_of_partial(literals)
            if start > self.at:
                emit(self._advance(start - self.at))
            if found or self.ended:
                return text[start:end]
            yield

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Put back whatever is read inside."""
        start = self.at
        try:
            yield
        finally:
            self.at = start

    def _ahead(self, length: int) -> str:
        return self.text[self.at : self.at + length]

    def _advance(self, length: int) -> str:
        taken, self.at = self._ahead(length), self.at + length
        return taken

    def _start_of_partial(self, literals: Sequence[str]) -> int:
        """Where the longest tail that may yet become a literal begins."""
        longest = max(map(len, literals), default=0)
        for start in range(max(self.at, len(self.text) - longest), len(self.text)):
            tail = self.text[start:]
            if any(each.startswith(tail) for each in literals):
                return start
        return len(self.text)


def finished(parsing: Parsing[Result]) -> Result:
    """The result of parsing a text that has ended, which never waits."""
    try:
        next(parsing)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("The parser waited on a text that had ended.")


def ignore(text: str) -> None:
    """For text that nobody needs."""
