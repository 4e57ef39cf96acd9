"""Write a reply in Anthropic's Messages API, with a content block for each part."""

from collections.abc import Iterator, Sequence
from typing import Literal

from typing_extensions import TypedDict

from gateway.api.errors import ApiError
from gateway.api.replies import event
from gateway.text.chat import Json, parse_arguments
from gateway.text.reply import Delta, Finish, Part

# Clients drop thinking that has no signature. Nothing checks it when it comes back.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageUsage(TypedDict):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class Stop(TypedDict):
    stop_reason: str | None
    stop_sequence: str | None


class AssistantMessage(Stop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    usage: MessageUsage


class MessagesWriter:
    def __init__(self, id: str, model: str, prompt_tokens: int) -> None:
        self._message = AssistantMessage(
            id=f"msg_{id}",
            type="message",
            role="assistant",
            model=model,
            content=[],
            stop_reason=None,
            stop_sequence=None,
            usage=_usage(prompt_tokens),
        )
        self._part: Part | None = None  # the one that is being streamed
        self._index = -1  # of that part's block

    def whole(self, parts: Sequence[Delta], finish: Finish) -> AssistantMessage:
        usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.completion_tokens)
        content = [_block(each.part, each.text) for each in parts]
        return {**self._message, **_stop(finish), "content": content, "usage": usage}

    def start(self) -> Iterator[bytes]:
        yield event("message_start", message=self._message)

    def add(self, delta: Delta) -> Iterator[bytes]:
        """Yield a delta's events. Each run of text, of reasoning or of one call opens a block."""
        if (part := delta.part) != self._part:
            yield from self._close_block()
            self._part = part
            self._index += 1
            yield event("content_block_start", index=self._index, content_block=_block(part, ""))
        if part == "text":
            yield self._delta("text_delta", text=delta.text)
        elif part == "reasoning":
            yield self._delta("thinking_delta", thinking=delta.text)
        else:
            yield self._delta("input_json_delta", partial_json=delta.text)

    def end(self, finish: Finish) -> Iterator[bytes]:
        yield from self._close_block()
        usage = _usage(finish.prompt_tokens, finish.cached_tokens, finish.completion_tokens)
        yield event("message_delta", delta=_stop(finish), usage=usage)
        yield event("message_stop")

    def fail(self, failure: ApiError) -> Iterator[bytes]:
        yield event("error", error=failure.for_anthropic()["error"])

    def keep_alive(self) -> Iterator[bytes]:
        yield event("ping")

    def _close_block(self) -> Iterator[bytes]:
        if self._part == "reasoning":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._part is not None:
            yield event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _block(part: Part, text: str) -> Json:
    """Return the content block for text, reasoning or a call, whose `text` is its arguments."""
    if part == "text":
        return {"type": "text", "text": text}
    if part == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": parse_arguments(text)}


def _stop(finish: Finish) -> Stop:
    if finish.reason == "stop" and finish.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
    return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}


def _usage(prompt_tokens: int, cached_tokens: int = 0, output_tokens: int = 0) -> MessageUsage:
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": output_tokens,
    }
