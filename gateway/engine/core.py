"""The engine's loop schedules steps, sends them into the pipeline, and takes in the results.

The core deals only in token ids, and outlives pipelines. When one ends, every unfinished request
goes back into the waiting queue, and the next pipeline loads or prefills its tokens so far.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

import structlog

from evener.errors import BusyError, EvenerError, UnavailableError
from evener.logs import new_request_id
from evener.pipeline.step import Step
from gateway.cluster.deployment import Deployment
from gateway.engine.crashes import CRASH_RESET_TOKENS, CrashRecords
from gateway.engine.masks import update_masks
from gateway.monitoring.scheduler_status import queue_status, serving_status
from gateway.monitoring.status import Status
from gateway.scheduler.request import Output, Request
from gateway.scheduler.scheduler import NO_PIPELINE, Policy, Scheduler

OutputQueue = asyncio.Queue[Output | EvenerError]

log = structlog.get_logger()


class EngineCore:
    """The core runs the scheduler on the loaded pipeline, and queues each request's outputs."""

    def __init__(self, policy: Policy) -> None:
        self._scheduler = Scheduler(NO_PIPELINE, policy)
        self._outputs: dict[str, OutputQueue] = {}  # of each unfinished request, by its id
        self._added_s: dict[str, float] = {}  # when each that has yet to run was added, by its id
        self._crashes = CrashRecords()
        self._deployment: Deployment | None = None
        self._max_queue = policy.max_queue
        self._first_slots = 0  # of the first pipeline
        self._reserved = 0  # how many requests are being prepared
        self._is_idle = asyncio.Event()
        self._is_idle.set()
        self._has_stepped = asyncio.Event()
        self._encoding: asyncio.Task[None] | None = None

    async def run(self, deployment: Deployment) -> None:
        """Serve on a loaded pipeline until it is to be replaced. Raise if it fails.

        Either way, the unfinished requests go back into the queue until the workers have reloaded.
        """
        self._first_slots = self._first_slots or deployment.capacity.slots
        self._deployment = deployment
        self._scheduler.requeue_all(deployment.capacity, deployment.take_stored())
        try:
            self._schedule_and_send()
            while report := await deployment.next_finished_step():
                self._schedule_and_send(self._scheduler.update(report))
                self._has_stepped.set()
        except EvenerError as cause:
            self._record_crash(cause, deployment.failed_layers)
            raise
        finally:
            self._deployment = None
            self._scheduler.requeue_all(NO_PIPELINE)
            self._has_stepped.set()

    def _schedule_and_send(self, outputs: Sequence[Output] = ()) -> None:
        """Send the steps that can run now, and then deliver the last step's `outputs`.

        In that order, the outputs' text is parsed while the next step runs.
        """
        if (deployment := self._deployment) is None:
            return
        failures = update_masks(self._scheduler)
        for failure in failures:
            self._crashes.forget(failure.request_id)  # or it could hold the others back
        # A request that may have caused crashes is admitted alone, to see if it causes another.
        suspect = self._crashes.suspect() if self._scheduler.waiting else None
        for step in self._scheduler.schedule(admit_only=suspect):
            deployment.send(step)
            self._record_queue_times(step)
        is_encoding = self._encoding and not self._encoding.done()
        if not is_encoding and self._scheduler.next_image():
            self._encoding = deployment.run_beside(self._encode_images(deployment))
        self._deliver([*outputs, *failures])

    def _record_queue_times(self, step: Step) -> None:
        """Set `queued_ms` of each request whose first step this is."""
        for row in step.rows:
            if added_s := self._added_s.pop(row.request_id, None):
                request = self._scheduler.requests[row.request_id]
                request.queued_ms = round(1e3 * (time.perf_counter() - added_s), 1)

    async def _encode_images(self, deployment: Deployment) -> None:
        """Get the embeddings that prefills wait for, one image at a time, while steps go on."""
        while image := self._scheduler.next_image():
            try:
                self._scheduler.supply(image, await deployment.images.embeddings(image))
            except EvenerError as error:
                for request in self._scheduler.waiting_for(image):
                    self._fail(request.id, error)
            self._schedule_and_send()

    def _deliver(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self._outputs[output.request_id].put_nowait(output)
            if output.finish:
                self._remove(output.request_id)

    @property
    def max_requests(self) -> int:
        """Return how many requests may be open: the first plan's slots, and `--max-queue` more."""
        return self._first_slots + self._max_queue

    @contextlib.contextmanager
    def reserve(self) -> Iterator[None]:
        """Hold a place in the queue while a request is prepared, or raise if the queue is full.

        The place is freed on leaving, so `add` must follow before any `await`.
        """
        if len(self._outputs) + self._reserved >= self.max_requests:
            raise BusyError(
                f"All slots are busy and the queue is full, with {self.max_requests} requests "
                "between them. Try again shortly, or serve with a larger --max-queue."
            )
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    def add(self, request: Request) -> OutputQueue:
        """Schedule a request, and return the queue of its outputs.

        The queue's last item is an output with a `finish`, or an error.
        """
        if request.id in self._outputs:  # clients may choose ids, and so repeat them
            request.id = f"{request.id}-{new_request_id()}"
        queue = self._outputs[request.id] = OutputQueue()
        self._added_s[request.id] = time.perf_counter()
        self._is_idle.clear()
        self._scheduler.submit(request)
        self._schedule_and_send()
        return queue

    def abort(self, request: Request) -> None:
        """End a request and free its slot, unless it has already ended."""
        if self._scheduler.requests.get(request.id) is request:
            self._remove(request.id)
            self._schedule_and_send()

    def fail_all(self, error: EvenerError) -> None:
        for request_id in list(self._outputs):
            self._fail(request_id, error)

    async def wait_until_idle(self, timeout_s: float | None) -> None:
        """Wait until no request is open, or for `timeout_s` at most. A timeout raises nothing."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_idle.wait(), timeout_s)

    async def hand_over(self) -> None:
        """Stop running requests, and save their KV cache to disk, to reload under a new split."""
        self._scheduler.hand_over()
        await self._finish_disk_work()

    async def close_disk_cache(self) -> None:
        """Finish the KV cache's saves to disk, as the gateway stops.

        Those made only to carry conversations across a change of the layer split are deleted.
        """
        self._scheduler.delete_temporary_files()
        await self._finish_disk_work()

    async def _finish_disk_work(self) -> None:
        """Wait until the stages have made every save and deletion due in the on-disk KV cache."""
        self._schedule_and_send()
        while self._deployment and self._scheduler.has_disk_work:
            self._has_stepped.clear()
            await self._has_stepped.wait()

    def status(self) -> Status:
        if (deployment := self._deployment) is None:
            return Status(ready=False, queue=queue_status(self._scheduler))
        return serving_status(
            self._scheduler, deployment.id, deployment.stages, deployment.now_s(), deployment.advice
        )

    def _record_crash(self, cause: EvenerError, layers: range) -> None:
        """Count a crash against the running requests, and fail any that keep causing it.

        `cause` is the pipeline's error, and `layers` are those of the stage that was lost.
        """
        in_flight = self._scheduler.positions_in_flight(CRASH_RESET_TOKENS)
        for request, crashes in self._crashes.record(in_flight, layers).items():
            log.error("request given up, as the likely cause of the losses", request_id=request.id)
            reason = (
                f"The pipeline was lost {crashes} times in a row while it ran this request, which "
                f"is not tried again. {cause}"
            )
            self._fail(request.id, UnavailableError(reason))

    def _fail(self, request_id: str, error: EvenerError) -> None:
        self._outputs[request_id].put_nowait(error)
        self._remove(request_id)

    def _remove(self, request_id: str) -> None:
        self._scheduler.cancel(request_id)
        self._crashes.forget(request_id)
        del self._outputs[request_id]
        self._added_s.pop(request_id, None)
        if not self._outputs:
            self._is_idle.set()
