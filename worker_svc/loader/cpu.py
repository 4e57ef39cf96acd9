"""Load a stage on the CPU, with as many of its weights in RAM as fit."""

import dataclasses

import structlog

from evener.errors import NoRoomError
from evener.planning import memory
from evener.planning.memory import GIB
from worker_svc.backends.ggml.backend import GgmlBackend
from worker_svc.backends.ggml.cpu_prefill import CpuPrefill, load_for_prefill
from worker_svc.backends.ggml.experts.cpu_stage import TieredExperts
from worker_svc.backends.ggml.moe import ResidentExperts, StageExperts
from worker_svc.backends.ggml.workspace import Workspace
from worker_svc.backends.interface import Model
from worker_svc.hardware.devices import Cpu
from worker_svc.loader.parts import (
    StageParts,
    decode_memory,
    expert_bytes,
    layer_names,
    load_draft,
    load_experts,
    stage_tensors,
)

log = structlog.get_logger()


def load_on_cpu(stage: StageParts, cpu: Cpu, ram_bytes: int, free_bytes: int) -> list[GgmlBackend]:
    """Load a stage on the CPU, and return the back ends of its layers and of any draft layer.

    The weights may take `ram_bytes`, and experts beyond that are read from disk when needed. The KV
    cache must fit the host's `free_bytes`.
    """
    spec = stage.spec
    model = stage.model
    draft = stage.draft
    device = cpu.device
    kv_bytes = decode_memory(spec, stage.checkpoint, kv_resident=0).kv_bytes
    if kv_bytes > free_bytes:
        raise NoRoomError(
            f"The KV cache of {layer_names(spec)} needs {kv_bytes / GIB:.1f} GiB and the host has "
            f"{free_bytes / GIB:.1f} free. Lower --context or --slots."
        )
    dense_bytes = _dense_bytes(model, draft)
    weight_bytes = dense_bytes + expert_bytes(model)
    # Repacked weights cannot be paged out.
    holds_dense = dense_bytes <= ram_bytes
    holds_all = weight_bytes <= ram_bytes
    if not holds_dense:
        log.warning("the dense weights exceed the RAM for them, so they stay mapped, which is slow")
    # A prefill may use the mapped file too, if RAM holds that beside the repacked weights.
    prefill = CpuPrefill(model, may_map=2 * weight_bytes <= ram_bytes)
    loaded = load_for_prefill(model.dense_weights) if holds_dense and not holds_all else {}
    tensors = stage_tensors(spec, model, device, holds_dense, loaded, uses_file_cache=holds_all)
    tensors = dataclasses.replace(tensors, cpu_prefill=prefill)
    draft_backend = load_draft(spec, draft, tensors, device, holds_dense) if draft else None
    decode_tokens = spec.slots + spec.spec
    experts: StageExperts
    if holds_all or not model.experts:
        experts = ResidentExperts(load_experts(model, device, holds_all), prefill)
    else:
        stage.drop_from_file_cache()
        tokens = max(min(spec.chunk, memory.TILE_TOKENS), decode_tokens)
        left_bytes = ram_bytes - dense_bytes
        experts = TieredExperts(
            model, device, left_bytes, spec.routing_counts, tokens, stage.progress
        )
    main = GgmlBackend(model, tensors, experts, Workspace(device), decode_tokens, stage.meter)
    return [main, draft_backend(main.workspace, meter=stage.meter)] if draft_backend else [main]


def _dense_bytes(model: Model, draft: Model | None) -> int:
    """Return the size of the weights that are always loaded, among them a draft layer's experts."""
    weights = [*model.dense_weights, *(draft.dense_weights if draft else ())]
    nbytes = sum({weight.name: weight.nbytes for weight in weights}.values())
    return nbytes + (expert_bytes(draft) if draft else 0)
