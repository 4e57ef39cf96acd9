"""Runs a model's chat template in a sandbox, and tidies messages into the form it expects."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from evener.errors import InputError
from gateway.text.chat import EFFORTS, Json, Message
from gateway.text.reply import END_THINK, THINK
from gateway.text.tool_parsers import find_tool_parser

_QUESTION = {"role": "user", "content": "?"}
# Claude Code opens its system prompt with this line, and a value in it changes with every request.
# Left in, it would keep any turn from reusing the one before.
_BILLING_LINE = "x-anthropic-billing-header:"


class ChatTemplate:
    """A template, and what trying it shows of what it accepts."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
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
        self.tool_parser = find_tool_parser(self.source)
        self.writes_calls = "tool_calls" in self.source
        late = {"role": "system", "content": "a late instruction"}
        self.takes_late_system = late["content"] in self._attempt([_QUESTION, late])
        self._efforts = [
            effort
            for effort in EFFORTS
            if self._attempt([_QUESTION], enable_thinking=True, reasoning_effort=effort)
        ]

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
        ours = {"messages": messages, "add_generation_prompt": open_reply}
        try:
            return self._template.render(variables | self._given | ours)
        except Exception as error:  # it is a program, and may fail in any way on what it is given
            raise InputError(f"The model's chat template refused the messages: {error}") from None

    def _attempt(self, messages: Sequence[Json], **variables: Any) -> str:
        try:
            return self.render(messages, variables, open_reply=True)
        except InputError:
            return ""


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def normalise_messages(
    messages: Iterable[Message], reasons: bool, takes_late_system: bool
) -> list[Message]:
    """Turns the messages that real clients send into those that chat templates expect."""
    messages = _without_billing(messages)
    if reasons:
        messages = map(_with_reasoning_apart, messages)
    messages = _with_results_in_order(messages)
    return list(messages) if takes_late_system else _with_one_system(messages)


def _without_billing(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role != "system" or not message.content.startswith(_BILLING_LINE):
            yield message
        elif rest := message.content.partition("\n")[2]:
            yield replace(message, content=rest)


def _with_reasoning_apart(message: Message) -> Message:
    """Open WebUI sends earlier reasoning back inside the answer, in its tags."""
    thought, end, answer = message.content.partition(END_THINK)
    if message.role != "assistant" or not end or not thought.lstrip().startswith(THINK):
        return message
    reasoning = message.reasoning or thought.strip().removeprefix(THINK).strip("\n")
    return replace(message, content=answer.lstrip("\n"), reasoning=reasoning)


def _with_results_in_order(messages: Iterable[Message]) -> Iterator[Message]:
    """Templates print no ids, so only its place tells which call a result answers."""
    places: dict[str, int] = {}
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run: Sequence[Message] = list(group)
        if is_result:
            yield from sorted(run, key=lambda result: places.get(result.tool_call_id, len(places)))
        else:
            yield from run
            places = {call.id: place for place, call in enumerate(run[-1].tool_calls)}


def _with_one_system(messages: Iterable[Message]) -> list[Message]:
    """Later instructions join the message before, so that the prompt's start stays as it was.

    A user's message of their own would begin a new turn, at which templates drop the reasoning.
    """
    kept: list[Message] = []
    for message in messages:
        if message.role != "system" or not kept:
            kept.append(message)
        elif kept[-1].role == "assistant":
            kept.append(replace(message, role="user"))
        else:
            kept[-1] = replace(kept[-1], content=f"{kept[-1].content}\n\n{message.content}")
    return kept
