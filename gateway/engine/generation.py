"""Stream a request's reply as the events that every API renders, from a task of its own."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import structlog

from evener.errors import EvenerError, UnavailableError
from gateway.cluster.images import EncodingError
from gateway.engine.callers import current_caller
from gateway.engine.core import EngineCore
from gateway.engine.output_processor import OutputProcessor
from gateway.engine.prompt_log import PromptLog
from gateway.monitoring.metrics import Metrics, Outcome
from gateway.scheduler.request import Request
from gateway.text.reply import Delta, Finish, Progress, joined

# What a token or a log probability takes while it waits for its reader, and then as JSON.
_BYTES_PER_ENTRY = 512

Prepared = tuple[Request, OutputProcessor]
# It prepares a request again, given the failures of its images so far.
Prepare = Callable[[Sequence[EncodingError]], Awaitable[Prepared]]

log = structlog.get_logger()


class Generation:
    """A generation adds a request to the core, and streams its reply: deltas, then one `Finish`.

    Tokens become text as they arrive, whether or not the client is reading, so a slow client
    neither holds up the pipeline nor keeps its slot past a stop string.
    """

    def __init__(
        self,
        prepared: Prepared,
        prepare_again: Prepare,
        core: EngineCore,
        metrics: Metrics,
        opened: "OpenGenerations",
        prompt_log: PromptLog | None = None,
    ) -> None:
        """Add a prepared request to the core, and start a task to turn its tokens into events.

        If an image fails to encode, `prepare_again` redoes the prompt, given the failures so far.
        The generation stays in the set `opened` until `cancel` is called.
        """
        self._prepare_again = prepare_again
        self._core = core
        self._metrics = metrics
        self._add_to_core(prepared)
        self.id = self._request.id
        self._events = asyncio.Queue[Delta | Finish | EvenerError]()
        self._task = asyncio.create_task(self._run())
        self._has_ended = False
        self._added_s = time.perf_counter()
        self._prompt_log = prompt_log
        self._opened = opened
        opened.add(self)

    @property
    def tokens(self) -> list[int]:
        """Return the reply's tokens so far, which may be ahead of what its reader has seen."""
        return self._processor.tokens

    def progress(self) -> Progress:
        """Return how far the prefill has come. The prompt's last token counts once it is run."""
        request = self._request
        left = request.prefill_tokens_left + 1 if not self.tokens else 0
        return Progress(
            total=self.prompt_tokens,
            cache=min(request.cached_tokens, self.prompt_tokens),
            processed=max(0, self.prompt_tokens - left),
            time_ms=round(1e3 * (time.perf_counter() - self._added_s)),
        )

    def cancel(self) -> None:
        """Note that the reader has gone, and end the reply if it is still running."""
        self._opened.discard(self)
        if not self._has_ended:
            log.info("request cancelled", request_id=self.id)
            self._task.cancel()
            self._end("cancelled")

    def cut(self, error: EvenerError) -> None:
        """End the reply. The reader gets `error` next, in place of all that it has yet to read."""
        while not self._events.empty():
            self._events.get_nowait()
        self._events.put_nowait(error)
        if not self._has_ended:
            self._task.cancel()
            self._end("failed")

    async def next_event(self) -> Delta | Finish:
        """Wait for the reply's next delta or its end. Raise the error that ended it, if one did."""
        event = await self._events.get()
        if isinstance(event, EvenerError):
            raise event
        return event

    async def __aiter__(self) -> AsyncIterator[Delta | Finish]:
        while isinstance(event := await self.next_event(), Delta):
            yield event
        yield event

    async def whole(self) -> tuple[list[Delta], Finish]:
        """Wait for the reply's end, and return its deltas and its `Finish`.

        Successive deltas of the same text, reasoning or tool call are joined into one.
        """
        deltas = []
        while isinstance(event := await self.next_event(), Delta):
            deltas.append(event)
        return joined(deltas), event

    def _add_to_core(self, prepared: Prepared) -> None:
        """Submit a request to the core. After an image failure, it replaces the earlier try."""
        self._request, self._processor = prepared
        self._outputs = self._core.add(self._request)
        self.prompt_tokens = len(self._request.prompt)
        self.sampling = self._request.sampling
        self.max_tokens = self._request.max_tokens

    async def _run(self) -> None:
        """Produce the reply's events, of which the last is its `Finish` or an error."""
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
        """Turn each token into events as it arrives, and return the reply's end."""
        image_failures: list[EncodingError] = []
        while True:
            output = await self._outputs.get()
            # An image is encoded only if its prefill is reached, which is after the request was
            # accepted. Preparing it again puts a note in an earlier image's place, or else raises.
            if isinstance(output, EncodingError) and not self.tokens:
                image_failures.append(output)
                self._add_to_core(await self._prepare_again(image_failures))
                continue
            if isinstance(output, EvenerError):
                raise output
            if output.error:
                raise output.error
            # One for the token, and with logprobs, one for its own and one for each alternative.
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
        """Record how the request ended, and free its slot if it still has one."""
        self._has_ended = True
        self._metrics.request_ended(outcome, finish)
        if self._prompt_log:
            self._prompt_log.add(self.id, outcome, self._request.prompt, self.tokens)
        self._core.abort(self._request)  # the core knows nothing of stop strings or of clients


class OpenGenerations:
    """A generation is open while it has a reader, who may be far behind a reply that has ended."""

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
        """Wait up to `seconds` for all replies to be read, and end the rest with `error`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), seconds)
        for generation in self._generations:
            generation.cut(error)
