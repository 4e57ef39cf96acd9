"""Run one plan on its pipeline, and gather the stages' timings and routing counts."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Coroutine

from evener.checkpoint.locate import canonical
from evener.logs import new_request_id
from evener.pipeline.kv_pool import kv_pool
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Step, StepReport, Stored
from evener.planning.conversation_memory import ConversationSizes
from evener.planning.memory import GIB
from evener.planning.plan import PlanRequest, Ranking, StagePlan
from evener.planning.profile import StageTiming
from evener.rpc.address import Address
from evener.rpc.tasks import first_of
from gateway.cluster.calibration import PlanReviewer, hop_ms
from gateway.cluster.images import ImageEncoder
from gateway.cluster.pipeline import Pipeline
from gateway.cluster.planning import ClusterPlan
from gateway.cluster.profiles import ProfileStore
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.stage_history import StageHistory
from gateway.scheduler.kv_manager import Capacity
from gateway.settings import Settings, yarn_factor


class Deployment:
    """A deployment runs one plan, from its loading on the workers to its end.

    `load` it, then `send` steps and await each `next_finished_step`. Always `unload` it. It is
    *retired* when it ends on purpose, and *lost* when a stage or a link fails.
    """

    def __init__(
        self,
        settings: Settings,
        cluster_plan: ClusterPlan,
        caveat: str,
        profiles: ProfileStore,
        metrics: Metrics,
        on_advice: Callable[[Ranking], None],
        images: ImageEncoder,
    ) -> None:
        """Prepare the stages of a plan, without loading them.

        `caveat` says what the plan has had to do without, if anything. If it is empty, `on_advice`
        is called with the planner's ranking whenever measured timings favour another split.
        """
        self.id = new_request_id()
        self.cluster_plan = cluster_plan
        self.ranking = cluster_plan.ranking
        self._request = cluster_plan.request
        self._plan = cluster_plan.ranking.plans[0]
        self._settings = settings
        self._profiles = profiles
        self._metrics = metrics
        self._caveat = caveat
        self.images = images
        self.capacity, self._disk_cache_bytes = self._capacity()
        self.stages = [StageHistory(stage, self._plan.chunk) for stage in self._plan.stages]
        workers = cluster_plan.workers
        next_workers = [*map(str, workers[1:]), ""]
        stage_specs = map(self._stage_spec, self._plan.stages, next_workers)
        self.pipeline = Pipeline(list(zip(workers, stage_specs, strict=True)), settings.cluster)
        self._reviewer = PlanReviewer(
            settings, self.ranking, profiles, self.plan_request, None if caveat else on_advice
        )
        # The last stage's reports, and then the task whose end has ended the deployment.
        self._finished = asyncio.Queue[StepReport | asyncio.Task[None]]()
        self._tasks: list[asyncio.Task[None]] = []
        self._started_s = time.monotonic()

    @property
    def progress(self) -> list[str]:
        """Return a sentence for each stage that has told how far its loading has come."""
        stages = self._plan.stages
        return [f"{stages[i].device} is {words}" for i, words in self.pipeline.progress.items()]

    async def load(self) -> None:
        """Return once every stage has loaded and run a step. Raise if one fails."""
        loaded = asyncio.Event()
        running = self._spawn(self.pipeline.run(loaded.set, self._on_report, self._on_routing))
        running.add_done_callback(self._finished.put_nowait)
        self._spawn(self._reviewer.run())
        await first_of(loaded.wait(), asyncio.shield(running))

    def send(self, step: Step) -> None:
        """Send a step into the pipeline, and tell each stage's history to expect its report."""
        self.pipeline.send(step)
        for stage in self.stages:
            stage.expect(step, self.now_s())

    async def next_finished_step(self) -> StepReport | None:
        """Return the last stage's next report, or None once the deployment has ended on purpose.

        Raise if a stage, a connection or a background task has failed.
        """
        item = await self._finished.get()
        return item if isinstance(item, StepReport) else item.result()

    def retire_after(self, work: Coroutine[None, None, None]) -> None:
        """Run `work` in the background. Once it returns, `next_finished_step` returns None."""
        self._spawn(work).add_done_callback(self._finished.put_nowait)

    def run_beside(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Run `work` in the background until `unload`. `next_finished_step` raises its error."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and task.exception():
                self._finished.put_nowait(task)

        task = self._spawn(work)
        task.add_done_callback(on_done)
        return task

    async def unload(self) -> None:
        """Have the workers drop their stages, by ending the calls, and save what was measured."""
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*self._tasks, return_exceptions=True)
        finally:
            self._record_timings()
            self._profiles.save()

    def take_stored(self) -> list[Stored]:
        """Return the conversations that the disk cache held when the stages loaded.

        Later calls return none, so that their tokens are not held in memory twice.
        """
        stored = self.pipeline.stored
        self.pipeline.stored = []
        return stored

    @property
    def failed_layers(self) -> range:
        """Return the layers of the stage at which the pipeline was lost."""
        stage = self.cluster_plan.workers.index(self.pipeline.failed_worker)
        return _layers(self._plan.stages[stage])

    @property
    def encoder_worker(self) -> Address | None:
        """Return the address of the worker that runs the vision encoder, if the plan has one."""
        placement = self.ranking.encoder
        return self.cluster_plan.addresses[placement.device] if placement else None

    @property
    def advice(self) -> str:
        """Return a note for the operator: what the plan lacks, or a faster split, or else ""."""
        return self._caveat or self._reviewer.advice

    def now_s(self) -> float:
        """Return the seconds since the deployment was made, which the stages' histories use."""
        return time.monotonic() - self._started_s

    def plan_request(self) -> PlanRequest:
        """Return the request that made this plan, with all that has been measured since."""
        self._record_timings()
        profile = self._profiles.profile(self._request.inventory)
        return dataclasses.replace(self._request, profile=profile)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def _on_report(self, stage: int, report: StepReport) -> None:
        """Record a stage's report of a step, and pass the last stage's to `next_finished_step`."""
        self.stages[stage].add(report, self.now_s())
        self._metrics.step(self._plan.stages[stage].device, report)
        if stage == len(self.stages) - 1:
            self._finished.put_nowait(report)

    def _on_routing(self, stage: int, counts: list[float]) -> None:
        """Add a stage's counts of tokens routed to each expert, layer by layer, to the profile."""
        self._profiles.add_routing(_layers(self._plan.stages[stage]), counts)

    def _record_timings(self) -> None:
        """Put each stage's mean step times so far into the profile."""
        hop = hop_ms([history.lone_decodes() for history in self.stages])
        timings = (
            StageTiming(
                device=stage.device,
                first_layer=stage.first_layer,
                end_layer=stage.end_layer,
                slots=self.ranking.slots,
                context=self.ranking.context,
                kv=self._settings.options.kv,
                link_gbps=stage.link_gbps,
                prompt=history.meter.prompt.value(),
                decode=history.meter.decode.value(),
                hop_ms=hop,
                kv_tokens=self.ranking.kv_tokens,
                kv_resident=self.ranking.kv_resident,
            )
            for stage, history in zip(self._plan.stages, self.stages, strict=True)
        )
        self._profiles.add_timings(self._request.inventory, timings)

    def _stage_spec(self, stage: StagePlan, next_worker: str) -> StageSpec:
        """Return all that a worker needs to load a stage. The last one has no `next_worker`."""
        settings = self._settings
        spec = StageSpec(
            pipeline_id=self.id,
            model=canonical(settings.model),
            quantize=settings.quantize,
            first_layer=stage.first_layer,
            end_layer=stage.end_layer,
            slots=self.ranking.slots,
            context=self.ranking.context,
            kv=settings.options.kv,
            next_worker=next_worker,
            overtake_share=settings.policy.stage_overtake_share,
            chunk=self._plan.chunk,
            cache_bytes=stage.cache_bytes,
            pcie_frac=settings.options.pcie_frac,
            routing_counts=self._profiles.routing_counts(_layers(stage)),
            yarn_factor=yarn_factor(
                settings.rope_scaling, self._request.shape, self.ranking.context
            ),
            spec=self.ranking.spec,
            draft=settings.draft if self._plan.draft_layer_cost and not next_worker else "",
            draft_layer_cost=self._plan.draft_layer_cost,
            draft_cost=self._plan.draft_cost,
            priced_depth=self.ranking.prompt_tokens,
            attention_share=self._plan.attention_share,
            reserve_bytes=int(settings.options.reserved_gib(stage.device) * GIB),
            first_worker=str(self.cluster_plan.workers[0]),
            kv_tokens=self.ranking.kv_tokens,
            kv_resident=self.ranking.kv_resident,
            disk_cache_bytes=self._disk_cache_bytes,
            run_id=settings.run_id,
            keeps_on_disk=self.capacity.keeps_on_disk,
            neighbours=self._neighbours(stage),
            ram_bytes=stage.ram_bytes,
        )
        return self._with_encoder(spec, stage)

    def _with_encoder(self, spec: StageSpec, stage: StagePlan) -> StageSpec:
        """Add the vision encoder to a stage's spec, if the plan puts it beside that stage."""
        encoder = self._request.shape.encoder
        placement = self.ranking.encoder
        if not (encoder and placement and placement.device == stage.device):
            return spec
        return dataclasses.replace(
            spec,
            mmproj=self._settings.vision.mmproj,
            image_max_tokens=encoder.max_tokens,
            encodes_on_card=placement.is_on_card,
            reserve_bytes=spec.reserve_bytes
            + (placement.memory_bytes if placement.is_on_card else 0),
        )

    def _neighbours(self, stage: StagePlan) -> tuple[str, ...]:
        """Return the addresses of the other workers on the stage's host."""
        hosts = self._request.inventory.hosts
        devices = next(host.devices for host in hosts if host.name == stage.host)
        others = (device.id for device in devices if device.id != stage.device)
        return tuple(str(self.cluster_plan.addresses[id]) for id in others)

    def _capacity(self) -> tuple[Capacity, int]:
        """Return the scheduler's view of the plan, and the size of each host's disk cache."""
        settings = self._settings
        ranking = self.ranking
        plan = self._plan
        sizes = ConversationSizes.of(
            self._request.shape, ranking.context, settings.options.kv, ranking.spec
        )
        pool = kv_pool(ranking.slots, ranking.context, ranking.kv_tokens)
        held_bytes = pool.tokens * sizes.token_bytes
        held_bytes += sum(stage.snapshot_bytes for stage in plan.stages) + plan.park_bytes
        # A hand-over takes all that the stages hold, with a margin for what is not counted.
        disk_bytes = int(settings.disk_cache_gib * GIB or 2 * held_bytes)
        capacity = Capacity(
            stages=len(plan.stages),
            slots=ranking.slots,
            chunk=plan.chunk,
            swap_budget_tokens=plan.park_bytes // sizes.token_bytes,
            state_tokens=sizes.state_tokens,
            pool=pool,
            disk_budget_tokens=disk_bytes // sizes.token_bytes,
            keeps_on_disk=bool(settings.disk_cache_gib),
            max_snapshots=plan.max_snapshots,
        )
        return capacity, disk_bytes


def _layers(stage: StagePlan) -> range:
    return range(stage.first_layer, stage.end_layer)
