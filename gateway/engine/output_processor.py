"""Turns a request's tokens into the events that every API renders, in a task of its own."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Iterator

import structlog

from evener.errors import EvenerError, InputError, UnavailableError
from evener.pipeline.constraint import GrammarConstraint
from gateway.engine.callers import current_caller
from gateway.engine.core import EngineCore
from gateway.engine.line_limits import LineLimits
from gateway.engine.prompt_log import PromptLog
from gateway.monitoring.metrics import Metrics, Outcome
from gateway.scheduler.request import Output, Request
from gateway.text.output_parser import OutputParser
from gateway.text.reply import Delta, Finish, Progress, joined

# What a token or a log probability takes while it waits for its reader, and then as JSON.
_BYTES_PER_ENTRY = 512

log = structlog.get_logger()


class OutputProcessor:
    """Parses one reply, and decides whether and why it has ended."""

    def __init__(
        self,
        prompt_tokens: int,
        parser: OutputParser,
        constraint: GrammarConstraint | None,
        arrived_s: float,
        only_prefills: bool = False,
        echoed: str = "",
        line_limits: LineLimits | None = None,
    ) -> None:
        self._prompt_tokens = prompt_tokens
        self._parser = parser
        self._constraint = constraint
        self._arrived_s = self._first_token_s = arrived_s
        self._only_prefills = only_prefills
        self._echoed = echoed
        self._line_limits = line_limits or LineLimits()
        self.tokens: list[int] = []

    def process(self, output: Output) -> tuple[list[Delta], Finish | None]:
        """Return what one more token adds to the reply, and its end if this is the last."""
        echo = []
        if not self.tokens:
            self._first_token_s = time.perf_counter()
            echo = [Delta("text", self._echoed)] if self._echoed else []
        if self._only_prefills:
            return echo, self._finish(dataclasses.replace(output, finish="length"))
        self.tokens.append(output.token)
        constraint = self._constraint
        if constraint and output.finish != "stop":
            constraint.consume(self.tokens)  # which checks those that the last stage masked
        if constraint and len(self.tokens) > constraint.valid_tokens:
            raise InputError(
                f"The schema's grammar failed at token {len(self.tokens)}: {constraint.failure}"
            )
        parser = self._parser
        deltas = [] if output.finish == "stop" else parser.push(output.token, output.logprobs)
        if output.finish:
            deltas += parser.close()
        deltas = list(self._admitted(deltas))
        has_ended = output.finish or parser.text.stopped or self._line_limits.is_reached
        return echo + deltas, self._finish(output) if has_ended else None

    def _admitted(self, deltas: list[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            if not self._line_limits.is_reached:
                text = self._line_limits.admit(delta.text, self._decode_ms())
                yield Delta(delta.part, text, delta.logprobs, end_token=len(self.tokens))

    def _decode_ms(self) -> float:
        return 1e3 * (time.perf_counter() - self._first_token_s)

    def _finish(self, last: Output) -> Finish:
        text = self._parser.text
        was_cut = text.call_is_open or (last.finish == "length" and not text.stopped)
        was_cut = was_cut or self._line_limits.is_reached
        return Finish(
            reason="length" if was_cut else "tool_calls" if text.calls else "stop",
            prompt_tokens=self._prompt_tokens,
            cached_tokens=last.cached_tokens,
            completion_tokens=len(self.tokens),
            prompt_ms=round(1e3 * (self._first_token_s - self._arrived_s), 1),
            decode_ms=round(self._decode_ms(), 1),
            reasoning_tokens=self._parser.reasoning_tokens,
            stop_string=text.stop_string,
        )


class Generation:
    """Adds a request to the core, and streams its reply: deltas, then one `Finish`.

    Tokens become text as they arrive, whether or not the client is reading, so a slow client
    neither holds up the pipeline nor keeps its slot past a stop string.
    """

    def __init__(
        self,
        request: Request,
        processor: OutputProcessor,
        core: EngineCore,
        metrics: Metrics,
        opened: "OpenGenerations",
        prompt_log: PromptLog | None = None,
    ) -> None:
        self._request, self._processor = request, processor
        self._core, self._metrics = core, metrics
        self._outputs = core.add(request)
        self._events = asyncio.Queue[Delta | Finish | EvenerError]()
        self._task = asyncio.create_task(self._run())
        self._has_ended = False
        self.id, self.prompt_tokens = request.id, len(request.prompt)
        self.sampling = request.sampling
        self.max_tokens = request.max_tokens
        self._added_s = time.perf_counter()
        self._prompt_log = prompt_log
        self._opened = opened
        opened.add(self)

    @property
    def tokens(self) -> list[int]:
        """The reply's so far, which may be ahead of the events that have been read."""
        return self._processor.tokens

    def progress(self) -> Progress:
        request = self._request
        left = request.prefill_tokens_left + 1 if not self.tokens else 0
        return Progress(
            total=self.prompt_tokens,
            cache=min(request.cached_tokens, self.prompt_tokens),
            processed=max(0, self.prompt_tokens - left),
            time_ms=round(1e3 * (time.perf_counter() - self._added_s)),
        )

    def cancel(self) -> None:
        """Its reader is done with it. That ends the reply, unless it has ended."""
        self._opened.discard(self)
        if not self._has_ended:
            log.info("request cancelled", request_id=self.id)
            self._task.cancel()
            self._end("cancelled")

    def cut(self, error: EvenerError) -> None:
        """Its reader gets `error` next, in place of all that it has yet to read."""
        while not self._events.empty():
            self._events.get_nowait()
        self._events.put_nowait(error)
        if not self._has_ended:
            self._task.cancel()
            self._end("failed")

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

    async def _run(self) -> None:
        try:
            finish = await self._process_outputs()
        except EvenerError as error:
            log.info("request failed", request_id=self.id, error=type(error).__name__)
            self._fail(error)
        except Exception:
            log.exception("request failed unexpectedly", request_id=self.id)
            reason = f"Request {self.id} met a bug in Evener. The gateway's log has the details."
            self._fail(UnavailableError(reason))
        else:
            self._events.put_nowait(finish)
            self._end("finished", finish)
            # A client's own text stays out of the log.
            figures = {name: value for name, value in vars(finish).items() if name != "stop_string"}
            log.info("request finished", request_id=self.id, **figures)

    async def _process_outputs(self) -> Finish:
        while True:
            output = await self._outputs.get()
            if isinstance(output, EvenerError):
                raise output
            if output.error:
                raise output.error
            entries = 2 + len(output.logprobs.top) if output.logprobs else 1
            current_caller().memory.add_reply(_BYTES_PER_ENTRY * entries)
            deltas, finish = self._processor.process(output)
            for delta in deltas:
                self._events.put_nowait(delta)
            if finish:
                return dataclasses.replace(finish, queued_ms=self._request.queued_ms)

    def _fail(self, error: EvenerError) -> None:
        self._events.put_nowait(error)
        self._end("failed")

    def _end(self, outcome: Outcome, finish: Finish | None = None) -> None:
        self._has_ended = True
        self._metrics.request_ended(outcome, finish)
        if self._prompt_log:
            self._prompt_log.add(self.id, outcome, self._request.prompt, self.tokens)
        self._core.abort(self._request)  # the core knows nothing of stop strings or of clients


class OpenGenerations:
    """Those that still have a reader. A slow one may be far behind a reply that has ended."""

    def __init__(self) -> None:
        self._generations: set[Generation] = set()
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    def add(self, generation: Generation) -> None:
        self._generations.add(generation)
        self._is_empty.clear()

    def discard(self, generation: Generation) -> None:
        self._generations.discard(generation)
        if not self._generations:
            self._is_empty.set()

    async def cut_after(self, seconds: float, error: EvenerError) -> None:
        """Returns sooner if all have been read."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), seconds)
        for generation in self._generations:
            generation.cut(error)
