"""Carry generations over HTTP, and cancel them when their client leaves."""

import asyncio
import dataclasses
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from fastapi import Request
from fastapi.responses import Response
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

from evener.errors import EvenerError
from gateway.api.errors import ApiError, AsciiJsonResponse
from gateway.engine.generation import Generation
from gateway.text.reply import Delta, Finish

KEEPALIVE_S = 10.0
PROGRESS_S = 0.5

Result = TypeVar("Result")
EmptyEvent = Callable[[], Mapping[str, Any]]

_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Writer(Protocol):
    """A writer writes one reply in one API's way: whole, or else as server-sent events.

    It is given the generations of several prompts in turn, and `whole` returns all so far.
    """

    def whole(self, parts: Sequence[Delta], finish: Finish) -> object:
        """Add one finished generation, and return the unstreamed JSON body for all so far."""
        ...

    def start(self) -> Iterable[bytes]:
        """Return the events that open the stream."""
        ...

    def add(self, delta: Delta) -> Iterable[bytes]:
        """Return the events that carry one more piece of the reply."""
        ...

    def end(self, finish: Finish) -> Iterable[bytes]:
        """Return the events that end one generation."""
        ...

    def fail(self, failure: ApiError) -> Iterable[bytes]:
        """Return the events that report a failure in the middle of a stream."""
        ...

    def keep_alive(self) -> Iterable[bytes]:
        """Return something that this API's clients count as a sign of life."""


def data(payload: Mapping[str, Any]) -> bytes:
    """Return a server-sent event with no name."""
    return format_sse_event(data_str=_to_json(payload))


def event(kind: str, **fields: Any) -> bytes:
    """Return a named server-sent event, whose data repeats the name as its type."""
    return format_sse_event(event=kind, data_str=_to_json({"type": kind, **fields}))


def documented_reply(shape: object) -> dict[int | str, dict[str, Any]]:
    """Return what the OpenAPI document says of a route that gives `shape`, or a stream."""
    fields = {"event": {"type": "string"}, "data": {"type": "string"}}
    content = {EventSourceResponse.media_type: {"schema": {"type": "object", "properties": fields}}}
    description = "The reply, or with `stream` its events."
    return {200: {"model": shape, "content": content, "description": description}}


async def reply(
    generations: Sequence[Generation],
    writer: Writer,
    stream: bool | None,
    request: Request,
    empty_event: EmptyEvent | None = None,
) -> Response:
    """Return the response that carries the generations' replies, whole or as a stream.

    `writer` gives it the API's format. `empty_event` builds a stream event with no text; if it is
    given, such events report each prefill's progress.
    """
    request.state.is_logged = True  # by each generation, with its figures
    if stream:
        return _EventStream(generations, writer, empty_event)

    async def whole() -> Response:
        for generation in generations:
            written = writer.whole(*await generation.whole())
        return AsciiJsonResponse(written)

    response = await _while_connected(generations, request.receive, whole())
    return response or Response(status_code=499)  # nginx's "client closed request"


class _EventStream(EventSourceResponse):
    """This stream sends its own keep-alives, since some clients do not count FastAPI's comments."""

    def __init__(
        self, generations: Sequence[Generation], writer: Writer, empty_event: EmptyEvent | None
    ) -> None:
        """Stream the generations one after another, in `writer`'s format.

        `empty_event` builds an event with no text. If it is given, such events report each
        prefill's progress.
        """
        self._generations = generations
        self._unwritten = deque(generations)
        self._empty_event = empty_event
        self._prefilled: Generation | None = None  # the last whose progress has been told in full
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._events(writer), 200, headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the stream until it ends or the client leaves, and then cancel the generations."""
        await _while_connected(self._generations, receive, self.stream_response(send))

    async def _events(self, writer: Writer) -> AsyncIterator[bytes]:
        """Yield the stream's bytes. A silence is filled with progress or with keep-alives."""
        yield b"".join(writer.start())
        while self._unwritten:
            if progress := self._progress():
                yield progress
            try:
                async with asyncio.timeout(PROGRESS_S if progress else KEEPALIVE_S):
                    events = await self._next_events(writer)
            except TimeoutError:
                events = () if progress else writer.keep_alive()
            yield b"".join(events)

    def _progress(self) -> bytes:
        """Return an event with the current prefill's progress.

        Return b"" if progress was not asked for, or if the prefill's end was already reported.
        """
        generation = self._unwritten[0]
        if not self._empty_event or generation is self._prefilled:
            return b""
        progress = generation.progress()
        if progress.processed == progress.total:
            self._prefilled = generation
        return data({**self._empty_event(), "prompt_progress": dataclasses.asdict(progress)})

    async def _next_events(self, writer: Writer) -> Iterable[bytes]:
        """Wait for the current generation's next delta, end or failure, and return its events.

        After its end the next generation is current. A failure ends the whole stream.
        """
        try:
            while isinstance(given := await self._unwritten[0].next_event(), Delta):
                if events := list(filter(None, (self._progress(), *writer.add(given)))):
                    return events
        except EvenerError as error:
            self._unwritten.clear()
            return writer.fail(ApiError.of(error))
        self._unwritten.popleft()
        return writer.end(given)


async def _while_connected(
    generations: Sequence[Generation], receive: Receive, work: Coroutine[None, None, Result]
) -> Result | None:
    """Return the result of `work`, or None if the client disconnects first.

    Either way, the generations are cancelled afterwards, which frees any that are still running.
    """

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    leaving = asyncio.create_task(disconnect())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()
        for generation in generations:
            generation.cancel()
