"""Repair an object or an array that cannot be read, by trying every small edit before the fault.

The text that was meant is one edit away from a typo. So a reading is trusted if it fits the tool's
schema, and no other that does is as near.
"""

import re
from collections.abc import Iterator, Sequence

from gateway.text.markup import is_tag
from gateway.text.scanner import Parsing, Scanner, finished, ignore
from gateway.text.tool_calls.formats import Notation
from gateway.text.tool_calls.literals import Emit, LiteralReader, UnreadableError
from gateway.text.tool_calls.schema import ToolSchema

_HELD_CHARACTERS = 24  # the last of the JSON so far, which an edit may still change
_MAX_REACH_CHARACTERS = 128  # how far before a fault its cause is looked for
_MAX_ATTEMPTS = 1024
_BESIDE_PUNCTUATION = r"(?<=[,:=\[{(])|(?<=[,:=\[{(]\s)|(?=\s?[,:\]})])"
_NO_COMMA_NEAR = r"""(?<!,["'])(?<!, ["'])(?=["'\w])"""


def read_object(
    scanner: Scanner, notation: Notation, schema: ToolSchema, emit: Emit, closers: Sequence[str]
) -> Parsing[int]:
    """Read a tool call's arguments, and `emit` them as JSON without the last brace.

    Return the number of repairs. `closers` are the tags that end the call. If the text is
    unreadable, small edits to it are tried, and one counts only if it keeps what was already
    emitted. Otherwise raise UnreadableError.
    """
    start = scanner.position
    sent = ""
    held = ""

    def add(text: str) -> None:
        nonlocal sent, held
        sure = (held + text)[:-_HELD_CHARACTERS]
        emit(sure)
        sent += sure
        held = (held + text)[-_HELD_CHARACTERS:]

    reader = LiteralReader(scanner, notation, add, closers)
    try:
        yield from reader.value(schema)
    except UnreadableError:
        yield from scanner.until(closers, ignore)
        arguments, unread = mend(scanner.text[start : scanner.position], notation, schema)
        if not (arguments and arguments.startswith(sent)):
            emit(held)
            raise
        scanner.position -= unread
        held = arguments.removeprefix(sent)
        reader.repairs += 1
    emit(held.removesuffix("}"))
    return reader.repairs


def mend(text: str, notation: Notation, schema: ToolSchema) -> tuple[str, int]:
    """Repair an unreadable object or array with the fewest small edits that make it fit `schema`.

    Return its JSON and how many characters of the text follow it: `{"a": 1 "b": 2}` gives
    `('{"a": 1, "b": 2}', 0)`. The JSON is "" unless exactly one value is the fewest edits away.

    Each edit must let parsing get past the error that it mends. An error at the very end gets no
    edits, since the text was cut short. Several edits are combined only if the `notation` quotes
    strings with a tag, like Gemma's `<|"|>`, which is never part of a string.
    """
    readings: set[tuple[str, int]] = set()
    candidates = {text: len(text) + 1}  # each with the characters after the fault that it mends
    attempts = 0
    while candidates and not readings and (attempts := attempts + len(candidates)) <= _MAX_ATTEMPTS:
        edited: dict[str, int] = {}
        for candidate, after_fault in candidates.items():
            scanner = Scanner(candidate, ended=True)
            parts: list[str] = []
            reader = LiteralReader(scanner, notation, parts.append)
            try:
                finished(reader.value(schema))
            except UnreadableError:
                unread = len(candidate) - scanner.position
                if 0 < unread < after_fault and (candidate == text or is_tag(notation.quote)):
                    edited |= dict.fromkeys(
                        _edits(candidate, scanner.position, notation.quote), unread
                    )
                continue
            unread = len(candidate) - scanner.position
            if not reader.repairs and schema.fits("".join(parts)):
                readings.add(("".join(parts) if unread < after_fault else "", unread))
        candidates = edited
    return readings.pop() if len(readings) == 1 else ("", 0)


def _edits(text: str, fault: int, quote: str) -> Iterator[str]:
    """Yield each variant of `text` with one edit that may cure the parse error at offset `fault`.

    An edit puts right a `quote` that was lost, doubled or written as `'`, or adds a lost comma.
    """
    of_quotes = {_BESIDE_PUNCTUATION: quote, re.escape(quote * 2): quote, "'": quote}
    for position in range(max(fault - _MAX_REACH_CHARACTERS, 0), fault + 1):
        edits = of_quotes | {_NO_COMMA_NEAR: ","} if position == fault else of_quotes
        for wrong, right in edits.items():
            if found := re.compile(wrong).match(text, position):
                yield text[:position] + right + text[found.end() :]
