"""One kernel runs a causal convolution, and updates its state in place."""

import math

import triton
import triton.language as tl

from worker_svc.backends.batch import Span
from worker_svc.backends.ggml.caches import GgmlCache
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.kernels.matrices import row_stride
from worker_svc.backends.ggml.tensor import floats

# This is also a program's tokens, so that only the first program of a channel touches the state.
MAX_STATE_TOKENS = 16
_CHANNELS = 128  # for each program


def convolve_span(
    x: Node, taps: Node, dilation: int, cache: GgmlCache, span: Span, has_silu: bool
) -> Node:
    """Filter the span's tokens. Drafts leave the state alone, and are kept aside instead."""
    graph = x.graph
    channels, count = taps.shape
    state = cache.tensors[span.slot]
    kept = cache.pending_updates[span.slot][0] if span.has_drafts else state
    result = run_kernel(
        graph,
        convolve,
        (math.ceil(span.tokens / MAX_STATE_TOKENS), math.ceil(channels / _CHANNELS)),
        floats(span.tokens, channels),
        *(x, taps, state, kept, span.offset, span.tokens),
        warps=8,
        X_STRIDE=row_stride(x),
        CHANNELS=channels,
        TAPS=count,
        DILATION=dilation,
        HAS_SILU=has_silu,
        HAS_DRAFTS=span.has_drafts,
        TOKENS=MAX_STATE_TOKENS,
        BLOCK=_CHANNELS,
    )
    graph.keep(result)
    return result


@triton.jit
def convolve(
    result,
    x,
    taps,
    state,
    kept,
    first_token,
    tokens,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    HAS_SILU: tl.constexpr,
    HAS_DRAFTS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    own = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    is_channel = channels < CHANNELS
    mask = (own < tokens) & is_channel
    new = x + first_token * X_STRIDE + channels
    old = state + REACH * CHANNELS + channels

    if HAS_DRAFTS:
        is_kept = mask
        to_keep = _load_inputs(new, old, own, is_kept, X_STRIDE, CHANNELS)
    else:
        is_kept = (own < REACH) & is_channel
        to_keep = _load_inputs(new, old, tokens - REACH + own, is_kept, X_STRIDE, CHANNELS)
    total = tl.zeros((BLOCK, TOKENS), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _load_inputs(new, old, own - REACH + tap * DILATION, mask, X_STRIDE, CHANNELS)
        total += inputs * tl.load(taps + channels * TAPS + tap, is_channel)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(result + own * CHANNELS + channels, total, mask)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(kept + own * CHANNELS + channels, to_keep, is_kept)


@triton.jit
def _load_inputs(new, old, tokens, mask, X_STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    """Tokens are counted from the first new one, so the state's are negative."""
    fresh = tl.load(new + tokens * X_STRIDE, mask & (tokens >= 0), 0.0)
    return fresh + tl.load(old + tokens * CHANNELS, mask & (tokens < 0), 0.0)
