"""Decides which tokens go into the pipeline next, and takes in what comes out."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from evener.errors import UnavailableError
from evener.pipeline.decode_loop import Draws, draws_by_row, next_pass
from evener.pipeline.images import Embeddings, PromptImage, chunk_end
from evener.pipeline.step import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_ROWS,
    Lane,
    Load,
    Row,
    Step,
    StepReport,
    Stored,
)
from gateway.scheduler.in_flight import InFlight
from gateway.scheduler.kv_manager import Capacity, KVManager
from gateway.scheduler.pieces import (
    Boundary,
    PieceRule,
    SplitPiece,
    piece_tokens,
    short_chunk_tokens,
)
from gateway.scheduler.request import Output, Request

SHORT_LANE_TOKENS = 256
BYPASS_RATIO = 4  # a request bypasses one with over this many times as much left to prefill
LEAST_SAVED_TOKENS = 256  # fewer are soon prefilled, and a hybrid's snapshots are large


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


NO_PIPELINE = Capacity(stages=0, slots=0, chunk=0, swap_budget_tokens=0)


def _can_loop(batch: Sequence[Request]) -> bool:
    characters = sum(len(request.stage_grammar) for request in batch)
    return characters <= MAX_GRAMMAR_CHARACTERS and all(request.loop_budget for request in batch)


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

    def requeue_all(self, capacity: Capacity, stored: Iterable[Stored] = ()) -> None:
        """Start again on a pipeline whose slots are empty. Requests keep their output so far."""
        self._capacity, self.kv = capacity, KVManager(capacity, stored)
        self.waiting: list[Request] = []
        self.recent_pieces = deque[tuple[Boundary, int]](maxlen=16)
        self.drafted = self.accepted = 0  # tokens
        self._decoding: list[Request] = []  # the one that has waited longest first
        self._piece: tuple[Request, int] | None = None  # whose is being sent, and where it ends
        self._in_flight = InFlight()
        # Whether all that wait lack a slot or room, so that a token need not look at each of them.
        self._is_blocked = False
        self._unsaved: list[int] = []  # slots
        self._hand_over: Literal["none", "due", "sent"] = "none"
        for request in self.requests.values():
            request.restart()
            self.submit(request)

    def submit(self, request: Request) -> None:
        self.requests[request.id] = request
        request.cached_tokens = self.kv.cached_prefix(request.conversation)
        request.leader = self._find_leader(request)
        self.waiting.append(request)
        self._is_blocked = False
        self._in_flight.recall_loops()

    def _find_leader(self, request: Request) -> Request | None:
        """Return a request that is prefilling the same prompt, so that one prefill serves both."""
        salt = request.conversation.salt
        for other in (*self._decoding, *self.waiting):
            is_alike = other.conversation.salt == salt and other.prompt == request.prompt
            if is_alike and self._is_prefilling(other):
                return other
        return None

    def _is_prefilling(self, request: Request) -> bool:
        if self.requests.get(request.id) is not request:
            return False
        has_chunks = request.slot is not None and self.kv.slots[request.slot].chunks_in_flight
        return bool(has_chunks) or request in self.waiting

    def cancel(self, request_id: str) -> None:
        """End a request at once. Its steps in flight finish, and their results are dropped."""
        if request := self.requests.pop(request_id, None):
            (self.waiting if request in self.waiting else self._decoding).remove(request)
            self.kv.free(request.conversation, request.slot)
            if not request.reuses_cache:
                request.conversation.is_reusable = False
                self.kv.disk.drop_salt(request.conversation.salt)  # what a hand-over stored
            is_long = request.conversation.computed_tokens >= LEAST_SAVED_TOKENS
            if self._capacity.keeps_on_disk and is_long and request.slot is not None:
                self._unsaved.append(request.slot)
            if self._piece and self._piece[0] is request:
                self._piece = None
            self._is_blocked = False
            self._in_flight.recall_loops()

    def next_image(self) -> PromptImage | None:
        """Return the image to encode next. Pass its embeddings to `supply`."""
        return next((image for each in self.waiting for image in each.wanted_images), None)

    def waiting_for(self, image: PromptImage) -> list[Request]:
        return [request for request in self.waiting if image in request.wanted_images]

    def supply(self, image: PromptImage, embeddings: Embeddings) -> None:
        for request in self.waiting_for(image):
            request.prompt_images.supply(image, embeddings)

    def hand_over(self) -> None:
        """Run nothing more, and store every conversation for the next pipeline."""
        self._hand_over = "due"
        self._in_flight.recall_loops()

    def delete_temporary_files(self) -> None:
        """Those of earlier hand-overs, when no pipeline will follow."""
        if not self._capacity.keeps_on_disk:
            for name in list(self.kv.disk.conversations):
                self.kv.disk.drop(name)

    @property
    def has_disk_work(self) -> bool:
        is_due = self._hand_over == "due" or self._unsaved or self.kv.disk.dropped
        return bool(is_due) or self._in_flight.uses_disk

    def positions_in_flight(self, decode_tokens: int) -> dict[Request, range]:
        """Of each request. A decode step may have looped on by `decode_tokens`, unreported."""
        spans: dict[Request, range] = {}
        for step, requests in self._in_flight.steps.values():
            for row, request in zip(step.rows, requests, strict=False):
                tokens = decode_tokens if step.lane is Lane.DECODE else len(row.tokens)
                start = spans[request].start if request in spans else row.position
                spans[request] = range(start, row.position + tokens)
        return {each: span for each, span in spans.items() if self.requests.get(each.id) is each}

    def schedule(self, admit_only: Request | None = None) -> list[Step]:
        """The steps to send now. With `admit_only`, all other waiting requests are held back."""
        if self._in_flight.awaits_loops():
            return self._in_flight.take_unsent()
        self._schedule_disk_work()
        if self._hand_over == "none":
            self._schedule_requests(admit_only)
        steps = self._in_flight.take_unsent()
        if steps and sum(bool(step.rows) for step, _ in self._in_flight.steps.values()) == 1:
            return [dataclasses.replace(step, is_alone=True) for step in steps]
        return steps

    def update(self, report: StepReport) -> list[Output]:
        """Take in the last stage's report. A request that it finishes is removed."""
        outputs = self._take_failures(report)
        step, requests = self._in_flight.steps[report.step_id]
        if step.lane is not Lane.DECODE:
            for row in step.rows:
                self.kv.slots[row.slot].chunks_in_flight -= 1
            if load := step.load:
                self._finish_load(requests[0], load, report.loaded_tokens)
            self._in_flight.remove(step)
            self._is_blocked = False
            return outputs
        draws = draws_by_row(step, report.sampled)
        self.drafted += step.drafts
        self.accepted += len(report.sampled) - len(step.rows)
        for index, request in enumerate(requests):
            request.proposed = report.drafts[index] if report.drafts else ()
            outputs += self._accept(request, draws[index], report.continues)
        if report.continues:
            self._in_flight.steps[step.id] = next_pass(step, draws, report.drafts), requests
        else:
            self._in_flight.remove(step)
        return outputs

    def _take_failures(self, report: StepReport) -> list[Output]:
        """A request fails for good only the second time, since another's cache may be to blame."""
        outputs = []
        _, requests = self._in_flight.steps[report.step_id]
        for request, failure in zip(requests, report.failures, strict=False):
            if not failure:
                continue
            request.conversation.is_reusable = False
            if self.requests.get(request.id) is not request:
                continue
            self.cancel(request.id)
            if request.has_failed:
                outputs.append(request.fail(UnavailableError(failure)))
            else:
                self._in_flight.disown(request)
                request.retry()
                self.requests[request.id] = request
                self.waiting.insert(0, request)
        return outputs

    def _schedule_disk_work(self) -> None:
        if self._unsaved:
            self._in_flight.add_commands(self.kv.save(self._unsaved), lane=Lane.MEDIUM)
            self._unsaved.clear()
        if self._hand_over == "due" and not self._in_flight:
            self._hand_over = "sent"
            self._in_flight.add_commands(self.kv.save_all())
        if self.kv.disk.dropped and not self._in_flight.uses_disk:
            self._in_flight.add_commands(self.kv.disk.take_deletions(), lane=Lane.MEDIUM)

    def _schedule_requests(self, admit_only: Request | None) -> None:
        # A chunk beyond one for each stage waits at the first, which then never idles for the next.
        window, in_lane = self._capacity.stages + 1, self._in_flight.in_lane
        while True:
            if self._is_at_boundary and self._grow_slots():
                long_prefill = self._admit(admit_only)
                self._schedule_decode(may_loop=not (admit_only or self._has_prefill_work))
                if long_prefill and in_lane[Lane.LONG] < window:
                    self._begin_piece(long_prefill)
            if self._piece is None or in_lane[Lane.LONG] >= window:
                return
            request, end = self._piece
            self._prefill_chunk(request, Lane.LONG, end)
            if request.conversation.computed_tokens == end:
                self._piece = None

    @property
    def _has_prefill_work(self) -> bool:
        """Whether any is in flight, or could be before a request comes or goes."""
        if len(self._in_flight) > self._in_flight.in_lane[Lane.DECODE]:
            return True
        if not self._is_blocked and any(request.slot is not None for request in self.waiting):
            return True
        has_slot = bool(self.waiting) and self.kv.has_free_slot
        return has_slot and self.kv.has_room(len(self.waiting[0].tokens))

    @property
    def _is_at_boundary(self) -> bool:
        """Whether the last prefill piece is out of the way, so that other work may be scheduled."""
        has_drained = not self._in_flight.in_lane[Lane.LONG]
        return self._piece is None and (self._policy.allows_overtaking or has_drained)

    def _grow_slots(self) -> bool:
        """Give each stream room for its next token. False if that must wait for steps in flight.

        When the pool is full the newest request is preempted, so the oldest always goes on.
        """
        for request in [each for each in self._decoding if not each.steps_in_flight]:
            tokens = len(request.tokens)
            while request.slot is not None and tokens > self.kv.slots[request.slot].room:
                if self.kv.has_room(tokens, instead_of=request.slot):
                    self._in_flight.add_commands(self.kv.resize(request.slot, tokens))
                elif not self._preempt_newest():
                    return False
        return True

    def _preempt_newest(self) -> bool:
        victim = next(each for each in reversed(self.requests.values()) if each.slot is not None)
        is_decoding = victim in self._decoding
        if self._in_flight.loops or victim.is_loading or (is_decoding and victim.steps_in_flight):
            self._in_flight.recall_loops()
            return False
        assert victim.slot is not None
        self._in_flight.add_commands(self.kv.preempt(victim.slot))
        victim.slot, victim.conversation.prefill_end = None, len(victim.tokens)
        self._is_blocked = False
        if is_decoding:
            self._decoding.remove(victim)
            self.waiting.insert(0, victim)
        return True

    def _admit(self, only: Request | None) -> Request | None:
        """Give out slots, and prefill short prompts at once. Returns the long prompt to go next."""
        if only is None:
            if self._is_blocked:
                return None
            self._reorder_waiting()
        long_prefill, is_full = None, False
        for request in [each for each in self.waiting if only in (None, each)]:
            if only is None and request.leader and self._is_prefilling(request.leader):
                continue
            request.leader = None
            if long_prefill and not self._is_short(request):
                # Shorter requests may pass it for a slot, but not take the room that it awaits.
                is_full |= request.slot is None and not self.kv.has_room(len(request.tokens))
                continue
            is_new = not request.started
            if request.slot is None and (is_full or not self._allocate(request)):
                is_full = True
            elif request.is_loading or request.wanted_images:
                continue
            elif not request.prefill_tokens_left:
                self._start_decoding(request)
            elif is_new and self._is_short(request):
                is_tiny = request.prefill_tokens_left <= SHORT_LANE_TOKENS
                lane, end = Lane.SHORT if is_tiny else Lane.MEDIUM, len(request.tokens) - 1
                while request.prefill_tokens_left:
                    self._prefill_chunk(request, lane, end)
            else:
                long_prefill = long_prefill or request
        may_wait = not (only or self._has_too_many_steps)
        self._is_blocked = may_wait and all(each.slot is None for each in self.waiting)
        return long_prefill

    @property
    def _has_too_many_steps(self) -> bool:
        """Cancelled requests leave steps behind, and the stages take only so many."""
        return len(self._in_flight) >= 16 + 3 * self._capacity.slots

    def _reorder_waiting(self) -> None:
        """Move each request ahead of the much longer ones just before it.

        Each bypass is charged to the longer request's budget, which starts at its prompt's length,
        so no stream of short requests can starve it.
        """
        # With no free slot, a bypass also preempts the longer request, which costs it more.
        least_cost = 1 if self.kv.has_free_slot else short_chunk_tokens(self._capacity.chunk)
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
        limit = short_chunk_tokens(self._capacity.chunk) if self._policy.allows_overtaking else 0
        return request.prefill_tokens_left <= limit

    def _allocate(self, request: Request) -> bool:
        """Find it a slot and room: free ones, or those of a prefill which it has bypassed."""
        if self._has_too_many_steps:
            return False
        preempted_slot, tokens = None, len(request.tokens)
        if not (self.kv.has_free_slot and self.kv.has_room(tokens)):
            behind = reversed(self.waiting[self.waiting.index(request) + 1 :])
            victim = next((each for each in behind if self._can_preempt(each, tokens)), None)
            if victim is None:
                return False
            preempted_slot, victim.slot = victim.slot, None
        request.slot, commands, load = self.kv.allocate(request.conversation, preempted_slot)
        self._in_flight.add_commands(commands, request)
        if load:
            request.is_loading = True
            self._in_flight.add_commands([load], request, lane=Lane.MEDIUM)
        else:
            request.start()
        return True

    def _can_preempt(self, request: Request, tokens: int) -> bool:
        """Whether its prefill can be swapped out, and would leave room for `tokens`."""
        if request.slot is None or request.is_loading:
            return False
        return self.kv.swap.can_pin(request.conversation) and self.kv.has_room(tokens, request.slot)

    def _finish_load(self, request: Request, load: Load, tokens: int) -> None:
        if self.requests.get(request.id) is request:
            self.kv.finish_load(load, tokens, request.conversation)
            request.start()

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
        start = request.conversation.computed_tokens
        end = request.prompt_images.ready_until(start, start + tokens)
        self._piece = request, chunk_end(request.tokens, start, end)

    def _prefill_chunk(self, request: Request, lane: Lane, end: int) -> None:
        """The request's next chunk, which stops at `end` at the latest."""
        assert request.slot is not None
        conversation = request.conversation
        start = conversation.computed_tokens
        end = chunk_end(request.tokens, start, min(end, start + self._capacity.chunk))
        if self._capacity.state_tokens:
            # Recurrent state is saved only where a chunk ends, so end one where turns diverge.
            last = conversation.prefill_end - 1
            needed = *request.landmarks, conversation.boundary(last)
            useful = *conversation.forks, last
            end = min(at for at in (end, *needed, *useful) if at > start)
            conversation.snapshot_chunk(end, needed, useful, self._capacity.max_snapshots)
        conversation.computed_tokens = end
        row = Row(
            slot=request.slot,
            position=start,
            tokens=request.tokens[start:end],
            next_token=request.tokens[end],
            request_id=request.id,
            snapshots=conversation.snapshots,
            embeddings=request.prompt_images.take(start, end),
        )
        self.kv.slots[row.slot].chunks_in_flight += 1
        if not request.prefill_tokens_left:
            self._start_decoding(request)
        self._in_flight.add_rows(lane, [row], [request])

    def _start_decoding(self, request: Request) -> None:
        self.waiting.remove(request)
        self._decoding.append(request)

    def _schedule_decode(self, may_loop: bool) -> None:
        """Spread the decoding requests evenly over the batch groups."""
        groups = self._policy.batch_groups or self._capacity.stages
        in_lane = self._in_flight.in_lane
        size = min(math.ceil(len(self._decoding) / groups), MAX_ROWS)
        ready = [request for request in self._decoding if not request.steps_in_flight]
        # A loop keeps its group, so there must be one for every request.
        may_loop = may_loop and len(ready) <= size * (groups - in_lane[Lane.DECODE])
        while ready and in_lane[Lane.DECODE] < groups:
            batch, ready = ready[:size], ready[size:]
            self._decoding = [each for each in self._decoding if each not in batch] + batch
            # A worker keeps one graph for each sequence of slots.
            batch.sort(key=lambda request: request.slot or 0)
            loops = may_loop and _can_loop(batch)
            rows, drafts_left = list[Row](), self._policy.max_drafts
            for request in batch:
                rows.append(self._decode_row(request, drafts_left, loops))
                drafts_left -= len(rows[-1].tokens) - 1
            self._in_flight.add_rows(Lane.DECODE, rows, batch)

    def _decode_row(self, request: Request, most_drafts: int, loops: bool) -> Row:
        assert request.slot is not None
        conversation, mask = request.conversation, request.mask()
        position = conversation.computed_tokens
        room = self.kv.slots[request.slot].room - position
        drafts, draft_masks = request.drafts(min(most_drafts, room - 1), mask)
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
            budget=min(request.loop_budget, room) if loops else 0,
            stop_tokens=request.stop_tokens if loops else frozenset(),
            grammar=request.stage_grammar if loops else "",
        )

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
