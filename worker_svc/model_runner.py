"""Run steps on one stage's layers: commands, then the forward pass, then sampling."""

import dataclasses
import threading
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import structlog

from evener.pipeline.decode_loop import Drafts, RowSamples, may_continue, next_iteration
from evener.pipeline.ledger import Accepted, KvLedger
from evener.pipeline.step import (
    Command,
    Copy,
    Forget,
    Free,
    Lane,
    Load,
    Resize,
    Row,
    Save,
    Step,
    StepLimits,
)
from evener.pipeline.validation import check_step
from worker_svc.backends import kernel_errors
from worker_svc.backends.batch import Batch, logit_count
from worker_svc.backends.interface import Backend, Floats, Model, finish
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.policy import DraftPolicy
from worker_svc.drafting.proposer import Proposer
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.kv.store import KVStore
from worker_svc.kv.token_history import TokenHistory
from worker_svc.loop_masks import LoopMasks
from worker_svc.meter import Meter
from worker_svc.sampler import sample_row

_OVERFLOW = (
    "the values became NaN or infinite. The usual cause is a key or value that is too large for "
    "the KV cache's format: start the server with --kv f32. If it has that, check the model file."
)

log = structlog.get_logger()


class ModelRunner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        limits: StepLimits,
        meter: Meter,
        drafts: DraftPolicy,
        mtp: MtpDrafter | None = None,
        disk: DiskCache | None = None,
    ) -> None:
        """`drafts` decides how many draft tokens to run, and `mtp` runs the model's draft layer.

        `meter` collects the figures of step reports, and `disk` stores conversations' KV caches.
        """
        self.model = model
        self.backend = backend
        self.limits = dataclasses.replace(limits, embedding_width=model.config.hidden)
        self.meter = meter
        self.disk = disk
        self._mtp = mtp
        self._history = TokenHistory(limits.slots, limits.pool.capacity, limits.vocabulary)
        models = [(model, backend)]
        if mtp:
            models.append((mtp.model, mtp.backend))
        self._kv = KVStore(models, self._history, limits.slots)
        self._ledger = KvLedger(limits, self._kv.is_recurrent)
        self._proposer = Proposer(self._history, drafts, mtp)
        self._states: Floats | None = None  # the last decode step's, for the draft layer
        self._masks: LoopMasks | None = None  # once the gateway has sent the tokenizer
        self._loaded_tokens: dict[int, int] = {}  # by each slot's last load
        self.files = {x.file for each, _ in models for x in each.tensors.values()}

    def check(self, step: Step) -> None:
        """Raise InputError if the step cannot follow those that `run` has been given."""
        check_step(step, self._ledger)

    def check_files(self) -> None:
        """Raise if the model's files have changed, since the results may then be wrong."""
        for file in self.files:
            file.check_unchanged()

    def run(
        self, step: Step, x: Floats | None, all_logits: bool = False
    ) -> Generator[None, None, Floats | None]:
        """Note the step in the KV ledger, and return a generator that computes it and must be run.

        `x` is the previous stage's output. The generator returns this stage's, which on the last
        stage is logits: for every token with `all_logits`, and else only where rows sample. Except
        in a decode step it yields between layers, where steps of other conversations may run. A row
        that cannot be computed fails alone: see `as_carried_out`.
        """
        return self.compute(step, self._ledger.record(step), x, all_logits)

    def compute(
        self, step: Step, accepted: Accepted, x: Floats | None, all_logits: bool
    ) -> Generator[None, None, Floats | None]:
        """Run a step's KV commands and then its forward pass, on the compute thread.

        `accepted` gives, for each command and row, the earlier tokens over which recurrent state
        must first advance. `x` is the previous stage's output, and `all_logits` asks for logits at
        every token. Yield wherever another step may overtake. Return the residual stream, or on the
        last stage the logits, or None if there is nothing to return.
        """
        if step.tokenizer and self.model.is_last:
            self._masks = LoopMasks(step.tokenizer, self._history, self.limits.vocabulary)
        for command, tokens in zip(step.commands, accepted.commands, strict=True):
            yield from self._carry_out(command, tokens)
        if self.disk and step.uses_disk and not step.load:
            yield from self.disk.sweep()
        if not step.rows:
            return None
        for row, tokens in zip(step.rows, accepted.rows, strict=True):
            self._kv.begin(row, tokens)
            self._history.append(row)
            if row.failure:
                self._kv.mark_failed(row.slot, row.failure)
        batch = Batch(
            step,
            self.backend.extents,
            self._history.recent,
            all_logits,
            history=self._history.tokens,
        )
        x = None if x is None else x.reshape(self.model.residual_shape(step.tokens))
        if self._mtp and not batch.is_decode:
            layers = self._mtp.prefill_after(self.backend, step, batch, x)
        else:
            layers = self.backend.forward(batch, x)
        output = yield from self._guarded(step, layers)
        if output is not None:
            output = output.reshape(len(output), -1)
            if not self.model.is_last:
                self._check_finite(step, output, [len(row.tokens) for row in step.rows])
            elif self._mtp and batch.is_decode:
                self._states, output = self.model.unpack(output, step.tokens)
                self._check_finite(step, self._states, [len(row.tokens) for row in step.rows])
        if output is not None and self.model.is_last:
            self._check_logits(step, output, all_logits)
        for row in step.rows:
            self._kv.end(row)
        return output if output is not None and len(output) else None

    def as_carried_out(self, step: Step) -> Step:
        """Return a finished step as the next stage should get it, amended by what happened here.

        Rows that failed carry the reason. A load from the disk cache is cut to the tokens that this
        stage could read.
        """
        if load := step.load:
            tokens = self._loaded_tokens[load.slot]
            snapshots = tuple(at for at in load.snapshots if at <= tokens)
            load = Load(load.slot, load.name, tokens, snapshots)
            return dataclasses.replace(step, commands=(load,))
        if not any(self._kv.failure(row.slot) for row in step.rows):
            return step
        rows = (dataclasses.replace(x, failure=self._kv.failure(x.slot)) for x in step.rows)
        return dataclasses.replace(step, rows=tuple(rows))

    def run_whole(self, step: Step, x: Floats | None = None, all_logits: bool = False) -> Floats:
        """Run a step to its end, and return the stage's output, which may be an empty array.

        `x` is the previous stage's output, and `all_logits` asks for logits at every token.
        """
        output = finish(self.run(step, x, all_logits))
        return np.empty((0, 0), np.float32) if output is None else output

    def sample(self, step: Step, logits: Floats) -> list[RowSamples]:
        """Return each row's sampled tokens, of which a row with no `sampling` has none."""
        by_row: list[RowSamples] = []
        start = 0
        for row in step.rows:
            count = logit_count(row, step.lane)
            by_row.append([*sample_row(row, logits[start : start + count], self._history)])
            start += count
        return by_row

    def propose(self, step: Step, by_row: Sequence[RowSamples]) -> list[Drafts]:
        """Return the draft tokens for each row's next step, or an empty list if no row has any."""
        if not (self.limits.spec and step.lane is Lane.DECODE and all(by_row)):
            return []
        drafts = self._proposer.propose(step, by_row, self._states)
        return drafts if any(drafts) else []

    def next_iteration(
        self, step: Step, by_row: Sequence[RowSamples], drafts: Sequence[Drafts]
    ) -> Step | None:
        """Return the next iteration of a multi-step decode, or None if the gateway must go on.

        `by_row` holds each row's sampled tokens, and `drafts` the draft tokens to run after them. A
        row under a grammar gets new masks, and the loop ends if they cannot be made.
        """
        if not may_continue(step, by_row):
            return None
        following = next_iteration(step, by_row, drafts)
        if not any(row.mask for row in step.rows):
            return following
        rows = []
        for before, row in zip(step.rows, following.rows, strict=True):
            if not before.mask:
                rows.append(row)
            elif self._masks and (masked := self._masks.masked(before, row)):
                rows.append(masked)
            else:
                return None
        return dataclasses.replace(following, rows=tuple(rows))

    def _carry_out(self, command: Command, accepted: range | None) -> Iterator[None]:
        """Run one command on the KV cache, and yield wherever another step may overtake it.

        `accepted` is the tokens of the last row by which the recurrent state must move on before it
        is copied or saved.
        """
        match command:
            case Copy(source):
                self._kv.accept(source, accepted)
                yield from self._kv.copy(command)
            case Free(handle):
                self._kv.free(handle)
            case Resize():
                self._kv.resize(command)
            case Load(slot):
                self._loaded_tokens[slot] = yield from self._kv.load(command, self.disk)
            case Save(handle):
                self._kv.accept(handle, accepted)  # the ledger counts on it, even with no disk
                try:
                    yield from self._kv.save(command, self.disk) if self.disk else ()
                except OSError as error:
                    log.warning("a conversation cannot be stored on disk", reason=str(error))
            case Forget(name) if self.disk:
                self.disk.forget(name)

    def _guarded(
        self, step: Step, layers: Generator[None, None, Floats | None]
    ) -> Generator[None, None, Floats | None]:
        """Drive the forward pass `layers`, yielding where it does, and return its output.

        If values overflow, or a torch kernel that ggml calls back raises, the step's rows are only
        marked as failed. After an overflow the output is None. Any other error is raised.
        """
        while True:
            try:
                next(layers)
            except StopIteration as done:
                output: Floats | None = done.value
                return output
            except FloatingPointError:
                self._fail(step.rows, _OVERFLOW)
                return None
            finally:
                if error := kernel_errors.take(threading.get_ident()):
                    self._fail(
                        step.rows,
                        f"a prefill kernel raised {type(error).__name__}. The worker's log has "
                        "the details. If its host is short of memory, lower --chunk.",
                    )
            yield

    def _check_logits(self, step: Step, logits: Floats, all_logits: bool) -> None:
        """Fail each row whose logits are not finite or are all zero.

        `all_logits` says that every token has logits, and not only those that are sampled from.
        """
        # A quantised head rounds a state of NaN to zeros, and so gives logits that are all zero.
        for scores in logits:
            if not (scores[0] or scores.any()):
                scores[0] = np.nan
        self._check_finite(step, logits, [logit_count(x, step.lane, all_logits) for x in step.rows])

    def _check_finite(self, step: Step, values: Floats, counts: Sequence[int]) -> None:
        """Fail each of the step's rows whose values are not all finite, and zero those values.

        `counts` says how many consecutive entries of `values` belong to each row.
        """
        if np.isfinite(values).all():
            return
        for row, own in zip(step.rows, np.split(values, np.cumsum(counts)[:-1]), strict=True):
            if not np.isfinite(own).all():
                own.fill(0)
                self._fail([row], _OVERFLOW)

    def _fail(self, rows: Sequence[Row], reason: str) -> None:
        """Mark these rows' slots as failed and log why, unless they have failed already."""
        layers = self.model.layers
        failure = f"In layers {layers.start}-{layers.stop - 1}, {reason}"
        for row in rows:
            if not self._kv.failure(row.slot):
                self._kv.mark_failed(row.slot, failure)
                log.warning("a row failed", request_id=row.request_id, reason=failure)
