"""Decides which tokens go into the pipeline next, and takes in what comes out."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from evener.pipeline.decode_loop import Draws, draws_by_row, next_pass
from evener.pipeline.step import MAX_ROWS, Lane, Row, Step, StepReport
from gateway.scheduler.kv_manager import KVManager, snapshots_after_chunk
from gateway.scheduler.pieces import Boundary, PieceRule, SplitPiece, piece_tokens
from gateway.scheduler.request import Output, Request

SHORT_LANE_TOKENS = 256
BYPASS_RATIO = 4  # a request bypasses one with over this many times as much left to prefill


@dataclass(frozen=True)
class Policy:
    """The scheduling flags."""

    split_piece: SplitPiece = "auto"
    batch_groups: int | None = None  # None gives one to each stage
    overtake_share: float = 0.25
    max_queue: int = 64
    piece_rule: PieceRule = piece_tokens
    max_drafts: int = 0  # tokens in a step: --spec

    @property
    def allows_overtaking(self) -> bool:
        """If not, other steps wait until a prefill piece has left the last stage."""
        return self.split_piece == "auto"

    @property
    def stage_overtake_share(self) -> float:
        return self.overtake_share if self.allows_overtaking else 0


@dataclass(frozen=True)
class Capacity:
    """What the scheduler needs to know of a pipeline."""

    stages: int
    slots: int
    chunk: int
    swap_budget_tokens: int  # host memory for swapped-out conversations: --park-gib
    state_tokens: int = 0  # the size of a recurrent model's state, in tokens of KV cache


NO_PIPELINE = Capacity(stages=0, slots=0, chunk=0, swap_budget_tokens=0)


class Scheduler:
    """Call `schedule` after every `submit`, `cancel` or `update`, and send its steps in order.

    A request is in `waiting` until its last prefill chunk has been sent, and decodes after that.
    When there is nothing else to do, decode steps loop through the stages on their own. A request
    that comes or goes recalls them, and nothing more is sent until they are back.
    """

    def __init__(self, capacity: Capacity, policy: Policy) -> None:
        self._policy = policy
        self.requests: dict[str, Request] = {}  # every unfinished one, by arrival
        self.requeue_all(capacity)

    def requeue_all(self, capacity: Capacity) -> None:
        """Start again on a pipeline that holds nothing. Requests keep their output so far."""
        self._capacity = capacity
        self.kv = KVManager(
            slots=capacity.slots,
            swap_budget_tokens=capacity.swap_budget_tokens,
            chunk=capacity.chunk,
            state_tokens=capacity.state_tokens,
        )
        self.waiting = list(self.requests.values())
        self.recent_pieces = deque[tuple[Boundary, int]](maxlen=16)
        self.drafted = self.accepted = 0  # tokens
        self._decoding: list[Request] = []  # the one that has waited longest first
        self._piece: tuple[Request, int] | None = None  # whose is being sent, and where it ends
        self._in_flight: dict[int, tuple[Step, Sequence[Request]]] = {}
        self._in_lane = dict.fromkeys(Lane, 0)
        self._step_ids = itertools.count(1)
        self._loops: set[int] = set()  # the ids of those in flight
        self._recall: Literal["none", "due", "sent"] = "none"
        for request in self.waiting:
            request.restart()

    def submit(self, request: Request) -> None:
        self.requests[request.id] = request
        if request.reuses_cache:
            request.cached_tokens = self.kv.cached_prefix(request.tokens)
        self.waiting.append(request)
        self._recall_loops()

    def cancel(self, request_id: str) -> None:
        """End a request at once. Its steps in flight finish, and their results are dropped."""
        if request := self.requests.pop(request_id, None):
            (self.waiting if request in self.waiting else self._decoding).remove(request)
            self.kv.free(request.conversation, request.slot)
            if self._piece and self._piece[0] is request:
                self._piece = None
            self._recall_loops()

    def schedule(self, admit_only: Request | None = None) -> list[Step]:
        """The steps to send now. With `admit_only`, all other waiting requests are held back."""
        if self._loops and self._recall == "sent":
            return []
        if self._loops and self._recall == "due":
            self._recall = "sent"
            return [self._track(Step(next(self._step_ids), Lane.DECODE, recalls=True), [])]
        self._recall = "none"
        steps = self._next_steps(admit_only)
        if steps and sum(bool(step.rows) for step, _ in self._in_flight.values()) == 1:
            return [dataclasses.replace(step, is_alone=True) for step in steps]
        return steps

    def update(self, report: StepReport) -> list[Output]:
        """Take in the last stage's report. A request that it finishes is removed."""
        step, requests = self._in_flight[report.step_id]
        if step.lane is not Lane.DECODE:
            for row in step.rows:
                self.kv.slots[row.slot].chunks_in_flight -= 1
            self._untrack(step)
            return []
        draws, outputs = draws_by_row(step, report.sampled), list[Output]()
        self.drafted += step.drafts
        self.accepted += len(report.sampled) - len(step.rows)
        for index, request in enumerate(requests):
            request.proposed = report.drafts[index] if report.drafts else ()
            outputs += self._accept(request, draws[index], report.continues)
        if report.continues:
            self._in_flight[step.id] = next_pass(step, draws, report.drafts), requests
        else:
            self._untrack(step)
        return outputs

    def _recall_loops(self) -> None:
        if self._recall == "none":
            self._recall = "due"

    def _next_steps(self, admit_only: Request | None) -> list[Step]:
        steps: list[Step] = []
        # A chunk beyond one for each stage waits at the first, which then never idles for the next.
        window = self._capacity.stages + 1
        while True:
            if self._is_at_boundary:
                long_prefill = self._admit(steps, admit_only)
                self._schedule_decode(steps, may_loop=not (admit_only or self._has_prefill_work))
                if long_prefill and self._in_lane[Lane.LONG] < window:
                    self._begin_piece(long_prefill)
            if self._piece is None or self._in_lane[Lane.LONG] >= window:
                return steps
            request, end = self._piece
            steps.append(self._prefill_chunk(request, Lane.LONG, end))
            if request.conversation.computed_tokens == end:
                self._piece = None

    @property
    def _has_prefill_work(self) -> bool:
        """Whether any is in flight, or could be before a request comes or goes."""
        if len(self._in_flight) > self._in_lane[Lane.DECODE]:
            return True
        holds_slot = any(request.slot is not None for request in self.waiting)
        return holds_slot or bool(self.waiting and self.kv.has_free_slot)

    @property
    def _is_at_boundary(self) -> bool:
        """Whether the last prefill piece is out of the way, so that other work may be scheduled."""
        has_drained = not self._in_lane[Lane.LONG]
        return self._piece is None and (self._policy.allows_overtaking or has_drained)

    def _admit(self, steps: list[Step], only: Request | None) -> Request | None:
        """Give out slots, and prefill short prompts at once. Returns the long prompt to go next."""
        if only is None:
            self._reorder_waiting()
        long_prefill = None
        for request in [each for each in self.waiting if only in (None, each)]:
            if long_prefill and not self._is_short(request):
                continue
            is_new = not request.started
            if request.slot is None and not self._allocate(request, steps):
                continue
            if not request.prefill_tokens_left:
                self._start_decoding(request)
            elif is_new and self._is_short(request):
                is_tiny = request.prefill_tokens_left <= SHORT_LANE_TOKENS
                lane, end = Lane.SHORT if is_tiny else Lane.MEDIUM, len(request.tokens) - 1
                while request.prefill_tokens_left:
                    steps.append(self._prefill_chunk(request, lane, end))
            else:
                long_prefill = long_prefill or request
        return long_prefill

    def _reorder_waiting(self) -> None:
        """Move each request ahead of the much longer ones just before it.

        Each bypass is charged to the longer request's budget, which starts at its prompt's length,
        so no stream of short requests can starve it.
        """
        # With no free slot, a bypass also preempts the longer request, which costs it more.
        least_cost = 1 if self.kv.has_free_slot else self._capacity.chunk
        waiting = self.waiting
        for index, request in enumerate(waiting):
            tokens = request.prefill_tokens_left
            cost = max(tokens, least_cost)
            for before in range(index - 1, -1, -1):
                ahead = waiting[before]
                if ahead.prefill_tokens_left <= BYPASS_RATIO * tokens or ahead.bypass_budget < cost:
                    break
                ahead.bypass_budget -= cost
                waiting[before], waiting[before + 1] = request, ahead

    def _is_short(self, request: Request) -> bool:
        limit = self._capacity.chunk if self._policy.allows_overtaking else 0
        return request.prefill_tokens_left <= limit

    def _allocate(self, request: Request, steps: list[Step]) -> bool:
        """Find it a slot: a free one, or that of a prefill which it has bypassed."""
        # Cancelled requests leave steps behind, and the stages take only so many.
        if len(self._in_flight) >= 16 + 3 * self._capacity.slots:
            return False
        preempted_slot = None
        if not self.kv.has_free_slot:
            behind = reversed(self.waiting[self.waiting.index(request) + 1 :])
            in_slots = (other for other in behind if other.slot is not None)
            victim = next((v for v in in_slots if self.kv.can_swap_out(v.conversation)), None)
            if victim is None:
                return False
            preempted_slot, victim.slot = victim.slot, None
        reuses = request.reuses_cache or request.started  # a preempted prefill resumes its own
        request.slot, commands = self.kv.allocate(request.conversation, preempted_slot, reuses)
        if not request.started:
            request.started = True
            request.cached_tokens = request.conversation.computed_tokens
        if commands:
            step = Step(next(self._step_ids), Lane.SHORT, commands=tuple(commands))
            steps.append(self._track(step, [request]))
        return True

    def _begin_piece(self, request: Request) -> None:
        boundary = Boundary(
            request_id=request.id,
            prefill_tokens_left=request.prefill_tokens_left,
            decoding=bool(self._decoding),
            chunk=self._capacity.chunk,
            stages=self._capacity.stages,
        )
        tokens = self._policy.piece_rule(self._policy.split_piece, boundary)
        self.recent_pieces.append((boundary, tokens))
        self._piece = request, request.conversation.computed_tokens + tokens

    def _prefill_chunk(self, request: Request, lane: Lane, end: int) -> Step:
        """The request's next chunk, which stops at `end` at the latest."""
        assert request.slot is not None
        conversation = request.conversation
        start = conversation.computed_tokens
        end = min(end, start + self._capacity.chunk)
        if self._capacity.state_tokens:
            # Recurrent state is saved only where a chunk ends, so end one where turns diverge.
            landmarks = *request.landmarks, conversation.prefill_end - 1
            end = min(at for at in (end, *landmarks) if at > start)
            conversation.snapshots = snapshots_after_chunk(
                conversation.snapshots, end, is_landmark=end in landmarks
            )
        conversation.computed_tokens = end
        row = Row(
            slot=request.slot,
            position=start,
            tokens=request.tokens[start:end],
            next_token=request.tokens[end],
            request_id=request.id,
            snapshots=conversation.snapshots,
        )
        self.kv.slots[row.slot].chunks_in_flight += 1
        if not request.prefill_tokens_left:
            self._start_decoding(request)
        return self._track(Step(next(self._step_ids), lane, (row,)), [request])

    def _start_decoding(self, request: Request) -> None:
        self.waiting.remove(request)
        self._decoding.append(request)

    def _schedule_decode(self, steps: list[Step], may_loop: bool) -> None:
        """Spread the decoding requests evenly over the batch groups."""
        groups = self._policy.batch_groups or self._capacity.stages
        size = min(math.ceil(len(self._decoding) / groups), MAX_ROWS)
        ready = [request for request in self._decoding if not request.steps_in_flight]
        # A loop keeps its group, so there must be one for every request.
        may_loop = may_loop and len(ready) <= size * (groups - self._in_lane[Lane.DECODE])
        while ready and self._in_lane[Lane.DECODE] < groups:
            batch, ready = ready[:size], ready[size:]
            self._decoding = [each for each in self._decoding if each not in batch] + batch
            loops = may_loop and all(request.loop_budget for request in batch)
            rows, drafts_left = list[Row](), self._policy.max_drafts
            for request in batch:
                rows.append(self._decode_row(request, drafts_left, loops))
                drafts_left -= len(rows[-1].tokens) - 1
            steps.append(self._track(Step(next(self._step_ids), Lane.DECODE, tuple(rows)), batch))

    def _decode_row(self, request: Request, most_drafts: int, loops: bool) -> Row:
        assert request.slot is not None
        conversation, mask = request.conversation, request.mask()
        drafts, draft_masks = request.drafts(most_drafts, mask)
        position = conversation.computed_tokens
        conversation.computed_tokens += 1  # drafts count only once they are accepted
        return Row(
            slot=request.slot,
            position=position,
            tokens=[request.tokens[position], *drafts],
            sampling=request.sampling,
            request_id=request.id,
            snapshots=conversation.snapshots,
            output_start=len(request.prompt),
            mask=mask,
            draft_masks=draft_masks,
            budget=request.loop_budget if loops else 0,
            stop_tokens=request.stop_tokens if loops else frozenset(),
        )

    def _track(self, step: Step, requests: Sequence[Request]) -> Step:
        self._in_flight[step.id] = step, requests
        self._in_lane[step.lane] += 1
        if step.loops:
            self._loops.add(step.id)
        for request in requests:
            request.steps_in_flight += 1
        return step

    def _untrack(self, step: Step) -> None:
        _, requests = self._in_flight.pop(step.id)
        self._in_lane[step.lane] -= 1
        self._loops.discard(step.id)
        for request in requests:
            request.steps_in_flight -= 1

    def _accept(self, request: Request, draws: Draws, continues: bool) -> list[Output]:
        outputs = []
        for sample in draws:
            if self.requests.get(request.id) is request:
                outputs.append(request.append(sample))
                if outputs[-1].finish:
                    self.cancel(request.id)
            elif continues:  # it has been cancelled, but its slot will hold these tokens
                request.append(sample)
        if continues:
            request.conversation.computed_tokens += 1
        return outputs
