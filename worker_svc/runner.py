"""The compute thread's loop: advance the most deserving step by a layer, and time it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from evener.errors import InputError
from evener.pipeline.step import Lane, Sampled, Step, StepReport
from evener.pipeline.step_queue import StepQueue, TimeShare
from evener.pipeline.wire import Activations
from worker_svc.stage import Stage

Finished = Callable[[Step, Activations | None, StepReport], None]
Routed = Callable[[Sequence[float]], None]

_ROUTING_PERIOD_S = 2.0


@dataclass
class _Job:
    step: Step
    layers: Generator[None, None, Tensor | None]
    arrived_s: float
    started_s: float | None = None
    figures: Counter[str] = field(default_factory=Counter)  # the report's, by name


class StageRunner:
    """`run` occupies one thread, and makes its calls back on it. Any thread may submit and stop."""

    def __init__(
        self,
        stage: Stage,
        overtake_share: float,
        finished: Finished,
        routed: Routed = lambda counts: None,
    ) -> None:
        self.stage = stage
        self._finished, self._routed = finished, routed
        self._share = TimeShare(overtake_share)
        self._queue = StepQueue[_Job](stage.limits.slots)
        self._changed = threading.Condition()
        self._stopped = False
        self._free_since_s = self._counted_s = time.perf_counter()

    def submit(self, step: Step, x: Activations | None) -> None:
        """Raises InputError, having changed nothing, if the step cannot be run."""
        layers = self.stage.run(step, None if x is None else torch.from_numpy(x))
        with self._changed:
            if step in self._queue:
                raise InputError(f"Step {step.id} is refused. An unfinished step has that id.")
            if (count := len(self._queue)) >= self.stage.limits.steps:
                raise InputError(f"Step {step.id} is refused. {count} steps are unfinished.")
            self.stage.check(step)
            self._queue.add(step, _Job(step, layers, time.perf_counter()))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    @torch.inference_mode()
    def run(self) -> None:
        try:
            while (heads := self._wait()) is not None:
                if waiting := list(heads):
                    lane = self._share.pick(waiting)
                    self._share.charge(lane, self._advance(heads[lane]), waiting)
                self._send_routing()
        finally:
            if self.stage.experts:
                self.stage.experts.close()

    def _wait(self) -> dict[Lane, _Job] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._queue, _ROUTING_PERIOD_S)
            return None if self._stopped else self._queue.heads()

    def _send_routing(self) -> None:
        if self.stage.experts and time.perf_counter() - self._counted_s >= _ROUTING_PERIOD_S:
            self._counted_s, counts = time.perf_counter(), self.stage.experts.take_routed()
            if counts.any():
                self._routed(counts.tolist())

    def _advance(self, job: _Job) -> float:
        """Run one layer, or the whole of a decode step, and return the seconds that it took."""
        step, meter, start_s = job.step, self.stage.meter, time.perf_counter()
        if job.started_s is None:
            job.started_s = start_s
            meter.add(idle_ms=1e3 * max(0.0, job.arrived_s - self._free_since_s))
        paused_ms = max(0.0, 1e3 * (start_s - job.started_s) - job.figures["compute_ms"])
        with meter.timing("compute_ms"):
            result = self._continue(job)
        # This waits for the device, so a step that overtakes finds no further layers queued on it.
        job.figures.update(meter.take())
        self._free_since_s = time.perf_counter()
        if result:
            with self._changed:
                self._queue.remove(step)
            x, sampled = result
            figures: dict[str, Any] = {"paused_ms": paused_ms, **job.figures}
            queued_ms = 1e3 * (job.started_s - job.arrived_s)
            report = StepReport(
                step.id, step.lane, step.tokens, queued_ms, sampled=sampled, **figures
            )
            self._finished(step, x, report)
        return self._free_since_s - start_s

    def _continue(self, job: _Job) -> tuple[Activations | None, tuple[Sampled, ...]] | None:
        """Returns the step's output and tokens, once it has them."""
        try:
            next(job.layers)
            while job.step.lane is Lane.DECODE:
                next(job.layers)
        except StopIteration as done:
            x: Tensor | None = done.value
            if x is None:
                return None, ()
            if self.stage.model.is_last:
                return None, self.stage.sample(job.step, x)
            # The next stage refuses what is not finite, which would end every request's pipeline.
            return x.nan_to_num_().numpy(), ()
        return None
