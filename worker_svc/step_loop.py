"""The compute thread's loop advances the most urgent step by a layer, and times it."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import structlog

from evener.errors import InputError
from evener.pipeline.decode_loop import Drafts, RowSamples, drafts_of
from evener.pipeline.step import Lane, Step, StepReport
from evener.pipeline.step_queue import StepQueue, TimeShare
from evener.pipeline.wire import Activations
from worker_svc.model_runner import ModelRunner
from worker_svc.watchdog import Watchdog

log = structlog.get_logger()

Send = Callable[[Step, Activations | None], object]

_ROUTING_PERIOD_S = 2.0
# The reports of a multi-step decode go out together this often. Each batch wakes the gateway and
# its client, which on a shared host stalls the stage's own threads.
_REPORT_PERIOD_S = 0.05


@dataclass(frozen=True)
class Outlets:
    """A stage sends its results to these."""

    reports: Callable[[Sequence[StepReport]], object]
    routing: Callable[[Sequence[float]], object]
    onward: Send | None  # to the next stage, or from the last to the first if it can be reached


@dataclass
class _RunningStep:
    step: Step
    layers: Generator[None, None, Activations | None]
    arrived_s: float
    started_s: float | None = None
    slowest_layer_s: float = 0.0
    is_contended: bool = False
    figures: Counter[str] = field(default_factory=Counter)  # the report's, by name


class _Result(NamedTuple):
    x: Activations | None
    by_row: Sequence[RowSamples] = ()
    drafts: Sequence[Drafts] = ()


class StepLoop:
    """`run` occupies one thread, on which it calls the outlets. Any thread may submit and stop."""

    def __init__(
        self,
        runner: ModelRunner,
        overtake_share: float,
        outlets: Outlets,
        use_cores: Callable[[bool], bool | None],
        watchdog: Watchdog,
    ) -> None:
        """`overtake_share` is the share of the time that more urgent steps may take from a prefill.

        `outlets` receive the finished steps and their reports. `use_cores` is told whether the step
        that is about to run is alone in the pipeline, and returns whether other programs take some
        of the cores.
        """
        self.runner = runner
        self._outlets = outlets
        self._use_cores = use_cores
        self._watchdog = watchdog
        # For the watchdog, by `_kind` of step: how long the last such step's slowest layer took.
        self._layer_s: dict[Hashable, float] = {}
        self._share = TimeShare(overtake_share)
        self._queue = StepQueue[_RunningStep](runner.limits.slots)
        self._changed = threading.Condition()
        self._stopped = False
        # When the thread last computed, last took routing counts, and last sent reports.
        self._free_since_s = self._counted_s = self._reported_s = time.perf_counter()
        self._unreported: list[StepReport] = []
        self._stop_id = 0  # steps with lower ids get no further iteration

    def submit(self, step: Step, x: Activations | None) -> None:
        """Queue a step, or raise InputError and change nothing if it cannot be run.

        `x` is the previous stage's output, if there is one.
        """
        with self._changed:
            if step in self._queue:
                raise InputError(f"Step {step.id} is refused. An unfinished step has that id.")
            if (count := len(self._queue)) >= self.runner.limits.steps:
                raise InputError(f"Step {step.id} is refused. {count} steps are unfinished.")
            self.runner.check(step)
            layers = self.runner.run(step, x)
            self._queue.add(step, _RunningStep(step, layers, time.perf_counter()))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def run(self) -> None:
        """Run queued steps a layer at a time until `stop` is called, and then close the back end.

        Before each layer, `_share` picks among the waiting lanes, which are priority classes. So a
        decode step can overtake a long prefill.
        """
        try:
            while (heads := self._wait()) is not None:
                if waiting := list(heads):
                    lane = self._share.pick(waiting)
                    self._share.charge(lane, self._advance(heads[lane]), waiting)
                if time.perf_counter() - self._reported_s >= _REPORT_PERIOD_S:
                    self._send_reports()
                self._send_routing()
        finally:
            with self._watchdog.watching():
                self.runner.backend.close()

    def _wait(self) -> dict[Lane, _RunningStep] | None:
        """Wait for work, and return the next step of each lane (priority class) that has one.

        The result is empty if the wait ended because a report may be due, and None if the loop must
        stop.
        """
        timeout_s = _REPORT_PERIOD_S if self._unreported else _ROUTING_PERIOD_S
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._queue, timeout_s)
            return None if self._stopped else self._queue.heads()

    def _send_reports(self) -> None:
        if self._unreported:
            self._outlets.reports(self._unreported)
            self._unreported = []
            self._reported_s = time.perf_counter()

    def _send_routing(self) -> None:
        """Send the tokens routed to each (layer, expert) since last time, at most once a period."""
        if time.perf_counter() - self._counted_s >= _ROUTING_PERIOD_S:
            self._counted_s = time.perf_counter()
            counts = self.runner.backend.take_routing_counts()
            if counts.any():
                self._outlets.routing(counts.tolist())

    def _advance(self, running: _RunningStep) -> float:
        """Run a step until it may be overtaken, and return the seconds that this took.

        That is a whole decode step, at most one layer of a prefill, or part of a KV cache command.
        The timings go towards the step's report. A step that ends here is passed on and reported.
        """
        step = running.step
        meter = self.runner.meter
        start_s = time.perf_counter()
        if running.started_s is None:
            running.started_s = start_s
            meter.add(idle_ms=1e3 * max(0.0, running.arrived_s - self._free_since_s))
        paused_ms = max(0.0, 1e3 * (start_s - running.started_s) - running.figures["compute_ms"])
        if self._use_cores(step.is_alone):
            running.is_contended = True
        kind = _kind(step)
        with self._watchdog.watching(self._layer_s.get(kind)), meter.timing("compute_ms"):
            result = self._continue(running)
        running.figures.update(meter.take())
        self._free_since_s = time.perf_counter()
        running.slowest_layer_s = max(running.slowest_layer_s, self._free_since_s - start_s)
        if result:
            self._layer_s[kind] = running.slowest_layer_s
            self.runner.check_files()
            queued_ms = 1e3 * (running.started_s - running.arrived_s)
            self._finish(
                step,
                result,
                queued_ms=queued_ms,
                paused_ms=paused_ms,
                is_contended=running.is_contended,
                **running.figures,
            )
        return self._free_since_s - start_s

    def _continue(self, running: _RunningStep) -> _Result | None:
        """Compute a step until it next yields, or a decode step to its end.

        Return None if the step is unfinished. Otherwise return its activations, or on the last
        stage its sampled tokens and next drafts.
        """
        try:
            next(running.layers)
            while running.step.lane is Lane.DECODE:
                next(running.layers)
        except StopIteration as done:
            if done.value is None or not self.runner.model.is_last:
                return _Result(done.value)
            by_row = self.runner.sample(running.step, done.value)
            return _Result(None, by_row, self.runner.propose(running.step, by_row))
        return None

    def _finish(self, step: Step, result: _Result, **figures: Any) -> None:
        """Pass a finished step on to the next stage, or start its next iteration, and report it.

        `figures` are the report's timings and counts, by field name. Within a multi-step decode,
        reports are held back to be sent together. One with a reply's first token goes at once.
        """
        with self._changed:
            self._queue.remove(step)
        step = self.runner.as_carried_out(step)
        if step.stops_loops:
            self._stop_id = step.id
        is_last = self.runner.model.is_last
        if self._outlets.onward and not is_last:
            self._outlets.onward(step, result.x)
        following = self._resubmit(step, result) if is_last else None
        continues = following is not None
        self._unreported.append(
            StepReport(
                step.id,
                step.lane,
                step.tokens,
                sampled=tuple(itertools.chain(*result.by_row)),
                position=step.rows[0].position if step.rows else 0,
                continues=continues,
                drafts=drafts_of(following) if following else tuple(result.drafts),
                loaded_tokens=step.load.tokens if step.load else 0,
                failures=step.failures,
                **figures,
            )
        )
        may_wait = continues if is_last else step.loops
        has_first_token = any(row.position + 1 == row.output_start for row in step.rows)
        if has_first_token or not may_wait:
            self._send_reports()
        for row in step.rows:
            log.debug("step", request_id=row.request_id, step=step.id, ms=figures["compute_ms"])

    def _resubmit(self, step: Step, result: _Result) -> Step | None:
        """Send the first stage the next iteration of a multi-step decode, and return that step.

        Return None if the step has none, the gateway has stopped it, or the first stage cannot be
        reached.
        """
        first_stage = self.submit if self.runner.model.is_first else self._outlets.onward
        if not first_stage or step.id <= self._stop_id:
            return None
        if following := self.runner.next_iteration(step, result.by_row, result.drafts):
            first_stage(following, None)
        return following


def _kind(step: Step) -> Hashable:
    """Return a key shared by steps that take a similar time, which the watchdog then expects.

    Such steps are all decodes or all prefills. Their token counts are within a factor of two, and
    their context lengths within a factor of four.
    """
    depth = max((row.position for row in step.rows), default=0)
    return step.lane is Lane.DECODE, step.tokens.bit_length(), depth.bit_length() // 2
