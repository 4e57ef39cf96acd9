"""What a cost model provides."""

import math
from dataclasses import dataclass
from typing import Protocol

from evener.planning.memory import Floats, Ints
from planner_svc.hardware import DeviceSpec, HostSpec
from planner_svc.problem import Problem


@dataclass(frozen=True)
class Read:
    """One way to read the prompt. It takes sum_weight x the sum of the stages' times for a chunk,
    plus max_weight x the longest of them. Hops between hosts count as stages.
    """

    chunk: int
    sum_weight: float
    max_weight: float
    # For an engine that streams all host experts through its first card: that card's link.
    stream_gbps: float = math.inf


@dataclass(frozen=True)
class Time:
    ms: Floats  # infinite where the stage cannot run
    parts: dict[str, Floats]  # by cause; they may overlap, and so exceed `ms` together


class CostModel(Protocol):
    """Met by the modules `physical` and `reference`."""

    def reads(self, problem: Problem) -> list[Read]: ...

    def prompt_time(
        self, problem: Problem, device: DeviceSpec, first: Ints, end: Ints, read: Read
    ) -> Time:
        """One chunk on one stage."""

    def decode_time(
        self,
        problem: Problem,
        device: DeviceSpec,
        first: Ints,
        end: Ints,
        rows: int = 1,
        weigh_link: bool = False,
    ) -> Time:
        """One step of `rows` slots on one stage, with misses weighted by its link if asked."""

    def hop_ms(self, problem: Problem, source: HostSpec, target: HostSpec, tokens: float) -> float:
        """A hand-off between two different hosts."""

    def hit_rate(self, problem: Problem, cached_share: Floats) -> Floats:
        """The share of routed experts found on the device."""
