"""A model runner needs this interface of a back end."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.gguf_file import StoredTensor
from evener.models.cache_spec import CacheKey
from evener.models.model_slice import ModelSlice
from evener.models.ops import TokenIds
from worker_svc.backends.batch import Batch

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Model = ModelSlice[StoredTensor]
Result = TypeVar("Result")

MAX_CANDIDATES = 32  # for a draft. Models recommend a top_k of 20
NO_TOKEN = -1


class OutOfMemoryError(Exception):
    """The device refused an allocation. The message says of what size."""


class SlotCache(Protocol):
    """One of a layer's caches has rows for each slot. A recurrent state is a single row."""

    @property
    def row_bytes(self) -> int: ...

    def read(self, slot: int, rows: int, first_row: int = 0) -> Bytes:
        """Return a copy of some of the slot's rows, as [rows, row_bytes]."""

    def write(self, slot: int, rows: Bytes, first_row: int = 0) -> None:
        """Overwrite the slot's rows from `first_row` on with `rows`, of [rows, row_bytes]."""

    def copy(self, source: int, target: int, rows: int) -> None:
        """Copy the first `rows` rows of slot `source` to slot `target`."""
        ...

    def zero(self, slot: int, first_row: int = 0) -> None:
        """Clear the slot's rows from `first_row` on."""
        ...


class Backend(Protocol):
    @property
    def caches(self) -> Mapping[CacheKey, SlotCache]: ...

    @property
    def extents(self) -> Sequence[int]:
        """Return how many tokens each slot's caches have rows for. No batch may reach further."""

    def resize(self, slot: int, tokens: int) -> None:
        """Let the slot hold this many tokens of the shared KV cache. Any slot's rows may move."""

    def forward(self, batch: Batch, x: Floats | None) -> Generator[None, None, Floats | None]:
        """Run the stage's layers on the residual stream `x`, which the first stage makes itself.

        Return the residual stream, or on the last stage the logits, if the batch asks for any.
        A prefill yields between graphs, with the device idle, so that other steps can overtake.
        If the batch asks for no logits, in which an overflow would show, a last stage may raise
        FloatingPointError for a residual stream that is not finite.
        """

    def accept(self, slot: int, drafts: range) -> None:
        """Advance the slot's recurrent state over the tokens that verification accepted.

        A step with drafts leaves the state as it was. `drafts` are indices among the slot's tokens
        in the last such step.
        """

    def take_routing_counts(self) -> NDArray[np.int64]:
        """Return the tokens routed to each (layer, expert) since the last call.

        The array is empty unless the stage has an expert cache.
        """

    def close(self) -> None:
        """Stop whatever runs in the background."""


class Candidates(NamedTuple):
    """A draft layer gives its state after a row, and the likeliest next tokens in any order."""

    state: Floats
    tokens: TokenIds
    logits: Floats


class DraftRunner(Protocol):
    """A draft runner computes a draft layer on its back end's device."""

    def prefill(
        self, main: Backend, batch: Batch, x: Floats | None, following: Callable[[slice], Batch]
    ) -> Generator[None, None, Floats | None]:
        """Prefill the model `main`, then the draft layer on its hidden states. Return any logits.

        `x` is the residual stream from the stage before, if any, and the logits are `main`'s.
        `following` maps a slice of the batch's tokens to the draft layer's batch, in which each
        token is replaced by the next.
        """

    def decode(
        self, batch: Batch, states: Floats, own_tokens: Sequence[TokenIds] | None
    ) -> list[Candidates]:
        """Run the draft layer on the hidden `states`, and return each sequence's likeliest tokens.

        The list is empty if the batch asks for no logits. Given `own_tokens`, a sequence scores
        only its entry of those and the vocabulary's first tokens, instead of the whole head.
        """


def finish(layers: Generator[None, None, Result]) -> Result:
    """Run a generator, such as a forward pass that pauses, to its end, and return its result."""
    try:
        while True:
            next(layers)
    except StopIteration as done:
        result: Result = done.value
        return result
