"""Keeps a pipeline up: through lost workers, returning ones, and those that ask to leave."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

import structlog

from evener.checkpoint.fingerprint import fingerprint
from evener.errors import EvenerError, NoRoomError, UnavailableError
from evener.planning.model_shape import ModelShape
from evener.rpc.tasks import first_of
from gateway.cluster.deployment import Deployment
from gateway.cluster.planning import Layout, Replanner
from gateway.cluster.profiles import ProfileStore
from gateway.cluster.workers import Roster, may_pass
from gateway.engine.core import Ledger
from gateway.monitoring.metrics import Metrics
from gateway.settings import Settings

_RETRY_S = 0.5
_REPLAN_S = 5.0
_MOST_FIRST_LOADS = 3
_LOADING = "The model is still loading."

log = structlog.get_logger()


class Supervisor:
    def __init__(
        self, settings: Settings, shape: ModelShape, ledger: Ledger, metrics: Metrics
    ) -> None:
        self.serving: Deployment | None = None
        self.is_recovering = False  # not serving, but soon enough for requests to wait
        self.context = 0  # the same in every pipeline; 0 until the first serves
        self._settings, self._ledger, self._metrics = settings, ledger, metrics
        self._store = ProfileStore(shape)
        self._roster = Roster(settings, fingerprint(settings.model, fetch=False))
        self._replanner = Replanner(settings, shape, self._store)
        self._state = _LOADING

    @property
    def why_not(self) -> str:
        """Why nothing is serving."""
        absences = [str(error) for error in self._roster.absent.values()]
        return " ".join(f"{each.rstrip('.')}." for each in dict.fromkeys([self._state, *absences]))

    async def run(self, on_change: Callable[[], object]) -> NoReturn:
        """Until cancelled. Before it has ever served, a refusal that will not pass is raised."""
        try:
            while True:
                try:
                    layout = await (self._next_layout() if self.context else self._first_layout())
                except EvenerError as error:
                    await self._stand_by(error)
                else:
                    await self._serve(layout, on_change)
        finally:
            self._state, self.is_recovering = "The gateway is stopping.", False
            self._ledger.fail_all(UnavailableError("The gateway stopped before the reply ended."))
            await self._roster.close()

    async def _first_layout(self) -> Layout:
        await self._roster.assemble()
        return await self._replanner.first(self._roster.present)

    async def _next_layout(self) -> Layout:
        await self._roster.muster()
        return await self._replanner.again(self._roster.present)

    async def _stand_by(self, error: EvenerError) -> None:
        """There is no plan: end the open requests, and pause until one is worth seeking again."""
        if not self.context and not may_pass(error):
            raise error
        state = f"The model cannot be served{' for now' * bool(self.context)}. {error}"
        if self.is_recovering or self._state == _LOADING:
            log.warning("not serving", reason=str(error))
        self._state, self.is_recovering = state, False
        self._ledger.fail_all(UnavailableError(self.why_not))
        self._roster.shorten_rests()  # there is no pipeline for their next try to disturb
        known = len(self._roster.present)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_S if may_pass(error) else _REPLAN_S):
                await self._roster.until(lambda: len(self._roster.present) > known)

    async def _serve(self, layout: Layout, on_change: Callable[[], object]) -> None:
        """Load one pipeline, and return when it has ended."""
        caveat = self._replanner.caveat(layout)
        deployment = Deployment(
            self._settings, layout, caveat, self._store, self._ledger, self._metrics
        )
        self._roster.note_loading(layout.workers, deployment.id)
        if not self.is_recovering:
            self._state = _LOADING

        async def preside() -> None:
            await deployment.ready.wait()
            self._take_into_service(deployment)
            on_change()
            await first_of(deployment.pipeline.leaving.wait(), self._until_bettered(layout))
            # A replay reads every open prompt again, which an idle moment avoids.
            await self._ledger.until_empty(self._settings.drain_s)
            log.info("changing the pipeline")
            self._state = "The pipeline is changing, as a worker has returned or is stopping."

        try:
            await first_of(deployment.run(), preside())
        except EvenerError as error:
            if self.serving:
                self._on_loss(deployment, error)
            else:
                self._on_failed_load(deployment, error)
        finally:
            if self.serving:
                self.serving, self.is_recovering = None, True
                on_change()

    def _take_into_service(self, deployment: Deployment) -> None:
        ranking, plan = deployment.ranking, deployment.ranking.plans[0]
        if not self.context:
            self.context = ranking.context
            self._ledger.limit = ranking.slots + self._settings.policy.max_queue
        self.serving, self.is_recovering = deployment, False
        self._roster.note_loaded(deployment.layout.workers)
        # Whoever was warned of a loss should also hear how it ended.
        report = log.info if self._state == _LOADING else log.warning
        report("serving", devices=plan.devices, split=plan.split, slots=ranking.slots)

    async def _until_bettered(self, current: Layout) -> None:
        """Until a worker has returned that a plan would use."""
        considered = set(current.addresses.values())
        while True:
            await self._roster.until(lambda: not considered.issuperset(self._roster.present))
            try:
                layout = await self._replanner.again(self._roster.present)
            except EvenerError as error:
                log.info("cannot plan for a returned worker", reason=str(error))
            else:
                if not set(layout.workers) <= set(current.workers):
                    # Its load may fail again and again, and each try would restart every read.
                    if self._roster.any_failed_to_load(layout.workers):
                        await self._ledger.until_empty(None)
                    return
                considered.update(layout.addresses.values())
            if not considered.issuperset(self._roster.present):
                await asyncio.sleep(_REPLAN_S)

    def _on_loss(self, deployment: Deployment, error: EvenerError) -> None:
        log.warning("pipeline lost", reason=str(error))
        self._state = "The pipeline was lost, and is being rebuilt."
        self._metrics.pipeline_lost()
        self._ledger.blame(deployment.driver.at_work(), error)

    def _on_failed_load(self, deployment: Deployment, error: EvenerError) -> None:
        failures = self._roster.note_failed_load(deployment.pipeline.culprit, error)
        if not self.context and (failures == _MOST_FIRST_LOADS or not may_pass(error)):
            raise error
        log.warning("the pipeline did not load", reason=str(error))
        if isinstance(error, NoRoomError) or failures > 1:
            self._replanner.forget(deployment.layout)
