"""Track who sent the request that is being served, and how much memory it has claimed.

Every request claims an estimate of what it keeps in the gateway's memory: its body, its grammar
and its reply. The estimates are upper bounds, which `make bench NAME=crowd` checks.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from evener.errors import BusyError, TooLargeError

MAX_REQUEST_BYTES = 2 * 2**30  # for the bodies and grammars of all open requests together
MAX_REPLY_BYTES = 2**29  # on top of that, so that new requests cannot cut replies short
LARGE_CLAIM_BYTES = 2**23  # about a body of 600 kB


class MemoryBudget:
    """A budget counts the bytes that the open requests have claimed. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._claims: dict[Claim, int] = {}
        self._total_bytes = 0

    @contextlib.contextmanager
    def claim(self) -> Iterator["Claim"]:
        """Open an account of one request's memory, and give all its bytes back on leaving."""
        claim = Claim(self)
        with self._lock:
            self._claims[claim] = 0
        try:
            yield claim
        finally:
            with self._lock:
                self._total_bytes -= self._claims.pop(claim)

    def grow(self, claim: "Claim", nbytes: int, limit_bytes: int) -> None:
        """Add `nbytes` to a request's claim, or raise if it or all claims would pass the limit."""
        with self._lock:
            if claim not in self._claims:  # a thread has outlived the client that it works for
                return
            if self._claims[claim] + nbytes > limit_bytes:
                raise TooLargeError(
                    f"The request would take over {limit_bytes / 2**30:g} GiB of the gateway's "
                    "memory. Send fewer prompts or smaller schemas, or ask for fewer logprobs."
                )
            if self._total_bytes + nbytes > limit_bytes:
                raise BusyError(
                    f"The open requests hold the {limit_bytes / 2**30:g} GiB of memory that the "
                    "gateway has for them. Try again shortly."
                )
            self._claims[claim] += nbytes
            self._total_bytes += nbytes

    def claimed_bytes(self, claim: "Claim") -> int:
        return self._claims.get(claim, 0)


@dataclass(frozen=True, eq=False)
class Claim:
    """A claim is one request's share of a budget. It only grows, until the request is answered."""

    budget: MemoryBudget = field(default_factory=MemoryBudget)

    @property
    def nbytes(self) -> int:
        return self.budget.claimed_bytes(self)

    def add(self, nbytes: int) -> None:
        """Count more of this request's memory against the gateway's budget, or raise if over it."""
        self.budget.grow(self, nbytes, MAX_REQUEST_BYTES)

    def add_reply(self, nbytes: int) -> None:
        """Count memory for a reply against the budget, or raise if over it.

        Replies have a higher limit than `add` has, so that new requests cannot cut them short.
        """
        self.budget.grow(self, nbytes, MAX_REQUEST_BYTES + MAX_REPLY_BYTES)


@dataclass(frozen=True)
class Caller:
    tenant: str = field(default="", repr=False)  # its API key, if the gateway has several
    memory: Claim = field(default_factory=Claim)


_IN_PROCESS = Caller()  # such as `evener bench`, whose requests are in no budget
_caller = ContextVar("caller", default=_IN_PROCESS)


def current_caller() -> Caller:
    """Return the sender of the request being served, or outside one a default caller."""
    return _caller.get()


@contextlib.contextmanager
def serving_caller(tenant: str, budget: MemoryBudget) -> Iterator[Caller]:
    """Set `current_caller()` for this task, and for the tasks and threads that it starts.

    `tenant` is the caller's API key if the gateway has several, or else empty. The memory that the
    caller claims counts against `budget` until the block is left.
    """
    with budget.claim() as claim:
        caller = Caller(tenant, claim)
        _caller.set(caller)
        try:
            yield caller
        finally:
            _caller.set(_IN_PROCESS)
