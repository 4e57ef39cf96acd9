"""The gateway without its APIs: it keeps a pipeline up and turns requests into generations."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import NoReturn

import structlog

from evener.errors import UnavailableError
from evener.logs import current_request_id, new_request_id
from evener.planning.plan import PlanRequest, Ranking
from gateway.cluster.deployment import Deployment
from gateway.cluster.planning import rank
from gateway.cluster.supervisor import Supervisor
from gateway.engine.core import Ledger
from gateway.engine.input_processor import Intake
from gateway.engine.output_processor import GenerateRequest, Generation
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.status import Status
from gateway.settings import Settings, servable_shape
from gateway.text.chat import Chat

log = structlog.get_logger()


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.shape, skipped = servable_shape(
            settings.model, settings.quantize, settings.options, settings.rope_scaling
        )
        for part in skipped:
            log.warning(f"skipping the model's {part}, which Evener does not run")
        self.intake = Intake(settings.model, self.shape)
        self.metrics = Metrics()
        self._ledger = Ledger(self.metrics)
        self._supervisor = Supervisor(settings, self.shape, self._ledger, self.metrics)
        self._is_draining = False
        self._on_ready: Callable[[bool], object] = lambda is_ready: None

    @property
    def serving(self) -> Deployment:
        if self._is_draining or not self._supervisor.serving:
            raise UnavailableError(self._why_not)
        return self._supervisor.serving

    @property
    def context(self) -> int:
        """The tokens that a request may have. Raises while requests are refused."""
        self._check_accepting()
        return self._supervisor.context

    def status(self) -> Status:
        serving = self._supervisor.serving
        status = serving.status() if serving else Status(ready=False)
        return dataclasses.replace(
            status,
            ready=not self._why_not,
            reason=self._why_not,
            queue=status.queue + self._ledger.queue(),
        )

    async def run(self, on_ready: Callable[[bool], object]) -> NoReturn:
        """Serve until cancelled. Before it has ever served, a lasting refusal is raised."""
        self._on_ready = on_ready
        await self._supervisor.run(lambda: on_ready(not self._why_not))

    async def drain(self) -> None:
        """Refuse new requests, and give the open ones `drain_s` to finish."""
        log.info("draining")
        self._is_draining = True
        self._on_ready(False)
        await self._ledger.until_empty(self.settings.drain_s)

    async def generate(self, request: GenerateRequest) -> Generation:
        """Check and queue a request. The caller must cancel the generation if it stops reading."""
        arrived_s = time.perf_counter()
        context, request_id = self.context, current_request_id() or new_request_id()
        with self._ledger.reserving():
            queued, generation = await asyncio.to_thread(
                self.intake.prepare, request, request_id, context
            )
            generation.arrived_s = arrived_s
            self._check_accepting()
            self._ledger.open(queued, generation)
        return generation

    async def count_tokens(self, chat: Chat) -> int:
        """Holds a place in the queue, since it costs as much as preparing a request."""
        context = self.context
        with self._ledger.reserving():
            return await asyncio.to_thread(self.intake.count_tokens, chat, context)

    async def rank(self, request: PlanRequest) -> Ranking:
        return await rank(self.settings.planner, request, self.settings.cluster)

    @property
    def _why_not(self) -> str:
        if self._is_draining:
            return "The gateway is stopping, and only finishes the requests that it has."
        return "" if self._supervisor.serving else self._supervisor.why_not

    def _check_accepting(self) -> None:
        if self._is_draining or not (self._supervisor.serving or self._supervisor.is_recovering):
            raise UnavailableError(self._why_not)
