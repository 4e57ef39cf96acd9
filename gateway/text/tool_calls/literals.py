"""Reads values as models write them, in JSON, Python or a format's notation, and emits JSON."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence

from pydantic_core import from_json

from gateway.text.scanner import Parsing, Scanner, finished
from gateway.text.tool_calls.formats import JSON, Notation
from gateway.text.tool_calls.schema import ToolSchema, Types, kind

Emit = Callable[[str], object]

_MAX_DEPTH = 64
_QUOTES = ('"', "'")
# Templates print earlier calls' values as Python does, and models follow suit.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"""[^:,{}\[\]"'<>\n]*""")
_STRAY_QUOTES = re.compile(r"""["']*""")
_HEX = re.compile(r"[0-9a-fA-F]{0,4}")
_LAST_COMMA = re.compile(r",\s*\Z")
_FIRST_QUOTE_CLOSES = re.compile(r'(?:[^"\\]|\\.)*"\s*[,:\]}]', re.DOTALL)
_BEFORE_A_VALUE = re.compile(r"[,:\[{]\s*\Z")


class UnreadableError(Exception):
    """The text has no reading that is sure to be the one meant."""


class LiteralReader:
    """`slips` counts the repairs that it had to guess at."""

    def __init__(self, scanner: Scanner, notation: Notation, emit: Emit) -> None:
        self._scanner, self._notation, self._emit = scanner, notation, emit
        self._quotes = tuple(dict.fromkeys((notation.quote, *_QUOTES)))
        self._escapes: set[str] = set()  # the characters after a backslash in the current string
        self.slips = 0

    def arguments(self, schema: ToolSchema, closers: Sequence[str] = ()) -> Parsing[None]:
        """Read an object, and emit all but its last brace. One of `closers` may stand for that."""
        scanner = self._scanner
        if (yield from scanner.sees('"')):  # it is itself written as a string
            scanner = Scanner(_unquoted((yield from self._quoted())), ended=True)
            inner = LiteralReader(scanner, JSON, self._emit)
            finished(inner.arguments(schema))
            self.slips += inner.slips
            if scanner.text[scanner.at :].strip():
                raise UnreadableError
            return
        yield from self._expect("{")

        def member() -> Parsing[None]:
            types = schema.types_of(key := (yield from self._key()))
            # Two slips may leave valid JSON, in which one key has swallowed an argument.
            self.slips += key not in schema.properties and not _WORD.fullmatch(key)
            if types.isdisjoint(("string", None)) and (yield from scanner.sees(*self._quotes)):
                self.add_typed(_unquoted((yield from self._quoted())), types)
            else:
                yield from self._value(1)

        self._emit("{")
        yield from self._sequence(member, "}", closers)

    def add_typed(self, text: str, types: Types) -> None:
        """Emit bare text as the type that it should have: only a schema can tell 7 from "7"."""
        parts: list[str] = []
        scanner = Scanner(text.strip(), ended=True)
        inner = LiteralReader(scanner, JSON, parts.append)
        may_be_string = not types.isdisjoint(("string", None))
        with contextlib.suppress(UnreadableError, ValueError):
            finished(inner._value(1))
            found = kind(from_json(written := "".join(parts)))
            is_wanted = found != "string" and (found in types or "string" not in types)
            if (
                is_wanted
                and scanner.at == len(scanner.text)
                and not (may_be_string and inner.slips)
            ):
                self.slips += inner.slips
                self._emit(written)
                return
        if not may_be_string and scanner.text.startswith(("[", "{")):
            raise UnreadableError
        self._emit(JSON.write(text))

    def _value(self, depth: int) -> Parsing[None]:
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise UnreadableError

        def member() -> Parsing[None]:
            yield from self._key()
            yield from self._value(depth + 1)

        if bracket := (yield from scanner.take("{", "[")):
            self._emit(bracket)
            if bracket == "{":
                yield from self._sequence(member, "}")
            else:
                yield from self._sequence(lambda: self._value(depth + 1), "]")
            self._emit("}" if bracket == "{" else "]")
        elif (yield from scanner.sees(*self._quotes)):
            yield from self._string(self._emit, is_argument=depth == 1)
        else:
            word = yield from scanner.span(_WORD)
            if not _SCALAR.fullmatch(word := _PYTHON_WORDS.get(word, word)):
                raise UnreadableError
            self._emit(word)

    def _sequence(
        self, item: Callable[[], Parsing[None]], bracket: str, closers: Sequence[str] = ()
    ) -> Parsing[None]:
        scanner, separator = self._scanner, ""
        while True:
            yield from scanner.span()
            if (yield from scanner.take(bracket)):  # which may follow a comma
                return
            self._emit(separator)
            yield from item()
            yield from scanner.span()
            if (yield from scanner.sees(*closers)):
                self.slips += 1
                return
            if not (yield from scanner.sees(bracket)):
                yield from self._expect(",")
            separator = ", "

    def _key(self) -> Parsing[str]:
        """With its colon, and the space after that."""
        scanner, start = self._scanner, self._scanner.at
        parts: list[str] = []
        with contextlib.suppress(UnreadableError):
            if quote := (yield from scanner.take(*self._quotes)):
                yield from self._text(quote, parts.append)
                yield from scanner.span()
        if quote and (yield from scanner.take(":")):
            key = _unquoted(f'"{"".join(parts)}"')
            if ": " in key and key.count("}") > key.count("{"):
                raise UnreadableError  # it has lost its quote, and run on past its object's end
        else:
            scanner.at = start
            yield from scanner.span(_STRAY_QUOTES)
            if not (key := (yield from scanner.span(_BARE_KEY)).strip()):
                raise UnreadableError
            yield from scanner.span(_STRAY_QUOTES)
            yield from self._expect(":")
            self.slips += self._notation == JSON
        self._emit(JSON.key(key))
        yield from scanner.span()
        return key

    def _quoted(self) -> Parsing[str]:
        parts: list[str] = []
        yield from self._string(parts.append)
        return "".join(parts)

    def _string(self, emit: Emit, is_argument: bool = True) -> Parsing[None]:
        """It mends a doubled quote at either end, or an argument's missing one before a key.

        Deeper down, a string that lacks its quote may have run on past a closing bracket.
        """
        scanner = self._scanner
        quote = yield from scanner.take(*self._quotes)
        with scanner.looking_ahead():
            opens_twice = (yield from scanner.take(quote)) and (yield from scanner.peek()).isalnum()
        if opens_twice:
            yield from scanner.take(quote)
            self.slips += 1
        start, held = scanner.at, ""  # a last comma is the object's, if the quote is missing

        def add(text: str) -> None:
            nonlocal held
            whole = held + text
            cut = comma.start() if (comma := _LAST_COMMA.search(whole)) else len(whole)
            emit(whole[:cut])
            held = whole[cut:]

        emit('"')
        yield from self._text(quote, add)
        end = scanner.at - len(quote)
        if held and is_argument and (yield from self._key_goes_on(quote)):
            if scanner.text.endswith(_QUOTES, start, end - len(held)):
                raise UnreadableError  # that may be the missing quote, misspelt
            if start == end - len(held):
                raise UnreadableError  # the missing quote may be the first, before white space
            scanner.at, held = end - len(held), ""
            self.slips += 1
        elif not opens_twice and not _BEFORE_A_VALUE.search(scanner.text, start, end):
            self.slips += bool((yield from scanner.take(quote)))
        emit(f'{held}"')

    def _key_goes_on(self, quote: str) -> Parsing[bool]:
        with self._scanner.looking_ahead():
            name = yield from self._scanner.span(_WORD)
            return bool(name and (yield from self._scanner.take(f"{quote}:")))

    def _text(self, quote: str, emit: Emit) -> Parsing[None]:
        """Read through the closing quote, and emit what is before it with JSON's escapes."""
        ends = (quote, "\\") if quote in _QUOTES else (quote,)
        scanner, start = self._scanner, self._scanner.at
        self._escapes.clear()
        while found := (yield from scanner.until(ends, lambda text: emit(escaped(text)))):
            yield from scanner.take(found)
            if found == "'" and _FIRST_QUOTE_CLOSES.match(scanner.text, start, scanner.at):
                break  # it opened with a misspelt double quote, and has run on past its end
            if found == quote:
                return
            emit((yield from self._escape()))
        raise UnreadableError

    def _escape(self) -> Parsing[str]:
        """A backslash that begins no escape is itself, as in Python."""
        scanner, start = self._scanner, self._scanner.at
        char = yield from scanner.char()
        if char == "'":
            return char
        if char == "u" and len(digits := (yield from scanner.span(_HEX))) == 4:
            return f"\\u{digits}"
        is_valid = char != "" and char in '"\\/bfnrt'
        self._escapes.add(char if is_valid else "invalid")
        if "invalid" in self._escapes and not self._escapes.isdisjoint("bf"):
            raise UnreadableError  # in "\bv\d" the first is no backspace, and has been sent as one
        if is_valid:
            return f"\\{char}"
        scanner.at = start
        return "\\\\"

    def _expect(self, mark: str) -> Parsing[None]:
        yield from self._scanner.span()
        if not (yield from self._scanner.take(mark)):
            raise UnreadableError


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _unquoted(string: str) -> str:
    try:
        return str(from_json(string))
    except ValueError:  # half of a surrogate pair
        raise UnreadableError from None
