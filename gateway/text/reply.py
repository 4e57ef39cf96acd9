"""Define what a reply may hold (`Syntax`), and the events that every API renders it from."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gateway.text.chat import Json, Tool
from gateway.text.reasoning import THINK, ReasoningFormat
from gateway.text.tool_calls.formats import ToolFormat

# Whether the prompt has opened the reasoning, or else whether the model may open it.
Reasoning = Literal["open", "possible", "none"]


@dataclass(frozen=True)
class Syntax:
    """A syntax says what one reply may hold. The reply's parser and grammar both follow from it."""

    stop: Sequence[str] = ()
    schema: Json | None = None
    grammar: str = ""  # in GBNF, for the answer
    reasoning: Reasoning = "none"
    reasoning_format: ReasoningFormat = THINK
    follows_reasoning: bool = False  # whether the prompt ends with reasoning that it has closed
    tool_format: ToolFormat | None = None  # set if the prompt offers tools
    tools: Sequence[Tool] = ()  # those that may be called
    must_call: bool = False
    parallel_calls: bool = True
    withholds_tools: bool = False  # whether the prompt offers some that may not be called
    marker_tokens: Mapping[str, int] = field(default_factory=dict)  # markers that are one token

    @property
    def constrains_answer(self) -> bool:
        return self.schema is not None or self.grammar != ""

    @property
    def needs_grammar(self) -> bool:
        """Return whether the reply must be sampled under a grammar's token masks."""
        is_strict = any(tool.strict for tool in self.tools)
        return self.constrains_answer or self.must_call or self.withholds_tools or is_strict


@dataclass(frozen=True, slots=True)
class Call:
    index: int
    id: str
    name: str


Part = Literal["text", "reasoning"] | Call


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token: bytes  # may be part of a character
    logprob: float
    top: tuple["TokenLogprob", ...] = ()
    id: int = 0

    @property
    def text(self) -> str:
        return self.token.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one part of the reply. A call's text is its arguments, as a JSON object."""

    part: Part
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()
    end_token: int = field(default=0, compare=False)  # how many tokens the reply had by then


@dataclass(frozen=True)
class Progress:
    """How far a prompt's prefill has got, in tokens, under llama-server's names."""

    total: int
    cache: int
    processed: int  # with those from the cache
    time_ms: int


@dataclass(frozen=True)
class Finish:
    """A reply ends with this event."""

    reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_ms: float  # from arrival to the first token
    decode_ms: float  # from the first token to the last
    reasoning_tokens: int = 0
    stop_string: str = ""
    queued_ms: float = 0.0  # the part of `prompt_ms` before its first step


def joined(deltas: Iterable[Delta]) -> list[Delta]:
    """Join each run of deltas of the same part into one."""
    runs = ((part, list(run)) for part, run in itertools.groupby(deltas, lambda each: each.part))
    return [
        Delta(
            part,
            "".join(delta.text for delta in run),
            tuple(each for delta in run for each in delta.logprobs),
        )
        for part, run in runs
    ]
