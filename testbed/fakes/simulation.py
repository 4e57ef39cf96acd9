"""Run the real scheduler and overtaking rules on simulated stages, under a simulated clock.

A stage's "layers" are a running hash of everything in a slot, so any mistake in positions, order,
copies or frees changes the tokens that come out. Each stage refuses what a worker would.
"""

import heapq
import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from evener.pipeline.decode_loop import Drafts, RowSamples, may_continue, next_iteration
from evener.pipeline.ledger import KvLedger
from evener.pipeline.step import (
    Copy,
    Forget,
    Free,
    Lane,
    Load,
    Resize,
    Row,
    Sampled,
    Sampling,
    Save,
    Step,
    StepLimits,
    StepReport,
    Stored,
)
from evener.pipeline.step_queue import StepQueue, TimeShare
from evener.pipeline.validation import check_step
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Policy, Scheduler

VOCABULARY = 1000

LayerSeconds = Callable[[int, Step], float]  # of one layer of a step, on the stage of that index


def _extend(hashes: list[int], inputs: Iterable[int]) -> list[int]:
    """Append a running hash to `hashes` for each input, and return the new ones.

    This stands in for a stage's layers: each output depends on everything before it in the slot.
    """
    start, value = len(hashes), hashes[-1] if hashes else 1
    for each in inputs:
        value = (value * 48271 + each + 1) % (2**31 - 1)  # the constants of MINSTD
        hashes.append(value)
    return hashes[start:]


def _draw(value: int, token: int) -> int:
    """Return the token that the fake model samples after `token`, from its last hash `value`.

    Four times in five it is the next of the cycle 0, 1, 2, so that some drafts are right and some
    are not.
    """
    return (token + 1) % 3 if value % 5 else value % VOCABULARY


def alone(prompt: Sequence[int], count: int, stages: int) -> list[int]:
    """Return the `count` tokens that must follow `prompt` on this many simulated stages.

    They are worked out with no scheduler, as the oracle for what the scheduler delivers.
    """
    caches: list[list[int]] = [[] for _ in range(stages)]
    tokens, values = list(prompt), list(prompt)
    for _ in range(count):
        for cache in caches:
            values = _extend(cache, values)
        values = [_draw(values[-1], tokens[-1])]
        tokens += values
    return tokens[len(prompt) :]


@dataclass
class Reply:
    prompt: Sequence[int]
    sent_s: float
    on_token: Callable[["Reply"], object]
    tokens: list[int] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    prefilled_tokens: int = 0
    finished: bool = False
    failed: bool = False

    @property
    def first_token_s(self) -> float:
        return self.times_s[0] - self.sent_s


@dataclass
class _Work:
    step: Step
    inputs: list[Sequence[int]]  # one for each row
    layers_left: int


@dataclass
class _Kv:
    hashes: list[int] = field(default_factory=list)
    snapshots: frozenset[int] = frozenset()
    tokens: list[int] = field(default_factory=list)
    failure: str = ""
    salt: str = ""  # this and the next are set only on disk
    message_ends: tuple[int, ...] = ()

    def prefix(self, count: int) -> "_Kv":
        """Return a copy of the first `count` tokens' state, with the snapshots up to there."""
        kept = frozenset(at for at in self.snapshots if at <= count)
        return _Kv(self.hashes[:count], kept, self.tokens[:count], self.failure)


class _SimulatedStage:
    def __init__(self, capacity: Capacity, policy: Policy) -> None:
        slots = capacity.slots
        self.queue, self.share = StepQueue[_Work](slots), TimeShare(policy.stage_overtake_share)
        self.held = {slot: _Kv() for slot in range(slots)}
        self.limits = StepLimits(
            slots, 2**24, capacity.chunk, VOCABULARY, policy.max_drafts, pool=capacity.pool
        )
        self.rooms = capacity.pool.first_rooms(slots)
        self.ledger = KvLedger(self.limits, is_recurrent=bool(capacity.state_tokens))
        self.busy = False


class Simulation:
    def __init__(
        self, capacity: Capacity, policy: Policy, layer_seconds: LayerSeconds, layers: int = 12
    ) -> None:
        """Set the real scheduler before simulated stages, each of which has `layers` layers.

        `layer_seconds(stage_index, step)` returns the time that one layer takes for a step.
        """
        self.now_s = 0.0
        self.scheduler = Scheduler(capacity, policy)
        self.replies: dict[str, Reply] = {}
        self._capacity, self._layer_seconds, self._layers = capacity, layer_seconds, layers
        self._stages = [_SimulatedStage(capacity, policy) for _ in range(capacity.stages)]
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._policy, self._stop_id, self._is_moving = policy, 0, False
        self.disks: list[dict[str, _Kv]] = [{} for _ in self._stages]  # each stage's files
        self.report_delay_s = 0.0  # in which a loop runs on, unknown to the scheduler
        self.steps: list[Step] = []  # all that the scheduler has sent
        self.fails: Callable[[Row], bool] = lambda row: False  # asked once on each stage

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        """Schedule `action` for this many simulated seconds from now."""
        heapq.heappush(self._events, (self.now_s + seconds, next(self._order), action))

    def run(self, until: Callable[[], object] = lambda: False) -> None:
        """Run the events in order of time, until none is left or `until()` is true."""
        while self._events and not until():
            self.now_s, _, action = heapq.heappop(self._events)
            action()

    def submit(
        self,
        name: str,
        prompt: Sequence[int],
        max_tokens: int,
        on_token: Callable[[Reply], object] = lambda reply: None,
        **others: Any,  # of the request's fields
    ) -> Reply:
        """Submit a request under the id `name`, and return its reply, which `run` fills in.

        `on_token` is called with the reply after each of its tokens.
        """
        self.scheduler.submit(Request(name, prompt, max_tokens, Sampling(), **others))
        self.replies[name] = Reply(prompt, self.now_s, on_token)
        self._schedule_and_send()
        return self.replies[name]

    def cancel(self, name: str) -> None:
        self.scheduler.cancel(name)
        self._schedule_and_send()

    def move(self) -> None:
        """Start to replace the stages by as many new ones, as a change of split does.

        The scheduler first saves its conversations to the simulated disks.
        """
        self._is_moving = True
        self.scheduler.hand_over()
        self._schedule_and_send()

    def _start_next_pipeline(self) -> None:
        """Replace the stages by empty ones, and requeue the requests with what the disks hold."""
        self._stages = [_SimulatedStage(self._capacity, self._policy) for _ in self._stages]
        self._stop_id, self._is_moving = 0, False
        stored = [
            Stored(
                name,
                array("I", kv.tokens).tobytes(),
                tuple(sorted(kv.snapshots)),
                kv.salt,
                kv.message_ends,
            )
            for name, kv in self.disks[0].items()
        ]
        self.scheduler.requeue_all(self._capacity, stored)
        self._schedule_and_send()

    def _schedule_and_send(self) -> None:
        """Send the scheduler's next steps to the first stage, and finish a `move` that is ready."""
        for step in self.scheduler.schedule():
            self.steps.append(step)
            for row in step.rows:
                self.replies[row.request_id].prefilled_tokens += (
                    0 if row.sampling else len(row.tokens)
                )
            self._arrive(0, step, [row.tokens for row in step.rows])
        if self._is_moving and not self.scheduler.has_disk_work:
            self._start_next_pipeline()

    def _arrive(self, index: int, step: Step, inputs: list[Sequence[int]]) -> None:
        """Check a step as a worker would, and queue it on the stage at `index`.

        `inputs` has each row's tokens on the first stage, and the previous stage's hashes on
        others.
        """
        stage = self._stages[index]
        assert len(stage.queue) < stage.limits.steps
        assert step.tokens <= stage.limits.tokens(step.lane)
        check_step(step, stage.ledger)
        stage.ledger.record(step)
        stage.queue.add(step, _Work(step, inputs, self._layers))
        self._start_turn(index)

    def _start_turn(self, index: int) -> None:
        """If the stage at `index` is idle, start it on the queued step whose turn it is.

        A turn is a whole decode step, or one layer of any other step.
        """
        stage = self._stages[index]
        if stage.busy or not (heads := stage.queue.heads()):
            return
        lane = stage.share.pick(list(heads))
        work, stage.busy = heads[lane], True
        layers = work.layers_left if lane is Lane.DECODE else 1
        seconds = layers * self._layer_seconds(index, work.step)
        work.layers_left -= layers
        stage.share.charge(lane, seconds, list(heads))
        self.after(seconds, partial(self._end_turn, index, work))

    def _end_turn(self, index: int, work: _Work) -> None:
        """End a turn on the stage at `index`, pass on a finished step, and start the next turn."""
        stage = self._stages[index]
        stage.busy = False
        if not work.layers_left:
            stage.queue.remove(work.step)
            outputs = self._compute(stage, self.disks[index], work)
            if index + 1 < len(self._stages):
                self._arrive(index + 1, work.step, outputs)
            else:
                self._leave(work.step, outputs)
        self._start_turn(index)

    def _compute(
        self, stage: _SimulatedStage, disk: dict[str, _Kv], work: _Work
    ) -> list[Sequence[int]]:
        """Apply a step's commands and rows to a stage's KV, and return each row's output hashes.

        `disk` has the stage's saved conversations by name. `work.step` is replaced by the step as
        it was carried out, with any rows that failed and any load that found no file.
        """
        capacity, held = self._capacity, stage.held
        for command in work.step.commands:
            match command:
                case Free(handle):
                    del held[handle]
                case Copy(source, target, tokens):
                    assert target >= capacity.slots or tokens <= stage.rooms[target]
                    held[target] = held[source].prefix(tokens)
                case Resize(slot, tokens):
                    stage.rooms[slot], held[slot] = tokens, held[slot].prefix(tokens)
                    assert sum(stage.rooms) <= capacity.pool.tokens
                case Save(handle, name, tokens, snapshots, salt, ends) if not held[handle].failure:
                    saved = held[handle].prefix(tokens)
                    disk[name] = replace(
                        saved, snapshots=frozenset(snapshots), salt=salt, message_ends=ends
                    )
                case Load(slot, name, tokens) if name in disk:
                    held[slot] = disk[name].prefix(tokens)
                case Load(slot, name):
                    held[slot] = _Kv()
                    work.step = replace(work.step, commands=(Load(slot, name, 0),))
                case Forget(name):
                    disk.pop(name, None)
            swapped = [kv for at, kv in held.items() if at >= capacity.slots]
            states = sum(len(kv.snapshots | {len(kv.hashes)}) for kv in swapped)
            tokens = sum(len(kv.hashes) for kv in swapped) + states * capacity.state_tokens
            assert tokens <= capacity.swap_budget_tokens
        outputs: list[Sequence[int]] = []
        rows = []
        for row, inputs in zip(work.step.rows, work.inputs, strict=True):
            kv = held[row.slot]
            assert len(kv.hashes) >= row.position and row.end <= stage.rooms[row.slot]
            del kv.hashes[row.position :]
            kv.tokens[row.position :] = row.tokens
            earlier = kv.failure if row.position else ""
            kv.failure = earlier or row.failure or ("It failed." if self.fails(row) else "")
            outputs.append(_extend(kv.hashes, [0] * len(inputs) if kv.failure else inputs))
            kv.snapshots = frozenset(row.snapshots)
            assert len(kv.snapshots) <= capacity.max_snapshots
            rows.append(replace(row, failure=kv.failure))
        work.step = replace(work.step, rows=tuple(rows))
        return outputs

    def _leave(self, step: Step, outputs: list[Sequence[int]]) -> None:
        """Finish a step as the last stage does: sample from its `outputs`, draft, and report.

        A row's samples stop at its first wrong draft. In multi-step decode, the next iteration goes
        straight to the first stage.
        """
        by_row: list[RowSamples] = []
        for row, values in zip(step.rows, outputs, strict=True):
            samples = []
            for index, token in enumerate(map(_draw, values, row.tokens) if row.sampling else ()):
                samples.append(Sampled(token))
                if token not in row.tokens[index + 1 : index + 2]:
                    break
            by_row.append(samples)
        drafts = self._propose(by_row) if step.lane is Lane.DECODE else ()
        self._stop_id = step.id if step.stops_loops else self._stop_id
        if continues := step.id > self._stop_id and may_continue(step, by_row):
            again = next_iteration(step, by_row, drafts)
            self._arrive(0, again, [row.tokens for row in again.rows])
        sampled = tuple(itertools.chain(*by_row))
        report = StepReport(
            step.id, step.lane, step.tokens, 0, 0, 0, sampled, continues=continues, drafts=drafts
        )
        loaded_tokens = step.load.tokens if step.load else 0
        report = replace(report, loaded_tokens=loaded_tokens, failures=step.failures)
        self.after(self.report_delay_s, partial(self._update, report))

    def _propose(self, by_row: list[RowSamples]) -> tuple[Drafts, ...]:
        """Return each row's draft tokens, which continue the cycle 0, 1, 2 from its last sample.

        The fake model mostly follows that cycle. The rows share the policy's `max_drafts` equally.
        """
        each = range(1, self._policy.max_drafts // max(1, len(by_row)) + 1)
        return tuple(tuple((samples[-1].token + ahead) % 3 for ahead in each) for samples in by_row)

    def _update(self, report: StepReport) -> None:
        """Give the scheduler a step's report, add its tokens to the replies, and schedule more."""
        for output in self.scheduler.update(report):
            reply = self.replies[output.request_id]
            reply.failed = output.finish == "error"
            reply.tokens += [] if reply.failed else [output.token]
            reply.times_s.append(self.now_s)
            reply.cached_tokens, reply.finished = output.cached_tokens, bool(output.finish)
            self.after(0, partial(reply.on_token, reply))
        self._schedule_and_send()
