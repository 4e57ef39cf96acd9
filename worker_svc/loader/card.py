"""Load a stage on a card, and give the expert cache the memory that is left."""

import dataclasses
import functools
import gc
import math
from contextlib import closing

import numpy as np

from evener.checkpoint import Checkpoint
from evener.errors import NoRoomError
from evener.models.ops import TokenIds
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from evener.planning import memory
from evener.planning.memory import GIB, kv_capacity
from worker_svc.backends.batch import Batch
from worker_svc.backends.disk import Disk
from worker_svc.backends.ggml.backend import GgmlBackend
from worker_svc.backends.ggml.experts.arena import ExpertBudget, plan_loans
from worker_svc.backends.ggml.experts.layer import CachedExperts
from worker_svc.backends.ggml.experts.source import ExpertSource
from worker_svc.backends.ggml.experts.stored import WholeStacks, identity
from worker_svc.backends.ggml.moe import ResidentExperts
from worker_svc.backends.ggml.workspace import Workspace
from worker_svc.backends.interface import Model
from worker_svc.hardware.devices import Gpu
from worker_svc.loader.parts import (
    StageParts,
    decode_memory,
    expert_bytes,
    layer_names,
    load_draft,
    stage_tensors,
)

# This much is left free on a real card after the warm-up, with 128 MiB for decode's graphs.
_SPARE_BYTES = (
    memory.FETCH_BUFFER_BYTES + memory.EXPERT_BATCH_BYTES + memory.SHORT_PREFILL_BYTES + 128 * 2**20
)
_BYTES_PER_PAGE_TABLE_BYTE = 512  # the card's page tables have 8 bytes for each pinned 4 KiB
# Recording a layer's graph makes thousands of objects, which reference counts free again.
_YOUNG_OBJECTS = 20_000


def release_earlier_stage(kept: WholeStacks, model: Model) -> None:
    """Free an earlier stage's memory, except for those `kept` experts that are this one's too."""
    for other_layer in kept.keys() - map(identity, model.experts.values()):
        del kept[other_layer]
    gc.collect()
    _tune_garbage_collector()


def load_on_card(
    stage: StageParts, card: Gpu, ram_bytes: int, link_gbps: float, kept: WholeStacks
) -> list[GgmlBackend]:
    """Load a stage on a card, and return the back ends of its layers and of any draft layer.

    The expert cache gets the card's memory that is left, and `link_gbps` is the card's upload rate.
    Experts may take `ram_bytes` of the host's RAM. `kept` holds those that an earlier stage left
    there, which are reused if all the stage's experts fit, and freed otherwise.
    """
    spec = stage.spec
    checkpoint = stage.checkpoint
    model = stage.model
    draft = stage.draft
    meter = stage.meter
    device = card.device
    budget = _expert_budget(spec, checkpoint, card, link_gbps, ram_bytes)
    # The plan gives a stage more RAM than its experts take only if the host has some to spare.
    disk = Disk(uses_file_cache=expert_bytes(model) < ram_bytes)
    tensors = stage_tensors(spec, model, device, uses_file_cache=disk.uses_file_cache)
    draft_backend = load_draft(spec, draft, tensors, device) if draft else None
    if not disk.uses_file_cache:
        kept.clear()
        stage.drop_from_file_cache()
    source = ExpertSource(
        model.experts.values(), card.uploader, disk, model.config.top_k, meter, stage.progress, kept
    )
    counts = spec.routing_counts

    def backend(budget: ExpertBudget) -> GgmlBackend:
        cached = CachedExperts(model, source, budget, counts) if model.experts else None
        workspace = cached.workspace if cached else Workspace(device)
        experts = cached or ResidentExperts({})
        return GgmlBackend(model, tensors, experts, workspace, budget.max_decode_tokens, meter)

    if not device.is_host:
        # CUDA's own scratch lies outside ggml's accounts, and running out of it ends the process.
        # So it grows to its largest first, and the cache gets what is left.
        _warm_up(backend(_without_cache(budget, source)), model, spec)
        meter.take()
        gc.collect()
        left_bytes = device.free_bytes() - _SPARE_BYTES - spec.reserve_bytes
        left_bytes -= _card_workspace_bytes(spec, checkpoint)
        left_bytes -= memory.draft_head_bytes(checkpoint.shape, spec.slots) if draft else 0
        left_bytes -= min(expert_bytes(model), budget.ram_bytes) // _BYTES_PER_PAGE_TABLE_BYTE
        budget = dataclasses.replace(budget, room_bytes=min(budget.room_bytes, left_bytes))
    main = backend(budget)
    return [main, draft_backend(main.workspace, meter=meter)] if draft_backend else [main]


@functools.cache
def _tune_garbage_collector() -> None:
    """Spare the garbage collector all that exists before the first stage, which is mostly modules.

    Looking those over would stall a card for tens of milliseconds in mid-reply.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def _without_cache(budget: ExpertBudget, source: ExpertSource) -> ExpertBudget:
    """Return a budget for warming up: prefill graphs as large as this one's, but no experts."""
    tile, _ = plan_loans(source, budget) if source.layers else (budget.chunk, [])
    return dataclasses.replace(budget, chunk=tile, cache_bytes=0, ram_bytes=0, link_gbps=math.inf)


def _warm_up(backend: GgmlBackend, model: Model, spec: StageSpec) -> None:
    """Run the largest graphs once, so that CUDA's own scratch memory grows to its full size.

    Those are a prefill as far as the first layer of each kind, and the head with the most rows.
    """

    def zeros(row: Row, lookback: int) -> TokenIds:
        return np.zeros((len(row.tokens), lookback + 1), np.int64)

    tokens = min(spec.chunk, spec.context, backend.experts.tile_tokens)
    step = Step(0, Lane.LONG, (Row(0, spec.context - tokens, [0] * tokens),))
    # A layer's kinds are the names of its caches, and its experts' formats.
    first_of_kind = {key.name: key.layer for key in reversed(model.caches)}
    for layer, experts in reversed(list(model.experts.items())):
        first_of_kind[" ".join(part.format.name for part in experts)] = layer
    with closing(backend.forward(Batch(step, [spec.pool.capacity], zeros), None)) as turns:
        for _ in range(model.layers.start, max(first_of_kind.values(), default=0) + 1):
            next(turns, None)
    if model.is_last:
        backend.warm_up_head(spec.slots + spec.spec)
    backend.close()


def _expert_budget(
    spec: StageSpec, checkpoint: Checkpoint, card: Gpu, link_gbps: float, ram_bytes: int
) -> ExpertBudget:
    """Return the card's memory that is left for experts, by the same accounting as the plan's.

    In the result, `room_bytes` is for the expert cache and a prefill's buffers together, and
    `cache_bytes` caps the cache. The upload rate, `link_gbps`, and the host's RAM for experts,
    `ram_bytes`, are only passed on. Raise NoRoomError if the stage cannot fit even with no experts.
    """
    shape = checkpoint.shape
    decode_tokens = spec.slots + spec.spec
    capacity = kv_capacity(spec.context)
    held = decode_memory(spec, checkpoint, spec.kv_resident)
    decode_bytes = memory.buffer_bytes(shape, decode_tokens, capacity, spec.kv)
    chunk_bytes = memory.buffer_bytes(shape, spec.chunk, capacity, spec.kv, spec.kv_resident)

    free_bytes = max(0, card.free_bytes() - spec.reserve_bytes)
    room_bytes = free_bytes - held.dense_bytes - held.kv_bytes - held.buffer_bytes
    if card.runtime_bytes:
        room_bytes -= _card_workspace_bytes(spec, checkpoint)
    missing_bytes = max(0, chunk_bytes - decode_bytes) - room_bytes
    if missing_bytes > 0:
        free_gib = (free_bytes + card.runtime_bytes) / GIB
        needed_gib = free_gib + missing_bytes / GIB
        raise NoRoomError(
            f"The device needs {needed_gib:.3g} GiB for {layer_names(spec)}, before any experts, "
            f"and has {free_gib:.3g} free. Lower --context, --slots or --chunk."
        )
    return ExpertBudget(
        shape=shape,
        chunk=spec.chunk,
        capacity=capacity,
        kv=spec.kv,
        kv_resident=spec.kv_resident,
        max_decode_tokens=decode_tokens,
        link_gbps=link_gbps,
        pcie_frac=spec.pcie_frac,
        cache_bytes=max(0, min(spec.cache_bytes, room_bytes)),
        # The plan counts a chunk's buffers in place of decode's, which then lie in the runtime.
        room_bytes=room_bytes + decode_bytes,
        ram_bytes=ram_bytes,
        spare_bytes=memory.SHORT_PREFILL_BYTES if card.runtime_bytes else 0,
    )


def _card_workspace_bytes(spec: StageSpec, checkpoint: Checkpoint) -> int:
    """Return the scratch memory that the stage's decode takes on a real card."""
    sizes = spec.end_layer - spec.first_layer, spec.slots, spec.spec, spec.context
    return int(memory.card_workspace_bytes(checkpoint.shape, *sizes, spec.kv))
