"""A request: what was asked for, and how far it has got. It outlives pipelines."""

import hashlib
import secrets
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from evener.pipeline.constraint import allows_nothing
from evener.pipeline.decode_loop import Drafts, runnable
from evener.pipeline.images import PromptImage
from evener.pipeline.step import MAX_STOP_TOKENS, Logprobs, Sampled, Sampling
from gateway.scheduler.conversation import Conversation
from gateway.scheduler.images import PromptImages

FinishReason = Literal["stop", "length", "error"]


class Constraint(Protocol):
    def mask(self, output: Sequence[int]) -> bytes:
        """The tokens that may follow `output`: one bit each, lowest first. Empty allows all."""

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """After `mask`: the mask that would follow each draft, for as long as they are allowed."""


class Budget(Protocol):
    """Forces tokens into a reply once it has reached some length."""

    free_until: int  # no token is forced while the output is shorter than this

    def forced_token(self, output: Sequence[int]) -> int | None:
        """The token that must follow `output`, if any. It may move `free_until` on."""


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
    landmarks: tuple[int, ...] = ()  # where later prompts are likely to diverge from this one
    constraint: Constraint | None = None
    stage_grammar: str = ""  # the constraint's source, if the last stage may run it in a loop
    packed_tokenizer: bytes = field(default=b"", repr=False)  # which the stage needs for that
    reasoning_budget: Budget | None = None
    reuses_cache: bool = True  # if not, it shares nothing with any other request
    cache_salt: str = ""  # it shares cached prefixes only with requests of the same salt
    images: Sequence[PromptImage] = ()  # those whose tokens are in the prompt, in its order

    def __post_init__(self) -> None:
        self.tokens = array("I", self.prompt)  # the prompt, then the output so far
        self.error: Exception | None = None  # it ends this request alone
        self.queued_ms = 0.0  # until its first step was sent
        self._reused_tokens = len(self.prompt)  # for its usage, which no replay or move may raise
        self.has_failed = False  # once, on a stage
        self._salt = _digest(self.cache_salt) if self.reuses_cache else secrets.token_hex(16)
        self.restart()

    def restart(self) -> None:
        """Forget what a pipeline computed. The output so far is prefilled with the prompt."""
        self.conversation = Conversation(self.tokens, len(self.tokens), salt=self._salt)
        self.conversation.add_message_ends([*self.landmarks, len(self.prompt)])
        self.prompt_images = PromptImages(self.prompt, self.images)
        self.slot: int | None = None
        self.started = False  # whether it has had a slot on this pipeline
        self.is_loading = False  # from the disk cache, into its slot
        self.cached_tokens = 0  # a forecast, until it has started
        self.steps_in_flight = 0
        self.bypass_budget = len(self.tokens)  # tokens that others may yet prefill ahead of it
        self.leader: Request | None = None  # an earlier one with the same prompt, to copy from
        self.proposed: Drafts = ()  # by the last stage, to follow the last token

    def retry(self) -> None:
        """Start again after a failure, and reuse nothing, since the cache may have caused it."""
        self.has_failed = True
        self.reuses_cache = False
        self._salt = secrets.token_hex(16)
        self.restart()

    def start(self) -> None:
        """Its slot holds all that could be reused."""
        if not self.started:
            self.cached_tokens = self.conversation.computed_tokens
        if not self.output_tokens:
            self._reused_tokens = min(self._reused_tokens, self.cached_tokens)
        self.started, self.is_loading = True, False

    @property
    def prefill_tokens_left(self) -> int:
        """This leaves out the prompt's last token, which runs as a decode step.

        So the first token comes from the same kernels whether or not the prompt was cached.
        """
        done = self.conversation.computed_tokens if self.started else self.cached_tokens
        return max(0, self.conversation.prefill_end - 1 - done)

    @property
    def wanted_images(self) -> list[PromptImage]:
        """Those that must be encoded before its prefill goes on. What its slot reused is not."""
        if self.slot is None or self.is_loading:
            return []
        return self.prompt_images.wanted(self.conversation.computed_tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def loop_budget(self) -> int:
        """How many tokens the stages may sample without coming back for a mask."""
        needs_masks = self.constraint and not self.stage_grammar
        needs_gateway = needs_masks or len(self.stop_tokens) > MAX_STOP_TOKENS
        return 0 if needs_gateway else self._unforced_tokens

    @property
    def _unforced_tokens(self) -> int:
        end = self.reasoning_budget.free_until if self.reasoning_budget else self.max_tokens
        return max(0, min(end, self.max_tokens) - self.output_tokens)

    def mask(self) -> bytes:
        """For the next token. Where the constraint allows none, the reply can only end."""
        if self.loop_budget and not self.constraint:
            return b""
        output, budget = self.tokens[len(self.prompt) :], self.reasoning_budget
        try:
            mask = self.constraint.mask(output) if self.constraint else b""
            forced = budget.forced_token(output) if budget else None
        except Exception as error:  # the step that is being built holds other requests too
            self.error = error
            return b""
        if mask and allows_nothing(mask):
            return _mask_of(self.stop_tokens)
        return mask if forced is None else _mask_of([forced])

    def drafts(self, most: int, mask: bytes) -> tuple[Drafts, tuple[bytes, ...]]:
        """Those to run with the last token, whose `mask` this is, and their own masks."""
        drafts = runnable(self.proposed[:most], self._unforced_tokens, self.stop_tokens)
        if not (mask and drafts):
            return drafts, ()
        masks = self.constraint.draft_masks(drafts) if self.constraint else []
        return drafts[: len(masks)], tuple(masks)

    def fail(self, error: Exception) -> Output:
        self.error = error
        return Output(self.id, 0, "error", self._reused_tokens)

    def append(self, sampled: Sampled) -> Output:
        self.conversation.computed_tokens = len(self.tokens)
        self.tokens.append(sampled.token)
        finish: FinishReason | None = None
        if self.error:
            finish = "error"
        elif sampled.token in self.stop_tokens:
            finish = "stop"
        elif self.output_tokens >= self.max_tokens:
            finish = "length"
        return Output(self.id, sampled.token, finish, self._reused_tokens, sampled.logprobs)


def _digest(salt: str) -> str:
    return salt and hashlib.sha256(salt.encode(errors="replace")).hexdigest()[:32]


def _mask_of(tokens: Iterable[int]) -> bytes:
    bits = sum(1 << token for token in tokens)
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")
