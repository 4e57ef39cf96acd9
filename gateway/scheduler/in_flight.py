"""The steps that have been sent into the pipeline, and have yet to leave it."""

import copy
import itertools
from collections.abc import Sequence
from typing import Literal

from evener.pipeline.step import Command, Lane, Row, Step
from gateway.scheduler.request import Request


class InFlight:
    """A loop stays in flight from pass to pass. Once one is recalled, all must come back."""

    def __init__(self) -> None:
        self.steps: dict[int, tuple[Step, Sequence[Request]]] = {}  # by id
        self.in_lane = dict.fromkeys(Lane, 0)
        self.loops: set[int] = set()  # by id
        self._unsent: list[Step] = []
        self._ids = itertools.count(1)
        self._recall: Literal["none", "due", "sent"] = "none"
        self._has_sent_tokenizer = False

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def uses_disk(self) -> bool:
        return any(step.uses_disk for step, _ in self.steps.values())

    def add_rows(self, lane: Lane, rows: Sequence[Row], requests: Sequence[Request]) -> None:
        """Add a step. The pipeline's first that has a grammar takes the tokenizer along."""
        tokenizer = b""
        if not self._has_sent_tokenizer and any(row.grammar for row in rows):
            tokenizer = max((request.packed_tokenizer for request in requests), key=len)
            self._has_sent_tokenizer = True
        self._add(Step(next(self._ids), lane, tuple(rows), tokenizer=tokenizer), requests)

    def add_commands(
        self, commands: Sequence[Command], *requests: Request, lane: Lane = Lane.SHORT
    ) -> None:
        if commands:
            self._add(Step(next(self._ids), lane, commands=tuple(commands)), requests)

    def take_unsent(self) -> list[Step]:
        steps, self._unsent = self._unsent, []
        return steps

    def remove(self, step: Step) -> None:
        _, requests = self.steps.pop(step.id)
        self.in_lane[step.lane] -= 1
        self.loops.discard(step.id)
        for request in requests:
            request.steps_in_flight -= 1

    def disown(self, request: Request) -> None:
        """Let its steps finish as those of a cancelled request, so that it can start again."""
        former = copy.copy(request)
        for step, requests in list(self.steps.values()):
            self.steps[step.id] = step, [former if each is request else each for each in requests]

    def recall_loops(self) -> None:
        if self._recall == "none":
            self._recall = "due"

    def awaits_loops(self) -> bool:
        """Whether recalled loops are still out. The first call sends the recall."""
        if not self.loops:
            self._recall = "none"
        elif self._recall == "due":
            self._recall = "sent"
            self._add(Step(next(self._ids), Lane.DECODE, recalls=True), ())
        return self._recall == "sent"

    def _add(self, step: Step, requests: Sequence[Request]) -> None:
        self.steps[step.id] = step, requests
        self._unsent.append(step)
        self.in_lane[step.lane] += 1
        if step.loops:
            self.loops.add(step.id)
        for request in requests:
            request.steps_in_flight += 1
