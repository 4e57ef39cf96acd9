"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from llguidance import LLMatcher

from evener.errors import InputError
from gateway.text.chat import Json, Tool

TEXT = "/(?s:.*)/"

# Forcing would tokenise a schema's fixed text, and make a control token of any that it spells.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Space is bounded, since a model that may write any amount of it sometimes never stops.
_ANSWER_STYLE = {"whitespace_pattern": r"[ \t\n]{1,40}"}
# As templates print earlier calls, so that the next turn's prompt repeats what was generated.
_ARGUMENT_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Collects named rules. Each method returns an expression to use in further rules."""

    def __init__(self, marker_tokens: Mapping[str, int]) -> None:
        self._marker_tokens = marker_tokens
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        lines = [_OPTIONS, f"start: {start}", *self._lines]
        try:
            return LLMatcher.grammar_from_lark("\n".join(lines))
        except UnicodeEncodeError:
            raise InputError("A tool holds half of a surrogate pair, so it is not text.") from None

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_tokens

    def marker(self, marker: str) -> str:
        return f"<[{self._marker_tokens[marker]}]>" if self.is_token(marker) else literal(marker)

    def text_through(self, end: str) -> str:
        """Any text, up to and with the first place where it spells out `end`."""
        return self._define("rule", f"{TEXT} {literal(end)}", "[lazy]")

    def answer(self, schema: Json) -> str:
        if fault := _fault(styled := schema | {"x-guidance": _ANSWER_STYLE}):
            raise InputError(f"Evener cannot enforce the reply's JSON Schema: {fault}")
        return self.rule(f"%json {json.dumps(styled)}")

    def argument(self, schema: Json, strict: bool) -> str:
        return self.rule(f"%json {json.dumps(_as_argument(schema, strict))}")

    def parameters(self, tool: Tool) -> Json:
        """The schema to hold a tool's calls to. Unless it is strict, any object will do."""
        schema = {"additionalProperties": False} if tool.parameters is None else tool.parameters
        if not (fault := _fault(_as_argument(schema | {"type": "object"}, tool.strict))):
            return schema | {"type": "object"}
        if tool.strict:
            raise InputError(f"Evener cannot enforce the parameters of {tool.name}: {fault}")
        return {"type": "object"}

    def _define(self, kind: str, body: str, options: str = "") -> str:
        name = f"{kind}_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name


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


def _fault(schema: Json) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema))
    except ValueError as error:
        return str(error)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].partition("\n")[0] if failed else ""
