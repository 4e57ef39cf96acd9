"""A request records what was asked for, and how far it has got. It outlives pipelines."""

import hashlib
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from evener.pipeline.decode_loop import Drafts, runnable
from evener.pipeline.images import PromptImage
from evener.pipeline.step import MAX_STOP_TOKENS, Logprobs, Sampled, Sampling
from gateway.scheduler.conversation import Conversation
from gateway.scheduler.images import PromptImages

FinishReason = Literal["stop", "length", "error"]


class Constraint(Protocol):
    """A reply must follow this grammar. The engine calls it, and the scheduler never does."""

    def mask(self, output: Sequence[int]) -> bytes:
        """Return the mask of the tokens that may follow `output`."""

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Return the mask after each draft, up to the first that is not allowed.

        The drafts follow the output that `mask` was last given.
        """


class Budget(Protocol):
    """A budget forces tokens into a reply once that has reached some length."""

    free_until: int  # no token is forced while the output is shorter than this

    def forced_token(self, output: Sequence[int]) -> int | None:
        """Return the token that must follow the reply's tokens `output`, if any.

        The call may increase `free_until`, the length below which no token is forced.
        """


class Masks(NamedTuple):
    """Masks limit what a decode step samples. Each has a bit a token, or is empty to allow all."""

    next_token: bytes = b""
    after_drafts: tuple[bytes, ...] = ()  # under a `next_token` mask, only these drafts may run


NO_MASKS = Masks()


@dataclass(frozen=True)
class Output:
    """An output is one sampled token of a request, or the error that ends it."""

    request_id: str
    token: int
    finish: FinishReason | None
    cached_tokens: int
    logprobs: Logprobs | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Request:
    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    # Later prompts are likely to diverge from this one here, so recurrent state is saved here.
    checkpoint_positions: tuple[int, ...] = ()
    constraint: Constraint | None = None
    stage_grammar: str = ""  # the constraint's source, if the last stage may run it in a loop
    packed_tokenizer: bytes = field(default=b"", repr=False)  # which the stage needs for that
    reasoning_budget: Budget | None = None
    reuses_cache: bool = True  # if not, it shares nothing with any other request
    cache_salt: str = ""  # it shares cached prefixes only with requests of the same salt
    images: Sequence[PromptImage] = ()  # those whose tokens are in the prompt, in its order

    def __post_init__(self) -> None:
        """Set up the state that outlives a pipeline, and let `restart` set up the rest."""
        self.tokens = array("I", self.prompt)  # the prompt, then the output so far
        self.queued_ms = 0.0  # until its first step was sent
        self.is_retry = False  # whether it has started again after failing on a stage
        # The `cached_tokens` of its usage, which no replay or move may raise.
        self._reused_tokens = len(self.prompt)
        self._salt = _digest(self.cache_salt) if self.reuses_cache else secrets.token_hex(16)
        self.restart()

    def restart(self) -> None:
        """Reset all that belongs to one pipeline. Any output is prefilled with the prompt."""
        self.conversation = Conversation(self.tokens, len(self.tokens), salt=self._salt)
        self.conversation.add_message_ends([*self.checkpoint_positions, len(self.prompt)])
        self.prompt_images = PromptImages(self.prompt, self.images)
        self.slot: int | None = None
        self.has_started = False  # whether it has had a slot on this pipeline
        self.is_loading = False  # from the disk cache, into its slot
        self.cached_tokens = 0  # a forecast, until it has started
        self.steps_in_flight = 0
        self.bypass_budget = len(self.tokens)  # tokens that others may yet prefill ahead of it
        self.leader: Request | None = None  # an earlier one with the same prompt, to copy from
        self.proposed_drafts: Drafts = ()  # by the last stage, to follow the last token
        self._forget_masks()

    def retry(self) -> None:
        """Start again after a failure, and reuse nothing, since the cache may have caused it."""
        self.is_retry = True
        self.reuses_cache = False
        self._salt = secrets.token_hex(16)
        self.restart()

    def start(self) -> None:
        """Note that the request's slot now holds all the tokens that could be reused."""
        if not self.has_started:
            self.cached_tokens = self.conversation.computed_tokens
        if not self.output_tokens:
            self._reused_tokens = min(self._reused_tokens, self.cached_tokens)
        self.has_started = True
        self.is_loading = False

    @property
    def has_ended(self) -> bool:
        """Return whether the scheduler has removed the request, as finished or cancelled."""
        return self.conversation.has_ended

    @property
    def prefill_tokens_left(self) -> int:
        """Return how many tokens have yet to be sent in prefill chunks.

        The prompt's last token is not among them. It runs as a decode step, so that the reply's
        first token comes from the same kernels whether or not the prompt was cached.
        """
        done = self.conversation.computed_tokens if self.has_started else self.cached_tokens
        return max(0, self.conversation.prefill_end - 1 - done)

    @property
    def wanted_images(self) -> list[PromptImage]:
        """Return the images to encode before the prefill goes on. A reused prefix needs none."""
        if self.slot is None or self.is_loading:
            return []
        return self.prompt_images.wanted(self.conversation.computed_tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def loop_budget(self) -> int:
        """Return how many tokens the stages may sample without coming back to the gateway."""
        needs_masks = self.constraint and not self.stage_grammar
        needs_gateway = needs_masks or len(self.stop_tokens) > MAX_STOP_TOKENS
        return 0 if needs_gateway else self._unforced_tokens

    @property
    def runnable_drafts(self) -> Drafts:
        """Return the proposed drafts that come before the reply's end and any forced token."""
        return runnable(self.proposed_drafts, self._unforced_tokens, self.stop_tokens)

    def append(self, sampled: Sampled) -> Output:
        """Add a sampled token, and return it as an output that says if the reply has ended."""
        self.conversation.computed_tokens = len(self.tokens)
        self.tokens.append(sampled.token)
        self._forget_masks()
        finish: FinishReason | None = None
        if sampled.token in self.stop_tokens:
            finish = "stop"
        elif self.output_tokens >= self.max_tokens:
            finish = "length"
        return Output(self.id, sampled.token, finish, self._reused_tokens, sampled.logprobs)

    def failure(self, error: Exception) -> Output:
        """Return the output that ends the request with an error."""
        return Output(self.id, 0, "error", self._reused_tokens, error=error)

    @property
    def _unforced_tokens(self) -> int:
        """Return how many more tokens may be sampled before `max_tokens` or a forced one."""
        end = self.reasoning_budget.free_until if self.reasoning_budget else self.max_tokens
        return max(0, min(end, self.max_tokens) - self.output_tokens)

    def _forget_masks(self) -> None:
        """Reset the token masks for the next decode step: to None if the engine must compute them.

        It must if the reply has a grammar, or if its next token may be forced.
        """
        needs_masks = self.constraint is not None or not self._unforced_tokens
        # None stands until the engine has computed those for the next decode step.
        self.masks: Masks | None = None if needs_masks else NO_MASKS


def _digest(salt: str) -> str:
    """Return a short name for a cache salt, which is empty if the salt is."""
    return salt and hashlib.sha256(salt.encode(errors="replace")).hexdigest()[:32]
