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
    """Run a causal convolution over one sequence's rows of `x`, and update its cached inputs.

    `taps` is [channels, taps], and `has_silu` applies SiLU to the result. A span with drafts leaves
    the cache alone, and its inputs are kept aside until they are accepted.
    """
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
    """Write the causal depthwise convolution of `tokens` rows of `x`, from `first_token` on.

    `state` has the inputs before those. `kept` receives the next state, and may be `state` itself,
    or with `HAS_DRAFTS` receives all the new inputs. A program takes `TOKENS` tokens of `BLOCK`
    channels.
    """
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    token_indices = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    is_channel = channels < CHANNELS
    mask = (token_indices < tokens) & is_channel
    new = x + first_token * X_STRIDE + channels
    old = state + REACH * CHANNELS + channels

    if HAS_DRAFTS:
        is_kept = mask
        to_keep = _load_inputs(new, old, token_indices, is_kept, X_STRIDE, CHANNELS)
    else:
        is_kept = (token_indices < REACH) & is_channel
        to_keep = _load_inputs(
            new, old, tokens - REACH + token_indices, is_kept, X_STRIDE, CHANNELS
        )
    total = tl.zeros((BLOCK, TOKENS), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _load_inputs(
            new, old, token_indices - REACH + tap * DILATION, mask, X_STRIDE, CHANNELS
        )
        total += inputs * tl.load(taps + channels * TAPS + tap, is_channel)
    if HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(result + token_indices * CHANNELS + channels, total, mask)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(kept + token_indices * CHANNELS + channels, to_keep, is_kept)


@triton.jit
def _load_inputs(new, old, tokens, mask, X_STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    """Load a convolution's inputs at the indices `tokens`, where 0 is the first new token.

    `new` points at that token. Negative indices read the cached state, at whose end `old` points.
    """
    fresh = tl.load(new + tokens * X_STRIDE, mask & (tokens >= 0), 0.0)
    return fresh + tl.load(old + tokens * CHANNELS, mask & (tokens < 0), 0.0)
