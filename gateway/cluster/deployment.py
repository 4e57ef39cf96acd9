"""One plan in force: its pipeline, its scheduler, and what running it teaches the next plan."""

import asyncio
import dataclasses
import math
from typing import NoReturn

import structlog

from evener.checkpoint.locate import canonical
from evener.errors import EvenerError
from evener.logs import new_request_id
from evener.pipeline.stage_spec import StageSpec
from evener.planning.memory import GIB, kv_bytes_per_token
from evener.planning.plan import PlanRequest, StagePlan
from evener.planning.profile import StageTiming
from gateway.cluster.calibration import advise
from gateway.cluster.pipeline import Pipeline
from gateway.cluster.planning import Layout, rank
from gateway.cluster.profiles import ProfileStore, well_measured
from gateway.engine.core import Ledger
from gateway.engine.driver import Driver
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.status import Status
from gateway.scheduler.scheduler import Capacity, Scheduler
from gateway.settings import Settings, yarn_factor

REVIEW_EVERY_S = 20.0
AGREEING_REVIEWS = 4

log = structlog.get_logger()


class Consensus:
    """Lets advice through once several reviews in a row give some, so a bad minute gives none."""

    def __init__(self) -> None:
        self._agreeing = 0

    def add(self, advice: str) -> str:
        self._agreeing = self._agreeing + 1 if advice else 0
        return advice if self._agreeing >= AGREEING_REVIEWS else ""


class Deployment:
    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        caveat: str,
        store: ProfileStore,
        ledger: Ledger,
        metrics: Metrics,
    ) -> None:
        self.id, self.layout, self.ranking = new_request_id(), layout, layout.ranking
        self.ready = asyncio.Event()
        self._settings, self._store, self._ledger = settings, store, ledger
        self._request, self._plan = layout.request, layout.ranking.plans[0]
        self._caveat, self._advice = caveat, ""
        workers = layout.workers
        next_workers = [*map(str, workers[1:]), ""]
        specs = map(self._spec, self._plan.stages, next_workers)
        self.pipeline = Pipeline(list(zip(workers, specs, strict=True)), settings.cluster)
        scheduler = Scheduler(self._capacity(), settings.policy)
        self.driver = Driver(scheduler, self._plan, self.pipeline.send, ledger, metrics)

    async def run(self) -> NoReturn:
        """Serve the ledger's requests until cancelled. Raises as soon as a stage fails."""

        def on_ready() -> None:
            self._ledger.on_change = self.driver.supply
            self.driver.supply()
            self.ready.set()

        def on_routing(stage: int, counts: list[float]) -> None:
            self._store.add_routing(_layers(self._plan.stages[stage]), counts)

        reviewing = asyncio.create_task(self._keep_reviewing())
        try:
            await self.pipeline.run(on_ready, self.driver.on_report, on_routing)
        finally:
            self._ledger.recall()
            reviewing.cancel()
            self._record_timings()
            self._store.save()

    def plan_request(self) -> PlanRequest:
        """The request that made this plan, with all that has been measured since."""
        self._record_timings()
        profile = self._store.profile(self._request.inventory)
        return dataclasses.replace(self._request, profile=profile)

    def status(self) -> Status:
        return dataclasses.replace(self.driver.status(), advice=self._caveat or self._advice)

    async def _keep_reviewing(self) -> NoReturn:
        reviewed, consensus = self._request.profile, Consensus()
        while True:
            await asyncio.sleep(REVIEW_EVERY_S)
            before, request = reviewed, self.plan_request()
            if (reviewed := request.profile) != before:
                await asyncio.to_thread(self._store.save)
            if self._caveat or reviewed.timings == before.timings:
                continue
            try:
                advice = consensus.add(await self._review(request))
            except EvenerError as error:  # serving needs no planner
                log.info("cannot review the plan", reason=str(error))
            else:
                if advice and not self._advice:
                    log.warning("another split would be faster", advice=advice)
                self._advice = advice

    async def _review(self, request: PlanRequest) -> str:
        request = dataclasses.replace(request, profile=well_measured(request.profile))
        if not request.profile.timings:
            return ""
        plan, options = self._plan, request.options
        as_now = dataclasses.replace(
            options, devices=plan.devices, split=plan.split, chunk=plan.chunk, top=1
        )
        anew = dataclasses.replace(options, split=None, top=1)
        planner, cluster = self._settings.planner, self._settings.cluster
        current, best = [
            await rank(planner, dataclasses.replace(request, options=each), cluster)
            for each in (as_now, anew)
        ]
        return advise(current.plans[0], best)

    def _record_timings(self) -> None:
        sizes = self.ranking.slots, self.ranking.context, self._settings.options.kv
        timings = (
            StageTiming(
                stage.device,
                stage.first_layer,
                stage.end_layer,
                *sizes,
                stage.link_gbps,
                history.meter.prompt.value(),
                history.meter.decode.value(),
            )
            for stage, history in zip(self._plan.stages, self.driver.stages, strict=True)
        )
        self._store.add_timings(self._request.inventory, timings)

    def _spec(self, stage: StagePlan, next_worker: str) -> StageSpec:
        settings = self._settings
        return StageSpec(
            pipeline_id=self.id,
            model=canonical(settings.model),
            quantize=settings.quantize,
            first_layer=stage.first_layer,
            end_layer=stage.end_layer,
            slots=self.ranking.slots,
            context=self.ranking.context,
            kv=settings.options.kv,
            next_worker=next_worker,
            overtake_share=settings.policy.stage_share,
            chunk=self._plan.chunk,
            cache_bytes=stage.cache_bytes,
            pcie_frac=settings.options.pcie_frac,
            routing_counts=self._store.routing_counts(_layers(stage)),
            yarn_factor=yarn_factor(
                settings.rope_scaling, self._request.shape, self.ranking.context
            ),
            spec=settings.options.spec,
        )

    def _capacity(self) -> Capacity:
        shape, gib = self._request.shape, self._settings.park_gib
        if gib is None:
            gib = min(host.ram_gib or 0 for host in self._request.inventory.hosts) / 8
        token_bytes = kv_bytes_per_token(shape, range(len(shape.layers)), self._settings.options.kv)
        state_bytes = sum(layer.state_bytes for layer in shape.layers)
        return Capacity(
            len(self._plan.stages),
            self.ranking.slots,
            self._plan.chunk,
            park_budget_tokens=int(gib * GIB / max(token_bytes, 1)),
            state_tokens=math.ceil(state_bytes / max(token_bytes, 1)),
            draft_cost=self._plan.draft_cost,
        )


def _layers(stage: StagePlan) -> range:
    return range(stage.first_layer, stage.end_layer)
