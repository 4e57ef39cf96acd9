"""Decide which tokens go into the pipeline next, and take in the tokens that it samples."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from evener.errors import UnavailableError
from evener.pipeline.decode_loop import next_iteration, sampled_by_row
from evener.pipeline.images import Embeddings, PromptImage, chunk_end
from evener.pipeline.step import (
    MAX_GRAMMAR_CHARACTERS,
    MAX_ROWS,
    Lane,
    Row,
    Sampled,
    Step,
    StepReport,
    Stored,
)
from gateway.scheduler.admission import WaitingQueue, Work
from gateway.scheduler.in_flight import InFlight
from gateway.scheduler.kv_manager import Capacity, KVManager
from gateway.scheduler.pieces import Boundary, PieceRule, SplitPiece, piece_tokens
from gateway.scheduler.request import Output, Request

SHORT_LANE_TOKENS = 256  # a prompt with at most this many to prefill takes the short lane
# A shorter conversation is not saved to disk. It is soon prefilled, and its snapshots may be large.
MIN_SAVED_TOKENS = 256
NO_PIPELINE = Capacity(stages=0, slots=0, chunk=0, swap_budget_tokens=0)


@dataclass(frozen=True)
class Policy:
    """A policy holds the scheduling flags."""

    split_piece: SplitPiece = "auto"
    batch_groups: int | None = None  # None gives one to each stage
    overtake_share: float = 0.25
    max_queue: int = 64
    piece_rule: PieceRule = piece_tokens
    max_drafts: int = 0  # tokens in a step: --spec

    @property
    def allows_overtaking(self) -> bool:
        """Return whether other steps may run while a long prefill's chunks are in the pipeline."""
        return self.split_piece == "auto"

    @property
    def stage_overtake_share(self) -> float:
        """Return the share of a stage's time that more urgent steps may take from a prefill."""
        return self.overtake_share if self.allows_overtaking else 0


class Scheduler:
    """The scheduler turns requests into steps. After any other call, send what `schedule` gives.

    A request waits until its last prefill chunk has been sent, and decodes after that. When there
    is nothing to prefill, a decode step is sent as a *loop*: a multi-step decode, which the last
    stage hands back to the first without the gateway. A request that arrives or ends stops the
    loops, and nothing more is sent until all of them have been reported as stopped.
    """

    def __init__(self, capacity: Capacity, policy: Policy) -> None:
        """Start with no requests, on a pipeline of this `capacity`. `requeue_all` sets the rest."""
        self._policy = policy
        self.requests: dict[str, Request] = {}  # every unfinished one, in order of arrival
        self.requeue_all(capacity)

    def requeue_all(self, capacity: Capacity, stored: Iterable[Stored] = ()) -> None:
        """Start again on a pipeline whose slots are empty. Requests keep their output so far.

        `stored` lists the conversations in the new pipeline's disk cache.
        """
        self._capacity = capacity
        self.kv = KVManager(capacity, stored)
        self.recent_pieces = deque[tuple[Boundary, int]](maxlen=16)  # each with its tokens
        self.drafted = 0  # tokens
        self.accepted = 0  # of those
        self._in_flight = InFlight()
        self._queue = WaitingQueue(self.kv, self._in_flight, self._policy.allows_overtaking)
        self._decoding: list[Request] = []  # the one that has waited longest is first
        self._unmasked: list[Request] = []
        # The request whose prefill piece is being sent, and the position at which that ends.
        self._piece: tuple[Request, int] | None = None
        self._unsaved_slots: list[int] = []
        self._hand_over: Literal["none", "due", "sent"] = "none"
        for request in self.requests.values():
            request.restart()
            self.submit(request)

    @property
    def waiting(self) -> Sequence[Request]:
        """Return the requests whose prefill has not all been sent, in order of service."""
        return self._queue.requests

    def submit(self, request: Request) -> None:
        """Queue a request, and stop any multi-step decode so that it can be admitted."""
        self.requests[request.id] = request
        self._queue.add(request, self._decoding)
        self._ask_for_masks(request)
        self._in_flight.stop_loops()

    def cancel(self, request_id: str) -> None:
        """End a request at once. Its steps in flight finish, and their results are dropped."""
        if (request := self.requests.pop(request_id, None)) is None:
            return
        if request in self._decoding:
            self._decoding.remove(request)
        else:
            self._queue.requests.remove(request)
        conversation = request.conversation
        self.kv.free(conversation, request.slot)
        if not request.reuses_cache:
            conversation.is_reusable = False
            self.kv.disk.drop_salt(conversation.salt)  # what a hand-over stored
        is_long = conversation.computed_tokens >= MIN_SAVED_TOKENS
        if self._capacity.keeps_on_disk and is_long and request.slot is not None:
            self._unsaved_slots.append(request.slot)
        if self._piece and self._piece[0] is request:
            self._piece = None
        self._queue.unblock()
        self._in_flight.stop_loops()

    def take_unmasked(self) -> list[Request]:
        """Return, once each, the requests that need token masks before `schedule` is next called.

        The caller computes those from a grammar or a reasoning budget, and sets `request.masks`.
        """
        unmasked = [request for request in self._unmasked if not request.has_ended]
        self._unmasked.clear()
        return unmasked

    def next_image(self) -> PromptImage | None:
        """Return the image to encode next. Pass its embeddings to `supply`."""
        return next((image for each in self.waiting for image in each.wanted_images), None)

    def waiting_for(self, image: PromptImage) -> list[Request]:
        return [request for request in self.waiting if image in request.wanted_images]

    def supply(self, image: PromptImage, embeddings: Embeddings) -> None:
        """Give an image's embeddings to each request whose prefill waits for them."""
        for request in self.waiting_for(image):
            request.prompt_images.supply(image, embeddings)

    def hand_over(self) -> None:
        """Run no more tokens, and save every conversation to disk, to reload under a new split."""
        self._hand_over = "due"
        self._in_flight.stop_loops()

    def delete_temporary_files(self) -> None:
        """Delete the conversations that were saved to disk only to outlast a change of split."""
        if not self._capacity.keeps_on_disk:
            for name in list(self.kv.disk.conversations):
                self.kv.disk.drop(name)

    @property
    def has_disk_work(self) -> bool:
        """Return whether any save, load or deletion in the disk cache is due or in flight."""
        is_due = self._hand_over == "due" or self._unsaved_slots or self.kv.disk.dropped
        return bool(is_due) or self._in_flight.uses_disk

    def positions_in_flight(self, decode_tokens: int) -> dict[Request, range]:
        """Return the token positions that the stages may be running now, for each open request.

        A decode step is taken to span `decode_tokens`, since a multi-step decode runs ahead of its
        reports.
        """
        spans: dict[Request, range] = {}
        for step, requests in self._in_flight.steps.values():
            for row, request in zip(step.rows, requests, strict=False):
                tokens = decode_tokens if step.lane is Lane.DECODE else len(row.tokens)
                start = spans[request].start if request in spans else row.position
                spans[request] = range(start, row.position + tokens)
        return {request: span for request, span in spans.items() if not request.has_ended}

    def schedule(self, admit_only: Request | None = None) -> list[Step]:
        """Return the steps to send now. With `admit_only`, other waiting requests are held back."""
        if self._in_flight.awaits_loops():
            return self._in_flight.take_unsent()
        self._schedule_disk_work()
        if self._hand_over == "none":
            self._schedule_requests(admit_only)
        steps = self._in_flight.take_unsent()
        if steps and self._in_flight.steps_with_rows == 1:
            return [dataclasses.replace(step, is_alone=True) for step in steps]
        return steps

    def update(self, report: StepReport) -> list[Output]:
        """Take in the last stage's report of a step. A request that it finishes is removed."""
        outputs = self._take_failures(report)
        step, requests = self._in_flight.steps[report.step_id]
        if step.lane is Lane.DECODE:
            return outputs + self._update_decode(step, requests, report)
        for row in step.rows:
            self.kv.slots[row.slot].chunks_in_flight -= 1
        if step.load and not requests[0].has_ended:
            self.kv.finish_load(step.load, report.loaded_tokens, requests[0].conversation)
            requests[0].start()
        self._in_flight.remove(step)
        self._queue.unblock()
        return outputs

    def _update_decode(
        self, step: Step, requests: Sequence[Request], report: StepReport
    ) -> list[Output]:
        """Add a decode step's sampled tokens to its requests, and return them as outputs.

        If a multi-step decode goes on, its next iteration takes the step's place in flight.
        """
        sampled = sampled_by_row(step, report.sampled)
        self.drafted += step.drafts
        self.accepted += len(report.sampled) - len(step.rows)
        outputs = []
        for index, request in enumerate(requests):
            request.proposed_drafts = report.drafts[index] if report.drafts else ()
            outputs += self._append(request, sampled[index], report.continues)
        if report.continues:
            self._in_flight.steps[step.id] = next_iteration(step, sampled, report.drafts), requests
        else:
            self._in_flight.remove(step)
            for request in requests:
                self._ask_for_masks(request)
        return outputs

    def _append(
        self, request: Request, sampled: Sequence[Sampled], loop_continues: bool
    ) -> list[Output]:
        """Add a step's sampled tokens to the request, and end it if one of them is its last.

        `loop_continues` is whether a multi-step decode has already begun its next iteration, which
        puts one more token in the slot's KV cache.
        """
        outputs = []
        for token in sampled:
            if not request.has_ended:
                outputs.append(request.append(token))
                if outputs[-1].finish:
                    self.cancel(request.id)
            elif loop_continues:  # nobody reads these tokens, but the slot will hold them
                request.append(token)
        if loop_continues:
            request.conversation.computed_tokens += 1
        return outputs

    def _ask_for_masks(self, request: Request) -> None:
        """List the request for the engine, if the tokens that it may sample next are unknown.

        A grammar or a reasoning budget allows only the tokens in `request.masks`. That field is
        None until the engine has taken the request from the list, and worked them out.
        """
        if request.masks is None:
            self._unmasked.append(request)

    def _take_failures(self, report: StepReport) -> list[Output]:
        """Retry each request that failed in this step, and return an error if it was a retry.

        A retry reuses no cache, since the failure may have come from another request's prefix.
        """
        outputs = []
        _, requests = self._in_flight.steps[report.step_id]
        for request, failure in zip(requests, report.failures, strict=False):
            if not failure:
                continue
            request.conversation.is_reusable = False
            if request.has_ended:
                continue
            self.cancel(request.id)
            if request.is_retry:
                outputs.append(request.failure(UnavailableError(failure)))
            else:
                self._in_flight.disown(request)
                request.retry()
                self.requests[request.id] = request
                self._queue.add_first(request)
                self._ask_for_masks(request)
        return outputs

    def _schedule_disk_work(self) -> None:
        """Queue the disk cache's saves and deletions that are due.

        Saving every conversation for the next pipeline, a hand-over, waits until no step is in
        flight.
        """
        if self._unsaved_slots:
            self._in_flight.add_commands(self.kv.save(self._unsaved_slots), lane=Lane.MEDIUM)
            self._unsaved_slots.clear()
        if self._hand_over == "due" and not self._in_flight:
            self._hand_over = "sent"
            self._in_flight.add_commands(self.kv.save_all())
        if self.kv.disk.dropped and not self._in_flight.uses_disk:
            self._in_flight.add_commands(self.kv.disk.take_deletions(), lane=Lane.MEDIUM)

    def _schedule_requests(self, admit_only: Request | None) -> None:
        """Queue a long prefill's chunks, and the other requests' steps between its pieces.

        A piece is the part of a prompt that is sent before other work is considered. With
        `admit_only`, every other waiting request is held back.
        """
        # A chunk beyond one for each stage waits at the first, which then never idles for the next.
        max_long_chunks = self._capacity.stages + 1
        in_lane = self._in_flight.in_lane
        while True:
            if self._is_between_pieces and self._grow_slots():
                long_prefill = self._start_admitted(admit_only)
                self._schedule_decode(may_loop=not (admit_only or self._has_prefill_work))
                if long_prefill and in_lane[Lane.LONG] < max_long_chunks:
                    self._begin_piece(long_prefill)
            if self._piece is None or in_lane[Lane.LONG] >= max_long_chunks:
                return
            request, end = self._piece
            self._prefill_chunk(request, Lane.LONG, end)
            if request.conversation.computed_tokens == end:
                self._piece = None

    @property
    def _has_prefill_work(self) -> bool:
        """Return whether a prefill is in flight, or could be before a request arrives or ends."""
        only_decodes = len(self._in_flight) == self._in_flight.in_lane[Lane.DECODE]
        return not only_decodes or self._queue.can_progress

    @property
    def _is_between_pieces(self) -> bool:
        """Return whether other work may be scheduled, as no long prefill is midway through a piece.

        A piece is the run of chunks that is sent in one go. Without overtaking, it must also have
        left the pipeline.
        """
        has_drained = not self._in_flight.in_lane[Lane.LONG]
        return self._piece is None and (self._policy.allows_overtaking or has_drained)

    def _grow_slots(self) -> bool:
        """Allocate KV cache for each stream's next token. Return False if that has to wait.

        When the pool is full the newest request is preempted, so the oldest always goes on.
        """
        for request in [each for each in self._decoding if not each.steps_in_flight]:
            tokens = len(request.tokens)
            slots = self.kv.slots
            while request.slot is not None and tokens > slots[request.slot].allocated_tokens:
                if self.kv.can_allocate(tokens, instead_of=request.slot):
                    self._in_flight.add_commands(self.kv.resize(request.slot, tokens))
                elif not self._preempt_newest():
                    return False
        return True

    def _preempt_newest(self) -> bool:
        """Swap the newest running request out. Return False if steps in flight must end first."""
        victim = next(each for each in reversed(self.requests.values()) if each.slot is not None)
        is_decoding = victim in self._decoding
        if self._in_flight.loops or victim.is_loading or (is_decoding and victim.steps_in_flight):
            self._in_flight.stop_loops()
            return False
        assert victim.slot is not None
        self._in_flight.add_commands(self.kv.preempt(victim.slot))
        victim.slot = None
        victim.conversation.prefill_end = len(victim.tokens)
        self._queue.unblock()
        if is_decoding:
            self._decoding.remove(victim)
            self._queue.add_first(victim)
        return True

    def _start_admitted(self, only: Request | None) -> Request | None:
        """Admit requests and prefill the short ones. Return the long one to go on with, if any.

        With `only`, every other request is held back. A prefill stops short of the prompt's last
        token, which a decode step runs. The shortest prompts get the most urgent lane (priority).
        """
        long_prefill = None
        for request, work in self._queue.admit(only):
            match work:
                case Work.DECODE:
                    self._start_decoding(request)
                case Work.SHORT_PREFILL:
                    is_tiny = request.prefill_tokens_left <= SHORT_LANE_TOKENS
                    lane = Lane.SHORT if is_tiny else Lane.MEDIUM
                    while request.prefill_tokens_left:
                        self._prefill_chunk(request, lane, max_end=len(request.tokens) - 1)
                case Work.LONG_PREFILL:
                    long_prefill = request
        return long_prefill

    def _begin_piece(self, request: Request) -> None:
        """Decide how much of the request's prompt to send before looking at other work again."""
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

    def _prefill_chunk(self, request: Request, lane: Lane, max_end: int) -> None:
        """Schedule the request's next chunk, which ends at position `max_end` at the latest.

        `lane` is the step's priority. The chunk's tokens count as computed from now on, and with
        its last chunk the request moves from the waiting queue to those that decode.
        """
        assert request.slot is not None
        conversation = request.conversation
        start = conversation.computed_tokens
        end = chunk_end(request.tokens, start, min(max_end, start + self._capacity.chunk))
        if self._capacity.state_tokens:
            # Recurrent state is saved only where a chunk ends, so end one where turns diverge.
            last = conversation.prefill_end - 1
            needed = *request.checkpoint_positions, conversation.boundary(last)
            useful = *conversation.branch_points, last
            end = min(position for position in (end, *needed, *useful) if position > start)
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
        self._queue.requests.remove(request)
        self._decoding.append(request)

    def _schedule_decode(self, may_loop: bool) -> None:
        """Queue decode steps for the requests that are ready, spread evenly over the batch groups.

        With `may_loop`, a step may be a multi-step decode, which the stages repeat by themselves.
        """
        groups = self._policy.batch_groups or self._capacity.stages
        in_lane = self._in_flight.in_lane
        size = min(math.ceil(len(self._decoding) / groups), MAX_ROWS)
        ready = [request for request in self._decoding if not request.steps_in_flight]
        # A loop keeps its group, so there must be one for every request.
        may_loop = may_loop and len(ready) <= size * (groups - in_lane[Lane.DECODE])
        while ready and in_lane[Lane.DECODE] < groups:
            batch = ready[:size]
            del ready[:size]
            self._decoding = [each for each in self._decoding if each not in batch] + batch
            # A worker keeps one graph for each sequence of slots.
            batch.sort(key=lambda request: request.slot or 0)
            loops = may_loop and _can_loop(batch)
            rows: list[Row] = []
            drafts_left = self._policy.max_drafts
            for request in batch:
                rows.append(self._decode_row(request, drafts_left, loops))
                drafts_left -= len(rows[-1].tokens) - 1
            self._in_flight.add_rows(Lane.DECODE, rows, batch)

    def _decode_row(self, request: Request, max_drafts: int, loops: bool) -> Row:
        """Return the batch row that runs the request's last token, and up to `max_drafts` drafts.

        With `loops`, it also carries what the stages need to go on decoding without the gateway.
        """
        assert request.slot is not None and request.masks is not None
        conversation = request.conversation
        position = conversation.computed_tokens
        free_tokens = self.kv.slots[request.slot].allocated_tokens - position
        drafts = request.runnable_drafts[: min(max_drafts, free_tokens - 1)]
        if request.masks.next_token:
            drafts = drafts[: len(request.masks.after_drafts)]
        conversation.computed_tokens += 1  # drafts count only once they are accepted
        return Row(
            slot=request.slot,
            position=position,
            tokens=[request.tokens[position], *drafts],
            sampling=request.sampling,
            request_id=request.id,
            snapshots=conversation.snapshots,
            output_start=len(request.prompt),
            mask=request.masks.next_token,
            draft_masks=request.masks.after_drafts[: len(drafts)],
            budget=min(request.loop_budget, free_tokens) if loops else 0,
            stop_tokens=request.stop_tokens if loops else frozenset(),
            grammar=request.stage_grammar if loops else "",
        )


def _can_loop(batch: Sequence[Request]) -> bool:
    """Return whether the stages can decode all of these requests without the gateway."""
    characters = sum(len(request.stage_grammar) for request in batch)
    return characters <= MAX_GRAMMAR_CHARACTERS and all(request.loop_budget for request in batch)
