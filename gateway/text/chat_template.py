"""Runs a model's chat template in a sandbox."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import SandboxedEnvironment

from evener.errors import ContextError, InputError
from gateway.text.capabilities import QUESTION, find_capabilities
from gateway.text.chat import EFFORTS, Json
from gateway.text.reasoning import THINK, find_reasoning_format
from gateway.text.tool_calls.formats import find_tool_format

# Some four million tokens. A template may repeat what it is given any number of times.
MAX_PROMPT_CHARACTERS = 2**24


class ChatTemplate:
    """A template, and what trying it shows of what it accepts."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        environment = _Environment(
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

        # Some vision models' templates take a message's content only as a list of parts.
        self._wants_parts = False
        if QUESTION["content"] not in self._attempt(QUESTION):
            self._wants_parts = QUESTION["content"] in self._attempt(_in_parts(QUESTION))
        self.source, self.special_tokens = source or "", special_tokens
        self.tool_format = find_tool_format(self.source)
        self.reasoning_format = find_reasoning_format(self.source)
        self.lists_tools = re.search(r"\btools\b", self.source) is not None
        self.writes_calls = "tool_calls" in self.source
        self._efforts = [
            effort
            for effort in (self.reasoning_format or THINK).efforts
            if self._attempt(QUESTION, enable_thinking=True, reasoning_effort=effort)
        ]
        self.capabilities = find_capabilities(
            self._attempt, takes_tools=self.tool_format is not None
        )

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
        shown = list(map(_in_parts, messages) if self._wants_parts else messages)
        ours = {"messages": shown, "add_generation_prompt": open_reply}
        text = io.StringIO()
        try:
            # It may change what it is given, which later renderings and requests share.
            for part in self._template.generate(_copied(variables | self._given | ours)):
                if text.write(part) and text.tell() > MAX_PROMPT_CHARACTERS:
                    break
            else:
                return text.getvalue()
        except Exception as error:  # it is a program, and may fail in any way on what it is given
            raise InputError(f"The model's chat template refused the messages: {error}") from None
        raise ContextError(f"The prompt is too long: over {MAX_PROMPT_CHARACTERS:,} characters.")

    def _attempt(self, *messages: Json, **variables: Any) -> str:
        try:
            return self.render(messages, {"tools": None} | variables, open_reply=True)
        except InputError:
            return ""


class _Environment(SandboxedEnvironment):
    """Not the immutable sandbox, since some templates append to lists of their own."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Templates join a schema's values to their text as if all were strings."""
        if isinstance(left, str) and isinstance(right, int | float | list | dict | None):
            right = _to_json(right)
        return super().call_binop(context, operator, left, right)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks what to train on, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _in_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _copied(value: Any) -> Any:
    """Copy a JSON value, several times as fast as `copy.deepcopy` does."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
