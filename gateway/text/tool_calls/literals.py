"""Read values as models write them, in JSON, Python or a format's notation, and emit JSON."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence

from pydantic_core import from_json

from gateway.text.scanner import Parsing, Scanner, finished
from gateway.text.tool_calls.formats import JSON, Notation
from gateway.text.tool_calls.schema import ANY, ToolSchema, kind

Emit = Callable[[str], object]

_MAX_DEPTH = 64
_QUOTES = ('"', "'")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
# Templates print earlier calls' values as Python does, and models follow suit.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BARE_KEYS = {colon: re.compile(rf"""[^{colon},{{}}\[\]"'<>\n]*""") for colon in ":="}
_HEX = re.compile(r"[0-9a-fA-F]{0,4}")
_ALREADY_JSON = re.compile(r"""(?:\\["\\/nrt][^"'\\\x00-\x1f]*)+""")
_FIRST_QUOTE_CLOSES = re.compile(r'(?:[^"\\]|\\.)*"\s*[,:\]}]', re.DOTALL)


class UnreadableError(Exception):
    """The text has no reading that is sure to be the one meant."""


class LiteralReader:
    """A reader reads a value up to its first fault. `repairs` counts the small mistakes mended.

    One of `closers`, a call's last tags, may stand for the last brace of its arguments.
    """

    def __init__(
        self, scanner: Scanner, notation: Notation, emit: Emit, closers: Sequence[str] = ()
    ) -> None:
        """The reader reads from `scanner`, and passes the JSON to `emit` bit by bit.

        `closers` are the tags that end a tool call, which may stand for its arguments' last brace.
        """
        self._scanner = scanner
        self._notation = notation
        self._emit = emit
        self._closers = closers
        self._quotes = (notation.quote, *_QUOTES)
        self.repairs = 0

    def value(self, schema: ToolSchema, depth: int = 0) -> Parsing[None]:
        """Read one value and emit it as JSON, or raise UnreadableError.

        `depth` is 0 for a call's whole arguments, 1 for one argument, and more inside one. At 0 and
        1, a quoted value that cannot be a string is read for the value inside the quotes.
        """
        scanner = self._scanner
        if depth > _MAX_DEPTH:
            raise UnreadableError
        if quote := (yield from scanner.take(*self._quotes)):
            if depth == 0 or (depth == 1 and not schema.may_be_string):
                self.add_typed((yield from self._unquoted(quote)), schema, depth)
            else:
                yield from self._string(quote, self._emit)
        elif bracket := (yield from scanner.take(*_CLOSING)):
            self._emit("[" if bracket == "[" else "{")
            yield from self._members(bracket, schema, depth + 1)
            self._emit("]" if bracket == "[" else "}")
        else:
            word = yield from scanner.span(_WORD)
            if not _SCALAR.fullmatch(literal := _PYTHON_WORDS.get(word, word)):
                scanner.position -= len(word)
                raise UnreadableError
            self._emit(literal)

    def add_typed(self, text: str, schema: ToolSchema, depth: int = 1) -> None:
        """Emit bare text as the type that it should have: only a schema can tell 7 from "7".

        Text that parses whole as a number, an array or another non-string is emitted as that. Where
        `schema` allows a string, it must also be of an allowed type and have no syntax mistakes.
        Other text is emitted as a string, but where none is allowed, a broken array or object
        raises UnreadableError. `depth` is 0 for a call's whole arguments, which allow no string.
        """
        parts: list[str] = []
        scanner = Scanner(text.strip(), ended=True)
        inner = LiteralReader(scanner, JSON, parts.append)
        may_be_string = depth > 0 and schema.may_be_string
        with contextlib.suppress(UnreadableError, ValueError):
            # At depth 2, a quoted string is not searched for yet another value inside it.
            finished(inner.value(schema, 2 if depth else 0))
            found = kind(from_json(written := "".join(parts)))
            is_wanted = found in schema.types or "string" not in schema.types
            is_sure = scanner.position == len(scanner.text) and not (
                may_be_string and inner.repairs
            )
            if found != "string" and is_wanted and is_sure:
                self.repairs += inner.repairs
                self._emit(written)
                return
        if not may_be_string and scanner.text.startswith(("[", "{")):
            raise UnreadableError
        self._emit(JSON.write(text))

    def _members(self, bracket: str, schema: ToolSchema, depth: int) -> Parsing[None]:
        """Read the members after an opening `bracket`, through the closing one, and emit them.

        `{` opens an object, `[` an array, and `(` Python's keyword arguments. `depth` is the
        members' own, which is 1 for a call's arguments.
        """
        scanner = self._scanner
        self.repairs += bracket == "("
        separator = ""
        yield from scanner.span()
        while not (yield from scanner.take(_CLOSING[bracket])):  # which may follow a comma
            self._emit(separator)
            if bracket == "[":
                yield from self.value(ANY, depth)
            else:
                key = yield from self._key("=" if bracket == "(" else ":")
                self._emit(JSON.key(key))
                yield from self.value(schema.member(key), depth)
            yield from scanner.span()
            if depth == 1 and (yield from scanner.sees(*self._closers)):
                self.repairs += 1
                return
            if not ((yield from scanner.take(",")) or (yield from scanner.sees(_CLOSING[bracket]))):
                raise UnreadableError
            yield from scanner.span()
            separator = ", "

    def _key(self, colon: str) -> Parsing[str]:
        """Read an object's key, quoted or bare, through its `colon` (":" or "="), and return it."""
        scanner = self._scanner
        if quote := (yield from scanner.take(*self._quotes)):
            key = yield from self._unquoted(quote)
            # Two typos may leave valid JSON, in which one key has swallowed a member.
            self.repairs += ":" in key and "," in key
        else:
            key = (yield from scanner.span(_BARE_KEYS[colon])).strip()
            self.repairs += bool((yield from scanner.take(*_QUOTES))) or self._notation == JSON
        yield from scanner.span()
        if not ((quote or key) and (yield from scanner.take(colon))):
            raise UnreadableError
        yield from scanner.span()
        return key

    def _unquoted(self, quote: str) -> Parsing[str]:
        """Read a string from after its opening quote, and return its value."""
        parts: list[str] = []
        yield from self._string(quote, parts.append)
        try:
            return str(from_json("".join(parts)))
        except ValueError:  # half of a surrogate pair
            raise UnreadableError from None

    def _string(self, quote: str, emit: Emit) -> Parsing[None]:
        """Read the rest of a string that `quote` has opened, and emit the string as JSON."""
        scanner = self._scanner
        start = scanner.position
        ends = (quote, "\\") if quote in _QUOTES else (quote,)
        escapes: set[str] = set()
        emit('"')
        while (yield from scanner.until(ends, lambda text: emit(escaped(text)))) == "\\":
            emit((yield from self._escape(escapes)))
        if not (yield from scanner.take(quote)):
            raise UnreadableError
        if quote == "'" and _FIRST_QUOTE_CLOSES.match(scanner.text, start, scanner.position):
            raise UnreadableError  # it opened with a misspelt double quote, and ran past its end
        emit('"')

    def _escape(self, earlier: set[str]) -> Parsing[str]:
        """Read a backslash escape, and return it as JSON. An invalid one is a literal backslash.

        `earlier` collects the letters of this string's escapes, and "invalid". An invalid escape
        beside one for backspace or form feed raises, since that was likely a literal backslash too.
        """
        scanner = self._scanner
        # Text whose escapes are already JSON's is taken in one step, which covers most of a file.
        if run := _ALREADY_JSON.match(scanner.text, scanner.position):
            return (yield from scanner.take(run[0]))
        yield from scanner.char()
        start = scanner.position
        char = yield from scanner.char()
        if char == "'":
            return char
        if char == "u" and len(digits := (yield from scanner.span(_HEX))) == 4:
            return f"\\u{digits}"
        is_valid = char != "" and char in '"\\/bfnrt'
        earlier.add(char if is_valid else "invalid")
        if "invalid" in earlier and not earlier.isdisjoint("bf"):
            raise UnreadableError  # in "\bv\d" the first is no backspace, and has been sent as one
        if is_valid:
            return f"\\{char}"
        scanner.position = start
        return "\\\\"


def escaped(text: str) -> str:
    """Return the text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
