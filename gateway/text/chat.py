"""Every API translates its conversations into this one form."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic_core import from_json

from evener.errors import InputError, TooLargeError
from evener.pipeline.images import PromptImage

ROLES = ("system", "user", "assistant", "tool")
TOOL_CHOICES = ("auto", "none", "required")
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
TOOL_NAME = r'[^\s"\\<>]+'  # needs no escaping in any call format
MAX_NAME_LENGTH = 256
MAX_EMBEDDED_VALUES = 2**18  # in all the JSON that a request carries as text

Json = dict[str, Any]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON Schema
    strict: bool = False  # whether a grammar must hold its calls to that schema
    is_listed: bool = True  # if not, a message describes it

    def __post_init__(self) -> None:
        if len(self.name) > MAX_NAME_LENGTH:
            raise InputError(f"A tool's name has over {MAX_NAME_LENGTH} characters. Shorten it.")
        if not re.fullmatch(TOOL_NAME, self.name):
            raise InputError(
                f"A tool is named '{self.name}'. Give it a name without spaces, quotes, "
                "backslashes or angle brackets."
            )


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json | str  # or their text, as the client sent it

    def __eq__(self, other: object) -> bool:
        """Return whether two calls would render alike in a prompt.

        Their reprs are compared, since `==` takes 1 for True and ignores the order of keys.
        """
        return isinstance(other, ToolCall) and repr(self) == repr(other)


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""  # of the speaker, or of the tool whose result this is
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_among("role", self.role, ROLES)

    def derived(self, make: Callable[..., Result], *arguments: Any) -> Result:
        """Return `make(self, *arguments)`, which is kept for as long as the arguments are equal.

        A conversation's next turn holds the same objects for its earlier messages, so the work on
        each is done once. The result must not be changed, and must not hold this message.
        """
        kept: tuple[tuple[Any, ...], Result] | None = self._derived.get(make)
        if kept is None or kept[0] != arguments:
            kept = self._derived[make] = arguments, make(self, *arguments)
        return kept[1]

    def joined(self, make: Callable[..., "Message"], later: Sequence["Message"]) -> "Message":
        """Merge this message with `later` ones by calling `make(self, *later)`, and cache that.

        The cached result is dropped once any later message is garbage collected. This message may
        outlive them in a cache of conversations, whose size does not count their text.
        """
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if message := owner():
                message._derived.pop(make, None)

        kept: tuple[list[weakref.ref[Message]], Message] | None = self._derived.get(make)
        if kept is None or [reference() for reference in kept[0]] != list(later):
            references = [weakref.ref(each, forget) for each in later]
            kept = self._derived[make] = references, make(self, *later)
        return kept[1]


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"
    allowed_tools: Sequence[str] = ()  # empty allows them all
    parallel_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continues: bool = False  # whether the last message is the start of the reply
    opens_reply: bool = True  # if not, the prompt ends with its last message
    images: Mapping[str, PromptImage] = field(default_factory=dict)  # by their marks, once read

    def __post_init__(self) -> None:
        if not self.messages:
            raise InputError("There are no messages.")
        _check_among("tool_choice", self.tool_choice, TOOL_CHOICES)
        if self.effort is not None:
            _check_among("The reasoning effort", self.effort, EFFORTS)
        if unknown := set(self.allowed_tools) - {tool.name for tool in self.tools}:
            raise InputError(f"tool_choice names '{min(unknown)}', which is not among the tools.")
        if self.tool_choice == "required" and not self.tools:
            raise InputError("tool_choice requires a call, and there is no tool to call.")
        last = self.messages[-1]
        if self.continues and (last.role != "assistant" or last.tool_calls):
            raise InputError("Only an assistant's message without tool calls can be continued.")

    @property
    def callable_tools(self) -> list[Tool]:
        """Return the tools that `tool_choice` and `allowed_tools` let the model call."""
        allowed = set(self.allowed_tools)
        tools = () if self.tool_choice == "none" else self.tools
        return [tool for tool in tools if not allowed or tool.name in allowed]


def check_embedded_json(texts: Iterable[str]) -> None:
    """Raise if strings of JSON, such as tool calls' arguments, have too many values to parse.

    The limits on a request's body miss these values, since they count each text as one string.
    """
    values = sum(text.count(mark) for text in texts for mark in ",[{")
    if values > MAX_EMBEDDED_VALUES:
        raise TooLargeError(
            f"The JSON that the request carries as text has {values:,} commas and brackets, and "
            f"the limit is {MAX_EMBEDDED_VALUES:,}."
        )


def parse_arguments(text: str) -> Json:
    """Parse a call's arguments as far as they go, and never raise.

    A client sends back the calls that a model botched or that were cut short, and refusing those
    would end its conversation for good. Text that gives no object becomes `{"arguments": text}`.
    """
    with contextlib.suppress(ValueError, TypeError):
        value = from_json(text or "{}", allow_inf_nan=False, allow_partial=True)
        if isinstance(value, dict):
            return value
    return {"arguments": text}


def _check_among(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} is '{value}', and must be one of {', '.join(choices)}.")
