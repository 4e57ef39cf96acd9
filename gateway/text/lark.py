"""Write grammars in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from evener.errors import InputError
from evener.records import check_range
from gateway.text.chat import Json, Tool
from gateway.text.markup import Pieces, around_token
from gateway.text.schemas import simplified

TEXT = "/(?s:.*)/"
MAX_PROPERTIES = 1000  # of one object. Each optional one slows every mask, to 20 ms at this many
MAX_VALUES = 20_000  # of JSON in one schema, which bounds how deep compiling it can recurse
MAX_AREA = 2**28  # its values times its longest string, which each choice may get a copy of
MAX_CHARACTERS = 2**22  # of a request's schemas, counted each time that one is used
MAX_GBNF_CHARACTERS = 2**16
TOO_LARGE = (
    "The tools and schemas are together too large to enforce. Offer fewer tools, or leave out "
    "'tool_choice' and 'strict'."
)

_BYTES_PER_CHARACTER = 300  # of a schema. The costliest known, a long pattern, takes 250
_MAX_CHECKED_CHOICES = 256  # of one schema, since each is compiled alone
_UNICODE_ESCAPE = re.compile(r"\\(?:(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|.)")
# Forcing would tokenise a schema's fixed text, and make a control token of any that it spells.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Space is bounded, since a model that may write any amount of it sometimes never stops.
_ANSWER_STYLE = {"whitespace_pattern": r"[ \t\n]{1,40}"}
# As templates print earlier calls, so that the next turn's prompt repeats what was generated.
_ARGUMENT_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """A builder collects named rules. Each method returns an expression to use in further rules."""

    def __init__(self, marker_tokens: Mapping[str, int], claim: Callable[[int], object]) -> None:
        """`marker_tokens` gives the id of each tag, such as `<think>`, that is a single token.

        `claim` is called with the bytes of memory that each schema may take, and may raise to
        refuse.
        """
        self._marker_tokens = marker_tokens
        self._claim = claim
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._characters = 0

    def counted_json(self, schema: Json) -> str:
        """Return the schema as JSON, and count what it adds to the grammar's memory."""
        text = json.dumps(schema)
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        self._claim(_BYTES_PER_CHARACTER * len(text))
        return text

    def grammar(self, start: str) -> str:
        """Return llguidance's grammar of the rules so far, with `start` as its top expression."""
        lines = [_OPTIONS, f"start: {start}", *self._lines]
        try:
            return LLMatcher.grammar_from_lark("\n".join(lines))
        except UnicodeEncodeError:
            raise InputError("A tool holds half of a surrogate pair, so it is not text.") from None

    def new_name(self) -> str:
        """Return an unused name, which a rule may be given after it has been referred to."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str, options: str = "") -> str:
        """Add the rule `name: body`, and return its name. `options` are such as `[lazy]`."""
        self._lines.append(f"{name}{options}: {body.strip() or literal('')}")
        return name

    def rule(self, body: str) -> str:
        """Add a rule with this expression under a new name, and return the name."""
        return self.define(self.new_name(), body)

    def terminal(self, body: str) -> str:
        """Add a terminal, which is matched as one lexeme, under a new name, and return the name."""
        return self.define(self.new_name().upper(), body)

    def is_token(self, marker: str) -> bool:
        """Return whether a tag is one token, or like DeepSeek's DSML tags, has one inside it."""
        return around_token(marker)[1] in self._marker_tokens

    def marker(self, marker: str) -> str:
        """Return an expression for a tag: its token if the vocabulary has one, or else its text."""
        if not self.is_token(marker):
            return literal(marker)
        before, token, after = around_token(marker)
        parts = before and literal(before), f"<[{self._marker_tokens[token]}]>"
        return " ".join(filter(None, (*parts, after and literal(after))))

    def text_through_token(self, marker: str, text: str) -> str:
        """Return an expression for the terminal `text`, then `marker`, a tag that has a token."""
        before, token, after = around_token(marker)
        return f"{self.terminal(f'{text} {literal(before)}')} {self.marker(token + after)}"

    def markup(self, markup: Pieces, placeholders: Mapping[str, str] | None = None) -> str:
        """Return an expression for a format's fixed text, given as its tags, words and spaces.

        `placeholders` maps such pieces as NAME to the expressions that replace them. Each piece is
        a lexeme, since the lexer cannot back out of a longer one that starts the same.
        """
        return " ".join((placeholders or {}).get(piece) or self.marker(piece) for piece in markup)

    def text_through(self, end: str, text: str = TEXT) -> str:
        """Return a rule for the expression `text`, through the first spelt-out `end`."""
        return self.define(self.new_name(), f"{text} {literal(end)}", "[lazy]")

    def answer(self, schema: Json) -> str:
        """Match JSON that fits the reply's schema, or raise if that cannot be enforced."""
        self.counted_json(schema)
        schema, fault = _enforceable(schema, _ANSWER_STYLE)
        if fault:
            raise InputError(f"Evener cannot enforce the reply's JSON Schema: {fault}")
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _ANSWER_STYLE})}")

    def gbnf(self, grammar: str) -> str:
        """Return a rule for a grammar in llama.cpp's notation."""
        check_range("The length of the grammar", len(grammar), 0, MAX_GBNF_CHARACTERS)
        self._claim(_BYTES_PER_CHARACTER * len(grammar))
        try:
            rules = gbnf_to_lark(_UNICODE_ESCAPE.sub(_unescaped, grammar))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"Evener cannot read the GBNF grammar: {error}") from None
        rules = rules.removeprefix("%llguidance {}").replace(" /./", " /(?s:.)/")
        if not re.search(r"^(?!start:)[a-z]\w*:", rules, re.MULTILINE):
            # Without recursion it is one regular expression, which no greedy lexeme can cut short.
            rules = re.sub("^start:", "start: WHOLE__\nWHOLE__:", rules, flags=re.MULTILINE)
        return self.rule(f"%lark {{\n{_OPTIONS}\n{rules}\n}}")

    def argument(self, schema: Json, strict: bool) -> str:
        """Return a rule for JSON that fits a schema, spaced as templates print a call's arguments.

        Unless `strict`, llguidance ignores the keywords that it cannot enforce.
        """
        return self.rule(
            f"%json {self.counted_json(schema | {'x-guidance': _argument_style(strict)})}"
        )

    def parameters(self, tool: Tool) -> Json:
        """Return the schema to hold a tool's calls to.

        If its own cannot be enforced, that is any object, or for a strict tool an error.
        """
        schema = {"additionalProperties": False} if tool.parameters is None else tool.parameters
        self.counted_json(schema)
        schema, fault = _enforceable(schema | {"type": "object"}, _argument_style(tool.strict))
        if not fault:
            return schema
        if tool.strict:
            raise InputError(f"Evener cannot enforce the parameters of {tool.name}: {fault}")
        return {"type": "object"}


def literal(text: str) -> str:
    """Return the expression that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Return the Lark expression for a regular expression, with slashes and newlines escaped."""
    escaped = re.sub(
        r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern
    )
    return f"/(?:{escaped})/"


def text_without(literals: Sequence[str]) -> str:
    """Return an expression, for a terminal, that matches any text without these literals in it."""
    return f"{TEXT} & ~({TEXT} ({' | '.join(map(literal, literals))}) {TEXT})"


def _argument_style(strict: bool) -> Json:
    """Return llguidance's JSON options for a tool call's arguments, lenient unless `strict`."""
    return _ARGUMENT_STYLE | {"lenient": not strict}


def _unescaped(found: re.Match[str]) -> str:
    """Rewrite a GBNF Unicode escape, since llguidance's converter mangles one that starts with 0.

    `found` is any backslash escape. Its group 1 is the `uXXXX` or `UXXXXXXXX`, if it has one.
    """
    if not found[1]:
        return found[0]
    code = int(found[1][1:], 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _enforceable(schema: Json, style: Json) -> tuple[Json, str]:
    """Return the schema in a form that llguidance can enforce, and "" or else why there is none.

    `style` holds llguidance's JSON options. If the schema is refused as it is, the choices of each
    `anyOf` that llguidance refuses are dropped.
    """
    if fault := _size_fault(schema):
        return schema, fault
    checks = iter(range(_MAX_CHECKED_CHOICES))

    def is_enforceable(choice: Json) -> bool:
        may_check = next(checks, None) is not None and '"$ref"' not in json.dumps(choice)
        return not (may_check and _fault(choice, style))

    plain = simplified(schema, lambda _: True) or schema
    if not _fault(plain, style):
        return plain, ""
    plain = simplified(schema, is_enforceable) or schema
    return plain, _fault(plain, style)


def _size_fault(schema: Json) -> str:
    """Return how the schema is too large to compile, or "" if it is not."""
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


def _fault(schema: Json, style: Json) -> str:
    """Return why llguidance refuses the schema under the JSON options `style`, or else ""."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema | {"x-guidance": style}))
    except ValueError as error:
        return str(error)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].partition("\n")[0] if failed else ""
