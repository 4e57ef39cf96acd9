"""These cards are so small that the expert cache has to lend a prefill its buffers."""

import numpy as np

from evener.planning import memory
from evener.planning.memory import GIB, stage_memory
from testbed.stages import expert_bytes
from worker_svc.meter import Meter


def with_room(gpu, model, room_bytes):
    """Return the card, limited to leave `room_bytes` for its expert cache and prefill buffers.

    The rest is what the model needs to decode at the default sizes of `Stages`.
    """
    layers = model.config.layers
    plan = stage_memory(model.shape, range(layers), slots=3, context=256, chunk=3, kv="f32")
    nbytes = plan.dense_bytes + plan.kv_bytes + plan.buffer_bytes + room_bytes
    if gpu.runtime_bytes:
        workspace = memory.card_workspace_bytes(model.shape, layers, 3, context=256, kv="f32")
        nbytes += gpu.runtime_bytes + workspace
    return gpu.limited_to(nbytes / GIB)


def with_stacks(gpu, model, stacks, chunk=64):
    """Return the card, with room only for a chunk's buffers and `stacks` layers' experts."""
    buffers = memory.buffer_bytes(model.shape, chunk, 256, "f32")
    return with_room(gpu, model, buffers + (stacks + 0.1) * expert_bytes(model, slice(1)))


def refuse_to_pin(gpu, monkeypatch):
    """Make the card's requests for page-locked memory return ordinary, pageable memory."""

    def try_allocate_pinned(nbytes):
        return np.empty(nbytes, np.uint8), False

    monkeypatch.setattr(gpu.device, "try_allocate_pinned", try_allocate_pinned)


def settle(gpu):
    """Wait for all that is queued on the link."""
    for _ in range(2):
        gpu.uploader.send([], True, Meter()).finish()
