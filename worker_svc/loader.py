"""Builds the stage that a gateway asks for, within the memory that its plan counted on."""

import dataclasses
import gc
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import structlog

from evener.checkpoint import Checkpoint, open_checkpoint
from evener.checkpoint.draft import DraftSearch
from evener.checkpoint.fingerprint import fingerprint
from evener.errors import InputError, NoRoomError
from evener.models.layers.rope import stretched
from evener.models.model_slice import DraftSlice, ModelSlice
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step, StepLimits
from evener.planning import memory
from evener.planning.memory import GIB, StageMemory, kv_capacity
from evener.planning.misses import default_pcie_frac
from worker_svc.backends.batch import Batch
from worker_svc.backends.ggml.backend import Executors, GgmlBackend
from worker_svc.backends.ggml.cpu_prefill import CpuPrefill
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.moe import ResidentExperts
from worker_svc.backends.ggml.ops import StageTensors
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.tensor import PlacedTensor
from worker_svc.backends.ggml.weights import load_weights
from worker_svc.backends.interface import Backend, Model, OutOfMemoryError
from worker_svc.backends.storage import EmbeddingTables
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.proposer import DraftPolicy
from worker_svc.hardware import Gpu, Hardware, TorchDevice
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.meter import Meter
from worker_svc.model_runner import ModelRunner
from worker_svc.offload.host_experts import HostExperts
from worker_svc.offload.offload import ExpertBudget, Offload
from worker_svc.probe.host import available_ram_bytes

log = structlog.get_logger()

# Left free on a real card after the warm-up: for the rings, decode's graphs and more scratch.
_SPARE_BYTES = (
    memory.PREFETCH_RING_BYTES + memory.MISS_RING_BYTES + memory.DECODE_BAY_BYTES + 128 * 2**20
)
_MOST_PINNED_SHARE = 0.75  # of free RAM, since pinned pages cannot make way for anything else


def load_stage(
    spec: StageSpec,
    hardware: Hardware,
    link_gbps: float | None = None,
    disk: DiskCache | None = None,
) -> ModelRunner:
    checkpoint = _stretched(open_checkpoint(spec.model, spec.quantize), spec.yarn_factor)
    return load_layers(spec, checkpoint, hardware, link_gbps, disk)


def load_layers(
    spec: StageSpec,
    checkpoint: Checkpoint,
    hardware: Hardware,
    link_gbps: float | None = None,
    disk: DiskCache | None = None,
) -> ModelRunner:
    config, layers = checkpoint.config, range(spec.first_layer, spec.end_layer)
    if not layers or layers.stop > config.layers:
        name = checkpoint.shape.name
        raise InputError(f"{name} has {config.layers} layers, so not {_name(spec)}.")
    if spec.kv_resident:
        memory.check_kv_resident(checkpoint.shape, spec.kv_resident, spec.spec)
    family, meter = checkpoint.family, Meter()
    checkpoint, draft = (
        _with_draft(checkpoint, spec) if layers.stop == config.layers else (checkpoint, None)
    )
    feeds = family.draft(config) if draft and family.draft else None
    model = ModelSlice(family, config, checkpoint.tensors, layers, feeds)

    backends: Sequence[Backend]  # the model's, and the draft layer's
    if isinstance(hardware, TorchDevice):
        from worker_svc.backends.reference import TorchBackend  # imports torch

        sizes = spec.slots, kv_capacity(spec.context), spec.kv, hardware.name
        backends = [TorchBackend(each, *sizes) for each in (model, draft) if each]
    elif isinstance(hardware, Gpu):
        backends = _on_card(spec, checkpoint, model, draft, hardware, link_gbps or math.inf, meter)
    else:
        backends = _on_cpu(spec, checkpoint, model, draft, hardware.device, meter)
    width = 0 if model.is_first else config.streams * config.hidden
    limits = StepLimits(
        spec.slots, spec.context, spec.chunk, config.vocabulary, spec.spec, width, spec.pool
    )
    drafts = DraftPolicy(spec.spec, spec.draft_cost, spec.draft_layer_cost)
    mtp = MtpDrafter(draft, backends[1]) if draft else None
    disk = disk or _disk_cache(spec, backends[0])
    return ModelRunner(model, backends[0], limits, meter, drafts, mtp, disk)


def no_room(spec: StageSpec, error: OutOfMemoryError) -> NoRoomError:
    return NoRoomError(
        f"The device ran out of memory for {_name(spec)} ({error}). Stop other programs that use "
        "it, or lower --chunk, --context, --slots or the worker's --memory-gib."
    )


def _disk_cache(spec: StageSpec, backend: Backend) -> DiskCache | None:
    if not spec.disk_cache_bytes:
        return None
    checkpoint = fingerprint(spec.model, fetch=True)
    row_order = "ggml" if isinstance(backend, GgmlBackend) else "torch"  # their windows differ
    identity = checkpoint.structure, checkpoint.weights, spec.quantize, spec.yarn_factor, spec.kv
    return DiskCache(repr((*identity, row_order)), spec.disk_cache_bytes, spec.disk_cache_scope)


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
    device: GgmlDevice,
    meter: Meter,
) -> list[GgmlBackend]:
    free_bytes, kv_bytes = available_ram_bytes(), _decode_memory(spec, checkpoint, 0).kv_bytes
    if kv_bytes > free_bytes:
        raise NoRoomError(
            f"The KV cache of {_name(spec)} needs {kv_bytes / GIB:.1f} GiB and the host has "
            f"{free_bytes / GIB:.1f} free. Lower --context or --slots."
        )
    # Repacked weights cannot be paged out, and this host's other workers may be repacking too.
    model_bytes = _model_bytes(checkpoint)
    fits_ram = model_bytes + kv_bytes < free_bytes
    if not fits_ram:
        log.warning("the model exceeds free memory, so its weights stay mapped, which is slower")
    may_map, executors = 2 * model_bytes + kv_bytes < free_bytes, Executors(device)
    prefill = CpuPrefill(model, may_map)
    tensors = dataclasses.replace(stage_tensors(spec, model, device, fits_ram), cpu_prefill=prefill)
    experts = ResidentExperts(_load_experts(model, device, fits_ram), prefill)
    main = GgmlBackend(model, tensors, experts, executors, spec.slots + spec.spec, meter)
    return [
        main,
        *([_draft_backend(spec, draft, tensors, executors, meter, fits_ram)] if draft else []),
    ]


def _on_card(
    spec: StageSpec,
    checkpoint: Checkpoint,
    model: Model,
    draft: Model | None,
    card: Gpu,
    link_gbps: float,
    meter: Meter,
) -> list[GgmlBackend]:
    pairs, counts = len(model.experts) * model.config.experts, spec.routing_counts
    if len(counts) not in (0, pairs) or not all(0 <= count < math.inf for count in counts):
        raise InputError(f"routing_counts must be empty, or {pairs} counts for {_name(spec)}.")
    gc.collect()  # an earlier stage's memory
    budget = _expert_budget(spec, checkpoint, card, link_gbps)
    tensors = stage_tensors(spec, model, card.device)
    executors = Executors(card.device)
    drafting = [_draft_backend(spec, draft, tensors, executors, meter)] if draft else []
    layers = [HostExperts(stored, card.device) for stored in model.experts.values()]
    _pin_experts(layers, checkpoint, budget)  # now, since their page tables take the card's memory

    def backend(budget: ExpertBudget, executors: Executors, meter: Meter) -> GgmlBackend:
        offload = partial(Offload, model, layers, card.uploader, executors, budget, counts, meter)
        experts = offload() if model.experts else ResidentExperts({})
        return GgmlBackend(model, tensors, experts, executors, budget.max_decode_tokens, meter)

    if not card.device.is_host:
        # CUDA's own scratch lies outside ggml's accounts, and running out of it ends the process.
        # So it grows to its largest first, and the cache gets what is left.
        uncached = dataclasses.replace(budget, cache_bytes=0)
        _warm_up(backend(uncached, Executors(card.device), Meter()), model, spec)
        gc.collect()
        spare_bytes = _SPARE_BYTES + spec.reserve_bytes
        room_bytes = min(budget.room_bytes, card.device.free_bytes() - spare_bytes)
        budget = dataclasses.replace(budget, room_bytes=room_bytes)
    return [backend(budget, executors, meter), *drafting]


def _pin_experts(
    layers: Sequence[HostExperts], checkpoint: Checkpoint, budget: ExpertBudget
) -> None:
    """If any can miss, and RAM holds the whole model: the host's other workers may pin theirs."""
    if sum(x.nbytes for x in layers) > budget.cache_bytes_beside(budget.most_buffer_bytes):
        fits_ram = _model_bytes(checkpoint) < _MOST_PINNED_SHARE * available_ram_bytes()
        is_pinned = fits_ram and all(layer.pin() for layer in layers)
        log.info("experts stay on the host", pinned=is_pinned, fits_ram=fits_ram)


def _model_bytes(checkpoint: Checkpoint) -> int:
    """But for the tables of which a token reads only a few rows."""
    nbytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    return nbytes - checkpoint.shape.host_only_bytes


def _draft_backend(
    spec: StageSpec,
    draft: Model,
    main: StageTensors,
    executors: Executors,
    meter: Meter,
    fits_ram: bool = False,
) -> GgmlBackend:
    """It holds all its experts, and shares the head and the scratch memory with the stage."""
    device = executors.decode.device
    window = 2 * spec.spec  # a pass runs the accepted drafts again, before its own
    tensors = stage_tensors(spec, draft, device, fits_ram, loaded=main.weights, drafts=window)
    experts = ResidentExperts(_load_experts(draft, device, fits_ram))
    return GgmlBackend(draft, tensors, experts, executors, spec.slots + window, meter)


def _load_experts(model: Model, device: GgmlDevice, fits_ram: bool) -> dict[str, PlacedTensor]:
    return load_weights(device, [*itertools.chain(*model.experts.values())], fits_ram)


def stage_tensors(
    spec: StageSpec,
    model: Model,
    device: GgmlDevice,
    fits_ram: bool = False,
    loaded: Mapping[str, PlacedTensor] | None = None,
    drafts: int = 0,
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
    return StageTensors(weights, EmbeddingTables(model.tensors), caches)


def largest_chunk(spec: StageSpec) -> Batch:
    """One at the very end of a slot's context."""
    tokens = min(spec.chunk, spec.context)
    step = Step(0, Lane.LONG, (Row(0, spec.context - tokens, [0] * tokens),))
    return Batch(step, [spec.pool.capacity], lambda _, n: np.zeros((tokens, n + 1), np.int64))


def _warm_up(backend: GgmlBackend, model: Model, spec: StageSpec) -> None:
    """Run the largest chunk as far as the first layer of each kind."""
    first_of_kind = {key.name: key.layer for key in reversed(model.caches)}
    first_of_kind["experts"] = min(model.experts, default=0)
    layers = backend.forward(largest_chunk(spec), None)
    for _ in range(model.layers.start, max(first_of_kind.values()) + 1):
        next(layers, None)
    layers.close()
    backend.close()


def _expert_budget(
    spec: StageSpec, checkpoint: Checkpoint, card: Gpu, link_gbps: float
) -> ExpertBudget:
    """What is left for experts, by the same accounting as the plan's."""
    shape, decode_tokens = checkpoint.shape, spec.slots + spec.spec
    capacity, held = kv_capacity(spec.context), _decode_memory(spec, checkpoint, spec.kv_resident)
    buffer_bytes = partial(memory.buffer_bytes, shape, kv=spec.kv, kv_resident=spec.kv_resident)
    decode_bytes = memory.buffer_bytes(shape, decode_tokens, capacity, spec.kv)
    most_bytes = buffer_bytes(spec.chunk, capacity)

    free_bytes = max(0, card.free_bytes() - spec.reserve_bytes)
    room_bytes = free_bytes - held.dense_bytes - held.kv_bytes - held.buffer_bytes
    if card.runtime_bytes:
        layers = spec.end_layer - spec.first_layer
        room_bytes -= int(memory.card_workspace_bytes(shape, layers, spec.slots, spec.spec))
    if (short := max(0, most_bytes - decode_bytes) - room_bytes) > 0:
        needed_gib, free_gib = (
            (x + card.runtime_bytes) / GIB for x in (free_bytes + short, free_bytes)
        )
        raise NoRoomError(
            f"The device needs {needed_gib:.3g} GiB for {_name(spec)}, before any experts, and has "
            f"{free_gib:.3g} free. Lower --context, --slots or --chunk."
        )
    # The plan counts a chunk's buffers in place of decode's, which then lie in the runtime.
    beside_bytes = decode_bytes + (memory.SHORT_PREFILL_BYTES if card.runtime_bytes else 0)
    return ExpertBudget(
        cache_bytes=min(spec.cache_bytes, room_bytes),
        room_bytes=room_bytes + beside_bytes,
        buffer_bytes=buffer_bytes,
        most_buffer_bytes=most_bytes,
        chunk=spec.chunk,
        max_decode_tokens=decode_tokens,
        link_gbps=link_gbps,
        pcie_frac=default_pcie_frac(link_gbps) if spec.pcie_frac is None else spec.pcie_frac,
    )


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
