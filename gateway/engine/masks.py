"""Compute which tokens a request's grammar and reasoning budget allow in its next decode step."""

from collections.abc import Iterable

from evener.pipeline.constraint import allows_nothing
from gateway.scheduler.request import Masks, Output, Request
from gateway.scheduler.scheduler import Scheduler


def update_masks(scheduler: Scheduler) -> list[Output]:
    """Set the masks of allowed tokens on each request that needs new ones for its next step.

    Return an error output for each request for which that failed. Such a request is cancelled
    before it can sample an unmasked token, and the others go on.
    """
    failures = []
    for request in scheduler.take_unmasked():
        try:
            request.masks = next_masks(request)
        except Exception as error:  # the request's `Generation` raises and logs it
            scheduler.cancel(request.id)
            failures.append(request.failure(error))
    return failures


def next_masks(request: Request) -> Masks:
    """Return the masks of tokens that the grammar and reasoning budget allow the request next.

    One is for the next token, and one for the token after each draft token. An empty mask allows
    all.
    """
    output = request.tokens[len(request.prompt) :]
    constraint = request.constraint
    budget = request.reasoning_budget
    mask = constraint.mask(output) if constraint else b""
    forced = budget.forced_token(output) if budget else None
    if mask and allows_nothing(mask):  # the reply can only end
        return Masks(_mask_of(request.stop_tokens))
    if forced is not None:
        return Masks(_mask_of([forced]))
    if constraint and (drafts := request.runnable_drafts):
        return Masks(mask, tuple(constraint.draft_masks(drafts)))
    return Masks(mask)


def _mask_of(tokens: Iterable[int]) -> bytes:
    """Return a little-endian bitmask that allows only these token ids."""
    bits = sum(1 << token for token in tokens)
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")
