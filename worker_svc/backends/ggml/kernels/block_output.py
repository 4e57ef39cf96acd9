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
    """Each stream takes `scale` times a sigmoid of the block's output."""

    streams: Node
    partials: Node  # as in `stream_mix`
    rank: int
    scale: float

    @property
    def constants(self) -> dict[str, object]:
        _, count, stride = self.partials.shape
        return {"STREAMS": count, "RANK": self.rank, "STRIDE": stride, "SCALE": self.scale}


def sum_moe(terms: MoeTerms) -> Node:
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
    """Return the streams with a block's output added. A MoE's is summed in the same launch."""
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
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = logits + token * logit_stride
    x = _sum_experts(outputs, topk_weights, shared, logit, token, columns, TOP_K, HIDDEN)
    _inject(result, streams, partials + RANK, x, token, columns, HIDDEN, STREAMS, STRIDE, SCALE)


@triton.jit
def _sum_experts(
    outputs, topk_weights, shared, logit, token, columns, TOP_K: tl.constexpr, HIDDEN: tl.constexpr
):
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
    """A value is read and written by the same thread, so the result may lie over the streams."""
    own = tl.arange(0, STREAMS)[:, None]
    at = (token * STREAMS + own) * HIDDEN + columns[None, :]
    mask = columns[None, :] < HIDDEN
    before = tl.load(streams + at, mask)
    logits = tl.zeros(own.shape, tl.float32)
    for term in tl.static_range(STREAMS):
        logits += tl.load(logit_terms + (token * STREAMS + term) * STRIDE + own)
    tl.store(result + at, before + SCALE * tl.sigmoid(logits) * x[None, :], mask)
