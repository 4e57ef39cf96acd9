"""Finds out which messages a chat template accepts, by trying them."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.text.chat import Json

QUESTION = {"role": "user", "content": "?"}

_PROBE = 271828182  # looked for in what the template renders
_ANSWER = {"role": "assistant", "content": "!"}
_INSTRUCTION = {"role": "system", "content": str(_PROBE)}
_FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {}}}
_CALL_ID = "0" * 9  # as Mistral's insist


class Attempt(Protocol):
    def __call__(self, *messages: Json, **variables: Any) -> str:
        """The rendered text, or nothing if the template fails."""


@dataclass(frozen=True)
class Habits:
    takes_system: bool = True
    takes_system_alone: bool = True
    takes_late_system: bool = True
    takes_users_in_a_row: bool = True
    takes_parallel_calls: bool = True
    wants_descriptions: bool = False  # of every tool
    wants_arguments_as_text: bool = False
    wants_null_content: bool = False  # in a turn of calls with no text


def find_habits(attempt: Attempt, takes_tools: bool) -> Habits:
    if not attempt(QUESTION):  # it needs some variable of its own, so trying it shows nothing
        return Habits()

    def shows(*messages: Json, **variables: Any) -> bool:
        text = attempt(*messages, **variables)
        return text != "" and text.count(str(_PROBE)) >= messages.count(_INSTRUCTION)

    def calls(*arguments: Json | str, content: str | None) -> str:
        """The rendering of a turn of calls, if it shows them all."""
        functions = ({"name": "f", "arguments": each} for each in arguments)
        made = [{"id": _CALL_ID, "type": "function", "function": each} for each in functions]
        text = attempt(QUESTION, {"role": "assistant", "content": content, "tool_calls": made})
        return text if text.count(str(_PROBE)) >= len(arguments) else ""

    def shows_call(arguments: Json | str) -> bool:
        return any(calls(arguments, content=content) for content in ("", None))

    as_object = {"n": _PROBE}
    wants_text = not shows_call(as_object) and shows_call(json.dumps(as_object))
    arguments = json.dumps(as_object) if wants_text else as_object
    with_empty, with_null = (calls(arguments, content=content) for content in ("", None))
    # Given an empty content, DeepSeek V3's leave out the calls, or add a turn.
    wants_null = with_null != "" and (with_empty == "" or len(with_null) < len(with_empty))
    two_calls = calls(arguments, arguments, content=None if wants_null else "")
    described = [{"type": "function", "function": _FUNCTION | {"description": ""}}]
    late = (QUESTION, _INSTRUCTION), (_INSTRUCTION, QUESTION, _ANSWER, _INSTRUCTION, QUESTION)
    return Habits(
        takes_system=shows(_INSTRUCTION, QUESTION),
        takes_system_alone=shows(_INSTRUCTION, tools=described if takes_tools else None),
        takes_late_system=all(shows(*messages) for messages in late),
        takes_users_in_a_row=shows(QUESTION, QUESTION),
        takes_parallel_calls=two_calls != "" or not shows_call(arguments),
        wants_descriptions=not shows(QUESTION, tools=[{"type": "function", "function": _FUNCTION}]),
        wants_arguments_as_text=wants_text,
        wants_null_content=wants_null,
    )
