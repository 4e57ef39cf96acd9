"""Track the steps that have been sent into the pipeline, and have yet to leave it."""

import copy
import itertools
from collections.abc import Sequence
from typing import Literal

from evener.pipeline.step import Command, Lane, Row, Step
from gateway.scheduler.request import Request


class InFlight:
    """This table numbers the scheduler's steps, and holds each until the last stage reports it.

    A loop, or multi-step decode, stays in flight under one id through all of its iterations.
    """

    def __init__(self) -> None:
        self.steps: dict[int, tuple[Step, Sequence[Request]]] = {}  # by id
        self.in_lane = dict.fromkeys(Lane, 0)  # how many steps each lane has
        self.loops: set[int] = set()  # the ids of the steps that are multi-step decodes
        self._unsent: list[Step] = []
        self._ids = itertools.count(1)
        self._stop: Literal["none", "due", "sent"] = "none"  # of the step that stops those decodes
        self._has_sent_tokenizer = False

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def uses_disk(self) -> bool:
        return any(step.uses_disk for step, _ in self.steps.values())

    @property
    def steps_with_rows(self) -> int:
        """Return how many steps in flight run tokens, and not only commands on the KV cache."""
        return sum(bool(step.rows) for step, _ in self.steps.values())

    def add_rows(self, lane: Lane, rows: Sequence[Row], requests: Sequence[Request]) -> None:
        """Queue a step with one row of tokens for each of `requests`, at the priority `lane`.

        The first step that has a grammar also carries the tokenizer, for the last stage's masks.
        """
        tokenizer = b""
        if not self._has_sent_tokenizer and any(row.grammar for row in rows):
            tokenizer = max((request.packed_tokenizer for request in requests), key=len)
            self._has_sent_tokenizer = True
        self._add(Step(next(self._ids), lane, tuple(rows), tokenizer=tokenizer), requests)

    def add_commands(
        self, commands: Sequence[Command], *requests: Request, lane: Lane = Lane.SHORT
    ) -> None:
        """Queue a step of commands on the KV cache, if there are any, at the priority `lane`.

        It counts in the `steps_in_flight` of each of `requests`.
        """
        if commands:
            self._add(Step(next(self._ids), lane, commands=tuple(commands)), requests)

    def take_unsent(self) -> list[Step]:
        """Return the steps that were added since the last call, for the caller to send."""
        steps = self._unsent
        self._unsent = []
        return steps

    def remove(self, step: Step) -> None:
        _, requests = self.steps.pop(step.id)
        self.in_lane[step.lane] -= 1
        self.loops.discard(step.id)
        for request in requests:
            request.steps_in_flight -= 1

    def disown(self, request: Request) -> None:
        """Give a cancelled request's steps to a copy of it, so that it can start again at once."""
        former = copy.copy(request)
        for step, requests in list(self.steps.values()):
            self.steps[step.id] = step, [former if each is request else each for each in requests]

    def stop_loops(self) -> None:
        """Ask that every multi-step decode in flight stop. `awaits_loops` queues that step."""
        if self._stop == "none":
            self._stop = "due"

    def awaits_loops(self) -> bool:
        """Return whether any multi-step decode is still running after `stop_loops`.

        The first such call also queues the step that tells the stages to stop them.
        """
        if not self.loops:
            self._stop = "none"
        elif self._stop == "due":
            self._stop = "sent"
            self._add(Step(next(self._ids), Lane.DECODE, stops_loops=True), ())
        return self._stop == "sent"

    def _add(self, step: Step, requests: Sequence[Request]) -> None:
        """Record a step as in flight for `requests`, and queue it to be sent."""
        self.steps[step.id] = step, requests
        self._unsent.append(step)
        self.in_lane[step.lane] += 1
        if step.loops:
            self.loops.add(step.id)
        for request in requests:
            request.steps_in_flight += 1
