"""Runs steps on one stage's layers: commands, then the forward pass, then sampling."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import structlog

from evener.checkpoint.open_files import OpenFiles
from evener.pipeline.decode_loop import Drafts, Draws
from evener.pipeline.step import (
    Command,
    Copy,
    Forget,
    Free,
    Lane,
    Load,
    Resize,
    Save,
    Step,
    StepLimits,
)
from evener.pipeline.validation import StepValidator
from worker_svc.backends.batch import Batch, logit_count
from worker_svc.backends.interface import Backend, Floats, Model, finish
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.proposer import DraftPolicy, Proposer
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.kv.store import KVStore
from worker_svc.kv.token_history import TokenHistory
from worker_svc.meter import Meter
from worker_svc.sampler import sample_row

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
        self.model, self.backend, self.limits, self.meter = model, backend, limits, meter
        self._mtp, self.disk = mtp, disk
        self._history = TokenHistory(limits.slots, limits.pool.capacity, limits.vocabulary)
        models = [(model, backend), *([(mtp.model, mtp.backend)] if mtp else [])]
        self._kv = KVStore(models, self._history, limits.slots)
        self._validator = StepValidator(limits, self._kv.is_recurrent)
        self._proposer = Proposer(self._history, drafts, mtp)
        self._states: Floats | None = None  # the last decode step's, for the draft layer
        self._loaded_tokens: dict[int, int] = {}  # by each slot's last load
        self._files = OpenFiles(x.path for each, _ in models for x in each.tensors.values())
        self.non_finite_steps = 0

    def check(self, step: Step) -> None:
        """Refuse a step that cannot run after those checked so far. Else it must then be run."""
        self._validator.enter(step)

    def check_files(self) -> None:
        """Raises if the weights have changed, and with them whatever was computed since."""
        self._files.check()

    def run(
        self, step: Step, x: Floats | None, all_logits: bool = False
    ) -> Generator[None, None, Floats | None]:
        """From the previous stage's output to this one's, which on the last stage is logits.

        But for a decode step, it yields between layers, where steps on other places may run.
        """
        for command in step.commands:
            yield from self._carry_out(command)
        if self.disk and step.uses_disk and not step.load:
            yield from self.disk.sweep()
        if not step.rows:
            return None
        for row in step.rows:
            self._kv.begin(row)
            self._history.append(row)
        batch = Batch(step, self.backend.extents, self._history.recent, all_logits)
        x = None if x is None else x.reshape(self.model.residual_shape(step.tokens))
        output = yield from self.backend.forward(batch, x)
        if output is not None:
            output = self._finite(step, output.reshape(len(output), -1))
        if self._mtp and output is not None:
            states, output = self.model.unpack(output, step.tokens)
            if batch.is_decode:
                self._states = states
            else:
                yield from self._mtp.prefill(step, states)
        for row, span in zip(step.rows, batch.spans, strict=True):
            self._kv.end(row, span.has_drafts)
        return output if output is not None and len(output) else None

    def as_carried_out(self, step: Step) -> Step:
        """After `run`: the step to pass on, in which a load asks for only what could be read."""
        if not (load := step.load):
            return step
        tokens = self._loaded_tokens[load.slot]
        snapshots = tuple(at for at in load.snapshots if at <= tokens)
        return dataclasses.replace(step, commands=(Load(load.slot, load.name, tokens, snapshots),))

    def run_whole(self, step: Step, x: Floats | None = None, all_logits: bool = False) -> Floats:
        """`run` with no overtaking. A step that has no output gives no rows."""
        output = finish(self.run(step, x, all_logits))
        return np.empty((0, 0), np.float32) if output is None else output

    def sample(self, step: Step, logits: Floats) -> list[Draws]:
        """On the last stage: each row's draws, which are none unless it asks for them."""
        draws, start = list[Draws](), 0
        for row in step.rows:
            count = logit_count(row, step.lane)
            draws.append([*sample_row(row, logits[start : start + count], self._history)])
            start += count
        return draws

    def propose(self, step: Step, draws: Sequence[Draws]) -> list[Drafts]:
        """After `sample`: the drafts of each row's next step, or no list if there are none."""
        if not (self.limits.spec and step.lane is Lane.DECODE and all(draws)):
            return []
        drafts = self._proposer.propose(step, draws, self._states)
        return drafts if any(drafts) else []

    def _carry_out(self, command: Command) -> Iterator[None]:
        match command:
            case Copy():
                yield from self._kv.copy(command)
            case Free(place):
                self._kv.free(place)
            case Resize():
                self._kv.resize(command)
            case Load(slot):
                self._loaded_tokens[slot] = yield from self._kv.load(command, self.disk)
            case Save() if self.disk:
                try:
                    yield from self._kv.save(command, self.disk)
                except OSError as error:
                    log.warning("a conversation cannot be stored on disk", reason=str(error))
            case Forget(name) if self.disk:
                self.disk.forget(name)

    def _finite(self, step: Step, output: Floats) -> Floats:
        """The next stage refuses NaN and infinity, which would end every request's pipeline."""
        if (is_finite := np.isfinite(output)).all():
            return output
        for row in step.rows:
            self._kv.mark_spoilt(row.slot)
        self.non_finite_steps += 1
        if self.non_finite_steps.bit_count() == 1:  # a spoilt reply has them at every token
            log.warning(
                "activations are NaN or infinite, so a reply is wrong; check the model file",
                layers=f"{self.model.layers.start}-{self.model.layers.stop - 1}",
                values=int(output.size - is_finite.sum()),
                steps_so_far=self.non_finite_steps,
                request_ids=[row.request_id for row in step.rows],
            )
        return np.nan_to_num(output, copy=False)
