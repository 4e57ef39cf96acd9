"""Calls in the tags of Qwen3-Coder, Qwen3.5 and later, where strings stand bare.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Only a tool's schema can tell the number 1 from the string "1".
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

from pydantic_core import from_json

from evener.errors import InputError
from gateway.text.chat import TOOL_NAME, Json, Tool
from gateway.text.lark import TEXT, LarkBuilder, literal, regex, text_without
from gateway.text.scanner import Parsing, Scanner
from gateway.text.tool_parsers.base import CallSink, ToolParser

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_AFTER_VALUE = (_PARAMETER, _END_FUNCTION, _CLOSE)
_END_CALL = f"{_END_FUNCTION}\n{_CLOSE}"
_VALUE_ENDS = (_END_PARAMETER, _END_CALL)  # models sometimes forget the first
_NAME, _KEY = re.compile(TOOL_NAME), re.compile(r"[^>]*")

# The templates print earlier calls' values as Python does, and models follow suit.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_KEYED_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


class QwenXmlParser(ToolParser):
    name = "Qwen XML"
    # Qwen3-Coder often leaves out the outer tag after some text.
    openers = MappingProxyType({_OPEN: f"\n{_FUNCTION}", _FUNCTION: ""})
    markers = (_OPEN, _CLOSE)

    def matches(self, template: str) -> bool:
        return _OPEN in template and _PARAMETER in template

    def parse(self, opener: str, scanner: Scanner, sink: CallSink) -> Parsing[bool]:
        if opener == _OPEN:
            yield from scanner.span()
            if not (yield from scanner.take(_FUNCTION)):
                return False
        name = yield from scanner.span(_NAME)
        is_name = name in sink.tools or (name and opener == _OPEN)
        if not is_name or not (yield from scanner.take(">")):
            return False
        yield from scanner.span()
        if not (tag := (yield from scanner.take(*_AFTER_VALUE))):
            return False
        schema = (sink.tools[name].parameters if name in sink.tools else None) or {}
        sink.begin_call(name)
        sink.add_arguments("{")
        separator = ""
        while tag == _PARAMETER:
            key = yield from scanner.span(_KEY)
            yield from scanner.take(">")
            yield from scanner.take("\n")
            sink.add_arguments(f"{separator}{_quoted(key)}: ")
            types = {
                _type_of(each) for each in _options_of(_properties_of(schema).get(key), schema)
            }
            tag, separator = (yield from _parse_argument(scanner, sink, types)), ", "
        # A call that was cut short stays open, so that no client can mistake it for a whole one.
        if tag:
            sink.add_arguments("}")
            sink.end_call()
        yield from scanner.span()
        yield from scanner.take(_CLOSE)
        return True

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], several: bool) -> str:
        function = lark.rule(" | ".join(_function(lark, tool) for tool in tools))
        call = f"{function} {lark.marker(_CLOSE)}"
        another = rf'"\n" {lark.marker(_OPEN)} {literal(self.openers[_OPEN])} {call}'
        return f"{call} ({another})*" if several else call


def _parse_argument(scanner: Scanner, sink: CallSink, types: set[str | None]) -> Parsing[str]:
    """Returns the tag after it. A string streams; any other value must be whole to be typed."""
    if types == {"string"}:
        sink.add_arguments('"')
        tag = yield from _parse_value(scanner, lambda text: sink.add_arguments(_quoted(text)[1:-1]))
        sink.add_arguments('"' if tag else "")
        return tag
    parts: list[str] = []
    if tag := (yield from _parse_value(scanner, parts.append)):
        sink.add_arguments(_typed("".join(parts), types))
    return tag


def _parse_value(scanner: Scanner, emit: Callable[[str], None]) -> Parsing[str]:
    """A value may hold its own end tag, which counts only before another of the call's tags."""
    ends = [newline + end for end in _VALUE_ENDS for newline in ("\n", "")]
    while end := (yield from scanner.until(ends, emit)):
        if end.endswith(_END_CALL):
            return _END_FUNCTION
        yield from scanner.span()
        if tag := (yield from scanner.take(*_AFTER_VALUE)):
            return tag
        emit(end)
        scanner.rewind()
    return ""


def _typed(text: str, types: set[str | None]) -> str:
    as_json = _PYTHON_WORDS.get(text.strip(), text.strip())
    with contextlib.suppress(ValueError):
        kind = _JSON_TYPES[type(from_json(as_json, allow_inf_nan=False))]
        if kind != "string" and (kind in types or "string" not in types):
            return as_json
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _function(lark: LarkBuilder, tool: Tool) -> str:
    schema = lark.parameters(tool)
    properties, required = _properties_of(schema), schema.get("required", ())

    def parameter(key: str, of_value: Any, times: str) -> str:
        values = " | ".join(
            _value(lark, each, schema, tool) for each in _options_of(of_value, schema)
        )
        return rf'({literal(_PARAMETER)} {key} ">\n" ({values})){times}' if values else ""

    parameters = [
        parameter(literal(key), properties.get(key), "" if key in required else "?")
        for key in {**properties, **dict.fromkeys(required)}
    ] or [parameter(regex(TOOL_NAME), schema.get("additionalProperties"), "*")]
    return " ".join([literal(f"{tool.name}>\n"), *parameters, literal(f"{_END_FUNCTION}\n")])


def _value(lark: LarkBuilder, option: Json, root: Json, tool: Tool) -> str:
    """One kind of value and its end tag."""
    end = f"\n{_END_PARAMETER}\n"
    if isinstance(option.get("const"), str):
        return literal(option["const"] + end)
    if _type_of(option) not in ("string", None):
        return f"{lark.argument(_standalone(option, root), tool.strict)} {literal(end)}"
    conditions = [text_without(_VALUE_ENDS)]
    if "minLength" in option or "maxLength" in option:
        low, high = option.get("minLength", 0), option.get("maxLength", "")
        conditions.append(regex(f"(?s:.){{{low},{high}}}"))
    if tool.strict and (pattern := option.get("pattern")):
        core, anchors_end = re.subn(r"(?<!\\)\$$", "", pattern.removeprefix("^"))
        before = "" if pattern.startswith("^") else TEXT
        conditions.append(f"({before} {regex(core)} {'' if anchors_end else TEXT})")
    if tool.strict and (unheld := {"format", "allOf"} & option.keys()):
        raise InputError(
            f"This model writes strings bare, so Evener cannot hold {tool.name} to "
            f"'{min(unheld)}'. Use a pattern, or leave out 'strict'."
        )
    return lark.terminal(f"({' & '.join(conditions)}) {literal(end)}")


def _properties_of(schema: Json) -> Json:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _options_of(schema: Any, root: Json) -> Iterator[Json]:
    """A schema as alternatives that each have one type at most. It may be malformed, or loop."""
    pending, followed = [schema], set[str]()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            yield from [] if schema is False else [{}]
            continue
        rest = dict(schema)
        if isinstance(path := rest.pop("$ref", None), str):
            options = [] if path in followed else [_target(path, root)]
            followed.add(path)
        elif isinstance(values := rest.pop("enum", None), list):
            options = [{"const": value, "type": _JSON_TYPES[type(value)]} for value in values]
        elif isinstance(rest.get("type"), list):
            options = [{"type": each} for each in rest.pop("type")]
        elif not isinstance(options := rest.pop("anyOf", None) or rest.pop("oneOf", None), list):
            yield schema
            continue
        pending += [rest | each if isinstance(each, dict) else each for each in options]


def _target(path: str, root: Json) -> Any:
    target: Any = root
    for step in path.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _type_of(option: Json) -> str | None:
    kind = _JSON_TYPES[type(option["const"])] if "const" in option else option.get("type")
    return "number" if kind == "integer" else kind if isinstance(kind, str) else None


def _standalone(part: Json, root: Json) -> Json:
    """Part of a schema as a document of its own, whose references mean what they did."""
    if '"$ref"' not in json.dumps(part):
        return part
    return {**_repointed(part), "$defs": {"root": _repointed(root)}}


def _repointed(value: Any, keyword: str = "") -> Any:
    if keyword == "$ref" and isinstance(value, str):
        return re.sub(r"^#(?=/|$)", "#/$defs/root", value)
    if keyword in ("const", "enum") or not isinstance(value, list | dict):
        return value
    if isinstance(value, list):
        return [_repointed(each) for each in value]
    if keyword in _KEYED_BY_NAME:
        return {name: _repointed(each) for name, each in value.items()}
    # An id would make the pointers below it start from there.
    return {key: _repointed(each, key) for key, each in value.items() if key != "$id"}
