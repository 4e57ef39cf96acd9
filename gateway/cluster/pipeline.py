"""Hold a stage on each worker, feed steps to the first, and pass on what they all report."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from evener.errors import EvenerError, UnavailableError
from evener.pipeline import wire
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Sampling, Step, StepReport, Stored
from evener.pipeline.step_sender import StepSender
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import from_message, to_message
from evener.v1 import worker_pb2, worker_pb2_grpc

# One token through every stage proves each link before a client's request relies on it.
_FIRST_STEP = Step(0, Lane.DECODE, (Row(slot=0, position=0, tokens=[0], sampling=Sampling()),))


class Pipeline:
    """A pipeline holds a call to each stage of a plan, which keeps that stage loaded."""

    def __init__(
        self, stages: Sequence[tuple[Address, StageSpec]], credentials: Credentials = OPEN
    ) -> None:
        """`stages` pairs each worker's address with the stage for it to load, in layer order."""
        self._stages = stages
        self._credentials = credentials
        address, spec = stages[0]
        self._sender = StepSender(address, spec.pipeline_id, spec.slots, credentials)
        self._loading = len(stages)  # how many have yet to load
        self._failed_worker: Address | None = None
        self.worker_is_leaving = asyncio.Event()  # one is stopping, and waits for the gateway
        self.stored: list[Stored] = []  # in the first stage's disk cache, when it loaded
        self.progress: dict[int, str] = {}  # the latest news of each stage that is still loading

    @property
    def failed_worker(self) -> Address:
        """Return the worker that `run` raised for, or the receiving end of a broken connection."""
        return self._failed_worker or self._stages[0][0]

    def send(self, step: Step) -> None:
        self._sender.send(step)

    async def run(
        self,
        on_ready: Callable[[], None],
        on_report: Callable[[int, StepReport], None],
        on_routing: Callable[[int, list[float]], None] = lambda stage, counts: None,
    ) -> NoReturn:
        """Load the stages and hold them until cancelled. Raise as soon as any one fails.

        `on_ready` is called once a trial step has passed through them all. `on_report` gets a
        stage's index and its report of a step, and `on_routing` its index and its counts of tokens
        routed to each expert. They run in that stage's read loop.
        """

        def on_event(index: int, event: worker_pb2.StageEvent) -> None:
            if event.HasField("loaded"):
                self._loading -= 1
                self.progress.pop(index, None)
                if not self._loading:
                    self.send(_FIRST_STEP)
            elif event.HasField("progress"):
                self.progress[index] = event.progress
            elif event.HasField("routing"):
                on_routing(index, list(event.routing.counts))
            elif event.HasField("stored"):
                self.stored.append(from_message(event.stored, Stored))
            elif event.HasField("leaving"):
                self.worker_is_leaving.set()
            elif event.HasField("link_lost"):
                receiver = self._stages[(index + 1) % len(self._stages)][0]
                self._failed_worker = self._failed_worker or receiver
                sender = self._stages[index][0]
                raise UnavailableError(f"Steps cannot leave {sender}. {event.link_lost}")
            for report in event.reports.reports:
                if report.step_id != _FIRST_STEP.id:
                    on_report(index, wire.parse_report(report))
                elif index == len(self._stages) - 1:
                    on_ready()

        try:
            async with asyncio.TaskGroup() as tasks:
                for index in range(len(self._stages)):
                    tasks.create_task(self._hold(index, on_event))
                await self._sender.run()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _hold(
        self, index: int, on_event: Callable[[int, worker_pb2.StageEvent], None]
    ) -> NoReturn:
        """Have a worker load one stage, and pass on its events for as long as it holds that."""
        address, spec = self._stages[index]
        peer = f"The worker at {address}"
        try:
            async with connect(address, self._credentials) as channel:
                with remote_errors(peer):
                    request = to_message(spec, worker_pb2.StageSpec)
                    async for event in worker_pb2_grpc.WorkerStub(channel).RunStage(request):
                        on_event(index, event)
            raise UnavailableError(f"{peer} gave up its stage.")
        except EvenerError:
            self._failed_worker = self._failed_worker or address
            raise
