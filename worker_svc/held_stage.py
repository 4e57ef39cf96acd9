"""A worker holds a stage from its loading until the gateway's call ends."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import structlog

from evener.checkpoint.fingerprint import file_stamps
from evener.errors import (
    DeviceError,
    EvenerError,
    InputError,
    UnavailableError,
)
from evener.pipeline import wire
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import StepReport
from evener.rpc.address import Address
from evener.rpc.auth import Credentials
from evener.rpc.convert import to_message
from evener.v1 import worker_pb2
from worker_svc.backends.progress import Progress
from worker_svc.compute_thread import ComputeThread
from worker_svc.hardware.devices import Hardware
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.kv.hand_over import HandOver
from worker_svc.kv.lasting_cache import lasting_cache
from worker_svc.links import Link, open_link
from worker_svc.model_runner import ModelRunner
from worker_svc.step_loop import Outlets, StepLoop
from worker_svc.vision.convert import open_mmproj
from worker_svc.vision.process import EncoderProcess, EncoderSpec
from worker_svc.watchdog import Watchdog

log = structlog.get_logger()

LoadStage = Callable[[DiskCache | None, Progress], ModelRunner]


@dataclass(frozen=True)
class WorkerParts:
    """A stage uses these parts of its worker, which outlive it."""

    hardware: Hardware
    watchdog: Watchdog
    compute: ComputeThread
    credentials: Credentials
    hand_over: HandOver
    backend: str  # its name, on which stored conversations depend
    encoder_card: str  # the --device by which a vision encoder can open the card too, if any
    encoder_threads: int


class HeldStage:
    """The worker holds a stage from the start of its loading until its `call` ends."""

    def __init__(self, spec: StageSpec, worker: WorkerParts, call: asyncio.Task[Any]) -> None:
        """`call` is the task of the gateway's RunStage call, whose end releases the stage."""
        self.pipeline_id = spec.pipeline_id
        self.call = call
        self.steps: StepLoop | None = None  # while the stage takes steps
        self.encoder: EncoderProcess | None = None
        self._spec = spec
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        # Events for the gateway, and then a task that has ended.
        self._events = asyncio.Queue[worker_pb2.StageEvent | asyncio.Future[Any]]()

    def tell(self, event: worker_pb2.StageEvent) -> None:
        """Send the gateway an event, from any thread."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def run(self, load: LoadStage) -> AsyncGenerator[worker_pb2.StageEvent, None]:
        """Load the stage and serve its steps, and yield the events for the gateway.

        `load` builds the stage's runner, on the compute thread. The events tell of its progress,
        then of any stored conversations, then that the stage is loaded, and then of its steps.

        Besides events, `_events` receives each background task as it ends. That stops the loop
        which reads the queue, and the task's result then raises any failure.
        """
        spec = self._spec
        compute = self._worker.compute
        async with AsyncExitStack() as resources:
            stamps = await asyncio.to_thread(file_stamps, spec.model)
            disk = await self._open_disk_cache(resources)
            progress = Progress(lambda words: self.tell(worker_pb2.StageEvent(progress=words)))
            loading = asyncio.create_task(compute.run(load, disk, progress))
            loading.add_done_callback(self._events.put_nowait)
            resources.callback(loading.cancel)
            while isinstance(event := await self._events.get(), worker_pb2.StageEvent):
                yield event
            runner = loading.result()
            # The disk cache was opened for the files as they were before the load.
            if await asyncio.to_thread(file_stamps, spec.model) != stamps:
                raise UnavailableError(f"{spec.model} was replaced while it was being loaded.")
            if runner.model.is_last == bool(spec.next_worker):
                raise InputError("Every stage but the last needs a next worker.")
            log.info("stage loaded", layers=f"{spec.first_layer}-{spec.end_layer - 1}")

            if spec.mmproj:
                self.encoder = await self._start_encoder(resources)
            if runner.disk and runner.model.is_first:
                for stored in await compute.run(runner.disk.conversations):
                    message = to_message(stored, worker_pb2.StoredConversation)
                    yield worker_pb2.StageEvent(stored=message)
            self._start_steps(runner, await self._open_link(resources), resources)
            try:
                yield worker_pb2.StageEvent(loaded=worker_pb2.StageLoaded())
                while isinstance(event := await self._events.get(), worker_pb2.StageEvent):
                    yield event
                event.result()
            except DeviceError:
                raise
            except UnavailableError as error:
                yield worker_pb2.StageEvent(link_lost=str(error))

    def _start_steps(
        self, runner: ModelRunner, link: Link | None, resources: AsyncExitStack
    ) -> None:
        """Start the compute thread's loop, and watch the connection to the next worker, if any.

        Both stop when `resources` closes.
        """
        worker = self._worker
        outlets = Outlets(self._send_reports, self._send_routing, link.send if link else None)
        steps = StepLoop(
            runner, self._spec.overtake_share, outlets, worker.hardware.use_cores, worker.watchdog
        )
        tasks = [asyncio.create_task(worker.compute.run_unwatched(steps.run))]
        if link:
            tasks.append(asyncio.create_task(link.watch()))
        for task in tasks:
            task.add_done_callback(self._events.put_nowait)  # they end only by failing

        def stop() -> None:
            steps.stop()
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # the first failure is the one to report
            log.info("stage released")

        resources.callback(stop)
        self.steps = steps

    def _send_reports(self, reports: Sequence[StepReport]) -> None:
        messages = [wire.report_message(report) for report in reports]
        self.tell(worker_pb2.StageEvent(reports=worker_pb2.StepReports(reports=messages)))

    def _send_routing(self, counts: Sequence[float]) -> None:
        """Send the gateway the tokens routed to each (layer, expert) since the last such event."""
        self.tell(worker_pb2.StageEvent(routing=worker_pb2.RoutingCounts(counts=counts)))

    async def _start_encoder(self, resources: AsyncExitStack) -> EncoderProcess:
        """Start the vision encoder. If it fails, text is still served and images get the reason."""
        spec = self._spec
        card = self._worker.encoder_card if spec.encodes_on_card else ""
        threads = self._worker.encoder_threads

        def find_spec() -> EncoderSpec:
            path = open_mmproj(spec.model, spec.mmproj)
            log.info("starting the vision encoder", mmproj=str(path), device=card or "cpu")
            return EncoderSpec(path, spec.image_max_tokens, threads, card)

        encoder = EncoderProcess(find_spec)
        resources.callback(encoder.close)
        try:
            await encoder.start()
        except EvenerError as error:
            log.warning("images cannot be read", reason=str(error))
        return encoder

    async def _open_disk_cache(self, resources: AsyncExitStack) -> DiskCache | None:
        """Open the stage's store of KV caches on disk, or return None if it has none.

        With `keeps_on_disk`, the store outlasts the server. Otherwise it is a temporary one, which
        only carries conversations across a move of the split.
        """
        spec = self._spec
        if not spec.disk_cache_bytes:
            return None
        if not spec.keeps_on_disk:
            return await self._worker.hand_over.open(spec)
        self._worker.hand_over.close()
        # The watchdog stays out of this, since it may read the whole model or wait for a worker
        # that does.
        cache = lasting_cache(spec, self._worker.backend)
        return await asyncio.to_thread(resources.enter_context, cache)

    async def _open_link(self, resources: AsyncExitStack) -> Link | None:
        """Connect to the next stage's worker, or from the last stage back to the first.

        Return None for a pipeline's only stage, and for a last stage that cannot reach the first.
        The connection closes with `resources`.
        """
        spec = self._spec
        if not (to := spec.next_worker or (spec.first_layer and spec.first_worker)):
            return None
        link = await resources.enter_async_context(
            open_link(Address.parse(to), spec, self._worker.credentials)
        )
        if spec.next_worker or link.has_answered:
            return link
        log.warning("the first stage cannot be reached, so each token passes the gateway", at=to)
        return None
