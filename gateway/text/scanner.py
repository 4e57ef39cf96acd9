"""Scans text that is still arriving, so that where it was cut cannot change how it parses."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]  # yields whenever it needs more text

_SPACE = re.compile(r"\s*")


class Scanner:
    """Each read waits until more text could not alter its result, or until there is no more."""

    def __init__(self) -> None:
        self.buffer = ""
        self.ended = False
        self._taken: list[str] = []

    def char(self) -> Parsing[str]:
        while not self.buffer and not self.ended:
            yield
        return self._cut(1)

    def take(self, *literals: str) -> Parsing[str]:
        """Whichever literal comes next, or nothing."""
        while not (found := next((each for each in literals if self.buffer.startswith(each)), "")):
            if self.ended or not any(each.startswith(self.buffer) for each in literals):
                break
            yield
        return self._cut(len(found))

    def span(self, run: re.Pattern[str] = _SPACE) -> Parsing[str]:
        """The longest run of one class of characters, which may be empty."""
        while (end := _length(run, self.buffer)) == len(self.buffer) and not self.ended:
            yield
        return self._cut(end)

    def until(self, literals: Sequence[str], emit: Callable[[str], object]) -> Parsing[str]:
        """Emit all text before the literal that is complete first. Returns it, if one comes."""
        while True:
            text = self.buffer
            found = [(at + len(each), at) for each in literals if (at := text.find(each)) >= 0]
            if found:
                end, start = min(found)
            else:
                end = start = len(text) if self.ended else _start_of_partial(text, literals)
            self.buffer = text[end:]
            self.forget()
            if start:
                emit(text[:start])
            if found or self.ended:
                return text[start:end]
            yield

    def forget(self) -> None:
        """Make what has been read final. `until` does so too."""
        self._taken.clear()

    def rewind(self) -> None:
        """Put back all that was read and is not final."""
        self.buffer = "".join(self._taken) + self.buffer
        self.forget()

    def _cut(self, length: int) -> str:
        taken, self.buffer = self.buffer[:length], self.buffer[length:]
        self._taken.append(taken)
        return taken


def _length(run: re.Pattern[str], text: str) -> int:
    return found.end() if (found := run.match(text)) else 0


def _start_of_partial(text: str, literals: Sequence[str]) -> int:
    """Where the longest tail that may yet become a literal begins."""
    if literals:
        for start in range(len(text)):
            tail = text[start:]
            if any(each.startswith(tail) for each in literals):
                return start
    return len(text)
