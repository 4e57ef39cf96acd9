"""A request: what was asked for, and how far it has got. It outlives pipelines."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, Protocol

from evener.pipeline.step import Logprobs, Sampled, Sampling
from gateway.scheduler.drafts import Drafter, Guess
from gateway.scheduler.kv_manager import Conversation

FinishReason = Literal["stop", "length", "error"]


class Constraint(Protocol):
    def mask(self, output: Sequence[int]) -> bytes:
        """The tokens that may follow `output`: one bit each, lowest first. Empty allows all."""


@dataclass(frozen=True)
class Output:
    """One sampled token of a request."""

    request_id: str
    token: int
    finish: FinishReason | None
    cached_tokens: int
    logprobs: Logprobs | None = None


@dataclass(eq=False)
class Request:
    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    last_message_end: int = 0  # where the next turn is likely to diverge from this prompt
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        self.tokens = array("I", self.prompt)  # the prompt, then the output so far
        self.error: Exception | None = None  # an unexpected one, which ends this request alone
        self.crashes = 0  # pipelines lost in a row while they ran this request
        self.output_at_last_crash = 0  # tokens
        self._cached_at_first_token = 0
        self.restart()

    def restart(self) -> None:
        """Forget what a pipeline computed. The output so far is prefilled with the prompt."""
        self.conversation = Conversation(self.tokens, prefill_end=len(self.tokens))
        self.slot: int | None = None
        self.started = False  # whether it has had a slot on this pipeline
        self.cached_tokens = 0  # a forecast, until it has started
        self.steps_in_flight = 0
        self.bypass_budget = len(self.tokens)  # tokens that others may yet prefill ahead of it
        self._drafter = Drafter(self.tokens)

    @property
    def prefill_tokens_left(self) -> int:
        """Without the prompt's last token, which runs as a decode step.

        So the first token comes from the same kernels whether or not the prompt was cached, and a
        repeated request with a seed repeats its reply.
        """
        done = self.conversation.computed_tokens if self.started else self.cached_tokens
        return max(0, self.conversation.prefill_end - 1 - done)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def mask(self) -> bytes:
        """For the next token. Where the constraint allows none, the reply can only end."""
        if self.constraint is None:
            return b""
        try:
            mask = self.constraint.mask(self.tokens[len(self.prompt) :])
        except Exception as error:  # the step that is being built holds other requests too
            self.error = error
            return b""
        if mask and mask == bytes(len(mask)):
            bits = sum(1 << token for token in self.stop_tokens)
            return bits.to_bytes((bits.bit_length() + 7) // 8, "little")
        return mask

    def guesses(self, most: int) -> list[Guess]:
        """The tokens that might be drafted. The reply's last token is never run, so it is not."""
        if self.constraint or not most:  # a grammar cannot take a rejected draft back
            return []
        guesses = self._drafter.guesses(min(most, self.max_tokens - self.output_tokens - 1))
        return list(takewhile(lambda guess: guess.token not in self.stop_tokens, guesses))

    def append(self, sampled: Sampled) -> Output:
        if not self.output_tokens:  # usage must not change with a replay
            self._cached_at_first_token = self.cached_tokens
        self.conversation.computed_tokens = len(self.tokens)
        self.tokens.append(sampled.token)
        finish: FinishReason | None = None
        if self.error:
            finish = "error"
        elif sampled.token in self.stop_tokens:
            finish = "stop"
        elif self.output_tokens >= self.max_tokens:
            finish = "length"
        return Output(self.id, sampled.token, finish, self._cached_at_first_token, sampled.logprobs)
