"""The compute thread's loop: advance the most urgent step by a layer, and time it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from evener.errors import InputError
from evener.pipeline.step import Lane, Sampled, Step, StepReport
from evener.pipeline.step_queue import StepQueue, TimeShare
from evener.pipeline.wire import Activations
from worker_svc.model_runner import ModelRunner

Finished = Callable[[Step, Activations | None, StepReport], None]
Routed = Callable[[Sequence[float]], None]

_ROUTING_PERIOD_S = 2.0


@dataclass
class _RunningStep:
    step: Step
    layers: Generator[None, None, Activations | None]
    arrived_s: float
    started_s: float | None = None
    figures: Counter[str] = field(default_factory=Counter)  # the report's, by name


class StepLoop:
    """`run` occupies one thread, and makes its calls back on it. Any thread may submit and stop."""

    def __init__(
        self,
        runner: ModelRunner,
        overtake_share: float,
        finished: Finished,
        routed: Routed = lambda counts: None,
    ) -> None:
        self.runner = runner
        self._finished, self._routed = finished, routed
        self._share = TimeShare(overtake_share)
        self._queue = StepQueue[_RunningStep](runner.limits.slots)
        self._changed = threading.Condition()
        self._stopped = False
        self._free_since_s = self._counted_s = time.perf_counter()

    def submit(self, step: Step, x: Activations | None) -> None:
        """Raises InputError, having changed nothing, if the step cannot be run."""
        layers = self.runner.run(step, x)
        with self._changed:
            if step in self._queue:
                raise InputError(f"Step {step.id} is refused. An unfinished step has that id.")
            if (count := len(self._queue)) >= self.runner.limits.steps:
                raise InputError(f"Step {step.id} is refused. {count} steps are unfinished.")
            self.runner.check(step)
            self._queue.add(step, _RunningStep(step, layers, time.perf_counter()))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        try:
            while (heads := self._wait()) is not None:
                if waiting := list(heads):
                    lane = self._share.pick(waiting)
                    self._share.charge(lane, self._advance(heads[lane]), waiting)
                self._send_routing()
        finally:
            self.runner.backend.close()

    def _wait(self) -> dict[Lane, _RunningStep] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._queue, _ROUTING_PERIOD_S)
            return None if self._stopped else self._queue.heads()

    def _send_routing(self) -> None:
        if time.perf_counter() - self._counted_s >= _ROUTING_PERIOD_S:
            self._counted_s = time.perf_counter()
            counts = self.runner.backend.take_routing_counts()
            if counts.any():
                self._routed(counts.tolist())

    def _advance(self, running: _RunningStep) -> float:
        """Run one layer, or the whole of a decode step, and return the seconds that it took."""
        step, meter, start_s = running.step, self.runner.meter, time.perf_counter()
        if running.started_s is None:
            running.started_s = start_s
            meter.add(idle_ms=1e3 * max(0.0, running.arrived_s - self._free_since_s))
        paused_ms = max(0.0, 1e3 * (start_s - running.started_s) - running.figures["compute_ms"])
        with meter.timing("compute_ms"):
            result = self._continue(running)
        running.figures.update(meter.take())
        self._free_since_s = time.perf_counter()
        if result:
            with self._changed:
                self._queue.remove(step)
            x, sampled = result
            figures: dict[str, Any] = {"paused_ms": paused_ms, **running.figures}
            queued_ms = 1e3 * (running.started_s - running.arrived_s)
            report = StepReport(
                step.id, step.lane, step.tokens, queued_ms, sampled=sampled, **figures
            )
            self._finished(step, x, report)
        return self._free_since_s - start_s

    def _continue(
        self, running: _RunningStep
    ) -> tuple[Activations | None, tuple[Sampled, ...]] | None:
        """Returns the step's output and tokens, once it has them."""
        try:
            next(running.layers)
            while running.step.lane is Lane.DECODE:
                next(running.layers)
        except StopIteration as done:
            x: Activations | None = done.value
            if x is None:
                return None, ()
            if self.runner.model.is_last:
                return None, self.runner.sample(running.step, x)
            return x, ()
        return None
