"""A step is the unit of work that passes through the stages. `step.proto` documents each field.

A *KV handle* names one conversation's KV cache and recurrent state. Handles below the slot count
are the batch slots. The rest are *parked*: swapped out to host memory. A *stored* conversation is
in the disk cache, under a name.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from evener.errors import InputError
from evener.pipeline.images import Embeddings
from evener.pipeline.kv_pool import UNLIMITED, KvPool
from evener.records import check_fields, check_range

# These keep a step within one gRPC message.
MAX_ROWS = 256  # in a step
MAX_MASK_BYTES = 64 * 1024
MAX_LOGIT_BIASES = 2048  # a client's, and the tokens that the model's files suppress
MAX_BREAKER_TOKENS = 2**14  # of a row: the heads and tails of all its sequence breakers
MAX_BREAKER_TAIL = 20  # tokens
MAX_STOP_TOKENS = 64  # of a row with a budget
MAX_GRAMMAR_CHARACTERS = 2**19  # of all the rows in a step
MAX_TOKENIZER_BYTES = 16 * 2**20  # packed
MAX_COMMANDS = 512  # in a step
MAX_MESSAGE_ENDS = 512  # of one conversation
MAX_STORED = 256  # conversations in the disk cache

ALL_TOKENS = 2**32 - 1  # as a sampler's window

# Commands that share one of these with each other run in order, as on one KV handle.
_POOL = -1
_DISK = -2


class Lane(enum.IntEnum):
    """A lane is a step's priority. The lower its number, the more urgent the step."""

    DECODE = 1
    SHORT = 2  # the whole prefill of a few tokens, or commands alone
    MEDIUM = 3  # a whole prefill of up to one chunk, and at most MAX_OVERTAKING_TOKENS
    LONG = 4  # one chunk of a longer prefill


@dataclass(frozen=True, slots=True)
class Breaker:
    """DRY sees no repeat across a sequence breaker, which is any of `heads` and then `tail`."""

    heads: bytes  # ascending ids, of 32 bits each
    tail: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        """Return how many token ids this DRY sequence breaker holds. `heads` packs 4 bytes each."""
        return len(self.heads) // 4 + len(self.tail)


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, bias) pairs
    # None asks for no log probabilities at all.
    top_logprobs: Annotated[int | None, Field(ge=0, le=20)] = None
    # None lets the penalties count every token.
    repeat_last_n: Annotated[int | None, Field(ge=0, le=ALL_TOKENS)] = None
    top_n_sigma: Annotated[float, Field(ge=0, le=100)] = 0.0
    post_sampling_probs: bool = False
    typical_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    xtc_probability: Annotated[float, Field(ge=0, le=1)] = 0.0
    xtc_threshold: Annotated[float, Field(ge=0, le=1)] = 0.1
    dry_multiplier: Annotated[float, Field(ge=0, le=100)] = 0.0
    dry_base: Annotated[float, Field(ge=1, le=100)] = 1.75
    dry_allowed_length: Annotated[int, Field(ge=0, le=2**32 - 1)] = 2
    dry_penalty_last_n: Annotated[int, Field(ge=0, le=ALL_TOKENS)] = 64
    dry_breakers: tuple[Breaker, ...] = ()

    def __post_init__(self) -> None:
        check_fields(self)
        check_range("The number of logit_bias entries", len(self.logit_bias), 0, MAX_LOGIT_BIASES)
        for token, bias in self.logit_bias:
            check_range("A token of logit_bias", token, 0, 2**32 - 1)
            check_range("A value of logit_bias", bias, -math.inf, 100)  # -inf bans the token
        if (tokens := sum(each.tokens for each in self.dry_breakers)) > MAX_BREAKER_TOKENS:
            raise InputError(
                f"dry_sequence_breakers are part of {tokens:,} of the model's tokens, and the "
                f"limit is {MAX_BREAKER_TOKENS:,}. Leave out the commonest, such as a space."
            )


@dataclass(frozen=True, slots=True)
class Row:
    """A row holds one slot's tokens in a step."""

    slot: int
    position: int
    tokens: Sequence[int]
    sampling: Sampling | None = None
    request_id: str = ""
    snapshots: tuple[int, ...] = ()
    output_start: int = 0
    mask: bytes = b""
    draft_masks: tuple[bytes, ...] = ()
    budget: int = 0
    stop_tokens: frozenset[int] = frozenset()
    next_token: int = 0
    failure: str = ""
    grammar: str = ""
    # Of its image tokens, for the first stage. They cross the wire as a later one's activations do.
    embeddings: Embeddings | None = field(default=None, repr=False, compare=False)

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Copy:
    """Copy a prefix between two KV handles, to share it, swap it out or swap it in."""

    source: int
    target: int
    tokens: int

    def handles(self) -> set[int]:
        """Return the ids of what this command uses, so that steps which share an id run in order.

        Each is the number of a slot, or of a conversation that is swapped out to the host's RAM.
        """
        return {self.source, self.target}


@dataclass(frozen=True, slots=True)
class Free:
    """Release a parked conversation."""

    handle: int

    def handles(self) -> set[int]:
        """Return the ids of what this command uses, so that steps which share an id run in order.

        The one id is the number of a conversation that is swapped out to the host's RAM.
        """
        return {self.handle}


@dataclass(frozen=True, slots=True)
class Resize:
    """Give a slot this much room in the KV pool. It loses any tokens beyond that."""

    slot: int
    tokens: int

    def handles(self) -> set[int]:
        """Return the ids of what this command uses, so that steps which share an id run in order.

        They are the slot's number and `_POOL`, which stands for the KV pool that all slots share.
        """
        return {self.slot, _POOL}


@dataclass(frozen=True, slots=True)
class Save:
    """Store a prefix of a conversation, with some of its snapshots."""

    handle: int
    name: str
    tokens: int
    snapshots: tuple[int, ...] = ()
    salt: str = ""
    message_ends: tuple[int, ...] = ()

    def handles(self) -> set[int]:
        """Return the ids of what this command uses, so that steps which share an id run in order.

        They are the slot's or swapped-out conversation's number, and `_DISK` for the disk cache.
        """
        return {self.handle, _DISK}


@dataclass(frozen=True, slots=True)
class Load:
    """Fill a slot with a prefix of a stored conversation. A stage passes on what it could read."""

    slot: int
    name: str
    tokens: int
    snapshots: tuple[int, ...] = ()

    def handles(self) -> set[int]:
        """Return the ids of what this command uses, so that steps which share an id run in order.

        They are the slot's number and `_DISK`, which stands for the whole disk cache.
        """
        return {self.slot, _DISK}


@dataclass(frozen=True, slots=True)
class Forget:
    """Delete a stored conversation."""

    name: str

    def handles(self) -> set[int]:
        """Return the ids of what this command uses, so that steps which share an id run in order.

        The one id is `_DISK`, which stands for the whole disk cache.
        """
        return {_DISK}


Command = Copy | Free | Resize | Save | Load | Forget


@dataclass(frozen=True, slots=True)
class Stored:
    """A first stage reports each conversation that it found in its disk cache as one of these."""

    name: str
    tokens: bytes  # ids, of 32 bits each
    snapshots: tuple[int, ...] = ()
    salt: str = ""
    message_ends: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Step:
    id: int
    lane: Lane
    rows: tuple[Row, ...] = ()
    commands: tuple[Command, ...] = ()
    stops_loops: bool = False
    is_alone: bool = False
    tokenizer: bytes = field(default=b"", repr=False)

    @property
    def loops(self) -> bool:
        """Return whether this is a multi-step decode, which the last stage may resubmit itself."""
        return any(row.budget for row in self.rows)

    @property
    def failures(self) -> tuple[str, ...]:
        """Return each row's error message, "" for a sound row, or () if no row has failed."""
        reasons = tuple(row.failure for row in self.rows)
        return reasons if any(reasons) else ()

    @property
    def tokens(self) -> int:
        return sum(len(row.tokens) for row in self.rows)

    @property
    def embeddings(self) -> Embeddings | None:
        """Return the embeddings of all the rows' image tokens, in order."""
        parts = [row.embeddings for row in self.rows if row.embeddings is not None]
        return np.concatenate(parts) if parts else None

    @property
    def drafts(self) -> int:
        """Return how many of the step's tokens are drafts."""
        return self.tokens - len(self.rows) if self.lane is Lane.DECODE else 0

    @property
    def load(self) -> Load | None:
        """Return the step's load from the disk cache, if any. A load is its step's only command."""
        return self.commands[0] if self.commands and isinstance(self.commands[0], Load) else None

    @property
    def uses_disk(self) -> bool:
        return _DISK in self.handles()

    def handles(self) -> set[int]:
        """Return the KV handles (slots or swapped-out conversations) that the step touches.

        Steps that share one run in order. Negative ones stand for the KV pool and the disk cache.
        """
        return {row.slot for row in self.rows}.union(*(each.handles() for each in self.commands))


@dataclass(frozen=True)
class StepLimits:
    slots: int
    context: int
    chunk: int
    vocabulary: int
    spec: int = 0  # the most draft tokens in a step
    width: int = 0  # activations sent with each token; the first stage takes none
    pool: KvPool = UNLIMITED
    embedding_width: int = 0  # values sent with each image token, to the first stage alone

    @property
    def steps(self) -> int:
        """Return the most steps in flight at once. The scheduler stays well within this."""
        return 64 + 4 * self.slots

    def tokens(self, lane: Lane) -> int:
        """Return the most tokens that a step may have: a decode or a prefill, as `lane` says."""
        return self.slots + self.spec if lane is Lane.DECODE else self.chunk


@dataclass(frozen=True, slots=True)
class Logprobs:
    chosen: float
    top: tuple[tuple[int, float], ...] = ()  # tokens, likeliest first


@dataclass(frozen=True, slots=True)
class Sampled:
    token: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True, slots=True)
class StepReport:
    step_id: int
    lane: Lane
    tokens: int
    queued_ms: float
    compute_ms: float
    paused_ms: float
    sampled: tuple[Sampled, ...] = ()
    link_wait_ms: float = 0.0
    cpu_experts_ms: float = 0.0
    link_busy_ms: float = 0.0
    handoff_ms: float = 0.0
    idle_ms: float = 0.0
    expert_lookups: int = 0
    expert_hits: int = 0
    link_bytes: int = 0
    position: int = 0
    continues: bool = False
    drafts: tuple[tuple[int, ...], ...] = ()
    loaded_tokens: int = 0
    failures: tuple[str, ...] = ()
    is_contended: bool = False
