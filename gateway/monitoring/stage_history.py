"""Keep a stage's recent step reports, for its status and for the planner's calibration."""

from collections import deque
from dataclasses import fields
from statistics import fmean, median

from evener.pipeline.step import Lane, Step, StepReport
from evener.planning.plan import StagePlan
from evener.planning.profile import MeanStep
from gateway.monitoring.status import ChunkTiming, DecodeSpan, OpenChunk, StageStatus, StepTime

BUSY_WINDOW_S = 10.0
RECENT_CHUNKS = 32
RECENT_SPANS = 32
RECENT_DECODE_STEPS = 256
MAX_SPAN_S = 1.0  # decode steps are shown together, in spans of up to this long
# A step that takes this many times the median has stalled, as when it had to build a graph.
STALL_FACTOR = 4


class RunningMean:
    """This mean is of the last `window` steps, without stalls or the first step, which warms up."""

    def __init__(self, window: int) -> None:
        self._reports = deque[StepReport](maxlen=window)
        self._steps = -1  # so that the first is not counted

    def add(self, report: StepReport) -> None:
        """Count a step in the mean, unless it is the very first, which warms up."""
        self._steps += 1
        if self._steps:
            self._reports.append(report)

    def value(self) -> MeanStep:
        """Return the mean of the recent steps, without those that took far over the median.

        `depth` is the tokens before a step's middle, and `compute_ms` leaves out the time lost to
        missed experts.
        """
        if not self._reports:
            return MeanStep()
        longest_ms = STALL_FACTOR * median(report.compute_ms for report in self._reports)
        kept = [report for report in self._reports if report.compute_ms <= longest_ms]
        return MeanStep(
            steps=self._steps,
            tokens=fmean(step.tokens for step in kept),
            depth=fmean(step.position + step.tokens / 2 for step in kept),
            total_ms=fmean(step.compute_ms for step in kept),
            compute_ms=fmean(
                max(0, step.compute_ms - step.link_wait_ms - step.cpu_experts_ms) for step in kept
            ),
            link_ms=fmean(step.link_busy_ms for step in kept),
        )


class StageMeter:
    """A meter keeps a stage's mean step times, for the kinds of step that the planner predicts."""

    def __init__(self, chunk: int) -> None:
        """Start with no steps. `chunk` is the plan's chunk size, in tokens."""
        self._chunk = chunk
        self.prompt = RunningMean(window=64)
        self.decode = RunningMean(window=512)

    def add(self, report: StepReport) -> None:
        """Count a step if it is a one-token decode, or a prefill of over half a full chunk.

        A prefill is left out if it was paused for other steps for 5% of its compute time or more.
        """
        if report.lane is Lane.DECODE:
            if report.tokens == 1:
                self.decode.add(report)
        # Copies of experts go on while a chunk is paused, which would hide the link's cost.
        elif 2 * report.tokens > self._chunk and report.paused_ms < 0.05 * report.compute_ms:
            self.prompt.add(report)


class StageHistory:
    """A history keeps one stage's recent reports. Times are seconds since the pipeline started."""

    def __init__(self, stage: StagePlan, chunk: int) -> None:
        """Start an empty history of a planned stage. `chunk` is the chunk size, in tokens."""
        # These means calibrate the planner, and reset when other programs take the stage's cores.
        self.meter = StageMeter(chunk)
        self.contended_steps = 0  # the steps during which other programs had those cores
        self._live_meter = StageMeter(chunk)  # for the status, and never reset
        self._chunk = chunk
        self.unreported: dict[int, Step] = {}  # the chunks sent into the pipeline, by id
        self._stage = stage
        self._sent_s: dict[int, float] = {}  # by id, when each unreported chunk was sent
        self._recent = deque[tuple[float, StepReport]]()  # each with the time that it came
        self._chunks = deque[ChunkTiming](maxlen=RECENT_CHUNKS)
        self._decodes = deque[StepReport](maxlen=RECENT_DECODE_STEPS)
        self._spans = deque[DecodeSpan](maxlen=RECENT_SPANS)

    def expect(self, step: Step, now_s: float) -> None:
        """Note a step just sent into the pipeline. A prefill chunk is kept until it is reported."""
        if step.lane is not Lane.DECODE and step.rows:
            self.unreported[step.id] = step
            self._sent_s[step.id] = now_s

    def add(self, report: StepReport, now_s: float) -> None:
        """Record a step that the stage has just reported."""
        chunk = self.unreported.pop(report.step_id, None)
        self._live_meter.add(report)
        if report.is_contended:
            # Other programs took the stage's cores. A worker notices that only after some steps,
            # so the earlier timings are dropped too.
            self.meter = StageMeter(self._chunk)
            self.contended_steps += 1
        else:
            self.meter.add(report)
        self._recent.append((now_s, report))
        if chunk:
            del self._sent_s[chunk.id]
            self._chunks.append(_chunk_timing(chunk, report, now_s))
        elif report.tokens:
            self._add_decode(report, now_s)
        # While a chunk runs, the status gives the link's busy share for the time before the chunk
        # began, so old reports must stay until it ends.
        if chunk or not self._sent_s:
            while self._recent[0][0] < now_s - BUSY_WINDOW_S:
                self._recent.popleft()

    def lone_decodes(self) -> list[StepReport]:
        """Return the reports of the recent decode steps that had a single token."""
        return [report for report in self._decodes if report.tokens == 1]

    def status(self, now_s: float, before: "StageHistory | None" = None) -> StageStatus:
        """Return the stage's status. `before` is the stage that feeds this one, if any."""
        stage = self._stage
        open_chunk = self._open_chunk(before)
        # A stage that is running a chunk is busy, but has yet to say what its link did meanwhile.
        reported_s = open_chunk.started_s if open_chunk else now_s
        busy_s = now_s - reported_s + self._spent_s("compute_ms", now_s - BUSY_WINDOW_S, reported_s)
        link_s = self._spent_s("link_busy_ms", reported_s - BUSY_WINDOW_S, reported_s)
        lookups = sum(report.expert_lookups for report in self._decodes)
        hits = sum(report.expert_hits for report in self._decodes)
        return StageStatus(
            device=stage.device,
            first_layer=stage.first_layer,
            end_layer=stage.end_layer,
            busy_share=round(min(1, busy_s / BUSY_WINDOW_S), 3),
            chunks=tuple(self._chunks),
            name=stage.name,
            prompt=StepTime(stage.prompt_ms, self._live_meter.prompt.value().total_ms or None),
            decode=StepTime(stage.decode_ms, self._live_meter.decode.value().total_ms or None),
            decode_hit_rate=hits / lookups if lookups else None,
            link_busy_share=round(min(1, link_s / BUSY_WINDOW_S), 3),
            open_chunk=open_chunk,
            decode_spans=tuple(self._spans),
            fast_paths=stage.fast_paths,
        )

    def _add_decode(self, report: StepReport, now_s: float) -> None:
        """Record a decode step. The status shows them merged, in spans of up to `MAX_SPAN_S`."""
        self._decodes.append(report)
        if self._spans and now_s - self._spans[-1].started_s <= MAX_SPAN_S:
            span = self._spans.pop()
        else:
            started_s = round(now_s - report.compute_ms / 1e3, 3)
            span = DecodeSpan(started_s, finished_s=0, steps=0, sampled_tokens=0, compute_ms=0)
        self._spans.append(
            DecodeSpan(
                span.started_s,
                round(now_s, 3),
                span.steps + 1,
                span.sampled_tokens + len(report.sampled),
                round(span.compute_ms + report.compute_ms, 3),
            )
        )

    def _open_chunk(self, before: "StageHistory | None") -> OpenChunk | None:
        """Return the chunk that the stage is running now, if any. `before` is the previous stage.

        Stages report only finished chunks, so the start is inferred: it is when the chunk had been
        sent, had left the previous stage, and had no earlier chunk ahead of it here.
        """
        arrived = (id for id in self._sent_s if before is None or id not in before.unreported)
        if (id := next(arrived, None)) is None:
            return None
        # A chunk with a later id has overtaken this one, and did not hold up its start.
        awaited = [chunk for chunk in self._chunks if chunk.step_id < id]
        if before:
            awaited += [chunk for chunk in before._chunks if chunk.step_id == id]
        started_s = max([self._sent_s[id], *(chunk.finished_s for chunk in awaited)])
        row = self.unreported[id].rows[0]
        return OpenChunk(id, len(row.tokens), row.request_id, row.position, round(started_s, 3))

    def _spent_s(self, figure: str, since_s: float, until_s: float) -> float:
        """Sum a field of the recent step reports, such as "link_busy_ms", and return it in seconds.

        `figure` names the field. Only the time from `since_s` to `until_s` counts, so a step that
        lies partly outside it counts in proportion.
        """
        spent_s = 0.0
        for ended_s, report in self._recent:
            span_s = (report.compute_ms + report.paused_ms) / 1e3
            within_s = min(ended_s, until_s) - max(ended_s - span_s, since_s)
            if within_s > 0:
                spent_s += getattr(report, figure) / 1e3 * within_s / span_s
        return spent_s


def _chunk_timing(step: Step, report: StepReport, now_s: float) -> ChunkTiming:
    """Return a finished chunk's timing, with the fields of the same names copied from `report`."""
    row = step.rows[0]
    names = (field.name for field in fields(ChunkTiming))
    figures = {name: round(getattr(report, name), 3) for name in names if hasattr(report, name)}
    return ChunkTiming(finished_s=round(now_s, 3), request_id=row.request_id, **figures)
