"""Several of OpenAI's APIs share these options, and the envelope of a choice."""

import dataclasses
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NotRequired

from fastapi.sse import format_sse_event
from pydantic import AliasChoices, BaseModel, Field
from typing_extensions import TypedDict

from evener import __version__
from evener.records import check_range
from gateway.api.bodies import Body, BodyList, Limit
from gateway.api.errors import ApiError
from gateway.api.replies import data
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Json
from gateway.text.reply import Finish, TokenLogprob

BUILD = f"evener-{__version__}"
MAX_CHOICES = 4096  # of a request, over all its prompts

ToolMode = Literal["auto", "none", "required"]
Role = Literal["system", "developer", "user", "assistant"]
FormatType = Literal["text", "json_object", "json_schema"]


def chat_role(role: str) -> str:
    """Return the role under which chat templates know one of OpenAI's."""
    return "system" if role == "developer" else role


def tool_options(mode: str, names: Sequence[str], parallel: bool | None) -> dict[str, Any]:
    """Return the arguments for `Chat` that say which tools may or must be called.

    `mode` is "auto", "none" or "required". Empty `names` allow every tool, and `parallel` allows
    several calls in a reply unless it is False.
    """
    return {"tool_choice": mode, "allowed_tools": names, "parallel_calls": parallel is not False}


def answer_schema(kind: FormatType, schema: Json | None) -> Json | None:
    """Return the schema that a response format asks for. Without one, JSON means any object."""
    if kind == "text":
        return None
    return {"type": "object"} if schema is None else schema


def logprobs_json(logprobs: Iterable[TokenLogprob], as_probs: bool | None = False) -> list[Json]:
    """Return logprobs in OpenAI's form.

    `as_probs` gives llama-server's form for `post_sampling_probs`: probabilities in place of their
    logs, and no alternative whose probability is 0.
    """
    name = "prob" if as_probs else "logprob"

    def entry(each: TokenLogprob) -> Json:
        value = math.exp(each.logprob) if as_probs else each.logprob
        return {"id": each.id, "token": each.text, name: value, "bytes": [*each.token]}

    def alternatives(each: TokenLogprob) -> list[Json]:
        return [other for other in map(entry, each.top) if other[name] or not as_probs]

    return [entry(each) | {f"top_{name}s": alternatives(each)} for each in logprobs]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class HasSchema(BaseModel):
    value: Json | None = Field(None, alias="schema")


class ResponseFormat(HasSchema):
    type: FormatType
    json_schema: HasSchema | None = None


class ChoiceBody(Body):
    n: int | None = Field(
        None,
        ge=1,
        validation_alias=AliasChoices("n", "n_cmpl"),
        description="Replies to each prompt.",
    )
    max_tokens: Limit = None
    stop: str | BodyList[str] | None = None
    response_format: ResponseFormat | None = None
    json_schema: Json | None = Field(None, description="As a `response_format` with this schema.")
    grammar: str | None = Field(None, description="Holds the answer to this grammar, in GBNF.")
    n_probs: int | None = Field(None, description="As logprobs with this many alternatives.")
    post_sampling_probs: bool | None = Field(
        None, description="Give the probabilities that the samplers leave."
    )
    stream_options: StreamOptions | None = None
    echo: bool | None = Field(None, description="Start the reply with the text that it continues.")
    return_progress: bool | None = Field(None, description="Stream `prompt_progress` in prefill.")

    @property
    def alternatives(self) -> int | None:
        """Return how many other tokens to give with each logprob, or None for no logprobs."""
        return self.n_probs or None

    def choices(self, prompts: Sequence[GenerateRequest]) -> list[GenerateRequest]:
        """Return `n` copies of each prompt's request, in the order of the reply's choices.

        Two prompts with `n` of 2 give A0, A1, B0, B1, where the digit is the copy's `choice`.
        """
        count = self.n or 1
        check_range("n times the number of prompts", count * len(prompts), 1, MAX_CHOICES)
        return [dataclasses.replace(x, choice=choice) for x in prompts for choice in range(count)]

    def options(self, max_tokens: int | None) -> dict[str, Any]:
        """Return the arguments for `GenerateRequest`, with stop strings, format and logprobs.

        `max_tokens` is from the API's own field for the reply's limit.
        """
        form = self.response_format
        schema = form and answer_schema(form.type, (form.json_schema or form).value)
        return super().options(max_tokens) | {
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop or [],
            "schema": self.json_schema if schema is None else schema,
            "top_logprobs": self.alternatives,
            "post_sampling_probs": self.post_sampling_probs,
            "grammar": self.grammar or "",
            "echo": bool(self.echo),
        }


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Timings(TypedDict):
    """llama-server's fields, and two more: `decode_ms` is `predicted_ms`, and `queued_ms` is the
    part of `prompt_ms` that was spent in the queue, which the prompt's speed leaves out."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    decode_ms: float
    queued_ms: float


def timings(finish: Finish) -> Timings:
    """Return a reply's token counts and speeds, under llama-server's names."""

    def ratio(above: float, below: float) -> float:
        return round(above / below, 3) if below > 0 else 0.0

    prefilled = finish.prompt_tokens - finish.cached_tokens
    prefill_ms = finish.prompt_ms - finish.queued_ms
    steps = max(0, finish.completion_tokens - 1)  # the first token's time is in `prompt_ms`
    return Timings(
        cache_n=finish.cached_tokens,
        prompt_n=prefilled,
        prompt_ms=finish.prompt_ms,
        prompt_per_token_ms=ratio(prefill_ms, prefilled),
        prompt_per_second=ratio(1e3 * prefilled, prefill_ms),
        predicted_n=finish.completion_tokens,
        predicted_ms=finish.decode_ms,
        predicted_per_token_ms=ratio(finish.decode_ms, steps),
        predicted_per_second=ratio(1e3 * steps, finish.decode_ms),
        decode_ms=finish.decode_ms,
        queued_ms=finish.queued_ms,
    )


class Completion(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[Json]
    usage: NotRequired[Usage]
    timings: NotRequired[Timings]


class DataEvents:
    """Writers share these methods wherever their events have no names."""

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield data(failure.for_openai())

    def keep_alive(self) -> Iterator[bytes]:
        yield format_sse_event(comment="waiting")


class ChoiceWriter(DataEvents):
    """This writer gives the choices of a completion or a chat in turn, and then their usage."""

    def __init__(self, id: str, kind: str, model: str, body: ChoiceBody, choices: int = 1) -> None:
        """Start a reply with `choices` choices, counted over all its prompts.

        `kind` is the reply's `object` field, such as "chat.completion".
        """
        self._head = Completion(
            id=id,
            object=kind,
            created=int(time.time()),
            model=model,
            system_fingerprint=BUILD,
            choices=[],
        )
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._as_probs = body.post_sampling_probs
        self._count = choices
        self._choices_per_prompt = body.n or 1
        self._whole_choices: list[Json] = []
        self._finishes: list[Finish] = []  # of the ended choices, so its length is the next index

    def _choice(self, content: Json, reason: str | None = None) -> Completion:
        """Return a completion that holds only the choice being written.

        `content` has its fields, such as `{"text": "Hi"}`, and `reason` is its `finish_reason`.
        """
        index = len(self._finishes)
        choice = {"index": index, "logprobs": None, **content, "finish_reason": reason}
        return {**self._head, "choices": [choice]}

    def _whole(self, content: Json, finish: Finish) -> Completion:
        """Add a whole choice, and return the completion with all of them so far."""
        self._whole_choices += self._choice(content, finish.reason)["choices"]
        self._finishes.append(finish)
        return _with_usage({**self._head, "choices": self._whole_choices}, self._total())

    def _last(self, content: Json, finish: Finish) -> Iterator[bytes]:
        """End a streamed choice. After the last one come the usage and `[DONE]`."""
        chunk = self._choice(content, finish.reason)
        self._finishes.append(finish)
        if len(self._finishes) < self._count:
            yield data(chunk)
            return
        if self._streams_usage:
            yield data(chunk)
            chunk = self._head
        yield data(_with_usage(chunk, self._total()))
        yield format_sse_event(data_str="[DONE]")

    def _total(self) -> Finish:
        """Sum the choices' tokens, with each prompt once. Times overlap, so take the longest."""
        finishes = self._finishes
        prompts = finishes[:: self._choices_per_prompt]
        return dataclasses.replace(
            finishes[-1],
            prompt_tokens=sum(each.prompt_tokens for each in prompts),
            cached_tokens=sum(each.cached_tokens for each in prompts),
            completion_tokens=sum(each.completion_tokens for each in finishes),
            reasoning_tokens=sum(each.reasoning_tokens for each in finishes),
            prompt_ms=max(each.prompt_ms for each in prompts),
            queued_ms=max(each.queued_ms for each in prompts),
            decode_ms=max(each.decode_ms for each in finishes),
        )


def _with_usage(completion: Completion, finish: Finish) -> Completion:
    return completion | {
        "usage": {
            "prompt_tokens": finish.prompt_tokens,
            "completion_tokens": finish.completion_tokens,
            "total_tokens": finish.prompt_tokens + finish.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        },
        "timings": timings(finish),
    }
