"""The default cost model: work over speed, with prefill and decode priced apart.

A prefill chunk touches nearly every expert, so it pays for all uncached *bytes* over the link. A
decode step touches a few, mostly hot ones, so it pays for its *miss rate*, which the link and the
host's CPU share. Whatever differs between engines is asked of `engines`.
"""

import numpy as np

from evener.planning.memory import (
    Floats,
    Ints,
    hand_off_bytes_per_token,
    layer_sum,
    logit_bytes_per_token,
)
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import PrefillMode, Problem, TimeByCause, duration_ms
from planner_svc.cost.residency import residency
from planner_svc.hardware.resolve import ResolvedDevice, ResolvedHost

FIXED_CHUNK: int | None = None
KEEPS_DEVICE_ORDER = False
DECODE_RECLAIMS_BUFFERS = True
WARNINGS: tuple[str, ...] = ()


def prefill_modes(problem: Problem) -> list[PrefillMode]:
    return engine_rules(problem).prefill_modes(problem)


def prefill_time(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, mode: PrefillMode
) -> TimeByCause:
    engine, fit = engine_rules(problem), problem.fit
    held = residency(problem, device, first, end, mode.chunk)
    tokens = problem.prompt_tokens / problem.chunk_count(mode.chunk)
    dense, experts = _weight_bytes(problem, first, end, tokens)
    flops = tokens * _flops(problem, first, end, problem.prompt_tokens / 2)
    compute = duration_ms(flops, device.speeds.prompt_gflops) + duration_ms(
        dense + experts, device.speeds.decode_gbps
    )
    if not device.is_cpu:
        compute = compute + fit.expert_ms * layer_sum(_touched(problem, tokens), first, end)
    compute = compute * engine.prefill_work_factor(problem, first, end)
    compute = compute / np.where(end - first < problem.layer_count, device.core_share, 1)
    compute = compute * device.correction.prefill_compute

    streamed = experts * np.maximum(1 - held.cached_share - device.correction.unrouted_share, 0)
    link, busy = engine.prefill_streaming(problem, device, first, end, mode, compute, streamed)
    disk = _disk_ms(device, held.disk_share, dense + experts, streamed)
    hand_off = _hand_off_ms(problem, device, first, end, tokens)
    return TimeByCause(
        np.where(held.short_bytes <= 0, busy + disk + hand_off, np.inf),
        {"compute": compute, "link": link, "disk": disk, "hand-off": hand_off},
    )


def decode_time(
    problem: Problem,
    device: ResolvedDevice,
    first: Ints,
    end: Ints,
    rows: int = 1,
    weigh_link: bool = False,
) -> TimeByCause:
    shape = problem.shape
    held = residency(problem, device, first, end, None)
    dense, experts = _weight_bytes(problem, first, end, rows)
    missed = experts * (1 - hit_rate(problem, held.cached_share))
    depth = min(problem.context, problem.prompt_tokens + problem.options.output_tokens / 2)
    is_last = end == problem.layer_count
    head = np.where(is_last, shape.head_bytes, 0)
    state = rows * _state_bytes(problem, first, end, depth)
    work_factor = engine_rules(problem).decode_work_factor(problem, first, end)
    read_bytes = (dense + experts - missed + state) * work_factor
    head_flops = np.where(is_last, 2 * shape.hidden * shape.vocabulary, 0)
    flops = _flops(problem, first, end, 0) + head_flops
    # decode_gbps already covers attention's arithmetic, and that of the first row to use a weight.
    fresh = (max(0, count - shape.top_k) for count in _touched(problem, rows))
    covered = layer_sum(fresh, first, end) * 6 * shape.hidden * shape.feed_forward_width
    uncovered = np.maximum((rows - 1) * flops - covered, 0)
    compute = duration_ms(read_bytes + head, device.speeds.decode_gbps) + duration_ms(
        uncovered, device.speeds.prompt_gflops
    )
    compute = compute * device.correction.decode_compute

    misses = _miss_ms(problem, device, missed)
    if weigh_link:
        # The extra weight is there to protect prefill, so it uses the smaller cache of a prefill.
        prefilling = residency(problem, device, first, end, problem.chunks[-1])
        missed_then = experts * (1 - hit_rate(problem, prefilling.cached_share))
        misses = misses + (device.link_scale - 1) * _miss_ms(problem, device, missed_then)
    disk = _disk_ms(device, held.disk_share, dense + experts + head, missed)
    logits = np.where(is_last, rows * logit_bytes_per_token(shape), 0.0)  # the host samples
    hand_off = _hand_off_ms(problem, device, first, end, rows) + duration_ms(
        logits, device.link_gbps
    )
    return TimeByCause(
        compute + misses + disk + hand_off,
        {"compute": compute, "misses": misses, "disk": disk, "hand-off": hand_off},
    )


def hop_ms(problem: Problem, source: ResolvedHost, target: ResolvedHost, tokens: float) -> float:
    gbps = min(source.network_gbps, target.network_gbps)
    delay_ms = max(source.network_delay_ms, target.network_delay_ms)
    return delay_ms + tokens * hand_off_bytes_per_token(problem.shape) / gbps / 1e6


def hit_rate(problem: Problem, cached_share: Floats) -> Floats:
    return engine_rules(problem).hit_rate(problem, cached_share)


def _touched(problem: Problem, tokens: float) -> list[float]:
    """How many of each layer's experts any of this many tokens is routed to."""
    top_k = problem.shape.top_k
    return [
        x.experts * (1 - (1 - top_k / max(x.experts, top_k, 1)) ** tokens)
        for x in problem.shape.layers
    ]


def _weight_bytes(problem: Problem, first: Ints, end: Ints, tokens: float) -> tuple[Floats, Floats]:
    """The dense bytes, and those of the touched experts."""
    layers = problem.shape.layers
    touched = (n * x.expert_bytes for n, x in zip(_touched(problem, tokens), layers, strict=True))
    return layer_sum((x.dense_bytes for x in layers), first, end), layer_sum(touched, first, end)


def _attended(problem: Problem, depth: float) -> float:
    return min(depth, problem.shape.attention_window or depth)


def _flops(problem: Problem, first: Ints, end: Ints, depth: float) -> Floats:
    """The arithmetic of one token that follows `depth` others."""
    shape = problem.shape
    attention = 4 * shape.query_width * _attended(problem, depth)
    per_layer = (x.flops_per_token + (attention if x.kv_width else 0) for x in shape.layers)
    return layer_sum(per_layer, first, end)


def _state_bytes(problem: Problem, first: Ints, end: Ints, depth: float) -> Floats:
    """What one decoded token reads of its slot's state."""
    others = (x.index_bytes_per_token * depth + x.state_bytes for x in problem.shape.layers)
    kv = engine_rules(problem).kv_row_bytes(problem, first, end) * _attended(problem, depth)
    return kv + layer_sum(others, first, end)


def _miss_ms(problem: Problem, device: ResolvedDevice, missed_bytes: Floats) -> Floats:
    """The link fetches a share of the misses while the host's CPU computes the rest."""
    over_link = engine_rules(problem).pcie_frac(problem, device)
    return device.correction.decode_misses * np.maximum(
        duration_ms(missed_bytes * over_link, device.link_gbps),
        duration_ms(missed_bytes * (1 - over_link), device.host.cpu_gbps),
    )


def _disk_ms(
    device: ResolvedDevice, disk_share: Floats, weights: Floats, uncached: Floats
) -> Floats:
    from_host = weights if device.is_cpu else uncached
    return duration_ms(from_host * disk_share, device.host.disk_gbps)


def _hand_off_ms(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, tokens: float
) -> Floats:
    """Copies over the stage's own link, in and out, and receiving from the stage before."""
    engine = engine_rules(problem)
    megabytes = tokens * hand_off_bytes_per_token(problem.shape) / 1e6
    copy = megabytes / device.link_gbps
    receive = copy + engine.hand_off_ms + megabytes / engine.loopback_gbps
    return np.where(first > 0, receive, 0.0) + np.where(end < problem.layer_count, copy, 0.0)
