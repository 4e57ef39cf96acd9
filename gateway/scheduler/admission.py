"""Decide which of the waiting requests get a slot, and in which order they are prefilled."""

import enum
from collections.abc import Iterable, Iterator

from evener.pipeline.step import Lane
from gateway.scheduler.in_flight import InFlight
from gateway.scheduler.kv_manager import KVManager
from gateway.scheduler.pieces import short_chunk_tokens
from gateway.scheduler.request import Request

BYPASS_RATIO = 4  # a request bypasses one with over this many times as much left to prefill


class Work(enum.Enum):
    """An admitted request is ready for one of these kinds of work."""

    DECODE = enum.auto()  # its slot already holds all of its prompt
    SHORT_PREFILL = enum.auto()  # all of its prompt is to be sent at once
    LONG_PREFILL = enum.auto()  # its prompt is to be sent piece by piece


class WaitingQueue:
    """The queue holds the requests whose prefill has not all been sent, in order of service.

    Some of them already have a slot. A short prompt may bypass a much longer one, and take its
    slot.
    """

    def __init__(self, kv: KVManager, in_flight: InFlight, allows_overtaking: bool) -> None:
        """`allows_overtaking` is whether a short prompt may be prefilled during a long one."""
        self.requests: list[Request] = []
        self._kv = kv
        self._in_flight = in_flight
        self._short_chunk_tokens = short_chunk_tokens(kv.capacity.chunk)
        self._max_short_tokens = self._short_chunk_tokens if allows_overtaking else 0
        # Set while no request here can get a slot, so that a decode step need not look at each.
        self._is_blocked = False

    def add(self, request: Request, decoding: Iterable[Request]) -> None:
        """Queue a request, and note how much of its prompt is cached.

        If a waiting or `decoding` request is still prefilling the same prompt, that one becomes its
        `leader`, whose KV cache it waits to reuse.
        """
        request.cached_tokens = self._kv.cached_prefix(request.conversation)
        request.leader = self._find_leader(request, [*decoding, *self.requests])
        self.requests.append(request)
        self.unblock()

    def add_first(self, request: Request) -> None:
        """Put a request that was preempted, or must start again, at the head of the queue."""
        self.requests.insert(0, request)
        self.unblock()

    def unblock(self) -> None:
        """Have the next `admit` look at every request, since a slot or KV cache may be free."""
        self._is_blocked = False

    @property
    def can_progress(self) -> bool:
        """Return whether a request here could be prefilled before any other arrives or ends."""
        if not self._is_blocked and any(request.slot is not None for request in self.requests):
            return True
        return bool(self.requests) and self._fits(self.requests[0])

    def admit(self, only: Request | None) -> Iterator[tuple[Request, Work]]:
        """Give out slots, and yield the requests that can run, with at most one long prefill.

        Schedule each before taking the next, since its steps affect which slot the next one gets.
        With `only`, every other request is held back.
        """
        if only is None:
            if self._is_blocked:
                return
            self._reorder()
        has_long_prefill = False
        is_full = False
        for request in [each for each in self.requests if only in (None, each)]:
            if only is None and request.leader and self._is_prefilling(request.leader):
                continue
            request.leader = None
            if has_long_prefill and not self._is_short(request):
                # Shorter requests may pass it for a slot, but not take the KV cache that it awaits.
                is_full |= request.slot is None and not self._kv.can_allocate(len(request.tokens))
                continue
            is_new = not request.has_started
            if request.slot is None and (is_full or not self._allocate(request)):
                is_full = True
            elif request.is_loading or request.wanted_images:
                continue
            elif not request.prefill_tokens_left:
                yield request, Work.DECODE
            elif is_new and self._is_short(request):
                yield request, Work.SHORT_PREFILL
            elif not has_long_prefill:
                has_long_prefill = True
                yield request, Work.LONG_PREFILL
        has_tried_all = only is None and not self._has_too_many_steps
        self._is_blocked = has_tried_all and all(each.slot is None for each in self.requests)

    def _find_leader(self, request: Request, others: Iterable[Request]) -> Request | None:
        """Return a request that is prefilling the same prompt, so that one prefill serves both."""
        salt = request.conversation.salt
        for other in others:
            is_alike = other.conversation.salt == salt and other.prompt == request.prompt
            if is_alike and self._is_prefilling(other):
                return other
        return None

    def _is_prefilling(self, request: Request) -> bool:
        """Return whether an open request is still queued, or has prefill chunks in flight."""
        if request.has_ended:
            return False
        has_chunks = request.slot is not None and self._kv.slots[request.slot].chunks_in_flight > 0
        return has_chunks or request in self.requests

    def _is_short(self, request: Request) -> bool:
        """Return whether the request has so little to prefill that it may overtake a long one."""
        return request.prefill_tokens_left <= self._max_short_tokens

    def _fits(self, request: Request) -> bool:
        """Return whether a slot is free, with enough KV cache for the request's tokens."""
        return self._kv.has_free_slot and self._kv.can_allocate(len(request.tokens))

    @property
    def _has_too_many_steps(self) -> bool:
        """Return whether the stages' queues are near full, as cancelled requests can leave them.

        The bound stays below the 64 + 4 * slots steps in flight that a stage accepts
        (`StepLimits`).
        """
        return len(self._in_flight) >= 16 + 3 * len(self._kv.slots)

    def _reorder(self) -> None:
        """Move each request ahead of the much longer ones just before it.

        Each bypass is charged to the longer request's budget, which starts at its prompt's length,
        so no stream of short requests can starve it.
        """
        # With no free slot, a bypass also preempts the longer request, which costs it more.
        min_cost = 1 if self._kv.has_free_slot else self._short_chunk_tokens
        for index, request in enumerate(self.requests):
            tokens = request.prefill_tokens_left
            cost = max(tokens, min_cost)
            for before in reversed(range(index)):
                ahead = self.requests[before]
                if ahead.prefill_tokens_left <= BYPASS_RATIO * tokens or ahead.bypass_budget < cost:
                    break
                ahead.bypass_budget -= cost
                self.requests[before : before + 2] = request, ahead

    def _allocate(self, request: Request) -> bool:
        """Give the request a slot and KV cache, and return whether it got them.

        If none are free, it preempts the prefill of a request that is behind it in the queue.
        """
        if self._has_too_many_steps:
            return False
        preempted_slot = None
        if not self._fits(request):
            behind = reversed(self.requests[self.requests.index(request) + 1 :])
            victim = next((each for each in behind if self._can_preempt(each, request)), None)
            if victim is None:
                return False
            preempted_slot = victim.slot
            victim.slot = None
        request.slot, commands, load = self._kv.allocate(request.conversation, preempted_slot)
        self._in_flight.add_commands(commands, request)
        if load:
            request.is_loading = True
            self._in_flight.add_commands([load], request, lane=Lane.MEDIUM)
        else:
            request.start()
        return True

    def _can_preempt(self, victim: Request, request: Request) -> bool:
        """Return whether the victim's prefill can be swapped out so that the request fits."""
        if victim.slot is None or victim.is_loading:
            return False
        can_swap_out = self._kv.swap.can_pin(victim.conversation)
        return can_swap_out and self._kv.can_allocate(len(request.tokens), instead_of=victim.slot)
