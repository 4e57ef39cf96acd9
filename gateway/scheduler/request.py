"""Requests, and the line in which their prompts wait to be read."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from evener.pipeline.step import Sampling
from gateway.scheduler.drafts import Drafter, Guess
from gateway.scheduler.kv_manager import Conversation

MUCH_SHORTER = 4  # times


class Constraint(Protocol):
    def mask(self, output: Sequence[int]) -> bytes:
        """The tokens that may follow `output`: one bit each, lowest first. Empty allows all."""


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    last_message_end: int = 0  # where the next turn is likely to diverge from this prompt
    constraint: Constraint | None = None
    replayed: int = 0  # tokens at the prompt's end that are this request's own earlier output


class Job:
    """An open request and its progress."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.conversation = Conversation(array("I", request.prompt), len(request.prompt))
        self.drafter = Drafter(self.conversation.tokens)
        self.slot: int | None = None
        self.steps_in_flight = 0
        self.cached_tokens = 0  # a forecast, until the job is first seated
        self.started = False
        self.patience = len(request.prompt)  # tokens that may yet be read ahead of this prompt

    @property
    def unread(self) -> int:
        """Prompt tokens still to read. The last one is not read but decoded.

        So the first token comes from the same kernels whether or not the prompt was cached, and a
        repeated request with a seed repeats its reply.
        """
        done = self.conversation.held if self.started else self.cached_tokens
        return max(0, self.conversation.prompt_tokens - 1 - done)

    @property
    def output_start(self) -> int:
        return self.conversation.prompt_tokens - self.request.replayed

    @property
    def tokens_left(self) -> int:
        conversation = self.conversation
        return self.request.max_tokens - (len(conversation.tokens) - conversation.prompt_tokens)

    def mask(self) -> bytes:
        """For the next token. Where the constraint allows none, the reply can only end."""
        if self.request.constraint is None:
            return b""
        mask = self.request.constraint.mask(self.conversation.tokens[self.output_start :])
        if mask and mask == bytes(len(mask)):
            bits = sum(1 << token for token in self.request.stop_tokens)
            return bits.to_bytes(-(-bits.bit_length() // 8), "little")
        return mask

    def guesses(self, most: int) -> list[Guess]:
        """The tokens that might be drafted. The reply's last token is never run, so it is not."""
        if self.request.constraint:  # a mask for each draft would have to be taken back with it
            return []
        guesses = self.drafter.guesses(min(most, self.tokens_left - 1))
        return list(takewhile(lambda guess: guess.token not in self.request.stop_tokens, guesses))


def give_way(line: list[Job], least_cost: int) -> None:
    """Move each job ahead of the much longer ones just before it, while they have patience.

    A job's patience is its prompt's length and each pass costs at least `least_cost` of it, so no
    stream of short requests can hold it back for good.
    """
    for index, job in enumerate(line):
        cost = max(job.unread, least_cost)
        while index and _lets_pass(line[index - 1], job, cost):
            line[index - 1].patience -= cost
            line[index - 1 : index + 1] = job, line[index - 1]
            index -= 1


def _lets_pass(ahead: Job, job: Job, cost: int) -> bool:
    return ahead.unread > MUCH_SHORTER * job.unread and ahead.patience >= cost
