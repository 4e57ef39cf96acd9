"""Runs a model's chat template in a sandbox, and finds out what it accepts."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import SandboxedEnvironment

from evener.errors import InputError
from gateway.text.chat import EFFORTS, Json
from gateway.text.reasoning import THINK, find_reasoning_format
from gateway.text.tool_calls.formats import find_tool_format

_PROBE = "271828182"  # looked for in what a template renders. Mistral's ids have nine characters
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "!"}
_INSTRUCTION = {"role": "system", "content": _PROBE}


class ChatTemplate:
    """A template, and what trying it shows of what it accepts."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        # Some templates append to lists of their own. All that they are given is a copy.
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        self._given = {
            **special_tokens,
            "raise_exception": _refuse,
            "strftime_now": lambda format: datetime.now().strftime(format),
        }
        self._template, self.fault = None, "" if source else "has no chat template"
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateError as error:
            self.fault = f"has a chat template that Evener cannot read ({error})"

        self.source, self.special_tokens = source or "", special_tokens
        self.tool_format = find_tool_format(self.source)
        self.reasoning_format = find_reasoning_format(self.source)
        self.lists_tools = re.search(r"\btools\b", self.source) is not None
        self.writes_calls = "tool_calls" in self.source
        self._efforts = [
            effort
            for effort in (self.reasoning_format or THINK).efforts
            if self._attempt([_QUESTION], enable_thinking=True, reasoning_effort=effort)
        ]
        self._try_roles()
        self._try_calls()

    def nearest_effort(self, effort: str) -> str:
        """Each model knows only some levels, and refuses others. A tie goes to the higher."""
        return min(
            reversed(self._efforts),
            key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)),
            default=effort,
        )

    def render(self, messages: Sequence[Json], variables: Json, open_reply: bool) -> str:
        if self._template is None:
            raise InputError(f"This model {self.fault}. Send it text, at /v1/completions.")
        ours = {"messages": list(messages), "add_generation_prompt": open_reply}
        try:
            return self._template.render(variables | self._given | ours)
        except Exception as error:  # it is a program, and may fail in any way on what it is given
            raise InputError(f"The model's chat template refused the messages: {error}") from None

    def _try_roles(self) -> None:
        tools = [_tool(description="")] if self.tool_format else None
        self.takes_system = _PROBE in self._attempt([_INSTRUCTION, _QUESTION])
        self.takes_system_alone = _PROBE in self._attempt([_INSTRUCTION], tools=tools)
        late = [_QUESTION, _INSTRUCTION], [_QUESTION, _ANSWER, _INSTRUCTION, _QUESTION]
        self.takes_late_system = all(_PROBE in self._attempt(each) for each in late)
        self.takes_users_in_a_row = bool(self._attempt([_QUESTION, _QUESTION]))

    def _try_calls(self) -> None:
        def called(content: str | None, *arguments: Any) -> str:
            functions = ({"name": "f", "arguments": each} for each in arguments)
            calls = [{"id": "0" * 9, "type": "function", "function": each} for each in functions]
            message = {"role": "assistant", "content": content, "tool_calls": calls}
            return self._attempt([_QUESTION, message])

        # DeepSeek's want arguments as text, and null for the content beside them.
        arguments: Any = {"n": int(_PROBE)}
        self.wants_arguments_as_text = not any(
            _PROBE in called(content, arguments) for content in ("", None)
        ) and any(_PROBE in called(content, json.dumps(arguments)) for content in ("", None))
        if self.wants_arguments_as_text:
            arguments = json.dumps(arguments)
        empty, null = called("", arguments), called(None, arguments)
        self.wants_null_content = _PROBE in null and (_PROBE not in empty or len(null) < len(empty))
        content = None if self.wants_null_content else ""
        shown = (called(content, *[arguments] * count).count(_PROBE) for count in (1, 2))
        self.takes_parallel_calls = next(shown) * 2 == next(shown)
        self.wants_descriptions = not self._attempt([_QUESTION], tools=[_tool()])

    def _attempt(self, messages: Sequence[Json], **variables: Any) -> str:
        try:
            return self.render(messages, variables, open_reply=True)
        except InputError:
            return ""


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks what to train on, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _tool(**fields: str) -> Json:
    parameters = {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
