"""What the slots, the queue and the stages are doing. `status.proto` documents each field."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, median
from typing import Literal

from evener.pipeline.step import Lane, Step, StepReport
from evener.planning.plan import StagePlan
from evener.planning.profile import MeanStep
from gateway.scheduler.kv_manager import Slot
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Scheduler

BUSY_WINDOW_S = 10.0
RECENT_CHUNKS = RECENT_SPANS = 32
RECENT_DECODE_STEPS = 256
LONGEST_SPAN_S = 1.0
STALL_FACTOR = 4  # over the median step. Building a graph takes several steps' time

SlotState = Literal["free", "reading", "decoding"]  # "reading" is prefill
ModelState = Literal["unloaded", "loading", "loaded", "sleeping"]  # llama-server's words


@dataclass(frozen=True)
class SlotStatus:
    state: SlotState
    request_id: str
    tokens: int
    prompt_tokens: int
    cached_tokens: int = 0


@dataclass(frozen=True)
class QueuedStatus:
    request_id: str
    unread_tokens: int


@dataclass(frozen=True)
class PieceStatus:
    request_id: str
    unread_tokens: int
    decoding: bool
    tokens: int


@dataclass(frozen=True)
class ChunkTiming:
    step_id: int
    tokens: int
    queued_ms: float
    compute_ms: float
    paused_ms: float
    finished_s: float
    link_wait_ms: float
    cpu_experts_ms: float
    link_busy_ms: float
    handoff_ms: float
    idle_ms: float
    expert_lookups: int
    expert_hits: int
    link_bytes: int
    request_id: str
    position: int


@dataclass(frozen=True)
class OpenChunk:
    step_id: int
    tokens: int
    request_id: str
    position: int
    started_s: float


@dataclass(frozen=True)
class DecodeSpan:
    started_s: float
    finished_s: float
    steps: int
    sampled_tokens: int
    compute_ms: float


@dataclass(frozen=True)
class StepTime:
    predicted_ms: float
    measured_ms: float | None


@dataclass(frozen=True)
class StageStatus:
    device: str
    first_layer: int
    end_layer: int
    busy_share: float
    chunks: tuple[ChunkTiming, ...]
    name: str
    prompt: StepTime
    decode: StepTime
    decode_hit_rate: float | None
    link_busy_share: float
    open_chunk: OpenChunk | None
    decode_spans: tuple[DecodeSpan, ...]
    fast_paths: tuple[str, ...]


@dataclass(frozen=True)
class LostWorker:
    device: str
    address: str
    reason: str
    is_back: bool


@dataclass(frozen=True)
class ModelStatus:
    id: str
    status: ModelState
    waiting: int
    error: str


@dataclass(frozen=True)
class Status:
    ready: bool
    slots: tuple[SlotStatus, ...] = ()
    queue: tuple[QueuedStatus, ...] = ()
    parked_conversations: int = 0
    parked_tokens: int = 0
    park_budget_tokens: int = 0
    pieces: tuple[PieceStatus, ...] = ()
    stages: tuple[StageStatus, ...] = ()
    advice: str = ""
    reason: str = ""
    now_s: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pipeline_id: str = ""
    kv_pool_tokens: int = 0
    kv_pool_used_tokens: int = 0
    stored_conversations: int = 0
    lost_workers: tuple[LostWorker, ...] = ()
    sleeping: bool = False
    models: tuple[ModelStatus, ...] = ()


class RunningMean:
    """Of the last `window` steps, less stalls and the very first, which pay for warming up."""

    def __init__(self, window: int) -> None:
        self._reports = deque[StepReport](maxlen=window)
        self._steps = -1

    def add(self, report: StepReport) -> None:
        self._steps += 1
        if self._steps:
            self._reports.append(report)

    def value(self) -> MeanStep:
        if not self._reports:
            return MeanStep()
        longest_ms = STALL_FACTOR * median(report.compute_ms for report in self._reports)
        kept = [report for report in self._reports if report.compute_ms <= longest_ms]
        return MeanStep(
            steps=self._steps,
            tokens=fmean(x.tokens for x in kept),
            depth=fmean(x.position + x.tokens / 2 for x in kept),
            total_ms=fmean(x.compute_ms for x in kept),
            compute_ms=fmean(
                max(0, x.compute_ms - x.link_wait_ms - x.cpu_experts_ms) for x in kept
            ),
            link_ms=fmean(x.link_busy_ms for x in kept),
        )


class StageMeter:
    """A stage's mean step times, over the kinds of step that the planner predicts."""

    def __init__(self, chunk: int) -> None:
        self._chunk = chunk
        self.prompt = RunningMean(64)
        self.decode = RunningMean(512)

    def add(self, report: StepReport) -> None:
        if report.lane is Lane.DECODE:
            if report.tokens == 1:
                self.decode.add(report)
        # Copies go on while a chunk is paused, which would hide the link's cost.
        elif 2 * report.tokens > self._chunk and report.paused_ms < 0.05 * report.compute_ms:
            self.prompt.add(report)


class StageHistory:
    """One stage's recent reports. Times are seconds since the pipeline started."""

    def __init__(self, stage: StagePlan, chunk: int) -> None:
        self.meter = StageMeter(chunk)  # for the planner: since other programs last took its cores
        self.contended_steps = 0
        self._live_meter = StageMeter(chunk)
        self._chunk = chunk
        self.unreported: dict[int, Step] = {}  # the chunks sent into the pipeline, by id
        self._stage = stage
        self._sent_s: dict[int, float] = {}  # of each of those
        self._recent = deque[tuple[float, StepReport]]()
        self._chunks = deque[ChunkTiming](maxlen=RECENT_CHUNKS)
        self._decodes = deque[StepReport](maxlen=RECENT_DECODE_STEPS)
        self._spans = deque[DecodeSpan](maxlen=RECENT_SPANS)

    def expect(self, step: Step, now_s: float) -> None:
        """Note a step that has just been sent into the pipeline."""
        if step.lane is not Lane.DECODE and step.rows:
            self.unreported[step.id], self._sent_s[step.id] = step, now_s

    def add(self, report: StepReport, now_s: float) -> None:
        chunk = self.unreported.pop(report.step_id, None)
        self._live_meter.add(report)
        if report.is_contended:
            # A worker notices other programs only after some steps, so those go too.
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
        # During a prefill, the link's share is of the time before the open chunk.
        if chunk or not self._sent_s:
            while self._recent[0][0] < now_s - BUSY_WINDOW_S:
                self._recent.popleft()

    def lone_decodes(self) -> list[StepReport]:
        return [report for report in self._decodes if report.tokens == 1]

    def status(self, now_s: float, before: "StageHistory | None" = None) -> StageStatus:
        """`before` is the stage that feeds this one."""
        stage, open_chunk = self._stage, self._open_chunk(before)
        # A stage with an open chunk is busy, but has yet to say what its link did meanwhile.
        known_s = open_chunk.started_s if open_chunk else now_s
        busy_s = now_s - known_s + self._spent_s("compute_ms", now_s - BUSY_WINDOW_S, known_s)
        link_s = self._spent_s("link_busy_ms", known_s - BUSY_WINDOW_S, known_s)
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
        self._decodes.append(report)
        if self._spans and now_s - self._spans[-1].started_s <= LONGEST_SPAN_S:
            span = self._spans.pop()
        else:
            span = DecodeSpan(round(now_s - report.compute_ms / 1e3, 3), 0, 0, 0, 0)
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
        """Stages report only finished chunks, so the start of one is inferred."""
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
        """A step that lies partly outside these times counts by the part of it within them."""
        spent_s = 0.0
        for ended_s, report in self._recent:
            span_s = (report.compute_ms + report.paused_ms) / 1e3
            within_s = min(ended_s, until_s) - max(ended_s - span_s, since_s)
            if within_s > 0:
                spent_s += getattr(report, figure) / 1e3 * within_s / span_s
        return spent_s


def _chunk_timing(step: Step, report: StepReport, now_s: float) -> ChunkTiming:
    row, names = step.rows[0], (field.name for field in fields(ChunkTiming))
    figures = {name: round(getattr(report, name), 3) for name in names if hasattr(report, name)}
    return ChunkTiming(finished_s=round(now_s, 3), request_id=row.request_id, **figures)


def queue_status(scheduler: Scheduler) -> tuple[QueuedStatus, ...]:
    return tuple(
        QueuedStatus(request.id, request.prefill_tokens_left)
        for request in scheduler.waiting
        if request.slot is None
    )


def serving_status(
    scheduler: Scheduler,
    pipeline_id: str,
    stages: Sequence[StageHistory],
    now_s: float,
    advice: str,
) -> Status:
    kv = scheduler.kv
    by_slot = {request.slot: request for request in scheduler.requests.values()}
    return Status(
        ready=True,
        slots=tuple(_slot_status(slot, by_slot.get(index)) for index, slot in enumerate(kv.slots)),
        queue=queue_status(scheduler),
        parked_conversations=len(kv.swap.conversations),
        parked_tokens=kv.swap.tokens,
        park_budget_tokens=kv.swap.budget_tokens,
        pieces=tuple(
            PieceStatus(at.request_id, at.prefill_tokens_left, at.decoding, tokens)
            for at, tokens in scheduler.recent_pieces
        ),
        stages=tuple(
            stage.status(now_s, before)
            for stage, before in zip(stages, [None, *stages], strict=False)
        ),
        advice=advice,
        now_s=round(now_s, 3),
        drafted_tokens=scheduler.drafted,
        accepted_tokens=scheduler.accepted,
        pipeline_id=pipeline_id,
        kv_pool_tokens=kv.pool.tokens,
        kv_pool_used_tokens=kv.used_tokens,
        stored_conversations=len(kv.disk.conversations),
    )


def _slot_status(slot: Slot, request: Request | None) -> SlotStatus:
    cached = slot.conversation
    sizes = (cached.computed_tokens, cached.prefill_end) if cached else (0, 0)
    if request is None:
        return SlotStatus("free", "", *sizes)
    is_prefilling = request.prefill_tokens_left or slot.chunks_in_flight
    state: SlotState = "reading" if is_prefilling else "decoding"
    return SlotStatus(state, request.id, *sizes, request.cached_tokens)
