"""Read the requests and write the replies of OpenAI's Chat Completions API."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from evener.errors import InputError
from gateway.api.bodies import (
    BodyList,
    ChatBody,
    Content,
    Limit,
    MessagePart,
    refuse_unreadable,
    text_of,
)
from gateway.api.client_tools import custom_arguments, custom_input, custom_tool
from gateway.api.openai.common import (
    ChoiceBody,
    ChoiceWriter,
    Completion,
    Role,
    ToolMode,
    chat_role,
    logprobs_json,
    tool_options,
)
from gateway.api.other_fields import log_left_out_tools
from gateway.api.replies import data
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Chat, Json, Message, Tool, ToolCall
from gateway.text.reply import Call, Delta, Finish, Part, joined


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomGrammar(BaseModel):
    definition: str | None = None


class CustomFormat(BaseModel):
    grammar: CustomGrammar | None = None


class Custom(BaseModel):
    name: str
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(BaseModel):
    type: str = Field("function", description="Any but function and custom is left out.")
    function: Function | None = None
    custom: Custom | None = None

    def to_tool(self) -> Tool:
        """Return the tool as a function. A custom one, which takes free text, has one parameter."""
        if self.type == "custom" and (custom := self.custom):
            grammar = custom.format.grammar if custom.format else None
            return custom_tool(
                custom.name, custom.description, grammar.definition if grammar else None
            )
        if (function := self.function) is None:
            raise InputError(f"A tool of type '{self.type}' needs a '{self.type}' with its name.")
        return Tool(function.name, function.description, function.parameters, bool(function.strict))


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: BodyList[ChatTool]


class ChatToolChoice(BaseModel):
    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json = ""


class CalledCustom(BaseModel):
    name: str
    input: str = ""


class ChatToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    def to_call(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, custom_arguments(self.custom.input))
        if self.function is None:
            raise InputError("A tool call needs a 'function' or a 'custom' with its name.")
        return ToolCall(self.id or "", self.function.name, self.function.arguments)


class ChatMessage(MessagePart):
    role: Role
    content: Content | None = None
    name: str | None = Field(None, description="The speaker's, if the chat template shows it.")
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="As `reasoning_content`.")
    refusal: str | None = Field(None, description="As `content`.")
    tool_calls: BodyList[ChatToolCall] | None = None
    function_call: CalledFunction | None = Field(None, description="The older form of one call.")

    def to_message(self) -> Message:
        older = [ChatToolCall(function=self.function_call)] if self.function_call else []
        calls = tuple(call.to_call() for call in self.tool_calls or older)
        reasoning = self.reasoning_content or self.reasoning or ""
        content = text_of(self.content or self.refusal)
        return Message(chat_role(self.role), content, reasoning, calls, name=self.name or "")


class ToolMessage(MessagePart):
    role: Literal["tool", "function"]
    content: Content | None = None
    tool_call_id: str | None = None
    name: str | None = Field(None, description="The tool's, if the chat template shows it.")

    def to_message(self) -> Message:
        content = text_of(self.content)
        return Message("tool", content, tool_call_id=self.tool_call_id or "", name=self.name or "")


class ChatCompletionBody(ChoiceBody, ChatBody):
    messages: BodyList[Annotated[ChatMessage | ToolMessage, Field(discriminator="role")]]
    max_completion_tokens: Limit = None
    tools: BodyList[ChatTool] | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @property
    def alternatives(self) -> int | None:
        """Return how many other tokens to give with each logprob, or None for no logprobs."""
        return (self.top_logprobs or 0) if self.logprobs else super().alternatives

    def requests(self, chat: Chat) -> list[GenerateRequest]:
        """Return a request for each of the `n` replies to `chat`, which `self.chat()` gave."""
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise InputError(
                "To generate, add_generation_prompt can be false only with continue_final_message."
            )
        limit = self.max_completion_tokens
        options = self.options(self.max_tokens if limit is None else limit)
        return self.choices([GenerateRequest(chat, **options)])

    def chat(self) -> Chat:
        chat = Chat(
            [item.message for item in self.messages],
            _functions(self.tools or ()),
            continues=bool(self.continue_final_message),
            opens_reply=self.add_generation_prompt is not False,
            **self._tool_options(),
            **self.chat_options(),
        )
        refuse_unreadable(self.messages[-1].content, chat.messages)
        return chat

    def _tool_options(self) -> dict[str, Any]:
        """Return the arguments for `Chat` that `tool_choice` and `parallel_tool_calls` ask for."""
        if not isinstance(choice := self.tool_choice, ChatToolChoice):
            return tool_options(choice or "auto", (), self.parallel_tool_calls)
        if named := choice.function or choice.custom:
            return tool_options("required", [named.name], parallel=False)
        allowed = choice.allowed_tools
        if not allowed or not (names := [tool.name for tool in _functions(allowed.tools)]):
            raise InputError("tool_choice names no function.")
        return tool_options(allowed.mode, names, self.parallel_tool_calls)


def _functions(tools: Sequence[ChatTool]) -> list[Tool]:
    """Return the tools that the model can be offered, and log the types of the rest."""
    kinds = ("function", "custom")
    log_left_out_tools(tool.type for tool in tools if tool.type not in kinds)
    return [tool.to_tool() for tool in tools if tool.type in kinds]


class ChatWriter(ChoiceWriter):
    def __init__(self, id: str, model: str, body: ChatCompletionBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(f"chatcmpl-{id}", kind, model, body, body.n or 1)
        self._has_logprobs = body.alternatives is not None
        self._custom_tools = {tool.custom.name for tool in body.tools or () if tool.custom}
        self._part: Part | None = None  # the text, reasoning or call that is being streamed
        self._held: list[Delta] = []  # of a custom tool's call, whose input is known only whole

    def whole(self, parts: Sequence[Delta], finish: Finish) -> Completion:
        text = "".join(each.text for each in parts if each.part == "text")
        reasoning = "".join(each.text for each in parts if each.part == "reasoning")
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        calls = [self._call(each.part, each.text) for each in parts if isinstance(each.part, Call)]
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return self._whole({"message": message, "logprobs": self._logprobs(parts)}, finish)

    def start(self) -> Iterator[bytes]:
        yield data(self._choice({"delta": {"role": "assistant", "content": ""}}))

    def add(self, delta: Delta) -> Iterator[bytes]:
        """Yield the chunk for a delta. A custom tool's call is held back until it is whole."""
        part = delta.part
        is_new = part != self._part
        self._part = part
        if is_new:
            yield from self._release_held()
        if isinstance(part, Call) and part.name in self._custom_tools:
            self._held.append(delta)
            return
        if part == "text":
            content = {"delta": {"content": delta.text}, "logprobs": self._logprobs([delta])}
        elif part == "reasoning":
            content = {"delta": {"reasoning_content": delta.text}}
        else:
            more = {"function": {"arguments": delta.text}}
            call = self._call(part, delta.text) if is_new else more
            content = {"delta": {"tool_calls": [{"index": part.index, **call}]}}
        yield data(self._choice(content))

    def empty_event(self) -> Completion:
        """Return a chunk that adds nothing to the reply, to carry a prefill's progress."""
        return self._choice({"delta": {}})

    def end(self, finish: Finish) -> Iterator[bytes]:
        """Yield the chunks that end this choice, and the first one of the next, if there is one."""
        yield from self._release_held()
        yield from self._last({"delta": {}}, finish)
        if len(self._finishes) < self._count:
            self._part = None
            yield from self.start()

    def _release_held(self) -> Iterator[bytes]:
        """Send a custom tool's call, which was held back until it was whole."""
        for whole in joined(self._held):
            assert isinstance(whole.part, Call)
            call = {"index": whole.part.index, **self._call(whole.part, whole.text)}
            yield data(self._choice({"delta": {"tool_calls": [call]}}))
        self._held = []

    def _call(self, call: Call, arguments: str) -> Json:
        """Return an entry of `tool_calls`. A custom tool's has free text in place of arguments."""
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": custom_input(arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json | None:
        if not self._has_logprobs:
            return None
        content = logprobs_json(
            [each for delta in deltas for each in delta.logprobs], self._as_probs
        )
        return {"content": content, "refusal": None}
