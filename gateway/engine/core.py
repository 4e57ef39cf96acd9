"""The open requests, which outlive pipelines: each new one is given what is left of them."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import structlog

from evener.errors import BusyError, EvenerError, UnavailableError
from evener.logs import new_request_id
from gateway.engine.output_processor import Generation
from gateway.monitoring.metrics import Metrics, Outcome
from gateway.monitoring.status import QueuedStatus
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Output

# A request may be what kills a worker. It gets a last try, with the others held back, and ends
# if that makes this many losses in a row. So many new tokens end the row.
MOST_LOSSES = 3
CLEARING_TOKENS = 16

log = structlog.get_logger()


@dataclass(eq=False)
class _Entry:
    request: Request
    generation: Generation
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    losses: int = 0
    cleared_at: int = 0  # the length of `output` at which `losses` goes back to zero

    def remainder(self) -> Request:
        if not self.output:
            return self.request
        return dataclasses.replace(
            self.request,
            prompt=[*self.request.prompt, *self.output],
            max_tokens=self.request.max_tokens - len(self.output),
            replayed=len(self.output),
        )


class Ledger:
    """A pipeline's driver follows it, by calling `changes` whenever `on_change` is called."""

    def __init__(self, metrics: Metrics) -> None:
        self.limit = 0  # the slots and the queue together
        self.on_change: Callable[[], None] = _nothing
        self._metrics = metrics
        self._reserved = 0
        self._open: dict[str, _Entry] = {}  # by arrival
        self._waiting: dict[str, _Entry] = {}  # those that the driver has not been given
        self._ended: list[str] = []  # those that it must be told to drop
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """Hold a place for a request while it is being prepared. `open` it within."""
        if len(self._open) + self._reserved >= self.limit:
            raise BusyError(
                f"All slots are busy and the queue is full, with {self.limit} requests between "
                "them. Try again shortly."
            )
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    def open(self, request: Request, generation: Generation) -> None:
        # Clients may choose ids, and one that repeats another's must not be able to cancel it.
        if request.id in self._open:
            generation.id = f"{request.id}-{new_request_id()}"
            request = dataclasses.replace(request, id=generation.id)

        def cancel() -> None:
            log.info("request cancelled", request_id=request.id)
            self._close(request.id, "cancelled")
            self.on_change()

        generation.cancel = cancel
        self._open[request.id] = self._waiting[request.id] = _Entry(request, generation)
        self._is_empty.clear()
        self.on_change()

    def changes(self) -> tuple[list[str], list[Request]]:
        """The requests that have ended since the last call, and those that may now start."""
        ended, self._ended = self._ended, []
        if not self._waiting:
            return ended, []
        suspects = [id for id, entry in self._open.items() if entry.losses == MOST_LOSSES - 1]
        suspects.sort(key=lambda id: len(self._open[id].request.prompt))
        starting = [id for id in suspects[:1] or self._waiting if id in self._waiting]
        return ended, [self._waiting.pop(id).remainder() for id in starting]

    def take(self, output: Output) -> None:
        entry = self._open.get(output.request_id)
        if entry is None:  # an earlier token of the same step ended it
            return
        if not entry.output:
            entry.cached_tokens = output.cached_tokens
        elif output.cached_tokens != entry.cached_tokens:  # the client's prompt was read only once
            output = dataclasses.replace(output, cached_tokens=entry.cached_tokens)
        entry.output.append(output.token)
        if len(entry.output) == entry.cleared_at:
            entry.losses = 0
        if entry.generation.take(output):
            self._close(output.request_id, "finished" if entry.generation.finish else "failed")

    def recall(self) -> None:
        """The pipeline has ended, and every request waits for the next."""
        self.on_change, self._waiting, self._ended = _nothing, dict(self._open), []

    def blame(self, at_work: Collection[str], cause: EvenerError) -> None:
        """Count a lost pipeline against the requests that it was running."""
        for id in self._open.keys() & at_work:
            entry = self._open[id]
            entry.losses += 1
            entry.cleared_at = len(entry.output) + CLEARING_TOKENS
            if entry.losses == MOST_LOSSES:
                log.error("request given up, as the likely cause of the losses", request_id=id)
                reason = (
                    f"The pipeline was lost {MOST_LOSSES} times in a row while it ran this "
                    f"request, which is not tried again. {cause}"
                )
                self._fail(id, UnavailableError(reason))

    def fail_all(self, error: EvenerError) -> None:
        for id in list(self._open):
            self._fail(id, error)
        self.on_change()

    async def until_empty(self, most_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), most_s)

    def queue(self) -> tuple[QueuedStatus, ...]:
        return tuple(
            QueuedStatus(id, len(entry.request.prompt) + len(entry.output))
            for id, entry in self._waiting.items()
        )

    def _fail(self, id: str, error: EvenerError) -> None:
        self._open[id].generation.fail(error)
        self._close(id, "failed")

    def _close(self, id: str, outcome: Outcome) -> None:
        generation = self._open.pop(id).generation
        generation.cancel = _nothing
        self._metrics.ended(generation.finish, outcome)
        if not self._waiting.pop(id, None):
            self._ended.append(id)
        if not self._open:
            self._is_empty.set()


def _nothing() -> None:
    pass
