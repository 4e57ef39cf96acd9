"""Build the grammar of calls in any format. Its size is linear in that of the tools' schemas."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from evener.errors import InputError
from gateway.text.chat import TOOL_NAME, Json, Tool
from gateway.text.lark import TEXT, LarkBuilder, literal, regex, text_without
from gateway.text.markup import ARGUMENTS, ID, IS_STRING, KEY, NAME, VALUE, Pieces, pieces, split_at
from gateway.text.tool_calls.formats import JSON, ToolFormat, lead
from gateway.text.tool_calls.schema import (
    MAX_OPTIONS,
    ToolSchema,
    constraints,
    properties_of,
    required_of,
    type_of,
)
from gateway.text.tool_calls.string_formats import STRING_FORMATS

_ID = "/[0-9A-Za-z]{1,9}/"
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_.-]*/"
_JSON_STRING = {"type": "string"}
_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
# What llguidance enforces in JSON, and these rules do not.
_UNENFORCED_KEYWORDS = frozenset(
    {"allOf", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
)


class CallGrammar:
    """This class builds the expressions that match a run of calls, to the end of the reply."""

    def __init__(
        self, lark: LarkBuilder, format: ToolFormat, tools: Sequence[Tool], several: bool
    ) -> None:
        """Add the rules for calls to `tools` to `lark`. `several` allows more than one call.

        Each of `_runs` is one way to write the calls: its opening markup, and an expression for the
        rest.
        """
        self._lark = lark
        self._format = format
        arguments = {tool.name: _arguments(lark, format, tool) for tool in tools}
        bodies = {call: self._body(call, arguments) for call in format.calls}
        call = lark.rule(" | ".join(f"{lark.markup(lead(c))} {bodies[c]}" for c in bodies))
        more = f"({lark.markup(pieces(format.separator))} {call})*"
        end = lark.markup(pieces(format.end))
        rest = f"{more} {end}" if several and format.is_parallel else end
        self._runs = [
            (pieces(begin) + lead(call), f"{body} {rest}")
            for begin in format.begins
            for call, body in bodies.items()
        ]

    def whole(self) -> str:
        """Return a rule that matches a reply's tool calls, from their opening markup to the end."""
        return self._any(self._runs)

    def after(self, opener: str) -> str:
        """Match the rest of the calls, once the model has written this opening tag."""
        runs = ((markup, rest) for markup, rest in self._runs if opener in markup)
        return self._any((markup[markup.index(opener) + 1 :], rest) for markup, rest in runs)

    def _any(self, runs: Iterable[tuple[Pieces, str]]) -> str:
        """Return a rule that matches any of `runs`: some fixed markup, then a Lark expression."""
        return self._lark.rule(
            " | ".join(f"{self._lark.markup(markup)} {rest}" for markup, rest in runs)
        )

    def _body(self, call: str, arguments: dict[str, str]) -> str:
        """Return a rule for a call to any tool in the markup `call`, from its first placeholder on.

        `arguments` maps each tool's name to the rule for its arguments.
        """
        markup = pieces(call)[len(lead(call)) :]
        bodies = (
            self._lark.markup(markup, {NAME: literal(name), ARGUMENTS: rule, ID: _ID})
            for name, rule in arguments.items()
        )
        return self._lark.rule(" | ".join(bodies))


def _arguments(lark: LarkBuilder, format: ToolFormat, tool: Tool) -> str:
    """Return the rule that matches a tool's arguments in this format."""
    schema = lark.parameters(tool)
    if format.notation == JSON and not format.parameter:
        return lark.argument(schema, tool.strict)
    return _ArgumentRules(lark, format, tool, ToolSchema(schema)).build()


class _ArgumentRules:
    """These rules come from a schema, for formats whose arguments are not one JSON document.

    Equal parts of the schema share a rule, so a reference costs one name. Rules are written from
    a queue, since references may nest without bound.
    """

    def __init__(
        self, lark: LarkBuilder, format: ToolFormat, tool: Tool, schema: ToolSchema
    ) -> None:
        """Prepare to write the Lark rules for one tool's arguments, as `format` spells them."""
        self._lark = lark
        self._format = format
        self._tool = tool
        self._schema = schema
        self._notation = format.notation
        self._names: dict[tuple[str, str], str] = {}  # of rules, by writing method and schema
        self._queue: list[tuple[str, Callable[[Json], str], Json]] = []

    def build(self) -> str:
        """Write all the rules, and return the name of the one for the whole arguments."""
        start = self._rule(
            self._parameters if self._format.parameter else self._value, self._schema.root
        )
        while self._queue:
            name, write, schema = self._queue.pop()
            self._lark.define(name, self._body(write, schema))
        return start

    def _rule(self, write: Callable[[Json], str], schema: Any) -> str:
        """Return the name of the rule for a schema, and queue that rule if it is new.

        `write` gives the expression for a schema that has a single type.
        """
        schema = constraints(schema)
        if len(self._names) > MAX_OPTIONS:
            raise InputError(f"The schema of {self._tool.name} has too many choices to enforce.")
        if (key := (write.__name__, self._lark.counted_json(schema))) not in self._names:
            self._names[key] = self._lark.new_name()
            self._queue.append((self._names[key], write, schema))
        return self._names[key]

    def _body(self, write: Callable[[Json], str], schema: Json) -> str:
        """Return the Lark expression for a schema: a choice of rules, if it has alternatives.

        `write` gives the expression for a schema of a single type. A value in plain JSON with no
        `$ref` is left to llguidance whole.
        """
        if write == self._value and self._notation == JSON and '"$ref"' not in json.dumps(schema):
            return self._lark.argument(schema, self._tool.strict)
        if options := self._schema.alternatives(schema):
            return " | ".join(self._rule(write, option) for option in options)
        if options is not None:
            self._refuse("a choice of nothing")
        for keyword in sorted(_UNENFORCED_KEYWORDS & schema.keys()):
            self._refuse(f"'{keyword}'")
        return write(schema)

    def _parameters(self, schema: Json) -> str:
        """Return an expression for an object's members, each as in `<parameter=KEY>VALUE...`."""
        head = self._parameter_head()[0]

        def parameter(key: str | None, of_value: Any) -> str:
            written = regex(TOOL_NAME) if key is None else literal(key)
            return f"{self._lark.markup(head, {KEY: written})} {self._rule(self._bare, of_value)}"

        return self._members(schema, parameter, separator="")

    def _parameter_head(self) -> tuple[Pieces, Pieces]:
        """Split the markup before a parameter's value at its IS_STRING flag, if it has one.

        DeepSeek's `<parameter name="KEY" string="IS_STRING">` has one, for `true` or `false`. The
        first part is the same for every type of value. The second starts with the flag or is empty.
        """
        head = split_at(self._format.parameter, VALUE)[0]
        cut = head.index(IS_STRING) if IS_STRING in head else len(head)
        return head[:cut], head[cut:]

    def _bare(self, schema: Json) -> str:
        """Return an expression for a tagged parameter's value and its end tag.

        A string has no quotes there. If the format flags strings as `true` or `false`, the
        expression starts at that flag.
        """
        markup = self._lark.markup
        before_end, end, after_end = self._format.value_end
        typing = self._parameter_head()[1]
        kind = type_of(schema)
        options = []
        if kind in ("string", None):
            flag = markup(typing, {IS_STRING: literal("true")})
            ending = markup(pieces(after_end))
            options.append(f"{flag} {self._string(schema, before_end, end)} {ending}")
        if kind != "string" and (kind or typing):
            flag = markup(typing, {IS_STRING: literal("false")})
            ending = markup(pieces(before_end + end + after_end))
            options.append(f"{flag} {self._rule(self._value, schema)} {ending}")
        return " | ".join(options)

    def _value(self, schema: Json) -> str:
        """Return an expression for a value of a single-typed schema, in the format's notation."""
        notation = self._notation
        kind = type_of(schema)
        if "const" in schema and notation == JSON:
            return literal(JSON.write(schema["const"]))
        if kind is None:
            return self._rule(self._value, schema | _ANY_TYPE)
        if kind == "string" and notation != JSON:
            return f"{self._lark.marker(notation.quote)} {self._string(schema, '', notation.quote)}"
        if kind == "array":
            return f'"[" {self._items(_without_const(schema))} "]"'
        if kind == "object":
            members = self._members(_without_const(schema), self._member, literal(notation.comma))
            return f'"{{" {members} "}}"'
        scalar = {key: value for key, value in schema.items() if '"$ref"' not in json.dumps(value)}
        return self._lark.argument(scalar, self._tool.strict)

    def _member(self, key: str | None, of_value: Any) -> str:
        """Match a key, or any key for None, and then a value of the schema `of_value`."""
        if key is not None:
            written = literal(self._notation.key(key))
        else:
            any_key = self._rule(self._value, _JSON_STRING) if self._notation == JSON else _BARE_KEY
            written = f"{any_key} {literal(self._notation.colon)}"
        return f"{written} {self._rule(self._value, of_value)}"

    def _members(
        self, schema: Json, member: Callable[[str | None, Any], str], separator: str
    ) -> str:
        """Match an object's listed members in order, or any members if none is listed.

        `member` gives the expression for one from its key, which is None for any, and its schema.
        """
        required = set(required_of(schema))
        others = schema.get("additionalProperties")
        listed = properties_of(schema)
        listed = listed | {key: others for key in required_of(schema) if key not in listed}
        if not listed and others is not False:
            each = self._lark.rule(member(None, others))
            return f"({each} ({separator} {each})*)?"
        # The rules are built from the last member back.
        some = ""  # matches one or more of the members from here on
        rest = ""  # matches what may follow the member before those
        may_end = True  # whether all of those are optional
        for key in reversed(self._notation.keys(listed)):
            if listed[key] is not False:
                may_skip = some and key not in required
                written = f"{member(key, listed[key])} {rest}"
                some = self._lark.rule(f"{written} | {some}" if may_skip else written)
                may_end = may_end and key not in required
                rest = f"({separator} {some})?" if may_end else f"{separator} {some}"
        return f"{some}?" if some and may_end else some

    def _items(self, schema: Json) -> str:
        """Match an array's items, without its brackets."""
        comma = literal(self._notation.comma)
        low = _count(schema, "minItems") or 0
        high = _count(schema, "maxItems")
        if isinstance(leading := schema.get("prefixItems"), list) and leading:
            if low > len(leading):
                self._refuse("more items than its 'prefixItems'")
            return f" {comma} ".join(self._rule(self._value, each) for each in leading[:high])
        if high == 0 or schema.get("items") is False:
            return ""
        item = self._rule(self._value, schema.get("items"))
        max_more = "" if high is None else high - 1
        items = (
            f"{item} ({comma} {item}){{{max(low - 1, 0)},{max_more}}}" if max_more != 0 else item
        )
        return items if low else f"({items})?"

    def _string(self, schema: Json, before_end: str, end: str) -> str:
        """Return an expression for a string that has no escapes, through the tag `end`.

        `before_end` is the white space that the format puts between the two.
        """
        if isinstance(schema.get("const"), str):
            text = literal(schema["const"])
        else:
            text = f"({' & '.join([text_without([end]), *self._conditions(schema)])})"
        if self._lark.is_token(end):
            return self._lark.text_through_token(end, f"{text} {literal(before_end)}")
        return self._lark.terminal(f"{text} {literal(before_end + end)}")

    def _conditions(self, schema: Json) -> Iterator[str]:
        """Yield the expressions that a string must all match, from its JSON Schema.

        Its length always counts, and for a strict tool so do its `pattern` and its `format`.
        """
        low = _count(schema, "minLength") or 0
        high = _count(schema, "maxLength")
        if low or high is not None:
            yield regex(f"(?s:.){{{low},{'' if high is None else high}}}")
        if not self._tool.strict:
            return
        if isinstance(pattern := schema.get("pattern"), str) and pattern:
            core, anchors_end = re.subn(r"(?<!\\)\$$", "", pattern.removeprefix("^"))
            before = "" if pattern.startswith("^") else TEXT
            yield f"({before} {regex(core)} {'' if anchors_end else TEXT})"
        if (name := str(schema.get("format", ""))) in STRING_FORMATS:
            yield regex(STRING_FORMATS[name])
        elif name:
            self._refuse(f"the format '{name}'")

    def _refuse(self, what: str) -> None:
        """Raise that `what`, a feature of the schema, cannot be enforced, if the tool is strict."""
        if self._tool.strict:
            raise InputError(
                f"This model does not write its calls as JSON, so Evener cannot hold "
                f"{self._tool.name} to {what}. Simplify its schema, or leave out 'strict'."
            )


def _count(schema: Json, keyword: str) -> int | None:
    """Return a schema's limit such as `minItems`, if it has one that is a number."""
    return int(count) if isinstance(count := schema.get(keyword), int | float) else None


def _without_const(schema: Json) -> Json:
    """Rewrite the schema of a constant array or object as one with a constant for each member.

    Any other schema is returned as it is.
    """
    if isinstance(const := schema.get("const"), list):
        return {"prefixItems": [{"const": each} for each in const], "items": False}
    if isinstance(const, dict):
        properties = {key: {"const": each} for key, each in const.items()}
        return {"properties": properties, "required": [*const], "additionalProperties": False}
    return schema
