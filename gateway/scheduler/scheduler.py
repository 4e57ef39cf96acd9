"""The scheduler hands out steps and takes in their results."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from evener.pipeline.step import MAX_ROWS, Lane, Logprobs, Row, Sampled, Step
from gateway.scheduler.drafts import choose_drafts
from gateway.scheduler.kv_manager import Places, after_read
from gateway.scheduler.pieces import Boundary, PieceRule, SplitPiece, read_piece
from gateway.scheduler.request import Job, Request, give_way

SHORT_LANE_TOKENS = 256

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Policy:
    split_piece: SplitPiece = "auto"
    batch_groups: int | None = None  # None gives one to each stage
    overtake_share: float = 0.25
    max_queue: int = 64
    piece_rule: PieceRule = read_piece
    spec: int = 0  # the most tokens to draft in a step

    @property
    def flows(self) -> bool:
        """Whether other steps overtake a read. If not, they wait for its run to drain."""
        return self.split_piece == "auto"

    @property
    def stage_share(self) -> float:
        return self.overtake_share if self.flows else 0


@dataclass(frozen=True)
class Capacity:
    stages: int
    slots: int
    chunk: int
    park_budget_tokens: int
    state_tokens: int = 0  # the size of a recurrent model's state, in tokens of KV cache
    draft_cost: float = 0.5  # the time that a drafted token adds, as a share of a one-token step's


@dataclass(frozen=True)
class Output:
    request_id: str
    token: int
    finish: FinishReason | None
    cached_tokens: int
    logprobs: Logprobs | None = None


class Scheduler:
    """Call `next_steps` after every `submit`, `cancel` or `record`, and send its steps in order.

    A job is in the line until the last of its prompt has been sent, and among the decoding after.
    """

    def __init__(self, capacity: Capacity, policy: Policy) -> None:
        self._capacity, self._policy = capacity, policy
        self.places = Places(
            capacity.slots, capacity.park_budget_tokens, capacity.chunk, capacity.state_tokens
        )
        self.jobs: dict[str, Job] = {}
        self.line: list[Job] = []
        self.decisions = deque[tuple[Boundary, int]](maxlen=16)
        self.drafted = self.accepted = 0  # tokens
        self._decoding: list[Job] = []  # the one that has waited longest first
        self._run: tuple[Job, int] | None = None  # whose piece is being sent, and where it ends
        self._in_flight: dict[int, tuple[Step, Sequence[Job]]] = {}
        self._in_lane = dict.fromkeys(Lane, 0)
        self._step_ids = itertools.count(1)

    def submit(self, request: Request) -> None:
        job = self.jobs[request.id] = Job(request)
        job.cached_tokens = self.places.reusable(job.conversation.tokens)
        self.line.append(job)

    def cancel(self, request_id: str) -> None:
        """End a request at once. Its steps in flight finish, and their results are dropped."""
        if job := self.jobs.pop(request_id, None):
            (self.line if job in self.line else self._decoding).remove(job)
            self.places.release(job.conversation, job.slot)
            if self._run and self._run[0] is job:
                self._run = None

    def record(self, step_id: int, sampled: Sequence[Sampled]) -> list[Output]:
        """Take in a step that has left the last stage."""
        step, jobs = self._in_flight.pop(step_id)
        self._in_lane[step.lane] -= 1
        for job in jobs:
            job.steps_in_flight -= 1
        if step.lane is not Lane.DECODE:
            for row in step.rows:
                self.places.slots[row.slot].reads_in_flight -= 1
            return []
        draws = iter(sampled)
        rows = zip(jobs, step.rows, strict=True)
        return [output for job, row in rows for output in self._take(job, row, draws)]

    def next_steps(self) -> list[Step]:
        steps: list[Step] = []
        # A chunk beyond one for each stage waits at the first, which then never idles for the next.
        window = self._capacity.stages + 1
        while True:
            if self._run is None and (self._policy.flows or not self._in_lane[Lane.LONG]):
                reader = self._admit(steps)
                self._decode(steps)
                if reader and self._in_lane[Lane.LONG] < window:
                    self._begin_run(reader)
            if self._run is None or self._in_lane[Lane.LONG] >= window:
                return steps
            job, end = self._run
            steps.append(self._read(job, Lane.LONG, end))
            if job.conversation.held == end:
                self._run = None

    def _admit(self, steps: list[Step]) -> Job | None:
        """Seat the first long read that can have a slot and return it. Send short ones at once."""
        # Passing a read costs it nothing but the time, unless the read must also give up its slot.
        give_way(self.line, least_cost=1 if self.places.has_free_slot else self._capacity.chunk)
        reader = None
        for job in list(self.line):
            if reader and not self._is_short(job):
                continue
            is_new = not job.started
            if job.slot is None and not self._seat(job, steps):
                continue
            if not job.unread:
                self._start_decoding(job)
            elif is_new and self._is_short(job):
                lane = Lane.SHORT if job.unread <= SHORT_LANE_TOKENS else Lane.MEDIUM
                while job.unread:
                    steps.append(self._read(job, lane, job.conversation.prompt_tokens - 1))
            else:
                reader = reader or job
        return reader

    def _is_short(self, job: Job) -> bool:
        return job.unread <= (self._capacity.chunk if self._policy.flows else 0)

    def _seat(self, job: Job, steps: list[Step]) -> bool:
        # Cancelled requests leave steps behind, and the stages take only so many.
        if len(self._in_flight) >= 16 + 3 * self._capacity.slots:
            return False
        evict = None
        if not self.places.has_free_slot:
            passed = reversed(self.line[self.line.index(job) + 1 :])
            seated = (other for other in passed if other.slot is not None)
            victim = next((v for v in seated if self.places.can_park(v.conversation)), None)
            if victim is None:
                return False
            evict, victim.slot = victim.slot, None
        job.slot, commands = self.places.seat(job.conversation, evict)
        if not job.started:
            job.started, job.cached_tokens = True, job.conversation.held
        if commands:
            steps.append(
                self._issue(Step(next(self._step_ids), Lane.SHORT, (), tuple(commands)), [job])
            )
        return True

    def _begin_run(self, job: Job) -> None:
        chunk, stages = self._capacity.chunk, self._capacity.stages
        boundary = Boundary(job.request.id, job.unread, bool(self._decoding), chunk, stages)
        piece = self._policy.piece_rule(self._policy.split_piece, boundary)
        self.decisions.append((boundary, piece))
        self._run = job, job.conversation.held + piece

    def _read(self, job: Job, lane: Lane, end: int) -> Step:
        conversation = job.conversation
        end = min(end, conversation.held + self._capacity.chunk)
        if self._capacity.state_tokens:
            landmarks = job.request.last_message_end, conversation.prompt_tokens - 1
            end = min(at for at in (end, *landmarks) if at > conversation.held)
            conversation.snapshots = after_read(conversation.snapshots, end, end in landmarks)
        assert job.slot is not None
        start, conversation.held = conversation.held, end
        tokens = conversation.tokens[start:end]
        row = Row(job.slot, start, tokens, None, job.request.id, conversation.snapshots)
        self.places.slots[row.slot].reads_in_flight += 1
        if not job.unread:
            self._start_decoding(job)
        return self._issue(Step(next(self._step_ids), lane, (row,)), [job])

    def _start_decoding(self, job: Job) -> None:
        self.line.remove(job)
        self._decoding.append(job)

    def _decode(self, steps: list[Step]) -> None:
        """Spread the decoding slots evenly over the batch groups."""
        groups, spec = self._policy.batch_groups or self._capacity.stages, self._policy.spec
        size = min(math.ceil(len(self._decoding) / groups), MAX_ROWS)
        ready = [job for job in self._decoding if not job.steps_in_flight]
        while ready and self._in_lane[Lane.DECODE] < groups:
            batch, ready = ready[:size], ready[size:]
            self._decoding = [job for job in self._decoding if job not in batch] + batch
            guesses = [job.guesses(spec) if spec else [] for job in batch]
            drafts = choose_drafts(guesses, spec, self._capacity.draft_cost)
            rows = tuple(map(self._decode_row, batch, drafts))
            steps.append(self._issue(Step(next(self._step_ids), Lane.DECODE, rows), batch))

    def _decode_row(self, job: Job, drafts: list[int]) -> Row:
        """Drafts do not count as held until they are accepted."""
        assert job.slot is not None
        conversation, request = job.conversation, job.request
        start, conversation.held = conversation.held, conversation.held + 1
        return Row(
            job.slot,
            start,
            [conversation.tokens[start], *drafts],
            request.sampling,
            request.id,
            conversation.snapshots,
            job.output_start,
            job.mask(),
        )

    def _issue(self, step: Step, jobs: Sequence[Job]) -> Step:
        self._in_flight[step.id] = step, jobs
        self._in_lane[step.lane] += 1
        for job in jobs:
            job.steps_in_flight += 1
        return step

    def _take(self, job: Job, row: Row, draws: Iterator[Sampled]) -> Iterator[Output]:
        """The row's share of a step's draws: one for each draft that it accepts, and one more."""
        self.drafted += len(row.tokens) - 1
        for draft in (*row.tokens[1:], None):
            draw = next(draws)
            if self.jobs.get(job.request.id) is job:
                yield self._append(job, draw)
            if draw.token != draft:
                return
            self.accepted += 1

    def _append(self, job: Job, draw: Sampled) -> Output:
        conversation, request = job.conversation, job.request
        conversation.held = len(conversation.tokens)
        conversation.tokens.append(draw.token)
        finish: FinishReason | None = None
        if draw.token in request.stop_tokens:
            finish = "stop"
        elif job.tokens_left <= 0:
            finish = "length"
        if finish:
            self.cancel(request.id)
        return Output(request.id, draw.token, finish, job.cached_tokens, draw.logprobs)
