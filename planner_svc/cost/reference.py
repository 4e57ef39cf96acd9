"""`--cost-model reference` chooses a split as Strata does, but with Evener's memory accounting.

A stage has one cost, for prefill and decode alike: its layers' compute, plus its misses weighted
by its link's scale.
"""

import functools

import numpy as np

from evener.planning.memory import Floats, Ints
from planner_svc.cost.interface import PrefillMode, Problem, TimeByCause
from planner_svc.cost.residency import residency
from planner_svc.hardware.resolve import ResolvedDevice, ResolvedHost

FIXED_CHUNK: int | None = 2048  # the rule does not choose a chunk size; this is Strata's default
KEEPS_DEVICE_ORDER = True
DECODE_RECLAIMS_BUFFERS = False
WARNINGS: tuple[str, ...] = (
    "The reference model's speeds only rank the plans; they do not predict tok/s.",
)

LAYER_MS_SM_GHZ = 72.54  # a layer's milliseconds x the card's multiprocessors x GHz
MISS_MS = 190.0  # if every routed expert of a token missed, on a wide link
RANK_EXPONENT = -1.2  # the r-th hottest (layer, expert) pair is routed to in proportion to r^this


def prefill_modes(problem: Problem) -> list[PrefillMode]:
    """Return a way to prefill for each chunk size, of which this cost model allows only one.

    Each token of the prompt costs the slowest stage's time.
    """
    return [
        PrefillMode(chunk, sum_weight=0, max_weight=problem.prompt_tokens)
        for chunk in problem.chunks
    ]


def prefill_time(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, mode: PrefillMode
) -> TimeByCause:
    """Return a token's time in the layers from `first` up to `end`, as the Strata engine ranks it.

    That is compute, plus misses weighted by the link's slowness, or infinity if the stage does not
    fit with the chunk size of `mode`.
    """
    held = residency(problem, device, first, end, mode.chunk)
    compute = (end - first) * LAYER_MS_SM_GHZ / device.sm_ghz
    missed = (end - first) / problem.layer_count * (1 - hit_rate(problem, held.cached_share))
    misses = MISS_MS * device.link_scale * missed
    ms = np.where(held.short_bytes <= 0, compute + misses, np.inf)
    return TimeByCause(ms, {"compute": compute, "misses": misses})


def decode_time(
    problem: Problem,
    device: ResolvedDevice,
    first: Ints,
    end: Ints,
    rows: int = 1,
    link_scale: float = 1.0,
) -> TimeByCause:
    """Return a token's time in the layers from `first` up to `end`, as the Strata engine ranks it.

    That engine's rule has one cost for decode and prefill: compute, plus misses weighted by the
    link's slowness. So this ignores the batch size, `rows`, and the caller's own `link_scale`.
    """
    return prefill_time(problem, device, first, end, prefill_modes(problem)[0])


def hop_ms(problem: Problem, source: ResolvedHost, target: ResolvedHost, tokens: float) -> float:
    """Return 0 for a hand-off between hosts, since the Strata engine's rule ignores networks."""
    return 0.0


def hit_rate(problem: Problem, cached_share: Floats) -> Floats:
    """Return the hit rate of a cache with this share of the experts, under Zipf's law.

    The hot experts are taken to be spread evenly over the layers.
    """
    pairs = max(1, sum(layer.experts for layer in problem.shape.layers))
    cached_pairs = np.clip(cached_share * pairs, 0, pairs).astype(np.int64)
    return _hit_rate_by_cached_pairs(pairs)[cached_pairs]


@functools.lru_cache(maxsize=4)
def _hit_rate_by_cached_pairs(pairs: int) -> Floats:
    """Return the hit rate for each number of cached experts, hottest first, under Zipf's law."""
    routed: Floats = np.cumsum([0, *np.arange(1, pairs + 1, dtype=np.float64) ** RANK_EXPONENT])
    return routed / float(routed[-1])
