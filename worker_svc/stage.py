"""A stage: a slice of the model and the state of every conversation in it. No I/O."""

from collections.abc import Generator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from evener.pipeline.step import Free, Lane, Sampled, Step, StepLimits
from evener.pipeline.validation import StepValidator
from worker_svc.devices.host import HostDevice
from worker_svc.experts.offload import Offload
from worker_svc.kernels.interface import Batch, Span
from worker_svc.meter import Meter
from worker_svc.models import ModelSlice
from worker_svc.sampling import sample_row
from worker_svc.transcripts import Transcripts


class Stage:
    def __init__(
        self,
        model: ModelSlice,
        meter: Meter | None = None,  # of the model's device, if that is not the host
        experts: Offload | None = None,
        chunk: int | None = None,  # the whole context, if not given
    ) -> None:
        self.model, self.experts = model, experts
        self.meter = meter or Meter(HostDevice())
        self._device, self._places = self.meter.device, model.places
        slots, context, spec = model.places.slots, model.places.context, model.places.spec
        vocabulary = model.config.vocabulary
        self.limits = StepLimits(
            slots, context, chunk or context, vocabulary, spec, model.input_width
        )
        self._admission = StepValidator(self.limits, model.places.is_recurrent)
        if model.is_last:
            self._transcripts = model.places.keep(Transcripts(slots, context, vocabulary))

    def check(self, step: Step) -> None:
        """Refuse a step that cannot run after those checked so far. Else it must then be run."""
        self._admission.enter(step)

    def run(self, step: Step, x: Tensor | None) -> Generator[None, None, Tensor | None]:
        """Run `step` on the previous stage's output `x`, and return this stage's.

        Both are on the host, except that the last stage leaves its output on the device.
        But for a decode step, it yields between layers, where steps on other places may run.
        """
        for command in step.commands:
            if isinstance(command, Free):
                self._places.free(command.place)
            else:
                yield from self._places.copy(command)
        if not step.rows:
            return None
        for row in step.rows:
            self._places.begin(row)
            if self.model.is_last:
                self._transcripts.write(row)
        has_drafts = bool(step.drafts)
        with self.experts.step(step.tokens) if self.experts else nullcontext():
            with self.meter.timing("handoff_ms"):
                table = self._device.upload(_token_table(step, has_drafts))
                x = x if x is None else self._device.upload(x)
            if x is None:
                x = self.model.embed(table[0])
            if step.lane is Lane.DECODE:
                # With a span for each token, the work depends only on their number.
                spans = [Span(r.slot, at, 1) for r in step.rows for at in range(r.position, r.end)]
                key = self, len(x), has_drafts, self.experts and self.experts.is_whole
                x = self._device.replay(key, partial(self._decode, spans), x, table)
            else:
                spans = [Span(row.slot, row.position, len(row.tokens)) for row in step.rows]
                for number, layer in enumerate(self.model.layers):
                    if number:
                        yield
                    x = layer(x, Batch(spans, *table))
        for row in step.rows:
            self._places.end(row, is_noted=has_drafts)
        return x if self.model.is_last else self._download(x)

    def sample(self, step: Step, x: Tensor) -> tuple[Sampled, ...]:
        """On the last stage: the draws of each row that asks for them."""
        parts = zip(step.rows, x.split_with_sizes([len(r.tokens) for r in step.rows]), strict=True)
        last = 0 if step.lane is Lane.DECODE else -1
        wanted = [(row, part[last:]) for row, part in parts if row.sampling]
        if not wanted:
            return ()
        sizes = [len(part) for _, part in wanted]
        x = x if sum(sizes) == len(x) else torch.cat([part for _, part in wanted])
        logits = self._download(self.model.logits(x)).split_with_sizes(sizes)
        return tuple(
            sampled
            for (row, _), scores in zip(wanted, logits, strict=True)
            for sampled in sample_row(row, scores.numpy(), self._transcripts)
        )

    def _decode(self, spans: list[Span], x: Tensor, table: Tensor) -> Tensor:
        return self.model.decode(x, Batch(spans, *table))

    def _download(self, x: Tensor) -> Tensor:
        with self.meter.timing("handoff_ms"):
            return self._device.download(x)[0]


def _token_table(step: Step, has_drafts: bool) -> Tensor:
    """Each token's id, slot and position, and with drafts its depth, as a row each."""
    table, start = np.empty((4, step.tokens), np.int32), 0
    for row in step.rows:
        depths = np.arange(len(row.tokens))
        columns = table[:, start : start + len(depths)]
        columns[0], columns[1] = row.tokens, row.slot
        columns[2], columns[3] = row.position + depths, depths
        start += len(depths)
    return torch.from_numpy(table if has_drafts else table[:3])
