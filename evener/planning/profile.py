"""A profile holds a served model's timings and routing counts, which go with plan requests.

A profile holds measurements, not corrections, so it stays true when the cost model changes.
"""

from dataclasses import dataclass

from evener.errors import InputError
from evener.planning.memory import KvFormat
from evener.records import check_range


@dataclass(frozen=True)
class MeanStep:
    """These figures are the means over recent steps of one kind."""

    steps: int = 0
    tokens: float = 0.0
    depth: float = 0.0  # tokens before the middle of the step
    total_ms: float = 0.0
    compute_ms: float = 0.0  # the total, less the time lost to missed experts
    link_ms: float = 0.0  # the link's copying, whether or not it held the step up

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_range(f"A timing's {name}", value, 0, 10**12)


@dataclass(frozen=True)
class StageTiming:
    """A timing holds one device's latest steps, and the settings that it ran them with."""

    device: str
    first_layer: int
    end_layer: int
    slots: int
    context: int
    kv: KvFormat
    link_gbps: float | None  # as probed then
    prompt: MeanStep  # prefill chunks
    decode: MeanStep
    hop_ms: float | None = None  # a decoded token's mean time between two stages, or two steps
    kv_tokens: int = 0  # its KV pool; 0 means every slot's context
    kv_resident: int = 0  # the tokens of each slot whose KV stayed on the card; 0 means all

    def __post_init__(self) -> None:
        check_range("A timing's hop_ms", self.hop_ms, 0, 10**12)
        check_range("A timing's link_gbps", self.link_gbps, 0.001, 1000)
        if not (0 <= self.first_layer < self.end_layer and self.slots > 0 and self.context > 0):
            raise InputError(f"The timing of {self.device} needs layers, slots and a context.")


@dataclass(frozen=True)
class Profile:
    timings: tuple[StageTiming, ...] = ()
    routing_counts: tuple[float, ...] = ()  # by layer and then by expert; empty if unknown

    def __post_init__(self) -> None:
        for count in self.routing_counts:
            check_range("A routing count", count, 0, 10**18)
