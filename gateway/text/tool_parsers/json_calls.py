"""Calls as JSON objects of a name and arguments: Qwen's each in tags, and Granite's in a list."""

import contextlib
import json
import re
from collections.abc import Sequence
from types import MappingProxyType

from pydantic_core import from_json

from gateway.text.chat import TOOL_NAME, Json, Tool
from gateway.text.lark import LarkBuilder, literal
from gateway.text.scanner import Parsing, Scanner
from gateway.text.tool_parsers.base import CallSink, ToolParser

_HEAD = re.compile(rf'\{{\s*"name"\s*:\s*"({TOOL_NAME})"\s*,\s*"arguments"\s*:\s*\{{')
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_LIST = "<|tool_call|>"


class QwenJsonParser(ToolParser):
    name = "Qwen JSON"
    openers = MappingProxyType({_OPEN: "\n"})
    markers = (_OPEN, _CLOSE)

    def matches(self, template: str) -> bool:
        return _OPEN in template and '"arguments' in template

    def parse(self, opener: str, scanner: Scanner, sink: CallSink) -> Parsing[bool]:
        if is_call := (yield from _parse_call(scanner, sink)):
            yield from scanner.take(_CLOSE)
        return is_call

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], several: bool) -> str:
        call = rf'{_call_rule(lark, tools)} "\n" {lark.marker(_CLOSE)}'
        return rf'{call} ("\n" {lark.marker(_OPEN)} "\n" {call})*' if several else call


class GraniteParser(ToolParser):
    name = "Granite"
    # Granite 3.1 spells out the first and puts the name last. Its template asks for the second.
    openers = MappingProxyType({_OPEN: "", _LIST: ""})
    markers = (_LIST,)

    def matches(self, template: str) -> bool:
        return _LIST in template

    def parse(self, opener: str, scanner: Scanner, sink: CallSink) -> Parsing[bool]:
        yield from scanner.span()
        yield from scanner.take("[")
        if is_call := (yield from _parse_call(scanner, sink)):
            while (yield from scanner.take(",")):
                if not (yield from _parse_call(scanner, sink)):
                    scanner.rewind()
                    break
            yield from scanner.take("]")
        return is_call

    def grammar(self, lark: LarkBuilder, tools: Sequence[Tool], several: bool) -> str:
        call = _call_rule(lark, tools)
        return f'"[" {call} (", " {call})* "]"' if several else f'"[" {call} "]"'

    def render(self, calls: Sequence[Json]) -> str:
        name_last = [{"arguments": call["arguments"], "name": call["name"]} for call in calls]
        return _OPEN + json.dumps(name_last, ensure_ascii=False)


def _call_rule(lark: LarkBuilder, tools: Sequence[Tool]) -> str:
    def call(tool: Tool) -> str:
        name, arguments = f'"name": "{tool.name}"', '"arguments": '
        value = lark.argument(lark.parameters(tool), tool.strict)
        name_first = f'{literal(f"{{{name}, {arguments}")} {value} "}}"'
        name_last = f"{literal(f'{{{arguments}')} {value} {literal(f', {name}}}')}"
        return f"{name_first} | {name_last}"

    return lark.rule(" | ".join(map(call, tools)))


def _parse_call(scanner: Scanner, sink: CallSink) -> Parsing[bool]:
    """One object and the space around it. Its arguments stream if its name comes first."""
    yield from scanner.span()
    if not (text := (yield from scanner.take("{"))):
        return False
    nesting = _Nesting()
    while char := (yield from scanner.char()):
        text += nesting.add(char)
        if nesting.depth == 2 and char == "{" and (head := _HEAD.fullmatch(text)):
            sink.begin_call(head[1])
            sink.add_arguments(char)
            while nesting.depth > 1 and (char := (yield from scanner.char())):
                sink.add_arguments(nesting.add(char))
            if char:
                sink.end_call()
            yield from scanner.until(("}", "]", _CLOSE), lambda extra: None)
            break
        if not nesting.depth:
            if not _whole_call(text, sink):
                return False
            scanner.forget()
            break
    else:
        return False
    yield from scanner.span()
    return True


def _whole_call(text: str, sink: CallSink) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        call = from_json(text, allow_inf_nan=False)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = from_json(arguments, allow_inf_nan=False)
        if isinstance(name, str) and re.fullmatch(TOOL_NAME, name) and isinstance(arguments, dict):
            sink.begin_call(name)
            sink.add_arguments(json.dumps(arguments, ensure_ascii=False))
            sink.end_call()
            return True
    return False


class _Nesting:
    """How many braces are open, starting from one. Those in strings do not count."""

    def __init__(self) -> None:
        self.depth, self._in_string, self._escaped = 1, False, False

    def add(self, char: str) -> str:
        """Returns it as valid JSON, since models write raw newlines and tabs in strings."""
        written = char
        if self._in_string and char < " ":
            written = ("\\" if self._escaped else "") + json.dumps(char)[1:-1]
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = char == "\\"
        elif char == "{":
            self.depth += 1
        elif char == "}":
            self.depth -= 1
        return written
