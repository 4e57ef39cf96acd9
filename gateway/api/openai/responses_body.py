"""A request to OpenAI's Responses API holds the whole conversation, since nothing is stored."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from evener.errors import InputError
from gateway.api.bodies import (
    BodyList,
    ChatBody,
    Content,
    ContentPart,
    Limit,
    MessagePart,
    UnknownPart,
    or_unknown,
    refuse_unreadable,
    text_of,
)
from gateway.api.client_tools import RESPONSES_TOOLS, custom_arguments, custom_tool
from gateway.api.openai.common import (
    FormatType,
    Role,
    ToolMode,
    answer_schema,
    chat_role,
    tool_options,
)
from gateway.api.other_fields import log_left_out_tools
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import MAX_NAME_LENGTH, Chat, Json, Message, Tool, ToolCall
from gateway.text.tool_calls.schema import properties_of

_DEFAULT_NAMESPACE = "functions"


class ResponsesTool(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str = Field(description="One that OpenAI's servers would run is left out.")
    name: str = Field("", max_length=MAX_NAME_LENGTH)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    environment: Json | str | None = None
    tools: BodyList["ResponsesTool"] = Field([])

    @property
    def is_run_by_client(self) -> bool:
        """Return whether the client, and not OpenAI's servers, would run this tool's calls."""
        is_hosted = isinstance(self.environment, dict) and self.environment.get("type") != "local"
        return self.type in ("function", "custom", *RESPONSES_TOOLS) and not is_hosted

    def to_tool(self, name: str) -> Tool:
        """Return the tool as a function called `name`, with Evener's schema if it is built in."""
        if self.type == "function":
            return Tool(name, self.description, self.parameters, bool(self.strict))
        if self.type == "custom":
            return custom_tool(name, self.description, (self.format or {}).get("definition"))
        return dataclasses.replace(RESPONSES_TOOLS[self.type], name=name)


class Named(BaseModel):
    name: str
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


class NamedChoice(Named):
    type: Literal["function", "custom"]


class TypedChoice(BaseModel):
    type: Literal["shell", "local_shell", "apply_patch"]

    @property
    def full_name(self) -> str:
        return self.type


OneChoice = Annotated[NamedChoice | TypedChoice, Field(discriminator="type")]


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: BodyList[OneChoice] = Field(min_length=1)


class MessageItem(MessagePart):
    type: Literal["message"] = "message"
    role: Role
    content: Content

    def to_message(self) -> Message:
        return Message(chat_role(self.role), text_of(self.content))


class ReasoningItem(MessagePart):
    type: Literal["reasoning"]
    content: BodyList[ContentPart] | None = None
    summary: BodyList[ContentPart] | None = None

    def to_message(self) -> Message:
        return Message("assistant", reasoning=text_of(self.content or self.summary))


class CallItem(Named, MessagePart):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    arguments: str = ""
    input: str = ""

    def to_message(self) -> Message:
        is_custom = self.type == "custom_tool_call"
        arguments = custom_arguments(self.input) if is_custom else self.arguments
        return Message("assistant", tool_calls=(ToolCall(self.call_id, self.full_name, arguments),))


class TypedCallItem(MessagePart):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str
    action: Json = Field(validation_alias=AliasChoices("action", "operation"))

    def to_message(self) -> Message:
        """Return a past call to a shell or to `apply_patch` as an ordinary function call.

        Its arguments are those fields of `action` that are set, and that the tool's schema has.
        """
        tool = RESPONSES_TOOLS[self.type.removesuffix("_call")]
        listed = properties_of(tool.parameters or {})
        arguments = {
            key: self.action[key] for key in listed if self.action.get(key) not in (None, {})
        }
        return Message("assistant", tool_calls=(ToolCall(self.call_id, tool.name, arguments),))


class OutputItem(MessagePart):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    id: str | None = Field(None, description="A local shell's output names its call by this.")
    call_id: str | None = None
    output: Content

    def to_message(self) -> Message:
        return Message("tool", text_of(self.output), tool_call_id=self.call_id or self.id or "")


class PatchOutputItem(MessagePart):
    type: Literal["apply_patch_call_output"]
    call_id: str
    status: str
    output: str | None = None

    def to_message(self) -> Message:
        text = f"{self.status}: {self.output}" if self.output else self.status
        return Message("tool", text, tool_call_id=self.call_id)


class Outcome(BaseModel):
    exit_code: int | None = Field(None, description="A command that timed out has none.")


class CommandOutput(BaseModel):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome

    @property
    def text(self) -> str:
        code = self.outcome.exit_code
        ending = "[timed out]" if code is None else f"[exit code {code}]"
        return "\n".join(filter(None, (self.stdout, self.stderr, ending)))


class ShellOutputItem(MessagePart):
    type: Literal["shell_call_output"]
    call_id: str
    output: BodyList[CommandOutput]

    def to_message(self) -> Message:
        text = "\n".join(each.text for each in self.output)
        return Message("tool", text, tool_call_id=self.call_id)


class TimeItem(MessagePart):
    type: Literal["current_time_reminder"]
    current_time: str | float

    def to_message(self) -> Message:
        return Message("system", f"The current time is {self.current_time}.")


class UnknownItem(UnknownPart, MessagePart):
    def to_message(self) -> Message:
        """Return a system message that tells the model that this item was left out."""
        return Message("system", self.note)


class AgentPart(ContentPart):
    # What Codex takes for ciphertext is what this model wrote, in the clear.
    text: str | None = Field(None, validation_alias=AliasChoices("text", "encrypted_content"))


class AgentItem(MessagePart):
    """What one of Codex's agents tells another."""

    type: Literal["agent_message"]
    content: str | BodyList[AgentPart] | None = None

    def to_message(self) -> Message:
        return Message("user", text_of(self.content))


class ToolsItem(BaseModel):
    """More tools, or the record of one that OpenAI ran itself, which the model is not shown."""

    type: Literal[
        "additional_tools",
        "tool_search_output",
        "tool_search_call",
        "web_search_call",
        "file_search_call",
        "image_generation_call",
        "code_interpreter_call",
    ]
    tools: BodyList[ResponsesTool] = Field([])


class ReferenceItem(MessagePart):
    """Refused: nothing is stored."""

    type: Literal["item_reference"]

    def to_message(self) -> Message:
        raise _nothing_is_stored("an item_reference")


def _nothing_is_stored(what: str) -> InputError:
    return InputError(
        f"Evener stores no responses, so it cannot look up {what}. Have the client send the whole "
        "conversation, as most do with `store: false`. In the Vercel AI SDK, that is "
        "`providerOptions: { openai: { store: false } }`."
    )


def _typed(item: Any) -> Any:
    """Return an item with its type, which a message may leave out."""
    return {"type": "message"} | item if isinstance(item, dict) else item


_AnyItem = (
    MessageItem
    | ReasoningItem
    | CallItem
    | TypedCallItem
    | OutputItem
    | PatchOutputItem
    | ShellOutputItem
    | AgentItem
    | TimeItem
    | ToolsItem
    | ReferenceItem
    | UnknownItem
)
Item = Annotated[
    _AnyItem,
    Field(discriminator="type"),
    BeforeValidator(or_unknown(_AnyItem)),
    BeforeValidator(_typed),
]


class TextFormat(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: FormatType
    value: Json | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ResponsesBody(ChatBody):
    input: str | BodyList[Item]
    instructions: str | None = None
    max_output_tokens: Limit = None
    tools: BodyList[ResponsesTool] | None = None
    tool_choice: (
        ToolMode
        | Annotated[NamedChoice | TypedChoice | AllowedChoice, Field(discriminator="type")]
        | None
    ) = None
    parallel_tool_calls: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    previous_response_id: str | None = Field(None, description="Refused: nothing is stored.")
    text: TextOptions | None = None
    include: BodyList[str] | None = None
    top_logprobs: int | None = None
    metadata: Json | None = None

    @functools.cached_property
    def offered(self) -> dict[str, tuple[ResponsesTool, str | None]]:
        """Return the tools that the model may call, each with its namespace or None.

        The key is the name that the model sees, such as `files__read` for `read` in `files`. The
        tools come from `tools` and from input items. Those that OpenAI would run are left out.
        """
        items = () if isinstance(self.input, str) else self.input
        added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        offered: dict[str, tuple[ResponsesTool, str | None]] = {}
        left_out = []
        for given in [*(self.tools or ()), *added]:
            namespace = given.name if given.type == "namespace" else None
            for tool in [given] if namespace is None else given.tools:
                name = tool.type if tool.type in RESPONSES_TOOLS else tool.name
                if tool.is_run_by_client:
                    offered[_full_name(namespace, name)] = (tool, namespace)
                else:
                    left_out.append(tool.type)
        log_left_out_tools(left_out)
        return offered

    def chat(self) -> Chat:
        """Return the body as a chat. Refuse `previous_response_id`, and a new unreadable part."""
        if self.previous_response_id:
            raise _nothing_is_stored("previous_response_id")
        chat = Chat(
            _with_turns_joined(self._messages()),
            [tool.to_tool(name) for name, (tool, _) in self.offered.items()],
            **self._tool_options(),
            **self.chat_options(),
        )
        if self.input and isinstance(last := self.input[-1], MessageItem):
            refuse_unreadable(last.content, chat.messages)
        return chat

    def request(self, chat: Chat) -> GenerateRequest:
        """Return the request to generate a reply to `chat`, which `self.chat()` gave."""
        options = self.options(self.max_output_tokens)
        form = self.text.format if self.text else None
        if form and form.type == "json_schema" and form.value is None:
            raise InputError("text.format is of type 'json_schema', and has no 'schema'.")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return GenerateRequest(
            chat,
            top_logprobs=(self.top_logprobs or 0) if has_logprobs else None,
            schema=answer_schema(form.type, form.value) if form else None,
            truncates=self.truncation == "auto",
            **options,
        )

    def _messages(self) -> Iterator[Message]:
        if self.instructions:
            yield Message("system", self.instructions)
        if isinstance(self.input, str):
            yield Message("user", self.input)
        else:
            yield from (item.message for item in self.input if not isinstance(item, ToolsItem))

    def _tool_options(self) -> dict[str, Any]:
        """Return the arguments for `Chat` that `tool_choice` and `parallel_tool_calls` ask for."""
        if isinstance(choice := self.tool_choice, NamedChoice | TypedChoice):
            return tool_options("required", [choice.full_name], parallel=False)
        if isinstance(choice, AllowedChoice):
            names = [tool.full_name for tool in choice.tools]
            return tool_options(choice.mode, names, self.parallel_tool_calls)
        return tool_options(choice or "auto", (), self.parallel_tool_calls)


def _full_name(namespace: str | None, name: str) -> str:
    """Return the one name under which the model sees a tool in a namespace."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _with_turns_joined(messages: Iterator[Message]) -> list[Message]:
    """Merge each run of assistant messages into one, and keep all others as they are.

    The Responses API sends a turn's reasoning, its text and each call as separate items.
    """
    turns: list[Message] = []
    for is_models, group in itertools.groupby(messages, lambda each: each.role == "assistant"):
        first, *rest = group
        turns += [first.joined(_one_turn, rest)] if is_models else [first, *rest]
    return turns


def _one_turn(*items: Message) -> Message:
    content = "\n".join(each.content for each in items if each.content)
    reasoning = "\n".join(each.reasoning for each in items if each.reasoning)
    calls = tuple(call for each in items for call in each.tool_calls)
    return Message("assistant", content, reasoning, calls)
