"""A stage spec is what the gateway asks a worker to hold. `worker.proto` documents each field."""

from dataclasses import dataclass
from typing import get_args

from evener.checkpoint.formats import Quantize
from evener.errors import InputError
from evener.pipeline.kv_pool import KvPool, kv_pool
from evener.planning.memory import KvFormat
from evener.planning.plan import MAX_DRAFTS
from evener.records import check_range

# Raise it in each release that changes worker.proto or step.proto. Peers must speak the same.
PROTOCOL_VERSION = 3
MAX_YARN_FACTOR = 64


@dataclass(frozen=True)
class StageSpec:
    pipeline_id: str
    model: str
    quantize: Quantize
    first_layer: int
    end_layer: int
    slots: int
    context: int
    kv: KvFormat
    next_worker: str
    overtake_share: float
    chunk: int
    cache_bytes: int = 0
    pcie_frac: float | None = None
    routing_counts: tuple[float, ...] = ()
    yarn_factor: float = 0.0
    spec: int = 0  # the most draft tokens in a decode step
    draft_cost: float = 0.0
    first_worker: str = ""
    draft: str = ""
    draft_layer_cost: float = 0.0
    priced_depth: int = 0
    attention_share: float = 0.0
    reserve_bytes: int = 0
    kv_tokens: int = 0
    kv_resident: int = 0
    disk_cache_bytes: int = 0
    run_id: str = ""
    keeps_on_disk: bool = False
    neighbours: tuple[str, ...] = ()
    ram_bytes: int | None = None
    mmproj: str = ""
    image_max_tokens: int = 0
    encodes_on_card: bool = False

    def __post_init__(self) -> None:
        check_formats(self.quantize, self.kv)
        if self.yarn_factor and not 1 <= self.yarn_factor <= MAX_YARN_FACTOR:
            raise InputError(f"yarn_factor must be 0, or from 1 to {MAX_YARN_FACTOR}.")
        check_range("spec", self.spec, 0, MAX_DRAFTS)
        check_range("draft_cost", self.draft_cost, 0, 1000)
        check_range("draft_layer_cost", self.draft_layer_cost, 0, 1000)
        if not 0 <= self.attention_share < 1:
            raise InputError("attention_share is a fraction below 1.")
        if not (self.slots and self.context and self.chunk):
            raise InputError("A stage needs slots, a context and a chunk size.")
        if not (0 <= self.overtake_share < 1 and 0 <= (self.pcie_frac or 0) <= 1):
            raise InputError("overtake_share and pcie_frac are fractions, the first below 1.")

    @property
    def pool(self) -> KvPool:
        """Return the size of the KV pool that this stage's slots share."""
        return kv_pool(self.slots, self.context, self.kv_tokens)


def check_formats(quantize: str, kv: str) -> None:
    for name, value, kind in (("quantize", quantize, Quantize), ("kv", kv, KvFormat)):
        if value not in get_args(kind):
            raise InputError(f"{name} is '{value}', not one of {', '.join(get_args(kind))}.")
