"""Keep a pipeline up: through moves, lost workers, returning ones, and those that ask to leave.

`state_machine.py` decides what to do, and this file does it.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn, Protocol

import structlog

from evener.checkpoint.fingerprint import fingerprint
from evener.errors import EvenerError, InputError, UnavailableError
from evener.planning.model_shape import ModelShape
from evener.planning.plan import Ranking
from evener.rpc.address import Address
from evener.rpc.tasks import first_of
from gateway.cluster import state_machine as machine
from gateway.cluster.deployment import Deployment
from gateway.cluster.images import ImageEncoder
from gateway.cluster.moves import Moves
from gateway.cluster.planning import ClusterPlan, Replanner
from gateway.cluster.profiles import ProfileStore
from gateway.cluster.state_machine import Do, Phase, Switch
from gateway.cluster.workers import WorkerRegistry
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.status import LostWorker
from gateway.settings import Settings

STOPPED_EARLY = "The gateway stopped before the reply ended."

log = structlog.get_logger()


class Core(Protocol):
    """The supervisor needs these methods of `gateway.engine.core`."""

    async def run(self, deployment: Deployment) -> None:
        """Serve on a loaded pipeline until it is retired. Raise if it is lost."""
        ...

    async def wait_until_idle(self, timeout_s: float | None) -> None:
        """Return once no request is open, or after `timeout_s` unless that is None."""
        ...

    async def hand_over(self) -> None:
        """Stop every request on these workers, and save the KV cache to load under a new plan."""
        ...

    def fail_all(self, error: EvenerError) -> None:
        """End every open request with this error."""
        ...


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        shape: ModelShape,
        core: Core,
        metrics: Metrics,
        on_change: Callable[[], None],
    ) -> None:
        """`core` runs requests on each pipeline. `on_change` is called at each change of state."""
        self.context = 0  # the same in every pipeline; 0 until the first has loaded
        self._settings = settings
        self._core = core
        self._metrics = metrics
        self._on_change = on_change
        self._profiles = ProfileStore(shape)
        self._workers = WorkerRegistry(settings, fingerprint(settings.model, fetch=False))
        self._replanner = Replanner(settings, shape, self._profiles)
        self._moves = Moves()
        self.images = ImageEncoder(shape, settings.cluster, settings.vision.is_turned_off)
        self._state = machine.State()
        self._plan: ClusterPlan | None = None  # the latest
        self._deployment: Deployment | None = None  # from LOAD to UNLOAD

    @property
    def serving(self) -> Deployment | None:
        """Return the deployment that is serving requests, or None while there is none."""
        return self._deployment if self._state.phase is Phase.SERVING else None

    @property
    def accepts_requests(self) -> bool:
        return self._state.accepts_requests

    @property
    def why_not_serving(self) -> str:
        """Return the reasons for a client, with any loading progress, or "" while serving."""
        if self._state.phase is Phase.SERVING:
            return ""
        progress = self._deployment.progress if self._deployment else []
        absences = map(self._why_absent, self._workers.absent)
        reasons = dict.fromkeys([self._state.reason, *progress, *absences])
        return " ".join(f"{reason.rstrip('.')}." for reason in reasons)

    @property
    def lost_workers(self) -> tuple[LostWorker, ...]:
        """Return the status of each worker that is absent, or was once lost, with the cause."""
        workers = self._workers
        return tuple(
            LostWorker(
                device=self._replanner.ids.get(worker, ""),
                address=str(worker),
                reason="It could not be reached." if _is_unreachable(error) else str(error),
                is_back=worker in workers.present,
            )
            for worker, error in (workers.absent | workers.losses).items()
        )

    def _why_absent(self, worker: Address) -> str:
        """Tell a client why a worker is absent. gRPC's own words are only for the log."""
        error = self._workers.absent[worker]
        name = self._replanner.ids.get(worker)
        if not _is_unreachable(error):
            return f"Stage {name} is left out. {error}" if name else str(error)
        if name:
            return f"Stage {name} is lost: its worker, at {worker}, cannot be reached."
        return f"The worker at {worker} cannot be reached. The gateway's log says why."

    async def move(self, deployment: Deployment, ranking: Ranking) -> None:
        """Move from `deployment` to the best of `ranking`. Raise if the old plan has to stay."""
        if deployment is not self.serving:
            raise UnavailableError("The pipeline changed while the new plan was made. Ask again.")
        await self._moves.ask(deployment.cluster_plan, ranking)

    async def run(self) -> NoReturn:
        """Keep a pipeline serving until cancelled. Raise if the very first cannot be brought up."""
        event: machine.Event | None = machine.Started()
        try:
            while True:
                assert event is not None
                self._state, actions = machine.transition(
                    self._state, event, self._settings.intervals
                )
                self._on_change()
                for action in actions:
                    event = await self._perform(action)
        finally:
            self._state = machine.STOPPED
            self._on_change()
            self._core.fail_all(UnavailableError(STOPPED_EARLY))
            self._moves.fail(UnavailableError("The gateway is stopping."))
            self.images.detach(STOPPED_EARLY)
            await self._unload()
            await self._workers.close()

    async def _perform(self, action: machine.Action) -> machine.Event | None:
        """Carry out one of the state machine's actions, and return the event that it ends in."""
        match action:
            case Do.PLAN_FIRST | Do.REPLAN:
                return await self._make_plan(is_first=action is Do.PLAN_FIRST)
            case Do.LOAD:
                return await self._load()
            case Do.SERVE:
                return await self._serve()
            case Do.UNLOAD:
                await self._unload()
            case Do.FORGET_PLAN:
                assert self._plan
                self._replanner.forget(self._plan)
            case Do.FAIL_REQUESTS:
                self._core.fail_all(UnavailableError(self.why_not_serving))
                self.images.detach(self.why_not_serving)
            case Do.SHORTEN_BACKOFFS:
                self._workers.shorten_backoffs()
            case machine.BackOff(worker, seconds, error):
                self._workers.back_off(worker, seconds, error)
            case machine.Pause(seconds):
                await self._pause(seconds)
            case machine.Warn(message, error):
                log.warning(message, reason=str(error))
            case machine.Exit(error):
                raise error
        return None

    async def _make_plan(self, is_first: bool) -> machine.Event:
        """Make the next plan to load, and return the event that says how that ended.

        The first waits for every worker. A later one is a pending move's, or for the workers left.
        """
        try:
            if is_first:
                await self._workers.wait_for_all()
                self._plan = await self._replanner.first_plan(self._workers.present)
            else:
                await self._workers.recheck_workers()
                present = self._workers.present
                self._plan = self._moves.plan_for(present) or await self._replanner.replan(present)
        except EvenerError as error:
            return machine.PlanFailed(error)
        return machine.Planned()

    async def _load(self) -> machine.Event:
        """Load the latest plan on its workers, and return the event that says how that ended."""
        assert self._plan
        ranking = self._plan.ranking
        workers = self._plan.workers
        caveat = self._replanner.caveat(self._plan, is_chosen=self._moves.is_under_way)
        self._deployment = deployment = Deployment(
            self._settings,
            self._plan,
            caveat,
            self._profiles,
            self._metrics,
            self._take_advice,
            self.images,
        )
        self._workers.note_loading(workers, deployment.id)
        best = ranking.plans[0]
        log.info("loading", devices=best.devices, split=best.split)
        try:
            await deployment.load()
        except EvenerError as error:
            self._moves.fail(error)
            self._workers.note_loss(deployment.pipeline.failed_worker, error)
            return machine.LoadFailed(deployment.pipeline.failed_worker, error)
        if self._moves.is_under_way:
            self._replanner.adopt(self._plan)
        self.context = self.context or ranking.context
        # Whoever was warned of a loss should also hear how it ended.
        report = log.warning if self._state.phase is Phase.RECOVERING else log.info
        report("serving", devices=best.devices, split=best.split, slots=ranking.slots)
        return machine.Loaded(workers)

    async def _serve(self) -> machine.Event:
        """Run requests on the loaded pipeline until it is lost or retired."""
        assert self._deployment
        self._moves.finish()
        self._deployment.retire_after(self._watch(self._deployment))
        if worker := self._deployment.encoder_worker:
            self.images.attach(worker, self._deployment.id)
        try:
            await self._core.run(self._deployment)
        except EvenerError as error:
            self._metrics.pipeline_lost()
            self._workers.note_loss(self._deployment.pipeline.failed_worker, error)
            return machine.Lost(error)
        finally:
            self.images.detach()
        return machine.Retired()

    async def _unload(self) -> None:
        deployment = self._deployment
        self._deployment = None
        if deployment:
            await deployment.unload()

    async def _pause(self, seconds: float) -> None:
        """Wait that long, or until one more worker is present."""
        known = len(self._workers.present)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._workers.wait_until(lambda: len(self._workers.present) > known)

    async def _watch(self, deployment: Deployment) -> None:
        """Wait until the serving pipeline should give way, for a move or a change of workers.

        For a move, or with a disk cache, first save the conversations for the next pipeline.
        """
        await first_of(self._wait_for_move(deployment), self._wait_for_other_workers(deployment))
        log.info("changing the pipeline")
        if self._moves.is_under_way or self._settings.disk_cache_gib:
            await self._core.hand_over()

    async def _wait_for_move(self, deployment: Deployment) -> None:
        """Wait until a move to another plan is asked for, and the workers can reload the model.

        A move that is asked for while they cannot, as when the files have changed, is failed.
        """
        while True:
            await self._moves.wait()
            try:
                await self._workers.check_model(deployment.cluster_plan.workers)
            except UnavailableError as error:
                self._moves.fail(error)
            except EvenerError as error:
                self._moves.fail(InputError(f"{error} Restart to serve the model as it is now."))
            else:
                return

    def _take_advice(self, ranking: Ranking) -> None:
        """Move to the faster split that measured timings suggest, if rebalancing is on."""
        if self._settings.rebalances and self.serving:
            self._moves.consider(self.serving.cluster_plan, ranking)

    async def _wait_for_other_workers(self, deployment: Deployment) -> None:
        """Wait until a worker is leaving or a useful one is back, then let open requests finish.

        They get `drain_s` seconds at most.
        """
        await first_of(
            deployment.pipeline.worker_is_leaving.wait(),
            self._wait_for_better_plan(deployment.cluster_plan),
        )
        # A replay prefills every open request again, which an idle moment avoids.
        await self._core.wait_until_idle(self._settings.drain_s)

    async def _wait_for_better_plan(self, current: ClusterPlan) -> None:
        """Wait until a worker has returned that a plan would use."""
        considered = set(current.addresses.values())

        def has_newcomer() -> bool:
            return not considered.issuperset(self._workers.present)

        while True:
            await self._workers.wait_until(has_newcomer)
            try:
                await self._workers.check_model(current.workers)
                candidate = await self._replanner.replan(self._workers.present)
            except EvenerError as error:
                log.info("cannot plan for a returned worker", reason=str(error))
            else:
                switch = machine.when_to_switch(self._state, current.workers, candidate.workers)
                if switch is Switch.WHEN_IDLE:
                    await self._core.wait_until_idle(None)
                if switch is not Switch.NO:
                    return
                considered.update(candidate.addresses.values())
            if has_newcomer():
                await asyncio.sleep(self._settings.intervals.replan_s)


def _is_unreachable(error: EvenerError) -> bool:
    """Return whether the error is gRPC's failure to reach a worker, and not the worker's own."""
    return type(error) is UnavailableError
