"""Builds the stage that a gateway asks for, within the memory that its plan counted on."""

import dataclasses
import functools
import gc
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import structlog

from evener.checkpoint import Checkpoint, open_checkpoint
from evener.checkpoint.draft import DraftSearch
from evener.errors import InputError, NoRoomError
from evener.models.layers.rope import stretched
from evener.models.model_slice import DraftSlice, ModelSlice
from evener.models.ops import TokenIds
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step, StepLimits
from evener.planning import memory
from evener.planning.memory import GIB, StageMemory, kv_capacity
from evener.planning.misses import WIDE_LINK_GBPS
from evener.planning.ram import budget_bytes
from worker_svc.backends.batch import Batch
from worker_svc.backends.disk import Disk, drop_from_file_cache
from worker_svc.backends.ggml.backend import GgmlBackend
from worker_svc.backends.ggml.cpu_prefill import CpuPrefill
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.experts.arena import ExpertBudget, plan_loans
from worker_svc.backends.ggml.experts.cpu_stage import TieredExperts
from worker_svc.backends.ggml.experts.layer import CachedExperts
from worker_svc.backends.ggml.experts.source import Source
from worker_svc.backends.ggml.experts.stored import WholeStacks, identity
from worker_svc.backends.ggml.moe import ResidentExperts, StageExperts
from worker_svc.backends.ggml.ops import StageTensors
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.tensor import PlacedTensor
from worker_svc.backends.ggml.weights import load_weights
from worker_svc.backends.ggml.workspace import Workspace
from worker_svc.backends.interface import Backend, Model, OutOfMemoryError
from worker_svc.backends.progress import Progress
from worker_svc.backends.storage import EmbeddingTables
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.policy import DraftPolicy
from worker_svc.hardware.devices import Cpu, Gpu, Hardware, TorchDevice
from worker_svc.hardware.host import available_ram_bytes
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.meter import Meter
from worker_svc.model_runner import ModelRunner

log = structlog.get_logger()

# This much is left free on a real card after the warm-up, with 128 MiB for decode's graphs.
_SPARE_BYTES = (
    memory.FETCH_BUFFER_BYTES + memory.EXPERT_BATCH_BYTES + memory.SHORT_PREFILL_BYTES + 128 * 2**20
)
_ONLY_LOGGED = Progress()
_BYTES_PER_PAGE_TABLE_BYTE = 512  # the card's page tables have 8 bytes for each pinned 4 KiB


def load_stage(
    spec: StageSpec,
    hardware: Hardware,
    link_gbps: float | None = None,
    disk: DiskCache | None = None,
    kept: WholeStacks | None = None,
    progress: Progress = _ONLY_LOGGED,
) -> ModelRunner:
    """A card's stage takes over the experts in `kept` that are its own, and adds the others."""
    checkpoint = _stretched(open_checkpoint(spec.model, spec.quantize), spec.yarn_factor)
    return load_layers(spec, checkpoint, hardware, link_gbps, disk, kept, progress)


def load_layers(
    spec: StageSpec,
    checkpoint: Checkpoint,
    hardware: Hardware,
    link_gbps: float | None = None,
    disk: DiskCache | None = None,
    kept: WholeStacks | None = None,
    progress: Progress = _ONLY_LOGGED,
) -> ModelRunner:
    config, layers = checkpoint.config, range(spec.first_layer, spec.end_layer)
    if not layers or layers.stop > config.layers:
        name = checkpoint.shape.name
        raise InputError(f"{name} has {config.layers} layers, so not {_name(spec)}.")
    checkpoint.shape.check_cuts([layers.start])
    if spec.kv_resident:
        memory.check_kv_resident(checkpoint.shape, spec.kv_resident, spec.spec)
    family, meter = checkpoint.family, Meter()
    checkpoint, draft = (
        _with_draft(checkpoint, spec) if layers.stop == config.layers else (checkpoint, None)
    )
    feeds = family.draft(config) if draft and family.draft else None
    model = ModelSlice(family, config, checkpoint.tensors, layers, feeds)
    counts = spec.routing_counts
    wanted = len(model.experts) * model.config.experts
    if len(counts) not in (0, wanted) or not all(0 <= count < math.inf for count in counts):
        raise InputError(f"routing_counts must be empty, or {wanted} counts for {_name(spec)}.")

    backends: Sequence[Backend]  # the model's, and the draft layer's
    if isinstance(hardware, TorchDevice):
        from worker_svc.backends.reference import TorchBackend  # imports torch

        sizes = spec.slots, kv_capacity(spec.context), spec.kv, hardware.name
        backends = [TorchBackend(each, *sizes) for each in (model, draft) if each]
    elif isinstance(hardware, Gpu):
        link_gbps = link_gbps or WIDE_LINK_GBPS
        kept = {} if kept is None else kept
        backends = _on_card(
            spec, checkpoint, model, draft, hardware, link_gbps, meter, progress, kept
        )
    else:
        backends = _on_cpu(spec, checkpoint, model, draft, hardware, meter, progress)
    width = 0 if model.is_first else math.prod(model.residual_shape(1))
    limits = StepLimits(
        spec.slots, spec.context, spec.chunk, config.vocabulary, spec.spec, width, spec.pool
    )
    drafts = DraftPolicy(spec.spec, spec.draft_cost, spec.draft_layer_cost)
    mtp = MtpDrafter(draft, backends[1]) if draft else None
    return ModelRunner(model, backends[0], limits, meter, drafts, mtp, disk)


def no_room(spec: StageSpec, error: OutOfMemoryError) -> NoRoomError:
    return NoRoomError(
        f"The device ran out of memory for {_name(spec)} ({error}). Stop other programs that use "
        "it, or lower --chunk, --context, --slots or the worker's --memory-gib."
    )


def _with_draft(checkpoint: Checkpoint, spec: StageSpec) -> tuple[Checkpoint, Model | None]:
    """For a last stage. The shape then counts the draft layer, as the plan's did."""
    if not (spec.spec and spec.draft):
        return checkpoint, None
    search = DraftSearch(spec.model, checkpoint.family, checkpoint.config, spec.quantize)
    if not (found := search.open(spec.draft)):
        log.warning("this host lacks the model's draft layer, so drafts come from lookups alone")
        return checkpoint, None
    shape = dataclasses.replace(checkpoint.shape, draft_layer=search.shape(spec.draft))
    draft = DraftSlice(checkpoint.family, found.config, {**checkpoint.tensors, **found.tensors})
    return dataclasses.replace(checkpoint, shape=shape), draft


def _stretched(checkpoint: Checkpoint, yarn_factor: float) -> Checkpoint:
    if not yarn_factor:
        return checkpoint
    config = stretched(checkpoint.config, yarn_factor, checkpoint.shape.name)
    return dataclasses.replace(checkpoint, config=config)


def _on_cpu(
    spec: StageSpec,
    checkpoint: Checkpoint,
    model: Model,
    draft: Model | None,
    cpu: Cpu,
    meter: Meter,
    progress: Progress,
) -> list[GgmlBackend]:
    device = cpu.device
    free_bytes = available_ram_bytes()
    kv_bytes = _decode_memory(spec, checkpoint, 0).kv_bytes
    if kv_bytes > free_bytes:
        raise NoRoomError(
            f"The KV cache of {_name(spec)} needs {kv_bytes / GIB:.1f} GiB and the host has "
            f"{free_bytes / GIB:.1f} free. Lower --context or --slots."
        )
    ram_bytes = _ram_bytes(spec, cpu)
    expert_bytes = _expert_bytes(model)
    dense_bytes = _dense_bytes(model, draft)
    # Repacked weights cannot be paged out.
    holds_dense = dense_bytes <= ram_bytes
    holds_all = dense_bytes + expert_bytes <= ram_bytes
    if not holds_dense:
        log.warning("the dense weights exceed the RAM for them, so they stay mapped, which is slow")
    prefill = CpuPrefill(model, may_map=2 * (dense_bytes + expert_bytes) <= ram_bytes)
    tensors = stage_tensors(spec, model, device, holds_dense, uses_file_cache=holds_all)
    tensors = dataclasses.replace(tensors, cpu_prefill=prefill)
    draft_backend = _load_draft(spec, draft, tensors, device, holds_dense) if draft else None
    decode_tokens = spec.slots + spec.spec
    experts: StageExperts
    if holds_all or not model.experts:
        experts = ResidentExperts(_load_experts(model, device, holds_all), prefill)
    else:
        _drop_from_file_cache(model, draft)
        tokens = max(min(spec.chunk, memory.TILE_TOKENS), decode_tokens)
        experts = TieredExperts(
            model, device, prefill, ram_bytes - dense_bytes, spec.routing_counts, tokens, progress
        )
    main = GgmlBackend(model, tensors, experts, Workspace(device), decode_tokens, meter)
    return [main, draft_backend(main.workspace, meter=meter)] if draft_backend else [main]


def _on_card(
    spec: StageSpec,
    checkpoint: Checkpoint,
    model: Model,
    draft: Model | None,
    card: Gpu,
    link_gbps: float,
    meter: Meter,
    progress: Progress,
    kept: WholeStacks,
) -> list[GgmlBackend]:
    for other_layer in kept.keys() - map(identity, model.experts.values()):
        del kept[other_layer]
    gc.collect()  # an earlier stage's memory
    _freeze_modules()
    device = card.device
    ram_bytes = _ram_bytes(spec, card, sum(stack.nbytes for stack in kept.values()))
    budget = _expert_budget(spec, checkpoint, card, link_gbps, ram_bytes)
    # The plan gives a stage more RAM than its experts take only if the host has some to spare.
    disk = Disk(uses_file_cache=_expert_bytes(model) < ram_bytes)
    tensors = stage_tensors(spec, model, device, uses_file_cache=disk.uses_file_cache)
    draft_backend = _load_draft(spec, draft, tensors, device) if draft else None
    if not disk.uses_file_cache:
        kept.clear()
        _drop_from_file_cache(model, draft)
    source = Source(
        model.experts.values(), card.uploader, disk, model.config.top_k, meter, progress, kept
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
        left_bytes -= min(_expert_bytes(model), budget.ram_bytes) // _BYTES_PER_PAGE_TABLE_BYTE
        budget = dataclasses.replace(budget, room_bytes=min(budget.room_bytes, left_bytes))
    main = backend(budget)
    return [main, draft_backend(main.workspace, meter=meter)] if draft_backend else [main]


@functools.cache
def _freeze_modules() -> None:
    """Spare the garbage collector all that exists before the first stage, which is mostly modules.

    Looking those over would stall a card for tens of milliseconds in mid-reply.
    """
    gc.freeze()


def _ram_bytes(spec: StageSpec, hardware: Cpu | Gpu, held_bytes: int = 0) -> int:
    """Return the RAM for the stage's weights: the plan's, unless this worker has less by now."""
    own_bytes = budget_bytes(available_ram_bytes() + held_bytes, hardware.ram_gib)
    return own_bytes if spec.ram_bytes is None else min(spec.ram_bytes, own_bytes)


def _expert_bytes(model: Model) -> int:
    return sum(part.nbytes for experts in model.experts.values() for part in experts)


def _dense_bytes(model: Model, draft: Model | None) -> int:
    """Return the size of the weights that are always loaded, among them a draft layer's experts."""
    weights = [*model.dense_weights, *(draft.dense_weights if draft else ())]
    nbytes = sum({weight.name: weight.nbytes for weight in weights}.values())
    return nbytes + (_expert_bytes(draft) if draft else 0)


def _drop_from_file_cache(model: Model, draft: Model | None) -> None:
    for file in {x.file for each in (model, draft) if each for x in each.tensors.values()}:
        drop_from_file_cache(file)


def _load_draft(
    spec: StageSpec, draft: Model, main: StageTensors, device: GgmlDevice, fits_ram: bool = False
) -> partial[GgmlBackend]:
    """Load a draft layer with all its experts. It shares the stage's head and workspace."""
    window = 2 * spec.spec  # a pass runs the accepted drafts again, before its own
    tensors = stage_tensors(spec, draft, device, fits_ram, loaded=main.weights, drafts=window)
    experts = ResidentExperts(_load_experts(draft, device, fits_ram))
    return partial(GgmlBackend, draft, tensors, experts, max_decode_tokens=spec.slots + window)


def _load_experts(model: Model, device: GgmlDevice, fits_ram: bool) -> dict[str, PlacedTensor]:
    return load_weights(device, [*itertools.chain(*model.experts.values())], fits_ram)


def stage_tensors(
    spec: StageSpec,
    model: Model,
    device: GgmlDevice,
    fits_ram: bool = False,
    loaded: Mapping[str, PlacedTensor] | None = None,
    drafts: int = 0,
    uses_file_cache: bool = True,
) -> StageTensors:
    resident = memory.resident_tokens(spec.context, spec.kv_resident) if device.is_card else 0
    caches = StageCaches(
        device,
        model.caches,
        slots=spec.slots,
        pool=spec.pool,
        kv=spec.kv,
        drafts=drafts or spec.spec,
        resident_tokens=resident,
    )
    weights = dict(loaded or {})
    weights |= load_weights(
        device, [x for x in model.dense_weights if x.name not in weights], fits_ram
    )
    return StageTensors(weights, EmbeddingTables(model.tensors, uses_file_cache), caches)


def _without_cache(budget: ExpertBudget, source: Source) -> ExpertBudget:
    """Return a budget with the same tile, however slow the link, and with no expert to load."""
    tile, _ = plan_loans(source, budget) if source.layers else (budget.chunk, [])
    return dataclasses.replace(budget, chunk=tile, cache_bytes=0, ram_bytes=0, link_gbps=math.inf)


def _warm_up(backend: GgmlBackend, model: Model, spec: StageSpec) -> None:
    """Run the largest tile as far as the first layer of each kind, and the head with most rows."""

    def zeros(row: Row, lookback: int) -> TokenIds:
        return np.zeros((len(row.tokens), lookback + 1), np.int64)

    tokens = min(spec.chunk, spec.context, backend.experts.tile_tokens)
    step = Step(0, Lane.LONG, (Row(0, spec.context - tokens, [0] * tokens),))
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
    """What is left for experts, by the same accounting as the plan's."""
    shape, decode_tokens = checkpoint.shape, spec.slots + spec.spec
    capacity, held = kv_capacity(spec.context), _decode_memory(spec, checkpoint, spec.kv_resident)
    decode_bytes = memory.buffer_bytes(shape, decode_tokens, capacity, spec.kv)
    most_bytes = memory.buffer_bytes(shape, spec.chunk, capacity, spec.kv, spec.kv_resident)

    free_bytes = max(0, card.free_bytes() - spec.reserve_bytes)
    room_bytes = free_bytes - held.dense_bytes - held.kv_bytes - held.buffer_bytes
    if card.runtime_bytes:
        room_bytes -= _card_workspace_bytes(spec, checkpoint)
    if (short := max(0, most_bytes - decode_bytes) - room_bytes) > 0:
        needed_gib, free_gib = (
            (x + card.runtime_bytes) / GIB for x in (free_bytes + short, free_bytes)
        )
        raise NoRoomError(
            f"The device needs {needed_gib:.3g} GiB for {_name(spec)}, before any experts, and has "
            f"{free_gib:.3g} free. Lower --context, --slots or --chunk."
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
    sizes = spec.end_layer - spec.first_layer, spec.slots, spec.spec, spec.context
    return int(memory.card_workspace_bytes(checkpoint.shape, *sizes, spec.kv))


def _decode_memory(spec: StageSpec, checkpoint: Checkpoint, kv_resident: int) -> StageMemory:
    return memory.stage_memory(
        checkpoint.shape,
        range(spec.first_layer, spec.end_layer),
        slots=spec.slots,
        context=spec.context,
        chunk=spec.slots + spec.spec,
        kv=spec.kv,
        spec=spec.spec,
        kv_tokens=spec.kv_tokens,
        kv_resident=kv_resident,
        prefills=False,
    )


def _name(spec: StageSpec) -> str:
    return f"layers {spec.first_layer}-{spec.end_layer - 1}"
