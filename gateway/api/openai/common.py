"""What several of OpenAI's APIs share: their options, and the envelope of a choice."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NotRequired

from fastapi.sse import format_sse_event
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from gateway.api.bodies import Body
from gateway.api.errors import ApiError
from gateway.api.replies import data
from gateway.text.chat import Json
from gateway.text.reply import Finish, TokenLogprob

ToolMode = Literal["auto", "none", "required"]
Role = Literal["system", "developer", "user", "assistant"]
FormatType = Literal["text", "json_object", "json_schema"]


def plain_role(role: str) -> str:
    return "system" if role == "developer" else role


def reasoning_options(effort: str | None) -> dict[str, Any]:
    """Arguments for `Chat`."""
    if effort is None:
        return {}
    return {"thinking": False} if effort == "none" else {"thinking": True, "effort": effort}


def tool_options(mode: str, names: Sequence[str], parallel: bool | None) -> dict[str, Any]:
    """Arguments for `Chat`."""
    return {"tool_choice": mode, "allowed_tools": names, "parallel_calls": parallel is not False}


def answer_schema(kind: FormatType, schema: Json | None) -> Json | None:
    if kind == "text":
        return None
    return {"type": "object"} if schema is None else schema


def logprobs_json(logprobs: Iterable[TokenLogprob]) -> list[Json]:
    def entry(each: TokenLogprob) -> Json:
        return {"token": each.text, "logprob": each.logprob, "bytes": list(each.token)}

    return [entry(each) | {"top_logprobs": [*map(entry, each.top)]} for each in logprobs]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class HasSchema(BaseModel):
    value: Json | None = Field(None, alias="schema")


class ResponseFormat(HasSchema):
    type: FormatType
    json_schema: HasSchema | None = None


class ChoiceBody(Body):
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    def options(self) -> dict[str, Any]:
        """Arguments for `GenerateRequest`."""
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        form = self.response_format
        schema = form and answer_schema(form.type, (form.json_schema or form).value)
        return self.sampling() | {"stop": stop, "schema": schema}


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Timings(TypedDict):
    prompt_ms: float
    decode_ms: float


class Completion(TypedDict):
    id: str
    object: str
    created: int
    model: str
    choices: list[Json]
    usage: NotRequired[Usage]
    timings: NotRequired[Timings]


class ChoiceWriter:
    def __init__(self, id: str, kind: str, model: str, body: ChoiceBody) -> None:
        self._head = Completion(
            id=id, object=kind, created=int(time.time()), model=model, choices=[]
        )
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield data(failure.for_openai())

    def keep_alive(self) -> Iterator[bytes]:
        yield format_sse_event(comment="waiting")

    def _choice(self, content: Json, reason: str | None = None) -> Completion:
        choice = {"index": 0, "logprobs": None, **content, "finish_reason": reason}
        return {**self._head, "choices": [choice]}

    def _whole(self, content: Json, finish: Finish) -> Completion:
        return _with_usage(self._choice(content, finish.reason), finish)

    def _last(self, content: Json, finish: Finish) -> Iterator[bytes]:
        yield data(self._choice(content, finish.reason))
        if self._streams_usage:
            yield data(_with_usage(self._head, finish))
        yield format_sse_event(data_str="[DONE]")


def _with_usage(completion: Completion, finish: Finish) -> Completion:
    return completion | {
        "usage": {
            "prompt_tokens": finish.prompt_tokens,
            "completion_tokens": finish.completion_tokens,
            "total_tokens": finish.prompt_tokens + finish.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        },
        "timings": {"prompt_ms": finish.prompt_ms, "decode_ms": finish.decode_ms},
    }
