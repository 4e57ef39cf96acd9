"""Reads values as models write them, in JSON, Python or a format's notation, and emits JSON."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence

from pydantic_core import from_json

from gateway.text.scanner import Parsing, Scanner, finished, ignore
from gateway.text.tool_calls.formats import JSON, Notation
from gateway.text.tool_calls.schema import ToolSchema, Types, kind

Emit = Callable[[str], object]

_MAX_DEPTH = 64
_QUOTES = ('"', "'")
# Templates print earlier calls' values as Python does, and models follow suit.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEYS = {colon: re.compile(rf"""[^{colon},{{}}\[\]"'<>\n]*""") for colon in ":="}
_NEXT_KEY = re.compile(r",\w+[:=]")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_STRAY_QUOTES = re.compile(r"""["']*""")
_HEX = re.compile(r"[0-9a-fA-F]{0,4}")
_LAST_COMMA = re.compile(r",\s*\Z")
_FIRST_QUOTE_CLOSES = re.compile(r'(?:[^"\\]|\\.)*"\s*[,:\]}]', re.DOTALL)
_BEFORE_A_VALUE = re.compile(r"[,:=\[{]\s*\Z")


class UnreadableError(Exception):
    """The text has no reading that is sure to be the one meant."""


class LiteralReader:
    """`slips` counts the repairs that it had to guess at. `closers` are a call's last tags."""

    def __init__(
        self, scanner: Scanner, notation: Notation, emit: Emit, closers: Sequence[str] = ()
    ) -> None:
        self._scanner = scanner
        self._notation = notation
        self._emit = emit
        self._closers = closers
        self._quotes = tuple(dict.fromkeys((notation.quote, *_QUOTES)))
        self._escapes: set[str] = set()  # the characters after a backslash in the current string
        self._may_be_in_string = False  # whether the last closing quote could be an opening one
        self.slips = 0

    def arguments(self, schema: ToolSchema) -> Parsing[None]:
        """Read an object or Python's keyword arguments, and emit all but the last brace."""
        scanner = self._scanner
        if (yield from scanner.sees('"')):  # it is itself written as a string
            scanner = Scanner(_unquoted((yield from self._quoted())), ended=True)
            inner = LiteralReader(scanner, JSON, self._emit)
            finished(inner.arguments(schema))
            self.slips += inner.slips
            if scanner.text[scanner.at :].strip():
                raise UnreadableError
            return
        yield from scanner.span()
        if not (bracket := (yield from scanner.take("{", "("))):
            raise UnreadableError
        self.slips += bracket == "("
        self._emit("{")
        yield from self._members(bracket, schema, depth=1)

    def add_typed(self, text: str, types: Types) -> None:
        """Emit bare text as the type that it should have: only a schema can tell 7 from "7"."""
        parts: list[str] = []
        scanner = Scanner(text.strip(), ended=True)
        inner = LiteralReader(scanner, JSON, parts.append)
        may_be_string = not types.isdisjoint(("string", None))
        with contextlib.suppress(UnreadableError, ValueError):
            finished(inner._value(ToolSchema(None), 1))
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

    def _value(self, schema: ToolSchema, depth: int) -> Parsing[None]:
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise UnreadableError
        if (yield from scanner.sees(*self._quotes)):
            yield from self._string(self._emit, is_argument=depth == 1)
        elif (yield from self._unopened_string(schema)):
            self.slips += 1
        elif bracket := (yield from scanner.take("{", "[")):
            self._emit(bracket)
            yield from self._members(bracket, schema, depth + 1)
            self._emit(_CLOSING[bracket])
        else:
            word = yield from scanner.span(_WORD)
            if not _SCALAR.fullmatch(word := _PYTHON_WORDS.get(word, word)):
                raise UnreadableError
            self._emit(word)

    def _members(self, bracket: str, schema: ToolSchema, depth: int) -> Parsing[None]:
        """Read the members of an object or an array, through its closing bracket."""
        scanner = self._scanner
        colon = "=" if bracket == "(" else ":"
        separator = ""
        while True:
            yield from scanner.span()
            if (yield from scanner.take(_CLOSING[bracket])):  # which may follow a comma
                return
            self._emit(separator)
            if bracket == "[":
                yield from self._value(schema.item, depth)
            else:
                yield from self._member(colon, schema, depth)
            follows_string = scanner.text.endswith(self._quotes, 0, scanner.at)
            yield from scanner.span()
            if depth == 1 and (yield from scanner.sees(*self._closers)):
                self.slips += 1
                return
            if not ((yield from scanner.sees(_CLOSING[bracket])) or (yield from scanner.take(","))):
                may_repair = bracket != "[" and follows_string and not self._may_be_in_string
                if not (may_repair and (yield from self._sees_key(colon, schema))):
                    raise UnreadableError
                self.slips += 1
            separator = ", "

    def _member(self, colon: str, schema: ToolSchema, depth: int) -> Parsing[None]:
        key = yield from self._key(colon)
        self._emit(JSON.key(key))
        of_value = schema.member(key)
        if depth == 1:
            # Two slips may leave valid JSON, in which one key has swallowed an argument.
            self.slips += key not in schema.properties and not _WORD.fullmatch(key)
            is_quoted = yield from self._scanner.sees(*self._quotes)
            if is_quoted and of_value.types.isdisjoint(("string", None)):
                self.add_typed(_unquoted((yield from self._quoted())), of_value.types)
                return
        yield from self._value(of_value, depth)

    def _sees_key(self, colon: str, schema: ToolSchema) -> Parsing[bool]:
        """Return whether one of the schema's keys comes next."""
        scanner = self._scanner
        with scanner.looking_ahead(), contextlib.suppress(UnreadableError):
            return (yield from self._key(colon)) in schema.properties
        return False

    def _unopened_string(self, schema: ToolSchema) -> Parsing[bool]:
        """Read a string that lacks its first quote, where a quote is a tag and so never content."""
        scanner = self._scanner
        quote = self._notation.quote
        if quote in _QUOTES or self._may_be_in_string or "string" not in schema.types:
            return False
        start = scanner.at
        found = yield from scanner.until([quote, *self._closers], ignore)
        text = scanner.text[start : scanner.at]
        may_be_more_members = _BEFORE_A_VALUE.search(text) or _NEXT_KEY.search(text)
        may_have_lost_space = scanner.text[start - 1].isspace()
        if found != quote or may_be_more_members or may_have_lost_space:
            scanner.at = start
            return False
        yield from scanner.take(quote)
        self._emit(JSON.write(text))
        return True

    def _key(self, colon: str) -> Parsing[str]:
        """Read a key with its colon, and the space after that."""
        scanner = self._scanner
        start = scanner.at
        parts: list[str] = []
        with contextlib.suppress(UnreadableError):
            if quote := (yield from scanner.take(*self._quotes)):
                yield from self._text(quote, parts.append)
                yield from scanner.span()
        if quote and (yield from scanner.take(colon)):
            key = _unquoted(f'"{"".join(parts)}"')
            if ": " in key and key.count("}") > key.count("{"):
                raise UnreadableError  # it has lost its quote, and run on past its object's end
        else:
            scanner.at = start
            yield from scanner.span(_STRAY_QUOTES)
            key = (yield from scanner.span(_BARE_KEYS[colon])).strip()
            yield from scanner.span(_STRAY_QUOTES)
            yield from scanner.span()
            if not (key and (yield from scanner.take(colon))):
                raise UnreadableError
            self.slips += self._notation == JSON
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
        ends_before_value = _BEFORE_A_VALUE.search(scanner.text, start, end) is not None
        self._may_be_in_string = ends_before_value or start == end
        if held and is_argument and (yield from self._key_goes_on(quote)):
            if scanner.text.endswith(_QUOTES, start, end - len(held)):
                raise UnreadableError  # that may be the missing quote, misspelt
            if start == end - len(held):
                raise UnreadableError  # the missing quote may be the first, before white space
            scanner.at, held = end - len(held), ""
            self.slips += 1
        elif not opens_twice and not ends_before_value:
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


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _unquoted(string: str) -> str:
    try:
        return str(from_json(string))
    except ValueError:  # half of a surrogate pair
        raise UnreadableError from None
