"""Writes grammars in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from evener.errors import InputError
from gateway.text.chat import Json, Tool
from gateway.text.markup import Pieces

TEXT = "/(?s:.*)/"
MAX_PROPERTIES = 1000  # of one object. Each optional one slows every mask, to 20 ms at this many
MAX_VALUES = 20_000  # of JSON in one schema, which bounds how deep compiling it can recurse
MAX_AREA = 2**28  # its values times its longest string, which each choice may get a copy of
MAX_CHARACTERS = 2**22  # of a request's schemas, counted each time that one is used
TOO_LARGE = (
    "The tools and schemas are together too large to enforce. Offer fewer tools, or leave out "
    "'tool_choice' and 'strict'."
)

_BYTES_PER_CHARACTER = 300  # of a schema. The costliest known, a long pattern, takes 250
# Forcing would tokenise a schema's fixed text, and make a control token of any that it spells.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Space is bounded, since a model that may write any amount of it sometimes never stops.
_ANSWER_STYLE = {"whitespace_pattern": r"[ \t\n]{1,40}"}
# As templates print earlier calls, so that the next turn's prompt repeats what was generated.
_ARGUMENT_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Collects named rules. Each method returns an expression to use in further rules."""

    def __init__(self, marker_tokens: Mapping[str, int], claim: Callable[[int], object]) -> None:
        self._marker_tokens = marker_tokens
        self._claim = claim
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._characters = 0

    def text_of(self, schema: Json) -> str:
        """Return the schema as JSON, and count what it adds to the grammar's memory."""
        self._characters += len(text := json.dumps(schema))
        if self._characters > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        self._claim(_BYTES_PER_CHARACTER * len(text))
        return text

    def grammar(self, start: str) -> str:
        lines = [_OPTIONS, f"start: {start}", *self._lines]
        try:
            return LLMatcher.grammar_from_lark("\n".join(lines))
        except UnicodeEncodeError:
            raise InputError("A tool holds half of a surrogate pair, so it is not text.") from None

    def new_name(self) -> str:
        """For a rule that is used before it is defined."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._lines.append(f"{name}{options}: {body.strip() or literal('')}")
        return name

    def rule(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def terminal(self, body: str) -> str:
        return self.define(self.new_name().upper(), body)

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_tokens

    def marker(self, marker: str) -> str:
        return f"<[{self._marker_tokens[marker]}]>" if self.is_token(marker) else literal(marker)

    def markup(self, markup: Pieces, placeholders: Mapping[str, str] | None = None) -> str:
        """Piece by piece, since the lexer cannot back out of a longer one that starts the same."""
        return " ".join((placeholders or {}).get(piece) or self.marker(piece) for piece in markup)

    def text_through(self, end: str, text: str = TEXT) -> str:
        """Any text, up to and with the first place where it spells out `end`."""
        return self.define(self.new_name(), f"{text} {literal(end)}", "[lazy]")

    def answer(self, schema: Json) -> str:
        text = self.text_of(styled := schema | {"x-guidance": _ANSWER_STYLE})
        if fault := _fault(styled):
            raise InputError(f"Evener cannot enforce the reply's JSON Schema: {fault}")
        return self.rule(f"%json {text}")

    def argument(self, schema: Json, strict: bool) -> str:
        return self.rule(f"%json {self.text_of(_as_argument(schema, strict))}")

    def parameters(self, tool: Tool) -> Json:
        """The schema to hold a tool's calls to. Unless it is strict, any object will do."""
        schema = {"additionalProperties": False} if tool.parameters is None else tool.parameters
        self.text_of(schema)
        if not (fault := _fault(_as_argument(schema | {"type": "object"}, tool.strict))):
            return schema | {"type": "object"}
        if tool.strict:
            raise InputError(f"Evener cannot enforce the parameters of {tool.name}: {fault}")
        return {"type": "object"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    escaped = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), pattern)
    return f"/(?:{escaped})/"


def text_without(literals: Sequence[str]) -> str:
    """For use in a terminal."""
    return f"{TEXT} & ~({TEXT} ({' | '.join(map(literal, literals))}) {TEXT})"


def _as_argument(schema: Json, strict: bool) -> Json:
    return schema | {"x-guidance": _ARGUMENT_STYLE | {"lenient": not strict}}


def _size_fault(schema: Json) -> str:
    values: list[Any] = [schema]
    for value in values:  # which grows
        if isinstance(value, dict):
            if isinstance(listed := value.get("properties"), dict) and len(listed) > MAX_PROPERTIES:
                return f"an object has {len(listed)} properties, and the most is {MAX_PROPERTIES}."
            values += value.values()
        elif isinstance(value, list):
            values += value
        if len(values) > MAX_VALUES:
            return f"it is too large, with more than {MAX_VALUES} values."
    longest = max((len(value) for value in values if isinstance(value, str)), default=0)
    if longest * len(values) > MAX_AREA:
        return f"it is too large, with {len(values)} values and a string of {longest} characters."
    return ""


def _fault(schema: Json) -> str:
    if fault := _size_fault(schema):
        return fault
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema))
    except ValueError as error:
        return str(error)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].partition("\n")[0] if failed else ""
