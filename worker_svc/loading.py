"""Builds the stage that a gateway asks for."""

import dataclasses
import math

import structlog
import torch

from evener.checkpoint import Checkpoint, open_checkpoint
from evener.errors import InputError, NoRoomError
from evener.pipeline.stage_spec import StageSpec
from evener.planning.memory import (
    GIB,
    StageMemory,
    buffer_bytes_per_token,
    card_workspace_bytes,
    stage_memory,
)
from worker_svc.devices.interface import Card
from worker_svc.experts.offload import Allowance, Offload
from worker_svc.hardware import Hardware
from worker_svc.kernels.cpu.backend import CpuBackend
from worker_svc.meter import Meter
from worker_svc.models import ModelSlice
from worker_svc.places import Places
from worker_svc.probe.host import available_ram_bytes
from worker_svc.stage import Stage

log = structlog.get_logger()


def load_stage(spec: StageSpec, hardware: Hardware, link_gbps: float | None = None) -> Stage:
    checkpoint = open_checkpoint(spec.model, spec.quantize)
    if spec.yarn_factor:
        # A model that YaRN already stretches states the stretched length as its trained one.
        trained = checkpoint.config.trained_context
        factor = spec.yarn_factor * trained / (checkpoint.config.yarn_context or trained)
        yarn = {"rope_scaling": "yarn", "rope_factor": factor}
        checkpoint = dataclasses.replace(
            checkpoint, config=checkpoint.config.model_copy(update=yarn)
        )
    shape, layers = checkpoint.shape, range(spec.first_layer, spec.end_layer)
    if not layers or layers.stop > len(shape.layers):
        raise InputError(f"{shape.name} has {len(shape.layers)} layers, so not {_name(spec)}.")
    if hardware.card is None:
        return _on_host(spec, checkpoint, layers, hardware.threads)

    pairs = sum(shape.layers[layer].experts for layer in layers)
    counts = spec.routing_counts
    if len(counts) not in (0, pairs) or not all(0 <= count < math.inf for count in counts):
        raise InputError(f"routing_counts must be empty, or {pairs} counts for {_name(spec)}.")
    card, meter = hardware.card, Meter(hardware.card)
    card.release()
    allowance = _allowance(spec, checkpoint, layers, card, link_gbps or 0.0)
    experts = Offload(card, allowance, CpuBackend(hardware.threads).mixer, meter)
    model = ModelSlice(checkpoint, layers, hardware.backend(experts.add_layer), _places(spec))
    stage = Stage(model, meter, experts if pairs else None, spec.chunk)
    if pairs:
        experts.fill(counts)
    return stage


def is_out_of_memory(error: RuntimeError) -> bool:
    """Besides torch's allocator, the driver, Triton and cuBLAS each report it in their own way."""
    signs = "out of memory", "ALLOC_FAILED", "can't allocate memory"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def no_room(spec: StageSpec, error: RuntimeError) -> NoRoomError:
    # torch goes on to give the allocator's statistics and advice on tuning it.
    cause = ". ".join(str(error).split(". ")[:3])
    return NoRoomError(
        f"The device ran out of memory for {_name(spec)} ({cause}). Stop other programs that use "
        "it, or lower --chunk, --context, --slots or the worker's --memory-gib."
    )


def _on_host(spec: StageSpec, checkpoint: Checkpoint, layers: range, threads: int) -> Stage:
    free_bytes = available_ram_bytes()
    state_bytes = _fixed_memory(spec, checkpoint, layers).kv_bytes
    if state_bytes > free_bytes:
        raise NoRoomError(
            f"The KV cache of {_name(spec)} needs {state_bytes / GIB:.1f} GiB and the host has "
            f"{free_bytes / GIB:.1f} free. Lower --context or --slots."
        )
    # Repacked weights cannot be paged out, and this host's other workers may be repacking too.
    model_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    model_bytes += sum(x.widened_bytes for x in checkpoint.shape.layers)
    model_bytes -= checkpoint.shape.host_only_bytes
    repack = model_bytes + state_bytes < free_bytes
    if not repack:
        log.warning("the model exceeds free memory, so its weights stay mapped, which is slower")
    model = ModelSlice(checkpoint, layers, CpuBackend(threads, repack), _places(spec))
    return Stage(model, chunk=spec.chunk)


def _allowance(
    spec: StageSpec, checkpoint: Checkpoint, layers: range, card: Card, link_gbps: float
) -> Allowance:
    """What is left for experts, by the same accounting as the plan's."""
    fixed, decode_tokens = _fixed_memory(spec, checkpoint, layers), spec.slots + spec.spec
    per_token, free_bytes = buffer_bytes_per_token(checkpoint.shape), card.free_bytes()
    if card.memory.type == "cuda":
        free_bytes -= int(
            card_workspace_bytes(checkpoint.shape, len(layers), spec.slots, spec.spec)
        )
    room_bytes = free_bytes - fixed.dense_bytes - fixed.kv_bytes - fixed.buffer_bytes
    if (short := max(spec.chunk, decode_tokens) * per_token - room_bytes) > 0:
        raise NoRoomError(
            f"The device needs {(free_bytes + short) / GIB:.3g} GiB for {_name(spec)}, before any "
            f"experts, and has {free_bytes / GIB:.3g} free. Lower --context, --slots or --chunk."
        )
    return Allowance(
        spec.cache_bytes,
        room_bytes,
        per_token,
        decode_tokens,
        spec.chunk,
        link_gbps,
        spec.pcie_frac,
    )


def _fixed_memory(spec: StageSpec, checkpoint: Checkpoint, layers: range) -> StageMemory:
    """All but a step's buffers."""
    sizes = {"slots": spec.slots, "context": spec.context, "chunk": 0, "spec": spec.spec}
    return stage_memory(checkpoint.shape, layers, kv=spec.kv, **sizes)


def _places(spec: StageSpec) -> Places:
    return Places(spec.slots, spec.context, spec.kv, spec.spec)


def _name(spec: StageSpec) -> str:
    return f"layers {spec.first_layer}-{spec.end_layer - 1}"
