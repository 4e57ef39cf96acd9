"""How far off a predicted speed may be."""

from collections.abc import Sequence
from typing import Literal

from evener.planning.plan import SpeedRange
from planner_svc.cost.interface import Problem
from planner_svc.hardware.resolve import ResolvedDevice

Phase = Literal["prompt", "decode"]


def speed_range(
    problem: Problem, devices: Sequence[ResolvedDevice], phase: Phase, tps: float
) -> SpeedRange:
    if problem.options.cost_model != "physical":
        return SpeedRange()
    return SpeedRange(tps / 1.6, tps * 1.6)
