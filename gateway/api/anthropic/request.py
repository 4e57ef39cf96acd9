"""Read a request to Anthropic's Messages API: its content blocks, its turns and its body."""

import functools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from evener.errors import InputError, TooLargeError
from gateway.api.bodies import (
    BodyList,
    ChatBody,
    Content,
    ContentPart,
    Limit,
    UnknownPart,
    or_unknown,
    refuse_unreadable,
    text_of,
)
from gateway.api.client_tools import messages_tool
from gateway.api.other_fields import log_left_out_tools
from gateway.engine.callers import current_caller
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Chat, Json, Message, Tool, ToolCall
from gateway.text.images import data_url, join_parts

_REMINDER = "<system-reminder>"
_MAX_ANNOUNCED_CHARACTERS = 2**22


class MessagesTool(BaseModel):
    type: str | None = Field(
        default=None, description="One that Anthropic's servers would run is left out."
    )
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: BodyList[Json] | None = Field(
        default=None, description="Joins the description."
    )

    def defined(self) -> "MessagesTool | None":
        """Return a copy of the tool as the model is to see it, or None if it cannot be offered.

        A type that Anthropic defines and clients run, such as `bash_20250124`, gets Evener's own
        description and schema. Any `input_examples` are appended to the description.
        """
        tool = self.model_copy()
        if self.type not in (None, "custom"):
            if (known := messages_tool(self.type)) is None:
                return None
            tool.name = self.name or known.name
            tool.description = known.description
            tool.input_schema = known.parameters
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            tool.description = f"{tool.description or ''} Example arguments: {examples}".lstrip()
        return tool


class ToolAnnouncer:
    """An announcer describes each tool that a chat gains midway, in the message that adds it.

    Adding one to the list at the prompt's start would keep the whole prompt from being reused.
    """

    def __init__(self, by_name: Mapping[str, MessagesTool]) -> None:
        """`by_name` has the request's tools, whose descriptions enter the chat where named."""
        self._by_name = by_name
        self.characters = 0  # of all the announcements

    def announcement(self, name: str) -> str:
        """Return the text that gives the model a tool's name, description and schema.

        The text is charged to the request's memory. This raises if all such texts grow too long.
        """
        tool = self._by_name.get(name, MessagesTool())
        described = {"name": name, "description": tool.description, "parameters": tool.input_schema}
        text = f"You can now call this function:\n{json.dumps(described, ensure_ascii=False)}"
        self.characters += len(text)
        if self.characters > _MAX_ANNOUNCED_CHARACTERS:  # each reference repeats its tool
            raise TooLargeError(
                f"The tools that messages refer to take over {_MAX_ANNOUNCED_CHARACTERS:,} "
                "characters to describe."
            )
        current_caller().memory.add(2 * sys.getsizeof(text))  # it is copied into its message
        return text


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str

    def to_text(self, tools: ToolAnnouncer) -> str:
        return self.text


class Source(BaseModel):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | BodyList[Attachment] | None" = None


class Attachment(ContentPart):
    """A document, a search result or an image. Another without text is shown as a note."""

    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    content: Content | None = None

    @property
    def address(self) -> str:
        """Return the attachment's URL, which for base64 content is a data URL."""
        if not isinstance(source := self.source, Source):
            return super().address
        return data_url(source.data or "") if source.type == "base64" else source.url or ""

    @property
    def readable(self) -> str | Sequence[ContentPart] | None:
        """Return the attachment's text or parts, or None if it is a file such as a PDF or image."""
        if not isinstance(source := self.source, Source):
            return self.content
        return source.data if source.type == "text" else source.content

    def to_text(self, tools: ToolAnnouncer) -> str:
        """Return the attachment's address, title, context and content, each on a line of its own.

        One with no readable content gives its `text`, an image's placeholder, or a note that it was
        left out. `tools` is unused here: other kinds of block need it.
        """
        if self.readable is None:
            return text_of([self])
        address = self.source if isinstance(self.source, str) else None
        return "\n".join(filter(None, (address, self.title, self.context, text_of(self.readable))))


class AttachmentBlock(Attachment):
    type: Literal["document", "search_result", "image"]


class ChangedTool(BaseModel):
    name: str = ""
    definition: MessagesTool | None = None


class ToolChangeBlock(BaseModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def to_text(self, tools: ToolAnnouncer) -> str:
        """Return the text that tells the model that a tool was added or removed mid-chat."""
        name = (self.tool.definition or self.tool).name
        if self.type == "tool_removal":
            return f"The function {name} can no longer be called."
        return tools.announcement(name)


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ResultBlock(Attachment):
    tool_name: str | None = None  # of a tool that a search found

    def to_text(self, tools: ToolAnnouncer) -> str:
        """Return the description of the tool that a search found, or else the block's own text."""
        return tools.announcement(self.tool_name) if self.tool_name else super().to_text(tools)


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | BodyList[ResultBlock] | None = None
    is_error: bool | None = None

    @property
    def found_tools(self) -> bool:
        """Return whether this is the result of a search for tools, which names some."""
        return isinstance(self.content, list) and any(part.tool_name for part in self.content)

    def to_message(self, tools: ToolAnnouncer) -> Message:
        """Return the result as a `tool` message. `tools` describes any tool that it names."""
        if isinstance(content := self.content, list):
            content = join_parts([part.to_text(tools) for part in content])
        text = ("Error: " if self.is_error else "") + (content or "")
        return Message("tool", text, tool_call_id=self.tool_use_id)


class IgnoredBlock(BaseModel):
    """What only Anthropic's own servers can make or read. The model is not shown it."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
    ]


class UnknownBlock(UnknownPart):
    def to_text(self, tools: ToolAnnouncer) -> str:
        """Return a note that tells the model that this block was left out."""
        return self.note


class CompactionBlock(BaseModel):
    """A summary of earlier turns. One that failed, or is only encrypted, has no content."""

    type: Literal["compaction"]
    content: str | None = None

    def to_text(self, tools: ToolAnnouncer) -> str:
        """Return the summary of the compacted turns, or else a note that it was left out."""
        return self.content or UnknownPart(type="unknown", kind=self.type).note


Shown = TextBlock | AttachmentBlock | ToolChangeBlock | CompactionBlock | UnknownBlock
_AnyBlock = Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | IgnoredBlock
Block = Annotated[_AnyBlock, Field(discriminator="type"), BeforeValidator(or_unknown(_AnyBlock))]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | BodyList[Block]

    @property
    def unreadable(self) -> list[AttachmentBlock]:
        """Return the turn's attachments that hold no text, such as PDFs and images."""
        blocks = () if isinstance(self.content, str) else self.content
        return [b for b in blocks if isinstance(b, AttachmentBlock) and b.readable is None]

    @functools.cached_property
    def added_tools(self) -> list[MessagesTool]:
        """Return the tools that this turn's blocks define, beyond the body's own `tools`."""
        blocks = () if isinstance(self.content, str) else self.content
        changes = (block.tool for block in blocks if isinstance(block, ToolChangeBlock))
        return [tool.definition for tool in changes if tool.definition]

    def messages(self, tools: ToolAnnouncer) -> Sequence[Message]:
        """Return the turn's messages, which are cached for later requests that repeat the turn.

        Messages that announce a tool are not cached, since their text depends on the request's
        tools. `tools.characters` grows with each announcement, which shows whether there was one.
        """
        kept = self._kept_messages
        if not kept:
            announced = tools.characters
            made = list(self._to_messages(tools))
            if tools.characters > announced:
                return made
            kept[:] = made
        return kept

    @functools.cached_property
    def _kept_messages(self) -> list[Message]:
        """Return the list, at first empty, in which `messages` caches its result."""
        return []

    def _to_messages(self, tools: ToolAnnouncer) -> Iterator[Message]:
        """Yield a message for each tool's result in the turn, and then one for any other blocks.

        That last one has the role "system" if it only annotates the results, as a
        `<system-reminder>` does, or if a result is of a search for tools.
        """
        if isinstance(blocks := self.content, str):
            yield Message(self.role, blocks)
            return
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        texts = [block.to_text(tools) for block in blocks if isinstance(block, Shown)]
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
        calls = [ToolCall(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]
        yield from (result.to_message(tools) for result in results)
        if texts or calls or not results:
            # Claude Code adds notes of its own to results. As the user's, they would begin a new
            # turn, at which templates drop the reasoning and so void the reuse of the last.
            notes = (_REMINDER, *{block.to_text(tools) for block in self.unreadable})
            has_only_notes = all(text.startswith(notes) for text in texts)
            is_note = has_only_notes or any(result.found_tools for result in results)
            role = "system" if results and is_note else self.role
            yield Message(role, join_parts(texts), "\n".join(thoughts), tuple(calls))


_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class MessagesToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    value: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(ChatBody):
    messages: BodyList[Turn]
    system: Content | None = None
    max_tokens: Limit = None
    stop_sequences: BodyList[str] | None = None
    tools: BodyList[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="As `output_config.format`.")

    def request(self, chat: Chat) -> GenerateRequest:
        """Return the request to generate a reply to `chat`, which `self.chat()` gave."""
        form = (self.output_config.format if self.output_config else None) or self.output_format
        return GenerateRequest(
            chat,
            stop=self.stop_sequences or (),
            schema=form.value if form else None,
            **self.options(self.max_tokens),
        )

    def chat(self) -> Chat:
        """Return the body as a chat. A last message from the assistant, with no call, is continued.

        A tool with `defer_loading` is left out of the prompt's list of tools, and is described by
        the message that adds it. But if the body asks for Anthropic's tool search, it is listed.
        """
        given = self.tools or []
        added = [tool for turn in self.messages for tool in turn.added_tools]
        defined = [(tool, tool.defined()) for tool in given + added]
        tools = {offered.name: offered for _, offered in defined if offered}
        log_left_out_tools(tool.type or "" for tool, offered in defined if not offered)
        # Only Anthropic's servers run its own tool search, so what that would find is listed.
        lists_all = any((tool.type or "").startswith("tool_search") for tool in given)
        listed = {tool.name for tool in given if lists_all or not tool.defer_loading}
        announcer = ToolAnnouncer(tools)
        messages = [message for turn in self.messages for message in turn.messages(announcer)]
        if messages and messages[-1] == Message("assistant"):  # it starts the reply with nothing
            messages.pop()
        if not messages:
            raise InputError("There are no messages.")
        refuse_unreadable(self.messages[-1].unreadable, messages)
        if system := text_of(self.system):
            messages.insert(0, Message("system", system))
        choice = self.tool_choice or MessagesToolChoice()
        options = self.chat_options()
        options["thinking"] = bool(options["thinking"])  # in this API, only if it is asked for
        if self.output_config and self.output_config.effort:
            options["effort"] = self.output_config.effort
        return Chat(
            messages,
            [
                Tool(name, tool.description, tool.input_schema, bool(tool.strict), name in listed)
                for name, tool in tools.items()
            ],
            _TOOL_CHOICES[choice.type],
            allowed_tools=[choice.name or ""] if choice.type == "tool" else (),
            parallel_calls=not choice.disable_parallel_tool_use,
            continues=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            **options,
        )
