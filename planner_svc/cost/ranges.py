"""Estimate how far off a predicted speed may be, from the errors that have been measured."""

from collections.abc import Sequence
from typing import Literal

from evener.planning.plan import EngineName, SpeedRange
from planner_svc.cost.interface import Problem
from planner_svc.hardware.resolve import ResolvedDevice

Phase = Literal["prompt", "decode"]
Factors = tuple[float, float]  # measured over predicted speed: the least and the most

# Eight in ten published runs, each predicted without its rig: `make bench NAME=planner-field`.
_PUBLISHED: dict[tuple[EngineName, Phase], Factors] = {
    ("llama.cpp", "prompt"): (0.79, 1.44),
    ("llama.cpp", "decode"): (0.91, 1.25),
    ("strata", "prompt"): (0.64, 1.43),
    ("strata", "decode"): (0.56, 1.32),
}
# Where too little has been measured, the widest of those.
_UNCHECKED: Factors = min(x for x, _ in _PUBLISHED.values()), max(x for _, x in _PUBLISHED.values())
# Evener on a CPU or an emulated card, probed and then calibrated: `make bench NAME=predictions`.
_PROBED: Factors = 0.65, 1.30
_CALIBRATED: Factors = 0.85, 1.20


def speed_range(
    problem: Problem, devices: Sequence[ResolvedDevice], phase: Phase, tps: float
) -> SpeedRange:
    """Return the range around a predicted speed, as wide as the least known device makes it.

    The range is left empty under the reference cost model, whose speeds only rank plans.
    """
    if problem.options.cost_model != "physical":
        return SpeedRange()
    lows, highs = zip(*(_factors(problem, device, phase) for device in devices), strict=True)
    return SpeedRange(tps * min(lows), tps * max(highs))


def _factors(problem: Problem, device: ResolvedDevice, phase: Phase) -> Factors:
    """Return the range of measured over predicted speed, by how well the device is known."""
    correction = device.correction
    if (correction.prefill_compute if phase == "prompt" else correction.decode_compute) != 1:
        return _CALIBRATED
    if not device.runtime_bytes:  # a CPU, or one that emulates a card
        is_probed = problem.options.engine == "evener" and device.speeds.is_measured
        return _PROBED if is_probed else _UNCHECKED
    return _PUBLISHED.get((problem.options.engine, phase), _UNCHECKED)
