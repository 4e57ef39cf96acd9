"""Mends a fault in an object or an array by trying every small edit before it.

The text that was meant is one edit away from a slip. So a reading is trusted if it fits the tool's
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
_MAX_REACH_CHARACTERS = 128  # how far before a fault its slip is looked for
_MAX_ATTEMPTS = 1024
_BESIDE_PUNCTUATION = r"(?<=[,:=\[{(])|(?<=[,:=\[{(]\s)|(?=\s?[,:\]})])"
_NO_COMMA_NEAR = r"""(?<!,["'])(?<!, ["'])(?=["'\w])"""


def read_object(
    scanner: Scanner, notation: Notation, schema: ToolSchema, emit: Emit, closers: Sequence[str]
) -> Parsing[int]:
    """Stream a call's arguments but for their last brace, and return the number of slips."""
    start = scanner.at
    sent = held = ""

    def add(text: str) -> None:
        nonlocal sent, held
        emit(sure := (held + text)[:-_HELD_CHARACTERS])
        sent += sure
        held = (held + text)[-_HELD_CHARACTERS:]

    reader = LiteralReader(scanner, notation, add, closers)
    try:
        yield from reader.value(schema)
    except UnreadableError:
        yield from scanner.until(closers, ignore)
        arguments, unread = mend(scanner.text[start : scanner.at], notation, schema)
        if not (arguments and arguments.startswith(sent)):
            emit(held)
            raise
        scanner.at -= unread
        held = arguments.removeprefix(sent)
        reader.slips += 1
    emit(held.removesuffix("}"))
    return reader.slips


def mend(text: str, notation: Notation, schema: ToolSchema) -> tuple[str, int]:
    """Return the one nearest reading as JSON, or else nothing, and how much text follows it.

    Each edit must get further than the fault that it mends. A fault at the very end has no edits,
    since the text was cut short. Edits add up only where a quote is a tag and so never content.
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
                unread = len(candidate) - scanner.at
                if 0 < unread < after_fault and (candidate == text or is_tag(notation.quote)):
                    edited |= dict.fromkeys(_edits(candidate, scanner.at, notation.quote), unread)
                continue
            unread = len(candidate) - scanner.at
            if not reader.slips and schema.fits("".join(parts)):
                readings.add(("".join(parts) if unread < after_fault else "", unread))
        candidates = edited
    return readings.pop() if len(readings) == 1 else ("", 0)


def _edits(text: str, fault: int, quote: str) -> Iterator[str]:
    """Yield the text with a quote that was lost, doubled or misspelt put right, or a lost comma."""
    slips = {_BESIDE_PUNCTUATION: quote, re.escape(quote * 2): quote, "'": quote}
    for at in range(max(fault - _MAX_REACH_CHARACTERS, 0), fault + 1):
        for wrong, right in (slips | {_NO_COMMA_NEAR: ","} if at == fault else slips).items():
            if found := re.compile(wrong).match(text, at):
                yield text[:at] + right + text[found.end() :]
