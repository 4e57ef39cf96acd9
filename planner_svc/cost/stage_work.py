"""Count what a stage has to compute and read in a step, whichever device runs it."""

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from evener.planning.memory import Floats, Ints, host_kv_bytes_per_token, layer_sum
from evener.planning.work import (
    attention_flops,
    expert_flops,
    kv_read_bytes,
    plain_layers,
    touched_experts,
)
from planner_svc.constants import KV_MISS_SHARE
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import Problem, memoised

_NONE = functools.partial(np.zeros, ())


@dataclass(frozen=True, kw_only=True)
class Work:
    plain_layers: Floats
    moe_layers: Floats
    sparse_layers: Floats
    experts: Floats  # those that the step touches
    dense_bytes: Floats
    expert_bytes: Floats
    flops: Floats = field(default_factory=_NONE)  # of weight products
    attention_flops: Floats = field(default_factory=_NONE)
    state_bytes: Floats = field(default_factory=_NONE)
    kv_bytes: Floats = field(default_factory=_NONE)


@memoised
def chunk_work(
    problem: Problem, first: Ints, end: Ints, tokens: float, sparse_queries: float
) -> Work:
    """Return the work of a chunk of `tokens` in the middle of the prompt.

    The device's sparse attention takes `sparse_queries` at once, and reads all that they selected.
    """
    shape = problem.shape
    depth = problem.prompt_tokens / 2
    touched = _touched(problem, tokens)
    flops = [x.flops_per_token for x in shape.layers]
    if engine_rules(problem).skips_last_experts and touched[-1]:
        touched[-1] = 0
        flops[-1] = max(0, flops[-1] - shape.top_k * expert_flops(shape))
    attending = (attention_flops(shape, layer, depth, sparse_queries) for layer in shape.layers)
    return replace(
        _weights(problem, first, end, touched),
        flops=tokens * layer_sum(flops, first, end),
        attention_flops=tokens * layer_sum(attending, first, end),
    )


@memoised
def step_work(problem: Problem, first: Ints, end: Ints, rows: int) -> Work:
    """Return the work of a decode step of `rows` tokens in mid-answer, less reading the head."""
    shape = problem.shape
    options = problem.options
    touched = _touched(problem, rows)
    depth = _decode_depth(problem)
    size = engine_rules(problem).kv_bytes_per_element[options.kv]
    kv_bytes = (kv_read_bytes(shape, layer, depth, size) for layer in shape.layers)
    flops = layer_sum((x.flops_per_token for x in shape.layers), first, end)
    flops = flops + np.where(end == problem.layer_count, 2 * shape.hidden * shape.vocabulary, 0)
    # The time to read a weight covers the arithmetic of the first row to use it.
    fresh = layer_sum((max(0, count - shape.top_k) for count in touched), first, end)
    return replace(
        _weights(problem, first, end, touched),
        flops=np.maximum((rows - 1) * flops - fresh * expert_flops(shape), 0),
        state_bytes=rows * layer_sum((x.state_bytes for x in shape.layers), first, end),
        kv_bytes=rows * layer_sum(kv_bytes, first, end),
    )


@memoised
def chunk_kv_copies(problem: Problem, first: Ints, end: Ints, tokens: float) -> Floats:
    """Return the KV bytes that cross the link for a chunk of `tokens` halfway through the prompt.

    With --kv-resident, sparse-attention layers keep their KV cache in the host's RAM. A chunk then
    uploads the earlier tokens' keys and values to the card, and downloads its own.
    """
    return _sparse_row_bytes(problem, first, end) * (problem.prompt_tokens + tokens) / 2


@memoised
def step_kv_copies(problem: Problem, first: Ints, end: Ints, rows: int) -> Floats:
    """Return the KV bytes that cross the link in a decode step of `rows` tokens.

    With --kv-resident, sparse-attention layers keep their KV cache in the host's RAM, and some
    of it on the card. A token uploads the keys and values that it selects and the card lacks, and
    downloads its own.
    """
    picks = problem.shape.attention_window
    resident = problem.kv_resident
    older_share = max(0, 1 - resident / _decode_depth(problem))
    missed = picks * older_share * min(1, KV_MISS_SHARE * math.sqrt(picks / resident))
    return _sparse_row_bytes(problem, first, end) * rows * (missed + 1)


def _sparse_row_bytes(problem: Problem, first: Ints, end: Ints) -> Floats:
    """Return the size of a token's keys and values in the stage's sparse-attention layers."""
    return host_kv_bytes_per_token(problem.shape, first, end, problem.options.kv, spec=0)


def _decode_depth(problem: Problem) -> float:
    """Return the conversation's length in the middle of the reply."""
    return min(problem.context, problem.prompt_tokens + problem.options.output_tokens / 2)


def _touched(problem: Problem, tokens: float) -> list[float]:
    """Return how many of each layer's experts this many tokens are routed to."""
    return [touched_experts(x.experts, problem.shape.top_k, tokens) for x in problem.shape.layers]


def _weights(problem: Problem, first: Ints, end: Ints, touched: list[float]) -> Work:
    """Return the work of reading the layers' weights, given the experts `touched` in each.

    `plain_layers` is their kernel launches, in units of a layer of only attention and experts.
    """
    shape = problem.shape
    total = functools.partial(layer_sum, first=first, end=end)
    return Work(
        plain_layers=total(plain_layers(shape, x) for x in shape.layers),
        moe_layers=total(x.experts > 0 for x in shape.layers),
        sparse_layers=total(x.is_sparse for x in shape.layers),
        experts=total(touched),
        dense_bytes=total(x.dense_bytes for x in shape.layers),
        expert_bytes=total(n * x.expert_bytes for n, x in zip(touched, shape.layers, strict=True)),
    )
