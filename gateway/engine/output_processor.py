"""The one request and the one event stream that every API is an adapter over."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import structlog

from evener.errors import EvenerError, InputError
from gateway.scheduler.scheduler import Output
from gateway.text.chat import Chat, Json
from gateway.text.grammar import GrammarConstraint
from gateway.text.output_parser import ReplyReader
from gateway.text.reply import Delta, joined

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

log = structlog.get_logger()


@dataclass(frozen=True)
class GenerateRequest:
    """`gateway.proto` documents each field. A sampling setting of None takes the model's own."""

    prompt: Chat | str | Sequence[int]
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    schema: Json | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"max_tokens is {self.max_tokens}, and must be at least 1.")
        if len(self.stop) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_LENGTH for s in self.stop):
            raise InputError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters."
            )


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prompt_ms: float  # from arrival to the first token
    decode_ms: float  # from the first token to the last
    reasoning_tokens: int = 0
    stop_string: str = ""


class Generation:
    """A reply in the making: deltas, then one `Finish`.

    Tokens become text as they arrive, whether or not anyone is reading, so a slow client neither
    holds up the pipeline nor keeps its slot past a stop string.
    """

    def __init__(
        self,
        id: str,
        prompt_tokens: int,
        reader: ReplyReader,
        constraint: GrammarConstraint | None = None,
    ) -> None:
        self.id, self.prompt_tokens = id, prompt_tokens
        self.cancel: Callable[[], None] = lambda: None  # does nothing once the reply has ended
        self.finish: Finish | None = None
        self._reader, self._constraint = reader, constraint
        self._events = asyncio.Queue[Delta | Finish | EvenerError]()
        self._tokens = 0
        self.arrived_s = self._first_s = time.perf_counter()

    def take(self, output: Output) -> bool:
        """Add a token, and return whether the reply has ended."""
        self._tokens += 1
        if self._tokens == 1:
            self._first_s = time.perf_counter()
        if self._constraint and (failure := self._constraint.failure):
            self.fail(InputError(f"The schema's grammar failed at token {self._tokens}: {failure}"))
            return True
        reader = self._reader
        deltas = [] if output.finish == "stop" else reader.push(output.token, output.logprobs)
        if output.finish:
            deltas += reader.close()
        for delta in deltas:
            self._events.put_nowait(delta)
        if has_ended := bool(output.finish) or reader.parser.stopped:
            self._end(output)
        return has_ended

    def fail(self, error: EvenerError) -> None:
        self._events.put_nowait(error)

    async def next_event(self) -> Delta | Finish:
        event = await self._events.get()
        if isinstance(event, EvenerError):
            raise event
        return event

    async def __aiter__(self) -> AsyncIterator[Delta | Finish]:
        while isinstance(event := await self.next_event(), Delta):
            yield event
        yield event

    async def whole(self) -> tuple[list[Delta], Finish]:
        """Each part of the reply as one delta."""
        deltas = []
        while isinstance(event := await self.next_event(), Delta):
            deltas.append(event)
        return joined(deltas), event

    def _end(self, output: Output) -> None:
        parser = self._reader.parser
        was_cut = parser.call_is_open or (output.finish == "length" and not parser.stopped)
        self.finish = finish = Finish(
            "length" if was_cut else "tool_calls" if parser.calls else "stop",
            self.prompt_tokens,
            output.cached_tokens,
            self._tokens,
            prompt_ms=round(1e3 * (self._first_s - self.arrived_s), 1),
            decode_ms=round(1e3 * (time.perf_counter() - self._first_s), 1),
            reasoning_tokens=self._reader.reasoning_tokens,
            stop_string=parser.stop_string,
        )
        self._events.put_nowait(finish)
        # A client's own text stays out of the log.
        figures = {name: value for name, value in vars(finish).items() if name != "stop_string"}
        log.info("request finished", request_id=self.id, **figures)
