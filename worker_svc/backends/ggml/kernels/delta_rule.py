"""One kernel runs a delta net's heads in decode, from after the convolution to the gated norm."""

import triton
import triton.language as tl

from evener.models.layers.delta_net import L2_EPS, DeltaHeads, DeltaInputs
from worker_svc.backends.batch import Span
from worker_svc.backends.ggml.caches import GgmlCache
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.kernels.matrices import row_stride
from worker_svc.backends.ggml.tensor import floats

MAX_HEAD_DIM = 128  # a program holds its head's state in registers

_CHUNK = 32  # keys, which is a cache line
_L2_EPS = tl.constexpr(L2_EPS)
_SOFTPLUS_LIMIT = tl.constexpr(20.0)  # above this, softplus is its argument to within f32


def advance_span(
    inputs: DeltaInputs[Node], heads: DeltaHeads, cache: GgmlCache, span: Span
) -> Node:
    """Run a gated delta net's heads on one sequence's decode tokens, and update its cached state.

    Return the normed and gated outputs, as [tokens, all heads' values]. A span with drafts leaves
    the state alone, and its k, v, g and beta are kept aside until they are accepted.
    """
    graph = inputs.mixed.graph
    state = cache.tensors[span.slot]
    updates = cache.pending_updates[span.slot] if span.has_drafts else [state] * 4
    strided = inputs.z, inputs.beta, inputs.alpha
    result = run_kernel(
        graph,
        advance_heads,
        (heads.count,),
        floats(span.tokens, heads.count * heads.value_dim),
        *(inputs.mixed, *strided, inputs.dt_bias, inputs.decay_rate, inputs.norm, state, *updates),
        *map(row_stride, strided),
        *(span.offset, span.tokens, heads.norm_eps),
        warps=8,
        HEADS=heads.count,
        KEY_HEADS=heads.key_heads,
        DIM=heads.value_dim,
        CHUNK=min(_CHUNK, heads.value_dim),
        IS_TILED=heads.is_tiled,
        IS_SILU=heads.output_gate == "silu",
        HAS_DRAFTS=span.has_drafts,
    )
    graph.keep(result)
    return result


@triton.jit
def advance_heads(
    result,
    mixed,
    zs,
    betas,
    alphas,
    dt_biases,
    decay_rates,
    norm,
    states,
    kept_keys,
    kept_values,
    kept_decays,
    kept_betas,
    z_stride,
    beta_stride,
    alpha_stride,
    first_token,
    tokens,
    eps,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    IS_TILED: tl.constexpr,
    IS_SILU: tl.constexpr,
    HAS_DRAFTS: tl.constexpr,
):
    """Run the gated delta rule for one head in each program, and write its normed, gated output.

    `mixed` has each token's q, k and v after the convolution. `zs` gate the output, `alphas` set
    the decay, and `norm` is the RMS norm's weight. With `IS_TILED`, head h uses key head h %
    KEY_HEADS. Without `HAS_DRAFTS`, one token updates `states`. With it, `tokens` tokens run, and
    their updates go to the `kept_` arrays instead.

    The state is indexed by [key in its chunk, value, chunk]. A thread then holds much of each of
    its rows, and sums along them need few shuffles.
    """
    head = tl.program_id(0)
    key_head = head % KEY_HEADS if IS_TILED else head // (HEADS // KEY_HEADS)
    values = tl.arange(0, DIM)
    keys = tl.arange(0, CHUNK)[:, None, None] + tl.arange(0, DIM // CHUNK)[None, None, :] * CHUNK
    cells = states + (head * DIM + values[None, :, None]) * DIM + keys
    state = tl.load(cells)
    weights = tl.load(norm + values)
    dt_bias = tl.load(dt_biases + head)
    decay_rate = tl.load(decay_rates + head)

    for step in range(tokens if HAS_DRAFTS else 1):
        token = first_token + step
        row = mixed + token * (2 * KEY_HEADS + HEADS) * DIM
        q = tl.load(row + key_head * DIM + keys)
        k = tl.load(row + (KEY_HEADS + key_head) * DIM + keys)
        v = tl.load(row + (2 * KEY_HEADS + head) * DIM + values)
        z = tl.load(zs + token * z_stride + head * DIM + values)
        beta = tl.sigmoid(tl.load(betas + token * beta_stride + head))
        dt = tl.load(alphas + token * alpha_stride + head) + dt_bias
        log_decay = decay_rate * tl.where(dt > _SOFTPLUS_LIMIT, dt, tl.log(1 + tl.exp(dt)))
        q *= tl.rsqrt(_sum_keys(q * q) + _L2_EPS)[None, :, None]
        k *= tl.rsqrt(_sum_keys(k * k) + _L2_EPS)[None, :, None]

        state *= tl.exp(log_decay)
        state += (beta * (v - _sum_keys(state * k)))[None, :, None] * k
        output = _sum_keys(state * q) * DIM**-0.5

        normed = output * tl.rsqrt(tl.sum(output * output) / DIM + eps) * weights
        gate = z * tl.sigmoid(z) if IS_SILU else tl.sigmoid(z)
        own = step * HEADS + head
        tl.store(result + own * DIM + values, normed * gate)
        if HAS_DRAFTS:
            # Heads that are not tiled each keep a copy of their key.
            KEPT_HEADS: tl.constexpr = KEY_HEADS if IS_TILED else HEADS
            # Storing `k` itself would make Triton move the whole state to another layout.
            key = tl.load(row + (KEY_HEADS + key_head) * DIM + values)
            key *= tl.rsqrt(tl.sum(key * key) + _L2_EPS)
            tl.store(kept_keys + (step * KEPT_HEADS + head) * DIM + values, key, head < KEPT_HEADS)
            tl.store(kept_values + own * DIM + values, v)
            tl.store(kept_decays + own, log_decay)
            tl.store(kept_betas + own, beta)
    if not HAS_DRAFTS:
        tl.store(cells, state)


@triton.jit
def _sum_keys(x):
    """Sum [key in its chunk, value, chunk] over all the keys, which leaves [value]."""
    return tl.sum(tl.sum(x, 2), 0)
