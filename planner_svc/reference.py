"""Strata's rule, on Evener's memory accounting: one cost for prompts and decode alike."""

import functools

import numpy as np

from evener.planning.memory import Floats, Ints
from planner_svc.cost import Read, Time
from planner_svc.hardware import DeviceSpec, HostSpec
from planner_svc.problem import Problem
from planner_svc.residency import residency

LAYER_MS_SM_GHZ = 72.54  # a layer's milliseconds x the card's multiprocessors x GHz
MISS_MS = 190.0  # for missing all of the model's routed mass, on a wide link
RANK_EXPONENT = -1.2


def reads(problem: Problem) -> list[Read]:
    return [Read(chunk, 0, problem.prompt_tokens) for chunk in problem.chunks]


def prompt_time(problem: Problem, device: DeviceSpec, first: Ints, end: Ints, read: Read) -> Time:
    held = residency(problem, device, first, end, read.chunk)
    compute = (end - first) * LAYER_MS_SM_GHZ / device.sm_ghz
    missed = (end - first) / problem.layer_count * (1 - hit_rate(problem, held.cached_share))
    misses = MISS_MS * device.link_scale * missed
    ms = np.where(held.short_bytes <= 0, compute + misses, np.inf)
    return Time(ms, {"compute": compute, "misses": misses})


def decode_time(
    problem: Problem,
    device: DeviceSpec,
    first: Ints,
    end: Ints,
    rows: int = 1,
    weigh_link: bool = False,
) -> Time:
    """The rule knows no batches, and its misses are always weighted by the link."""
    return prompt_time(problem, device, first, end, reads(problem)[0])


def hop_ms(problem: Problem, source: HostSpec, target: HostSpec, tokens: float) -> float:
    return 0.0


def hit_rate(problem: Problem, cached_share: Floats) -> Floats:
    """Hot pairs are taken to be spread evenly over the layers."""
    pairs = max(1, sum(layer.experts for layer in problem.shape.layers))
    return _mass_of_hottest(pairs)[np.clip(cached_share * pairs, 0, pairs).astype(np.int64)]


@functools.lru_cache(maxsize=4)
def _mass_of_hottest(pairs: int) -> Floats:
    mass: Floats = np.cumsum([0, *np.arange(1, pairs + 1, dtype=np.float64) ** RANK_EXPONENT])
    return mass / float(mass[-1])
