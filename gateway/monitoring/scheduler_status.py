"""Read the status of the slots and the queue from the scheduler."""

from collections.abc import Sequence

from gateway.monitoring.stage_history import StageHistory
from gateway.monitoring.status import PieceStatus, QueuedStatus, SlotState, SlotStatus, Status
from gateway.scheduler.kv_manager import Slot
from gateway.scheduler.request import Request
from gateway.scheduler.scheduler import Scheduler


def queue_status(scheduler: Scheduler) -> tuple[QueuedStatus, ...]:
    """Return the requests that have no slot yet, in the order in which they will be served."""
    return tuple(
        QueuedStatus(request.id, request.prefill_tokens_left)
        for request in scheduler.waiting
        if request.slot is None
    )


def serving_status(
    scheduler: Scheduler,
    pipeline_id: str,
    stages: Sequence[StageHistory],
    now_s: float,
    advice: str,
) -> Status:
    """Return the status of a pipeline that is serving: its slots, queue, caches and stages.

    `now_s` counts from the pipeline's start. `advice` tells of a clearly better split, or is empty.
    """
    kv = scheduler.kv
    by_slot = {request.slot: request for request in scheduler.requests.values()}
    return Status(
        ready=True,
        slots=tuple(_slot_status(slot, by_slot.get(index)) for index, slot in enumerate(kv.slots)),
        queue=queue_status(scheduler),
        parked_conversations=len(kv.swap.conversations),
        parked_tokens=kv.swap.tokens,
        park_budget_tokens=kv.swap.budget_tokens,
        # The scheduler's latest choices of how many prompt tokens to prefill in one go.
        pieces=tuple(
            PieceStatus(
                boundary.request_id, boundary.prefill_tokens_left, boundary.decoding, tokens
            )
            for boundary, tokens in scheduler.recent_pieces
        ),
        stages=tuple(
            stage.status(now_s, before)
            for stage, before in zip(stages, [None, *stages], strict=False)
        ),
        advice=advice,
        now_s=round(now_s, 3),
        drafted_tokens=scheduler.drafted,
        accepted_tokens=scheduler.accepted,
        pipeline_id=pipeline_id,
        kv_pool_tokens=kv.pool.tokens,
        kv_pool_used_tokens=kv.used_tokens,
        stored_conversations=len(kv.disk.conversations),
    )


def _slot_status(slot: Slot, request: Request | None) -> SlotStatus:
    """Return the status of a slot that runs `request`, or that is free if there is none."""
    cached = slot.conversation
    # The tokens sent to the slot so far, and its latest prompt's length. A free slot keeps both.
    sizes = (cached.computed_tokens, cached.prefill_end) if cached else (0, 0)
    if request is None:
        return SlotStatus("free", "", *sizes)
    is_prefilling = request.prefill_tokens_left or slot.chunks_in_flight
    state: SlotState = "reading" if is_prefilling else "decoding"
    return SlotStatus(state, request.id, *sizes, request.cached_tokens)
