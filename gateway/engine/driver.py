"""The thin shell between the scheduler and one pipeline: every event is followed by new steps."""

import time
from collections.abc import Callable

from evener.pipeline.step import Step, StepReport
from evener.planning.plan import Plan
from gateway.engine.core import Ledger
from gateway.monitoring.metrics import Metrics
from gateway.monitoring.status import StageHistory, Status, describe
from gateway.scheduler.scheduler import Scheduler


class Driver:
    def __init__(
        self,
        scheduler: Scheduler,
        plan: Plan,
        send: Callable[[Step], None],
        ledger: Ledger,
        metrics: Metrics,
    ) -> None:
        self._scheduler, self._send, self._ledger, self._metrics = scheduler, send, ledger, metrics
        self._devices = plan.devices
        self.stages = [StageHistory(stage, plan.chunk) for stage in plan.stages]
        self._started_s = time.monotonic()

    def supply(self) -> None:
        ended, starting = self._ledger.changes()
        for request_id in ended:
            self._scheduler.cancel(request_id)
        for request in starting:
            self._scheduler.submit(request)
        for step in self._scheduler.next_steps():
            self._send(step)
            for stage in self.stages:
                stage.expect(step, self._now_s())

    def on_report(self, stage: int, report: StepReport) -> None:
        self.stages[stage].add(report, self._now_s())
        self._metrics.step(self._devices[stage], report)
        if stage == len(self.stages) - 1:
            for output in self._scheduler.record(report.step_id, report.sampled):
                self._ledger.take(output)
            self.supply()

    def at_work(self) -> list[str]:
        """The requests that the workers have seen some of."""
        return [id for id, job in self._scheduler.jobs.items() if job.started]

    def status(self) -> Status:
        return describe(self._scheduler, self.stages, self._now_s())

    def _now_s(self) -> float:
        return time.monotonic() - self._started_s
