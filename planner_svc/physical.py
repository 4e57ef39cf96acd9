"""The default cost model: work over speed, with prompts and decode priced apart.

A prompt chunk touches nearly every expert, so it pays for uncached *bytes* over the link. A decode
step touches a few, mostly hot ones, so it pays for missed *mass*, shared by link and host CPU.
"""

import math

import numpy as np

from evener.planning.memory import (
    Floats,
    Ints,
    hand_off_bytes_per_token,
    layer_sum,
    logit_bytes_per_token,
)
from evener.planning.misses import default_pcie_frac
from planner_svc.cost import Read, Time
from planner_svc.hardware import DeviceSpec, HostSpec
from planner_svc.problem import Problem
from planner_svc.residency import kv_row_bytes, residency


def reads(problem: Problem) -> list[Read]:
    # The first chunk passes every stage; after that one comes out per slowest stage.
    found = [Read(chunk, 1, problem.chunk_count(chunk) - 1) for chunk in problem.chunks]
    if not problem.engine.expert_cache:
        # With any experts on the host, llama.cpp stops overlapping its stages.
        speeds = sorted({device.link_gbps for device in problem.devices} - {math.inf})
        found += [
            Read(chunk, problem.chunk_count(chunk), 0, gbps)
            for chunk in problem.chunks
            for gbps in speeds
        ]
    return found


def prompt_time(problem: Problem, device: DeviceSpec, first: Ints, end: Ints, read: Read) -> Time:
    fit = problem.fit
    held = residency(problem, device, first, end, read.chunk)
    tokens = problem.prompt_tokens / problem.chunk_count(read.chunk)
    dense, experts = _weight_bytes(problem, first, end, tokens)
    flops = tokens * _flops(problem, first, end, problem.prompt_tokens / 2)
    compute = _ms(flops, device.prompt_gflops) + _ms(dense + experts, device.decode_gbps)
    if not device.is_cpu:
        compute = compute + fit.expert_ms * layer_sum(_touched(problem, tokens), first, end)
    # Strata batches the draft layer's part of a prompt on one card, but not on a split.
    compute = compute * np.where(first > 0, _draft_factor(problem, first, end), 1)
    compute = compute / np.where(end - first < problem.layer_count, device.core_share, 1)
    compute = compute * device.correction.prompt_compute

    streamed = experts * np.maximum(1 - held.cached_share - device.correction.unrouted_share, 0)
    can_run = held.short_bytes <= 0
    if problem.engine.expert_cache:
        link = _ms(streamed, device.link_gbps) * device.correction.prompt_link
        exposed = _exposed_share(problem, device, streamed / (end - first))
        busy = np.maximum(compute, link) + exposed * np.minimum(compute, link)
    else:
        link = _ms(streamed, read.stream_gbps)
        busy = compute + link
        if read.stream_gbps < math.inf:
            can_run &= (first > 0) | (device.link_gbps >= read.stream_gbps)
        elif device.link_gbps < math.inf:
            can_run &= streamed == 0
    disk = _disk_ms(device, held.disk_share, dense + experts, streamed)
    hand_off = _hand_off_ms(problem, device, first, end, tokens)
    return Time(
        np.where(can_run, busy + disk + hand_off, np.inf),
        {"compute": compute, "link": link, "disk": disk, "hand-off": hand_off},
    )


def decode_time(
    problem: Problem,
    device: DeviceSpec,
    first: Ints,
    end: Ints,
    rows: int = 1,
    weigh_link: bool = False,
) -> Time:
    shape = problem.shape
    held = residency(problem, device, first, end, None)
    dense, experts = _weight_bytes(problem, first, end, rows)
    missed = experts * (1 - hit_rate(problem, held.cached_share))
    depth = min(problem.context, problem.prompt_tokens + problem.options.output_tokens / 2)
    is_last = end == problem.layer_count
    head = shape.head_bytes * is_last
    state = rows * _state_bytes(problem, first, end, depth)
    read = (dense + experts - missed + state) * _draft_factor(problem, first, end)
    flops = _flops(problem, first, end, 0) + 2 * shape.hidden * shape.vocabulary * is_last
    # The reading rate covers the arithmetic of attention, and of the first row to use a weight.
    fresh = (max(0, count - shape.top_k) for count in _touched(problem, rows))
    covered = layer_sum(fresh, first, end) * 6 * shape.hidden * shape.feed_forward_width
    uncovered = np.maximum((rows - 1) * flops - covered, 0)
    compute = _ms(read + head, device.decode_gbps) + _ms(uncovered, device.prompt_gflops)
    compute = compute * device.correction.decode_compute

    misses = _miss_ms(problem, device, missed)
    if weigh_link:
        # The extra weight protects reads, so it counts the misses of the cache that a read leaves.
        reading = residency(problem, device, first, end, problem.chunks[-1])
        missed_then = experts * (1 - hit_rate(problem, reading.cached_share))
        misses = misses + (device.link_scale - 1) * _miss_ms(problem, device, missed_then)
    disk = _disk_ms(device, held.disk_share, dense + experts + head, missed)
    logits = rows * logit_bytes_per_token(shape) * is_last  # the host samples
    hand_off = _hand_off_ms(problem, device, first, end, rows) + _ms(logits, device.link_gbps)
    return Time(
        compute + misses + disk + hand_off,
        {"compute": compute, "misses": misses, "disk": disk, "hand-off": hand_off},
    )


def hop_ms(problem: Problem, source: HostSpec, target: HostSpec, tokens: float) -> float:
    gbps = min(source.network_gbps, target.network_gbps)
    delay_ms = max(source.network_delay_ms, target.network_delay_ms)
    return delay_ms + tokens * hand_off_bytes_per_token(problem.shape) / gbps / 1e6


def hit_rate(problem: Problem, cached_share: Floats) -> Floats:
    if not problem.engine.expert_cache:
        return cached_share
    if problem.hit_curve:
        shares = np.linspace(0, 1, len(problem.hit_curve))
        return np.interp(cached_share, shares, problem.hit_curve)
    # A cache that adapts holds the hottest pairs; the cubic is close to Granite's measured curve.
    return 1 - (1 - cached_share) ** 3


def _exposed_share(problem: Problem, device: DeviceSpec, layer_bytes: Floats) -> Floats | float:
    """Of the shorter of a chunk's compute and streaming, what the longer does not hide.

    An engine that can fetch a whole layer's misses ahead hides all of it.
    """
    if device.correction.exposed_share is not None:
        return device.correction.exposed_share
    ahead = np.minimum(problem.engine.prefetch_bytes / np.maximum(layer_bytes, 1), 1)
    return np.asarray(problem.fit.exposed_share * (1 - ahead))


def _ms(amount: Floats, giga_per_second: float) -> Floats:
    return amount / (giga_per_second * 1e6)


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
    """Of one token that follows `depth` others."""
    shape = problem.shape
    attention = 4 * shape.query_width * _attended(problem, depth)
    per_layer = (x.flops_per_token + attention * bool(x.kv_width) for x in shape.layers)
    return layer_sum(per_layer, first, end)


def _state_bytes(problem: Problem, first: Ints, end: Ints, depth: float) -> Floats:
    """What one decoded token reads of its slot's state."""
    others = (x.index_bytes_per_token * depth + x.state_bytes for x in problem.shape.layers)
    kv = kv_row_bytes(problem, first, end) * _attended(problem, depth)
    return kv + layer_sum(others, first, end)


def _draft_factor(problem: Problem, first: Ints, end: Ints) -> Floats:
    """A stage's work with its draft layer over its work without."""
    has_draft = problem.engine.draft_layer and problem.shape.draft_bytes > 0
    extra = problem.fit.draft_layers * has_draft * (end == problem.layer_count)
    return np.asarray(1 + extra / (end - first))


def _miss_ms(problem: Problem, device: DeviceSpec, missed_bytes: Floats) -> Floats:
    """The link fetches a share of the misses while the host's CPU computes the rest."""
    over_link = problem.options.pcie_frac if problem.engine.expert_cache else 0.0
    if over_link is None:
        over_link = default_pcie_frac(device.link_gbps)
    return device.correction.decode_misses * np.maximum(
        _ms(missed_bytes * over_link, device.link_gbps),
        _ms(missed_bytes * (1 - over_link), device.host.cpu_gbps),
    )


def _disk_ms(device: DeviceSpec, disk_share: Floats, weights: Floats, uncached: Floats) -> Floats:
    from_host = weights if device.is_cpu else uncached
    return _ms(from_host * disk_share, device.host.disk_gbps)


def _hand_off_ms(
    problem: Problem, device: DeviceSpec, first: Ints, end: Ints, tokens: float
) -> Floats:
    """Copies over the stage's own link, in and out, and receiving from the stage before."""
    engine = problem.engine
    megabytes = tokens * hand_off_bytes_per_token(problem.shape) / 1e6
    copy = megabytes / device.link_gbps
    receive = copy + engine.hand_off_ms + megabytes / engine.loopback_gbps
    return np.where(first > 0, receive, 0.0) + np.where(end < problem.layer_count, copy, 0.0)
