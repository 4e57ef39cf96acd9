"""Find out which messages a chat template accepts and shows in their place, by trying them."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

from gateway.text.chat import Json

QUESTION = {"role": "user", "content": "173205080?"}

_PROBE = 271828182  # looked for in what the template renders
_PREAMBLE = "141421356"
_ANSWER = {"role": "assistant", "content": "314159265"}
_INSTRUCTION = {"role": "system", "content": str(_PROBE)}
_FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {}}}
_BARE = {"name": "f", "description": ""}
_CALL_ID = "0" * 9  # as Mistral's insist
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "content": "161803398"}


class Attempt(Protocol):
    def __call__(self, *messages: Json, **variables: Any) -> str:
        """Render the messages with these template variables, or return "" if the template fails."""


@dataclass(frozen=True)
class Capabilities:
    """These flags say which sequences of messages a template renders rightly, and what it needs."""

    takes_system: bool = True
    takes_no_user: bool = True
    takes_late_system: bool = True  # a system message after the start, which it leaves there
    takes_system_before_calls: bool = True
    takes_users_in_a_row: bool = True
    takes_reply_first: bool = True
    takes_replies_in_a_row: bool = True
    opens_after_reply: bool = True  # whether it opens a new reply after an assistant's message
    takes_lone_result: bool = True  # a tool's result that follows no call
    takes_parallel_calls: bool = True
    takes_preamble: bool = True  # text before a turn's calls, which it keeps there
    wants_descriptions: bool = False  # of every tool
    wants_parameters: bool = False  # of every tool
    wants_arguments_as_text: bool = False
    wants_null_content: bool = False  # in a turn of calls with no text


def find_capabilities(attempt: Attempt, takes_tools: bool) -> Capabilities:
    """Find out what a chat template accepts, by rendering small chats with `attempt`.

    Each message holds a distinctive number, which is looked for in the text that comes out.
    `takes_tools` is whether the template has a known tool-call format, and so may be offered tools.
    """
    if not attempt(QUESTION):  # it needs some variable of its own, so trying it shows nothing
        return Capabilities()

    def shows(*messages: Json, **variables: Any) -> bool:
        """Return whether each message's text is in the prompt, after that of the one before."""
        text = attempt(*messages, **variables)
        position = 0
        for message in messages:
            if (found := text.find(message["content"] or "", position)) < 0:
                return False
            position = found + len(message["content"] or "")
        return text != ""

    def turn(*arguments: Json | str, content: str | None) -> Json:
        """Return an assistant's message with one tool call for each of `arguments`."""
        functions = ({"name": "f", "arguments": each} for each in arguments)
        made = [{"id": _CALL_ID, "type": "function", "function": each} for each in functions]
        return {"role": "assistant", "content": content, "tool_calls": made}

    def calls(*arguments: Json | str, content: str | None) -> str:
        """Return the rendering of a turn of calls, if it shows them all."""
        text = attempt(QUESTION, turn(*arguments, content=content))
        return text if text.count(str(_PROBE)) >= len(arguments) else ""

    def shows_call(arguments: Json | str) -> bool:
        return any(calls(arguments, content=content) for content in ("", None))

    as_object = {"n": _PROBE}
    wants_text = not shows_call(as_object) and shows_call(json.dumps(as_object))
    arguments = json.dumps(as_object) if wants_text else as_object
    with_empty = calls(arguments, content="")
    with_null = calls(arguments, content=None)
    # Given an empty content, DeepSeek V3's leave out the calls, or add a turn.
    wants_null = with_null != "" and (with_empty == "" or len(with_null) < len(with_empty))
    no_text = None if wants_null else ""
    writes_calls = shows_call(arguments)
    call = turn(arguments, content=no_text)
    answered = attempt(QUESTION, turn(arguments, content=_PREAMBLE), _RESULT, _ANSWER, QUESTION)
    described = [{"type": "function", "function": _FUNCTION | {"description": ""}}]
    tools = described if takes_tools else None
    late = (QUESTION, _INSTRUCTION), (_INSTRUCTION, QUESTION, _ANSWER, _INSTRUCTION, QUESTION)
    return Capabilities(
        takes_system=shows(_INSTRUCTION, QUESTION),
        takes_no_user=shows(_INSTRUCTION, tools=tools),
        takes_late_system=all(shows(*messages) for messages in late),
        takes_system_before_calls=not writes_calls
        or attempt(_INSTRUCTION, QUESTION, call, _RESULT).count(str(_PROBE)) != 1,
        takes_users_in_a_row=shows(QUESTION, QUESTION),
        takes_reply_first=shows(_ANSWER, QUESTION)
        and (not writes_calls or str(_PROBE) in attempt(call, _RESULT, QUESTION, tools=tools)),
        takes_replies_in_a_row=shows(QUESTION, _ANSWER, _ANSWER, QUESTION),
        opens_after_reply=not attempt(QUESTION, _ANSWER, QUESTION).startswith(
            attempt(QUESTION, _ANSWER)
        ),
        takes_lone_result=shows(QUESTION, _RESULT),
        takes_parallel_calls=not writes_calls or calls(arguments, arguments, content=no_text) != "",
        takes_preamble=not writes_calls or _PREAMBLE in answered.partition(str(_PROBE))[0],
        wants_descriptions=not shows(QUESTION, tools=[{"type": "function", "function": _FUNCTION}]),
        wants_parameters=not shows(QUESTION, tools=[{"type": "function", "function": _BARE}]),
        wants_arguments_as_text=wants_text,
        wants_null_content=wants_null,
    )
