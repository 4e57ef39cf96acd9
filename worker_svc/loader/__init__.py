"""Build the stage that a gateway asks for, within the memory that its plan counted on."""

import dataclasses
import math
from collections.abc import Sequence

import structlog

from evener.checkpoint import Checkpoint, open_checkpoint
from evener.checkpoint.draft import DraftSearch
from evener.errors import InputError, NoRoomError
from evener.models.layers.rope import with_yarn
from evener.models.model_slice import DraftSlice, ModelSlice
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import StepLimits
from evener.planning import memory
from evener.planning.memory import kv_capacity
from evener.planning.misses import WIDE_LINK_GBPS
from evener.planning.ram import budget_bytes
from worker_svc.backends.ggml.experts.stored import WholeStacks
from worker_svc.backends.interface import Backend, Model, OutOfMemoryError
from worker_svc.backends.progress import Progress
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.drafting.policy import DraftPolicy
from worker_svc.hardware.devices import Cpu, Gpu, Hardware, TorchDevice
from worker_svc.hardware.host import available_ram_bytes
from worker_svc.kv.disk_cache import DiskCache
from worker_svc.loader.card import load_on_card, release_earlier_stage
from worker_svc.loader.cpu import load_on_cpu
from worker_svc.loader.parts import (
    StageParts,
    layer_names,
)
from worker_svc.meter import Meter
from worker_svc.model_runner import ModelRunner

log = structlog.get_logger()

_ONLY_LOGGED = Progress()


def load_stage(
    spec: StageSpec,
    hardware: Hardware,
    link_gbps: float | None = None,
    disk: DiskCache | None = None,
    kept: WholeStacks | None = None,
    progress: Progress = _ONLY_LOGGED,
) -> ModelRunner:
    """Open the model's checkpoint, load the stage that `spec` describes, and return its runner.

    `link_gbps` is a card's measured upload rate, and `disk` stores conversations. `kept` holds the
    experts that an earlier stage left in RAM: a card's stage reuses those of its own layers, and
    adds the rest.
    """
    checkpoint = _with_yarn(open_checkpoint(spec.model, spec.quantize), spec.yarn_factor)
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
    """Load the stage that `spec` describes from an open checkpoint, and return its runner.

    `link_gbps` is a card's measured upload rate, and `disk` stores conversations. `kept` holds the
    experts that an earlier stage left in RAM: a card's stage reuses those of its own layers, and
    adds the rest.
    """
    config = checkpoint.config
    layers = range(spec.first_layer, spec.end_layer)
    if not layers or layers.stop > config.layers:
        name = checkpoint.shape.name
        raise InputError(f"{name} has {config.layers} layers, so not {layer_names(spec)}.")
    checkpoint.shape.check_cuts([layers.start])
    if spec.kv_resident:
        memory.check_kv_resident(checkpoint.shape, spec.kv_resident, spec.spec)
    family = checkpoint.family
    draft = None
    if layers.stop == config.layers:
        checkpoint, draft = _with_draft(checkpoint, spec)
    draft_to_feed = family.draft(config) if draft and family.draft else None
    model = ModelSlice(family, config, checkpoint.tensors, layers, draft_to_feed)
    counts = spec.routing_counts
    experts = len(model.experts) * model.config.experts
    if len(counts) not in (0, experts) or not all(0 <= count < math.inf for count in counts):
        raise InputError(
            f"routing_counts must be empty, or {experts} counts for {layer_names(spec)}."
        )

    meter = Meter()
    stage = StageParts(spec, checkpoint, model, draft, meter, progress)
    backends = _backends(stage, hardware, link_gbps or WIDE_LINK_GBPS, {} if kept is None else kept)
    input_width = 0 if model.is_first else math.prod(model.residual_shape(1))
    limits = StepLimits(
        spec.slots, spec.context, spec.chunk, config.vocabulary, spec.spec, input_width, spec.pool
    )
    drafts = DraftPolicy(
        spec.spec, spec.draft_cost, spec.draft_layer_cost, spec.priced_depth, spec.attention_share
    )
    mtp = MtpDrafter(draft, backends[1]) if draft else None
    return ModelRunner(model, backends[0], limits, meter, drafts, mtp, disk)


def no_room(spec: StageSpec, error: OutOfMemoryError) -> NoRoomError:
    return NoRoomError(
        f"The device ran out of memory for {layer_names(spec)} ({error}). Stop other programs that "
        "use it, or lower --chunk, --context, --slots or the worker's --memory-gib."
    )


def _backends(
    stage: StageParts, hardware: Hardware, link_gbps: float, kept: WholeStacks
) -> Sequence[Backend]:
    """Load the weights, and return the back ends of the stage's layers and of any draft layer.

    Only a card uses `link_gbps`, and `kept`, the experts that an earlier stage left in RAM.
    """
    spec = stage.spec
    if isinstance(hardware, TorchDevice):
        from worker_svc.backends.reference import TorchBackend  # imports torch

        return [
            TorchBackend(model, spec.slots, kv_capacity(spec.context), spec.kv, hardware.name)
            for model in filter(None, (stage.model, stage.draft))
        ]
    if isinstance(hardware, Gpu):
        release_earlier_stage(kept, stage.model)
        kept_bytes = sum(stack.nbytes for stack in kept.values())
        ram_bytes = _ram_bytes(spec, hardware, available_ram_bytes() + kept_bytes)
        return load_on_card(stage, hardware, ram_bytes, link_gbps, kept)
    free_bytes = available_ram_bytes()
    return load_on_cpu(stage, hardware, _ram_bytes(spec, hardware, free_bytes), free_bytes)


def _with_draft(checkpoint: Checkpoint, spec: StageSpec) -> tuple[Checkpoint, Model | None]:
    """Find the model's draft (MTP) layer, and return the checkpoint and that layer, or None.

    The returned checkpoint's shape includes the layer, so that memory is counted as the plan did.
    """
    if not (spec.spec and spec.draft):
        return checkpoint, None
    search = DraftSearch(spec.model, checkpoint.family, checkpoint.config, spec.quantize)
    if not (found := search.open(spec.draft)):
        log.warning("this host lacks the model's draft layer, so drafts come from lookups alone")
        return checkpoint, None
    shape = dataclasses.replace(checkpoint.shape, draft_layer=search.shape(spec.draft))
    draft = DraftSlice(checkpoint.family, found.config, {**checkpoint.tensors, **found.tensors})
    return dataclasses.replace(checkpoint, shape=shape), draft


def _with_yarn(checkpoint: Checkpoint, yarn_factor: float) -> Checkpoint:
    if not yarn_factor:
        return checkpoint
    config = with_yarn(checkpoint.config, yarn_factor, checkpoint.shape.name)
    return dataclasses.replace(checkpoint, config=config)


def _ram_bytes(spec: StageSpec, hardware: Cpu | Gpu, free_bytes: int) -> int:
    """Return the RAM planned for the stage's weights, or less if this host now has less free."""
    own_bytes = budget_bytes(free_bytes, hardware.ram_gib)
    return own_bytes if spec.ram_bytes is None else min(spec.ram_bytes, own_bytes)
