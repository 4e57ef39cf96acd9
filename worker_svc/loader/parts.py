"""The CPU and a card load these parts of a stage alike."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from evener.checkpoint import Checkpoint
from evener.pipeline.stage_spec import StageSpec
from evener.planning import memory
from evener.planning.memory import StageMemory
from worker_svc.backends.disk import drop_from_file_cache
from worker_svc.backends.ggml.backend import GgmlBackend
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.moe import ResidentExperts
from worker_svc.backends.ggml.ops import StageTensors
from worker_svc.backends.ggml.stage_caches import StageCaches
from worker_svc.backends.ggml.tensor import PlacedTensor
from worker_svc.backends.ggml.weights import load_weights
from worker_svc.backends.interface import Model
from worker_svc.backends.progress import Progress
from worker_svc.backends.storage import EmbeddingTables
from worker_svc.meter import Meter


@dataclass(frozen=True)
class StageParts:
    """These describe the stage that is to be loaded, and take its reports."""

    spec: StageSpec
    checkpoint: Checkpoint
    model: Model
    draft: Model | None
    meter: Meter
    progress: Progress

    def drop_from_file_cache(self) -> None:
        """Evict the model's files from the system's page cache, but for pages that are mapped."""
        models = filter(None, (self.model, self.draft))
        for file in {tensor.file for model in models for tensor in model.tensors.values()}:
            drop_from_file_cache(file)


def expert_bytes(model: Model) -> int:
    return sum(part.nbytes for experts in model.experts.values() for part in experts)


def load_draft(
    spec: StageSpec, draft: Model, main: StageTensors, device: GgmlDevice, fits_ram: bool = False
) -> partial[GgmlBackend]:
    """Load a draft (MTP) layer with all its experts, and return a constructor of its back end.

    The constructor still needs the stage's workspace and meter. Weights that `main` has, such as
    the LM head, are shared. With `fits_ram`, a CPU holds the weights in RAM instead of only mapping
    them.
    """
    window = 2 * spec.spec  # a pass runs the accepted drafts again, before its own
    tensors = stage_tensors(spec, draft, device, fits_ram, loaded=main.weights, drafts=window)
    experts = ResidentExperts(load_experts(draft, device, fits_ram))
    return partial(GgmlBackend, draft, tensors, experts, max_decode_tokens=spec.slots + window)


def load_experts(model: Model, device: GgmlDevice, fits_ram: bool) -> dict[str, PlacedTensor]:
    """Load all the model's experts on the device, and return the tensors by name.

    With `fits_ram`, a CPU repacks them or pages them in now. Otherwise it only maps their file.
    """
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
    """Load the dense weights that are not yet `loaded`, and allocate the caches.

    With `fits_ram`, a CPU holds the weights in RAM instead of only mapping them. `drafts` is the
    most draft tokens that the caches allow for in a row, and 0 takes `spec.spec`. Without
    `uses_file_cache`, embedding tables keep little of themselves in the page cache.
    """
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
    missing = [weight for weight in model.dense_weights if weight.name not in weights]
    weights |= load_weights(device, missing, fits_ram)
    return StageTensors(weights, EmbeddingTables(model.tensors, uses_file_cache), caches)


def decode_memory(spec: StageSpec, checkpoint: Checkpoint, kv_resident: int) -> StageMemory:
    """Return the memory that the stage takes while it only decodes.

    `kv_resident` is how many tokens of a slot's sparse-attention KV cache stay on a card, with the
    whole in RAM. 0 keeps all on the device.
    """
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


def layer_names(spec: StageSpec) -> str:
    return f"layers {spec.first_layer}-{spec.end_layer - 1}"
