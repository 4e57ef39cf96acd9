"""Define the planner's requests and answers, and parse the flags that fill them in."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from evener.errors import InputError
from evener.planning.inventory import Inventory
from evener.planning.memory import KvFormat, StageMemory
from evener.planning.model_shape import ModelShape
from evener.planning.profile import Profile
from evener.records import NO_UNKNOWN_KEYS, check_fields, check_range

ObjectiveName = Literal["decode", "prompt", "interactive", "workload"]
CostModelName = Literal["physical", "reference"]
EngineName = Literal["evener", "strata", "llama.cpp"]

FORMAT_VERSION = 1
MAX_LAYERS = 160
MAX_TOKENS = 2**24
MAX_DRAFTS = 16  # draft tokens in a decode step
AUTO_DRAFTS = 4  # those of `--spec auto`

_Tokens = Annotated[int | None, Field(ge=1, le=MAX_TOKENS)]
_Share = Annotated[float | None, Field(ge=0, le=1)]
_RamGib = Annotated[float | None, Field(ge=0, le=2**20)]


@dataclass(frozen=True)
class Reserve:
    """A reserve is memory to leave free on a card, beyond what it has in use already."""

    gib: float = 0.0
    device: str = ""  # empty means every card that no other reserve names

    def __post_init__(self) -> None:
        check_range("--reserve-gib", self.gib, 0, 1024)


@dataclass(frozen=True)
class PlanOptions:
    __pydantic_config__ = NO_UNKNOWN_KEYS

    devices: tuple[str, ...] = ()  # exactly these, in this order; none means search
    split: tuple[int, ...] | None = None  # the first layer of each later stage
    objective: ObjectiveName = "interactive"
    decode_tolerance: Annotated[float, Field(ge=0, le=100)] = 0.0
    cost_model: CostModelName = "physical"
    slots: Annotated[int | None, Field(ge=1, le=1024)] = None  # None is the engine's: Evener's is 4
    context: _Tokens = None  # the longest conversation; None lets the planner choose
    chunk: Annotated[int | None, Field(ge=1, le=2**17)] = None  # None means search
    kv: KvFormat = "f16"
    prompt_tokens: _Tokens = None  # None is half the context
    output_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 512
    pcie_frac: _Share = None  # the share of decode misses sent over the link
    engine: EngineName = "evener"
    kv_resident: _Tokens = None  # tokens of each slot whose KV stays on the card
    top: Annotated[int, Field(ge=1, le=50)] = 5
    use_all_devices: bool = False
    spec: Annotated[int, Field(ge=0, le=MAX_DRAFTS)] = 0  # the most draft tokens in a step
    max_context: bool = False  # with no `context`: the longest that fits, up to the trained one
    reserve_gib: tuple[Reserve, ...] = ()
    # The size of llama.cpp's expert cache, over all cards. None means search.
    moe_cache_mib: Annotated[int | None, Field(ge=0, le=2**24)] = None
    auto_spec: bool = False  # in place of `spec`: drafts where they are predicted to pay
    # The size of the slots' KV pool. None is all their contexts, if those fit well.
    kv_tokens: Annotated[int | None, Field(ge=1, le=1024 * MAX_TOKENS)] = None
    park_gib: _RamGib = None  # RAM for parked conversations; None follows the hosts' RAM
    snapshot_gib: _RamGib = None  # RAM for the slots' snapshots; likewise

    def __post_init__(self) -> None:
        check_fields(self, lambda name: "--" + name.replace("_", "-"))
        if len(set(self.devices)) < len(self.devices):
            raise InputError("--devices names a device twice. Each device holds one stage.")
        if len({reserve.device for reserve in self.reserve_gib}) < len(self.reserve_gib):
            raise InputError("--reserve-gib gives two sizes for one card. Write 2, or gpu0=2.")
        if self.context:
            self.check_pool(self.context)

    def check_pool(self, context: int) -> None:
        """Refuse a KV pool that cannot hold one conversation of this context."""
        if self.kv_tokens and self.kv_tokens < context:
            raise InputError(
                f"--kv-tokens {self.kv_tokens} cannot hold one conversation of --context "
                f"{context}. Raise the pool, or lower the context."
            )

    @property
    def max_drafts(self) -> int:
        return AUTO_DRAFTS if self.auto_spec else self.spec

    def reserved_gib(self, card: str) -> float:
        """Return the GiB to leave free on this card: its own --reserve-gib, or the general one."""
        by_id = {reserve.device: reserve.gib for reserve in self.reserve_gib}
        return by_id.get(card, by_id.get("", 0.0))


@dataclass(frozen=True)
class PlanRequest:
    inventory: Inventory
    shape: ModelShape
    options: PlanOptions = PlanOptions()
    profile: Profile = field(default_factory=Profile)


@dataclass(frozen=True)
class StagePlan:
    device: str
    name: str
    host: str
    first_layer: int
    end_layer: int  # exclusive
    memory: StageMemory  # at its fullest: the whole KV pool in use, during prefill
    free_bytes: int  # what the device has for it; 0 for a CPU whose RAM is unknown
    cache_bytes: int  # experts held while decoding, when a chunk's buffers are given back
    experts: int  # (layer, expert) pairs in its layers
    cached_experts: int
    host_expert_layers: tuple[int, ...]  # for an engine that places whole layers' experts
    hit_rate: float
    link_gbps: float | None  # None for a device without a link
    link_scale: float
    prompt_ms: float  # one prefill chunk
    decode_ms: float  # one step of one slot
    prompt_limit: str  # the largest part of prompt_ms: compute, link, disk, KV or hand-off
    decode_limit: str  # the largest part of decode_ms: compute, misses, disk, KV or hand-off
    host_kv_bytes: int = 0  # under --kv-resident: its keys and values in the host's RAM
    snapshot_bytes: int = 0  # the most of the host's RAM that its slots' snapshots take
    parked_bytes: int = 0  # and its parked conversations
    fast_paths: tuple[str, ...] = ()  # those of Evener's own kernels that it is priced with
    ram_bytes: int | None = None  # its share of the host's RAM for weights, if that is known
    disk_experts: int = 0  # pairs that neither its device nor that RAM holds

    @property
    def conversation_bytes(self) -> int:
        """Return the host RAM that the stage takes beside `memory`, which cannot be paged out."""
        return self.host_kv_bytes + self.snapshot_bytes + self.parked_bytes


@dataclass(frozen=True)
class SpeedRange:
    """A measured speed is likely to lie in this range of tok/s. Both ends are 0 if unknown."""

    low: float = 0.0
    high: float = 0.0


@dataclass(frozen=True)
class Plan:
    devices: tuple[str, ...]
    split: tuple[int, ...]
    chunk: int
    prompt_tps: float  # prefill
    decode_tps: float  # of one slot decoding alone
    workload_s: float  # prompt_tokens in and output_tokens out on every slot
    bottleneck: str  # what sets the prefill speed
    stages: tuple[StagePlan, ...]
    draft_cost: float = 0.0  # the time that a drafted token adds, as a share of a one-token step's
    prompt_range: SpeedRange = SpeedRange()
    decode_range: SpeedRange = SpeedRange()
    draft_layer_cost: float = 0.0  # likewise, of a pass through the draft layer; 0 if none is held
    drafted_tps: float = 0.0  # decode with that layer, if its drafts are accepted as is typical
    max_snapshots: int = 0  # of one conversation
    park_bytes: int = 0  # over all stages
    attention_share: float = 0.0  # of a one-token step's time, after the prompt; 0 without drafts

    @property
    def headline_tps(self) -> float:
        """Return the decode speed with the draft layer, if the plan has one, and else without."""
        return max(self.decode_tps, self.drafted_tps)

    def speeds_over(self, other: "Plan") -> tuple[float, float]:
        """Return the ratios of this plan's speeds to `other`'s: prefill, and undrafted decode."""
        return self.prompt_tps / other.prompt_tps, self.decode_tps / other.decode_tps


@dataclass(frozen=True)
class EncoderPlan:
    device: str  # whose worker runs the vision encoder
    is_on_card: bool  # if not, it runs on the CPU of that device's host
    memory_bytes: int  # set aside for it, of the card or of the host's RAM


@dataclass(frozen=True)
class Ranking:
    plans: tuple[Plan, ...]  # best first
    model: str
    objective: ObjectiveName
    cost_model: CostModelName
    engine: EngineName
    context: int
    slots: int
    prompt_tokens: int
    output_tokens: int
    exact: bool  # the first plan is proven best under the cost model
    warnings: tuple[str, ...] = ()
    estimates: tuple[str, ...] = ()  # every figure that was neither measured nor stated
    advice: tuple[str, ...] = ()
    calibrated: tuple[str, ...] = ()  # devices whose figures were corrected by timings
    spec: int = 0
    left_out: tuple[str, ...] = ()  # why the first plan does without a device
    kv_tokens: int = 0  # the KV pool that the slots share, padded; 0 means every slot's context
    kv_resident: int = 0  # the tokens of each slot whose KV stays on a card; 0 means all
    moe_cache_mib: int = 0  # llama.cpp's expert cache, over all cards
    encoder: EncoderPlan | None = None  # of the first plan


class RigOutcome(NamedTuple):
    inventory: Inventory
    ranking: Ranking | None  # None if nothing fits


def ranking_json(ranking: Ranking) -> dict[str, Any]:
    def lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in items}

    return {"version": FORMAT_VERSION, **dataclasses.asdict(ranking, dict_factory=lists)}


def strata_slots(slots: int, stage_count: int) -> int:
    """Return how many of the `slots` asked for the Strata engine would really run.

    It divides them into equal groups, at most one for each stage, and runs up to 8 in a group.
    """
    groups = max(count for count in range(1, stage_count + 1) if slots % count == 0)
    return min(slots, 8 * groups)


def parse_split(text: str) -> tuple[int, ...] | None:
    """Read `--layer-split`. `auto` gives None."""
    if text.strip().lower() == "auto":
        return None
    try:
        split = tuple(int(part) for part in text.split(","))
    except ValueError:
        raise InputError(
            f"--layer-split '{text:.60}' is not a split. Write auto, or the first layer of each "
            "later stage, as in 24 or 12,24,36."
        ) from None
    _check_rising(split)
    return split


def parse_context(text: str) -> dict[str, Any]:
    """Read `--context`, as the fields of `PlanOptions` that it sets."""
    if text.strip().lower() == "max":
        return {"context": None, "max_context": True}
    try:
        return {"context": int(text), "max_context": False}
    except ValueError:
        raise InputError(f"--context is '{text:.60}'. Write a number of tokens, or max.") from None


def parse_spec(text: str) -> dict[str, Any]:
    """Read `--spec`, the most draft tokens in a step, as the `PlanOptions` fields it sets."""
    if text.strip().lower() == "auto":
        return {"spec": 0, "auto_spec": True}
    try:
        return {"spec": int(text), "auto_spec": False}
    except ValueError:
        raise InputError(f"--spec is '{text:.60}'. Write a number of drafts, or auto.") from None


def parse_reserves(text: str) -> tuple[Reserve, ...]:
    """Read `--reserve-gib`, the VRAM to leave free on every card or on named ones."""
    parts = (part.rpartition("=") for part in text.split(","))
    try:
        return tuple(Reserve(float(gib), device.strip()) for device, _, gib in parts)
    except ValueError:
        raise InputError(
            f"--reserve-gib is '{text:.60}'. Write GiB for every card, as in 1.5, or for some, "
            "as in gpu0=2,gpu1=0.5."
        ) from None


def check_split(split: tuple[int, ...], layer_count: int, stage_count: int | None) -> None:
    """Refuse a split that does not fit the model's layers, or the number of stages if given."""
    _check_rising(split)
    if split and split[-1] >= layer_count:
        raise InputError(
            f"--layer-split {format_split(split)} is past the model's last layer, "
            f"{layer_count - 1}. Use layers from 1 to {layer_count - 1}."
        )
    if stage_count is not None and len(split) + 1 != stage_count:
        raise InputError(
            f"--layer-split {format_split(split)} makes {len(split) + 1} stages for "
            f"{stage_count} {'device' if stage_count == 1 else 'devices'}. "
            "Give one layer for each device after the first."
        )


def format_split(split: tuple[int, ...]) -> str:
    return ",".join(map(str, split))


def _check_rising(split: tuple[int, ...]) -> None:
    if any(a >= b for a, b in itertools.pairwise((0, *split))):
        raise InputError(
            f"--layer-split {format_split(split):.60} must rise from 1. Each number is the first "
            "layer of a later stage, not a count of layers, as in 12,24,36."
        )
