"""These kernels end a block: they sum a MoE's experts, and add the output to the streams."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.kernels.launch import run_kernel
from worker_svc.backends.ggml.kernels.matrices import row_stride
from worker_svc.backends.ggml.tensor import floats

_COLUMNS = 256  # for each program
_WARPS = 2


class MoeTerms(NamedTuple):
    outputs: Node  # [tokens, top_k, hidden]
    topk_weights: Node  # [tokens, top_k, 1]
    shared: Node  # [tokens, hidden]
    shared_logit: Node  # [tokens, 1], with any stride


class Injection(NamedTuple):
    """Each stream takes the block's output, times `scale` and a sigmoid of its own gate."""

    streams: Node
    partials: Node  # as in `stream_mix`
    rank: int
    scale: float

    @property
    def constants(self) -> dict[str, object]:
        """Return the constexpr arguments of the kernels that add an output to the streams."""
        _, count, stride = self.partials.shape
        return {"STREAMS": count, "RANK": self.rank, "STRIDE": stride, "SCALE": self.scale}


def sum_moe(terms: MoeTerms) -> Node:
    """Return the routed experts' weighted sum plus the gated shared expert, as [tokens, hidden]."""
    tokens, top_k, hidden = terms.outputs.shape
    return run_kernel(
        terms.outputs.graph,
        sum_experts,
        (tokens, math.ceil(hidden / _COLUMNS)),
        floats(tokens, hidden),
        *(*terms, row_stride(terms.shared_logit)),
        warps=_WARPS,
        TOP_K=top_k,
        HIDDEN=hidden,
        BLOCK=_COLUMNS,
    )


def inject(output: Node | MoeTerms, injection: Injection) -> Node:
    """Return a hyper-connection's residual streams, each with a block's gated output added.

    If the output is a MoE's unsummed terms, they are summed in the same launch.
    """
    streams = injection.streams
    tokens, _, hidden = streams.shape
    constants = {"HIDDEN": hidden, "BLOCK": _COLUMNS, **injection.constants}
    if isinstance(output, MoeTerms):
        kernel = inject_experts
        operands: tuple[Node | int, ...] = *output, row_stride(output.shared_logit)
        constants = {"TOP_K": output.outputs.shape[1], **constants}
    else:
        kernel = inject_output
        operands = (output,)
    return run_kernel(
        streams.graph,
        kernel,
        (tokens, math.ceil(hidden / _COLUMNS)),
        streams.layout,
        *(streams, injection.partials, *operands),
        warps=_WARPS,
        **constants,
    )


@triton.jit
def sum_experts(
    result,
    outputs,
    topk_weights,
    shared,
    logits,
    logit_stride,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write the routed experts' weighted sum, plus sigmoid(logit) x the shared expert's output.

    `outputs` is [tokens, TOP_K, HIDDEN], and `logits` has one for each token. A program takes
    `BLOCK` columns of one token.
    """
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = logits + token * logit_stride
    total = _sum_experts(outputs, topk_weights, shared, logit, token, columns, TOP_K, HIDDEN)
    tl.store(result + token * HIDDEN + columns, total, columns < HIDDEN)


@triton.jit
def inject_output(
    result,
    streams,
    partials,
    output,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAMS: tl.constexpr,
    RANK: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Write each residual stream plus SCALE x sigmoid(its gate's logit) x the block's `output`.

    `partials` is [tokens, STREAMS, STRIDE]. Summed over the streams, its columns from `RANK` on are
    the gates' logits. A program takes `BLOCK` columns of one token.
    """
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(output + token * HIDDEN + columns, columns < HIDDEN)
    _inject(result, streams, partials + RANK, x, token, columns, HIDDEN, STREAMS, STRIDE, SCALE)


@triton.jit
def inject_experts(
    result,
    streams,
    partials,
    outputs,
    topk_weights,
    shared,
    logits,
    logit_stride,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAMS: tl.constexpr,
    RANK: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Sum a MoE's routed and shared experts, and add the gated sum to each residual stream.

    `outputs` is [tokens, TOP_K, HIDDEN], and `logits` gate the `shared` expert. `partials` is
    [tokens, STREAMS, STRIDE]. Summed over the streams, its columns from `RANK` on are the logits of
    the streams' gates. A program takes `BLOCK` columns of one token.
    """
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = logits + token * logit_stride
    x = _sum_experts(outputs, topk_weights, shared, logit, token, columns, TOP_K, HIDDEN)
    _inject(result, streams, partials + RANK, x, token, columns, HIDDEN, STREAMS, STRIDE, SCALE)


@triton.jit
def _sum_experts(
    outputs, topk_weights, shared, logit, token, columns, TOP_K: tl.constexpr, HIDDEN: tl.constexpr
):
    """Return these columns of a token's weighted expert `outputs` plus its gated `shared` expert.

    `logit` points at the logit of the shared expert's gate.
    """
    mask = columns < HIDDEN
    total = tl.load(shared + token * HIDDEN + columns, mask) * tl.sigmoid(tl.load(logit))
    for choice in tl.static_range(TOP_K):
        row = token * TOP_K + choice
        total += tl.load(outputs + row * HIDDEN + columns, mask) * tl.load(topk_weights + row)
    return total


@triton.jit
def _inject(
    result,
    streams,
    logit_terms,
    x,
    token,
    columns,
    HIDDEN: tl.constexpr,
    STREAMS: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Write these columns of a token's residual streams, each plus SCALE x sigmoid(logit) x `x`.

    A stream's logit is the sum of its column of `logit_terms` over the token's `STREAMS` rows,
    which are `STRIDE` apart. A value is read and written by the same thread, so `result` may lie
    over `streams`.
    """
    own = tl.arange(0, STREAMS)[:, None]
    at = (token * STREAMS + own) * HIDDEN + columns[None, :]
    mask = columns[None, :] < HIDDEN
    before = tl.load(streams + at, mask)
    logits = tl.zeros(own.shape, tl.float32)
    for term in tl.static_range(STREAMS):
        logits += tl.load(logit_terms + (token * STREAMS + term) * STRIDE + own)
    tl.store(result + at, before + SCALE * tl.sigmoid(logits) * x[None, :], mask)
