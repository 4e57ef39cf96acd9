"""The default cost model prices prefill and decode apart, as work over speed plus fixed costs.

A prefill chunk touches most experts, so it pays for their uncached *bytes* over the link. A
decode step touches a few, mostly hot ones, so it pays for its *miss rate*, which the link and the
host's CPU share. Whatever differs between engines is asked of `engines`.
"""

import math

import numpy as np

from evener.planning.memory import (
    Floats,
    Ints,
    hand_off_bytes_per_token,
    logit_bytes_per_token,
)
from planner_svc.cost.disk import chunk_reads, step_read_ms
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import PrefillMode, Problem, TimeByCause, duration_ms
from planner_svc.cost.residency import residency
from planner_svc.cost.stage_work import Work, chunk_kv_copies, chunk_work, step_kv_copies, step_work
from planner_svc.hardware.resolve import ResolvedDevice, ResolvedHost
from planner_svc.hardware.speeds import Speeds

FIXED_CHUNK: int | None = None
KEEPS_DEVICE_ORDER = False
DECODE_RECLAIMS_BUFFERS = True
WARNINGS: tuple[str, ...] = ()


def prefill_modes(problem: Problem) -> list[PrefillMode]:
    return engine_rules(problem).prefill_modes(problem)


def prefill_time(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, mode: PrefillMode
) -> TimeByCause:
    """Return the time of one prefill chunk on a stage of the layers from `first` up to `end`.

    `mode` gives the chunk size. The result's `ms` is infinite where the stage cannot run such
    chunks. Its `parts` has the milliseconds by cause, such as "link", which may overlap.
    """
    engine = engine_rules(problem)
    correction = device.correction
    tokens = problem.chunk_tokens(mode.chunk)
    speeds = engine.speeds(problem, device)
    held = residency(problem, device, first, end, mode.chunk)
    compute, touched_bytes = _tiled_compute(problem, device, first, end, mode.chunk)
    uncached = np.maximum(1 - held.cached_share - correction.unrouted_share, 0)
    traffic = engine.expert_traffic(problem, device, first, end, mode, uncached, touched_bytes)

    compute = compute * engine.prefill_work_factor(problem, first, end)
    compute = compute + duration_ms(np.asarray(traffic.gathered_bytes), speeds.decode_gbps)
    compute = compute / np.where(end - first < problem.layer_count, device.core_share, 1)
    compute = compute * correction.prefill_compute
    link = traffic.ms * correction.prefill_link
    exposed_share = traffic.exposed_share
    if correction.exposed_share is not None:  # a stage that cannot overlap the two never does
        exposed_share = np.where(exposed_share < 1, correction.exposed_share, 1)

    work = chunk_work(problem, first, end, tokens, speeds.sparse_queries)
    reads = chunk_reads(problem, device, held, work, tokens, traffic.host_bytes)
    # A CPU stage's timings do not tell its disk's time from its own.
    ahead, waited = (ms * (correction.prefill_compute if device.is_cpu else 1) for ms in reads)
    supply = np.maximum(link, ahead)
    busy = np.maximum(compute, supply) + exposed_share * np.minimum(compute, supply)
    kv = np.zeros(())
    if problem.kv_resident:
        kv = duration_ms(chunk_kv_copies(problem, first, end, tokens), device.link_gbps)
    hand_off = _hand_off_ms(problem, device, first, end, tokens, logit_rows=0)
    # A stage takes chunks no faster than they can reach it.
    ms = np.maximum(busy + waited + kv + hand_off, np.where(first > 0, mode.delay_ms, 0))
    takes_chunk = engine.takes_chunk(problem, device, first, end, held.memory, mode.chunk)
    return TimeByCause(
        np.where((held.short_bytes <= 0) & takes_chunk, ms, np.inf),
        {"compute": compute, "link": link, "disk": ahead + waited, "KV": kv, "hand-off": hand_off},
    )


def decode_time(
    problem: Problem,
    device: ResolvedDevice,
    first: Ints,
    end: Ints,
    rows: int = 1,
    link_scale: float = 1.0,
) -> TimeByCause:
    """Return a stage's time for each token that a slot gains, with `rows` slots decoding.

    A `link_scale` above 1 inflates the misses, so that the search keeps them off a slow link.
    """
    rows, tokens = engine_rules(problem).decode_window(problem, rows)
    parts = _step_parts(problem, device, first, end, rows, link_scale)
    parts = {cause: ms / tokens for cause, ms in parts.items()}
    return TimeByCause(np.asarray(sum(parts.values())), parts)


def hop_ms(problem: Problem, source: ResolvedHost, target: ResolvedHost, tokens: float) -> float:
    """Return the network's time to pass the activations of so many tokens between two hosts."""
    gbps = min(source.network_gbps, target.network_gbps)
    delay_ms = max(source.network_delay_ms, target.network_delay_ms)
    return delay_ms + tokens * hand_off_bytes_per_token(problem.shape) / gbps / 1e6


def hit_rate(problem: Problem, cached_share: Floats) -> Floats:
    return engine_rules(problem).hit_rate(problem, cached_share)


def copy_ms(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, tokens: float, logit_rows: int
) -> Floats:
    """Return the link's time for a step's activations, in and out. The host samples the logits."""
    activations = tokens * hand_off_bytes_per_token(problem.shape)
    logits = logit_rows * logit_bytes_per_token(problem.shape)
    outgoing = np.where(end < problem.layer_count, activations, logits)
    return duration_ms(np.where(first > 0, activations, 0.0) + outgoing, device.link_gbps)


def _tiled_compute(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, chunk: int
) -> tuple[Floats, Floats]:
    """Return a chunk's milliseconds of compute, and the bytes of experts that its tiles choose.

    A tile is the part of a chunk that passes through a layer in one graph. Each tile reads the
    weights and pays the fixed costs again.
    """
    engine = engine_rules(problem)
    speeds = engine.speeds(problem, device)
    tokens = problem.chunk_tokens(chunk)
    tile_tokens = engine.tile_tokens(problem, device, first, end, chunk)
    compute_ms = touched_bytes = np.zeros(())
    for size in np.unique(tile_tokens).tolist():
        tiles = math.ceil(tokens / size)
        work = chunk_work(problem, first, end, tokens / tiles, speeds.sparse_queries)
        fixed_ms = speeds.expert_ms * work.experts + speeds.prefill_layer_ms * work.plain_layers
        tile_ms = _compute_ms(work, speeds) + fixed_ms
        compute_ms = np.where(tile_tokens == size, tiles * tile_ms, compute_ms)
        touched_bytes = np.where(tile_tokens == size, tiles * work.expert_bytes, touched_bytes)
    return compute_ms, touched_bytes


def _step_parts(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, rows: int, link_scale: float
) -> dict[str, Floats]:
    """Return the time of a decode step of `rows` tokens, by cause.

    "compute" is reading weights and KV, a fixed launch cost for each layer, and any graph breaks,
    at which a layer stops for the host to read its routing. A `link_scale` above 1 inflates
    "misses", so that the search keeps them off a slow link.
    """
    engine = engine_rules(problem)
    work = step_work(problem, first, end, rows)
    speeds = engine.speeds(problem, device)
    held = residency(problem, device, first, end, None)
    dense = work.dense_bytes
    experts = work.expert_bytes
    miss_rate = 1 - hit_rate(problem, held.cached_share)
    missed = experts * miss_rate
    compute = _compute_ms(work, speeds) - duration_ms(missed, speeds.decode_gbps)
    compute = compute + speeds.layer_ms * work.plain_layers
    compute = compute * engine.decode_work_factor(problem, first, end)
    head = np.where(end == problem.layer_count, problem.shape.head_bytes, 0)
    # Evener's kernels can serve misses without a break, but not from disk.
    has_experts_on_disk = engine.has_tiers & (held.disk_share > 0)
    break_ms = np.where(has_experts_on_disk, device.speeds.break_ms, speeds.break_ms)
    breaks = break_ms * work.moe_layers * engine.broken_share(held.cached_share)
    compute = compute + duration_ms(head, speeds.decode_gbps) + breaks + speeds.step_ms

    kv = np.zeros(())
    if problem.kv_resident and not device.is_cpu:
        kv = duration_ms(step_kv_copies(problem, first, end, rows), device.link_gbps)
        # The host reads each slot's picks, to see which the card lacks.
        compute = compute + speeds.break_ms * work.sparse_layers * min(rows, problem.slots)

    def miss_ms(rate: Floats) -> Floats:
        layer_misses = rate * work.experts / np.maximum(work.moe_layers, 1)
        ms = engine.miss_ms(problem, device, rate * experts, layer_misses)
        return ms * device.correction.decode_misses

    misses = miss_ms(miss_rate)
    if link_scale > 1:
        # The extra weight is there to protect prefill, so it uses the smaller cache of a prefill,
        # and no less than a cubic miss rate: a chunk needs the cold experts too.
        share = residency(problem, device, first, end, problem.chunks[-1]).cached_share
        miss_rate_then = np.maximum(1 - hit_rate(problem, share), (1 - share) ** 3)
        misses = misses + (link_scale - 1) * miss_ms(miss_rate_then)
    loopback_ms = np.where(first > 0, engine.loopback_ms(problem, rows), 0.0)
    disk = step_read_ms(problem, device, held, dense + head, experts)
    return {
        "compute": compute * device.correction.decode_compute,
        "misses": misses,
        "disk": disk * device.correction.decode_compute,  # timings count the two together
        "KV": kv,
        "hand-off": _hand_off_ms(problem, device, first, end, rows, rows) + loopback_ms,
    }


def _compute_ms(work: Work, speeds: Speeds) -> Floats:
    """Return the time of the work's arithmetic and memory reads, which are taken to add up."""
    return (
        duration_ms(work.flops, speeds.prompt_gflops)
        + duration_ms(work.attention_flops, speeds.attention_gflops)
        + duration_ms(work.dense_bytes + work.expert_bytes + work.state_bytes, speeds.decode_gbps)
        + duration_ms(work.kv_bytes, speeds.kv_gbps)
    )


def _hand_off_ms(
    problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, tokens: float, logit_rows: int
) -> Floats:
    """Return the time of the stage's own copies, and the fixed cost of receiving a step."""
    engine = engine_rules(problem)
    hop = engine.hand_off_ms if device.correction.hop_ms is None else device.correction.hop_ms
    # On a split the first stage receives too: the token that the last one drew.
    receive = np.where(end - first < problem.layer_count, hop, 0.0)
    return receive + copy_ms(problem, device, first, end, tokens, logit_rows)
