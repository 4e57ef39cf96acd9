"""Turn a chat into the tokens of its prompt, and the syntax of the reply that they open."""

import itertools
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from evener.errors import InputError
from evener.pipeline.images import PromptImage
from gateway.text.chat import Chat, Json, Message, ToolCall
from gateway.text.checkpoints import message_ends, system_end
from gateway.text.codec import Codec
from gateway.text.images import IMAGE_MARK
from gateway.text.messages import normalise_messages
from gateway.text.reasoning import THINK, ReasoningFormat
from gateway.text.reply import Reasoning, Syntax
from gateway.text.tokenizer import refuse_far_too_long
from gateway.text.tool_calls.formats import TOOL_FORMATS, ToolFormat

_MARK = secrets.token_hex(16)


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    checkpoint_positions: tuple[int, ...] = ()  # ascending: where later prompts may diverge
    syntax: Syntax = field(default_factory=Syntax)
    text: str = ""  # of a chat
    images: Sequence[PromptImage] = ()  # in the order of their tokens, with repeats


def text_prompt(codec: Codec, text: str, context: int) -> Prompt:
    """Tokenise a plain prompt, or raise if it is far longer than `context` tokens."""
    refuse_far_too_long(codec.tokenizer, text, context)
    return Prompt(codec.encode_text(text))


def chat_prompt(codec: Codec, chat: Chat, context: int, cache_salt: str | None = None) -> Prompt:
    """Render and tokenise a chat, and work out the syntax of the reply that it opens.

    Raise if it is far longer than `context` tokens. Earlier rendering and tokenising is reused
    among chats with the same `cache_salt`, unless that is None.
    """
    template = codec.template
    guard = codec.guard
    has_calls = any(message.tool_calls for message in chat.messages)
    if template.source and not template.tool_format and (chat.callable_tools or has_calls):
        known = ", ".join(format.name for format in TOOL_FORMATS)
        raise InputError(
            f"This model's chat template has none of the tool formats that Evener parses "
            f"({known}). Serve it with a --chat-template-file that has one, or leave out 'tools'."
        )
    if not chat.callable_tools and not _can_forbid_calls(codec):
        chat = replace(chat, tools=(), allowed_tools=())
    renderer = _Renderer(codec, chat, cache_salt)
    try:
        text, reasoning = renderer.prompt()
    except InputError as error:
        raise type(error)(guard.reveal(str(error))) from None
    offsets = renderer.checkpoint_offsets(text)
    tokens, positions = codec.token_cache.encode(text, offsets, context, cache_salt, chat.images)
    images = [chat.images[mark] for mark in IMAGE_MARK.findall(text)] if chat.images else []

    tool_format = template.tool_format if chat.tools else None
    # An answer that is continued has all of its framing behind it.
    marks = codec.reasoning_format if codec.reasoning_format and not chat.continues else THINK
    markers = marks.tags if reasoning != "none" or marks.framing else ()
    markers += tool_format.tokens if tool_format else ()
    syntax = Syntax(
        reasoning=reasoning,
        reasoning_format=marks,
        follows_reasoning=text.endswith(marks.end),
        tool_format=tool_format,
        tools=chat.callable_tools,
        must_call=chat.tool_choice == "required",
        parallel_calls=chat.parallel_calls,
        withholds_tools=len(chat.callable_tools) < len(chat.tools),
        marker_tokens={m: id for id, m in guard.control_tokens.items() if m in markers},
    )
    return Prompt(tokens, tuple(sorted(positions - {0})), syntax, guard.reveal(text), images)


def _can_forbid_calls(codec: Codec) -> bool:
    """Return whether the model's tool calls open with one token, which a mask can forbid.

    If so, tools that may not be called stay in the prompt, whose start can then be reused. A model
    that spells out its opening tag could be stopped only halfway through it.
    """
    format = codec.template.tool_format
    return format is not None and format.starts[0] in codec.guard.control_tokens.values()


class _Renderer:
    """A renderer renders a chat, and other messages with that chat's tools and variables."""

    def __init__(self, codec: Codec, chat: Chat, cache_salt: str | None) -> None:
        self._codec = codec
        self._chat = chat
        self._salt = cache_salt
        self._variables = _variables(codec, chat, cache_salt)
        self._messages = self._normalised(chat.messages, chat.opens_reply and not chat.continues)

    def prompt(self) -> tuple[str, Reasoning]:
        """Return the prompt's text, and whether reasoning is then "open", "possible" or "none"."""
        return self._prompt(self._messages)

    def checkpoint_offsets(self, text: str) -> list[int]:
        """Return the offsets in the prompt's text at which later prompts are likely to diverge."""
        offsets = message_ends(text, self._messages, self._attempt, self._attempt_prompt)
        system = list(itertools.takewhile(lambda each: each.role == "system", self._chat.messages))
        if system or self._variables["tools"]:
            offsets.append(system_end(text, system, lambda m: self._attempt(self._normalised(m))))
        return offsets

    def _prompt(self, messages: Sequence[Message]) -> tuple[str, Reasoning]:
        """Return the messages' prompt, and whether reasoning is then "open", "possible" or "none".

        If the chat continues its last message, the prompt is cut where that message's text ends.
        """
        if not (self._chat.continues or self._chat.opens_reply):
            return self._render(messages, open_reply=False), "none"
        if not self._chat.continues:
            text = self._render(messages, open_reply=True)
            is_wanted = self._variables.get("enable_thinking") is not False
            return _with_reasoning(text, self._codec.reasoning_format, is_wanted)
        *earlier, last = messages
        end = secrets.token_hex(16)
        text = self._render([*earlier, replace(last, content=last.content + end)], open_reply=False)
        if end not in text:
            raise InputError("The model's chat template drops the message to be continued.")
        return text.partition(end)[0], "none"

    def _normalised(self, messages: Sequence[Message], open_reply: bool = False) -> list[Message]:
        """Return the messages in the form that the template needs.

        `open_reply` is whether a reply is to follow them.
        """
        reasons = self._codec.reasoning_format is not None
        return normalise_messages(messages, self._codec.template, reasons, open_reply)

    def _render(self, messages: Sequence[Message], open_reply: bool) -> str:
        """Render the messages, and add any tool list or text before calls that the template omits.

        `open_reply` is transformers' `add_generation_prompt`.
        """
        template = self._codec.template
        tools = self._variables["tools"]
        described = [each.derived(_message, self._codec) for each in messages]
        if tools and template.tool_format and not template.lists_tools:
            described = _with_tools_described(described, tools, template.tool_format)
        if not template.tool_format or template.capabilities.takes_preamble:
            return template.render(described, self._variables, open_reply, self._salt)
        return self._render_with_preambles(described, template.tool_format, open_reply)

    def _render_with_preambles(
        self, messages: list[Json], format: ToolFormat, open_reply: bool
    ) -> str:
        """Render messages with a template that drops or moves the text before a turn's tool calls.

        Each such text is taken out, and put back before the calls as the model wrote it. The
        message's index, between two secret marks before the first call's name, shows where.
        """
        template = self._codec.template
        no_text = None if template.capabilities.wants_null_content else ""
        preambles = {}
        for index, message in enumerate(messages):
            if message.get("tool_calls") and message["content"]:
                preambles[str(index)] = message["content"]
                first, *later = message["tool_calls"]
                name = f"{_MARK}{index}{_MARK}{first['function']['name']}"
                first = first | {"function": first["function"] | {"name": name}}
                messages[index] = message | {"content": no_text, "tool_calls": [first, *later]}
        parts = template.render(messages, self._variables, open_reply, self._salt).split(_MARK)
        texts = parts[::2]
        for number, index_text in enumerate(parts[1::2]):
            if preamble := preambles.pop(index_text, ""):  # a result may repeat its call's name
                texts[number] = format.with_preamble(texts[number], preamble)
        return "".join(texts)

    def _attempt(self, messages: Sequence[Message]) -> str:
        """Return the messages as text with no reply opened, or "" if the template refuses them."""
        try:
            return self._render(messages, open_reply=False)
        except InputError:
            return ""

    def _attempt_prompt(self, messages: Sequence[Message]) -> str:
        """Return the messages' whole prompt, or "" if the template refuses them."""
        try:
            return self._prompt(messages)[0]
        except InputError:
            return ""


def _with_reasoning(
    text: str, marks: ReasoningFormat | None, is_wanted: bool
) -> tuple[str, Reasoning]:
    """Return the prompt's text, and whether the reply's reasoning is "open", "possible" or "none".

    `marks` are the model's tags around reasoning. If reasoning is not wanted and the model would
    reason anyway, an empty block of it is added to the text.
    """
    tail = text.rstrip()
    if marks is None or tail.endswith(marks.end):
        return text, "none"
    if tail.endswith(marks.start):
        return (text, "open") if is_wanted else (tail + marks.after_end + marks.closing, "none")
    if marks.is_required and not is_wanted:
        return text + marks.start + marks.closing, "none"
    return text, "possible"


def _variables(codec: Codec, chat: Chat, cache_salt: str | None) -> Json:
    """Return the chat's variables for the template, with its tools among them.

    Control tokens such as `<|im_end|>` in the client's values are hidden behind placeholders, so
    that they stay plain text. Work on tools is shared with requests of the same `cache_salt`.
    """
    variables: Json = {}
    if chat.thinking is not None:
        variables["enable_thinking"] = chat.thinking
    if chat.effort:
        variables["reasoning_effort"] = codec.template.nearest_effort(chat.effort)
    variables |= {name: codec.guard.hide(value) for name, value in chat.variables.items()}
    if "enable_thinking" in variables:
        variables.setdefault("thinking", variables["enable_thinking"])  # DeepSeek's name for it
    tools = [codec.tool_listing.describe(tool, cache_salt) for tool in chat.tools if tool.is_listed]
    return variables | {"tools": tools or None}


def _with_tools_described(
    messages: list[Json], tools: Sequence[Json], format: ToolFormat
) -> list[Json]:
    """List the tools in the system message, for templates like DeepSeek's that do not list them."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.write([{"name": "tool_name", "arguments": {"parameter": "value"}}])
    text = (
        f"## Tools\n\nYou may call these:\n\n{listed}\n\nWrite calls exactly like this:\n{example}"
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _message(message: Message, codec: Codec) -> Json:
    """Return a message as the template takes it, with its client's control tokens hidden."""
    hide = codec.guard.hide
    template = codec.template
    described = {"role": message.role, "content": hide(message.content)}
    if message.name:
        described["name"] = codec.guard.hide_name(message.name)
    if message.reasoning:
        described[(codec.reasoning_format or THINK).message_field] = hide(message.reasoning)
    if message.tool_call_id:
        described["tool_call_id"] = hide(message.tool_call_id)
    if message.tool_calls:
        calls = described["tool_calls"] = [_call(codec, call) for call in message.tool_calls]
        if template.tool_format and not template.writes_calls:
            described["content"] += template.tool_format.write([c["function"] for c in calls])
        if template.capabilities.wants_null_content:
            described["content"] = described["content"] or None
    return described


def _call(codec: Codec, call: ToolCall) -> Json:
    """Return a tool call as the template takes it, with its client's control tokens hidden."""
    arguments = codec.guard.hide(call.arguments)
    if codec.template.capabilities.wants_arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": codec.guard.hide_name(call.name), "arguments": arguments}
    return {"id": codec.guard.hide(call.id), "type": "function", "function": function}
