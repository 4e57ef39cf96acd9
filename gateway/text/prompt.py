"""A chat as the tokens of its prompt, and the syntax of the reply that they open."""

import secrets
from dataclasses import dataclass, field, replace

from evener.errors import InputError
from gateway.text.chat import Chat, Json, Message, Tool
from gateway.text.chat_template import normalise_messages
from gateway.text.codec import Codec
from gateway.text.reply import END_THINK, THINK, Reasoning, Syntax
from gateway.text.tokenizer import refuse_far_too_long
from gateway.text.tool_parsers import TOOL_PARSERS


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    last_message_end: int = 0  # where the reply is opened
    syntax: Syntax = field(default_factory=Syntax)
    text: str = ""  # of a chat


def text_prompt(codec: Codec, text: str, context: int) -> Prompt:
    refuse_far_too_long(codec.tokenizer, text, context)
    return Prompt(codec.encode_text(text))


def chat_prompt(codec: Codec, chat: Chat, context: int) -> Prompt:
    template, guard = codec.template, codec.guard
    has_calls = any(message.tool_calls for message in chat.messages)
    if template.source and not template.tool_parser and (chat.callable_tools or has_calls):
        known = ", ".join(parser.name for parser in TOOL_PARSERS)
        raise InputError(
            f"This model's chat template has none of the tool formats that Evener parses "
            f"({known}). Leave out 'tools'."
        )
    if not chat.callable_tools and not _can_forbid_calls(codec):
        chat = replace(chat, tools=(), allowed_tools=())
    try:
        text, opening, reasoning = _render(codec, chat)
    except InputError as error:
        raise InputError(guard.reveal(str(error))) from None
    plain = guard.reveal(text)
    refuse_far_too_long(codec.tokenizer, plain, context)
    tokens = guard.encode(text)

    tool_parser = template.tool_parser if chat.tools else None
    markers = [THINK, END_THINK] if reasoning != "none" else []
    markers += tool_parser.markers if tool_parser else ()
    syntax = Syntax(
        reasoning=reasoning,
        tool_parser=tool_parser,
        tools=chat.callable_tools,
        must_call=chat.tool_choice == "required",
        parallel_calls=chat.parallel_calls,
        withholds_tools=len(chat.callable_tools) < len(chat.tools),
        marker_tokens={m: id for id, m in guard.control_tokens.items() if m in markers},
    )
    return Prompt(tokens, len(tokens) - len(guard.encode(opening)), syntax, plain)


def _can_forbid_calls(codec: Codec) -> bool:
    """If so, tools that may not be called stay in the prompt, whose start can then be reused.

    A model that spells out its opener could be stopped only halfway through it.
    """
    calls = codec.template.tool_parser
    return calls is not None and next(iter(calls.openers)) in codec.guard.control_tokens.values()


def _render(codec: Codec, chat: Chat) -> tuple[str, str, Reasoning]:
    """The prompt's text, the end of it that opens the reply, and whether that reply reasons."""
    template = codec.template
    tidied = normalise_messages(chat.messages, codec.reasons, template.takes_late_system)
    variables = _variables(codec, chat)
    if chat.continues:
        end = secrets.token_hex(16)
        tidied[-1] = replace(tidied[-1], content=tidied[-1].content + end)
        text = template.render([_message(codec, each) for each in tidied], variables, False)
        if end not in text:
            raise InputError("The model's chat template drops the message to be continued.")
        return text.partition(end)[0], "", "none"

    messages = [_message(codec, each) for each in tidied]
    text, closed = (template.render(messages, variables, opens) for opens in (True, False))
    tail = text.rstrip()
    reasoning: Reasoning = "possible" if codec.reasons and not tail.endswith(END_THINK) else "none"
    if tail.endswith(THINK):
        reasoning = "open"
        if variables.get("enable_thinking") is False:  # and this template has no such switch
            text, reasoning = f"{tail}\n\n{END_THINK}\n\n", "none"
    return text, text.removeprefix(closed) if text.startswith(closed) else "", reasoning


def _variables(codec: Codec, chat: Chat) -> Json:
    variables: Json = {}
    if chat.thinking is not None:
        variables["enable_thinking"] = chat.thinking
    if chat.effort:
        variables["reasoning_effort"] = codec.template.nearest_effort(chat.effort)
    variables |= {name: codec.guard.hide(value) for name, value in chat.variables.items()}
    offered = [tool for tool in chat.tools if tool.is_listed]
    return variables | {"tools": [_tool(codec, tool) for tool in offered] or None}


def _tool(codec: Codec, tool: Tool) -> Json:
    stated = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: codec.guard.hide(value) for key, value in stated.items() if value is not None}
    return {"type": "function", "function": function}


def _message(codec: Codec, message: Message) -> Json:
    hide, template = codec.guard.hide, codec.template
    described = {"role": message.role, "content": hide(message.content)}
    if message.reasoning:
        described["reasoning_content"] = hide(message.reasoning)
    if message.tool_call_id:
        described["tool_call_id"] = hide(message.tool_call_id)
    if calls := [
        {"name": codec.guard.hide_name(c.name), "arguments": hide(c.arguments)}
        for c in message.tool_calls
    ]:
        if template.tool_parser and not template.writes_calls:
            described["content"] += template.tool_parser.render(calls)
        described["tool_calls"] = [
            {"id": hide(call.id), "type": "function", "function": function}
            for call, function in zip(message.tool_calls, calls, strict=True)
        ]
    return described
